"""A refusal names every change that could let its gang start. No time passes in these tests."""

import copy
import random

import pytest

from muster.framework import Refusal
from tests.support.core import Core
from tests.support.cycles import attempt, plan
from tests.support.manifests import gang, node, nodes, pod

RACK = {"required-topology": "rack"}
TAINT = {"key": "team", "effect": "NoSchedule"}
GPU = "nvidia.com/gpu"


def test_a_gang_that_has_no_domain_wakes_for_a_new_node():
    core = Core(node("n1", gpus=0), *gang("g", [1, 1], settings=RACK))
    core.add(node("n2", gpus=2, labels={"rack": "a"}))
    assert len(core.bound) == 2


@pytest.mark.parametrize("closed", [{"taints": [TAINT]}, {"unschedulable": True}], ids=str)
def test_a_gang_wakes_when_a_node_opens_in_a_domain_that_it_was_not_tried_in(closed):
    core = Core(node("n1", gpus=1, labels={"rack": "a"}), node("n2", gpus=2, labels={"rack": "b"}))
    core.patch("Node", "n2", {"spec": closed})
    core.add(*gang("g", [1, 1], settings=RACK))
    assert core.bound == {}
    core.patch("Node", "n2", {"spec": dict.fromkeys(closed)})
    assert len(core.bound) == 2


# Each is a patch that makes a node unfit, and one that repairs that.
FAULTS = [
    ({"spec": {"taints": [TAINT]}}, {"spec": {"taints": None}}),
    ({"spec": {"unschedulable": True}}, {"spec": {"unschedulable": None}}),
    ({"metadata": {"labels": {"rack": None}}}, {"metadata": {"labels": {"rack": "a"}}}),
    ({"metadata": {"labels": {"pool": None}}}, {"metadata": {"labels": {"pool": "x"}}}),
    ({"status": {"allocatable": {GPU: "1"}}}, {"status": {"allocatable": {GPU: "4"}}}),
]


def random_gang(rng):
    settings = rng.choice([RACK, RACK, {"preferred-topology": "rack"}, {}])
    sizes = rng.choice([[1, 1], [2, 2], [1, 1, 1, 1], [3, 1], [2, 1, 1]])
    selector = rng.choice([{}, {"pool": "x"}])
    priority = rng.choice([0, 0, 5])
    members = gang("g", sizes, settings=settings, nodeSelector=selector, priority=priority)
    if rng.random() < 0.25:
        for member in members:
            member["spec"]["containers"][0]["ports"] = [{"hostPort": 80}]
    return members


def change_something(core, rng, name, repairs):
    """`repairs` has each node that is unfit, with the patch that would end that."""
    names = [name for kind, name in core.objects if kind == "Node"]
    running = [name for name in core.bound if name.startswith("old")]
    dice = rng.random()
    if dice < 0.4 or len(names) < 2:
        labels = {"rack": rng.choice("abcde"), "pool": "x"}
        core.add(node(name, gpus=rng.choice([1, 4, 4]), labels=labels), run=False)
        for fault, repair in rng.sample(FAULTS, rng.choice([0, 1, 1, 1, 1, 2])):
            core.patch("Node", name, fault, run=False)
            repairs.append((name, repair))
        if rng.random() < 0.3:
            core.add(pod(f"old-{name}", 1, nodeName=name), run=False)
        core.run()
    elif dice < 0.45:
        core.delete("Node", rng.choice(names))
    elif dice < 0.55 and running:
        core.delete("Pod", rng.choice(running))
    elif repairs:
        name, repair = repairs.pop(rng.randrange(len(repairs)))
        if name in names:
            core.patch("Node", name, repair)


@pytest.mark.parametrize("seed", range(10))
def test_a_gang_never_sleeps_where_a_new_scheduler_would_start_it(seed):
    rng = random.Random(seed)
    for _ in range(20):
        config = rng.choice([{}, {"actions": "allocate"}])
        core, repairs = Core(*random_gang(rng), config=config), []
        for serial in range(20):
            change_something(core, rng, f"n{serial}", repairs)
            if "g-0" in core.bound:
                break
            fresh = Core(*copy.deepcopy(list(core.objects.values())), config=config)
            assert "g-0" not in fresh.bound, core.cause("g-0")


APART = {"topologyKey": "rack", "labelSelector": {}}


@pytest.mark.parametrize(
    ("options", "shared"),
    [
        ({}, True),
        ({"settings": RACK}, True),
        ({"topologySpreadConstraints": [APART | {"maxSkew": 1}]}, False),
        (
            {
                "affinity": {
                    "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [APART]}
                }
            },
            False,
        ),
    ],
    ids=["plain", "topology", "spread", "anti-affinity"],
)
def test_a_refusal_has_a_signature_only_if_each_node_decides_for_itself(options, shared):
    core = Core(*nodes(2, 1, labels={"rack": "a"}), config={"actions": "allocate"})
    refusal, _ = plan(core, attempt(core, *gang("g", [1] * 3, **options)))
    assert (refusal.signature is not None) == shared
    assert not shared or refusal.found == 2


@pytest.mark.parametrize(
    ("sizes", "reserved", "may_reserve", "awaits"),
    [
        ([2], [], False, True),
        ([2], ["n1", "n2", "n3"], True, True),
        ([2, 2, 2], ["n1", "n2"], True, True),
        ([1], [], False, False),
        ([4], [], False, False),
        ([2] * 5, ["n1"], True, False),
        ([2] * 5, [], False, False),
    ],
    ids=[
        "its tenant has one",
        "half the pool",
        "needed nodes",
        "nothing overtakes it",
        "no node is big enough",
        "too few nodes",
        "too few nodes, and its tenant has one",
    ],
)
def test_a_gang_awaits_a_reservation_only_if_others_are_all_that_is_in_its_way(
    sizes, reserved, may_reserve, awaits
):
    core = Core(*nodes(4, 2), *(pod(f"old{n}", 2) for n in range(4)))
    context = attempt(core, *gang("g", sizes))
    context.reserved_nodes, context.may_reserve = dict.fromkeys(reserved), may_reserve
    refusal, _ = plan(core, context)
    assert isinstance(refusal, Refusal)
    assert refusal.awaits_reservation == awaits
