"""Finds what keeps claims from getting devices, however many are free."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator

from muster.cli.devices import read_devices
from muster.cli.doctor.findings import Finding, Status
from muster.kube.reading import Reader
from muster.model.causes import Cause
from muster.model.errors import counted, listed
from muster.model.pods import Pod

# The claim controller has made a pod's claims within this time.
_PATIENCE_SECONDS = 60


async def check_devices(reader: Reader, pending: list[Pod]) -> AsyncIterator[Finding]:
    """Says nothing of a cluster that has neither devices nor pods that wait for any."""
    devices = await read_devices(reader)
    claimants = [pod for pod in pending if pod.shape.device_claims]
    if devices.refused:
        if claimants:
            message = f"Not checked: you may not list {', '.join(devices.refused)}."
            yield Finding(Status.UNKNOWN, message)
        return
    views = devices.on(await reader.nodes(), claimants)
    amender, overdue = views.catalog.amender, time.time() - _PATIENCE_SECONDS
    findings = [
        Finding(Status.WARNING, f"{text}.", names)
        for text, names in (amender.views.problems() if amender else ())
    ]
    stuck: dict[object, list[tuple[str, Cause]]] = defaultdict(list)
    for pod in map(views.amended, claimants):
        if (cause := pod.shape.devices and pod.shape.devices.obstacle) and pod.created < overdue:
            stuck[cause.key].append((str(pod), cause))
    for pods in stuck.values():
        names, cause = [name for name, _ in pods], pods[0][1]
        message = f"These pods cannot have their devices, as {cause.message}: {listed(names)}."
        findings.append(Finding(Status.WARNING, message, names))
    for each in findings:
        yield each
    if not findings and (count := sum(bool(row.node.devices) for row in views.rows)):
        yield Finding(Status.OK, f"Claims can get devices on {counted(count, 'node')}.")
