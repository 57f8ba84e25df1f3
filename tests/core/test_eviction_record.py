"""Each way in which Muster ends a pod is stated once, and the stored record stays within bounds."""

import json

import pytest
from msgspec import structs

from muster.kube.wire.evictions import EvictionRecord, read_records, write_records
from muster.model.errors import InputError
from muster.model.evictions import Eviction, EvictionCause, Grounds, in_words
from muster.model.gangs import Dialect, GangKey
from muster.state import effects, events
from tests.support import claims, owned
from tests.support.core import Core
from tests.support.jobs import Admitting
from tests.support.manifests import (
    gang,
    member_of,
    node,
    nodes,
    pod,
    queue,
    queued_job,
    sliced_node,
)
from tests.support.operators import job_set, role
from tests.support.replicas import Replacing, replica
from tests.support.sharing import HIGH, arrive, members, several, work
from tests.support.workloads import disruption_budget

NOW = 1_700_000_000.0


def stated(core):
    return [each.eviction for each in core.emitted(effects.RecordEviction)]


def preempted():
    core = Core(*nodes(1, 2), queue("a"), *members("g", "a", 2))
    arrive(core, work("new", "a", priority=HIGH))
    return core


def reclaimed():
    core = Core(*nodes(1, 2), queue("a"), queue("b", guarantee=1), *members("g", "a", 2))
    arrive(core, work("new", "b"))
    return core


def shared_fairly():
    core = Core(*nodes(1, 2), queue("a"), queue("b", reclaim="FairShare"), *several("p", "a", 2))
    arrive(core, work("new", "b"))
    return core


def overran():
    def timed(name, minutes):
        return pod(name, 1, annotations={"muster.dev/max-runtime": f"{minutes}m"})

    core = Core(*nodes(1, 2), timed("long", 60))
    arrive(core, pod("new", 2))
    arrive(core, timed("short", 10))
    core.set_phase("Succeeded", "long")
    core.wait(700)
    return core


def moved():
    core = Replacing(*nodes(2, 8), replica("a-0", 4, "n1"), pod("b", 4, nodeName="n2"))
    core.add(pod("new", 8))
    return core


def half_bound():
    core = Core(*nodes(1, 2))
    core.unbindable = {"g-1"}
    core.add(*gang("g", [1, 1], settings={"wait-time": "20s"}))
    core.wait(30)
    return core


def not_repaired():
    core = Core(*nodes(1, 2), *gang("g", [1, 1], settings={"repair-timeout": "1m"}))
    core.set_phase("Failed", "g-1")
    core.wait(61)
    return core


def not_admitted():
    core = Core(sliced_node("n1", 2))
    core.kubelets_run = False
    core.add(pod("stuck", 1), pod("next", 1))
    core.wait(121)
    return core


def bound_late():
    core = Core(*nodes(1, 1))
    core.answers = False
    core.add(pod("late", 1))
    [bind] = core.unanswered
    core.answers, core.unbindable = True, {"late"}
    core.add(pod("rival", 1, priority=HIGH), run=False)
    core.restart()
    core.patch(
        "Pod", "late", {"metadata": {"annotations": bind.annotations}, "spec": {"nodeName": "n1"}}
    )
    return core


@pytest.mark.parametrize(
    ("scene", "grounds", "by_queue", "count"),
    [
        (preempted, Grounds.PRIORITY, "a", 2),
        (reclaimed, Grounds.GUARANTEE, "b", 2),
        (shared_fairly, Grounds.FAIR_SHARE, "b", 1),
        (overran, Grounds.OVERRUN, "default", 1),
        (moved, Grounds.MOVE, "default", 1),
        (half_bound, Grounds.HALF_BOUND, "", 1),
        (not_repaired, Grounds.REPAIR_TIMEOUT, "", 1),
        (not_admitted, Grounds.NOT_ADMITTED, "", 1),
        (bound_late, Grounds.LATE_BIND, "", 1),
    ],
)
def test_every_way_of_ending_a_pod_is_stated_once(scene, grounds, by_queue, count):
    core = scene()
    core.restart()
    found = stated(core)
    assert [each.pod for each in found] == core.released
    assert [each.first for each in found] == [True] + [False] * (count - 1)
    [cause] = {each.cause for each in found}
    assert (cause.grounds, cause.by_queue) == (grounds, by_queue)
    assert (cause.by and cause.by.name) == ("new" if by_queue else None)
    assert {(each.node, each.partial) for each in found} == {("n1", False)}
    assert in_words(grounds, by_queue, "") != in_words("Unknown", by_queue, "")


