"""A gang as Koordinator's summary routes show it, with its field names and encodings."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TypeAlias

from msgspec import Struct

from muster.framework import HoldKind
from muster.model.gangs import MatchPolicy, Mode
from muster.model.pods import Pod
from muster.state.cache.holds import HoldCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.status import GangStatus

# Go encodes a set as an object whose values are empty objects.
GoSet: TypeAlias = dict[str, dict[str, None]]


class GangSummary(Struct, frozen=True, rename="camel"):
    name: str
    wait_time: int  # In nanoseconds.
    create_time: datetime
    mode: Mode
    gang_match_policy: MatchPolicy
    min_required_number: int
    total_children_num: int
    gang_group: list[str]
    children: GoSet
    pending_children: GoSet
    waiting_for_bind_children: GoSet
    bound_children: GoSet
    once_resource_satisfied: bool
    schedule_cycle_valid: bool
    schedule_cycle: int
    children_schedule_round_map: dict[str, int]
    gang_from: str
    has_gang_init: bool


def summarise(gang: Gang, status: GangStatus, holds: HoldCache) -> GangSummary:
    members, phase = gang.members, gang.phase
    tried = {str(members.all[u]): n for u, n in phase.last_cycles.items() if u in members.all}
    spec, group, minimum = status.spec, status.pod_group, status.minimum
    held = [hold.pod for hold in holds.of(gang.key, HoldKind.BINDING, HoldKind.PARTIAL)]
    created = min((pod.created for pod in members.all.values()), default=0.0)
    return GangSummary(
        name=str(gang.key),
        wait_time=0 if minimum is None else round(status.wait_seconds * 1e9),
        create_time=datetime.fromtimestamp(group.created if group else created, UTC),
        mode=spec.mode or Mode.STRICT,
        gang_match_policy=spec.match_policy or MatchPolicy.WAITING_AND_RUNNING,
        min_required_number=minimum or 0,
        total_children_num=max(spec.total_members or 0, minimum or 0),
        gang_group=list(spec.gang_group or [str(gang.key)]),
        children=_go_set(members.all.values()),
        pending_children=_go_set(pod for uid, pod in members.pending.items() if not holds.get(uid)),
        waiting_for_bind_children=_go_set(held),
        bound_children=_go_set(members.bound.values()),
        once_resource_satisfied=gang.started,
        schedule_cycle_valid=not phase.wait.refused,
        schedule_cycle=phase.cycles + 1,
        children_schedule_round_map=tried,
        gang_from="GangFromPodGroupCrd" if group else "GangFromPodAnnotation",
        has_gang_init=minimum is not None,
    )


def _go_set(pods: Iterable[Pod]) -> GoSet:
    return {str(pod): {} for pod in pods}
