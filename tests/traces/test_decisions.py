"""A cycle's record says why, with the figures that decided, and watching changes nothing."""

import itertools
import math
import random

import msgspec
import numpy as np
import pytest

from muster.framework import Depends, Plugin, Scope, register_plugin_builder
from muster.framework.snapshot import Nodes
from muster.model.decisions import MOST_CHOICES, MOST_VICTIMS
from muster.runtime.traces import detail
from muster.runtime.traces.record import CycleRecord
from tests.support.manifests import gang, node, nodes, owned_by, pod, queue, sliced_node
from tests.support.sharing import HIGH, arrive, foreign, members, on, several, work
from tests.traces.traced import Traced

_names = (f"traced-{number}" for number in itertools.count())

TAINT = [{"key": "repair", "effect": "NoSchedule"}]
ROW = Depends(Scope.ROW, ())


def plugin(add):
    """The name of a plugin that only calls `add(framework)`, and a config that adds it."""
    name = next(_names)
    builder = type("Adding", (Plugin,), {"on_plugin_init": lambda _, framework: add(framework)})
    register_plugin_builder(name, builder)
    return name, {"plugins": {name: {}}}


def racks(**sizes):
    return [
        node(f"{rack}{number}", gpus=1, labels={"rack": rack})
        for rack, size in sizes.items()
        for number in range(size)
    ]


def choices(core, name):
    return core.last(name).decision.choices


def test_a_pod_is_told_its_filters_and_its_score_beside_the_runner_up():
    cluster = [*nodes(3, 8), node("cpu", gpus=0), node("broken", gpus=8, taints=TAINT)]
    core = Traced(*cluster, foreign("other", "n2", 4), pod("p", 4))
    [choice] = choices(core, "p")
    contest = choice.among_nodes
    assert (choice.node, choice.basis) == (core.bound["p"], "score") == ("n2", "score")
    assert (contest.total, contest.left, contest.runner_up) == (5, 3, "n1")
    assert contest.removed == {"resources": 1, "taints": 1}
    won, lost = contest.scores["packing"]
    assert won > lost
    assert f"packing {won:.6g} / {lost:.6g}" in core.lines("p")[-1]


@pytest.mark.parametrize("size", [5, 30])
@pytest.mark.parametrize("seed", range(2))
def test_figures_that_unwatched_cycles_cached_agree_with_an_uncached_evaluation(size, seed):
    rng = random.Random(seed)
    cluster = [node(f"n{n}", gpus=8, taints=TAINT * (n % 4 == 3)) for n in range(size)]
    expected = []

    class Oracle(Plugin):
        def on_cycle_start(self, framework):
            expected.append(uncached(framework) if core.detailed else None)

    register_plugin_builder(name := next(_names), Oracle)
    core = Traced(*cluster, detailed=False, config={"plugins": {name: {}}})
    for number in range(size * 3):
        if rng.random() < 0.2 and core.bound:
            core.delete("Pod", rng.choice(sorted(core.bound)))
        if rng.random() < 0.1:
            core.add(node(f"new{number}", gpus=4))
        if rng.random() < 0.05 and (empty := {*names(core)} - {*core.bound.values()}):
            core.delete("Node", min(empty))
        manifest, core.detailed = pod(f"p{number}", rng.choice([2, 2, 4])), number % 5 == 4
        core.add(manifest)
        if f"p{number}" not in core.bound:
            core.delete("Pod", f"p{number}")
        core.detailed, detailed = False, core.detailed
        if not detailed:
            continue
        removed, scores = expected[-1]
        choice = choices(core, f"p{number}")[0]
        assert choice.among_nodes.removed == removed
        assert choice.node == core.bound.get(f"p{number}", "")
        if scores:
            ranked = sorted(scores.values(), key=lambda each: -sum(each.values()))[:2]
            assert ranked[0] == scores[choice.node]
            assert choice.among_nodes.scores == {k: tuple(s[k] for s in ranked) for k in ranked[0]}
            assert scores.get(choice.among_nodes.runner_up, ranked[0]) == ranked[-1]


