"""The planning worker: decides when cycles run, those of the periodic retry included."""

import time

import anyio

from muster.cycle.placement.scorecard import Scorecard
from muster.cycle.run import run_cycle
from muster.cycle.work import Resumable
from muster.framework import Plan, Refusal, SchedulingContext
from muster.runtime import clock
from muster.runtime.actor import Actor
from muster.runtime.lane import Lane
from muster.runtime.recorder import Recorder
from muster.state.events import RetryDue

# Cycles cost less in a row, on warm CPU caches, and so do binds. A burst ends at either bound.
_BURST_BINDS = 128
_BURST_SECONDS = 0.05
_REFUSALS_SECONDS = 0.005  # Cycles that bind nothing must not hold up events and earlier binds.
_SEND_SECONDS = 0.002  # For a bind to leave, before a large gang is read again in one go.
_LONGEST_PAUSE_SECONDS = 1.0

_RETRY_CPU_SHARE = 0.01
_SHORTEST_RETRY_SECONDS = 0.02
_RETRY_POLL_SECONDS = 1.0


class Planner:
    def __init__(self, actor: Actor, binds: Lane, recorder: Recorder) -> None:
        self._actor = actor
        self._state = actor.state
        self._binds = binds
        self._recorder = recorder
        self._pauses = 0
        self._may_be_retrying = False  # From a periodic retry until no work is left.
        self._retry_cpu_seconds = 0.0  # Spent on retries, and not yet made up for by a pause.

    def pause(self) -> None:
        """Open no more attempts, until each pause has had its `resume`."""
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        self._actor.work_arrived.set()

    async def run(self) -> None:
        while True:
            if self._pauses or not self._state.has_work:
                await self._actor.work_arrived.wait()
            await self._plan_burst()
            self._may_be_retrying &= self._state.has_work
            await anyio.lowlevel.checkpoint()
            # Planning stays just ahead of the binds that are going through, so that a gang that
            # arrives later is not behind a long queue of them. Stuck binds are not waited for.
            with anyio.move_on_after(_LONGEST_PAUSE_SECONDS):
                await self._binds.caught_up()

    async def retry_periodically(self) -> None:
        """Have parked gangs tried in turn. A fixed share of the CPU makes the period grow."""
        while True:
            due = self._state.next_retry
            wait = _RETRY_POLL_SECONDS if due is None else due - clock.now()
            if wait > 0:
                await anyio.sleep(min(max(wait, _SHORTEST_RETRY_SECONDS), _RETRY_POLL_SECONDS))
                continue
            await self._actor.apply()  # So that the cost of other events is not counted below.
            began = time.thread_time()
            await self._actor.apply(RetryDue())
            self._may_be_retrying = True
            self._retry_cpu_seconds += time.thread_time() - began
            await anyio.sleep(_SHORTEST_RETRY_SECONDS)
            while spent := self._retry_cpu_seconds:
                self._retry_cpu_seconds = 0.0
                await anyio.sleep(spent / _RETRY_CPU_SHARE)

    async def _plan_burst(self) -> None:
        started, most_calls = clock.now(), self._binds.total + _BURST_BINDS
        while not self._pauses and self._state.has_work:
            # Reading the CPU clock is a system call, so it is read only if a retry may be next.
            timed = self._may_be_retrying or self._state.next_retry is not None
            began = time.thread_time() if timed else None
            calls = self._binds.total
            attempt = await self._actor.attempt(self._cycle)
            if attempt and attempt.periodic and began is not None:
                self._retry_cpu_seconds += time.thread_time() - began
            if self._binds.total > calls and self._state.went_out_of_turn:
                await anyio.sleep(_SEND_SECONDS)
            seconds = _BURST_SECONDS if self._binds.total > calls else _REFUSALS_SECONDS
            if self._binds.total >= most_calls or clock.now() >= started + seconds:
                return

    def _cycle(self, context: SchedulingContext, scorecard: Scorecard) -> Resumable[Plan | Refusal]:
        return run_cycle(self._state.framework, context, self._recorder.plugin_failed, scorecard)
