"""Every field of `resource.k8s.io/v1` that Muster knows, and the means to find any other."""

from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar

import msgspec

from muster.model.selectors import NodeTerm
from muster.model.wire import Metadata, Wire
from muster_plugins.devices.entries import Attribute, Consumer, DeviceToleration

S = TypeVar("S")
Quantity: TypeAlias = str | int | float
Path: TypeAlias = tuple[str | int, ...]

_EMPTY = msgspec.Raw(b"{}")


class _Part(Wire, frozen=True, omit_defaults=True):
    pass


class ObjectMetadata(Metadata, frozen=True):
    finalizers: tuple[str, ...] = ()


class Object(Wire, frozen=True):
    metadata: ObjectMetadata
    spec: msgspec.Raw = _EMPTY


class NodeSelector(_Part, frozen=True):
    node_selector_terms: tuple[NodeTerm, ...] | None = None

    @property
    def terms(self) -> tuple[NodeTerm, ...]:
        return self.node_selector_terms or ()


class Located(_Part, frozen=True, kw_only=True):
    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False


class Counter(_Part, frozen=True):
    value: Quantity


class CounterSet(_Part, frozen=True):
    name: str
    counters: dict[str, Counter] = {}


class Consumption(_Part, frozen=True):
    counter_set: str
    counters: dict[str, Counter] = {}


class Range(_Part, frozen=True):
    min: Quantity | None = None
    max: Quantity | None = None
    step: Quantity | None = None


class RequestPolicy(_Part, frozen=True):
    default: Quantity | None = None
    valid_values: tuple[Quantity, ...] = ()
    valid_range: Range = Range()


class Capacity(_Part, frozen=True):
    value: Quantity
    request_policy: RequestPolicy | None = None


class Taint(_Part, frozen=True):
    key: str
    effect: str
    value: str = ""
    time_added: str | None = None


class Device(Located, frozen=True):
    name: str
    attributes: dict[str, Attribute] = {}
    capacity: dict[str, Capacity] = {}
    consumes_counters: tuple[Consumption, ...] = ()
    taints: tuple[Taint, ...] = ()
    allow_multiple_allocations: bool = False
    binds_to_node: bool = False
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()


class Pool(_Part, frozen=True):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(Located, frozen=True):
    driver: str
    pool: Pool
    devices: tuple[Device, ...] | None = None
    per_device_node_selection: bool = False
    shared_counters: tuple[CounterSet, ...] = ()


class Cel(_Part, frozen=True):
    expression: str


class Selector(_Part, frozen=True):
    cel: Cel | None = None


class ClassConfig(_Part, frozen=True):
    opaque: Any = None


class ClaimConfig(ClassConfig, frozen=True):
    requests: tuple[str, ...] = ()


class AllocatedConfig(ClaimConfig, frozen=True):
    source: str = ""


class ClassSpec(_Part, frozen=True):
    selectors: tuple[Selector, ...] = ()
    config: tuple[ClassConfig, ...] = ()
    extended_resource_name: str = ""


class RuleSelector(_Part, frozen=True):
    driver: str = ""
    pool: str = ""
    device: str = ""
    device_class_name: str = ""
    selectors: tuple[Selector, ...] = ()


class RuleSpec(_Part, frozen=True):
    taint: Taint
    device_selector: RuleSelector | None = None


class CapacityRequests(_Part, frozen=True):
    requests: dict[str, Quantity] = {}


class Wanted(_Part, frozen=True):
    device_class_name: str = ""
    selectors: tuple[Selector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 1
    tolerations: tuple[DeviceToleration, ...] = ()
    capacity: CapacityRequests = CapacityRequests()


class Exactly(Wanted, frozen=True):
    admin_access: bool = False


class Alternative(Wanted, frozen=True):
    name: str = ""


class Request(_Part, frozen=True):
    name: str
    exactly: Exactly | None = None
    first_available: tuple[Alternative, ...] = ()


class Constraint(_Part, frozen=True):
    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""


class DeviceClaim(_Part, frozen=True):
    requests: tuple[Request, ...] | None = None
    constraints: tuple[Constraint, ...] = ()
    config: tuple[ClaimConfig, ...] = ()


class ClaimSpec(_Part, frozen=True):
    devices: DeviceClaim = DeviceClaim()


class TemplateSpec(Wire, frozen=True):
    spec: msgspec.Raw = _EMPTY


class Result(Wire, frozen=True):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None
    share_id: str | None = msgspec.field(default=None, name="shareID")
    consumed_capacity: dict[str, Quantity] = {}
    binding_conditions: tuple[str, ...] = ()


class AllocatedDevices(Wire, frozen=True):
    results: tuple[Result, ...] = ()
    config: tuple[AllocatedConfig, ...] = ()


class Allocation(Wire, frozen=True):
    devices: AllocatedDevices = AllocatedDevices()
    node_selector: NodeSelector | None = None


class ClaimStatus(Wire, frozen=True):
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()


class Claim(Object, frozen=True):
    status: ClaimStatus = ClaimStatus()


def read_spec(raw: bytes | msgspec.Raw, struct: type[S]) -> tuple[S, list[Path]]:
    """A spec, and the paths of its fields that `struct` lacks."""
    given = msgspec.json.decode(raw)
    spec = msgspec.convert(given, struct)
    # The walk is slow, and most slices survive a round trip unchanged.
    intact = msgspec.json.decode(msgspec.json.encode(spec)) == given
    return spec, [] if intact else list(_unknown(given, spec, ()))


def _unknown(given: Any, read: Any, path: Path) -> Iterator[Path]:
    if isinstance(read, msgspec.Struct):
        fields = dict(zip(read.__struct_encode_fields__, read.__struct_fields__, strict=True))
        for key, value in given.items():
            if key in fields:
                yield from _unknown(value, getattr(read, fields[key]), (*path, key))
            elif value is not None:
                yield (*path, key)
    elif isinstance(read, tuple):
        for position, value in enumerate(given):
            yield from _unknown(value, read[position], (*path, position))
    elif isinstance(read, dict) and read is not given:
        for key, value in given.items():
            yield from _unknown(value, read[key], (*path, key))
