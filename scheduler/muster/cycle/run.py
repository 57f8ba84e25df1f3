"""One cycle: an attempt goes in, and a plan or a refusal comes out. Nothing is changed."""

from collections.abc import Callable

from muster.cycle.work import Resumable
from muster.framework import Cause, Framework, Plan, Reason, Refusal, SchedulingContext
from muster.framework.guard import PluginError

_UNDECIDED = Cause(Reason.ERROR, "None of the configured actions tried to place this gang.")


def run_cycle(
    framework: Framework, context: SchedulingContext, on_error: Callable[[PluginError], None]
) -> Resumable[Plan | Refusal]:
    """Run the actions in order. A failure is passed to `on_error`, and fails only this cycle."""
    try:
        with framework.cycle(context):
            for name in framework.actions:
                yield from _execute(framework, name, context)
                plan = context.outcome
                if isinstance(plan, Plan) and plan.complete and (plan.placements or not plan.rest):
                    break
    except PluginError as error:
        on_error(error)
        return Refusal(error.cause, back_off=True, retry=True)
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
    except PluginError:
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(f"Action {name}", error) from error
