"""Reads claims, volumes, storage classes and what CSI drivers publish from their JSON."""

from typing import Any, Generic, TypeVar

import msgspec

from muster.model.resources import LARGEST_AMOUNT
from muster.model.selectors import NodeTerm, Requirement
from muster.model.storage import (
    Attachment,
    Capacity,
    Claim,
    CsiDriver,
    CsiNode,
    Reach,
    StorageClass,
    Volume,
    VolumeRequest,
)
from muster.model.wire import (
    Metadata,
    NodeSelector,
    Quantities,
    Raw,
    Selector,
    Wire,
    object_key,
    read_resources,
)

S = TypeVar("S")

SELECTED_NODE = "volume.kubernetes.io/selected-node"
_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
_BETA_CLASS = "volume.beta.kubernetes.io/storage-class"
_NO_PROVISIONER = "kubernetes.io/no-provisioner"
# Each label that places a volume, and the one that a node may carry in its stead.
_ZONE_LABELS = {
    f"{prefix}.kubernetes.io/{level}": f"topology.kubernetes.io/{level}"
    for prefix in ("topology", "failure-domain.beta")
    for level in ("zone", "region")
}
# Disks that Kubernetes once attached by itself: a volume's field, the provisioner, today's driver.
_MIGRATED = (
    ("awsElasticBlockStore", "kubernetes.io/aws-ebs", "ebs.csi.aws.com"),
    ("azureDisk", "kubernetes.io/azure-disk", "disk.csi.azure.com"),
    ("cinder", "kubernetes.io/cinder", "cinder.csi.openstack.org"),
    ("gcePersistentDisk", "kubernetes.io/gce-pd", "pd.csi.storage.gke.io"),
    ("portworxVolume", "kubernetes.io/portworx-volume", "pxd.portworx.com"),
    ("vsphereVolume", "kubernetes.io/vsphere-volume", "csi.vsphere.vmware.com"),
)
_PROVISIONERS = {old: driver for _, old, driver in _MIGRATED} | {_NO_PROVISIONER: ""}


class _Status(Wire, frozen=True):
    phase: str = ""


class _Object(Wire, Generic[S], frozen=True):
    metadata: Metadata
    spec: S
    status: _Status = _Status()


class _StorageSpec(Wire, frozen=True):
    storage_class_name: str | None = None
    access_modes: frozenset[str] = frozenset()
    volume_mode: str = "Filesystem"
    volume_attributes_class_name: str = ""


class _Resources(Wire, frozen=True):
    requests: Quantities = {}


class _ClaimSpec(_StorageSpec, frozen=True):
    resources: _Resources = _Resources()
    selector: Selector = Selector()
    volume_name: str = ""


class _Reference(Wire, frozen=True):
    namespace: str = ""
    name: str = ""
    uid: str = ""


class _VolumeAffinity(Wire, frozen=True):
    required: NodeSelector | None = None


class _CsiSource(Wire, frozen=True):
    driver: str


class _VolumeSpec(_StorageSpec, frozen=True):
    capacity: Quantities = {}
    claim_ref: _Reference = _Reference()
    node_affinity: _VolumeAffinity = _VolumeAffinity()
    csi: _CsiSource | None = None


class _TopologyLabel(Wire, frozen=True):
    key: str
    values: tuple[str, ...] = ()


class _Topology(Wire, frozen=True):
    match_label_expressions: tuple[_TopologyLabel, ...] = ()

    def read(self) -> NodeTerm:
        labels = self.match_label_expressions
        return NodeTerm(tuple(Requirement(each.key, "In", each.values) for each in labels))


class _StorageClass(Wire, frozen=True):
    metadata: Metadata
    provisioner: str
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[_Topology, ...] = ()


class _Capacity(Wire, frozen=True):
    metadata: Metadata
    storage_class_name: str
    node_topology: Selector | None = None
    capacity: str | int | None = None
    maximum_volume_size: str | int | None = None


class _DriverSpec(Wire, frozen=True):
    storage_capacity: bool = False


class _Allocatable(Wire, frozen=True):
    count: int | None = None


class _NodeDriver(Wire, frozen=True):
    name: str
    allocatable: _Allocatable = _Allocatable()


class _CsiNodeSpec(Wire, frozen=True):
    drivers: tuple[_NodeDriver, ...] | None = None


class _AttachedSource(Wire, frozen=True):
    persistent_volume_name: str = ""


class _AttachmentSpec(Wire, frozen=True):
    attacher: str
    node_name: str
    source: _AttachedSource = _AttachedSource()


