"""Gangs whose sub-groups are placed whole, each in a domain of its own."""

from collections import Counter

import pytest

from muster.framework import Change, Plugin, register_plugin_builder
from muster.model.causes import Reason
from tests.support.core import Core
from tests.support.dialects import kai_group, kai_pods, kai_topology, racked
from tests.support.manifests import gang, node, owned_by, pod, queue, slice_of, sliced_node
from tests.support.replicas import Replacing, replica

RACK = "block,rack"
RANK = "apps.kubernetes.io/pod-index"


def blocks(name, pods, size, *, within=RACK, gpus=1, settings=None, **options):
    keys = {"subgroup-size": str(size)} | ({"subgroup-topology": within} if within else {})
    members = gang(name, [gpus] * pods, settings=keys | (settings or {}), **options)
    for each in members:
        each["metadata"]["labels"][RANK] = each["metadata"]["name"].partition("-")[2]
    return members


def racks(core, name="g"):
    """The rack of each bound member, in the order of their ranks."""
    members = sorted((len(p), p, at) for p, at in core.bound.items() if p.startswith(f"{name}-"))
    return " ".join(at.partition("-")[0] for _, _, at in members)


def running(priority=0, **sizes):
    """A pod on each of the first nodes of these racks, under the node's name."""
    names = (f"{rack}-{at}" for rack, size in sizes.items() for at in range(size))
    return [pod(name, 1, nodeName=name, priority=priority) for name in names]


def subgroup(name, least=None, level=None, *, preferred=None, **fields):
    levels = {"requiredTopologyLevel": level, "preferredTopologyLevel": preferred}
    constraint = {"topology": "dc"} | {key: value for key, value in levels.items() if value}
    fields |= {"topologyConstraint": constraint} if level or preferred else {}
    return {"name": name, **({"minMember": least} if least else {}), **fields}


@pytest.mark.parametrize(
    ("room", "size", "key", "expected"),
    [
        ({"a1": 2, "b1": 2}, 4, "required", ""),  # Rack 1 of each block is a domain of its own.
        ({"a1": 2, "a2": 5, "b1": 4}, 4, "required", "b1 b1 b1 b1"),
        ({"a1": 2, "a2": 5, "b1": 4}, 4, "preferred", "b1 b1 b1 b1"),
        ({"a1": 3, "b1": 2, "b2": 2, "c1": 3}, 4, "preferred", "b1 b1 b2 b2"),
        ({"a1": 1, "a2": 1, "a3": 2, "b1": 3, "b2": 2}, 4, "preferred", "b1 b1 b1 b2"),
        ({"a1": 2, "a2": 2, "b1": 3, "c1": 1, "d1": 3}, 5, "preferred", "a1 a1 a2 a2 c1"),
    ],
)
def test_a_domain_is_the_whole_path_and_a_preference_widens_by_levels(room, size, key, expected):
    members = gang("g", [1] * size, settings={f"{key}-topology": RACK})
    assert racks(Core(*racked(**room), *members)) == expected


@pytest.mark.parametrize(
    ("room", "members", "expected"),
    [
        ({"a1": 6, "a2": 4, "a3": 2}, blocks("g", 8, 4), "a1 a1 a1 a1 a2 a2 a2 a2"),
        ({"a1": 6, "a2": 3, "a3": 3}, blocks("g", 8, 4), ""),
        ({"a1": 4, "a2": 2, "a3": 3}, blocks("g", 4, 2), "a2 a2 a3 a3"),
        ({"a1": 5, "a2": 2}, blocks("g", 8, 2, quorum=2), "a1 a1 a1 a1 a2 a2"),
        ({"a1": 3, "a2": 3}, blocks("g", 8, 4, within=None, quorum=4), "a1 a1 a1 a2"),
        (
            {"a1": 3, "a2": 1, "b1": 2, "b2": 3},
            blocks("g", 4, 2, within="rack", settings={"required-topology": "block"}),
            "b1 b1 b2 b2",
        ),
        (
            {"a1": 2, "b1": 3, "b2": 3, "c1": 2},
            blocks("g", 4, 2, settings={"preferred-topology": "block"}),
            "b1 b1 b2 b2",
        ),
        # The gang's own levels say that a rack is a part of a block.
        (
            {"a1": 1, "b1": 1},
            blocks("g", 2, 2, within="rack", settings={"preferred-topology": RACK}),
            "",
        ),
    ],
)
def test_blocks_of_ranks_are_placed_whole_and_tightly(room, members, expected):
    assert racks(Core(*racked(**room), *members)) == expected


