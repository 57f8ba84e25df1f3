"""Who is evicted, and who never is."""

import pytest

from muster.state.effects import DeletePod
from tests.support.core import Core
from tests.support.manifests import node, nodes, queue, sliced_node
from tests.support.sharing import (
    HIGH,
    SHARED_CARDS,
    arrive,
    foreign,
    initials,
    members,
    on,
    outcome,
    several,
    work,
)

ZONE = "topology.kubernetes.io/zone"
X = {"app": "x"}
TEAMS = queue("a", guarantee=1), queue("b"), queue("c")
_TERM = {"topologyKey": ZONE, "labelSelector": {"matchLabels": X}}
SHUNS_X = {
    "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_TERM]}}
}
SPREADS_X = {
    "topologySpreadConstraints": [_TERM | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]
}
# Priority within a queue, and a guarantee across queues.
BOTH_ACTIONS = pytest.mark.parametrize(
    "claimant", [{"team": "b", "priority": HIGH}, {"team": "a"}], ids=["preempt", "reclaim"]
)


@BOTH_ACTIONS
def test_a_pod_that_blocks_a_zone_by_anti_affinity_is_evicted(claimant):
    core = Core(*nodes(2, 2, labels={ZONE: "y"}), *TEAMS, work("x", "b", labels=X, **on("n1")))
    arrive(core, work("new", **claimant, **SHUNS_X))
    assert outcome(core) == ("x", "new")


def test_all_that_block_a_zone_go_and_no_bystander():
    blockers = (work(f"x-{name}", "b", labels=X, **on(name)) for name in ("n1", "n2"))
    core = Core(*nodes(3, 2, labels={ZONE: "y"}), *TEAMS, *blockers, work("bystander", "b"))
    arrive(core, *members("g", "b", 2, priority=HIGH, **SHUNS_X))
    assert outcome(core) == ("x-n1 x-n2", "bystander g-0 g-1")


def test_a_pod_whose_own_anti_affinity_blocks_a_zone_is_evicted():
    core = Core(*nodes(2, 2, labels={ZONE: "y"}), *TEAMS, work("shy", "b", **SHUNS_X, **on("n1")))
    arrive(core, work("x", "b", labels=X, priority=HIGH, **on("n2")))
    assert outcome(core) == ("shy", "x")


def test_nobody_goes_if_a_pod_that_must_stay_blocks_the_zone_too():
    blockers = work("x", "b", labels=X), work("x-high", "b", labels=X, priority=HIGH)
    core = Core(*nodes(2, 2, labels={ZONE: "y"}), *TEAMS, *blockers)
    arrive(core, work("new", "b", priority=HIGH, **SHUNS_X))
    assert outcome(core) == ("", "x x-high")


def two_zones(gpus):
    """Another scheduler fills zone z."""
    zones = node("n1", gpus=gpus, labels={ZONE: "y"}), node("n2", gpus=1, labels={ZONE: "z"})
    return *zones, *TEAMS, foreign("foreign", "n2")


@BOTH_ACTIONS
def test_a_pod_that_skews_a_spread_is_evicted(claimant):
    core = Core(*two_zones(2), work("x", "b", labels=X))
    arrive(core, work("new", labels=X, **claimant, **SPREADS_X))
    assert (outcome(core), core.bound["new"]) == (("x", "foreign new"), "n1")


def test_a_gang_that_skews_a_spread_is_evicted_and_no_bystander():
    core = Core(*two_zones(4), *members("x", "b", 2, labels=X), work("bystander", "b"))
    arrive(core, work("new", "b", labels=X, priority=HIGH, **SPREADS_X))
    assert outcome(core) == ("x-0 x-1", "bystander foreign new")


def gang_group(workers=1, quorum=None):
    settings = {"gang-group": "ps,w"}
    return [
        *members("ps", "b", 1, settings=settings),
        *members("w", "b", workers, quorum=quorum, settings=settings),
    ]


@BOTH_ACTIONS
@pytest.mark.parametrize("restarts", [False, True])
def test_a_gang_group_is_evicted_whole(claimant, restarts):
    core = Core(*nodes(1, 2), *TEAMS, *gang_group())
    if restarts:
        core.restart()
    arrive(core, work("new", **claimant))
    assert outcome(core) == ("ps-0 w-0", "new")


def test_a_gang_group_is_priced_as_a_whole():
    core = Core(*nodes(1, 5), *TEAMS, *members("pair", "b", 2))
    arrive(core, *gang_group(workers=2))
    arrive(core, work("new", "b", priority=HIGH))
    assert outcome(core) == ("pair-0 pair-1", "new ps-0 w-0 w-1")


def test_a_gang_groups_member_above_the_quorum_goes_alone():
    core = Core(*nodes(1, 3), *TEAMS, *gang_group(workers=2, quorum=1))
    arrive(core, work("new", "b", priority=HIGH))
    assert initials(core) == ("w", "npw")


@pytest.mark.parametrize("gb", [0, 4], ids=["cards", "slices"])
@pytest.mark.parametrize("c_is_first", [False, True])
def test_the_queue_furthest_over_its_share_gives(c_is_first, gb):
    b = several("b", "b", 3, gb=gb, priority=HIGH * c_is_first)
    c = [work("c", "c", gb=gb)]
    core = Core(sliced_node("n") if gb else node("n", gpus=4), *TEAMS, config=SHARED_CARDS)
    core.add(*(c if c_is_first else b))
    arrive(core, *(b if c_is_first else c), after=5)
    arrive(core, work("a", "a", gb=gb), after=5)
    assert initials(core) == ("b", "abbc")


