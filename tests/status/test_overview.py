"""What the page and the gauges are told about the state."""

import random

import anyio
import msgspec
import pytest

from muster.model.causes import Cause, Reason
from muster.runtime.status import lists, views
from muster.runtime.status.cards import Tally
from muster.runtime.status.gauges import MOST_QUEUES, MOST_RESOURCES, gauges
from muster.runtime.status.overview import OverviewCache
from muster.state.events import LeadershipLost
from tests.support import claims
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod, queue, queued_job, slice_of, sliced_node

SHARED = sliced_node("n", 2, gb=16)


def stranger(name, gpus=0, **options):
    return pod(name, gpus, scheduler="other", nodeName="n", **options)


def not_ready(manifest, status="False"):
    manifest["status"]["conditions"][0]["status"] = status
    return manifest


def tainted(key, effect="NoSchedule"):
    return node("n", gpus=1, taints=[{"key": key, "effect": effect}])


def out(window):
    manifest = node("n", gpus=1)
    manifest["metadata"]["annotations"] = {"muster.dev/maintenance": window}
    return manifest


def in_queue(name):
    return {"annotations": {"muster.dev/queue": name}}


async def census_of(core):
    return await OverviewCache(core.state).recent()


async def series(core):
    families = gauges(await census_of(core))
    return {(k.name, *k.labels.values()): k.value for each in families for k in each.samples}


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        (
            [*nodes(2, 4), pod("p", 1)],
            Tally(allocated=1, free=7, free_in_used_nodes=3, most_free_on_a_node=4),
        ),
        ([node("n", gpus=4, unschedulable=True), stranger("p", 1)], Tally(1, unavailable=3)),
        ([not_ready(node("n", gpus=4)), stranger("p", 1)], Tally(1, unavailable=3)),
        ([not_ready(sliced_node("n", 2), "Unknown")], Tally(unavailable=2)),
        ([tainted("node.kubernetes.io/unreachable", "NoExecute")], Tally(unavailable=1)),
        ([tainted("ToBeDeletedByClusterAutoscaler")], Tally(unavailable=1)),
        ([tainted("nvidia.com/gpu")], Tally(free=1, most_free_on_a_node=1)),
        ([out("2020-01-01T00:00:00Z/2999-01-01T00:00:00Z")], Tally(unavailable=1)),
        ([out("2998-01-01T00:00:00Z/2999-01-01T00:00:00Z")], Tally(free=1, most_free_on_a_node=1)),
        ([node("n", gpus=2), stranger("p", 5)], Tally(allocated=2)),
        ([node("n", gpus=0), pod("p", requests={"cpu": 1})], Tally()),
        (
            [
                node("n", gpus=0, resources={"amd.com/gpu": "2"}),
                pod("p", requests={"amd.com/gpu": 2}),
            ],
            Tally(allocated=2),
        ),
        ([node("n", gpus=10**15)], Tally(free=10**15, most_free_on_a_node=10**15)),
        (
            [node("n", gpus=2), *gang("g", [2, 2], settings={"mode": "NonStrict"})],
            Tally(held=2),
        ),
        (
            [SHARED, pod("p", requests=slice_of(4))],
            Tally(
                0.25, 0, 1.75, free_in_used_nodes=1, free_in_used_cards=0.75, most_free_on_a_node=1
            ),
        ),
        ([SHARED, pod("p", 1)], Tally(1, 0, 1, free_in_used_nodes=1, most_free_on_a_node=1)),
        ([SHARED, stranger("p", 1)], Tally(1, 0, 1, free_in_used_nodes=1, most_free_on_a_node=1)),
        ([SHARED, stranger("p", requests=slice_of(4))], Tally(unavailable=2)),
    ],
    ids=[
        "whole",
        "cordoned",
        "NotReady",
        "silent",
        "unreachable",
        "leaving",
        "dedicated",
        "in a window",
        "before a window",
        "overfilled",
        "no GPU",
        "another vendor",
        "absurd",
        "held",
        "slice",
        "whole on sliced",
        "unlocated card",
        "unlocated slice",
    ],
)
async def test_where_each_gpu_is_counted(objects, expected):
    assert (await census_of(Core(*objects))).gpus == expected


async def test_a_node_that_changes_only_its_condition_is_counted_again():
    core = Core(*nodes(1, 4))
    for status, free in (("Unknown", 0), ("True", 4)):
        core.patch("Node", "n1", {"status": {"conditions": [{"type": "Ready", "status": status}]}})
        assert (await census_of(core)).gpus.free == free


