"""Collects reference cycles by the clock, since `muster` sets a count that is seldom reached."""

import gc
import time

import anyio

_SHORTEST_PERIOD_SECONDS = 5.0
_SHARE_OF_TIME = 0.001


def start_collecting() -> None:
    """What start-up has made lasts as long as the process, so no collection need look at it."""
    gc.freeze()
    gc.enable()


def collect_all() -> None:
    """Free a state that has been replaced, and its plugins, before the next one grows as large."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


async def sweep() -> None:
    """A failed request leaves a cycle with large buffers, but too few objects to reach a count."""
    pause_seconds = 0.0
    while True:
        await anyio.sleep(max(_SHORTEST_PERIOD_SECONDS, pause_seconds / _SHARE_OF_TIME))
        began = time.thread_time()
        gc.collect()
        pause_seconds = time.thread_time() - began
