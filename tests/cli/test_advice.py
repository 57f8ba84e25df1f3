"""What `muster explain` finds on a copy of a cluster: changes, the queue position, the start."""

import itertools
import random
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
from msgspec import structs

from muster.cli.explain.planning import plan
from muster.cli.explain.report import Explanation, Phase
from muster.cli.explain.target import Target
from muster.framework.config import Config
from muster.simulator import simulation
from muster.simulator.advice.position import place_of
from muster.simulator.advice.search import suggest
from muster.simulator.rehearsal import OutOfTimeError, Rehearsal
from tests.support import claims
from tests.support.advice import GPU, carried_out, copy_of, outcome, suggestions
from tests.support.gangs import priority_class
from tests.support.manifests import gang, member_of, node, nodes, pod, queue, slice_of, sliced_node
from tests.support.operators import IN_ORDER, job_set, role
from tests.support.owned import jobs_of

SEEDS = 40
TAINT = {"key": "team", "value": "vision", "effect": "NoSchedule"}
TEAM = {"queue": "team"}
ONE_BLOCK = {"subgroup-size": "2", "subgroup-topology": "rack"}
RACK = {"required-topology": "rack"}


def spoilt(manifest, **spec):
    return manifest | {"spec": spec}


def in_rack(name, rack):
    return node(name, gpus=2, labels={"rack": rack})


@pytest.mark.parametrize(
    ("manifests", "expected"),
    [
        (
            [*nodes(1, 8), queue("team", limit=1), *gang("train", [1, 1], settings=TEAM)],
            [
                "Raise the limit of the Queue team from 1 to 2 nvidia.com/gpu",
                "Lower its quorum from 2 to 1, if it can work with so few",
            ],
        ),
        (
            [*nodes(2, 2), pod("a", 1, nodeName="n1"), pod("b", 1, nodeName="n2"), pod("train", 2)],
            ["Free or add 1 more nvidia.com/gpu on n1", "Add 1 node like n1 (2 GPUs)"],
        ),
        (
            [*nodes(1, 8), pod("train", 16)],
            ["Free or add 8 more nvidia.com/gpu on n1", "Add 1 node with 16 nvidia.com/gpu"],
        ),
        (
            [spoilt(node("n1"), taints=[TAINT]), pod("train", 1)],
            ["Tolerate the taint team=vision:NoSchedule", "Add 1 node with 1 nvidia.com/gpu"],
        ),
        (
            [*nodes(1, 1), pod("train", 1, **member_of("volcano", "g"))],
            ["Create the volcano PodGroup g, for example with minMember: 1"],
        ),
        (
            [sliced_node("n1"), *gang("train", [0, 0], requests=slice_of(10))],
            [
                "Add 1 node like n1 (1 GPU)",
                "Lower its quorum from 2 to 1, if it can work with so few",
            ],
        ),
        (
            [*nodes(1, 2), queue("team", limit=2), *gang("train", [2], quorum=2, settings=TEAM)],
            [
                "Lower its quorum from 2 to 1, if it can work with so few",
                "Create 1 more member like train-0 + Raise the limit of the Queue team from 2 to 4 "
                "nvidia.com/gpu + Add 1 node like n1 (2 GPUs)",
            ],
        ),
        (
            [
                *(in_rack(name, name[0]) for name in ("x1", "y1", "y2")),
                *gang("train", [2, 2, 2], settings=RACK),
            ],
            [
                "Make its required topology, rack, a preferred one",
                "Free or add 2 more nvidia.com/gpu on y1",
                "Add 1 node like y1 (2 GPUs)",
                "Lower its quorum from 3 to 2, if it can work with so few",
            ],
        ),
        (
            [*nodes(5, 2), *gang("train", [2] * 8, settings={"subgroup-size": "2"})],
            [
                "Free or add 2 more nvidia.com/gpu on each of n1, n2, n3",
                "Add 3 nodes like n1 (2 GPUs each)",
                "Lower its quorum from 8 to 4, if it can work with so few",
            ],
        ),
        (
            [in_rack("x1", "x"), in_rack("y1", "y"), *gang("train", [2, 2], settings=ONE_BLOCK)],
            [
                "Drop the rule that keeps each of its blocks in one rack",
                "Add 1 node like x1 (2 GPUs)",
            ],
        ),
        ([*nodes(1, 1), pod("train", 1, annotations={"muster.dev/max-runtime": "soon"})], []),
    ],
    ids=[
        "limit",
        "fragments",
        "huge",
        "taint",
        "group",
        "slices",
        "three",
        "rack",
        "blocks",
        "block",
        "invalid",
    ],
)
def test_the_smallest_changes(manifests, expected):
    found = [" + ".join(change.text for change in each.changes) for each in suggestions(manifests)]
    assert found == expected


