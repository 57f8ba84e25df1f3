"""Frees the devices of pods that wait and are in no plan, which nobody else would ever do.

That is the undo of every write to a claim: after an abandoned plan, a failed bind or a crash. It
reads only the objects, so a new leader needs to know nothing more.
"""

import math

from muster.framework import Step
from muster.state.cache.amendments import Amendments
from muster.state.effects import NO_PLAN, Emit, RunStep
from muster.state.gangs.gang import Gang

_RETRY_SECONDS = 10.0


class Releases:
    def __init__(self, amendments: Amendments, emit: Emit) -> None:
        self._amendments = amendments
        self._emit = emit
        self._sent: dict[Step, float] = {}  # With when each may be sent again, the earliest first.

    def review(self, gang: Gang, now: float) -> float:
        """Returns when the gang must be reviewed again. It first tries to use its devices."""
        if gang.plan:
            return math.inf
        self._amendments.end_plan(gang.key)
        if not (gang.wait.cause and (steps := self._amendments.release(gang.key, gang.wait.cause))):
            return math.inf
        while self._sent and self._sent[oldest := next(iter(self._sent))] <= now:
            del self._sent[oldest]
        for step in steps:
            if step not in self._sent:
                self._sent[step] = now + _RETRY_SECONDS
                self._emit(RunStep(NO_PLAN, step))
        return min(self._sent[step] for step in steps)
