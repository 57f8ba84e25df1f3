"""The `consolidate` action: moves running work, so that scattered free room comes together."""

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from msgspec import Meta, structs

from muster.cycle.actions.evict import Reclaim, plan_of
from muster.cycle.placement.problem import PlacementProblem
from muster.cycle.victims.moves import MoveSearch, Solution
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
    parse_arguments,
)
from muster.framework.moves import Move, Owners
from muster.framework.victims import Victim
from muster.model.durations import parse_duration
from muster.model.errors import InputError
from muster.model.evictions import Grounds
from muster.model.gpus import takes_cards
from muster.model.queues import GPU_PARTS
from muster.model.resources import CLAIMED_GPU, GPU, main_resource, total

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
        search, first_step = MoveSearch(framework, problem, owners), problem.work.steps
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

    def _plan(self, framework: Framework, problem: PlacementProblem, solution: Solution) -> Plan:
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
