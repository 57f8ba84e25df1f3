"""Finds places for the replacements of pods that are to be moved."""

from collections.abc import Sequence

from msgspec import structs

from muster.cycle.placement.greedy import fill
from muster.cycle.placement.nested import place_quorum
from muster.cycle.placement.problem import Layout, PlacementProblem
from muster.cycle.placement.search import Failure, search
from muster.cycle.placement.subsets import choices
from muster.cycle.work import Resumable
from muster.framework import Demand, Framework, Snapshot

_SEARCH_BUDGET = 1_000


def place_replacements(
    framework: Framework, demands: Sequence[Demand], draft: Snapshot
) -> Resumable[Snapshot | None]:
    """The draft with all of these pods on it, as the only ones in `placed`. None if they lack room.

    The plugins see this as a cycle of its own, since their predicates may read its demands.
    """
    draft = structs.replace(draft, placed=())
    context = structs.replace(
        framework.context,
        demands=tuple(demands),
        snapshot=draft,
        excluded_nodes=frozenset(),
        outcome=None,
    )
    with framework.inner_cycle(context):
        problem = yield from PlacementProblem.of(framework, context)
        for choice in () if problem.rejected else choices(framework, problem, draft):
            if choice is None:
                yield
                continue
            problem.subsets = choice
            if layout := (yield from _place(problem, problem.start(draft))):
                return layout.draft
    return None


def _place(problem: PlacementProblem, start: Layout) -> Resumable[Layout | None]:
    if problem.tree:
        found = yield from place_quorum(problem, start, _SEARCH_BUDGET)
        return None if isinstance(found, Failure) else found
    layout = yield from fill(problem, start, problem.sizes)
    if layout.counts == problem.sizes:
        return layout
    if problem.greedy_is_optimal:
        return None
    found = yield from search(problem, start, _SEARCH_BUDGET)
    return None if isinstance(found, Failure) else found
