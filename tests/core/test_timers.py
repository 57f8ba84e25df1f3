"""Deadlines by key, against a plain dict."""

import math
import random

from muster.state.timers import Timers


def test_deadlines_come_in_order_however_often_they_are_replaced():
    rng, timers, expected = random.Random(0), Timers(), {}
    for now in range(3_000):
        key, when = rng.choice("abcdefghijkl"), rng.choice([math.inf, now + rng.randrange(40)])
        timers.set(key, when)
        expected[key] = when
        assert timers.earliest == min(expected.values())
        if now % 7 == 0:
            due = [key for when, key in sorted((w, k) for k, w in expected.items()) if when <= now]
            assert timers.take_due(now) == due
            expected |= dict.fromkeys(due, math.inf)
