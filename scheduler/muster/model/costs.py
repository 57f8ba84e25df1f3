"""What a node offers, and what a pod on it costs, in the units of quota."""

from collections.abc import Sequence
from functools import lru_cache

from muster.model.constraints import Shape
from muster.model.gpus import takes_cards
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.queues import GPU_MEMORY, GPU_PARTS, counts_product, quota_cost
from muster.model.resources import GPU, Resources


def capacity_of(node: Node) -> Resources:
    cards = len(node.cards.gpus) if node.cards else node.allocatable.get(GPU, 0)
    plain = {name: amount for name, amount in node.allocatable.items() if not takes_cards(name)}
    memory = sum(node.card_sizes) if node.cards else cards * sum(node.card_sizes)
    return plain | {GPU: cards * GPU_PARTS, GPU_MEMORY: memory}


def cost_on(pod: Pod, node: Node, models: Sequence[str] = ()) -> Resources:
    """The cost has each of `models` that the node's GPUs are of."""
    sizes: Sequence[int] = node.card_sizes
    if pod.cards and node.cards:
        sizes = [gpu.memory_gb for each in pod.cards if (gpu := node.cards.card(each))] or sizes
    cost = shape_cost(pod.shape, sum(sizes) / len(sizes) if sizes else None)
    return with_models(cost, [each for each in models if counts_product(each, node.product)])


@lru_cache(maxsize=4096)
def shape_cost(shape: Shape, card_gb: float | None) -> Resources:
    return quota_cost(dict(shape.requests), card_gb)


def with_models(cost: Resources, models: Sequence[str]) -> Resources:
    """A cost whose GPUs count toward these models too."""
    return {**cost, **dict.fromkeys(models, cost[GPU])} if models and GPU in cost else cost
