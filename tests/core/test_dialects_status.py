"""The status that each adapter gives a PodGroup."""

import pytest

from muster.kube.dialects.membership import ADAPTERS
from muster.model.causes import Cause, Reason
from muster.model.gangs import Dialect, Progress
from muster.model.steps import GODEL_LOCK
from muster.model.wire import timestamp
from tests.support.dialects import CRD_DIALECTS, NOW, read_group

NO_ROOM = Cause(Reason.UNSCHEDULABLE, "No room.")
TOO_FEW = Cause(Reason.WAITING_FOR_MEMBERS, "Too few.", topic="members")
BAD_SETTING = Cause(Reason.INVALID, "Bad.")


def report(dialect, status, *, now=NOW, **counts):
    """The report on a gang whose quorum is two."""
    return ADAPTERS[dialect].report(read_group(dialect, status=status), Progress(2, **counts), now)


@pytest.mark.parametrize(
    ("before", "counts", "passed"),
    [
        (None, {}, ["Pending"]),
        (None, {"bound": 2}, ["Pending", "PreScheduling", "Scheduled"]),
        ("Pending", {"unbound": 1}, []),
        ("Pending", {"unbound": 2}, ["PreScheduling"]),
        ("Pending", {"bound": 1, "running": 1}, ["Scheduled"]),
        ("Pending", {"unbound": 1, "timed_out": True}, ["Timeout"]),
        ("PreScheduling", {"unbound": 1}, ["Pending"]),
        ("PreScheduling", {"unbound": 1, "bound": 1}, []),
        ("PreScheduling", {"bound": 2}, ["Scheduled"]),
        ("PreScheduling", {"failed": 1}, ["Scheduled"]),
        ("PreScheduling", {"unbound": 2, "timed_out": True}, ["Timeout"]),
        ("Scheduled", {"timed_out": True}, []),
        ("Timeout", {"bound": 2}, []),
        ("Finished", {}, ["Scheduled"]),
    ],
)
def test_godel_phases(before, counts, passed):
    status = report("godel", {"phase": before}, **counts).status
    assert [each["phase"] for each in status.get("conditions", [])] == passed
    assert status.get("phase") == (passed[-1] if passed else None)


@pytest.mark.parametrize(
    ("before", "counts", "lock", "events"),
    [
        (None, {"unbound": 2}, None, 1),
        (None, {"bound": 2}, "binder", 1),
        ("PreScheduling", {"unbound": 2, "planned": True}, "binder", 0),
        ("Scheduled", {"bound": 2}, None, 0),
    ],
)
def test_godels_lock_goes_with_the_status_and_one_event(before, counts, lock, events):
    wanted = report("godel", {"phase": before}, **counts)
    assert (wanted.annotations.get(GODEL_LOCK), len(wanted.events)) == (lock, events)


def test_godel_rewrites_a_condition_in_place_and_locks_before_a_timeout():
    first = report("godel", {}, unbound=2, owners=(("Job", "b"), ("App", "a"))).status
    assert first["occupiedBy"] == "App/team/a,Job/team/b"

    second = report("godel", first, now=NOW + 5, unbound=1, timed_out=True)
    assert second.annotations == {GODEL_LOCK: "pg-controller"}
    assert [(each["phase"], each["message"]) for each in second.status["conditions"]] == [
        ("Pending", "Less than 2 pods has been created"),
        ("PreScheduling", "More than 2 pods has been created but not fully scheduled"),
        ("Timeout", "Can't schedule pods for team/g before timeout"),
    ]


@pytest.mark.parametrize(
    ("before", "counts", "koordinator", "scheduler_plugins"),
    [
        (None, {}, "Pending", "Pending"),
        ("Pending", {"unbound": 1}, "Pending", "Pending"),
        ("Pending", {"unbound": 2}, "PreScheduling", "Scheduling"),
        ("Scheduling", {"unbound": 1, "bound": 1}, "Scheduling", "Scheduling"),
        ("Scheduling", {"bound": 2, "running": 1}, "Scheduled", "Scheduling"),
        ("Scheduling", {"bound": 2, "running": 2}, "Running", "Running"),
        ("Running", {"bound": 1, "running": 1, "succeeded": 1}, "Running", "Running"),
        ("Running", {"bound": 1, "running": 1}, "Scheduling", "Pending"),
        ("Running", {"bound": 1, "running": 1, "failed": 1}, "Failed", "Failed"),
        ("Running", {"succeeded": 2, "failed": 1}, "Finished", "Finished"),
        ("Running", {}, "Pending", "Pending"),
        ("Finished", {}, None, None),
        ("Failed", {"bound": 2, "running": 2}, None, None),
    ],
)
def test_phases_of_the_two_sig_apis(before, counts, koordinator, scheduler_plugins):
    for dialect, phase in {
        Dialect.KOORDINATOR: koordinator,
        Dialect.SCHEDULER_PLUGINS: scheduler_plugins,
    }.items():
        assert report(dialect, {"phase": before}, **counts).status.get("phase") == phase


