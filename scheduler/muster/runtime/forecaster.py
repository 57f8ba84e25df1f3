"""Keeps the expected start of all waiting work, which it works out on a copy, in a thread.

The copy shares the state's frozen objects and has plugins of its own, so it needs no lock.
"""

import gc
import math
import time
from collections.abc import Callable, Mapping
from functools import cache

import anyio
import structlog
from msgspec import structs

from muster.runtime import clock
from muster.simulator.cluster_copy import ClusterCopy
from muster.state.state import State

log = structlog.get_logger()

_SHARE_OF_TIME = 0.02
_SAVED_SECONDS = 60.0  # The share of so long a lull may be used later, for a quick answer.
_MOST_SECONDS = 5.0  # Of CPU time, once the copy is loaded. Later starts stay unknown.
_GIVE_WAY_SECONDS = 0.05
# Starts that depend on when they were worked out would otherwise be published again and again.
_SLACK_SECONDS = 30


class Forecaster:
    def __init__(self, state: State, is_busy: Callable[[], bool]) -> None:
        """`is_busy` says whether there are pods to place or to bind."""
        self.starts: Mapping[str, float] = {}  # As `expected_starts` gives them.
        self.at = 0.0
        self._state = state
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
        views, starts = state.views, dict[str, float]()
        objects = state.objects() if views.has_known_ends() else []
        spent = time.thread_time() - cpu
        if objects:
            copy = ClusterCopy(objects, state.framework.config, tuple(views.scheduler_names), now)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._watch_load)
                starts, in_thread = await anyio.to_thread.run_sync(
                    self._rehearse, copy, abandon_on_cancel=True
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

    def _rehearse(self, copy: ClusterCopy) -> tuple[dict[str, float], float]:
        """Returns the starts, and the CPU time that they took."""
        from muster.simulator.forecast import expected_starts  # Start-up need not pay for it.

        began, cpu = time.monotonic(), time.thread_time()

        def spent() -> float:
            return time.thread_time() - cpu

        def give_way() -> float:
            """An idle scheduler lends its time, which a longer pause then makes up for."""
            while self._busy and spent() > _SHARE_OF_TIME * (time.monotonic() - began):
                time.sleep(_GIVE_WAY_SECONDS)
                anyio.from_thread.check_cancelled()
            return math.inf

        loaded, starts = cache(spent), {}
        try:
            copy = structs.replace(copy, seconds_left=give_way)
            starts = expected_starts(copy, lambda: spent() < loaded() + _MOST_SECONDS)
        except Exception:
            log.exception("cannot work out expected starts")
        give_way()
        gc.collect()  # The copy has reference cycles, and must be gone before the next is made.
        return starts, spent()
