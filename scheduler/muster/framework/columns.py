"""The one caching mechanism: arrays with a value per node, refreshed only where rows changed.

Each version of a row has a stamp that is never reused, and an array of stamps is never changed
in place. So a column can follow the ledger, a draft, or a step back in a search, by comparing
the stamps it was computed for with those of whoever asks.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask: TypeAlias = NDArray[np.bool_]
Scores: TypeAlias = NDArray[np.float64]
Counts: TypeAlias = NDArray[np.int64]
Rows: TypeAlias = NDArray[np.intp]
Stamps: TypeAlias = NDArray[np.int64]

T = TypeVar("T")


class Breakdown:
    """What lies behind each node's score for one pod. It is only for traces to read."""

    __slots__ = ("passed", "scores", "stamps")

    def __init__(self, stamps: Stamps, scorers: int, old: "Breakdown | None" = None) -> None:
        self.stamps = stamps
        self.passed = np.zeros(len(stamps), np.int16)  # How many predicates, until one refused.
        self.scores = np.zeros((scorers, len(stamps)))  # By scorer, where all were passed.
        if old:
            self.copy(old, slice(min(len(stamps), len(old.passed))))

    def copy(self, other: "Breakdown", rows: Rows | slice) -> None:
        self.passed[rows], self.scores[:, rows] = other.passed[rows], other.scores[:, rows]


class Column:
    __slots__ = ("_stamps", "_values", "_version", "breakdown")

    def __init__(self) -> None:
        self.breakdown: Breakdown | None = None  # Of a column of sums, and written with them.
        self._stamps: Stamps | None = None
        self._values: NDArray[Any] = np.empty(0)
        self._version: Hashable = None

    def read(
        self,
        stamps: Stamps,
        compute: Callable[[Rows], NDArray[Any]],
        version: Hashable = None,
        widen: Callable[[Rows], Rows] | None = None,
    ) -> NDArray[Any]:
        """The values for these stamps, valid until the next read.

        A new `version` makes every row stale. `widen` adds the rows that stale ones affect.
        """
        known, self._stamps = self._stamps, None  # If `compute` raises, nothing is trusted.
        if known is None or version != self._version:
            self._values = compute(np.arange(len(stamps)))
            self._version = version
        elif known is not stamps:
            if len(known) != len(stamps):
                self._values = np.resize(self._values, len(stamps))
                kept = known[: len(stamps)]
                known = np.pad(kept, (0, len(stamps) - len(kept)), constant_values=-1)
            stale = (known != stamps).nonzero()[0]
            if stale.size:
                stale = widen(stale) if widen else stale
                self._values[stale] = compute(stale)
        self._stamps = stamps
        return self._values


class Recent(Generic[T]):
    """The most recently used few of something that is made on demand."""

    def __init__(self, make: Callable[[], T], limit: int) -> None:
        self._make = make
        self._limit = limit
        self._items: OrderedDict[Hashable, T] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._items

    def __getitem__(self, key: Hashable) -> T:
        item = self._items.get(key)
        if item is None:
            item = self._items[key] = self._make()
            if len(self._items) > self._limit:
                self._items.popitem(last=False)
        else:
            self._items.move_to_end(key)
        return item