def test_koordinator_counts_members_and_keeps_the_start_time():
    before = {"phase": "Scheduled", "scheduleStartTime": timestamp(NOW - 60)}
    counts = {"bound": 2, "running": 1, "succeeded": 1, "owners": (("Job", "j"),)}
    assert report("koordinator", before, **counts).status == {
        "phase": "Running",
        "scheduleStartTime": timestamp(NOW - 60),
        "occupiedBy": "team/j",
        "scheduled": 3,
        "running": 1,
        "succeeded": 1,
        "failed": 0,
    }


@pytest.mark.parametrize(
    ("before", "counts", "after"),
    [
        (None, {}, "Inqueue"),
        ("Pending", {"problem": BAD_SETTING}, "Pending"),
        ("Inqueue", {"problem": BAD_SETTING}, "Inqueue"),
        ("Inqueue", {"unbound": 2, "cause": NO_ROOM}, "Inqueue"),
        ("Inqueue", {"bound": 2}, "Running"),
        ("Running", {"bound": 1, "running": 1, "terminating": 1}, "Running"),
        ("Running", {"succeeded": 1, "failed": 1}, "Completed"),
        ("Running", {"bound": 1, "running": 1, "unbound": 1, "cause": NO_ROOM}, "Unknown"),
        ("Running", {"terminating": 1}, "Inqueue"),
        ("Completed", {}, "Inqueue"),
    ],
)
def test_volcano_phases(before, counts, after):
    assert report("volcano", {"phase": before}, **counts).status["phase"] == after


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        (NO_ROOM, "NotEnoughResources"),
        (TOO_FEW, "NotEnoughTasks"),
        (Cause(Reason.WAITING_FOR_MEMBERS, "No ps.", topic="role ps"), "NotEnoughPodsOfTask"),
    ],
)
def test_volcano_says_why_a_gang_waits(cause, reason):
    [condition] = report("volcano", {}, unbound=3, cause=cause).status["conditions"]
    assert (condition["type"], condition["reason"]) == ("Unschedulable", reason)
    assert condition["message"] == f"2/3 tasks in gang unschedulable: {cause.message}"


def test_volcano_conditions_of_one_second_still_have_a_newest():
    waiting, placed = {"unbound": 2, "cause": NO_ROOM}, {"bound": 2}
    status = {}
    for counts, newest in [(waiting, "Unschedulable"), (placed, "Scheduled")] * 2:
        status |= report("volcano", status, **counts).status
        times = {each["type"]: each["lastTransitionTime"] for each in status["conditions"]}
        assert [kind for kind in times if times[kind] == max(times.values())] == [newest]


@pytest.mark.parametrize(
    "time", [None, "junk", 7, timestamp(NOW), timestamp(NOW + 3600), "9999-12-31T23:59:59Z"]
)
def test_volcano_status_settles_whatever_time_another_condition_shows(time):
    status = {"conditions": [{"type": "Unschedulable", "lastTransitionTime": time}]}
    status |= report("volcano", status, bound=2).status
    assert [each["type"] for each in status["conditions"]] == ["Unschedulable", "Scheduled"]
    assert "conditions" not in report("volcano", status, bound=2).status


@pytest.mark.parametrize("status", ["junk", {"phase": 7, "conditions": 7}, {"conditions": [7]}])
@pytest.mark.parametrize("dialect", CRD_DIALECTS)
def test_a_malformed_status_is_replaced(dialect, status):
    assert report(dialect, status, bound=2, running=2).status["phase"] in ("Scheduled", "Running")
