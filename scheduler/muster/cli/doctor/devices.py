"""Finds what keeps claims from getting devices, however many are free."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import NamedTuple

from muster.cli.devices import Devices, read_devices
from muster.cli.doctor.findings import Finding, Status
from muster.cli.options import load_framework
from muster.kube.reading import ForbiddenError, Reader
from muster.model.causes import Cause
from muster.model.errors import InputError, counted, listed
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.state.views import Views

# The claim controller has made a pod's claims within this time.
_PATIENCE_SECONDS = 60


class DeviceState(NamedTuple):
    views: Views  # Of the nodes with their devices, and of the pods that have claims.
    unread_nodes: InputError | None
    unread_devices: InputError | None


async def read_device_state(
    reader: Reader, nodes: list[Node] | InputError, pods: list[Pod]
) -> DeviceState:
    unread: InputError | None = None
    try:
        devices = await read_devices(reader)
    except InputError as error:
        devices, unread = Devices(load_framework(None), [], []), error
    if devices.refused:
        unread = ForbiddenError(f"you may not list {', '.join(devices.refused)}")
    if isinstance(nodes, InputError):
        return DeviceState(devices.on((), pods), nodes, unread)
    return DeviceState(devices.on(nodes, pods), None, unread)


async def check_devices(devices: DeviceState, pending: list[Pod]) -> AsyncIterator[Finding]:
    """Says nothing of a cluster that has neither devices nor pods with claims."""
    views = devices.views
    if error := devices.unread_devices or devices.unread_nodes:
        if views.pods:
            raise error
        return
    claimants = [pod for pod in pending if pod.shape.device_claims]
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
