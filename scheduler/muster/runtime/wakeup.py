"""Lets one task sleep until there is work for it."""

import asyncio
import math


class Wakeup:
    """An event that resets itself. A `set` with nobody waiting ends the next `wait` at once."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, timeout_seconds: float = math.inf) -> None:
        """Always lets other tasks run."""
        if self._event.is_set():
            await asyncio.sleep(0)
        elif timeout_seconds == math.inf:
            await self._event.wait()
        else:
            # uvloop rounds to milliseconds, and a timer of zero would make the caller spin.
            timer = asyncio.get_running_loop().call_later(max(timeout_seconds, 0.001), self.set)
            try:
                await self._event.wait()
            finally:
                timer.cancel()
        self._event.clear()
