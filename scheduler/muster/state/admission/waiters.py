"""Owns the workloads that lack only quota. What quota there is, they keep from those behind them.

Otherwise small workloads would take each bit as it comes free, and starve a large one.
"""

import math
from collections.abc import Container, Hashable

from muster.framework.accounts import Credit
from muster.model.gangs import GangKey
from muster.model.quotas import Footprint
from muster.state.queue.active import ByRank, by_rank
from muster.state.queue.order import TenantOrder, Workload
from muster.state.quota.ledger import QuotaLedger


def names_asked(workload: Workload) -> Hashable:
    """Of a tenant's waiters that ask for the same resources, the first holds up all the others."""
    unit = workload.unit
    names = frozenset(unit.resources), frozenset(unit.footprint.usage), unit.footprint.scopes
    return workload.tenant, names, unit.preemptible, unit.may_evict


class _Waiters:
    """Workloads by what they compete for: a top-level queue, or a namespace."""

    def __init__(self) -> None:
        self._scopes: dict[str, dict[Hashable, ByRank]] = {}
        self.entries: dict[tuple[str, GangKey], tuple[str, Workload]] = {}

    def add(self, scope: str, workload: Workload) -> None:
        self.remove(workload.unit.kind, workload.key)
        self.entries[workload.unit.kind, workload.key] = scope, workload
        alike, names = self._scopes.setdefault(scope, {}), names_asked(workload)
        if names not in alike:
            alike[names] = by_rank()
        alike[names].add(workload)

    def remove(self, kind: str, key: GangKey) -> Workload | None:
        scope, workload = self.entries.pop((kind, key), ("", None))
        if workload:
            alike, names = self._scopes[scope], names_asked(workload)
            alike[names].remove(workload)
            if not alike[names]:
                del alike[names]
            if not alike:
                del self._scopes[scope]
        return workload

    def ahead_of(self, scope: str, workload: Workload, order: TenantOrder) -> list[Workload]:
        firsts = (each[0] for each in self._scopes.get(scope, {}).values())
        return sorted(
            (each for each in firsts if order.is_ahead(each, workload)), key=order.position
        )


class QuotaWaiters:
    def __init__(self, quota: QuotaLedger, order: TenantOrder, max_hold_seconds: float) -> None:
        self._quota = quota
        self._max_hold_seconds = max_hold_seconds
        self._order = order
        self._for_queues = _Waiters()
        self._for_resource_quotas = _Waiters()

    def add(self, workload: Workload, *, for_resource_quota: bool) -> None:
        if for_resource_quota:
            self._remove_from(self._for_queues, workload.unit.kind, workload.key)
            self._for_resource_quotas.add(workload.unit.namespace, workload)
        else:
            self._for_queues.add(self._quota.tree.root(workload.unit.tenant), workload)

    def remove(self, kind: str, key: GangKey) -> None:
        for waiters in (self._for_queues, self._for_resource_quotas):
            if waiters.entries:
                self._remove_from(waiters, kind, key)

    def passes_at(self, workload: Workload) -> float:
        """Like any hold, kept quota cannot stand in a guarantee's way for ever."""
        unit = workload.unit
        guaranteed = self._quota.could_guarantee(unit.tenant, unit.resources)
        return workload.rank.created + self._max_hold_seconds if guaranteed else math.inf

    def kept_in_queues(
        self, workload: Workload, credits: tuple[Credit, ...], gang_group: Container[GangKey]
    ) -> list[Credit]:
        """What is kept for those ahead of a workload, given the `credits` that it has itself."""
        kept: list[Credit] = []
        root = self._quota.tree.root(workload.unit.tenant)
        ahead, own = self._for_queues.ahead_of(root, workload, self._order), workload.unit
        if ahead and 0 in self._order.borrowing(own.tenant, own.resources):
            could = self._quota.could_guarantee
            in_time = self._quota.now < self.passes_at(workload)
            ahead = [
                each for each in ahead if in_time and could(each.unit.tenant, each.unit.resources)
            ]
        for waiter in ahead:
            unit = waiter.unit
            if unit.kind == "Gang" and waiter.key in gang_group:
                continue
            so_far = (*credits, *kept)
            ceilings = self._quota.ceilings(
                unit.tenant, may_borrow=unit.preemptible, credits=so_far
            )
            # Only a queue's first waiter keeps what it is not short of, or many would keep it all.
            short = {each.resource for each in ceilings if each.excess(unit.resources)}
            first = all(each.queue != unit.tenant for each in kept)
            wanted = {k: v for k, v in unit.resources.items() if first or k in short}
            for each in ceilings:
                if each.resource in wanted:
                    room = max(each.bound - each.used, 0)
                    wanted[each.resource] = min(wanted[each.resource], room)
            kept.append(unit.as_used(wanted))
        return kept

    def kept_in_namespace(self, workload: Workload) -> list[Footprint]:
        ahead = self._for_resource_quotas.ahead_of(workload.unit.namespace, workload, self._order)
        return [each.unit.footprint for each in ahead]

    def _remove_from(self, waiters: _Waiters, kind: str, key: GangKey) -> None:
        if workload := waiters.remove(kind, key):
            self._quota.note_freed(workload.unit.tenant)
