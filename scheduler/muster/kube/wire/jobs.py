"""Batch Jobs. The template is read only of those that are labelled with a queue."""

from typing import Any

import msgspec

from muster.kube.dialects.settings import QUEUE, gang_name, invalid, read_admission
from muster.kube.wire.common import Metadata, Quantities, Raw, Wire
from muster.kube.wire.pods import read_pod
from muster.kube.wire.requests import Container, Requirements, effective_limits
from muster.model.catalog import Job, Submission, Template
from muster.model.causes import Cause
from muster.model.errors import InputError, quoted
from muster.model.quotas import scopes_of

_ENDINGS = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget")


class _Spec(Wire, frozen=True):
    parallelism: int = 1
    completions: int | None = None
    suspend: bool = False
    template: msgspec.Raw = msgspec.Raw(b"{}")


class _Condition(Wire, frozen=True):
    type: str = ""
    status: str = ""


class _Status(Wire, frozen=True):
    succeeded: int = 0
    failed: int = 0
    active: int = 0
    start_time: str | None = None
    conditions: tuple[_Condition, ...] = ()


class _Job(Wire, frozen=True):
    metadata: Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()


class _Template(Wire, frozen=True):
    spec: dict[str, Any]
    metadata: dict[str, Any] = {}


class _PodSpec(Wire, frozen=True):
    containers: tuple[Container, ...]
    init_containers: tuple[Container, ...] = ()
    resources: Requirements | None = None
    overhead: Quantities = {}
    priority_class_name: str = ""


def read_job(raw: Raw) -> Job:
    wire = msgspec.json.decode(raw, type=_Job)
    spec = wire.spec
    at_once = (
        spec.parallelism if spec.completions is None else min(spec.parallelism, spec.completions)
    )
    metadata = wire.metadata
    return Job(metadata.key, metadata.uid, at_once, wire.status.succeeded, _submission(wire))


def _submission(wire: _Job) -> Submission | None:
    metadata, spec, status = wire.metadata, wire.spec, wire.status
    ended = any(each.type in _ENDINGS and each.status == "True" for each in status.conditions)
    if QUEUE not in metadata.labels or ended or metadata.deletion_timestamp:
        return None
    if spec.completions is None:  # A work queue starts no more pods once one has succeeded.
        expected = 0 if status.succeeded else spec.parallelism
    else:
        expected = max(min(spec.parallelism, spec.completions - status.succeeded), 0)
    queue, admitted_at = metadata.labels[QUEUE], read_admission(metadata)
    has_run = bool(status.start_time or status.active or status.succeeded or status.failed)
    return Submission(
        queue,
        metadata.created,
        _template(wire, queue),
        expected,
        suspended=spec.suspend,
        waits=spec.suspend and not has_run and admitted_at is None,
        admitted_at=admitted_at,
        # Once it is marked we write no more, and its versions need not count as changes.
        resource_version=metadata.resource_version if admitted_at is None else "",
    )


def _template(wire: _Job, queue: str) -> Template | Cause:
    try:
        gang_name(queue)
    except InputError as error:
        return invalid(QUEUE, error)
    try:
        template = msgspec.json.decode(wire.spec.template, type=_Template)
        identity = {"name": wire.metadata.name, "namespace": wire.metadata.namespace}
        manifest = {"metadata": template.metadata | identity, "spec": template.spec}
        pod, spec = (
            read_pod(msgspec.json.encode(manifest)),
            msgspec.convert(template.spec, _PodSpec),
        )
        limits = effective_limits(
            spec.containers, spec.init_containers, pod_level=spec.resources, overhead=spec.overhead
        )
    except (msgspec.ValidationError, InputError) as error:
        return invalid("Its pod template", error)
    if problem := pod.problem or pod.settings.problem:
        return problem
    if pod.settings.queue not in (None, queue):
        other = quoted(pod.settings.queue)
        return invalid(QUEUE, f"the Job names {quoted(queue)}, but its pod template {other}")
    scopes = scopes_of(
        pod.requests,
        spec.priority_class_name,
        terminating=pod.deadline_seconds is not None,
        cross_namespace=_names_namespaces(template.spec.get("affinity")),
    )
    return Template(pod, limits, spec.priority_class_name, scopes)


def _names_namespaces(part: object) -> bool:
    """Whether any term of an affinity, required or preferred, looks beyond the pod's namespace."""
    if isinstance(part, dict):
        if part.get("namespaces") or part.get("namespaceSelector") is not None:
            return True
        part = [value for key, value in part.items() if key != "labelSelector"]
    return isinstance(part, list) and any(map(_names_namespaces, part))
