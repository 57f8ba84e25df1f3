"""Gives neighbouring ranks neighbouring places, by swapping the places of members that are alike.

So no search has to think of ranks, and a plan that evicts is as well ordered as any other.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs

from muster.cycle.placement.nested import check_domains
from muster.cycle.placement.problem import Layout, PlacementProblem
from muster.cycle.placement.tree import Subtree
from muster.cycle.work import Resumable
from muster.framework import Framework, Pod, Scope, Snapshot
from muster.framework.domains import Domains
from muster.framework.evaluator import PodEvaluator
from muster.model.quorum import LEADERS
from muster.model.ranks import rank_of


class _Unit(NamedTuple):
    """A placed pod or group. Those of equal `form` can swap places, member for member."""

    form: int
    members: list[PodEvaluator]
    places: list[int]  # Indexes into the draft's `placed`.
    position: tuple[int, int]  # The domain and the row of the first of those.


def final_draft(
    framework: Framework, problem: PlacementProblem, layout: Layout
) -> Resumable[Snapshot]:
    """The draft to make a plan of."""
    draft = yield from _in_rank_order(framework, problem, layout)
    if problem.tree:
        check_domains(problem.tree, problem, draft)
    return draft


def _in_rank_order(
    framework: Framework, problem: PlacementProblem, layout: Layout
) -> Resumable[Snapshot]:
    draft, tree = layout.draft, problem.tree
    if len(draft.placed) < 2 or not (tree or problem.subsets):
        return draft
    order, units = _Order(problem, layout), list[_Unit]()
    if tree:
        if all(each.nearest is tree.nearest for each in tree.walk()):
            return draft
        for gang in tree.children:
            unit = yield from order.group(gang)
            units.append(unit)
    for demand in () if tree else framework.context.demands:
        if keys := (*demand.required_topology, *demand.preferred_topology):
            own = [at for at, each in enumerate(problem.pod_sets) if each.demand is demand]
            domains = framework.domains().divided(keys)
            units.append(order.joined(order.pods(own, domains)))
    yield from problem.work.spend(load=len(draft.placed) / 10)
    swaps = {
        at: member
        for unit in units
        for member, at in zip(unit.members, unit.places, strict=True)
        if draft.placed[at][0].uid != member.pod.uid
    }
    return (yield from _swapped(problem, draft, swaps)) if swaps else draft


class _Order:
    def __init__(self, problem: PlacementProblem, layout: Layout) -> None:
        self._problem, self._layout = problem, layout
        self._index = {pod.uid: at for at, (pod, _) in enumerate(layout.draft.placed)}
        self._forms: dict[Hashable, int] = {}

    def pods(self, pod_sets: Sequence[int], domains: Domains) -> list[_Unit]:
        units = []
        for at in pod_sets:
            pod_set = self._problem.pod_sets[at]
            form = self._form(pod_set.template)
            for member in pod_set.members[: self._layout.counts[at]]:
                index = self._index[member.pod.uid]
                units.append(_Unit(form, [member], [index], self._position([index], domains)))
        return units

    def group(self, group: Subtree) -> Resumable[_Unit]:
        yield from self._problem.work.spend(load=0.3)
        units = self.pods(group.own, group.nearest)
        for child in group.children:
            if child.path[-1] == LEADERS and not child.children:
                units += self.pods(child.own, group.nearest)
            elif child.placed(self._layout.counts):
                units.append((yield from self.group(child)))
        unit = self.joined(units)
        stays = group.path if len(group.bound) else None
        rules = group.footprint.domains, tuple(group.preferred), group.nearest, stays
        position = self._position(unit.places, group.nearest)
        return unit._replace(form=self._form((unit.form, rules)), position=position)

    def joined(self, units: list[_Unit]) -> _Unit:
        """These units as one, in which the lowest rank of each form has that form's first place."""
        by_form = defaultdict(list)
        for unit in units:
            by_form[unit.form].append(unit)
        members, places, forms = list[PodEvaluator](), list[int](), []
        for form, alike in sorted(by_form.items()):
            by_rank = sorted(alike, key=lambda unit: _rank(unit.members[0].pod))
            members += [member for unit in by_rank for member in unit.members]
            places += [
                at for unit in sorted(alike, key=attrgetter("position")) for at in unit.places
            ]
            forms.append((form, len(alike)))
        return _Unit(self._form(tuple(forms)), members, places, (0, 0))

    def _position(self, places: list[int], domains: Domains) -> tuple[int, int]:
        rows = [self._layout.draft.placed[at][1] for at in places]
        return min([(domains.codes.item(row), row) for row in rows], default=(0, 0))

    def _form(self, key: Hashable) -> int:
        return self._forms.setdefault(key, len(self._forms))


def _rank(pod: Pod) -> tuple[object, ...]:
    """Of names that differ in a number, the longer is the later."""
    series, number = rank_of(pod) or ("", -1)
    names = (*(pod.membership.subgroup if pod.membership else ()), series)
    return [(len(name), name) for name in names], number


def _swapped(
    problem: PlacementProblem, draft: Snapshot, swaps: dict[int, PodEvaluator]
) -> Resumable[Snapshot]:
    """Predicates that look beyond one node may mind the swaps, and the draft then stays."""
    members = {each.pod.uid: each for pod_set in problem.pod_sets for each in pod_set.members}
    new = draft.without((pod, draft.row(at).node.name) for pod, at in draft.placed)
    new = structs.replace(new, placed=())
    for index, (old, at) in enumerate(draft.placed):
        member = swaps.get(index) or members[old.uid]
        if (problem.scope > Scope.ROW or old.devices) and not member.passes(new, at):
            return draft
        new = new.with_pod(member.placed(new, at, old.cards), at)
        yield from problem.work.spend(load=1 if problem.scope > Scope.ROW else 0.2)
    if problem.scorecard:
        problem.scorecard.swapped(draft, new)
    return new