def names(core):
    return [name for kind, name in core.objects if kind == "Node"]


def uncached(framework):
    """Each filter's count and each node's scores, by calling the hooks themselves."""
    context, hooks = framework.context, framework._node_hooks
    [member], snapshot = context.demands[0].pods, context.snapshot
    removed, rows = {}, snapshot.nodes.rows
    for hook in (each for each in hooks.predicates if each.depends(member)):
        refused = np.zeros(len(rows), np.bool_)
        for mask in hook.fn(member, Nodes(snapshot, rows)).values():
            refused |= mask
        if refused.any():
            removed[hook.plugin], rows = int(refused.sum()), rows[~refused]
    scorers = [each for each in hooks.scorers if each.depends(member)]
    return removed, {
        snapshot.row(at).node.name: {
            each.plugin: each.fn(member, Nodes(snapshot, np.array([at])))[0] for each in scorers
        }
        for at in rows.tolist()
    }


def test_each_member_is_shown_with_those_before_it_placed():
    core = Traced(*nodes(12, 8), *gang("g", [8] * 12))
    shown = choices(core, "g")
    assert [each.node for each in shown] == [f"n{n + 1}" for n in range(MOST_CHOICES)]
    assert all(each.node == core.bound[each.pod] for each in shown)
    assert [each.among_nodes.removed.get("resources", 0) for each in shown] == [*range(8)]
    assert [(each.basis, each.among_nodes.tied) for each in shown[:2]] == [("tie", 11), ("tie", 10)]
    assert core.lines("g")[-1] == "and 4 more placed by allocate"


def test_every_shape_is_shown_before_a_second_member_of_any():
    core = Traced(*nodes(12, 8), *gang("g", [8] * 10 + [1]))
    assert sorted(each.alike for each in choices(core, "g")) == [1, *[10] * 7]


def test_a_card_is_scored_beside_the_next_and_another_queues_card_is_counted_out():
    core = Traced(sliced_node("s", 4), queue("a"), queue("b"))
    core.add_in_turn(work("theirs", "b", gb=8), work("full", "a", gb=16), work("half", "a", gb=8))
    core.add(work("p", "a", gb=8))
    [choice] = choices(core, "p")
    cards = choice.among_cards
    assert (
        (choice.basis, *choice.cards) == ("only", core.cards("p")) == ("only", core.cards("half"))
    )
    assert (cards.total, cards.removed) == (4, {"room": 1, "cards": 1})
    assert cards.runner_up not in map(core.cards, core.bound)
    assert cards.scores["packing"][0] > cards.scores["packing"][1]


@pytest.mark.parametrize(
    ("manifests", "bases", "words"),
    [
        ([*nodes(2, 8), *gang("g", [4, 3, 3, 2, 2, 2])], {"search"}, "found by the search"),
        (
            [*racks(x=3, y=2), *gang("g", [1, 1], settings={"required-topology": "rack"})],
            {"topology"},
            "within the nodes chosen for its gang, in rack y",
        ),
        ([*nodes(1, 8), *gang("g", [1, 1])], {"only"}, "the only node that fits"),
    ],
)
def test_a_place_that_no_score_settled_says_so(manifests, bases, words):
    core = Traced(*manifests)
    assert {each.pod: each.node for each in choices(core, "g")} == core.bound
    assert {each.basis for each in choices(core, "g")} == bases
    assert all(each.among_nodes.left for each in choices(core, "g"))
    assert words in "\n".join(core.lines("g"))


