"""Plays the API server and the garbage collector for the operators, and keeps their objects."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import msgspec
from msgspec import Struct, structs

from muster.model.catalog import Job
from muster.model.pods import Pod
from muster.model.wire import Metadata, timestamp
from muster.simulator.controllers.base import Apply, Controller, Delete, Names, OwnerSpec, Wake
from muster.simulator.controllers.operators.base import Write, conditions
from muster.simulator.controllers.operators.manager import OPERATORS, Operators
from muster.simulator.controllers.operators.objects import Body, Object, merged
from muster.simulator.manifests import Manifest
from muster.state.events import Event, NodeUpdated, PodDeleted, PodUpdated


class ApiServer(Protocol):
    startup_seconds: dict[str, float]  # How long each pod takes to become ready, by UID.

    def create(self, manifest: Manifest) -> list[Event]:
        """Gives it a UID. A pod or an owner's spec comes last."""

    def update(self, manifest: Manifest) -> list[Event]: ...

    def delete(self, manifest: Manifest) -> list[Event]: ...


class OperatedSpec(OwnerSpec, frozen=True, kw_only=True):
    """An object of an operator's kind."""

    api: ApiServer

    @property
    def runs(self) -> bool:
        """Whether it has pods, as a training runtime has not."""
        return self.kind in OPERATORS


class Created(Struct, frozen=True):
    events: list[Event]  # The pod, or the owner's spec, comes last.


class Stopped(Struct, frozen=True):
    """An owner is being deleted, so its controller must do no more."""

    kind: str
    key: str


class Suspended(Struct, frozen=True):
    job: str
    suspend: bool


Change = Created | Stopped | Suspended | Apply | Delete | Wake


