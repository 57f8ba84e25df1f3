"""Worker coroutines. Each sends a bind if one is waiting, and otherwise plans the next gangs.

So there are never more binds in flight than workers, and planning runs only just ahead of them.
"""

from collections.abc import Callable
from http import HTTPStatus

import anyio

from muster.cycle.run import run_cycle
from muster.cycle.work import Resumable
from muster.framework import Plan, Refusal, SchedulingContext
from muster.kube import writes
from muster.kube.client import ApiError, Client, KubeError
from muster.runtime import clock
from muster.runtime.actor import Actor
from muster.runtime.journal import Journal
from muster.runtime.outbox import Outbox
from muster.runtime.steps import Steps
from muster.state.effects import BindPod, RunStep
from muster.state.events import BindFailed, BindSucceeded

WORKERS = 32

# Binds that go out in batches cost the API server less too. A burst ends at either bound.
_BURST_BINDS = 128
_BURST_SECONDS = 0.05
_RETRY_SECONDS = 1.0


class Workers:
    def __init__(
        self,
        actor: Actor,
        outbox: Outbox,
        journal: Journal,
        client: Client,
        steps: Steps,
        may_write: Callable[[], bool],
    ) -> None:
        self.planning = True
        self._actor = actor
        self._outbox = outbox
        self._journal = journal
        self._client = client
        self._steps = steps
        self._may_write = may_write

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for _ in range(WORKERS):
                tasks.start_soon(self._work)

    async def _work(self) -> None:
        outbox = self._outbox
        while True:
            if outbox.urgent:
                effect = outbox.urgent.popleft()
                outbox.urgent_in_flight += 1
                await (self._bind(effect) if isinstance(effect, BindPod) else self._step(effect))
                outbox.urgent_in_flight -= 1
            elif self.planning and self._actor.state.has_work:
                await self._plan_ahead()
                if not outbox.urgent:
                    await anyio.lowlevel.checkpoint()
            else:
                await outbox.workers.wait()

    async def _plan_ahead(self) -> None:
        """Cycles cost less in a row, on warm CPU caches, than each between two HTTP calls."""
        until = clock.now() + _BURST_SECONDS
        while self.planning and self._actor.state.has_work:
            await self._actor.lend_attempt(self._cycle)
            if len(self._outbox.urgent) >= _BURST_BINDS or clock.now() >= until:
                return

    def _cycle(self, context: SchedulingContext) -> Resumable[Plan | Refusal]:
        return run_cycle(self._actor.state.framework, context, self._journal.plugin_failed)

    async def _step(self, effect: RunStep) -> None:
        await self._actor.submit([await self._steps.carry_out(effect)])

    async def _bind(self, effect: BindPod) -> None:
        start_ns, pod = clock.now_ns(), effect.pod
        result = await self._bind_for_certain(effect)
        await self._actor.submit([result])
        error = result.error if isinstance(result, BindFailed) else None
        self._journal.bind_ended(effect, start_ns, error)
        if isinstance(result, BindSucceeded) and result.node == effect.node:
            message = f"Successfully assigned {pod} to {effect.node}"
            note = writes.Note.on_pod(pod, "Normal", "Scheduled", message, clock.now())
            self._outbox.put_background(note)

    async def _bind_for_certain(self, effect: BindPod) -> BindSucceeded | BindFailed:
        """Go on until it is known whether the pod is bound. Its room stays held meanwhile."""
        plan_id, uid = effect.plan_id, effect.pod.uid
        while self._may_write() and self._actor.state.wants_bind(plan_id, uid):
            try:
                await writes.bind(self._client, effect)
                return BindSucceeded(plan_id, uid, effect.node)
            except KubeError as error:
                if result := await self._look_into(effect, error):
                    return result
                pause = error.retry_after_seconds if isinstance(error, ApiError) else None
            await anyio.sleep(pause or _RETRY_SECONDS)
        # The watch may have settled it while we waited.
        known = self._actor.state.books.pods.get(uid)
        if known and known.node:
            return BindSucceeded(plan_id, uid, known.node)
        return BindFailed(plan_id, uid, "the plan was given up")

    async def _look_into(
        self, effect: BindPod, error: KubeError
    ) -> BindSucceeded | BindFailed | None:
        """What came of a bind that was not confirmed, or None if it should be sent again."""
        status = error.status if isinstance(error, ApiError) else HTTPStatus.GATEWAY_TIMEOUT
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            return None
        try:
            stored = await writes.read_back(self._client, effect.pod)
        except KubeError:
            return None
        if stored and stored.node:
            return BindSucceeded(effect.plan_id, stored.uid, stored.node)
        if stored and status == HTTPStatus.GATEWAY_TIMEOUT:
            return None  # The request may still land.
        return BindFailed(effect.plan_id, effect.pod.uid, str(error))
