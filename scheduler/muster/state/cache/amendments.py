"""Passes pods and nodes through a plugin's `Amender`, and owns what must be amended again.

An amender that raises costs only the pod or the node in question its devices.
"""

from collections.abc import Callable, Collection, Container, Sequence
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
        self._stale: Container[str] = ()  # The pods that are being read again.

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

    def put_pod(
        self, old: Pod | None, pod: Pod | None, hold: Hold | None, *, ours: bool
    ) -> Pod | None:
        """For a pod that has device claims. Another scheduler's matters once it has a node."""
        if self._amender is None:
            return pod
        self.active = True
        stale = False
        if old:
            stale = _discard(self._deferred, old) or old.uid in self._stale
            _discard(self._allocated, old)
        if pod is None or pod.finished or not (ours or pod.node):
            if old:
                self._ask(self._amender.remove_pod, old.uid)
            return pod
        if old and self.defer(pod, hold):
            return _like(pod, old)
        if old and old.shape.devices and not stale and _read_from(old) == _read_from(pod):
            pod = _like(pod, old)
        else:
            earlier = hold.pod if hold and hold.node == pod.node and _is_planned(hold) else old
            grants = earlier.devices if earlier else ()
            pod = self._pod(pod, self._ask(self._amender.put_pod, pod, grants))
        if pod.shape.devices and pod.shape.devices.allocated:
            self._allocated.setdefault(pod.gang_key, {})[pod.uid] = pod
        return pod

    def defer(self, pod: Pod, hold: Hold | None) -> bool:
        """Whether a plan keeps a pod as it is, so that the plan's own writes do not outdate it."""
        if planned := not pod.node and _is_planned(hold):
            self._deferred.setdefault(pod.gang_key, {})[pod.uid] = None
        return planned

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
        outdated.pods |= self._resumed
        self._stale, self._resumed = outdated.pods, {}
        if not (self.active or outdated.pods):
            return None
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
    if pod.shape is other.shape and pod.devices is other.devices:
        return pod
    amounts = tuple([each for each in other.shape.requests if is_claimed(each[0])])
    return amended(pod, other.shape.devices, amounts, other.devices)


def _read_from(pod: Pod) -> object:
    """All that an amender reads of a pod, and that can change."""
    return pod.node, pod.generated_claims, pod.placement is None


def _is_planned(hold: Hold | None) -> bool:
    return hold is not None and hold.kind is HoldKind.BINDING


def _discard(table: dict[GangKey, dict[str, T]], pod: Pod) -> bool:
    if found := bool(table) and pod.uid in table.get(key := pod.gang_key, ()):
        del table[key][pod.uid]
        if not table[key]:
            del table[key]
    return found
