"""GPU-hours from a running service, through its store, to `muster usage`."""

import csv
import io
import json
import time

import anyio
import pytest
from prometheus_client.parser import text_string_to_metric_families

from muster.kube.wire.gpu_hours import KEY, read_gpu_hours, write_gpu_hours
from muster.kube.wire.publication import CONFIG_MAP
from muster.model.usage import Bucket, Usage, UsageHistory, UsageKey, summed
from muster.sandbox.definitions import queue_definition
from tests.support.command import complaint, muster
from tests.support.manifests import node, pod, queue
from tests.support.outcomes import bound
from tests.support.proxy import answer, relay
from tests.support.teams import add_namespace
from tests.support.waiting import eventually, eventually_passes

STORE = "muster-gpu-hours"
GPU = "nvidia.com/gpu"
L4 = {"nvidia.com/gpu.product": "NVIDIA-L4"}


async def usage(cluster, *args, kubeconfig=None):
    where = "--scheduler-namespace", cluster.namespace
    args = "usage", "--kubeconfig", kubeconfig or cluster.kubeconfig, *where, *args
    return await anyio.to_thread.run_sync(muster, *args)


async def stored(cluster):
    """The history, and its sums by queue."""
    data = (await cluster.get("ConfigMap", STORE) or {}).get("data", {})
    assert KEY in data
    history = read_gpu_hours(data[KEY])
    return history, summed((k.queue, v) for each in history.buckets for k, v in each.rows.items())


async def store(cluster, text):
    await cluster.force_delete("ConfigMap", STORE)
    header = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": STORE}}
    await cluster.create(header | {"data": {KEY: text}})


async def series(service):
    _, text = await service.get("/metrics", probe=True)
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {" ".join([each.name, *sorted(each.labels.values())]): each.value for each in samples}


async def test_use_is_counted_once_through_a_crash_and_a_failover(cluster):
    definition = queue_definition()
    if not await cluster.get(definition["kind"], definition["metadata"]["name"]):
        await cluster.create(definition)
    await cluster.create_all(
        [queue("red", guarantee=4), queue("007"), node("n", gpus=4, labels=L4)]
    )
    first = await cluster.start_muster("--no-leader-elect")
    await cluster.create(pod("guest", 3, labels={"muster.dev/queue": "007"}))
    await bound(cluster, "guest")

    async def shows(name, least):
        assert (await series(first)).get(name, 0) >= least

    await eventually_passes(lambda: shows("muster_gpu_borrowed_seconds_total 007 NVIDIA-L4", 3))
    await cluster.create(pod("owner", 4, labels={"muster.dev/queue": "red"}))
    # With no kubelet, the victim is slow to exit. One of the four GPUs is idle meanwhile.
    await eventually_passes(lambda: shows("muster_gpu_held_seconds_total NVIDIA-L4 red", 1))
    now = await series(first)
    parts = [now[f"muster_queue_{part} {GPU} red"] for part in ("used", "running", "held")]
    assert parts == [4, 0, 4]
    assert now[f"muster_running_gpus 007 NVIDIA-L4 {cluster.namespace}"] == 3
    assert now["muster_start_wait_seconds_bucket +Inf 007"] == 1
    before = time.time()
    await cluster.force_delete("Pod", "guest")
    await bound(cluster, "owner")
    after = time.time()

    async def has_stored_the_owner():
        assert (await stored(cluster))[1].get("red", Usage()).used

    await eventually_passes(has_stored_the_owner)
    first.kill()
    leader = await cluster.start_muster()
    standby = await cluster.start_muster()
    assert await leader.terminate() == 0
    await eventually(lambda: "leading" in standby.log)
    assert await standby.terminate() == 0

    history, sums = await stored(cluster)
    assert history.end - after - 2 <= sums["red"].used / 4 <= history.end - before + 2
    assert (sums["red"].borrowed, sums["red"].lost, sums["red"].held > 0) == (0, 0, True)
    assert 0 < sums["007"].lost <= sums["007"].used + 3
    assert sums["007"].borrowed == sums["007"].used
    fair_shares = (await cluster.get("ConfigMap", "muster-usage"))["data"]
    assert ([*fair_shares], json.loads(fair_shares["usage.json"])["version"]) == (["usage.json"], 1)

    table = (await usage(cluster)).stdout.splitlines()
    assert [line.split()[0] for line in table] == ["GPU-hours", "QUEUE", "007", "red", "TOTAL"]
    rows = csv.DictReader(io.StringIO((await usage(cluster, "-o", "csv")).stdout))
    assert [(each["queue"], each["starts"]) for each in rows] == [("'007", "1"), ("red", "1")]
    result = await usage(cluster, "--by", "namespace", "-n", cluster.namespace, "-o", "json")
    [row] = json.loads(result.stdout)["rows"]
    assert (row["name"], row["model"]) == (cluster.namespace, "NVIDIA-L4")
    hours = sum(each.used for each in sums.values()) / 3600
    assert row["used_gpu_hours"] == pytest.approx(hours, abs=1e-4)


