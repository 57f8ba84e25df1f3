"""The room of a member that a running gang loses is held a minute for its replacement."""

import pytest

from tests.support.core import Core
from tests.support.jobs import Admitting
from tests.support.manifests import (
    gang,
    member_of,
    node,
    nodes,
    pod,
    pod_group,
    queue,
    queued_job,
    slice_of,
    sliced_node,
)
from tests.support.workloads import in_namespace, in_queue, job


def drain(core, name):
    core.terminate(name)
    core.wait(20)
    core.delete("Pod", name)


LOSSES = {
    "deleted": lambda core, name: core.delete("Pod", name),
    "failed": lambda core, name: core.set_phase("Failed", name),
    "drained": drain,
}


def replacement(index=2, quorum=2, gpus=1, **options):
    return gang("g", [gpus], quorum=quorum, first=index, **options)[0]


def contended(waiting=None, *others, **options):
    """Two nodes of one GPU run the gang g, and a pod has waited for a while."""
    core = Core(*nodes(2, 1), *others, *gang("g", [1, 1]), **options)
    core.add(waiting or pod("plain", 1))
    core.wait(100)
    return core


@pytest.mark.parametrize("actions", [{}, {"actions": "allocate"}], ids=["default", "allocate"])
@pytest.mark.parametrize("seconds", [5, 35])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_replacement_gets_the_room_of_the_member_that_was_lost(loss, seconds, actions):
    core = contended(config=actions)
    place = core.bound["g-1"]
    LOSSES[loss](core, "g-1")
    core.wait(seconds)
    assert "plain" not in core.bound
    assert core.cause("plain") is not None
    core.add(replacement())
    assert (core.bound["g-2"], "plain" in core.bound, core.released) == (place, False, [])


@pytest.mark.parametrize("dialect", ["godel", "koordinator", "scheduler-plugins", "volcano"])
def test_the_room_is_held_for_a_gang_of_any_dialect(dialect):
    pods = [pod(f"g-{n}", 1, **member_of(dialect, "g")) for n in range(3)]
    core = Core(*nodes(2, 1), pod_group(dialect, "g", 2), *pods[:2])
    core.add(pod("plain", 1))
    core.delete("Pod", "g-1")
    core.wait(5)
    core.add(pods[2])
    assert sorted(core.bound) == ["g-0", "g-2"]


@pytest.mark.parametrize(
    "rival",
    [
        [pod("rival", 1, **in_namespace("other"))],
        [pod("rival", 1, **in_queue("other"))],
        [pod("rival", 1, annotations={"muster.dev/max-runtime": "10m"})],
        gang("rival", [1, 0]),
        gang("rival", [1, 1], settings={"mode": "NonStrict"}),
    ],
    ids=["namespace", "queue", "with a run time", "gang", "NonStrict gang"],
)
@pytest.mark.parametrize("arrives", ["before", "after"])
def test_no_rival_of_the_same_priority_gets_the_room(rival, arrives):
    core = Core(*nodes(2, 1), queue("other"), *gang("g", [1, 1]))
    core.add(*rival * (arrives == "before"))
    core.delete("Pod", "g-1")
    core.add(*rival * (arrives == "after"))
    core.wait(5)
    core.add(replacement())
    assert sorted(core.bound) == ["g-0", "g-2"]


def test_the_room_goes_to_others_after_a_minute_and_the_survivor_stays():
    core = contended()
    core.delete("Pod", "g-1")
    core.wait(59)
    assert "plain" not in core.bound
    core.wait(2)
    assert (sorted(core.bound), core.released) == (["g-0", "plain"], [])


def test_the_longest_hold_that_the_admin_allows_applies():
    short = {"configurations": [{"name": "allocate", "arguments": {"maxHoldTime": "10s"}}]}
    core = contended(config=short)
    core.delete("Pod", "g-1")
    core.wait(9)
    assert "plain" not in core.bound
    core.wait(2)
    assert "plain" in core.bound


def test_each_loss_is_held_for_anew():
    core = contended()
    for index in (1, 2, 3):
        core.delete("Pod", f"g-{index}")
        core.wait(45)
        core.add(replacement(index + 1))
        assert sorted(core.bound) == ["g-0", f"g-{index + 1}"]


