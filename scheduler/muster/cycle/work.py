"""Counts a cycle's work, so that long work yields to the event loop and no cycle is endless.

A step is one look at the nodes for one pod: about a tenth of a millisecond. Steps count against
the cycle's budget. Work that only grows with the size of the input, such as reading a pod's terms
or pricing each victim, is load: it brings the next yield closer, but never fails a legal gang.
"""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

from muster.framework import SchedulingContext
from muster.framework.guard import Stopwatch

T = TypeVar("T")

# Work that yields now and then, so that its driver can let other tasks run, and returns a T.
Resumable: TypeAlias = Generator[None, None, T]

_LOAD_PER_YIELD = 50
_LOAD_PER_ROW_READ = 0.01
_STEPS_PER_CYCLE = 40_000
_STEPS_PER_MEMBER = 20
_STEPS_PER_NODE = 10  # A search for victims looks at each node a few times.


class OutOfBudgetError(Exception):
    """The cycle has taken all the steps that it may."""


class Work:
    """Holds a cycle to its budget. The stopwatch keeps the counts, as plugin calls add to them."""

    def __init__(self, stopwatch: Stopwatch, context: SchedulingContext) -> None:
        members = sum([len(demand.pods) for demand in context.demands])
        self._stopwatch = stopwatch
        self._table = context.snapshot.table
        self._budget = (
            _STEPS_PER_CYCLE + _STEPS_PER_MEMBER * members + _STEPS_PER_NODE * len(context.snapshot)
        )

    @property
    def steps(self) -> int:
        return self._stopwatch.steps

    def grant(self, steps: int) -> None:
        """Let the cycle take more steps, for work that an administrator has allowed."""
        self._stopwatch.granted_steps += steps

    def charge(self, load: float) -> None:
        self._stopwatch.load += load

    def spend(self, steps: int = 0, load: float = 0.0) -> Resumable[None]:
        """Count work, and yield if enough has been done since the last yield."""
        stopwatch = self._stopwatch
        stopwatch.steps += steps
        stopwatch.load += steps + load
        if self._table.rows_read:
            stopwatch.load += self._table.rows_read * _LOAD_PER_ROW_READ
            self._table.rows_read = 0
        if stopwatch.steps > self._budget + stopwatch.granted_steps:
            raise OutOfBudgetError
        if stopwatch.load >= _LOAD_PER_YIELD:
            stopwatch.earlier_load, stopwatch.load = stopwatch.work, 0.0
            yield
