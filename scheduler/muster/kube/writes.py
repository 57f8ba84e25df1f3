"""The writes that effects need. Each names a UID or a version, so none hits a recreated object."""

import secrets
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import msgspec

from muster.kube.client import MERGE_PATCH, STRATEGIC_PATCH, ApiError, Client, KubeError
from muster.kube.dialects.adapter import Report
from muster.kube.dialects.membership import ADAPTERS
from muster.kube.discovery import Served
from muster.kube.wire.nesting import shallow
from muster.kube.wire.pods import read_pod
from muster.model.catalog import Job
from muster.model.causes import Cause, Reason
from muster.model.gangs import PodGroup
from muster.model.pods import Pod
from muster.model.wire import PartialObject, timestamp
from muster.state.effects import BindPod, DeletePod

_LONGEST_MESSAGE_BYTES = 1024
_LONGEST_NAME = 253
_DELETE_SECONDS = 12  # A webhook that hangs is reported after 10 by default.


class KubeEvent(msgspec.Struct, frozen=True):
    """A Kubernetes Event."""

    api_version: str
    kind: str
    namespace: str
    name: str
    uid: str
    type: str
    reason: str
    message: str
    at: float

    @classmethod
    def on_pod(cls, pod: Pod, type: str, reason: str, message: str, at: float) -> "KubeEvent":
        return cls("v1", "Pod", pod.namespace, pod.name, pod.uid, type, reason, message, at)

    @classmethod
    def on_node(cls, name: str, reason: str, message: str, at: float) -> "KubeEvent":
        # As the kubelet does it: `kubectl describe node` looks for the name in place of a UID.
        return cls("v1", "Node", "", name, name, "Warning", reason, message, at)

    @classmethod
    def on_job(cls, job: Job, type: str, reason: str, message: str, at: float) -> "KubeEvent":
        identity = job.kind.api_version, job.kind.name, job.namespace, job.name, job.uid
        return cls(*identity, type, reason, message, at)

    @classmethod
    def on_group(cls, group: PodGroup, reason: str, message: str, at: float) -> "KubeEvent":
        namespace, name, dialect, _ = group.key
        api_version = ADAPTERS[dialect].api_version
        return cls(
            api_version, "PodGroup", namespace, name, group.uid, "Normal", reason, message, at
        )


async def bind(client: Client, effect: BindPod) -> None:
    pod = effect.pod
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": pod.name, "uid": pod.uid, "annotations": effect.annotations},
        "target": {"kind": "Node", "name": effect.node},
    }
    await client.request("POST", f"{_pod_path(pod)}/binding", binding)


async def read_back(client: Client, pod: Pod) -> Pod | None:
    """The pod as it is stored now, or None if it is gone."""
    try:
        stored = read_pod(await client.request("GET", _pod_path(pod)))
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise
    return stored if stored.uid == pod.uid else None


def shows(pod: Pod, cause: Cause, planned_node: str) -> bool:
    shown = pod.unscheduled is not None and pod.unscheduled[:2] == (
        cause.reason,
        clipped(cause.message),
    )
    return shown and pod.nominated == _nomination(pod, cause, planned_node)


def _nomination(pod: Pod, cause: Cause, planned_node: str) -> str:
    """Autoscalers count a nominated pod on its node and buy nothing for it, so it needs a plan."""
    return planned_node or (pod.nominated if cause.reason is Reason.WAITING_FOR_VICTIMS else "")


async def mark_waiting(
    client: Client, pod: Pod, cause: Cause, planned_node: str, now: float
) -> None:
    """The version makes this fail with a conflict, rather than land after the pod's bind."""
    condition = {
        "type": "PodScheduled",
        "status": "False",
        "reason": cause.reason,
        "message": clipped(cause.message),
        "lastTransitionTime": (pod.unscheduled and pod.unscheduled[2]) or timestamp(now),
    }
    node = _nomination(pod, cause, planned_node)
    also = {} if node == pod.nominated else {"nominatedNodeName": node}
    await _put_condition(client, pod, condition, {"resourceVersion": pod.resource_version}, also)


