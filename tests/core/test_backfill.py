"""`reserve`: reservations for the head of the queue, and the pods that may backfill them."""

import json
from collections import Counter

import pytest

from muster.model.placements import PLACEMENT
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod, queue

MINUTE = 60


def timed(name, minutes, gpus=1, **options):
    return pod(name, gpus, annotations={"muster.dev/max-runtime": f"{minutes}m"}, **options)


def draining():
    """Two nodes, of which one has just come free and the other will in ten minutes."""
    core = Core(*nodes(2, 1), timed("ten", 10), timed("twenty", 20))
    core.add(*gang("big", [1, 1]))
    core.wait(10 * MINUTE)
    core.delete("Pod", "ten")
    return core


@pytest.mark.parametrize("restarts", [False, True])
def test_only_a_job_that_ends_in_time_uses_the_gap(restarts):
    core = draining()
    core.add(timed("long", 20), pod("unknown", 1), pod("short", 1, activeDeadlineSeconds=300))
    if restarts:
        core.restart()
    assert sorted(core.bound) == ["short", "twenty"]
    core.wait(5 * MINUTE)
    core.delete("Pod", "short")
    core.wait(5 * MINUTE)
    core.delete("Pod", "twenty")
    assert sorted(core.bound) == ["big-0", "big-1"]


def test_a_backfiller_that_overstays_is_evicted_when_the_gang_can_start():
    core = draining()
    core.add(timed("liar", 5))
    core.wait(10 * MINUTE - 1)
    assert core.released == []
    core.wait(1)
    core.delete("Pod", "twenty")
    assert (core.released, sorted(core.bound)) == (["liar"], ["big-0", "big-1"])


def test_what_cannot_be_evicted_cannot_backfill():
    core = draining()
    keys = {"muster.dev/max-runtime": "1m", "muster.dev/preemptible": "false"}
    core.add(pod("fixed", 1, annotations=keys))
    assert list(core.bound) == ["twenty"]


def test_a_higher_priority_and_a_guarantee_come_before_a_reservation():
    for newcomer in pod("p", 1, priority=1), pod("p", 1, labels={"muster.dev/queue": "owner"}):
        core = draining()
        core.add(queue("owner", guarantee=1), newcomer)
        assert "p" in core.bound


def test_other_hardware_is_unaffected():
    h100, t4 = ({"nodeSelector": {"model": model}} for model in ("h100", "t4"))
    cluster = [node(model, labels={"model": model}) for model in ("h100", "t4")]
    core = Core(*cluster, pod("busy", 4, **h100))
    core.add_in_turn(
        *gang("big", [8], **h100), pod("t4", 1, **t4), pod("small", 1, **h100), pod("cpu")
    )
    assert sorted(core.bound) == ["busy", "cpu", "t4"]
    core.delete("Pod", "busy")
    assert "big-0" in core.bound


@pytest.mark.parametrize(
    "obstacle", [[], [node("n3", gpus=1), pod("theirs", 1, scheduler="other", nodeName="n3")]]
)
def test_a_gang_that_can_never_fit_reserves_nothing(obstacle):
    core = Core(*nodes(2, 1), *obstacle, *gang("huge", [1] * 3))
    core.add(pod("small", 1))
    assert "small" in core.bound


def test_a_reservation_that_has_stalled_backs_off_and_comes_back():
    core = Core(*nodes(3, 1), pod("for-ever", 1, annotations={"muster.dev/preemptible": "false"}))
    core.add_in_turn(*gang("big", [1] * 3), pod("small", 1))
    core.wait(10 * MINUTE - 1)
    assert "small" not in core.bound
    core.wait(1)
    assert "small" in core.bound
    core.wait(10 * MINUTE)
    core.add(pod("late", 1))
    assert "late" not in core.bound


def test_the_admin_caps_the_share_that_may_idle():
    config = {"configurations": [{"name": "reserve", "arguments": {"maxIdleShare": 0.25}}]}
    core = Core(*nodes(4, 1), timed("busy", 60), config=config)
    core.add_in_turn(*gang("big", [1] * 4), *(pod(f"p{n}", 1) for n in range(3)))
    assert sorted(core.bound) == ["busy", "p0", "p1"]


def test_a_long_drain_outlasts_the_limit_on_holds():
    core = Core(*nodes(2, 1), timed("slow", 600))
    core.add_in_turn(*gang("big", [1, 1]), pod("small", 1))
    core.wait(600 * MINUTE)
    core.delete("Pod", "slow")
    assert sorted(core.bound) == ["big-0", "big-1"]


def test_weights_hold_when_every_team_has_a_reservation():
    core = Core(*nodes(9, 1), queue("a", weight=3), queue("b"))
    jobs = ((team, f"{team}{number}") for number in range(60) for team in "ab")
    core.add(*(p for team, name in jobs for p in gang(name, [1, 1], settings={"queue": team})))
    ran = Counter()
    for _ in range(48):
        core.wait(5 * MINUTE)
        oldest = min(core.bound, key=lambda name: placement_of(core, name))
        ran[oldest[0]] += 1
        for name in (oldest, oldest[:-1] + "1"):
            core.set_phase("Succeeded", name)
        core.delete("Pod", oldest, oldest[:-1] + "1")
    assert 2.5 <= ran["a"] / ran["b"] <= 3.5


def placement_of(core, name):
    return json.loads(core.objects["Pod", name]["metadata"]["annotations"][PLACEMENT])["at"], name


def test_room_that_comes_free_elsewhere_takes_the_place_of_the_slowest():
    core = Core(*nodes(3, 1), timed("a", 10), timed("b", 20), timed("c", 60))
    core.add_in_turn(*gang("big", [1, 1]), pod("small", 1))
    core.delete("Pod", "c")
    core.delete("Pod", "a")
    assert sorted(core.bound) == ["b", "big-0", "big-1"]


def test_less_is_lent_where_work_ends_long_before_its_declared_time():
    core = Core(*nodes(4, 1), *(timed(f"p{n}", 100 * n) for n in range(1, 5)))
    core.add(*gang("big", [1] * 3))
    core.wait(10 * MINUTE)
    core.delete("Pod", "p4")
    core.add_in_turn(timed("long", 100), timed("short", 10))
    assert ("long" in core.bound, "short" in core.bound) == (False, True)


def test_a_waiting_pod_that_is_given_a_deadline_uses_the_gap():
    core = draining()
    core.add(pod("late", 1))
    core.patch("Pod", "late", {"spec": {"activeDeadlineSeconds": 300}})
    assert "late" in core.bound


def test_a_gap_with_no_idle_gpu_goes_to_a_short_job_behind_a_longer_one():
    cpus = {"requests": {"cpu": 8}}
    core = Core(node("n", gpus=2, cpu=16), timed("gpu", 110, 2, **cpus), pod("open-ended", **cpus))
    core.add(pod("big", 2, requests={"cpu": 16}))
    core.delete("Pod", "open-ended")
    core.add(timed("long", 130, 0, **cpus), timed("short", 70, 0, **cpus))
    assert "short" not in core.bound  # The gang's start is unknown until its next review.
    core.wait(11 * MINUTE)
    assert "short" in core.bound
