"""Collects reference cycles by the clock, since `muster` sets a count that is seldom reached."""

import gc
import time

import anyio

_PERIOD_SECONDS = 5.0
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
    """A failed request leaves a cycle with large buffers, but too few objects to reach a count.

    Young objects are looked at often. A full collection takes as long as the cluster is large.
    """
    next_full = 0.0
    while True:
        await anyio.sleep(_PERIOD_SECONDS)
        if time.monotonic() < next_full:
            gc.collect(1)
        else:
            began = time.thread_time()
            gc.collect()
            next_full = time.monotonic() + (time.thread_time() - began) / _SHARE_OF_TIME
