"""What `muster explain` costs for the last of many gangs that wait on a full cluster."""

import json
from typing import NamedTuple

import anyio

from tests.bench.bindings import RaceError, administrator
from tests.bench.contenders import run_muster
from tests.bench.full_cluster import TEAMS, FullCluster
from tests.bench.processes import until_idle
from tests.bench.scaling import measure
from tests.support.service import MUSTER


class Answer(NamedTuple):
    cpu_seconds: float


async def explain_last(plane, nodes, gangs):
    async with administrator(plane) as client:
        cluster = FullCluster(client, nodes)
        await cluster.create()
        await cluster.submit(
            each for shape in cluster.draw_gangs(gangs - 1) for each in cluster.pods_of(*shape)
        )
        await anyio.sleep(1)  # Creation times count whole seconds.
        last = cluster.pods_of(TEAMS[0], 4, 8)
        await cluster.submit(last)
    with run_muster(plane) as program:
        await until_idle(program)
        name = f"{TEAMS[0]}/{last[0]['metadata']['name']}"
        output, usage = measure(
            MUSTER, "explain", name, "--kubeconfig", plane.kubeconfig, "-o", "json"
        )
    answer, cpu_seconds = json.loads(output), usage.ru_utime + usage.ru_stime
    if late := [note for note in answer["notes"] if "--timeout" in note]:
        raise RaceError(
            f"muster explain ran out of time, with {cpu_seconds:.1f} s of CPU: {late[0]}"
        )
    if not (answer["planned"] and answer["place"]):
        raise RaceError(f"muster explain made no plan: {answer['notes']}")
    return Answer(cpu_seconds)
