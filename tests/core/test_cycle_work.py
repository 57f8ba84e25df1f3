"""What a cycle costs, counted in steps and calls: it yields often, and it ends."""

import gc
import random

import pytest

from muster.framework import Plan, Refusal
from muster.model.selectors import NodeTerm, Requirement
from muster_plugins.node_affinity import matching_any
from tests.support.core import Core
from tests.support.cycles import attempt, plan
from tests.support.manifests import gang, node, nodes, pod

RACK = {"required-topology": "rack"}


def cluster(count, *, full=False):
    racked = [
        node(f"n{n}", gpus=8, labels={"rack": f"r{n // 4}", "slot": str(n)}) for n in range(count)
    ]
    return Core(*racked, *(pod(f"old{n}", 8, nodeName=f"n{n}") for n in range(count * full)))


def group(count, sizes, settings=None, **options):
    settings = {"gang-group": ",".join(f"g{n}" for n in range(count))} | (settings or {})
    gangs = (gang(f"g{n}", sizes, settings=settings, **options) for n in range(count))
    return [member for members in gangs for member in members]


@pytest.mark.parametrize(
    ("full", "priority"), [(False, 0), (True, 5), (True, 0)], ids=["place", "evict", "reserve"]
)
def test_a_gang_group_costs_about_what_one_gang_of_its_size_does(full, priority):
    steps = []
    for members in group(40, [1] * 10, priority=priority), gang("g", [1] * 400, priority=priority):
        core = cluster(200, full=full)
        outcome, yields = plan(core, attempt(core, *members))
        assert len(outcome.placements) == 400
        steps.append(core.framework.stopwatch.steps)
        assert yields >= steps[-1] // 110
    assert steps[0] < 1.5 * steps[1]


def test_a_group_with_topology_evicts_within_its_budget():
    core = cluster(80, full=True)
    outcome, _ = plan(core, attempt(core, *group(20, [8] * 4, RACK, priority=5)))
    assert len(outcome.victims) == 80


def test_members_that_all_differ_evict_within_their_budget():
    core, members = cluster(600, full=True), gang("g", [8] * 600, priority=5)
    for number, member in enumerate(members):
        member["spec"]["containers"][0]["resources"]["limits"]["cpu"] = f"{number + 1}m"
    assert len(plan(core, attempt(core, *members))[0].victims) == 600


def test_a_cycle_that_runs_out_of_budget_says_so_and_backs_off():
    core = cluster(48)  # Twelve racks for thirteen gangs, which can be arranged in endless ways.
    refusal, yields = plan(core, attempt(core, *group(13, [8] * 3, RACK)))
    assert isinstance(refusal, Refusal)
    assert "Planning ran out of budget" in refusal.cause.message
    assert (refusal.back_off, refusal.signature) == (True, None)
    assert yields > 400


def test_the_largest_legal_gang_is_placed():
    core = Core(*nodes(200, 100))
    outcome, _ = plan(core, attempt(core, *gang("g", [1] * 20_000)))
    assert len(outcome.placements) == 20_000


def test_pricing_many_victims_yields_although_it_takes_no_steps():
    old = (pod(f"old{n}", 1, nodeName=f"n{n // 80 + 1}") for n in range(3200))
    core = Core(*nodes(40, 80), *old)
    _, yields = plan(core, attempt(core, pod("p", 1, priority=5, nodeSelector={"no": "node"})))
    assert core.framework.stopwatch.steps < 10
    assert yields >= 3


@pytest.mark.parametrize(
    "expression",
    [
        lambda n: {"key": "slot", "operator": "In", "values": [str(n + 99)]},
        lambda n: {"key": "slot", "operator": "Gt", "values": [str(n + 98)]},
        lambda n: {"key": f"key{n}" if n else "slot", "operator": "Exists"},
    ],
    ids=["In", "Gt", "Exists"],
)
def test_node_terms_are_not_matched_against_each_node_in_turn(expression, monkeypatch):
    terms = [{"matchExpressions": [expression(n)]} for n in reversed(range(2500))]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    core, calls, accepts = cluster(100), [], Requirement.accepts
    monkeypatch.setattr(Requirement, "accepts", lambda *given: calls.append(1) or accepts(*given))
    outcome, yields = plan(core, attempt(core, pod("p", 1, affinity={"nodeAffinity": required})))
    assert isinstance(outcome, Plan)
    assert len(calls) <= 3 * len(terms)
    assert yields >= 1


def test_preferred_node_terms_are_matched_once_for_a_whole_gang(monkeypatch):
    expressions = ({"key": "slot", "operator": "In", "values": [str(n)]} for n in range(100))
    terms = [{"weight": 1, "preference": {"matchExpressions": [each]}} for each in expressions]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}
    core, calls, accepts = cluster(20), [], Requirement.accepts
    monkeypatch.setattr(Requirement, "accepts", lambda *given: calls.append(1) or accepts(*given))
    outcome, _ = plan(core, attempt(core, *gang("g", [1] * 50, affinity=affinity)))
    assert len(outcome.placements) == 50
    assert len(calls) <= 3 * len(terms)


def test_node_terms_match_arrays_of_nodes_as_they_match_each_node():
    rng, values = random.Random(0), ["1", "-3", "07", "x", "", "n1", "n2"]
    labels = ({key: rng.choice(values) for key in rng.sample("abc", 2)} for _ in range(12))
    core = Core(*(node(f"n{n}", labels=each) for n, each in enumerate(labels)))
    everywhere = attempt(core, pod("p")).snapshot.nodes

    def requirements(keys, most):
        operators = ["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt", "Like"]
        return tuple(
            Requirement(
                rng.choice(keys), rng.choice(operators), (*rng.sample(values, rng.randint(0, 2)),)
            )
            for _ in range(rng.randint(0, most))
        )

    for _ in range(3000):
        term = NodeTerm(requirements("abcd", 2), requirements(["metadata.name", "other"], 1))
        expected = [term.matches(row.node) for row in everywhere]
        assert matching_any([term], everywhere).tolist() == expected, term


def test_binding_pods_leaves_nothing_for_the_garbage_collector():
    """A reference cycle would keep each draft alive, with its arrays as long as the cluster."""
    core = Core(*nodes(20, 8), pod("first", 1), *gang("early", [1, 1]))
    gc.collect()
    gc.disable()
    try:
        core.add(*(pod(f"p{n}", 1) for n in range(20)), *gang("late", [1] * 8))
        assert len(core.bound) == 31
        assert gc.collect() == 0
    finally:
        gc.enable()
