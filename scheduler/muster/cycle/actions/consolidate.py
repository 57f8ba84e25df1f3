"""The `consolidate` action: moves running work, so that scattered free room comes together.

The search for victims clears room for the waiting gang, and then each victim needs a destination.
One that has none is left out, and the search runs again.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, structs

from muster.cycle.actions.evict import Reclaim, plan_of
from muster.cycle.placement.destinations import place_replacements
from muster.cycle.placement.placeholders import place_placeholders
from muster.cycle.placement.problem import PlacementProblem, Subsets
from muster.cycle.victims.allowances import EvictionAllowance, QuotaDebt
from muster.cycle.victims.search import Eviction, VictimSearch
from muster.cycle.work import OutOfBudgetError, Resumable
from muster.framework import (
    Action,
    Arguments,
    Cause,
    Change,
    Framework,
    NodeRow,
    Options,
    Plan,
    Reason,
    Refusal,
    SchedulingContext,
    Snapshot,
    parse_arguments,
)
from muster.framework.accounts import Charge, Credit
from muster.framework.holds import Placeholder
from muster.framework.moves import Move, Owners
from muster.framework.victims import Price, Victim
from muster.model.durations import parse_duration
from muster.model.errors import InputError
from muster.model.evictions import Grounds
from muster.model.gpus import takes_cards
from muster.model.guarantees import is_within
from muster.model.pods import Pod
from muster.model.queues import GPU_PARTS
from muster.model.resources import CLAIMED_GPU, GPU, main_resource, total

_MOST_ROUNDS = 16
_STEPS_FOR_ROUNDS = 20_000
# After this many victims of one template have found no destination, none of the rest is tried.
_MOST_FAILURES_OF_A_TEMPLATE = 3
# A failed search that took more steps and victims than this is not repeated at once.
_FREE_WORK = 200
_PAUSE_SECONDS_PER_WORK = 0.002
_NEW_MOVES = Change.POD_RELEASED | Change.POD_CHANGED | Change.QUOTA
_ROOM_OR_QUOTA = Reason.UNSCHEDULABLE, Reason.WAITING_FOR_QUOTA
_AWAITS_MOVE = Cause(
    Reason.WAITING_FOR_VICTIMS,
    "It replaces a pod that was moved. Its room is held, but is not ready for it yet.",
)


class _Options(Options, frozen=True):
    min_run_time: str = "0s"
    max_moves: Annotated[int, Meta(ge=1)] = 3
    move_period: str = "24h"
    hold_time: str = "5m"


class _Solution(Struct, frozen=True):
    eviction: Eviction
    subsets: Subsets
    placeholders: tuple[Placeholder, ...]
    destinations: list[tuple[Pod, str]]


class Consolidate(Action):
    def on_action_init(self, arguments: Arguments) -> None:
        options = parse_arguments(arguments, _Options)
        self._min_run_seconds = parse_duration(options.min_run_time)
        self._max_moves = options.max_moves
        self._period_seconds = parse_duration(options.move_period)
        self._hold_seconds = parse_duration(options.hold_time)
        if min(self._period_seconds, self._hold_seconds) <= 0:
            raise InputError("movePeriod and holdTime must be above zero")

    def execute(self, framework: Framework, context: SchedulingContext) -> Iterator[None]:
        refusal, owners = context.refusal, context.owners
        if owners is None or refusal is None or refusal.cause.reason not in _ROOM_OR_QUOTA:
            return
        if context.has_destinations:  # The later actions would give them up for other room.
            context.outcome = Refusal(_AWAITS_MOVE, ~Change.NONE)
            return
        leads = [demand.lead for demand in context.demands]
        starts = any(demand.needed for demand in context.demands)
        if not starts or any(d.over or d.lead.never_evicts for d in context.demands):
            return
        if moved := [end for lead in leads for end in owners.recent_moves(lead)]:
            # Work that was moved moves no other, so no two gangs move each other in turn.
            context.amend(retry_at=max(moved), signature=None, lacks=0)
        elif lacking := _lacking(context):
            context.amend(wake_on=Change.POD_RELEASED, scattered=lacking)
        elif context.now < (paused_until := max(context.move_after, context.evict_after)):
            context.amend(retry_at=paused_until)
        else:
            with framework.stopwatch.stage("move"):
                yield from self._consolidate(framework, context, owners)

    def _consolidate(
        self, framework: Framework, context: SchedulingContext, owners: Owners
    ) -> Resumable[None]:
        problem = yield from PlacementProblem.of(framework, context)
        search, first_step = _MoveSearch(framework, problem, owners), problem.work.steps
        running = context.occupancy.victims(context.accounts.tree.queues)
        movable, later = [], math.inf
        try:
            for victim in running:
                yield from problem.work.spend(load=len(victim.charges) / 5)
                if victim.leaving:
                    movable.append(victim)
                elif search.may_move(victim):
                    if context.now < (at := self._movable_at(victim, owners)):
                        later = min(later, at)
                    else:
                        movable.append(victim)
            solution = yield from search.cheapest(movable)
        except OutOfBudgetError:
            solution = None
        steps = problem.work.steps - first_step
        problem.work.grant(steps)  # An optional search must not use up the budget of `reclaim`.
        if solution:
            context.outcome = self._plan(framework, problem, solution)
            return
        work = steps + len(running)
        context.amend(
            note="No running work can be moved to make room for it.",
            wake_on=_NEW_MOVES,
            retry_at=later,
            scattered=(_main_resource(context), 1),
            move_after=context.now + _PAUSE_SECONDS_PER_WORK * work if work > _FREE_WORK else 0.0,
        )

    def _movable_at(self, victim: Victim, owners: Owners) -> float:
        leads = {charge.pod.gang_key: charge.pod for charge in victim.charges}.values()
        counted = (sorted(owners.recent_moves(pod)) for pod in leads)
        capped = [ends[-self._max_moves] for ends in counted if len(ends) >= self._max_moves]
        young = [victim.started_at + self._min_run_seconds] if self._min_run_seconds else []
        return max((*capped, *young), default=0.0)

    def _plan(self, framework: Framework, problem: PlacementProblem, solution: _Solution) -> Plan:
        plan = plan_of(framework, problem, solution.eviction, solution.placeholders)
        # A move takes the place of a reclaim, so it must not keep a guarantee waiting longer.
        reclaim, now = framework.actions.get("reclaim"), framework.context.now
        cap = reclaim.max_grace_seconds if isinstance(reclaim, Reclaim) else math.inf
        return structs.replace(
            plan,
            grounds={pod.uid: Grounds.MOVE for pod in plan.victims},
            max_grace_seconds={pod.uid: cap for pod, _ in solution.destinations if cap < math.inf},
            moves=tuple(
                Move(pod, node, self._hold_seconds, now + self._period_seconds)
                for pod, node in solution.destinations
            ),
        )


class _MoveSearch:
    def __init__(self, framework: Framework, problem: PlacementProblem, owners: Owners) -> None:
        self._framework = framework
        self._problem = problem
        self._owners = owners
        self._context = context = framework.context
        self._snapshot = context.snapshot.without(context.displaceable)
        self._roomy: dict[object, list[str]] = {}  # By requests: up to two nodes with room.

    def may_move(self, victim: Victim) -> bool:
        """Whether a victim could be moved if it were the only one, judged by resources alone."""
        return (
            not victim.spot
            and any(self._has_room_elsewhere(charge.pod) for charge in victim.charges)
            and self._owners.will_replace(victim)
            and not self._is_guaranteed(victim, _credits(victim.charges))
        )

    def cheapest(self, victims: list[Victim]) -> Resumable[_Solution | None]:
        """Of the lowest priority, the fewest pods, and then the smallest."""
        prices = {}
        for victim in victims:
            prices[victim] = self._framework.price(victim)
            yield from self._problem.work.spend(load=len(victim.charges) / 10)

        def priced(sign: int) -> dict[Victim, Price]:
            return {
                each: Price(tier, 0.0 if each.leaving else len(each.charges) + sign * size / 1e3)
                for each, (tier, size) in prices.items()
            }

        best = yield from self._solve(exact := priced(1))
        if best and len(best.destinations) > 1:
            # The search takes a node's cheapest victims first, but one large one may do for many.
            other = yield from self._solve(priced(-1))
            if other and _price(other, exact) < _price(best, exact):
                best = other
        self._problem.subsets = best.subsets if best else {}
        return best

    def _solve(self, prices: dict[Victim, Price]) -> Resumable[_Solution | None]:
        problem, context = self._problem, self._context
        last_step, failures = problem.work.steps + _STEPS_FOR_ROUNDS, Counter[object]()
        allowance = EvictionAllowance(context.accounts, context.occupancy.disruptions_allowed())
        for _ in range(_MOST_ROUNDS):
            if problem.work.steps > last_step or all(each.leaving for each in prices):
                break
            problem.subsets = {}
            search = VictimSearch(problem, self._snapshot, allowance)
            yield from search.consider(prices.items())
            eviction = yield from search.cheapest(self._framework, QuotaDebt())
            found = (yield from self._with_destinations(eviction)) if eviction else []
            if isinstance(found, _Solution):
                return found
            if not found:
                break
            failures.update({_template(each) for each in found})
            stuck = set(found)
            prices = {
                each: price
                for each, price in prices.items()
                if each not in stuck and failures[_template(each)] < _MOST_FAILURES_OF_A_TEMPLATE
            }
        return None

    def _with_destinations(self, eviction: Eviction) -> Resumable[_Solution | list[Victim]]:
        """A solution, or else the victims that cannot be moved along with the others."""
        framework, context, draft = self._framework, self._context, eviction.layout.draft
        placeholders = yield from place_placeholders(framework, self._problem, draft)
        if isinstance(placeholders, Cause):
            return []
        leads = {demand.gang: demand.lead for demand in context.demands}
        for each in placeholders:
            draft = draft.with_pod(each.stand_in(leads[each.gang]), draft.table.index[each.node])
        moving = [each for each in eviction.victims if not each.leaving]
        gone = _credits(charge for each in moving for charge in each.charges)
        if guaranteed := [each for each in moving if self._is_guaranteed(each, gone)]:
            return list({each.queue: each for each in guaranteed}.values())
        # Quota as it will stand: with the victims gone, and the waiting gangs started.
        without = (*context.demands[0].credits, *gone)
        credits = [*without, *self._debits(eviction.layout.draft)]
        destinations: dict[str, tuple[Pod, str]] = {}
        stuck = []
        for victim in sorted(moving, key=_size, reverse=True):
            demands = self._owners.replacements(victim)
            # Two victims can share a gang, through their gang groups.
            demands = [
                structs.replace(each, credits=without)
                for each in demands
                if each.lead.uid not in destinations
            ]
            placed = (yield from place_replacements(framework, demands, draft)) if demands else None
            if placed and (more := self._within_limits(placed, credits)):
                draft, credits = placed, more
                for pod, at in draft.placed:
                    destinations[pod.uid] = pod, draft.row(at).node.name
            elif demands:
                stuck.append(victim)
        subsets = self._problem.subsets
        return stuck or _Solution(eviction, subsets, placeholders, list(destinations.values()))

    def _debits(self, draft: Snapshot) -> list[Credit]:
        cost = self._owners.cost
        return [Credit(pod.queue, cost(pod, draft.row(at).node), -1) for pod, at in draft.placed]

    def _within_limits(self, draft: Snapshot, credits: list[Credit]) -> list[Credit] | None:
        """The credits with the draft's pods counted, unless those pass a limit on their nodes."""
        accounts, debits = self._context.accounts, self._debits(draft)
        for queue in dict.fromkeys(each.queue for each in debits):
            cost = total(each.cost for each in debits if each.queue == queue)
            if accounts.exceeded(queue, cost, credits=credits):
                return None
            credits = [*credits, Credit(queue, cost, -1)]
        return credits

    def _is_guaranteed(self, victim: Victim, gone: list[Credit]) -> bool:
        """Whether a guarantee covers another queue's victim, and that queue has not opted in."""
        accounts = self._context.accounts
        over_budget = [each for each in victim.charges if each.pod.uid in accounts.over_budget]
        if not accounts.tree.guaranteed or len(over_budget) == len(victim.charges):
            return False
        gone = [*gone, *accounts.without_over_budget(_credits(over_budget))]
        # As for an eviction, a gang is judged by its quorum.
        needed = [each for each in victim.charges if each.pod.uid not in victim.spare]
        return any(
            is_within(accounts.beyond(level, cost, gone))
            for queue, cost, *_ in _credits(needed)
            if not any(each.movable for each in accounts.tree.path(queue))
            for waiting in {demand.queue for demand in self._context.demands} - {queue}
            for level in accounts.levels.parting(waiting, queue).givers
        )

    def _has_room_elsewhere(self, pod: Pod) -> bool:
        if (roomy := self._roomy.get(pod.shape.requests)) is None:
            nodes = self._snapshot.nodes
            fits = np.logical_and.reduce([nodes.free(k) >= v for k, v in pod.requests.items()])
            rows = map(self._snapshot.row, fits.nonzero()[0][:2].tolist())
            roomy = self._roomy[pod.shape.requests] = [row.node.name for row in rows]
        # A pod on a sliced node may go to another card of the same node.
        return any(name != pod.node or pod.cards for name in roomy)


