"""The time of day as it was at start-up, advanced by a clock that cannot jump.

Wait times decide when pods are deleted, so a correction of the system clock must not end one.
"""

import time

_OFFSET_NS = time.time_ns() - time.monotonic_ns()


def now_ns() -> int:
    return time.monotonic_ns() + _OFFSET_NS


def now() -> float:
    return now_ns() / 1e9
