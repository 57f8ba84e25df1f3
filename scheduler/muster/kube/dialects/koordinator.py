"""Koordinator: its annotations, the lightweight labels, and `scheduling.sigs.k8s.io`.

Koordinator replaces a malformed optional value with the default, and so does this adapter. A gang
group that is over a limit is refused, since ignoring the list would split the group.
"""

from collections.abc import Callable
from typing import TypeVar

from muster.kube.dialects import settings
from muster.kube.dialects.adapter import Adapter, Report, placed_in, pods_in
from muster.kube.dialects.scheduler_plugins import FINAL_PHASES, phase_after_start, status_with
from muster.model import limits
from muster.model.causes import Cause, Reason
from muster.model.errors import InputError
from muster.model.gangs import Dialect, GangSpec, MatchPolicy, Membership, PodGroup, Progress
from muster.model.wire import Metadata

T = TypeVar("T")

_PREFIX = "gang.scheduling.koordinator.sh"
_SIG_PREFIX = "pod-group.scheduling.sigs.k8s.io"
_NO_SIZE = Cause(Reason.WAITING_FOR_POD_GROUP, f"No member has {_PREFIX}/min-available.")


class Koordinator(Adapter):
    dialect = Dialect.KOORDINATOR
    api_version = "scheduling.sigs.k8s.io/v1alpha1"
    usual_schedulers = ("koord-scheduler",)

    def membership(self, pod: Metadata) -> Membership | None:
        if name := pod.labels.get(_SIG_PREFIX):
            return Membership(self.dialect, name, needs_pod_group=True)
        name = pod.labels.get(f"{_SIG_PREFIX}/name") or pod.annotations.get(f"{_PREFIX}/name")
        if not name:
            return None
        wait = _optional(pod, "waiting-time", settings.positive_seconds)
        spec = _size(pod).over(GangSpec(wait_seconds=wait)).over(_shared_settings(pod))
        return Membership(self.dialect, name, spec)

    def settings(self, metadata: Metadata, spec: object) -> GangSpec:
        return super().settings(metadata, spec).over(_shared_settings(metadata))

    def report(self, group: PodGroup, progress: Progress, now: float) -> Report:
        before = group.status.get("phase") or "Pending"
        if before in FINAL_PHASES:
            return Report({})
        quorum, placed = max(progress.min_member, 1), placed_in(progress)
        if placed >= quorum:
            phase = phase_after_start(progress) or "Scheduled"
        elif placed:
            phase = "Scheduling"
        elif pods_in(progress) >= (quorum if before == "Pending" else 1):
            phase = "PreScheduling"
        else:
            phase = "Pending"
        return Report(status_with(phase, group, progress, now) | {"scheduled": placed})


def _size(pod: Metadata) -> GangSpec:
    for key, table in (
        (f"{_SIG_PREFIX}/min-available", pod.labels),
        (f"{_PREFIX}/min-available", pod.annotations),
    ):
        if key in table:
            try:
                return GangSpec(min_member=settings.whole_number(table[key], least=0))
            except InputError as error:
                return GangSpec(size_problem=settings.invalid(key, error))
    return GangSpec(size_problem=_NO_SIZE)


def _shared_settings(metadata: Metadata) -> GangSpec:
    """The annotations that work on a pod and on a PodGroup alike."""
    annotations = metadata.annotations
    policy = annotations.get(f"{_PREFIX}/match-policy") or annotations.get(
        f"{_SIG_PREFIX}/match-policy", ""
    )
    try:
        group = _optional(metadata, "groups", lambda text: _gang_ids(text, metadata.namespace))
    except limits.LimitError as error:
        return GangSpec(problem=settings.invalid(f"{_PREFIX}/groups", error))
    return GangSpec(
        total_members=_optional(metadata, "total-number", settings.whole_number),
        mode=_optional(metadata, "mode", settings.mode),
        gang_group=group,
        match_policy=MatchPolicy(policy)
        if policy in tuple(MatchPolicy)
        else MatchPolicy.ONCE_SATISFIED,
    )


def _gang_ids(text: str, namespace: str) -> tuple[str, ...] | None:
    """Accepts any text as a gang's name, since rejecting the list would split the gang group."""
    limits.ANNOTATION_LENGTH.check(len(text))
    ids = {name if "/" in name else f"{namespace}/{name}" for name in settings.json_names(text)}
    limits.GANG_GROUP_SIZE.check(len(ids))
    return tuple(sorted(ids)) or None


def _optional(metadata: Metadata, name: str, read: Callable[[str], T]) -> T | None:
    text = metadata.annotations.get(f"{_PREFIX}/{name}")
    try:
        return None if text is None else read(text)
    except limits.LimitError:
        raise
    except InputError:
        return None
