"""Turns the topology keys that name a Topology's level or a tier into node labels and numbers."""

from collections.abc import Iterator
from functools import cached_property

from msgspec import structs

from muster.framework import Catalog
from muster.model.catalog import KindAccess, missing_right
from muster.model.causes import Cause, Reason
from muster.model.errors import InputError, quoted
from muster.model.gangs import GangSpec
from muster.model.subgroups import SubGroup
from muster.model.topologies import (
    ANY_TIER,
    HYPER_NODES,
    NAMED_TIER,
    TIER,
    TOPOLOGIES,
    HyperNode,
    Topology,
    level_of,
    tier_of,
)

Keys = tuple[str, ...]

_MOST_KNOWN = 256
_PREFERRED_TIERS = 8  # The lowest ones, since each costs a cycle as much as a node label does.


class _MissingError(InputError):
    """A key names an object that may yet be created, or become readable."""


def _names_objects(spec: GangSpec) -> bool:
    of_gang = spec.required_topology, spec.preferred_topology
    of_blocks = spec.subgroup_topology, spec.preferred_subgroup_topology
    keys = (key for each in (*of_gang, *of_blocks) for key in each or ())
    return any(" " in key for key in (*keys, *_keys_within(spec.subgroups)))


def _keys_within(root: SubGroup | None) -> Iterator[str]:
    for _, group in root.walk() if root else ():
        yield from group.required_topology + group.preferred_topology


class TopologyKeys:
    """Stands for the Topologies and HyperNodes as they are, so is replaced when one changes."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._known: dict[GangSpec, GangSpec | None] = {}

    def resolved(self, spec: GangSpec) -> GangSpec | None:
        """None if the settings have no key but node labels."""
        if spec not in self._known:
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            self._known[spec] = self._resolve(spec) if _names_objects(spec) else None
        return self._known[spec]

    def _resolve(self, spec: GangSpec) -> GangSpec:
        try:
            required, preferred = self._pair(spec.required_topology, spec.preferred_topology)
            of_blocks = self._pair(spec.subgroup_topology, spec.preferred_subgroup_topology)
            subgroups = spec.subgroups and self._tree(spec.subgroups)
        except InputError as error:
            problem = spec.problem or Cause(Reason.INVALID, f"{error}.")
            return structs.replace(
                spec, required_topology=None, preferred_topology=None, problem=problem
            )
        return structs.replace(
            spec,
            required_topology=required or None,
            preferred_topology=preferred or None,
            subgroup_topology=of_blocks[0] or None,
            preferred_subgroup_topology=of_blocks[1] or None,
            subgroups=subgroups,
        )

    def _tree(self, group: SubGroup) -> SubGroup:
        required, preferred = self._pair(group.required_topology, group.preferred_topology)
        return structs.replace(
            group,
            groups=tuple(map(self._tree, group.groups)),
            each=group.each and self._tree(group.each),
            required_topology=required,
            preferred_topology=preferred,
        )

    def _pair(self, required: Keys | None, preferred: Keys | None) -> tuple[Keys, Keys]:
        needed = dict.fromkeys(each for key in required or () for each in self._required(key))
        tiers = [tier for key in needed if (tier := tier_of(key)) is not None]
        wanted = (each for key in preferred or () for each in self._preferred(key, tiers))
        return tuple(needed), tuple(key for key in dict.fromkeys(wanted) if key not in needed)

    def _required(self, key: str) -> Keys:
        if level := level_of(key):
            return self._path_to(*level)
        if key == ANY_TIER:
            tiers, which = self._tiers, ""
        elif key.startswith(NAMED_TIER):
            name = key.removeprefix(NAMED_TIER)
            tiers, which = self._named_tiers.get(name, []), f" with the tierName {quoted(name)}"
        elif (highest := tier_of(key)) is not None:
            tiers = [tier for tier in self._tiers if tier <= highest]
            which = f" of tier {highest} or lower"
        else:
            return (key,)
        if not tiers:
            raise self._missing(HYPER_NODES, f"it needs a HyperNode{which}, and there is none")
        return (f"{TIER}{max(tiers)}",)

    def _preferred(self, key: str, required_tiers: list[int]) -> Keys:
        """A gang does not wait for an object that only its preference needs."""
        if key == ANY_TIER:
            below = [tier for tier in self._tiers if all(tier < each for each in required_tiers)]
            return tuple(f"{TIER}{tier}" for tier in reversed(below[:_PREFERRED_TIERS]))
        try:
            return self._required(key)
        except _MissingError:
            return ()

    def _path_to(self, name: str, level: str) -> Keys:
        topologies = self._catalog.of(Topology)
        if not name:
            paths = {each.path_to(level) for each in topologies.values()} - {()}
            return paths.pop() if len(paths) == 1 else (level,)
        if (topology := topologies.get(name)) is None:
            raise self._missing(TOPOLOGIES, f"its Topology {quoted(name)} does not exist")
        if topology.problem:
            problem = f"is invalid: {topology.problem}"
        elif path := topology.path_to(level):
            return path
        else:
            problem = f"has no level {quoted(level)}"
        raise InputError(f"its Topology {quoted(name)} {problem}")

    def _missing(self, resource: str, problem: str) -> _MissingError:
        return _MissingError(missing_right(self._catalog.of(KindAccess), resource) or problem)

    @cached_property
    def _named_tiers(self) -> dict[str, list[int]]:
        usable = {
            (e.tier, e.tier_name) for e in self._catalog.of(HyperNode).values() if not e.problem
        }
        tiers: dict[str, list[int]] = {}
        for tier, name in usable:
            tiers.setdefault(name, []).append(tier)
        return tiers

    @cached_property
    def _tiers(self) -> list[int]:
        return sorted({tier for tiers in self._named_tiers.values() for tier in tiers})
