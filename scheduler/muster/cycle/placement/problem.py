"""An attempt, restated for placement: its pod sets, the quorum to meet, and the nodes on offer."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct, structs

from muster.cycle.placement.pod_sets import PodSet, by_template, hardest_first, interchangeable
from muster.cycle.placement.scorecard import Look, confiners, scorecard_of
from muster.cycle.placement.tree import Members, Subtree, TreeBuilder
from muster.cycle.work import Resumable, Work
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
from muster.framework.columns import Rows
from muster.framework.evaluator import PodEvaluator
from muster.framework.snapshot import Nodes
from muster.model.causes import Cause
from muster.model.gangs import GangKey
from muster.model.gpus import Cards
from muster.model.pods import Pod
from muster.model.quorum import Group, Path, Tally
from muster.model.resources import times, total

# For each gang that a plugin restricts, the subset of the nodes in which it is being tried.
Subsets: TypeAlias = Mapping[GangKey, Subset]


class Span(NamedTuple):
    """Consecutive members of a pod set that are in the same group of the quorum."""

    pod_set: int
    start: int
    size: int

    def placed(self, counts: Sequence[int]) -> int:
        return max(min(counts[self.pod_set] - self.start, self.size), 0)


class Shortfall(Struct, frozen=True):
    """A group of one gang's quorum that has fewer members placed than its minimum."""

    demand: Demand
    path: Path  # Within the gang. It is empty for the gang as a whole.
    minimum: int
    placed: int
    pod_sets: list[int]  # Those that have members in the group.


class Layout(Struct, frozen=True):
    """A draft, and how many members of each pod set are on it."""

    draft: Snapshot
    counts: tuple[int, ...]
    places: Mapping[Subtree, Subset] = {}  # The nodes that each sub-group has been given.