def test_a_spare_member_goes_while_its_gang_runs_on():
    core = Core(*nodes(1, 3), queue("a"), *members("g", "a", 3, quorum=2))
    arrive(core, work("new", "a", priority=HIGH))
    assert [(each.pod, each.partial) for each in stated(core)] == [("g-2", True)]


def test_a_slice_has_its_card_and_loses_a_part_of_a_gpu():
    core = Core(sliced_node("n1"), queue("a"), work("p", "a", gb=4))
    card = core.cards("p")
    arrive(core, work("new", "a", priority=HIGH), after=100)
    [eviction] = stated(core)
    assert (eviction.cards, sum(eviction.lost_gpu_seconds.values())) == ((card,), 25)


def test_a_claim_has_its_devices():
    asks = claims.from_template("one")
    core = claims.Claiming(*claims.device_nodes(1, 1), pod("p", **asks))
    arrive(core, pod("new", priority=HIGH, **asks), after=100)
    [eviction] = stated(core)
    assert [card.split("/")[:2] for card in eviction.cards] == [[claims.NVIDIA, "n1"]]
    assert list(eviction.lost_gpu_seconds.values()) == [100]


def test_all_that_is_above_a_pod_is_named():
    top = job_set("set", role("w", 2, pod("", 1)), metadata={"uid": "set"})
    core = owned.cluster(*nodes(1, 2), top, *owned.jobs_of(top))
    arrive(core, pod("new", 2, priority=HIGH))
    assert {tuple(owner.kind for owner in each.owners) for each in stated(core)} == {
        ("Job", "JobSet")
    }


def running_job():
    job = queued_job("train", "a", pod("", 1, **member_of("muster", "train")), 2, suspend=False)
    core = Admitting(*nodes(1, 2), queue("a"), job)
    core.start("train")
    core.lingers, core.job_controller_runs = True, False
    return core


@pytest.mark.parametrize("restarts", [False, True])
def test_a_suspended_jobs_pods_are_stated_as_they_begin_to_exit(restarts):
    core = running_job()
    arrive(core, work("new", "a", 2, priority=HIGH))
    if restarts:
        core.restart()
    assert (len(core.emitted(effects.SuspendJob)), stated(core)) == (1, [])
    core.terminate("train-0")
    core.terminate("train-1")
    core.restart()
    core.delete("Pod", "train-0", "train-1")
    assert [(each.pod, each.cause.grounds) for each in stated(core)] == [
        ("train-0", Grounds.PRIORITY),
        ("train-1", Grounds.PRIORITY),
    ]


def test_a_job_that_its_user_has_suspended_was_not_evicted():
    core = running_job()
    core.patch("Job", "train", {"spec": {"suspend": True}})
    arrive(core, work("new", "a", 2, priority=HIGH))
    core.delete("Pod", "train-0", "train-1")
    assert (list(core.bound), stated(core)) == (["new"], [])


class Unheeded(Core):
    def _remove(self, pod, grace_seconds=None):
        """The delete is still on its way."""


@pytest.mark.parametrize("fate", ["refused", "succeeded", "abandoned", "protected"])
def test_an_eviction_that_never_happened_is_not_stated(fate):
    budget = [disruption_budget(0, app="x")] * (fate == "protected")
    core = Unheeded(*nodes(1, 1), *budget, pod("p", 1, labels={"app": "x"}))
    core.answers = fate != "abandoned"
    arrive(core, pod("new", 1, priority=HIGH))
    assert core.released == ["p"] * (fate in ("refused", "succeeded"))
    if fate == "refused":
        core.state.apply(
            events.DeletionRefused(core.objects["Pod", "p"]["metadata"]["uid"]), core.now
        )
    elif fate == "succeeded":
        core.set_phase("Succeeded", "p")
    core.delete("Pod", "new", "p")
    assert stated(core) == []


