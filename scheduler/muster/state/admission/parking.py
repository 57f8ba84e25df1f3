"""What a gang is told, and what wakes it, once a cycle has left some or all of it unplaced."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from copy import copy
from typing import NamedTuple

from msgspec import structs

from muster.framework import Demand, HoldKind, Plan, Pod, Refusal, SchedulingContext, Snapshot
from muster.framework.accounts import Credit
from muster.model.causes import Cause, Reason
from muster.model.gangs import GangKey
from muster.model.gpus import takes_cards
from muster.model.resources import Resources, main_resource, total
from muster.state.admission.attempts import Attempt, backfills_until
from muster.state.admission.pipeline import ROOM_IN_QUEUE
from muster.state.cache.holds import WAITING, HoldCache
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.groups import GangGroups
from muster.state.queue.displacement import Displacement
from muster.state.queue.hints import RoomHints, Shortage, copies
from muster.state.queue.scheduling_queue import SchedulingQueue
from muster.state.quota.ledger import QuotaLedger


class _RuntimeClass(NamedTuple):
    key: Hashable
    least: int  # The seconds that every gang of the class runs for.


# What a cycle that starts a gang may take, before the rest counts against its tenant's turn.
_USUAL_WORK, _USUAL_WORK_PER_MEMBER, _USUAL_WORK_PER_NODE = 50, 10, 0.04


class Parking:
    def __init__(
        self,
        holds: HoldCache,
        quota: QuotaLedger,
        gangs: GangCache,
        groups: GangGroups,
        queue: SchedulingQueue,
        displacement: Displacement,
        hints: RoomHints,
    ) -> None:
        self._holds = holds
        self._quota = quota
        self._gangs = gangs
        self._groups = groups
        self._queue = queue
        self._displacement = displacement
        self._hints = hints
        # The queue and the cost of each gang under a limit whose pods say `Unschedulable`.
        self._shown_to_autoscalers: dict[GangKey, tuple[str, Resources]] = {}

    def park(self, attempt: Attempt, outcome: Plan | Refusal, now: float, work: float) -> None:
        """Let the gangs of an attempt wait, except those that could start without the others."""
        refusal = outcome.rest if isinstance(outcome, Plan) else outcome
        quorate = isinstance(outcome, Plan) and outcome.complete
        first = next(iter(attempt.gangs))
        if quorate and isinstance(outcome, Plan):
            self._queue.count_start()
            if work > _USUAL_WORK and (wasted := work - _usual_work(attempt, outcome)) > 0:
                self._queue.count_wasted(attempt.workload.tenant, wasted)
            work = 0.0
        if first.is_plain_pod and first.plan and refusal is None:  # Nothing is left to wait.
            first.end_cycle(now, refused=False, unfit=False)
            return
        if isinstance(outcome, Plan) and self._has_gained_rights(attempt, outcome):
            self._gangs.activate(first)
        runtime = self._runtime_class(attempt) if refusal else None
        shortage = refusal and self._shortage(attempt, refusal, quorate, runtime)
        signature = refusal and _signature(attempt, refusal, runtime)
        for gang, admitted in attempt.gangs.items():
            self._gangs.review_again(gang)
            refused = not (quorate or attempt.context.holds_partial)
            gang.end_cycle(now, refused=refused, unfit=bool(refusal and refusal.unfit))
            gang.leave_out(admitted.left_out, admitted.left_out_cause)
            if gang is not first and refusal and not gang.plan and self._stands_alone(gang, first):
                continue
            own = refusal and structs.replace(refusal, signature=signature)
            own = own and self._within_limit(gang, admitted.demand, own)
            if why := admitted.left_out_cause:
                own = own or Refusal(why)
                own = structs.replace(own, wake_on=own.wake_on | ROOM_IN_QUEUE, signature=None)
            if own is None:
                self._queue.remove(gang.key)
                continue
            gang.wait_for(own.cause)
            gang.pause(own.evict_after, own.reserve_after, stalled=own.stalled)
            gang.pause_moving(own.move_after)
            if gang.plan:
                self._gangs.activate(gang)  # Its other members are tried once these are bound.
            workload = structs.replace(
                admitted.workload, unit=structs.replace(admitted.workload.unit, credits=())
            )
            hint = shared_hint = None
            if refusal and shortage and own.cause is refusal.cause and not why:
                hint = self._hints.for_shortage(workload, copy(shortage))
                hint = self._hints.or_scattered(hint, shortage, refusal.scattered)
                shared_hint = (
                    None if refusal.scattered else self._hints.shared_hint_for(workload, shortage)
                )
            self._queue.park(workload, own, now, hint, work, shared_hint)

    def review(self, gang: Gang) -> None:
        cause = gang.wait.cause
        if not (cause and cause.reason is Reason.UNSCHEDULABLE):
            self.forget(gang)

    def forget(self, gang: Gang) -> None:
        if shown := self._shown_to_autoscalers.pop(gang.key, None):
            self._quota.note_freed(shown[0])

    def _has_gained_rights(self, attempt: Attempt, plan: Plan) -> bool:
        """The first reservation to have a place free may displace more than it could before."""
        old, new = attempt.context.reservation, plan.reservation
        if new is None or (old and old.since == new.since):
            return False
        keys = {gang.key for gang in attempt.gangs}
        before = {hold.owner for hold in attempt.displaceable}
        now = self._displacement.displaceable_by(attempt.workload, keys)
        return any(hold.owner not in before for hold in now)

    def _stands_alone(self, gang: Gang, first: Gang) -> bool:
        if self._groups.joins(gang, first):
            return False
        its_group = self._groups.pre_filter(gang, self._quota.now)
        return isinstance(its_group, Cause) or first not in its_group

    def _runtime_class(self, attempt: Attempt) -> _RuntimeClass | None:
        """Gangs whose run times are within a factor of two can mostly backfill the same gaps.

        A gap of idle room divides such a class, since the shorter gangs could start in it now.
        """
        now, end = attempt.context.now, backfills_until(attempt.context.demands)
        if end is None:
            return None
        least = shortest = math.floor(2 ** (math.ceil(math.log2(max(end - now, 1))) - 1))
        shapes = {pod.shape: pod for each in attempt.context.demands for pod in each.pods}
        wanted, too_short = {main_resource(pod.requests) for pod in shapes.values()}, set()
        for owner, reservation in self._holds.reservations.items():
            start = reservation.likely_start(now) or math.inf
            if now + shortest <= start < end and self._holds.has_idle_room(owner, wanted):
                too_short.add((owner, reservation.start))
                least = max(least, math.floor(start - now) + 1)
        gaps = frozenset(hold.owner for hold in attempt.backfillable)
        return _RuntimeClass((shortest, gaps, frozenset(too_short)), least)

    def _shortage(
        self, attempt: Attempt, refusal: Refusal, quorate: bool, runtime: _RuntimeClass | None
    ) -> Shortage | None:
        """None if a pod that leaves one node could open another node to the gang."""
        is_local = refusal.signature is not None
        if not (is_local or refusal.lacks) or refusal.cause.reason is Reason.WAITING_FOR_QUOTA:
            return None
        context, keys = attempt.context, {gang.key for gang in attempt.gangs}
        shapes = {pod.shape.requests for d in context.demands for pod in d.pods}
        held = {hold.node for key in keys for hold in self._holds.of(key, *WAITING)}
        demand, members = context.demands[0], 1
        places = context.displaceable + context.backfill
        alike = len({(pod.shape, pod.role) for pod in demand.pods}) == len(context.demands) == 1
        # Any one place is of use to a gang that holds what it finds, or has its quorum.
        if alike and not (held or quorate or context.holds_partial):
            # One more place may be all that a whole sub-group lacks.
            counted = is_local and not demand.quorum.by_subgroup
            members = demand.needed - refusal.found if counted else refusal.lacks
            if members > 1 or not is_local:
                members -= _copies_without(context.snapshot, places, demand.pods[0])
        if not is_local and (members < 1 or (places and not alike)):
            return None
        awaits = refusal.awaits_reservation, refusal.crowded_pool
        return Shortage(
            frozenset(shapes),
            max(members, 1),
            keys,
            runtime.least if runtime else None,
            *awaits,
            held,
            is_local and self._may_evict(demand) and _lacks_only_gpus(context),
        )

    def _may_evict(self, demand: Demand) -> bool:
        outranks = self._quota.has_priority_below(demand.queue, demand.priority)
        return outranks or self._quota.may_reclaim(demand.queue, demand.cost)

    def _within_limit(self, gang: Gang, demand: Demand, refusal: Refusal) -> Refusal:
        """Autoscalers buy nodes for every Unschedulable pod, so only what fits the limit is."""
        quota, holds = self._quota, self._holds
        if refusal.cause.reason is not Reason.UNSCHEDULABLE or not quota.ceilings(demand.queue):
            return refusal
        ahead = [
            Credit(queue, cost, -1)
            for key, (queue, cost) in self._shown_to_autoscalers.items()
            if key != gang.key and key not in holds.reservations
        ]
        own = holds.of(gang.key, HoldKind.PARTIAL, HoldKind.RESERVATION, HoldKind.BINDING)
        for ceiling in () if own else quota.exceeded(demand.queue, demand.cost, credits=ahead):
            cause = ceiling.cause(demand.cost)
            message = f"{cause.message} That counts the gangs ahead of it that wait for nodes."
            cause = Cause(cause.reason, message, f"{cause.topic} ahead")
            return structs.replace(refusal, cause=cause, wake_on=refusal.wake_on | ROOM_IN_QUEUE)
        unplaced = [pod for pod in demand.pods if not (gang.plan and holds.get(pod.uid))]
        self._shown_to_autoscalers[gang.key] = demand.queue, quota.costs.least_for(unplaced)
        return refusal


def _usual_work(attempt: Attempt, plan: Plan) -> float:
    """A search for victims is a queue's right, and so is never held against it."""
    members, nodes = len(plan.placements), len(attempt.context.snapshot)
    usual = _USUAL_WORK + _USUAL_WORK_PER_MEMBER * members + _USUAL_WORK_PER_NODE * nodes
    return math.inf if plan.victims else usual


