"""Who has each GPU of one node. Every card is split into bound, held, free and unavailable."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from muster.framework import NodeRow
from muster.model.devices import ClaimableCard, DeviceUse
from muster.model.gpus import GPU, SlicedNode
from muster.model.pods import Pod
from muster.model.profiles import memory_of, requested_profiles
from muster.model.resources import CPU
from muster.model.resources import GPU as WHOLE_CARD


class Part(Struct, frozen=True, array_like=True, gc=False):
    share: float  # Of one card.
    queue: str  # Empty for another scheduler's pod.
    namespace: str
    held: bool  # For pods that are not bound yet.


class Cards(Struct, frozen=True, array_like=True, gc=False):
    """Cards that are all alike. What is neither in a part nor free is unavailable."""

    count: int
    free: float
    parts: tuple[Part, ...] = ()


class NodeUse(Struct, frozen=True, array_like=True, gc=False):
    name: str
    cards: tuple[Cards, ...]
    cpu: Cards | None  # What a node with no GPU is drawn by.
    outage: str = ""  # Why nothing on it is free.
    window_at: float | None = None  # When its next maintenance window begins.


class Tally(Struct, gc=False):
    """In GPUs. A slice counts as its share of its card's memory."""

    allocated: float = 0
    held: float = 0
    free: float = 0
    unavailable: float = 0
    free_in_used_nodes: int = 0  # Whole cards, which a pod that wants a whole node cannot get.
    free_in_used_cards: float = 0
    most_free_on_a_node: int = 0

    def add(self, node: NodeUse) -> None:
        whole, in_use = 0, False
        for cards in node.cards:
            rest = 1 - cards.free
            for part in cards.parts:
                in_use, rest = True, rest - part.share
                if part.held:
                    self.held += cards.count * part.share
                else:
                    self.allocated += cards.count * part.share
            self.free += cards.count * cards.free
            self.unavailable += cards.count * max(round(rest, 9), 0)
            if cards.parts:
                self.free_in_used_cards += cards.count * cards.free
            elif cards.free:
                whole += cards.count
        self.free_in_used_nodes += whole * in_use
        self.most_free_on_a_node = max(self.most_free_on_a_node, whole)


def use_of(row: NodeRow, claimable: Iterable[ClaimableCard], now: float) -> NodeUse:
    node = row.node
    window_at = node.windows[0].start if node.windows else None
    outage = node.outage(now)
    # A reserved card may still have other pods on it, and those come first.
    pods = sorted(row.pods, key=lambda pod: not pod.node)
    cards = tuple(_sliced(row, row.cards, pods) if row.cards else _counted(row, pods))
    cards += tuple(Cards(1, card.free, tuple(map(_claimed, card.uses))) for card in claimable)
    cpu = None
    if not cards:
        capacity = node.allocatable.get(CPU) or 1
        parts = _parts((pod, pod.requests.get(CPU, 0) / capacity) for pod in pods)
        cpu = Cards(1, 0 if outage else max(row.free(CPU), 0) / capacity, parts)
    if outage:
        cards = tuple(Cards(each.count, 0, each.parts) for each in cards)
    return NodeUse(node.name, cards, cpu, outage, window_at)


def is_card(resource: str) -> bool:
    """Whether a resource counts some vendor's whole GPUs."""
    return resource.endswith("/gpu")


def _counted(row: NodeRow, pods: list[Pod]) -> Iterator[Cards]:
    """The kubelet picks the cards here, so only their number is known."""
    for resource in filter(is_card, row.node.allocatable):
        left = row.node.allocatable[resource]
        counts: dict[Part, int] = defaultdict(int)
        for pod in pods:
            if count := min(pod.requests.get(resource, 0), left):
                counts[Part(1, pod.queue, pod.namespace, not pod.node)] += count
                left -= count
        yield from (Cards(count, 0, (part,)) for part, count in counts.items())
        if left:
            yield Cards(left, 1)


def _sliced(row: NodeRow, node: SlicedNode, pods: list[Pod]) -> Iterator[Cards]:
    open_to_slices, open_to_whole = node.has_free_capacity, not node.unlocated_slices
    # Whole cards that pods hold with no word of which. Any idle card stands for one.
    unlocated = (
        pod for pod in pods if not pod.cards for _ in range(pod.requests.get(WHOLE_CARD, 0))
    )
    for gpu in node.gpus:
        tenants = sorted(row.pods_on(gpu), key=lambda pod: not pod.node)
        if not tenants and (gpu.idle or gpu.closed) and (stranger := next(unlocated, None)):
            tenants = [stranger]
        parts = _parts((pod, _share(pod, gpu)) for pod in tenants)
        if not parts:
            yield Cards(1, int(gpu.idle and open_to_whole))
        else:
            room = open_to_slices and gpu.available_gb
            yield Cards(1, room and room / gpu.memory_gb, parts)


def _claimed(use: DeviceUse) -> Part:
    """A claim that none of the node's pods has is in no queue, like another scheduler's pod."""
    pod = use.pods[0] if use.pods else None
    namespace = pod.namespace if pod else use.claim.partition("/")[0]
    return Part(use.share, pod.queue if pod else "", namespace, bool(pod and not pod.node))


def _share(pod: Pod, gpu: GPU) -> float:
    slices = memory_of(requested_profiles(pod.requests))
    return slices / max(gpu.memory_gb, slices) if slices else 1


def _parts(shares: Iterable[tuple[Pod, float]]) -> tuple[Part, ...]:
    """One for each team, and together no more than the whole."""
    left = 1.0
    sums: dict[tuple[str, str, bool], float] = defaultdict(float)
    for pod, share in shares:
        if taken := min(share, left):
            sums[pod.queue, pod.namespace, not pod.node] += taken
            left -= taken
    return tuple(Part(share, *team) for team, share in sums.items())
