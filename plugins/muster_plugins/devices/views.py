"""Answers the commands, the status page and the simulator, which cannot import this plugin."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from muster.framework import Catalog, Entry, NodeRow, Pod
from muster.model.devices import ClaimableCard, DeviceUse
from muster.model.errors import listed
from muster.model.resources import CLAIMED_GPU, GPU_PARTS
from muster_plugins.devices import simulated
from muster_plugins.devices.claims import NOTHING_TAKEN, ClaimIndex, key_of
from muster_plugins.devices.entries import (
    Allocation,
    ClaimSpec,
    Device,
    DeviceClass,
    DeviceId,
    Request,
    ResourceClaim,
    Result,
)
from muster_plugins.devices.grants import held_by
from muster_plugins.devices.needs import needs_of
from muster_plugins.devices.pools import Inventory, members
from muster_plugins.devices.prices import Price, attribute_of, is_part
from muster_plugins.devices.supply import Supply, reach_of
from muster_plugins.devices.writes import counters_used


class _Taker(NamedTuple):
    claim: str
    result: Result
    pods: tuple[Pod, ...]


class DeviceViews:
    def __init__(self, catalog: Catalog, supply: Supply, index: ClaimIndex) -> None:
        self._catalog = catalog
        self._supply = supply
        self._index = index

    def cards(self, row: NodeRow) -> list[ClaimableCard]:
        reach, pods = reach_of(row.node), defaultdict[str, list[Pod]](list)
        allocations = self._index.allocated_in(reach.own_pools + reach.wide_pools)
        for pod in sorted(row.pods, key=lambda pod: (not pod.node, str(pod))):
            for held in held_by(pod.devices):
                allocations.setdefault(held.claim, held.allocation)
                pods[held.claim].append(pod)
        takers: dict[DeviceId, list[_Taker]] = defaultdict(list)
        for claim, allocation in allocations.items():
            for result in (each for each in allocation.results if not each.admin_access):
                takers[result.device].append(_Taker(claim, result, tuple(pods[claim])))
        usable = _usable(reach.inventory, allocations)
        return [self._card(devices, takers, usable) for devices in self._by_card(reach.inventory)]

    def devices_of(self, pod: Pod) -> list[str]:
        keys = dict.fromkeys(key_of(pod, each) or "" for each in pod.shape.device_claims)
        claims = filter(None, map(self._catalog.of(ResourceClaim).get, keys))
        return [
            str(e.device) for claim in claims if claim.allocation for e in claim.allocation.results
        ]

    def problems(self) -> Iterator[tuple[str, list[str]]]:
        classes = self._catalog.of(DeviceClass)
        for name in sorted(classes):
            if fault := needs_of([ClaimSpec(((Request("any", name),),))], classes.get).fault:
                yield f"No claim can use DeviceClass {name}: {fault.text}", [name]
        nodes: dict[str, list[str]] = defaultdict(list)
        for name, reach in sorted(self._supply.reaches(), key=lambda each: each[0]):
            found = reach.inventory.problem, *(each.problem for each in reach.inventory.devices)
            for problem in filter(None, dict.fromkeys(found)):
                nodes[problem].append(name)
        for problem, names in nodes.items():
            yield f"Claims may not get the devices of {listed(names)}, given {problem}", names

    def simulate_controller(self, pod: Pod) -> tuple[Pod, Sequence[Entry]]:
        if pod.finished:
            return pod, list(simulated.released(pod, self._catalog))
        return simulated.with_claims(pod, self._catalog)

    def simulate_drivers(self, model: str, nodes: Sequence[str]) -> Sequence[Entry]:
        return list(simulated.slices_like(model, nodes, self._catalog))

    def _by_card(self, inventory: Inventory) -> list[list[tuple[Device, Price]]]:
        """A node's own GPUs. A card comes before its MIG parts, if it is published too."""
        priced = ((d, self._supply.price(d, None)) for d in inventory.devices if d.nodes.name)
        gpus = [(d, price) for d, price in priced if price and price.resource == CLAIMED_GPU]
        cards: list[list[tuple[Device, Price]]] = []
        known: dict[Hashable, list[tuple[Device, Price]]] = {}
        for device, price in sorted(gpus, key=lambda each: is_part(each[0])):
            sets = ((device.id.pool, name) for name, _ in device.counters)
            marks = [*filter(None, [_card_uuid(device)]), *sets]
            card = next(filter(None, map(known.get, marks)), None) if is_part(device) else None
            if card is None:
                cards.append(card := [])
            card.append((device, price))
            known = dict.fromkeys(marks, card) | known
        return cards

    def _card(
        self,
        devices: list[tuple[Device, Price]],
        takers: dict[DeviceId, list[_Taker]],
        usable: set[DeviceId],
    ) -> ClaimableCard:
        found = [(device, price, each) for device, price in devices for each in takers[device.id]]
        uses, left = list[DeviceUse](), GPU_PARTS
        free = {device.id: price.amount for device, price in devices if device.id in usable}
        # A plan may hold a device that its victim still has, and the victim comes first.
        for device, price, taker in sorted(found, key=lambda each: _is_held(each[2])):
            amount = min(price.of_share(device, taker.result.consumed).amount, left)
            if device.id in free:
                free[device.id] = max(free[device.id] - amount, 0)
            if amount or not _is_held(taker):
                profile = str(attribute_of(device, "profile") or "?") if is_part(device) else ""
                share, left = amount / GPU_PARTS, left - amount
                uses.append(DeviceUse(device.id.name, profile, share, taker.claim, taker.pods))
        first, price = devices[0]
        name = first.id.name.partition("-mig-")[0]  # NVIDIA's driver names a part after its card.
        share = min(sum(free.values()), left) / GPU_PARTS
        return ClaimableCard(name, _card_uuid(first), price.product, price.card_gb, share, uses)


def _is_held(taker: _Taker) -> bool:
    return bool(taker.pods) and not taker.pods[0].node


def _card_uuid(device: Device) -> str:
    return str(attribute_of(device, "parentUUID" if is_part(device) else "uuid") or "")


def _usable(inventory: Inventory, allocations: dict[str, Allocation]) -> set[DeviceId]:
    """The devices of which a claim with no tolerations could get all or a share."""
    taken, layout = NOTHING_TAKEN.plus(allocations.items()), inventory.layout
    use, used = inventory.use(taken), counters_used(inventory, taken)
    shared = set(members(use.shared))
    return {
        device.id
        for number, device in enumerate(inventory.devices)
        if not (device.problem or device.taints or device.id in taken.whole)
        if number in shared
        or all(used[at] + amount <= layout.limits[at] for at, amount in layout.consumes[number])
    }
