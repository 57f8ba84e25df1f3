"""Choosing the nodes for a gang as a whole, before any member is placed."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct

from muster.framework.columns import Counts, Mask
from muster.framework.snapshot import Nodes


class Subset(Struct, frozen=True, eq=False):
    nodes: Mask  # The quorum must go on these,
    allowed: Mask  # and further members may spill over to these.
    rank: int = 0  # Among neighbours of equal rank, an eviction takes the cheapest to clear.
    rule: str = ""  # For messages: the kind of thing that `allowed` is, such as "rack",
    name: str = ""  # and which one it is.


class Room:
    """How many of a gang's members could go where, by resources, worked out when first read."""

    def __init__(
        self,
        nodes: Nodes,
        count_room: Callable[[], Sequence[tuple[Counts, int]]],
        usable: Mask | None = None,
    ) -> None:
        """`count_room` gives, for each pod set, how many members fit each node, and exist."""
        self.nodes = nodes
        self._count_room = count_room
        self._usable = usable

    def within(self, usable: Mask) -> "Room":
        return Room(self.nodes, lambda: self._kinds, usable)

    def members(self, codes: Counts) -> Counts:
        """For each group of nodes, by its code, the most members that it could take."""
        sums = (np.minimum(np.bincount(codes, fits), count) for fits, count in self._kinds)
        return sum(sums, np.zeros(codes.max(initial=-1) + 1)).astype(np.int64)

    @property
    def scarcest(self) -> tuple[Counts, int]:
        """Of the members with the fewest places to spare: how many fit each node, and exist."""
        nobody = np.zeros(len(self.nodes), np.int64), 0
        return min(self._kinds, key=lambda kind: kind[0].sum() / kind[1], default=nobody)

    @cached_property
    def _kinds(self) -> Sequence[tuple[Counts, int]]:
        usable = True if self._usable is None else self._usable
        return [(fits * usable, count) for fits, count in self._count_room()]
