"""What pods cost in quota, which for GPUs depends on the cards that they get."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from muster.model.constraints import Shape
from muster.model.gpus import takes_cards
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.profiles import memory_of, requested_profiles
from muster.model.queues import GPU_MEMORY, GPU_PARTS, quota_cost
from muster.model.resources import GPU, Resources, largest, times, total


def capacity_of(node: Node) -> Resources:
    cards = len(node.cards.gpus) if node.cards else node.allocatable.get(GPU, 0)
    plain = {name: amount for name, amount in node.allocatable.items() if not takes_cards(name)}
    memory = sum(node.card_sizes) if node.cards else cards * sum(node.card_sizes)
    return plain | {GPU: cards * GPU_PARTS, GPU_MEMORY: memory}


class Costs:
    """Knows the sizes of card in the cluster, which bound the cost of a pod that has no node."""

    def __init__(self) -> None:
        self._sliced: Counter[int] = Counter()
        self._all: Counter[int] = Counter()

    @property
    def card_sizes(self) -> tuple[frozenset[int], frozenset[int]]:
        """All that the least and the most costs depend on."""
        return frozenset(self._sliced), frozenset(self._all)

    def count(self, node: Node, sign: int) -> None:
        sizes = set(node.card_sizes or ([0] if node.allocatable.get(GPU) else []))
        for tally in (self._all, self._sliced) if node.cards else (self._all,):
            tally.update(dict.fromkeys(sizes, sign))
            tally += Counter()  # Drops the sizes that are gone.

    def on(self, pod: Pod, node: Node | None) -> Resources:
        if node is None:  # A missing node may come back, so its pods must not count for nothing.
            return self.most(pod.requests)
        sizes: Sequence[int] = node.card_sizes
        if pod.cards and node.cards:
            sizes = [gpu.memory_gb for each in pod.cards if (gpu := node.cards.card(each))] or sizes
        return _cost(pod.shape, sum(sizes) / len(sizes) if sizes else None)

    def least(self, requests: Resources) -> Resources:
        return quota_cost(requests, self._cheapest(requests))

    def least_for(self, pods: Sequence[Pod]) -> Resources:
        if pods and all(pod.shape is pods[0].shape for pod in pods):
            return times(_cost(pods[0].shape, self._cheapest(pods[0].requests)), len(pods))
        return total(self.least(pod.requests) for pod in pods)

    def most(self, requests: Resources) -> Resources:
        if GPU in requests:
            return quota_cost(requests, max(self._all, default=None))
        memory = memory_of(requested_profiles(requests))
        smallest = min((size for size in self._sliced if size >= memory), default=None)
        return largest([quota_cost(requests, smallest), self.least(requests)])

    def _cheapest(self, requests: Resources) -> int | None:
        return min(self._all, default=None) if GPU in requests else max(self._sliced, default=None)


@lru_cache(maxsize=4096)
def _cost(shape: Shape, card_gb: float | None) -> Resources:
    return quota_cost(dict(shape.requests), card_gb)
