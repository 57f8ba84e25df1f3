"""One cycle: an attempt goes in, and a plan or a refusal comes out. Nothing is changed."""

import sys
from collections.abc import Callable

from muster.cycle.explain.refusal import NO_ROOM
from muster.cycle.placement.scorecard import KEY, Scorecard
from muster.cycle.placement.windows import late_start
from muster.cycle.work import OutOfBudgetError, Resumable
from muster.framework import Cause, Change, Framework, Plan, Reason, Refusal, SchedulingContext
from muster.framework.guard import PluginError

_UNDECIDED = Cause(Reason.ERROR, "None of the configured actions tried to place this gang.")
_OUT_OF_BUDGET = "Planning ran out of budget, so other gangs go first for now."
_EVICTION_PAUSE_SECONDS = 60.0
_LATER_STARTS_TRIED = 3


def run_cycle(
    framework: Framework,
    context: SchedulingContext,
    on_error: Callable[[PluginError], None],
    scorecard: Scorecard | None = None,
) -> Resumable[Plan | Refusal]:
    """A plan that would get its room too late for a maintenance window is made again."""
    outcome = yield from _run_actions(framework, context, on_error, scorecard)
    for left in range(_LATER_STARTS_TRIED, 0, -1) if context.snapshot.table.window_starts else ():
        if (start := late_start(framework, context, outcome)) is None:
            break
        # The last try keeps off every node that has a window.
        context.outcome, context.starts_at = None, start if left > 1 else sys.float_info.max
        context.outcome = yield from _run_actions(framework, context, on_error, scorecard)
        # Room that comes free sooner, on any node, may still be in time.
        context.amend(wake_on=Change.POD_RELEASED, signature=None, lacks=0)
        outcome = context.outcome
    return outcome


def _run_actions(
    framework: Framework,
    context: SchedulingContext,
    on_error: Callable[[PluginError], None],
    scorecard: Scorecard | None,
) -> Resumable[Plan | Refusal]:
    """Run the actions in order. A failure is passed to `on_error`, and fails only this cycle."""
    out_of_budget = False
    try:
        with framework.cycle(context):
            framework.action_state[KEY] = scorecard
            for name in framework.actions:
                try:
                    yield from _execute(framework, name, context)
                except OutOfBudgetError:
                    out_of_budget = True  # A later action may still keep the gang's reservation.
                plan = context.outcome
                if scorecard:
                    scorecard.action_ended(name, plan)
                if isinstance(plan, Plan) and plan.complete and (plan.placements or not plan.rest):
                    break
    except PluginError as error:
        on_error(error)
        return Refusal(error.cause, back_off=True, retry=True)
    if out_of_budget:
        _back_off(context)
    return context.outcome or Refusal(_UNDECIDED)


def run_to_end(framework: Framework, context: SchedulingContext) -> Plan | Refusal:
    """For a driver that has nothing else to do meanwhile."""
    cycle = run_cycle(framework, context, on_error=lambda _: None)
    try:
        while True:
            next(cycle)
    except StopIteration as finished:
        outcome: Plan | Refusal = finished.value
        return outcome


def _back_off(context: SchedulingContext) -> None:
    """The cycle did not learn what would help, so any change may wake the gang."""
    if context.outcome is None:
        context.outcome = Refusal(NO_ROOM)
    context.amend(
        note=_OUT_OF_BUDGET,
        wake_on=~Change.NONE,
        back_off=True,
        signature=None,
        evict_after=context.now + _EVICTION_PAUSE_SECONDS,
    )


def _execute(framework: Framework, name: str, context: SchedulingContext) -> Resumable[None]:
    action = framework.actions[name]
    try:
        action.initialize()
        try:
            # An action with no long work to do need not be a generator.
            yield from action.execute(framework, context) or ()
        finally:
            action.uninitialize()
        framework.check_outcome()
    except (PluginError, OutOfBudgetError):
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(f"Action {name}", error) from error
