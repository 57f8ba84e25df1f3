"""One contender drains one backlog, measured from outside its process."""

import math
import time
from dataclasses import dataclass

import anyio

from tests.bench.bindings import RaceError, administrator, watch_bindings
from tests.bench.processes import cpu_seconds, peak_memory_mib, until_idle, writes

_QUIET_SECONDS = 3
_POLL_SECONDS = 0.5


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
    cpu_ms_per_update: float


@dataclass(frozen=True)
class _Sample:
    at: float
    cpu_seconds: float
    writes: float


async def race(plane, backlog, name, contender):
    async with administrator(plane) as client:
        await backlog.create(plane, client, name)
        setup_writes = await writes(client)
        async with watch_bindings(client) as bindings:
            started_at = time.monotonic()
            with contender(plane) as program:
                await bindings.until(backlog.pods, program)
                bound = await _sample(client, program, at=bindings.last_at)
                drained = await _until_quiet(client, program, bound)
                per_update = await _cpu_per_update(client, program, backlog)
                memory_mib = peak_memory_mib(program)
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
        cpu_ms_per_update=1000 * per_update,
    )


async def _until_quiet(client, program, last):
    """The first sample that has all of the contender's writes."""
    while time.monotonic() - last.at < _QUIET_SECONDS:
        await anyio.sleep(_POLL_SECONDS)
        sample = await _sample(client, program, at=time.monotonic())
        if sample.writes > last.writes:
            last = sample
    return last


async def _cpu_per_update(client, program, backlog):
    before = cpu_seconds(program)
    if not (updates := await backlog.update_statuses(client)):
        return math.nan
    await until_idle(program)
    return (cpu_seconds(program) - before) / updates


async def _sample(client, program, at):
    return _Sample(at, cpu_seconds(program), await writes(client))
