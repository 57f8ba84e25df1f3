"""Holds events until the actor applies them. Only `deliver` may be called from another thread."""

import asyncio
import time
from collections.abc import Sequence

import anyio

from muster.runtime.wakeup import Wakeup
from muster.state.events import Event, PodUpdated

_MOST_EVENTS = 100_000
_FULL_PAUSE_SECONDS = 0.1
# So many events within `_GATHER_SECONDS` show a busy watch.
_BUSY_EVENTS, _BUSY_ROUTINE_EVENTS = 6, 2
_PAGE_EVENTS = 100  # A batch of this size is a page of a list, or large enough already.
_GATHER_SECONDS, _GATHER_ROUTINE_SECONDS = 0.02, 0.04
_WATCH_LAG_SECONDS = 0.25
_ROUTINE_SECONDS = 0.1


class Inbox:
    def __init__(self) -> None:
        self.wakeup = Wakeup()
        # Two threads share this, so each step on it must be a single list operation.
        self._events: list[Event] = []
        self._deferred: list[Event] = []
        self._recent_events, self._recent_until = 0, 0.0
        self._wakes_by = 0.0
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
        routine = all(map(_is_routine, events))
        if not routine:
            self._loop.call_soon_threadsafe(self.wakeup.set)
        elif (now := time.monotonic()) >= self._wakes_by:
            self._wakes_by = now + _ROUTINE_SECONDS
            # Later than `_wakes_by`, since the events until then rely on this timer.
            self._loop.call_soon_threadsafe(
                self._loop.call_later, _ROUTINE_SECONDS + _GATHER_SECONDS, self.wakeup.set
            )
        busy = _BUSY_ROUTINE_EVENTS if routine else _BUSY_EVENTS
        if 0 < len(events) < _PAGE_EVENTS and self._count_recent(len(events)) >= busy:
            # Stops the caller's whole loop, which would otherwise take the GIL for every packet.
            time.sleep(_GATHER_ROUTINE_SECONDS if routine else _GATHER_SECONDS)  # noqa: ASYNC251

    def _count_recent(self, count: int) -> int:
        """To wake both threads costs more than an event does, so a steady stream is batched too."""
        if (now := time.monotonic()) >= self._recent_until:
            self._recent_events, self._recent_until = 0, now + _GATHER_SECONDS
        self._recent_events += count
        return self._recent_events

    def peek(self, start: int) -> list[Event]:
        """The events from a position on, which stay where they are."""
        return self._events[start:]

    def take(self) -> list[Event]:
        """Every event so far, so that the next plan is made on all that is known."""
        taken = self._events.copy()
        del self._events[: len(taken)]
        return taken


def _is_routine(event: Event) -> bool:
    """News of a pod that runs on. It keeps its place among the events, but none is in a hurry."""
    if not isinstance(event, PodUpdated):
        return False
    pod = event.pod
    # On a sliced node the next bind waits for the last pod to start.
    return bool(pod.node) and pod.started and not (pod.finished or pod.terminating or pod.cards)
