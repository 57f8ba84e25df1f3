"""Finds the pods that have some key, such as a label, without a look at every pod.

An index follows the stamps of whoever asks, as a column does: a row is indexed again when its stamp
has changed.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Set
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from muster.framework.columns import Column, Counts, Mask, Rows, Stamps
from muster.framework.holds import HoldKind
from muster.model.pods import Pod

if TYPE_CHECKING:
    from muster.framework.rows import NodeRow

# The keys of a pod, which may only be held for, each as a topic and a value.
KeysFn: TypeAlias = Callable[[Pod, HoldKind | None], Iterable[tuple[Hashable, Hashable]]]
_Occupant: TypeAlias = tuple[Pod, HoldKind | None]

_PER_ROW = 2**32  # A pod's number is its row times this, plus its position in the row.


class PodIndex:
    def __init__(self, keys_of: KeysFn) -> None:
        self._keys_of = keys_of
        self._column = Column()
        self._occupants: list[list[_Occupant]] = []
        self._topics: dict[Hashable, dict[Hashable, set[int]]] = {}

    def __getitem__(self, topic: Hashable) -> Mapping[Any, Set[int]]:
        """The numbers of the pods that have each value."""
        return self._topics.get(topic, {})

    def per_row(self, numbers: Collection[int]) -> Counts:
        rows = np.fromiter(numbers, np.int64, len(numbers)) // _PER_ROW
        return np.bincount(rows, minlength=len(self._occupants))

    def follow(self, stamps: Stamps, row: Callable[[int], "NodeRow"]) -> None:
        while len(self._occupants) > len(stamps):
            self._put(len(self._occupants) - 1, [])
            self._occupants.pop()
        self._occupants += ([] for _ in range(len(self._occupants), len(stamps)))
        self._column.read(stamps, partial(self._refresh, row))

    def _refresh(self, row_at: Callable[[int], "NodeRow"], rows: Rows) -> Mask:
        for at in rows.tolist():
            row = row_at(at)
            held = ((hold.pod, hold.kind) for hold in row.holds.values())
            self._put(at, [*((pod, None) for pod in row.assigned), *held])
        return np.ones(len(rows), np.bool_)

    def _put(self, at: int, new: list[_Occupant]) -> None:
        old, kept, topics = self._occupants[at], 0, self._topics
        for (was, old_kind), (pod, kind) in zip(old, new, strict=False):
            if was is not pod or old_kind is not kind:
                break
            kept += 1
        for number, occupant in enumerate(old[kept:], at * _PER_ROW + kept):
            for topic, value in set(self._keys_of(*occupant)):
                values = topics[topic]
                values[value].remove(number)
                if not values[value]:
                    del values[value]
                    if not values:
                        del topics[topic]
        for number, occupant in enumerate(new[kept:], at * _PER_ROW + kept):
            for topic, value in self._keys_of(*occupant):
                topics.setdefault(topic, {}).setdefault(value, set()).add(number)
        self._occupants[at] = new