def test_neighbouring_ranks_get_neighbouring_places_in_whatever_order_nodes_and_pods_came():
    nodes = sorted(racked(a1=2, b1=2, a2=4, b2=4), key=lambda each: each["metadata"]["name"][::-1])
    core = Core(*nodes, *reversed(blocks("g", 12, 2)))
    assert racks(core) == "a1 a1 a2 a2 a2 a2 b1 b1 b2 b2 b2 b2"


def test_two_of_three_sub_groups_start_and_the_third_joins_only_whole():
    group = kai_group("g", minSubGroup=2, subGroups=[subgroup(name, 4) for name in "xyz"])
    core = Core(*racked(a1=10), group, *kai_pods("g", x=4, y=4, z=4))
    assert Counter(name[2] for name in core.bound) == {"x": 4, "y": 4}
    assert (
        "needs 4 members of the sub-group 'z', and room was found for 2"
        in core.cause("g-z-0").message
    )
    core.add(*racked(b1=1))
    assert len(core.bound) == 8
    core.add(*racked(c1=1))
    assert len(core.bound) == 12


def test_a_sub_group_that_fits_stands_in_for_one_that_does_not():
    group = kai_group("g", minSubGroup=1, subGroups=[subgroup("x", 2, "rack"), subgroup("y", 3)])
    core = Core(*racked(a1=1, a2=1, a3=1), kai_topology(), group, *kai_pods("g", x=2, y=3))
    assert sorted(core.bound) == ["g-y-0", "g-y-1", "g-y-2"]


def test_each_level_lies_within_its_parents_domain():
    inner = [subgroup(name, 2, "rack", parent="p") for name in "xy"]
    group = kai_group(
        "g", minSubGroup=1, subGroups=[subgroup("p", None, "block", minSubGroup=2), *inner]
    )
    room = racked(a1=3, a2=1, b1=2, c1=2, c2=3)
    assert racks(Core(*room, kai_topology(), group, *kai_pods("g", x=2, y=2))) == "c1 c1 c2 c2"


def test_mixed_sizes_go_back_on_the_tightest_choice():
    sizes = {"x": 3, "y": 2, "z": 2}
    group = kai_group(
        "g", minMember=7, subGroups=[subgroup(n, size, "rack") for n, size in sizes.items()]
    )
    core = Core(*racked(a1=4, a2=3), kai_topology(), group, *kai_pods("g", **sizes))
    assert racks(core) == "a2 a2 a2 a1 a1 a1 a1"
    sizes = {"w": 3, "x": 3, "y": 2, "z": 2}
    group = kai_group(
        "g", minMember=10, subGroups=[subgroup(n, size, "rack") for n, size in sizes.items()]
    )
    core = Core(*racked(a1=4, a2=6), kai_topology(), group, *kai_pods("g", **sizes))
    assert racks(core) == "a2 a2 a2 a2 a2 a2 a1 a1 a1 a1"


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        ({"a1": 2, "a2": 2, "b1": 3}, "b1 b1 b1"),
        ({"a1": 2, "b1": 1, "b2": 2, "c1": 2}, "b1 b2 b2"),
        ({"a1": 1, "b1": 1, "c1": 1}, "a1 b1 c1"),
    ],
)
def test_a_sub_groups_preference_widens_and_never_makes_it_wait(room, expected):
    group = kai_group("g", minMember=3, subGroups=[subgroup("x", 3, preferred="rack")])
    assert racks(Core(*racked(**room), kai_topology(), group, *kai_pods("g", x=3))) == expected


def test_members_that_repel_each_other_count_one_place_on_a_node():
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"a": "g"}}}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    large = [node(f"b{at}-0", gpus=2, labels={"block": "b", "rack": str(at)}) for at in range(9)]
    core = Core(*large, *racked(a1=3), *blocks("g", 4, 2, labels={"a": "g"}, affinity=apart))
    assert "There is room for 1 of the 2 sub-groups" in core.cause("g-0").message
    core.add(*racked(a2=3))
    assert racks(core) == "a1 a1 a2 a2"


def test_blocks_of_slices_share_the_cards_of_one_rack():
    nodes = [sliced_node(f"a{at}-0", labels={"block": "a", "rack": str(at)}) for at in (1, 2)]
    core = Core(*nodes, *blocks("g", 4, 2, gpus=0, requests=slice_of(5)))
    assert racks(core) == "a1 a1 a2 a2"


def test_a_gang_group_leaves_the_only_whole_rack_to_the_gang_that_needs_one():
    both = {"gang-group": "f,g"}
    core = Core(*gang("f", [1, 1], settings=both), *blocks("g", 2, 2, settings=both))
    assert "no nodes available" in core.cause("g-0").message
    core.add(*racked(a1=2, a2=1, a3=1))
    assert (racks(core, "f"), racks(core)) == ("a2 a3", "a1 a1")