def read_claim(raw: Raw) -> Claim:
    wire = msgspec.json.decode(raw, type=_Object[_ClaimSpec])
    metadata, spec = wire.metadata, wire.spec
    request = VolumeRequest(
        metadata.annotations.get(_BETA_CLASS, spec.storage_class_name or ""),
        _bytes(spec.resources.requests.get("storage")),
        spec.access_modes,
        spec.volume_mode,
        spec.volume_attributes_class_name,
        spec.selector.read(),
    )
    return Claim(
        metadata.key,
        metadata.uid,
        metadata.resource_version,
        request,
        spec.volume_name,
        bound=bool(spec.volume_name) and _BIND_COMPLETED in metadata.annotations,
        selected_node=metadata.annotations.get(SELECTED_NODE, ""),
        controller_uid=next((o.uid for o in metadata.owner_references if o.controller), ""),
        lost=wire.status.phase == "Lost",
        terminating=metadata.deletion_timestamp is not None,
        names_class=spec.storage_class_name is not None or _BETA_CLASS in metadata.annotations,
    )


def read_volume(raw: Raw) -> Volume:
    wire = msgspec.json.decode(raw, type=_Object[_VolumeSpec])
    metadata, spec = wire.metadata, wire.spec
    required = spec.node_affinity.required
    affinity = Reach((required.node_selector_terms or (),)) if required else Reach()
    claim = object_key(spec.claim_ref.namespace, spec.claim_ref.name)
    # The API server gives every volume a phase, but a file does not.
    unused = not claim and wire.status.phase in ("", "Available")
    return Volume(
        metadata.name,
        metadata.uid,
        metadata.resource_version,
        metadata.annotations.get(_BETA_CLASS, spec.storage_class_name or ""),
        _bytes(spec.capacity.get("storage")),
        spec.access_modes,
        spec.volume_mode,
        spec.volume_attributes_class_name,
        metadata.labels,
        affinity & _zones(metadata.labels),
        driver=spec.csi.driver if spec.csi else _migrated_driver(raw),
        claim=claim,
        claim_uid=spec.claim_ref.uid,
        available=unused and metadata.deletion_timestamp is None,
    )


def read_storage_class(raw: Raw) -> StorageClass:
    wire = msgspec.json.decode(raw, type=_StorageClass)
    terms = tuple(each.read() for each in wire.allowed_topologies)
    return StorageClass(
        wire.metadata.name,
        _PROVISIONERS.get(wire.provisioner, wire.provisioner),
        waits_for_consumer=wire.volume_binding_mode == "WaitForFirstConsumer",
        reach=Reach((terms,)) if terms else Reach(),
        is_default=wire.metadata.annotations.get(_DEFAULT_CLASS) == "true",
    )


def read_capacity(raw: Raw) -> Capacity:
    wire = msgspec.json.decode(raw, type=_Capacity)
    if wire.node_topology is None:
        reach = Reach(((),))  # No node, whereas an empty selector means all of them.
    else:
        labels = wire.node_topology.read().requirements
        reach = Reach(((NodeTerm(labels),),)) if labels else Reach()
    free, largest = wire.capacity, wire.maximum_volume_size
    return Capacity(
        wire.metadata.key,
        wire.storage_class_name,
        reach,
        free_bytes=LARGEST_AMOUNT if free is None else _bytes(free),
        largest_volume_bytes=_bytes(free if largest is None else largest),
    )


def read_csi_driver(raw: Raw) -> CsiDriver:
    wire = msgspec.json.decode(raw, type=_Object[_DriverSpec])
    return CsiDriver(wire.metadata.name, wire.spec.storage_capacity)


def read_csi_node(raw: Raw) -> CsiNode:
    wire = msgspec.json.decode(raw, type=_Object[_CsiNodeSpec])
    counts = {each.name: each.allocatable.count for each in wire.spec.drivers or ()}
    return CsiNode(wire.metadata.name, {name: n for name, n in counts.items() if n is not None})


def read_attachment(raw: Raw) -> Attachment:
    wire = msgspec.json.decode(raw, type=_Object[_AttachmentSpec])
    spec = wire.spec
    return Attachment(
        wire.metadata.name, spec.node_name, spec.attacher, spec.source.persistent_volume_name
    )


def _bytes(quantity: str | float | None) -> int:
    return read_resources({"storage": quantity or 0}).get("storage", 0)


def _zones(labels: dict[str, str]) -> Reach:
    """What a volume's zone and region labels ask for. A node that has none of either passes."""
    unplaced = NodeTerm(tuple(Requirement(key, "DoesNotExist") for key in _ZONE_LABELS))
    clauses = []
    for key, successor in _ZONE_LABELS.items():
        if key in labels:
            values = tuple(labels[key].split("__"))
            same = Requirement(key, "In", values)
            renamed = Requirement(key, "DoesNotExist"), Requirement(successor, "In", values)
            clauses.append((NodeTerm((same,)), NodeTerm(renamed), unplaced))
    return Reach(tuple(clauses))


def _migrated_driver(raw: Raw) -> str:
    fields = msgspec.json.decode(raw, type=_Object[dict[str, Any]]).spec
    return next((driver for field, _, driver in _MIGRATED if field in fields), "")