def test_a_member_that_swapped_places_for_its_rank_names_whose_figures_it_has():
    ranked = gang("g", [1] * 3, settings={"required-topology": "rack"})
    for rank, each in zip("321", ranked, strict=True):
        each["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"] = rank
    core = Traced(*racks(x=3), *ranked)
    assert {each.pod: each.node for each in choices(core, "g")} == core.bound
    swaps = {each.pod: each.scored_for for each in choices(core, "g")}
    assert swaps == {"g-2": "g-0", "g-1": "", "g-0": "g-2"}


def test_a_reservation_is_not_by_score():
    core = Traced(*nodes(4, 8), *(work(f"f{n}", "default", **on(f"n{n}")) for n in range(1, 5)))
    arrive(core, pod("big", 8))
    held = [each for each in core.tracer.recent("default/big") if each.outcome == "held"]
    assert held[0].decision.action == "reserve"
    assert [each.basis for each in held[0].decision.choices] == ["none", "reservation"]
    core.delete("Pod", f"f{held[0].decision.choices[1].node[1]}")
    assert core.lines("big")[-1] == "It takes room that was reserved or held for it."


@pytest.mark.parametrize("size", [3, 20])
@pytest.mark.parametrize("detailed", [True, False])
def test_a_refusal_counts_the_nodes_by_filter_even_unwatched(size, detailed):
    cluster = [*nodes(2, 8), node("broken", gpus=8, taints=TAINT)]
    core = Traced(*cluster, *gang("g", [8] * size), detailed=detailed)
    [choice] = choices(core, "g")
    assert (choice.basis, choice.alike) == ("none", size)
    assert choice.among_nodes.removed == {"resources": 2, "taints": 1}


def test_a_refusal_has_counts_for_each_shape():
    driver = gang("g", [0], quorum=3, first=2, nodeSelector={"kubernetes.io/hostname": "n1"})
    core = Traced(*nodes(2, 8), *gang("g", [16, 16], quorum=3), *driver)
    assert core.lines("g")[2:] == [
        "g-0 (1 of 2 alike) found no free node",
        "  nodes: 0 of 2 left; removed by resources 2",
        "g-2 had room by itself",
        "  nodes: 1 of 2 left; removed by nodeaffinity 1",
    ]


@pytest.mark.parametrize("depends", [None, lambda _: ROW], ids=["undeclared", "declared"])
def test_a_plugin_with_side_effects_is_called_the_same_and_its_own_answers_are_shown(depends):
    def run(detailed):
        calls, rng = [], random.Random(1)

        def score(pod, row):
            calls.append((pod.name, row.node.name, rng.random() * 1000))
            return calls[-1][2]

        def refuse(pod, row):
            calls.append((pod.name, row.node.name, None))
            return "not n3" if row.node.name == "n3" else None

        def add(framework):
            framework.add_predicate_fn(refuse, depends)
            framework.add_node_order_fn(score, depends)

        name, config = plugin(add)
        core = Traced(*nodes(12, 8), config=config, detailed=detailed)
        core.add_in_turn(*gang("g", [4, 4, 2]), *(pod(f"p{n}", 2) for n in range(5)))
        return name, core, calls

    (name, core, calls), (_, unwatched, its_calls) = run(True), run(False)
    assert (core.bound, calls) == (unwatched.bound, its_calls)
    [choice] = choices(core, "p4")
    latest = {node: score for _, node, score in calls if score}
    contest = choice.among_nodes
    assert contest.scores[name] == (latest[core.bound["p4"]], latest[contest.runner_up])
    assert contest.removed[name] == 1


@pytest.mark.parametrize("score", [math.inf, -math.inf, math.nan])
def test_a_score_that_json_cannot_hold_still_reaches_the_reader(score):
    name, config = plugin(lambda framework: framework.add_node_order_fn(lambda *_: score))
    core = Traced(*nodes(2, 8), pod("p", 1), config=config)
    record = msgspec.json.decode(msgspec.json.encode(core.last("p")), type=CycleRecord)
    assert record.decision.choices[0].node == core.bound["p"]
    assert abs(record.decision.choices[0].among_nodes.scores[name][0]) == 1e300