class Pairs(Plugin):
    def on_plugin_init(self, framework):
        framework.add_domain_fn(lambda nodes, key: nodes.group(pair_of) if key == "pair" else None)
        framework.wake_on(Change.NODE_ADDED)


def pair_of(node):
    return int(node.name[-1]) // 2


def test_a_plugin_defines_the_domains_of_a_key_of_its_own():
    register_plugin_builder("pairs", Pairs)
    members = blocks("g", 2, 2, within="rack,pair")
    config = {"tiers": [{"plugins": [{"name": "pairs"}]}]}
    core = Core(*racked(a1=4, a2=1), *running(a1=1), *members, config=config)
    assert (core.bound["g-0"], core.bound["g-1"]) == ("a1-2", "a1-3")


def test_a_replacement_returns_to_its_blocks_rack_or_waits():
    core = Core(*racked(a1=2, a2=2), *blocks("g", 4, 2))
    core.add(*racked(a3=4))
    core.restart()
    core.patch("Node", core.bound["g-3"], {"spec": {"unschedulable": True}})
    core.delete("Pod", "g-3")
    core.add(*blocks("g", 1, 2, quorum=4, first=3))
    assert (
        "1 more member of the sub-group 'ranks 2-3' in one block and rack, and room was found for "
        "0 in 'a/2', where its other members are"
    ) in core.cause("g-3").message
    core.patch("Node", "a3-0", {"metadata": {"labels": {"rack": "2"}}})
    assert core.bound["g-3"] == "a3-0"


def test_a_refusal_names_the_block_and_how_near_it_came_and_one_freed_place_wakes_it():
    core = Core(
        *racked(a1=4, a2=4, a3=2),
        *running(a2=1),
        *blocks("g", 8, 4),
        config={"actions": "allocate"},
    )
    message = core.cause("g-0").message
    assert (
        "needs 4 members of the sub-group 'ranks 4-7' in one block and rack, and room was found "
        "for 3 in 'a/2'. There is room for 1 of the 2 sub-groups that are needed."
    ) in message
    assert "5 such pods would fit in all, but at most 3 in one block and rack" in message
    core.delete("Pod", "a2-0")
    assert racks(core) == "a1 a1 a1 a1 a2 a2 a2 a2"


@pytest.mark.parametrize(
    ("within", "expected"),
    [
        (RACK, "too few domains of block and rack are large enough"),
        ("clique", "6 node(s) had no clique"),
    ],
)
def test_a_block_that_no_domain_could_ever_take_says_so(within, expected):
    core = Core(*racked(a1=3, a2=3), *blocks("g", 4, 4, within=within))
    assert core.cause("g-0").reason is Reason.UNSCHEDULABLE
    assert expected in core.cause("g-0").message


def test_a_gang_of_smaller_blocks_does_not_wait_behind_one_that_looks_like_it():
    busy = running(a1=1, a2=1)
    core = Core(*racked(a1=2, a2=2), *busy, config={"actions": "allocate"})
    core.add(*blocks("g", 4, 4), *blocks("h", 4, 2))
    core.delete("Pod", "a1-0", "a2-0")
    assert (racks(core), racks(core, "h")) == ("", "a1 a1 a2 a2")


def test_each_block_evicts_from_the_rack_that_is_cheapest_to_clear():
    busy = *running(3, a1=2), *running(0, a2=2), *running(1, a3=1), *running(9, a4=1)
    core = Core(*racked(a1=2, a2=2, a3=2, a4=2), *busy, *blocks("g", 4, 2, priority=5))
    assert (sorted(core.released), racks(core)) == (["a2-0", "a2-1", "a3-0"], "a2 a2 a3 a3")


def test_one_victim_that_frees_two_racks_is_all_that_goes():
    core = Core(*racked(a1=2, a2=2), *gang("v", [1] * 4))
    core.add(*racked(a3=2), *running(1, a3=1), *blocks("g", 4, 2, priority=5))
    assert (len(core.released), racks(core)) == (4, "a1 a1 a2 a2")


def test_a_guarantee_takes_back_whole_racks_and_only_what_is_borrowed():
    core = Core(*racked(a1=2, a2=2, a3=2), queue("owner", guarantee=4), queue("other", guarantee=2))
    core.add(*(pod(f"p{n}", 1, annotations={"muster.dev/queue": "other"}) for n in range(6)))
    core.add(*blocks("g", 4, 2, settings={"queue": "owner"}))
    assert (len(core.released), sorted(Counter(racks(core).split()).values())) == (4, [2, 2])


