"""The registry of pre-bind steps: how each is written, undone and simulated.

A step's functions return values and do no I/O. Each call is guarded, and raises only `PluginError`.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct, structs

from muster.framework.guard import Stopwatch
from muster.framework.snapshot import Catalog
from muster.model.catalog import Entry
from muster.model.nodes import Node
from muster.model.steps import (
    GODEL_API,
    GODEL_LOCK,
    LOCKED_FOR_BINDS,
    LockPodGroup,
    NominateNode,
    Step,
)

# A name can come from a tenant's annotation, and must stay one segment of the URL.
_SEGMENT = r"[^/?#%.\s][^/?#%\s]*"  # Nothing that could lead a request to another path.
_ONE_SEGMENT = re.compile(_SEGMENT)
_ONE_OR_TWO_SEGMENTS = re.compile(f"{_SEGMENT}(/{_SEGMENT})?")


class Patch(Struct, frozen=True):
    """A JSON merge patch of one object."""

    api_version: str
    plural: str
    key: str  # "namespace/name", or the name alone for a cluster-scoped kind.
    body: Mapping[str, Any]
    subresource: str = ""

    @property
    def target(self) -> tuple[str, str, str]:
        return self.api_version, self.plural, self.key


class StepType(Struct, frozen=True):
    plugin: str
    write: Callable[[Any], Iterable[Patch]]
    undo: Callable[[Any], Step] | None = None
    simulate: Callable[[Any, Catalog], Iterable[Entry | Node]] | None = None


class StepRegistry:
    def __init__(self, stopwatch: Stopwatch) -> None:
        self._call = stopwatch.call
        self._types: dict[type, StepType] = {
            LockPodGroup: StepType("muster", _lock_pod_group),
            NominateNode: StepType("muster", _nominate_node),
        }

    def add(self, step_class: type[Step], step_type: StepType) -> None:
        if not issubclass(step_class, Step) or step_class is Step:
            raise TypeError(f"{step_class.__name__} must be a subclass of Step")
        first = self._types.setdefault(step_class, step_type)
        # A plugin that wraps another one registers the same functions again.
        if structs.replace(step_type, plugin=first.plugin) != first:
            raise ValueError(f"{first.plugin} has registered {step_class.__name__} already")

    def check(self, step: Step) -> Step:
        """Raises `TypeError` for anything that cannot be carried out as a step."""
        self._type_of(step)
        hash(step)  # Members that ask for equal steps share one write.
        return step

    def patches(self, step: Step) -> list[Patch]:
        each = self._type_of(step)
        return self._call(each.plugin, lambda: list(map(_checked_patch, each.write(step))))

    def undo(self, step: Step) -> Step | None:
        """The step that takes this one back."""
        each = self._type_of(step)
        undo = each.undo
        return self._call(each.plugin, lambda: self.check(undo(step))) if undo else None

    def simulate(self, step: Step, catalog: Catalog) -> list[Entry | Node]:
        """The objects that the watches would show once the step is done."""
        each = self._type_of(step)
        simulate = each.simulate or (lambda *_: ())
        return self._call(each.plugin, lambda: checked_objects(simulate(step, catalog)))

    def _type_of(self, step: Step) -> StepType:
        for step_class in type(step).__mro__:
            if step_class in self._types:
                return self._types[step_class]
        raise TypeError(f"{type(step).__name__} is not a Step that was registered with add_step")


def checked_objects(objects: Iterable[Entry | Node]) -> list[Entry | Node]:
    checked = list(objects)
    for each in checked:
        if not isinstance(each.name if isinstance(each, Node) else each.key, str):
            raise TypeError(f"{each!r} is not named by a string")
        if not isinstance(each, Entry | Node):
            raise TypeError(f"expected an Entry or a Node, not {each!r}")
    return checked


def _checked_patch(patch: Patch) -> Patch:
    if not isinstance(patch, Patch):
        raise TypeError(f"expected a Patch, not {patch!r}")
    segments = (patch.plural, patch.subresource) if patch.subresource else (patch.plural,)
    if not (
        all(map(_ONE_SEGMENT.fullmatch, segments))
        and all(map(_ONE_OR_TWO_SEGMENTS.fullmatch, (patch.api_version, patch.key)))
    ):
        raise ValueError(f"{(*patch.target, patch.subresource)} does not name an object")
    body = msgspec.json.decode(msgspec.json.encode(patch.body), type=dict[str, Any])
    if not isinstance(body.get("metadata", {}), dict):
        raise TypeError("a patch's metadata must be a mapping")
    return structs.replace(patch, body=body)


def _lock_pod_group(step: LockPodGroup) -> list[Patch]:
    body = {"metadata": {"uid": step.uid, "annotations": {GODEL_LOCK: LOCKED_FOR_BINDS}}}
    return [Patch(GODEL_API, "podgroups", f"{step.group.namespace}/{step.group.name}", body)]


def _nominate_node(step: NominateNode) -> list[Patch]:
    body = {"metadata": {"uid": step.uid}, "status": {"nominatedNodeName": step.node}}
    return [Patch("v1", "pods", f"{step.namespace}/{step.name}", body, "status")]
