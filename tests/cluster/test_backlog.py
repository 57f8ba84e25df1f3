"""Waiting work costs few cycles, and costs other tenants and the Lease nothing."""

import random
import re

import anyio
import pytest

from tests.support.gangs import Gangs, condition_of
from tests.support.manifests import gang, nodes, pod, queue
from tests.support.outcomes import bound, waiting
from tests.support.teams import add_namespace, serve_queues
from tests.support.waiting import eventually
from tests.support.workloads import in_namespace, in_queue

QUEUES, GANGS = 30, 200


async def cycles(service):
    _, text = await service.get("/metrics")
    return sum(map(float, re.findall(r"^muster_cycles_total\S* (\S+)$", text, re.MULTILINE)))


async def create_at_once(cluster, manifests):
    async with anyio.create_task_group() as tasks:
        for first in range(8):
            tasks.start_soon(cluster.create_all, manifests[first::8])


async def term(cluster):
    """Changes whenever the Lease is taken, even by the replica that last held it."""
    spec = (await cluster.get("Lease", "muster"))["spec"]
    return spec["holderIdentity"], spec.get("acquireTime"), spec.get("leaseTransitions")


async def test_a_backlog_is_told_why_it_waits_and_freed_room_wakes_little_of_it(cluster):
    await serve_queues(cluster)
    teams = [f"q{n}" for n in range(QUEUES)]
    # The queue `last` has the highest share, so its pod is tried after all that a change wakes.
    running = [pod("last", requests={"cpu": 1}, nodeName="n1", **in_queue("last"))]
    for n, team in enumerate(teams * 2):
        running.append(pod(f"running{n}", 4, nodeName=f"n{n // 2 + 1}", **in_queue(team)))
    tree = [queue("last", weight=0.001), *(queue(team, guarantee=1) for team in teams)]
    await create_at_once(cluster, [*nodes(QUEUES, 8), *tree, *running])
    service = await cluster.start_muster()
    before = await term(cluster)

    choose, backlog = random.Random(0).choice, []
    for n in range(GANGS):
        gpus = [choose([1, 2, 4, 8])] * choose([1, 2, 3, 4])
        backlog += gang(f"w{n}", gpus, **in_queue(teams[n % QUEUES]))
    await create_at_once(cluster, backlog)

    async def all_are_told():
        await anyio.sleep(1)  # Each list is large.
        pods = await cluster.list("Pod", fieldSelector="spec.nodeName=")
        reasons = {condition_of(each, "PodScheduled").get("reason") for each in pods}
        return reasons == {"Unschedulable"}

    async def catch_up(name):
        await cluster.create(pod(name, **in_queue("last")))
        await bound(cluster, name)

    await eventually(all_are_told, within_seconds=180)
    await catch_up("before")
    at_rest = await cycles(service)
    await cluster.force_delete("Pod", "running0")
    await catch_up("after")
    assert await cycles(service) - at_rest < GANGS / 4
    assert await term(cluster) == before


@pytest.mark.parametrize("time", ["1ns", "1ms"])
async def test_a_tiny_wait_time_does_not_set_the_pace(cluster, time):
    other = await add_namespace(cluster, "other")
    await cluster.create_all(nodes(2, 8))
    service = await cluster.start_muster()
    before, began = await term(cluster), anyio.current_time()
    await cluster.create_all(gang("g", [8] * 3, settings={"mode": "NonStrict", "wait-time": time}))
    await waiting(cluster, "g-0", "Unschedulable")
    await cluster.create(pod("other", 1, **in_namespace(other)))
    await Gangs(cluster).bound("other", 1, namespace=other)
    assert await cycles(service) < 15 + 3 * (anyio.current_time() - began)
    assert await term(cluster) == before


async def test_a_gang_group_at_the_limit_starts_in_one_cycle_beside_other_tenants(cluster):
    other = await add_namespace(cluster, "other")
    await create_at_once(cluster, nodes(50, 8))
    service = await cluster.start_muster()
    before = await term(cluster)
    names = [f"g-{n}" for n in range(100)]
    settings = {"gang-group": ",".join(names)}
    members = [each for name in names for each in gang(name, [1] * 3, settings=settings)]
    await create_at_once(cluster, members)
    await cluster.create(pod("other", 1, **in_namespace(other)))
    await Gangs(cluster).bound("other", 1, namespace=other)
    assert (await service.get("/healthz"))[0] == 200
    await Gangs(cluster).bound("g", len(members))
    placed = await cluster.list("Pod")
    assert len({each["metadata"]["annotations"]["muster.dev/trace-id"] for each in placed}) == 1
    assert await term(cluster) == before
