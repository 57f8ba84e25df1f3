"""Gives each owner among a cluster's objects a controller, and each pod to its owner's."""

from collections.abc import Container, Iterable, Iterator
from typing import Any, TypeAlias

from msgspec import structs

from muster.model.catalog import Job
from muster.model.pods import Pod
from muster.simulator.controllers.base import Controller, Delete, Names, OwnerSpec, Wake
from muster.simulator.controllers.job_specs import JobFields, JobSpec
from muster.simulator.controllers.jobs import JobController
from muster.simulator.controllers.replica_sets import (
    ReplicaSetController,
    ReplicaSetSpec,
)
from muster.simulator.controllers.stateful_sets import StatefulSetController, StatefulSetSpec
from muster.state.events import EntryUpdated, Event, PodDeleted, PodUpdated

OwnerKey: TypeAlias = tuple[str, str]  # A kind, and "namespace/name".


class Controllers:
    def __init__(self, objects: Iterable[Event] = ()) -> None:
        self.by_owner: dict[OwnerKey, Controller[Any]] = {}
        self._by_pod: dict[str, tuple[OwnerKey, Pod]] = {}
        self._dirty: dict[OwnerKey, None] = {}
        pods, specs, jobs = list[Pod](), dict[OwnerKey, OwnerSpec](), list[Job]()
        for event in objects:
            match event:
                case PodUpdated(pod):
                    pods.append(pod)
                case EntryUpdated(Job() as job):
                    jobs.append(job)
                case EntryUpdated(OwnerSpec() as spec):
                    specs[spec.kind, spec.key] = spec
        names: Names = {(pod.namespace, pod.name) for pod in pods}
        for job in jobs:
            own = specs.get(("Job", job.key))
            if not (isinstance(own, JobSpec) and own.uid == job.uid):  # It has only just come.
                own = JobSpec(job.key, "Job", job.uid, fields=JobFields(job.concurrency))
            self.by_owner["Job", job.key] = JobController(own, names, job)
        for each in specs.values():
            self._add(each, names)
        for pod in sorted((pod for pod in pods if pod.owners), key=lambda pod: pod.created):
            key = owner_of(pod, self.by_owner)
            # The pods of these two kinds say enough about an owner that is not among the objects.
            if key not in self.by_owner and key[0] == "ReplicaSet":
                self._add(ReplicaSetSpec(key[1], key[0], f"{key[0]}/{key[1]}"), names)
            elif key not in self.by_owner and key[0] == "StatefulSet":
                self._add(StatefulSetSpec(key[1], key[0], f"{key[0]}/{key[1]}"), names)
            if controller := self.by_owner.get(key):
                controller.pods.append(pod)
                controller.adopt(pod)
                if not pod.finished:
                    self._by_pod[pod.uid] = key, pod
                if isinstance(controller, JobController) and controller.job.suspended and pod.node:
                    self.touch(key)  # It has yet to delete that pod.

    def _add(self, spec: OwnerSpec, names: Names) -> None:
        if isinstance(spec, ReplicaSetSpec):
            self.by_owner[spec.kind, spec.key] = ReplicaSetController(spec, names)
        elif isinstance(spec, StatefulSetSpec):
            self.by_owner[spec.kind, spec.key] = StatefulSetController(spec, names)

    def first_pods(self) -> Iterator[Event]:
        """What each owner lacks at the start."""
        for each in self.by_owner.values():
            yield from each.create(max([each.spec.created, *(p.created for p in each.pods[-1:])]))

    def job(self, key: str) -> JobController | None:
        controller = self.by_owner.get(("Job", key))
        return controller if isinstance(controller, JobController) else None

    def holds(self, pod: Pod) -> bool:
        """Whether the pod will exist only once its Job is resumed."""
        controller = self.job(pod.job_key)
        return controller is not None and pod.uid in controller.held

    def observe(self, event: Event, now: float) -> None:
        match event:
            case PodUpdated(pod) if pod.uid in self._by_pod and (pod.node or pod.finished):
                key = self._by_pod[pod.uid][0]
            case PodDeleted(uid) if uid in self._by_pod:
                key, pod = self._by_pod[uid]
                pod = structs.replace(pod, phase="Failed")
            case _:
                return
        if pod.finished:
            del self._by_pod[pod.uid]
        self.by_owner[key].observe(pod, now)
        if pod.finished or pod.terminating or key[0] == "StatefulSet":
            self.touch(key)

    def touch(self, key: OwnerKey) -> None:
        self._dirty[key] = None

    def sync(self, now: float) -> Iterator[tuple[OwnerKey, Event | Delete | Wake]]:
        """All that the controllers do about what has happened since the last call."""
        dirty, self._dirty = self._dirty, {}
        for key in dirty:
            for action in list(self.by_owner[key].sync(now)):
                if isinstance(action, PodUpdated):
                    self._by_pod[action.pod.uid] = key, action.pod
                yield key, action


def owner_of(pod: Pod, known: Container[OwnerKey]) -> OwnerKey:
    """A Deployment stands in for its ReplicaSets."""
    own = pod.owners[0].kind, f"{pod.namespace}/{pod.owners[0].name}"
    deployment = "Deployment", f"{pod.namespace}/{pod.deployment}"
    return deployment if own not in known and deployment in known else own


def is_owner_spec(event: Event) -> bool:
    return isinstance(event, EntryUpdated) and isinstance(event.entry, OwnerSpec)
