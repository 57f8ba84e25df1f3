"""Pods arrive at a steady rate, and each is timed from its creation to its binding."""

import time
from statistics import median, quantiles
from typing import NamedTuple

import anyio

from muster.kube.client import Client
from muster.kube.credentials import load_credentials
from tests.bench.backlog import CREATORS, PODS_PATH
from tests.bench.race import until_bound, watch_bindings

PODS_PER_SECOND = 50


class Latency(NamedTuple):
    median_ms: float
    p99_ms: float


async def trickle(plane, backlog, name, contender):
    """One pod goes ahead, untimed, to show that the contender has started."""
    async with Client(await load_credentials(plane.kubeconfig), connections=CREATORS) as client:
        await backlog.create_nodes(client)
        first, *pods = backlog.pod_manifests(name)
        with contender(plane) as program:
            async with watch_bindings(client, 1) as bindings:
                await client.request("POST", PODS_PATH, first)
                await until_bound(program, bindings)
            async with watch_bindings(client, backlog.pods) as bindings:
                sent_at = await _create_steadily(client, pods)
                await until_bound(program, bindings)
    latencies = [1000 * (bindings.seen_at[name] - at) for name, at in sent_at.items()]
    return Latency(median(latencies), quantiles(latencies, n=100)[-1])


async def _create_steadily(client, pods):
    sent_at, start = {}, anyio.current_time()
    async with anyio.create_task_group() as tasks:
        for number, pod in enumerate(pods):
            await anyio.sleep_until(start + number / PODS_PER_SECOND)
            sent_at[pod["metadata"]["name"]] = time.monotonic()
            tasks.start_soon(client.request, "POST", PODS_PATH, pod)
    return sent_at
