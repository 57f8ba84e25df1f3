"""Fill GPU nodes one at a time, and keep pods that need no GPU off them."""

import numpy as np

from muster.framework import Depends, Framework, NodeRow, Nodes, Plugin, Pod, Scope, Scores
from muster.model.resources import CPU, MEMORY, is_gpu

# Scores stay within 0 to 100, below what a pod's own preferences earn.
_FULL_SCORE = 100.0


class Packing(Plugin):
    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_batch_node_order_fn(
            _scores, lambda pod: Depends(Scope.ROOM, pod.shape.requests)
        )


def _scores(pod: Pod, nodes: Nodes) -> Scores:
    gpus = [name for name in pod.requests if is_gpu(name)]
    if gpus:
        # Best fit: the fewer GPUs a node is left with, the more whole nodes remain for big pods.
        left = nodes.free(gpus[0]) - pod.requests[gpus[0]]
        return _FULL_SCORE / (1.0 + np.maximum(left, 0))
    # The CPU that such a pod takes could strand GPUs, so the fewer idle ones the better. Among
    # equals it spreads, as it would under kube-scheduler.
    idle_gpus = nodes.measure(_idle_gpus)
    headroom = (_share_free(nodes, CPU) + _share_free(nodes, MEMORY)) / 2
    tier = np.where(idle_gpus < 0, 2.0, np.where(idle_gpus == 0, 1.0, 0.0))
    return _FULL_SCORE / 3 * (tier + 0.9 * headroom)


def _idle_gpus(row: NodeRow) -> int:
    """-1 on a node that has no GPUs at all."""
    idle = [max(row.free(name), 0) for name in row.node.allocatable if is_gpu(name)]
    return max(idle, default=-1)


def _share_free(nodes: Nodes, resource: str) -> Scores:
    return np.maximum(nodes.free(resource), 0) / np.maximum(nodes.allocatable(resource), 1)
