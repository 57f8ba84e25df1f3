"""Plays a Deployment or a ReplicaSet: a pod is replaced as soon as it begins to terminate."""

from collections.abc import Iterator

from msgspec import structs

from muster.model.pods import Pod
from muster.model.wire import Wire
from muster.simulator.controllers.base import Controller, Count, Names, OwnerSpec
from muster.state.events import Event

TEMPLATE_HASH = "pod-template-hash"


class ReplicaSetFields(Wire, frozen=True):
    replicas: Count = 1


class ReplicaSetSpec(OwnerSpec, frozen=True):
    replicas: int | None = None  # None for as many as it has at the start.


class ReplicaSetController(Controller[ReplicaSetSpec]):
    def __init__(self, spec: ReplicaSetSpec, names: Names) -> None:
        super().__init__(spec, names)
        self._wanted = spec.replicas or 0
        self._active: dict[str, Pod] = {}
        self._lost: list[Pod] = []
        self._labels: dict[str, str] = {}
        if spec.kind == "Deployment":
            self._labels = {TEMPLATE_HASH: "1"}
            self._owner = structs.replace(self._owner, kind="ReplicaSet", name=f"{self.name}-1")

    def adopt(self, pod: Pod) -> None:
        if not (pod.finished or pod.terminating):
            self._active[pod.uid] = pod
            self._wanted += self.spec.replicas is None
        # New pods join the newest ReplicaSet, or they would look like a rolling update.
        self._owner = pod.owners[0]
        self._labels = {key: value for key, value in pod.labels.items() if key == TEMPLATE_HASH}

    def observe(self, pod: Pod, now: float) -> None:
        if (pod.finished or pod.terminating) and (was := self._active.pop(pod.uid, None)):
            if pod.phase == "Succeeded":
                self._wanted -= 1  # Only a declared run time ends such a pod, as a scale-down.
            else:
                self._lost.append(was)

    def create(self, now: float) -> Iterator[Event]:
        while len(self._active) < self._wanted:
            like = self._lost.pop() if self._lost else None
            yield from self._make(self._free_name(), self._labels, now, like)
            self._active[self.pods[-1].uid] = self.pods[-1]