CLAIMABLE = [*claims.device_nodes(1, 2, cpu="4"), *claims.nvidia_classes()]
CLAIMING = claims.from_template("gpus")


@pytest.mark.parametrize(
    ("wanted", "manifests", "expected"),
    [
        (
            claims.wanted(2),
            [queue("team", limit=1), *gang("train", [0], settings=TEAM, **CLAIMING)],
            ["Raise the limit of the Queue team from 1 to 2 nvidia.com/gpu"],
        ),
        (
            claims.wanted(2),
            gang("train", [0] * 3, **CLAIMING),
            [
                "Add 2 nodes like n1 (2 GPUs each)",
                "Lower its quorum from 3 to 1, if it can work with so few",
            ],
        ),
        (
            claims.wanted(),
            [pod("train", requests={"cpu": 6}, **CLAIMING)],
            ["Free or add 2 more cpu on n1"],
        ),
        (
            claims.wanted(),
            gang("train", [0], quorum=2, **CLAIMING),
            [
                "Create 1 more member like train-0",
                "Lower its quorum from 2 to 1, if it can work with so few",
            ],
        ),
        (claims.wanted(3), [pod("train", **CLAIMING)], []),
        (claims.wanted(1, claims.having("productName", "B200")), [pod("train", **CLAIMING)], []),
    ],
    ids=["limit", "nodes", "cpu", "member", "huge", "selector"],
)
def test_changes_for_pods_with_claims(wanted, manifests, expected):
    found = suggestions([*CLAIMABLE, claims.claim_template("gpus", wanted), *manifests])
    assert [" + ".join(change.text for change in each.changes) for each in found] == expected


def staged(**options):
    """A driver that fits, and then workers that ask for 2 GPUs each."""
    workers = role("workers", 3, pod("", 2, **options.pop("workers", {})))
    job = job_set("train", role("driver", 1, pod("")), workers, **IN_ORDER, **options)
    return [job, *jobs_of(job, "driver")]


@pytest.mark.parametrize(
    ("manifests", "expected"),
    [
        (
            [*nodes(2, 2), *staged()],
            ["Free or add 2 more nvidia.com/gpu on n1", "Add 1 node like n1 (2 GPUs)"],
        ),
        (
            [*nodes(2, 2), *staged(annotations={"muster.dev/min-member": "4"})],
            [
                "Free or add 2 more nvidia.com/gpu on n1",
                "Add 1 node like n1 (2 GPUs)",
                "Lower its quorum from 4 to 3, if it can work with so few",
            ],
        ),
        (
            [*nodes(1, 8), queue("team", limit=4), *staged(labels={"muster.dev/queue": "team"})],
            ["Raise the limit of the Queue team from 4 to 6 nvidia.com/gpu"],
        ),
        (
            [*nodes(1, 8), *staged(workers={"nodeSelector": {"pool": "b"}})],
            [
                "Resubmit it without pool in its nodeSelector",
                "Add 3 nodes with 2 nvidia.com/gpu, labelled pool=b",
            ],
        ),
        (
            [
                *(in_rack(name, name[0]) for name in ("x1", "y1", "y2")),
                *staged(annotations={"muster.dev/required-topology": "rack"}),
            ],
            [
                "Make its required topology, rack, a preferred one",
                "Free or add 2 more nvidia.com/gpu on y1",
                "Add 1 node like y1 (2 GPUs)",
            ],
        ),
    ],
    ids=["room", "stated", "limit", "selector", "rack"],
)
def test_changes_for_a_gang_from_an_owner_cover_its_later_stages(manifests, expected):
    found = suggest(*copy_of(manifests, Config().with_gangs_from_owners()))
    assert [" + ".join(change.text for change in each.changes) for each in found] == expected


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([node("n2", gpus=2), pod("a", 2, nodeName="n2")], "Free or add 2 more {} on n2"),
        ([], "Add 2 more {} on n1"),
    ],
    ids=["elsewhere", "nowhere"],
)
def test_the_room_of_a_gangs_own_survivor_is_never_to_be_freed(others, expected):
    survivor, replacement = gang("train", [2, 2])
    survivor["spec"]["nodeName"] = "n1"
    first, *_ = suggestions([node("n1", gpus=2), *others, survivor, replacement])
    assert [change.text for change in first.changes] == [expected.format(GPU)]


