"""Admits units that have no pods yet: tenants in their fair order, each one's by score and age.

A unit that lacks only room keeps what room there is from those behind it, so that small units
cannot starve a large one. An event costs a look at the first unit of each line that it concerns.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

from msgspec import structs

from muster.framework import Accounts, QueueUnit, Status, Tenant
from muster.framework.accounts import Credit
from muster.framework.config import CoordinatorConfiguration
from muster.framework.framework import SortKey
from muster.framework.guard import PluginError
from muster.model.catalog import Job
from muster.model.causes import Cause, Reason
from muster.model.quotas import QUOTA_TOPIC, Footprint
from muster.model.resources import LARGEST_AMOUNT, PODS, Resources, total
from muster.state import promises, submissions
from muster.state.books import Books
from muster.state.effects import MarkJob, RecordFailure, ReportJob
from muster.state.units import Line, Place, Promise, Ticket, Units

_UNRESUMED = Cause(Reason.ERROR, "It was admitted but could not be resumed, and will be again.")


def dequeue(books: Books, now: float) -> None:
    units = books.units
    if units.redescribe:
        units.redescribe = False
        submissions.redescribe(books)
    for key in units.expiries.take_due(now):
        _expire(books, units.promises[key], now)
    if now >= units.tick_at:
        _tick(books)
    if units.tickets and (
        units.fresh or units.roots or units.namespaces or now >= units.recount_at
    ):
        promises.recount(books, now)
        units.recount_at = math.inf
        _Round(books, now).run(_candidates(books))
    units.roots.clear()
    units.namespaces.clear()
    if not units.tickets:
        units.tick_at = units.recount_at = math.inf
    elif units.tick_at == math.inf:
        units.tick_at = now + books.framework.coordinator.config.period_seconds


def _expire(books: Books, promise: Promise, now: float) -> None:
    source = promise.source
    promises.expect_until(books, promise, now, now)
    promises.stir(books, promise.unit)
    if isinstance(source, Job) and source.submission and source.submission.waits:
        promises.drop(books, promise.key)
        ticket = submissions.enqueue(books, promise.key, source)
        books.units.set_aside(ticket)  # Until the next tick, so that others have their turn.
        _tell(books, ticket, _UNRESUMED)


def _tick(books: Books) -> None:
    units, config = books.units, books.framework.coordinator.config
    units.tick_at = math.inf
    units.namespaces.update(units.lines_in)
    # Other plugins may read anything, and may tell apart units that are alike to the built-in ones.
    if config.stages != CoordinatorConfiguration().stages:
        submissions.redescribe(books)
    for ticket in [each for some in units.aside.values() for each in some]:
        submissions.enqueue(books, ticket.key, ticket.source, anew=True)


def _candidates(books: Books) -> list[Ticket]:
    """New units, the first of each line that may have room, and all that may be ahead of those."""
    units = books.units
    for ticket in units.fresh:
        promises.stir(books, ticket.unit)
    roots, namespaces = set(units.roots), set(units.namespaces)
    heads: dict[Line, Ticket] = {}
    while roots or namespaces:
        if namespaces:
            lines = list(units.lines_in.get(namespaces.pop(), ()))
        else:
            lines = [
                line
                for line in units.lines_under.get(roots.pop(), ())
                if (head := line.tickets[0][1]).short_of_limit or not head.short_of_quota
            ]
        for line in lines:
            heads[line] = line.tickets[0][1]
            roots |= {line.root} - units.roots
            namespaces |= {line.namespace} - units.namespaces
            units.roots.add(line.root)
            units.namespaces.add(line.namespace)
    return [*units.fresh, *heads.values()]


class _Round:
    def __init__(self, books: Books, now: float) -> None:
        self._books, self._units, self._now = books, books.units, now
        self._accounts = _Assuming(books.ledger.accounts, books.units)
        # What is kept for the units that this round has left waiting.
        self._kept_in_queue: dict[str, Resources] = {}
        self._kept_in_namespace: dict[str, dict[Hashable, Footprint]] = defaultdict(dict)

    def run(self, tickets: list[Ticket]) -> None:
        heaps: dict[Tenant, list[tuple[Place, Ticket]]] = defaultdict(list)
        for ticket in tickets:
            heapq.heappush(heaps[ticket.tenant], (ticket.place, ticket))
        # A share only grows during a round, so a turn is worked out again only when it comes up.
        turns: list[tuple[SortKey, Place, Tenant]] = [((), h[0][0], t) for t, h in heaps.items()]
        heapq.heapify(turns)
        while turns:
            tenant = heapq.heappop(turns)[2]
            heap = heaps[tenant]
            place, ticket = heap[0]
            if turns and (turn := (self._order(ticket), place, tenant)) > turns[0]:
                heapq.heappush(turns, turn)
                continue
            heapq.heappop(heap)
            line = ticket.line
            self._decide(ticket)
            if line and ticket.line is not line:
                behind = line.tickets.bisect_left((place, ticket))
                if behind < len(line.tickets):
                    heapq.heappush(heap, line.tickets[behind])
            if heap:
                heapq.heappush(turns, ((), heap[0][0], tenant))

    def _order(self, ticket: Ticket) -> SortKey:
        try:
            order = self._books.framework.tenant_order
            return order(ticket.tenant, ticket.unit.priority, self._accounts)
        except PluginError as error:
            self._books.effects.append(RecordFailure(error))
            return ()

    def _decide(self, ticket: Ticket) -> None:
        books, coordinator = self._books, self._books.framework.coordinator
        if ticket.problem:
            self._set_aside(ticket, ticket.problem)
            return
        if isinstance(ticket.source, Job):
            promises.take_over(books, ticket.source, self._now)
        unit, spot = self._with_others(ticket.unit), Status()
        try:
            status = coordinator.filter(unit, books.holdings)
            if status.is_success and unit.spot_resources:
                spot = coordinator.filter(unit.spot_unit(), books.holdings)
            status = coordinator.pre_dequeue(unit, books.holdings) if status.is_success else status
        except PluginError as error:
            books.effects.append(RecordFailure(error))
            self._set_aside(ticket, error.cause)
            return
        if (cause := status.as_cause()) is None:
            self._admit(ticket, spot)
        elif status.is_unschedulable or cause.reason is Reason.ERROR:
            self._set_aside(ticket, cause)
        else:
            self._line_up(ticket, unit, cause)

    def _with_others(self, unit: QueueUnit) -> QueueUnit:
        """The unit, on top of those that are admitted and those that wait ahead of it."""
        units, books = self._units, self._books
        credits: list[Credit] = []
        for queue in books.ledger.accounts.tree.subtree(promises.root_of(books, unit.tenant)):
            for priority, cost in units.uncharged_by_priority.get(queue, {}).items():
                # Its pods would be placed before theirs, or would evict them.
                if not (unit.may_evict and queue == unit.tenant and priority < unit.priority):
                    credits.append((queue, cost, -1))
            if kept := self._kept_in_queue.get(queue):
                credits.append((queue, kept, -1))
        to_come, come = (
            tuple(
                Footprint(usage, scopes) for scopes, usage in each.get(unit.namespace, {}).items()
            )
            for each in (units.to_come, units.come)
        )
        assumed = (*to_come, *self._kept_in_namespace[unit.namespace].values())
        return structs.replace(unit, credits=tuple(credits), assumed=assumed, created=come)

    def _admit(self, ticket: Ticket, spot: Status) -> None:
        books, source, now = self._books, ticket.source, self._now
        note = f"Admitted to the queue {ticket.unit.tenant}."
        if not spot.is_success:
            note += f" Its pods above the quorum may have to wait: {spot.message}"
        self._units.remove(ticket.key)
        until = now + promises.ASSUMED_SECONDS
        promises.make(books, Promise(ticket.key, source, ticket.unit, until, note), now)
        promises.recount(books, now)
        if isinstance(source, Job):
            books.effects.append(MarkJob(source, note))
        else:
            books.gangs.touch(books.gangs[ticket.key])

    def _set_aside(self, ticket: Ticket, cause: Cause) -> None:
        self._units.set_aside(ticket)
        _tell(self._books, ticket, cause)

    def _line_up(self, ticket: Ticket, unit: QueueUnit, cause: Cause) -> None:
        cost, footprint = unit.resources, unit.footprint
        ceilings = self._books.ledger.accounts.ceilings(
            unit.tenant, may_borrow=unit.preemptible, credits=unit.credits
        )
        for_room = cause.reason is Reason.WAITING_FOR_QUOTA
        for_quota = for_room and cause.topic.startswith(QUOTA_TOPIC)
        short = {each.resource for each in ceilings if for_room and each.excess(cost)}
        ticket.short_of_limit = bool(short) and not for_quota
        ticket.short_of_quota |= for_quota
        asks = frozenset(cost), frozenset(footprint.usage), footprint.scopes
        if ticket.short_of_limit:
            # Only a queue's first keeps what it is not short of, or a long line would keep it all.
            kept = self._kept_in_queue.get(unit.tenant)
            wanted = {name: cost[name] for name in (cost if kept is None else short)}
            for each in ceilings:
                if each.resource in wanted:
                    room = max(each.bound - each.used, 0)
                    wanted[each.resource] = min(wanted[each.resource], room)
            self._kept_in_queue[unit.tenant] = total([kept or {}, wanted])
        if ticket.short_of_quota and for_room:
            self._kept_in_namespace[unit.namespace].setdefault(asks, footprint)

        why = (asks, unit.preemptible, unit.may_evict) if short or for_quota else cause.key
        root = promises.root_of(self._books, unit.tenant)
        self._units.line_up(ticket, (ticket.tenant, root, why), root)
        _tell(self._books, ticket, cause)


def _tell(books: Books, ticket: Ticket, cause: Cause) -> None:
    old, ticket.cause = ticket.cause, cause
    if old and old.key == cause.key:
        return
    if not isinstance(job := ticket.source, Job):
        books.gangs.touch(books.gangs[ticket.key])
    elif cause.reason is not Reason.WAITING_FOR_QUOTA:
        books.effects.append(ReportJob(job, "JobEnqueued", cause.message))
    else:
        if old is None:
            message = f"Waiting for admission to the queue {ticket.unit.tenant}."
            books.effects.append(ReportJob(job, "JobEnqueued", message))
        books.effects.append(ReportJob(job, "QuotaNotSatisfied", cause.message))


class _Assuming(Accounts):
    """The accounts as if admitted units ran, or one tenant would get all the room that is freed."""

    def __init__(self, accounts: Accounts, units: Units) -> None:
        vars(self).update(vars(accounts))
        self._units = units

    def dominant_share(self, queues: Iterable[str], namespace: str | None = None) -> float:
        units, names = self._units, list(queues)
        if namespace is None:
            costs = [c for q in names for c in units.uncharged_by_priority.get(q, {}).values()]
        else:
            costs = [units.uncharged_by_namespace.get(q, {}).get(namespace, {}) for q in names]
        # What no node offers yet only breaks ties. Present use is half of a share.
        shares = (
            amount / 2 / ((name != PODS and self.capacity.get(name)) or LARGEST_AMOUNT)
            for name, amount in total(costs).items()
        )
        return super().dominant_share(names, namespace) + max(shares, default=0.0)
