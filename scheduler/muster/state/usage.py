"""What pods cost in quota, which for GPUs depends on the cards that they get."""

from collections import Counter

from muster.model.gpus import takes_cards
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.profiles import memory_of, requested_profiles
from muster.model.queues import GPU_MEMORY, GPU_PARTS, quota_cost
from muster.model.resources import GPU, Resources, largest


def cost_on(pod: Pod, node: Node | None) -> Resources:
    if node is None or not any(map(takes_cards, pod.requests)):
        return quota_cost(pod.requests, None)
    named = [gpu.memory_gb for each in pod.cards if node.cards and (gpu := node.cards.card(each))]
    sizes = named or node.card_sizes
    return quota_cost(pod.requests, sum(sizes) / len(sizes) if sizes else None)


def capacity_of(node: Node) -> Resources:
    cards = len(node.cards.gpus) if node.cards else node.allocatable.get(GPU, 0)
    plain = {name: amount for name, amount in node.allocatable.items() if not takes_cards(name)}
    memory = sum(node.card_sizes) if node.cards else cards * sum(node.card_sizes)
    return plain | {GPU: cards * GPU_PARTS, GPU_MEMORY: memory}


class CardSizes:
    """The sizes of card in the cluster, which bound what a pod that has no place yet may cost."""

    def __init__(self) -> None:
        self._sliced: Counter[int] = Counter()
        self._all: Counter[int] = Counter()

    def count(self, node: Node, sign: int) -> None:
        sizes = set(node.card_sizes or ([0] if node.allocatable.get(GPU) else []))
        for tally in (self._all, self._sliced) if node.cards else (self._all,):
            tally.update(dict.fromkeys(sizes, sign))
            tally += Counter()  # Drops the sizes that are gone.

    def least(self, requests: Resources) -> Resources:
        if GPU in requests:
            return quota_cost(requests, min(self._all, default=None))
        return quota_cost(requests, max(self._sliced, default=None))

    def most(self, requests: Resources) -> Resources:
        if GPU in requests:
            return quota_cost(requests, max(self._all, default=None))
        memory = memory_of(requested_profiles(requests))
        smallest = min((size for size in self._sliced if size >= memory), default=None)
        return largest([quota_cost(requests, smallest), self.least(requests)])
