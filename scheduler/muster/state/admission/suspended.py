"""Owns the workloads that have no pods yet: suspended Jobs and owners, and pending PodGroups.

Admitting one needs no cycle. The Job is resumed, or the PodGroup marked, and its usage is assumed.
"""

from dataclasses import dataclass

from msgspec import structs

from muster.framework import Catalog, Change, Code, QueuedGang, QueueUnit, Status, Tenant
from muster.framework.guard import PluginError
from muster.framework.holds import Rank
from muster.model.catalog import Job, PriorityClass, Template
from muster.model.causes import Cause, Reason
from muster.model.gangs import GangKey, PodGroup
from muster.model.owners import OwnerObject
from muster.model.pods import Pod
from muster.state.admission import units
from muster.state.admission.assumed import ASSUMED_SECONDS, AssumedUsages, key_of_job
from muster.state.admission.pipeline import Pipeline
from muster.state.admission.queued_owners import QueuedOwners
from muster.state.admission.siblings import SiblingJobs, with_siblings
from muster.state.cache.pods import PodCache
from muster.state.effects import Emit, MarkJob, RecordFailure, ReportJob, SuspendJob
from muster.state.gangs.cache import GangCache
from muster.state.queue.order import Urgency, Workload
from muster.state.queue.scheduling_queue import SchedulingQueue
from muster.state.quota.ledger import QuotaLedger

_EXITING = Cause(Reason.WAITING_FOR_VICTIMS, "It was evicted, and waits for its pods to exit.")
_UNRESUMED = Cause(Reason.ERROR, "It was admitted but could not be resumed, and will be again.")


@dataclass(slots=True)
class Suspended:
    source: Job | PodGroup
    workload: Workload
    problem: Cause | None  # Why no plugin is even asked.
    cause: Cause | None = None  # None until it has had its first turn.
    inadmissible: bool = False  # No freed quota would help it.
    since: float = 0.0  # When it was created, or else evicted.


