"""Every kind of object that Muster follows, and how a change to one becomes an event."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from muster.kube.dialects.adapter import Adapter
from muster.kube.dialects.membership import ADAPTERS
from muster.kube.wire import storage
from muster.kube.wire.catalog import read_namespace, read_priority_class
from muster.kube.wire.common import Raw, object_key
from muster.kube.wire.jobs import read_job
from muster.kube.wire.nodes import read_node
from muster.kube.wire.pods import read_pod
from muster.kube.wire.queues import QUEUE_API, read_disruption_budget, read_queue
from muster.kube.wire.quotas import read_resource_quota
from muster.model.catalog import DisruptionBudget, Entry, Job, Namespace, PriorityClass
from muster.model.gangs import GangKey
from muster.model.queues import Queue
from muster.model.quotas import ResourceQuota
from muster.model.storage import (
    Attachment,
    Capacity,
    Claim,
    CsiDriver,
    CsiNode,
    StorageClass,
    Volume,
)
from muster.state import events

E = TypeVar("E", bound=Entry)

_STORAGE = "storage.k8s.io/v1"


class Kind(msgspec.Struct, frozen=True, eq=False):
    api_version: str
    name: str
    plural: str
    namespaced: bool
    updated: Callable[[Raw], events.Event]
    removed: Callable[[str, str, str], events.Event]  # From a namespace, a name and a UID.


def _catalog(
    api_version: str,
    name: str,
    plural: str,
    entry: type[E],
    read: Callable[[Raw], E],
    *,
    namespaced: bool = False,
) -> Kind:
    return Kind(
        api_version,
        name,
        plural,
        namespaced,
        lambda raw: events.EntryUpdated(read(raw)),
        lambda namespace, name, _: events.EntryDeleted(entry, object_key(namespace, name)),
    )


def _pod_groups(adapter: Adapter) -> Kind:
    return Kind(
        adapter.api_version,
        "PodGroup",
        "podgroups",
        True,
        lambda raw: events.PodGroupUpdated(adapter.read_pod_group(raw)),
        lambda namespace, name, _: events.PodGroupDeleted(
            GangKey(namespace, name, adapter.dialect)
        ),
    )


POD = Kind(
    "v1",
    "Pod",
    "pods",
    True,
    lambda raw: events.PodUpdated(read_pod(raw)),
    lambda _namespace, _name, uid: events.PodDeleted(uid),
)
NODE = Kind(
    "v1",
    "Node",
    "nodes",
    False,
    lambda raw: events.NodeUpdated(read_node(raw)),
    lambda _namespace, name, _uid: events.NodeDeleted(name),
)
NAMESPACE = _catalog("v1", "Namespace", "namespaces", Namespace, read_namespace)
CLAIM = _catalog(
    "v1",
    "PersistentVolumeClaim",
    "persistentvolumeclaims",
    Claim,
    storage.read_claim,
    namespaced=True,
)
BUILT_IN = (
    NODE,
    POD,
    NAMESPACE,
    _catalog("batch/v1", "Job", "jobs", Job, read_job, namespaced=True),
    _catalog(
        "scheduling.k8s.io/v1",
        "PriorityClass",
        "priorityclasses",
        PriorityClass,
        read_priority_class,
    ),
    _catalog(
        "policy/v1",
        "PodDisruptionBudget",
        "poddisruptionbudgets",
        DisruptionBudget,
        read_disruption_budget,
        namespaced=True,
    ),
    _catalog(
        "v1", "ResourceQuota", "resourcequotas", ResourceQuota, read_resource_quota, namespaced=True
    ),
    CLAIM,
    _catalog("v1", "PersistentVolume", "persistentvolumes", Volume, storage.read_volume),
    _catalog(_STORAGE, "StorageClass", "storageclasses", StorageClass, storage.read_storage_class),
    _catalog(_STORAGE, "CSIDriver", "csidrivers", CsiDriver, storage.read_csi_driver),
    _catalog(_STORAGE, "CSINode", "csinodes", CsiNode, storage.read_csi_node),
    _catalog(
        _STORAGE,
        "CSIStorageCapacity",
        "csistoragecapacities",
        Capacity,
        storage.read_capacity,
        namespaced=True,
    ),
    _catalog(
        _STORAGE, "VolumeAttachment", "volumeattachments", Attachment, storage.read_attachment
    ),
)
# These are served only where someone has installed their definitions.
POD_GROUPS = {dialect: _pod_groups(adapter) for dialect, adapter in ADAPTERS.items()}
QUEUE = _catalog(QUEUE_API, "Queue", "queues", Queue, read_queue)
CUSTOM = (QUEUE, *POD_GROUPS.values())
