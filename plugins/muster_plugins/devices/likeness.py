"""Tells which devices and which nodes are alike, as far as some claims can see."""

from collections.abc import Hashable
from functools import lru_cache
from typing import TypeAlias, TypeVar, cast

from msgspec import Struct

from muster_plugins.devices.pools import Inventory
from muster_plugins.devices.selectors import reader

K = TypeVar("K")
T = TypeVar("T", bound=Hashable)
Paths: TypeAlias = tuple[tuple[str, ...], ...]

_MOST_KEPT = 64  # Of each kind, for each node.


class Reads(Struct, frozen=True, cache_hash=True):
    """What some claims look at in a device, beyond what all claims do."""

    paths: Paths  # Those that their selectors read.
    constrained: tuple[str, ...]  # The attributes of their constraints.


class _View(Struct, frozen=True, cache_hash=True):
    content: Hashable


def alike(inventory: Inventory, paths: Paths) -> tuple[int, ...]:
    """The sets of devices that have the same values at these paths."""
    if (found := inventory.alike.get(paths)) is not None:
        return found
    groups: dict[Hashable, int] = {}
    readers = list(map(reader, paths))
    for number, device in enumerate(inventory.devices):
        values = tuple([read(device) for read in readers])
        groups[values] = groups.get(values, 0) | 1 << number
    return _keep(inventory.alike, paths, tuple(groups.values()))


def view_of(inventory: Inventory, reads: Reads) -> Hashable:
    """Equal for nodes on which such claims pose the same problem."""
    if (view := inventory.views.get(reads)) is not None:
        return view
    devices = inventory.devices
    content = (
        inventory.layout,
        inventory.problem,
        *[(d.id.driver, d.id.name, d.taints, d.problem, *d.capacity.items()) for d in devices],
        *[tuple(map(reader(path), devices)) for path in reads.paths],
        *map(inventory.groups, reads.constrained),
    )
    return _keep(inventory.views, reads, interned(_View(content)))


def interned(value: T) -> T:
    """Equal values become one object, which a dictionary finds without comparing."""
    return cast(T, _first(value))


@lru_cache(maxsize=2048)
def _first(value: Hashable) -> Hashable:
    return value


def _keep(cache: dict[K, T], key: K, value: T) -> T:
    if len(cache) >= _MOST_KEPT:
        del cache[next(iter(cache))]
    cache[key] = value
    return value
