"""Finds the node that is cheapest to clear for a single pod, without a look at every node.

Nodes are taken in the order of their floors, until the next floor is above the best offer. That
gives the victims that the whole search would choose. Any other case is left to that search.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator

from muster.cycle.placement.problem import PlacementProblem
from muster.cycle.placement.subsets import has_subsets
from muster.cycle.victims.allowances import EvictionAllowance, QuotaDebt, Standing
from muster.cycle.victims.order import standing_of
from muster.cycle.victims.search import Eviction, VictimSearch
from muster.cycle.work import Resumable
from muster.framework import Framework, NodeRow, Scope, Snapshot
from muster.framework.victims import FREE, NO_QUEUE, Floors, Need, Price, Victim

# A look at one node costs more here than in the whole search, so only this share of them gets one.
_MOST_OF_THE_NODES = 1 / 8
_FEW_NODES = 4

_Cost = tuple[Standing, Price, int]  # Of equal offers, that of the first row wins.


def on_cheapest_node(
    framework: Framework,
    problem: PlacementProblem,
    allowance: EvictionAllowance,
    debt: QuotaDebt,
    victims_on: Callable[[NodeRow], list[Victim] | None],
) -> Resumable[Eviction | None]:
    """None if it takes the whole search, which `victims_on` too can say with None."""
    if problem.sizes != (1,) or problem.tree or problem.scope > Scope.ROW:
        return None
    if (yield from has_subsets(framework, problem)):
        return None
    context, [pod_set], floors = framework.context, problem.pod_sets, None
    need = Need(tuple(pod_set.requests.items()), problem.scope < Scope.ROW)
    for floors in context.occupancy.floors(need):  # noqa: B007
        yield from problem.work.spend(load=0.5)
    if floors is None:
        return None
    snapshot = context.snapshot.without(context.displaceable)
    usable = problem.feasible(pod_set.evaluator, snapshot, Scope.NODE)
    roomy = (usable & (pod_set.copies(snapshot.nodes) > 0)).nonzero()[0].tolist()
    best: tuple[_Cost, VictimSearch] | None = None
    seen = set[int]()
    for least in _lowest_first(floors, allowance, snapshot, roomy):
        if best and least > best[0]:
            break
        if (at := least[-1]) in seen or not usable[at]:
            continue
        seen.add(at)
        victims = victims_on(snapshot.row(at))
        if victims is None or len(seen) > _FEW_NODES + len(snapshot) * _MOST_OF_THE_NODES:
            return None
        search = VictimSearch(problem, snapshot, allowance)
        yield from search.consider((victim, framework.price(victim)) for victim in victims)
        if offer := search.offer_on(at):
            cost = *offer.cost(allowance), at
            best = (cost, search) if best is None or cost < best[0] else best
    return (yield from best[1].only_on(best[0][-1], debt)) if best else None


def _lowest_first(
    floors: Floors, allowance: EvictionAllowance, snapshot: Snapshot, roomy: list[int]
) -> Iterator[_Cost]:
    """A row comes once for each queue on it. One with room, or changed for this cycle, is free."""

    def of(queue: str, rows: Iterable[tuple[Price, int]]) -> Iterator[_Cost]:
        standing = standing_of([queue] if queue else [], allowance)
        return ((standing, price, at) for price, at in rows)

    queues = (NO_QUEUE, *(allowance.rights.queues if allowance.rights else ()))
    free = of(NO_QUEUE, ((FREE, at) for at in sorted({*roomy, *snapshot.overlay})))
    return heapq.merge(free, *(of(queue, rows) for queue in queues if (rows := floors.get(queue))))
