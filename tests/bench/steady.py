"""Pods arrive at a steady rate, and each is timed from its creation to its binding."""

import time
from statistics import median, quantiles
from typing import NamedTuple

import anyio

from tests.bench.backlog import PODS_PATH
from tests.bench.bindings import administrator, watch_bindings

PODS_PER_SECOND = 50


class Latency(NamedTuple):
    median_ms: float
    p99_ms: float
    worst_ms: float

    @classmethod
    def of(cls, sent_at, bindings):
        waits = [1000 * (bindings.seen_at[name] - at) for name, at in sent_at.items()]
        return cls(median(waits), quantiles(waits, n=100, method="inclusive")[-1], max(waits))


async def trickle(plane, backlog, name, contender):
    """One pod goes ahead, untimed, to show that the contender has started."""
    async with administrator(plane) as client, watch_bindings(client) as bindings:
        await backlog.create_nodes(plane, client)
        first, *pods = backlog.pod_manifests(name)
        with contender(plane) as program:
            await client.request("POST", PODS_PATH, first)
            await bindings.until(1, program)
            sent_at = await create_steadily(client, pods, PODS_PER_SECOND)
            await bindings.until(backlog.pods, program)
    return Latency.of(sent_at, bindings)


async def create_steadily(client, pods, per_second):
    """Returns when each was sent, by name."""
    sent_at, start = {}, anyio.current_time()
    async with anyio.create_task_group() as tasks:
        for number, pod in enumerate(pods):
            await anyio.sleep_until(start + number / per_second)
            sent_at[pod["metadata"]["name"]] = time.monotonic()
            tasks.start_soon(client.request, "POST", PODS_PATH, pod)
    return sent_at
