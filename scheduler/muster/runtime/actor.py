"""The state's only writer. It applies events in order, and hands each effect to its lane.

The actor never waits for I/O. While a plan is open, events wait in the inbox, and a long
cycle is abandoned if another tenant's small workload is among them.
"""

import math
from collections.abc import Callable, Iterable
from typing import assert_never

import anyio
import structlog

from muster.cycle.placement.scorecard import Scorecard
from muster.cycle.work import Resumable
from muster.framework import Plan, Refusal, SchedulingContext
from muster.kube.writes import KubeEvent
from muster.runtime import clock
from muster.runtime.binder import Binder
from muster.runtime.eviction_history import EvictionHistory
from muster.runtime.evictor import Evictor
from muster.runtime.inbox import Inbox
from muster.runtime.provisioner import Provisioner
from muster.runtime.recorder import Recorder
from muster.runtime.status_writer import StatusWriter
from muster.runtime.traces.detail import Detail, decision_of
from muster.runtime.wakeup import Wakeup
from muster.state import effects
from muster.state.events import ConfigChanged, Event, LeadershipLost
from muster.state.state import Attempt, State

log = structlog.get_logger()


class Actor:
    def __init__(
        self,
        state: State,
        inbox: Inbox,
        recorder: Recorder,
        binder: Binder,
        evictor: Evictor,
        status: StatusWriter,
        provisioner: Provisioner,
        evictions: EvictionHistory,
    ) -> None:
        self.state = state
        self.work_arrived = Wakeup()
        self._inbox = inbox
        self._recorder = recorder
        self._binder = binder
        self._evictor = evictor
        self._status = status
        self._provisioner = provisioner
        self._evictions = evictions
        self._writing = anyio.Lock(fast_acquire=True)
        self._wakes_at = math.inf
        self._detail = Detail()

    async def run(self) -> None:
        while True:
            self._wakes_at = self.state.next_deadline or math.inf
            await self._inbox.wakeup.wait(self._wakes_at - clock.now())
            self._wakes_at = -math.inf  # Awake, so a new deadline need not wake this task.
            await self.apply()

    async def apply(self, *events: Event) -> None:
        """Apply the inbox and then these events, once no plan is open."""
        async with self._writing:
            self._apply((*self._inbox.take(), *events))
            self._settle()

    async def wait_until_free(self) -> None:
        """Return once no plan is open."""
        async with self._writing:
            pass

    async def attempt(
        self, cycle: Callable[[SchedulingContext, Scorecard], Resumable[Plan | Refusal]]
    ) -> Attempt | None:
        """Let the planner run a cycle on the next gang, and decide on what it proposes."""
        async with self._writing:
            if attempt := self.state.open_attempt(clock.now()):
                opened_ns, scorecard = clock.now_ns(), self._detail.scorecard(attempt)
                proposed = await self._drive(cycle(attempt.context, scorecard))
                if self.state.withdraw_attempt(proposed, clock.now()):
                    self._apply(self._inbox.take())
                elif proposed:
                    self._close(attempt, proposed, scorecard, opened_ns)
            self._settle()
        return attempt

    async def _drive(self, cycle: Resumable[Plan | Refusal]) -> Plan | Refusal | None:
        """None if the cycle has given way."""
        seen = 0
        try:
            while True:
                next(cycle)
                await anyio.lowlevel.checkpoint()
                seen += len(waiting := self._inbox.peek(seen))
                if self.state.should_give_way(waiting, clock.now()):
                    return None
        except StopIteration as finished:
            outcome: Plan | Refusal = finished.value
            return outcome
        finally:
            cycle.close()

    def _close(
        self, attempt: Attempt, proposed: Plan | Refusal, scorecard: Scorecard, opened_ns: int
    ) -> None:
        decision = decision_of(attempt, proposed, scorecard, self.state.views)
        plan_id, closing_ns = self._recorder.new_plan_id(), clock.now_ns()
        before = self.state.views.cause(attempt.gang) if attempt.periodic else None
        outcome = self.state.close_attempt(proposed, plan_id, clock.now())
        waits = isinstance(outcome, Refusal) or outcome.rest
        told = self.state.views.cause(attempt.gang) if waits else None
        self._recorder.cycle_closed(
            plan_id,
            attempt,
            outcome,
            opened_ns,
            closing_ns,
            overruled=outcome is not proposed,
            decision=decision,
            told=told,
            is_news=bool(before and told and before.key != told.key),
        )

    def _apply(self, events: Iterable[Event]) -> None:
        now = clock.now()
        for event in events:
            self.state.apply(event, now)
            if isinstance(event, LeadershipLost):
                self._binder.lane.clear()
                self._evictor.clear()
                self._status.clear()
                self._provisioner.lane.clear()
                self._recorder.leadership_lost(reloading=event.reloading)
            elif isinstance(event, ConfigChanged):
                self._recorder.stopwatch = event.framework.stopwatch

    def _settle(self) -> None:
        settled = self.state.settle(clock.now())
        self._binder.steps.follow(settled)
        for effect in settled:
            try:
                self._dispatch(effect)
            except Exception:
                log.exception("effect failed", effect=type(effect).__name__)
        if self.state.has_work:
            self.work_arrived.set()
        if (self.state.next_deadline or math.inf) < self._wakes_at:
            self._inbox.wakeup.set()

    def _dispatch(self, effect: effects.Effect) -> None:
        match effect:
            case effects.BindPod():
                self._binder.put_bind(effect)
            case effects.RunStep():
                self._binder.put_step(effect)
            case effects.DeletePod():
                self._evictor.put(effect)
                self._recorder.pod_evicted(effect)
            case effects.ShortenGracePeriod():
                self._evictor.shorten(effect)
            case effects.SuspendJob(_, pods, message):
                self._evictor.jobs.put(effect)
                for pod in pods:
                    self._recorder.pod_evicted(effects.DeletePod(pod, message, preempted=True))
            case (
                effects.ReportPod()
                | effects.AnnotatePod()
                | effects.ReportProgress()
                | effects.MarkJob()
            ):
                self._status.put(effect)
            case effects.RequestNodes() | effects.CancelRequest():
                self._provisioner.put(effect)
            case effects.ReportJob(job, reason, message):
                event = KubeEvent.on_job(job, "Normal", reason, message, clock.now())
                self._status.post_event(event)
            case effects.WarnNode(name, message, reason):
                event = KubeEvent.on_node(name, reason, message, clock.now())
                self._status.post_event(event)
            case effects.AbandonPlan(plan_id, cause):
                self._recorder.plan_abandoned(plan_id, cause)
            case effects.RecordFailure(error):
                self._recorder.plugin_failed(error)
            case effects.RecordRetry():
                self._recorder.gang_retried(effect)
            case effects.RecordWait():
                self._recorder.gang_held_back(effect)
            case effects.RecordEviction(eviction, pods):
                self._recorder.gang_evicted(eviction.cause, pods)
                self._evictions.add(eviction)
            case _:
                assert_never(effect)