class Operated:
    def __init__(self, api: ApiServer, specs: Iterable[OwnerSpec], others: list[Event]) -> None:
        self._api = api
        self._operators = Operators(self._complain)
        self._objects = self._operators.objects
        self._sources: dict[str, str] = {}  # The file of each owner, by UID.
        self._starting: list[tuple[float, str]] = []  # When each bound pod becomes ready.
        self._wakes: list[Wake] = []
        self._orphans: list[tuple[Object, str]] = []  # With the reason for their deletion.
        self._leaving: dict[str, None] = {}  # Owners that go once their pods have.
        self.admit: Callable[[Body], Body | None] = self._operators.admit
        for spec in specs:
            if spec.manifest:
                self._keep(spec.manifest)
        for event in others:
            match event:
                case NodeUpdated(node):
                    metadata = {"name": node.name, "uid": node.name, "labels": node.labels}
                    self._operators.put({"kind": "Node", "metadata": metadata})
                case PodUpdated(pod):
                    self.add(pod)

    def add(self, pod: Pod) -> list[tuple[str, str]]:
        """Returns the kind and key of each object above the pod that an operator runs."""
        self._operators.put(_body_of(pod, ready=bool(pod.node)))
        above = self._objects.lineage(self._objects.by_uid[pod.uid])
        return [(each.kind, _key(each)) for each in above if each.kind in OPERATORS]

    def report(self, job: Job) -> None:
        if job.finished and (known := self._objects.by_uid.get(job.uid)):
            status = conditions("Complete" if job.complete else "Failed")
            self._operators.put(known.body | {"status": status})

    def observe(self, event: Event, now: float) -> None:
        match event:
            case PodUpdated(pod) if known := self._objects.by_uid.get(pod.uid):
                delay = self._api.startup_seconds.get(pod.uid, 0) if not known.node else 0
                ready = known.ready if known.node else bool(pod.node) and not delay
                self._operators.put(_body_of(pod, ready=ready))
                if pod.node and delay:
                    heapq.heappush(self._starting, (now + delay, pod.uid))
                    self._wakes.append(Wake(now + delay))
            case PodDeleted(uid) if known := self._objects.by_uid.get(uid):
                reason = f"OperatorDeleted: Its owner, the pod {known.name}, has gone."
                self._orphans += ((each, reason) for each in self._objects.children(known))
                self._operators.remove(uid)

    def has_more(self, kind: str, key: str) -> bool:
        """Whether some stage of this owner has yet to create its pods."""
        owner = self._objects.get(kind, *key.split("/")) if kind in OPERATORS else None
        if owner is None or owner.finished:
            return False
        pods = sum(each.kind == "Pod" for each in self._objects.descendants(owner))
        return pods < self._operators.size(owner)

    def patch(self, uid: str, patch: Body) -> Iterator[Change]:
        if (known := self._objects.by_uid.get(uid)) is None:
            return
        if "spec" in patch:
            generation = known.body["metadata"].get("generation", 1) + 1
            patch = merged(patch, {"metadata": {"generation": generation}})
        self._operators.put(body := merged(known.body, patch))
        if known.kind == "Job":
            yield Suspended(_key(known), body["spec"]["suspend"])
        else:
            events = self._api.update(Manifest(self._sources[uid], body))
            yield from (Apply(event, not_before=_created(known)) for event in events)

    def first_children(self) -> Iterator[Created]:
        """Only creations. The operators see again what else is due when the run begins."""
        while due := [write for write in self._operators.sync() if write.method == "POST"]:
            yield from (self._create(write.target, 0) for write in due)

    def sync(self, now: float) -> Iterator[Change]:
        while self._starting and self._starting[0][0] <= now:
            pod = self._objects.by_uid.get(heapq.heappop(self._starting)[1])
            if pod and not pod.finished:
                self._operators.put(merged(pod.body, {"status": conditions("Ready")}))
        orphans, wakes, self._orphans, self._wakes = self._orphans, self._wakes, [], []
        yield from wakes
        for orphan, reason in orphans:
            yield from self._delete(orphan.uid, reason, now)
        yield from self._collect()
        while writes := self._operators.sync():
            for write in writes:
                yield from self._perform(write, now)

    def _perform(self, write: Write, now: float) -> Iterator[Change]:
        if write.method == "POST":
            yield self._create(write.target, now)
        elif write.patch:
            yield from self.patch(write.target["metadata"]["uid"], write.patch)
        else:
            yield from self._delete(write.target["metadata"]["uid"], write.reason, now)

    def _create(self, body: Body, now: float) -> Created:
        owner = next(o for o in self._objects.lineage(Object(body))[1:] if o.kind != "Pod")
        since = _created(owner)
        body = msgspec.json.decode(msgspec.json.encode(body))  # It shares its owner's template.
        body["metadata"]["creationTimestamp"] = timestamp(max(now, since))
        manifest = Manifest(self._sources[owner.uid], body)
        *events, last = self._api.create(manifest)
        if isinstance(last, PodUpdated):
            last = PodUpdated(structs.replace(last.pod, created=max(now, since)))
            self.add(last.pod)
        else:
            self._keep(manifest)
        return Created([*events, last])

    def _delete(self, uid: str, reason: str, now: float) -> Iterator[Change]:
        """In the foreground, as operators ask: an owner's name is free once its pods are gone."""
        if (top := self._objects.by_uid.get(uid)) is None:
            return
        for each in [top, *self._objects.descendants(top)]:
            if each.terminating:
                continue
            deleted = merged(each.body, {"metadata": {"deletionTimestamp": timestamp(now)}})
            self._operators.put(deleted)
            if each.kind != "Pod":
                self._leaving[each.uid] = None
                yield Stopped(each.kind, _key(each))
                yield from map(Apply, self._api.update(Manifest(self._sources[each.uid], deleted)))
            else:
                yield Apply(PodDeleted(each.uid)) if each.finished else Delete(each.uid, reason)

    def _collect(self) -> Iterator[Change]:
        for uid in reversed(list(self._leaving)):  # Children come before their owners.
            if not self._objects.children(known := self._objects.by_uid[uid]):
                del self._leaving[uid]
                self._operators.remove(uid)
                yield from map(Apply, self._api.delete(Manifest(self._sources[uid], known.body)))

    def _keep(self, manifest: Manifest) -> None:
        self._sources[manifest.metadata["uid"]] = manifest.source
        self._operators.put(manifest.body)

    def _complain(self, body: Body, cause: str) -> None:
        known = (each.uid for each in self._objects.lineage(Object(body)))
        source = next((self._sources[uid] for uid in known if uid in self._sources), "")
        raise Manifest(source, body).error(cause)


class OperatedController(Controller[OperatedSpec]):
    """Only lists the pods beneath an owner. Its operator does the work."""

    def __init__(self, spec: OperatedSpec, names: Names, operated: Operated) -> None:
        super().__init__(spec, names)
        self._operated = operated

    @property
    def has_more(self) -> bool:
        return self._operated.has_more(self.spec.kind, self.spec.key)

    def adopt(self, pod: Pod) -> None:
        pass

    def observe(self, pod: Pod, now: float) -> None:
        pass

    def create(self, now: float) -> Iterator[Event]:
        return iter(())


def _created(known: Object) -> float:
    return msgspec.convert(known.body["metadata"], Metadata).created


def _key(known: Object) -> str:
    return f"{known.namespace}/{known.name}"


def _body_of(pod: Pod, *, ready: bool) -> Body:
    metadata = {
        "namespace": pod.namespace,
        "name": pod.name,
        "uid": pod.uid,
        "labels": pod.labels,
        "annotations": pod.annotations,
        "ownerReferences": [
            msgspec.to_builtins(each) | {"controller": True} for each in pod.owners[:1]
        ],
    }
    return {
        "kind": "Pod",
        "metadata": metadata | ({"deletionTimestamp": ""} if pod.terminating else {}),
        "spec": {"nodeName": pod.node},
        "status": {"phase": pod.phase}
        | (conditions("Ready") if ready and not pod.finished else {}),
    }
