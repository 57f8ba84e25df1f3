"""Gangs of mixed sizes are placed whenever they fit."""

import itertools
import random

import pytest

from muster.cycle.run import run_cycle
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod

NO_SEARCH = {"configurations": [{"name": "allocate", "arguments": {"searchBudget": 0}}]}


@pytest.mark.parametrize("sizes", [(2, 3, 5, 6), (4, 3, 3, 2, 2, 2)])
def test_an_exact_fit_is_found_in_every_order(sizes):
    for order in set(itertools.permutations(sizes)):
        core = Core(*nodes(2, 8))
        core.add_in_turn(*gang("g", order))
        assert len(core.bound) == len(sizes), order


def test_a_search_that_runs_out_of_budget_says_so():
    core = Core(*nodes(2, 8), *gang("g", [4, 3, 3, 2, 2, 2]), config=NO_SEARCH)
    assert core.bound == {}
    assert "ran out of budget" in core.cause("g-0").message


def test_a_plain_lack_of_room_needs_no_budget():
    core = Core(*nodes(500, 8), *gang("g", [1] + [8] * 500), config=NO_SEARCH)
    assert "needs 501 members, and room was found for 500" in core.cause("g-0").message


def test_small_members_make_the_quorum_where_big_ones_would_not():
    core = Core(*nodes(1, 4), *gang("g", [4, 1, 1, 1], quorum=3))
    assert sorted(core.bound) == ["g-1", "g-2", "g-3"]
    assert core.cause("g-0").message == "0/1 nodes are available: 1 Insufficient nvidia.com/gpu."


def test_a_big_gang_yields_to_other_tasks_while_it_is_planned():
    core = Core(*nodes(64, 8))
    core.add(*gang("g", [1] * 512), run=False)
    core.state.settle(core.now)
    attempt = core.state.open_attempt(core.now)
    assert len(list(run_cycle(core.framework, attempt.context, pytest.fail))) >= 4


@pytest.mark.parametrize("seed", range(40))
def test_sixteen_nodes_cut_at_random_are_filled_again(seed):
    rng, sizes = random.Random(seed), []
    for _ in range(16):
        sizes += rng.choice([(4, 2, 2), (3, 3, 2), (5, 3), (6, 2), (4, 4), (7, 1), (8,)])
    rng.shuffle(sizes)
    assert len(Core(*nodes(16, 8), *gang("g", sizes)).bound) == len(sizes)


def most_that_fit(members, capacities):
    """By trying everything. A member is (GPUs, CPUs, zone or None, whether it takes the port)."""
    if not members:
        return 0
    (gpus, cpus, zone, port), rest = members[0], members[1:]
    best = most_that_fit(rest, capacities)
    for at, (free_gpus, free_cpus, its_zone, port_free) in enumerate(capacities):
        if (
            gpus <= free_gpus
            and cpus <= free_cpus
            and zone in (None, its_zone)
            and port <= port_free
        ):
            left = (free_gpus - gpus, free_cpus - cpus, its_zone, port_free - port)
            best = max(
                best, 1 + most_that_fit(rest, [*capacities[:at], left, *capacities[at + 1 :]])
            )
    return best


@pytest.mark.parametrize("seed", range(20))
def test_the_search_agrees_with_brute_force(seed):
    rng = random.Random(seed)
    for _ in range(15):
        capacities = [(rng.randint(4, 8), rng.randint(5, 9), rng.choice("ab"), 1) for _ in range(3)]
        members = [
            (
                rng.randint(1, 5),
                rng.randint(1, 5),
                rng.choice([None, None, "a"]),
                rng.random() < 0.3,
            )
            for _ in range(rng.randint(3, 7))
        ]
        most = most_that_fit(members, capacities)
        for quorum in {max(most, 1), min(most + 1, len(members))}:
            core = Core(*cluster_of(capacities), *gang_of(members, quorum))
            assert len(core.bound) == (most if quorum <= most else 0), (members, capacities)
            assert core.bound or "budget" not in core.cause("p0").message


def cluster_of(capacities):
    for number, (gpus, cpus, zone, _) in enumerate(capacities):
        yield node(f"n{number}", gpus=gpus, cpu=str(cpus), labels={"zone": zone})


def gang_of(members, quorum):
    keys = {"muster.dev/pod-group": "g", "muster.dev/min-member": str(quorum)}
    for number, (gpus, cpus, zone, port) in enumerate(members):
        selector = {"zone": zone} if zone else {}
        member = pod(
            f"p{number}", gpus, requests={"cpu": cpus}, annotations=keys, nodeSelector=selector
        )
        member["spec"]["containers"][0]["ports"] = [{"hostPort": 80}] if port else []
        yield member
