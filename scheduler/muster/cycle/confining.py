"""Confining each gang of an attempt to the subsets of nodes that plugins offer, one by one."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from muster.cycle.clearing import Clearance
from muster.cycle.greedy import cram
from muster.cycle.puzzle import Confinement, Puzzle, Sliced
from muster.framework import Counts, Demand, Framework, Nodes, Room, Scope, Snapshot

# Gangs of one group multiply each other's choices, so there must be an end to trying them.
_MOST_CLEARINGS = 5_000


def confinements(framework: Framework, puzzle: Puzzle, draft: Snapshot) -> Iterator[Confinement]:
    """The choices, best first. There is at least one, which is empty if no plugin has a wish."""
    return _choices(framework, puzzle, draft, framework.context.demands, {})


def cheapest(
    framework: Framework,
    puzzle: Puzzle,
    emptied: Callable[[], Snapshot],
    clear: Callable[[], Sliced[Clearance | None]],
) -> Sliced[Clearance | None]:
    """The cheapest to clear of the best-ranked choices. `emptied` lacks all that could go."""
    if not is_confined(framework, puzzle):
        return (yield from clear())
    best: tuple[int, Clearance, Confinement] | None = None
    for count, choice in enumerate(confinements(framework, puzzle, emptied())):
        rank = sum(subset.rank for subset in choice.values())
        if (best and rank != best[0]) or count == _MOST_CLEARINGS:
            break
        puzzle.confinement = choice
        if (clearance := (yield from clear())) and not (best and best[1].price <= clearance.price):
            best = rank, clearance, choice
    puzzle.confinement = best[2] if best else {}
    return best[1] if best else None


def is_confined(framework: Framework, puzzle: Puzzle) -> bool:
    return bool(next(confinements(framework, puzzle, framework.context.snapshot)))


def _choices(
    framework: Framework,
    puzzle: Puzzle,
    draft: Snapshot,
    demands: Sequence[Demand],
    chosen: Confinement,
) -> Iterator[Confinement]:
    demand, *rest = demands
    room = Room(draft.nodes, partial(_survey, puzzle, demand, draft))
    for subset in framework.subsets(demand, room):
        choice = chosen if subset is None else {**chosen, demand.gang: subset}
        if not rest:
            yield choice
            continue
        left = draft
        for lot in puzzle.lots if subset else ():
            if subset and lot.demand is demand:
                usable = lot.judge.feasible(left, Scope.ROW) & subset.nodes
                left, _ = cram(lot, Nodes(left, usable.nonzero()[0]))
        yield from _choices(framework, puzzle, left, rest, choice)


def _survey(puzzle: Puzzle, demand: Demand, draft: Snapshot) -> list[tuple[Counts, int]]:
    kinds = []
    for lot in (lot for lot in puzzle.lots if lot.demand is demand):
        # A member may yet open nodes for the next, so such predicates cannot be asked now.
        scope = Scope.ROOM if lot.judge.relaxes else Scope.CLUSTER
        rows, fits = lot.judge.feasible(draft, scope).nonzero()[0], np.zeros(len(draft), np.int64)
        fits[rows] = lot.copies(Nodes(draft, rows))
        kinds.append((fits, len(lot.judges)))
    return kinds
