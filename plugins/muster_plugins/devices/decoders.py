"""Reads classes, slices, claims, templates and taint rules from their JSON.

What Muster cannot honour becomes a `problem` of the device, class or claim that has it. The rest
is still read, because an allocation takes its devices whatever its claim asks for.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache

import msgspec

from muster.model.errors import InputError, quoted
from muster.model.nodes import Taint
from muster.model.resources import parse_milli
from muster.model.selectors import NodeTerm, Requirement
from muster.model.wire import Raw
from muster_plugins.devices import wire
from muster_plugins.devices.entries import (
    Allocation,
    Amounts,
    Capacity,
    ClaimSpec,
    Config,
    Constraint,
    Device,
    DeviceClass,
    DeviceId,
    DeviceTaintRule,
    NodeSelection,
    Request,
    ResourceClaim,
    ResourceClaimTemplate,
    ResourceSlice,
    Result,
)

_BINDING_CONDITIONS = "bindingConditions, which Muster does not wait for"


def read_class(raw: Raw) -> DeviceClass:
    found = msgspec.json.decode(raw, type=wire.Object)
    spec, unknown = wire.read_spec(found.spec, wire.ClassSpec)
    return DeviceClass(
        found.metadata.name,
        _expressions(spec.selectors),
        tuple(map(_opaque, spec.config)),
        spec.extended_resource_name,
        _first_unknown(unknown),
    )


def read_slice(raw: Raw) -> ResourceSlice:
    found = msgspec.json.decode(raw, type=wire.Object)
    spec, unknown = wire.read_spec(found.spec, wire.SliceSpec)
    of_slice = _first_unknown(path for path in unknown if path[0] != "devices")
    devices = []
    for position, device in enumerate(spec.devices or ()):
        own = _first_unknown(path for path in unknown if path[:2] == ("devices", position))
        devices.append(_device(device, spec, own or of_slice))
    return ResourceSlice(
        found.metadata.name,
        (spec.driver, spec.pool.name),
        spec.pool.generation,
        spec.pool.resource_slice_count,
        tuple(devices),
        {each.name: _counters(each.counters) for each in spec.shared_counters},
        spec.node_name,
    )


def read_taint_rule(raw: Raw) -> DeviceTaintRule:
    """A criterion that Muster does not know is left out, so the rule taints more, never less."""
    found = msgspec.json.decode(raw, type=wire.Object)
    spec = msgspec.json.decode(found.spec, type=wire.RuleSpec)
    if (chosen := spec.device_selector) is None:
        return DeviceTaintRule(found.metadata.name, ())
    return DeviceTaintRule(
        found.metadata.name,
        _taints([spec.taint]),
        chosen.driver,
        chosen.pool,
        chosen.device,
        chosen.device_class_name,
        _expressions(chosen.selectors),
    )


def read_template(raw: Raw) -> ResourceClaimTemplate:
    found = msgspec.json.decode(raw, type=wire.Object)
    spec = msgspec.json.decode(found.spec, type=wire.TemplateSpec).spec
    return ResourceClaimTemplate(found.metadata.key, _claim_spec(bytes(spec)))


def read_claim(raw: Raw) -> ResourceClaim:
    found = msgspec.json.decode(raw, type=wire.Claim)
    metadata, status = found.metadata, found.status
    return ResourceClaim(
        metadata.key,
        metadata.uid,
        metadata.resource_version,
        _claim_spec(bytes(found.spec)),
        None if status.allocation is None else _allocation(status.allocation),
        status.reserved_for,
        metadata.finalizers,
        metadata.annotations,
        controller_uid=next((o.uid for o in metadata.owner_references if o.controller), ""),
        terminating=metadata.deletion_timestamp is not None,
    )


def _device(device: wire.Device, spec: wire.SliceSpec, problem: str) -> Device:
    identity = DeviceId(spec.driver, spec.pool.name, device.name)
    where = device if spec.per_device_node_selection else spec
    if where.node_name or where.all_nodes:
        nodes = NodeSelection(where.node_name)
    else:
        nodes = NodeSelection(terms=(where.node_selector or wire.NodeSelector()).terms)
    if len(nodes.terms or ()) > 1:
        problem = "a nodeSelector of several terms"
    try:
        return Device(
            identity,
            nodes,
            device.attributes,
            {name: _capacity(capacity) for name, capacity in device.capacity.items()},
            tuple((use.counter_set, _counters(use.counters)) for use in device.consumes_counters),
            _taints(device.taints),
            device.allow_multiple_allocations,
            device.binds_to_node,
            problem or (_BINDING_CONDITIONS if device.binding_conditions else ""),
        )
    except InputError as error:
        return Device(identity, nodes, device.attributes, problem=f"a bad amount: {error}")


def _capacity(capacity: wire.Capacity) -> Capacity:
    if (policy := capacity.request_policy) is None:
        return Capacity(_milli(capacity.value))
    valid = policy.valid_range
    default, least, most, step = (
        None if each is None else _milli(each)
        for each in (policy.default, valid.min, valid.max, valid.step)
    )
    values = tuple(map(_milli, policy.valid_values))
    return Capacity(_milli(capacity.value), default, values, least, most, step)


def _taints(taints: Iterable[wire.Taint]) -> tuple[Taint, ...]:
    """The API has consumers treat every other effect as `None`."""
    barring = (each for each in taints if each.effect in ("NoSchedule", "NoExecute"))
    return tuple(Taint(each.key, each.effect, each.value) for each in barring)


@lru_cache(maxsize=128)
def _claim_spec(raw: bytes) -> ClaimSpec:
    try:
        spec, unknown = wire.read_spec(raw, wire.ClaimSpec)
        if unknown:
            return ClaimSpec(problem=_first_unknown(unknown))
        devices = spec.devices
        return ClaimSpec(
            tuple(map(_alternatives, devices.requests or ())),
            tuple(map(_constraint, devices.constraints)),
            tuple(Config(_opaque(each), each.requests) for each in devices.config),
        )
    except (msgspec.ValidationError, InputError) as error:
        return ClaimSpec(problem=f"a bad spec: {error}")


def _alternatives(request: wire.Request) -> tuple[Request, ...]:
    if (request.exactly is None) == (not request.first_available):
        raise InputError(f"request {quoted(request.name)} needs either exactly or firstAvailable")
    if request.exactly is not None:
        return (_request(request.name, request.exactly, request.exactly.admin_access),)
    return tuple(_request(f"{request.name}/{each.name}", each) for each in request.first_available)


def _request(name: str, wanted: wire.Wanted, admin_access: bool = False) -> Request:
    if wanted.allocation_mode not in ("ExactCount", "All"):
        raise InputError(f"allocationMode {quoted(wanted.allocation_mode)} is unknown to Muster")
    if wanted.count < 0:
        raise InputError(f"request {quoted(name)} has a negative count")
    return Request(
        name,
        wanted.device_class_name,
        None if wanted.allocation_mode == "All" else wanted.count or 1,
        _expressions(wanted.selectors),
        admin_access,
        wanted.tolerations,
        _amounts(wanted.capacity.requests),
    )


def _constraint(constraint: wire.Constraint) -> Constraint:
    match, distinct = constraint.match_attribute, constraint.distinct_attribute
    if bool(match) == bool(distinct):
        raise InputError("a constraint needs either matchAttribute or distinctAttribute")
    return Constraint(match or distinct, bool(distinct), constraint.requests)


def _allocation(allocation: wire.Allocation) -> Allocation:
    devices = allocation.devices
    nodes = NodeSelection()
    if allocation.node_selector is not None:
        match terms := allocation.node_selector.terms:
            case [NodeTerm((), [Requirement("metadata.name", "In", [name])])]:
                nodes = NodeSelection(name)
            case _:
                nodes = NodeSelection(terms=terms)
    return Allocation(
        tuple(map(_result, devices.results)),
        nodes,
        tuple(Config(_opaque(each), each.requests, each.source) for each in devices.config),
        _BINDING_CONDITIONS if any(each.binding_conditions for each in devices.results) else "",
    )


def _result(result: wire.Result) -> Result:
    try:
        consumed = None if result.share_id is None else _amounts(result.consumed_capacity)
    except InputError:
        consumed = None  # A share of unknown size takes the whole device.
    device = DeviceId(result.driver, result.pool, result.device)
    return Result(result.request, device, bool(result.admin_access), consumed)


def _first_unknown(paths: Iterable[wire.Path]) -> str:
    for path in paths:
        name = ".".join(part for part in path if isinstance(part, str))
        return f"the field {quoted(name)}, which Muster does not know"
    return ""


def _expressions(selectors: Iterable[wire.Selector]) -> tuple[str, ...]:
    return tuple(each.cel.expression for each in selectors if each.cel)


def _opaque(config: wire.ClassConfig) -> bytes:
    return msgspec.json.encode(config.opaque, order="sorted")


def _counters(counters: Mapping[str, wire.Counter]) -> Amounts:
    return _amounts({name: counter.value for name, counter in counters.items()})


def _amounts(quantities: Mapping[str, wire.Quantity]) -> Amounts:
    return tuple(sorted((name, _milli(each)) for name, each in quantities.items()))


def _milli(quantity: wire.Quantity) -> int:
    return parse_milli(str(quantity))
