"""Deadlines by key, with the earliest at hand."""

import heapq
import math
from typing import Generic, TypeVar

from muster.model.gangs import GangKey

K = TypeVar("K", str, GangKey)


class Timers(Generic[K]):
    def __init__(self) -> None:
        self.earliest = math.inf
        self._times: dict[K, float] = {}
        self._heap: list[tuple[float, K]] = []  # Up to half of it is replaced deadlines.

    def __contains__(self, key: K) -> bool:
        return key in self._times

    def get(self, key: K) -> float:
        return self._times.get(key, math.inf)

    def set(self, key: K, when: float = math.inf) -> None:
        """Replace a key's deadline. With no time, the key has none."""
        times, heap = self._times, self._heap
        if times.get(key, math.inf) == when:
            return
        if when < math.inf:
            times[key] = when
            heapq.heappush(heap, (when, key))
        else:
            del times[key]
        while heap and times.get(heap[0][1]) != heap[0][0]:
            heapq.heappop(heap)
        if len(heap) > 2 * len(times):
            heap[:] = sorted(zip(times.values(), times, strict=True))
        self.earliest = heap[0][0] if heap else math.inf

    def take_due(self, now: float) -> list[K]:
        due: list[K] = []
        while self.earliest <= now:
            due.append(self._heap[0][1])
            self.set(due[-1])
        return due
