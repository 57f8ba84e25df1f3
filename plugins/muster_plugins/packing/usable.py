"""How much of a node's free GPU a mix of pods could use.

For one kind of pod it is the mean of two counts, which are both zero unless one such pod fits:

- the pods that the GPUs alone would hold, with a fraction for what is over on a card that takes
  at least one slice. This follows the fragmentation measure of Weng et al. (USENIX ATC 2023);
- the pods that really fit, CPU and memory included.

The first is too hopeful and the second forgets that kinds complement each other. Counting in pods
rather than in GPUs gives small kinds their due, for they are what fills the last gaps.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct

from muster.framework import Mask, NodeRow, Scores
from muster_plugins.packing.mix import Mix, Reach
from muster_plugins.packing.room import Room

# For each distinct reach in a mix, a byte that says whether it includes the node.
Access: TypeAlias = bytes


class Site(NamedTuple):
    """All that sets one node apart from another, for a given mix."""

    room: Room
    access: Access


class Survey(Struct, frozen=True, cache_hash=True):
    """A function from a row to its site. Equal surveys share the framework's cached results."""

    reaches: tuple[Reach, ...]

    def __call__(self, row: NodeRow) -> Site:
        return Site(Room.of(row), bytes([reach.includes(row) for reach in self.reaches]))


class Gauge:
    """Measures sites in bulk. In its arrays, sites run down and kinds run across."""

    def __init__(self, mix: Mix) -> None:
        reaches = tuple(dict.fromkeys(kind.reach for kind in mix))
        self.survey = Survey(reaches)
        self._reach_of_kind = np.array([reaches.index(kind.reach) for kind in mix], np.intp)
        self._shares = np.array(list(mix.values()))
        needs = [kind.need for kind in mix]
        self._cpu = np.array([need.cpu for need in needs], np.float64)
        self._memory = np.array([need.memory for need in needs], np.float64)
        # Infinite where a kind asks for the other form of GPU, so that none of it fits.
        self._whole_gpus = np.array([need.whole_gpus or np.inf for need in needs], np.float64)
        sizes = np.array([need.slice_gb or np.inf for need in needs], np.float64)
        self._sizes, self._size_of_kind = np.unique(sizes, return_inverse=True)

    def usable(self, sites: Sequence[Site]) -> Scores:
        """In pods, averaged over the mix."""
        rooms = [site.room for site in sites]
        cpu, memory, idle_gpus = np.array([room[:3] for room in rooms], np.float64).T[..., None]
        whole = np.floor(idle_gpus / self._whole_gpus)
        slices, slices_with_rest = self._slices(rooms)
        # A kind that asks for none of a resource gets inf or nan from it, which fmin passes over.
        with np.errstate(divide="ignore", invalid="ignore"):
            hosted = np.floor(np.fmin(cpu / self._cpu, memory / self._memory))
        fitting = np.fmin(whole + slices, hosted)
        counted = self._allowed(sites) & (fitting > 0)
        pods = (whole + slices_with_rest + fitting) / 2
        usable: Scores = (pods * counted * self._shares).sum(axis=1)
        return usable

    def _slices(self, rooms: list[Room]) -> tuple[Scores, Scores]:
        """How many slices the cards would hold, without and with the fractions left over."""
        # Each room's run of cards opens with an empty one, as `reduceat` cannot sum an empty run.
        free_gb: list[int] = []
        starts = []
        for room in rooms:
            starts.append(len(free_gb))
            free_gb += [0, *[card.free_gb for card in room.cards]]
        held = np.array(free_gb, np.float64)[:, None] / self._sizes
        held *= held >= 1
        slices, with_rest = np.add.reduceat(np.floor(held), starts), np.add.reduceat(held, starts)
        return slices[:, self._size_of_kind], with_rest[:, self._size_of_kind]

    def _allowed(self, sites: Sequence[Site]) -> Mask:
        access = np.frombuffer(b"".join([site.access for site in sites]), np.bool_)
        return access.reshape(len(sites), len(self.survey.reaches))[:, self._reach_of_kind]
