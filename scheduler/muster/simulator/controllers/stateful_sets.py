"""Plays a StatefulSet: a pod comes back under its name once it has gone, and keeps its claims."""

import heapq
from collections.abc import Iterator
from typing import Any, Literal

from muster.model.pods import Pod
from muster.model.wire import Metadata, Wire
from muster.simulator.controllers.base import Controller, Count, Names, OwnerSpec
from muster.state.events import Event


class _Ordinals(Wire, frozen=True):
    start: Count = 0


class _ClaimTemplate(Wire, frozen=True):
    metadata: Metadata
    spec: dict[str, Any]


class StatefulSetFields(Wire, frozen=True):
    replicas: Count = 1
    ordinals: _Ordinals = _Ordinals()
    pod_management_policy: Literal["OrderedReady", "Parallel"] = "OrderedReady"
    volume_claim_templates: tuple[_ClaimTemplate, ...] = ()  # Named only to be validated.

    @property
    def numbers(self) -> range:
        return range(self.ordinals.start, self.ordinals.start + self.replicas)


class StatefulSetSpec(OwnerSpec, frozen=True):
    ordinals: range | None = None  # None for those that it has at the start.
    ordered: bool = False


class StatefulSetController(Controller[StatefulSetSpec]):
    def __init__(self, spec: StatefulSetSpec, names: Names) -> None:
        super().__init__(spec, names)
        # A pod's position is its place in this list, which is the order of creation.
        self._pod_names = [f"{self.name}-{number}" for number in spec.ordinals or ()]
        self._positions = {name: at for at, name in enumerate(self._pod_names)}
        self._missing = {
            at for name, at in self._positions.items() if (self.namespace, name) not in names
        }
        self._next = sorted(self._missing)  # A heap of the missing, and of some that are not.
        self._unready: set[int] = set()
        self._given: dict[int, Pod] = {}
        names.update((self.namespace, name) for name in self._pod_names)

    @property
    def has_more(self) -> bool:
        return bool(self._missing)

    def adopt(self, pod: Pod) -> None:
        if self.spec.ordinals is None and not pod.finished:
            self._positions[pod.name] = len(self._pod_names)
            self._pod_names.append(pod.name)
        if (at := self._positions.get(pod.name)) is not None:
            self._given[at] = pod
            self._missing.discard(at)
            self.observe(pod, pod.created)

    def observe(self, pod: Pod, now: float) -> None:
        if (at := self._positions.get(pod.name)) is None:
            return
        self._unready.discard(at)
        if pod.phase == "Failed":
            self._missing.add(at)
            heapq.heappush(self._next, at)
        elif pod.terminating or not pod.node:
            self._unready.add(at)

    def create(self, now: float) -> Iterator[Event]:
        while self._missing:
            if self.spec.ordered and any(each < self._next[0] for each in self._unready):
                return
            if (at := heapq.heappop(self._next)) in self._missing:
                self._missing.remove(at)
                name = self._pod_names[at]
                labels = {
                    "statefulset.kubernetes.io/pod-name": name,
                    "apps.kubernetes.io/pod-index": name.rpartition("-")[2],
                }
                yield from self._make(name, labels, now, self._given.get(at))
                self.observe(self.pods[-1], now)
