"""Decides which holds of waiting gangs another gang may displace, or backfill."""

from collections.abc import Collection, Container, Iterable
from operator import attrgetter, le

from muster.framework import Hold, HoldKind
from muster.model.gangs import GangKey
from muster.model.resources import Resources, total
from muster.state.cache.holds import WAITING, HoldCache
from muster.state.queue.aging import Aging
from muster.state.queue.order import TenantOrder, Urgency, Workload, between_queues
from muster.state.quota.ledger import QuotaLedger

_FOR_PENDING_MEMBERS = HoldKind.PARTIAL, HoldKind.RESERVATION
_NOT_RESERVED = tuple(kind for kind in HoldKind if kind is not HoldKind.RESERVATION)


class Displacement:
    def __init__(
        self, holds: HoldCache, accounts: QuotaLedger, order: TenantOrder, aging: Aging
    ) -> None:
        self._holds = holds
        self._accounts = accounts
        self._order = order
        self._aging = aging

    def displaceable_by(self, workload: Workload, gang_group: Collection[GangKey]) -> list[Hold]:
        """The holds that a gang group may end in order to start, the lowest-ranked first."""
        holds: list[Hold] = []
        if not self._holds.any_waiting:
            return holds
        # A reservation lies on top of what is there, but keeps no gang from its own holds.
        own = (hold for key in gang_group for hold in self._holds.of(key, *_NOT_RESERVED))
        covered = {hold.node for hold in own}
        for kind in WAITING:
            for owner, table in self._holds.by_owner(kind).items():
                if owner in gang_group:
                    continue
                if self.lets_start(next(iter(table.values())), workload):
                    holds += table.values()
                elif covered and kind is HoldKind.RESERVATION:
                    holds += (each for each in table.values() if each.node in covered)
        return sorted(holds, key=attrgetter("rank"), reverse=True)

    def outranked(self, workload: Workload, displaceable: Iterable[Hold]) -> set[GangKey]:
        """The owners of those of these holds that also give way to the gang's own reservation."""
        one_of_each = {hold.owner: hold for hold in displaceable}
        return {owner for owner, hold in one_of_each.items() if self.gives_way(hold, workload)}

    def usable_by(self, workload: Workload, gang_group: Collection[GangKey]) -> list[Hold]:
        """A gang group's own holds, and those that it may displace."""
        own = (hold for key in gang_group for hold in self._holds.of(key, *WAITING))
        return [*own, *self.displaceable_by(workload, gang_group)]

    def backfillable(self, until: float, excluded: Container[GangKey]) -> list[Hold]:
        """The reservations of gangs that are not expected to start before a time."""
        return [
            hold
            for owner, table in self._holds.by_owner(HoldKind.RESERVATION).items()
            if owner not in excluded and self.starts_after(owner, until)
            for hold in table.values()
        ]

    def starts_after(self, owner: GangKey, time: float) -> bool:
        reservation = self._holds.reservations.get(owner)
        start = reservation.likely_start(self._accounts.now) if reservation else None
        return start is not None and time <= start

    def lets_start(self, hold: Hold, workload: Workload) -> bool:
        """Whether a gang may take held room in order to start now. A guarantee beats any wait."""
        if lead := _lead_in_urgency(workload, hold):
            return lead > 0
        accounts, unit = self._accounts, workload.unit
        queue, cost = unit.tenant, unit.resources
        if (
            self._is_ahead(workload, hold)
            if hold.pod.queue == queue
            else self.gives_way(hold, workload)
        ):
            return True
        if hold.kind not in _FOR_PENDING_MEMBERS:
            return False
        # Protected work is within its guarantee by definition, and other work may replace some.
        replaces = unit.may_evict and accounts.has_priority_below(queue, unit.priority)
        could_be = (replaces or not unit.preemptible) and accounts.could_guarantee(queue, cost)
        if not (could_be or accounts.may_reclaim(queue, cost)):
            return False
        if hold.pod.queue != queue:
            taker = accounts.levels.parting(queue, hold.pod.queue).taker
            if not unit.preemptible or accounts.is_within(taker, queue, cost):
                return True
        # Reserved room that is not idle takes an eviction, and that the actions will judge.
        evicts = unit.may_evict and hold.kind is HoldKind.RESERVATION
        return evicts and not self._holds.has_idle_room(hold.owner)

    def gives_way(self, hold: Hold, workload: Workload) -> bool:
        """Whether a gang may take held room, even if only to reserve it for itself."""
        unit, queue = workload.unit, hold.pod.queue
        lead = _lead_in_urgency(workload, hold)
        if lead < 0 or (lead and workload.rank.urgency != Urgency.FRONT):
            return lead > 0
        accounts, ahead = self._accounts, lead > 0 or self._is_ahead(workload, hold)
        if not accounts.tree.guaranteed or (queue == unit.tenant and not ahead):
            return ahead
        if queue == unit.tenant:
            # Were a borrower to win here, it could lose to another queue, which would lose in turn.
            ours, theirs = (
                self._order.borrowing(queue, c) for c in (unit.resources, self._cost(hold))
            )
            return all(map(le, ours, theirs))
        # Between queues, a guarantee beats borrowing.
        claim = accounts.levels.parting(unit.tenant, queue)
        if ahead == accounts.is_within(claim.taker, unit.tenant, unit.resources):
            return ahead
        return not accounts.is_within(claim.givers[-1], queue, self._cost(hold))

    def _cost(self, hold: Hold) -> Resources:
        """What all of one gang's holds of this kind cost."""
        charges = self._accounts.charges(hold.pod.queue)
        uids = self._holds.by_owner(hold.kind)[hold.owner]
        return total(charges[uid].cost for uid in uids if uid in charges)

    def _is_ahead(self, workload: Workload, hold: Hold) -> bool:
        rank, unit, reserved = workload.rank, workload.unit, hold.kind is HoldKind.RESERVATION
        tenant, priority = hold.tenant, hold.pod.priority
        if tenant.queue != unit.tenant:  # Between queues, priority means nothing.
            if not reserved:
                # Some fixed order is needed, or two gangs could each hold what the other lacks.
                return hold.kind is HoldKind.PARTIAL and rank.arrival < hold.rank.arrival
        elif not reserved or tenant == workload.tenant:
            return rank < hold.rank
        elif priority != unit.priority:
            return unit.priority > priority
        theirs, ours = map(self._holds.reservations.get, (hold.owner, workload.key))
        if theirs and ours and theirs.since != ours.since:
            # One gang at a time collects nodes as they come free, or several would each sit on a
            # part of what they need.
            return ours.since < theirs.since
        # Fair shares keep shifting, so they may undo only a reservation that has idled nothing.
        draining = self._holds.is_draining(hold.owner)
        if draining or self._aging.goes_before(tenant, hold.rank, workload):
            return False
        return self._order.key(workload.tenant, unit.priority) < self._order.key(tenant, priority)


def _lead_in_urgency(workload: Workload, hold: Hold) -> int:
    """Above zero if the gang is more urgent than the hold's owner, and below zero if less."""
    lead = hold.rank.urgency - workload.rank.urgency
    if not lead or hold.pod.queue == workload.tenant.queue:
        return lead
    return between_queues(hold.rank).urgency - between_queues(workload.rank).urgency
