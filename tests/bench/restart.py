"""How long a contender takes to its first bind, when it starts or takes over on a large cluster."""

import time
from typing import NamedTuple

import anyio

from muster.model.placements import (
    NO_SCALE_DOWN,
    PLACEMENT,
    TRACE_ID,
    VERSION,
    Placement,
    fingerprint,
)
from tests.bench.backlog import GPUS_PER_NODE, PODS_PATH, pod_name, post
from tests.bench.bindings import administrator, watch_bindings
from tests.bench.copies import replace_with_copies
from tests.bench.processes import peak_memory_mib, until_idle
from tests.bench.real_backlog import FIRST_NODE, RealBacklog, create_running
from tests.bench.real_size import real_pod
from tests.support.manifests import pod

_PLAN = "f" * 32


class Restart(NamedTuple):
    restart_seconds: float
    failover_seconds: float
    peak_memory_mib: float


async def fill(plane, nodes):
    """Each node runs two DaemonSet pods, and a gang of eight as Muster leaves it."""
    backlog = RealBacklog(nodes, nodes * GPUS_PER_NODE, gang_size=GPUS_PER_NODE)
    peers = tuple(fingerprint(str(each)) for each in range(GPUS_PER_NODE))
    now = int(time.time())
    record = Placement(_PLAN, 0, now, VERSION, _PLAN, GPUS_PER_NODE, preemptible=True, peers=peers)
    first = real_pod(next(backlog.pod_manifests("muster")))
    first["metadata"]["annotations"] |= NO_SCALE_DOWN | {PLACEMENT: record.dump(), TRACE_ID: _PLAN}
    first["spec"]["nodeName"] = FIRST_NODE
    renames = (
        backlog.renames(number * GPUS_PER_NODE + card)
        | {FIRST_NODE: name, _PLAN: f"{number + 1:032x}"}
        for number, name in enumerate(backlog.node_names)
        for card in range(GPUS_PER_NODE)
    )
    async with administrator(plane) as client:
        await backlog.create_nodes(plane, client)
        await post(client, "/api/v1/namespaces", {"metadata": {"name": "running"}})
        await replace_with_copies(
            plane, client, await create_running(client, "running", first), renames
        )


async def restart(plane, name, contender):
    """For the failover, the leader is told to stop while a standby is ready."""

    async def submit():
        probe = pod(pod_name(len(bindings.nodes)), requests={"cpu": "10m"}, scheduler=name)
        await client.request("POST", PODS_PATH, probe)

    async def seconds_to_bind(program, since):
        await bindings.until(len(bindings.nodes) + 1, program)
        return bindings.last_at - since

    async with administrator(plane) as client, watch_bindings(client) as bindings:
        await submit()
        started_at = time.monotonic()
        with contender(plane) as leader:
            restarted = await seconds_to_bind(leader, started_at)
            memory_mib = peak_memory_mib(leader)
            with contender(plane) as standby:
                await until_idle(standby)
                stopped_at = time.monotonic()
                leader.process.terminate()
                await anyio.to_thread.run_sync(leader.process.wait)
                await submit()
                failed_over = await seconds_to_bind(standby, stopped_at)
    return Restart(restarted, failed_over, memory_mib)
