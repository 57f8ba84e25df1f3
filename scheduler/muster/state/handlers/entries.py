"""Stores a catalog entry, such as a Job, a Queue or an owner, and tells the parts that read it."""

from muster.framework import Change, Framework
from muster.model.catalog import (
    DisruptionBudget,
    Entry,
    Job,
    KindAccess,
    Namespace,
    PriorityClass,
)
from muster.model.owners import OwnerObject
from muster.model.provisioning import ProvisioningRequest
from muster.model.queues import Queue
from muster.model.quotas import ResourceQuota
from muster.model.topologies import HyperNode, Topology
from muster.state.admission.suspended import SuspendedWorkloads
from muster.state.binding.evictions import Evictions
from muster.state.binding.plans import BindingPlans
from muster.state.binding.records import RecordReader
from muster.state.cache.amendments import Amendments
from muster.state.cache.catalog import CatalogCache
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.gangs.owners import OwnerIndex
from muster.state.handlers.pods import PodHandler
from muster.state.handlers.rules import Rules
from muster.state.handlers.wake_ups import WakeUps
from muster.state.leadership import Leadership
from muster.state.provisioning.requests import Provisioning

_CHANGES: dict[type[Entry], Change] = {
    Namespace: Change.NAMESPACE,
    Queue: Change.QUOTA,
    DisruptionBudget: Change.QUOTA,
    ResourceQuota: Change.QUOTA,
}


class EntryHandler:
    def __init__(
        self,
        framework: Framework,
        leadership: Leadership,
        catalog: CatalogCache,
        pods: PodCache,
        gangs: GangCache,
        owners: OwnerIndex,
        records: RecordReader,
        suspended: SuspendedWorkloads,
        provisioning: Provisioning,
        evictions: Evictions,
        plans: BindingPlans,
        pod_handler: PodHandler,
        rules: Rules,
        wake_ups: WakeUps,
        amendments: Amendments,
    ) -> None:
        self._framework = framework
        self._leadership = leadership
        self._amendments = amendments
        self._catalog = catalog
        self._pods = pods
        self._gangs = gangs
        self._owners = owners
        self._records = records
        self._suspended = suspended
        self._provisioning = provisioning
        self._evictions = evictions
        self._plans = plans
        self._pod_handler = pod_handler
        self._rules = rules
        self._wake_ups = wake_ups

    def put(self, kind: type[Entry], key: str, entry: Entry | None, now: float) -> None:
        old = self._catalog.of(kind).get(key)
        if old == entry:
            return
        self._catalog.put(kind, key, entry)
        self._amendments.put_entry(kind, old, entry)
        self._wake_ups.note(_CHANGES.get(kind) or self._framework.change_for(kind))
        self._plans.note_change()
        if kind in (Queue, PriorityClass, KindAccess):
            self._rules.note_change()
        if kind is Job:
            job = self._catalog.of(Job).get(key)
            earlier = old if isinstance(old, Job) else None
            self._pod_handler.read_again(self._gangs.put_job(earlier, job), now)
            if (
                self._owners.enabled
                and (pods := self._owners.put_job(key, earlier, job)) is not None
            ):
                own = self._pods.of_job(job.uid) if job else ()
                self._pod_handler.read_again({pod.uid: pod for pod in (*own, *pods)}.values(), now)
            if job and job.queue != (earlier.queue if earlier else ""):
                self._note_job_queue(job, now)
            if self._leadership.leading:
                self._evictions.note_job(earlier, job, now)
                self._suspended.put_job(key, job)
        elif kind is ProvisioningRequest and self._leadership.leading:
            self._provisioning.note_request(key, old)
        elif kind in (Topology, HyperNode):
            self._gangs.note_topologies_changed()
        elif kind is ResourceQuota and _bounds(old) != _bounds(entry):
            self._suspended.retry_inadmissible(key.partition("/")[0])
        elif kind is OwnerObject:
            if self._leadership.leading:
                before = old if isinstance(old, OwnerObject) else None
                self._suspended.put_owner(before, self._catalog.of(OwnerObject).get(key))
            pods = self._owners.put_object(key, old, entry)
            self.follow_owners(now)
            self._pod_handler.read_again(pods, now)
        elif kind is KindAccess:
            self._gangs.note_topologies_changed()
            self._pod_handler.read_again(self._owners.pods_without_owner(), now)

    def follow_owners(self, now: float) -> None:
        self._pod_handler.read_again(self._owners.take_followers(), now)
        for group in self._owners.take_outdated():
            for gang in self._gangs.put_pod_group(group.key, group):
                self._plans.note_gang_changed(gang, now)

    def _note_job_queue(self, job: Job, now: float) -> None:
        for pod in list(self._pods.of_job(job.uid)):
            if pod.uid in self._records.unconfirmed:
                self._pod_handler.read_again([pod], now)
            elif not pod.node and (gang := self._gangs.of_pod(pod)):
                self._plans.note_gang_changed(gang, now)


def _bounds(quota: Entry | None) -> object:
    return (quota.hard, quota.selector) if isinstance(quota, ResourceQuota) else None
