"""Until when a plan can start, before its pods would overrun into a maintenance window."""

import math
from collections.abc import Iterable

from muster.framework import BindContext, Framework, Plan, Refusal, SchedulingContext, Snapshot
from muster.framework.plans import victims_due


def last_start(framework: Framework, snapshot: Snapshot, places: Iterable[BindContext]) -> float:
    if not snapshot.table.window_starts:
        return math.inf
    rows = ((each.pod, snapshot.locate(each.node)) for each in places)
    last = framework.maintenance.last_start
    times = (last(pod, snapshot.row(at).node) for pod, at in rows if at is not None)
    return min(times, default=math.inf)


def late_start(
    framework: Framework, context: SchedulingContext, outcome: Plan | Refusal
) -> float | None:
    """When a plan's victims or reserved nodes will have made room, if that is too late for it."""
    if not (isinstance(outcome, Plan) and (outcome.victims or outcome.reservation)):
        return None
    drained = outcome.reservation.start if outcome.reservation else None
    start = drained or victims_due(outcome, context.now)
    places = (*outcome.placements, *(BindContext(each.pod, each.node) for each in outcome.moves))
    return start if start > last_start(framework, context.snapshot, places) else None
