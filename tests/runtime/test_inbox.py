"""When events wake the actor, and when a watch pauses to gather more."""

import asyncio
import sys
from contextlib import suppress
from types import SimpleNamespace

import anyio
import msgspec
import pytest

from muster.kube import kinds
from muster.runtime import inbox as inboxes
from muster.runtime.inbox import Inbox
from muster.state.events import BindSucceeded, PodDeleted
from tests.support.manifests import pod


@pytest.fixture
def clock(monkeypatch):
    """Stands still unless a test moves it, and only counts the pauses."""
    clock = SimpleNamespace(now=1.0, pauses=[])
    fake = SimpleNamespace(monotonic=lambda: clock.now, sleep=clock.pauses.append)
    monkeypatch.setattr(inboxes, "time", fake)
    return clock


@pytest.fixture
async def inbox(clock):
    """Its timers fire only when a test calls them."""
    inbox = Inbox()
    inbox.wakes, inbox.timers = [], []
    inbox.wakeup = SimpleNamespace(set=lambda: inbox.wakes.append(clock.now))
    inbox._loop = SimpleNamespace(
        call_soon_threadsafe=lambda function, *arguments: function(*arguments),
        call_later=lambda _, function: inbox.timers.append(function),
    )
    return inbox


def updated(phase="Running", metadata=None, node="n1"):
    manifest = pod("p", metadata=metadata or {}, nodeName=node) | {"status": {"phase": phase}}
    return kinds.POD.updated(msgspec.json.encode(manifest))


async def test_deferred_results_share_one_timer_and_follow_what_the_watch_showed(inbox):
    results, shown = [BindSucceeded("plan", uid, "n1") for uid in "abc"], updated("Pending")
    inbox.defer(results[0])
    inbox.defer(results[1])
    assert (inbox.take(), inbox.wakes, len(inbox.timers)) == ([], [], 1)

    await inbox.deliver([shown])
    inbox.timers.pop()()
    assert (inbox.take(), len(inbox.wakes)) == ([shown, *results[:2]], 2)

    inbox.defer(results[2])
    inbox.timers.pop()()
    assert inbox.take() == results[2:]


async def test_deferred_and_routine_events_wake_the_actor_with_no_other_news():
    inbox, result, routine = Inbox(), BindSucceeded("plan", "a", "n1"), updated()
    with anyio.fail_after(60):
        inbox.defer(result)
        await inbox.wakeup.wait()
        assert inbox.take() == [result]

        await asyncio.to_thread(asyncio.run, inbox.deliver([routine]))
        await inbox.wakeup.wait()
        assert inbox.take() == [routine]


async def test_news_of_running_pods_shares_a_wake_up_and_keeps_its_order(inbox, clock):
    events = [updated() for _ in range(20)]
    for event in events:
        await inbox.deliver([event])
    assert (inbox.wakes, len(inbox.timers)) == ([], 1)

    await inbox.deliver([PodDeleted("a")])
    assert (inbox.take(), len(inbox.wakes)) == ([*events, PodDeleted("a")], 1)

    clock.now += 1
    await inbox.deliver([updated()])
    assert len(inbox.timers) == 2


@pytest.mark.parametrize(
    "event",
    [
        pytest.param(updated("Pending", node=""), id="new"),
        pytest.param(updated("Pending"), id="just bound"),
        pytest.param(updated("Succeeded"), id="ended"),
        pytest.param(updated(metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"}), id="exits"),
        pytest.param(updated(metadata={"annotations": {"muster.dev/gpu": "0"}}), id="on a card"),
    ],
)
async def test_other_news_of_a_pod_wakes_the_actor_at_once(inbox, event):
    await inbox.deliver([updated(), event])

    assert (len(inbox.wakes), inbox.timers) == (1, [])


@pytest.mark.parametrize(
    ("batch", "apart_seconds", "pauses"),
    [
        pytest.param([PodDeleted("a")], 0.01, False, id="trickle"),
        pytest.param([PodDeleted("a")], 0.002, True, id="stream"),
        pytest.param([PodDeleted("a")] * 8, 1, True, id="burst"),
        pytest.param([PodDeleted("a")] * 500, 0, False, id="list"),
        pytest.param([updated()], 0.03, False, id="routine trickle"),
        pytest.param([updated()], 0.01, True, id="routine stream"),
    ],
)
async def test_only_a_busy_watch_pauses(inbox, clock, batch, apart_seconds, pauses):
    for _ in range(10):
        clock.now += apart_seconds
        await inbox.deliver(batch)

    assert bool(clock.pauses) == pauses


@pytest.mark.parametrize("peeks", [False, True], ids=["take", "peek"])
async def test_the_watches_thread_may_deliver_between_any_two_instructions(inbox, peeks):
    delivered = []

    def deliver(frame, *_):
        frame.f_trace_opcodes = True
        if len(delivered) < 100:
            delivered.append(PodDeleted(str(len(delivered))))
            with suppress(StopIteration):
                inbox.deliver(delivered[-1:]).send(None)
        return deliver

    before = sys.gettrace()
    sys.settrace(deliver)
    try:
        first = inbox.peek(0) if peeks else inbox.take()
    finally:
        sys.settrace(before)

    assert 0 < len(first) < len(delivered)
    assert first + (inbox.peek(len(first)) if peeks else inbox.take()) == delivered
