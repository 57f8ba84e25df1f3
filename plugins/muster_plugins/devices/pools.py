"""Pools of devices, and the devices that one node can reach.

An inventory numbers its devices, and a set of them is an integer with one bit for each.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeAlias

from msgspec import Struct, structs

from muster.model.nodes import Node
from muster_plugins.devices.entries import Amounts, Device, ResourceSlice, Taken

Usage: TypeAlias = tuple[tuple[int, int], ...]  # Amounts, each with the number of its counter.
CounterSetId: TypeAlias = tuple[str, str]  # The slice that defines it, and its name.


def members(devices: int) -> Iterator[int]:
    while devices:
        lowest = devices & -devices
        yield lowest.bit_length() - 1
        devices ^= lowest


class Pool:
    """The newest generation of one pool. `amend` may change each device, as taint rules do."""

    def __init__(
        self, slices: Iterable[ResourceSlice], amend: Callable[[Device], Device] | None = None
    ) -> None:
        known = sorted(slices, key=lambda each: each.key)
        generation = max(each.generation for each in known)
        current = [each for each in known if each.generation == generation]
        self.id = current[0].pool
        self.counter_sets: dict[CounterSetId, Amounts] = {
            (each.key, name): amounts
            for each in current
            for name, amounts in each.counter_sets.items()
        }
        names = Counter(device.id.name for each in current for device in each.devices)
        twice = next((name for name, count in names.items() if count > 1), "")
        self.problem = ""  # Why nobody can tell what all of its devices are.
        if twice:
            self.problem = f"a pool that lists device {twice} twice"
        elif len(current) != current[0].slice_count:
            self.problem = "a pool with more or fewer slices than its resourceSliceCount"

        self.devices: list[Device] = []
        self.counter_sets_of: dict[str, list[CounterSetId]] = {}  # By the device's name.
        self.consumers: dict[CounterSetId, list[Device]] = {}
        self._by_node: dict[str, list[Device]] = {}  # Under "", those that name no one node.
        for each in current:
            for device in each.devices:
                # A slice that is missing may list partitions that are in use.
                problem = self.problem if twice or device.counters else ""
                self._add(amend(device) if amend else device, each.key, problem)
        if not self.devices or self.problem:
            for each in current:
                if each.node:
                    self._by_node.setdefault(each.node, [])

    def _add(self, device: Device, slice_name: str, problem: str) -> None:
        sets = []
        for name, amounts in device.counters:
            # Kubernetes 1.34 defines a counter set in the device's slice, later releases in any.
            named = [each for each in self.counter_sets if each[1] == name]
            found = (slice_name, name) if len(named) != 1 else named[0]
            if not dict(amounts).keys() <= dict(self.counter_sets.get(found, ())).keys():
                problem = problem or f"counters that counter set {name} does not define"
            sets.append(found)
        if problem and not device.problem:
            device = structs.replace(device, problem=problem)
        self.devices.append(device)
        self.counter_sets_of[device.id.name] = sets
        self._by_node.setdefault(device.nodes.name, []).append(device)
        for each in sets:
            self.consumers.setdefault(each, []).append(device)

    @property
    def nodes(self) -> Iterable[str] | None:
        """The nodes that reach it, or None if a selector or `allNodes` decides."""
        return None if "" in self._by_node else self._by_node.keys()

    def reached_from(self, node: Node) -> list[Device] | None:
        """None if the pool has nothing to do with the node."""
        selected = [each for each in self._by_node.get("", ()) if each.nodes.matches(node)]
        own = self._by_node.get(node.name)
        return None if own is None and not selected else [*(own or ()), *selected]


class Layout(Struct, frozen=True, cache_hash=True):
    """How devices draw on counters. It has no names, so identical nodes have equal layouts.

    Each capacity of a shareable device is a counter too, which the shares draw on.
    """

    limits: tuple[int, ...]
    consumes: tuple[Usage, ...]  # For each device, what it takes while any claim has it.
    shareable: int


class Use(Struct, frozen=True):
    """What is taken, in one inventory's numbers."""

    whole: int = 0
    shared: int = 0
    capacity: Usage = ()


class Inventory:
    """The devices that a node reaches. Make a new one when the node or one of its pools changes."""

    def __init__(self, node: Node, pools: Iterable[Pool]) -> None:
        self.node = node.name
        # The caches of `likeness.py`, which end with the inventory.
        self.views: dict[Hashable, Hashable] = {}
        self.alike: dict[Hashable, tuple[int, ...]] = {}
        ordered = sorted(pools, key=lambda pool: pool.id)
        reached = [(p, found) for p in ordered if (found := p.reached_from(node)) is not None]
        self.problem = next((pool.problem for pool, _ in reached if pool.problem), "")
        listed = {device.id: (pool, device) for pool, found in reached for device in found}
        self.devices = tuple(device for _, device in listed.values())
        # Other nodes' devices are numbered last, if they draw on the same counters.
        sets = {(p, s): 0 for p, d in listed.values() for s in p.counter_sets_of[d.id.name]}
        for pool, counter_set in sets:
            for device in pool.consumers[counter_set]:
                listed.setdefault(device.id, (pool, device))
        self._numbers = {identity: number for number, identity in enumerate(listed)}

        limits: list[int] = []
        counters: dict[tuple[CounterSetId, str], int] = {}
        for pool, counter_set in sets:
            for name, amount in pool.counter_sets.get(counter_set, ()):
                counters[counter_set, name] = len(limits)
                limits.append(amount)
        consumes = []
        self.capacity_counters: dict[tuple[int, str], int] = {}  # By device and capacity.
        for number, (pool, device) in enumerate(listed.values()):
            usage: Counter[int] = Counter()
            own_sets = pool.counter_sets_of[device.id.name]
            for counter_set, (_, amounts) in zip(own_sets, device.counters, strict=False):
                for name, amount in amounts:
                    if amount and (counter_set, name) in counters:
                        usage[counters[counter_set, name]] += amount
            consumes.append(tuple(usage.items()))
            for name, capacity in device.capacity.items() if device.shareable else ():
                self.capacity_counters[number, name] = len(limits)
                limits.append(capacity.value)
        shareable = sum(1 << self._numbers[d.id] for _, d in listed.values() if d.shareable)
        self.layout = Layout(tuple(limits), tuple(consumes), shareable)

    def where(self, test: Callable[[Device], object], among: int) -> int:
        return sum(1 << number for number in members(among) if test(self.devices[number]))

    def groups(self, attribute: str) -> tuple[int, ...]:
        """The devices that have each value of an attribute."""
        groups: dict[object, int] = {}
        for number, device in enumerate(self.devices):
            if (value := device.attribute(attribute)) is not None:
                groups[value] = groups.get(value, 0) | 1 << number
        return tuple(groups.values())

    def use(self, taken: Taken) -> Use:
        numbers = self._numbers
        few, many = (taken.whole, numbers)
        found = few if len(few) <= len(many) else [each for each in many if each in few]
        whole = sum([1 << numbers[each] for each in found if each in numbers])
        if not taken.shares:
            return Use(whole)
        shared = 0
        amounts: Counter[int] = Counter()
        for _, _, result in taken.shares:
            if (number := numbers.get(result.device)) is not None:
                shared |= 1 << number
                for name, amount in result.consumed or ():
                    if (counter := self.capacity_counters.get((number, name))) is not None:
                        amounts[counter] += amount
        shareable = self.layout.shareable
        return Use(whole | shared & ~shareable, shared & shareable, tuple(sorted(amounts.items())))
