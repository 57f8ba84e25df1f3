"""The lanes, the status writer and the planner's pacing, with no API server."""

import time
from collections import Counter
from functools import partial
from types import SimpleNamespace

import anyio
import pytest

from muster.framework import Cause, Reason, Refusal
from muster.kube import kinds
from muster.kube.client import ApiError
from muster.kube.discovery import Served
from muster.kube.writes import KubeEvent
from muster.runtime import lane as lanes
from muster.runtime import planner
from muster.runtime.binder import Binder
from muster.runtime.inbox import Inbox
from muster.runtime.lane import Lane, connections
from muster.runtime.metrics import Metrics
from muster.runtime.recorder import Recorder
from muster.runtime.status_writer import StatusWriter
from muster.runtime.traces.tracer import Tracer
from muster.runtime.wakeup import Wakeup
from muster.state.effects import AnnotatePod, RecordRetry, ReportPod, ReportProgress, RunStep
from muster.state.events import BindFailed, RetryDue, StepFinished
from tests.support.core import Core
from tests.support.manifests import APIS, member_of, nodes, pod, pod_group, queue
from tests.support.waiting import eventually
from tests.support.workers import FakeClient, running


def status_writer(core, client):
    served = {kinds.POD_GROUPS[each]: Served(True, APIS[each]) for each in ("volcano", "godel")}
    return StatusWriter(core.state, client, served, Lane(1))


def event(namespace, name):
    return KubeEvent("v1", "Pod", namespace, name, name, "Warning", "FailedScheduling", "", 0)


def stored(core, name):
    return core.state.views.pods.get(core.objects["Pod", name]["metadata"]["uid"])


@pytest.mark.parametrize(("namespaces", "each"), [(1, 400), (5, 400), (100, 40)])
async def test_calls_that_hang_cost_only_their_namespaces(monkeypatch, namespaces, each):
    monkeypatch.setattr(lanes, "_SLOW_SECONDS", 0.01)
    lane, hanging, done = Lane(4), Counter(), []

    async def hang(namespace):
        hanging[namespace] += 1
        await anyio.sleep_forever()

    async def finish():
        done.append(True)

    async with running(lane.run):
        for namespace in map(str, range(namespaces)):
            for _ in range(each):
                lane.put(namespace, partial(hang, namespace))
        await lane.caught_up()
        assert not lane.busy
        for _ in range(50):
            lane.put("healthy", finish)
        await eventually(lambda: len(done) == 50)
    assert max(hanging.values()) <= 4
    assert hanging.total() <= connections(4)


async def test_prompt_calls_never_exceed_the_width_and_are_waited_for(monkeypatch):
    monkeypatch.setattr(lanes, "_SLOW_SECONDS", 3600)
    lane, calls = Lane(4), Counter()

    async def call():
        calls.update(["started", "open"])
        calls["most"] = max(calls["most"], calls["open"])
        await anyio.sleep(0.001)
        calls["open"] -= 1

    for number in range(60):
        lane.put(str(number % 3), call)
    async with running(lane.run):
        await lane.caught_up()
        assert calls["started"] > 60 - 4
        await eventually(lambda: lane.idle)
    assert (calls["started"], calls["most"]) == (60, 4)


async def test_a_call_that_raises_does_not_end_the_lane():
    lane, done = Lane(1), anyio.Event()

    async def fail():
        raise ValueError

    async def finish():
        done.set()

    lane.put("a", fail)
    lane.put("a", finish, delay_seconds=0.01)
    async with running(lane.run):
        await done.wait()


async def test_a_namespaces_writes_do_not_wait_behind_anothers():
    core, client = Core(*nodes(1, 8)), FakeClient()
    for namespace, count in (("flood", 100), ("team", 1)):
        where = {"metadata": {"namespace": namespace}}
        for name in map(str, range(count)):
            member = pod(name, 9, **member_of("volcano", name), **where)
            core.add(pod_group("volcano", name, 1, **where), member)
    writer = status_writer(core, client)
    writer.post_event(event("team", "0"))
    for effect in core.emitted(ReportPod | ReportProgress):
        writer.put(effect)
    await anyio.sleep(0.51)  # Every write is now due.
    async with running(writer.lane.run):
        await eventually(lambda: writer.lane.idle)

    paths = [path.partition("/namespaces/")[2].split("/")[:2] for path, _ in client.requests]
    teams = [kind for namespace, kind in paths[:6] if namespace == "team"]
    assert teams == ["podgroups", "pods", "events"]
    assert sum(kind != "events" for _, kind in paths) == 2 * 101


