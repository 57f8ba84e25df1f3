"""Slices, whole cards and gangs on one ledger."""

import json
import random
from collections import Counter

import pytest

from muster.model.causes import Reason
from muster.state.effects import WarnNode
from tests.support.core import Core
from tests.support.manifests import gang, member_of, node, pod, pod_group, slice_of, sliced_node


def inventory(*cards):
    listed = [
        {"uuid": f"GPU-{index}", "index": index, "model": "Pretend", "memoryMiB": 16000} | card
        for index, card in enumerate(cards)
    ]
    return {"muster.dev/gpu-inventory": json.dumps({"v": 1, "cards": listed})}


def with_agent(*cards):
    manifest = sliced_node("n", len(cards))
    manifest["metadata"]["annotations"] = inventory(*cards)
    return manifest


def sliced(name, gb, **options):
    return pod(name, requests=slice_of(gb), **options)


def slice_gang(name, sizes):
    keys = {"muster.dev/pod-group": name, "muster.dev/min-member": str(len(sizes))}
    return [sliced(f"{name}-{at}", gb, annotations=keys) for at, gb in enumerate(sizes)]


def test_a_gang_shares_a_card_in_one_cycle():
    core = Core(sliced_node("n"), *slice_gang("g", [4, 4]))
    assert (core.tried, core.cards("g-0"), core.cards("g-1")) == (["g"], "0", "0")


def test_the_search_also_tries_other_cards():
    core = Core(sliced_node("n", 2), *slice_gang("g", [8, 6, 6, 4, 4, 4]))
    assert len(core.bound) == 6


def test_reserved_memory_is_not_sold():
    core = Core(
        with_agent({"memoryMiB": 16384, "reservedMiB": 450}), sliced("a", 8), sliced("b", 8)
    )
    assert (core.cards("a"), list(core.bound)) == ("GPU-0", ["a"])
    assert "1 Insufficient nvidia.com/gpu-8gb" in core.cause("b").message


def test_a_card_takes_no_more_slices_than_mps_has_clients():
    core = Core(with_agent({"mostClients": 2}), *(sliced(f"p{n}", 1) for n in range(3)))
    assert len(core.bound) == 2


def test_whole_cards_are_the_ones_without_slices_also_after_a_restart():
    on_second = {"annotations": {"muster.dev/gpu": "1"}, "nodeName": "n"}
    core = Core(sliced_node("n", 4), sliced("s", 1, **on_second), pod("whole", 3))
    assert core.cards("whole") == "0,2,3"
    core.restart()
    core.add(sliced("fits", 15), pod("late", 1))
    assert (core.cause("late").reason, core.cards("fits")) == (Reason.UNSCHEDULABLE, "1")


def test_one_pods_slices_sit_on_one_card():
    core = Core(sliced_node("n", 2), pod("p", requests=slice_of(8, 3)))
    assert "no card as large as 24gb" in core.cause("p").message


def test_cards_may_differ():
    core = Core(with_agent({"memoryMiB": 80000}, {}), pod("whole", 1), sliced("big", 40))
    assert (core.cards("whole"), core.cards("big")) == ("GPU-1", "GPU-0")


@pytest.mark.parametrize("sickness", [{"healthy": False}, {"mps": False}])
def test_a_sick_card_gets_no_slices_until_it_recovers(sickness):
    core = Core(with_agent(sickness), sliced("p", 4))
    assert "unhealthy" in core.cause("p").message
    core.patch("Node", "n", {"metadata": {"annotations": inventory({})}})
    assert "p" in core.bound


def test_another_schedulers_pod_blocks_slices_until_the_agent_says_where_it_is():
    core = Core(
        with_agent({}, {}), pod("theirs", 1, scheduler="other", nodeName="n"), sliced("p", 4)
    )
    assert "on an unknown card" in core.cause("p").message
    located = inventory({"strays": ["default/theirs"]}, {})
    core.patch("Node", "n", {"metadata": {"annotations": located}})
    assert core.cards("p") == "GPU-1"


def test_no_pod_is_bound_before_its_size_is_advertised():
    core = Core(sliced_node("n"))
    core.agents_run = False
    core.add(*slice_gang("g", [3, 5]))
    core.patch("Node", "n", {"status": {"allocatable": slice_of(3, "5")}})
    assert (core.bound, core.cause("g-0").reason) == ({}, Reason.WAITING_FOR_NODE)
    core.patch("Node", "n", {"status": {"allocatable": slice_of(5, "3")}})
    assert len(core.bound) == 2


@pytest.mark.parametrize("restarts", [False, True])
def test_a_bind_for_another_card_waits_until_the_kubelet_has_started_the_last(restarts):
    core = Core(sliced_node("n", 3))
    core.kubelets_run = False
    core.add(*slice_gang("g", [8, 8, 8]), pod("whole", 1))
    if restarts:
        core.restart()
    assert sorted(core.bound) == ["g-0", "g-1", "whole"]
    core.set_phase("Running", "g-0")
    assert "g-2" not in core.bound
    core.set_phase("Running", "g-1")
    assert core.cards("g-2") not in (None, core.cards("g-0"))


def test_a_pod_that_is_never_admitted_is_deleted_rather_than_passed():
    core = Core(sliced_node("n", 2))
    core.kubelets_run = False
    core.add(pod("stuck", 1), pod("next", 1))
    core.wait(119)
    assert list(core.bound) == ["stuck"]
    core.wait(2)
    assert (core.released, list(core.bound)) == (["stuck"], ["next"])


