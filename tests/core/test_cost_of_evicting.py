"""A single pod's search looks at few nodes, and chooses as a look at all of them does."""

import random

import pytest

from muster.cycle.actions import evict
from muster.cycle.victims.search import VictimSearch
from muster.model.wire import timestamp
from tests.core.test_cost_of_waiting import calls_of, work_off
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod, queue, slice_of, sliced_node
from tests.support.workloads import disruption_budget, in_queue


def calls_per_eviction(size, claimant, *, lingers):
    core = Core(*nodes(size, 8), queue("owner", guarantee=8 * size))
    core.lingers = lingers
    core.add(*(pod(f"b{n}", 1, nodeName=f"n{n % size + 1}") for n in range(8 * size)), run=False)

    def arrive(numbers):
        for n in numbers:
            core.now += 0.01
            core.add(pod(f"o{n}", **claimant), run=False)
            work_off(core)

    arrive(range(size))  # After these, the nodes are alike again.
    calls = calls_of(lambda: arrive(range(size, size + 4)))
    assert len(core.released) == (size + 4) * claimant["gpus"]
    return calls


@pytest.mark.parametrize(
    ("claimant", "lingers"),
    [
        ({"gpus": 1, **in_queue("owner")}, False),
        ({"gpus": 2, **in_queue("owner")}, True),
        ({"gpus": 1, "priority": 10}, True),
    ],
)
def test_the_cost_of_an_eviction_hardly_depends_on_the_size_of_the_cluster(claimant, lingers):
    small, large = (calls_per_eviction(size, claimant, lingers=lingers) for size in (5, 30))
    assert large <= 1.2 * small


def disturb(core, chance, number):
    """Changes one thing that the victims, their prices or the rights to them depend on."""
    pick, running = chance.choice, chance.choice(sorted(core.bound))
    match pick(["budget", "front", "node", "cordon", "PDB", "start", "gang", "wait"]):
        case "budget":
            budget = pick([None, {"gpuHours": 0, "period": "Day"}])
            core.patch("Queue", pick("abc"), {"spec": {"budget": budget}}, run=False)
        case "front":
            front = {"namespace": "default", "name": running.partition("-")[0]}
            core.patch("Queue", pick("abc"), {"spec": {"front": front}}, run=False)
        case "node":
            core.delete("Node", pick([n for kind, n in core.objects if kind == "Node"]), run=False)
            core.add(node(f"new{number}", gpus=pick([1, 4]), cpu=16), run=False)
        case "cordon":
            name = pick([n for kind, n in core.objects if kind == "Node"])
            core.patch("Node", name, {"spec": {"unschedulable": pick([True, None])}}, run=False)
        case "PDB":
            core.patch("Pod", running, {"metadata": {"labels": {"app": "kept"}}}, run=False)
            core.add(disruption_budget(pick([0, 1]), f"b{number}", app="kept"), run=False)
        case "start":
            core.patch("Pod", running, {"status": {"startTime": timestamp(core.now)}}, run=False)
        case "gang":
            waiting = gang(f"w{number}", [pick([1, 4])] * 2, **in_queue(pick("abc")))
            core.add(*waiting, run=False)
        case "wait":
            core.now += pick([20, 100])


def random_world(seed):
    """Fills a cluster with work of many kinds, and then lets single pods and time come."""
    chance = random.Random(seed)
    pick, size = chance.choice, 10
    core = Core(
        *nodes(size, 4, cpu=16),
        sliced_node("sliced", 2),
        queue("top"),
        queue("a", guarantee=pick([2, 12]), parent="top"),
        queue("b", guarantee=pick([6, 16]), parent="top", reclaim=pick(["Guarantee", "FairShare"])),
        queue("c", guarantee=pick([4, 12]), weight=2, **pick([{}, {"limit": 14}])),
    )
    core.lingers = seed % 3 > 0

    def options(queues):
        return {
            "requests": {"cpu": pick([1, 4, 4])},
            "priority": pick([0, 0, 0, 5]),
            "terminationGracePeriodSeconds": pick([10, 30, 30]),
            "metadata": {"creationTimestamp": timestamp(core.now - chance.randrange(900))},
            **in_queue(pick(queues)),
        }

    for n in range(26):
        more = options(["default", "default", "a", "c"])
        if n % 4:
            core.add(pod(f"r{n}", pick([1, 1, 2]), **more))
        else:
            group = {"gang-group": '["default/g0"]'} if n == 4 and seed % 4 == 0 else {}
            core.add(*gang(f"g{n}", [1] * 3, quorum=pick([2, 3]), settings=group, **more))
    for n in range(30):
        more = options(["a", "b", "b", "c", "default"]) | {"priority": pick([0, 10])}
        more["requests"] = pick([{"cpu": 4}] * 5 + [slice_of(8)])
        core.add(pod(f"p{n}", pick([1, 1, 2]) * ("cpu" in more["requests"]), **more), run=False)
        if chance.random() < 0.3:
            name = pick(sorted(core.bound))
            core.terminate(name, run=False) if n % 2 else core.delete("Pod", name, run=False)
        if seed % 2 and chance.random() < 0.4:
            disturb(core, chance, n)
        core.now += pick([0, 0.3, 2])
        work_off(core)
    return core.released, core.bound


@pytest.mark.parametrize("seed", range(4))
def test_few_nodes_give_the_victims_that_all_nodes_do(seed, monkeypatch):
    short_cuts, only_on = [], VictimSearch.only_on
    monkeypatch.setattr(VictimSearch, "only_on", lambda *a: short_cuts.append(1) or only_on(*a))
    from_few = random_world(seed)
    monkeypatch.setattr(evict, "on_cheapest_node", lambda *_: iter(()))
    assert random_world(seed) == from_few
    assert short_cuts
