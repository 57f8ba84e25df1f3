"""Who is tried when, and what is written meanwhile."""

import pytest

from muster.state.effects import ReportPod
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod, pod_group, queue

TAINT = {"key": "team", "effect": "NoSchedule"}

CHANGES = {
    "pod ends": lambda core: core.delete("Pod", "filler"),
    "pod starts": lambda core: core.add(pod("other", nodeName="n1")),
    "label": lambda core: core.patch("Node", "n1", {"metadata": {"labels": {"x": "y"}}}),
    "taint": lambda core: core.patch("Node", "n1", {"spec": {"unschedulable": True}}),
    "capacity": lambda core: core.patch("Node", "n1", {"status": {"allocatable": {"cpu": "9"}}}),
    "new node": lambda core: core.add(node("n2", gpus=0, taints=[TAINT])),
    "heartbeat": lambda core: core.patch("Node", "n1", {"status": {"conditions": []}}),
    "own condition": lambda core: core.patch(
        "Pod", "p", {"status": {"conditions": [{"type": "PodScheduled", "status": "False"}]}}
    ),
    "time": lambda core: core.wait(3600),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("taints", "waiter", "wakes_for"),
    [
        ([], pod("p", 2), {"capacity", "new node"}),
        ([], pod("p", requests={"cpu": 2}), {"pod ends", "capacity", "new node"}),
        ([], pod("p", nodeSelector={"zone": "a"}), {"label", "new node"}),
        ([TAINT], pod("p"), {"taint", "new node"}),
        ([], pod("p", workloadRef={"name": "w"}), set()),
    ],
    ids=["too large", "resources", "selector", "taint", "unsupported"],
)
def test_a_parked_gang_wakes_only_for_what_refused_it(taints, waiter, wakes_for, change):
    filler = pod("filler", requests={"cpu": 1}, nodeName="n1")
    core = Core(
        *nodes(1, 1, taints=taints, cpu="2"), filler, waiter, config={"actions": "allocate"}
    )
    CHANGES[change](core)
    assert core.tried == ["p"] * (2 if change in wakes_for else 1)


def test_one_gang_tries_for_all_that_ask_the_same():
    core = Core(*nodes(1, 2), pod("running", 2), *(pod(f"p{n}", 1) for n in range(200)))
    core.tried.clear()
    core.delete("Pod", "running")
    assert core.tried == ["p0", "p1"]
    assert list(core.bound) == ["p0", "p1"]


def test_a_gang_that_cannot_fit_does_not_block_the_ones_behind_it():
    core = Core(*nodes(1, 2), pod("running", 2), *gang("huge", [2, 2]), pod("small", 1))
    core.delete("Pod", "running")
    assert list(core.bound) == ["small"]


def test_order_is_by_priority_then_by_age():
    core = Core()
    for name, priority in [("old", 0), ("young", 0), ("important", 5)]:
        core.add(pod(name, 1, priority=priority))
        core.wait(1)
    core.tried.clear()
    core.add(*nodes(1, 3))
    assert core.tried == ["important", "old", "young"]


def test_a_cause_is_reported_again_only_when_its_key_changes():
    core = Core(*nodes(1, 1), pod("p", 2))
    core.add(node("n2", gpus=1))
    assert len(core.emitted(ReportPod)) == 1
    assert core.cause("p").message.startswith("0/2 nodes")
    core.add(node("n3", taints=[TAINT]))
    assert len(core.emitted(ReportPod)) == 2


def test_an_incomplete_gang_costs_no_cycle_and_its_last_member_wakes_it():
    core, members = Core(*nodes(1, 8)), gang("g", [1] * 4)
    core.add_in_turn(*members[:3])
    assert core.tried == []
    assert core.cause("g-0").message == "Gang default/g has 3 of the 4 members that it needs."
    core.add(members[3])
    assert (core.tried, len(core.bound)) == (["g"], 4)


def test_a_member_that_its_own_gangs_placeholder_kept_out_is_tried_after_the_bind():
    keys = {"scheduling.x-k8s.io/pod-group": "g", "muster.dev/queue": "team"}
    group = pod_group("scheduler-plugins", "g", 1, minResources={"nvidia.com/gpu": "3"})
    members = [pod(f"g-{n}", 1, labels=keys) for n in range(2)]
    core = Core(node("n1", gpus=4), queue("team", limit=3), *members, group)
    assert sorted(core.bound) == ["g-0", "g-1"]
