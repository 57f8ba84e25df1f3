"""A Queue's budget of GPU-hours for each period of the calendar, in UTC."""

from calendar import monthrange
from datetime import UTC, datetime, timedelta
from typing import Literal, TypeAlias

from msgspec import Struct

Period: TypeAlias = Literal["Day", "Week", "Month"]


class Budget(Struct, frozen=True):
    gpu_hours: float
    period: Period
    # From the Queue's status, if that shows this much spent: the period's start, and since when.
    spent: tuple[float, float] | None = None

    def __str__(self) -> str:
        return f"{self.gpu_hours:.10g} GPU-hours a {self.period.lower()}"

    def span(self, now: float) -> tuple[float, float]:
        """The start and the end of the period that holds a moment. A week starts on Monday."""
        today = datetime.fromtimestamp(now // 1, UTC).replace(hour=0, minute=0, second=0)
        passed, days = {
            "Day": (0, 1),
            "Week": (today.weekday(), 7),
            "Month": (today.day - 1, monthrange(today.year, today.month)[1]),
        }[self.period]
        start = today - timedelta(passed)
        return start.timestamp(), (start + timedelta(days)).timestamp()


class SpentBudget(Struct, frozen=True):
    queue: str
    budget: str  # In words.
    since: float  # Work that is bound from this second on only borrows.
    until: float

    def __str__(self) -> str:
        until = f"{datetime.fromtimestamp(self.until, UTC):%Y-%m-%dT%H:%M:%SZ}"
        return (
            f"Queue {self.queue} has spent its budget of {self.budget}, so until "
            f"{until} its new work only borrows."
        )
