"""What each device counts as in quota. The device decides that, never the class that names it."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, structs

from muster.framework import Options
from muster.model.devices import ClaimedGpu
from muster.model.errors import InputError, quoted
from muster.model.profiles import MIB_PER_GB
from muster.model.queues import GPU_MEMORY, is_model
from muster.model.resources import CLAIMED, CLAIMED_GPU, GPU, GPU_PARTS, total
from muster_plugins.devices.entries import Amounts, Device

_MILLI_PER_MIB = 1000 * 2**20
_GIB_IN_NAME = re.compile(r"(?<![0-9])([1-9][0-9]{0,3}) ?GB\b")
_PROFILE = re.compile(r"([1-7])g\.")
_COMPUTE_SLICES = 7  # Of a card that supports MIG.
_MOST_SHARES = 1024


class QuotaRule(Options, frozen=True):
    driver: Annotated[str, Meta(min_length=1)]
    resource: str  # Empty if such devices count as nothing.
    attributes: dict[str, str | int | bool] = {}

    def __post_init__(self) -> None:
        name = self.resource
        if name and ("/" not in name or " " in name or is_model(name) or name == GPU_MEMORY):
            raise InputError(f"{quoted(name)} is not an extended resource such as example.com/fpga")

    def selects(self, device: Device) -> bool:
        return device.id.driver == self.driver and all(
            attribute_of(device, name) == value for name, value in self.attributes.items()
        )


_NVIDIA = QuotaRule("gpu.nvidia.com", GPU)


class Price(NamedTuple):
    resource: str  # The claimed one.
    amount: int
    product: str = ""
    memory_gb: float = 0
    card_gb: int = 0

    def of_share(self, device: Device, consumed: Amounts | None) -> "Price":
        """One share of a GPU costs its part of the memory. Any other share counts as a device."""
        if consumed is None or self.resource != CLAIMED_GPU:
            return self
        parts = {
            name: amount / capacity.value
            for name, amount in consumed
            if (capacity := device.capacity.get(name)) and capacity.value
        }
        part = min(parts.get("memory", min(parts.values(), default=0)), 1)
        return self._replace(amount=int(self.amount * part), memory_gb=self.memory_gb * part)

    @property
    def gpu(self) -> ClaimedGpu | None:
        is_gpu = self.resource == CLAIMED_GPU and self.amount
        return ClaimedGpu(self.product, self.amount, self.memory_gb) if is_gpu else None


class PriceList:
    def __init__(self, rules: Iterable[QuotaRule]) -> None:
        self._rules = (*rules, _NVIDIA)

    def of(self, device: Device, pool: Sequence[Device]) -> Price | None:
        rule = next((each for each in self._rules if each.selects(device)), None)
        if rule is None or rule.resource != GPU:
            return _whole(rule)
        product, memory = str(attribute_of(device, "productName") or ""), _memory_mib(device)
        card = _card_mib(device, pool) if is_part(device) else memory
        if not is_part(device):
            share = 1.0
        elif memory and card:
            share = min(memory / card, 1)
        else:
            profile = _PROFILE.match(str(attribute_of(device, "profile")))
            share = int(profile[1]) / _COMPUTE_SLICES if profile else 1
        card_gb = int((card or memory / share) // MIB_PER_GB)
        return Price(CLAIMED_GPU, int(share * GPU_PARTS), product, card_gb * share, card_gb)

    def unseen(self, driver: str) -> Price | None:
        """For a driver's device that no slice lists."""
        rules = (each for each in self._rules if each.driver == driver and not each.attributes)
        return _whole(next(rules, None))


def amounts_of(prices: Iterable[Price]) -> Amounts:
    return tuple(sorted(total({each.resource: each.amount} for each in prices).items()))


def on_offer(priced: Iterable[tuple[Device, Price]], *, with_shares: bool) -> Amounts:
    """The most that can be allocated at one time. The partitions of one card overlap."""
    prices: list[Price] = []
    overlapping: dict[Hashable, list[int]] = defaultdict(list)
    for device, price in priced:
        if price.resource != CLAIMED_GPU:
            shared = with_shares and device.shareable
            prices.append(price._replace(amount=_MOST_SHARES) if shared else price)
        elif device.counters:
            overlapping[device.id.pool, device.counters[0][0]].append(price.amount)
        else:
            prices.append(price)
    for parts in overlapping.values():
        cards = parts.count(GPU_PARTS) or 1
        prices.append(Price(CLAIMED_GPU, min(sum(parts), cards * GPU_PARTS)))
    return amounts_of(prices)


def _whole(rule: QuotaRule | None) -> Price | None:
    if rule is None or not rule.resource:
        return None
    return Price(rule.resource + CLAIMED, GPU_PARTS if rule.resource == GPU else 1)


def attribute_of(device: Device, name: str) -> object:
    found = device.attribute(name if "/" in name else f"{device.id.driver}/{name}")
    return found and next((each for each in structs.astuple(found) if each is not None), None)


def _memory_mib(device: Device) -> float:
    return (device.amount(f"{device.id.driver}/memory") or 0) / _MILLI_PER_MIB


def is_part(device: Device) -> bool:
    return attribute_of(device, "type") == "mig"


def _card_mib(part: Device, pool: Sequence[Device]) -> float:
    """A card that is cut for good is not published, so one like it or its name must tell."""
    parent, product = attribute_of(part, "parentUUID"), attribute_of(part, "productName")
    sets = {name for name, _ in part.counters}
    for card in pool:
        if not is_part(card) and (
            (parent and attribute_of(card, "uuid") == parent)
            or (product and attribute_of(card, "productName") == product)
            or any(name in sets for name, _ in card.counters)
        ):
            return _memory_mib(card)
    stated = _GIB_IN_NAME.search(str(product))
    return int(stated[1]) * 1024 if stated else 0
