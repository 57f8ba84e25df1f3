"""Hands an admitted gang group to a cycle, with all that the cycle may use. Nothing is changed."""

import math
from collections.abc import Sequence

from msgspec import Struct

from muster.framework import BindContext, Demand, Hold, HoldKind, SchedulingContext, Snapshot
from muster.framework.accounts import Accounts
from muster.framework.holds import Rank
from muster.framework.victims import Occupancy
from muster.model.gangs import GangKey, Mode, PodGroup
from muster.model.pods import Pod
from muster.state.admission.demands import Admitted
from muster.state.admission.waiting_gangs import AdmittedGroup
from muster.state.cache.holds import HoldCache
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.phases import HalfBound
from muster.state.gangs.status import GangStatus
from muster.state.queue.displacement import Displacement
from muster.state.queue.order import Workload

_LONGEST_BIND_SECONDS = 60  # The API server gives up on a request after this long.


class Attempt(Struct, frozen=True):
    """The one plan that is open. The state does not change until it is closed."""

    workload: Workload  # Of the gang whose turn it is.
    queued_at: float
    periodic: bool  # Nothing but the periodic retry had it tried.
    gangs: dict[Gang, Admitted]
    own_holds: list[Hold]
    displaceable: list[Hold]
    backfillable: list[Hold]
    context: SchedulingContext
    probes: str = ""  # The plan whose gangs it only looks for other room for.

    @property
    def gang(self) -> GangKey:
        return self.workload.key

    @property
    def groups_to_lock(self) -> list[PodGroup]:
        """Gödel's PodGroups whose lock must be stored before any bind.

        This leader times out no gang that has had a plan, nor does the next one that has a bound
        member. So only a deadline that could pass while a Binding is on its way needs the lock now.
        """
        soon = self.context.now + _LONGEST_BIND_SECONDS
        groups = (each.status.pod_group for each in self.gangs.values())
        return [g for g in groups if g and g.needs_lock and (g.deadline or math.inf) < soon]


class Attempts:
    def __init__(
        self,
        holds: HoldCache,
        accounts: Accounts,
        gangs: GangCache,
        displacement: Displacement,
        max_hold_seconds: float,
    ) -> None:
        self._holds = holds
        self._accounts = accounts
        self._gangs = gangs
        self._displacement = displacement
        self._max_hold_seconds = max_hold_seconds

    def open(
        self,
        group: AdmittedGroup,
        snapshot: Snapshot,
        occupancy: Occupancy,
        preparing: Sequence[BindContext],
    ) -> Attempt:
        (workload, queued_at, periodic), gangs = group.popped, group.gangs
        own, others, backfillable = group.own_holds, group.displaceable, []
        now, wait = self._accounts.now, next(iter(gangs)).wait
        context = SchedulingContext(
            tuple([each.demand for each in gangs.values()]),
            self._with_nominees(gangs, snapshot.without(_places(own)) if own else snapshot),
            now,
            self._accounts,
            occupancy,
            self._max_hold_seconds,
            displaceable=_places(others),
            holds_partial=True,
            preparing=preparing,
            waiting_since=wait.since or now,
            evict_after=wait.evict_after,
            reserve_after=wait.reserve_after,
            stalls=wait.stalls,
            move_after=wait.move_after,
        )
        has_pending = False
        for gang, admitted in gangs.items():
            has_pending |= bool(gang.members.pending)
            context.holds_partial &= _holds_partial(gang, admitted.status, now)
            if excluded := gang.phase.excluded_nodes:
                context.excluded_nodes |= {node for node, until in excluded.items() if now < until}
        if not has_pending:  # It only wants its holds back.
            context.evict_after = context.reserve_after = context.move_after = math.inf
            context.holds_partial = False
        if reservations := self._holds.reservations:
            keys = {gang.key for gang in gangs}
            backfillable = self._backfillable(gangs, keys | {hold.owner for hold in others})
            context.backfill = _places(backfillable)
            yielding = keys | self._displacement.outranked(workload, others)
            tables = self._holds.by_owner(HoldKind.RESERVATION).items()
            theirs = [table.values() for owner, table in tables if owner not in yielding]
            context.reservation = next(filter(None, (reservations.get(g.key) for g in gangs)), None)
            context.reserved_nodes = {hold.node: hold.owner for each in theirs for hold in each}
            context.may_reserve = all(next(iter(each)).tenant != workload.tenant for each in theirs)
        return Attempt(workload, queued_at, periodic, gangs, own, others, backfillable, context)

    def _backfillable(self, gangs: dict[Gang, Admitted], excluded: set[GangKey]) -> list[Hold]:
        end = backfills_until([each.demand for each in gangs.values()])
        return [] if end is None else self._displacement.backfillable(end, excluded)

    def _with_nominees(self, gangs: dict[Gang, Admitted], snapshot: Snapshot) -> Snapshot:
        """Nominated gangs go first after a restart. None may take the nodes cleared for another."""
        own = {pod.nominated for gang in gangs for pod in gang.members.pending.values()} - {""}
        for gang in self._gangs if own else ():
            for pod in () if gang.wait.since else gang.members.pending.values():
                if pod.nominated not in own and (at := snapshot.locate(pod.nominated)) is not None:
                    hold = Hold(gang.key, HoldKind.BINDING, pod, pod.nominated, 0, Rank(0, (), 0))
                    snapshot = snapshot.with_rows({at: snapshot.row(at).with_pod(pod, hold)})
        return snapshot


def backfills_until(demands: Sequence[Demand]) -> float | None:
    """When these gangs would end if they started now. None if they may not backfill."""
    if any(each.min_resources or not each.preemptible for each in demands):
        return None
    ends = [pod.ends for demand in demands for pod in demand.pods]
    return max(filter(None, ends)) if ends and None not in ends else None


def _places(holds: list[Hold]) -> tuple[tuple[Pod, str], ...]:
    return tuple([(hold.pod, hold.node) for hold in holds])


def _holds_partial(gang: Gang, status: GangStatus, now: float) -> bool:
    """Whether a gang keeps the places that it finds while it waits for the rest."""
    urgent = isinstance(gang.phase, HalfBound) or gang.has_lost_members(status.counted)
    return now >= gang.wait.hold_after and (urgent or status.spec.mode is Mode.NON_STRICT)
