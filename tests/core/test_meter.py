"""The meter of GPU time, through the core."""

import random
from collections import Counter

import pytest

from muster.kube.wire.gpu_hours import read_gpu_hours, write_gpu_hours
from muster.model.resources import GPU
from muster.model.usage import DAY, HOUR, Usage, UsageKey, summed
from muster.runtime.queue_status import status_of
from muster.state import events
from tests.support import claims
from tests.support.core import Core
from tests.support.jobs import Admitting
from tests.support.manifests import gang, node, pod, queue, queued_job, slice_of, sliced_node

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


def by(field, core, figure="used"):
    rows = ((getattr(key, field), getattr(row, figure)) for key, row in totals(core).items())
    return pytest.approx({name: amount for name, amount in summed(rows).items() if amount})


def test_a_slice_is_its_share_and_a_pod_counts_until_it_has_exited():
    core = Core(sliced_node("s", gb=16, labels={PRODUCT: "T4"}), pod("p", requests=slice_of(4)))
    core.add(pod("cpu"), node("n", gpus=1), pod("foreign", 1, scheduler="other", nodeName="n"))
    core.wait(100)
    core.terminate("p")
    core.wait(20)
    core.set_phase("Failed", "p")
    core.wait(100)
    assert by("model", core) == {"T4": 30}
    assert [*sum(totals(core).values(), Usage()).waits.values()] == [1]


def test_a_claimed_card_counts_under_the_name_that_a_label_would_give_it():
    core = claims.Claiming(*claims.device_nodes(1, 4))
    core.add(pod("p", **claims.from_template("two")))
    core.wait(50)
    assert by("model", core) == {claims.H100.replace(" ", "-"): 100}


@pytest.mark.parametrize(
    ("guarantee", "borrowed"),
    [
        ({GPU: 3}, {"H100": 1.2, "L4": 0.8}),
        ({GPU: 6}, {}),
        ({f"{GPU}@H100": 1}, {"H100": 2, "L4": 2}),
        ({f"{GPU}@H100": 3, GPU: 1}, {"L4": 1}),
        ({"cpu": 1}, {"H100": 3, "L4": 2}),
    ],
)
def test_borrowed_is_what_the_status_of_the_queue_says(guarantee, borrowed):
    core = Core(queue("a", guarantee=guarantee), queue("b", guarantee=1))
    for model, gpus in (("H100", 3), ("L4", 2)):
        core.add(node(model.lower(), gpus=gpus, labels={PRODUCT: model}))
        core.add(in_queue(model.lower(), "a", gpus))
    core.wait(1)
    assert by("model", core, "borrowed") == borrowed
    status = status_of(core.state.views.accounts, "a", Counter())
    assert float(status.borrowed.get(GPU, 0)) == sum(borrowed.values())


def test_an_eviction_loses_what_had_run_and_its_room_is_not_idle_while_the_victim_exits():
    core = Core(node("n", gpus=4), queue("a"), queue("b", guarantee=4), in_queue("guest", "a", 3))
    core.lingers = True
    core.wait(600)
    core.add(in_queue("owner", "b", 4))
    core.wait(20)
    assert core.state.views.held()["b"][GPU] == core.state.views.accounts.used("b")[GPU]
    core.delete("Pod", "guest")
    core.wait(5)
    assert by("queue", core) == {"a": 3 * 620, "b": 4 * 5}
    assert by("queue", core, "borrowed") == {"a": 3 * 620}
    assert by("queue", core, "lost") == {"a": 3 * 600}
    assert by("queue", core, "held") == {"b": 1 * 20}
    assert core.state.views.held() == {}


def test_only_the_drained_part_of_a_reservation_is_idle():
    core = Core(node("n", gpus=4), *(pod(name, 2, activeDeadlineSeconds=9000) for name in "pq"))
    core.add(*gang("big", [2, 2], metadata={"namespace": "team"}))
    core.wait(100)
    core.delete("Pod", "p")
    core.wait(30)
    core.delete("Pod", "q")
    core.wait(10)
    assert by("namespace", core, "held") == {"team": 2 * 30}
    waited = totals(core)[UsageKey("default", "team", "(unknown)")]
    assert sum(waited.waits.values()) == 1
    assert waited.wait_seconds(0.5) == pytest.approx(130, rel=0.19)


def test_a_suspended_job_has_waited_since_it_was_created():
    core = Admitting(node("n", gpus=8), queue("a", limit=1), in_queue("p", "a", 1, "first"))
    core.add(queued_job("job", "a"))
    core.wait(HOUR)
    core.delete("Pod", "first/p")
    core.start("job")
    waited = totals(core)[UsageKey("a", "default", "(unknown)")]
    assert waited.wait_seconds(1) == pytest.approx(HOUR, rel=0.19)


@pytest.mark.parametrize("read_after", [None, 0, 500], ids=["before the term", "at once", "late"])
def test_a_replica_that_stood_by_counts_each_second_once(read_after):
    core = Core(node("n", gpus=8), in_queue("long", "default", 2, "long"))
    core.wait(100)
    stored = events.UsageLoaded(read_gpu_hours(write_gpu_hours(history(core))))
    core.wait(40)
    core.add(in_queue("later", "default", 1, "later"))
    core.state.apply(events.LeadershipLost(), core.now)
    counted = core.state.views.meter.totals(core.now)
    core.wait(60)
    assert core.state.views.meter.totals(core.now) == counted
    if read_after is None:
        core.state.apply(stored, core.now)
    core.state.apply(events.LeadershipGained(9), core.now)
    core.wait(read_after or 0)
    core.state.apply(stored, core.now)
    core.wait(1000 - (read_after or 0))
    assert by("namespace", core) == {"long": 2 * 1200, "later": 1060}


def test_buckets_are_compacted_outside_the_core_unless_nobody_does_that():
    core = Core(node("n", gpus=8), pod("p", 2))
    meter = core.state.views.meter
    core.wait(3 * DAY)
    stale = meter.uncompacted
    core.wait(HOUR)
    core.state.apply(events.UsageCompacted(stale, stale.compact()), core.now)
    old = meter.uncompacted
    core.state.apply(events.UsageCompacted(old, old.compact()), core.now)
    assert meter.uncompacted is None
    for _ in range(300):
        core.wait(HOUR)
    assert len(history(core).buckets) < 80
    assert by("queue", core) == {"default": 2 * (3 * DAY + 301 * HOUR)}


def test_the_counters_go_on_after_a_change_of_the_config():
    core = Core(node("n", gpus=8), pod("p", 2))
    core.wait(100)
    core.state.apply(events.LeadershipLost(reloading=True), core.now)
    core.state.apply(events.ConfigChanged(core.framework), core.now)
    assert [each.used for each in core.state.views.meter.totals(core.now).values()] == [200]
