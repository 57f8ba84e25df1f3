"""Removes a plan's victims, and owns the Jobs that are being suspended to that end.

A pod that the Job controller deletes from a suspended Job does not count as failed, and one that we
delete does. So a Job that loses all of its pods is suspended, and its pods are deleted only if that
comes to nothing.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from muster.framework import Catalog, HoldKind, Plan
from muster.model.catalog import Job
from muster.model.evictions import EvictionCause, Grounds
from muster.model.pods import Pod
from muster.state.binding.evicted import EvictedPods
from muster.state.cache.holds import HoldCache
from muster.state.cache.pods import PodCache
from muster.state.effects import Emit, ReportJob, ShortenGracePeriod, SuspendJob
from muster.state.timers import Timers

_PATIENCE_SECONDS = 60.0  # For the Job controller to delete a further pod.
_UNSUSPENDABLE_SECONDS = 300.0


def causes_of(plan: Plan, plan_id: str, now: float) -> dict[str, EvictionCause]:
    """By UID. Of a gang group, a victim is told of the gang in its own namespace, if any."""
    leads = {each.pod.namespace: each.pod for each in reversed(plan.placements)}
    causes = {}
    for pod in plan.victims:
        by = leads.get(pod.namespace, plan.placements[0].pod)
        grounds = plan.grounds.get(pod.uid, Grounds.UNSTATED)
        causes[pod.uid] = EvictionCause(grounds, now, by.gang_key, by.queue, plan_id)
    return causes


def _message(victim: Pod, cause: EvictionCause, *, moved: bool) -> str:
    """A gang's name is shown only within its own namespace."""
    own = cause.by and cause.by.namespace == victim.namespace
    whom = f"gang {cause.by}" if own else f"a gang of the queue {cause.by_queue}"
    return f"Muster {'moved' if moved else 'evicted'} it to make room for {whom}."


