"""KAI's PodGroup, its sub-groups, its Topology, and its keys on pods."""

import pytest

from muster.kube import kinds
from muster.kube.dialects.membership import ADAPTERS
from muster.model import limits
from muster.model.causes import Reason
from muster.state.effects import ReportProgress
from tests.support.core import Core
from tests.support.dialects import kai_group, kai_pods, kai_topology, racked, racks_of
from tests.support.manifests import gang, nodes, pod, queue, slice_of, sliced_node

THREE_OF_FOUR = [{"name": name, "minMember": 4} for name in "abc"]


def sub(name, parent=None, **fields):
    return {"name": name, "parent": parent, **fields}


def placed(core):
    """How many pods of each sub-group are bound."""
    names = [name.split("-")[1] for name in core.bound if name.startswith("g-")]
    return {name: names.count(name) for name in names}


def level(required="", preferred="", topology="dc"):
    rule = {"requiredTopologyLevel": required, "preferredTopologyLevel": preferred}
    return {"topologyConstraint": {"topology": topology, **rule}}


@pytest.mark.parametrize(
    ("spec", "room", "bound"),
    [
        ({"minMember": 12}, 11, 0),
        ({"minMember": 5}, 6, 6),
        ({"minMember": 0}, 1, 1),
        ({}, 1, 1),
        ({"subGroups": THREE_OF_FOUR}, 11, 0),
        ({"subGroups": THREE_OF_FOUR, "minMember": 12}, 12, 12),
        ({"subGroups": THREE_OF_FOUR, "minSubGroup": 2}, 7, 0),
        ({"subGroups": THREE_OF_FOUR, "minSubGroup": 2}, 10, 8),
        ({"subGroups": THREE_OF_FOUR, "minSubGroup": 2}, 12, 12),
        ({"subGroups": THREE_OF_FOUR, "minSubGroup": 0}, 7, 4),
    ],
)
def test_how_many_of_twelve_pods_bind(spec, room, bound):
    core = Core(*nodes(1, room), kai_group("g", **spec), *kai_pods("g", a=4, b=4, c=4))
    assert len(core.bound) == bound
    assert "subGroups" not in spec or set(placed(core).values()) <= {4}


def test_each_level_of_the_tree_has_its_minimum():
    tree = [
        *(sub(name, "prefill", minMember=2) for name in "ab"),
        sub("prefill", minSubGroup=1),
        sub("decode"),
        sub("leaders", "decode", minMember=1),
        sub("workers", "decode", minMember=2),
    ]
    core = Core(*nodes(1, 6), kai_group("g", subGroups=tree), *kai_pods("g", a=2, b=2, workers=2))
    assert "decode/leaders" in core.cause("g-a-0").message
    core.add(*kai_pods("g", leaders=1))
    assert placed(core) == {"a": 2, "leaders": 1, "workers": 2}


def test_another_team_reclaims_a_spare_sub_group_whole():
    group = kai_group("g", subGroups=THREE_OF_FOUR, minSubGroup=2, queue="serving")
    teams = queue("serving", guarantee=8), queue("research", guarantee=4)
    core = Core(*nodes(1, 12), *teams, group, *kai_pods("g", a=4, b=4, c=4))
    core.restart()
    core.add(pod("claim", 1, labels={"kai.scheduler/queue": "research"}))
    core.wait(600)
    assert "claim" in core.bound
    assert sorted(placed(core).values()) == [4, 4]


