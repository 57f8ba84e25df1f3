"""One contender drains one backlog, measured from outside its process."""

import asyncio
import re
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio
import msgspec
import psutil
from prometheus_client.parser import text_string_to_metric_families

from muster.kube.client import Client
from muster.kube.credentials import load_credentials
from muster.kube.watch import Updated, Watch
from tests.bench.backlog import CREATORS, PODS_PATH

_BOUND_PODS = f"{PODS_PATH}?fieldSelector=spec.nodeName!%3D"
_STALL_SECONDS = 120
_QUIET_SECONDS = 3
_POLL_SECONDS = 0.5
_WRITE_VERBS = {"POST", "PUT", "PATCH", "APPLY", "DELETE"}
# Leases and the like are left out: the API server writes its own, and none grows with the backlog.
_COUNTED = {"pods", "bindings", "events", "podgroups", "resourceclaims"}


class RaceError(Exception):
    """The contender did not do the job, so there is nothing to report."""


@dataclass(frozen=True)
class Result:
    """CPU and writes count from the contender's start, so that work done ahead is not hidden."""

    startup_seconds: float
    pods_per_second: float
    cpu_ms_per_pod: float
    peak_memory_mib: float
    writes_per_pod: float
    bound_seconds: float
    drained_seconds: float
    drained_cpu_ms_per_pod: float
    drained_writes_per_pod: float


@dataclass(frozen=True)
class _Sample:
    at: float
    cpu_seconds: float
    writes: float


class _Named(msgspec.Struct, rename="camel", gc=False):
    name: str = ""
    node_name: str = ""


class _Pod(msgspec.Struct, gc=False):
    metadata: _Named
    spec: _Named


class _Bindings:
    """Notes when each pod's binding is first seen."""

    def __init__(self, expected):
        self.nodes, self.seen_at = {}, {}
        self.first_at = self.last_at = None
        self.complete = anyio.Event()
        self._expected = expected
        self._decode = msgspec.json.Decoder(_Pod).decode

    async def observe(self, changes):
        if self.complete.is_set():
            return
        self.last_at = time.monotonic()
        self.first_at = self.first_at or self.last_at
        for pod in (self._decode(change.raw) for change in changes if isinstance(change, Updated)):
            self.nodes[pod.metadata.name] = pod.spec.node_name
            self.seen_at.setdefault(pod.metadata.name, self.last_at)
        if len(self.nodes) == self._expected:
            self.complete.set()


@asynccontextmanager
async def watch_bindings(client, expected):
    bindings = _Bindings(expected)
    watch = Watch(client, _BOUND_PODS, bindings.observe)
    watching = asyncio.create_task(watch.run())
    try:
        await watch.synced.wait()
        yield bindings
    finally:
        watching.cancel()


async def race(plane, backlog, name, contender):
    async with Client(await load_credentials(plane.kubeconfig), connections=CREATORS) as client:
        await backlog.create(client, name)
        setup_writes = await _writes(client)
        async with watch_bindings(client, backlog.pods) as bindings:
            started_at = time.monotonic()
            with contender(plane) as program:
                await until_bound(program, bindings)
                memory_mib = _peak_memory_mib(program)
                bound = await _sample(client, program, at=bindings.last_at)
                drained = await _until_quiet(client, program, bound)
        if mistake := await backlog.mistake(client, bindings.nodes):
            raise RaceError(f"{name} {mistake}")

    if bindings.last_at == bindings.first_at:
        raise RaceError("the backlog is too small to time")
    return Result(
        startup_seconds=bindings.first_at - started_at,
        pods_per_second=backlog.pods / (bindings.last_at - bindings.first_at),
        cpu_ms_per_pod=1000 * bound.cpu_seconds / backlog.pods,
        peak_memory_mib=memory_mib,
        writes_per_pod=(bound.writes - setup_writes) / backlog.pods,
        bound_seconds=bindings.last_at - bindings.first_at,
        drained_seconds=drained.at - bindings.first_at,
        drained_cpu_ms_per_pod=1000 * drained.cpu_seconds / backlog.pods,
        drained_writes_per_pod=(drained.writes - setup_writes) / backlog.pods,
    )


async def until_bound(program, bindings):
    began_at = time.monotonic()
    while not bindings.complete.is_set():
        stalled = time.monotonic() - (bindings.last_at or began_at) > _STALL_SECONDS
        if stalled or program.process.poll() is not None:
            log = "\n".join(program.log.splitlines()[-20:])
            raise RaceError(f"{program.name} stopped after {len(bindings.nodes)} pods:\n{log}")
        with anyio.move_on_after(_POLL_SECONDS):
            await bindings.complete.wait()


async def _until_quiet(client, program, last):
    """The first sample that has all of the contender's writes."""
    while time.monotonic() - last.at < _QUIET_SECONDS:
        await anyio.sleep(_POLL_SECONDS)
        sample = await _sample(client, program, at=time.monotonic())
        if sample.writes > last.writes:
            last = sample
    return last


async def _sample(client, program, at):
    cpu = psutil.Process(program.process.pid).cpu_times()
    return _Sample(at, cpu.user + cpu.system, await _writes(client))


async def _writes(client):
    """Write requests so far, failed ones too, by the API server's own count."""
    page = (await client.request("GET", "/metrics")).decode()
    lines = "\n".join(re.findall(r"^apiserver_request_total\{.*", page, re.MULTILINE))
    return sum(
        sample.value
        for family in text_string_to_metric_families(lines)
        for sample in family.samples
        if sample.labels["verb"] in _WRITE_VERBS and sample.labels["resource"] in _COUNTED
    )


def _peak_memory_mib(program):
    status = Path(f"/proc/{program.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1024