@pytest.mark.parametrize(("gb", "helps"), [(4, True), (16, False)])
def test_sharing_is_suggested_where_another_queues_slice_locks_a_card_with_room(gb, helps):
    small = pod("small", requests=slice_of(2), annotations={"muster.dev/queue": "other"})
    found = suggestions(
        [sliced_node("n1"), queue("other", guarantee=1), small, pod("train", requests=slice_of(gb))]
    )
    actions = [change.action for each in found for change in each.changes]
    assert actions == (["AddNodes", "ShareAcrossQueues"] if helps else ["AddNodes"])


def test_those_ahead_take_new_nodes_first_and_a_priority_passes_them():
    manifests = [*nodes(1, 1), pod("old", 1, nodeName="n1"), pod("a", 1), pod("b", 1)]
    manifests += [pod("train", 1), priority_class("high", 10), priority_class("top", 20)]
    more, sooner = suggestions(manifests)
    assert more.changes[0].text == "Add 3 nodes like n1 (1 GPU each)"
    assert (sooner.changes[0].objects, [each.name for each in sooner.evicts]) == (
        ("high",),
        ["old"],
    )


def test_a_resubmitted_gang_is_planned_from_the_back_of_the_line():
    rival = gang("rival", [1, 1], nodeSelector={"pool": "a"})
    train = gang("train", [1, 1], nodeSelector={"pool": "b"})
    found = suggestions([node("n1", gpus=2, labels={"pool": "a"}), *train, *rival])
    assert [change.action for each in found for change in each.changes] == ["AddNodes"]


@pytest.mark.parametrize(
    "manifests",
    [
        [pod("train", 1, annotations={"muster.dev/queue": "Team_A"})],
        [pod("train", 1, **member_of("volcano", "My_Group"))],
    ],
)
def test_no_object_is_suggested_whose_name_would_be_refused(manifests):
    assert suggestions([*nodes(1, 1), *manifests]) == []


def test_the_start_follows_from_declared_run_times_and_the_queue():
    def lasting(name, runtime, **spec):
        return pod(name, 1, annotations={"muster.dev/max-runtime": runtime}, **spec)

    manifests = [*nodes(1, 1), lasting("old", "1h", nodeName="n1"), lasting("a", "30m")]
    cluster, goal = copy_of([*manifests, pod("train", 1), pod("z", 1)])
    rehearsal = Rehearsal(cluster, timed=True)
    key = next(each.gang_key for each in cluster.pods if each.uid in goal.uids)
    place = place_of(rehearsal.state.views, key, has_pods=True)
    assert structs.astuple(place) == ("default", 2, 3, ["default/a"])
    assert rehearsal.play_until(lambda: rehearsal.has_met(goal))
    assert rehearsal.elapsed == 5400

    cluster, goal = copy_of([*manifests, pod("endless", 1), pod("train", 1)])
    rehearsal = Rehearsal(cluster, timed=True)
    assert not rehearsal.play_until(lambda: rehearsal.has_met(goal))


def test_planning_stops_when_time_is_up():
    """Wherever it stops, the caller is told, and what was suggested before is enough."""
    cluster, goal = copy_of([*gang("train", [1] * 3), *gang("waits", [1] * 3)])
    counts = set()
    for steps in range(0, 60, 2):
        clock = partial(next, itertools.count(steps, -1))
        with suppress(OutOfTimeError):
            for each in suggest(structs.replace(cluster, seconds_left=clock), goal):
                counts.add(each.changes[0].values["count"])
            assert clock() >= 0
    assert (min(counts), max(counts)) == ("3", "6")