CHAIN = [
    sub(f"s{at}", (at and f"s{at - 1}") or None) for at in range(limits.SUBGROUP_DEPTH.most + 1)
]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"subGroups": [sub("a", "a")]}, "'a' form a cycle"),
        ({"subGroups": [sub("a", "b"), sub("b", "c"), sub("c", "b")]}, "'b' form a cycle"),
        ({"subGroups": [sub("a", "z")]}, "parent 'z' of the sub-group 'a' does not exist"),
        ({"subGroups": [sub("a"), sub("a")]}, "two sub-groups named 'a'"),
        ({"subGroups": [sub("b")]}, "name the sub-group 'a', which it does not have"),
        ({"subGroups": [sub("")]}, "is not a name"),
        ({"subGroups": CHAIN}, "8 levels"),
        ({"subGroups": [sub(f"s{at}") for at in range(5_001)]}, "5,000 sub-groups"),
        ({"subGroups": [sub("a", minMember=-1)]}, "of -1"),
        ({"subGroups": [sub("a")], "minSubGroup": 2}, "minSubGroup of 2, but 1"),
        ({"subGroups": [sub("a")], "minSubGroup": 1, "minMember": 1}, "both"),
        ({"subGroups": "a"}, "subGroups"),
        (level("rack", topology="other"), "Topology 'other' does not exist"),
        (level("row"), "has no level 'row'"),
        (level(preferred="row"), "has no level 'row'"),
        (level("a b"), "not the key of a node label"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_malformed_pod_group_holds_back_only_its_pods(spec, words):
    pods = *kai_pods("g", a=1), pod("other", 1)
    core = Core(*nodes(1, 2), kai_topology(), kai_group("g", **spec), *pods)
    assert [*core.bound] == ["other"]
    assert core.cause("g-a-0").reason is Reason.INVALID
    assert words in core.cause("g-a-0").message


@pytest.mark.parametrize(
    ("rule", "size", "racks"),
    [
        (level("rack"), 3, {"b2"}),
        (level("leaf"), 3, {"b2"}),
        (level("leaf", topology=""), 3, {"b2"}),
        (level("rack"), 4, set()),  # Each block has a rack 1, and together they would do.
        (level("block", "leaf"), 3, {"b2"}),
        (level("block", "leaf"), 5, {"b1", "b2"}),
        (level(preferred="leaf", topology="absent"), 7, {"a1", "b1", "b2"}),
    ],
)
def test_a_level_is_the_whole_path_of_labels(rule, size, racks):
    group = kai_group("g", minMember=size, **rule)
    core = Core(*racked(a1=2, b1=2, b2=3), kai_topology(), group, *kai_pods("g", a=size))
    assert racks_of(core.bound) == racks


def test_a_gang_starts_when_its_topology_comes_or_is_corrected():
    group = kai_group("g", minMember=2, **level("row"))
    core = Core(*racked(a1=1, a2=1), group, *kai_pods("g", a=2))
    core.add(kai_topology())
    assert core.bound == {}
    core.patch("Topology", "dc", {"spec": {"levels": [{"nodeLabel": "block", "alias": "row"}]}})
    assert len(core.bound) == 2


def test_each_sub_group_has_its_own_place():
    tree = [sub(name, minMember=2, **level("leaf", topology="")) for name in "xy"]
    group = kai_group("g", subGroups=tree, **level("block"))
    cluster = racked(a1=3, a2=1, b1=2, b2=2)
    core = Core(*cluster, kai_topology(), group, *kai_pods("g", x=2, y=2))
    assert sorted(map(sorted, (racks_of(core.bound, f"g-{n}") for n in "xy"))) == [["b1"], ["b2"]]


@pytest.mark.parametrize("placement", ["required", "preferred"])
def test_segments_are_blocks_of_ranks(placement):
    keys = {
        "topology": "dc",
        "segment-size": "2",
        f"segment-topology-{placement}-placement": "leaf",
    }
    annotations = {f"kai.scheduler/{key}": value for key, value in keys.items()}
    pods = gang("g", [1] * 4, annotations=annotations)
    core = Core(*racked(a1=1, a2=3, b1=1, b2=2), kai_topology(), *pods)
    first, second = ({core.bound[f"g-{at}"][:2] for at in block} for block in ((0, 1), (2, 3)))
    assert sorted([*first, *second]) == ["a2", "b2"]


@pytest.mark.parametrize(
    ("labels", "spec", "charged"),
    [
        ({"kai.scheduler/queue": "a"}, {}, "a"),
        ({"kai.scheduler/queue": "a"}, {"queue": "b"}, "b"),
        ({"muster.dev/queue": "a"}, {"queue": "b"}, "a"),
        ({}, {"queue": "default-queue"}, "default"),
    ],
)
def test_a_queue_counts_if_muster_has_it(labels, spec, charged):
    member = pod("p", 1, labels=labels, annotations={"pod-group-name": "g"})
    core = Core(*nodes(1, 1), queue("a"), queue("b"), kai_group("g", **spec), member)
    assert [(each.node, each.queue) for each in core.state.views.pods.values()] == [("n1", charged)]


def test_a_gang_can_be_protected_and_released_when_stale():
    spec = {"minMember": 2, "preemptibility": "non-preemptible", "stalenessGracePeriod": "1m"}
    group = kai_group("g", queue="a", **spec)
    core = Core(*nodes(1, 2), queue("a", guarantee=2), group, *kai_pods("g", a=2))
    core.add(pod("urgent", 2, priority=10, labels={"muster.dev/queue": "a"}))
    core.delete("Pod", "g-a-0")
    core.wait(59)
    assert core.released == []
    core.wait(2)
    assert core.released == ["g-a-1"]


@pytest.mark.parametrize(
    ("cluster", "annotations", "words"),
    [
        ([sliced_node("n", gb=16)], {"gpu-fraction": "0.5"}, "nvidia.com/gpu-8gb (of a 16 GB"),
        ([], {"gpu-fraction": "0.25"}, "nvidia.com/gpu-20gb (of a 80 GB"),
        (nodes(1, 1), {"gpu-memory": "4096"}, "nvidia.com/gpu-5gb"),
        (nodes(1, 1), {"gpu-fraction": "nan"}, "nvidia.com/gpu-<N>gb"),
        (nodes(1, 1), {"gpu-memory": "lots"}, "nvidia.com/gpu-<N>gb"),
    ],
)
def test_a_share_of_a_card_waits_and_names_the_slice(cluster, annotations, words):
    cause = Core(*cluster, pod("p", annotations=annotations)).cause("p")
    assert cause.reason is Reason.UNSUPPORTED
    assert words in cause.message
    assert next(iter(annotations)) in cause.message


def test_a_pod_that_requests_the_slice_may_keep_the_annotation():
    sharer = pod("p", requests=slice_of(8), annotations={"gpu-fraction": "0.5"})
    assert Core(sliced_node("n"), sharer).bound == {"p": "n"}


def test_the_pod_group_says_why_it_waits():
    def report():
        last = core.emitted(ReportProgress)[-1]
        return ADAPTERS["kai"].report(last.group, last.progress, core.now).status

    core = Core(*nodes(1, 1), kai_group("g", minMember=2), *kai_pods("g", a=2))
    (condition,) = report()["schedulingConditions"]
    assert condition["reasons"][0]["message"] == core.cause("g-a-0").message
    core.patch("PodGroup", "g", {"status": report()})
    assert report() == {}
    core.add(nodes(2, 1)[1])
    assert report() == {"schedulingConditions": []}


@pytest.mark.parametrize("kind", [kinds.POD_GROUPS["kai"], kinds.TOPOLOGY], ids=str)
def test_a_missing_right_is_named_on_the_pods_that_need_it(kind):
    readable = [kai_group("g", **level("rack"))] if kind is kinds.TOPOLOGY else []
    core = Core(*racked(a1=2), *readable, *kai_pods("g", a=1))
    core.state.apply(kind.access(False), core.now)
    core.add(pod("other", 1))
    assert [*core.bound] == ["other"]
    assert f"may not list and watch {kind}" in core.cause("g-a-0").message
    core.state.apply(kind.access(True), core.now)
    core.run()
    assert "does not exist" in core.cause("g-a-0").message
