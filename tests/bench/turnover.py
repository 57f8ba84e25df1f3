"""On a full cluster pods end one at a time, and each gang that starts is followed by a like one."""

import time
from contextlib import suppress
from statistics import median
from typing import NamedTuple

import anyio

from muster.kube.client import ApiError
from tests.bench.bindings import RaceError, administrator, watch_bindings
from tests.bench.contenders import run_muster
from tests.bench.full_cluster import FullCluster, pods_path
from tests.bench.processes import cpu_seconds, until_idle, writes

_ENDS = 100
_PAUSE_SECONDS = 0.25
_IDLE_SECONDS = 20  # Long enough for the periodic retry to be under way.


class Turnover(NamedTuple):
    cpu_ms_per_end: float
    end_to_bind_ms: float
    idle_cpu_percent: float
    ends_with_a_bind: int
    writes_per_end: float


async def turn_over(plane, nodes, gangs):
    async with administrator(plane) as client:
        cluster = FullCluster(client, nodes)
        await cluster.create()
        backlog = [(shape, cluster.pods_of(*shape)) for shape in cluster.draw_gangs(gangs)]
        await cluster.submit(each for _, pods in backlog for each in pods)
        async with watch_bindings(client, "/api/v1/pods") as bindings:
            with run_muster(plane) as program:
                await until_idle(program)
                before, written = cpu_seconds(program), await writes(client)
                delays = await _end_pods(client, cluster, backlog, bindings)
                await until_idle(program)
                ended, written = cpu_seconds(program), await writes(client) - written
                await anyio.sleep(_IDLE_SECONDS)
                idle = cpu_seconds(program) - ended
    if not delays:
        raise RaceError("no pod's end led to a bind")
    return Turnover(
        1000 * (ended - before) / _ENDS,
        1000 * median(delays),
        100 * idle / _IDLE_SECONDS,
        len(delays),
        written / _ENDS,
    )


async def _end_pods(client, cluster, backlog, bindings):
    """The time from each end to the next bind. A node that is kept for a large gang has none."""
    waiting = {pods[0]["metadata"]["name"]: shape for shape, pods in backlog}
    delays = []
    for pod in cluster.running[:_ENDS]:
        seen, ended_at = len(bindings.seen_at), time.monotonic()
        with suppress(ApiError):  # It may have been evicted.
            await client.request("DELETE", f"{pods_path(pod)}/{pod['metadata']['name']}")
        await anyio.sleep(_PAUSE_SECONDS)
        started = list(bindings.seen_at)[seen:]
        delays += [bindings.seen_at[name] - ended_at for name in started[:1]]
        for shape in [waiting.pop(name) for name in waiting.keys() & bindings.seen_at.keys()]:
            pods = cluster.pods_of(*shape)
            waiting[pods[0]["metadata"]["name"]] = shape
            await cluster.submit(pods)
    return delays
