"""Once a Queue's budget of GPU-hours is spent, its new work only borrows."""

import json
from collections import Counter
from datetime import datetime

import pytest

from muster.framework import Framework
from muster.framework.config import Config
from muster.model.budgets import Budget
from muster.model.wire import timestamp
from muster.runtime.queue_status import status_of
from muster.simulator.simulation import Simulation
from muster.state.events import UsageLoaded
from tests.support.advice import events_of
from tests.support.core import Core
from tests.support.jobs import Admitting
from tests.support.manifests import nodes, queue, queued_job
from tests.support.sharing import PROTECTED, arrive, foreign, members, outcome, several, work

# The core's clock starts at 22:13:20 on Tuesday 14 November 2023.
MIDNIGHT, TO_MIDNIGHT = "2023-11-15T00:00:00Z", 6400


def daily(hours):
    return {"budget": {"gpuHours": hours, "period": "Day"}}


def spent(core):
    return sorted(core.state.views.accounts.spent)


@pytest.mark.parametrize(
    ("period", "moment", "start", "end"),
    [
        ("Day", "2028-02-29T23:59:59", "2028-02-29", "2028-03-01"),
        ("Week", "2027-01-03T12:00:00", "2026-12-28", "2027-01-04"),
        ("Week", "2027-01-04T00:00:00", "2027-01-04", "2027-01-11"),
        ("Month", "2028-02-10T01:00:00", "2028-02-01", "2028-03-01"),
        ("Month", "2027-12-31T23:00:00", "2027-12-01", "2028-01-01"),
    ],
)
def test_periods_follow_the_calendar(period, moment, start, end):
    span = Budget(1, period).span(datetime.fromisoformat(f"{moment}Z").timestamp() + 0.5)
    assert list(map(timestamp, span)) == [f"{start}T00:00:00Z", f"{end}T00:00:00Z"]


def test_it_covers_the_subtree_and_runs_out_on_time_however_the_use_grows():
    below = [queue(name, parent="org") for name in "ab"]
    core = Core(*nodes(1, 8), queue("org", **daily(1)), *below, queue("c"), work("c", "c"))
    arrive(core, work("a", "a"), after=100)
    arrive(core, work("b", "b", 5), after=600)
    core.wait(499)
    assert spent(core) == []
    core.wait(1)
    assert (spent(core), core.released) == (["a", "b", "org"], [])


@pytest.mark.parametrize("ends_by", ["the period", "a raise"])
@pytest.mark.parametrize("terms", [{"guarantee": 1}, {"reclaim": "FairShare"}], ids=str)
def test_new_work_reclaims_nothing_until_there_is_budget_again(terms, ends_by):
    core = Core(*nodes(1, 2), queue("a", **terms, **daily(0.1)), queue("b"), work("first", "a"))
    core.wait(400)
    core.delete("Pod", "first")
    core.add(*several("b", "b", 2))
    arrive(core, work("p", "a"))
    assert core.released == []
    assert f"budget of 0.1 GPU-hours a day, so until {MIDNIGHT}" in core.cause("p").message
    if ends_by == "a raise":
        core.patch("Queue", "a", {"spec": daily(1)})
    else:
        core.wait(TO_MIDNIGHT - 411)
        assert core.released == []
        core.wait(1)
    assert (len(core.released), "p" in core.bound) == (1, True)


def test_new_work_goes_after_work_within_a_guarantee():
    teams = queue("a", guarantee=1, **daily(0)), queue("b", guarantee=1)
    core = Core(*nodes(1, 1), *teams, foreign("f", "n1"), work("a", "a"))
    arrive(core, work("b", "b", preemptionPolicy="Never"))
    core.delete("Pod", "f")
    assert outcome(core) == ("", "b")