class PlacementProblem:
    def __init__(self, framework: Framework, context: SchedulingContext) -> None:
        self.work = Work(framework.stopwatch, context)
        # The nodes that may be used just now: by each gang, and by any.
        self.subsets: Subsets = {}
        self.among: Mask | None = None
        self.pod_sets: list[PodSet] = []
        self.templates: dict[int, PodSet] = {}  # One pod set of each.
        self.sizes: tuple[int, ...] = ()
        self.scope = Scope.NODE  # How far the members' predicates look.
        self.reach = Scope.NODE  # The same, without those that only keep a sum within a bound.
        self.rejected: list[tuple[Pod, Cause]] = []  # Members that may go on no node.
        self.tree: Subtree | None = None  # Only if a gang has sub-groups.
        self.repelling: list[tuple[str, tuple[int, ...]]] | None = None  # Kept by `apart`.
        scorecard = scorecard_of(framework)
        self.scorecard = scorecard if scorecard and scorecard.detailed else None
        self._confined: Mapping[str, Mask] = {}  # By UID.
        self._framework = framework
        self._context = context
        self._gangs: dict[PodSet, str] = {}  # Each gang's name in the quorum tree.
        self._excluded_rows: list[int] = []
        for name in context.excluded_nodes:
            if (row := context.snapshot.locate(name)) is not None:
                self._excluded_rows.append(row)

    # The gangs are the top level of one quorum tree. A gang that fits whole never needs that tree.

    @cached_property
    def _demands(self) -> dict[str, Demand]:
        return {str(at): demand for at, demand in enumerate(self._context.demands)}

    @cached_property
    def _quorum(self) -> Group:
        return Group(0, {name: each.quorum.root for name, each in self._demands.items()})

    @cached_property
    def _spans(self) -> dict[Path, list[Span]]:
        """By group, with those of the groups below it."""
        spans: dict[Path, list[Span]] = {}
        for at, pod_set in enumerate(self.pod_sets):
            for span, within_gang in _spans(at, pod_set):
                path = self._gangs[pod_set], *within_gang
                for depth in range(len(path)):
                    spans.setdefault(path[: depth + 1], []).append(span)
        return spans

    @classmethod
    def of(cls, framework: Framework, context: SchedulingContext) -> Resumable["PlacementProblem"]:
        """With its members sorted, which is done once for all the actions of a cycle."""
        known = framework.action_state.get("problem")
        if known and known[0] is context.demands and known[1] is context.snapshot:
            problem: PlacementProblem = known[2]
            problem.subsets, problem.among = {}, None
            return problem
        problem = cls(framework, context)
        yield from problem.sort_members()
        framework.action_state["problem"] = context.demands, context.snapshot, problem
        return problem

    def sort_members(self) -> Resumable[None]:
        """Run the pre-predicates, and form pod sets: the hardest to place come first."""
        demands, snapshot, gangs = self._context.demands, self._context.snapshot, self._gangs
        nested = any(demand.quorum.by_subgroup for demand in demands)
        for at, demand in enumerate(demands):
            templates = yield from interchangeable(
                self._framework, demand, self.work, self.rejected.append, leaders_apart=nested
            )
            for alike in templates:
                template = len(gangs)
                for members in alike:
                    gangs[PodSet(demand, members[0].pod.requests, members, template)] = str(at)
        self.pod_sets = list(gangs)
        if len(gangs) > 1:
            self.pod_sets = yield from hardest_first(self.pod_sets, snapshot, self.work)
        self.templates = by_template(self.pod_sets)
        self.sizes = tuple([len(each.members) for each in self.pod_sets])
        for pod_set in self.pod_sets:
            self.scope = max(self.scope, pod_set.evaluator.scope)
            self.reach = max(self.reach, pod_set.evaluator.reach)
        if self.scorecard:
            self.scorecard.watch(map(self.alike, self.templates))
        if nested:
            self.tree = yield from self._tree_builder().build(self._quorum)

    def confined(self, quorum: Group, nodes: Mapping[int, Mask]) -> "PlacementProblem":
        """The same with another quorum, and only these pod sets, each on its own nodes."""
        other = copy(self)
        other.sizes = tuple([size * (at in nodes) for at, size in enumerate(self.sizes)])
        other._quorum, other._spans = quorum, self._spans
        other._confined = {
            each.pod.uid: mask for at, mask in nodes.items() for each in self.pod_sets[at].members
        }
        return other

    def start(self, snapshot: Snapshot) -> Layout:
        return Layout(snapshot, (0,) * len(self.pod_sets))

    def alike(self, template: int) -> list[PodEvaluator]:
        return [m for each in self.pod_sets if each.template == template for m in each.members]

    @property
    def fewest(self) -> int:
        """How many members the smallest quorum has."""
        return self._quorum.missing({})

    @property
    def greedy_is_optimal(self) -> bool:
        return len(self.pod_sets) == 1 and self.reach <= Scope.ROW and not self.tree

    def lacks(self, snapshot: Snapshot) -> int:
        """For how many members of a quorum the nodes that suit them have no resources left."""
        room = {
            template: each.room(snapshot, each.evaluator.feasible(snapshot, Scope.NODE))
            for template, each in self.templates.items()
        }
        rooms = [room[each.template] for each in self.pod_sets]
        return self._quorum.missing(self._tally([*map(min, rooms, self.sizes)]))

    def kind(self, at: int) -> Hashable:
        """Equal for pod sets whose members have room on the same nodes, whatever is there."""
        evaluator, gang = self.pod_sets[at].evaluator, self.pod_sets[at].demand.gang
        return evaluator.pod.shape.requests, evaluator.local_signature(), self.subsets.get(gang)

    def is_solved_by(self, layout: Layout) -> bool:
        """Whether every member is placed, and each gang has the members for its quorum."""
        placed = layout.counts == self.sizes and not self.rejected
        return placed and all(each.quorum.is_met_by(each.pods) for each in self._context.demands)

    def meets_quorum(self, counts: Sequence[int]) -> bool:
        return not self._quorum.missing(self._tally(counts))

    def shortfalls(self, counts: Sequence[int]) -> Iterator[Shortfall]:
        """The groups that lack members, each before the group that it is part of."""
        tally = self._tally(counts)
        for path, minimum in self._quorum.minimums(tally):
            if (placed := tally.get(path, 0)) < minimum:
                pod_sets = list(dict.fromkeys(span.pod_set for span in self._spans.get(path, ())))
                yield Shortfall(self._demands[path[0]], path[1:], minimum, placed, pod_sets)

    def easiest_quorum(self, at_least: int = 0) -> tuple[int, ...]:
        """How many of each pod set meet the quorum with the members that are easiest to place."""
        counts = [0] * len(self.pod_sets)
        for path, minimum in self._quorum.minimums({}):
            spans = self._spans.get(path, [])
            missing = minimum - sum(span.placed(counts) for span in spans)
            for span in reversed(spans):
                placed = span.placed(counts)
                if (more := min(missing, span.size - placed)) > 0:
                    counts[span.pod_set] = span.start + placed + more
                    missing -= more
        if at_least and counts and not any(counts):
            counts[-1] = at_least
        return tuple(counts)

    def essential(self, most: Sequence[int]) -> list[int]:
        """How many of each pod set any quorum needs, if no pod set gives more than `most`."""
        tally, least = self._tally(most), [0] * len(most)
        for path, minimum in self._quorum.minimums(tally):
            for span in () if self._is_optional(path) else self._spans.get(path, ()):
                if (needed := span.placed(most) - (tally[path] - minimum)) > 0:
                    least[span.pod_set] = max(least[span.pod_set], span.start + needed)
        return least

    def exceeds(self, nodes: Nodes, room: Callable[[NodeRow, str], int] = NodeRow.free) -> bool:
        """Whether any quorum asks for more of some resource than these nodes have together."""
        needed = zip(self.pod_sets, self.essential(self.sizes), strict=True)
        asked = total(times(pod_set.requests, count) for pod_set, count in needed)
        return any(
            amount > np.maximum(nodes.room(room, name), 0).sum(dtype=float)
            for name, amount in asked.items()
        )

    def quorum_signature(self) -> Hashable:
        """Equal for attempts whose pod sets, in order, have the same minimums to meet."""
        if self.tree:
            return tuple([each.signature(self._context.snapshot) for each in self.tree.walk()])
        minimums = self._quorum.minimums({})
        return tuple([(least, *self._spans.get(path, ())) for path, least in minimums if least])

    def feasible(
        self, evaluator: PodEvaluator, draft: Snapshot, within: Scope = Scope.CLUSTER
    ) -> Mask:
        return self.narrowed(evaluator.pod, evaluator.feasible(draft, within))

    def narrowed(self, pod: Pod, nodes: Mask) -> Mask:
        """Those of these nodes that a member may use just now."""
        if self.subsets and (subset := self.subsets.get(pod.gang_key)):
            nodes = nodes & subset.nodes
        if self._confined and pod.uid in self._confined:
            nodes = nodes & self._confined[pod.uid]
        return nodes if self.among is None else nodes & self.among

    def widen_subsets(self) -> None:
        """Let each gang use all the nodes that it is allowed, and not only those it prefers."""
        items = self.subsets.items()
        self.subsets = {key: structs.replace(each, nodes=each.allowed) for key, each in items}

    def next_member(self, layout: Layout, pod_set: int) -> PodEvaluator:
        return self.pod_sets[pod_set].members[layout.counts[pod_set]]

    def best_row(
        self, evaluator: PodEvaluator, draft: Snapshot, rows: Rows | None = None
    ) -> int | None:
        """`rows` must be `narrowed` already."""
        if rows is None and (
            self.subsets or self._excluded_rows or self.among is not None or not len(draft)
        ):
            rows = self._offered(evaluator.pod, draft)
        best = self._best_row(evaluator, draft, rows)
        if self.scorecard:
            self.scorecard.looked(evaluator, draft, self._look(evaluator.pod, rows))
        return best

    def _best_row(self, evaluator: PodEvaluator, draft: Snapshot, rows: Rows | None) -> int | None:
        if rows is None:
            scores = evaluator.feasible_scores(draft)
            best = int(scores.argmax())
            return best if scores[best] > -np.inf else None
        if rows.size and evaluator.caches_feasible_scores and not self._excluded_rows:
            scores = evaluator.feasible_scores(draft)[rows]
            return int(rows[best]) if scores[best := int(scores.argmax())] > -np.inf else None
        rows = rows[evaluator.feasible(draft)[rows]]
        return int(rows[self.scores(evaluator, draft, rows).argmax()]) if rows.size else None

    def scores(self, evaluator: PodEvaluator, draft: Snapshot, rows: Rows) -> Scores:
        scores = evaluator.scores(draft, rows)
        if self._excluded_rows:
            scores[np.isin(rows, self._excluded_rows)] = -np.inf
        return scores

    def place(self, layout: Layout, pod_set: int, row: int, cards: Cards) -> Layout:
        counts, member = layout.counts, self.next_member(layout, pod_set)
        if self.scorecard:
            look = partial(self._look_in, member.pod, layout.draft)
            self.scorecard.placed(member, layout.draft, row, cards, look)
        draft = layout.draft.with_pod(member.placed(layout.draft, row, cards), row)
        return Layout(draft, (*counts[:pod_set], counts[pod_set] + 1, *counts[pod_set + 1 :]))

    def _offered(self, pod: Pod, draft: Snapshot) -> Rows:
        return self.narrowed(pod, np.ones(len(draft), np.bool_)).nonzero()[0]

    def _look(self, pod: Pod, rows: Rows | None) -> Look:
        subset = self.subsets.get(pod.gang_key)
        domain = f"{subset.rule} {subset.name}" if subset and subset.name else ""
        return Look(rows, self._excluded_rows, confiners(self._framework), domain)

    def _look_in(self, pod: Pod, draft: Snapshot) -> Look:
        return self._look(pod, self._offered(pod, draft))

    def _tree_builder(self) -> TreeBuilder:
        kinds, templates, pod_sets = dict[Hashable, int](), dict[int, int](), []
        for at, each in enumerate(self.pod_sets):
            pod, gang = each.evaluator.pod, self._gangs[each]
            kind = kinds.setdefault((gang, pod.shape.requests), at)
            template = templates.setdefault(each.template, at)
            members = Members(len(each.members), kind, template, each.evaluator.relaxes)
            pod_sets.append(((gang, *each.demand.quorum.path(pod)), members))
        snapshot, domains = self._context.snapshot, self._framework.domains()
        return TreeBuilder(self.work, self._demands, pod_sets, snapshot, domains)

    def _tally(self, counts: Sequence[int]) -> Tally:
        self.work.charge(len(self._spans) / 30)
        items = self._spans.items()
        return {path: sum([span.placed(counts) for span in spans]) for path, spans in items}

    def _is_optional(self, path: Path) -> bool:
        """Whether another group could take this one's place in the quorum."""
        group = self._quorum
        for name in path:
            if group.min_groups is not None:
                return True
            group = group.groups[name]
        return False


def _spans(at: int, pod_set: PodSet) -> Iterator[tuple[Span, Path]]:
    """One span for each leader in front, and one for all the other members."""
    quorum = pod_set.demand.quorum
    for start, member in enumerate(pod_set.members):
        if member.pod.uid not in quorum.leaders:
            yield Span(at, start, len(pod_set.members) - start), quorum.path(member.pod)
            return
        yield Span(at, start, 1), quorum.path(member.pod)
