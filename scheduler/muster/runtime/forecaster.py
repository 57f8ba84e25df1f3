"""Keeps the expected start of all waiting work, which it works out on a copy, in a thread.

The copy shares the state's frozen objects and has plugins of its own, so it needs no lock.
"""

import gc
import math
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Protocol

import anyio
import structlog

from muster.framework.config import Config
from muster.runtime import clock
from muster.state.events import Event
from muster.state.state import State

log = structlog.get_logger()

_SHARE_OF_TIME = 0.02
_SAVED_SECONDS = 60.0  # The share of so long a lull may be used later, for a quick answer.
_MOST_SECONDS = 5.0  # Of CPU time, once the copy is loaded. Later starts stay unknown.
_GIVE_WAY_SECONDS = 0.05
# Starts that depend on when they were worked out would otherwise be published again and again.
_SLACK_SECONDS = 30


class Forecast(Protocol):
    def __call__(
        self,
        objects: list[Event],
        config: Config,
        scheduler_names: tuple[str, ...],
        now: float,
        give_way: Callable[[], float],
        has_time: Callable[[], bool],
    ) -> dict[str, float]:
        """Expected starts, by UID. It calls `give_way` often, and `has_time` once it has loaded."""


class Forecaster:
    def __init__(self, state: State, forecast: Forecast, is_busy: Callable[[], bool]) -> None:
        """`is_busy` says whether there are pods to place or to bind."""
        self.starts: Mapping[str, float] = {}
        self.at = 0.0
        self._state = state
        self._forecast = forecast
        self._is_busy = is_busy
        self._busy = False
        self._revision: int | None = None
        self._overdue_at = math.inf
        self._not_before = -math.inf

    def is_due(self) -> bool:
        changed = self._revision != self._state.revision or clock.now() > self._overdue_at
        return changed and time.monotonic() >= self._not_before

    def clear(self) -> None:
        self.starts, self._revision, self._overdue_at = {}, None, math.inf

    async def update(self) -> None:
        state, began, cpu = self._state, time.monotonic(), time.thread_time()
        self._revision, now = state.revision, clock.now()
        starts = dict[str, float]()
        objects = state.objects() if state.views.has_known_ends() else []
        spent = time.thread_time() - cpu
        if objects:
            config, names = state.framework.config, tuple(state.views.scheduler_names)
            forecast = partial(self._forecast, objects, config, names, now)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._watch_load)
                starts, in_thread = await anyio.to_thread.run_sync(
                    self._in_thread, forecast, abandon_on_cancel=True
                )
                tasks.cancel_scope.cancel()
            spent += in_thread
        self._not_before = max(self._not_before, began - _SAVED_SECONDS) + spent / _SHARE_OF_TIME
        old, self.at = self.starts, now
        self.starts = {
            uid: old[uid] if abs(old.get(uid, 0) - at) < _SLACK_SECONDS and old[uid] > now else at
            for uid, at in starts.items()
        }
        self._overdue_at = min(self.starts.values(), default=math.inf) + _SLACK_SECONDS

    async def _watch_load(self) -> None:
        """The thread must not read the live state."""
        while True:
            self._busy = self._is_busy()
            await anyio.sleep(_GIVE_WAY_SECONDS)

    def _in_thread(self, forecast: partial[dict[str, float]]) -> tuple[dict[str, float], float]:
        """Returns the starts, and the CPU time that they took."""
        began, cpu = time.monotonic(), time.thread_time()

        def spent() -> float:
            return time.thread_time() - cpu

        def give_way() -> float:
            """An idle scheduler lends its time, which a longer pause then makes up for."""
            while True:
                anyio.from_thread.check_cancelled()
                if not self._busy or spent() <= _SHARE_OF_TIME * (time.monotonic() - began):
                    return math.inf
                time.sleep(_GIVE_WAY_SECONDS)

        loaded, starts = cache(spent), {}
        try:
            starts = forecast(give_way, lambda: spent() < loaded() + _MOST_SECONDS)
        except Exception:
            log.exception("cannot work out expected starts")
        give_way()
        gc.collect()  # The copy has reference cycles, and must be gone before the next is made.
        return starts, spent()