def test_a_guarantee_that_covers_a_small_sub_group_reclaims_nothing_for_a_larger_one():
    group = kai_group("g", minSubGroup=1, subGroups=[subgroup("x", 2, "rack"), subgroup("y", 3)])
    members = kai_pods("g", {"muster.dev/queue": "owner"}, x=2, y=3)
    core = Core(*racked(a1=1, a2=1, a3=1), *running(a1=1, a2=1, a3=1), kai_topology())
    core.add(queue("owner", guarantee=2), group, *members)
    assert (core.released, racks(core)) == ([], "")


def test_nobody_is_evicted_unless_every_needed_block_gets_a_rack():
    busy = *running(0, a1=2, a2=1), pod("top", 1, nodeName="a2-1", priority=9)
    core = Core(*racked(a1=2, a2=2, a3=1), *busy, *blocks("g", 4, 2, priority=5))
    assert (core.released, racks(core)) == ([], "")


@pytest.mark.parametrize(("wanted", "left"), [(1, 4), (3, 2), (5, 0)])
def test_a_victim_loses_whole_blocks_down_to_its_quorum_and_then_all(wanted, left):
    core = Core(*racked(a1=2, a2=2, a3=2), *blocks("v", 6, 2, quorum=2))
    core.add(*gang("g", [1] * wanted, priority=5))
    kept = Counter(int(name[2:]) // 2 for name in core.bound if name[0] == "v")
    assert (kept.total(), set(kept.values()) - {2}, len(core.bound)) == (left, set(), left + wanted)
    assert 0 in kept or not kept


def test_a_victim_keeps_as_many_sub_groups_as_it_needs():
    group = kai_group("v", minSubGroup=2, subGroups=[subgroup(name, 2) for name in "xyz"])
    core = Core(*racked(a1=6), group, *kai_pods("v", x=2, y=2, z=2))
    core.add(pod("one", 1, priority=5))
    assert list(Counter(name[2] for name in core.released).values()) == [2]
    core.add(*gang("g", [1, 1], priority=5))
    assert len(core.released) == 6


def test_a_spare_pod_and_a_spare_sub_group_never_go_for_less_than_the_quorum():
    group = kai_group("v", minSubGroup=1, subGroups=[subgroup(name, 2) for name in "xy"])
    core = Core(*racked(a1=6), group, *kai_pods("v", x=3, y=3))
    core.add(*gang("g", [1] * 4, priority=5))
    assert list(Counter(name[2] for name in core.bound if name[0] == "v").values()) == [2]


def test_a_running_gang_evicts_for_a_whole_block():
    core = Core(*racked(a1=2, a2=2, a3=1), *running(0, a2=2, a3=1))
    core.add(*blocks("g", 4, 2, quorum=2, priority=5))
    assert (sorted(core.released), racks(core)) == (["a2-0", "a2-1"], "a1 a1 a2 a2")


def held(core):
    return Counter(hold.node.partition("-")[0] for hold in core.state.views.holds())


def test_each_block_reserves_a_rack_that_drains_early():
    ends = {"a1-0": 900, "a2-0": 300, "a3-0": 200}
    busy = (pod(at, 1, nodeName=at, activeDeadlineSeconds=end) for at, end in ends.items())
    core = Core(*racked(a1=2, a2=2, a3=2), *busy, *blocks("g", 4, 2))
    assert held(core) == {"a2": 2, "a3": 2}
    core.delete("Pod", "a2-0", "a3-0")
    assert racks(core) == "a2 a2 a3 a3"


def test_a_non_strict_gang_holds_its_whole_blocks_and_one_rack_for_the_next():
    members = blocks("g", 9, 3, settings={"mode": "NonStrict"})
    core = Core(*racked(a1=4, a2=2, a3=1), *members, config={"actions": "allocate"})
    assert held(core) == {"a1": 3, "a2": 2}


def test_a_gang_moves_only_if_each_of_its_blocks_finds_a_rack():
    large = node("big-0", gpus=4, labels={"block": "c", "rack": "1"})
    core = Replacing(large, *blocks("g", 4, 2, metadata=owned_by("StatefulSet", "g")))
    core.add(*racked(a1=3, a2=1), pod("big", 4))
    assert core.released == []
    core.add(*racked(a3=2))
    core.replace()
    assert (core.bound["big"], racks(core)) == ("big-0", "a1 a1 a3 a3")


def test_one_pod_moves_to_free_a_rack_for_a_block():
    services = replica("s-0", 1, "a1-0"), replica("t-0", 1, "a2-0")
    core = Replacing(*racked(a1=2, a2=2), *services, *blocks("g", 2, 2))
    [moved] = core.replace()
    assert {racks(core), core.bound[moved][:2]} in ({"a1 a1", "a2"}, {"a2 a2", "a1"})
