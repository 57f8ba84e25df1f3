"""Measures a contender's process, and its writes, from outside. Linux only."""

import re
import time
from pathlib import Path

import anyio
from prometheus_client.parser import text_string_to_metric_families

_WRITE_VERBS = {"POST", "PUT", "PATCH", "APPLY", "DELETE"}
# Leases and the like are left out: the API server writes its own, and none grows with the backlog.
_COUNTED = {"pods", "bindings", "events", "podgroups", "resourceclaims"}
_IDLE_SHARE = 0.1
_IDLE_SECONDS = 2


def cpu_seconds(program):
    # The clock that clock_getcpuclockid(3) names. /proc counts only hundredths of a second.
    return time.clock_gettime((~program.process.pid << 3) | 2)


def peak_memory_mib(program):
    status = Path(f"/proc/{program.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1024


async def until_idle(program):
    while True:
        before = cpu_seconds(program)
        await anyio.sleep(_IDLE_SECONDS)
        if cpu_seconds(program) - before < _IDLE_SHARE * _IDLE_SECONDS:
            return


async def writes(client):
    """Write requests so far, failed ones too, by the API server's own count."""
    page = (await client.request("GET", "/metrics")).decode()
    lines = "\n".join(re.findall(r"^apiserver_request_total\{.*", page, re.MULTILINE))
    return sum(
        sample.value
        for family in text_string_to_metric_families(lines)
        for sample in family.samples
        if sample.labels["verb"] in _WRITE_VERBS and sample.labels["resource"] in _COUNTED
    )
