"""Joins the service's two event loops.

The main loop runs the actor, the planner and the lanes, and so any plugin can hold it up. The
Lease, the HTTP servers and the watches have a loop on a thread of their own.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple

import anyio

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_BEAT_SECONDS = 1.0
_STUCK_SECONDS = 120.0


class MainLoop:
    """The main loop as the other thread sees it. Create it on the main loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._beat_at = time.monotonic()

    @property
    def stuck(self) -> bool:
        return time.monotonic() - self._beat_at > _STUCK_SECONDS

    async def call(self, function: Callable[[*Ts], Coroutine[Any, Any, T]], *arguments: *Ts) -> T:
        """Run a coroutine on the main loop. Cancelling the caller cancels it."""
        future = asyncio.run_coroutine_threadsafe(function(*arguments), self._loop)
        return await asyncio.wrap_future(future)

    async def beat(self, check: Callable[[], Awaitable[None]]) -> None:
        """Runs on the main loop, which counts as stuck once `check` has not returned for long."""
        while True:
            await check()
            self._beat_at = time.monotonic()
            await anyio.sleep(_BEAT_SECONDS)
