"""A hold takes room and repels other pods, but satisfies none of their rules."""

import pytest
from msgspec import structs

from muster.framework import Hold, HoldKind
from tests.support.core import Core
from tests.support.cycles import attempt, plan
from tests.support.manifests import gang, nodes, pod

DB = {"app": "db"}
TERM = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": DB}}
REQUIRED = {"requiredDuringSchedulingIgnoredDuringExecution": [TERM]}
PREFERRED = {
    "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "podAffinityTerm": TERM}]
}
SPREAD = [TERM | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]

every_kind = pytest.mark.parametrize("kind", HoldKind, ids=lambda kind: kind.name)


def with_port(manifest):
    manifest["spec"]["containers"][0]["ports"] = [{"hostPort": 80}]
    return manifest


def beside_holds(kind, held, arriving, *bound, count=2):
    """The core, and the arriving pod's attempt, in which the `held` pods are only held for."""
    core = Core(*nodes(count, 8), *held, *bound, config={"actions": "allocate"})
    context = attempt(core, arriving)
    names, rows = {each["metadata"]["name"] for each in held}, {}
    for at, row in enumerate(context.snapshot.nodes):
        holds = {
            each.uid: Hold(each.gang_key, kind, each, each.node, core.now + 60, (0, (), 0))
            for each in row.pods
            if each.name in names
        }
        rows[at] = structs.replace(row, holds=holds)
    context.snapshot = context.snapshot.with_rows(rows)
    return core, context


def open_nodes(core, context):
    with core.framework.cycle(context):
        mask = core.framework.judge(context.demands[0].pods[0]).feasible(context.snapshot)
    return [row.node.name for row, fits in zip(context.snapshot.nodes, mask, strict=True) if fits]


def db(name, node, **spec):
    return pod(name, labels=DB, nodeName=node, **spec)


@pytest.mark.parametrize(
    "waiting",
    [
        [pod("db", 2, labels=DB)],
        gang("db", [1, 1], labels=DB, settings={"mode": "NonStrict"}),
    ],
    ids=["reservation", "non-strict"],
)
def test_a_pod_joins_its_match_only_once_that_is_bound(waiting):
    core = Core(*nodes(1, 2), pod("old", 1))
    core.add(*waiting)
    core.add(pod("web", affinity={"podAffinity": REQUIRED}))
    assert list(core.bound) == ["old"]
    core.delete("Pod", "old")
    assert len(core.bound) == len(waiting) + 1


@every_kind
def test_no_hold_satisfies_a_required_affinity(kind):
    web = pod("web", affinity={"podAffinity": REQUIRED})
    assert open_nodes(*beside_holds(kind, [db("held", "n1")], web)) == []


@every_kind
def test_only_a_pod_that_is_being_bound_keeps_its_like_from_being_first_elsewhere(kind):
    second = pod("second", labels=DB, affinity={"podAffinity": REQUIRED})
    expected = ["n1"] if kind is HoldKind.BINDING else ["n1", "n2"]
    assert open_nodes(*beside_holds(kind, [db("held", "n1")], second)) == expected


@every_kind
@pytest.mark.parametrize(
    ("held", "arriving"),
    [
        (db("held", "n1"), pod("p", affinity={"podAntiAffinity": REQUIRED})),
        (db("held", "n1", affinity={"podAntiAffinity": REQUIRED}), pod("p", labels=DB)),
        (with_port(db("held", "n1")), with_port(pod("p"))),
        (db("held", "n1"), pod("p", labels=DB, topologySpreadConstraints=SPREAD)),
    ],
    ids=["own anti-affinity", "its anti-affinity", "port", "spread"],
)
def test_every_hold_repels(kind, held, arriving):
    assert open_nodes(*beside_holds(kind, [held], arriving)) == ["n2"]


@every_kind
def test_no_hold_loosens_a_spread(kind):
    arriving = pod("p", labels=DB, topologySpreadConstraints=SPREAD)
    assert "n1" not in open_nodes(*beside_holds(kind, [db("held", "n2")], arriving, db("b", "n1")))


@every_kind
def test_a_hold_makes_no_skew_where_there_is_one_domain(kind):
    arriving = pod("p", labels=DB, topologySpreadConstraints=SPREAD)
    assert open_nodes(*beside_holds(kind, [db("held", "n1")], arriving, count=1)) == ["n1"]


@every_kind
def test_only_a_pod_that_is_being_bound_attracts(kind):
    web = pod("web", affinity={"podAffinity": PREFERRED})
    [placement] = plan(*beside_holds(kind, [db("held", "n2")], web))[0].placements
    assert placement.node == ("n2" if kind is HoldKind.BINDING else "n1")


def test_members_of_one_plan_satisfy_each_other():
    web = gang("g", [1], quorum=2, affinity={"podAffinity": REQUIRED})
    core = Core(*nodes(2, 2), *web, *gang("g", [1], quorum=2, first=1, labels=DB))
    assert core.bound["g-0"] == core.bound["g-1"]


def test_a_spread_deployment_is_bound_whole_and_evenly_although_binds_are_slow():
    core = Core(*nodes(3, 8))
    core.answers = False
    core.add(*(pod(f"p{n}", labels=DB, topologySpreadConstraints=SPREAD) for n in range(9)))
    while core.unanswered:
        core.answer(core.unanswered.pop())
    assert sorted(core.bound.values()) == sorted(["n1", "n2", "n3"] * 3)
