"""Confining each gang of an attempt to the subsets of nodes that plugins offer, one by one."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from muster.cycle.placement.greedy import cram
from muster.cycle.placement.problem import Confinement, PlacementProblem
from muster.framework import Counts, Demand, Framework, Nodes, Room, Scope, Snapshot


def confinements(
    framework: Framework, problem: PlacementProblem, draft: Snapshot
) -> Iterator[Confinement]:
    """The choices, best first. There is at least one, which is empty if no plugin has a wish."""
    return _choices(framework, problem, draft, framework.context.demands, {})


def is_confined(framework: Framework, problem: PlacementProblem) -> bool:
    return bool(next(confinements(framework, problem, framework.context.snapshot)))


def _choices(
    framework: Framework,
    problem: PlacementProblem,
    draft: Snapshot,
    demands: Sequence[Demand],
    chosen: Confinement,
) -> Iterator[Confinement]:
    demand, *rest = demands
    room = Room(draft.nodes, partial(_capacity, problem, demand, draft))
    for subset in framework.subsets(demand, room):
        choice = chosen if subset is None else {**chosen, demand.gang: subset}
        if not rest:
            yield choice
            continue
        left = draft
        for pod_set in problem.pod_sets if subset else ():
            if subset and pod_set.demand is demand:
                usable = pod_set.evaluator.feasible(left, Scope.ROW) & subset.nodes
                left, _ = cram(pod_set, Nodes(left, usable.nonzero()[0]))
        yield from _choices(framework, problem, left, rest, choice)


def _capacity(
    problem: PlacementProblem, demand: Demand, draft: Snapshot
) -> list[tuple[Counts, int]]:
    kinds = []
    for pod_set in (pod_set for pod_set in problem.pod_sets if pod_set.demand is demand):
        # A member may yet open nodes for the next, so such predicates cannot be asked now.
        scope = Scope.ROOM if pod_set.evaluator.relaxes else Scope.CLUSTER
        rows, fits = (
            pod_set.evaluator.feasible(draft, scope).nonzero()[0],
            np.zeros(len(draft), np.int64),
        )
        fits[rows] = pod_set.copies(Nodes(draft, rows))
        kinds.append((fits, len(pod_set.members)))
    return kinds
