"""Evicts a whole Job by suspending it. The Job controller then deletes its pods."""

from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus

import anyio
import structlog

from muster.kube import job_writes, writes
from muster.kube.client import Client, KubeError
from muster.kube.writes import KubeEvent
from muster.model.pods import Pod
from muster.runtime import clock
from muster.runtime.inbox import Inbox
from muster.runtime.lane import Lane, back_off_seconds
from muster.state.effects import DeletePod, SuspendJob
from muster.state.events import SuspensionRefused
from muster.state.state import State

log = structlog.get_logger()

_CALLS_AT_ONCE = 4


class Suspender:
    def __init__(
        self,
        state: State,
        inbox: Inbox,
        client: Client,
        lane: Lane,
        post_event: Callable[[KubeEvent], None],
    ) -> None:
        self._state = state
        self._inbox = inbox
        self._client = client
        self._lane = lane
        self._post_event = post_event

    def put(self, effect: SuspendJob, failures: int = 0, delay: float = 0.0) -> None:
        attempt = partial(self._attempt, effect, failures)
        self._lane.put(effect.job.key.partition("/")[0], attempt, delay_seconds=delay)

    async def _attempt(self, effect: SuspendJob, failures: int) -> None:
        job = effect.job
        if not (self._client.may_write() and self._state.wants_suspension(job)):
            return
        try:
            if not failures:
                await self._prepare(effect)
            evicted = await job_writes.suspend(self._client, job)
        except KubeError as error:
            log.warning("write failed", write="SuspendJob", job=job.key, error=str(error))
            if _is_refusal(error):
                self._refused(effect, error)
            else:
                self.put(effect, failures + 1, back_off_seconds(failures + 1, error))
        except job_writes.UnsuspendableError as error:
            self._refused(effect, error)
        else:
            if evicted and effect.pods:
                self._report(effect)

    async def _prepare(self, effect: SuspendJob) -> None:
        """A pod that a policy protects would outlive its peers, so then none of them may go.

        DisruptionTarget lets a podFailurePolicy tell the exit codes that follow from a crash.
        """

        def mark(pod: Pod) -> Awaitable[None]:
            disruption = DeletePod(pod, effect.message, preempted=True)
            return writes.mark_disrupted(self._client, disruption, clock.now())

        if refusal := await _for_each(effect, partial(writes.delete, self._client, dry_run=True)):
            raise job_writes.UnsuspendableError(f"one of its pods cannot be deleted: {refusal}")
        await _for_each(effect, mark)

    def _report(self, effect: SuspendJob) -> None:
        job, message, now = effect.job, effect.message, clock.now()
        log.warning("suspended", job=job.key, message=message)
        note = f"{message} It is suspended, and goes back into its queue."
        self._post_event(KubeEvent.on_job(job, "Normal", "JobEvicted", note, now))
        for pod in effect.pods:
            self._post_event(KubeEvent.on_pod(pod, "Normal", effect.reason, message, now))

    def _refused(self, effect: SuspendJob, error: Exception) -> None:
        message = f"Muster cannot suspend this Job, and deletes the evicted pods instead: {error}"
        if effect.pods:
            event = KubeEvent.on_job(effect.job, "Warning", "FailedSuspend", message, clock.now())
            self._post_event(event)
        self._inbox.put(SuspensionRefused(effect.job.uid))


def _is_refusal(error: KubeError) -> bool:
    changed = HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT
    return error.lasting and error.status not in changed


async def _for_each(effect: SuspendJob, call: Callable[[Pod], Awaitable[None]]) -> KubeError | None:
    """Stops at the first refusal, and returns it. No other failure is worth holding up a Job."""
    pods, refusals = iter(effect.pods), list[KubeError]()

    async def work() -> None:
        while not refusals and (pod := next(pods, None)):
            try:
                await call(pod)
            except KubeError as error:
                if _is_refusal(error):
                    refusals.append(error)

    async with anyio.create_task_group() as group:
        for _ in range(_CALLS_AT_ONCE):
            group.start_soon(work)
    return next(iter(refusals), None)