def _signature(attempt: Attempt, refusal: Refusal, runtime: _RuntimeClass | None) -> object:
    """Adds what the state knows to what the cycle found that the gang asks for."""
    context, demand = attempt.context, attempt.context.demands[0]
    unique = context.holds_partial or context.excluded_nodes or attempt.own_holds
    if refusal.signature is None or unique or len(attempt.gangs) > 1:
        return None
    rights = demand.lead.never_evicts, demand.preemptible, refusal.awaits_reservation
    return refusal.signature, demand.priority, rights, runtime and runtime.key


def _lacks_only_gpus(context: SchedulingContext) -> bool:
    pods, snapshot = [pod for demand in context.demands for pod in demand.pods], context.snapshot
    shapes, asked = {pod.shape for pod in pods}, total(pod.requests for pod in pods)
    limited = any(context.accounts.ceilings(demand.queue) for demand in context.demands)
    picky = any(e.has_pod_terms or e.host_ports or e.claims or e.device_claims for e in shapes)
    if limited or picky or snapshot.has_pod_terms or not any(map(takes_cards, asked)):
        return False
    free = snapshot.nodes.free
    return all(takes_cards(name) or (free(name) >= amount).all() for name, amount in asked.items())


def _copies_without(snapshot: Snapshot, held: Iterable[tuple[Pod, str]], member: Pod) -> int:
    """How many such members fit on the nodes of these holds, once the holds are gone."""
    gone: dict[str, set[str]] = defaultdict(set)
    for pod, node in held:
        gone[node].add(pod.uid)
    rows = ((snapshot.row(snapshot.table.index[node]), uids) for node, uids in gone.items())
    return sum(copies(row, member.shape.requests, uids) for row, uids in rows)
