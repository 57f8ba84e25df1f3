"""What a pod is told when there is no room for it, and how seldom it is told again."""

import pytest

from muster.state.effects import ReportPod
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod, slice_of, sliced_node

ALLOCATE_ONLY = {"actions": "allocate"}


def half_full(count=2):
    return [*nodes(count, 2), *(pod(f"on-{n}", 1, nodeName=f"n{n + 1}") for n in range(count))]


def on_card(card, gb):
    return pod(
        f"on-{card}", requests=slice_of(gb), nodeName="n", annotations={"muster.dev/gpu": card}
    )


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        ([*half_full(), pod("p", 2)], "2 nvidia.com/gpu are free, but at most 1 on any node"),
        (
            [
                sliced_node("n", 2),
                on_card("0", 10),
                on_card("1", 9),
                pod("p", requests=slice_of(8)),
            ],
            "13gb are free, but at most 7gb on any card",
        ),
        (
            [*nodes(2, 8), pod("p", 9)],
            "never fit on today's nodes: a pod asks for 9 nvidia.com/gpu, and no node open to it "
            "has more than 8",
        ),
        ([*half_full(), *gang("p", [1] * 5)], "even empty, those open to it would take 4 of its"),
        ([*half_full(), *gang("p", [1] * 3)], "needs 3 members, and room was found for 2"),
        ([*half_full(20), *gang("p", [1] * 30)], "found for 20. For the next, p-27: 0/20 nodes"),
    ],
)
def test_the_kind_of_shortage_is_named(objects, words):
    core = Core(*objects, config=ALLOCATE_ONLY)
    assert words in core.cause(objects[-1]["metadata"]["name"]).message


def test_room_that_the_pod_may_not_use_is_no_fragmentation():
    tainted = node("t", gpus=1, taints=[{"key": "k", "effect": "NoSchedule"}])
    core = Core(*half_full(1), tainted, pod("p", 2), config=ALLOCATE_ONLY)
    assert "fragmented" not in core.cause("p").message


@pytest.mark.parametrize(
    ("namespace", "holder"), [("default", "gang default/big"), ("x", "a gang of the queue default")]
)
def test_room_that_is_held_names_the_holder_only_to_its_own_namespace(namespace, holder):
    where = {"metadata": {"namespace": namespace}}
    core = Core(*nodes(2, 1), pod("busy", 1), *gang("big", [1, 1], priority=0, **where))
    core.add(pod("p", 1))
    assert f"Room that it could use is held for {holder}" in core.cause("p").message
    big = "big-0" if namespace == "default" else "x/big-0"
    assert "Room is being set aside for it" in core.cause(big).message


def test_a_change_that_alters_no_cause_rewrites_nothing():
    core = Core(*half_full(3), *(pod(f"p{n}", 2) for n in range(100)), config=ALLOCATE_ONLY)
    told = len(core.emitted(ReportPod))
    core.add(pod("passing", 1))
    core.delete("Pod", "passing")
    assert len(core.emitted(ReportPod)) == told


def test_a_cause_that_keeps_flipping_is_retold_to_many_pods_only_now_and_then():
    core = Core(*half_full(), pod("passing", 1), config=ALLOCATE_ONLY)
    core.add(*(pod(f"p{n}", 2) for n in range(200)))
    told = len(core.emitted(ReportPod))
    for _ in range(10):
        core.delete("Pod", "passing")
        core.add(pod("passing", 1), pod("brief"))
        core.delete("Pod", "brief")
    core.delete("Pod", "passing")
    assert len(core.emitted(ReportPod)) - told < 30
    assert core.missed_wake_ups() == []  # Room that is of no use is told by the periodic retry.
    assert all("fragmented" in core.cause(f"p{n}").message for n in range(200))


def test_a_large_class_learns_a_new_cause_once_the_changes_stop():
    core = Core(*nodes(2, 1), pod("running", 1, nodeName="n1"), config=ALLOCATE_ONLY)
    core.add(*(pod(f"p{n}", 2) for n in range(200)))
    told = len(core.emitted(ReportPod))
    for gpus in "212121212":
        core.patch("Node", "n1", {"status": {"allocatable": {"nvidia.com/gpu": gpus}}})
    assert len(core.emitted(ReportPod)) - told < 30
    core.wait(20)
    assert all("fragmented" in core.cause(f"p{n}").message for n in range(200))