def test_a_plugin_that_raises_leaves_the_turn_and_no_places():
    name, config = plugin(lambda framework: framework.add_node_order_fn(lambda *_: 1 / 0))
    record = Traced(*nodes(2, 8), pod("p", 1), config=config).last("p")
    assert (record.outcome, record.decision.choices) == ("error", ())
    assert name in record.message
    assert record.decision.turn.queue == "default"


def rivals(core, name):
    turn = core.tracer.recent(f"default/{name}")[0].decision.turn
    return [(each.gang, each.by, *each.figures) for each in turn.rivals]


def test_within_a_queue_the_turn_names_priority_age_and_arrival():
    core = Traced(*nodes(1, 8))
    core.add(pod("old", 1), run=False)
    core.now += 30
    core.add(pod("young", 1), pod("last", 1), pod("urgent", 1, priority=HIGH))
    assert rivals(core, "urgent") == [("default/old", "priority", HIGH, 0)]
    assert rivals(core, "old") == [("default/young", "age", 30, 0)]
    assert rivals(core, "young") == [("default/last", "arrival")]
    assert core.lines("last")[1] == "  no other gang was ready to be tried"


def test_between_queues_the_turn_names_the_guarantee_and_then_the_shares():
    queues = queue("a", guarantee=1), queue("b"), queue("c")
    core = Traced(*nodes(1, 8), *queues, work("running", "c", 4))
    arrive(core, work("c1", "c"), work("b1", "b"), work("a1", "a"))
    assert rivals(core, "a1") == [("default/b1", "guarantee")]
    [(gang, by, ours, theirs)] = rivals(core, "b1")
    assert (gang, by, ours) == ("default/c1", "fairshare", 0)
    assert theirs == pytest.approx(0.25, abs=0.01)  # Half of the GPUs now, and next to none lately.
    assert [core.last(name).decision.turn.guaranteed for name in ("a1", "b1")] == [True, False]


def test_the_turn_names_a_repair_a_wake_up_and_an_admins_move():
    core = Traced(*nodes(1, 2), queue("a"), *members("g", "a", 2), work("waits", "a"))
    core.delete("Pod", "g-1", run=False)
    core.add(members("g", "a", 2)[1], work("new", "a", priority=HIGH, preemptionPolicy="Never"))
    turn = core.last("g").decision.turn
    assert (turn.urgency, turn.rivals[0].by) == ("repair", "urgency")
    front = {"namespace": "default", "name": "waits"}
    core.patch("Queue", "a", {"spec": {"front": front}}, run=False)
    core.delete("Pod", "g-0", "g-1")
    turn = core.last("waits").decision.turn
    assert (turn.trigger, turn.rivals[0].by) == ("retry", "front")
    assert "moved to the front by an admin" in core.lines("waits")[0]
    core.add(work("last", "a"))
    core.delete("Pod", "new")
    assert [each.decision.turn.trigger for each in core.tracer.recent("default/last")] == [
        "new",
        "hint",
    ]


@pytest.mark.parametrize("detailed", [True, False])
@pytest.mark.parametrize(
    ("taker", "figures"),
    [
        (work("new", "b", 2, priority=HIGH), "Priority (its priority 0 is below 10)"),
        (
            work("new", "a", 2),
            "Guarantee (queue b uses 2 nvidia.com/gpu of a guarantee of 1; queue a uses 0 "
            "nvidia.com/gpu of a guarantee of 2, and asks for 2 nvidia.com/gpu)",
        ),
    ],
)
def test_a_victim_and_its_evictor_each_say_why_and_name_the_others_trace(taker, figures, detailed):
    queues = queue("a", guarantee=2), queue("b", guarantee=1)
    core = Traced(*nodes(1, 2), *queues, *members("old", "b", 2), detailed=detailed)
    bound_by = core.last("old").trace_id
    core.restart()
    arrive(core, taker)
    cycle, [eviction] = core.last("new"), core.tracer.recent("default/old")
    assert core.lines("new")[2:] == [
        "new found no free node",
        "  nodes: 0 of 1 left; removed by resources 1",
        "new on n1: where the victims cost least, not by score",
        f"victim default/old of queue b, 2 pods on n1: {figures}",
    ]
    assert cycle.decision.victims[0].trace_id == eviction.trace_id == bound_by
    by = f"for default/new by queue {cycle.decision.turn.queue}"
    assert core.lines("old") == [
        f"evicted {by}, 2 pods on n1: {figures}. See trace {cycle.trace_id}."
    ]


