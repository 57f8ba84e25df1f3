"""Places a quorum tree: picks among optional groups, and a domain for each group that needs one.

Groups are placed one after another, each in the tightest domain that may do, and a dead end goes
back to the latest choice. Bounds drop a domain that cannot hold the group, and twins never try a
domain in which an earlier one has led nowhere.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec import structs

from muster.cycle.placement.greedy import fill_within
from muster.cycle.placement.problem import Layout, PlacementProblem
from muster.cycle.placement.search import Failure, search
from muster.cycle.placement.tree import Subtree
from muster.cycle.work import Resumable
from muster.framework import Counts, Mask, NodeRow, Nodes, Room, Scope, Snapshot, Subset
from muster.framework.columns import Column, Rows
from muster.framework.domains import DomainChoice
from muster.model.quorum import Group

# Each choice keeps a draft alive, and no budget would reach back to the earlier ones.
_MOST_OPEN_CHOICES = 512
_SPANS_COMPARED = 8
_SPARE_STEPS = 1_000
_STEPS_PER_MEMBER = 6


class _Todo(NamedTuple):
    """How far a group has come, and what follows once it is satisfied."""

    group: Subtree
    next_child: int
    min_groups: int  # How many more optional children it needs,
    optional: int  # and how many are left.
    tops_up: bool  # It, or a group above it, may need more pods than its children do.
    most_left_out: float
    tried: frozenset[int]  # The domains in which the next child's twins have led nowhere.
    then: "_Todo | None"


class _Branch(NamedTuple):
    layout: Layout
    todo: _Todo | None
    left_out: int = 0  # How many pods are in the groups that were passed over.


class TreeSearch:
    """Each member takes its best node, within the domains that the search has chosen."""

    def __init__(self, problem: PlacementProblem, roomiest: Snapshot, *, prefers: bool) -> None:
        """No later draft has more room than `roomiest`."""
        assert problem.tree is not None
        self.problem, self.root = problem, problem.tree
        everywhere = np.ones(len(roomiest), np.bool_)
        self.anywhere = Subset(everywhere, everywhere)
        self._roomiest, self._prefers = roomiest, prefers
        self._suitable: dict[frozenset[int], Counts] = {}
        self._columns: dict[Hashable, Column] = defaultdict(Column)
        # Growth and explanations try many groups in turn, which share these steps.
        self._spare_steps = _SPARE_STEPS + len(roomiest)
        self._free_steps = 0  # Taken, but against no budget.

    def may_fit(self, room: Callable[[NodeRow, str], int] = NodeRow.free) -> bool:
        """False only if the quorum cannot be met."""
        scope = Scope.CLUSTER if room is NodeRow.free else Scope.NODE
        fits = {
            kind: self._copies(kind, self._roomiest, self._most(templates, scope), room)
            for kind, (_, templates) in self.root.kinds.items()
        }
        self.problem.work.charge(len(self.root.footprint.needs))
        return self.root.complete and bool(self.root.footprint.copies(fits).any())

    def add(self, layout: Layout, group: Subtree, within: Subset) -> Resumable[Layout | None]:
        """Satisfy one more group, and leave the others where they are."""
        first_step = self.problem.work.steps
        found = yield from self.satisfy(layout, group, within, max(self._spare_steps, 0))
        if not isinstance(found, Failure):
            return found
        self._spare_steps -= self.problem.work.steps - first_step
        return None

    def satisfy(
        self, layout: Layout, group: Subtree, within: Subset, budget: int
    ) -> Resumable[Layout | Failure]:
        """Place what a group needs, with about `budget` steps for the choices that lead nowhere."""
        work, forgot = self.problem.work, False
        last_step = work.steps - self._free_steps + budget + _STEPS_PER_MEMBER * group.size
        stack = deque([self._enter(_Branch(layout, None), group, within, 1)], _MOST_OPEN_CHOICES)
        while stack:
            for branch in stack[-1]:
                if branch is None:
                    yield
                elif branch.todo is None:
                    return branch.layout
                else:
                    forgot |= len(stack) == stack.maxlen
                    stack.append(self._next(branch, branch.todo))
                    break
            else:
                stack.pop()
                if work.steps - self._free_steps > last_step:
                    return Failure.OUT_OF_BUDGET
        return Failure.OUT_OF_BUDGET if forgot else Failure.NO_ROOM

    def grow(self, layout: Layout, group: Subtree, most: float = math.inf) -> Resumable[Layout]:
        """Add pods and whole groups to a satisfied group, until about `most` more are placed."""
        place, failed = layout.places[group], None
        goal = sum(layout.counts) + most if most < math.inf else most

        def wanted() -> float:
            return goal - sum(layout.counts) if goal < math.inf else goal

        for at in group.own:
            limit = int(min(self.problem.sizes[at], layout.counts[at] + wanted()))
            layout = yield from self._fill_up(layout, at, limit, place)
        for child in group.children:
            if wanted() <= 0:
                break
            if child not in layout.places and child.twin != failed:
                whole = yield from self.add(layout, child, place)
                layout, failed = whole or layout, None if whole else child.twin
            if child in layout.places and wanted() > 0:
                layout = yield from self.grow(layout, child, wanted())
        return layout

    def top_up(self, layout: Layout, group: Subtree) -> Resumable[Layout]:
        """Toward a group's own minimum, with the members that are easiest to place."""
        sizes, counts = self.problem.sizes, layout.counts
        if (lacking := group.min_pods - group.placed(counts)) <= 0:
            return layout
        opened = (each for each in group.walk() if each in layout.places)
        places = {at: layout.places[each] for each in opened for at in reversed(each.own)}
        limits, left = {}, lacking
        for at in places:
            limits[at] = min(counts[at] + left, sizes[at])
            left -= limits[at] - counts[at]
        for at in sorted(places):
            layout = yield from self._fill_up(layout, at, limits[at], places[at])
            lacking -= layout.counts[at] - counts[at]
        for at in places:
            if lacking and (before := layout.counts[at]) == limits[at]:
                limit = min(before + lacking, sizes[at])
                layout = yield from self._fill_up(layout, at, limit, places[at])
                lacking -= layout.counts[at] - before
        return layout

    def roomiest_place(self, group: Subtree, within: Subset) -> Subset:
        if not group.confined:
            return within
        domains, pod = (
            group.footprint.domains,
            self.problem.pod_sets[group.pod_sets[0]].evaluator.pod,
        )
        nodes = self.problem.narrowed(pod, within.nodes)
        choice = self._choice(group, self._fits(self._roomiest, group, within))
        return choice.roomiest(group.footprint.home is not None or domains.total(nodes) > 0)

    def _fill(self, layout: Layout, at: int, limit: int, nodes: Mask) -> Resumable[Layout]:
        return fill_within(self.problem, layout, at, limit, nodes)

    def _room(self, layout: Layout) -> Snapshot:
        """The draft whose free resources bound what more can be placed."""
        return layout.draft

    def _ordered(
        self, layout: Layout, group: Subtree, places: Iterable[Subset]
    ) -> Iterable[Subset | None]:
        """None is no place, but a time to yield."""
        return places

    def _close(self, layout: Layout, todo: _Todo) -> Resumable[Layout | None]:
        layout = yield from self.top_up(layout, todo.group)
        return layout if todo.group.placed(layout.counts) >= todo.group.min_pods else None

    def _next(self, branch: _Branch, todo: _Todo) -> Iterator[_Branch | None]:
        """With the next child and without it, or if none is left, with the group satisfied."""
        children, at = todo.group.children, todo.next_child
        yield from self.problem.work.spend(load=0.2)
        if at == len(children):
            if layout := (yield from self._close(branch.layout, todo)):
                yield branch._replace(layout=layout, todo=todo.then)
            return
        child = children[at]
        end = todo.group.twins_end[child.twin]
        is_required = child.needed > 0 and not child.optional
        others = todo.optional - (end - at) * child.optional
        then = todo._replace(
            next_child=at + 1,
            min_groups=max(todo.min_groups - child.optional, 0),
            optional=todo.optional - child.optional,
        )
        wanted = end - at if is_required else max((todo.min_groups - others) * child.optional, 1)
        within = branch.layout.places[todo.group]
        entered = self._enter(branch._replace(todo=then), child, within, wanted, end > at + 1)
        # To pass over one twin but take a later one would only give the same in another order.
        left_out = branch.left_out + (end - at) * child.size
        may_pass = not is_required and others >= todo.min_groups and left_out <= todo.most_left_out
        passed = todo._replace(next_child=end, optional=others, tried=frozenset())
        without = [_Branch(branch.layout, passed, left_out)] if may_pass else []
        if is_required or (child.optional and todo.min_groups):
            yield from entered
            yield from without
        elif todo.tops_up and not (child.needed or child.has_topology):
            yield from entered  # This costs nothing, and lets its pods count.
        else:
            yield from without
            yield from entered if todo.tops_up else ()

    def _enter(
        self, branch: _Branch, group: Subtree, within: Subset, wanted: int, has_twin: bool = False
    ) -> Iterator[_Branch | None]:
        """The group in each place that may do, if `wanted` such groups may all find one."""
        layout, then = branch.layout, branch.todo
        tried = then.tried if then else frozenset()
        spare = branch.left_out + group.size - group.min_pods
        todo = _Todo(
            group,
            0,
            group.min_groups,
            sum([child.optional for child in group.children]),
            group.tops_up or bool(then and then.tops_up),
            min(spare, then.most_left_out) if then else spare,
            frozenset(),
            None,
        )
        for found in self._places(layout, group, within, wanted, tried):
            if found is None:
                yield None
                continue
            place, tried = found
            after = then and then._replace(tried=tried if has_twin else frozenset())
            opened = structs.replace(layout, places={**layout.places, group: place})
            yield _Branch(opened, todo._replace(then=after), branch.left_out)

    def _places(
        self, layout: Layout, group: Subtree, within: Subset, wanted: int, tried: frozenset[int]
    ) -> Iterator[tuple[Subset, frozenset[int]] | None]:
        """Each with the domains that have been tried before it."""
        prefers = self._prefers and bool(group.preferred)
        if not (group.confined or prefers or group.children):
            yield within, tried
            return
        fits = self._fits(self._room(layout), group, within)
        copies = group.footprint.copies(fits)
        copies[list(tried)] = 0
        yield from self.problem.work.spend(1, len(group.footprint.needs) + len(copies) / 500)
        if copies.sum() < wanted:
            return
        if not (group.confined or prefers):
            yield within, tried
            return
        choice = self._choice(group, fits)
        subsets = choice.subsets(choice.fitting(group.needed, copies > 0), _SPANS_COMPARED)
        for place in self._ordered(layout, group, subsets):
            if place is None:
                yield None
                continue
            yield structs.replace(place, nodes=place.nodes & within.nodes), tried
            yield from self.problem.work.spend(1)
            if not prefers:
                code = int(group.footprint.domains.codes[place.allowed.argmax()])
                tried, copies[code] = tried | {code}, 0
                if copies.sum() < wanted:
                    return

    def _choice(self, group: Subtree, fits: dict[int, Counts]) -> DomainChoice:
        kinds = [(fits[kind], count) for kind, (count, _) in group.kinds.items()]
        room, preferred = Room(self._roomiest.nodes, lambda: kinds), group.preferred
        domains = group.footprint.domains
        return DomainChoice(domains, preferred if self._prefers else (), room, group.bound)

    def _fits(self, draft: Snapshot, group: Subtree, within: Subset) -> dict[int, Counts]:
        """For each kind of pod in a group, at most how many more fit each node."""
        fits = {}
        for kind, (_, templates) in group.kinds.items():
            if templates not in self._suitable:
                self._suitable[templates] = self._most(templates, Scope.CLUSTER)
            most = self._suitable[templates] * within.nodes
            fits[kind] = self._copies(kind, draft, most, NodeRow.free)
        return fits

    def _most(self, templates: Iterable[int], scope: Scope) -> Counts:
        """How many such pods the predicates allow on each node, whatever its resources."""
        most = np.zeros(len(self._roomiest), np.int64)
        for pod_set in (self.problem.pod_sets[at] for at in templates):
            # A member may yet open nodes for the next, so such predicates cannot be asked now.
            within = min(scope, Scope.ROOM) if pod_set.evaluator.relaxes else scope
            feasible = self.problem.feasible(pod_set.evaluator, self._roomiest, within)
            most += feasible * pod_set.most_per_node(self._roomiest.nodes)
            self.problem.work.charge(1)
        return most

    def _copies(
        self, kind: int, draft: Snapshot, most: Counts, room: Callable[[NodeRow, str], int]
    ) -> Counts:
        def compute(rows: Rows) -> Counts:
            self.problem.work.charge(len(rows) / 2000)
            return self.problem.pod_sets[kind].copies(Nodes(draft, rows), room)

        copies: Counts = np.minimum(self._columns[kind, room].read(draft.stamps, compute), most)
        return copies

    def _fill_up(self, layout: Layout, at: int, limit: int, place: Subset) -> Resumable[Layout]:
        if layout.counts[at] >= limit:
            return layout
        filled = yield from self._fill(layout, at, limit, place.nodes)
        return structs.replace(filled, places=layout.places)