def _lacking(context: SchedulingContext) -> tuple[str, int] | None:
    """What the whole cluster has too little of, and by how much. No move can help then."""
    nodes = context.snapshot.without(context.displaceable).nodes
    asked = total(demand.cost for demand in context.demands)
    if GPU in asked and (short := asked[GPU] - int(nodes.measure(_idle_gpus).sum())) > 0:
        return GPU, max(short // GPU_PARTS, 1)
    requested = {name for demand in context.demands for pod in demand.pods for name in pod.requests}
    for name in sorted(name for name in requested & asked.keys() if not takes_cards(name)):
        if (short := asked[name] - int(np.maximum(nodes.free(name), 0).sum(dtype=float))) > 0:
            return name, short
    return None


def _idle_gpus(row: NodeRow) -> int:
    """In the units of quota, so that what is left of a sliced card counts."""
    if row.cards is None:
        return max(row.free(GPU), 0) * GPU_PARTS + max(row.free(CLAIMED_GPU), 0)
    shares = (1 if gpu.idle else gpu.available_gb / gpu.memory_gb for gpu in row.cards.gpus)
    return math.ceil(sum(shares) * GPU_PARTS)


def _main_resource(context: SchedulingContext) -> str:
    asked = context.demands[0].cost
    return GPU if GPU in asked else main_resource(asked)


def _credits(leaving: Iterable[Charge]) -> list[Credit]:
    """For each queue, what it would use less without these pods."""
    charges = {each.pod.uid: each for each in leaving}.values()
    queues = dict.fromkeys(each.pod.queue for each in charges)
    return [
        Credit(q, total(each.cost for each in charges if each.pod.queue == q), 1) for q in queues
    ]


def _price(solution: _Solution, prices: dict[Victim, Price]) -> Price:
    some = [prices[victim] for victim in solution.eviction.victims]
    return Price(max((each.tier for each in some), default=()), sum(each.amount for each in some))


def _template(victim: Victim) -> object:
    return victim.charges[0].pod.shape, len(victim.charges)


def _size(victim: Victim) -> tuple[int, int]:
    """The victims with the largest pods are the hardest to place."""
    return max(each.cost.get(GPU, 0) for each in victim.charges), len(victim.charges)