async def annotate(client: Client, pod: Pod, annotations: Mapping[str, str | None]) -> None:
    """Through the status subresource, so that Muster needs no right to patch a pod's spec."""
    patch = {"metadata": {"uid": pod.uid, "annotations": annotations}}
    await merge(client, f"{_pod_path(pod)}/status", patch)


async def mark_disrupted(client: Client, effect: DeletePod, now: float) -> None:
    """The condition lets a Job's podFailurePolicy tell the coming delete from a crash."""
    condition = {
        "type": "DisruptionTarget",
        "status": "True",
        "reason": "PreemptionByScheduler" if effect.preempted else "GangReleased",
        "message": effect.message,
        "lastTransitionTime": timestamp(now),
    }
    await _put_condition(client, effect.pod, condition, {"uid": effect.pod.uid}, {})


async def unmark_disrupted(client: Client, pod: Pod) -> None:
    """The version makes this fail with a conflict if the delete has landed after all."""
    removal = {"type": "DisruptionTarget", "$patch": "delete"}
    await _put_condition(client, pod, removal, {"resourceVersion": pod.resource_version}, {})


async def delete(
    client: Client, pod: Pod, *, dry_run: bool = False, grace_seconds: int | None = None
) -> None:
    options = {
        "preconditions": {"uid": pod.uid},
        "dryRun": ["All"] if dry_run else [],
        "gracePeriodSeconds": grace_seconds,
    }
    await client.request("DELETE", _pod_path(pod), options, timeout_seconds=_DELETE_SECONDS)


async def post_event(client: Client, event: KubeEvent) -> None:
    suffix = f".{secrets.token_hex(8)}"
    body = {
        "metadata": {"name": event.name[: _LONGEST_NAME - len(suffix)].rstrip("-.") + suffix},
        "involvedObject": {
            "apiVersion": event.api_version,
            "kind": event.kind,
            "namespace": event.namespace,
            "name": event.name,
            "uid": event.uid,
        },
        "type": event.type,
        "reason": event.reason,
        "message": clipped(event.message),
        "source": {"component": "muster"},
        "firstTimestamp": timestamp(event.at),
        "lastTimestamp": timestamp(event.at),
        "count": 1,
    }
    await client.request("POST", f"/api/v1/namespaces/{event.namespace or 'default'}/events", body)


async def report(client: Client, group: PodGroup, wanted: Report, served: Served) -> bool:
    """Write what differs, if the PodGroup is still as it was seen. Returns if its status did."""
    changes = {
        field: value or None
        for field, value in wanted.status.items()
        if (value or None) != (group.status.get(field) or None)
    }
    key, version = group.key, group.resource_version
    path = f"/apis/{served.api_version}/namespaces/{key.namespace}/podgroups/{key.name}"
    if wanted.annotations:
        metadata = {"resourceVersion": version, "annotations": wanted.annotations}
        version = version_of(await merge(client, path, {"metadata": metadata}))
    if changes:
        patch = {"metadata": {"resourceVersion": version}, "status": changes}
        await merge(client, f"{path}/status" if served.has_status else path, patch)
    return bool(changes)


def clipped(message: str) -> str:
    """A message within the limit that Kubernetes sets for an Event's."""
    encoded = message.encode(errors="replace")
    if len(encoded) <= _LONGEST_MESSAGE_BYTES:
        return encoded.decode()
    return encoded[: _LONGEST_MESSAGE_BYTES - 3].decode(errors="ignore") + "..."


async def _put_condition(
    client: Client,
    pod: Pod,
    condition: dict[str, str],
    precondition: dict[str, str],
    also: dict[str, str],
) -> None:
    patch = {"metadata": precondition, "status": {"conditions": [condition], **also}}
    await client.request("PATCH", f"{_pod_path(pod)}/status", patch, content_type=STRATEGIC_PATCH)


async def merge(client: Client, path: str, patch: Mapping[str, Any]) -> bytes:
    return await client.request("PATCH", path, patch, content_type=MERGE_PATCH)


def version_of(answer: bytes) -> str:
    """That of the object which a write has left."""
    try:
        return msgspec.json.decode(shallow(answer), type=PartialObject).metadata.resource_version
    except ValueError as error:
        raise KubeError(f"the answer is not an object: {error}") from error


def _pod_path(pod: Pod) -> str:
    return f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}"
