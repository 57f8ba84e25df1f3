"""Writes pod conditions and annotations, PodGroup status, Jobs and Events, in a lane of its own.

Writes of one kind to one object are coalesced: one is in flight at a time, and the newest wins.
"""

from collections.abc import Hashable, Mapping
from functools import partial
from http import HTTPStatus
from typing import TypeAlias

import anyio
import structlog

from muster.kube import job_writes, kinds, writes
from muster.kube.client import Client, KubeError
from muster.kube.dialects.membership import ADAPTERS
from muster.kube.discovery import Served
from muster.kube.writes import KubeEvent
from muster.model.gangs import PodGroup, Progress
from muster.runtime import clock
from muster.runtime.lane import Lane, Priority, back_off_seconds
from muster.state.effects import AnnotatePod, CiteRequest, MarkJob, ReportPod, ReportProgress
from muster.state.state import State

log = structlog.get_logger()

Update: TypeAlias = AnnotatePod | MarkJob | ReportProgress | ReportPod

WIDTH = 4

# Each kind's priority, and how long it waits for a newer update to replace it.
_TIMING: dict[type[Update], tuple[Priority, float]] = {
    AnnotatePod: (Priority.HIGH, 0),
    CiteRequest: (Priority.LOW, 0),
    MarkJob: (Priority.HIGH, 0),
    ReportProgress: (Priority.NORMAL, 0.1),
    # Most gangs that wait for members are complete within this time, and cost no write.
    ReportPod: (Priority.LOW, 0.5),
}
# A failed write keeps its slot this long, so that an outage is not met with the whole backlog.
_FAILURE_PAUSE_SECONDS = 0.25
_MOST_REPLACED = 2000


class StatusWriter:
    def __init__(
        self, state: State, client: Client, served: Mapping[kinds.Kind, Served], binds: Lane
    ) -> None:
        self.lane = Lane(WIDTH, yields=self._binds_have_a_backlog)
        # A patch costs the API server as much as the whole pod, and a few at once slow the binds.
        self.large_pods = Lane(1, yields=self._binds_have_a_backlog)
        self._state = state
        self._client = client
        self._served = served
        self._binds = binds
        self._newest: dict[Hashable, Update] = {}  # By object, while waiting or in flight.
        self._replaced: dict[str, str] = {}  # By UID, the version that our last condition replaced.

    def put(self, update: Update) -> None:
        lane = self.lane
        match update:
            case ReportPod(uid):
                if (pod := self._state.views.pods.get(uid)) is None:
                    return
                namespace, target = pod.namespace, uid
                lane = self.large_pods if pod.large else lane
            case AnnotatePod(pod):
                namespace, target = pod.namespace, pod.uid
            case ReportProgress(group):
                namespace, target = group.key.namespace, group.uid
            case MarkJob(job):
                namespace, target = job.key.partition("/")[0], job.uid
        key = type(update), target
        if key not in self._newest:
            lane.put(namespace, partial(self._update, lane, namespace, key), *_TIMING[type(update)])
        self._newest[key] = update

    def post_event(self, event: KubeEvent) -> None:
        self.lane.put(event.namespace, partial(self._post, event), Priority.OPTIONAL)

    def clear(self) -> None:
        self.lane.clear()
        self.large_pods.clear()
        self._newest.clear()

    async def _update(self, lane: Lane, namespace: str, key: Hashable, failures: int = 0) -> None:
        if (update := self._newest.get(key)) is None:
            return
        priority, delay = _TIMING[type(update)]
        if error := await self._try(update):
            delay = back_off_seconds(failures + 1, error)
        elif self._newest.get(key, update) is update:
            self._newest.pop(key, None)
            return
        again = partial(self._update, lane, namespace, key, failures + 1 if error else 0)
        lane.put(namespace, again, priority, delay)

    async def _post(self, event: KubeEvent, failures: int = 0) -> None:
        if error := await self._try(event):
            again = partial(self._post, event, failures + 1)
            delay = back_off_seconds(failures + 1, error)
            self.lane.put(event.namespace, again, Priority.OPTIONAL, delay)

    def _binds_have_a_backlog(self) -> bool:
        """Binds that merely overlap leave the API server time for status, which must keep up."""
        return self._binds.behind or (self._binds.busy and self._state.has_work)

    async def _try(self, write: Update | KubeEvent) -> KubeError | None:
        """Returns the error if the write should be repeated."""
        await anyio.lowlevel.checkpoint()  # Many writes turn out to need no request.
        try:
            if self._client.may_write():
                await self._write(write)
        except KubeError as error:
            return error if await self._should_retry(write, error) else None
        except Exception:
            log.exception("write failed", write=type(write).__name__)
        return None

    async def _should_retry(self, write: Update | KubeEvent, error: KubeError) -> bool:
        if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            # For the other kinds the watch brings the change, and with it a new update if need be.
            return error.status == HTTPStatus.CONFLICT and isinstance(write, ReportPod)
        log.warning("write failed", write=type(write).__name__, error=str(error))
        if error.lasting:
            if isinstance(write, MarkJob) and write.note:
                event = KubeEvent.on_job(
                    write.job, "Warning", "FailedResume", str(error), clock.now()
                )
                self.post_event(event)
            return False
        await anyio.sleep(error.retry_after_seconds or _FAILURE_PAUSE_SECONDS)
        return True

    async def _write(self, write: Update | KubeEvent) -> None:
        match write:
            case KubeEvent():
                await writes.post_event(self._client, write)
            case AnnotatePod(pod, annotations):
                await writes.annotate(self._client, pod, annotations)
            case ReportPod(uid):
                await self._report_pod(uid)
            case ReportProgress(group, progress):
                await self._report_group(group, progress)
            case MarkJob(job, note) if self._state.wants_mark(job):
                await job_writes.mark(self._client, job, clock.now())
                if note:
                    log.info("resumed", job=job.key)
                    self.post_event(
                        KubeEvent.on_job(job, "Normal", "JobDequeued", note, clock.now())
                    )

    async def _report_pod(self, uid: str) -> None:
        if waiting := self._state.views.waiting(uid):
            pod, cause = waiting
            node = self._state.views.planned_node(pod)
            # Until the watch shows our last write, the pod that we have says nothing of its
            # condition. The write then ends in a conflict, and is looked at again.
            outdated = self._replaced.get(uid) == pod.resource_version
            if outdated or not writes.shows(pod, cause, node):
                await writes.mark_waiting(self._client, pod, cause, node, clock.now())
                self._replaced.pop(uid, None)
                self._replaced[uid] = pod.resource_version
                if len(self._replaced) > _MOST_REPLACED:
                    del self._replaced[next(iter(self._replaced))]
                self.post_event(
                    KubeEvent.on_pod(pod, "Warning", "FailedScheduling", cause.message, clock.now())
                )

    async def _report_group(self, group: PodGroup, progress: Progress) -> None:
        if served := self._served.get(kinds.POD_GROUPS[group.key.dialect]):
            adapter = ADAPTERS[group.key.dialect].at(served.api_version)
            report = adapter.report(group, progress, clock.now())
            if await writes.report(self._client, group, report, served):
                for reason, message in report.events:
                    self.post_event(KubeEvent.on_group(group, reason, message, clock.now()))
