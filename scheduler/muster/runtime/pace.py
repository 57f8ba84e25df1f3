"""Cuts long work that only reads into turns, between which the event loop goes on."""

import time
from collections.abc import AsyncIterator, Iterable
from itertools import islice
from typing import TypeVar

import anyio

T = TypeVar("T")

_BATCH = 64
_SHORTEST_TURN_SECONDS = 0.002
_LONGEST_TURN_SECONDS = 0.02
# On a busy loop, turns grow to this share of the others' time. Otherwise a scrape would go stale
# just when its figures matter most.
_SHARE = 0.25


class Pace:
    def __init__(self) -> None:
        self._began = time.thread_time()
        self._turn_seconds = _SHORTEST_TURN_SECONDS
        self._earlier_seconds = 0.0
        self._look_at = 0.0

    @property
    def spent_seconds(self) -> float:
        """The CPU time of all our turns."""
        return self._earlier_seconds + time.thread_time() - self._began

    async def give_way(self) -> None:
        """Let others run, if this turn is over."""
        if (now := time.monotonic()) < self._look_at:  # The CPU clock takes a system call.
            return
        self._look_at, ended = now + _SHORTEST_TURN_SECONDS / 4, time.thread_time()
        if ended - self._began > self._turn_seconds:
            self._earlier_seconds += ended - self._began
            await anyio.lowlevel.checkpoint()
            self._began = time.thread_time()
            earned = _SHARE * (self._began - ended)
            self._turn_seconds = min(max(earned, _SHORTEST_TURN_SECONDS), _LONGEST_TURN_SECONDS)

    async def batches(self, items: Iterable[T]) -> AsyncIterator[list[T]]:
        rest = iter(list(items))  # A copy, since the state changes between turns.
        while batch := list(islice(rest, _BATCH)):
            yield batch
            await self.give_way()
