"""Decides which budgets are spent, and owns when each must be read from the meter again.

A budget is read when it could have run out at twice its queue's use, and when that use has doubled.
"""

import math

from muster.model.budgets import SpentBudget
from muster.model.resources import GPU, GPU_PARTS
from muster.model.usage import HOUR
from muster.state.quota.ledger import QuotaLedger
from muster.state.timers import Timers


class Budgets:
    def __init__(self, quota: QuotaLedger) -> None:
        self._quota = quota
        self._timers: Timers[str] = Timers()
        self._most_gpus: dict[str, float] = {}  # For which each timer is early enough.

    @property
    def next_deadline(self) -> float:
        grown = self._quota.grown
        return min(self._timers.earliest, next(iter(grown.values())) + 1 if grown else math.inf)

    def assess(self, now: float) -> None:
        """Read every budget, as after a change to the Queues."""
        self._timers, self._most_gpus = Timers(), {}
        self._quota.take_grown()
        spent = (self._read(name, now) for name in self._quota.tree.budgets)
        self._quota.put_spent({each.queue: each for each in spent if each})

    def has_changed(self, now: float) -> bool:
        """Whether a budget that is due has run out, or been renewed."""
        quota = self._quota
        above = {each.key for name in quota.take_grown() for each in quota.tree.path(name)}
        faster = [k for k in above & self._most_gpus.keys() if self._gpus(k) > self._most_gpus[k]]
        due = (*self._timers.take_due(now), *faster)
        return any(self._read(name, now) != quota.spent_budgets.get(name) for name in due)

    def _read(self, name: str, now: float) -> SpentBudget | None:
        budget, known = self._quota.tree.budgets[name], self._quota.spent_budgets.get(name)
        start, end = budget.span(now)
        left = budget.gpu_hours * HOUR - self._quota.meter.used_since(name, start)
        # The status outlasts a restart, after which the meter may lack its last minute.
        stored = budget.spent[1] if budget.spent and budget.spent[0] == start else None
        if left > 0 and stored is None:
            most = self._most_gpus[name] = 2 * self._gpus(name)
            self._timers.set(name, min(end, now + max(left // most, 1)) if most else math.inf)
            return None
        self._most_gpus.pop(name, None)
        self._timers.set(name, end)
        since = known.since if known and now < known.until else math.floor(now) + 1
        return SpentBudget(name, str(budget), since if stored is None else stored, end)

    def _gpus(self, name: str) -> float:
        """Holds count, since their pods are bound without a further charge."""
        return self._quota.used(name).get(GPU, 0) / GPU_PARTS
