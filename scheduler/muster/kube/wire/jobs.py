"""Batch Jobs. The whole template is read only of those that pass through admission."""

import math
import re
from typing import Any

import msgspec
from msgspec.structs import replace

from muster.kube.dialects.kueue import GATED
from muster.kube.dialects.settings import (
    MIN_MEMBER,
    POD_GROUP,
    QUEUE,
    gang_name,
    invalid,
    read_admission,
)
from muster.kube.wire.pods import read_pod
from muster.kube.wire.requests import Container, Requirements, effective_limits
from muster.model import kueue
from muster.model.catalog import Job, JobWorkload, Template
from muster.model.causes import Cause
from muster.model.errors import InputError
from muster.model.gangs import lacks_gang
from muster.model.quotas import scopes_of
from muster.model.scheduling_groups import under_policy
from muster.model.wire import Metadata, Quantities, Raw, Wire

EVICTED = "muster.dev/evicted"

_OWN_CONTROLLER = "kubernetes.io/job-controller"
_SUCCESSES = {"Complete", "SuccessCriteriaMet"}
_ENDINGS = {*_SUCCESSES, "Failed", "FailureTarget"}


class _Condition(Wire, frozen=True):
    type: str = ""
    status: str = "True"


class _FailureRule(Wire, frozen=True):
    action: str = ""
    on_pod_conditions: tuple[_Condition, ...] | None = None


class _FailurePolicy(Wire, frozen=True):
    rules: tuple[_FailureRule, ...] | None = None


class _Spec(Wire, frozen=True):
    parallelism: int = 1
    completions: int | None = None
    suspend: bool = False
    managed_by: str | None = None
    backoff_limit: int = 6
    backoff_limit_per_index: int | None = None
    pod_failure_policy: _FailurePolicy | None = None
    template: msgspec.Raw = msgspec.Raw(b"{}")


class _Status(Wire, frozen=True):
    succeeded: int = 0
    failed: int = 0
    active: int = 0
    failed_indexes: str = ""
    start_time: str | None = None
    conditions: tuple[_Condition, ...] = ()


class _Metadata(Metadata, frozen=True):
    generation: int = 0


class _Job(Wire, frozen=True):
    metadata: _Metadata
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


class _HeadSpec(Wire, frozen=True):
    scheduler_name: str = ""


class _HeadMetadata(Wire, frozen=True):
    labels: dict[str, Any] | None = None
    annotations: dict[str, Any] | None = None


class _TemplateHead(Wire, frozen=True):
    """The little of a template that is read for every Job."""

    metadata: _HeadMetadata = _HeadMetadata()
    spec: _HeadSpec = _HeadSpec()


def read_job(raw: Raw, *, gangs_of_one: bool = False) -> Job:
    """With `gangs_of_one`, a template may state a `min-member` of 1 and name no gang."""
    wire = msgspec.json.decode(raw, type=_Job)
    metadata, spec, status = wire.metadata, wire.spec, wire.status
    at_once = attainable = spec.parallelism
    if spec.completions is not None:
        at_once = min(at_once, spec.completions)
        attainable = max(min(at_once, spec.completions - _count(status.failed_indexes)), 0)
    endings = _ENDINGS & {each.type for each in status.conditions if each.status == "True"}
    finished = bool(endings) or metadata.deletion_timestamp is not None
    keys, scheduler_name = _head_of(spec.template)
    # Only Kueue may resume its Jobs, whatever keys of Muster's they have too.
    of_kueue = kueue.has_kueue_key(metadata.labels, metadata.annotations)
    of_kueue |= (spec.managed_by or "").startswith(kueue.PREFIX)
    edits = _edits_since_eviction(metadata) if spec.suspend and not (finished or of_kueue) else None
    evicted = edits in (0, 1)  # To resume a Job and suspend it again takes two.
    queued = not of_kueue and (QUEUE in metadata.labels or evicted or read_admission(metadata))
    parent = next((owner for owner in metadata.owner_references if owner.controller), None)
    managed = (
        parent is not None
        or spec.managed_by not in (None, _OWN_CONTROLLER)
        or of_kueue
        or kueue.has_kueue_key(keys)
    )
    return Job(
        metadata.key,
        metadata.uid,
        at_once,
        attainable,
        status.succeeded,
        metadata.created,
        finished,
        spec.suspend,
        next((o.uid or o.name for o in metadata.owner_references if o.kind == "CronJob"), ""),
        str(keys.get(POD_GROUP, "")),
        scheduler_name,
        _workload(wire, evicted=evicted, gangs_of_one=gangs_of_one)
        if queued and not finished
        else None,
        complete=bool(endings & _SUCCESSES),
        has_run=bool(status.succeeded or status.failed),
        queue=metadata.labels.get(QUEUE, ""),
        suspendable=not managed,
        evicted=evicted,
        mark_outdated=edits == 1,
        spare_failures=_spare_failures(spec, status),
        draining=spec.completions is None and status.succeeded > 0,
        parent=parent,
        labels=metadata.labels if parent else {},
        completions=spec.completions,
    )


