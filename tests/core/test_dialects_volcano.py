"""Volcano's sub-group policies, its network topology, and HyperNodes."""

import pytest

from muster.model.causes import Reason
from tests.support.core import Core
from tests.support.dialects import hyper_node, racked, racks_of
from tests.support.manifests import member_of, node, nodes, pod, pod_group

ROLE = "volcano.sh/task-spec"
# Each kind of selector, in two tiers below a core.
FABRIC = [
    hyper_node("leaf-a1", 1, "a1-0", "a1-1", tierName="leaf"),
    hyper_node("leaf-a2", 1, "^a2-[[:digit:]]+$", tierName="leaf"),
    hyper_node("leaf-b1", 1, {"block": "b", "rack": "1"}, tierName="leaf"),
    hyper_node("spine-a", 2, "^leaf-a", of="HyperNode", tierName="spine"),
    hyper_node("spine-b", 2, "leaf-b1", of="HyperNode", tierName="spine"),
    hyper_node("core", 3, "spine-a", "spine-b", of="HyperNode"),
]
NODES = racked(a1=2, a2=3, b1=4, c1=8)  # No HyperNode holds c1.


def members(count, name="g", **labels):
    return [
        pod(f"{name}-{at}", 1, labels=labels, **member_of("volcano", "g")) for at in range(count)
    ]


def shards(count, size, **labels):
    return [p for at in range(count) for p in members(size, f"g-s{at}", shard=str(at), **labels)]


def policy(size, least=0, **fields):
    sizes = {"subGroupSize": size, "minSubGroups": least}
    return {"name": "shard", "matchLabelKeys": ["shard"], **sizes, **fields}


def job(size, **network):
    return [pod_group("volcano", "g", size, networkTopology=network), *members(size)]


@pytest.mark.parametrize(
    ("size", "network", "racks"),
    [
        (2, {"highestTierAllowed": 1}, {"a1"}),
        (3, {"highestTierAllowed": 1}, {"a2"}),
        (4, {"mode": "hard", "highestTierName": "leaf"}, {"b1"}),
        (5, {"highestTierAllowed": 1}, set()),
        (3, {"highestTierAllowed": 3}, {"a2"}),
        (5, {"highestTierAllowed": 2}, {"a1", "a2"}),
        (5, {"highestTierName": "spine"}, {"a1", "a2"}),
        (6, {"highestTierName": "spine"}, set()),
        (9, {"highestTierAllowed": 7}, {"a1", "a2", "b1"}),
        (10, {"mode": "hard"}, set()),
        (17, {}, {"a1", "a2", "b1", "c1"}),
        (4, {"mode": "soft"}, {"b1"}),
        (5, {"mode": "soft", "highestTierAllowed": 1}, {"a1", "a2"}),
        (17, {"mode": "soft"}, {"a1", "a2", "b1", "c1"}),
    ],
)
def test_a_gang_takes_the_lowest_tier_that_fits(size, network, racks):
    assert racks_of(Core(*NODES, *FABRIC, *job(size, **network)).bound) == racks


def test_only_a_hard_rule_waits_for_hyper_nodes():
    assert len(Core(*NODES, *job(2, mode="soft")).bound) == 2
    core = Core(*NODES, *job(2, highestTierName="leaf"))
    assert "a HyperNode with the tierName 'leaf', and there is none" in core.cause("g-0").message
    core.add(FABRIC[0])
    assert racks_of(core.bound) == {"a1"}


@pytest.mark.parametrize(
    "change",
    [
        lambda core: core.patch("HyperNode", "leaf-a1", hyper_node("leaf-a1", 1, "^c1-")),
        lambda core: core.add(hyper_node("new", 1, "^c1-")),
        lambda core: core.add(node("late", gpus=1, labels={"block": "b", "rack": "1"})),
        lambda core: core.patch("Node", "c1-0", {"metadata": {"labels": {"block": "b"}}}),
        lambda core: (
            core.patch("HyperNode", "spine-a", {"spec": {"tier": 1}})
            or [core.patch("HyperNode", f"leaf-a{at}", {"spec": {"tier": 0}}) for at in (1, 2)]
        ),
    ],
    ids=["edited", "added", "node added", "node labelled", "tiers changed"],
)
def test_a_change_to_the_fabric_wakes_a_gang(change):
    core = Core(*NODES, *FABRIC, *job(5, highestTierAllowed=1))
    assert "HyperNode tier 1" in core.cause("g-0").message
    change(core)
    assert len(core.bound) == 5


def test_victims_free_one_hyper_node():
    fillers = [
        pod(f"old-{n['metadata']['name']}", 1, nodeName=n["metadata"]["name"]) for n in NODES
    ]
    group, *pods = job(4, highestTierAllowed=1)
    core = Core(*NODES, *FABRIC, *fillers, group)
    core.add(*(each | {"spec": each["spec"] | {"priority": 10}} for each in pods))
    assert sorted(core.released) == [f"old-b1-{at}" for at in range(4)]
    assert racks_of(core.bound, "g-") == {"b1"}


