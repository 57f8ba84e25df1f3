"""The `allocate` action: place a gang in the room that is free, or held by a worse rank."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, structs

from muster.cycle.explain.refusal import explain
from muster.cycle.placement.greedy import fill, fill_in_vain
from muster.cycle.placement.placeholders import place_placeholders
from muster.cycle.placement.problem import Layout, PlacementProblem
from muster.cycle.placement.search import Failure, search
from muster.cycle.placement.subsets import confinements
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
    Reason,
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
_UNITS_FOR_SUBSETS = 20_000
_NO_ROOM = Cause(Reason.UNSCHEDULABLE, "There is no room.")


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
        problem = PlacementProblem(framework, context)
        with framework.stopwatch.stage("pre-predicate"):
            yield from problem.sort_members()

        outcome = yield from self._plan(framework, problem, context.snapshot)
        roomiest = problem.confinement
        # Room that others hold is the last resort: first what is only lent, then what is taken.
        lent = context.backfill
        # A running gang's plan for its `minResources` never fails. It only comes up short.
        announces = any(demand.min_resources and demand.started for demand in context.demands)
        for taken, worth_a_try in (((), lent), (context.displaceable, context.displaceable)):
            if worth_a_try and (isinstance(outcome, Refusal) or announces):
                roomier = context.snapshot.without(lent + taken)
                bolder = yield from self._plan(framework, problem, roomier, explains=False)
                if isinstance(bolder, Plan):
                    if isinstance(outcome, Refusal) or _extent(bolder) > _extent(outcome):
                        flags = {"displaces": bool(taken), "backfills": bool(lent)}
                        outcome = structs.replace(bolder, **flags)
                elif isinstance(outcome, Refusal):
                    outcome = structs.replace(outcome, wake_on=outcome.wake_on | bolder.wake_on)
        if isinstance(outcome, Refusal) and context.holds_partial:
            problem.confinement = roomiest
            outcome = yield from _gather(problem, context.snapshot, outcome)
        context.outcome = outcome

    def _plan(
        self,
        framework: Framework,
        problem: PlacementProblem,
        snapshot: Snapshot,
        *,
        explains: bool = True,
    ) -> Resumable[Plan | Refusal]:
        """The first plan in any subset of the nodes. The problem stays confined to the last."""
        last_unit, gave_up = problem.units + self._search_budget + _UNITS_FOR_SUBSETS, False
        for choice in confinements(framework, problem, snapshot):
            problem.confinement = choice
            if spent := bool(choice) and problem.units > last_unit:
                problem.loosen()
            layout, failure = yield from self._place(framework, problem, snapshot)
            outcome = None if failure else _complete(framework, problem, layout)
            if isinstance(outcome, Plan):
                return outcome
            gave_up |= spent or failure is Failure.OUT_OF_BUDGET
            if spent:
                break
            yield from problem.spend(1)
        if outcome or explains:
            return outcome or explain(framework, problem, layout, gave_up=gave_up)
        for pod_set in problem.pod_sets:
            framework.predicate_failed_fns |= pod_set.evaluator.load_sensitive_plugins()
        return framework.refusal(_NO_ROOM)

    def _place(
        self, framework: Framework, problem: PlacementProblem, snapshot: Snapshot
    ) -> Resumable[tuple[Layout, Failure | None]]:
        with framework.stopwatch.stage("place"):
            start = problem.start(snapshot)
            layout = fill_in_vain(problem, start) or (
                yield from fill(problem, start, problem.sizes)
            )
        if problem.unmet(layout.counts):
            found = yield from self._try_harder(framework, problem, snapshot)
            if isinstance(found, Failure):
                return layout, found
            layout = yield from fill(problem, found, problem.sizes)
        if problem.confinement:
            problem.loosen()
            layout = yield from fill(problem, layout, problem.sizes)
        return layout, None

    def _try_harder(
        self, framework: Framework, problem: PlacementProblem, snapshot: Snapshot
    ) -> Resumable[Layout | Failure]:
        greedy_is_optimal = len(problem.pod_sets) == 1 and problem.scope <= Scope.ROW
        if greedy_is_optimal or problem.unmet(problem.sizes):
            return Failure.NO_ROOM
        with framework.stopwatch.stage("search"):
            start, quorum = problem.start(snapshot), problem.lightest_quorum()
            if quorum != problem.sizes:
                layout = yield from fill(problem, start, quorum)
                if problem.unmet(layout.counts) is None:
                    return layout
            return (yield from search(problem, start, self._search_budget))


def _complete(framework: Framework, problem: PlacementProblem, layout: Layout) -> Plan | Refusal:
    """The plan for a layout that has every quorum, if what the gangs announce fits as well."""
    announces = any(demand.min_resources for demand in framework.context.demands)
    rest, reservations = None, []
    if problem.rejected or layout.counts != problem.sizes:
        rest = explain(framework, problem, layout)
        if not layout.draft.placed and not announces:
            return rest
    if announces:
        with framework.stopwatch.stage("reserve"):
            reserved = place_placeholders(problem, framework, layout.draft)
        if isinstance(reserved, Cause):
            return Refusal(reserved, _MORE_ROOM)
        reservations = reserved
    return Plan(framework.bind_contexts(layout.draft), tuple(reservations), rest)


def _extent(plan: Plan) -> tuple[int, int]:
    return len(plan.placements), sum(each.amount for each in plan.placeholders)


def _gather(
    problem: PlacementProblem, snapshot: Snapshot, refusal: Refusal
) -> Resumable[Plan | Refusal]:
    """Hold what there is of the quorum, if only room keeps it from being complete."""
    if problem.unmet(problem.sizes):
        return refusal
    layout = yield from fill(problem, problem.start(snapshot), problem.lightest_quorum())
    draft = layout.draft
    places = tuple(BindContext(pod, draft.row(row).node.name) for pod, row in draft.placed)
    return Plan(places, rest=refusal, complete=False) if places else refusal