def test_the_start_is_worked_out_in_all_the_time_that_is_left():
    ends = (pod(f"r{n}", 1, annotations={"muster.dev/max-runtime": "1h"}) for n in range(30))
    cluster, _ = copy_of([*nodes(1, 1), *ends, pod("train", 1, priority=-1)])
    target = Target("Pod", "default", "train", [e for e in cluster.pods if e.name == "train"])

    def explained(steps):
        """With a clock on which each look takes a second. Also gives how many were left."""
        clock = partial(next, itertools.count(steps, -1))
        answer = Explanation("Pod", "default", "train", Phase.WAITING)
        plan(answer, target, [], structs.replace(cluster, seconds_left=clock), None)
        return answer, clock()

    needed = 100_000 - explained(100_000)[1]
    (in_time, _), (late, _) = explained(needed), explained(needed - 20)
    assert in_time.expected_start.in_seconds == 30 * 3600
    assert late.expected_start is None
    assert "There was no time to work out when it will start. The wait is at" in late.notes[-1]


def world(seed):
    rng = random.Random(seed)
    manifests = [priority_class("high", 10), queue("other")]
    for number in range(rng.randint(1, 4)):
        labels = {"pool": rng.choice("ab"), "rack": rng.choice("xy")}
        each = node(f"n{number}", gpus=(gpus := rng.choice([2, 4])), labels=labels)
        spec = rng.choice([{}, {}, {}, {"taints": [TAINT]}, {"unschedulable": True}])
        manifests.append(spoilt(each, **spec))
        if used := rng.randint(0, gpus):
            mine = {"muster.dev/queue": rng.choice(["team", "other"])}
            manifests.append(pod(f"old-{number}", used, nodeName=f"n{number}", annotations=mine))
    bounds = rng.choice([{}, {}, {"limit": rng.randint(0, 6)}, {"guarantee": 2}, None])
    manifests += [] if bounds is None else [queue("team", **bounds)]
    for number in range(rng.randint(0, 2)):
        settings = {"queue": rng.choice(["team", "other"])}
        manifests += gang(f"rival{number}", [2] * rng.randint(1, 2), settings=settings)
    size = rng.randint(1, 4)
    return manifests + gang(
        "train",
        [rng.choice([1, 2, 2, 4, 6])] * size,
        quorum=size + (rng.random() < 0.2),
        settings=TEAM | rng.choice([{}, {}, {}, {"preemptible": "false"}, RACK]),
        **rng.choice(
            [{}, {}, {"nodeSelector": {"pool": "b"}}, {"schedulingGates": [{"name": "a"}]}]
        ),
    )


def one_step_less(change):
    """None for a change that has no amount, or is at its least."""
    values = dict(change.values)
    match change.action:
        case "AddNodes" | "AddMembers":
            values["count"] = str(int(values["count"]) - 1)
        case "RaiseLimit" | "RaiseGuarantee":
            values[GPU] = str(int(values[GPU]) - 1)
        case "LowerQuorum":
            values["minMember"] = str(int(values["minMember"]) + 1)
        case "Uncordon":
            return structs.replace(change, objects=change.objects[:-1])
        case _:
            return None
    return structs.replace(change, values=values)


def test_a_suggestion_carried_out_on_the_manifests_starts_the_gang_and_no_less_does(monkeypatch):
    monkeypatch.setattr(simulation, "_QUIET_SECONDS", 60)  # Only a start at once counts.
    seen, waiting, helped = Counter(), 0, 0
    for seed in range(SEEDS):
        manifests = world(seed)
        found = suggestions(manifests)
        if outcome(manifests)[0]:
            assert [each.changes for each in found] == [[]], seed
            continue
        waiting, helped = waiting + 1, helped + bool(found)
        for suggestion in found:
            changes = suggestion.changes
            starts, evicted = outcome(carried_out(manifests, changes))
            assert starts, (seed, changes)
            assert {each.name for each in suggestion.evicts} <= evicted, (seed, changes)
            for change in changes:
                seen[change.action] += 1
                rest = [each for each in changes if each is not change]
                smaller = one_step_less(change)
                for less in [rest, [*rest, smaller]] if smaller else [rest]:
                    assert not outcome(carried_out(manifests, less))[0], (seed, changes, less)
    assert helped == waiting > SEEDS / 2
    assert len(seen) >= 12, seen
