"""The meter of GPU time, through the core."""

import random
from collections import Counter

import pytest

from muster.model.usage import DAY, HOUR, Usage, UsageKey, summed
from muster.state import events
from tests.support.core import Core
from tests.support.manifests import node, pod, queue

PRODUCT = "nvidia.com/gpu.product"


def in_queue(name, queue, gpus=0, namespace="default", **options):
    labels = {"muster.dev/queue": queue}
    return pod(name, gpus, labels=labels, metadata={"namespace": namespace}, **options)


def history(core):
    return core.state.views.meter.history(core.now)


def totals(core):
    return summed(row for each in history(core).buckets for row in each.rows.items())


def restart(core, stored):
    core.restart()
    core.state.apply(events.UsageLoaded(stored), core.now)


@pytest.mark.parametrize("seed", range(6))
def test_the_meter_agrees_with_a_plain_integral(seed):
    chance = random.Random(seed)
    guarantees, models = {"a": 3, "b": 0, "c": 5}, {"n1": "H100", "n2": "L4"}
    core = Core(
        *(node(name, gpus=64, labels={PRODUCT: model}) for name, model in models.items()),
        queue("top"),
        *(queue(name, guarantee=gpus, parent="top") for name, gpus in guarantees.items()),
    )
    running, used, borrowed = {}, Counter(), Counter()
    for step in range(60):
        draw = chance.random()
        if draw < 0.5:
            key = chance.choice("abc"), chance.choice("xy")
            gpus, where = chance.randint(1, 3), chance.choice([*models])
            selector = {PRODUCT: models[where]}
            core.add(in_queue(f"p{step}", key[0], gpus, key[1], nodeSelector=selector))
            running[f"{key[1]}/p{step}"] = UsageKey(*key, models[where]), gpus
        elif draw < 0.8 and running:
            del running[name := chance.choice([*running])]
            core.delete("Pod", name) if draw < 0.65 else core.set_phase("Succeeded", name)
        elif draw < 0.9:
            guarantees["a"] = chance.randint(1, 6)
            core.patch("Queue", "a", queue("a", guarantee=guarantees["a"]))
        seconds = chance.choice([0, 1, 7, 100, 5 * HOUR, 9 * DAY])
        if draw >= 0.9:  # Nobody leads for a while.
            stored = history(core)
            core.now += seconds
            restart(core, stored)
        else:
            core.wait(seconds)
        for key, gpus in running.values():
            whole = sum(each for other, each in running.values() if other.queue == key.queue)
            used[key] += gpus * seconds
            borrowed[key] += gpus * seconds * max(1 - guarantees[key.queue] / whole, 0)

    found = totals(core)
    assert {key: row.used for key, row in found.items() if row.used} == pytest.approx(+used)
    for key, row in found.items():
        assert row.borrowed == pytest.approx(borrowed[key], abs=1e-3)
    assert sum(found.values(), Usage()).held == 0


def test_a_queue_has_used_what_those_below_it_have():
    teams = queue("top"), queue("a", parent="top"), queue("b", parent="top")
    core = Core(node("n1", gpus=8), *teams, in_queue("p", "a", 2), in_queue("q", "b", 1))
    began = core.now
    core.wait(3 * DAY)
    restart(core, history(core))
    core.delete("Pod", "q")
    core.wait(10)
    meter = core.state.views.meter
    assert meter.used_since("top", began) == pytest.approx(9 * DAY + 20)
    assert meter.used_since("b", core.now - DAY - 10) == pytest.approx(DAY)
    assert (meter.gpus("top"), meter.gpus("b")) == (2, 0)
