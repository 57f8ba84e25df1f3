"""Decodes KAI's Topology and Volcano's HyperNode. A malformed one is kept, with its problem."""

from typing import Any, Literal

import msgspec

from muster.kube.dialects.settings import label_key
from muster.model import limits
from muster.model.errors import InputError
from muster.model.patterns import check_pattern
from muster.model.topologies import HyperNode, HyperNodeMembers, Level, Topology
from muster.model.wire import Metadata, Raw, Selector, Wire


class _Object(Wire, frozen=True):
    metadata: Metadata
    spec: Any = None


class _TopologySpec(Wire, frozen=True):
    levels: tuple[Level, ...] = ()


class _Exact(Wire, frozen=True):
    name: str


class _Regex(Wire, frozen=True):
    pattern: str


class _Selector(Wire, frozen=True):
    exact_match: _Exact | None = None
    regex_match: _Regex | None = None
    label_match: Selector | None = None


class _Member(Wire, frozen=True):
    type: Literal["Node", "HyperNode"]
    selector: _Selector = _Selector()


class _HyperNodeSpec(Wire, frozen=True):
    tier: int
    tier_name: str = ""
    members: tuple[_Member, ...] = ()


def read_topology(raw: Raw) -> Topology:
    wire = msgspec.json.decode(raw, type=_Object)
    try:
        levels = msgspec.convert(wire.spec, _TopologySpec).levels
        limits.TOPOLOGY_KEYS.check(len(levels))
        for level in levels:
            label_key(level.node_label)
    except (msgspec.ValidationError, InputError) as error:
        return Topology(wire.metadata.name, (), str(error))
    return Topology(wire.metadata.name, levels)


def read_hyper_node(raw: Raw) -> HyperNode:
    wire = msgspec.json.decode(raw, type=_Object)
    name, labels = wire.metadata.name, tuple(sorted(wire.metadata.labels.items()))
    try:
        spec = msgspec.convert(wire.spec, _HyperNodeSpec)
        if not 0 <= spec.tier < 2**31:
            raise InputError(f"its tier is {spec.tier}")
        nodes, hyper_nodes = (_members(spec, kind) for kind in ("Node", "HyperNode"))
    except (msgspec.ValidationError, InputError) as error:
        return HyperNode(name, 0, problem=str(error))
    return HyperNode(name, spec.tier, spec.tier_name, labels, nodes, hyper_nodes)


def _members(spec: _HyperNodeSpec, kind: str) -> HyperNodeMembers:
    selectors = [member.selector for member in spec.members if member.type == kind]
    patterns = [each.regex_match.pattern for each in selectors if each.regex_match]
    by_labels = [each.label_match.read() for each in selectors if each.label_match]
    limits.HYPER_NODE_SELECTORS.check(len(patterns) + sum(len(e.requirements) for e in by_labels))
    return HyperNodeMembers(
        tuple(each.exact_match.name for each in selectors if each.exact_match),
        tuple(map(check_pattern, patterns)),
        tuple(dict.fromkeys(by_labels)),
    )
