"""Owns the pools, what each of their devices costs, and which of them each node reaches.

A pool is `wide` if several nodes may reach it, and so is a claim with a device of such a pool.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

from msgspec import Struct, structs

from muster.framework import Catalog
from muster.model.devices import NodeDevices
from muster.model.nodes import Node
from muster.model.resources import CLAIMED_GPU, GPU_PARTS
from muster_plugins.devices.entries import (
    Allocation,
    Amounts,
    Device,
    DeviceClass,
    DeviceId,
    DeviceTaintRule,
    NodeSelection,
    PoolId,
    ResourceSlice,
)
from muster_plugins.devices.pools import Inventory, Pool
from muster_plugins.devices.prices import Price, PriceList, amounts_of, on_offer
from muster_plugins.devices.taint_rules import with_taints


class Reach(Struct, frozen=True, eq=False):
    """The `details` of a node's devices."""

    inventory: Inventory
    own_pools: tuple[PoolId, ...] = ()  # Those that no other node reaches.
    wide_pools: tuple[PoolId, ...] = ()
    allocatable: Amounts = ()
    card_sizes: tuple[int, ...] = ()

    @property
    def content(self) -> object:
        found = self.inventory
        return found.devices, found.layout, found.problem, self.own_pools, self.wide_pools


_NOTHING = Reach(Inventory(Node("", {}), ()))


def reach_of(node: Node | None) -> Reach:
    details = node.devices.details if node and node.devices else None
    return details if isinstance(details, Reach) else _NOTHING


def pools_of(allocation: Allocation | None) -> set[PoolId]:
    results = allocation.results if allocation else ()
    return {(each.device.driver, each.device.pool) for each in results}


