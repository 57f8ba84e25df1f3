"""What a pod requests and what a node has free, reduced to small values that can key a cache."""

from functools import lru_cache
from typing import NamedTuple

from muster.framework import NodeRow
from muster.model.gpus import GPU, takes_cards
from muster.model.profiles import extract_profile_name, memory_of, requested_profiles
from muster.model.resources import CLAIMED_GPU, CPU, GPU_PARTS, MEMORY, is_gpu
from muster.model.resources import GPU as WHOLE_CARD


class Request(NamedTuple):
    cpu: int
    memory: int
    slice_gb: int  # All of the pod's slices together, as they sit on one card.
    whole_gpus: int
    gpu_resource: str  # The resource name of the whole GPUs.

    @property
    def wants_gpu(self) -> bool:
        return bool(self.slice_gb or self.whole_gpus)


@lru_cache(maxsize=1024)
def request_of(requests: tuple[tuple[str, int], ...]) -> Request:
    amounts = dict(requests)
    whole = next((name for name in amounts if is_gpu(name) and not extract_profile_name(name)), "")
    slice_gb = memory_of(requested_profiles(amounts))
    cpu, memory = amounts.get(CPU, 0), amounts.get(MEMORY, 0)
    return Request(cpu, memory, slice_gb, _in_cards(whole, amounts.get(whole, 0)), whole)


def _in_cards(resource: str, amount: int) -> int:
    return amount // GPU_PARTS if resource == CLAIMED_GPU else amount


class Card(NamedTuple):
    memory_gb: int
    free_gb: int

    @classmethod
    def of(cls, gpu: GPU) -> "Card":
        return cls(gpu.memory_gb, gpu.available_gb)

    @property
    def idle(self) -> bool:
        return self.free_gb == self.memory_gb

    @property
    def share_free(self) -> float:
        return self.free_gb / self.memory_gb


class FreeCapacity(NamedTuple):
    cpu: int
    memory: int
    idle_gpus: int  # The GPUs that a pod could take whole, on a sliced node or a plain one.
    cards: tuple[Card, ...]  # The cards open to slices. Sorted, so that like nodes are equal.

    @classmethod
    def of(cls, row: NodeRow) -> "FreeCapacity":
        idle = sum([_in_cards(name, max(row.free(name), 0)) for name in whole_gpu_resources(row)])
        cards: tuple[Card, ...] = ()
        if row.cards and row.cards.has_free_capacity:
            cards = tuple(sorted(card for card in map(Card.of, row.cards.gpus) if card.free_gb))
        return cls(max(row.free(CPU), 0), max(row.free(MEMORY), 0), idle, cards)

    @property
    def gpus(self) -> float:
        """All that is free, with a part of a card as a fraction."""
        return self.idle_gpus + sum([card.share_free for card in self.cards if not card.idle])

    def outcomes(self, request: Request) -> list["FreeCapacity"]:
        """What a pod would leave, for each different way to place it. Empty if it does not fit."""
        if (
            request.cpu > self.cpu
            or request.memory > self.memory
            or request.whole_gpus > self.idle_gpus
        ):
            return []
        if request.slice_gb:
            roomy = {card for card in self.cards if card.free_gb >= request.slice_gb}
            return [self.after_slice(request, card) for card in roomy]
        cards = list(self.cards)
        for card in [card for card in cards if card.idle][: request.whole_gpus]:
            cards.remove(card)  # The smallest go first, as in `SlicedNode.options`.
        idle = self.idle_gpus - request.whole_gpus
        return [
            FreeCapacity(self.cpu - request.cpu, self.memory - request.memory, idle, tuple(cards))
        ]

    def after_slice(self, request: Request, card: Card) -> "FreeCapacity":
        cards = list(self.cards)
        cards[cards.index(card)] = Card(card.memory_gb, card.free_gb - request.slice_gb)
        idle = max(self.idle_gpus - card.idle, 0)
        return FreeCapacity(
            self.cpu - request.cpu, self.memory - request.memory, idle, tuple(cards)
        )


def whole_gpu_resources(row: NodeRow) -> tuple[str, ...]:
    """The names under which a node offers GPUs, of any vendor, that are not cut into slices."""
    return _whole_among(tuple(row.node.allocatable), sliced=row.cards is not None)


@lru_cache(maxsize=1024)
def _whole_among(names: tuple[str, ...], *, sliced: bool) -> tuple[str, ...]:
    if sliced:
        return WHOLE_CARD, *(name for name in names if is_gpu(name) and not takes_cards(name))
    return tuple(name for name in names if is_gpu(name) and not extract_profile_name(name))


def gpu_count(row: NodeRow) -> int:
    return sum([-_in_cards(name, -row.capacity(name)) for name in whole_gpu_resources(row)])
