"""Plays the JobSet operator: its start order, restarts, suspension and exclusive placement."""

from collections import defaultdict
from typing import Literal

import msgspec

from muster.model.errors import InputError, quoted
from muster.model.ranks import COMPLETION_INDEX
from muster.model.wire import Wire
from muster.simulator.controllers.base import Count
from muster.simulator.controllers.operators.base import (
    Operator,
    Template,
    Writes,
    digest,
    exclusive,
)
from muster.simulator.controllers.operators.objects import Body, Object, Objects, merged

_PREFIX = "jobset.sigs.k8s.io/"
_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"
_BY_NODE_SELECTOR = "alpha.jobset.sigs.k8s.io/node-selector"


class _Dependency(Wire, frozen=True):
    name: str
    status: Literal["Ready", "Complete"]


class _JobSpec(Wire, frozen=True):
    template: Template
    parallelism: Count = 1
    completions: Count | None = None

    @property
    def at_once(self) -> int:
        limit = self.parallelism if self.completions is None else self.completions
        return min(self.parallelism, limit)


class _ReplicatedJob(Wire, frozen=True):
    name: str
    template: Template
    replicas: Count = 1
    depends_on: tuple[_Dependency, ...] = ()

    @property
    def job(self) -> _JobSpec:
        return msgspec.convert(self.template.spec, _JobSpec)


class _StartupPolicy(Wire, frozen=True):
    startup_policy_order: Literal["AnyOrder", "InOrder"] = "AnyOrder"


class _FailurePolicy(Wire, frozen=True):
    max_restarts: Count = 0
    restart_strategy: str = "Recreate"


class _SuccessPolicy(Wire, frozen=True):
    operator: Literal["All", "Any"] = "All"
    target_replicated_jobs: tuple[str, ...] = ()


class JobSetFields(Wire, frozen=True):
    replicated_jobs: tuple[_ReplicatedJob, ...]
    startup_policy: _StartupPolicy = _StartupPolicy()
    failure_policy: _FailurePolicy = _FailurePolicy()
    success_policy: _SuccessPolicy = _SuccessPolicy()
    suspend: bool = False

    @property
    def size(self) -> int:
        return sum(role.replicas * max(role.job.at_once, 1) for role in self.replicated_jobs)


class _Status(Wire, frozen=True):
    restarts: Count = 0


