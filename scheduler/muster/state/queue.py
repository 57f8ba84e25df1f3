"""The priority queue: the gangs to try next, one heap for each tenant, and the parked ones.

Gangs that were refused for the same request are parked together in a cohort. A change wakes only
the best of them, as a scout. The next follows when the scout leaves the queue, and is called back
if the scout is refused again. So an event costs one attempt for each kind of waiting gang, and not
one for each gang.

If the scout comes back with another cause, the rest follow to be told it too. A big cohort does so
only now and then, or a busy cluster would keep thousands of conditions flipping.

Refusals cost a tenant no share, so by share alone a backlog that fits nowhere would keep its turn
until all of it had been tried. So a tenant with many refusals in one backlog lets the others pass.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from sortedcontainers import SortedList

from muster.framework import Change, Refusal, Tenant
from muster.model.gangs import GangKey
from muster.state.holds import Rank

Item: TypeAlias = tuple[Rank, GangKey]
Heap: TypeAlias = "SortedList[Item]"
# Chooses whose turn it is among the tenants that have a gang to try.
Picker: TypeAlias = Callable[[Mapping[Tenant, Heap]], Tenant]

_BIG_COHORT = 50
_RETOLD_PER_SECOND = 10
REFUSALS_PER_TURN = 64


@dataclass(eq=False, slots=True)
class _Cohort:
    signature: Hashable
    wake_on: Change
    request: Hashable
    since: float
    parked: Heap = field(default_factory=SortedList)
    scout: GangKey | None = None


@dataclass(slots=True)
class _Entry:
    item: Item
    tenant: Tenant
    since: float
    cohort: _Cohort | None = None


class PriorityQueue:
    def __init__(self, picker: Picker) -> None:
        self._picker = picker
        self._entries: dict[GangKey, _Entry] = {}
        self._heaps: dict[Tenant, Heap] = {}
        self._cohorts: dict[Hashable, _Cohort] = {}
        self._asleep: dict[Change, dict[_Cohort, None]] = {}
        self._tried: tuple[GangKey, _Cohort | None] | None = None
        self._outdated: dict[_Cohort, float] = {}  # When each is to be told its new cause.
        self._refusals: dict[Tenant, int] = {}  # Since the tenant last had nothing to try.

    def __bool__(self) -> bool:
        return bool(self._heaps)

    def activate(self, key: GangKey, tenant: Tenant, rank: Rank, now: float) -> None:
        since = self._entries[key].since if key in self._entries else now
        self.remove(key)
        self._entries[key] = entry = _Entry((rank, key), tenant, since)
        self._push(entry)

    def park(self, key: GangKey, tenant: Tenant, rank: Rank, refusal: Refusal, now: float) -> None:
        self.remove(key)
        asks = key if refusal.signature is None else refusal.signature
        request = tenant, asks, refusal.cause.reason, refusal.wake_on
        signature = request, refusal.cause.key
        cohort = self._cohorts.get(signature)
        scouted = None
        if self._tried and self._tried[0] == key:
            scouted = self._tried[1]
            if tenant in self._heaps:
                self._refusals[tenant] = self._refusals.get(tenant, 0) + 1
        if scouted and scouted is not cohort and scouted.request == request:
            due = scouted.since + len(scouted.parked) / _RETOLD_PER_SECOND
            if len(scouted.parked) >= _BIG_COHORT and now < due:
                cohort, self._outdated[scouted] = scouted, due
        if cohort is None:
            cohort = self._cohorts[signature] = _Cohort(signature, refusal.wake_on, request, now)
        if cohort.scout is not None:
            scout, cohort.scout = self._entries[cohort.scout], None
            self._pull(scout)
            cohort.parked.add(scout.item)
        self._entries[key] = _Entry((rank, key), tenant, now, cohort)
        cohort.parked.add((rank, key))
        self._asleep.setdefault(cohort.wake_on, {})[cohort] = None

    def wake(self, changes: Change) -> None:
        for wake_on in [flags for flags in self._asleep if flags & changes]:
            for cohort in self._asleep.pop(wake_on):
                self._send_scout(cohort)

    @property
    def next_deadline(self) -> float | None:
        return min(self._outdated.values(), default=None)

    def wake_outdated(self, now: float) -> None:
        for cohort in [cohort for cohort, due in self._outdated.items() if due <= now]:
            del self._outdated[cohort]
            if cohort in self._asleep.get(cohort.wake_on, ()):
                del self._asleep[cohort.wake_on][cohort]
                self._send_scout(cohort)

    def pop(self) -> tuple[GangKey, Rank, float]:
        """The next gang, its rank, and since when it has been waiting for this attempt."""
        rank, key = self._heaps[self._picker(self._contenders())][0]
        entry = self._entries[key]
        self._tried = key, entry.cohort
        self.remove(key)
        return key, rank, entry.since

    def remove(self, key: GangKey) -> None:
        entry = self._entries.pop(key, None)
        if entry is None:
            return
        cohort = entry.cohort
        if cohort is None or cohort.scout == key:
            self._pull(entry)
            if cohort is not None:
                self._send_scout(cohort)
            return
        cohort.parked.remove(entry.item)
        if not cohort.parked and cohort.scout is None:
            del self._cohorts[cohort.signature], self._asleep[cohort.wake_on][cohort]

    def _contenders(self) -> Mapping[Tenant, Heap]:
        """Of the tenants with the most urgent gangs, those that have wasted the fewest turns."""
        if len(self._heaps) == 1 or max(self._refusals.values(), default=0) < REFUSALS_PER_TURN:
            return self._heaps
        order = {
            tenant: (heap[0][0][0], self._refusals.get(tenant, 0) // REFUSALS_PER_TURN)
            for tenant, heap in self._heaps.items()
        }
        first = min(order.values())
        return {tenant: heap for tenant, heap in self._heaps.items() if order[tenant] == first}

    def _send_scout(self, cohort: _Cohort) -> None:
        if cohort.parked:
            _, cohort.scout = cohort.parked.pop(0)
            self._push(self._entries[cohort.scout])
        else:
            del self._cohorts[cohort.signature]

    def _push(self, entry: _Entry) -> None:
        if entry.tenant not in self._heaps:
            self._heaps[entry.tenant] = SortedList()
        self._heaps[entry.tenant].add(entry.item)

    def _pull(self, entry: _Entry) -> None:
        self._heaps[entry.tenant].remove(entry.item)
        if not self._heaps[entry.tenant]:
            del self._heaps[entry.tenant]
            self._refusals.pop(entry.tenant, None)
