"""The `reserve` action: reserves nodes for a gang that smaller ones would keep overtaking.

The gang's members are held on the nodes that will drain first, on top of what still runs there.
Other gangs may use that room only if they will be gone before this gang's turn comes.
"""

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from msgspec import Meta

from muster.cycle.actions.evict import evict_overstayers, may_evict
from muster.cycle.placement.apart import never_apart
from muster.cycle.placement.problem import PlacementProblem
from muster.cycle.placement.windows import last_start
from muster.cycle.victims.draining import NEVER, Drained, displaced_on, free_once_drained, soonest
from muster.cycle.work import Resumable
from muster.framework import (
    Action,
    Arguments,
    BindContext,
    Framework,
    Mask,
    NodeRow,
    Nodes,
    Options,
    Plan,
    Reason,
    Refusal,
    SchedulingContext,
    Scope,
    Snapshot,
    parse_arguments,
)
from muster.framework.holds import Reservation
from muster.model.durations import doubled, parse_duration
from muster.model.errors import InputError
from muster.model.nodes import Node
from muster.model.resources import main_resource, total, whole_gpus

# Once this share of a pool's nodes is reserved, no further gang joins in, as each idles room.
_MOST_OF_A_POOL = 0.5
_PAUSE_SECONDS = 60.0
_NOTE = "Room is being set aside for it as other work ends."


class _Options(Options, frozen=True):
    max_idle_share: Annotated[float, Meta(ge=0, le=1)] = 1.0
    stall_time: str = "10m"
    aging_time: str = "30m"


class Reserve(Action):
    def on_action_init(self, arguments: Arguments) -> None:
        options = parse_arguments(arguments, _Options)
        self._max_idle_share = options.max_idle_share
        self._stall_seconds = parse_duration(options.stall_time)
        if self._stall_seconds <= 0:
            raise InputError("stallTime must be above zero")
        self.aging_seconds = parse_duration(options.aging_time)
        if self.aging_seconds <= 0:
            raise InputError("agingTime must be above zero")

    def execute(self, framework: Framework, context: SchedulingContext) -> Iterator[None]:
        refusal, current, now = context.outcome, context.reservation, context.now
        if not isinstance(refusal, Refusal) or refusal.cause.reason is not Reason.UNSCHEDULABLE:
            return
        if current and (late := context.occupancy.overstayers()) and may_evict(context):
            with framework.stopwatch.stage("reclaim"):
                yield from evict_overstayers(framework, late)
            if isinstance(context.outcome, Plan):
                return
        # Room that has come free anywhere takes the place of the room that would drain last.
        settled = current is not None and now < current.review_at and refusal.found <= current.found
        if current and settled and self._max_idle_share == 1:
            context.amend(note=_NOTE, retry_at=current.review_at, keeps_reservation=True)
        elif now < context.reserve_after:
            context.amend(retry_at=context.reserve_after)
        elif any(demand.needed for demand in context.demands):
            with framework.stopwatch.stage("set aside"):
                context.reserving = True
                try:
                    yield from self._reserve(framework, context)
                finally:
                    context.reserving = False

    def _reserve(self, framework: Framework, context: SchedulingContext) -> Resumable[None]:
        problem = yield from PlacementProblem.of(framework, context)
        pool = yield from _pool(problem, context.snapshot)
        if pool is None:
            return
        taken = np.zeros(len(pool), np.bool_)
        rows = map(context.snapshot.locate, context.reserved_nodes)
        taken[[at for at in rows if at is not None]] = True
        taken &= pool
        crowded = not context.reservation and taken.sum() > _MOST_OF_A_POOL * pool.sum()
        if crowded or not context.may_reserve:
            context.amend(awaits_reservation=True, crowded_pool=pool.tobytes() if crowded else None)
            return

        if drained := (yield from soonest(framework, problem, pool & ~taken)):
            snapshot = displaced_on(context, (at for _, at in drained.placed))
            places, idle = self._within_idle_cap(drained, snapshot, pool, context)
            if places:
                self._hold(context, drained, places, idle, last_start(framework, snapshot, places))
            else:
                context.amend(awaits_reservation=bool(taken.any()))
        elif taken.any() and (yield from soonest(framework, problem, pool)):
            context.amend(awaits_reservation=True)
        else:
            context.amend(reserve_after=context.now + _PAUSE_SECONDS)

    def _hold(
        self,
        context: SchedulingContext,
        drained: Drained,
        places: tuple[BindContext, ...],
        idle: int,
        usable_until: float,
    ) -> None:
        """Make or renew the reservation, unless its nodes have stopped draining."""
        current, now = context.reservation, context.now
        start = None if drained.start == NEVER else drained.start
        stalls = context.stalls
        open_ended = current is not None and current.start is None and start is None
        if current and open_ended and now >= current.review_at and 0 < idle <= current.idle:
            context.amend(reserve_after=now + self._stall_seconds, stalled=True)
            context.amend(retry_at=now + self._stall_seconds)
            return
        # Each stall doubles the patience, or long jobs with no stated end would starve the gang.
        patience = doubled(self._stall_seconds, stalls, context.max_hold_seconds * 0.9)
        if current and now < current.review_at:
            review_at, idle = current.review_at, current.idle
        else:
            review_at = min(now + patience, start if start and start > now else math.inf)
        review_at = min(review_at, usable_until + 1)  # By then a window has closed a node to it.
        if context.refusal:
            evictable = not current and context.occupancy.overstayers()
            context.amend(note=_NOTE, retry_at=now + 1 if evictable else review_at)
            first = (current and current.first_start) or (None if start is None else (now, start))
            since = min(
                current.since if current else math.inf, now if context.refusal.found else math.inf
            )
            reservation = Reservation(start, review_at, idle, context.refusal.found, since, first)
            context.outcome = Plan(
                places,
                rest=context.refusal,
                complete=False,
                displaces=True,
                reservation=reservation,
            )

    def _within_idle_cap(
        self, drained: Drained, snapshot: Snapshot, pool: Mask, context: SchedulingContext
    ) -> tuple[tuple[BindContext, ...], int]:
        """The places to hold, and how much of their room is idle, in the gang's main resource."""
        placed = drained.placed
        asked = total(pod.requests for pod, _ in placed)
        resource = main_resource(asked)
        allowed = self._idle_allowed(snapshot, pool, resource, context)
        free = {at: max(snapshot.row(at).free(resource), 0) for _, at in placed}
        places, idle = [], 0
        for pod, at in placed:
            idling = min(pod.requests.get(resource, 0), free[at])
            if idle + idling <= allowed:
                free[at] -= idling
                idle += idling
                places.append(BindContext(pod, snapshot.row(at).node.name))
        return tuple(places), idle

    def _idle_allowed(
        self, snapshot: Snapshot, pool: Mask, resource: str, context: SchedulingContext
    ) -> float:
        if self._max_idle_share == 1:
            return math.inf
        others = (snapshot.locate(name) for name in context.reserved_nodes)
        rows = (snapshot.row(at) for at in others if at is not None and pool[at])
        idle = sum(max(row.free_without(row.holds, resource), 0) for row in rows)
        return self._max_idle_share * float(snapshot.nodes.allocatable(resource)[pool].sum()) - idle


