"""Plays pre-bind steps and their undos, and the controllers that plugins simulate."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from muster.framework import Catalog, Framework, Step
from muster.framework.guard import PluginError
from muster.model.catalog import Entry
from muster.model.errors import InputError
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.simulator.controllers.manager import is_owner_spec
from muster.state.effects import AbandonPlan, BindPod, Effect, RunStep
from muster.state.events import EntryUpdated, Event, NodeUpdated, PodUpdated, StepFinished
from muster.state.views import Views


class SimulatedSteps:
    def __init__(self, framework: Framework, catalog: Catalog) -> None:
        self._registry = framework.steps
        self._catalog = catalog
        self._call = partial(
            framework.stopwatch.call, framework.amender[0] if framework.amender else ""
        )
        self._undos: dict[str, list[Step]] = {}  # By plan, until its first bind or its end.

    def results(self, effect: Effect) -> Iterator[Event]:
        """Apply each event before taking the next, so that a step sees what earlier ones did."""
        match effect:
            case RunStep(plan_id, step):
                try:
                    self._registry.patches(step)  # A broken step fails here as it would live.
                    if undo := self._registry.undo(step):
                        self._undos.setdefault(plan_id, []).append(undo)
                    yield from _events(self._registry.simulate(step, self._catalog))
                except PluginError as error:
                    yield StepFinished(plan_id, str(error))
                else:
                    yield StepFinished(plan_id)
            case AbandonPlan(plan_id):
                for undo in reversed(self._undos.pop(plan_id, [])):
                    with suppress(PluginError):
                        yield from _events(self._registry.simulate(undo, self._catalog))
            case BindPod(plan_id):
                self._undos.pop(plan_id, None)

    def follow_claims(self, pod: Pod) -> tuple[Pod, list[Event]]:
        """What the claim controller makes of a pod and its claims, once it has come or ended."""
        if amender := self._catalog.amender:
            with suppress(PluginError):  # Only this pod goes without its claims.
                pod, claims = self._call(amender.views.simulate_controller, pod)
                return pod, _events(claims)
        return pod, []

    def devices_of(self, pod: Pod) -> list[str]:
        amender = self._catalog.amender
        return amender.views.devices_of(pod) if amender and pod.shape.device_claims else []


def settled_at_start(framework: Framework, objects: list[Event]) -> list[Event]:
    """What controllers would have done to the objects before a scheduler sees them."""
    given = [
        each.entry if isinstance(each, EntryUpdated) else each.node
        for each in objects
        if isinstance(each, EntryUpdated | NodeUpdated) and not is_owner_spec(each)
    ]
    pods = [each.pod for each in objects if isinstance(each, PodUpdated)]
    try:
        return _events(framework.simulate_start([*given, *pods]))
    except PluginError as error:
        raise InputError(str(error)) from error


def settled_again(framework: Framework, views: Views) -> list[Event]:
    """The same once objects have been made for later pods, such as claims that bind at once."""
    entries = (each for kind in framework.kinds for each in views.catalog.of(kind.entry).values())
    return settled_at_start(framework, _events([*entries, *(row.node for row in views.rows)]))


def _events(objects: Iterable[Entry | Node]) -> list[Event]:
    return [NodeUpdated(each) if isinstance(each, Node) else EntryUpdated(each) for each in objects]