def test_the_giver_is_chosen_again_for_each_victim():
    core = Core(*nodes(1, 8), queue("a", guarantee=4), *TEAMS[1:], *several("b", "b", 5))
    arrive(core, *several("c", "c", 3))
    arrive(core, *members("a", "a", 4))
    assert initials(core) == ("bbbc", "aaaabbcc")


@pytest.mark.parametrize("spec", [{"weight": 4}, {"guarantee": 2}], ids=["weight", "guarantee"])
def test_weight_and_guarantee_count_in_who_is_furthest_over(spec):
    core = Core(*nodes(1, 5), TEAMS[0], queue("b", **spec), queue("c"), *several("c", "c", 2))
    arrive(core, *several("b", "b", 3))
    arrive(core, work("a", "a"))
    assert initials(core) == ("c", "abbbc")


def test_priority_chooses_within_the_queue_that_gives():
    core = Core(*nodes(1, 4), *TEAMS, *(work(f"b{n}", "b", priority=n) for n in (2, 1, 3)))
    arrive(core, work("c", "c"))
    arrive(core, work("a", "a"))
    assert outcome(core) == ("b1", "a b2 b3 c")


@BOTH_ACTIONS
@pytest.mark.parametrize("graces", [(5, 600), (600, 5)])
@pytest.mark.parametrize("cluster", [nodes(1, 2), nodes(2, 1)], ids=["one node", "two nodes"])
def test_of_two_equal_victims_the_one_that_exits_sooner_goes(cluster, graces, claimant):
    core = Core(*cluster, *TEAMS)
    for grace in graces:
        arrive(core, work(f"grace-{grace}", "b", terminationGracePeriodSeconds=grace))
    arrive(core, work("new", **claimant))
    assert outcome(core) == ("grace-5", "grace-600 new")


def test_a_gang_exits_as_late_as_its_slowest_member():
    core = Core(*nodes(1, 4), *TEAMS, *members("even", "b", 2, terminationGracePeriodSeconds=60))
    uneven = members("uneven", "b", 2, terminationGracePeriodSeconds=1)
    uneven[1]["spec"] |= {"terminationGracePeriodSeconds": 100}
    arrive(core, *uneven)
    arrive(core, work("a", "a"))
    assert outcome(core)[0] == "even-0 even-1"


@BOTH_ACTIONS
@pytest.mark.parametrize("capped", ["preempt", "reclaim"])
@pytest.mark.parametrize("grace", [20, 86400])
def test_an_action_caps_the_grace_period_of_its_own_victims(claimant, capped, grace):
    config = {"configurations": [{"name": capped, "arguments": {"maxGracePeriod": "1m"}}]}
    victim = work("victim", "b", terminationGracePeriodSeconds=grace)
    core = Core(*nodes(1, 1), *TEAMS, victim, config=config)
    arrive(core, work("new", **claimant))
    applies = grace > 60 and (capped == "preempt") == ("priority" in claimant)
    assert [each.grace_seconds for each in core.emitted(DeletePod)] == [60 if applies else None]


def test_a_lower_priority_outweighs_a_shorter_grace_period():
    slow = work("slow", "b", terminationGracePeriodSeconds=600)
    core = Core(*nodes(1, 2), *TEAMS, slow, work("quick", "b", priority=1))
    arrive(core, work("a", "a"))
    assert outcome(core) == ("slow", "a quick")


@pytest.mark.parametrize(
    "spec",
    [{}, {"guarantee": 1}, {"reclaim": "FairShare"}, {"guarantee": 1, "reclaim": "FairShare"}],
    ids=["plain", "guarantees", "fair share", "both"],
)
@pytest.mark.parametrize("rival", ["a", "b"])
def test_equals_do_not_evict_each_other(spec, rival):
    core = Core(*nodes(1, 1), queue("a", **spec), queue("b", **spec), work("first", "a"))
    arrive(core, work("second", rival))
    core.wait(3600)
    assert outcome(core) == ("", "first")


@pytest.mark.parametrize("spec", [{"guarantee": 2}, {"reclaim": "FairShare"}], ids=str)
def test_a_victims_replacement_does_not_take_its_place_back(spec):
    core = Core(*nodes(1, 3), queue("a", **spec), queue("b", **spec), *several("b", "b", 3))
    arrive(core, *several("a", "a", 3))
    arrive(core, work("b-again", "b"))
    core.wait(3600)
    assert initials(core) == ("b", "abb")


@BOTH_ACTIONS
def test_nobody_is_evicted_while_free_room_is_enough(claimant):
    core = Core(*nodes(2, 2), *TEAMS, *several("b", "b", 3))
    arrive(core, work("new", **claimant))
    assert outcome(core) == ("", "b0 b1 b2 new")


@BOTH_ACTIONS
@pytest.mark.parametrize("obstacle", ["room", "limit"])
def test_nobody_is_evicted_for_a_gang_that_still_could_not_start(claimant, obstacle):
    limit = {"limit": 1} if obstacle == "limit" else {}
    core = Core(*nodes(1, 2), queue("a", guarantee=2, **limit), queue("b", **limit), work("b", "b"))
    core.add(*[foreign("foreign", "n1")] * (obstacle == "room"))
    arrive(core, *members("g", count=2, **claimant))
    core.wait(3600)
    assert outcome(core)[0] == ""
    assert "g-0" not in core.bound
