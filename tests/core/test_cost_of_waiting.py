"""What waiting work costs, counted in cycles, wake-ups and function calls, and never in time."""

import math
import random
import sys

import pytest

from tests.support.core import Core
from tests.support.manifests import gang, member_of, node, nodes, pod, pod_group, queue
from tests.support.workloads import in_namespace, in_queue

QUEUES = 30
ALLOCATE_ONLY = {"actions": "allocate"}


def work_off(core):
    """Like `Core.run`, but with no audit, which would cost more than the work itself."""
    while core.step():
        pass


def calls_of(action, at_most=math.inf):
    """How many Python functions an action calls. Stops the action once that is too many."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"
        if calls > at_most:
            pytest.fail(f"more than {at_most} function calls")

    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls


def full_cluster(backlog, config=None):
    """Queues that all borrow fill each node with two pods. Gangs of mixed sizes then wait."""
    core = Core(*nodes(QUEUES, 8), config=config)
    core.add(*(queue(f"q{n}", guarantee=1) for n in range(QUEUES)), run=False)
    for n in range(2 * QUEUES):
        where = {"nodeName": f"n{n // 2 + 1}", **in_queue(f"q{n % QUEUES}")}
        core.add(pod(f"running{n}", 4, **where), run=False)
    core.add(pod("no-gpu", requests={"cpu": 1}, nodeName="n1"), run=False)
    choose = random.Random(0).choice
    for n in range(backlog):
        gpus = [choose([1, 2, 4, 8])] * choose([1, 2, 3, 4])
        core.add(*gang(f"w{n}", gpus, **in_queue(f"q{n % QUEUES}")), run=False)
    for _ in range(3):  # Until no gang is backing off.
        work_off(core)
        core.now += 15
    work_off(core)
    core.tried.clear()
    return core


def timed(name, minutes, gpus=1):
    return pod(name, gpus, annotations={"muster.dev/max-runtime": f"{minutes}m"})


def end(core, name):
    core.delete("Pod", name, run=False)
    work_off(core)


@pytest.mark.parametrize("config", [None, ALLOCATE_ONLY], ids=["default", "allocate"])
def test_the_cost_of_freed_room_hardly_depends_on_the_backlog(config):
    def cost(backlog):
        core = full_cluster(backlog, config)
        calls = calls_of(lambda: [end(core, f"running{n}") for n in (0, 15, 30, 45)])
        return len(core.tried), calls

    (few_cycles, few_calls), (many_cycles, many_calls) = cost(60), cost(600)
    assert many_cycles <= 2 * few_cycles + 20
    assert many_calls <= 3 * few_calls


def test_nothing_is_tried_once_the_freed_room_is_used():
    core = full_cluster(200, ALLOCATE_ONLY)
    before = core.bound.keys()
    end(core, "running0")
    started = {name.partition("-")[0] for name in core.bound.keys() - before}
    assert core.tried[-1] in started


def test_room_that_no_waiting_gang_could_use_wakes_none():
    core = full_cluster(200)
    end(core, "no-gpu")
    assert core.tried == []


def test_a_new_pod_costs_a_backlog_no_cycle():
    core = full_cluster(200)
    core.add(pod("small", requests={"cpu": 1}))
    assert ("small" in core.bound, core.tried) == (True, ["small"])


def test_freed_room_is_offered_past_gangs_that_cannot_use_it_and_in_order():
    core = Core(*nodes(2, 4), pod("a", 4), pod("b", 4), config=ALLOCATE_ONLY)
    for name, gpus in [("huge", [4, 4]), ("wide", [3, 3]), ("first", [3]), ("late", [2])]:
        core.add(*gang(name, gpus))
        core.wait(1)
    core.add(pod("last", 1))
    core.wait(60)
    core.delete("Pod", "a")
    assert sorted(core.bound) == ["b", "first-0", "last"]


def test_freed_room_goes_to_the_queue_with_the_lowest_share_as_shares_change():
    teams = ["a", "b", "c"]
    core = Core(*nodes(6, 1), *map(queue, teams), config=ALLOCATE_ONLY)
    core.add(*(pod(f"old{n}", 1) for n in range(6)))
    core.add(*(pod(f"{team}{n}", 1, **in_queue(team)) for team in teams for n in range(6)))
    for n in range(6):
        core.delete("Pod", f"old{n}")
    assert sorted(name[0] for name in core.bound) == ["a", "a", "b", "b", "c", "c"]


def hurried(time):
    """Work that never starts or never ends on two nodes of 8 GPUs, and states a tiny time."""
    koordinator = {"name": "g", "min-available": "3", "mode": "NonStrict", "waiting-time": time}
    keys = {f"gang.scheduling.koordinator.sh/{key}": text for key, text in koordinator.items()}
    waits = {"muster.dev/wait-time": time}
    non_strict = {"mode": "NonStrict", "wait-time": time}
    return {
        "NonStrict": gang("g", [8] * 3, settings=non_strict),
        "Koordinator": [pod(f"g-{n}", 8, annotations=keys) for n in range(3)],
        "PodGroup": [
            pod_group("volcano", "g", 3, annotations=waits | {"muster.dev/mode": "NonStrict"}),
            *(pod(f"g-{n}", 8, **member_of("volcano", "g")) for n in range(3)),
        ],
        "gang group": [
            *gang("g", [8, 8], settings=non_strict | {"gang-group": "h"}),
            *gang("h", [8], settings=non_strict | {"gang-group": "g"}),
        ],
        "minResources": [
            pod_group("volcano", "g", 1, annotations=waits, minResources={"nvidia.com/gpu": 16}),
            pod("g-0", 1, **member_of("volcano", "g")),
        ],
        "reservation": [pod("running", 8), *gang("g", [8, 8], settings={"wait-time": time})],
        "repair-timeout": gang("g", [8] * 3, settings={"repair-timeout": time}),
        "max-runtime": [
            pod("running", 8, annotations={"muster.dev/max-runtime": time}),
            *gang("g", [8, 8], settings={"max-runtime": time}),
        ],
    }


def wake_ups(core, seconds):
    """Let time pass, and give the moments at which the state asked to be woken."""
    end, moments = core.now + seconds, []
    while (deadline := core.state.next_deadline) is not None and deadline <= end:
        assert len(moments) < 500, f"woken 500 times in {core.now - moments[0]} s"
        moments.append(deadline)
        core.now = max(deadline, core.now)
        core.run()
    core.now = end
    return moments


@pytest.mark.parametrize("time", ["1ns", "1ms", "1s"])
@pytest.mark.parametrize("kind", hurried(""))
def test_no_time_that_a_tenant_states_sets_the_pace(kind, time):
    core = Core(*nodes(2, 8), *hurried(time)[kind])
    core.add(pod("other", requests={"cpu": 1}, **in_namespace("other")))
    assert "other/other" in core.bound
    assert len(wake_ups(core, 600)) <= 100
    assert len(core.tried) <= 100


@pytest.mark.parametrize("time", ["1ns", "1ms"])
def test_binds_that_keep_failing_back_off_whatever_the_wait_time(time):
    core = Core(*nodes(2, 8))
    core.unbindable |= {"g-0", "g-1"}
    core.add(*gang("g", [8, 8], settings={"mode": "NonStrict", "wait-time": time}))
    assert len(wake_ups(core, 60)) <= 60
    assert len(core.tried) <= 30


@pytest.mark.parametrize("time", ["1ns", "1ms"])
@pytest.mark.parametrize("after", [0, 1.5, 100])
def test_a_hurried_gang_keeps_gpus_from_others_for_a_second_at_most(time, after):
    core = Core(*nodes(2, 8), *hurried(time)["NonStrict"])
    wake_ups(core, after)
    core.add(pod("other", 8, **in_namespace("other")))
    wake_ups(core, 1.1)
    assert "other/other" in core.bound


def test_a_gang_that_has_long_backed_off_starts_as_soon_as_it_fits():
    core = Core(*nodes(2, 8), *hurried("1ms")["NonStrict"])
    wake_ups(core, 600)
    core.add(node("n3", gpus=8))
    assert len(core.bound) == 3


def gang_group(gangs, size):
    names = ",".join(f"g{n}" for n in range(gangs))
    settings = {"gang-group": names} if gangs > 1 else {}
    return [each for n in range(gangs) for each in gang(f"g{n}", [1] * size, settings=settings)]


@pytest.mark.parametrize(
    ("node_count", "size", "arrival"),
    [(2000, 10, "at once"), (30, 2, "one by one"), (20, 2, "at once")],
    ids=["at the limit", "one by one", "too large"],
)
def test_a_gang_group_costs_about_what_one_gang_of_its_size_does(node_count, size, arrival):
    def cost(pods, at_most=math.inf):
        core = Core(*nodes(node_count, 8))

        def arrive():
            for each in pods:
                core.add(each, run=False)
                if arrival == "one by one":
                    work_off(core)
            work_off(core)

        calls = calls_of(arrive, at_most)
        assert len(core.bound) == (len(pods) if node_count * 8 >= len(pods) else 0)
        return calls

    cost(gang_group(100, size), at_most=3 * cost(gang_group(1, 100 * size)))


def by_zone(name):
    term = {"labelSelector": {"matchLabels": {"job": name}}, "topologyKey": "zone"}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
    spread = term | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    return {
        "affinity": {"affinity": {"podAffinity": required}},
        "spread": {"topologySpreadConstraints": [spread]},
    }


@pytest.mark.parametrize("gpus", [1, 2], ids=["too little", "enough"])
@pytest.mark.parametrize("rule", by_zone(""))
def test_freed_room_costs_few_cycles_where_predicates_look_across_nodes(rule, gpus):
    core = Core(*nodes(4, 4, labels={"zone": "a"}), pod("ends", gpus))
    core.add(*(pod(f"r{n}", 1) for n in range(16 - gpus)))
    for name in (f"g{n}" for n in range(40)):
        core.add(*gang(name, [1, 1], labels={"job": name}, **by_zone(name)[rule]), run=False)
    core.wait(20)
    core.tried.clear()
    core.delete("Pod", "ends")
    assert len(core.tried) <= 4
    assert ("g0-1" in core.bound, core.missed_wake_ups()) == (gpus == 2, [])


def test_a_gap_that_is_too_short_is_not_offered_again_and_again():
    running = [timed(f"r{n}", 60) for n in range(6)]
    core = Core(*nodes(6, 1), *running)
    core.add(*gang("big", [1] * 6))
    core.add(timed("long", 65))
    for n in range(5):
        core.wait(5)
        core.delete("Pod", f"r{n}")
    assert core.tried.count("long") <= 3
    assert (list(core.bound), core.missed_wake_ups()) == (["r5"], [])


def test_a_short_job_backfills_past_longer_ones_of_its_class():
    core = Core(*nodes(2, 1), timed("ends", 60), timed("stays", 60))
    core.add(*gang("big", [1, 1]))
    core.add_in_turn(timed("long", 68), timed("longer", 67), timed("short", 50))
    core.wait(20)
    core.delete("Pod", "ends")
    assert sorted(core.bound) == ["short", "stays"]


def test_a_renewed_reservation_leaves_each_member_on_its_node():
    core = Core(*nodes(8, 8), *(timed(f"r{n}", 100 + n, 8) for n in range(8)))
    core.add(*gang("big", [8] * 4))
    before = {hold.pod.name: hold.node for hold in core.state.views.holds()}
    core.delete("Pod", "r7")
    after = {hold.pod.name: hold.node for hold in core.state.views.holds()}
    assert (len(after), len(before.items() & after.items())) == (4, 3)


def test_holds_on_nodes_that_have_yet_to_drain_add_little_to_a_refusal():
    def cost(members):
        core = Core(*nodes(64, 8), *(timed(f"r{n}", 100, 8) for n in range(64)))
        core.add(*gang("big", [8] * members))
        core.add(timed("first", 5))

        def arrive():
            core.add(timed("second", 5), run=False)
            work_off(core)

        return calls_of(arrive)

    assert cost(64) < 1.5 * cost(2)


def test_room_that_is_used_up_costs_nothing_for_each_class_that_waits():
    def cost(classes):
        core = Core(*nodes(1, 1), pod("running", 1))
        core.add(*(pod(f"w{n}", 1, requests={"cpu": f"{n + 1}m"}) for n in range(classes)))
        return calls_of(lambda: end(core, "running"))

    assert cost(200) < cost(5) + 100


def test_a_reworded_condition_outdates_no_list_or_forecast():
    core = Core(*nodes(1, 1), pod("running", 1), *gang("g", [1, 1]))

    def is_news(reason, message, **metadata):
        before, condition = core.state.revision, {"type": "PodScheduled", "status": "False"}
        status = {"conditions": [condition | {"reason": reason, "message": message}]}
        core.patch("Pod", "g-0", {"metadata": metadata, "status": status})
        return core.state.revision != before

    assert is_news("Unschedulable", "one")
    assert not is_news("Unschedulable", "two")
    assert is_news("WaitingForQuota", "two")
    assert is_news("WaitingForQuota", "three", labels={"a": "b"})