class JobSet(Operator[JobSetFields]):
    fields = JobSetFields
    webhook_label = f"{_PREFIX}jobset-name"

    def __init__(self, owner: Object, objects: Objects) -> None:
        super().__init__(owner, objects)
        self._restarts = msgspec.convert(owner.status, _Status).restarts
        self._roles: dict[str, _ReplicatedJob] = {}
        for role in self.spec.replicated_jobs:
            for each in role.depends_on:
                if each.name not in self._roles:
                    raise InputError(f"dependsOn {quoted(each.name)} is no earlier replicated job")
            self._roles[role.name] = role
        self._jobs: defaultdict[str, list[Object]] = defaultdict(list)  # This attempt's, by role.
        self._old: list[Object] = []
        for job in self._children("Job"):
            if job.labels.get(f"{_PREFIX}restart-attempt", "0") == str(self._restarts):
                self._jobs[job.labels.get(f"{_PREFIX}replicatedjob-name", "")].append(job)
            else:
                self._old.append(job)

    @property
    def size(self) -> int:
        return self.spec.size

    def sync(self) -> Writes:
        jobs = [job for each in self._jobs.values() for job in each]
        policy = self.spec.failure_policy
        yield from self._delete(self._old, "restarted")
        if self.owner.finished:
            yield from self._delete((job for job in jobs if not job.finished), "has ended")
        elif any(job.failed for job in jobs):
            if self._restarts < policy.max_restarts:
                yield from self._patch(self.owner, status={"restarts": self._restarts + 1})
            else:
                yield from self._finish("Failed")
        elif self._has_succeeded():
            yield from self._finish("Completed")
        elif not (self._old and policy.restart_strategy == "BlockingRecreate"):
            yield from self._start()

    def _has_succeeded(self) -> bool:
        policy = self.spec.success_policy
        targets = self._roles.keys() & (policy.target_replicated_jobs or self._roles)
        needed = 1 if policy.operator == "Any" else sum(self._roles[t].replicas for t in targets)
        return sum(job.succeeded for name in targets for job in self._jobs[name]) >= needed

    def _start(self) -> Writes:
        """A suspended InOrder set creates its Jobs all at once, and later resumes them in turn."""
        suspend = self.spec.suspend
        in_order = self.spec.startup_policy.startup_policy_order == "InOrder"
        first = 0
        for role in self.spec.replicated_jobs:
            due = all(self._has_reached(each.name, each.status) for each in role.depends_on)
            for job in self._jobs[role.name] if due or suspend else ():
                yield from self._set_suspend(job, suspend=suspend)
            for index in range(role.replicas if due else 0):
                name = f"{self.owner.name}-{role.name}-{index}"
                yield from self._create("Job", name, self._job(name, role, index, first + index))
            first += role.replicas
            if in_order and not suspend and not self._has_reached(role.name, "Ready"):
                return

    def _has_reached(self, name: str, status: str) -> bool:
        role = self._roles[name]

        def is_ready(job: Object) -> bool:
            pods = self.objects.children(job)
            return sum(pod.ready or pod.succeeded for pod in pods) >= role.job.at_once

        jobs = self._jobs[name]
        count = sum(job.succeeded or (status == "Ready" and is_ready(job)) for job in jobs)
        return count >= role.replicas

    def _job(self, name: str, role: _ReplicatedJob, index: int, global_index: int) -> Body:
        own = {
            "jobset-name": self.owner.name,
            "jobset-uid": self.owner.uid,
            "replicatedjob-name": role.name,
            "replicatedjob-replicas": role.replicas,
            "global-replicas": sum(each.replicas for each in self.spec.replicated_jobs),
            "job-index": index,
            "job-global-index": global_index,
            "job-key": digest(f"{self.owner.namespace}/{name}"),
            "restart-attempt": self._restarts,
        }
        labels = {_PREFIX + key: value for key, value in own.items()}
        stated = self.owner.annotations | role.template.metadata.annotations
        placement = stated.keys() & {_EXCLUSIVE, _BY_NODE_SELECTOR}
        annotations = labels | {key: stated[key] for key in placement}
        pod = role.job.template.body(labels, annotations)
        pod["spec"] = {"restartPolicy": "OnFailure"} | pod["spec"]
        if len(placement) == 2:
            selector = {"alpha.jobset.sigs.k8s.io/namespaced-job": f"{self.owner.namespace}_{name}"}
            toleration = {"key": "alpha.jobset.sigs.k8s.io/no-schedule", "operator": "Exists"}
            tolerations = [*pod["spec"].get("tolerations", ()), toleration]
            pod = merged(pod, {"spec": {"nodeSelector": selector, "tolerations": tolerations}})
        job = role.template.body(labels, annotations)
        spec = {"completionMode": "Indexed"} | job["spec"]
        return job | {"spec": spec | {"template": pod, "suspend": self.spec.suspend}}

    @staticmethod
    def admit(pod: Object, objects: Objects) -> Body | None:
        topology = pod.annotations.get(_EXCLUSIVE)
        if topology is None or _BY_NODE_SELECTOR in pod.annotations:
            return pod.body
        if _leads(pod):
            return exclusive(pod.body, topology, f"{_PREFIX}job-key", namespaceSelector={})
        job = objects.owner_of(pod)
        for other in objects.children(job) if job else ():
            gone = other.terminating or other.failed
            if _leads(other) and not gone and (domain := objects.domain_of(other, topology)):
                return merged(pod.body, {"spec": {"nodeSelector": {topology: domain}}})
        return None


def _leads(pod: Object) -> bool:
    return (pod.annotations | pod.labels).get(COMPLETION_INDEX) == "0"