class Evictions:
    def __init__(
        self, catalog: Catalog, pods: PodCache, holds: HoldCache, evicted: EvictedPods, emit: Emit
    ) -> None:
        self._catalog = catalog
        self._pods = pods
        self._holds = holds
        self._evicted = evicted
        self._emit = emit
        self._caps: dict[str, int] = {}  # By the victim's UID, until it has gone.
        # These four are by the Job's UID.
        self._causes: dict[str, EvictionCause] = {}
        self._awaited: dict[str, set[str]] = {}  # The pods that its controller has yet to delete.
        self._deadlines: Timers[str] = Timers()
        self._unsuspendable: Timers[str] = Timers()

    @property
    def next_deadline(self) -> float:
        return self._deadlines.earliest

    @property
    def suspends_any(self) -> bool:
        return bool(self._awaited)

    def is_suspending(self, job_uid: str) -> bool:
        return job_uid in self._awaited

    def evict(
        self,
        victims: list[Pod],
        causes: Mapping[str, EvictionCause],
        caps: Mapping[str, int],
        now: float,
        *,
        moved: bool,
    ) -> None:
        """Evict what is left of a plan's victims. The plan repeats this until they have gone."""
        self._unsuspendable.take_due(now)
        by_owner: dict[str, list[Pod]] = defaultdict(list)
        for pod in victims:
            if not pod.terminating:
                by_owner[pod.owner_uid].append(pod)
            if pod.uid in caps and caps[pod.uid] < self._caps.get(pod.uid, math.inf):
                self._caps[pod.uid] = caps[pod.uid]
                self._shorten(pod, now)
        for pods in by_owner.values():
            if self._leave_to_controller(pods, causes[pods[0].uid], now, moved=moved):
                continue
            for pod in pods:
                cap, cause = caps.get(pod.uid), causes[pod.uid]
                shorter = cap if cap and cap < pod.grace_seconds else None
                message = _message(pod, cause, moved=moved)
                self._pods.delete(pod, message, cause, grace_seconds=shorter, moved=moved)

    def note_exit(self, pod: Pod, now: float) -> None:
        """Someone has deleted a bound pod, which the caches do not show yet."""
        cause = effect.cause if (effect := self._pods.deleting.get(pod.uid)) else None
        if pod.uid in self._awaited.get(pod.owner_uid, ()):
            job = self._job_of(pod)
            if job and (job.evicted or not job.suspended):  # Its user may have suspended it first.
                cause = cause or self._causes.get(job.uid)
        if cause:
            self._evicted.report(pod, cause, now)

    def note_pod(self, old: Pod, now: float) -> None:
        """A pod is terminating, has ended, or has gone."""
        uid, pod = old.uid, self._pods.get(old.uid)
        if pod is None or pod.finished:
            self._caps.pop(uid, None)
        elif not old.terminating and self._pods.is_victim(uid):
            self._shorten(pod, now)
        if uid in (awaited := self._awaited.get(old.owner_uid, ())):
            self._awaited[old.owner_uid].remove(uid)
            self._pods.remove_victims([uid])
            self._deadlines.set(old.owner_uid, now + _PATIENCE_SECONDS)
            if not awaited:
                self._end(old.owner_uid)

    def note_job(self, old: Job | None, new: Job | None, now: float) -> None:
        if old and (new is None or new.uid != old.uid):
            self._end(old.uid)
        elif old and new and old.suspended and not new.suspended and self.is_suspending(new.uid):
            self.give_up(new.uid, now)  # Its user has resumed it.
        if new and new.evicted and not (old and old.evicted):
            self._await(new, self._running(new), now)  # An earlier leader may have suspended it.

    def give_up(self, job_uid: str, now: float) -> None:
        """From now on, the Job's pods are deleted like any others."""
        self._end(job_uid)
        self._unsuspendable.set(job_uid, now + _UNSUSPENDABLE_SECONDS)

    def expire(self, now: float) -> bool:
        """Returns whether any Job's pods are no longer left to its controller."""
        overdue = self._deadlines.take_due(now)
        for uid in overdue:
            if job := self._job_of(self._pods.by_uid[next(iter(self._awaited[uid]))]):
                message = "The Job controller has not deleted its evicted pods within a minute."
                self._emit(ReportJob(job, "FailedSuspend", message))
            self.give_up(uid, now)
        return bool(overdue)

    def _leave_to_controller(
        self, victims: list[Pod], cause: EvictionCause, now: float, *, moved: bool
    ) -> bool:
        job = self._job_of(victims[0])
        if job is None or job.finished or job.uid in self._unsuspendable:
            return False
        if self.is_suspending(job.uid):
            self._causes.setdefault(job.uid, cause)  # An earlier leader may have suspended it.
            return True
        if all(pod.uid in self._pods.deleting for pod in victims):
            return False
        running = self._running(job)
        if not job.suspended:
            if not (job.suspendable and self._loses_all(job, running)):
                return False
            message = _message(victims[0], cause, moved=moved)
            self._emit(SuspendJob(job, tuple(running), message, moved))
        self._await(job, running, now)
        if running:
            self._causes[job.uid] = cause
        return True

    def _loses_all(self, job: Job, running: list[Pod]) -> bool:
        holds = (self._holds.get(pod.uid) for pod in self._pods.of_job(job.uid))
        binding = any(hold and hold.kind is HoldKind.BINDING for hold in holds)
        return not binding and all(self._pods.is_victim(pod.uid) for pod in running)

    def _running(self, job: Job) -> list[Pod]:
        pods = (pod for pod in self._pods.of_job(job.uid) if pod.uid not in self._pods.deleting)
        return [pod for pod in pods if pod.node and not pod.terminating]

    def _await(self, job: Job, pods: Iterable[Pod], now: float) -> None:
        """The pods count as leaving, even if the plan that evicted them is given up."""
        if not self.is_suspending(job.uid) and (uids := {pod.uid for pod in pods}):
            self._awaited[job.uid] = uids
            self._pods.add_victims(uids)
            self._deadlines.set(job.uid, now + _PATIENCE_SECONDS)

    def _end(self, job_uid: str) -> None:
        self._pods.remove_victims(self._awaited.pop(job_uid, ()))
        self._causes.pop(job_uid, None)
        self._deadlines.set(job_uid)

    def _shorten(self, pod: Pod, now: float) -> None:
        """Not before the pod terminates, or its Job would count the delete as a failure."""
        if (cap := self._caps.get(pod.uid)) and (pod.deleted_at or 0) > now + cap:
            self._emit(ShortenGracePeriod(pod, cap))

    def _job_of(self, pod: Pod) -> Job | None:
        job = self._catalog.of(Job).get(pod.job_key)
        return job if job and job.uid == pod.owner_uid else None
