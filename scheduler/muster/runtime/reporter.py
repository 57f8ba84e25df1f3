"""The lane behind the binds: pod conditions, PodGroup status, Events, releases and Jobs."""

import math
from collections.abc import Callable, Mapping
from http import HTTPStatus

import anyio
import structlog

from muster.kube import kinds, writes
from muster.kube.client import ApiError, Client, KubeError
from muster.kube.dialects.membership import ADAPTERS
from muster.kube.discovery import Served
from muster.kube.writes import Note
from muster.model.gangs import PodGroup, Progress
from muster.runtime import clock
from muster.runtime.outbox import Background, Outbox
from muster.state.effects import DeletePod, MarkJob, ReportPod, ReportProgress
from muster.state.state import State

log = structlog.get_logger()

WRITERS = 4

# While binds are in flight each writer waits this long for them, so the lane slows but never stops.
_PATIENCE_SECONDS = 0.25
_POLL_SECONDS = 0.05
_RETRY_SECONDS = 1.0
_PASSING = (HTTPStatus.UNAUTHORIZED, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class Reporter:
    def __init__(
        self,
        state: State,
        outbox: Outbox,
        client: Client,
        served: Mapping[kinds.Kind, Served],
        may_write: Callable[[], bool],
    ) -> None:
        self._state = state
        self._outbox = outbox
        self._client = client
        self._served = served
        self._may_write = may_write

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for _ in range(WRITERS):
                tasks.start_soon(self._write_for_ever)

    async def _write_for_ever(self) -> None:
        outbox = self._outbox
        while True:
            due = outbox.next_due
            if (wait := math.inf if due is None else due - clock.now()) > 0:
                with anyio.move_on_after(wait):
                    await outbox.reporters.wait()
                continue
            impatient_at = clock.now() + _PATIENCE_SECONDS
            while outbox.binding and clock.now() < impatient_at:  # noqa: ASYNC110
                await anyio.sleep(_POLL_SECONDS)
            if effect := outbox.take_background():
                await self._try(effect)
            await anyio.lowlevel.checkpoint()

    async def _try(self, effect: Background) -> None:
        try:
            if self._may_write():
                await self._write(effect)
        except ApiError as error:
            if error.status == HTTPStatus.CONFLICT and isinstance(effect, ReportPod):
                self._outbox.put_background(effect)
            elif error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                # For the others, the watch brings the news, and with it a new effect if need be.
                lasting = error.status < 500 and error.status not in _PASSING
                await self._failed(effect, error, error.retry_after_seconds, lasting=lasting)
        except KubeError as error:
            await self._failed(effect, error, None, lasting=False)

    async def _failed(
        self, effect: Background, error: KubeError, pause: float | None, *, lasting: bool
    ) -> None:
        log.warning("write failed", write=type(effect).__name__, error=str(error))
        if lasting and isinstance(effect, MarkJob) and effect.note:
            self._note(Note.on_job(effect.job, "Warning", "FailedResume", str(error), clock.now()))
        if not lasting or isinstance(effect, DeletePod):
            await anyio.sleep(pause or _RETRY_SECONDS)
            self._outbox.put_background(effect, is_newest=False)

    async def _write(self, effect: Background) -> None:
        match effect:
            case Note():
                await writes.post_note(self._client, effect)
            case ReportPod(uid):
                await self._report_pod(uid)
            case ReportProgress(group, progress):
                await self._report_group(group, progress)
            case MarkJob(job, note) if self._state.wants_mark(job):
                await writes.mark_job(self._client, job, clock.now())
                if note:
                    log.info("resumed", job=job.key)
                    self._note(Note.on_job(job, "Normal", "JobDequeued", note, clock.now()))
            case DeletePod(pod, message, preempted) if self._state.wants_deletion(pod):
                await writes.release(self._client, effect, clock.now())
                log.warning("evicted" if preempted else "released", pod=str(pod), message=message)
                kind, reason = ("Normal", "Preempted") if preempted else ("Warning", "GangReleased")
                self._note(Note.on_pod(pod, kind, reason, message, clock.now()))

    async def _report_pod(self, uid: str) -> None:
        if waiting := self._state.waiting(uid):
            pod, cause = waiting
            if not writes.shows(pod, cause):
                await writes.mark_waiting(self._client, pod, cause, clock.now())
                self._note(
                    Note.on_pod(pod, "Warning", "FailedScheduling", cause.message, clock.now())
                )

    async def _report_group(self, group: PodGroup, progress: Progress) -> None:
        if served := self._served.get(kinds.POD_GROUPS[group.key.dialect]):
            report = ADAPTERS[group.key.dialect].report(group, progress, clock.now())
            if await writes.report(self._client, group, report, has_status=served.has_status):
                for reason, message in report.events:
                    self._note(Note.on_group(group, reason, message, clock.now()))

    def _note(self, note: Note) -> None:
        self._outbox.put_background(note)
