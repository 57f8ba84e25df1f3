"""Runs single cycles on the core's attempts, for tests that read or alter what a cycle is given."""

import pytest

from muster.cycle.run import run_cycle


def attempt(core, *manifests):
    """The context of the first attempt after these arrive. The core must not run afterwards."""
    core.add(*manifests, run=False)
    core.state.settle(core.now)
    return core.state.open_attempt(core.now).context


def plan(core, context):
    """The outcome of a cycle, and how often the cycle yielded."""
    context.outcome = None
    cycle, yields = run_cycle(core.framework, context, pytest.fail), 0
    try:
        while True:
            next(cycle)
            yields += 1
    except StopIteration as finished:
        return finished.value, yields
