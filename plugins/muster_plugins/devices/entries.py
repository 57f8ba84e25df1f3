"""The objects of `resource.k8s.io`, reduced to what allocation reads.

Amounts are in thousandths. A `problem` says why Muster cannot honour what it is part of.
"""

import builtins
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

from msgspec import Struct

from muster.framework import Entry
from muster.model.constraints import Toleration
from muster.model.nodes import Node, Taint
from muster.model.selectors import NodeTerm

V = TypeVar("V")

API_VERSION = "resource.k8s.io/v1"
FINALIZER = "resource.kubernetes.io/delete-protection"

Amounts: TypeAlias = tuple[tuple[str, int], ...]  # Sorted by name.
PoolId: TypeAlias = tuple[str, str]  # The driver, and the pool's name.


class DeviceId(NamedTuple):
    driver: str
    pool: str
    name: str

    def __str__(self) -> str:
        return "/".join(self)


class NodeSelection(Struct, frozen=True):
    """One node, the nodes that match any of some terms, or with neither, all nodes."""

    name: str = ""
    terms: tuple[NodeTerm, ...] | None = None

    def matches(self, node: Node) -> bool:
        if self.name:
            return self.name == node.name
        return self.terms is None or any(term.matches(node) for term in self.terms)


class Attribute(Struct, frozen=True, omit_defaults=True, gc=False):
    """One field is set. Values of different types are never equal."""

    string: str | None = None
    int: builtins.int | None = None
    bool: builtins.bool | None = None
    version: str | None = None


class Capacity(Struct, frozen=True, gc=False):
    """An amount that a device has, and the policy by which claims may ask for part of it."""

    value: int
    default: int | None = None
    valid_values: tuple[int, ...] = ()
    least: int | None = None
    most: int | None = None
    step: int | None = None

    def consumed_by(self, requested: int | None) -> int | None:
        """What a request takes once it is rounded up, or None if that cannot be had."""
        if requested is None:
            amount = self.value if self.default is None else self.default
        elif self.least is not None:
            amount = max(requested, self.least)
            amount += (self.least - amount) % (self.step or 1)
        elif self.valid_values:
            amount = min((v for v in self.valid_values if v >= requested), default=self.value + 1)
        else:
            amount = requested
        return amount if amount <= min(self.value, self.most or self.value) else None


class Device(Struct, frozen=True):
    id: DeviceId
    nodes: NodeSelection
    attributes: Mapping[str, Attribute] = {}  # By their published names, as capacities are.
    capacity: Mapping[str, Capacity] = {}
    counters: tuple[tuple[str, Amounts], ...] = ()  # What it consumes of each counter set.
    taints: tuple[Taint, ...] = ()  # Only those that keep claims away.
    shareable: bool = False
    binds_to_node: bool = False
    problem: str = ""

    def attribute(self, qualified_name: str) -> Attribute | None:
        return self._find(self.attributes, qualified_name)

    def amount(self, qualified_name: str) -> int | None:
        capacity = self._find(self.capacity, qualified_name)
        return None if capacity is None else capacity.value

    def _find(self, values: Mapping[str, V], qualified_name: str) -> V | None:
        domain, _, name = qualified_name.partition("/")
        found = values.get(qualified_name)
        return values.get(name) if found is None and domain == self.id.driver else found


class ResourceSlice(Entry, frozen=True):
    pool: PoolId
    generation: int
    slice_count: int
    devices: tuple[Device, ...]
    counter_sets: Mapping[str, Amounts] = {}
    node: str = ""  # Empty unless `spec.nodeName` is set.


class Config(Struct, frozen=True):
    opaque: bytes  # JSON.
    requests: tuple[str, ...] = ()
    source: str = "FromClaim"


class DeviceClass(Entry, frozen=True, cache_hash=True):
    selectors: tuple[str, ...] = ()
    config: tuple[bytes, ...] = ()
    extended_resource: str = ""
    problem: str = ""


class DeviceTaintRule(Entry, frozen=True):
    """Taints the devices that have all that it sets."""

    taints: tuple[Taint, ...]  # Empty if it keeps no claim away from any device.
    driver: str = ""
    pool: str = ""
    device: str = ""
    class_name: str = ""
    selectors: tuple[str, ...] = ()


class DeviceToleration(Toleration, frozen=True, rename="camel", omit_defaults=True):
    toleration_seconds: int | None = None


class Request(Struct, frozen=True):
    """An `exactly`, or one alternative of a `firstAvailable`."""

    name: str  # As results give it: "request" or "request/alternative".
    class_name: str
    count: int | None = 1  # None for all devices.
    selectors: tuple[str, ...] = ()
    admin_access: bool = False
    tolerations: tuple[DeviceToleration, ...] = ()
    capacity: Amounts = ()

    def is_among(self, names: tuple[str, ...]) -> bool:
        """Whether a constraint or a config that lists these requests applies to it."""
        return not names or self.name in names or self.name.partition("/")[0] in names


class Constraint(Struct, frozen=True):
    attribute: str
    distinct: bool = False
    requests: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{'distinct' if self.distinct else 'match'}Attribute {self.attribute}"


class ClaimSpec(Struct, frozen=True, cache_hash=True):
    """Claims that were made from one template share one ClaimSpec."""

    requests: tuple[tuple[Request, ...], ...] = ()  # The alternatives of each, best first.
    constraints: tuple[Constraint, ...] = ()
    config: tuple[Config, ...] = ()
    problem: str = ""

    @property
    def alternatives(self) -> list[Request]:
        """Those of all its requests."""
        return [each for options in self.requests for each in options]


class Result(Struct, frozen=True, gc=False):
    request: str
    device: DeviceId
    admin_access: bool = False
    consumed: Amounts | None = None  # None unless this is one share of a shareable device.


class Allocation(Struct, frozen=True):
    results: tuple[Result, ...]
    nodes: NodeSelection
    config: tuple[Config, ...] = ()
    problem: str = ""  # Why no pod may be bound on the strength of it. Its devices are taken.


class Consumer(Struct, frozen=True, rename="camel", omit_defaults=True):
    resource: str
    name: str
    uid: str
    api_group: str = ""


class ResourceClaim(Entry, frozen=True):
    uid: str
    resource_version: str
    spec: ClaimSpec
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()
    finalizers: tuple[str, ...] = ()
    annotations: Mapping[str, str] = {}
    controller_uid: str = ""
    terminating: bool = False


class ResourceClaimTemplate(Entry, frozen=True):
    spec: ClaimSpec


class Taken(Struct, frozen=True):
    """The devices that claims have. A claim counts once, however often it is added."""

    whole: frozenset[DeviceId] = frozenset()
    shares: frozenset[tuple[str, int, Result]] = frozenset()  # With the claim, and a position.

    def plus(self, allocations: Iterable[tuple[str, Allocation]]) -> "Taken":
        """With these allocations too, each under the key of its claim."""
        whole, shares = [], []
        for claim, allocation in allocations:
            for position, result in enumerate(allocation.results):
                if result.admin_access:
                    continue
                if result.consumed is None:
                    whole.append(result.device)
                else:
                    shares.append((claim, position, result))
        return Taken(self.whole.union(whole), self.shares.union(shares))

    def __or__(self, other: "Taken") -> "Taken":
        return Taken(self.whole | other.whole, self.shares | other.shares)
