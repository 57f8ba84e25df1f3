"""The state's only writer. It applies events in order, and puts their effects in the outbox.

While a plan is open, events wait in the inbox: watches and the Lease go on, but the ledger stands.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import assert_never

import anyio

from muster.cycle.work import Resumable
from muster.framework import Plan, Refusal, SchedulingContext
from muster.kube.writes import Note
from muster.runtime import clock
from muster.runtime.journal import Journal
from muster.runtime.outbox import Outbox
from muster.runtime.steps import Steps
from muster.state import effects
from muster.state.events import Event, LeadershipLost
from muster.state.state import State

_INBOX_BATCHES = 256


class Actor:
    def __init__(self, state: State, outbox: Outbox, journal: Journal, steps: Steps) -> None:
        self._steps = steps
        self.state = state
        self._outbox = outbox
        self._journal = journal
        self._turn = anyio.Lock(fast_acquire=True)
        self._alarm = math.inf
        self._send, self._inbox = anyio.create_memory_object_stream[Sequence[Event]](_INBOX_BATCHES)

    async def submit(self, events: Sequence[Event]) -> None:
        try:
            self._send.send_nowait(events)
        except anyio.WouldBlock:
            await self._send.send(events)

    async def run(self) -> None:
        with self._send, self._inbox:
            while True:
                events: list[Event] = []
                self._alarm = self.state.next_deadline or math.inf
                with anyio.move_on_after(self._alarm - clock.now()):
                    events += await self._inbox.receive()
                async with self._turn:
                    with suppress(anyio.WouldBlock):
                        while len(events) < _INBOX_BATCHES:
                            events += self._inbox.receive_nowait()
                    self._apply(events)

    async def lend_attempt(
        self, cycle: Callable[[SchedulingContext], Resumable[Plan | Refusal]]
    ) -> None:
        """Let a worker run a cycle on the next gang, and decide on what it proposes."""
        async with self._turn:
            if attempt := self.state.open_attempt(clock.now()):
                opened_ns = clock.now_ns()
                proposed = await _drive(cycle(attempt.context))
                plan_id, closing_ns = self._journal.new_plan_id(), clock.now_ns()
                outcome = self.state.close_attempt(proposed, plan_id, clock.now())
                self._journal.cycle_closed(
                    plan_id,
                    attempt,
                    outcome,
                    opened_ns,
                    closing_ns,
                    overruled=outcome is not proposed,
                )
            self._settle()
        if (self.state.next_deadline or math.inf) < self._alarm:
            self._alarm = -math.inf
            await self.submit(())  # Only so that the alarm is set anew.

    def _apply(self, events: list[Event]) -> None:
        now = clock.now()
        for event in events:
            self.state.apply(event, now)
            if isinstance(event, LeadershipLost):
                self._outbox.clear()
                self._journal.leadership_lost()
        self._settle()

    def _settle(self) -> None:
        settled = self.state.settle(clock.now())
        self._steps.follow(settled)
        for effect in settled:
            match effect:
                case effects.BindPod() | effects.RunStep():
                    self._outbox.put_urgent(effect)
                case effects.ReportPod() | effects.ReportProgress() | effects.MarkJob():
                    self._outbox.put_background(effect)
                case effects.DeletePod():
                    self._outbox.put_background(effect)
                    self._journal.pod_released(effect)
                case effects.ReportJob(job, reason, message):
                    note = Note.on_job(job, "Normal", reason, message, clock.now())
                    self._outbox.put_background(note)
                case effects.WarnNode(name, message):
                    note = Note.on_node(name, "UnusableGPUs", message, clock.now())
                    self._outbox.put_background(note)
                case effects.AbandonPlan(plan_id, cause):
                    self._journal.plan_abandoned(plan_id, cause)
                case effects.RecordFailure(error):
                    self._journal.plugin_failed(error)
                case effects.RecordWait(key):
                    gang = self.state.books.gangs.get(key)
                    members = gang.members.pending.values() if gang else ()
                    self._journal.gang_held_back(effect, members)
                case effects.RecordRetry() | effects.AnnotatePod():
                    pass
                case _:
                    assert_never(effect)
        if self.state.has_work:
            self._outbox.workers.ring()


async def _drive(cycle: Resumable[Plan | Refusal]) -> Plan | Refusal:
    try:
        while True:
            next(cycle)
            await anyio.lowlevel.checkpoint()
    except StopIteration as finished:
        outcome: Plan | Refusal = finished.value
        return outcome
    finally:
        cycle.close()