@pytest.mark.parametrize(
    "broken",
    [
        [hyper_node("x", 1, "x", of="HyperNode")],
        [hyper_node("x", 1, "y", of="HyperNode"), hyper_node("y", 2, "x", of="HyperNode")],
        [hyper_node("x", 1, "^(")],
        [hyper_node("x", 1, r"^(c)\1")],
        [hyper_node("x", 1, "^(c|1|-|.{0,900}){900}")],
        [hyper_node("x", 1, "^(.*)*(.*)*(.*)*!$")],  # It would take years to backtrack.
        [hyper_node("x", -1, "^c1-")],
        [hyper_node("x", "one", "^c1-")],
        [hyper_node("x", 1, "^c1-", of="Rack")],
    ],
)
def test_a_broken_hyper_node_holds_nothing_and_harms_no_other(broken):
    core = Core(*NODES, node("c" * 60), *FABRIC, *broken, *job(4, highestTierAllowed=2))
    assert racks_of(core.bound) == {"b1"}


@pytest.mark.parametrize(
    ("least", "policies", "room", "bound"),
    [
        (1, [policy(4, 2)], 7, 0),
        (1, [policy(4, 2)], 10, 8),
        (4, [policy(4)], 7, 4),
        (12, [policy(4, 1)], 11, 0),
        (1, [policy(12, matchLabelKeys=None)], 11, 0),
        (1, [policy(4, labelSelector={"matchLabels": {"app": "other"}})], 3, 3),
    ],
)
def test_sub_groups_are_placed_whole(least, policies, room, bound):
    group = pod_group("volcano", "g", least, subGroupPolicy=policies)
    assert len(Core(*nodes(1, room), group, *shards(3, 4)).bound) == bound


def test_each_sub_group_gets_a_hyper_node_within_the_gangs():
    each = policy(2, 2, networkTopology={"highestTierAllowed": 1})
    network = {"highestTierAllowed": 2}
    group = pod_group("volcano", "g", 4, subGroupPolicy=[each], networkTopology=network)
    core = Core(*racked(a1=2, a2=3, b1=3), *FABRIC, group, *shards(2, 2))
    assert sorted(map(sorted, (racks_of(core.bound, f"g-s{at}") for at in "01"))) == [
        ["a1"],
        ["a2"],
    ]


def test_role_minimums_hold_beside_the_partitions_of_a_volcano_job():
    partitions = policy(2, labelSelector={"matchLabels": {ROLE: "worker"}}, name="worker")
    roles = {"master": 1, "worker": 4}
    group = pod_group("volcano", "g", 5, minTaskMember=roles, subGroupPolicy=[partitions])
    core = Core(*nodes(1, 6), group, *shards(3, 2, **{ROLE: "worker"}))
    assert "'master'" in core.cause("g-s0-0").message
    core.add(*members(1, "g-master", **{ROLE: "master"}))
    assert len(core.bound) == 5
    assert "g-master-0" in core.bound


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"subGroupPolicy": [policy(1), policy(2)]}, "'shard' twice"),
        ({"subGroupPolicy": [policy(1, -1)]}, "minSubGroups of -1"),
        ({"subGroupPolicy": [policy(1, 10**9)]}, "5,000 sub-groups"),
        ({"subGroupPolicy": [policy(1, 2, matchLabelKeys=[])]}, "needs matchLabelKeys"),
        ({"subGroupPolicy": [policy(1, matchLabelKeys=["k"] * 17)]}, "16 label keys"),
        ({"subGroupPolicy": [policy(1)], "minTaskMember": {"a": 1}}, "minTaskMember beside"),
        ({"networkTopology": {"highestTierAllowed": 1, "highestTierName": "leaf"}}, "both"),
        ({"networkTopology": {"highestTierAllowed": 0}}, "of tier 0 or lower"),
    ],
)
def test_a_malformed_pod_group_holds_back_only_its_pods(spec, words):
    group = pod_group("volcano", "g", 1, **spec)
    core = Core(*NODES, *FABRIC, group, *shards(1, 1), pod("other", 1))
    assert [*core.bound] == ["other"]
    assert core.cause("g-s0-0").reason in (Reason.INVALID, Reason.UNSUPPORTED)
    assert words in core.cause("g-s0-0").message


def test_a_role_that_lacks_the_block_size_of_the_others_is_named():
    def task(name, role, **keys):
        keys |= {"scheduling.k8s.io/group-name": "g", ROLE: role}
        return pod(name, 1, annotations=keys)

    size = {"muster.dev/subgroup-size": "2"}
    pods = task("m", "master"), *(task(f"w-{at}", "worker", **size) for at in range(2))
    group = pod_group("volcano", "g", 3, minTaskMember={"master": 1, "worker": 2})
    core = Core(*NODES, group, *pods)
    assert "role 'master' lack the muster.dev/subgroup-size" in core.cause("m").message
    core.patch("PodGroup", "g", {"metadata": {"annotations": size}})
    assert len(core.bound) == 3
