"""Deadlines by key, with the earliest at hand."""

import math
from typing import Generic, TypeVar

from sortedcontainers import SortedList

from muster.model.gangs import GangKey

K = TypeVar("K", str, GangKey)


class Timers(Generic[K]):
    def __init__(self) -> None:
        self.earliest = math.inf
        self._times: dict[K, float] = {}
        self._order: SortedList[tuple[float, K]] = SortedList()

    def __contains__(self, key: K) -> bool:
        return key in self._times

    def get(self, key: K) -> float:
        return self._times.get(key, math.inf)

    def set(self, key: K, when: float = math.inf) -> None:
        """Replace a key's deadline. With no time, the key has none."""
        if self._times.get(key, math.inf) == when:
            return
        if key in self._times:
            self._order.remove((self._times.pop(key), key))
        if when < math.inf:
            self._times[key] = when
            self._order.add((when, key))
        self.earliest = self._order[0][0] if self._times else math.inf

    def take_due(self, now: float) -> list[K]:
        due: list[K] = []
        while self.earliest <= now:
            due.append(self._order[0][1])
            self.set(due[-1])
        return due
