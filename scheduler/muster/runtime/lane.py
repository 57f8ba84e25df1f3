"""A bounded pool of API calls, in which namespaces take turns.

Each kind of write has one. Calls that hang use up only their own namespace's share of it.
"""

import asyncio
import heapq
import itertools
import math
import time
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeAlias

import structlog

from muster.kube.client import ApiError
from muster.model.durations import doubled
from muster.runtime.wakeup import Wakeup

log = structlog.get_logger()

Call: TypeAlias = Callable[[], Awaitable[None]]

_SLOW_SECONDS = 0.5
_YIELD_SECONDS = 0.2
_SHARED_WIDTHS = 8
_MOST_SHARED_SLOTS = 256  # So that all lanes together stay below 1,024 open files.
_SPARE_SLOTS = 128  # Each for a namespace that has no other call in flight.
_MOST_OPTIONAL_CALLS = 50_000
_LONGEST_BACK_OFF_SECONDS = 15


class Priority(IntEnum):
    """The order of one namespace's calls."""

    HIGH = 0
    NORMAL = 1
    LOW = 2
    OPTIONAL = 3  # When too many wait, the namespace with the most loses its oldest.


@dataclass(slots=True)
class _Namespace:
    name: str
    queues: list[deque[Call]] = field(default_factory=lambda: [deque() for _ in Priority])
    in_flight: int = 0
    stalled: bool = False  # A call has turned slow, and none has ended promptly since.


def connections(width: int) -> int:
    """The most calls that a lane of this width has in flight."""
    return _shared_slots(width) + _SPARE_SLOTS


def _shared_slots(width: int) -> int:
    return min(_SHARED_WIDTHS * width, _MOST_SHARED_SLOTS)


def back_off_seconds(failures: int, error: Exception | None) -> float:
    """How long to delay a call that has failed this many times."""
    asked = error.retry_after_seconds if isinstance(error, ApiError) else None
    return asked or doubled(0.25, failures, _LONGEST_BACK_OFF_SECONDS)


class Lane:
    """Runs `width` calls at a time. A slow call counts only against its own namespace's `width`."""

    def __init__(self, width: int, yields: Callable[[], bool] = lambda: False) -> None:
        """While `yields` holds, calls below `HIGH` start one by one, with a pause after each."""
        self.total = 0  # Calls that were ever put.
        self._width = width
        self._yields = yields
        self._paused_until: float | None = None
        self._namespaces: OrderedDict[str, _Namespace] = OrderedDict()  # In turn order.
        self._delayed: list[tuple[float, int, str, Call, Priority]] = []  # A heap, by due time.
        self._recent: dict[int, tuple[float, _Namespace]] = {}  # Not slow yet. Oldest first.
        self._ids = itertools.count()
        self._in_flight = 0
        self._optional_calls = 0
        self._dispatcher = Wakeup()
        self._backlog_shrank = Wakeup()

    @property
    def idle(self) -> bool:
        return not (self._namespaces or self._delayed)

    @property
    def busy(self) -> bool:
        """Whether calls are waiting or in flight, apart from those of stalled namespaces."""
        return any(not each.stalled for each in self._namespaces.values())

    @property
    def behind(self) -> bool:
        """Whether calls wait for a slot, apart from those of stalled namespaces."""
        return any(not each.stalled and any(each.queues) for each in self._namespaces.values())

    async def caught_up(self) -> None:
        while self.behind:
            await self._backlog_shrank.wait()

    def put(
        self,
        namespace: str,
        call: Call,
        priority: Priority = Priority.NORMAL,
        delay_seconds: float = 0,
    ) -> None:
        self.total += 1
        if delay_seconds:
            due = time.monotonic() + delay_seconds
            heapq.heappush(self._delayed, (due, next(self._ids), namespace, call, priority))
        else:
            self._enqueue(namespace, call, priority)
        may_start = priority is Priority.HIGH or not self._paused_until
        if delay_seconds or (may_start and len(self._recent) < self._width):
            self._dispatcher.set()

    def clear(self) -> None:
        """Drop every call that has not started."""
        self._delayed.clear()
        self._optional_calls = 0
        for namespace in list(self._namespaces.values()):
            for queue in namespace.queues:
                queue.clear()
            self._forget_if_idle(namespace)
        self._backlog_shrank.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:  # Starts a task for less than anyio does.
            while True:
                self._advance(time.monotonic())
                while started := self._start_next():
                    tasks.create_task(self._work(started))
                await self._dispatcher.wait(self._next_change() - time.monotonic())

    async def _work(self, started: tuple[int, _Namespace, Call] | None) -> None:
        while started:
            call_id, namespace, call = started
            try:
                await call()
            except Exception:
                log.exception("write failed", namespace=namespace.name)
            if self._recent.pop(call_id, None):
                namespace.stalled = False
            else:
                self._dispatcher.set()  # No timer may be running for the next call.
            self._in_flight -= 1
            namespace.in_flight -= 1
            self._forget_if_idle(namespace)
            started = self._start_next()

    def _start_next(self) -> tuple[int, _Namespace, Call] | None:
        if len(self._recent) >= self._width or self._in_flight >= connections(self._width):
            return None
        share = self._width if self._in_flight < _shared_slots(self._width) else 1
        for namespace in self._namespaces.values():
            queues = namespace.queues[:1] if self._paused_until else namespace.queues
            if namespace.in_flight < share and (queue := next(filter(None, queues), None)):
                break
        else:
            return None
        if queue is not namespace.queues[Priority.HIGH] and self._yields():
            self._paused_until = time.monotonic() + _YIELD_SECONDS
            self._dispatcher.set()
        self._namespaces.move_to_end(namespace.name)
        self._optional_calls -= queue is namespace.queues[Priority.OPTIONAL]
        self._in_flight += 1
        namespace.in_flight += 1
        call_id, call = next(self._ids), queue.popleft()
        self._recent[call_id] = time.monotonic() + _SLOW_SECONDS, namespace
        if not queue:
            self._backlog_shrank.set()
        return call_id, namespace, call

    def _enqueue(self, name: str, call: Call, priority: Priority) -> None:
        if name not in self._namespaces:
            self._namespaces[name] = _Namespace(name)
        self._namespaces[name].queues[priority].append(call)
        self._optional_calls += priority is Priority.OPTIONAL
        if self._optional_calls > _MOST_OPTIONAL_CALLS:
            largest = max(self._namespaces.values(), key=lambda each: len(each.queues[priority]))
            largest.queues[priority].popleft()
            self._optional_calls -= 1
            self._forget_if_idle(largest)

    def _forget_if_idle(self, namespace: _Namespace) -> None:
        if not (namespace.in_flight or any(namespace.queues)):
            del self._namespaces[namespace.name]

    def _advance(self, now: float) -> None:
        """Queue the delayed calls that are due, and take their shared slots from slow calls."""
        if self._paused_until and self._paused_until <= now:
            self._paused_until = None
        while self._delayed and self._delayed[0][0] <= now:
            self._enqueue(*heapq.heappop(self._delayed)[2:])
        for call_id, (slow_at, namespace) in list(self._recent.items()):
            if slow_at > now:
                break
            del self._recent[call_id]
            namespace.stalled = True
            self._backlog_shrank.set()

    def _next_change(self) -> float:
        slow_at = next((slow_at for slow_at, _ in self._recent.values()), math.inf)
        due = self._delayed[0][0] if self._delayed else math.inf
        return min(slow_at, due, self._paused_until or math.inf)