@pytest.mark.parametrize("seed", range(10))
async def test_a_taker_that_remembers_nodes_agrees_with_a_new_one_and_with_the_queues(seed):
    choose = random.Random(seed)
    core = Core(*nodes(3, 4), sliced_node("s1", 2), sliced_node("s2", 2), queue("a"), queue("b"))
    taker = OverviewCache(core.state)
    for step in range(25):
        if core.bound and choose.random() < 0.3:
            core.delete("Pod", choose.choice(sorted(core.bound)))
        else:
            requests = choose.choice([slice_of(3), slice_of(9), {"nvidia.com/gpu": 1 + step % 3}])
            core.add(pod(f"p{step}", requests=requests, **in_queue(choose.choice("ab"))))
        taker._good_until = 0
        overview = await taker.recent()
        assert overview.nodes == (await census_of(core)).nodes
        gpus = overview.gpus
        assert gpus.allocated + gpus.held + gpus.free + gpus.unavailable == pytest.approx(16)
        used = sum(each.used.get("nvidia.com/gpu", 0) for each in overview.queues) / 1e6
        assert gpus.allocated - 1e-3 <= used
        assert gpus.allocated + gpus.held <= used + 1e-3


async def test_a_parent_has_its_childrens_figures_and_comes_before_them():
    core = Core(node("n"), queue("z", limit=1), queue("a", parent="z"), queue("m", parent="gone"))
    core.add(pod("runs", 1, requests={"cpu": "500m"}, **in_queue("a")))
    core.add(pod("waits", 1, **in_queue("a")))
    core.wait(10)
    core.add(queued_job("job", "z"))
    overview = await census_of(core)
    shown = [(each.name, each.waiting, bool(each.problem)) for each in overview.queues]
    assert shown == [("default", 0, False), ("m", 0, True), ("z", 2, False), ("a", 1, False)]
    assert overview.queues[2].waiting_since == core.now - 10
    assert (await series(core))["muster_queue_used", "z", "cpu"] == 0.5
    listed = await lists.waiting(overview, core.state.views, lists.Wanted(queue="z"))
    assert [(k["id"], k["kind"]) for k in listed["rows"]] == [
        ("default/waits", "Pod"),
        ("default/job", "Job"),
    ]


async def test_neither_pods_nor_queues_can_add_series_without_end():
    many = {f"example.com/r{n}": 1 for n in range(20)}
    core = Core(node("n", resources=dict.fromkeys(many, "1")), queue("top", limit=many))
    before = (await series(core)).keys()
    assert sum(key[:2] == ("muster_queue_used", "top") for key in before) == MOST_RESOURCES
    core.add(pod("odd", requests=many), pod("lost", **in_queue("nowhere")))
    assert (await series(core)).keys() == before

    core.add(*(queue(f"q{n}", parent="top") for n in range(MOST_QUEUES)), queue("zone"))
    found = await series(core)
    named = {key[1] for key in found if key[0].startswith("muster_queue_")}
    assert (len(named), found["muster_queues_omitted",]) == (MOST_QUEUES, 3)
    assert {"top", "zone"} <= named


async def test_a_standby_reports_only_pending_pods_even_just_after_leading():
    core = Core(pod("p"))
    taker = OverviewCache(core.state)
    assert (await taker.recent()).reasons == {"Unschedulable": 1}
    core.state.apply(LeadershipLost(), core.now)
    [only] = gauges(await taker.recent())
    assert (only.name, only.samples[0].value) == ("muster_pending_pods", 1)


async def test_the_state_may_change_between_turns_and_askers_share_one_count(monkeypatch):
    monkeypatch.setattr("muster.runtime.pace._LONGEST_TURN_SECONDS", 0)
    monkeypatch.setattr("muster.runtime.pace._SHORTEST_TURN_SECONDS", 0)
    monkeypatch.setattr("muster.runtime.status.overview._LEAST_LIFE_SECONDS", 3600)
    core = Core(*nodes(200, 1), *(pod(f"p{n}", **in_queue("none")) for n in range(200)))
    taker, results, changes = OverviewCache(core.state), [], 0

    async def ask():
        results.append(await taker.recent())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(ask)
        tasks.start_soon(ask)
        while not results:
            changes += 1
            core.delete("Pod", f"p{200 - changes}")
            core.delete("Node", f"n{changes}")
            await anyio.lowlevel.checkpoint()
    assert changes > 10
    assert results[0] is results[1]
    assert 200 - changes <= len(results[0].waiters) < 200


