"""Sends Bindings and runs pre-bind steps, in a lane of their own. Each result becomes an event."""

from collections.abc import Callable
from functools import partial
from http import HTTPStatus

import anyio
import structlog

from muster.kube import writes
from muster.kube.client import Client, KubeError
from muster.kube.writes import KubeEvent
from muster.runtime import clock
from muster.runtime.inbox import Inbox
from muster.runtime.lane import Lane
from muster.runtime.recorder import Recorder
from muster.runtime.steps import Steps
from muster.state.effects import BindPod, RunStep
from muster.state.events import BindFailed, BindSucceeded, StepFinished
from muster.state.state import State

log = structlog.get_logger()

# Enough to keep the API server busy through a burst of planning, and for etcd to batch its writes.
# By default the priority level `workload-high` has 98 seats, which all lanes together stay below.
WIDTH = 64

_RETRY_SECONDS = 1.0


class Binder:
    def __init__(
        self,
        state: State,
        inbox: Inbox,
        client: Client,
        lane: Lane,
        steps: Steps,
        recorder: Recorder,
        post_event: Callable[[KubeEvent], None],
    ) -> None:
        self.lane = lane
        self.steps = steps
        self._state = state
        self._inbox = inbox
        self._client = client
        self._recorder = recorder
        self._post_event = post_event

    def put_bind(self, effect: BindPod) -> None:
        self._recorder.bind_queued(effect)
        self.lane.put(effect.pod.namespace, partial(self._bind, effect))

    def put_step(self, effect: RunStep) -> None:
        self.lane.put(self._recorder.namespace_of(effect.plan_id), partial(self._step, effect))

    async def _step(self, effect: RunStep) -> None:
        try:
            result = await self.steps.carry_out(effect)
        except Exception as error:
            log.exception("step failed", step=type(effect.step).__name__)
            result = StepFinished(effect.plan_id, f"Preparing to bind failed: {error!r}")
        self._inbox.put(result)

    async def _bind(self, effect: BindPod) -> None:
        start_ns, pod = clock.now_ns(), effect.pod
        try:
            result = await self._bind_until_known(effect)
        except Exception as error:
            log.exception("cannot send a Binding", pod=str(pod))
            result = BindFailed(effect.plan_id, pod.uid, repr(error))
        failure = result.error if isinstance(result, BindFailed) else None
        (self._inbox.defer if failure is None else self._inbox.put)(result)
        self._recorder.bind_ended(effect, start_ns, failure)
        if isinstance(result, BindSucceeded) and result.node == effect.node:
            message = f"Successfully assigned {pod} to {effect.node}"
            self._post_event(KubeEvent.on_pod(pod, "Normal", "Scheduled", message, clock.now()))

    async def _bind_until_known(self, effect: BindPod) -> BindSucceeded | BindFailed:
        """Go on until it is known whether the pod is bound. Its room stays held meanwhile."""
        plan_id, uid = effect.plan_id, effect.pod.uid
        while self._client.may_write() and self._state.wants_bind(plan_id, uid):
            try:
                await writes.bind(self._client, effect)
                return BindSucceeded(plan_id, uid, effect.node)
            except KubeError as error:
                if result := await self._read_result(effect, error):
                    return result
                pause = error.retry_after_seconds
            await anyio.sleep(pause or _RETRY_SECONDS)
        # The watch may have shown the bind during the pause.
        known = self._state.views.pods.get(uid)
        if known and known.node:
            return BindSucceeded(plan_id, uid, known.node)
        return BindFailed(plan_id, uid, "the plan was given up")

    async def _read_result(
        self, effect: BindPod, error: KubeError
    ) -> BindSucceeded | BindFailed | None:
        """What came of a bind that was not confirmed, or None if it should be sent again."""
        status = error.status or HTTPStatus.GATEWAY_TIMEOUT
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