async def test_large_pods_get_their_conditions_one_at_a_time_and_hold_up_no_others(monkeypatch):
    monkeypatch.setattr(lanes, "_SLOW_SECONDS", 3600)
    large = [pod(f"large{n}", 9, annotations={"padding": "x" * 40_000}) for n in range(5)]
    core, answered = Core(*nodes(1, 8), *large, pod("small", 9)), anyio.Event()

    async def hold_up_large(_):
        if "/large" in client.requests[-1][0]:
            await answered.wait()

    def patched():
        return [path.split("/")[-2][:5] for path, _ in client.requests if path.endswith("/status")]

    writer = status_writer(core, client := FakeClient(hold_up_large))
    for effect in core.emitted(ReportPod):
        writer.put(effect)
    async with running(writer.lane.run, writer.large_pods.run):
        await eventually(lambda: writer.lane.idle)
        assert sorted(patched()) == ["large", "small"]
        answered.set()
        await eventually(lambda: writer.large_pods.idle)
    assert patched().count("large") == 5


async def test_status_yields_to_a_backlog_of_binds_but_not_to_binds_that_overlap(monkeypatch):
    monkeypatch.setattr(lanes, "_SLOW_SECONDS", 3600)
    monkeypatch.setattr(lanes, "_YIELD_SECONDS", 3600)
    core, client, binds = Core(*nodes(1, 8), pod("p")), FakeClient(), Lane(1)
    writer = StatusWriter(core.state, client, {}, binds)

    def post(count):
        for name in range(count):
            writer.post_event(event("team", str(name)))

    async with running(binds.run, writer.lane.run):
        binds.put("team", anyio.sleep_forever)
        await binds.caught_up()
        post(10)
        await eventually(lambda: len(client.requests) == 10)

        binds.put("team", anyio.sleep_forever)
        post(10)
        await eventually(lambda: len(client.requests) > 10)
        writer.put(AnnotatePod(stored(core, "p"), {"count": "1"}))
        await eventually(lambda: client.requests[-1][0].endswith("/status"))
        assert len(client.requests) == 12


async def test_a_godel_gang_that_starts_at_once_costs_one_lock_one_status_and_one_event():
    members = [pod(f"p{n}", 1, **member_of("godel", "g")) for n in range(8)]
    core, client = Core(*nodes(1, 8), pod_group("godel", "g", 8), *members), FakeClient()
    writer = status_writer(core, client)
    for effect in core.emitted(ReportPod | ReportProgress):
        writer.put(effect)
    async with running(writer.lane.run):
        await eventually(lambda: writer.lane.idle)
    paths = [path.rpartition("/default/")[2] for path, _ in client.requests]
    assert paths == ["podgroups/g", "podgroups/g/status", "events"]
    assert client.requests[1][1]["status"]["phase"] == "Scheduled"


async def test_a_lane_that_yields_never_stops(monkeypatch):
    monkeypatch.setattr(lanes, "_YIELD_SECONDS", 0.001)
    lane = Lane(4, yields=lambda: True)
    for namespace in "aabbc":
        lane.put(namespace, anyio.lowlevel.checkpoint)
    async with running(lane.run):
        await eventually(lambda: lane.idle)
    assert lane.total == 5


async def test_too_many_events_cost_only_the_namespace_with_the_most(monkeypatch):
    monkeypatch.setattr(lanes, "_MOST_OPTIONAL_CALLS", 5)
    writer = status_writer(Core(), client := FakeClient())
    flood = (event("flood", str(n)) for n in range(9))
    for each in (event("team", "a"), *flood, event("team", "b")):
        writer.post_event(each)
    async with running(writer.lane.run):
        await eventually(lambda: writer.lane.idle)
    names = [body["involvedObject"]["name"] for _, body in client.requests]
    assert names == ["a", "6", "b", "7", "8"]


async def test_an_annotation_that_fails_is_retried_with_the_newest_value():
    core = Core(pod("p"))

    async def fail_first(body):
        if len(client.requests) == 1:
            writer.put(AnnotatePod(stored(core, "p"), {"count": "3"}))
            writer.put(AnnotatePod(stored(core, "p"), {"count": "4"}))
            raise ApiError(503, "Unavailable", "")

    writer = status_writer(core, client := FakeClient(fail_first))
    for count in "12":
        writer.put(AnnotatePod(stored(core, "p"), {"count": count}))
    async with running(writer.lane.run):
        await eventually(lambda: writer.lane.idle)
    assert [body["metadata"]["annotations"]["count"] for _, body in client.requests] == ["2", "4"]