class SuspendedWorkloads:
    def __init__(
        self,
        catalog: Catalog,
        pods: PodCache,
        quota: QuotaLedger,
        gangs: GangCache,
        queue: SchedulingQueue,
        pipeline: Pipeline,
        assumed: AssumedUsages,
        owners: QueuedOwners,
        emit: Emit,
        *,
        evicts: bool,
    ) -> None:
        """`evicts` is whether any configured action evicts."""
        self.by_key: dict[GangKey, Suspended] = {}
        self.queue = queue
        self._catalog = catalog
        self._pods = pods
        self._quota = quota
        self._gangs = gangs
        self._pipeline = pipeline
        self._assumed = assumed
        self._owners = owners
        self._emit = emit
        self._evicts = evicts
        self._siblings = SiblingJobs(gangs)

    def put_owner(self, old: OwnerObject | None, new: OwnerObject | None) -> None:
        key = self._owners.put(old, new)
        self.put_job(key, self._owners.jobs.get(key))

    def is_admitted(self, job: Job) -> bool:
        """Whether a Job is as it was when it was admitted, and still is admitted."""
        current = self._catalog.of(Job).get(job.key) or self._owners.jobs.get(job.key)
        return current == job and key_of_job(job.key) not in self.by_key

    def put_job(self, job_key: str, job: Job | None) -> None:
        if job and self._owners.is_child(job.parent):
            job = None  # Its operator suspends and resumes it.
        key, stated = key_of_job(job_key), job.workload if job else None
        siblings = self._siblings.put(job_key, job)
        if (old := self.by_key.get(key)) and not (job and _terms(old.source) == _terms(job)):
            self._retry_first(siblings)
        usage = self._assumed.by_key.get(key)
        if job is None or stated is None or (usage and usage.source.uid != job.uid):
            self.forget(key)
            usage = None
        if job is None or stated is None:
            return
        if job.mark_outdated:
            self._emit(SuspendJob(job))
        if not stated.waits:
            self._remove(key)
            if stated.admitted_at is None:
                self._emit(MarkJob(job))  # It started without us. A pause must stick even so.
            if job.suspended:
                self._assumed.remove(key)
            elif stated.admitted_at is not None or usage:
                self._assume(key, job, stated.admitted_at or 0.0)
        elif usage and _terms(usage.source) == _terms(job):
            self._assumed.put(job, usage.workload)
            self._emit(MarkJob(job, usage.note))  # Our write has lost against another.
        else:
            self._assumed.remove(key)
            self._add(key, job)

    def note_pod_ending(self, pod: Pod) -> None:
        waiting = self.by_key.get(key_of_job(pod.job_key)) if self.by_key else None
        if waiting and not self._pods.of_job(pod.owner_uid):
            self._add(waiting.workload.key, waiting.source, anew=True)

    def note_terms_changed(self, pod_group: GangKey) -> None:
        for job in self._siblings.naming(pod_group):
            self._describe_again(key_of_job(job.key))

    def _retry_first(self, siblings: list[Job]) -> None:
        """What these Jobs ask for together has changed. The first to be admitted takes the rest."""
        waiting = filter(None, (self.by_key.get(key_of_job(job.key)) for job in siblings))
        if first := min(waiting, key=lambda each: each.workload.rank, default=None):
            self._add(first.workload.key, first.source, anew=True)

    def put_pod_group(self, group: PodGroup, *, awaits_pods: bool) -> None:
        if awaits_pods and not group.admitted and group.key not in self._assumed.by_key:
            self._add(group.key, group)
        else:
            self._remove(group.key)

    def _assume(self, key: GangKey, source: Job | PodGroup, admitted_at: float) -> None:
        old = self._assumed.by_key.get(key)
        workload, _ = self._describe(key, source, old.workload if old else None)
        usage = self._assumed.put(source, workload)
        self._assumed.expect_until(usage, max(usage.until, admitted_at + ASSUMED_SECONDS))

    def recall(self) -> None:
        """A new leader works out from the objects what waits, and what an earlier one admitted."""
        for job in self._catalog.of(Job).values():
            self.put_job(job.key, job)
        for owner in self._catalog.of(OwnerObject).values():
            self.put_owner(None, owner)
        for gang in self._gangs:
            if (group := gang.pod_group) and group.admitted_at is not None:
                self._assume(group.key, group, group.admitted_at)

    def workloads(self) -> list[Workload]:
        """Those that wait to be admitted, and those that have been."""
        waiting = [each.workload for each in self.by_key.values()]
        return waiting + [each.workload for each in self._assumed.by_key.values()]

    def tick(self) -> None:
        if self._pipeline.is_built_in:
            self.retry_inadmissible()
        else:
            self.describe_again()

    def forget(self, key: GangKey) -> None:
        self._remove(key)
        self._assumed.remove(key)

    def describe_again(self) -> None:
        """Any workload may now have another queue, priority or cost."""
        for key in {**self.by_key, **self._assumed.by_key}:
            self._describe_again(key)

    def _describe_again(self, key: GangKey) -> None:
        if each := self.by_key.get(key):
            self._add(key, each.source, anew=True)
        if usage := self._assumed.by_key.get(key):
            self._assumed.put(usage.source, self._describe(key, usage.source, usage.workload)[0])

    def retry_inadmissible(self, namespace: str | None = None) -> None:
        for key, each in list(self.by_key.items()):
            if each.inadmissible and namespace in (None, key.namespace):
                self._add(key, each.source, anew=True)

    def expire(self) -> None:
        for usage in self._assumed.take_expired():
            self._assumed.recount()
            key, job = usage.workload.key, usage.source
            if isinstance(job, Job) and job.waits:
                self._assumed.remove(key)
                self._add(key, job)
                waiting, status = self.by_key[key], _as_status(_UNRESUMED)
                self._refuse(waiting, waiting.workload, usage.workload.unit, status)

    def has_turn(self, gangs: SchedulingQueue) -> bool:
        """Admission takes no cycle, but must not take the quota of a gang that is ahead."""
        if (first := self.queue.first()) is None:
            return False
        gang = gangs.first() if self._pipeline.is_bounded(first.unit) else None
        return not (gang and self.queue.order.is_ahead(gang, first))

    def admit_next(self) -> None:
        if (popped := self.queue.pop()) is None:
            return
        first = self.by_key[popped.workload.key]
        siblings, workload = self._needed_by(first), first.workload
        if siblings:
            unit = with_siblings(workload.unit, [each.workload.unit for each in siblings])
            workload = structs.replace(workload, unit=unit)
        if self._try(first, workload):
            self.queue.count_start()
            for each in siblings:  # They go in the first one's turn, so nothing comes between.
                self._try(each, structs.replace(each.workload, rank=workload.rank))

    def _needed_by(self, first: Suspended) -> list[Suspended]:
        def may_join(job: Job) -> bool:
            other = self.by_key.get(key_of_job(job.key))
            same = other is not None and other.workload.tenant == first.workload.tenant
            return other is not None and same and not self._problem(other)

        if not isinstance(first.source, Job):
            return []
        jobs = self._siblings.needed_by(first.source, may_join)
        return [self.by_key[key_of_job(job.key)] for job in jobs]

    def _problem(self, suspended: Suspended) -> Cause | None:
        job = suspended.source
        exits = isinstance(job, Job) and job.evicted and self._pods.of_job(job.uid)
        return _EXITING if exits else suspended.problem

    def _try(self, suspended: Suspended, workload: Workload) -> bool:
        """Admit a workload, if there is quota for it as this `workload`."""
        source = suspended.source
        if problem := self._problem(suspended):
            self._refuse(suspended, suspended.workload, workload.unit, _as_status(problem))
            return False
        template = source.workload.template if isinstance(source, Job) and source.workload else None
        if isinstance(template, Template) and (joined := self._assumed.of_pod(template.pod)):
            # A Job whose pods will join an admitted PodGroup asks for the same quota, not for more.
            self._assumed.expect_until(joined, self._quota.now)
        unit, spot = self._pipeline.behind_others(workload), Status()
        if held := self._assumed.held_for(source):
            unit = structs.replace(unit, credits=held)
        try:
            status = self._pipeline.admit(unit)
            if status.is_success and unit.spot_resources:
                spot = self._pipeline.filter(unit.spot_unit())
        except PluginError as error:
            self._emit(RecordFailure(error))
            status = _as_status(error.cause)
        if status.is_success:
            self._admit(source, suspended.workload, spot)
        else:
            self._refuse(suspended, workload, unit, status)
        return status.is_success

    def _admit(self, source: Job | PodGroup, workload: Workload, spot: Status) -> None:
        note = f"Admitted to the queue {workload.unit.tenant}."
        if not spot.is_success:
            note += f" Its pods above the quorum may have to wait: {spot.message}"
        since = self.by_key[workload.key].since
        self._remove(workload.key)
        usage = self._assumed.put(source, workload, note)
        usage.waited = since, self._quota.now
        self._assumed.expect_until(usage, self._quota.now + ASSUMED_SECONDS)
        self._assumed.recount()
        if isinstance(source, Job):
            self._emit(MarkJob(source, note))
        else:
            self._gangs.touch(self._gangs[workload.key])

    def _refuse(
        self, suspended: Suspended, workload: Workload, unit: QueueUnit, status: Status
    ) -> None:
        old, cause = suspended.cause, status.as_cause()
        assert cause is not None
        refusal, hint = self._pipeline.refuse(workload, unit, status)
        self.queue.park(workload, refusal, self._quota.now, hint)
        suspended.cause, suspended.inadmissible = cause, refusal.wake_on is Change.NONE
        if old and old.key == cause.key:
            return
        if not isinstance(job := suspended.source, Job):
            self._gangs.touch(self._gangs[workload.key])
        elif cause.reason is not Reason.WAITING_FOR_QUOTA:
            self._emit(ReportJob(job, "JobEnqueued", cause.message))
        else:
            if old is None:
                message = f"Waiting for admission to the queue {unit.tenant}."
                self._emit(ReportJob(job, "JobEnqueued", message))
            self._emit(ReportJob(job, "QuotaNotSatisfied", cause.message))

    def _add(self, key: GangKey, source: Job | PodGroup, *, anew: bool = False) -> None:
        old = self.by_key.get(key)
        old = old if old and old.source.uid == source.uid else None
        if old and not anew and _terms(old.source) == _terms(source):
            old.source = source
            return
        self._remove(key)
        workload, problem = self._describe(key, source, old.workload if old else None)
        since = self._quota.now if isinstance(source, Job) and source.evicted else source.created
        cause, since = (old.cause, old.since) if old else (None, since)
        self.by_key[key] = Suspended(source, workload, problem, cause, since=since)
        self.queue.add(workload, self._quota.now)

    def _remove(self, key: GangKey) -> None:
        if suspended := self.by_key.pop(key, None):
            self.queue.forget(key)
            self._pipeline.withdraw(suspended.workload.unit.kind, key)

    def _describe(
        self, key: GangKey, source: Job | PodGroup, old: Workload | None
    ) -> tuple[Workload, Cause | None]:
        classes, costs = self._catalog.of(PriorityClass), self._quota.costs
        if isinstance(source, Job):
            spec, amend = self._siblings.spec_of(source), self._gangs.amend_template
            unit, problem = units.of_job(source, spec, classes, costs, amend)
            template = source.workload.template if source.workload else None
            labels = template.pod.labels if isinstance(template, Template) else {}
        else:
            (unit, problem), labels = units.of_pod_group(source, classes, costs), {}
        unit = structs.replace(
            unit, tenant=unit.queue or "", may_evict=unit.may_evict & self._evicts
        )
        arrival = old.rank.arrival if old else self._gangs.arrival_of(key)
        queued = QueuedGang(key, unit.priority, source.created, labels)
        try:
            unit = self._pipeline.assign(unit)
            return self._pipeline.rank(unit, queued, Urgency.NORMAL, arrival), problem
        except PluginError as error:
            self._emit(RecordFailure(error))
            tenant = Tenant(unit.tenant, unit.namespace)
            return Workload(key, unit, Rank(Urgency.NORMAL, (), arrival), tenant), error.cause


def _as_status(problem: Cause) -> Status:
    return Status(Code.UNSCHEDULABLE, (problem.message,), problem.topic, problem.reason)


def _terms(source: Job | PodGroup) -> object:
    """What admission depends on."""
    if isinstance(source, PodGroup):
        return source.spec, source.min_limits
    return source.workload and structs.replace(source.workload, resource_version="")
