"""What a single pod cannot show: constraints among members, preferences, resizes and wake-ups."""

import itertools
from collections import Counter

import pytest

from muster.model.causes import Reason
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod

ZONE, HOST = "topology.kubernetes.io/zone", "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
WEB = {"app": "web"}


def zoned(zones, gpus=8):
    """n1, n2 and so on, in the zones that the letters name."""
    return [node(f"n{n}", gpus=gpus, labels={ZONE: zone}) for n, zone in enumerate(zones, start=1)]


def term(app, key=ZONE, **fields):
    return {"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}, **fields}


def near(*terms):
    return {"affinity": {"podAffinity": {REQUIRED: list(terms)}}}


def apart(*terms):
    return {"affinity": {"podAntiAffinity": {REQUIRED: list(terms)}}}


def rather(kind, *weighted):
    field = "preference" if kind == "nodeAffinity" else "podAffinityTerm"
    preferred = [{"weight": weight, field: each} for weight, each in weighted]
    return {"affinity": {kind: {PREFERRED: preferred}}}


def in_zone(zone):
    return {"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}


def spread(key=ZONE, **fields):
    return {"topologySpreadConstraints": [term("web", key, maxSkew=1, **fields)]}


def on_port(manifest, **port):
    manifest["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80, **port}]
    return manifest


def resident(place, gpus=0, *, name="resident", labels=WEB, **options):
    return pod(name, gpus, labels=labels, nodeName=place, scheduler="other", **options)


def member(index, size, gpus=1, **options):
    (manifest,) = gang("g", [gpus], quorum=size, first=index, **options)
    return manifest


def zones_of(core):
    places = (place for name, place in core.bound.items() if name.startswith("g-"))
    return Counter(core.objects["Node", place]["metadata"]["labels"][ZONE] for place in places)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_chain_of_affinities_is_placed_in_any_order(order):
    links = [
        {"labels": {"app": "head"}},
        {"labels": {"app": "middle"}, **near(term("head"))},
        {"labels": {"app": "tail"}, **near(term("middle"))},
    ]
    core = Core(*zoned("abcbcc", gpus=1))
    core.add(*(member(index, 3, **links[link]) for index, link in enumerate(order)))
    assert zones_of(core) == {"c": 3}


def test_members_that_each_need_the_other_first_wait():
    core = Core(*zoned("aa"))
    core.add(member(0, 2, labels={"app": "x"}, **near(term("y"))))
    core.add(member(1, 2, labels={"app": "y"}, **near(term("x"))))
    assert not core.bound
    assert "didn't match pod affinity rules" in core.cause("g-0").message


@pytest.mark.parametrize(("size", "expected"), [(3, {"c": 3}), (4, {})])
def test_the_first_member_gives_up_a_zone_that_is_too_small(size, expected):
    core = Core(*zoned("aabccc"), *gang("g", [8] * size, labels=WEB, **near(term("web"))))
    assert zones_of(core) == expected


@pytest.mark.parametrize(
    ("key", "size", "expected"),
    [(HOST, 3, {"a": 2, "b": 1}), (HOST, 4, {}), (ZONE, 2, {"a": 1, "b": 1}), (ZONE, 3, {})],
)
def test_members_keep_away_from_each_other(key, size, expected):
    core = Core(*zoned("aab"), *gang("g", [1] * size, labels=WEB, **apart(term("web", key))))
    assert zones_of(core) == expected
    assert len(set(core.bound.values())) == len(core.bound)


@pytest.mark.parametrize("loner", [0, 1])
def test_one_members_anti_affinity_binds_the_other_too(loner):
    core = Core(*zoned("aab"))
    core.add(member(loner, 2, **apart(term("web"))), member(1 - loner, 2, labels=WEB))
    assert zones_of(core) == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("zones", "gpus", "options", "expected"),
    [
        ("aab", 1, {}, {"a": 2, "b": 2}),
        ("aaab", 4, {}, {"a": 2, "b": 2}),
        ("aaab", 8, {}, {}),
        ("aaab", 8, {"whenUnsatisfiable": "ScheduleAnyway"}, {"a": 3, "b": 1}),
        ("aab", 1, {"whenUnsatisfiable": "ScheduleAnyway"}, {"a": 2, "b": 2}),
        ("aab", 1, {"minDomains": 3}, {}),
    ],
)
def test_members_count_for_each_others_spread(zones, gpus, options, expected):
    core = Core(*zoned(zones), *gang("g", [gpus] * 4, labels=WEB, **spread(**options)))
    assert zones_of(core) == expected


def test_members_even_out_what_is_there_already():
    core = Core(*zoned("ab"), *(resident("n1", name=f"old-{index}") for index in range(3)))
    core.add(*gang("g", [1] * 5, labels=WEB, **spread()))
    assert zones_of(core) == {"a": 1, "b": 4}


@pytest.mark.parametrize(
    ("first", "second", "share"),
    [
        ({}, {}, False),
        ({}, {"protocol": "UDP"}, True),
        ({}, {"hostIP": "10.0.0.1"}, False),
        ({"hostIP": "10.0.0.2"}, {"hostIP": "10.0.0.1"}, True),
    ],
)
def test_members_share_a_node_only_if_their_ports_allow(first, second, share):
    core = Core(node("n1"), on_port(member(0, 2), **first), on_port(member(1, 2), **second))
    assert len(core.bound) == (2 if share else 0)
    core.add(node("n2"))
    assert len(core.bound) == 2


@pytest.mark.parametrize(
    ("neighbour", "wishes", "place"),
    [
        ({}, {}, "n1"),
        ({}, rather("nodeAffinity", (1, in_zone("c"))), "n3"),
        ({}, rather("nodeAffinity", (10, in_zone("c")), (20, in_zone("b"))), "n2"),
        ({}, rather("nodeAffinity", (100, in_zone("nowhere"))), "n1"),
        ({}, rather("podAffinity", (1, term("db"))), "n3"),
        ({}, rather("podAntiAffinity", (1, term("web")), (1, term("db"))), "n2"),
        (rather("podAffinity", (1, term("new"))), {}, "n3"),
    ],
)
def test_a_preference_outweighs_packing(neighbour, wishes, place):
    core = Core(*zoned("abc"), resident("n1", 7))
    core.add(resident("n3", name="db", labels={"app": "db"}, **neighbour))
    core.add(pod("p", 1, labels={"app": "new"}, **wishes))
    assert core.bound["p"] == place


def test_a_preference_yields_when_there_is_no_room():
    core = Core(*zoned("ab"), *gang("g", [8, 8], **rather("nodeAffinity", (100, in_zone("b")))))
    assert core.bound == {"g-0": "n2", "g-1": "n1"}


def test_members_prefer_to_keep_away_from_each_other():
    wish = rather("podAntiAffinity", (1, term("web", HOST)))
    core = Core(*nodes(2, 8), *gang("g", [1] * 4, labels=WEB, **wish))
    assert Counter(core.bound.values()) == {"n1": 2, "n2": 2}


def test_a_soft_taint_is_the_last_choice():
    soft = node("n1", gpus=1, taints=[{"key": "worn", "effect": "PreferNoSchedule"}])
    core = Core(soft, node("n2", gpus=1), *gang("g", [1, 1]))
    assert core.bound == {"g-0": "n2", "g-1": "n1"}


def resizing(actual, allocated, pending=None):
    status = {
        "name": "main",
        "resources": {"requests": {"cpu": str(actual)}},
        "allocatedResources": {"cpu": str(allocated)},
    }
    conditions = [{"type": "PodResizePending", "status": "True", "reason": pending}]
    return {"status": {"containerStatuses": [status], "conditions": conditions if pending else []}}


@pytest.mark.parametrize(
    ("asked", "status", "charged"),
    [
        (2, resizing(2, 2), 2),
        (6, resizing(2, 2), 6),
        (6, resizing(2, 2, "Deferred"), 6),
        (6, resizing(2, 2, "Infeasible"), 2),
        (2, resizing(6, 2), 6),
        (2, resizing(2, 6), 6),
    ],
)
def test_a_pod_is_charged_the_most_that_its_resize_may_take(asked, status, charged):
    core = Core(node("n1", cpu="8"), resident("n1", requests={"cpu": asked}) | status)
    core.add(pod("too-big", requests={"cpu": 9 - charged}))
    core.add(pod("fits", requests={"cpu": 8 - charged}))
    assert core.bound.keys() == {"resident", "fits"}


def patching(kind, name, patch):
    return lambda core: core.patch(kind, name, patch)


def relabelling(kind, name, **labels):
    return patching(kind, name, {"metadata": {"labels": labels}})


def moving_to(zone, name):
    return relabelling("Node", name, **{ZONE: zone})


NAMESPACE = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default"}}
OF_RED_TEAM = term("web", namespaceSelector={"matchLabels": {"team": "red"}})
FULL_B = resident("n2", 8, name="filler", labels={})
REPELLING = resident("n1", labels={}, **apart(term("web")))
NO_SCHEDULE = {"spec": {"taints": [{"key": "broken", "effect": "NoSchedule"}]}}
SHRINKING = resident("n1", requests={"cpu": 1}) | resizing(64, 1)


@pytest.mark.parametrize(
    ("objects", "asks", "change"),
    [
        (zoned("a"), near(term("db")), lambda core: core.add(resident("n1", labels={"app": "db"}))),
        ([*zoned("a"), resident("n1")], near(term("db")), relabelling("Pod", "resident", app="db")),
        ([*zoned("ab"), FULL_B, resident("n2")], near(term("web")), moving_to("b", "n1")),
        (
            [*zoned("a"), NAMESPACE, resident("n1")],
            near(OF_RED_TEAM),
            relabelling("Namespace", "default", team="red"),
        ),
        (
            [*zoned("ab"), FULL_B, resident("n2")],
            near(term("web")),
            lambda core: core.delete("Pod", "resident"),
        ),
        ([*zoned("a"), REPELLING], {}, lambda core: core.set_phase("Succeeded", "resident")),
        ([*zoned("aa"), REPELLING], {}, lambda core: core.delete("Node", "n1")),
        ([*zoned("aa"), REPELLING], {}, moving_to("b", "n1")),
        (zoned("aa"), apart(term("web")), moving_to("b", "n2")),
        (zoned("a"), apart(term("web", HOST)), lambda core: core.add(node("n2"))),
        (
            [*zoned("ab"), resident("n1")],
            apart(term("web", HOST)),
            relabelling("Pod", "resident", app="db"),
        ),
        ([*zoned("ab"), FULL_B], spread(), lambda core: core.add(resident("n2"))),
        ([*zoned("ab"), FULL_B], spread(), lambda core: core.delete("Node", "n2")),
        ([*zoned("ab"), FULL_B], spread(), moving_to("a", "n2")),
        (
            [*zoned("ab"), FULL_B],
            spread(nodeTaintsPolicy="Honor"),
            patching("Node", "n2", NO_SCHEDULE),
        ),
        (
            [*zoned("ab"), FULL_B, resident("n1"), resident("n2", name="peer")],
            spread(),
            lambda core: core.terminate("resident"),
        ),
        (
            [*zoned("a"), SHRINKING],
            {"requests": {"cpu": 1}},
            patching("Pod", "resident", resizing(1, 1)),
        ),
    ],
)
def test_the_change_that_makes_room_wakes_the_gang_at_once(objects, asks, change):
    core = Core(*objects, *gang("g", [1, 1], labels=WEB, **asks))
    assert core.cause("g-0").reason is Reason.UNSCHEDULABLE
    change(core)
    assert {"g-0", "g-1"} <= core.bound.keys()


def test_a_port_that_comes_free_wakes_the_gang_and_a_new_pod_does_not():
    core = Core(*nodes(2, 8), on_port(resident("n1")), *map(on_port, gang("g", [1, 1])))
    core.add(resident("n2", name="newcomer"))
    assert core.tried == ["g"]
    core.delete("Pod", "resident")
    assert {core.bound["g-0"], core.bound["g-1"]} == {"n1", "n2"}
