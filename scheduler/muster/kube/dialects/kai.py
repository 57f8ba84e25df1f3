"""KAI: its pod annotation, and the PodGroup of `scheduling.run.ai` with its tree of sub-groups.

The annotations for topology and segments work in any gang, so `settings.py` reads those.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

import msgspec

from muster.kube.dialects.adapter import Adapter, Report, Status, placed_in
from muster.kube.dialects.settings import gang_name, kai_level, whole_number
from muster.model import limits
from muster.model.constraints import GpuShare
from muster.model.durations import parse_duration
from muster.model.errors import InputError, quoted
from muster.model.gangs import Dialect, GangSpec, Membership, PodGroup, Progress
from muster.model.subgroups import SubGroup
from muster.model.wire import Metadata, Wire, timestamp

_FRACTION, _MEMORY = "gpu-fraction", "gpu-memory"
_GROUP_NAME = "pod-group-name"
_SUBGROUP_NAME = "kai.scheduler/subgroup-name"
_PREEMPTIBLE = {"": None, "preemptible": True, "non-preemptible": False}


class _Constraint(Wire, frozen=True):
    topology: str = ""
    required_topology_level: str = ""
    preferred_topology_level: str = ""


class _Group(Wire, frozen=True):
    """What the PodGroup and each of its sub-groups can state."""

    name: str = ""
    parent: str | None = None
    min_member: int | None = None
    min_sub_group: int | None = None
    topology_constraint: _Constraint | None = None


class _Spec(_Group, frozen=True):
    sub_groups: tuple[_Group, ...] = ()
    queue: str = ""
    priority_class_name: str = ""
    preemptibility: Literal["", "preemptible", "non-preemptible"] = ""
    staleness_grace_period: str = ""


class Kai(Adapter):
    dialect = Dialect.KAI
    api_version = "scheduling.run.ai/v2alpha2"
    usual_schedulers = ("kai-scheduler",)
    rights = ("patch status",)

    def membership(self, pod: Metadata) -> Membership | None:
        name = pod.annotations.get(_GROUP_NAME)
        return Membership(self.dialect, name, needs_pod_group=True) if name else None

    def settings(self, metadata: Metadata, spec: object) -> GangSpec:
        wire = msgspec.convert(spec, _Spec)
        root = _tree(wire)
        repair_seconds = None
        if wire.staleness_grace_period:
            stale = parse_duration(wire.staleness_grace_period)
            repair_seconds = math.inf if stale < 0 else max(stale, 1.0)  # Below zero means never.
        tree = SubGroup(groups=root.groups, min_groups=root.min_groups) if root.groups else None
        return GangSpec(
            min_member=1 if wire.min_member is None and tree is None else root.min_pods,
            subgroups=tree,
            subgroup_label=_SUBGROUP_NAME if tree else None,
            required_topology=root.required_topology or None,
            preferred_topology=root.preferred_topology or None,
            optional_queue=wire.queue or None,
            priority_class=wire.priority_class_name or None,
            preemptible=_PREEMPTIBLE[wire.preemptibility],
            repair_seconds=repair_seconds,
        )

    def report(self, group: PodGroup, progress: Progress, now: float) -> Report:
        cause = progress.cause or progress.problem
        if cause is None or placed_in(progress) >= max(progress.min_member, 1):
            return Report({"schedulingConditions": []})
        why = {"reason": str(cause.reason), "message": cause.message}
        condition: Status = {"type": "UnschedulableOnNodePool", "status": "True", **why}
        shown = group.status.get("schedulingConditions")
        last = shown[-1] if isinstance(shown, list) and shown else None
        if isinstance(last, dict) and condition.items() <= last.items():
            return Report({})
        condition |= {"nodePool": "default", "reasons": [why], "lastTransitionTime": timestamp(now)}
        return Report({"schedulingConditions": [condition]})


def read_gpu_share(annotations: Mapping[str, str]) -> GpuShare | None:
    """The part of a card that a pod asks KAI for, with no resource request."""
    if _MEMORY in annotations:
        try:
            return GpuShare(_MEMORY, mib=whole_number(annotations[_MEMORY]))
        except InputError:
            return GpuShare(_MEMORY)
    if _FRACTION not in annotations:
        return None
    try:
        fraction = float(annotations[_FRACTION])
    except ValueError:
        fraction = math.nan
    return GpuShare(_FRACTION, fraction=fraction if 0 < fraction <= 1 else 0)


def _tree(spec: _Spec) -> SubGroup:
    limits.SUBGROUPS.check(len(spec.sub_groups))
    by_name: dict[str, _Group] = {}
    children: dict[str, list[_Group]] = defaultdict(list)
    for each in spec.sub_groups:
        if by_name.setdefault(gang_name(each.name), each) is not each:
            raise InputError(f"it has two sub-groups named {quoted(each.name)}")
        children[each.parent or ""].append(each)
    for parent, (first, *_) in children.items():
        if parent and parent not in by_name:
            whose = f"the parent {quoted(parent)} of the sub-group {quoted(first.name)}"
            raise InputError(f"{whose} does not exist")

    def build(group: _Group, name: str, topology: str, depth: int) -> SubGroup:
        limits.SUBGROUP_DEPTH.check(depth)
        below = children.pop(name, [])
        _check_minimums(group, f"the sub-group {quoted(name)}" if name else "it", len(below))
        rule = group.topology_constraint or _Constraint()
        topology = rule.topology or topology
        required, preferred = (
            kai_level(level, topology) if level else ()
            for level in (rule.required_topology_level, rule.preferred_topology_level)
        )
        return SubGroup(
            name,
            group.min_member or 0,
            tuple(build(each, each.name, topology, depth + 1) for each in below),
            min_groups=group.min_sub_group,
            required_topology=required,
            preferred_topology=preferred,
        )

    root = build(spec, "", "", 0)
    if children:  # Every parent exists, so what the root does not lead to hangs from a cycle.
        name, seen = next(iter(children)), set()
        while name not in seen:
            seen.add(name)
            name = by_name[name].parent or ""
        raise InputError(f"the parents of the sub-group {quoted(name)} form a cycle")
    return root


def _check_minimums(group: _Group, which: str, children: int) -> None:
    pods, groups = group.min_member or 0, group.min_sub_group or 0
    if min(pods, groups) < 0:
        raise InputError(f"{which} has a minMember or minSubGroup of {min(pods, groups)}")
    if pods and groups:
        raise InputError(f"{which} has both minMember and minSubGroup")
    if groups > children:
        raise InputError(f"{which} has a minSubGroup of {groups}, but {children} sub-groups")
