"""The `packing` plugin: a strategy ranks GPU nodes, and pods that need no GPU avoid them."""

from typing import Literal

import numpy as np

from muster.framework import (
    Arguments,
    Depends,
    Framework,
    NodeRow,
    Nodes,
    Options,
    Plugin,
    Pod,
    Scope,
    Scores,
    parse_arguments,
)
from muster.model.gpus import GPU
from muster.model.resources import CPU, MEMORY
from muster_plugins.packing.capacity import gpu_count, request_of
from muster_plugins.packing.keep_usable import KeepUsable
from muster_plugins.packing.strategies import BestFit, Spread, Strategy

# Scores stay within 0 to 100, below what a pod's own preferences earn.
_FULL_SCORE = 100.0

_STRATEGIES: dict[str, type[Strategy]] = {
    "keep-usable": KeepUsable,
    "spread": Spread,
    "best-fit": BestFit,
}


class _Options(Options, frozen=True):
    strategy: Literal["keep-usable", "spread", "best-fit"] = "keep-usable"


class Packing(Plugin):
    by_template = True

    def __init__(self, arguments: Arguments) -> None:
        self._strategy = _STRATEGIES[parse_arguments(arguments, _Options).strategy]()

    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_batch_node_order_fn(self._node_scores, self._depends)
        framework.add_card_order_fn(self._card_scores)

    def on_cycle_start(self, framework: Framework) -> None:
        self._strategy.learn(framework.context)

    def _depends(self, pod: Pod) -> Depends:
        request, strategy = request_of(pod.shape.requests), self._strategy
        key = request if strategy.reads_request else request.wants_gpu
        return Depends(Scope.ROOM, key, epoch=strategy.epoch)

    def _node_scores(self, pod: Pod, nodes: Nodes) -> Scores:
        request = request_of(pod.shape.requests)
        if request.wants_gpu:
            return _FULL_SCORE * self._strategy.rate_nodes(request, nodes)
        # The CPU that this pod takes could strand GPUs, so nodes that have none get the upper half
        # of the range. Among those, pods spread as they would under kube-scheduler.
        ratings = 1 + (_share_free(nodes, CPU) + _share_free(nodes, MEMORY)) / 2
        if (with_gpus := nodes.measure(gpu_count) > 0).any():
            gpu_nodes = Nodes(nodes.snapshot, nodes.rows[with_gpus])
            ratings[with_gpus] = self._strategy.rate_nodes(request, gpu_nodes)
        return _FULL_SCORE / 2 * ratings

    def _card_scores(self, pod: Pod, row: NodeRow, gpus: list[GPU]) -> Scores:
        return _FULL_SCORE * self._strategy.rate_cards(request_of(pod.shape.requests), row, gpus)


def _share_free(nodes: Nodes, resource: str) -> Scores:
    return np.maximum(nodes.free(resource), 0) / np.maximum(nodes.allocatable(resource), 1)