def _pool(problem: PlacementProblem, snapshot: Snapshot) -> Resumable[Mask | None]:
    """The nodes that are big enough for some member. None if reserving them is of no use."""
    nodes, pool, usable = snapshot.nodes, np.zeros(len(snapshot), np.bool_), {}
    for template, pod_set in problem.templates.items():
        usable[template] = pod_set.evaluator.feasible(snapshot, Scope.NODE)
        pool |= usable[template] & (pod_set.copies(nodes, NodeRow.capacity) > 0)
        yield from problem.work.spend(1)
    if _has_nothing_smaller(problem, snapshot, pool):
        return None
    places = {}
    for template, pod_set in problem.templates.items():
        places[template] = int(pod_set.copies(nodes, free_once_drained)[usable[template]].sum())
        yield from problem.work.spend(load=0.5)
    most = [min(places[each.template], len(each.members)) for each in problem.pod_sets]
    if not problem.meets_quorum(most) or never_apart(problem, snapshot):
        return None
    # Members of different kinds may each have room, and yet not all together.
    drained = Nodes(snapshot, pool.nonzero()[0])
    return None if len(most) > 1 and problem.exceeds(drained, free_once_drained) else pool


def _has_nothing_smaller(problem: PlacementProblem, snapshot: Snapshot, pool: Mask) -> bool:
    """A pod of one GPU gets the next that comes free anyway, unless parts of GPUs compete."""
    quorum = problem.easiest_quorum()
    single = sum(quorum) == 1 and whole_gpus(problem.pod_sets[quorum.index(1)].requests) == 1
    return single and not snapshot.nodes.group(_divides_gpus).among([True])[pool].any()


def _divides_gpus(node: Node) -> bool:
    return node.cards is not None or bool(node.devices and node.devices.divided)
