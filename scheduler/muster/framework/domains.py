"""Topology domains, and the order in which a gang or a sub-group tries them.

Of the domains that fit, the tightest comes first, which leaves the roomy ones for bigger gangs.
Members that are bound already keep the others in their domain.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from muster.framework.columns import Counts, Mask, Recent, Rows
from muster.framework.plans import Demand
from muster.framework.snapshot import Groups
from muster.framework.subsets import Room, Subset


class _Key(NamedTuple):
    key: str
    required: bool
    codes: Counts
    names: list[object]


class Numbering:
    """Gives distinct paths consecutive codes. That takes a sort, so it is kept between cycles."""

    def __init__(self) -> None:
        self._paths: Counts = np.zeros(0, np.int64)
        self._result: tuple[Rows, Counts] = np.zeros(0, np.intp), self._paths

    def of(self, paths: Counts) -> tuple[Rows, Counts]:
        """A node for each code, and the code of each node."""
        if not np.array_equal(paths, self._paths):
            _, samples, codes = np.unique(paths, return_index=True, return_inverse=True)
            self._paths, self._result = paths, (samples, codes)
        return self._result


class Domains:
    """Nodes grouped by the whole path of some topology keys. Codes are in the order of paths."""

    def __init__(
        self, size: int, source: Callable[[str], Groups], numberings: Recent[Numbering]
    ) -> None:
        """With no key yet, all nodes are in one domain."""
        self.codes: Counts = np.zeros(size, np.int64)  # For each node.
        self.samples: Rows = np.zeros(min(size, 1), np.intp)  # For each code, one of its nodes,
        self.exists: Mask = np.ones(min(size, 1), np.bool_)  # and whether those are in a domain.
        self.rule = ""
        self._keys: tuple[_Key, ...] = ()
        self._source = source
        self._numberings = numberings
        self._divided: dict[tuple[str, bool], Domains] = {}

    @property
    def keys(self) -> tuple[tuple[str, bool], ...]:
        return tuple((each.key, each.required) for each in self._keys)

    def divided(self, keys: Iterable[str], *, required: bool = True) -> "Domains":
        """One level down for each key. A node that lacks a `required` key is in no domain."""
        domains = self
        for key in keys:
            if not any(each.key == key and each.required >= required for each in domains._keys):
                if (key, required) not in domains._divided:
                    domains._divided[key, required] = domains._by(key, required)
                domains = domains._divided[key, required]
        return domains

    def levels(self, keys: Sequence[str]) -> list["Domains"]:
        """The distinct levels below this one, the widest first."""
        levels = dict.fromkeys(self.divided(keys[: at + 1]) for at in range(len(keys)))
        return [each for each in levels if each is not self]

    def total(self, amounts: Counts | Mask) -> Counts:
        return np.bincount(self.codes, amounts, len(self.samples)).astype(np.int64)

    def count(self, rows: Rows) -> Counts:
        return np.bincount(self.codes[rows], minlength=len(self.samples)) * self.exists

    def home(self, rows: Rows) -> int | None:
        """The domain that has most of these nodes."""
        counts = self.count(rows) if len(rows) else None
        return int(counts.argmax()) if counts is not None and counts.any() else None

    def name(self, code: int) -> str:
        names = {each.key: each.names[each.codes[self.samples[code]]] for each in self._keys}
        return "/".join([str(name) for name in names.values() if name is not None])

    def _by(self, key: str, required: bool) -> "Domains":
        groups, new = self._source(key), Domains(0, self._source, self._numberings)
        paths = self.codes * len(groups.code_of) + groups.codes
        numbering = self._numberings[(*(each.key for each in self._keys), key)]
        new.samples, new.codes = numbering.of(paths)
        new.exists = self.exists[self.codes[new.samples]]
        if required:
            new.exists &= groups.codes[new.samples] != groups.code_of.get(None, -1)
        new._keys = *self._keys, _Key(key, required, groups.codes, list(groups.code_of))
        names = [each.key for each in new._keys if each.required]
        new.rule = " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
        return new


class _Level:
    """The room in each domain of one level."""

    def __init__(self, domains: Domains, room: Room, bound: Rows) -> None:
        self.domains = domains
        self.members = room.members(domains.codes)
        self.places = domains.total(room.scarcest[0])
        self.bound = domains.count(bound)

    def tightest_first(self, usable: Mask) -> Counts:
        codes = usable.nonzero()[0]
        return codes[np.argsort(self.places[codes], kind="stable")]

    def inside(self, wider: "_Level", codes: Counts | list[int]) -> Mask:
        chosen = np.zeros(len(wider.places), np.bool_)
        chosen[codes] = True
        return self.domains.exists & chosen[wider.domains.codes[self.domains.samples]]


class _Span(NamedTuple):
    """Some domains of one level."""

    rank: int
    level: _Level
    codes: Counts


class DomainChoice:
    def __init__(
        self, required: Domains, preferred: Sequence[Domains], room: Room, bound: Rows
    ) -> None:
        """`bound` has the node of each bound member."""
        self._room, self._bound, self._preferred = room, bound, preferred
        self._outer = _Level(required, room, bound)
        self._candidates = required.exists.copy()
        if (home := required.home(bound)) is not None:
            self._candidates = np.arange(len(required.exists)) == home
        # Each step by which a preference widens outranks any number of domains.
        self._step = len(required.codes) + 1
        self._last_rank = max(len(preferred), 1) ** 2 * self._step

    def fitting(self, needed: int, usable: Mask | bool = True) -> list[int]:
        """The required domains that may do. Room for every member comes before tightness."""
        outer = self._outer
        codes = (self._candidates & usable & (outer.members >= max(needed, 1))).nonzero()[0]
        best_first: list[int] = codes[
            np.lexsort((outer.places[codes], -outer.members[codes]))
        ].tolist()
        return best_first

    def subsets(self, fitting: list[int], compared: int | None = None) -> Iterator[Subset]:
        """Best first. The spans of so many domains are `compared` at a time, or else of all."""
        for rank, level, codes in self._spans(fitting, compared) if self._preferred else ():
            outer = self._outer.domains.codes[level.domains.samples[codes[0]]]
            nodes = level.domains.codes
            mask = nodes == codes[0] if len(codes) == 1 else np.isin(nodes, codes)
            yield self._subset(int(outer), rank, mask)
        for code in fitting:
            yield self._subset(code, self._last_rank)

    def roomiest(self, usable: Mask | bool = True) -> Subset:
        """The required domain that comes nearest, for a refusal to describe."""
        codes = (self._candidates & usable).nonzero()[0]
        code = int(codes[self._outer.members[codes].argmax()]) if codes.size else None
        return self._subset(code, self._last_rank + 1)

    @cached_property
    def _levels(self) -> list[_Level]:
        return [self._outer, *(_Level(each, self._room, self._bound) for each in self._preferred)]

    def _spans(self, fitting: list[int], compared: int | None) -> Iterator[_Span]:
        """One domain of the narrowest level, else few within one of the next, and so on."""
        if not fitting:
            return
        levels, outer = self._levels, self._outer
        most = outer.members[fitting[0]]
        best = np.array(fitting)[outer.members[fitting] == most]
        for depth, level in reversed(list(enumerate(levels))):
            usable = level.inside(outer, best) & (level.members >= most)
            if depth and level.bound.any():
                usable &= level.bound == level.bound.sum()
            whole = level.tightest_first(usable)
            if level is levels[-1]:
                yield from (_Span(1, level, whole[at : at + 1]) for at in range(len(whole)))
                continue
            for start in range(0, len(whole), batch := compared or max(len(whole), 1)):
                spans = [self._within(depth, code) for code in whole[start : start + batch]]
                yield from heapq.merge(*spans, key=lambda span: span.rank)

    def _within(self, depth: int, code: int) -> Iterator[_Span]:
        """As few domains as seem to do at each level below, and then ever more."""
        below, chosen, fewest = self._levels[depth:], np.array([code]), []
        for wider, level in pairwise(below):
            ranked, count = self._fewest(level, level.inside(wider, chosen))
            fewest.append((level, ranked, count))
            chosen = ranked[:count]
        first = (len(below) - 2) * len(self._preferred)
        for widened, (level, ranked, count) in enumerate(reversed(fewest), first):
            while 0 < count <= len(ranked):  # Members of mixed sizes may need more than it seemed.
                yield _Span(widened * self._step + count, level, ranked[:count])
                count += 1 + count // 4
        if depth:
            yield _Span((first + len(fewest)) * self._step - 1, below[0], np.array([code]))

    def _fewest(self, level: _Level, usable: Mask) -> tuple[Counts, int]:
        """Domains in the order in which to take them, and how many of them should do.

        Those that the gang is in already come first, then the roomiest, and last the tightest that
        takes what is left.
        """
        codes = (usable & ((level.members > 0) | (level.bound > 0))).nonzero()[0]
        ranked = codes[np.lexsort((-level.places[codes], level.bound[codes] == 0))]
        places, in_use = level.places[ranked], int((level.bound[ranked] > 0).sum())
        wanted = min(self._room.scarcest[1], int(places.sum()))
        last = max(int(np.searchsorted(places.cumsum(), wanted)), in_use - 1)
        if in_use <= last < len(ranked):
            enough = places[last:] >= wanted - places[:last].sum()
            tightest = last + int(enough.sum()) - 1
            ranked[[last, tightest]] = ranked[[tightest, last]]
        return ranked, last + 1

    def _subset(self, code: int | None, rank: int, nodes: Mask | None = None) -> Subset:
        domains = self._outer.domains
        allowed = domains.codes == (-1 if code is None else code)
        name = "" if code is None else domains.name(code)
        return Subset(allowed if nodes is None else nodes, allowed, rank, domains.rule, name)


def subsets_for_gang(everywhere: Domains, demand: Demand, room: Room) -> Iterator[Subset]:
    required = everywhere.divided(demand.required_topology)
    rows = [at for at in map(room.nodes.snapshot.locate, demand.bound_to) if at is not None]
    preferred = required.levels(demand.preferred_topology)
    choice = DomainChoice(required, preferred, room, np.array(rows, np.intp))
    yield from choice.subsets(fitting := choice.fitting(demand.needed))
    if len(fitting) != 1:  # The last one is what a refusal describes.
        yield choice.roomiest()
