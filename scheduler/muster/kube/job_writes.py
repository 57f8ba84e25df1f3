"""The writes to Jobs. Each names the version that was judged, and so never undoes a user's."""

from functools import reduce
from typing import Any

import msgspec

from muster.kube.client import Client
from muster.kube.dialects.settings import QUEUE, admission_mark
from muster.kube.wire.jobs import EVICTED, eviction_mark, read_job
from muster.kube.writes import merge
from muster.model.catalog import BATCH_JOB, Job
from muster.model.wire import Raw, Wire


class UnsuspendableError(Exception):
    """The Job is not ours to suspend."""


class _Jobs(Wire, frozen=True):
    items: list[msgspec.Raw] = []


class _Version(Wire, frozen=True):
    uid: str = ""
    resource_version: str = ""
    generation: int = 0


class _Versioned(Wire, frozen=True):
    metadata: _Version


def mark_patch(job: Job, now: float) -> dict[str, Any]:
    """Marks a Job as handled and, if it waits, resumes it."""
    workload = job.workload
    assert workload is not None
    marks = {**admission_mark(job.uid, now if workload.waits else None), EVICTED: None}
    # The state follows the versions of an owner only while that is suspended.
    version = workload.resource_version
    guard = {"resourceVersion": version} if version else {"uid": job.uid}
    patch: dict[str, Any] = {"metadata": guard | {"annotations": marks}}
    if workload.waits:
        *parents, field = job.kind.suspend
        reduce(lambda table, name: table.setdefault(name, {}), parents, patch)[field] = False
        # A later edit of the label must not move its pods. Once it has run, its template is fixed.
        if job.kind is BATCH_JOB and not job.evicted:
            patch["spec"]["template"] = {"metadata": {"labels": {QUEUE: workload.queue}}}
    return patch


def suspension_patch(raw: Raw) -> dict[str, Any]:
    """Suspends and marks this version of a Job, or renews the mark of an evicted one."""
    version = msgspec.json.decode(raw, type=_Versioned).metadata
    mark = eviction_mark(version.uid, version.generation + (not read_job(raw).suspended))
    metadata = {"uid": version.uid, "resourceVersion": version.resource_version}
    return {"metadata": metadata | {"annotations": mark}, "spec": {"suspend": True}}


async def mark(client: Client, job: Job, now: float) -> None:
    await merge(client, _path(job), mark_patch(job, now))


async def suspend(client: Client, job: Job) -> bool:
    """Returns False if a user has suspended the Job first, or has resumed an evicted one.

    The Job is read afresh, since the state does not follow the versions of a running Job.
    """
    collection, _, name = _path(job).rpartition("/")
    listed = await client.request(  # A list, since the chart grants no `get`.
        "GET", collection, params={"fieldSelector": f"metadata.name={name}"}
    )
    raw = next(iter(msgspec.json.decode(listed, type=_Jobs).items), None)
    if raw is None or (stored := read_job(raw)).uid != job.uid or stored.finished:
        raise UnsuspendableError("it has ended")
    if not stored.evicted and (stored.suspended or job.suspended):
        return False
    if not (stored.suspendable or stored.evicted):
        raise UnsuspendableError("another controller manages it")
    await merge(client, _path(job), suspension_patch(raw))
    return True


def _path(job: Job) -> str:
    return f"/apis/{job.kind.api_version}/namespaces/{job.namespace}/{job.kind.plural}/{job.name}"
