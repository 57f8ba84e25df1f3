"""When the leader writes a namespace's list of waiting work, and when it gives up a forecast."""

import threading
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import anyio.lowlevel
import pytest

from muster.runtime import pending_lists
from muster.runtime.lane import Lane
from muster.state.events import LeadershipGained, LeadershipLost
from tests.support.jobs import with_volcano
from tests.support.manifests import nodes, pod


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(pending_lists, "_PERIOD_SECONDS", 0.01)
    monkeypatch.setattr(pending_lists, "_TERM_POLL_SECONDS", 0.01)


@asynccontextmanager
async def publishing(forecast=lambda *_: {}):
    """A full node and a pod that waits. Also yields the namespaces that are to be written."""
    core = with_volcano(*nodes(1, 1), pod("old", 1, annotations={"muster.dev/max-runtime": "1h"}))
    core.add(pod("new", 1))
    send, written = anyio.create_memory_object_stream(1000)
    writer = SimpleNamespace(
        put=lambda _, namespace: send.send_nowait(namespace),
        recall=lambda *_: anyio.lowlevel.checkpoint(),
    )
    actor = SimpleNamespace(state=core.state, wait_until_free=lambda: anyio.lowlevel.checkpoint())
    with send, written, anyio.fail_after(30):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pending_lists.PendingLists(actor, writer, Lane(1), forecast).run)
            assert await written.receive() == "default"
            yield core, written
            tasks.cancel_scope.cancel()


async def test_a_new_term_writes_an_unchanged_list_again_however_short_the_gap():
    async with publishing() as (core, written):
        core.state.apply(LeadershipLost(), core.now)
        core.state.apply(LeadershipGained(epoch=2), core.now)
        core.wait(1)
        assert await written.receive() == "default"


async def test_a_list_that_may_have_been_lost_is_written_again(monkeypatch):
    monkeypatch.setattr(pending_lists, "_REPEAT_SECONDS", 0.05)
    async with publishing() as (_, written):
        assert await written.receive() == "default"


async def test_a_forecast_ends_with_its_term():
    began, ended = threading.Event(), threading.Event()

    def endless(objects, config, names, now, give_way, has_time):
        began.set()
        try:
            for _ in range(3000):
                give_way()
                time.sleep(0.01)
        finally:
            ended.set()

    async with publishing(endless) as (core, _):
        assert await anyio.to_thread.run_sync(began.wait, 10)
        core.state.apply(LeadershipLost(), core.now)
        assert await anyio.to_thread.run_sync(ended.wait, 10)