def test_many_victims_are_counted_and_each_still_has_its_own_record():
    core = Traced(*nodes(1, 20), queue("a"), *several("v", "a", 20))
    arrive(core, work("new", "a", 20, priority=HIGH))
    assert len(core.last("new").decision.victims) == MOST_VICTIMS
    assert core.lines("new")[-1] == "and 4 more victims"
    assert all("priority 0 is below 10" in core.lines(f"v{n}")[0] for n in range(20))


def test_a_victim_whose_record_names_no_trace_gets_a_new_one():
    record = {"muster.dev/placement": '{"plan": "mine", "epoch": 0, "at": 0, "v": 1}'}
    core = Traced(*nodes(1, 1), pod("old", 1, nodeName="n1", annotations=record))
    arrive(core, pod("new", 1, priority=HIGH))
    assert core.last("new").decision.victims[0].trace_id == ""
    assert int(core.last("old").trace_id, 16)


def test_each_gang_of_a_group_finds_the_groups_cycle():
    group = {"gang-group": "a,b"}
    core = Traced(*nodes(1, 8), *(p for g in "ab" for p in gang(g, [1, 1], settings=group)))
    assert core.last("a") == core.last("b")
    assert (core.last("b").outcome, core.last("b").members) == ("bound", 4)
    assert core.lines("b")[0] == "gang group: default/a, default/b"
    assert core.last("b").decision.turn.rivals == ()


def test_an_owners_name_is_given_by_its_kind_and_cut():
    core = Traced(*nodes(1, 8), pod("p", metadata=owned_by("StatefulSet", "s" * 999, "id")))
    owner = {key: text for key, text in core.last("p").k8s.items() if "pod" not in key}
    assert owner == {"k8s.statefulset.name": "s" * 253, "k8s.statefulset.uid": "id"}


def test_in_a_burst_plain_pods_lose_their_detail_first_and_get_it_back(monkeypatch):
    monkeypatch.setattr(detail, "MOST_AT_ONCE", 138)
    core = Traced(*nodes(1, 8), *(pod(f"p{n}") for n in range(6)), detailed=None)
    core.add(*gang("g", [1, 1]), pod("huge", 99))
    arrive(core, pod("later"), after=1)
    names = [*(f"p{n}" for n in range(6)), "g", "huge", "later"]
    undetailed = [name for name in names if not core.last(name).decision]
    assert undetailed == ["p3", "p4", "p5"]


def test_a_backlogs_periodic_retries_leave_the_detail_to_new_work():
    backlog = [each for n in range(10) for each in gang(f"g{n}", [99] * 8)]
    core = Traced(*nodes(1, 8), *backlog, detailed=None)
    core.wait(15)
    for _ in range(4):
        assert core.missed_wake_ups() == []
    core.add(pod("new"))
    assert core.last("new").decision.choices[0].basis == "only"


def test_a_cycle_without_the_detail_gives_no_basis_that_it_does_not_know():
    three = gang("g", [1, 1, 1], settings={"mode": "NonStrict"})
    core = Traced(*nodes(1, 2), *three, detailed=False)
    assert [each.basis for each in core.last("g").decision.choices] == ["none"]
    assert core.lines("g")[-1] == "and 2 more placed by allocate"