def test_several_lost_members_are_replaced_one_after_another():
    core = Core(*nodes(3, 2), *gang("g", [2, 2, 2]))
    core.add(*(pod(f"plain{n}", 1) for n in range(4)))
    core.delete("Pod", "g-1", "g-2")
    for index in (3, 4):
        core.wait(10)
        core.add(replacement(index, quorum=3, gpus=2))
    assert sorted(core.bound) == ["g-0", "g-3", "g-4"]


def test_only_as_much_as_was_lost_is_held():
    core = Core(*nodes(1, 4), *gang("g", [1, 1]), pod("other", 2))
    core.add(*(pod(f"plain{n}", 1) for n in range(3)))
    core.delete("Pod", "g-1", "other")
    assert sorted(core.bound) == ["g-0", "plain0", "plain1"]


def test_the_room_is_free_once_the_replacement_has_bound_elsewhere():
    core = contended(pod("plain", 1, nodeSelector={"kubernetes.io/hostname": "n2"}))
    core.delete("Pod", "g-1")
    core.add(node("n3", gpus=1))
    assert "plain" not in core.bound
    core.add(replacement(nodeSelector={"kubernetes.io/hostname": "n3"}))
    assert core.bound == {"g-0": "n1", "g-2": "n3", "plain": "n2"}


def test_a_replacement_goes_elsewhere_when_the_node_is_gone():
    core = Core(*nodes(3, 1), *gang("g", [1, 1]))
    core.delete("Pod", "g-1")
    core.delete("Node", "n2")
    core.add(replacement())
    assert core.bound == {"g-0": "n1", "g-2": "n3"}


def test_a_lost_slice_is_held():
    half = {"requests": slice_of(8)}
    core = Core(sliced_node("n"), *gang("g", [0, 0], **half))
    core.add(pod("plain", requests=slice_of(4)))
    core.delete("Pod", "g-1")
    core.wait(5)
    core.add(replacement(gpus=0, **half))
    assert sorted(core.bound) == ["g-0", "g-2"]


def test_the_lost_members_part_of_the_limit_is_held_too():
    team = in_queue("team")
    core = Admitting(*nodes(1, 8), queue("team", limit=2), *gang("g", [1, 1], **team))
    core.add(pod("plain", 1, **team), queued_job("job", "team"))
    core.delete("Pod", "g-1")
    core.wait(5)
    core.add(replacement(**team))
    assert (sorted(core.bound), core.resumed) == (["g-0", "g-2"], [])


@pytest.mark.parametrize("claim", [{"priority": 9}, in_queue("owner")], ids=["priority", "owner"])
def test_a_pod_that_could_evict_the_gang_does_not_wait_out_the_minute(claim):
    core = Core(*nodes(2, 1), queue("owner", guarantee=1), *gang("g", [1, 1]))
    core.delete("Pod", "g-1")
    core.add(pod("claimant", 1, **claim))
    assert "claimant" in core.bound


@pytest.mark.parametrize("survivor", ["is deleted", "fails", "is terminating"])
def test_nothing_is_held_for_a_gang_whose_other_members_go_too(survivor):
    core = contended(pod("plain", 1, nodeSelector={"kubernetes.io/hostname": "n2"}))
    core.delete("Pod", "g-1")
    if survivor == "is terminating":
        core.terminate("g-0")
    else:
        LOSSES["deleted" if survivor == "is deleted" else "failed"](core, "g-0")
    assert "plain" in core.bound


def running_job():
    core = Admitting(*nodes(2, 1), job("j", 2))
    core.start("j")
    core.add(pod("plain", 1))
    return core


def test_the_room_is_held_for_a_job():
    core = running_job()
    core.set_phase("Failed", "j-1")
    core.wait(10)
    core.start("j", 1, first=2)
    assert sorted(core.bound) == ["j-0", "j-1", "j-2"]


@pytest.mark.parametrize(
    "ending",
    [
        None,
        {"spec": {"suspend": True}},
        {"status": {"conditions": [{"type": "FailureTarget", "status": "True"}]}},
    ],
    ids=["deleted", "suspended", "failing"],
)
def test_nothing_is_held_for_a_job_that_will_replace_no_pod(ending):
    core = running_job()
    core.set_phase("Failed", "j-1")
    core.patch("Job", "j", ending) if ending else core.delete("Job", "j")
    assert "plain" in core.bound


