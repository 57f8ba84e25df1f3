"""One tenant's unplaceable pods cost another's gang a few cycles, however many they are.

The flood here is a few turns' worth. FLOOD_PODS=50000 runs the same tests at full size.
"""

import os

import pytest

from muster.state.queue.active import REFUSALS_PER_TURN
from tests.support.core import Core
from tests.support.manifests import gang, nodes, pod, queue

PODS = int(os.environ.get("FLOOD_PODS", 4 * REFUSALS_PER_TURN))
FLOOD, TEAM = ({"metadata": {"namespace": name}} for name in ("flood", "team"))
FLOODS = {
    "identical": lambda n: [pod(f"f{n}", 9, **FLOOD)],
    "all different": lambda n: [pod(f"f{n}", 9, requests={"memory": 1000 + n}, **FLOOD)],
    "incomplete gangs": lambda n: gang(f"f{n}", [1], quorum=2, **FLOOD),
    "one incomplete gang": lambda n: gang("f", [1], first=n, quorum=PODS + 1, **FLOOD),
}


class Flooded(Core):
    """Takes its steps one by one, since it need not come to rest."""

    def __init__(self, flood, *manifests):
        # The team has a share of the cluster and the flood has none, so the flood's turn is first.
        super().__init__(*nodes(2, 8), *manifests, pod("running", 4, **TEAM))
        self.add(*(each for n in range(PODS) for each in FLOODS[flood](n)), run=False)
        self.now += 1

    def run(self):
        if len(self.objects) < PODS:
            super().run()

    def cycles_until_bound(self, name):
        self.tried.clear()
        while "nodeName" not in self.objects["Pod", name]["spec"]:
            assert self.step(), f"{name} is never bound"
        return len(self.tried) - 1


@pytest.fixture(params=FLOODS)
def core(request):
    return Flooded(request.param)


def test_a_gang_that_arrives_with_a_flood_waits_for_one_turn(core):
    core.add(*gang("train", [2, 2], **TEAM))
    assert core.cycles_until_bound("team/train-1") <= REFUSALS_PER_TURN


def test_so_does_one_that_a_new_leader_finds(core):
    core.add(*gang("train", [2, 2], **TEAM))
    core.restart()
    assert core.cycles_until_bound("team/train-1") <= REFUSALS_PER_TURN


def test_pods_that_keep_ending_give_the_flood_no_further_turns(core):
    while core.step():
        pass
    cycles = 0
    for number in range(5):
        core.add(*gang(f"job{number}", [2, 2], **TEAM))
        cycles += core.cycles_until_bound(f"team/job{number}-1")
        core.delete("Pod", f"team/job{number}-0", f"team/job{number}-1")
        core.now += 1
    assert cycles <= REFUSALS_PER_TURN


def test_a_flood_in_another_queue_is_no_different():
    core = Flooded("all different", queue("a", namespaces=["flood"], weight=100), queue("b"))
    core.add(*gang("train", [2, 2], settings={"queue": "b"}, **TEAM))
    assert core.cycles_until_bound("team/train-1") <= REFUSALS_PER_TURN


def test_the_flooding_tenant_is_still_served():
    core = Flooded("identical")
    core.add(pod("fits", 1, **FLOOD), *gang("train", [2, 2], **TEAM))
    assert core.cycles_until_bound("flood/fits") <= PODS + 1


def test_a_few_refusals_do_not_cost_a_tenant_its_turn():
    core = Core(*nodes(1, 8), pod("running", 4, **TEAM))
    hopeless = (each for n in range(REFUSALS_PER_TURN - 1) for each in FLOODS["all different"](n))
    core.add(pod("rival", 4, **TEAM), *hopeless, pod("fits", 4, **FLOOD))
    assert set(core.bound) == {"team/running", "flood/fits"}


def test_a_tenant_that_has_wasted_a_turn_loses_one_turn_and_not_its_share():
    core = Core(*nodes(20, 8), pod("running", 1, **TEAM), config={"actions": "allocate"})
    hopeless = (each for n in range(REFUSALS_PER_TURN) for each in FLOODS["all different"](n))
    core.add(*hopeless, *(pod(f"p{n}", 1, **each) for n in range(160) for each in (FLOOD, TEAM)))
    assert sum(name.startswith("flood/") for name in core.bound) == 80
