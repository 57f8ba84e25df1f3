"""Topology that objects define: the levels of KAI's Topology, and Volcano's tiers of HyperNodes.

A gang names these in its topology keys, beside node labels. Each such key has a space, which no
label has. `state/gangs/topologies.py` turns them into node labels and numbered tiers, and only
those reach a cycle.
"""

import re

from msgspec import Struct

from muster.model.catalog import Entry
from muster.model.selectors import LabelSelector

# As kubectl takes them.
TOPOLOGIES = "topologies.kai.scheduler"
HYPER_NODES = "hypernodes.topology.volcano.sh"

TIER = "HyperNode tier "  # Then a number. Nodes share a value if one such HyperNode holds them.
NAMED_TIER = "HyperNode tier named "
ANY_TIER = "HyperNode of any tier"
_LEVEL = re.compile(r"level (\S+) of Topology (\S*)")


class Level(Struct, frozen=True, rename="camel"):
    node_label: str
    alias: str = ""


class Topology(Entry, frozen=True):
    levels: tuple[Level, ...]  # The widest first.
    problem: str = ""

    def path_to(self, level: str) -> tuple[str, ...]:
        """The node labels down to a level, named by label or alias. Empty if there is none."""
        found = (
            at for at, each in enumerate(self.levels) if level in (each.node_label, each.alias)
        )
        return tuple(each.node_label for each in self.levels[: next(found, -1) + 1])


class HyperNodeMembers(Struct, frozen=True):
    """The nodes, or the HyperNodes, that any of these selects."""

    names: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    selectors: tuple[LabelSelector, ...] = ()


class HyperNode(Entry, frozen=True):
    tier: int  # Lower tiers are closer. A HyperNode holds only those of lower tiers than its own.
    tier_name: str = ""
    labels: tuple[tuple[str, str], ...] = ()
    nodes: HyperNodeMembers = HyperNodeMembers()
    hyper_nodes: HyperNodeMembers = HyperNodeMembers()
    problem: str = ""  # Why it holds nothing.


def level_key(topology: str, level: str) -> str:
    """Without a `topology`, the key stands for that level of whichever Topology has it."""
    return f"level {level} of Topology {topology}"


def level_of(key: str) -> tuple[str, str] | None:
    """The Topology and the level that a key names."""
    match = _LEVEL.fullmatch(key)
    return (match[2], match[1]) if match else None


def tier_of(key: str) -> int | None:
    number = key.removeprefix(TIER)
    return int(number) if number != key and number.isdecimal() else None
