"""Holds events until the actor applies them. Only `deliver` may be called from another thread."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence

import anyio

from muster.runtime.wakeup import Wakeup
from muster.state.events import Event

_MOST_EVENTS = 100_000
_FULL_PAUSE_SECONDS = 0.1
# A batch of this size shows a busy watch. Larger ones are pages of a list, or large enough already.
_BUSY_BATCH = range(6, 100)
_GATHER_SECONDS = 0.02
_WATCH_LAG_SECONDS = 0.25


class Inbox:
    def __init__(self) -> None:
        self.wakeup = Wakeup()
        self._events: deque[Event] = deque()
        self._deferred: list[Event] = []
        self._loop = asyncio.get_running_loop()

    def put(self, event: Event) -> None:
        """For the results of Muster's own calls, whose number the lanes already bound."""
        self._events.append(event)
        self.wakeup.set()

    def defer(self, event: Event) -> None:
        """For a result that a watch will show too. If the watch is first, it costs nothing."""
        if not self._deferred:
            self._loop.call_later(_WATCH_LAG_SECONDS, self._put_deferred)
        self._deferred.append(event)

    def _put_deferred(self) -> None:
        self._events.extend(self._deferred)
        self._deferred.clear()
        self.wakeup.set()

    async def deliver(self, events: Sequence[Event]) -> None:
        """For the watches, which wait here only when memory would otherwise grow without bound."""
        while len(self._events) >= _MOST_EVENTS:  # noqa: ASYNC110
            await anyio.sleep(_FULL_PAUSE_SECONDS)
        self._events.extend(events)
        self._loop.call_soon_threadsafe(self.wakeup.set)
        if len(events) in _BUSY_BATCH:
            # Stops the caller's whole loop, which would otherwise take the GIL for every packet.
            time.sleep(_GATHER_SECONDS)  # noqa: ASYNC251

    def take(self) -> list[Event]:
        """Every event so far, so that the next plan is made on all that is known."""
        return [self._events.popleft() for _ in range(len(self._events))]
