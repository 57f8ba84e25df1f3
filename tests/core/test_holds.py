"""Room that is held without being bound: NonStrict places, minResources, and gang groups."""

import json

import pytest

from muster.framework import HoldKind
from muster.model.causes import Reason
from tests.support.core import Core
from tests.support.manifests import gang, member_of, node, nodes, pod, pod_group

ALLOCATE_ONLY = {"actions": "allocate"}
NON_STRICT = {"mode": "NonStrict", "wait-time": "60s"}


def held(core):
    holds = core.state.views.holds()
    return sorted(hold.pod.name for hold in holds if hold.kind is not HoldKind.RESERVATION)


def fillers(count):
    return [pod(f"f{n}", 1, nodeName=f"n{n}") for n in range(1, count + 1)]


@pytest.mark.parametrize(("mode", "lone_binds"), [("Strict", True), ("NonStrict", False)])
def test_only_non_strict_keeps_the_places_that_it_finds(mode, lone_binds):
    core = Core(
        *nodes(2, 1), *fillers(1), *gang("g", [1, 1], settings={"mode": mode}), config=ALLOCATE_ONLY
    )
    core.wait(1)
    core.add(pod("lone", 1))
    assert ("lone" in core.bound) is lone_binds
    core.delete("Pod", "f1")
    assert ("g-0" in core.bound) is not lone_binds


def test_held_places_are_given_up_after_the_wait_time_and_not_retaken_at_once():
    core = Core(*nodes(2, 1), *gang("g", [1, 1, 1], settings=NON_STRICT))
    core.wait(59)
    assert held(core) == ["g-0", "g-1"]
    core.wait(1)
    core.add(node("n3", gpus=0))
    assert held(core) == []
    core.wait(60)
    assert held(core) == ["g-0", "g-1"]


def test_the_admin_caps_every_hold():
    config = {"configurations": [{"name": "allocate", "arguments": {"maxHoldTime": "10s"}}]}
    core = Core(
        *nodes(1, 1), *gang("g", [1, 1], settings=NON_STRICT), pod("lone", 1), config=config
    )
    assert core.bound == {}
    core.wait(10)
    assert core.bound == {"lone": "n1"}


def test_a_hold_yields_to_a_better_rank():
    core = Core(*nodes(2, 1), *gang("g", [1, 1, 1], settings=NON_STRICT))
    core.add(pod("important", 1, priority=1))
    assert (list(core.bound), len(held(core))) == (["important"], 1)


def test_two_non_strict_gangs_do_not_block_each_other():
    core = Core(
        *nodes(3, 1),
        *fillers(3),
        *gang("young", [1] * 3, settings=NON_STRICT),
        config=ALLOCATE_ONLY,
    )
    core.delete("Pod", "f1")
    core.add(*gang("important", [1] * 3, settings=NON_STRICT, priority=1))
    core.delete("Pod", "f2")
    assert held(core) == ["important-0", "young-0"]
    core.delete("Pod", "f3")
    assert sorted(core.bound) == ["important-0", "important-1", "important-2"]


def spark(name):
    group = pod_group("volcano", name, 1, minResources={"cpu": "2"})
    return group, executor(name, cpu=1) | {"metadata": driver_metadata(name)}


def driver_metadata(name):
    return {"name": f"{name}-driver", **member_of("volcano", name)}


def executor(name, cpu):
    return pod(f"{name}-executor", requests={"cpu": cpu}, **member_of("volcano", name))


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("cpus", ["2", "3"])
def test_min_resources_holds_room_for_members_that_do_not_exist_yet(cpus, restarts):
    core = Core(node("n", cpu=cpus), *spark("a"), *spark("b"))
    if restarts:
        core.restart()
    assert list(core.bound) == ["a-driver"]
    core.add(executor("a", cpu=1))
    assert (list(core.bound), held(core)) == (["a-driver", "a-executor"], [])


def test_running_gangs_do_not_take_announced_room_from_each_other_for_ever():
    core = Core(node("n", gpus=3))
    for name, priority in (("low", 0), ("high", 10)):
        group = pod_group("volcano", name, 1, minResources={"nvidia.com/gpu": 2})
        core.add(group, pod(f"{name}-0", 1, priority=priority, **member_of("volcano", name)))
    assert [hold.owner.name for hold in core.state.views.holds()] == ["high"]
    assert len(core.tried) < 5


def test_executors_larger_than_announced_bind_if_they_fit():
    core = Core(node("n", cpu="4"), *spark("a"))
    core.add(executor("a", cpu=3))
    assert "a-executor" in core.bound


@pytest.mark.parametrize("ending", ["expiry", "driver ends"])
def test_a_reservation_ends(ending):
    core = Core(node("n", cpu="2"), *spark("a"), pod("lone", requests={"cpu": 1}))
    assert "lone" not in core.bound
    core.wait(600) if ending == "expiry" else core.set_phase("Failed", "a-driver")
    assert "lone" in core.bound
    core.restart()
    assert held(core) == []


def grouped(name, size, *others, namespace="default"):
    settings = {"gang-group": json.dumps(others), "wait-time": "60s"}
    return gang(name, [1] * size, settings=settings, metadata={"namespace": namespace})


def test_a_gang_group_binds_together_or_not_at_all():
    core = Core(*nodes(3, 1), *grouped("a", 2, "team/b"))
    assert core.cause("a-0").reason is Reason.WAITING_FOR_MEMBERS
    core.add(*grouped("b", 2, "default/a", namespace="team"))
    assert core.bound == {}
    assert core.cause("a-0").reason is core.cause("team/b-0").reason is Reason.UNSCHEDULABLE
    core.add(node("n4", gpus=1))
    assert len(core.bound) == 4


def test_a_gang_cannot_draft_one_from_another_namespace():
    core = Core(*nodes(1, 8), *grouped("a", 1, "team/b"), *grouped("b", 1, "b", namespace="team"))
    assert list(core.bound) == ["team/b-0"]
    assert "does not name default/a" in core.cause("a-0").message


@pytest.mark.parametrize("restarts", [False, True])
def test_a_half_bound_gang_group_is_released_whole(restarts):
    core = Core(*nodes(2, 1))
    core.unbindable.add("b-0")
    core.add(*grouped("a", 1, "b"), *grouped("b", 1, "a"))
    if restarts:
        core.restart()
    core.wait(60)
    assert core.released == ["a-0"]


def test_a_gang_that_started_by_itself_is_not_released_for_one_that_follows_it():
    core = Core(*nodes(3, 1), *gang("a", [1]))
    core.unbindable.add("b-1")
    core.add(*grouped("b", 2, "a"))
    core.wait(60)
    assert core.released == ["b-0"]


@pytest.mark.parametrize(
    ("policy", "one_binds", "two_bind"),
    [
        ("once-satisfied", True, True),
        ("waiting-and-running", False, True),
        ("only-waiting", False, False),
    ],
)
def test_koordinators_match_policies(policy, one_binds, two_bind):
    keys = {"name": "g", "min-available": "3", "match-policy": policy}
    annotations = {f"gang.scheduling.koordinator.sh/{key}": text for key, text in keys.items()}
    pods = [pod(f"p{n}", 1, annotations=annotations) for n in range(5)]
    core = Core(*nodes(1, 8), *pods[:3])
    core.delete("Pod", "p0", "p1")
    core.add(pods[3])
    assert ("p3" in core.bound) is one_binds
    core.add(pods[4])
    assert ("p4" in core.bound) is two_bind