async def test_a_bind_or_a_step_that_raises_fails_its_own_plan():
    async def fail(_):
        raise TypeError("no such thing")

    core = Core(*nodes(1, 8))
    core.answers = False
    core.add(pod("p"))
    [bind], inbox, lane = core.unanswered, Inbox(), Lane(1)
    recorder = Recorder(Tracer(), Metrics(core.state), core.state.framework.stopwatch)
    steps = SimpleNamespace(carry_out=fail)
    binder = Binder(core.state, inbox, FakeClient(fail), lane, steps, recorder, print)
    binder.put_bind(bind)
    async with running(lane.run):
        await eventually(lambda: lane.idle)
        binder.put_step(RunStep("other", None))
        await eventually(lambda: lane.idle)
    failed, finished = inbox.take()
    assert failed == BindFailed(bind.plan_id, bind.pod.uid, "TypeError('no such thing')")
    assert finished == StepFinished("other", "Preparing to bind failed: TypeError('no such thing')")


@pytest.mark.parametrize("cost", [0.001, 0.5])
async def test_periodic_retries_take_a_hundredth_of_the_time_whatever_they_cost(monkeypatch, cost):
    spent = Counter()

    async def apply(*events):
        if events == (RetryDue(),):
            spent["cpu"] += cost

    async def sleep(seconds):
        spent["asleep"] += seconds
        await anyio.lowlevel.checkpoint()

    monkeypatch.setattr(time, "thread_time", lambda: spent["cpu"])
    monkeypatch.setattr(planner, "anyio", SimpleNamespace(sleep=sleep))
    actor = SimpleNamespace(state=SimpleNamespace(next_retry=None), apply=apply)
    async with running(planner.Planner(actor, None, None).retry_periodically):
        await eventually(lambda: spent["asleep"] > 10)
        assert not spent["cpu"]
        spent["asleep"], actor.state.next_retry = 0, 1.0
        await eventually(lambda: spent["cpu"] > 100 * cost)
    assert 0.008 < spent["cpu"] / spent["asleep"] < 0.0102


async def test_the_cycles_of_the_only_parked_gang_count_as_retries_too(monkeypatch):
    spent, state = Counter(), SimpleNamespace(next_retry=1.0, has_work=False)

    async def apply(*events):
        if events:
            state.next_retry, state.has_work = None, True
            actor.work_arrived.set()

    async def attempt(_):
        spent["cpu"] += 5
        state.next_retry, state.has_work = 1.0, False
        return SimpleNamespace(periodic=True)

    async def sleep(seconds):
        spent["asleep"] += seconds
        await anyio.sleep(0.001)

    monkeypatch.setattr(time, "thread_time", lambda: spent["cpu"])
    rest = {"lowlevel": anyio.lowlevel, "move_on_after": anyio.move_on_after}
    monkeypatch.setattr(planner, "anyio", SimpleNamespace(sleep=sleep, **rest))
    actor = SimpleNamespace(state=state, apply=apply, attempt=attempt, work_arrived=Wakeup())
    planning = planner.Planner(actor, Lane(1), None)
    async with running(planning.run, planning.retry_periodically):
        await eventually(lambda: spent["cpu"] >= 50)
    assert spent["cpu"] / spent["asleep"] < 0.013


def test_a_retry_that_changes_nothing_is_neither_a_cycle_nor_a_missed_hint():
    core = Core(pod("p"))
    metrics = Metrics(core.state)
    recorder = Recorder(Tracer(), metrics, core.state.framework.stopwatch)
    for succeeded in (False, False, True):
        recorder.gang_retried(RecordRetry(stored(core, "p").gang_key, succeeded))
    refusal = Refusal(Cause(Reason.UNSCHEDULABLE, "No room."))
    recorder.cycle_closed(
        "id", SimpleNamespace(periodic=True, probes=None), refusal, 0, 0, overruled=False
    )
    lines = metrics.exposition(None, {}).decode().splitlines()
    assert {"muster_periodic_retries_total 3.0", "muster_unhinted_wakeups_total 1.0"} <= set(lines)
    assert "muster_cycle_duration_seconds_count 0.0" in lines
    assert 'muster_cycles_total{outcome="waiting"} 0.0' in lines


async def test_a_cause_that_returns_before_the_watch_shows_the_one_between_is_written_again():
    core, client = Core(pod("p", 1, annotations={"muster.dev/queue": "q"})), FakeClient()
    writer, uid, first = status_writer(core, client), stored(core, "p").uid, core.cause("p")
    shown = {"type": "PodScheduled", "status": "False", "reason": first.reason}
    core.patch("Pod", "p", {"status": {"conditions": [shown | {"message": first.message}]}})
    await writer._report_pod(uid)
    core.add(queue("q"))
    await writer._report_pod(uid)
    core.delete("Queue", "q")
    await writer._report_pod(uid)
    written = [body["status"]["conditions"][0]["reason"] for _, body in client.requests]
    assert written == ["Unschedulable", "WaitingForQueue"]
