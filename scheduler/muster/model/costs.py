"""What a node offers, and what a pod on it costs, in the units of quota."""

from collections.abc import Sequence
from functools import lru_cache

from muster.model.constraints import Shape
from muster.model.gpus import takes_cards
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.queues import GPU_MEMORY, GPU_PARTS, as_counted, counts_product, quota_cost
from muster.model.resources import CLAIMED_GPU, GPU, Resources, is_claimed, total


def capacity_of(node: Node) -> Resources:
    cards = len(node.cards.gpus) if node.cards else node.allocatable.get(GPU, 0)
    plain = {k: v for k, v in node.allocatable.items() if not (takes_cards(k) or is_claimed(k))}
    claimed = dict(node.devices.own) if node.devices else {}
    parts = cards * GPU_PARTS + claimed.get(CLAIMED_GPU, 0)
    memory = sum(node.card_sizes) if node.cards else parts * sum(node.card_sizes) // GPU_PARTS
    return {**as_counted(plain | claimed), GPU: parts, GPU_MEMORY: memory}


def cost_on(pod: Pod, node: Node, models: Sequence[str] = ()) -> Resources:
    """The cost has each of `models` that the node's GPUs are of."""
    sizes: Sequence[int] = node.card_sizes
    if pod.cards and node.cards:
        sizes = [gpu.memory_gb for each in pod.cards if (gpu := node.cards.card(each))] or sizes
    card_gb = sum(sizes) / len(sizes) if sizes else None
    of_node = [each for each in models if counts_product(each, node.product)]
    if not (pod.devices and (gpus := [gpu for grant in pod.devices for gpu in grant.gpus])):
        return with_models(shape_cost(pod.shape, card_gb), of_node)
    # Each claimed GPU has its own model and memory, whatever else its node has.
    others = {name: amount for name, amount in pod.requests.items() if name != CLAIMED_GPU}
    costs = [with_models(quota_cost(others, card_gb), of_node)]
    for product, parts, _ in gpus:
        costs.append(with_models({GPU: parts}, [m for m in models if counts_product(m, product)]))
    if memory := round(sum(gpu.memory_gb for gpu in gpus)):
        costs.append({GPU_MEMORY: memory})
    return total(costs)


def gpus_by_model(pod: Pod, node: Node | None, parts: int) -> list[tuple[str, int]]:
    """Splits the GPUs in a pod's cost. A model is "" where it is unknown."""
    claimed = [(gpu.product, gpu.parts) for grant in pod.devices for gpu in grant.gpus]
    product = node.product if node else ""
    if not product and node and node.cards and pod.cards:
        product = card.model if (card := node.cards.card(pod.cards[0])) else ""
    shares = [*claimed, (product, parts - sum(each for _, each in claimed))]
    return [(name, each) for name, each in shares if each > 0]


@lru_cache(maxsize=4096)
def shape_cost(shape: Shape, card_gb: float | None) -> Resources:
    return quota_cost(dict(shape.requests), card_gb)


def with_models(cost: Resources, models: Sequence[str]) -> Resources:
    """A cost whose GPUs count toward these models too."""
    return {**cost, **dict.fromkeys(models, cost[GPU])} if models and GPU in cost else cost
