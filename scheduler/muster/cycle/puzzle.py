"""An attempt, restated for placement: lots of interchangeable members, and quotas to fill."""

from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
from msgspec import Struct, structs

from muster.framework import (
    Demand,
    Framework,
    Mask,
    NodeRow,
    SchedulingContext,
    Scope,
    Scores,
    Snapshot,
    Subset,
)
from muster.framework.columns import Counts, Rows
from muster.framework.judge import Judge
from muster.framework.snapshot import Nodes
from muster.model.causes import Cause
from muster.model.gangs import GangKey
from muster.model.gpus import Cards
from muster.model.pods import Pod
from muster.model.resources import Resources

T = TypeVar("T")

# Work that yields now and then, so that its driver can let other tasks run, and returns a T.
Sliced: TypeAlias = Generator[None, None, T]

Confinement: TypeAlias = Mapping[GangKey, Subset]

# A unit of work is one look at the nodes for one lot: about a tenth of a millisecond.
_UNITS_PER_SLICE = 100
_COUNTLESS = 2**31


class Lot(Struct, frozen=True, eq=False):
    """Members of one gang and role that ask for the same and pass the same predicates."""

    demand: Demand
    role: str
    requests: Resources
    judges: list[Judge]  # One for each member, oldest first.

    @property
    def judge(self) -> Judge:
        return self.judges[0]

    def room(self, draft: Snapshot, feasible: Mask) -> int:
        """How many such pods the feasible nodes have resources for."""
        return int(self.copies(Nodes(draft, feasible.nonzero()[0])).sum())

    def copies(self, nodes: Nodes, room: Callable[[NodeRow, str], int] = NodeRow.free) -> Counts:
        copies = np.full(len(nodes), _COUNTLESS)
        for name, amount in self.requests.items():
            np.minimum(copies, nodes.measure(room, name) // amount, out=copies)
        return copies


class Quota(Struct, frozen=True):
    """At least `count` members must be placed from these lots: a quorum, or a role's minimum."""

    demand: Demand
    role: str
    lots: tuple[int, ...]
    count: int

    def filled(self, counts: Sequence[int]) -> int:
        return sum(counts[lot] for lot in self.lots)


class Layout(Struct, frozen=True):
    """A draft, and how many members of each lot are on it."""

    draft: Snapshot
    counts: tuple[int, ...]


class Puzzle:
    def __init__(self, framework: Framework, context: SchedulingContext) -> None:
        self.units = 0
        # The nodes that may be used just now: by each gang, and by any.
        self.confinement: Confinement = {}
        self.among: Mask | None = None
        self.lots: list[Lot] = []
        self.quotas: list[Quota] = []
        self.barred: list[tuple[Pod, Cause]] = []  # Members that may go on no node.
        self._framework = framework
        self._context = context
        self._slice_start = 0
        located = map(context.snapshot.locate, context.excluded_nodes)
        self._shunned_rows = [row for row in located if row is not None]

    def sort_members(self) -> Sliced[None]:
        """Run the pre-predicates, and form lots: the hardest to place come first."""
        for demand in self._context.demands:
            lots: dict[Hashable, list[Judge]] = defaultdict(list)
            last: list[Judge] = []
            for pod in demand.pods:
                if cause := pod.problem or self._framework.pre_predicate(pod):
                    self.barred.append((pod, cause))
                elif last and self._framework.by_template and _are_twins(pod, last[-1].pod):
                    last.append(last[-1].for_twin(pod))
                else:
                    judge = self._framework.judge(pod)
                    last = lots[_role(pod, demand), pod.shape.requests, judge.signature]
                    last.append(judge)
            for judges in lots.values():
                pod = judges[0].pod
                self.lots.append(Lot(demand, _role(pod, demand), pod.requests, judges))
        if len(self.lots) > 1:
            difficulty = {}
            for lot in self.lots:
                difficulty[lot] = self._difficulty(lot)
                yield from self.spend(1)
            self.lots.sort(key=difficulty.__getitem__)
        for demand in self._context.demands:
            own = [at for at, lot in enumerate(self.lots) if lot.demand is demand]
            for role, group in demand.quorum.root.groups.items():
                of_role = tuple(at for at in own if self.lots[at].role == role)
                self.quotas.append(Quota(demand, role, of_role, group.min_pods))
            self.quotas.append(Quota(demand, "", tuple(own), demand.needed))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(len(lot.judges) for lot in self.lots)

    @property
    def scope(self) -> Scope:
        return max((lot.judge.scope for lot in self.lots), default=Scope.NODE)

    def start(self, snapshot: Snapshot) -> Layout:
        return Layout(snapshot, (0,) * len(self.lots))

    def unmet(self, counts: Sequence[int]) -> Quota | None:
        return next((quota for quota in self.quotas if quota.filled(counts) < quota.count), None)

    def feasible(self, judge: Judge, draft: Snapshot, within: Scope = Scope.CLUSTER) -> Mask:
        mask = judge.feasible(draft, within)
        if self.confinement and (subset := self.confinement.get(judge.pod.gang_key)):
            mask &= subset.nodes
        return mask if self.among is None else mask & self.among

    def loosen(self) -> None:
        """Let each gang use all the nodes that it is allowed, and not only those it prefers."""
        items = self.confinement.items()
        self.confinement = {key: structs.replace(each, nodes=each.allowed) for key, each in items}

    def lightest_quorum(self, at_least: int = 0) -> tuple[int, ...]:
        """How many of each lot fill the quotas with the members that are easiest to place."""
        counts, sizes = [0] * len(self.lots), self.sizes
        for quota in self.quotas:
            missing = quota.count - quota.filled(counts)
            for lot in reversed(quota.lots):
                more = max(0, min(missing, sizes[lot] - counts[lot]))
                counts[lot] += more
                missing -= more
        if at_least and sizes and not any(counts):
            counts[-1] = at_least
        return tuple(counts)

    def next_member(self, layout: Layout, lot: int) -> Judge:
        return self.lots[lot].judges[layout.counts[lot]]

    def best_row(self, judge: Judge, draft: Snapshot) -> int | None:
        if self.confinement or self.among is not None or self._shunned_rows or not len(draft):
            rows = self.feasible(judge, draft).nonzero()[0]
            return int(rows[self.merit(judge, draft, rows).argmax()]) if rows.size else None
        merits = judge.merits(draft)
        best = int(merits.argmax())
        return best if merits[best] > -np.inf else None

    def merit(self, judge: Judge, draft: Snapshot, rows: Rows) -> Scores:
        scores = judge.scores(draft, rows)
        if self._shunned_rows:
            scores[np.isin(rows, self._shunned_rows)] = -np.inf
        return scores

    def place(self, layout: Layout, lot: int, row: int, cards: Cards) -> Layout:
        counts, pod = layout.counts, self.next_member(layout, lot).pod
        draft = layout.draft.with_pod(structs.replace(pod, cards=cards) if cards else pod, row)
        return Layout(draft, (*counts[:lot], counts[lot] + 1, *counts[lot + 1 :]))

    def spend(self, units: int) -> Sliced[None]:
        self.units += units
        if self.units - self._slice_start >= _UNITS_PER_SLICE:
            self._slice_start = self.units
            yield

    def _difficulty(self, lot: Lot) -> tuple[bool, float, list[int]]:
        """Lots that others can open nodes for go last. Then the fewer places, the earlier."""
        snapshot = self._context.snapshot
        nodes = Nodes(snapshot, lot.judge.feasible(snapshot).nonzero()[0])
        shares = [nodes.free(name) / amount for name, amount in lot.requests.items()]
        places = float(np.minimum.reduce(shares).sum())
        return lot.judge.relaxes, places, [-amount for _, amount in lot.judge.pod.shape.requests]


def _are_twins(pod: Pod, other: Pod) -> bool:
    alike = pod.shape is other.shape and not pod.shape.claims
    return alike and pod.labels == other.labels and pod.annotations == other.annotations


def _role(pod: Pod, demand: Demand) -> str:
    return pod.role if pod.role in demand.quorum.root.groups else ""