def test_a_released_gang_group_names_no_gang_to_another_namespace():
    def half(namespace, name):
        settings = {"gang-group": "a/first,b/second", "wait-time": "20s"}
        return gang(name, [1], settings=settings, metadata={"namespace": namespace})

    core = Core(node("n1", gpus=2))
    core.unbindable = {"a/first-0"}
    core.add(*half("a", "first"), *half("b", "second"))
    core.wait(30)
    [deletion] = core.emitted(effects.DeletePod)
    assert (deletion.pod.namespace, "first" in deletion.message) == ("b", False)


def record(name, at=NOW, pods=1, node_name="n{}"):
    cause = EvictionCause(Grounds.GUARANTEE, at, GangKey("other", "x", Dialect.NONE), "q", "trace")
    key = GangKey("own", name, Dialect.MUSTER)
    first = Eviction(cause, key, "a", "", "", "", (), {"": 1}, 60, (), "", True, False)
    made = EvictionRecord.of(first)
    for index in range(pods):
        made.add(structs.replace(first, pod=f"{name}-{index}", node=node_name.format(index)))
    return made


def names(text, now=NOW):
    return [each.gang for each in read_records(text, now)]


def test_a_write_keeps_what_is_stored_and_repeats_nothing():
    first = write_records([record("old", NOW - 9), record("g")], None, NOW)
    second = write_records([record("g", pods=2), record("new")], first, NOW)
    assert [(each.gang, each.count) for each in read_records(second, NOW)] == [
        ("new", 1),
        ("g", 2),
        ("old", 1),
    ]
    assert write_records([], second, NOW) == second


def test_records_expire():
    text = write_records([record("g")], None, NOW)
    assert names(text, NOW + 29 * 86400) == ["g"]
    assert json.loads(write_records([], text, NOW + 31 * 86400))["evictions"] == []


def test_many_victims_leave_the_newest():
    text = write_records([record(f"g{n}", NOW - n) for n in range(4000)], None, NOW)
    assert names(text) == [f"g{n}" for n in range(500)]


@pytest.mark.parametrize(("others", "repeats"), [(1, 50), (497, 3)])
def test_a_gang_that_goes_again_and_again_displaces_no_other(others, repeats):
    old = [record(f"g{n}", NOW - 9000) for n in range(others)]
    kept = names(write_records([*old, *(record("again", NOW - n) for n in range(600))], None, NOW))
    assert (kept.count("again"), len(kept)) == (repeats, others + repeats)


@pytest.mark.parametrize(("pods", "node_name"), [(2000, "n1999"), (20_000, "")])
def test_every_pod_of_a_large_gang_is_found(pods, node_name):
    text = write_records([record("g", pods=pods)], None, NOW)
    [stored] = read_records(text, NOW)
    assert (stored.count, stored.pod("g-1999").node, stored.pod("h-1")) == (pods, node_name, None)
    full = write_records(
        [record(f"g{n}", pods=32, node_name="n" * 200) for n in range(50)], text, NOW
    )
    assert 200 * 2**10 < len(full) <= 256 * 2**10


@pytest.mark.parametrize(
    "forged",
    [
        {"at": 10**30},
        {"at": int(NOW) + 10**6},
        {"count": -1},
        {"gang": "x" * 2000},
        {"pods": "all"},
    ],
)
def test_a_record_that_is_out_of_range_is_dropped_alone(forged):
    document = json.loads(write_records([record("a"), record("b")], None, NOW))
    document["evictions"][0] |= forged
    assert names(json.dumps(document)) == ["a"]


@pytest.mark.parametrize("stored", ["", "{", "[]", '{"version":1}', '{"x":' * 100_000], ids=len)
def test_a_damaged_text_is_replaced(stored):
    with pytest.raises(InputError):
        read_records(stored, NOW)
    assert names(write_records([record("g")], stored, NOW)) == ["g"]
