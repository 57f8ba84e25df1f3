"""How many pods of a mix a node's free GPU could take.

For one type of pod, the estimate is the mean of two counts. Both are zero unless one such pod fits:

- the pods that the GPUs alone would hold, after the fragmentation measure of Weng et al. (USENIX
  ATC 2023);
- the pods that really fit, CPU and memory included.

The first count is too hopeful, and the second forgets that types complement each other.

A type's weight is the square root of its share of the pods, times that of how many of its pods one
card holds. That favours the rare and the small types, which are the ones that fill the last gaps.

Only whole pods count. Credit for the memory left over on a card would be lost with the card's last
slice, so that filling a card would always cost more than starting on an empty one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from muster.framework import Mask, NodeRow, Scores
from muster_plugins.packing.capacity import FreeCapacity
from muster_plugins.packing.mix import Mix, NodeFilter


class NodeState(NamedTuple):
    """All that sets one node apart from another, for a given mix."""

    free: FreeCapacity
    passes: bytes  # For each distinct node filter of the mix, whether it includes the node.


class StateReader(Struct, frozen=True, cache_hash=True):
    """A function from a row to its state. Equal readers share the framework's cached results."""

    filters: tuple[NodeFilter, ...]

    def __call__(self, row: NodeRow) -> NodeState:
        return NodeState(FreeCapacity.of(row), bytes([each.includes(row) for each in self.filters]))


class Estimator:
    """Estimates many node states at once. Arrays have a row per state and a column per pod type."""

    def __init__(self, mix: Mix) -> None:
        filters = tuple(dict.fromkeys(pod_type.nodes for pod_type in mix))
        self.state_of = StateReader(filters)
        self._filter_of_type = np.array([filters.index(each.nodes) for each in mix], np.intp)
        self._shares = np.array(list(mix.values()))
        requests = [pod_type.request for pod_type in mix]
        self._cpu = np.array([each.cpu for each in requests], np.float64)
        self._memory = np.array([each.memory for each in requests], np.float64)
        # Infinite where a type asks for the other form of GPU, so that none of it fits.
        self._whole_gpus = np.array([each.whole_gpus or np.inf for each in requests], np.float64)
        self._slice_gb = np.array([each.slice_gb or np.inf for each in requests], np.float64)
        self._sizes, self._size_of_type = np.unique(self._slice_gb, return_inverse=True)

    def usable(self, states: Sequence[NodeState]) -> Scores:
        """In pods, as a weighted sum over the mix."""
        free = [state.free for state in states]
        cpu, memory, idle_gpus = np.array([each[:3] for each in free], np.float64).T[..., None]
        by_gpu = np.floor(idle_gpus / self._whole_gpus) + self._slices(free)
        # A type that asks for none of a resource gets inf or nan from it, which fmin passes over.
        with np.errstate(divide="ignore", invalid="ignore"):
            by_host = np.floor(np.fmin(cpu / self._cpu, memory / self._memory))
        fitting = np.fmin(by_gpu, by_host)
        counted = self._allowed(states) & (fitting > 0)
        card_gb = np.array([[each.cards[-1].memory_gb if each.cards else 0] for each in free])
        weights = np.sqrt(self._shares * (1 / self._whole_gpus + card_gb / self._slice_gb))
        usable: Scores = ((by_gpu + fitting) / 2 * counted * weights).sum(axis=1)
        return usable

    def _slices(self, free: list[FreeCapacity]) -> Scores:
        """How many slices of each type the cards would hold."""
        # Each node's run of cards opens with an empty one, as `reduceat` cannot sum an empty run.
        free_gb: list[int] = []
        starts = []
        for each in free:
            starts.append(len(free_gb))
            free_gb += [0, *[card.free_gb for card in each.cards]]
        per_card = np.floor(np.array(free_gb, np.float64)[:, None] / self._sizes)
        return np.add.reduceat(per_card, starts)[:, self._size_of_type]

    def _allowed(self, states: Sequence[NodeState]) -> Mask:
        passes = np.frombuffer(b"".join([state.passes for state in states]), np.bool_)
        return passes.reshape(len(states), len(self.state_of.filters))[:, self._filter_of_type]
