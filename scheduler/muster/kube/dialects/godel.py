"""Gödel: its PodGroup shows the same phases, conditions, messages and lock as under Gödel."""

from collections.abc import Iterator
from typing import Any

import msgspec

from muster.kube.dialects.adapter import (
    Adapter,
    CommonSpec,
    Report,
    conditions_of,
    placed_in,
    pods_in,
    put_condition,
)
from muster.kube.dialects.settings import label_key, unsupported
from muster.model.causes import Cause, Reason
from muster.model.errors import InputError
from muster.model.gangs import Dialect, GangSpec, Membership, PodGroup, Progress
from muster.model.steps import GODEL_API, GODEL_LOCK, LOCKED_FOR_BINDS
from muster.model.wire import Metadata, NodeSelector, Wire, timestamp

_LOCKED_FOR_TIMEOUT = "pg-controller"
_GROUP_NAME = "godel.bytedance.com/pod-group-name"


class _Term(Wire, frozen=True):
    topology_key: str = ""


class _Rules(Wire, frozen=True):
    required: tuple[_Term, ...] | None = None
    preferred: tuple[_Term, ...] | None = None
    node_selector: NodeSelector | None = None


class _Affinity(Wire, frozen=True):
    pod_group_affinity: _Rules | None = None
    pod_group_anti_affinity: _Rules | None = None


class _Spec(CommonSpec, frozen=True):
    affinity: _Affinity | None = None


class Godel(Adapter):
    dialect = Dialect.GODEL
    api_version = GODEL_API
    usual_schedulers = ("godel-scheduler",)

    def membership(self, pod: Metadata) -> Membership | None:
        name = pod.annotations.get(_GROUP_NAME) or pod.labels.get(_GROUP_NAME)
        return Membership(self.dialect, name, needs_pod_group=True) if name else None

    def settings(self, metadata: Metadata, spec: object) -> GangSpec:
        wire = msgspec.convert(spec, _Spec)
        if wire.min_member < 1:
            raise InputError(f"minMember is {wire.min_member}, and must be at least 1")
        rules = (wire.affinity and wire.affinity.pod_group_affinity) or _Rules()
        return GangSpec(
            min_member=wire.min_member,
            priority_class=wire.priority_class_name or None,
            required_topology=_keys(rules.required),
            preferred_topology=_keys(rules.preferred),
            nodes=(rules.node_selector and rules.node_selector.node_selector_terms) or None,
            problem=_problem(metadata, wire),
        )

    def finish(self, group: PodGroup, metadata: Metadata, spec: object) -> PodGroup:
        timeout = msgspec.convert(spec, _Spec).timeout_seconds
        lock, phase = metadata.annotations.get(GODEL_LOCK), group.status.get("phase")
        return msgspec.structs.replace(
            group,
            deadline=group.created + timeout if timeout and phase != "Scheduled" else None,
            timed_out=phase == "Timeout" or lock == _LOCKED_FOR_TIMEOUT,
            needs_lock=lock is None,
        )

    def report(self, group: PodGroup, progress: Progress, now: float) -> Report:
        transitions = list(_transitions(group, progress))
        lock = _lock(group, progress, transitions[-1][0] if transitions else "")
        if not transitions:
            return Report({}, lock)
        conditions = conditions_of(group)
        status: dict[str, Any] = {"phase": transitions[-1][0], "conditions": conditions}
        for phase, message in transitions:
            condition = {"phase": phase, "status": "True", "reason": phase}
            condition["lastTransitionTime"] = timestamp(now)
            put_condition(
                conditions, condition | ({"message": message} if message else {}), "phase"
            )
            if phase == "PreScheduling":
                status["scheduleStartTime"] = timestamp(now)
        if progress.owners:
            owners = (f"{kind}/{group.key.namespace}/{name}" for kind, name in progress.owners)
            status["occupiedBy"] = ",".join(sorted(owners))
        phase, message = transitions[-1]
        return Report(status, lock, events=(("PGController", message or phase),))


def _lock(group: PodGroup, progress: Progress, new_phase: str) -> dict[str, str]:
    """The first to take the lock keeps it."""
    if group.needs_lock and new_phase == "Timeout":
        return {GODEL_LOCK: _LOCKED_FOR_TIMEOUT}
    if group.needs_lock and (progress.planned or new_phase == "Scheduled"):
        return {GODEL_LOCK: LOCKED_FOR_BINDS}
    return {}


def _problem(metadata: Metadata, spec: _Spec) -> Cause | None:
    if metadata.deletion_timestamp:
        return Cause(Reason.WAITING_FOR_POD_GROUP, "Its PodGroup is being deleted.")
    if spec.affinity and (apart := spec.affinity.pod_group_anti_affinity) and apart.required:
        return unsupported("spec.affinity.podGroupAntiAffinity.required of a PodGroup")
    return None


def _keys(terms: tuple[_Term, ...] | None) -> tuple[str, ...] | None:
    return tuple(label_key(term.topology_key) for term in terms or ()) or None


def _transitions(group: PodGroup, progress: Progress) -> Iterator[tuple[str, str]]:
    """Every phase passed since the last write, with Gödel's exact message for it."""
    phase, quorum = group.status.get("phase"), progress.min_member
    if phase in ("Scheduled", "Timeout"):
        return
    if phase in ("Running", "Finished", "Failed"):
        yield "Scheduled", f"Change {phase} to scheduled for compatibility"
        return
    if phase not in ("Pending", "PreScheduling"):
        yield (phase := "Pending"), ""
    created = pods_in(progress) >= max(quorum, 1)
    if phase == "Pending" and created:
        yield "PreScheduling", f"More than {quorum} pods has been created but not fully scheduled"
    begun = progress.running or progress.succeeded or progress.failed
    if (begun or placed_in(progress) >= max(quorum, 1)) and not group.timed_out:
        yield "Scheduled", f"More than {quorum} pods has been scheduled"
        return
    if phase == "PreScheduling" and not created:
        yield "Pending", f"Less than {quorum} pods has been created"
    if progress.timed_out:
        yield "Timeout", f"Can't schedule pods for {group.key} before timeout"