class ExactSearch(TreeSearch):
    """Fixes only the domains. Where a group finds no nodes, all groups so far are placed anew."""

    def __init__(self, problem: PlacementProblem, start: Layout, budget: int) -> None:
        super().__init__(problem, start.draft, prefers=False)
        self._start, self._last_step = start, problem.work.steps + budget

    def _room(self, layout: Layout) -> Snapshot:
        return self._start.draft

    def _close(self, layout: Layout, todo: _Todo) -> Resumable[Layout | None]:
        layout = yield from self.top_up(layout, todo.group)
        unfinished, above = set(), todo.then
        while above:
            unfinished.add(above.group)
            above = above.then
        masks = {at: place.nodes for each, place in layout.places.items() for at in each.own}
        problem = self.problem.confined(_quorum(self.root, layout, unfinished), masks)
        yield from problem.work.spend(1, load=sum(problem.sizes) / 200)
        # Members that must be near others may fit only once a later group is placed.
        if problem.meets_quorum(layout.counts) or (todo.then and self.root.urgency[0]):
            return layout
        found = yield from search(problem, self._start, self._last_step - problem.work.steps)
        return None if isinstance(found, Failure) else structs.replace(found, places=layout.places)


def _quorum(group: Subtree, layout: Layout, unfinished: set[Subtree]) -> Group:
    """The minimums of the groups that have been placed so far."""
    children = (each for each in group.children if each in layout.places)
    groups = {each.path[-1]: _quorum(each, layout, unfinished) for each in children}
    return Group(0 if group in unfinished else group.min_pods, groups)
