"""The undos of pre-bind steps, with no API server."""

from types import SimpleNamespace

import anyio
import pytest

from muster.framework import Patch
from muster.runtime import lane as lanes
from muster.runtime.steps import Steps
from muster.state.effects import RunStep
from tests.support.waiting import eventually
from tests.support.workers import FakeClient, running


@pytest.fixture
def state():
    """A step is the key of a ConfigMap, and a value to write there."""
    registry = SimpleNamespace(
        patches=lambda step: [Patch("v1", "configmaps", step[0], {"data": step[1]})],
        undo=lambda step: (step[0], "undone"),
    )
    plans, framework = set(), SimpleNamespace(steps=registry)
    return SimpleNamespace(
        leading=True, plans=plans, wants_step=plans.__contains__, framework=framework
    )


async def write(state, steps, key):
    state.plans.add(key)
    assert (await steps.carry_out(RunStep(key, (key, "written")))).error is None


def abandon(state, steps):
    state.plans.clear()
    steps.follow([])


async def test_undos_that_hang_cost_only_their_namespace(monkeypatch, state):
    monkeypatch.setattr(lanes, "_SLOW_SECONDS", 0.01)

    async def hang(body):
        if "/stuck/" in client.requests[-1][0] and body["data"] == "undone":
            await anyio.sleep_forever()

    steps = Steps(state, client := FakeClient(hang))
    async with running(steps.run):
        for key in ("stuck/a", "stuck/b", "stuck/c", "team/a"):
            await write(state, steps, key)
        abandon(state, steps)
        await write(state, steps, "team/a")

    values = [body["data"] for path, body in client.requests if "/team/" in path]
    assert values == ["written", "undone", "written"]


async def test_a_plan_may_end_after_the_writers_have_stopped(state):
    """The actor applies events until the Lease has been handed over."""
    steps = Steps(state, client := FakeClient())
    async with running(steps.run):
        await write(state, steps, "team/a")
        abandon(state, steps)
        await eventually(lambda: len(client.requests) == 2)
        await write(state, steps, "team/b")

    abandon(state, steps)

    assert [body["data"] for _, body in client.requests] == ["written", "undone", "written"]
