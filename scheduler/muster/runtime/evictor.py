"""Deletes victims and the pods of released gangs, in a lane of its own.

A failed delete is retried with back-off, and its pod loses the condition DisruptionTarget
meanwhile. After a few refusals the state is told, so that it can choose another victim.

The victims of one gang are deleted only once each has passed a dry run, which admission policies
judge too. Otherwise one protected member would leave its gang broken for nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus

import structlog

from muster.kube import writes
from muster.kube.client import ApiError, Client, KubeError
from muster.kube.writes import KubeEvent
from muster.model.gangs import GangKey
from muster.runtime import clock
from muster.runtime.inbox import Inbox
from muster.runtime.lane import Lane, back_off_seconds
from muster.runtime.suspender import Suspender
from muster.state.effects import DeletePod, ShortenGracePeriod
from muster.state.events import DeletionRefused
from muster.state.state import State

log = structlog.get_logger()

WIDTH = 16

_MOST_REFUSALS = 3


@dataclass(slots=True)
class _Eviction:
    effect: DeletePod
    failures: int = 0
    refusals: int = 0
    marked: bool = False  # The pod may have our DisruptionTarget condition.
    awaits_dry_run: GangKey | None = None  # The gang that waits for this pod's dry run.


@dataclass(slots=True)
class _DryRuns:
    left: int = 0
    passed: list[_Eviction] = field(default_factory=list)


class Evictor:
    def __init__(
        self, state: State, inbox: Inbox, client: Client, post_event: Callable[[KubeEvent], None]
    ) -> None:
        self.lane = Lane(WIDTH)
        self.jobs = Suspender(state, inbox, client, self.lane, post_event)
        self._state = state
        self._inbox = inbox
        self._client = client
        self._post_event = post_event
        self._evictions: dict[str, _Eviction] = {}  # By UID, while waiting or in flight.
        self._dry_runs: dict[GangKey, _DryRuns] = {}

    def put(self, effect: DeletePod) -> None:
        if eviction := self._evictions.get(effect.pod.uid):
            eviction.effect = effect
        else:
            eviction = self._evictions[effect.pod.uid] = _Eviction(effect)
            if gang := effect.evicted_gang:
                eviction.awaits_dry_run = gang
                self._dry_runs.setdefault(gang, _DryRuns()).left += 1
            self.lane.put(effect.pod.namespace, partial(self._attempt, eviction))

    def shorten(self, effect: ShortenGracePeriod, failures: int = 0, delay: float = 0.0) -> None:
        attempt = partial(self._shorten, effect, failures)
        self.lane.put(effect.pod.namespace, attempt, delay_seconds=delay)

    async def _shorten(self, effect: ShortenGracePeriod, failures: int) -> None:
        try:
            await writes.delete(self._client, effect.pod, grace_seconds=effect.seconds)
        except KubeError as error:
            log.warning("cannot shorten a grace period", pod=str(effect.pod), error=str(error))
            if not error.lasting:
                self.shorten(effect, failures + 1, back_off_seconds(failures + 1, error))

    def clear(self) -> None:
        self.lane.clear()
        self._evictions.clear()
        self._dry_runs.clear()

    async def _attempt(self, eviction: _Eviction) -> None:
        pod, error = eviction.effect.pod, None
        try:
            if eviction.awaits_dry_run and self._wants(eviction):
                await writes.delete(self._client, pod, dry_run=True)
                self._end_dry_run(eviction, passed=True)
                return
            if self._wants(eviction):
                await self._delete(eviction)
                self._deleted(eviction)
        except Exception as failure:
            error = failure
            log.warning("write failed", write="DeletePod", pod=str(pod), error=str(error))
        done = not (error or eviction.marked) or await self._clean_up(eviction, error)
        if self._evictions.get(pod.uid) is not eviction:
            return
        if done or not (eviction.marked or self._wants(eviction)):
            self._end_dry_run(eviction, passed=False)
            del self._evictions[pod.uid]
        else:
            eviction.failures += 1
            delay = back_off_seconds(eviction.failures, error)
            self.lane.put(pod.namespace, partial(self._attempt, eviction), delay_seconds=delay)

    def _end_dry_run(self, eviction: _Eviction, *, passed: bool) -> None:
        """After a refusal the state wants none of the gang's deletes, so the others just end."""
        gang, eviction.awaits_dry_run = eviction.awaits_dry_run, None
        if gang is None or self._evictions.get(eviction.effect.pod.uid) is not eviction:
            return
        runs = self._dry_runs[gang]
        runs.left -= 1
        runs.passed += [eviction] if passed else []
        for each in () if runs.left else self._dry_runs.pop(gang).passed:
            self.lane.put(gang.namespace, partial(self._attempt, each))

    def _wants(self, eviction: _Eviction) -> bool:
        return self._client.may_write() and self._state.wants_deletion(eviction.effect.pod)

    async def _delete(self, eviction: _Eviction) -> None:
        effect = eviction.effect
        if eviction.failures:
            # A dry run meets the same refusal, with no condition to set and take back.
            await writes.delete(self._client, effect.pod, dry_run=True)
        was_marked, eviction.marked = eviction.marked, True
        try:
            await writes.mark_disrupted(self._client, effect, clock.now())
        except ApiError as error:
            eviction.marked = was_marked or not error.lasting
            raise
        await writes.delete(self._client, effect.pod, grace_seconds=effect.grace_seconds)

    def _deleted(self, eviction: _Eviction) -> None:
        eviction.marked = False
        pod, message = eviction.effect.pod, eviction.effect.message
        preempted = eviction.effect.preempted
        log.warning("evicted" if preempted else "released", pod=str(pod), message=message)
        kind, reason = "Normal" if preempted else "Warning", eviction.effect.reason
        self._post_event(KubeEvent.on_pod(pod, kind, reason, message, clock.now()))

    async def _clean_up(self, eviction: _Eviction, error: Exception | None) -> bool:
        """Follow up a delete that was not confirmed. Returns whether the pod is going anyway.

        A delete counts as refused if the pod can still be read: an outage would fail both calls.
        """
        answer = error if isinstance(error, ApiError) else None
        try:
            stored = await writes.read_back(self._client, eviction.effect.pod)
        except Exception as failure:
            if error and isinstance(failure, ApiError) and failure.lasting:
                self._refused(eviction, error)
            return False
        if stored is None or stored.terminating:
            if eviction.marked and not (answer and answer.lasting):
                self._deleted(eviction)  # Only the answer was lost.
            return True
        if error and not (answer and answer.status == HTTPStatus.TOO_MANY_REQUESTS):
            self._refused(eviction, error)
        if eviction.marked:
            try:
                await writes.unmark_disrupted(self._client, stored)
                eviction.marked = False
            except KubeError as failure:
                log.warning("cannot remove DisruptionTarget", pod=str(stored), error=str(failure))
        return False

    def _refused(self, eviction: _Eviction, error: Exception) -> None:
        eviction.refusals += 1
        if eviction.refusals % _MOST_REFUSALS == 0:
            pod = eviction.effect.pod
            message = f"Muster cannot delete this pod: {error}"
            self._post_event(KubeEvent.on_pod(pod, "Warning", "FailedDelete", message, clock.now()))
            self._inbox.put(DeletionRefused(pod.uid))