def test_a_slow_kubelet_and_a_relabelled_node_cost_a_gang_nothing():
    core = Core(sliced_node("n", 8))
    core.kubelets_run = False
    core.add(*gang("g", [1] * 8))
    assert core.cause("g-7").reason is Reason.WAITING_FOR_NODE
    core.patch("Node", "n", {"metadata": {"labels": {"x": "y"}}})
    for index in range(7):
        assert len(core.bound) == index + 1
        core.wait(60)
        core.set_phase("Running", f"g-{index}")
    assert (len(core.bound), core.released, core.tried) == (8, [], ["g"])


def test_a_bind_that_waits_its_turn_is_not_sent_to_a_card_that_has_fallen_sick():
    core = Core(with_agent({}, {}, {}))
    core.kubelets_run = False
    core.add(pod("a", 1), pod("b", 1))
    core.patch("Node", "n", {"metadata": {"annotations": inventory({}, {"healthy": False}, {})}})
    core.set_phase("Running", "a")
    core.wait(1)
    assert core.cards("b") == "GPU-2"


def test_a_stray_and_a_sick_card_leave_the_third_usable():
    cards = with_agent({"healthy": False}, {"strays": ["default/theirs"]}, {})
    core = Core(cards, pod("theirs", 1, scheduler="other", nodeName="n"), pod("p", 1))
    core.set_phase("Running", "theirs")
    assert core.cards("p") == "GPU-2"


def test_a_node_whose_agent_does_not_answer_is_given_up_for_another():
    ready = sliced_node("ready")
    ready["status"]["allocatable"] |= slice_of(4, "4")
    core = Core(sliced_node("deaf"), ready)
    core.agents_run = False
    core.add(sliced("p", 4))
    core.wait(45)
    assert core.bound == {"p": "ready"}


def test_min_resources_holds_cards():
    group = pod_group("volcano", "g", 1, minResources={"nvidia.com/gpu-8gb": "3"})
    core = Core(sliced_node("n", 2), group, pod("driver", **member_of("volcano", "g")))
    core.add(sliced("a", 8), sliced("b", 8))
    core.add(*(sliced(f"e{n}", 8, **member_of("volcano", "g")) for n in range(3)))
    assert sorted(core.bound) == ["a", "driver", "e0", "e1", "e2"]


@pytest.mark.parametrize(
    ("cluster", "requests", "words"),
    [
        (sliced_node("n"), {"nvidia.com/gpu-0gb": 1}, "'nvidia.com/gpu-0gb' is not a slice"),
        (sliced_node("n"), {"nvidia.com/gpu-10": 1}, "'nvidia.com/gpu-10' is not a slice"),
        (sliced_node("n"), slice_of(17), "no card as large as 17gb"),
        (
            sliced_node("n", 2),
            slice_of(1) | {"nvidia.com/gpu": 1},
            "both nvidia.com/gpu and slices",
        ),
        (sliced_node("n"), slice_of(1) | slice_of(2), "several sizes"),
        (node("n", resources=slice_of(1, "4")), slice_of(1), "do not slice their GPUs"),
        (sliced_node("n", labels={"nvidia.com/gpu.memory": "lots"}), slice_of(1), "value 'lots'"),
    ],
)
def test_bad_input_is_named_and_stops_nothing_else(cluster, requests, words):
    core = Core(cluster, pod("p", requests=requests), pod("q"))
    assert words in core.cause("p").message
    assert list(core.bound) == ["q"]


def test_a_node_with_broken_labels_is_told_once():
    core = Core(sliced_node("n", labels={"nvidia.com/gpu.count": "-1"}))
    core.patch("Node", "n", {"metadata": {"labels": {"x": "y"}}})
    [warning] = core.emitted(WarnNode)
    assert "nvidia.com/gpu.count" in warning.message


def test_mig_instances_are_ordinary_resources():
    mig = {"nvidia.com/mig-1g.10gb": "1"}
    core = Core(node("n", resources=mig), pod("a", requests=mig), pod("b", requests=mig))
    assert (list(core.bound), core.cards("a")) == (["a"], None)


@pytest.mark.parametrize("seed", range(10))
def test_no_card_is_ever_overfull(seed):
    rng, core = random.Random(seed), Core(sliced_node("n1", 3), sliced_node("n2", 2))
    for turn in range(60):
        match rng.choice(["slices", "slices", "whole", "end", "end", "restart"]):
            case "slices":
                core.add(*slice_gang(f"g{turn}", rng.choices([2, 5, 8, 11], k=rng.randint(1, 3))))
            case "whole":
                core.add(*gang(f"g{turn}", rng.choices([1, 2], k=rng.randint(1, 2))))
            case "end" if core.bound:
                core.delete("Pod", *rng.sample(list(core.bound), min(3, len(core.bound))))
            case "restart":
                core.restart()
        used = Counter()
        for name, node_name in core.bound.items():
            [resource] = core.objects["Pod", name]["spec"]["containers"][0]["resources"]["limits"]
            for card in core.cards(name).split(","):
                used[node_name, card] += int(resource.partition("gpu-")[2][:-2] or 16)
        assert max(used.values(), default=0) <= 16
