"""Finds out whether a gang that waits for its victims could start now, in room that has come free.

A probe is a cycle that may not evict, and whose outcome is never committed. The plan and its holds
stand meanwhile, so a probe that fails costs the gang nothing. If one succeeds, the plan is given
up, and the gang, being nominated, is tried before those that would take its room.
"""

import math
from dataclasses import dataclass

from msgspec import structs

from muster.framework import Change, Demand, HoldKind, NodeRow, Plan, Refusal, Snapshot
from muster.model.causes import Cause, Reason
from muster.state.admission.attempts import Attempt
from muster.state.binding.plans import BindingPlans
from muster.state.cache.holds import HoldCache
from muster.state.cache.nodes import NodeCache
from muster.state.queue.displacement import Displacement
from muster.state.queue.hints import copies
from muster.state.quota.ledger import QuotaLedger
from muster.state.timers import Timers

_PAUSE_SECONDS = 2.0  # Between a plan's start and its first probe, and between two probes.
_OPENED = Change.NODE_ADDED | Change.NODE_CAPACITY | Change.NODE_LABELS | Change.NODE_TAINTS
_ROOM_ELSEWHERE = Cause(Reason.WAITING_FOR_VICTIMS, "Room came free before its victims had exited.")


@dataclass(slots=True)
class _Waiting:
    attempt: Attempt  # The one that made the plan.
    not_before: float
    nodes_revision: int


class Probes:
    def __init__(
        self,
        nodes: NodeCache,
        holds: HoldCache,
        quota: QuotaLedger,
        displacement: Displacement,
        plans: BindingPlans,
    ) -> None:
        self.due: dict[str, None] = {}  # By the plan's ID, as are the others.
        self._nodes = nodes
        self._holds = holds
        self._quota = quota
        self._displacement = displacement
        self._plans = plans
        self._waiting: dict[str, _Waiting] = {}
        self._timers: Timers[str] = Timers()
        self._gave_up = False  # The gang of a plan that was just given up must get its room first.

    @property
    def next_deadline(self) -> float:
        return self._timers.earliest

    def watch(self, plan_id: str, attempt: Attempt, now: float) -> None:
        self._waiting[plan_id] = _Waiting(attempt, now + _PAUSE_SECONDS, self._nodes.freed.revision)

    def wake(self, changes: Change, now: float) -> None:
        if not self._waiting:
            return
        for plan_id, each in list(self._waiting.items()) if changes else ():
            plan = self._plans.by_id.get(plan_id)
            if plan is None or not plan.victims:
                del self._waiting[plan_id]
                self._timers.set(plan_id)
            elif changes & _OPENED or (changes & Change.POD_RELEASED and self._has_room(each)):
                self._timers.set(plan_id, each.not_before)
        self.due |= dict.fromkeys(self._timers.take_due(now))

    def take_due(self) -> str | None:
        gave_up, self._gave_up = self._gave_up, False
        while self.due and not gave_up:
            del self.due[plan_id := next(iter(self.due))]
            if (plan := self._plans.by_id.get(plan_id)) and plan.victims:
                return plan_id
        return None

    def open(self, plan_id: str, snapshot: Snapshot) -> Attempt:
        waiting, now = self._waiting[plan_id], self._quota.now
        attempt, waiting.not_before = waiting.attempt, now + _PAUSE_SECONDS
        keys = {gang.key for gang in attempt.gangs}
        planned = {pod.uid for demand in attempt.context.demands for pod in demand.pods}
        held = (hold for key in keys for hold in self._holds.of(key, *HoldKind))
        own = [hold for hold in held if not hold.pod.expected or hold.pod.uid in planned]
        others = self._displacement.displaceable_by(attempt.workload, keys)
        credits = self._quota.credits_for([*own, *others])

        def as_of_now(demand: Demand) -> Demand:
            over = self._quota.exceeded(
                demand.queue, demand.cost, may_borrow=demand.preemptible, credits=credits
            )
            return structs.replace(demand, credits=credits, over=tuple(over))

        plans = (each for each in self._plans.preparing if each.id != plan_id)
        context = structs.replace(
            attempt.context,
            demands=tuple(map(as_of_now, attempt.context.demands)),
            snapshot=snapshot.without([(hold.pod, hold.node) for hold in own]),
            now=now,
            backfill=(),
            displaceable=tuple((hold.pod, hold.node) for hold in others),
            holds_partial=False,
            preparing=tuple(context for each in plans for context in each.unbound.values()),
            evict_after=math.inf,
            reserve_after=math.inf,
            reservation=None,
            outcome=None,
        )
        return structs.replace(attempt, context=context, periodic=False, probes=plan_id)

    def close(self, attempt: Attempt, outcome: Plan | Refusal, now: float) -> None:
        if isinstance(outcome, Plan) and outcome.complete and not outcome.victims:
            plan = self._plans.by_id[attempt.probes]
            # A gang that grows has its quorum with any number of places.
            if any(d.needed for d in attempt.context.demands) or (
                len(outcome.placements) >= len(plan.unbound)
            ):
                self._plans.abandon(plan, _ROOM_ELSEWHERE, now)
                self._gave_up = True

    def _has_room(self, waiting: _Waiting) -> bool:
        """Whether a node on which room has been freed could take a member."""
        freed, demands = self._nodes.freed, waiting.attempt.context.demands
        names, waiting.nodes_revision = freed.since(waiting.nodes_revision), freed.revision
        keys = {demand.gang for demand in demands}

        def usable(row: NodeRow) -> NodeRow:
            holds = row.holds.items()
            soft = {u for u, h in holds if h.kind is not HoldKind.BINDING or h.owner in keys}
            return row.without_pods(soft) if soft else row

        rows = [usable(row) for row in map(self._nodes.row, names) if row]
        shapes = {pod.shape.requests for demand in demands for pod in demand.pods} if rows else ()
        return any(copies(row, requests) for row in rows for requests in shapes)
