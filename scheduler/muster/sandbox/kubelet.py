"""Stands in for the kubelet of pretend nodes: starts bound pods, ends them, confirms deletions.

Each version of a pod causes at most one write. The write has that version as a precondition, so it
cannot undo what another client has written since.
"""

import time
from functools import partial
from typing import Any

import anyio
import msgspec
import structlog
from anyio.abc import TaskGroup

from muster.kube.client import STRATEGIC_PATCH, Client
from muster.kube.credentials import Credentials
from muster.kube.dialects.settings import SIMULATED_RUNTIME
from muster.kube.watch import Change, Removed, Watch
from muster.kube.wire.probes import startup_seconds
from muster.model.durations import parse_duration
from muster.model.errors import InputError
from muster.model.wire import timestamp
from muster.sandbox.advertiser import run_advertiser
from muster.sandbox.retry import retry

log = structlog.get_logger()

_WRITERS = 8


class _Metadata(msgspec.Struct, rename="camel"):
    namespace: str
    name: str
    uid: str
    resource_version: str
    annotations: dict[str, str] = {}
    deletion_grace_period_seconds: int | None = None


class _Spec(msgspec.Struct, rename="camel"):
    node_name: str = ""
    containers: list[Any] = []


class _Status(msgspec.Struct):
    phase: str = "Pending"
    conditions: list[dict[str, Any]] = []

    @property
    def ready(self) -> bool:
        return any((each["type"], each["status"]) == ("Ready", "True") for each in self.conditions)


class _Pod(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec
    status: _Status

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.metadata.namespace}/pods/{self.metadata.name}"


async def run_kubelet(credentials: Credentials) -> None:
    """Run until cancelled, with the GPU agents of the sliced nodes."""
    async with (
        Client(credentials, connections=_WRITERS + 3) as client,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(run_advertiser, client)
        await Watch(client, "/api/v1/pods", _Kubelet(client, tasks).observe).run()


class _Kubelet:
    def __init__(self, client: Client, tasks: TaskGroup) -> None:
        self._client = client
        self._tasks = tasks
        self._writers = anyio.Semaphore(_WRITERS)
        self._pods: dict[str, _Pod] = {}
        self._running_since: dict[str, float] = {}

    async def observe(self, changes: list[Change]) -> None:
        for change in changes:
            if isinstance(change, Removed):
                self._pods.pop(change.uid, None)
                self._running_since.pop(change.uid, None)
            elif (pod := msgspec.json.decode(change.raw, type=_Pod)).spec.node_name:
                self._pods[pod.metadata.uid] = pod
                sync = partial(retry, partial(self._sync, pod), pod=pod.path)
                self._tasks.start_soon(sync, "the pretend kubelet will retry")

    def _is_latest(self, pod: _Pod) -> bool:
        return self._pods.get(pod.metadata.uid) is pod

    async def _sync(self, pod: _Pod) -> None:
        if not self._is_latest(pod):
            return
        delay = startup_seconds(pod.spec.containers)
        if pod.metadata.deletion_grace_period_seconds:
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.metadata.uid}}
            async with self._writers:
                await self._client.request("DELETE", pod.path, options)
        elif pod.status.phase == "Pending":
            await self._report(
                pod, ready=not delay, phase="Running", startTime=timestamp(time.time())
            )
        elif pod.status.phase == "Running" and delay and not pod.status.ready:
            await self._report_after(delay, pod, ready=True, phase="Running")
        elif pod.status.phase == "Running" and (runtime := _runtime_seconds(pod)) is not None:
            await self._report_after(runtime, pod, ready=False, phase="Succeeded")

    async def _report_after(self, seconds: float, pod: _Pod, *, ready: bool, phase: str) -> None:
        since = self._running_since.setdefault(pod.metadata.uid, anyio.current_time())
        await anyio.sleep_until(since + seconds)
        if self._is_latest(pod):
            await self._report(pod, ready=ready, phase=phase)

    async def _report(self, pod: _Pod, *, ready: bool, **status: str) -> None:
        patch = {
            "metadata": {"resourceVersion": pod.metadata.resource_version},
            "status": {**status, "conditions": [{"type": "Ready", "status": str(ready)}]},
        }
        async with self._writers:
            await self._client.request(
                "PATCH", f"{pod.path}/status", patch, content_type=STRATEGIC_PATCH
            )


def _runtime_seconds(pod: _Pod) -> float | None:
    text = pod.metadata.annotations.get(SIMULATED_RUNTIME)
    try:
        return None if text is None else parse_duration(text)
    except InputError as error:
        log.warning(
            "the pod will run for ever", pod=pod.path, key=SIMULATED_RUNTIME, error=str(error)
        )
        return None
