"""The patches of Jobs and owners. Each names the version that was judged, so undoes no user's."""

from functools import reduce
from typing import Any

import msgspec

from muster.kube.dialects.settings import QUEUE, admission_mark
from muster.kube.wire.jobs import EVICTED, eviction_mark, read_job
from muster.model.catalog import BATCH_JOB, Job
from muster.model.wire import Raw, Wire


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
