"""Decides when reference cycles are collected: by the clock, and seldom by a count of objects."""

import gc
import time

import anyio

_SHORTEST_PERIOD_SECONDS = 5.0
_SHARE_OF_TIME = 0.001


def collect_seldom() -> None:
    """Nearly all that is allocated is freed by reference counts, so collecting often only costs."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    gc.enable()


async def sweep() -> None:
    """A failed request leaves a cycle with large buffers, but too few objects to reach a count."""
    pause_seconds = 0.0
    while True:
        await anyio.sleep(max(_SHORTEST_PERIOD_SECONDS, pause_seconds / _SHARE_OF_TIME))
        began = time.thread_time()
        gc.collect()
        pause_seconds = time.thread_time() - began
