"""The kinds of storage object that the plugin watches."""

from functools import partial

from muster.framework import Change, Pod, WatchedKind
from muster.model.storage import (
    Attachment,
    Capacity,
    Claim,
    CsiDriver,
    CsiNode,
    StorageClass,
    Volume,
)
from muster_plugins.volumes import decoders


def _has_claims(pod: Pod) -> bool:
    return bool(pod.shape.claims)


_kind = partial(WatchedKind, change=Change.STORAGE, needed_by=_has_claims)
_patched = partial(_kind, "v1", rights=("patch",))
_storage = partial(_kind, "storage.k8s.io/v1")

KINDS = (
    _patched(
        "PersistentVolumeClaim",
        "persistentvolumeclaims",
        Claim,
        decoders.read_claim,
        namespaced=True,
    ),
    _patched("PersistentVolume", "persistentvolumes", Volume, decoders.read_volume),
    _storage("StorageClass", "storageclasses", StorageClass, decoders.read_storage_class),
    _storage("CSIDriver", "csidrivers", CsiDriver, decoders.read_csi_driver),
    _storage("CSINode", "csinodes", CsiNode, decoders.read_csi_node),
    _storage(
        "CSIStorageCapacity",
        "csistoragecapacities",
        Capacity,
        decoders.read_capacity,
        namespaced=True,
    ),
    _storage("VolumeAttachment", "volumeattachments", Attachment, decoders.read_attachment),
)
