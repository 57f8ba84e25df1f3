"""What the actions ask of gangs with sub-groups: a quorum, growth, or the nearest miss."""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs

from muster.cycle.placement.problem import Layout, PlacementProblem
from muster.cycle.placement.search import Failure
from muster.cycle.placement.subgroups import ExactSearch, TreeSearch
from muster.cycle.placement.tree import Subtree
from muster.cycle.work import Resumable
from muster.framework import Snapshot, Subset
from muster.model.quorum import LEADERS


class Miss(NamedTuple):
    """A group that found too little room."""

    group: Subtree
    place: Subset  # Where it came nearest.
    blocked: int  # The pod set whose next member fits nowhere there.
    siblings: tuple[int, int] = (0, 0)  # How many groups beside it fit, and how many have to.


def place_quorum(
    problem: PlacementProblem, start: Layout, budget: int
) -> Resumable[Layout | Failure]:
    plain = TreeSearch(problem, start.draft, prefers=False)
    if not plain.may_fit():
        return Failure.NO_ROOM
    for search, steps in _searches(plain, start, budget):
        found = yield from search.satisfy(start, search.root, search.anywhere, steps)
        if not isinstance(found, Failure):
            return found
    if found is Failure.OUT_OF_BUDGET:
        layout, miss = yield from _nearest(plain, start, plain.root, plain.anywhere)
        return found if miss else layout
    return found


def _searches(plain: TreeSearch, start: Layout, budget: int) -> Iterator[tuple[TreeSearch, int]]:
    """Preferences multiply the choices, and must not be why a gang waits."""
    problem = plain.problem
    if any(each.preferred for each in plain.root.walk()):
        yield TreeSearch(problem, start.draft, prefers=True), budget // 4
    yield plain, budget // 2 + len(start.draft)
    yield ExactSearch(problem, start, budget // 2), budget // 2


def grow(problem: PlacementProblem, layout: Layout, most: float = math.inf) -> Resumable[Layout]:
    """About `most` more members, as pods or whole groups, for a layout that meets the quorum."""
    if layout.counts == problem.sizes:
        return layout
    search = TreeSearch(problem, layout.draft, prefers=True)
    return (yield from search.grow(layout, search.root, most))


def widened(layout: Layout) -> Layout:
    """Each group may use all the nodes that it is allowed, and not only those that it prefers."""
    places = {each: structs.replace(at, nodes=at.allowed) for each, at in layout.places.items()}
    return structs.replace(layout, places=places)


def check_domains(tree: Subtree, problem: PlacementProblem, draft: Snapshot) -> None:
    """The state knows no domains, so a wrong plan must fail here and not be bound."""
    rows = {pod.uid: at for pod, at in draft.placed}
    for group in filter(attrgetter("confined"), tree.walk()):
        uids = (each.pod.uid for at in group.pod_sets for each in problem.pod_sets[at].members)
        domains, home, _ = structs.astuple(group.footprint)
        codes = {domains.codes.item(rows[uid]) for uid in uids if uid in rows}
        if len((codes | {home}) - {None}) > 1 or not all(domains.exists[list(codes)]):
            raise RuntimeError(f"the sub-group {'/'.join(group.path[1:])} would leave its domain")


def nearest(problem: PlacementProblem, layout: Layout) -> Resumable[tuple[Layout, Miss | None]]:
    """A layout that has as much as fits of the first group that does not. It is no plan.

    The groups before that one are whole. There is no miss if only members are lacking.
    """
    search = TreeSearch(problem, layout.draft, prefers=False)
    if not search.root.complete:
        return layout, None
    if search.root in layout.places:
        return (yield from _left_out(search, layout, search.root))
    return (yield from _nearest(search, layout, search.root, search.anywhere))


def _nearest(
    search: TreeSearch, layout: Layout, group: Subtree, within: Subset
) -> Resumable[tuple[Layout, Miss | None]]:
    place = TreeSearch(search.problem, layout.draft, prefers=False).roomiest_place(group, within)
    layout = structs.replace(layout, places={**layout.places, group: place})
    lacking, failed = group.min_groups, list[Subtree]()
    for child in group.children:
        if not child.needed or (child.optional and not lacking):
            continue
        is_hopeless = failed and failed[-1].twin == child.twin
        if whole := None if is_hopeless else (yield from search.add(layout, child, place)):
            layout, lacking = whole, lacking - child.optional
        else:
            failed.append(child)
    for child in sorted(failed, key=lambda each: each.optional):
        if child.optional and not lacking:
            break
        wanted = sum(bool(e.needed) and not e.optional for e in group.children) + group.min_groups
        whole_ones = sum(each in layout.places for each in group.children)
        layout, miss = yield from _nearest(search, layout, child, place)
        if miss:
            # The group to name is the one that finds no domain, and not some part of it.
            if not miss.group.confined and (group.confined or child.path[-1] == LEADERS):
                layout = yield from search.top_up(layout, group)
                if group.placed(layout.counts) < group.needed:
                    return layout, Miss(group, place, miss.blocked)
            is_named = miss.group is child and len(child.path) > 1
            return layout, miss._replace(siblings=(whole_ones, wanted)) if is_named else miss
        lacking -= child.optional
    if (short := group.min_pods - group.placed(layout.counts)) > 0:
        layout = yield from search.grow(layout, group, short)
    if group.placed(layout.counts) >= group.min_pods:
        return layout, None
    layout, miss = yield from _left_out(search, layout, group)
    if miss and miss.group.confined and miss.group.placed(layout.counts) < miss.group.needed:
        return layout, miss
    return layout, Miss(group, place, miss.blocked if miss else group.pod_sets[0])


def _left_out(
    search: TreeSearch, layout: Layout, group: Subtree
) -> Resumable[tuple[Layout, Miss | None]]:
    """The first pod or group that a satisfied group has had no room for."""
    place, sizes = layout.places[group], search.problem.sizes
    for at in group.own:
        if layout.counts[at] < sizes[at]:
            return layout, Miss(group, place, at)
    for child in group.children:
        if child.placed(layout.counts) < child.size:
            miss = None
            if child not in layout.places:
                layout, miss = yield from _nearest(search, layout, child, place)
            if miss is None:
                layout, miss = yield from _left_out(search, layout, child)
            if miss:
                return layout, miss
    return layout, None
