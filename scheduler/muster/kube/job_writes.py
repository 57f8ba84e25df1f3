"""Resumes and suspends Jobs."""

import msgspec

from muster.kube.client import Client
from muster.kube.wire.job_patches import mark_patch, suspension_patch
from muster.kube.wire.jobs import read_job
from muster.kube.writes import merge
from muster.model.catalog import Job
from muster.model.wire import Wire


class UnsuspendableError(Exception):
    """The Job is not ours to suspend."""


class _Jobs(Wire, frozen=True):
    items: list[msgspec.Raw] = []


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
