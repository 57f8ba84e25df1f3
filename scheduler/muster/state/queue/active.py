"""The workloads to try next: sorted by rank within each tenant, and the tenants by their turn.

Planning costs a tenant no share, so by share alone a backlog that fits nowhere would keep its turn
until all of it had been tried. So a tenant that has wasted a turn's work lets the others pass,
until a turn's worth of workloads have started.

A workload at the front of its queue keeps its own turn among the queues. The rest of its queue is
passed over until it has had that turn.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import chain, islice, takewhile
from operator import attrgetter
from typing import TypeAlias

from sortedcontainers import SortedKeyList

from muster.framework import Tenant
from muster.framework.holds import Rank, Reservation
from muster.model.gangs import GangKey
from muster.model.resources import add_to
from muster.state.queue.aging import Aging
from muster.state.queue.order import Borrowing, TenantOrder, Urgency, Workload
from muster.state.queue.turn_order import Turn, TurnOrder

WORK_PER_TURN = 512  # In the units of `Stopwatch.work`: about 50 ms.
REFUSALS_PER_TURN = 64  # However little work each takes.
_STARTS_PER_TURN = 64
_LOOK_AHEAD = 16

ByRank: TypeAlias = "SortedKeyList[Workload, tuple[Rank, GangKey]]"
_BEFORE_FAIR_SHARE = 4  # How many terms of a turn no wait can outrank.


def by_rank() -> ByRank:
    return SortedKeyList(key=attrgetter("rank", "key"))


class ActiveQueue:
    def __init__(
        self, order: TenantOrder, reservations: Mapping[GangKey, Reservation], aging: Aging | None
    ) -> None:
        self._order = order
        self._reservations = reservations
        # The `since` of reservations that a new config has ended, until each gang is next tried.
        self.owed_turns: dict[GangKey, float] = {}
        self._aging = aging
        self._workloads: dict[Tenant, ByRank] = {}
        self._wasted: dict[Tenant, float] = {}  # Work since the tenant last had nothing to try.
        self._starts = 0
        # A turn is outdated by its tenant's workloads or wasted work, and by `take_moved`.
        self._turns = TurnOrder()
        self._outdated: set[Tenant] = set()
        self._at_front: dict[str, int] = {}  # How many workloads, by queue.

    def __bool__(self) -> bool:
        return bool(self._workloads)

    def add(self, workload: Workload) -> None:
        if workload.tenant not in self._workloads:
            self._workloads[workload.tenant] = by_rank()
        self._workloads[workload.tenant].add(workload)
        self._outdated.add(workload.tenant)
        if workload.rank.urgency == Urgency.FRONT:
            add_to(self._at_front, {workload.tenant.queue: 1}, 1)

    def remove(self, workload: Workload) -> None:
        tenant = workload.tenant
        own = self._workloads[tenant]
        own.pop(0) if own[0] is workload else own.remove(workload)
        if workload.rank.urgency == Urgency.FRONT:
            add_to(self._at_front, {tenant.queue: 1}, -1)
        self._outdated.add(tenant)
        if not own:
            del self._workloads[tenant]
            self._wasted.pop(tenant, None)
            self._outdated.remove(tenant)
            self._turns.discard(tenant)
            if not self._workloads:  # `first` takes none while the tenants come one at a time.
                self._order.take_moved()

    def of(self, tenant: Tenant) -> Iterator[Workload]:
        return iter(self._workloads.get(tenant, ()))

    def last_turn(self, tenant: Tenant) -> Turn | None:
        """The tenant's turn when `first` compared it with others, if there are any."""
        return self._turns.get(tenant) if len(self._workloads) > 1 else None

    def in_turn(self) -> Iterator[tuple[Turn, Workload]]:
        """Each tenant's first workload, as `first` last sorted them."""
        return ((turn, self._workloads[turn[-1]][0]) for turn in self._turns)

    def heads(self) -> Iterator[Workload]:
        """Each tenant's first workload, in no order."""
        return (own[0] for own in self._workloads.values())

    def in_line(self) -> Iterator[Workload]:
        """Those of `in_turn` that no workload at the front of their queue holds back."""
        return (workload for turn, workload in self.in_turn() if self._may_go(turn))

    def has_ahead_of(self, workload: Workload) -> bool:
        """Whether a better-ranked workload of the same tenant is active."""
        own = self._workloads.get(workload.tenant)
        return own is not None and own[0].rank < workload.rank

    def count_wasted(self, tenant: Tenant, work: float) -> None:
        if tenant in self._workloads:
            self._wasted[tenant] = self._wasted.get(tenant, 0) + work
            self._outdated.add(tenant)

    def count_start(self) -> None:
        """Only starts make up for waste, or two hopeless backlogs would keep the turn."""
        self._starts += 1
        if self._starts % _STARTS_PER_TURN == 0:
            self._outdated.update(self._wasted)
            left = ((tenant, work - WORK_PER_TURN) for tenant, work in self._wasted.items())
            self._wasted = {tenant: work for tenant, work in left if work > 0}

    def first(self) -> Workload:
        if len(self._workloads) == 1:
            return next(iter(self._workloads.values()))[0]
        tenants, branches = self._order.take_moved()
        outdated, self._outdated = self._outdated | (tenants & self._workloads.keys()), set()
        outdated.update(filter(None, map(self._turns.any_below, branches)))
        for tenant in outdated:
            turn = self.turn(self._workloads[tenant][0])
            self._turns.put(turn, self._order.branches_above(tenant.queue))
        turn = next(filter(self._may_go, self._turns)) if self._at_front else self._turns.first
        return self._workloads[turn[-1]][0]

    def _may_go(self, turn: Turn) -> bool:
        tenant = turn[-1]
        passed = tenant.queue in self._at_front
        return not passed or self._workloads[tenant][0].rank.urgency != Urgency.NORMAL

    def or_older(self, first: Workload) -> Workload:
        """The first workload, or the one whose long wait outranks the first's fair share."""
        if self._aging and len(self._workloads) > 1 and self._aging.can_delay(first):
            older = (
                w for w in self._rivals(first) if self._aging.goes_before(w.tenant, w.rank, first)
            )
            return min(older, key=attrgetter("rank.created"), default=first)
        return first

    def _rivals(self, first: Workload) -> Iterator[Workload]:
        """Each tenant's first workload, if nothing but fair share keeps it from the first turn."""
        best = (self._turns.get(first.tenant) or ())[:_BEFORE_FAIR_SHARE]
        turns = filter(self._may_go, self._turns)
        priorities: dict[str, int] = {}  # Of the first workload of each queue.
        for turn in takewhile(lambda each: each[:_BEFORE_FAIR_SHARE] == best, turns):
            workload = self._workloads[turn[-1]][0]
            priority = workload.unit.priority
            if priority >= priorities.setdefault(workload.tenant.queue, priority):
                yield workload

    def turn(self, workload: Workload) -> Turn:
        tenant, reservation = workload.tenant, self._reservations.get(workload.key)
        urgency, borrows, key, rank = self._order.position(workload)
        wasted = int(self._wasted.get(tenant, 0) // WORK_PER_TURN)
        if any(borrows) and self._order.has_unused_guarantee(workload.unit):
            borrows = self._with_those_behind(workload, borrows)
        return (
            urgency,
            wasted,
            borrows,
            reservation.since if reservation else self.owed_turns.get(workload.key, math.inf),
            key,
            rank,
            tenant,
        )

    def _with_those_behind(self, first: Workload, borrows: Borrowing) -> Borrowing:
        """A tenant whose later workloads are within a guarantee goes before mere borrowers."""
        tenant = first.tenant
        behind = islice(self._workloads.get(tenant, ()), 1, _LOOK_AHEAD)
        tenants = self._workloads.items() if first.rank.urgency == Urgency.FRONT else ()
        passed = (own[0] for other, own in tenants if other.queue == tenant.queue)
        for each in chain(behind, passed):
            later = self._order.borrowing(tenant.queue, each.unit.resources)
            borrows = tuple(min(own, other + 1) for own, other in zip(borrows, later, strict=True))
        return borrows
