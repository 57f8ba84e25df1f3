"""The `allocate` action: places a gang in room that is free, or that a lower-ranked gang holds."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta, structs

from muster.cycle.explain.refusal import NO_ROOM, explain, wake_hints
from muster.cycle.explain.shortage import free_but_for_holds
from muster.cycle.placement import nested
from muster.cycle.placement.greedy import fill, fill_if_hopeless
from muster.cycle.placement.placeholders import place_placeholders
from muster.cycle.placement.problem import Layout, PlacementProblem
from muster.cycle.placement.ranks import final_draft
from muster.cycle.placement.search import Failure, search
from muster.cycle.placement.subsets import choices
from muster.cycle.work import Resumable
from muster.framework import (
    Action,
    Arguments,
    BindContext,
    Cause,
    Change,
    Framework,
    Options,
    Plan,
    Pod,
    Refusal,
    SchedulingContext,
    Scope,
    Snapshot,
    parse_arguments,
)
from muster.model.durations import parse_duration
from muster.model.errors import InputError

_MORE_ROOM = (
    Change.POD_RELEASED
    | Change.NODE_ADDED
    | Change.NODE_CAPACITY
    | Change.NODE_TAINTS
    | Change.NODE_LABELS
)
_MORE_QUOTA = Change.POD_RELEASED | Change.QUOTA
_STEPS_FOR_SUBSETS = 20_000


class _Options(Options, frozen=True):
    search_budget: Annotated[int, Meta(ge=0)] = 10_000
    max_hold_time: str = "1h"


class Allocate(Action):
    def on_action_init(self, arguments: Arguments) -> None:
        options = parse_arguments(arguments, _Options)
        self._search_budget = options.search_budget
        self.max_hold_seconds = parse_duration(options.max_hold_time)
        if self.max_hold_seconds <= 0:
            raise InputError("maxHoldTime must be above zero")

    def execute(self, framework: Framework, context: SchedulingContext) -> Iterator[None]:
        for demand in context.demands:
            if demand.over:  # It was admitted only in the hope that evictions free its quota.
                context.outcome = Refusal(demand.over[0].cause(demand.cost), _MORE_QUOTA)
                return
        with framework.stopwatch.stage("pre-predicate"):
            problem = yield from PlacementProblem.of(framework, context)
        problem.work.grant(self._search_budget)

        outcome = yield from self._plan(framework, problem, context.snapshot)
        roomiest = problem.subsets
        if context.backfill or context.displaceable:
            outcome = yield from self._in_held_room(framework, problem, outcome)
        if isinstance(outcome, Refusal) and context.holds_partial:
            problem.subsets = roomiest
            outcome = yield from _partial_plan(problem, context.snapshot, outcome)
        context.outcome = outcome

    def _in_held_room(
        self, framework: Framework, problem: PlacementProblem, outcome: Plan | Refusal
    ) -> Resumable[Plan | Refusal]:
        """Room that others hold is the last resort: first by backfill, then by displacing them."""
        context = framework.context
        backfill, displaceable = context.backfill, context.displaceable
        # A running gang's plan for its `minResources` never fails, but may come up short.
        may_grow = any(demand.min_resources and demand.started for demand in context.demands)
        for displaced, gain in (((), backfill), (displaceable, displaceable)):
            if gain and (isinstance(outcome, Refusal) or may_grow):
                held = yield from _in_the_way(problem, context, backfill + displaced)
                if not held:
                    continue
                roomier = context.snapshot.without(held)
                other = yield from self._plan(framework, problem, roomier, explains=False)
                if isinstance(other, Plan):
                    if isinstance(outcome, Refusal) or _extent(other) > _extent(outcome):
                        flags = {"displaces": bool(displaced), "backfills": bool(backfill)}
                        outcome = structs.replace(other, **flags)
                elif isinstance(outcome, Refusal):
                    outcome = structs.replace(outcome, wake_on=outcome.wake_on | other.wake_on)
        return outcome

    def _plan(
        self,
        framework: Framework,
        problem: PlacementProblem,
        snapshot: Snapshot,
        *,
        explains: bool = True,
    ) -> Resumable[Plan | Refusal]:
        """The first plan in any subset of the nodes. The problem keeps the last subset tried."""
        work, gave_up, wake_on = problem.work, False, Change.NONE
        last_step = work.steps + self._search_budget + _STEPS_FOR_SUBSETS
        for choice in choices(framework, problem, snapshot):
            if choice is None:
                yield
                continue
            problem.subsets = choice
            if is_last := bool(choice) and work.steps > last_step:
                problem.widen_subsets()
            layout, failure = yield from self._place(framework, problem, snapshot)
            outcome = (
                None if failure else (yield from _complete(framework, problem, snapshot, layout))
            )
            if isinstance(outcome, Plan):
                return outcome
            wake_on |= outcome.wake_on if outcome else Change.NONE
            gave_up |= is_last or failure is Failure.OUT_OF_BUDGET
            if is_last:
                break
            yield from work.spend(1)
        if isinstance(outcome, Refusal):
            refusal = outcome
        elif explains:
            refusal = yield from explain(framework, problem, snapshot, layout, gave_up=gave_up)
        else:
            refusal = Refusal(NO_ROOM, (yield from wake_hints(framework, problem, snapshot)))
        return structs.replace(refusal, wake_on=refusal.wake_on | wake_on)

    def _place(
        self, framework: Framework, problem: PlacementProblem, snapshot: Snapshot
    ) -> Resumable[tuple[Layout, Failure | None]]:
        with framework.stopwatch.stage("place"):
            start = problem.start(snapshot)
            if problem.tree:
                return (yield from self._place_tree(problem, start))
            if layout := (yield from fill_if_hopeless(problem, start)):
                return layout, Failure.NO_ROOM
            layout = yield from fill(problem, start, problem.sizes)
        if not (problem.is_solved_by(layout) or problem.meets_quorum(layout.counts)):
            found = yield from self._search(framework, problem, start)
            if isinstance(found, Failure):
                return layout, found
            layout = yield from fill(problem, found, problem.sizes)
        if problem.subsets:
            problem.widen_subsets()
            layout = yield from fill(problem, layout, problem.sizes)
        return layout, None

    def _place_tree(
        self, problem: PlacementProblem, start: Layout
    ) -> Resumable[tuple[Layout, Failure | None]]:
        found = yield from nested.place_quorum(problem, start, self._search_budget)
        if isinstance(found, Failure):
            return start, found
        layout = yield from nested.grow(problem, found)
        if problem.subsets or any(each.preferred for each in layout.places):
            problem.widen_subsets()
            layout = yield from nested.grow(problem, nested.widened(layout))
        return layout, None

    def _search(
        self, framework: Framework, problem: PlacementProblem, start: Layout
    ) -> Resumable[Layout | Failure]:
        if problem.greedy_is_optimal or not problem.meets_quorum(problem.sizes):
            return Failure.NO_ROOM
        with framework.stopwatch.stage("search"):
            if (quorum := problem.easiest_quorum()) != problem.sizes:
                layout = yield from fill(problem, start, quorum)
                if problem.meets_quorum(layout.counts):
                    return layout
            return (yield from search(problem, start, self._search_budget))


def _complete(
    framework: Framework, problem: PlacementProblem, snapshot: Snapshot, layout: Layout
) -> Resumable[Plan | Refusal]:
    """The plan for a layout that meets the quorum, if the gangs' `minResources` fit as well."""
    has_min_resources = any(demand.min_resources for demand in framework.context.demands)
    rest = None
    if problem.rejected or layout.counts != problem.sizes:
        rest = yield from explain(framework, problem, snapshot, layout)
        if not layout.draft.placed and not has_min_resources:
            return rest
    draft = layout.draft
    if problem.tree or problem.subsets:
        draft = yield from final_draft(framework, problem, layout)
    if not has_min_resources:
        return Plan(framework.bind_contexts(draft), rest=rest)
    with framework.stopwatch.stage("reserve"):
        placeholders = yield from place_placeholders(framework, problem, draft)
    if isinstance(placeholders, Cause):
        return Refusal(placeholders, _MORE_ROOM | (yield from wake_hints(framework, problem)))
    return Plan(framework.bind_contexts(draft), placeholders, rest)


