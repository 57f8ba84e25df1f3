"""The domains that Volcano's HyperNodes define.

A HyperNode holds only HyperNodes of lower tiers, so members that form a cycle cannot loop.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from weakref import WeakKeyDictionary

from muster.framework import Catalog, Groups, Nodes
from muster.model.nodes import Node
from muster.model.patterns import searcher
from muster.model.selectors import LabelSelector
from muster.model.topologies import HyperNode, HyperNodeMembers

_trees: "WeakKeyDictionary[Catalog, tuple[int, _Tree]]" = WeakKeyDictionary()  # With the epoch.


def hyper_node_domains(nodes: Nodes, tier: int) -> Groups:
    """Nodes by the highest HyperNode that holds them, of those up to this tier."""
    catalog = nodes.snapshot.catalog
    epoch, known = catalog.epoch(HyperNode), _trees.get(catalog)
    if known is None or known[0] != epoch:
        known = _trees[catalog] = epoch, _Tree(catalog.of(HyperNode))
    return nodes.group(_domain, known[1], tier)


class _Selectors:
    """Finds the HyperNodes that select an object, without asking each of them in turn."""

    def __init__(self, members: Mapping[str, HyperNodeMembers]) -> None:
        self._by_name: dict[str, list[str]] = defaultdict(list)
        # By a label that the selector needs, or by None if no one value is needed.
        self._by_label: dict[object, list[tuple[LabelSelector, str]]] = defaultdict(list)
        for holder, each in members.items():
            for name in each.names:
                self._by_name[name].append(holder)
            for selector in each.selectors:
                needed = next((r for r in selector.requirements if r.operator == "In"), None)
                for label in [(needed.key, v) for v in needed.values] if needed else [None]:
                    self._by_label[label].append((selector, holder))
        self._by_pattern = [holder for holder, each in members.items() for _ in each.patterns]
        self._search = searcher(tuple(p for each in members.values() for p in each.patterns))

    def holders(self, name: str, labels: Mapping[str, str]) -> Iterator[str]:
        yield from self._by_name.get(name, ())
        yield from (self._by_pattern[at] for at in self._search(name))
        for label in (None, *labels.items()) if self._by_label else ():
            candidates = self._by_label.get(label, ())
            yield from (holder for selector, holder in candidates if selector.matches(labels))


class _Tree:
    def __init__(self, hyper_nodes: Mapping[str, HyperNode]) -> None:
        self._hyper_nodes = hyper_nodes = dict(hyper_nodes)
        self._of_nodes = _Selectors({name: each.nodes for name, each in hyper_nodes.items()})
        self._parents: dict[str, str] = {}  # Of several, the nearest, and then the first by name.
        selectors = _Selectors({name: each.hyper_nodes for name, each in hyper_nodes.items()})
        for name, child in hyper_nodes.items():
            holders = (
                (hyper_nodes[h].tier, h) for h in selectors.holders(name, dict(child.labels))
            )
            if above := [each for each in holders if each[0] > child.tier]:
                self._parents[name] = min(above)[1]

    def highest(self, node: Node, tier: int) -> str | None:
        found = []
        for holder in self._of_nodes.holders(node.name, node.labels):
            name: str | None = holder
            while name and (its_tier := self._hyper_nodes[name].tier) <= tier:
                found.append((-its_tier, name))
                name = self._parents.get(name)
        return min(found)[1] if found else None


def _domain(node: Node, tree: _Tree, tier: int) -> str | None:
    return tree.highest(node, tier)
