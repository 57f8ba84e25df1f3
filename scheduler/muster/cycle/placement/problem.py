"""An attempt, restated for placement: pod_sets of interchangeable members, and quotas to fill."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from msgspec import Struct, structs

from muster.cycle.work import Resumable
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
from muster.framework.evaluator import PodEvaluator
from muster.framework.snapshot import Nodes
from muster.model.causes import Cause
from muster.model.gangs import GangKey
from muster.model.gpus import Cards
from muster.model.pods import Pod
from muster.model.resources import Resources

Confinement: TypeAlias = Mapping[GangKey, Subset]

# A unit of work is one look at the nodes for one pod_set: about a tenth of a millisecond.
_UNITS_PER_SLICE = 100
_COUNTLESS = 2**31


class PodSet(Struct, frozen=True, eq=False):
    """Members of one gang and role that ask for the same and pass the same predicates."""

    demand: Demand
    role: str
    requests: Resources
    members: list[PodEvaluator]  # One for each member, oldest first.

    @property
    def evaluator(self) -> PodEvaluator:
        return self.members[0]

    def room(self, draft: Snapshot, feasible: Mask) -> int:
        """How many such pods the feasible nodes have resources for."""
        return int(self.copies(Nodes(draft, feasible.nonzero()[0])).sum())

    def copies(self, nodes: Nodes, room: Callable[[NodeRow, str], int] = NodeRow.free) -> Counts:
        copies = np.full(len(nodes), _COUNTLESS)
        for name, amount in self.requests.items():
            np.minimum(copies, nodes.measure(room, name) // amount, out=copies)
        return copies


class Quota(Struct, frozen=True):
    """At least `count` members must be placed from these pod sets."""

    demand: Demand
    role: str
    pod_sets: tuple[int, ...]
    count: int

    def filled(self, counts: Sequence[int]) -> int:
        return sum(counts[pod_set] for pod_set in self.pod_sets)


class Layout(Struct, frozen=True):
    """A draft, and how many members of each pod_set are on it."""

    draft: Snapshot
    counts: tuple[int, ...]


class PlacementProblem:
    def __init__(self, framework: Framework, context: SchedulingContext) -> None:
        self.units = 0
        # The nodes that may be used just now: by each gang, and by any.
        self.confinement: Confinement = {}
        self.among: Mask | None = None
        self.pod_sets: list[PodSet] = []
        self.quotas: list[Quota] = []
        self.rejected: list[tuple[Pod, Cause]] = []  # Members that may go on no node.
        self._framework = framework
        self._context = context
        self._slice_start = 0
        located = map(context.snapshot.locate, context.excluded_nodes)
        self._excluded_rows = [row for row in located if row is not None]

    def sort_members(self) -> Resumable[None]:
        """Run the pre-predicates, and form pod_sets: the hardest to place come first."""
        for demand in self._context.demands:
            pod_sets: dict[Hashable, list[PodEvaluator]] = defaultdict(list)
            last: list[PodEvaluator] = []
            for pod in demand.pods:
                if cause := pod.problem or self._framework.pre_predicate(pod):
                    self.rejected.append((pod, cause))
                elif last and self._framework.by_template and _are_replicas(pod, last[-1].pod):
                    last.append(last[-1].for_replica(pod))
                else:
                    evaluator = self._framework.judge(pod)
                    last = pod_sets[_role(pod, demand), pod.shape.requests, evaluator.signature]
                    last.append(evaluator)
            for members in pod_sets.values():
                pod = members[0].pod
                self.pod_sets.append(PodSet(demand, _role(pod, demand), pod.requests, members))
        if len(self.pod_sets) > 1:
            difficulty = {}
            for pod_set in self.pod_sets:
                difficulty[pod_set] = self._difficulty(pod_set)
                yield from self.spend(1)
            self.pod_sets.sort(key=difficulty.__getitem__)
        for demand in self._context.demands:
            own = [at for at, pod_set in enumerate(self.pod_sets) if pod_set.demand is demand]
            for role, group in demand.quorum.root.groups.items():
                of_role = tuple(at for at in own if self.pod_sets[at].role == role)
                self.quotas.append(Quota(demand, role, of_role, group.min_pods))
            self.quotas.append(Quota(demand, "", tuple(own), demand.needed))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(len(pod_set.members) for pod_set in self.pod_sets)

    @property
    def scope(self) -> Scope:
        return max((pod_set.evaluator.scope for pod_set in self.pod_sets), default=Scope.NODE)

    def start(self, snapshot: Snapshot) -> Layout:
        return Layout(snapshot, (0,) * len(self.pod_sets))

    def unmet(self, counts: Sequence[int]) -> Quota | None:
        return next((quota for quota in self.quotas if quota.filled(counts) < quota.count), None)

    def feasible(
        self, evaluator: PodEvaluator, draft: Snapshot, within: Scope = Scope.CLUSTER
    ) -> Mask:
        mask = evaluator.feasible(draft, within)
        if self.confinement and (subset := self.confinement.get(evaluator.pod.gang_key)):
            mask &= subset.nodes
        return mask if self.among is None else mask & self.among

    def loosen(self) -> None:
        """Let each gang use all the nodes that it is allowed, and not only those it prefers."""
        items = self.confinement.items()
        self.confinement = {key: structs.replace(each, nodes=each.allowed) for key, each in items}

    def lightest_quorum(self, at_least: int = 0) -> tuple[int, ...]:
        """How many of each pod_set fill the quotas with the members that are easiest to place."""
        counts, sizes = [0] * len(self.pod_sets), self.sizes
        for quota in self.quotas:
            missing = quota.count - quota.filled(counts)
            for pod_set in reversed(quota.pod_sets):
                more = max(0, min(missing, sizes[pod_set] - counts[pod_set]))
                counts[pod_set] += more
                missing -= more
        if at_least and sizes and not any(counts):
            counts[-1] = at_least
        return tuple(counts)

    def next_member(self, layout: Layout, pod_set: int) -> PodEvaluator:
        return self.pod_sets[pod_set].members[layout.counts[pod_set]]

    def best_row(self, evaluator: PodEvaluator, draft: Snapshot) -> int | None:
        if self.confinement or self.among is not None or self._excluded_rows or not len(draft):
            rows = self.feasible(evaluator, draft).nonzero()[0]
            return int(rows[self.merit(evaluator, draft, rows).argmax()]) if rows.size else None
        merits = evaluator.merits(draft)
        best = int(merits.argmax())
        return best if merits[best] > -np.inf else None

    def merit(self, evaluator: PodEvaluator, draft: Snapshot, rows: Rows) -> Scores:
        scores = evaluator.scores(draft, rows)
        if self._excluded_rows:
            scores[np.isin(rows, self._excluded_rows)] = -np.inf
        return scores

    def place(self, layout: Layout, pod_set: int, row: int, cards: Cards) -> Layout:
        counts, pod = layout.counts, self.next_member(layout, pod_set).pod
        draft = layout.draft.with_pod(structs.replace(pod, cards=cards) if cards else pod, row)
        return Layout(draft, (*counts[:pod_set], counts[pod_set] + 1, *counts[pod_set + 1 :]))

    def spend(self, units: int) -> Resumable[None]:
        self.units += units
        if self.units - self._slice_start >= _UNITS_PER_SLICE:
            self._slice_start = self.units
            yield

    def _difficulty(self, pod_set: PodSet) -> tuple[bool, float, list[int]]:
        """Lots that others can open nodes for go last. Then the fewer places, the earlier."""
        snapshot = self._context.snapshot
        nodes = Nodes(snapshot, pod_set.evaluator.feasible(snapshot).nonzero()[0])
        shares = [nodes.free(name) / amount for name, amount in pod_set.requests.items()]
        places = float(np.minimum.reduce(shares).sum())
        return (
            pod_set.evaluator.relaxes,
            places,
            [-amount for _, amount in pod_set.evaluator.pod.shape.requests],
        )


def _are_replicas(pod: Pod, other: Pod) -> bool:
    alike = pod.shape is other.shape and not pod.shape.claims
    return alike and pod.labels == other.labels and pod.annotations == other.annotations


def _role(pod: Pod, demand: Demand) -> str:
    return pod.role if pod.role in demand.quorum.root.groups else ""