async def test_nothing_that_is_stored_is_overwritten_unread(cluster, proxy):
    def is_store(method):
        return lambda call: call.method == method and call.path.endswith(STORE)

    now, rows = int(time.time()), {UsageKey("old", "ns", "L4"): Usage(7200)}
    earlier = write_gpu_hours(UsageHistory(now - 90, now - 30, [Bucket(now - 90, now - 30, rows)]))
    await store(cluster, earlier)
    await cluster.create_all([node("n", gpus=4), pod("p", 1)])
    proxy.inject(answer(500), when=is_store("GET"), times=1)
    newer, statuses = '{"version": 2}', []

    async def overtake(call):
        """Another leader writes between this one's read and its write."""
        await cluster.patch("ConfigMap", STORE, {"data": {KEY: newer}})
        statuses.append((response := await relay(call)).status)
        return response

    proxy.inject(overtake, when=is_store("PATCH"), times=1)
    service = await cluster.start_muster("--no-leader-elect", kubeconfig=proxy.kubeconfig)
    assert "cannot load the GPU-hours" in service.log
    await eventually(lambda: statuses)
    assert statuses == [409]
    [sent] = filter(is_store("PATCH"), proxy.calls)
    history = read_gpu_hours(json.loads(sent.body)["data"][KEY])
    assert (history.start, history.buckets[0].rows) == (now - 90, rows)
    assert await service.terminate() == 0
    assert (await cluster.get("ConfigMap", STORE))["data"] == {KEY: newer}
    assert "it has version 2" in complaint(await usage(cluster))

    await store(cluster, "{")
    service = await cluster.start_muster("--no-leader-elect")
    assert await service.terminate() == 0
    assert (await cluster.get("ConfigMap", STORE))["data"]["unreadable"] == "{"
    assert (await stored(cluster))[0].start >= now


async def test_the_command_names_the_installations_that_it_sums(cluster, cli):
    service = await cluster.start_muster("--no-leader-elect")
    assert await service.terminate() == 0
    await store(cluster, write_gpu_hours(UsageHistory(0, int(time.time()))))
    assert (await cli("usage")).stderr == ""
    other = await add_namespace(cluster, "other")
    for name in (CONFIG_MAP, STORE):
        copy = {"metadata": {"name": name, "namespace": other}}
        await cluster.create(await cluster.get("ConfigMap", name) | copy)
    assert f"{other}/muster" in (await cli("usage")).stderr


async def test_the_command_says_why_it_has_no_figures(cluster):
    assert f"no usage is stored in {cluster.namespace} yet" in complaint(await usage(cluster))
    await store(cluster, write_gpu_hours(UsageHistory(0, 86400)))
    assert "ends at 1970-01-02T00:00:00Z, before --since" in complaint(await usage(cluster))
    await cluster.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "x"}})
    stranger = await cluster.service_account_kubeconfig("x")
    refusal = complaint(await usage(cluster, kubeconfig=stranger))
    assert f"you may not get the ConfigMap {STORE} in {cluster.namespace}" in refusal
