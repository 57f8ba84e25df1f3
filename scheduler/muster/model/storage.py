"""Volumes, claims, and what the cluster says about where more volumes can be made and attached."""

from collections.abc import Mapping

from msgspec import Struct

from muster.model.catalog import Entry
from muster.model.nodes import Node
from muster.model.selectors import LabelSelector, NodeTerm


class Reach(Struct, frozen=True, cache_hash=True):
    """The nodes that match one term of every clause. With no clauses, that is all of them."""

    clauses: tuple[tuple[NodeTerm, ...], ...] = ()

    def __and__(self, other: "Reach") -> "Reach":
        return Reach(self.clauses + other.clauses)

    def includes(self, node: Node) -> bool:
        return all(any(term.matches(node) for term in clause) for clause in self.clauses)


class VolumeRequest(Struct, frozen=True, cache_hash=True):
    """All that a claim asks of a volume. Claims from one template have equal requests."""

    storage_class: str
    size_bytes: int
    access_modes: frozenset[str]
    volume_mode: str
    attributes_class: str
    selector: LabelSelector

    @property
    def for_one_pod(self) -> bool:
        return "ReadWriteOncePod" in self.access_modes

    @property
    def for_many_nodes(self) -> bool:
        return not self.access_modes.isdisjoint(("ReadWriteMany", "ReadOnlyMany"))


class StorageEntry(Entry, frozen=True):
    """The base of the storage kinds, so that one catalog epoch covers them all."""


class Claim(StorageEntry, frozen=True):
    uid: str
    resource_version: str
    request: VolumeRequest
    volume: str = ""  # Its author may name one long before the two are bound.
    bound: bool = False
    selected_node: str = ""
    controller_uid: str = ""
    lost: bool = False
    terminating: bool = False
    names_class: bool = True  # If not, the claim takes the default class once there is one.


class Volume(StorageEntry, frozen=True):
    uid: str
    resource_version: str
    storage_class: str
    size_bytes: int
    access_modes: frozenset[str]
    volume_mode: str
    attributes_class: str = ""
    labels: Mapping[str, str] = {}
    reach: Reach = Reach()
    driver: str = ""  # Empty unless a CSI driver serves it.
    claim: str = ""  # The key of the claim that it is reserved for or bound to.
    claim_uid: str = ""  # Empty if any claim with that key may have it.
    available: bool = False  # To whichever claim it suits.

    def suits(self, request: VolumeRequest) -> bool:
        return (
            self.storage_class == request.storage_class
            and self.size_bytes >= request.size_bytes
            and self.access_modes >= request.access_modes
            and self.volume_mode == request.volume_mode
            and self.attributes_class == request.attributes_class
            and request.selector.matches(self.labels)
        )

    def is_reserved_for(self, claim: Claim) -> bool:
        return self.claim == claim.key and self.claim_uid in ("", claim.uid)


class StorageClass(StorageEntry, frozen=True):
    provisioner: str  # Empty if its volumes are made by hand.
    waits_for_consumer: bool
    reach: Reach  # Where volumes may be provisioned.
    is_default: bool = False


class Capacity(StorageEntry, frozen=True):
    """A CSIStorageCapacity: the room that a provisioner has for some of the nodes."""

    storage_class: str
    reach: Reach
    free_bytes: int
    largest_volume_bytes: int


class CsiDriver(StorageEntry, frozen=True):
    publishes_capacity: bool


class CsiNode(StorageEntry, frozen=True):
    limits: Mapping[str, int]  # The most volumes of each driver, for those that have a limit.


class Attachment(StorageEntry, frozen=True):
    node: str
    driver: str
    volume: str  # Empty for a volume that a pod declares inline.
