"""Gangs that must, or would rather, share a rack."""

import itertools
import random
from collections import Counter

import pytest

from muster.framework import Plugin, Subset, register_plugin_builder
from muster.model.causes import Reason
from tests.support.core import Core
from tests.support.manifests import gang, member_of, node, pod, pod_group, queue

REQUIRED, PREFERRED = {"required-topology": "rack"}, {"preferred-topology": "rack"}


def racks(gpus=1, **sizes):
    """Nodes called x1, x2 and so on, after their rack."""
    return [
        node(f"{rack}{number}", gpus=gpus, labels={"rack": rack, "zone": "ab"[rack > "x"]})
        for rack, size in sizes.items()
        for number in range(1, size + 1)
    ]


def spread(core, name="g"):
    return Counter(node[0] for pod, node in core.bound.items() if pod.startswith(f"{name}-"))


def godel(size, affinity):
    members = [pod(f"g-{n}", 1, **member_of("godel", "g")) for n in range(size)]
    return [pod_group("godel", "g", size, affinity={"podGroupAffinity": affinity}), *members]


@pytest.mark.parametrize(
    "members",
    [
        gang("g", [1] * 3, settings=REQUIRED),
        gang("g", [1] * 3, settings=PREFERRED),
        gang("g", [1] * 3, annotations={"kueue.x-k8s.io/podset-required-topology": "rack"}),
        gang("g", [1] * 3, annotations={"kueue.x-k8s.io/podset-preferred-topology": "rack"}),
        godel(3, {"required": [{"topologyKey": "rack"}, {"topologyKey": "zone"}]}),
        godel(3, {"preferred": [{"topologyKey": "rack"}]}),
    ],
)
def test_the_tightest_rack_that_fits_is_chosen_in_every_dialect(members):
    core = Core(*racks(w=2, x=5, y=4, z=6), node("bare", gpus=3), *members)
    assert spread(core) == {"y": 3}


def test_godels_node_selector_narrows_the_choice():
    term = {"matchExpressions": [{"key": "rack", "operator": "In", "values": ["z"]}]}
    core = Core(*racks(x=2, z=2), *godel(2, {"nodeSelector": {"nodeSelectorTerms": [term]}}))
    assert spread(core) == {"z": 2}


def test_a_gang_that_fits_no_rack_says_how_the_room_is_split_and_wakes_for_a_label():
    core = Core(*racks(x=2, y=1), *gang("g", [1] * 3, settings=REQUIRED))
    message = core.cause("g-0").message
    assert "needs 3 members in one rack, and room was found for 2 in 'x'" in message
    assert "3 such pods would fit in all, but at most 2 in one rack" in message
    core.patch("Node", "y1", {"metadata": {"labels": {"rack": "x"}}})
    assert len(core.bound) == 3


def test_a_label_that_no_node_has_stops_only_a_gang_that_requires_it():
    core = Core(node("n", gpus=2), *gang("g", [1], settings=REQUIRED))
    core.add(*gang("h", [1], settings=PREFERRED))
    assert list(core.bound) == ["h-0"]
    assert "1 node(s) had no rack" in core.cause("g-0").message


def test_a_preference_is_met_within_a_requirement():
    settings = {"required-topology": "zone", **PREFERRED}
    core = Core(*racks(v=2, w=2, x=1, y=4, z=1), *gang("g", [1] * 4, settings=settings))
    core.add(*gang("h", [1] * 3, settings=settings))
    assert (spread(core), spread(core, "h")) == ({"y": 4}, {"v": 2, "x": 1})


@pytest.mark.parametrize("seed", range(25))
def test_as_few_racks_are_spanned_as_possible(seed):
    chance = random.Random(seed)
    sizes = {rack: chance.randint(1, 5) for rack in "vwxyz"}
    size = chance.randint(1, sum(sizes.values()))
    core = Core(*racks(**sizes), *gang("g", [1] * size, settings=PREFERRED))
    sums = itertools.accumulate(sorted(sizes.values(), reverse=True))
    assert (len(core.bound), len(spread(core))) == (size, 1 + sum(each < size for each in sums))