def test_protected_work_waits_but_a_running_gang_gets_its_replacement():
    pair = members("g", "a", 2, settings=PROTECTED)
    core = Admitting(*nodes(1, 8), queue("a", guarantee=8, **daily(0.1)), *pair)
    core.wait(200)
    core.delete("Pod", "g-1")
    core.add(*members("g", "a", 2, quorum=2, first=2, settings=PROTECTED))
    core.add(work("p", "a", settings=PROTECTED), work("lent", "a"))
    core.add(queued_job("j", "a", work("", "a", settings=PROTECTED)))
    assert (outcome(core), core.resumed) == (("", "g-0 g-2 lent"), [])
    assert core.cause("p").message == (
        f"Queue a has spent its budget of 0.1 GPU-hours a day, so until {MIDNIGHT} its new work "
        "only borrows. Pods that are not preemptible cannot borrow."
    )
    core.wait(TO_MIDNIGHT - 200)
    assert (outcome(core), core.resumed) == (("", "g-0 g-2 g-3 lent p"), ["j"])


@pytest.mark.parametrize("guarantee", [1, 2])
@pytest.mark.parametrize("restarts", [False, True])
def test_only_work_that_started_over_budget_is_reclaimed(guarantee, restarts):
    teams = queue("a", guarantee=guarantee, **daily(0.1)), queue("b", guarantee=2)
    core = Core(*nodes(1, 2), *teams, work("old", "a"))
    arrive(core, work("new", "a", priority=10), after=400)
    if restarts:  # With no usage, the status alone says so. The record says that it is old.
        times = {"periodStart": "2023-11-14T00:00:00Z", "periodEnd": MIDNIGHT}
        budget = {"spent": 0.1, "left": 0, "spentAt": timestamp(core.now - 39), **times}
        core.patch("Queue", "a", {"status": {"budget": budget}})
        notes = core.objects["Pod", "new"]["metadata"]["annotations"]
        forged = json.loads(notes["muster.dev/placement"]) | {"at": 1}
        notes["muster.dev/placement"] = json.dumps(forged)
        core.restart()
    core.add(*several("b", "b", 2))
    assert outcome(core) == ("new", "b0 old")


def test_work_that_started_over_budget_is_covered_again_in_the_next_period():
    core = Core(*nodes(1, 1), queue("a", guarantee=1, **daily(1)), queue("b", guarantee=1))
    core.add(work("first", "a"))
    core.wait(3700)
    core.delete("Pod", "first")
    core.add(work("new", "a"))
    arrive(core, work("b", "b"), after=TO_MIDNIGHT - 3700)
    assert outcome(core) == ("", "new")


def test_usage_and_the_status_both_count_work_that_is_over_budget_as_borrowed():
    core = Core(*nodes(1, 4), queue("a", guarantee=4, **daily(0.1)), work("old", "a"))
    arrive(core, work("new", "a", 2), after=400)
    assert status_of(core.state.views.accounts, "a", Counter()).borrowed == {"nvidia.com/gpu": "2"}
    core.wait(TO_MIDNIGHT - 400 + 60)
    assert status_of(core.state.views.accounts, "a", Counter()).borrowed == {}
    [usage] = core.state.views.meter.totals(core.now).values()
    assert usage.borrowed == pytest.approx(2 * (TO_MIDNIGHT - 400))


def test_a_new_leader_goes_on_from_the_stored_usage():
    core = Core(*nodes(1, 1), queue("a", **daily(1)), work("p", "a"))
    core.wait(3000)
    stored = core.state.views.meter.history(core.now)
    core.restart()
    core.state.apply(UsageLoaded(stored), core.now)
    core.run()
    core.wait(599)
    assert spent(core) == []
    core.wait(1)
    assert spent(core) == ["a"]


@pytest.mark.parametrize(("hours", "bound_at"), [(1, 86400), (0, None)])
def test_a_simulation_waits_for_the_next_period(hours, bound_at):
    def at(time):
        return {"metadata": {"creationTimestamp": f"2030-01-01T{time}:00Z"}}

    manifests = [*nodes(1, 2), queue("a", guarantee=2, **daily(hours))]
    manifests += work("old", "a", **at("00:00")), work("p", "a", settings=PROTECTED, **at("02:00"))
    fates = Simulation(Framework(Config()), ["muster"]).run(events_of(manifests))
    assert [each.bound_at_seconds for each in fates] == [0, bound_at]
