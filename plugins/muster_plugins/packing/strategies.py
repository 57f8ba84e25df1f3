"""The interface of a packing strategy, and the `spread` and `best-fit` strategies."""

from abc import ABC, abstractmethod

import numpy as np

from muster.framework import NodeRow, Nodes, SchedulingContext, Scores
from muster.model.gpus import GPU
from muster_plugins.packing.capacity import Card, FreeCapacity, Request, gpu_count

# Best-fit, as Weng et al. define it, weighs 128 cores the same as 8 GPUs.
_BEST_FIT_MILLICORES = 128_000
_BEST_FIT_GPUS = 8


class Strategy(ABC):
    """Rates nodes and cards from 0 to 1, where higher is better."""

    reads_request = False  # If not, all pods share one rating of the nodes.
    epoch = 0  # Changes when what the strategy has learnt makes earlier ratings stale.

    def learn(self, context: SchedulingContext) -> None:  # noqa: B027
        """Called as each cycle starts."""

    @abstractmethod
    def rate_nodes(self, request: Request, nodes: Nodes) -> Scores: ...

    @abstractmethod
    def rate_cards(self, request: Request, row: NodeRow, gpus: list[GPU]) -> Scores: ...


class Spread(Strategy):
    """The node, and then the card, with the largest share of its GPU free."""

    def rate_nodes(self, request: Request, nodes: Nodes) -> Scores:
        return np.array([FreeCapacity.of(row).gpus / max(gpu_count(row), 1) for row in nodes])

    def rate_cards(self, request: Request, row: NodeRow, gpus: list[GPU]) -> Scores:
        return np.array([Card.of(gpu).share_free for gpu in gpus])


class BestFit(Strategy):
    """The node with the least CPU and GPU left, and then the card with the least memory."""

    def rate_nodes(self, request: Request, nodes: Nodes) -> Scores:
        capacities = map(FreeCapacity.of, nodes)
        left = [free.cpu / _BEST_FIT_MILLICORES + free.gpus / _BEST_FIT_GPUS for free in capacities]
        return lower_is_better(left)

    def rate_cards(self, request: Request, row: NodeRow, gpus: list[GPU]) -> Scores:
        return lower_is_better([gpu.available_gb for gpu in gpus])


def lower_is_better(costs: list[float]) -> Scores:
    return np.array([1 / (1 + cost) for cost in costs])