class Supply:
    def __init__(self, catalog: Catalog, prices: PriceList) -> None:
        self.prices = prices
        self.nodes: dict[str, NodeDevices | None] = {}
        self.wide: set[PoolId] = set()
        self._catalog = catalog
        self._slices: dict[PoolId, dict[str, ResourceSlice]] = defaultdict(dict)
        self._pools: dict[PoolId, Pool] = {}
        self._of_node: dict[str, set[PoolId]] = defaultdict(set)  # Without the wide ones.
        self._devices: dict[DeviceId, tuple[Device, Price | None]] = {}
        self._changed: set[PoolId] = set()
        self._read_from: dict[str, object] = {}  # All that each node's devices depend on.

    def put_slice(self, old: ResourceSlice | None, new: ResourceSlice | None) -> None:
        if old:
            del self._slices[old.pool][old.key]
            self._changed.add(old.pool)
        if new:
            self._slices[new.pool][new.key] = new
            self._changed.add(new.pool)

    def note_taint_rule(self, rule: DeviceTaintRule) -> None:
        """The rule has come or gone, or its class has changed."""
        self._changed.update(
            (driver, name)
            for driver, name in self._pools
            if rule.driver in ("", driver) and rule.pool in ("", name)
        )

    def rebuild(self) -> tuple[set[PoolId], set[str]]:
        """Take in the changed slices. Returns their pools, and the nodes that reach or did."""
        changed, self._changed, nodes = self._changed, set(), set[str]()
        was_wide = not changed.isdisjoint(self.wide)
        for key in changed:
            nodes.update(self._remove(key))
            if self._slices[key]:
                nodes.update(self._add(key))
            else:
                del self._slices[key]
        return changed, set(self.nodes) if was_wide or changed & self.wide else nodes

    def node_of(self, pool: PoolId) -> str | None:
        """The one node that reaches a pool."""
        found = None if pool in self.wide else self._pools.get(pool)
        return next(iter(found.nodes or ()), None) if found else None

    def put_node(self, name: str, node: Node | None) -> Node | None:
        if node is None:
            self.nodes.pop(name, None)
            self._read_from.pop(name, None)
            return None
        pools = [self._pools[key] for key in sorted({*self._of_node.get(name, ()), *self.wide})]
        if self._read_from.get(name) != (source := (pools, node.labels if self.wide else None)):
            self._read_from[name], self.nodes[name] = source, self._devices_of(node, pools)
        if (devices := self.nodes[name]) is None:
            return node
        reach = devices.details
        assert isinstance(reach, Reach)
        return structs.replace(
            node,
            allocatable={**node.allocatable, **dict(reach.allocatable)},
            card_sizes=node.card_sizes or reach.card_sizes,
            devices=devices,
        )

    def reaches(self) -> Iterator[tuple[str, Reach]]:
        for name, devices in self.nodes.items():
            if devices and isinstance(devices.details, Reach):
                yield name, devices.details

    def price(self, device: Device, consumed: Amounts | None) -> Price | None:
        price = self._devices.get(device.id, (None, None))[1]
        return price and price.of_share(device, consumed)

    def is_published(self, allocation: Allocation) -> bool:
        return all(each.device in self._devices for each in allocation.results)

    def is_wide(self, allocation: Allocation) -> bool:
        return bool(self.wide) and not self.wide.isdisjoint(pools_of(allocation))

    def bill(self, allocation: Allocation) -> tuple[Price, ...]:
        """A device that no slice lists counts as a whole one of its driver."""
        prices = []
        for each in (result for result in allocation.results if not result.admin_access):
            if known := self._devices.get(each.device):
                prices.append(self.price(known[0], each.consumed))
            else:
                prices.append(self.prices.unseen(each.device.driver))
        return tuple(filter(None, prices))

    def withdrawn(self, allocations: Iterable[Allocation]) -> Amounts:
        """What the allocated devices that no slice lists can come to."""
        results = (result for each in allocations for result in each.results)
        gone = tuple([each for each in results if each.device not in self._devices])
        return amounts_of(self.bill(Allocation(gone, NodeSelection()))) if gone else ()

    def _add(self, key: PoolId) -> Iterable[str]:
        rules = self._catalog.of(DeviceTaintRule).values()
        taint = partial(with_taints, rules, self._catalog.of(DeviceClass).get) if rules else None
        pool = self._pools[key] = Pool(self._slices[key].values(), taint)
        for device in pool.devices:
            self._devices[device.id] = device, self.prices.of(device, pool.devices)
        if pool.nodes is None or len(nodes := list(pool.nodes)) > 1:
            self.wide.add(key)
            return ()
        for name in nodes:
            self._of_node[name].add(key)
        return nodes

    def _remove(self, key: PoolId) -> Iterable[str]:
        name, pool = self.node_of(key), self._pools.pop(key, None)
        self.wide.discard(key)
        for device in pool.devices if pool else ():
            self._devices.pop(device.id, None)
        if name is None:
            return ()
        self._of_node[name].remove(key)
        if not self._of_node[name]:
            del self._of_node[name]
        return [name]

    def _devices_of(self, node: Node, pools: list[Pool]) -> NodeDevices | None:
        if not (pools := [each for each in pools if each.reached_from(node) is not None]):
            return None
        inventory = Inventory(node, pools)
        priced = [(each, p) for each in inventory.devices if (p := self._devices[each.id][1])]
        gpus = [price for _, price in priced if price.resource == CLAIMED_GPU]
        reach = Reach(
            inventory,
            tuple(each.id for each in pools if each.id not in self.wide),
            tuple(each.id for each in pools if each.id in self.wide),
            on_offer(priced, with_shares=True),
            tuple(sorted({each.card_gb for each in gpus} - {0})[:1]),
        )
        old = self.nodes.get(node.name)
        if old and isinstance(old.details, Reach) and old.details.content == reach.content:
            return old  # A driver that restarts publishes the same devices anew.
        own = on_offer((each for each in priced if each[0].nodes.name), with_shares=False)
        products = {each.product for each in gpus}
        divided = any(
            price.resource == CLAIMED_GPU and (each.shareable or price.amount < GPU_PARTS)
            for each, price in priced
        )
        return NodeDevices(reach, own, products.pop() if len(products) == 1 else "", divided)
