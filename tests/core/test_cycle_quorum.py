"""A cycle meets the quorum tree that it is given, in every action."""

import itertools
import random

import pytest
from msgspec import structs

from muster.cycle.placement.problem import PlacementProblem
from muster.framework import Plan
from muster.model.quorum import Group, Quorum
from tests.support.core import Core
from tests.support.cycles import attempt, plan
from tests.support.manifests import gang, node, nodes, pod

ALLOCATE = {"actions": "allocate"}


def led_by(context, *names, size):
    """Make some members the leaders, whatever the state made of them."""
    [demand] = context.demands
    leaders = [each for each in demand.pods if each.name in names]
    pods = (*leaders, *(each for each in demand.pods if each not in leaders))
    context.demands = (structs.replace(demand, pods=pods, quorum=Quorum.of(size, {}, leaders)),)
    return context


def placed(outcome):
    return sorted(each.pod.name for each in outcome.placements) if isinstance(outcome, Plan) else []


def test_the_leader_starts_although_two_workers_would_fill_the_node():
    core = Core(*nodes(1, 4))
    context = led_by(attempt(core, *gang("g", [2, 2, 2, 1], quorum=2)), "g-3", size=2)
    assert placed(plan(core, context)[0]) == ["g-0", "g-3"]


def test_workers_do_not_start_without_a_leader_that_fits_nowhere():
    core = Core(*nodes(1, 4))
    context = led_by(attempt(core, *gang("g", [1, 1, 8], quorum=2)), "g-2", size=2)
    message = plan(core, context)[0].cause.message
    assert "needs 1 leading member, and room was found for 0. For the next, g-2:" in message


@pytest.mark.parametrize(("priority", "evicts"), [(5, True), (0, False)], ids=["evict", "reserve"])
def test_room_is_cleared_or_reserved_for_the_leader(priority, evicts):
    core = Core(*nodes(1, 4), *(pod(f"old-{n}", 1) for n in range(4)))
    members = gang("g", [1, 1, 1, 3], quorum=2, priority=priority)
    outcome, _ = plan(core, led_by(attempt(core, *members), "g-3", size=2))
    assert placed(outcome) == ["g-0", "g-3"]
    assert (len(outcome.victims), outcome.complete) == (4 * evicts, evicts)


def test_a_non_strict_gang_holds_a_place_for_its_leader():
    core = Core(*nodes(1, 2), config=ALLOCATE)
    members = gang("g", [1, 1, 1, 2], quorum=3, settings={"mode": "NonStrict"})
    outcome, _ = plan(core, led_by(attempt(core, *members), "g-3", size=3))
    assert (placed(outcome), outcome.complete) == (["g-3"], False)


def test_a_leader_that_is_like_the_rest_stands_in_front_of_their_pod_set():
    core = Core(*nodes(1, 2), config=ALLOCATE)
    context = led_by(attempt(core, *gang("g", [1] * 4, quorum=2)), "g-3", size=2)
    with core.framework.cycle(context):
        problem = PlacementProblem(core.framework, context)
        list(problem.sort_members())
    assert problem.sizes == (4,)
    assert placed(plan(core, context)[0]) == ["g-0", "g-3"]


def test_a_plain_lack_of_room_is_not_blamed_on_the_leader():
    core = Core(*nodes(1, 0))
    context = led_by(attempt(core, *gang("g", [1] * 4)), "g-0", size=4)
    assert "needs 4 members, and room was found for 0." in plan(core, context)[0].cause.message


def fits(sizes, capacities):
    return any(
        all(
            sum(size for size, at in zip(sizes, places, strict=True) if at == row) <= capacity
            for row, capacity in enumerate(capacities)
        )
        for places in itertools.product(range(len(capacities)), repeat=len(sizes))
    )


@pytest.mark.parametrize("seed", range(10))
def test_any_tree_is_met_whenever_brute_force_meets_it(seed):
    rng = random.Random(seed)
    for _ in range(12):
        capacities = [rng.randint(2, 6) for _ in range(2)]
        core = Core(*(node(f"n{n}", gpus=c) for n, c in enumerate(capacities)), config=ALLOCATE)
        context = attempt(core, *gang("g", [rng.randint(1, 3) for _ in range(6)], quorum=1))
        [demand] = context.demands
        pods = [
            structs.replace(p, membership=structs.replace(p.membership, role=rng.choice("abc")))
            for p in demand.pods
        ]
        roles = {role: rng.randint(0, 2) for role in "ab"}
        quorum = Quorum.of(rng.randint(1, 5), roles, rng.sample(pods, rng.randint(0, 2)))
        if rng.random() < 0.3:
            quorum = Quorum(Group(1, {role: Group(2) for role in "abc"}, min_groups=2))
        context.demands = (structs.replace(demand, pods=tuple(pods), quorum=quorum),)
        possible = any(
            quorum.is_met_by(some)
            and fits([p.requests["nvidia.com/gpu"] for p in some], capacities)
            for count in range(1, 7)
            for some in itertools.combinations(pods, count)
        )
        if quorum.is_met_by(pods):
            outcome, _ = plan(core, context)
            assert isinstance(outcome, Plan) == possible
            assert not possible or quorum.is_met_by(each.pod for each in outcome.placements)