def _in_the_way(
    problem: PlacementProblem, context: SchedulingContext, held: Sequence[tuple[Pod, str]]
) -> Resumable[Sequence[tuple[Pod, str]]]:
    """Those of these holds that matter. Most lie on nodes that have yet to drain."""
    if problem.scope > Scope.ROW or any(demand.min_resources for demand in context.demands):
        return held
    nodes, index = context.snapshot.nodes, context.snapshot.table.index
    roomy = np.zeros(len(nodes), np.bool_)
    for pod_set in problem.templates.values():
        roomy |= pod_set.copies(nodes, free_but_for_holds) > 0
        yield from problem.work.spend(load=0.5)
    return [(pod, node) for pod, node in held if roomy[index[node]]]


def _extent(plan: Plan) -> tuple[int, int]:
    return len(plan.placements), sum(each.amount for each in plan.placeholders)


def _partial_plan(
    problem: PlacementProblem, snapshot: Snapshot, refusal: Refusal
) -> Resumable[Plan | Refusal]:
    """Hold what there is of the quorum, if only room keeps it from being complete."""
    if not problem.meets_quorum(problem.sizes):
        return refusal
    if problem.tree:
        layout, _ = yield from nested.nearest(problem, problem.start(snapshot))
    else:
        layout = yield from fill(problem, problem.start(snapshot), problem.easiest_quorum())
    draft = layout.draft
    places = tuple(BindContext(pod, draft.row(row).node.name) for pod, row in draft.placed)
    return Plan(places, rest=refusal, complete=False) if places else refusal
