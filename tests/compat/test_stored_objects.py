"""Today's core reads whole what the release stored in a cluster, and acts on it as that did."""

import json

import pytest

from muster.kube.wire.usage import read_history
from muster.model.causes import Reason
from muster.state import effects, events
from tests.compat.scene import NAMES, on, pair_member, released
from tests.support.jobs import Admitting
from tests.support.manifests import node, pod, queue, queued_job, slice_of

INVENTORY = "muster.dev/gpu-inventory"
OBJECTS = released("objects")
RUNNING = {each["metadata"]["name"] for each in OBJECTS if "nodeName" in each.get("spec", {})}


def stored(kind, name):
    return next(
        each for each in OBJECTS if (each["kind"], each["metadata"]["name"]) == (kind, name)
    )


def record(name):
    return json.loads(stored("Pod", name)["metadata"]["annotations"]["muster.dev/placement"])


def upgraded(*, unbindable=(), config=None):
    """A new leader, in the second in which the release made its last decision."""
    core = Admitting(scheduler_names=NAMES, config=config)
    core.now = float(record("admitted-0")["at"])
    core.unbindable.update(unbindable)
    core.add(*(each for each in OBJECTS if each["kind"] != "ConfigMap"), run=False)
    core.restart()
    return core


def wait_until(core, time):
    core.wait(time - core.now)


def test_an_upgrade_finishes_the_half_bound_gang_and_changes_nothing_else():
    core = upgraded()
    core.wait(1500)
    assert [each.pod.name for each in core.emitted(effects.BindPod)] == ["half-1"]
    assert (core.bound.keys(), core.released) == (RUNNING | {"half-1"}, [])
    assert (core.resumed, core.emitted(effects.MarkJob)) == ([], [])
    assert [core.phase(name) for name in ("pair", "ranked", "inqueue")] == [
        "Scheduled",
        "Running",
        "Inqueue",
    ]


def test_a_gang_that_the_release_left_half_bound_is_released_after_its_wait_time():
    core = upgraded(unbindable=["half-1"])
    core.wait(599)
    assert core.released == []
    core.wait(2)
    assert core.released == ["half-0"]


def test_a_pod_stays_in_the_queue_that_only_its_record_names():
    core = upgraded()
    core.add(pod("more", 1, **on("jobs", "research")))
    assert "uses 3 of its limit of 3" in core.cause("more").message
    core.delete("Pod", "plain")
    assert "more" in core.bound


def test_a_pods_run_time_counts_from_its_record():
    core = upgraded(
        config={"configurations": [{"name": "preempt", "arguments": {"minRunTime": "10m"}}]}
    )
    core.add(pod("high", 1, priority=9, **on("plain", "research")))
    wait_until(core, record("plain")["at"] + 599)
    assert core.released == []
    core.wait(2)
    assert core.released == ["plain"]


def test_a_gang_is_evicted_whole():
    core = upgraded()
    core.add(pod("high", 1, priority=9, **on("pair", "research")))
    assert sorted(core.released) == ["pair-0", "pair-1"]


def test_a_gang_goes_on_with_a_replacement_and_a_success():
    core = upgraded()
    core.set_phase("Succeeded", "pair-0")
    core.set_phase("Failed", "pair-1")
    core.add(pair_member("pair-2"))
    assert core.bound["pair-2"] == "pair"


def test_a_damaged_gang_is_released_after_its_repair_timeout():
    core = upgraded()
    core.set_phase("Failed", "pair-1")
    core.wait(599)
    assert core.released == []
    core.wait(2)
    assert core.released == ["pair-0"]


@pytest.mark.parametrize(("priority", "victims"), [(100, []), (101, ["ranked"])])
def test_a_pod_keeps_the_priority_of_its_pod_group(priority, victims):
    core = upgraded()
    core.add(pod("rival", 1, priority=priority, **on("ranked")))
    assert core.released == victims


def test_a_backfilled_pod_is_evicted_once_it_has_overrun_its_run_time():
    core = upgraded()
    core.set_phase("Succeeded", "long")
    wait_until(core, record("short")["until"] - 1)
    assert core.released == []
    core.wait(2)
    assert (core.released, core.bound["big"]) == (["short"], "gaps")


@pytest.mark.parametrize(("declared", "backfilled"), [("110m", True), ("130m", False)])
def test_a_declared_run_time_still_bounds_what_is_backfilled(declared, backfilled):
    core = upgraded()
    core.set_phase("Succeeded", "short")
    core.add(pod("next", 1, **on("gaps", "gaps", max_runtime=declared)))
    assert ("next" in core.bound) is backfilled


def test_slices_keep_their_cards_on_the_agents_inventory():
    core = upgraded()
    small, large = json.loads(stored("Node", "sliced")["metadata"]["annotations"][INVENTORY])[
        "cards"
    ]
    assert core.cards("slice") == large["uuid"]
    core.add_in_turn(*(pod(name, requests=slice_of(gb)) for name, gb in ["a8", "b4", "c4"]))
    assert [core.cards(name) for name in "abc"] == [small["uuid"], large["uuid"], None]


def test_an_admitted_job_keeps_its_quota_and_a_paused_one_stays_paused():
    core = upgraded()
    core.wait(600)
    assert core.resumed == []
    core.finish("admitted")
    assert core.resumed == ["suspended"]
    core.finish("suspended")
    assert core.resumed == ["suspended"]


def test_an_admitted_pod_group_is_assumed_for_a_minute_from_its_mark():
    core = upgraded()
    core.wait(30)
    core.restart()
    core.add(queued_job("next", "groups"))
    core.wait(28)
    assert core.resumed == []
    core.wait(4)
    assert core.resumed == ["next"]


def test_the_stored_past_use_puts_a_queue_behind_one_with_none():
    text = stored("ConfigMap", "muster-usage")["data"]["usage.json"]
    history, at = read_history(text)
    assert {tenant.queue for tenant in history} == {"default", "research", "gaps", "batch"}
    core = Admitting(node("plain", gpus=1), queue("research"), queue("fresh"))
    core.now = at
    core.state.apply(events.HistoryLoaded(history, at), core.now)
    core.add(pod("first", 1, **on("plain", "research")), pod("second", 1, **on("plain", "fresh")))
    assert (list(core.bound), core.cause("first").reason) == (["second"], Reason.UNSCHEDULABLE)
