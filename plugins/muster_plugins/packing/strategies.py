"""What a strategy is, and the two that learn nothing."""

from abc import ABC, abstractmethod

import numpy as np

from muster.framework import NodeRow, Nodes, SchedulingContext, Scores
from muster.model.gpus import GPU
from muster_plugins.packing.room import Card, Need, Room, gpu_count

# Best-fit, as Weng et al. define it, weighs 128 cores the same as 8 GPUs.
_BEST_FIT_MILLICORES = 128_000
_BEST_FIT_GPUS = 8


class Strategy(ABC):
    """Rates nodes and cards from 0 to 1, where higher is better."""

    reads_need = False  # If not, all pods share one rating of the nodes.
    epoch = 0  # Changes when what it has learnt makes earlier ratings stale.

    def learn(self, context: SchedulingContext) -> None:  # noqa: B027
        """Called as each cycle starts."""

    @abstractmethod
    def rate_nodes(self, need: Need, nodes: Nodes) -> Scores: ...

    @abstractmethod
    def rate_cards(self, need: Need, row: NodeRow, gpus: list[GPU]) -> Scores: ...


class Spread(Strategy):
    """The node, and then the card, with the largest share of its GPU free."""

    def rate_nodes(self, need: Need, nodes: Nodes) -> Scores:
        return np.array([Room.of(row).gpus / max(gpu_count(row), 1) for row in nodes])

    def rate_cards(self, need: Need, row: NodeRow, gpus: list[GPU]) -> Scores:
        return np.array([Card.of(gpu).share_free for gpu in gpus])


class BestFit(Strategy):
    """The node with the least CPU and GPU left, and then the card with the least memory."""

    def rate_nodes(self, need: Need, nodes: Nodes) -> Scores:
        rooms = map(Room.of, nodes)
        left = [room.cpu / _BEST_FIT_MILLICORES + room.gpus / _BEST_FIT_GPUS for room in rooms]
        return lower_is_better(left)

    def rate_cards(self, need: Need, row: NodeRow, gpus: list[GPU]) -> Scores:
        return lower_is_better([gpu.available_gb for gpu in gpus])


def lower_is_better(costs: list[float]) -> Scores:
    return np.array([1 / (1 + cost) for cost in costs])
