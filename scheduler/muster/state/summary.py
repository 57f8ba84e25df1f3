"""A gang as Koordinator's summary routes show it, with its field names and encodings."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TypeAlias

from msgspec import Struct

from muster.model.gangs import MatchPolicy, Mode
from muster.model.pods import Pod
from muster.state.books import Books
from muster.state.gang import Gang
from muster.state.holds import HoldKind
from muster.state.quorum import standing_of

# Go encodes a set as an object whose values are empty objects.
PodSet: TypeAlias = dict[str, dict[str, None]]


class GangSummary(Struct, frozen=True, rename="camel"):
    name: str
    wait_time: int  # In nanoseconds.
    create_time: datetime
    mode: Mode
    gang_match_policy: MatchPolicy
    min_required_number: int
    total_children_num: int
    gang_group: list[str]
    children: PodSet
    pending_children: PodSet
    waiting_for_bind_children: PodSet
    bound_children: PodSet
    once_resource_satisfied: bool
    schedule_cycle_valid: bool
    schedule_cycle: int
    children_schedule_round_map: dict[str, int]
    gang_from: str
    has_gang_init: bool


def summarise(books: Books, gang: Gang) -> GangSummary:
    standing, members, conduct = standing_of(books, gang), gang.members, gang.conduct
    spec, group, minimum = standing.spec, standing.pod_group, standing.minimum
    held = [hold.pod for hold in books.holds.of(gang.key, HoldKind.BINDING, HoldKind.PARTIAL)]
    created = min((pod.created for pod in members.all.values()), default=0.0)
    return GangSummary(
        name=str(gang.key),
        wait_time=0 if minimum is None else round(standing.wait_seconds * 1e9),
        create_time=datetime.fromtimestamp(group.created if group else created, UTC),
        mode=spec.mode or Mode.STRICT,
        gang_match_policy=spec.match_policy or MatchPolicy.WAITING_AND_RUNNING,
        min_required_number=minimum or 0,
        total_children_num=max(spec.total_members or 0, minimum or 0),
        gang_group=list(spec.gang_group or [str(gang.key)]),
        children=_pod_set(members.all.values()),
        pending_children=_pod_set(
            pod for uid, pod in members.pending.items() if not books.holds.get(uid)
        ),
        waiting_for_bind_children=_pod_set(held),
        bound_children=_pod_set(members.bound.values()),
        once_resource_satisfied=conduct.started,
        schedule_cycle_valid=conduct.schedule_cycle_valid,
        schedule_cycle=conduct.schedule_cycle,
        children_schedule_round_map={str(members.all[uid]): n for uid, n in conduct.rounds.items()},
        gang_from="GangFromPodGroupCrd" if group else "GangFromPodAnnotation",
        has_gang_init=minimum is not None,
    )


def _pod_set(pods: Iterable[Pod]) -> PodSet:
    return {str(pod): {} for pod in pods}