def test_mixed_sizes_move_on_from_a_rack_that_only_seemed_to_fit():
    core = Core(*racks(4, x=2), *racks(8, y=2), *gang("g", [3, 3, 2], settings=REQUIRED))
    assert spread(core) == {"y": 3}


def test_the_gangs_of_a_group_each_get_a_rack():
    names = "abc"
    settings = {**REQUIRED, "gang-group": ",".join(names)}
    members = (each for name in names for each in gang(name, [1, 1], settings=settings))
    core = Core(*racks(w=3, x=2, y=3, z=1), *members)
    assert sorted(list(spread(core, name).items()) for name in names) == [
        [(rack, 2)] for rack in "wxy"
    ]


@pytest.mark.parametrize(("settings", "waits"), [(REQUIRED, True), (PREFERRED, False)])
def test_a_replacement_joins_the_survivors(settings, waits):
    core = Core(*racks(x=2), *gang("g", [1, 1], settings=settings))
    core.add(*racks(y=1), node("x3", gpus=4, labels={"rack": "x"}))
    core.restart()
    for name, replacement, rack in ("g-1", 2, "x"), ("g-2", 3, None if waits else "y"):
        core.patch("Node", core.bound[name], {"spec": {"unschedulable": True}})
        core.delete("Pod", name)
        core.add(*gang("g", [1], quorum=2, first=replacement, settings=settings))
        assert core.bound.get(f"g-{replacement}", [None])[0] == rack


def test_victims_are_taken_from_the_one_rack_that_is_cheapest_to_clear():
    priorities = {"x1": 0, "x2": 5, "y1": 1, "y2": 2, "z1": 0, "z2": 9}
    running = (pod(name, 1, priority=each, nodeName=name) for name, each in priorities.items())
    core = Core(*racks(x=2, y=2, z=2), *running, *gang("g", [1, 1], settings=REQUIRED, priority=9))
    assert (sorted(core.released), spread(core)) == (["y1", "y2"], {"y": 2})


def test_nobody_is_evicted_for_room_in_two_racks():
    borrowed = (pod(name, 1, nodeName=name) for name in ("x1", "y1"))
    members = gang("g", [1, 1], settings={**REQUIRED, "queue": "owner"})
    core = Core(*racks(x=1, y=1), queue("owner", guarantee=2), *borrowed, *members)
    assert (core.released, core.cause("g-0").reason) == ([], Reason.UNSCHEDULABLE)


def test_room_is_reserved_in_the_rack_that_drains_first():
    running = (
        pod(name, 1, nodeName=name, activeDeadlineSeconds=seconds)
        for name, seconds in (("x1", 900), ("y1", 300))
    )
    core = Core(*racks(x=2, y=2), *running, *gang("g", [1, 1], settings=REQUIRED))
    core.add(pod("a", 1), pod("b", 1))
    assert (core.bound["a"], "b" in core.bound) == ("x2", False)


def test_announced_members_have_room_in_the_drivers_rack():
    keys = {"muster.dev/required-topology": "rack"}
    group = pod_group("volcano", "g", 1, minResources={"nvidia.com/gpu": "3"}, annotations=keys)
    core = Core(*racks(x=2, y=3), group, pod("g-0", 1, **member_of("volcano", "g")))
    assert {hold.node[0] for hold in core.state.views.holds()} | set(spread(core)) == {"y"}


class OddNodes(Plugin):
    def on_plugin_init(self, framework):
        framework.add_node_subset_fn(self.subsets)

    def subsets(self, demand, room):
        odd = room.nodes.group(lambda node: int(node.name[1:]) % 2).among([1])
        return [Subset(odd, odd)]


def test_a_later_plugin_chooses_within_the_rack():
    register_plugin_builder("odd", OddNodes)
    config = {"tiers": [{"plugins": [{"name": "odd"}]}]}
    core = Core(*racks(x=2, y=4), *gang("g", [1, 1], settings=REQUIRED), config=config)
    assert sorted(core.bound.values()) == ["y1", "y3"]
