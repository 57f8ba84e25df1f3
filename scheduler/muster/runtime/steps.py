"""Carries out a plan's pre-bind steps, and undoes them if the plan ends before any bind."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus

import anyio
import structlog

from muster.framework import Patch, Step
from muster.framework.guard import PluginError
from muster.kube.client import Client, KubeError
from muster.kube.patches import Versions, send_patches
from muster.runtime.lane import Lane
from muster.state.effects import BindPod, Effect, RunStep
from muster.state.events import StepFinished
from muster.state.state import State

log = structlog.get_logger()

_UNDO_WIDTH = 2
_UNDO_PAUSES_SECONDS = (0, 1, 4)  # One before each try.


@dataclass
class _Undo:
    step: Step
    patches: Callable[[], list[Patch]]  # By the plugin that wrote, which a new config may lack.
    targets: set[tuple[str, str, str]]
    versions: Versions
    ready: anyio.Event = field(default_factory=anyio.Event)  # The step to undo has ended.
    finished: anyio.Event = field(default_factory=anyio.Event)

    @property
    def namespace(self) -> str:
        """Empty if it patches only cluster-scoped objects."""
        return max((key.rpartition("/")[0] for _, _, key in self.targets), default="")


class Steps:
    def __init__(self, state: State, client: Client) -> None:
        """`client` is fenced, so a replica that has lost the Lease writes nothing."""
        self._state = state
        self._client = client
        self._undos: dict[str, list[_Undo]] = {}  # By plan, until its first bind or its end.
        self._undoing: dict[tuple[str, str, str], _Undo] = {}  # The latest for each object.
        # Not the lane of the binds, whose slots the steps that wait for an undo could fill.
        self._lane = Lane(_UNDO_WIDTH)

    async def carry_out(self, effect: RunStep) -> StepFinished:
        """Runs in one slot of the binder's pool."""
        try:
            await self._write_step(effect.plan_id, effect.step)
        except PluginError as error:
            log.error("step failed", exc_info=error)
            return StepFinished(effect.plan_id, str(error))
        except KubeError as error:
            return StepFinished(effect.plan_id, f"Preparing to bind failed: {error}")
        return StepFinished(effect.plan_id)

    def follow(self, effects: Iterable[Effect]) -> None:
        """Call this with the effects of each `settle`, to find the plans that ended unbound."""
        if not self._undos:
            return
        for effect in effects:
            if isinstance(effect, BindPod):
                self._undos.pop(effect.plan_id, None)
        for plan_id in [each for each in self._undos if not self._state.wants_step(each)]:
            for undo in reversed(self._undos.pop(plan_id)):
                self._undoing |= dict.fromkeys(undo.targets, undo)
                self._lane.put(undo.namespace, partial(self._take_back, undo))

    async def run(self) -> None:
        await self._lane.run()

    async def _write_step(self, plan_id: str, step: Step) -> None:
        registry = self._state.framework.steps
        patches, inverse = registry.patches(step), registry.undo(step)
        targets = {patch.target for patch in patches}
        # An earlier plan's undo must not land on top of this plan's write.
        while earlier := next(filter(None, map(self._undoing.get, targets)), None):
            await earlier.finished.wait()
        if not self._state.wants_step(plan_id):
            return
        if inverse is None:
            await send_patches(self._client, patches, {})
            return
        undo = _Undo(inverse, partial(registry.patches, inverse), targets, {})
        self._undos.setdefault(plan_id, []).append(undo)
        try:
            await send_patches(self._client, patches, undo.versions)
        finally:
            undo.ready.set()

    async def _take_back(self, undo: _Undo) -> None:
        try:
            await undo.ready.wait()
            if undo.versions:
                await self._undo(undo)
        except PluginError as error:
            log.error("undo failed", exc_info=error)
        finally:
            for target in undo.targets:
                if self._undoing.get(target) is undo:
                    del self._undoing[target]
            undo.finished.set()

    async def _undo(self, undo: _Undo) -> None:
        patches = undo.patches()
        for pause in _UNDO_PAUSES_SECONDS:
            await anyio.sleep(pause)
            if not self._state.leading:
                return
            try:
                await send_patches(self._client, patches, undo.versions)
                return
            except KubeError as error:
                if error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                    return  # Somebody else has changed the object, and now answers for it.
                log.warning("undo refused", step=type(undo.step).__name__, error=str(error))