def read_evicted_workload(raw: Raw) -> JobWorkload:
    """What a Job would ask of its queue once it had been evicted."""
    return _workload(msgspec.json.decode(raw, type=_Job), evicted=True)


def eviction_mark(uid: str, generation: int) -> dict[str, str]:
    """It holds only for this Job, and only for the suspension that made this generation."""
    return {EVICTED: f"{uid} {generation}"}


def _edits_since_eviction(metadata: _Metadata) -> int | None:
    uid, _, generation = metadata.annotations.get(EVICTED, "").partition(" ")
    valid = uid == metadata.uid and re.fullmatch("[0-9]{1,18}", generation)
    return metadata.generation - int(generation) if valid else None


def _spare_failures(spec: _Spec, status: _Status) -> float:
    rules = spec.pod_failure_policy.rules if spec.pod_failure_policy else None
    disrupted = _Condition("DisruptionTarget")
    action = next((r.action for r in rules or () if disrupted in (r.on_pod_conditions or ())), "")
    if action not in ("", "Count"):
        return math.inf if action == "Ignore" else 0
    if spec.backoff_limit_per_index is not None:
        return math.inf if spec.backoff_limit_per_index else 0
    return max(spec.backoff_limit - status.failed, 0)


def _count(indexes: str) -> int:
    """How many there are in a list such as "1,3-5"."""
    ranges = re.findall(r"([0-9]{1,10})(?:-([0-9]{1,10}))?", indexes)
    return sum(max(int(last or first) - int(first), 0) + 1 for first, last in ranges)


def _head_of(template: msgspec.Raw) -> tuple[dict[str, Any], str]:
    """A template's labels and annotations, and its scheduler. A bad template has neither."""
    try:
        head = msgspec.json.decode(template, type=_TemplateHead)
    except msgspec.ValidationError:
        return {}, ""
    keys = (head.metadata.labels or {}) | (head.metadata.annotations or {})
    return keys, head.spec.scheduler_name


def _workload(wire: _Job, *, evicted: bool, gangs_of_one: bool = False) -> JobWorkload:
    metadata, spec, status = wire.metadata, wire.spec, wire.status
    if spec.completions is None:  # A work queue starts no more pods once one has succeeded.
        expected = 0 if status.succeeded else spec.parallelism
    else:
        owed = spec.completions - status.succeeded - _count(status.failed_indexes)
        expected = max(min(spec.parallelism, owed), 0)
    template, admitted_at = _template(wire, gangs_of_one=gangs_of_one), read_admission(metadata)
    named = template.pod.settings.queue if isinstance(template, Template) else None
    has_run = bool(status.start_time or status.active or status.succeeded or status.failed)
    return JobWorkload(
        named or metadata.labels.get(QUEUE, ""),
        template,
        expected,
        waits=evicted or (spec.suspend and not has_run and admitted_at is None),
        admitted_at=admitted_at,
        # Once it is marked we write no more, and its versions need not count as changes.
        resource_version=metadata.resource_version if evicted or admitted_at is None else "",
    )


def _template(wire: _Job, *, gangs_of_one: bool) -> Template | Cause:
    try:
        if QUEUE in wire.metadata.labels:
            gang_name(wire.metadata.labels[QUEUE])
    except InputError as error:
        return invalid(QUEUE, error)
    alone = gangs_of_one and _head_of(wire.spec.template)[0].get(MIN_MEMBER) == "1"
    return read_template(wire.spec.template, wire.metadata, owned=alone)


def read_template(raw: Raw, owner: Metadata, *, owned: bool = False) -> Template | Cause:
    """If `owned`, the template need not name a gang to have gang settings."""
    try:
        template = msgspec.json.decode(raw, type=_Template)
        identity = {"name": owner.name, "namespace": owner.namespace}
        manifest = {"metadata": template.metadata | identity, "spec": template.spec}
        if owned and kueue.has_kueue_key(owner.labels, owner.annotations):
            manifest["spec"] = template.spec | GATED  # Kueue may pin the pods anywhere.
        pod, spec = (
            read_pod(msgspec.json.encode(manifest)),
            msgspec.convert(template.spec, _PodSpec),
        )
        limits = effective_limits(
            spec.containers, spec.init_containers, pod_level=spec.resources, overhead=spec.overhead
        )
    except (msgspec.ValidationError, InputError) as error:
        return invalid("Its pod template", error)
    if owned and pod.scheduling_group:  # Only under that policy can the owner make their gang.
        pod = under_policy(pod, basic=True)
    if owned and lacks_gang(pod.settings):
        own = None if pod.problem == pod.settings.problem else pod.problem
        pod = replace(pod, problem=own, settings=replace(pod.settings, problem=None))
    if problem := pod.problem or pod.settings.problem:
        return problem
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
