"""A long wait outranks fair share for the turn to collect nodes, within bounds."""

import pytest

from muster.model.errors import InputError
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, queue

MINUTE = 60
HOUR = 60 * MINUTE


def aging_time(value):
    return {"configurations": [{"name": "reserve", "arguments": {"agingTime": value}}]}


def job(team, name, gpus, pool="shared", **options):
    metadata = {"namespace": team}
    return gang(name, gpus, metadata=metadata, nodeSelector={"pool": pool}, **options)


def cluster(*extra, config=None, **running):
    """One busy node that all teams want. Each also runs some GPUs elsewhere, for its share."""
    pools = (
        node(pool, gpus=gpus, labels={"pool": pool})
        for pool, gpus in (("shared", 8), ("rest", 256))
    )
    work = (pod for team, gpus in running.items() for pod in job(team, "runs", [gpus], "rest"))
    return Core(*pools, *extra, *work, *job("other", "busy", [8]), config=config)


def next_to_start(core, ending="other/busy-0"):
    core.delete("Pod", ending)
    [name] = (name for name, at in core.bound.items() if at == "shared")
    assert core.missed_wake_ups() == []
    return name


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("change", "first"),
    [
        ({}, "a"),
        ({"lead": 29 * MINUTE}, "b"),
        ({"config": aging_time("2h")}, "b"),
        ({"heavy": 41}, "b"),
        ({"gpus": 2}, "b"),
        ({"priority": 1}, "b"),
        ({"queues": ({}, {}), "priority": 1}, "a"),
        ({"queues": ({}, {"weight": 3})}, "b"),
        ({"queues": ({"weight": 2}, {}), "heavy": 41}, "a"),
        ({"queues": ({}, {"guarantee": 18})}, "b"),
    ],
)
def test_whether_the_older_gang_of_a_heavier_team_goes_first(change, first, restarts):
    specs = zip("ab", change.get("queues", ()), strict=False)
    queues = (queue(team, namespaces=[team], **spec) for team, spec in specs)
    core = cluster(*queues, config=change.get("config"), a=change.get("heavy", 20), b=10)
    core.add(*job("a", "waits", [8]))
    core.wait(change.get("lead", HOUR))
    options = {"priority": change.get("priority", 0), "preemptionPolicy": "Never"}
    core.add(*job("b", "waits", [change.get("gpus", 8)], **options))
    if restarts:
        core.restart()
    assert next_to_start(core) == f"{first}/waits-0"


@pytest.mark.parametrize(("value", "second"), [("30m", "a/second-0"), ("12h", "b/young-0")])
def test_a_second_gang_is_not_stuck_behind_a_younger_one(value, second):
    core = cluster(config=aging_time(value), a=20, b=10)
    core.add_in_turn(*job("a", "first", [8]), *job("a", "second", [8]))
    core.wait(HOUR)
    assert next_to_start(core) == "a/first-0"
    core.add(*job("b", "young", [8]))
    assert next_to_start(core, "a/first-0") == second


def test_a_wait_does_not_pass_a_higher_priority_of_its_own_queue():
    queues = queue("q", namespaces=["a", "b"]), queue("r", namespaces=["c"])
    core = cluster(*queues, a=10, b=10, c=10)
    core.add(*job("a", "old", [8]))
    core.wait(HOUR)
    core.add(*job("c", "young", [8]), *job("b", "high", [8], priority=1, preemptionPolicy="Never"))
    core.delete("Pod", "other/busy-0", run=False)
    core.restart()
    assert "c/young-0" in core.bound


def test_gangs_that_beat_each_other_in_a_circle_come_to_rest():
    """`a` is older than `b`, and `b` than `c`, but `a` has too large a share to pass `c`."""
    core = cluster(a=45, b=15, c=5)
    for team in "abc":
        core.add(*job(team, "waits", [8]))
        core.wait(HOUR)
    core.tried.clear()
    core.restart()
    assert len(core.tried) <= 6
    assert next_to_start(core).endswith("/waits-0")


def test_a_backlog_that_came_early_gains_a_bounded_lead_for_a_bounded_time():
    def backlog(team):
        metadata = {"namespace": team}
        return (p for n in range(50) for p in gang(f"j{n}", [2], metadata=metadata))

    core = Core(*nodes(10, 2), *backlog("a"))
    core.wait(HOUR)
    core.add(*backlog("b"))
    running, of_b = list(core.bound), []
    for _ in range(48):
        core.wait(30 * MINUTE)
        core.delete("Pod", running.pop(0))
        running += core.bound.keys() - running
        of_b.append(sum(name.startswith("b/") for name in running))
    assert 2 <= min(of_b[3:22]) <= max(of_b[3:22]) <= 4
    assert min(of_b[-12:]) >= 5


@pytest.mark.parametrize(("value", "order"), [("30m", "ab"), ("12h", "ba")])
def test_the_listed_order_has_the_older_gang_first_too(value, order):
    core = cluster(config=aging_time(value), a=20, b=10)
    core.add(*job("a", "waits", [8]))
    core.wait(HOUR)
    core.add(*job("b", "waits", [8]))
    assert "".join(each.key.namespace for each in core.state.views.in_order()) == order
    assert next_to_start(core) == f"{order[0]}/waits-0"


def test_the_aging_time_must_be_above_zero():
    with pytest.raises(InputError, match="agingTime must be above zero"):
        Core(config=aging_time("0s"))
