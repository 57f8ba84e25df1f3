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
from muster.cycle.placement.problem import PlacementProblem
from muster.cycle.placement.subsets import has_subsets
from muster.cycle.placement.windows import last_start
from muster.cycle.victims.allowances import EvictionAllowance, QuotaDebt
from muster.cycle.victims.search import Eviction, VictimSearch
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
from muster.framework.accounts import Charge
from muster.framework.holds import Reservation
from muster.framework.victims import Price, Victim
from muster.model.durations import doubled, parse_duration
from muster.model.errors import InputError
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.resources import main_resource, total, whole_gpus

# Once this share of a pool's nodes is reserved, no further gang joins in, as each idles room.
_MOST_OF_A_POOL = 0.5
_NEVER = 2**53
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
        if pool is None or _has_nothing_smaller(problem, context.snapshot, pool):
            return
        taken = np.zeros(len(pool), np.bool_)
        rows = map(context.snapshot.locate, context.reserved_nodes)
        taken[[at for at in rows if at is not None]] = True
        taken &= pool
        crowded = not context.reservation and taken.sum() > _MOST_OF_A_POOL * pool.sum()
        if crowded or not context.may_reserve:
            context.amend(awaits_reservation=True, crowded_pool=pool.tobytes() if crowded else None)
            return

        snapshot = context.snapshot.without(context.displaceable)
        if eviction := (yield from _soonest(framework, problem, snapshot, pool & ~taken)):
            places, idle = self._within_idle_cap(eviction, snapshot, pool, context)
            if places:
                self._hold(context, eviction, places, idle, last_start(framework, snapshot, places))
            else:
                context.amend(awaits_reservation=bool(taken.any()))
        elif taken.any() and (yield from _soonest(framework, problem, snapshot, pool)):
            context.amend(awaits_reservation=True)
        else:
            context.amend(reserve_after=context.now + _PAUSE_SECONDS)

    def _hold(
        self,
        context: SchedulingContext,
        eviction: Eviction,
        places: tuple[BindContext, ...],
        idle: int,
        usable_until: float,
    ) -> None:
        """Make or renew the reservation, unless its nodes have stopped draining."""
        current, now = context.reservation, context.now
        ends = [_end_of(victim.charges[0].pod, now) for victim in eviction.victims]
        start = max(ends, default=now) if _NEVER not in ends else None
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
        self, eviction: Eviction, snapshot: Snapshot, pool: Mask, context: SchedulingContext
    ) -> tuple[tuple[BindContext, ...], int]:
        """The places to hold, and how much of their room is idle, in the gang's main resource."""
        placed = eviction.layout.draft.placed
        asked = total(pod.requests for pod, _ in placed)
        resource = main_resource(asked)
        others = (snapshot.locate(name) for name in context.reserved_nodes)
        allowed = self._max_idle_share * float(snapshot.nodes.allocatable(resource)[pool].sum())
        allowed -= sum(
            _idle(snapshot.row(at), resource) for at in others if at is not None and pool[at]
        )
        free = {at: max(snapshot.row(at).free(resource), 0) for _, at in placed}
        places, idle = [], 0
        for pod, at in placed:
            idling = min(pod.requests.get(resource, 0), free[at])
            if idle + idling <= allowed:
                free[at] -= idling
                idle += idling
                places.append(BindContext(pod, snapshot.row(at).node.name))
        return tuple(places), idle


def _soonest(
    framework: Framework, problem: PlacementProblem, snapshot: Snapshot, pool: Mask
) -> Resumable[Eviction | None]:
    """Look at the most promising nodes first, and at all of them only if those will not do."""
    nodes, biggest, now = snapshot.nodes, problem.pod_sets[0].requests, framework.context.now
    ends = nodes.measure(_last_end)
    room = np.minimum.reduce([np.clip(nodes.free(k) / v, 0, 1) for k, v in biggest.items()])
    ranked = np.lexsort((-room, np.where(room == 1, 0, np.where(ends < now, _NEVER, ends))))
    ranked = ranked[pool[ranked]]
    own = {pod_set.demand.gang for pod_set in problem.pod_sets}
    few = 2 * sum(problem.easiest_quorum()) + 8
    shortlists = few < len(ranked) and not (problem.tree and problem.tree.needs_domains)
    shortlists = shortlists and not (yield from has_subsets(framework, problem))
    # Pods that are only waited for are protected by no budget and no guarantee.
    allowance = EvictionAllowance(framework.context.accounts, None)
    for rows in [ranked[:few], ranked] if shortlists else [ranked]:
        search = VictimSearch(problem, snapshot, allowance)
        yield from search.consider(
            _waited_for(pod, row.node, now)
            for row in map(snapshot.row, rows.tolist())
            for pod in row.pods
            if _will_end(pod) and pod.gang_key not in own
        )
        problem.among = np.isin(nodes.rows, rows)
        if eviction := (yield from search.cheapest(framework, QuotaDebt())):
            return eviction
    return None


def _waited_for(pod: Pod, node: Node, now: float) -> tuple[Victim, Price]:
    victim = Victim(pod.gang_key, (Charge(pod, node.name, {}),), pod.queue, pod.priority, 0)
    return victim, Price((_end_of(pod, now),), 1)


def _pool(problem: PlacementProblem, snapshot: Snapshot) -> Resumable[Mask | None]:
    """The nodes that are big enough for some member. None if, drained, they hold no quorum."""
    nodes, pool, places = snapshot.nodes, np.zeros(len(snapshot), np.bool_), {}
    for template, pod_set in problem.templates.items():
        usable = pod_set.evaluator.feasible(snapshot, Scope.NODE)
        pool |= usable & (pod_set.copies(nodes, NodeRow.capacity) > 0)
        places[template] = int(pod_set.copies(nodes, _free_once_drained)[usable].sum())
        yield from problem.work.spend(1)
    most = [min(places[each.template], len(each.members)) for each in problem.pod_sets]
    drained = Nodes(snapshot, pool.nonzero()[0])
    fits = problem.meets_quorum(most) and not problem.exceeds(drained, _free_once_drained)
    return pool if fits else None


def _will_end(pod: Pod) -> bool:
    """Other schedulers' pods and DaemonSet pods count as permanent."""
    return bool(pod.queue) and not pod.immune


def _free_once_drained(row: NodeRow, resource: str) -> int:
    return row.without_pods({pod.uid for pod in row.pods if _will_end(pod)}).free(resource)


def _has_nothing_smaller(problem: PlacementProblem, snapshot: Snapshot, pool: Mask) -> bool:
    """A pod of one GPU gets the next that comes free anyway, unless parts of GPUs compete."""
    quorum = problem.easiest_quorum()
    single = sum(quorum) == 1 and whole_gpus(problem.pod_sets[quorum.index(1)].requests) == 1
    return single and not snapshot.nodes.group(_divides_gpus).among([True])[pool].any()


def _divides_gpus(node: Node) -> bool:
    return node.cards is not None or bool(node.devices and node.devices.divided)


def _end_of(pod: Pod, now: float) -> float:
    ends = pod.deleted_at or pod.ends
    return ends if ends is not None and ends >= now else _NEVER


def _last_end(row: NodeRow) -> int:
    ours = filter(_will_end, row.pods)
    return max((int(pod.deleted_at or pod.ends or _NEVER) for pod in ours), default=_NEVER)


def _idle(row: NodeRow, resource: str) -> int:
    return max(row.without_pods(row.holds).free(resource), 0)
