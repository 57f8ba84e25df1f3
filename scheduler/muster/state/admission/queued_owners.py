"""Owns which owners, such as JobSets, name a queue, and describes each as a Job for admission.

Only the object that someone submitted is ever resumed. Its operator resumes what is beneath it.
"""

from msgspec import structs

from muster.framework import Catalog
from muster.model.catalog import Job, JobKind, JobWorkload, Template
from muster.model.causes import Cause, Reason
from muster.model.owners import OwnerObject, owner_key
from muster.model.pods import Owner, Pod
from muster.state.gangs.owner_chains import OwnerChains

_NO_PODS = Cause(Reason.WAITING_FOR_MEMBERS, "Its operator has not said yet which pods it runs.")


class QueuedOwners:
    def __init__(self, catalog: Catalog, chains: OwnerChains) -> None:
        self.jobs: dict[str, Job] = {}  # By `owner_key`, as is the other.
        self._children: dict[str, str] = {}  # Such as the JobSet that has a TrainJob's sizes.
        self._catalog = catalog
        self._chains = chains

    def is_child(self, parent: Owner | None) -> bool:
        return parent is not None and self._chains.knows(parent)

    def key_above(self, pod: Pod) -> str | None:
        """The key of the object at the top of a pod's owners."""
        chain = self._chains.of_pod(pod) if self.jobs else None
        return chain.owners[-1].key if chain and chain.owners else None

    def put(self, old: OwnerObject | None, new: OwnerObject | None) -> str:
        """Returns the key of the one Job that may have changed."""
        owner = new or old
        assert owner is not None
        key = owner.key
        if owner.parent and self.is_child(owner.parent):
            key = owner_key(owner.namespace, owner.parent.kind, owner.parent.name)
            if new:
                self._children[key] = new.key
            elif self._children.get(key) == owner.key:
                del self._children[key]
        top = self._catalog.of(OwnerObject).get(key)
        if job := top and self._as_job(top):
            self.jobs[key] = job
        else:
            self.jobs.pop(key, None)
        return key

    def _as_job(self, owner: OwnerObject) -> Job | None:
        if not owner.is_queued or self.is_child(owner.parent):
            return None
        child = self._catalog.of(OwnerObject).get(self._children.get(owner.key, ""))
        sized = child if child and not owner.pod_sets else owner
        templates = [each.template for each in sized.pod_sets.values() if each.total]
        problems = (owner.problem, owner.settings.problem, sized.problem, *templates)
        problem = next((each for each in problems if isinstance(each, Cause)), None)
        pod_sets = tuple(
            (template, needed, total)
            for template, needed, total in sized.pod_sets.values()
            if total and isinstance(template, Template)
        )
        count = sum(total for _, _, total in pod_sets)
        workload = JobWorkload(
            owner.settings.queue or "",
            problem or (pod_sets[0][0] if pod_sets else _NO_PODS),
            count,
            waits=owner.waits,
            admitted_at=owner.admitted_at,
            resource_version=owner.resource_version,
            pod_sets=pod_sets,
            settings=structs.replace(owner.settings.over(sized.settings), problem=None),
        )
        return Job(
            owner.key,
            owner.uid,
            count,
            count,
            succeeded=0,
            created=owner.created,
            suspended=owner.suspended,
            workload=workload,
            kind=JobKind(owner.api_version, owner.kind, owner.plural, owner.suspend_path),
        )