def test_nothing_is_held_for_a_member_that_succeeded():
    core = contended()
    core.set_phase("Succeeded", "g-1")
    assert "plain" in core.bound


@pytest.mark.parametrize(
    "running",
    [[pod("g-0", 1), pod("g-1", 1)], gang("g", [1, 1], quorum=1)],
    ids=["plain pods", "above the quorum"],
)
def test_nothing_is_held_for_a_pod_that_no_other_needs(running):
    core = Core(*nodes(2, 1), *running)
    core.add(pod("plain", 1))
    core.delete("Pod", "g-1")
    assert "plain" in core.bound


def test_nothing_is_held_for_a_gang_that_is_being_evicted():
    core = contended()
    core.lingers = True
    core.add(pod("high", 1, priority=9))
    for name in sorted(core.released):
        core.delete("Pod", name)
    assert sorted(core.bound) == ["high", "plain"]


@pytest.mark.parametrize(
    ("change", "held"),
    [
        ({"metadata": {"labels": {"x": "y"}}}, True),
        ({"spec": {"taints": [{"key": "x", "effect": "PreferNoSchedule"}]}}, True),
        ({"spec": {"taints": [{"key": "x", "effect": "NoSchedule"}]}}, False),
        ({"spec": {"unschedulable": True}}, False),
        ({"status": {"allocatable": {"nvidia.com/gpu": "0"}}}, False),
    ],
    ids=["label", "soft taint", "taint", "cordon", "shrunk"],
)
def test_the_room_stays_held_while_its_node_could_take_the_replacement(change, held):
    core = contended()
    core.delete("Pod", "g-1")
    core.patch("Node", "n2", change)
    assert [hold.pod.name for hold in core.state.views.holds()].count("g-1") == held
    core.add(replacement())
    assert ("g-2" in core.bound) == held


@pytest.mark.parametrize("loss", ["failed", "terminating"])
def test_a_new_leader_holds_the_room_of_a_lost_member_whose_pod_remains(loss):
    core = contended()
    core.set_phase("Failed", "g-1") if loss == "failed" else core.terminate("g-1")
    core.restart()
    core.delete("Pod", "g-1")
    core.wait(5)
    core.add(replacement())
    assert sorted(core.bound) == ["g-0", "g-2"]


def test_a_new_leader_holds_nothing_for_a_member_that_was_replaced():
    core = contended()
    core.set_phase("Failed", "g-1")
    core.add(replacement(), node("n3", gpus=1))
    core.restart()
    assert core.state.views.holds() == []


def paired(name, other, first=0):
    return gang(name, [1], first=first, settings={"gang-group": other})[0]


@pytest.mark.parametrize("loss", LOSSES)
def test_the_room_of_a_gangs_only_member_is_held_while_its_gang_group_runs(loss):
    core = Core(*nodes(2, 1), paired("a", "b"), paired("b", "a"))
    core.add(pod("plain", 1))
    LOSSES[loss](core, "a-0")
    core.wait(5)
    core.add(paired("a", "b", first=1))
    assert ("a-1" in core.bound, "plain" in core.bound) == (True, False)


@pytest.mark.parametrize("then", ["the group ends", "a minute passes"])
def test_the_room_that_is_held_for_a_gang_group_is_given_up(then):
    core = Core(*nodes(2, 1), paired("a", "b"), paired("b", "a"))
    core.delete("Pod", "a-0")
    core.delete("Pod", "b-0") if then == "the group ends" else core.wait(61)
    assert core.state.views.holds() == []
    assert "a" not in [each.key.name for each in core.state.views.gangs()]


@pytest.mark.parametrize("replaced_first", [False, True])
def test_the_room_of_a_leader_is_held_although_the_others_make_the_quorum(replaced_first):
    master = {"labels": {"training.kubeflow.org/job-role": "master"}}
    core = Core(*nodes(3, 1), replacement(0, **master), *gang("g", [1, 1], first=1))
    core.wait(5)
    if replaced_first:
        core.add(node("n4", gpus=1), replacement(9, **master))
    core.add(pod("plain", 1))
    core.delete("Pod", "g-0")
    if not replaced_first:
        core.wait(5)
        core.add(replacement(9, **master))
    assert ("g-9" in core.bound, "plain" in core.bound) == (True, replaced_first)
