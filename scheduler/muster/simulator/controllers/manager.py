"""Gives each owner among a cluster's objects a controller, and each pod to its owner's."""

from collections.abc import Container, Iterable, Iterator
from typing import Any, TypeAlias

from msgspec import structs

from muster.model.catalog import Job
from muster.model.pods import Pod
from muster.simulator.controllers.base import Apply, Controller, Delete, Names, OwnerSpec, Wake
from muster.simulator.controllers.job_specs import JobFields, JobSpec
from muster.simulator.controllers.jobs import JobController
from muster.simulator.controllers.operated import (
    Change,
    Created,
    Operated,
    OperatedController,
    OperatedSpec,
    Stopped,
    Suspended,
)
from muster.simulator.controllers.replica_sets import (
    ReplicaSetController,
    ReplicaSetSpec,
)
from muster.simulator.controllers.stateful_sets import StatefulSetController, StatefulSetSpec
from muster.state.events import EntryUpdated, Event, PodDeleted, PodUpdated, entries_in

OwnerKey: TypeAlias = tuple[str, str]  # A kind, and "namespace/name".
Action: TypeAlias = Event | Apply | Delete | Wake

_OPERATORS: OwnerKey = "", ""  # Stands for them all, since they are synced together.


class Controllers:
    def __init__(self, objects: Iterable[Event] = ()) -> None:
        self.by_owner: dict[OwnerKey, Controller[Any]] = {}
        self._by_pod: dict[str, tuple[OwnerKey, Pod]] = {}
        self._dirty: dict[OwnerKey, None] = {}
        self._stopped = {_OPERATORS}
        self._patched: list[Change] = []
        objects = list(objects)
        pods, specs, jobs = list[Pod](), dict[OwnerKey, OwnerSpec](), list[Job]()
        for event in objects:
            match event:
                case PodUpdated(pod):
                    pods.append(pod)
                case EntryUpdated(Job() as job):
                    jobs.append(job)
                case EntryUpdated(OwnerSpec() as spec):
                    specs[spec.kind, spec.key] = spec
        self._names: Names = {(pod.namespace, pod.name) for pod in pods}
        api = next((each.api for each in specs.values() if isinstance(each, OperatedSpec)), None)
        self._operated = api and Operated(api, specs.values(), objects)
        for job in jobs:
            own = specs.get(("Job", job.key))
            if not (isinstance(own, JobSpec) and own.uid == job.uid):  # Only `Job` was read.
                fields = JobFields(job.concurrency, job.completions)
                own = JobSpec(job.key, "Job", job.uid, fields=fields)
            self._add(own, job)
        for each in specs.values():
            self._add(each)
        for pod in sorted((pod for pod in pods if pod.owners), key=lambda pod: pod.created):
            key = owner_of(pod, self.by_owner)
            # The pods of these two kinds say enough about an owner that is not among the objects.
            if key not in self.by_owner and key[0] == "ReplicaSet":
                self._add(ReplicaSetSpec(key[1], key[0], f"{key[0]}/{key[1]}"))
            elif key not in self.by_owner and key[0] == "StatefulSet":
                self._add(StatefulSetSpec(key[1], key[0], f"{key[0]}/{key[1]}"))
            if controller := self.by_owner.get(key):
                controller.pods.append(pod)
                controller.adopt(pod)
                if not pod.finished:
                    self._by_pod[pod.uid] = key, pod
                if isinstance(controller, JobController) and controller.job.suspended and pod.node:
                    self.touch(key)  # It has yet to delete that pod.

    def _add(self, spec: OwnerSpec, job: Job | None = None) -> None:
        key, names = (spec.kind, spec.key), self._names
        earlier = self.by_owner[key].pods if key in self._stopped else []
        new: Controller[Any]
        match spec:
            case JobSpec() if job:
                new = JobController(spec, names, job)
            case ReplicaSetSpec():
                new = ReplicaSetController(spec, names)
            case StatefulSetSpec():
                names -= {(pod.namespace, pod.name) for pod in earlier}
                new = StatefulSetController(spec, names)
            case OperatedSpec() if self._operated:
                new = OperatedController(spec, names, self._operated)
            case _:
                return
        new.pods, new.webhook = earlier, self._operated.admit if self._operated else None
        self.by_owner[key] = new
        self._stopped.discard(key)

    def first_pods(self) -> Iterator[Event]:
        """What each owner lacks at the start."""
        for created in self._operated.first_children() if self._operated else ():
            self._take(created)
            yield from created.events
        for each in self.by_owner.values():
            yield from each.create(max([each.spec.created, *(p.created for p in each.pods[-1:])]))

    def _take(self, created: Created) -> None:
        """Starts the controller of an object that an operator has made."""
        match created.events:
            case [*_, PodUpdated(pod)]:
                self._names.add((pod.namespace, pod.name))
            case [*others, EntryUpdated(OwnerSpec() as spec)]:
                self._add(spec, next(iter(entries_in(others, Job)), None))
                self.touch((spec.kind, spec.key))

    def job(self, key: str) -> JobController | None:
        controller = self.by_owner.get(("Job", key))
        return controller if isinstance(controller, JobController) else None

    def holds(self, pod: Pod) -> bool:
        """Whether the pod will exist only once its Job is resumed."""
        controller = self.job(pod.job_key)
        return controller is not None and pod.uid in controller.held

    def observe(self, event: Event, now: float) -> None:
        if self._operated:
            self._operated.observe(event, now)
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
        if key not in self._stopped:
            (controller := self.by_owner[key]).observe(pod, now)
            held_back = controller.webhook and controller.has_more  # As until a leader is bound.
            if pod.finished or pod.terminating or key[0] == "StatefulSet" or held_back:
                self.touch(key)

    def patch(self, uid: str, patch: dict[str, Any]) -> None:
        """A write of the scheduler's to an object that an operator runs."""
        if self._operated:
            self._patched += self._operated.patch(uid, patch)

    def touch(self, key: OwnerKey) -> None:
        self._dirty[key] = None

    def sync(self, now: float) -> Iterator[tuple[OwnerKey, Action]]:
        """All that the controllers do about what has happened since the last call."""
        patched, self._patched = self._patched, []
        for change in [*patched, *self._operated.sync(now)] if self._operated else ():
            yield from ((_OPERATORS, action) for action in self._follow(change))
        dirty, self._dirty = self._dirty, {}
        for key in dirty:
            for action in [] if key in self._stopped else list(self.by_owner[key].sync(now)):
                if isinstance(action, PodUpdated):
                    self._by_pod[action.pod.uid] = key, action.pod
                self._tell_operators(action)
                yield key, action

    def _follow(self, change: Change) -> Iterator[Action]:
        match change:
            case Created([*_, PodUpdated()] as events):
                self._take(change)
                self._tell_operators(events[-1])
                yield from events
            case Created(events):
                self._take(change)
                yield from (Apply(each) for each in events if not is_owner_spec(each))
            case Stopped(kind, key):
                self._stopped.add((kind, key))
            case Suspended(key, suspended):
                if controller := self.job(key):
                    controller.set_suspended(suspended=suspended)
                    self.touch(("Job", key))
            case _:
                yield change

    def _tell_operators(self, action: Action) -> None:
        match action:
            case PodUpdated(pod) if self._operated:
                for key in self._operated.add(pod):
                    self.by_owner[key].pods.append(pod)
            case EntryUpdated(Job() as job) if self._operated:
                self._operated.report(job)


def owner_of(pod: Pod, known: Container[OwnerKey]) -> OwnerKey:
    """A Deployment stands in for its ReplicaSets."""
    own = pod.owners[0].kind, f"{pod.namespace}/{pod.owners[0].name}"
    deployment = "Deployment", f"{pod.namespace}/{pod.deployment}"
    return deployment if own not in known and deployment in known else own


def is_owner_spec(event: Event) -> bool:
    return isinstance(event, EntryUpdated) and isinstance(event.entry, OwnerSpec)
