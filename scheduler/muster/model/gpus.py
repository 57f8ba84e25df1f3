"""A card and its slices, and a node's cards. No card is ever overfull in memory or in clients."""

from collections import Counter
from collections.abc import Container
from enum import StrEnum
from functools import cached_property
from typing import TypeAlias

from msgspec import Struct, structs

from muster.model.errors import InputError
from muster.model.profiles import (
    Geometry,
    ProfileName,
    extract_profile_name,
    memory_of,
    requested_profiles,
)
from muster.model.resources import GPU as WHOLE_CARD
from muster.model.resources import Resources

# The clients that MPS serves on one card, from Volta on.
DEFAULT_MOST_CLIENTS = 48

# Each card's UUID, or its index where UUIDs are unknown.
Cards: TypeAlias = tuple[str, ...]


class Users(StrEnum):
    """Stands for the user of a pod that has none in common with any other pod."""

    OWN = "own"  # It has a user namespace, or its slice containers may differ in user.
    SEVERAL = "several"  # Its slice containers run as different users at the same time.


class GPU(Struct, frozen=True, dict=True):
    model: str
    index: int
    memory_gb: int
    used: Geometry = {}
    free: Geometry = {}  # Carved, but not taken yet.
    uuid: str = ""
    most_clients: int = DEFAULT_MOST_CLIENTS
    healthy: bool = True
    shareable: bool = True  # False while its MPS daemon is down.
    closed: bool = False  # Taken whole, or in a use that its slices do not account for.
    # MPS clients beyond the `used` slices, kept for stages of pods that run more, smaller slices.
    reserved_clients: int = 0
    multi_user: bool = True  # Otherwise MPS makes one user id wait until all others have ended.

    def __post_init__(self) -> None:
        self.validate()

    def validate(self) -> None:
        slices, geometry = (*self.used.items(), *self.free.items()), self.geometry
        if any(profile.memory_gb < 1 or count < 1 for profile, count in slices):
            raise InputError(f"card {self.index} has a slice or a count that is below 1")
        if memory_of(geometry) > self.memory_gb:
            raise InputError(f"the slices of card {self.index} exceed its {self.memory_gb} gb")
        if sum(geometry.values()) > self.most_clients:
            raise InputError(f"card {self.index} has more than {self.most_clients} slices")

    @cached_property
    def id(self) -> str:
        return self.uuid or str(self.index)

    @property
    def geometry(self) -> Geometry:
        """All the slices that are carved, used or free."""
        free = {profile: count + self.used.get(profile, 0) for profile, count in self.free.items()}
        return {**self.used, **free}

    @property
    def idle(self) -> bool:
        """Whether the card can be given to a pod whole."""
        return self.healthy and not self.closed and not self.used

    @cached_property
    def available_gb(self) -> int:
        """The memory that new slices may take."""
        usable = self.healthy and self.shareable and not self.closed and self.available_clients
        return self.memory_gb - memory_of(self.used) if usable else 0

    @cached_property
    def available_clients(self) -> int:
        return max(self.most_clients - sum(self.used.values()) - self.reserved_clients, 0)

    @property
    def has_free_capacity(self) -> bool:
        return self.available_gb >= 1

    def update_geometry_for(self, wanted: Geometry) -> "GPU | None":
        """Make as many of the wanted slices free as fit, smallest first; None if it adds none.

        Used slices are never touched, and unwanted free ones go only if their room is needed.
        """
        free = Counter(self.free) & Counter(wanted)
        kept = free.total()

        def carve(slices: Counter[ProfileName]) -> None:
            for profile, count in sorted(slices.items()):
                memory = self.memory_gb - memory_of(self.used) - memory_of(free)
                clients = self.available_clients - free.total()
                free[profile] += min(count, memory // profile.memory_gb, clients)

        carve(Counter(wanted) - free)
        if free.total() == kept:
            return None
        carve(Counter(self.free) - Counter(wanted))
        return structs.replace(self, free=dict(+free))

    def add_pod(self, profiles: Geometry) -> "GPU | None":
        """Take all of a pod's slices from the free ones, or else none, which gives None."""
        free, taken = Counter(self.free), Counter(profiles)
        if not taken <= free:
            return None
        return structs.replace(self, used=dict(Counter(self.used) + taken), free=dict(free - taken))


class SlicedNode(Struct, frozen=True, dict=True):
    """The cards of a node that has opted in to slicing."""

    gpus: tuple[GPU, ...] = ()
    problem: str = ""  # Why the cards could not be read. `gpus` is then empty.
    # Pods, as "namespace/name", that the agent has seen on a card that their annotation lacks.
    strays: frozenset[str] = frozenset()
    # Whole cards and slices that pods hold somewhere on this node, though nothing says where.
    unlocated_cards: int = 0
    unlocated_slices: int = 0

    @cached_property
    def has_free_capacity(self) -> bool:
        """Whether a new slice fits. A pod whose card is unknown could be on any of them."""
        located = not self.unlocated_cards and not self.unlocated_slices
        return located and any(gpu.has_free_capacity for gpu in self.gpus)

    def card(self, card_id: str) -> GPU | None:
        return next((gpu for gpu in self.gpus if card_id in (gpu.uuid, str(gpu.index))), None)

    def free(self, resource: str) -> int:
        """How many more whole cards, or slices of one size, there is room for."""
        profile = extract_profile_name(resource)
        if profile is None:
            idle = sum(gpu.idle for gpu in self.gpus) - self.unlocated_cards
            return 0 if self.unlocated_slices else max(idle, 0)
        if not self.has_free_capacity:
            return 0
        size = profile.memory_gb
        return sum(min(gpu.available_gb // size, gpu.available_clients) for gpu in self.gpus)

    def offered(self, resource: str) -> int:
        """What the node's agent advertises: all that the healthy cards hold when empty."""
        return self._empty.free(resource)

    @cached_property
    def _empty(self) -> "SlicedNode":
        blank = {"used": {}, "free": {}, "closed": False, "reserved_clients": 0}
        return SlicedNode(tuple(structs.replace(gpu, **blank) for gpu in self.gpus))

    def options(self, requests: Resources, mps_clients: int = 0) -> list[Cards]:
        """The cards that a pod could get: for slices, each one that holds all of them.

        `mps_clients` is `Shape.mps_clients`. Zero stands for one client for each slice.
        """
        if wanted := requested_profiles(requests):
            memory, clients = memory_of(wanted), mps_clients or sum(wanted.values())
            return [
                (gpu.id,)
                for gpu in (self.gpus if self.has_free_capacity else ())
                if memory <= gpu.available_gb and clients <= gpu.available_clients
            ]
        count = requests.get(WHOLE_CARD, 0)
        if count > self.free(WHOLE_CARD):
            return []
        # A whole-card pod gains nothing that it asked for from a bigger card, but a slice may.
        idle = sorted((gpu for gpu in self.gpus if gpu.idle), key=lambda gpu: gpu.memory_gb)
        return [tuple(gpu.id for gpu in idle[:count])]

    def update_geometry_for(
        self, wanted: Geometry, among: Container[int] | None = None
    ) -> "SlicedNode | None":
        """Carve on each card in turn what is still missing; None if no card changed."""
        gpus, missing = list(self.gpus), Counter(wanted)
        for at, gpu in enumerate(self.gpus):
            if among is None or gpu.index in among:
                gpus[at] = gpu.update_geometry_for(missing) or gpu
                missing -= Counter(gpus[at].free)
        return None if tuple(gpus) == self.gpus else structs.replace(self, gpus=tuple(gpus))

    def add_pod(
        self, profiles: Geometry, among: Container[int] | None = None
    ) -> "SlicedNode | None":
        """Take a pod's slices from the first card that has all of them free."""
        for gpu in self.gpus:
            if (among is None or gpu.index in among) and (taken := gpu.add_pod(profiles)):
                return self.with_cards(taken)
        return None

    def charge(
        self, pod_id: str, requests: Resources, cards: Cards, mps_clients: int = 0
    ) -> "SlicedNode":
        """Account for a pod on its cards. A bound pod that does not fit closes them."""
        wanted, whole = requested_profiles(requests), requests.get(WHOLE_CARD, 0)
        if not wanted and not whole:
            return self
        named = {gpu.index: gpu for card_id in cards if (gpu := self.card(card_id))}
        if len(named) != (1 if wanted else whole) or (wanted and whole):
            if pod_id in self.strays:
                return self  # The agent has closed the cards that the pod is on.
            return structs.replace(
                self,
                unlocated_cards=self.unlocated_cards + whole,
                unlocated_slices=self.unlocated_slices + len(wanted),
            )
        if wanted:
            carved = self.update_geometry_for(wanted, among=named) or self
            if charged := carved.add_pod(wanted, among=named):
                return charged._reserve_clients(named, mps_clients - sum(wanted.values()))
        return self.with_cards(*(structs.replace(gpu, closed=True) for gpu in named.values()))

    def _reserve_clients(self, among: Container[int], count: int) -> "SlicedNode":
        if count <= 0:
            return self
        gpu = next(gpu for gpu in self.gpus if gpu.index in among)
        return self.with_cards(structs.replace(gpu, reserved_clients=gpu.reserved_clients + count))

    def with_cards(self, *changed: GPU) -> "SlicedNode":
        by_index = {gpu.index: gpu for gpu in changed}
        return structs.replace(self, gpus=tuple(by_index.get(gpu.index, gpu) for gpu in self.gpus))


def takes_cards(resource: str) -> bool:
    """Whether, on a sliced node, the cards decide how much of this resource is free."""
    return resource == WHOLE_CARD or extract_profile_name(resource) is not None
