"""The `allocate` action: place a gang in the room that is free, or held by a worse rank."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, structs

from muster.cycle.confining import confinements
from muster.cycle.explanation import explain
from muster.cycle.greedy import fill, fill_in_vain
from muster.cycle.puzzle import Layout, Puzzle, Sliced
from muster.cycle.reserving import reserve
from muster.cycle.search import Failure, search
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
        puzzle = Puzzle(framework, context)
        with framework.stopwatch.stage("pre-predicate"):
            yield from puzzle.sort_members()

        outcome = yield from self._plan(framework, puzzle, context.snapshot)
        roomiest = puzzle.confinement
        # Room that others hold is the last resort: first what is only lent, then what is taken.
        lent = context.backfill
        # A running gang's plan for its `minResources` never fails. It only comes up short.
        announces = any(demand.min_resources and demand.started for demand in context.demands)
        for taken, worth_a_try in (((), lent), (context.displaceable, context.displaceable)):
            if worth_a_try and (isinstance(outcome, Refusal) or announces):
                roomier = context.snapshot.without(lent + taken)
                bolder = yield from self._plan(framework, puzzle, roomier, explains=False)
                if isinstance(bolder, Plan):
                    if isinstance(outcome, Refusal) or _extent(bolder) > _extent(outcome):
                        flags = {"displaces": bool(taken), "backfills": bool(lent)}
                        outcome = structs.replace(bolder, **flags)
                elif isinstance(outcome, Refusal):
                    outcome = structs.replace(outcome, wake_on=outcome.wake_on | bolder.wake_on)
        if isinstance(outcome, Refusal) and context.holds_partial:
            puzzle.confinement = roomiest
            outcome = yield from _gather(puzzle, context.snapshot, outcome)
        context.outcome = outcome

    def _plan(
        self, framework: Framework, puzzle: Puzzle, snapshot: Snapshot, *, explains: bool = True
    ) -> Sliced[Plan | Refusal]:
        """The first plan in any subset of the nodes. The puzzle stays confined to the last."""
        last_unit, gave_up = puzzle.units + self._search_budget + _UNITS_FOR_SUBSETS, False
        for choice in confinements(framework, puzzle, snapshot):
            puzzle.confinement = choice
            if spent := bool(choice) and puzzle.units > last_unit:
                puzzle.loosen()
            layout, failure = yield from self._place(framework, puzzle, snapshot)
            outcome = None if failure else _complete(framework, puzzle, layout)
            if isinstance(outcome, Plan):
                return outcome
            gave_up |= spent or failure is Failure.OUT_OF_BUDGET
            if spent:
                break
            yield from puzzle.spend(1)
        if outcome or explains:
            return outcome or explain(framework, puzzle, layout, gave_up=gave_up)
        for lot in puzzle.lots:
            framework.predicate_failed_fns |= lot.judge.load_sensitive_plugins()
        return framework.refusal(_NO_ROOM)

    def _place(
        self, framework: Framework, puzzle: Puzzle, snapshot: Snapshot
    ) -> Sliced[tuple[Layout, Failure | None]]:
        with framework.stopwatch.stage("place"):
            start = puzzle.start(snapshot)
            layout = fill_in_vain(puzzle, start) or (yield from fill(puzzle, start, puzzle.sizes))
        if puzzle.unmet(layout.counts):
            found = yield from self._try_harder(framework, puzzle, snapshot)
            if isinstance(found, Failure):
                return layout, found
            layout = yield from fill(puzzle, found, puzzle.sizes)
        if puzzle.confinement:
            puzzle.loosen()
            layout = yield from fill(puzzle, layout, puzzle.sizes)
        return layout, None

    def _try_harder(
        self, framework: Framework, puzzle: Puzzle, snapshot: Snapshot
    ) -> Sliced[Layout | Failure]:
        greedy_is_optimal = len(puzzle.lots) == 1 and puzzle.scope <= Scope.ROW
        if greedy_is_optimal or puzzle.unmet(puzzle.sizes):
            return Failure.NO_ROOM
        with framework.stopwatch.stage("search"):
            start, quorum = puzzle.start(snapshot), puzzle.lightest_quorum()
            if quorum != puzzle.sizes:
                layout = yield from fill(puzzle, start, quorum)
                if puzzle.unmet(layout.counts) is None:
                    return layout
            return (yield from search(puzzle, start, self._search_budget))


def _complete(framework: Framework, puzzle: Puzzle, layout: Layout) -> Plan | Refusal:
    """The plan for a layout that has every quorum, if what the gangs announce fits as well."""
    announces = any(demand.min_resources for demand in framework.context.demands)
    rest, reservations = None, []
    if puzzle.barred or layout.counts != puzzle.sizes:
        rest = explain(framework, puzzle, layout)
        if not layout.draft.placed and not announces:
            return rest
    if announces:
        with framework.stopwatch.stage("reserve"):
            reserved = reserve(puzzle, framework, layout.draft)
        if isinstance(reserved, Cause):
            return Refusal(reserved, _MORE_ROOM)
        reservations = reserved
    return Plan(framework.bind_contexts(layout.draft), tuple(reservations), rest)


def _extent(plan: Plan) -> tuple[int, int]:
    return len(plan.placements), sum(each.amount for each in plan.placeholders)


def _gather(puzzle: Puzzle, snapshot: Snapshot, refusal: Refusal) -> Sliced[Plan | Refusal]:
    """Hold what there is of the quorum, if only room keeps it from being complete."""
    if puzzle.unmet(puzzle.sizes):
        return refusal
    layout = yield from fill(puzzle, puzzle.start(snapshot), puzzle.lightest_quorum())
    draft = layout.draft
    places = tuple(BindContext(pod, draft.row(row).node.name) for pod, row in draft.placed)
    return Plan(places, rest=refusal, complete=False) if places else refusal
