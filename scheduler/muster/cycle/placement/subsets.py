"""Goes through the subsets of nodes that plugins offer for the gangs of an attempt."""

from collections.abc import Iterator, Sequence

import numpy as np

from muster.cycle.placement.greedy import first_fit
from muster.cycle.placement.pod_sets import PodSet
from muster.cycle.placement.problem import PlacementProblem, Subsets
from muster.cycle.work import Resumable
from muster.framework import Counts, Demand, Framework, Nodes, Room, Scope, Snapshot, Subset


def choices(
    framework: Framework, problem: PlacementProblem, draft: Snapshot
) -> Iterator[Subsets | None]:
    """A subset for each gang, best choice first. None is no choice, but a time to yield.

    There is at least one choice, which is empty if no plugin restricts any gang.
    """
    return _choose(framework, problem, framework.context.demands, draft, {})


def _choose(
    framework: Framework,
    problem: PlacementProblem,
    demands: Sequence[Demand],
    draft: Snapshot,
    chosen: Subsets,
) -> Iterator[Subsets | None]:
    demand, work = demands[0], problem.work
    for subset in (yield from _offers(framework, problem, demand, draft)):
        choice = chosen if subset is None else {**chosen, demand.gang: subset}
        if len(demands) == 1:
            yield choice
            continue
        left = draft  # The next gang chooses from what this one leaves.
        for pod_set in _pod_sets_of(problem, demand) if subset else ():
            yield from work.spend(1)
            usable = pod_set.evaluator.feasible(left, Scope.ROW) & choice[demand.gang].nodes
            left, _ = yield from first_fit(work, pod_set, Nodes(left, usable.nonzero()[0]))
        yield from _choose(framework, problem, demands[1:], left, choice)


def has_subsets(framework: Framework, problem: PlacementProblem) -> Resumable[bool]:
    """Whether a plugin restricts any gang of the attempt to a subset of the nodes."""
    for demand in framework.context.demands:
        offers = yield from _offers(framework, problem, demand, framework.context.snapshot)
        if next(offers):
            return True
    return False


def _offers(
    framework: Framework, problem: PlacementProblem, demand: Demand, draft: Snapshot
) -> Resumable[Iterator[Subset | None]]:
    # A plugin's call cannot yield, so the room that a topology will surely read is counted first.
    counted, uncounted = [], _rooms(problem, demand, draft)
    for each in uncounted if demand.required_topology or demand.preferred_topology else ():
        counted.append(each)
        yield from problem.work.spend(1, load=len(draft) / 200)
    return framework.subsets(demand, Room(draft.nodes, lambda: [*counted, *uncounted]))


def _rooms(
    problem: PlacementProblem, demand: Demand, draft: Snapshot
) -> Iterator[tuple[Counts, int]]:
    alike: dict[int, list[PodSet]] = {}
    for pod_set in _pod_sets_of(problem, demand):
        alike.setdefault(pod_set.template, []).append(pod_set)
    for pod_sets in alike.values():
        yield _room_for(pod_sets, draft)


def _pod_sets_of(problem: PlacementProblem, demand: Demand) -> list[PodSet]:
    return [each for each in problem.pod_sets if each.demand is demand]


def _room_for(alike: list[PodSet], draft: Snapshot) -> tuple[Counts, int]:
    pod_set = alike[0]
    # A member may yet open nodes for the next, so such predicates cannot be asked now.
    scope = Scope.ROOM if pod_set.evaluator.relaxes else Scope.CLUSTER
    rows = pod_set.evaluator.feasible(draft, scope).nonzero()[0]
    fits = np.zeros(len(draft), np.int64)
    nodes = Nodes(draft, rows)
    fits[rows] = np.minimum(pod_set.copies(nodes), pod_set.most_per_node(nodes))
    return fits, sum(len(each.members) for each in alike)
