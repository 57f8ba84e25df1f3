"""Finds out whether a gang that waits for its victims could start now, in room that has come free.

A probe is a cycle that may not evict, and whose outcome is never committed. The plan and its holds
stand meanwhile, so a probe that fails costs the gang nothing. If one succeeds, the plan is given
up, and the gang, being nominated, is tried before those that would take its room.
"""

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

from msgspec import structs

from muster.framework import Change, Demand, HoldKind, NodeRow, Plan, Refusal, Snapshot
from muster.model.causes import Cause, Reason
from muster.model.gangs import GangKey
from muster.state.admission.attempts import Attempt
from muster.state.binding.plan import Unbound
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

_Requests = tuple[tuple[str, int], ...]


@dataclass(slots=True)
class _Waiting:
    attempt: Attempt  # The one that made the plan.
    not_before: float
    nodes_revision: int  # When the plan was made.
    requests: set[_Requests]  # Of its pods.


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
        self._by_requests: dict[_Requests, set[str]] = {}
        self._by_gang: dict[GangKey, str] = {}
        self._nodes_revision = 0  # When freed room was last looked at.
        self._timers: Timers[str] = Timers()
        self._gave_up = False  # The gang of a plan that was just given up must get its room first.

    @property
    def next_deadline(self) -> float:
        return self._timers.earliest

    def watch(self, plan_id: str, attempt: Attempt, now: float) -> None:
        demands, revision = attempt.context.demands, self._nodes.freed.revision
        requests = {pod.shape.requests for demand in demands for pod in demand.pods}
        if not self._waiting:
            self._nodes_revision = revision
        self._waiting[plan_id] = _Waiting(attempt, now + _PAUSE_SECONDS, revision, requests)
        self._by_gang |= {demand.gang: plan_id for demand in demands}
        for each in requests:
            self._by_requests.setdefault(each, set()).add(plan_id)

    def wake(self, changes: Change, now: float) -> None:
        if not self._waiting:
            return
        if len(self._waiting) > 2 * len(self._plans.preparing):
            self._still_waiting(self._waiting)
        if changes & _OPENED:
            for plan_id in self._still_waiting(self._waiting):
                self._timers.set(plan_id, self._waiting[plan_id].not_before)
        elif changes & Change.POD_RELEASED:
            for plan_id in self._with_freed_room():
                self._timers.set(plan_id, self._waiting[plan_id].not_before)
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

        context = structs.replace(
            attempt.context,
            demands=tuple(map(as_of_now, attempt.context.demands)),
            snapshot=snapshot.without([(hold.pod, hold.node) for hold in own]),
            now=now,
            backfill=(),
            displaceable=tuple((hold.pod, hold.node) for hold in others),
            holds_partial=False,
            preparing=Unbound(self._plans.preparing, besides=plan_id),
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

    def _with_freed_room(self) -> Iterator[str]:
        """The plans of which a node on which room has been freed could take a member."""
        freed = self._nodes.freed
        names, self._nodes_revision = freed.since(self._nodes_revision), freed.revision
        for row in filter(None, map(self._nodes.row, names)):
            for_any = _usable(row, ())
            fit = (plans for asks, plans in self._by_requests.items() if copies(for_any, asks))
            roomy = set[str]().union(*fit)
            here = {self._by_gang.get(hold.owner, "") for hold in row.holds.values()} - {""}
            for plan_id in self._still_waiting(roomy | here):
                waiting = self._waiting[plan_id]
                if not freed.has_changed(row.node.name, waiting.nodes_revision):
                    continue
                keys = {demand.gang for demand in waiting.attempt.context.demands}
                if plan_id in roomy or any(copies(_usable(row, keys), r) for r in waiting.requests):
                    yield plan_id

    def _still_waiting(self, plan_ids: Iterable[str]) -> list[str]:
        """Those that wait for victims. The others are forgotten."""
        kept = []
        for plan_id in list(plan_ids):
            if (plan := self._plans.by_id.get(plan_id)) and plan.victims:
                kept.append(plan_id)
            else:
                self._forget(plan_id)
        return kept

    def _forget(self, plan_id: str) -> None:
        waiting = self._waiting.pop(plan_id)
        self._timers.set(plan_id)
        for demand in waiting.attempt.context.demands:
            if self._by_gang.get(demand.gang) == plan_id:
                del self._by_gang[demand.gang]
        for each in waiting.requests:
            self._by_requests[each].remove(plan_id)
            if not self._by_requests[each]:
                del self._by_requests[each]


def _usable(row: NodeRow, gangs: Container[GangKey]) -> NodeRow:
    """A row without the holds that these gangs may displace, or have themselves."""
    holds = row.holds.items()
    soft = {uid for uid, each in holds if each.kind is not HoldKind.BINDING or each.owner in gangs}
    return row.without_pods(soft) if soft else row
