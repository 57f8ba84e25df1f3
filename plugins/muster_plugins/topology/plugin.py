"""Keeps a gang in one domain of some node labels, or where that is only preferred, in few.

Of the domains that fit, the tightest comes first, which leaves the roomy ones for bigger gangs.
A gang that has members bound stays where they are.
"""

from collections.abc import Iterator

import numpy as np

from muster.framework import Change, Counts, Demand, Framework, Mask, Plugin, Room, Subset
from muster.model.nodes import Node


class Topology(Plugin):
    by_template = True

    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_node_subset_fn(_subsets)
        nodes = Change.NODE_ADDED | Change.NODE_REMOVED | Change.NODE_LABELS
        framework.wake_on(nodes | Change.POD_RELEASED)


def _subsets(demand: Demand, room: Room) -> Iterator[Subset] | None:
    wanted = demand.required_topology or demand.preferred_topology
    return _Chooser(demand, room).subsets() if wanted and len(room.nodes) else None


def _domain(node: Node, keys: tuple[str, ...]) -> tuple[str, ...] | None:
    labels = node.labels
    return tuple(labels[key] for key in keys) if labels.keys() >= set(keys) else None


class _Domains:
    """The domains of some labels. Every array but `codes` has one entry for each domain."""

    def __init__(self, keys: tuple[str, ...], demand: Demand, room: Room) -> None:
        groups = room.nodes.group(_domain, keys)
        self.codes = groups.codes
        self.members = room.members(self.codes)
        self.places = np.bincount(self.codes, room.scarcest[0]).astype(np.int64)
        self.values = list(groups.code_of)[: len(self.places)]
        self.exists = np.bincount(self.codes, ~groups.among([None])) > 0
        rows = [at for at in map(room.nodes.snapshot.locate, demand.bound_to) if at is not None]
        self.bound = np.bincount(self.codes[rows], minlength=len(self.places)) * self.exists


class _Chooser:
    def __init__(self, demand: Demand, room: Room) -> None:
        self._demand, self._room = demand, room
        self._outer = _Domains(demand.required_topology, demand, room)
        self._inner = None
        if preferred := demand.preferred_topology:
            self._inner = _Domains((*demand.required_topology, *preferred), demand, room)

    def subsets(self) -> Iterator[Subset]:
        outer, demand = self._outer, self._demand
        candidates = outer.exists.nonzero()[0]
        if outer.bound.any():
            candidates = np.array([outer.bound.argmax()])
        members = outer.members[candidates]
        # Room for every member comes before tightness.
        order = np.lexsort((outer.places[candidates], -members))
        fitting = candidates[order][members[order] >= max(demand.needed, 1)].tolist()
        if self._inner is not None:
            yield from self._compact(self._inner, fitting)
        for code in fitting:
            yield self._subset(code, rank=len(self._room.nodes) + 1)
        if len(fitting) != 1:  # The last one is what a refusal describes: the roomiest.
            roomiest = candidates[members.argmax()] if candidates.size else None
            yield self._subset(roomiest, rank=len(self._room.nodes) + 2)

    def _compact(self, inner: _Domains, fitting: list[int]) -> Iterator[Subset]:
        """Single preferred domains that take the whole gang, then the fewest that do together."""
        outer = self._outer
        parent = np.zeros(len(inner.places), np.int64)
        parent[inner.codes] = outer.codes
        most = int(outer.members[fitting[0]]) if fitting else 0
        best = [code for code in fitting if outer.members[code] == most]
        usable = inner.exists & np.isin(parent, best)
        if not inner.bound.any():
            whole = (usable & (inner.members >= most)).nonzero()[0]
            for code in whole[np.argsort(inner.places[whole], kind="stable")].tolist():
                yield self._subset(parent[code], inner.codes == code, rank=1)
        spans = {code: self._fewest(inner, usable & (parent == code)) for code in best}
        for code, (ranked, count) in sorted(spans.items(), key=lambda span: span[1][1]):
            while 0 < count <= len(ranked):  # Members of mixed sizes may need more than it seemed.
                yield self._subset(code, np.isin(inner.codes, ranked[:count]), rank=count)
                count += 1 + count // 4

    def _fewest(self, inner: _Domains, usable: Mask) -> tuple[Counts, int]:
        """Domains in the order in which to take them, and how many of them should do.

        Those that the gang is in already come first, then the roomiest, and last the tightest that
        takes what is left.
        """
        codes = (usable & ((inner.members > 0) | (inner.bound > 0))).nonzero()[0]
        ranked = codes[np.lexsort((-inner.places[codes], inner.bound[codes] == 0))]
        places, in_use = inner.places[ranked], int((inner.bound[ranked] > 0).sum())
        wanted = min(self._room.scarcest[1], int(places.sum()))
        last = max(int(np.searchsorted(places.cumsum(), wanted)), in_use - 1)
        if in_use <= last < len(ranked):
            enough = places[last:] >= wanted - places[:last].sum()
            tightest = last + int(enough.sum()) - 1
            ranked[[last, tightest]] = ranked[[tightest, last]]
        return ranked, last + 1

    def _subset(self, code: int | None, nodes: Mask | None = None, *, rank: int) -> Subset:
        outer, keys = self._outer, self._demand.required_topology
        allowed = outer.codes == (-1 if code is None else code)
        name = "" if code is None else "/".join(outer.values[code])
        return Subset(allowed if nodes is None else nodes, allowed, rank, " and ".join(keys), name)
