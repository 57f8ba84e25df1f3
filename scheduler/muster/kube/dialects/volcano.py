"""Volcano: its pod annotations, and the PodGroup of `scheduling.volcano.sh`.

Kubeflow's and Volcano's own operators create no pods while a PodGroup is `Pending`. So an admitted
PodGroup is `Inqueue` before it has any pods, and never returns to `Pending`.

Volcano's controller also makes a PodGroup for each pod that names none, and patches its name into
the pod at any time. Such a generated PodGroup says nothing of what the pod's author wants.
"""

from contextlib import suppress
from datetime import datetime

import msgspec

from muster.kube.dialects.adapter import (
    Adapter,
    CommonSpec,
    Report,
    Status,
    conditions_of,
    placed_in,
    pods_in,
    put_condition,
)
from muster.kube.dialects.settings import admission_mark, read_admission
from muster.kube.dialects.volcano_subgroups import (
    NetworkTopology,
    Policy,
    read_policies,
    topology_keys,
)
from muster.model.causes import Reason
from muster.model.errors import InputError
from muster.model.gangs import Dialect, GangSpec, Membership, PodGroup, Progress
from muster.model.ranks import VOLCANO_TASK
from muster.model.wire import Metadata, timestamp

_GROUP_NAME = "scheduling.k8s.io/group-name"
_NOT_ADMITTED = (None, "", "Pending")
_CLOCK_SKEW_SECONDS = 60
_GENERATED_DEFAULTS = GangSpec(min_member=1)


class _Spec(CommonSpec, frozen=True):
    min_task_member: dict[str, int] = {}
    queue: str = ""
    network_topology: NetworkTopology | None = None
    sub_group_policy: tuple[Policy, ...] = ()


class Volcano(Adapter):
    dialect = Dialect.VOLCANO
    api_version = "scheduling.volcano.sh/v1beta1"
    usual_schedulers = ("volcano",)

    def membership(self, pod: Metadata) -> Membership | None:
        if not (name := pod.annotations.get(_GROUP_NAME)):
            return None
        if _is_generated(name, pod):
            return Membership(
                self.dialect, name, _GENERATED_DEFAULTS, needs_pod_group=True, generated=True
            )
        return Membership(self.dialect, name, needs_pod_group=True)

    def settings(self, metadata: Metadata, spec: object) -> GangSpec:
        wire = msgspec.convert(spec, _Spec)
        roles = {role: least for role, least in wire.min_task_member.items() if role and least > 0}
        # Volcano ignores role minimums that add up to more than the quorum.
        applies = roles and sum(roles.values()) <= wire.quorum
        required, preferred = topology_keys(wire.network_topology)
        stated = GangSpec(
            min_member=wire.quorum,
            role_minimums=tuple(sorted(roles.items())) if applies else None,
            min_resources=wire.resources,
            priority_class=wire.priority_class_name or None,
            queue=None if wire.queue in ("", "default") else wire.queue,
            required_topology=required or None,
            preferred_topology=preferred or None,
        )
        if _is_generated(metadata.name, metadata):
            # Its pods exist already and may be in another gang, so nothing is kept free for it.
            least = wire.quorum if wire.quorum > 1 else None
            stated = msgspec.structs.replace(stated, min_member=least, min_resources=None)
        if not wire.sub_group_policy:
            return stated
        return stated.over(read_policies(wire.sub_group_policy, roles if applies else {}))

    def finish(self, group: PodGroup, metadata: Metadata, spec: object) -> PodGroup:
        at = read_admission(metadata)
        admitted = at is not None or group.status.get("phase") not in _NOT_ADMITTED
        group = msgspec.structs.replace(group, admitted=admitted, admitted_at=at)
        with suppress(InputError):  # Unreadable `limits.*` entries are treated as absent.
            group = msgspec.structs.replace(group, min_limits=msgspec.convert(spec, _Spec).limits)
        return group

    def report(self, group: PodGroup, progress: Progress, now: float) -> Report:
        status: Status = {
            "phase": _phase(group, progress),
            "running": progress.running,
            "succeeded": progress.succeeded,
            "failed": progress.failed,
        }
        conditions = conditions_of(group)
        if (condition := _condition(progress)) and (
            time := _transition_time(condition, conditions, now)
        ):
            stamp = {"lastTransitionTime": time, "transitionID": group.resource_version}
            put_condition(conditions, condition | stamp, "type")
            status["conditions"] = conditions
        enters = group.status.get("phase") in _NOT_ADMITTED and status["phase"] != "Pending"
        if enters and condition is None:  # Admission ends the wait that the condition reports.
            status["conditions"] = [c for c in conditions if c.get("type") != "Unschedulable"]
        # The time of admission tells a new leader how long to assume the group's `minResources`.
        marks = enters and not group.admitted and group.spec.min_resources and not pods_in(progress)
        return Report(status, admission_mark(group.uid, now) if marks else {})


def role_of(pod: Metadata) -> str:
    return pod.annotations.get(VOLCANO_TASK) or pod.labels.get(VOLCANO_TASK, "")


def _is_generated(name: str, metadata: Metadata) -> bool:
    """`metadata` is a pod's or the PodGroup's, whose controller is the pod's or else the pod."""
    controllers = (each.uid for each in metadata.owner_references if each.controller)
    return name == f"podgroup-{next(controllers, metadata.uid)}"


def _phase(group: PodGroup, progress: Progress) -> str:
    placed = placed_in(progress)
    if placed >= max(progress.min_member, 1):
        return "Completed" if placed == progress.succeeded + progress.failed else "Running"
    if progress.running and progress.cause and progress.cause.reason is Reason.UNSCHEDULABLE:
        return "Unknown"
    return (
        "Inqueue" if group.admitted or (progress.admitted and not progress.problem) else "Pending"
    )


def _condition(progress: Progress) -> Status | None:
    missing = max(progress.min_member, 1) - placed_in(progress)
    if missing <= 0:
        reason = "tasks in gang are ready to be scheduled"
        return {"type": "Scheduled", "status": "True", "reason": reason}
    cause = progress.cause or progress.problem
    if cause is None:
        return None
    reason = "NotEnoughResources"
    if cause.reason is Reason.WAITING_FOR_MEMBERS:
        reason = "NotEnoughPodsOfTask" if cause.topic.startswith("role ") else "NotEnoughTasks"
    message = cause.message
    if progress.admitted:
        message = f"{missing}/{pods_in(progress)} tasks in gang unschedulable: {message}"
    return {"type": "Unschedulable", "status": "True", "reason": reason, "message": message}


def _transition_time(condition: Status, conditions: list[Status], now: float) -> str | None:
    """The time to write a condition with, or None if the PodGroup's newest condition equals it.

    An outdated condition stays in the list and readers take the newest, so no two may tie.
    """
    others = (_time_of(each) for each in conditions if each.get("type") != condition["type"])
    latest = max((time for time in others if time <= now + _CLOCK_SKEW_SECONDS), default=0.0)
    if any(condition.items() <= each.items() and _time_of(each) > latest for each in conditions):
        return None
    return timestamp(max(now, latest + 1))


def _time_of(condition: Status) -> float:
    try:
        return msgspec.convert(condition.get("lastTransitionTime"), datetime).timestamp()
    except (msgspec.ValidationError, ValueError):
        return 0.0
