"""Owns where each waiting workload is: active, backing off, or parked as unschedulable.

Workloads that were refused for the same request are parked as one equivalence class. A change
retries the best-ranked of each class, its representative. The next follows only if that one leaves
the queue, or comes back with another cause, which the others then need to be told.

Freed room is the commonest change, so a class may also have a hint that says whether the room is of
any use to it. A tenant's hints are asked in order of rank, as its turns come, but not once a
coarser hint that they share says that the room is used up. Hints are for speed. The periodic retry,
which takes every parked workload in turn, makes sure that none waits for ever.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from muster.framework import Change, Refusal, Tenant
from muster.framework.holds import Rank, Reservation
from muster.model.durations import doubled
from muster.model.gangs import GangKey
from muster.state.queue.active import (
    REFUSALS_PER_TURN,
    WORK_PER_TURN,
    ActiveQueue,
    ByRank,
    by_rank,
)
from muster.state.queue.aging import Aging
from muster.state.queue.order import TenantOrder, Workload
from muster.state.queue.turn_order import Turn
from muster.state.timers import Timers

# Whether the room or quota that has been freed lately could help a class's representative.
Hint: TypeAlias = Callable[[Workload], bool]
# A rougher hint that many classes share, about the nodes that have been freed since a revision.
# It says no only if none of those classes could be helped.
SharedHint: TypeAlias = Callable[[int], bool]

# No value that a tenant writes can make a timed retry come sooner than this.
SHORTEST_PAUSE_SECONDS = 1.0
_LONGEST_BACKOFF_SECONDS = 10.0
PERIODIC_RETRY_SECONDS = 15.0
# A large class is told of a new cause at this rate, or thousands of conditions would keep flipping.
_LARGE_CLASS = 50
_RETOLD_PER_SECOND = 10
# Changes to a gang whose refusal took this much work have it tried again only at a limited rate.
_COSTLY_WORK = 150
_PAUSE_SECONDS_PER_WORK = 0.001
_BEST_RANK = attrgetter("best_rank")


@dataclass(eq=False, slots=True)
class _Class:
    tenant: Tenant
    request: Hashable
    cause: Hashable
    wake_on: Change
    since: float
    hint: Hint | None = None
    shared_hint: SharedHint | None = None
    refused_at: int = 0  # How many changes there had been when a member was last refused.
    parked: ByRank = field(default_factory=by_rank)
    best_rank: Rank | None = None  # Of its parked members, while the class is asleep.
    representative: Workload | None = None  # The member that is active, while the class is awake.


@dataclass(slots=True)
class _Entry:
    workload: Workload
    since: float
    active: bool = False
    parked_in: _Class | None = None
    periodic_at: int | None = None  # How many changes there had been at its periodic retry.
    work: float = 0.0  # Of the cycle that parked it.


class Popped(NamedTuple):
    workload: Workload
    queued_at: float
    periodic: bool  # Nothing but the periodic retry had it tried.


class LastPop(Struct, frozen=True):
    first: Workload  # Another than the popped one, if that has waited far longer.
    turn: Turn | None
    was_woken: bool  # By a change, as the representative of its class.
    owed_since: float | None  # As in `ActiveQueue.owed_turns`.


class SchedulingQueue:
    def __init__(
        self,
        order: TenantOrder,
        reservations: Mapping[GangKey, Reservation],
        aging: Aging | None = None,
    ) -> None:
        self.order = order
        self._active = ActiveQueue(order, reservations, aging)
        self.last_pop: LastPop | None = None
        self._entries: dict[GangKey, _Entry] = {}
        self._classes: dict[Hashable, _Class] = {}
        # By what wakes them.
        self._asleep: dict[Change, dict[Tenant, dict[_Class, SharedHint | None]]] = {}
        # Whose hints may have a new answer, each with its shared hint if only room was freed.
        self._unasked: dict[Tenant, dict[_Class, SharedHint | None]] = {}
        self._freed = self._asked_up_to = 0  # Revisions of the log of freed nodes.
        self._changes = 0
        self._last_other_change: dict[Change, int] = {}  # For each `wake_on`, but for freed room.
        self._timers: Timers[GangKey] = Timers()
        self._backoff: dict[GangKey, tuple[int, float]] = {}  # Failures in a row, and its end.
        self._changed_at: dict[GangKey, float] = {}  # When a change last had it tried, or will.
        self._parked_at: dict[GangKey, float] = {}  # The longest parked first.
        self._tried: tuple[GangKey, _Class | None] | None = None

    def __bool__(self) -> bool:
        """Whether any workload is active."""
        return bool(self._active)

    def __contains__(self, key: GangKey) -> bool:
        return key in self._entries

    @property
    def active(self) -> ActiveQueue:
        """Only to read."""
        return self._active

    @property
    def next_deadline(self) -> float:
        return self._timers.earliest

    @property
    def next_retry(self) -> float:
        return next(iter(self._parked_at.values()), math.inf) + PERIODIC_RETRY_SECONDS

    @property
    def last_was_owed(self) -> bool:
        """Whether the workload that was popped last had a reservation, until a new config came."""
        return self.last_pop is not None and self.last_pop.owed_since is not None

    def get(self, key: GangKey) -> Workload | None:
        return entry.workload if (entry := self._entries.get(key)) else None

    def is_active(self, key: GangKey) -> bool:
        return key in self._entries and self._entries[key].active

    def first(self) -> Workload | None:
        """The active workload whose turn it is."""
        return self._active.first() if self._active else None

    def owe_turns(self, reserved_since: Mapping[GangKey, float]) -> None:
        """Let gangs that had reservations go first, before others take the drained room."""
        self._active.owed_turns.update(reserved_since)

    def add(self, workload: Workload, now: float) -> None:
        """Make a workload active, at once or when its back-off ends."""
        old = self._entries.get(workload.key)
        self.remove(workload.key)
        entry = self._entries[workload.key] = _Entry(workload, old.since if old else now)
        _, until = self._backoff.get(workload.key, (0, now))
        if now < until:
            self._timers.set(workload.key, until)
        else:
            self._activate(entry)

    def add_changed(self, workload: Workload, now: float) -> None:
        """Like `add`, but a gang that is slow to refuse and keeps changing stays parked a while."""
        key, old = workload.key, self._entries.get(workload.key)
        if old and old.work >= _COSTLY_WORK and not old.active:
            pause = max(old.work * _PAUSE_SECONDS_PER_WORK, SHORTEST_PAUSE_SECONDS)
            last = self._changed_at.get(key, -math.inf)
            due = last if now < last else max(now, last + min(pause, _LONGEST_BACKOFF_SECONDS))
            self._changed_at[key] = due
            was = old.workload
            if now < due and (was.tenant, was.rank) == (workload.tenant, workload.rank):
                self._timers.set(key, min(self._timers.get(key), due))
                return
        self.add(workload, now)

    def put_back(self, workload: Workload, queued_at: float) -> None:
        """Undo a `pop`."""
        self._tried = None
        if self.last_pop and (since := self.last_pop.owed_since) is not None:
            self._active.owed_turns[workload.key] = since
        self._activate(self._entries.setdefault(workload.key, _Entry(workload, queued_at)))

    def count_wasted(self, tenant: Tenant, work: float) -> None:
        self._active.count_wasted(tenant, work)

    def count_start(self) -> None:
        self._active.count_start()

    def pop(self, out_of_turn: Workload | None = None) -> Popped | None:
        while self._active:
            if workload := out_of_turn:
                first = workload
            elif self._sleeps_again(first := self._active.first()):
                continue
            else:
                workload = self._active.or_older(first)
            if workload is not first and self._sleeps_again(workload):
                continue
            entry = self._entries[workload.key]
            self._tried = workload.key, entry.parked_in
            turn = self._active.last_turn(workload.tenant)
            owed_since = self._active.owed_turns.pop(workload.key, None)
            self.last_pop = LastPop(first, turn, entry.parked_in is not None, owed_since)
            self.remove(workload.key)
            return Popped(workload, entry.since, entry.periodic_at == self._changes)
        return None

    def park(
        self,
        workload: Workload,
        refusal: Refusal,
        now: float,
        hint: Hint | None = None,
        work: float = 0.0,
        shared_hint: SharedHint | None = None,
    ) -> None:
        """`work` is that of the cycle that refused it."""
        key, retry_at = workload.key, max(refusal.retry_at, now + SHORTEST_PAUSE_SECONDS)
        self.remove(key)
        former = None
        if self._tried and self._tried[0] == key:
            former, self._tried = self._tried[1], None
            self.count_wasted(workload.tenant, max(work, WORK_PER_TURN / REFUSALS_PER_TURN))
        if refusal.back_off or refusal.retry:
            self.back_off(key, now)
        if refusal.retry:
            self.add(workload, now)
            return
        asks = key if refusal.signature is None or refusal.back_off else refusal.signature
        request = workload.tenant, asks, refusal.cause.reason, refusal.wake_on
        group = self._classes.get((request, refusal.cause.key))
        if former and former is not group and former.request == request:
            due = former.since + len(former.parked) / _RETOLD_PER_SECOND
            if len(former.parked) >= _LARGE_CLASS and now < due:
                group, retry_at = former, min(retry_at, due)
        if group is None:
            group = _Class(workload.tenant, request, refusal.cause.key, refusal.wake_on, now)
            self._classes[request, group.cause] = group
        self._entries[key] = _Entry(workload, now, parked_in=group, work=work)
        self._parked_at[key] = now
        self._timers.set(key, retry_at)
        group.parked.add(workload)
        # A better-ranked member that is awake may be allowed what this one was not.
        if group.representative is None or workload.rank <= group.representative.rank:
            group.hint, group.shared_hint, group.refused_at = hint, shared_hint, self._changes
            self._put_to_sleep(group)

    def remove(self, key: GangKey) -> None:
        entry = self._entries.pop(key, None)
        if entry is None:
            return
        self._timers.set(key)
        self._parked_at.pop(key, None)
        group = entry.parked_in
        if entry.active:
            if group:
                self._send_representative(group)
            self._deactivate(entry)
        elif group:
            group.parked.remove(entry.workload)
            if group.parked:
                group.best_rank = group.parked[0].rank
            elif group.representative is None:
                del self._classes[group.request, group.cause]
                self._end_sleep(group)

    def forget(self, key: GangKey) -> None:
        self.remove(key)
        self.reset_backoff(key)
        self._changed_at.pop(key, None)

    def back_off(self, key: GangKey, now: float) -> None:
        failures, until = self._backoff.get(key, (0, now))
        if now >= until:
            pause = doubled(SHORTEST_PAUSE_SECONDS, failures, _LONGEST_BACKOFF_SECONDS)
            self._backoff[key] = failures + 1, now + pause

    def reset_backoff(self, key: GangKey) -> None:
        self._backoff.pop(key, None)

    def wake(self, changes: Change, freed: int = 0) -> None:
        """`freed` is the revision that the log of freed nodes has reached."""
        self._changes += 1
        if not self._unasked:
            self._asked_up_to = self._freed
        self._freed = freed
        if not self._classes:
            return
        others = changes & ~Change.POD_RELEASED
        tenants: dict[Tenant, None] = {}
        for wake_on, asleep in self._asleep.items():
            if changed := wake_on & others:
                self._last_other_change[wake_on] = self._changes
            for tenant, groups in asleep.items() if asleep and wake_on & changes else ():
                old, tenants[tenant] = self._unasked.get(tenant, {}), None
                self._unasked[tenant] = old | dict.fromkeys(groups) if changed else groups | old
        for tenant in tenants:
            best = min(self._unasked[tenant], key=_BEST_RANK)
            if self.order.has_unused_guarantee(best.parked[0].unit):
                self._wake_next_class(tenant)
            elif not self._active.has_ahead_of(best.parked[0]):
                # Its hint is asked when its turn comes, by when the room may have been used.
                self._end_sleep(best)
                self._send_representative(best)

    def wake_due(self, now: float) -> None:
        """End the back-offs and the timed waits that are over."""
        for key in self._timers.take_due(now):
            entry = self._entries[key]
            group = entry.parked_in
            if group and len(group.parked) >= _LARGE_CLASS and not group.representative:
                group.hint = None  # It may be due to be told a new cause.
                self._end_sleep(group)
                self._send_representative(group)
            self.add(entry.workload, now)

    def retry_longest_parked(self, now: float) -> None:
        if self._parked_at:
            key, due = next(iter(self._parked_at)), self.next_retry
            entry = self._entries[key]
            group = entry.parked_in
            awake = group and (group.representative or group.tenant in self._unasked)
            woken = awake or self._timers.get(key) <= due
            self.add(entry.workload, now)
            self._entries[key].periodic_at = None if woken else self._changes

    def _sleeps_again(self, workload: Workload) -> bool:
        """Put a class back to sleep, if those ahead of it have used the room that woke it."""
        group = self._entries[workload.key].parked_in
        if group is None or self._is_worth_trying(group, workload):
            return False
        self._put_to_sleep(group)
        return True

    def _wake_next_class(self, tenant: Tenant) -> None:
        """Wake the best-ranked class that is worth trying. The rest are asked after its turn."""
        unasked = self._unasked.get(tenant)
        if not unasked:
            return
        hopeless = {each for each in {*unasked.values()} if each and not each(self._asked_up_to)}
        unasked = self._unasked[tenant] = {k: v for k, v in unasked.items() if v not in hopeless}
        for group in sorted(unasked, key=_BEST_RANK):
            del unasked[group]
            if self._is_worth_trying(group, first := group.parked[0]):
                self._end_sleep(group)
                self._send_representative(group)
                if not self.order.has_unused_guarantee(first.unit):
                    break  # Otherwise a later class may move the tenant's turn up.
        if not unasked:
            self._unasked.pop(tenant, None)

    def _end_sleep(self, group: _Class) -> None:
        asleep = self._asleep[group.wake_on]
        del asleep[group.tenant][group]
        if not asleep[group.tenant]:
            del asleep[group.tenant]
        if unasked := self._unasked.get(group.tenant):
            unasked.pop(group, None)
            if not unasked:
                del self._unasked[group.tenant]

    def _is_worth_trying(self, group: _Class, workload: Workload) -> bool:
        changed = self._last_other_change.get(group.wake_on, 0) > group.refused_at
        return changed or group.hint is None or group.hint(workload)

    def _send_representative(self, group: _Class) -> None:
        group.representative = None
        if not group.parked:
            del self._classes[group.request, group.cause]
            return
        group.representative = group.parked.pop(0)
        key = group.representative.key
        self._activate(self._entries[key])

    def _put_to_sleep(self, group: _Class) -> None:
        if workload := group.representative:
            self._deactivate(self._entries[workload.key])
            group.parked.add(workload)
        group.representative = None
        group.best_rank = group.parked[0].rank
        self._asleep.setdefault(group.wake_on, {}).setdefault(group.tenant, {})[group] = (
            group.shared_hint
        )

    def _activate(self, entry: _Entry) -> None:
        entry.active = True
        self._active.add(entry.workload)

    def _deactivate(self, entry: _Entry) -> None:
        entry.active = False
        self._wake_next_class(entry.workload.tenant)  # First, so that the tenant keeps its turn.
        self._active.remove(entry.workload)