async def test_the_oldest_are_found_among_thousands_and_no_message_spoils_the_answer():
    core = Core(pod("p"))
    overview = await census_of(core)
    [model] = overview.waiters
    cause = Cause(Reason.ERROR, "\ud800" + "x" * 10_000)
    ages = random.Random(1).sample(range(5000), 5000)
    waiters = [msgspec.structs.replace(model, since=overview.at - k, cause=cause) for k in ages]
    overview = msgspec.structs.replace(overview, waiters=waiters)
    listed = await lists.waiting(overview, core.state.views, lists.Wanted(limit=3))
    assert [round(row["seconds"]) for row in listed["rows"]] == [4999, 4998, 4997]
    assert (listed["matches"], listed["more"]) == (5000, True)
    assert len(msgspec.json.encode(listed)) < 4000


def mig(name, gib, **fields):
    attributes = {"type": "mig", "profile": f"{gib // 10}g.{gib}gb", "parentUUID": "GPU-0"}
    return claims.card(f"gpu-0-mig-{name}", memory=f"{gib}Gi", **attributes) | fields


def cut_on_demand():
    """A card that can be had whole, or in halves."""

    def using(*halves):
        counters = {each: {"value": "1"} for each in halves}
        return {"consumesCounters": [{"counterSet": "gpu-0", "counters": counters}]}

    whole = claims.card("gpu-0", uuid="GPU-0") | using("a", "b")
    found = claims.resource_slice("n", [whole, *(mig(each, 40, **using(each)) for each in "ab")])
    counters = whole["consumesCounters"][0]["counters"]
    found["spec"]["sharedCounters"] = [{"name": "gpu-0", "counters": counters}]
    return found


TWO_CARDS = claims.resource_slice("n", claims.cards(2))
TAINTED = {"taints": [{"key": "example.com/hot", "effect": "NoSchedule"}]}
PART = claims.claim_template("part", claims.wanted(of="mig.nvidia.com"))
ONE, IN_PART = (pod("p", **claims.from_template(name)) for name in ("one", "part"))
HALF_USED = Tally(1, free=1, free_in_used_nodes=1, most_free_on_a_node=1)


@pytest.mark.parametrize(
    ("objects", "expected", "uses"),
    [
        ([TWO_CARDS, ONE], HALF_USED, [["default/p"], []]),
        (
            [TWO_CARDS, claims.allocated(claims.claim("theirs"), "n", "gpu-1")],
            HALF_USED,
            [[], ["claim default/theirs"]],
        ),
        (
            [TWO_CARDS, claims.claim("c"), *(pod(name, **claims.sharing("c")) for name in "ab")],
            HALF_USED,
            [["default/a, default/b"], []],
        ),
        (
            [
                TWO_CARDS,
                *gang("g", [0, 0], settings={"mode": "NonStrict"}, **claims.from_template("two")),
            ],
            Tally(held=2),
            [["default/g-0"]] * 2,
        ),
        (
            [claims.resource_slice("n", [claims.card("gpu-0") | TAINTED])],
            Tally(unavailable=1),
            [[]],
        ),
        (
            [claims.resource_slice("n", [mig("a", 20), mig("b", 20)]), PART, IN_PART],
            Tally(0.25, 0, 0.25, 0.5, free_in_used_cards=0.25),
            [["default/p (2g.20gb)"]],
        ),
        ([cut_on_demand()], Tally(free=1, most_free_on_a_node=1), [[]]),
        ([cut_on_demand(), ONE], Tally(1), [["default/p"]]),
        (
            [cut_on_demand(), PART, IN_PART],
            Tally(0.5, 0, 0.5, free_in_used_cards=0.5),
            [["default/p (4g.40gb)"]],
        ),
    ],
    ids=["own", "theirs", "shared", "held", "tainted", "static MIG", "uncut", "whole", "cut"],
)
async def test_where_each_claimable_gpu_is_counted(objects, expected, uses):
    core = claims.Claiming(node("n", gpus=0), *objects)
    assert (await census_of(core)).gpus == expected
    shown = views.node(core.state.views, core.state.views.row("n"))
    assert [each["uses"] for each in shown["claimable"]] == uses
    assert core.used() == (expected.allocated + expected.held if core.all_of("Pod") else 0)


async def test_a_claim_with_no_pod_shows_though_its_node_has_not_changed():
    core = claims.Claiming(node("n", gpus=0), TWO_CARDS)
    taker = OverviewCache(core.state)
    assert (await taker.recent()).gpus.free == 2
    core.add(claims.allocated(claims.claim("theirs"), "n", "gpu-1"))
    taker._good_until = 0
    assert (await taker.recent()).gpus == HALF_USED
