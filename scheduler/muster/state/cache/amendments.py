"""Passes pods and nodes through a plugin's `Amender`, and owns what must be amended again.

An amender that raises costs only the pod or the node in question its devices.
"""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar, TypeVarTuple

from muster.framework import BindContext, Framework, Hold, HoldKind, Outdated, Step, amended
from muster.framework.guard import PluginError
from muster.model.catalog import Entry, KindAccess
from muster.model.causes import Cause
from muster.model.constraints import Shape
from muster.model.devices import DeviceNeeds
from muster.model.gangs import GangKey
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.resources import is_claimed
from muster.state.cache.catalog import CatalogCache
from muster.state.effects import Emit, RecordFailure

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_MOST_TEMPLATES = 4096


class Amendments:
    def __init__(self, framework: Framework, catalog: CatalogCache, emit: Emit) -> None:
        self.active = False  # Whether `take_outdated` may have anything.
        self._plugin, make = framework.amender or ("", None)
        self._amender = catalog.amender = make(catalog) if make else None
        own = (kind.entry for kind, plugin in framework.kinds.items() if plugin == self._plugin)
        self._kinds = {KindAccess, *own}
        self._framework = framework
        self._emit = emit
        self._nodes: dict[str, Node] = {}  # As they came.
        # By namespace and shape: a pod that does not exist yet, as it came and as amended.
        self._templates: dict[tuple[str, Shape], tuple[Pod, Pod]] = {}
        # By UID, under their gangs: the pods that a plan keeps as they were, and the pending ones
        # whose claims are allocated.
        self._deferred: dict[GangKey, dict[str, None]] = {}
        self._allocated: dict[GangKey, dict[str, Pod]] = {}
        self._resumed: dict[str, None] = {}

    def put_entry(self, kind: type[Entry], old: Entry | None, new: Entry | None) -> None:
        if self._amender and kind in self._kinds:
            self.active = True
            self._ask(self._amender.put_entry, old, new)

    def put_node(self, name: str, node: Node | None) -> Node | None:
        if node is None:
            self._nodes.pop(name, None)
        else:
            self._nodes[name] = node
        self.active = True
        result = self._ask(self._amender.put_node, name, node) if self._amender else None
        return result if node and isinstance(result, Node) else node

    def node(self, name: str) -> Node | None:
        return self._nodes.get(name)

    def put_pod(self, old: Pod | None, pod: Pod | None, hold: Hold | None) -> Pod | None:
        """For a pod that has device claims."""
        if self._amender is None:
            return pod
        self.active = True
        planned = hold.pod if hold and hold.kind is HoldKind.BINDING else None
        if old:
            _discard(self._deferred, old)
            _discard(self._allocated, old)
        if pod is None or pod.finished:
            if old:
                self._ask(self._amender.remove_pod, old.uid)
            return pod
        if planned and old and not pod.node:  # The plan's own writes must not outdate the plan.
            self._deferred.setdefault(pod.gang_key, {})[pod.uid] = None
            return _like(pod, old)
        earlier = planned if planned and hold and hold.node == pod.node else old
        pod = self._pod(
            pod, self._ask(self._amender.put_pod, pod, earlier.devices if earlier else ())
        )
        if pod.shape.devices and pod.shape.devices.allocated:
            self._allocated.setdefault(pod.gang_key, {})[pod.uid] = pod
        return pod

    def template(self, pod: Pod) -> Pod:
        """A pod that does not exist yet, with what its claims will ask for."""
        if not (pod.shape.device_claims and self._amender):
            return pod
        if (key := (pod.namespace, pod.shape)) not in self._templates:
            self._templates[key] = pod, self._pod(pod, self._ask(self._amender.template, pod))
        return _like(pod, self._templates[key][1])

    def end_plan(self, gang: GangKey) -> None:
        """A gang has no plan now, so its pods take in what has happened to their claims."""
        if self._deferred and (uids := self._deferred.pop(gang, None)):
            self._resumed |= uids
            self.active = True

    def take_outdated(self) -> Outdated | None:
        """Its `templates` is set only if all gangs and Jobs must ask for theirs again."""
        result = self._ask(self._amender.take_outdated) if self._amender else None
        outdated = result if isinstance(result, Outdated) else Outdated()
        self.active = isinstance(result, Outdated)
        if not (self.active or self._resumed):
            return None
        outdated.pods |= self._resumed
        self._resumed = {}
        if outdated.templates:
            known, self._templates = self._templates, {}
            outdated.templates = len(known) > _MOST_TEMPLATES or any(
                self.template(pod).shape != was.shape for pod, was in known.values()
            )
            if outdated.templates:
                self._templates.clear()
        return outdated

    def prepare(self, contexts: Collection[BindContext], now: float) -> Cause | Sequence[Step]:
        return self._ask(self._steps, self._amender.prepare, contexts, now) if self._amender else ()

    def release(self, gang: GangKey, cause: Cause) -> Sequence[Step]:
        if not (self._amender and (pods := self._allocated.get(gang))):
            return ()
        self.active = True
        steps = self._ask(self._steps, self._amender.release, pods.values(), cause)
        return () if isinstance(steps, Cause) else steps

    def _steps(
        self, fn: Callable[[*Ts], Cause | Sequence[Step]], *arguments: *Ts
    ) -> Cause | Sequence[Step]:
        result = fn(*arguments)
        return result if isinstance(result, Cause) else [*map(self._framework.steps.check, result)]

    def _pod(self, pod: Pod, result: Pod | Cause) -> Pod:
        return result if isinstance(result, Pod) else amended(pod, DeviceNeeds(None, result), ())

    def _ask(self, fn: Callable[[*Ts], T], *arguments: *Ts) -> T | Cause:
        try:
            return self._framework.stopwatch.call(self._plugin, fn, *arguments)
        except PluginError as error:
            self._emit(RecordFailure(error))
            return error.cause


def _like(pod: Pod, other: Pod) -> Pod:
    if pod.shape is other.shape:
        return pod
    amounts = tuple([each for each in other.shape.requests if is_claimed(each[0])])
    return amended(pod, other.shape.devices, amounts)


def _discard(table: dict[GangKey, dict[str, T]], pod: Pod) -> None:
    if table and (uids := table.get(pod.gang_key)) is not None:
        uids.pop(pod.uid, None)
        if not uids:
            del table[pod.gang_key]
