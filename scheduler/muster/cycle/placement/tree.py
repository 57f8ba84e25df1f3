"""The quorum tree of gangs with sub-groups, restated for placement. Nothing here reads a draft."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct

from muster.cycle.work import Resumable, Work
from muster.framework import Counts, Demand, Snapshot
from muster.framework.columns import Rows
from muster.framework.domains import Domains
from muster.model.quorum import Group, Path

# A lower bound on what a group takes: so many pods of each kind, and groups of each footprint.
Needs: TypeAlias = Mapping["int | Footprint", int]

_NO_ROWS: Rows = np.zeros(0, np.intp)


class Members(NamedTuple):
    """What the tree knows of a pod set. A kind or a template is named by its first pod set."""

    size: int
    kind: int  # Equal for those of one gang that ask for the same resources,
    template: int  # and this for those that the predicates cannot tell apart either.
    relaxes: bool


class Footprint(Struct, frozen=True, eq=False):
    """What a group needs within one domain. Groups that need the same share one footprint."""

    domains: Domains
    home: int | None  # The domain of its bound members.
    needs: Needs

    def copies(self, fits: Mapping[int, Counts]) -> Counts:
        """At most how many such groups each domain takes, if so many pods fit each node."""
        domains = self.domains
        copies = domains.exists * 2**31
        for what, count in self.needs.items():
            if isinstance(what, Footprint):
                wider = domains.codes[what.domains.samples]
                room = np.bincount(wider, what.copies(fits), len(copies)).astype(np.int64)
            else:
                room = domains.total(fits[what])
            np.minimum(copies, room // count, out=copies)
        return copies if self.home is None else copies * (np.arange(len(copies)) == self.home)


class Subtree(Struct, frozen=True, eq=False):
    path: Path  # It starts with the gang's place among the demands.
    own: Sequence[int]  # Its pod sets, the hardest to place first,
    pod_sets: Sequence[int]  # and those with the ones of the groups below it.
    children: Sequence["Subtree"]  # In the order in which to place them. Twins are neighbours.
    twins_end: Mapping[int, int]  # The index after the last child of each `twin`.
    min_pods: int
    min_groups: int  # How many of the `optional` children it needs.
    optional: bool  # Others can stand in for it, and it is not satisfied yet.
    size: int
    needed: int
    tops_up: bool  # Its children's minimums do not reach its own.
    complete: bool  # It has enough members to be satisfied.
    footprint: Footprint
    confined: bool  # It has a required topology of its own.
    preferred: Sequence[Domains]
    nearest: Domains  # By every key that it or a group above it names.
    bound: Rows
    kinds: Mapping[int, tuple[int, frozenset[int]]]  # How many pods of each, and their templates.
    twin: int  # Equal for groups that could swap places.
    urgency: tuple[bool, bool, bool]  # Lower is placed earlier.

    @property
    def has_topology(self) -> bool:
        return self.confined or bool(self.preferred)

    @property
    def needs_domains(self) -> bool:
        return any(each.has_topology for each in self.walk())

    def placed(self, counts: Sequence[int]) -> int:
        return sum([counts[at] for at in self.pod_sets])

    def signature(self, snapshot: Snapshot) -> Hashable:
        """What this group asks, in terms that hold from one cycle to the next."""
        keys = self.footprint.domains.keys, *(each.keys for each in self.preferred)
        rows = self.bound.tolist() if self.has_topology else ()
        bound = tuple(sorted([snapshot.row(at).node.name for at in rows]))
        counts = len(self.children), self.min_pods, self.min_groups, self.optional
        return *counts, tuple(self.own), keys, bound

    def walk(self) -> Iterator["Subtree"]:
        yield self
        for child in self.children:
            yield from child.walk()


class _Above(NamedTuple):
    """The topology of a group and of those above it."""

    required: Domains
    nearest: Domains
    preferred: tuple[tuple[str, ...], ...] = ()


class TreeBuilder:
    def __init__(
        self,
        work: Work,
        demands: Mapping[str, Demand],
        pod_sets: Sequence[tuple[Path, Members]],
        snapshot: Snapshot,
        everywhere: Domains,
    ) -> None:
        self._work, self._demands, self._everywhere = work, demands, everywhere
        self._members = [members for _, members in pod_sets]
        self._own: dict[Path, list[int]] = defaultdict(list)
        for at, (path, _) in enumerate(pod_sets):
            self._own[path].append(at)
        self._bound: dict[Path, list[int]] = defaultdict(list)
        for name, demand in demands.items():
            for pod in demand.bound:
                path, row = (name, *demand.quorum.path(pod)), snapshot.locate(pod.node)
                for depth in range(2, len(path) + 1) if row is not None else ():
                    self._bound[path[:depth]].append(row or 0)
        self._footprints: dict[Hashable, Footprint] = {}
        self._twins: dict[Hashable, int] = {}

    def build(self, quorum: Group) -> Resumable[Subtree]:
        return self._subtree(quorum, (), _Above(self._everywhere, self._everywhere), optional=False)

    def _subtree(
        self, group: Group, path: Path, above: _Above, *, optional: bool
    ) -> Resumable[Subtree]:
        yield from self._work.spend(load=0.5)
        here, preferred = self._topology(group, path, above)
        children, choices, satisfied = list[Subtree](), 0, 0
        for name, each in group.groups.items():
            may_lack = group.min_groups is not None and not each.essential
            child = yield from self._subtree(each, (*path, name), here, optional=may_lack)
            choices += may_lack
            satisfied += may_lack and child.complete and not child.needed
            if child.size if child.complete else not may_lack:
                children.append(child)
        min_groups = max(min(group.min_groups or 0, choices) - satisfied, 0)
        children.sort(key=self._order)

        own = self._own.get(path, [])
        pod_sets = [*own, *(at for child in children for at in child.pod_sets)]
        kinds = self._kinds(pod_sets)
        size = sum(count for count, _ in kinds.values())
        below = _least([(each.needed, each.optional) for each in children], min_groups)
        needed = max(group.min_pods, below)
        complete = size >= needed and all(each.complete for each in children)
        complete &= sum(each.optional for each in children) >= min_groups
        needs = _needs(children, min_groups)
        for kind, (count, _) in kinds.items():
            needs[kind] = max(needs[kind], needed - (size - count))

        confined = len(path) > 1 and here.required is not above.required
        bound = np.array(self._bound[path], np.intp) if path in self._bound else _NO_ROWS
        home = here.required.home(bound) if confined else None
        key = here.required, home, frozenset((+needs).items())
        footprint = self._footprints.setdefault(key, Footprint(here.required, home, +needs))
        optional &= needed > 0
        templates = tuple([self._members[at] for at in own])
        likeness = footprint, group.min_pods, min_groups, optional, templates, tuple(preferred)
        inner = tuple([each.twin for each in children]), bound.tobytes() if preferred else b""
        return Subtree(
            path,
            own,
            pod_sets,
            children,
            {child.twin: at + 1 for at, child in enumerate(children)},
            group.min_pods,
            min_groups,
            optional,
            size,
            needed,
            group.min_pods > below,
            complete,
            footprint,
            confined,
            preferred,
            here.nearest,
            bound,
            kinds,
            self._twins.setdefault((likeness, inner), len(self._twins)),
            (
                any(self._members[at].relaxes for at in pod_sets),
                home is None and all(each.urgency[1] for each in children),
                not confined and all(each.urgency[2] for each in children),
            ),
        )

    def _topology(self, group: Group, path: Path, above: _Above) -> tuple[_Above, list[Domains]]:
        """A gang's own domain comes from its subset of the nodes, so here it only names paths."""
        is_gang = len(path) == 1
        stated = self._demands[path[0]] if is_gang else group
        required, preferred = stated.required_topology, stated.preferred_topology
        if not (required or preferred):
            return above, []
        # A key that is a level of a list above stands for that level's whole path.
        wider = [
            key
            for keys in above.preferred
            if (first := (*required, *preferred)[0]) in keys
            for key in keys[: keys.index(first)]
        ]
        domains = above.required.divided(wider if required else (), required=False)
        domains = domains.divided(required, required=not is_gang)
        nearest = above.nearest.divided((*wider, *required, *preferred), required=False)
        levels = [] if is_gang else domains.divided(wider, required=False).levels(preferred)
        return _Above(domains, nearest, (*above.preferred, preferred)), levels

    def _kinds(self, pod_sets: Sequence[int]) -> dict[int, tuple[int, frozenset[int]]]:
        counts, templates = Counter[int](), defaultdict(set)
        for at in pod_sets:
            size, kind, template, _ = self._members[at]
            counts[kind] += size
            templates[kind].add(template)
        return {kind: (count, frozenset(templates[kind])) for kind, count in counts.items()}

    @staticmethod
    def _order(child: Subtree) -> tuple[object, ...]:
        """Groups with the least choice go first. Of optional ones, the nearest to satisfied."""
        hardest = (
            (child.needed,) if child.optional else (min(child.kinds, default=0), -child.needed)
        )
        return *child.urgency, child.optional, hardest, child.twin


def _least(amounts: Sequence[tuple[int, bool]], min_groups: int) -> int:
    """The least that the required children, and so many optional ones, need together."""
    optional = sorted([amount for amount, is_optional in amounts if is_optional])
    return sum([amount for amount, _ in amounts]) - sum(optional[min_groups:])


def _needs(children: Sequence[Subtree], min_groups: int) -> Counter["int | Footprint"]:
    amounts: dict[int | Footprint, list[tuple[int, bool]]] = defaultdict(list)
    for child in children:
        for what, count in child.footprint.needs.items():
            amounts[what].append((count, child.optional))
        if child.confined and child.needed:
            amounts[child.footprint].append((1, child.optional))
    optional, needs = sum(child.optional for child in children), Counter["int | Footprint"]()
    for what, some in amounts.items():
        without = optional - sum(is_optional for _, is_optional in some)
        needs[what] = _least(some, max(min_groups - without, 0))
    return needs
