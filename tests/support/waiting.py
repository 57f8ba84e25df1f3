"""Waits for conditions, so that no test depends on how fast the machine is.

A check takes no arguments and may be async.
"""

import inspect

import anyio

_POLL_SECONDS = 0.05
_LONGEST_POLL_SECONDS = 0.5


async def eventually(check, *, within_seconds=60):
    """Call `check` until it returns something true, and return that."""

    async def is_true():
        result = await _call(check)
        assert result, f"{check} still gives {result!r} after {within_seconds} s"
        return result

    return await eventually_passes(is_true, within_seconds=within_seconds)


async def eventually_passes(check, *, within_seconds=60):
    """Call `check` until its assertions hold. A timeout shows the one that failed last."""
    deadline = anyio.current_time() + within_seconds
    while True:
        began = anyio.current_time()
        try:
            return await _call(check)
        except AssertionError:
            if anyio.current_time() > deadline:
                raise
        # A costly check, such as a long list, must leave the CPU to what it waits for.
        cost = anyio.current_time() - began
        await anyio.sleep(min(max(8 * cost, _POLL_SECONDS), _LONGEST_POLL_SECONDS))


async def _call(check):
    result = check()
    return await result if inspect.isawaitable(result) else result
