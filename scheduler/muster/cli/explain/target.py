"""The object that `muster explain` is asked about, with its pods."""

from enum import StrEnum

from msgspec import Struct

from muster.kube.wire.evictions import EvictionRecord
from muster.model.catalog import Job, Template
from muster.model.gangs import PodGroup
from muster.model.owners import OwnerObject
from muster.model.pods import Owner, Pod
from muster.simulator.cluster_copy import is_unbound
from muster.state.views import Views


class Kind(StrEnum):
    GANG = "Gang"
    POD = "Pod"
    JOB = "Job"
    POD_GROUP = "PodGroup"
    DEPLOYMENT = "Deployment"
    REPLICA_SET = "ReplicaSet"
    STATEFUL_SET = "StatefulSet"
    DAEMON_SET = "DaemonSet"
    CRON_JOB = "CronJob"


class Target(Struct, frozen=True):
    kind: str  # A `Kind`, or that of an owner.
    namespace: str
    name: str
    pods: list[Pod]
    source: Job | PodGroup | None = None
    owner: OwnerObject | None = None  # The named one, or the one above that, which is admitted.
    gangs: list[str] = []  # All of an owner's. If one waits, `pods` are only that one's.
    # Newest first. None if the caller may not read them.
    evictions: list[EvictionRecord] | None = None
    only_recorded: bool = False  # Nothing but those shows that it has ever existed.

    @property
    def unbound(self) -> list[Pod]:
        return list(filter(is_unbound, self.pods))

    @property
    def to_place(self) -> list[Pod]:
        """Its unbound pods, and those of the templates that further ones would be made from."""
        workload = self.source.workload if isinstance(self.source, Job) else None
        templates = [each.template for each in self.owner.pod_sets.values()] if self.owner else []
        templates += [workload.template] if workload else []
        return [*self.unbound, *(each.pod for each in templates if isinstance(each, Template))]

    @property
    def member(self) -> Pod | None:
        """A pod of the gang that matters most: one that waits, or else one that lives."""
        members = (pod for pod in self.pods if pod.membership)
        return max(members, key=lambda pod: (is_unbound(pod), is_alive(pod)), default=None)

    @property
    def awaits_admission(self) -> bool:
        if self.owner:
            return self.owner.waits and not self.pods
        if isinstance(self.source, Job):
            return bool(self.source.workload and self.source.workload.waits)
        return self.source is not None and not self.source.admitted and not self.pods

    @property
    def waits(self) -> bool:
        return bool(self.unbound) or self.awaits_admission


def controllers_of(pod: Pod, views: Views) -> list[Owner]:
    job = views.catalog.of(Job).get(pod.job_key)
    parent = job.parent if job and job.uid == pod.owner_uid else None
    return [*pod.owners[:1], *filter(None, [parent])]


def is_alive(pod: Pod) -> bool:
    return bool(pod.node) and not (pod.finished or pod.terminating)
