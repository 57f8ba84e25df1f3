"""The workloads to try next: sorted by rank within each tenant, and the tenants by their turn.

A refusal costs a tenant no share, so by share alone a backlog that fits nowhere would keep its turn
until all of it had been tried. So a tenant with many refusals in a row lets the others pass.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import islice, takewhile
from operator import attrgetter
from typing import TypeAlias

from sortedcontainers import SortedKeyList, SortedList

from muster.framework import Tenant
from muster.framework.framework import SortKey
from muster.framework.holds import Rank, Reservation
from muster.model.gangs import GangKey
from muster.state.queue.aging import Aging
from muster.state.queue.order import Borrowing, TenantOrder, Workload

REFUSALS_PER_TURN = 64
_LOOK_AHEAD = 16

ByRank: TypeAlias = "SortedKeyList[Workload, tuple[Rank, GangKey]]"
# Urgency, turns wasted on refusals, guarantees, how long nodes have drained, the plugins' keys.
Turn: TypeAlias = tuple[int, int, Borrowing, float, SortKey, Rank, Tenant]
_BEFORE_FAIR_SHARE = 4  # How many terms of a turn no wait can outrank.


def by_rank() -> ByRank:
    return SortedKeyList(key=attrgetter("rank", "key"))


class ActiveQueue:
    def __init__(
        self, order: TenantOrder, reservations: Mapping[GangKey, Reservation], aging: Aging | None
    ) -> None:
        self._order = order
        self._reservations = reservations
        self._aging = aging
        self._workloads: dict[Tenant, ByRank] = {}
        self._refusals: dict[Tenant, int] = {}  # Since the tenant last had nothing to try.
        self._turns: SortedList[Turn] = SortedList()
        self._turn_of: dict[Tenant, Turn] = {}
        self._outdated: set[Tenant] = set()

    def __bool__(self) -> bool:
        return bool(self._workloads)

    def add(self, workload: Workload) -> None:
        if workload.tenant not in self._workloads:
            self._workloads[workload.tenant] = by_rank()
        self._workloads[workload.tenant].add(workload)
        self._outdated.add(workload.tenant)

    def remove(self, workload: Workload) -> None:
        tenant = workload.tenant
        own = self._workloads[tenant]
        own.pop(0) if own[0] is workload else own.remove(workload)
        self._outdated.add(tenant)
        if not own:
            del self._workloads[tenant]
            self._refusals.pop(tenant, None)
            self._outdated.remove(tenant)
            if turn := self._turn_of.pop(tenant, None):
                self._turns.remove(turn)

    def has_ahead_of(self, workload: Workload) -> bool:
        """Whether a better-ranked workload of the same tenant is active."""
        own = self._workloads.get(workload.tenant)
        return own is not None and own[0].rank < workload.rank

    def count_refusal(self, tenant: Tenant) -> None:
        if tenant in self._workloads:
            self._refusals[tenant] = self._refusals.get(tenant, 0) + 1
            self._outdated.add(tenant)

    def first(self) -> Workload:
        if len(self._workloads) == 1:
            return next(iter(self._workloads.values()))[0]
        outdated = self._outdated | (self._order.take_moved() & self._workloads.keys())
        self._outdated = set()
        for tenant in outdated:
            if old := self._turn_of.get(tenant):
                self._turns.remove(old)
            self._turn_of[tenant] = turn = self.turn(self._workloads[tenant][0])
            self._turns.add(turn)
        return self._workloads[self._turns[0][-1]][0]

    def or_older(self, first: Workload) -> Workload:
        """The first workload, or the one whose long wait outranks the first's fair share."""
        if self._aging and len(self._workloads) > 1 and self._aging.can_delay(first):
            older = (w for w in self._rivals() if self._aging.goes_before(w.tenant, w.rank, first))
            return min(older, key=attrgetter("rank.created"), default=first)
        return first

    def _rivals(self) -> Iterator[Workload]:
        """Each tenant's first workload, if nothing but fair share keeps it from the first turn."""
        best = self._turns[0][:_BEFORE_FAIR_SHARE]
        priorities: dict[str, int] = {}  # Of the first workload of each queue.
        for turn in takewhile(lambda each: each[:_BEFORE_FAIR_SHARE] == best, self._turns):
            workload = self._workloads[turn[-1]][0]
            priority = workload.unit.priority
            if priority >= priorities.setdefault(workload.tenant.queue, priority):
                yield workload

    def turn(self, workload: Workload) -> Turn:
        tenant, reservation = workload.tenant, self._reservations.get(workload.key)
        urgency, borrows, key, rank = self._order.position(workload)
        wasted = self._refusals.get(tenant, 0) // REFUSALS_PER_TURN
        if any(borrows) and self._order.has_unused_guarantee(workload.unit):
            borrows = self._with_those_behind(tenant, borrows)
        return (
            urgency,
            wasted,
            borrows,
            reservation.since if reservation else math.inf,
            key,
            rank,
            tenant,
        )

    def _with_those_behind(self, tenant: Tenant, borrows: Borrowing) -> Borrowing:
        """A tenant whose later workloads are within a guarantee goes before mere borrowers."""
        for each in islice(self._workloads.get(tenant, ()), 1, _LOOK_AHEAD):
            later = self._order.borrowing(tenant.queue, each.unit.resources)
            borrows = tuple(min(own, other + 1) for own, other in zip(borrows, later, strict=True))
        return borrows
