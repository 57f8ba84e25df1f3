"""Who gets the room and quota that come free."""

import pytest

from tests.support.core import Core
from tests.support.jobs import Admitting
from tests.support.manifests import nodes, queue, queued_job, sliced_node
from tests.support.sharing import arrive, foreign, members, outcome, work


def minute_of_start(core, large, *, team="a", settings=None, gb=0, restart_at=None):
    """Eight pods of 10 minutes arrive 5 minutes apart, and `large` just after the second."""
    started = {}
    for minute in range(0, 60, 5):
        ended = [name for name in core.bound if started[name] + 10 <= minute]
        core.delete("Pod", *ended, run=False)
        core.add(*[work(f"p{minute}", team, gb=gb, settings=settings)] * (minute < 40))
        if any(name.startswith("large") for name in core.bound):
            return minute
        started = dict.fromkeys(core.bound, minute) | started
        arrive(core, *large * (minute == 5))
        if minute == restart_at:
            core.restart()
        core.wait(290)
    return None


@pytest.mark.parametrize("settings", [{}, {"max-runtime": "10m"}], ids=["undeclared", "declared"])
@pytest.mark.parametrize(("gpus", "spec"), [(4, {"limit": 2}), (2, {})], ids=["quota", "room"])
def test_what_comes_free_is_kept_for_the_gang_that_waits(gpus, spec, settings):
    core = Core(*nodes(1, gpus), queue("a", **spec))
    assert minute_of_start(core, members("large", "a", 2), settings=settings) == 15
    assert core.released == []


def test_freed_quota_is_kept_under_a_parents_limit_and_across_a_restart():
    core = Core(*nodes(1, 4), queue("org", limit=2), queue("a", parent="org"))
    assert minute_of_start(core, [work("large", "a", 2)], restart_at=5) == 15


def test_quota_that_slices_free_is_kept_for_a_whole_card():
    core = Core(sliced_node("n", 4), queue("a", limit=1))
    assert minute_of_start(core, [work("large", "a")], gb=8) == 15


def test_freed_quota_is_kept_for_a_suspended_job():
    core = Admitting(*nodes(1, 4), queue("a", limit=2), work("p0", "a"), work("p1", "a"))
    arrive(core, queued_job("large", "a", pods=2))
    arrive(core, work("late", "a"))
    core.delete("Pod", "p0")
    core.delete("Pod", "p1")
    assert (core.resumed, core.bound) == (["large"], {})


def test_no_quota_is_kept_for_a_gang_that_is_larger_than_the_limit():
    core = Core(*nodes(1, 4), queue("a", limit=2), *members("large", "a", 3))
    arrive(core, work("small", "a"))
    assert outcome(core) == ("", "small")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("size", "quorum"), [(1, 1), (1, 2), (2, 3)])
def test_a_gang_that_grows_waits_its_turn(size, quorum, restarts):
    core = Core(*nodes(1, size + 1), queue("a"), queue("b"), foreign("foreign", "n1"))
    core.add(*members("g", "a", size))
    arrive(core, work("b", "b"))
    arrive(core, *members("g", "a", 1, quorum=quorum, first=size))
    if restarts:
        core.restart()
    core.wait(40)
    core.delete("Pod", "foreign")
    assert ("b" in core.bound, f"g-{size}" in core.bound, core.released) == (True, False, [])


def test_a_lost_members_replacement_goes_first():
    core = Core(*nodes(1, 2), queue("a"), queue("b"), *members("g", "a", 2))
    arrive(core, work("b", "b"))
    core.set_phase("Failed", "g-1")
    arrive(core, *members("g", "a", 1, quorum=2, first=2))
    assert ("g-2" in core.bound, "b" in core.bound) == (True, False)
