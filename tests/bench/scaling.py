"""What one run of `muster simulate` costs, measured from outside its process."""

import json
import os
import subprocess
import tempfile
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from muster.model.wire import timestamp
from tests.bench.bindings import RaceError
from tests.bench.week import CARDS, HOUR, START, workload
from tests.support.manifests import gang, nodes, pod, queue, slice_of, sliced_node
from tests.support.service import MUSTER

# On each node's account, 8 pods with a GPU and 22 with none, all in gangs.
_GANGS = ([1] * 8, [0] * 11, [0] * 11)
_MONTH_NODES, _MONTH_JOBS = 180, 20_000
_SLICE_SIZES = 40


class Cost(NamedTuple):
    cpu_seconds: float  # Beyond that of a run with one pod, so that start-up hides no growth.
    cpu_ms_per_pod: float
    memory_kib_per_pod: float


def simulate(manifests, muster=MUSTER):
    """`manifests` gives the objects, and every pod that they make must be bound."""
    pods, usage = _run(muster, manifests())
    _, least = _run(muster, [*nodes(1, 1), pod("one", 1)])
    cpu = usage.ru_utime + usage.ru_stime
    return Cost(cpu - least.ru_utime - least.ru_stime, 1000 * cpu / pods, usage.ru_maxrss / pods)


def measure(*command):
    """A command's output and its use of resources."""
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen(command, stdout=output) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RaceError(f"muster {command[1]} failed")
        output.seek(0)
        return output.read(), usage


def _run(muster, manifests):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cluster.json")
        # Object by object, since a child's peak memory starts from that of its parent.
        with path.open("w") as file:
            file.write('{"kind": "List", "apiVersion": "v1", "items": [')
            file.writelines(("," if at else "") + json.dumps(e) for at, e in enumerate(manifests))
            file.write("]}")
        output, usage = measure(muster, "simulate", "-f", path, "-o", "json")
    summary = json.JSONDecoder().raw_decode(output.rpartition(b'"summary":')[2].decode().lstrip())[
        0
    ]
    if summary["pending"]:
        raise RaceError(f"muster simulate left {summary['pending']} pods pending")
    return summary["pods"], usage


def gangs(node_count):
    yield from nodes(node_count, CARDS)
    for number in range(len(_GANGS) * node_count):
        sizes = _GANGS[number % len(_GANGS)]
        yield from gang(f"job{number}", sizes, requests={"cpu": 1, "memory": "2Gi"})


def queues(count):
    """Each is guaranteed the one GPU that its pod asks for."""
    yield from nodes(-(-count // CARDS), CARDS)
    for name in (f"q{number}" for number in range(count)):
        yield queue(name, guarantee=1)
        yield pod(name, 1, annotations={"muster.dev/queue": name})


def reclaims(count):
    """Borrowers hold every GPU, and then the queue that is guaranteed them asks for each."""
    yield from nodes(count // CARDS, CARDS)
    yield queue("owner", guarantee=count)
    for number in range(count):
        yield pod(f"borrower-{number}", 1, nodeName=f"n{number // CARDS + 1}")
        yield pod(f"owner-{number}", 1, annotations={"muster.dev/queue": "owner"})


def slices(count):
    """They take about two thirds of the cards' memory."""
    yield from (sliced_node(f"n{number}", CARDS, gb=80) for number in range(count // 20))
    for number in range(count):
        yield pod(f"slice-{number}", requests=slice_of(1 + number * 7 % _SLICE_SIZES))


def month():
    """The jobs of `week`, from four teams, at 90% load."""
    yield from nodes(_MONTH_NODES, CARDS)
    jobs = workload(1, _MONTH_NODES, 0.9, 0.7, 4, span=32 * 24 * HOUR)
    assert len(jobs) >= _MONTH_JOBS
    for job in islice(jobs, _MONTH_JOBS):
        settings = {"simulated-runtime": f"{round(job.seconds)}s"}
        settings |= {"max-runtime": f"{job.max_runtime}s"} if job.max_runtime else {}
        metadata = {"namespace": job.team, "creationTimestamp": timestamp(START + job.arrives)}
        yield from gang(
            job.name, [job.gpus_each] * job.members, settings=settings, metadata=metadata
        )
