"""Says why room is short: the nodes are too small, others hold the room, or it is fragmented."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from muster.cycle.placement.pod_sets import PodSet
from muster.cycle.placement.problem import Layout, PlacementProblem, Shortfall
from muster.cycle.work import Resumable
from muster.framework import Counts, HoldKind, NodeRow, Nodes, Pod, Scope, Snapshot
from muster.model.profiles import memory_of, requested_profiles
from muster.model.resources import PODS, format_amount, is_gpu

NEVER = "never"


class Shortage(NamedTuple):
    topic: str
    message: str


def diagnose(
    problem: PlacementProblem, layout: Layout, blocked: int, short: Shortfall | None
) -> Resumable[Shortage | None]:
    """None if the nodes are simply full, or something other than resources refuses them."""
    pod_set, draft = problem.pod_sets[blocked], layout.draft
    nodes, missing = _wanted(problem, layout, blocked, short)
    if not len(nodes):
        return None
    never = (yield from _never_fits(problem, draft, short)) if short else None
    if never or pod_set.copies(nodes).sum() >= missing:
        return never
    if pod_set.copies(nodes, free_but_for_holds).sum() >= missing:
        return _held(pod_set, nodes)
    split = _split_over_domains(problem, layout, blocked, short, missing)
    return split or _fragmented(pod_set, nodes, missing)


def lacks_resources(
    problem: PlacementProblem, layout: Layout, blocked: int, short: Shortfall | None
) -> bool:
    """Whether the missing members lack resources that their nodes have, but other pods use."""
    pod_set, (nodes, missing) = problem.pod_sets[blocked], _wanted(problem, layout, blocked, short)
    if pod_set.copies(nodes).sum() >= missing:
        return False
    return bool(pod_set.copies(nodes, NodeRow.capacity).sum() >= layout.counts[blocked] + missing)


def is_short_of_resources(
    problem: PlacementProblem, layout: Layout, blocked: int, short: Shortfall | None
) -> bool:
    nodes, missing = _wanted(problem, layout, blocked, short)
    return bool(problem.pod_sets[blocked].copies(nodes).sum() < missing)


def _wanted(
    problem: PlacementProblem, layout: Layout, blocked: int, short: Shortfall | None
) -> tuple[Nodes, int]:
    """The nodes that are open to the blocked members, and how many more of those are needed."""
    pod_set, draft = problem.pod_sets[blocked], layout.draft
    missing = short.minimum - short.placed if short else 1
    nodes = Nodes(draft, problem.feasible(pod_set.evaluator, draft, Scope.NODE).nonzero()[0])
    return nodes, min(missing, len(pod_set.members) - layout.counts[blocked])


def _never_fits(
    problem: PlacementProblem, draft: Snapshot, short: Shortfall
) -> Resumable[Shortage | None]:
    most, bound = 0, ""
    for pod_set in (problem.pod_sets[at] for at in short.pod_sets):
        nodes = Nodes(draft, pod_set.evaluator.feasible(draft, Scope.NODE).nonzero()[0])
        places = int(pod_set.copies(nodes, NodeRow.capacity).sum())
        most += min(places, len(pod_set.members))
        if most >= short.minimum:
            return None
        for name, amount in pod_set.requests.items() if len(nodes) and not places else ():
            if (largest := int(nodes.allocatable(name).max())) < amount:
                asked, has = format_amount(name, amount), format_amount(name, largest)
                bound = f"a pod asks for {asked} {name}, and no node open to it has more than {has}"
        yield from problem.work.spend(load=1)
    bound = bound or f"even empty, those open to it would take {most} of its members"
    return Shortage(NEVER, f"It can never fit on today's nodes: {bound}.")


def free_but_for_holds(row: NodeRow, resource: str) -> int:
    if not row.holds:
        return row.free(resource)
    held = {uid for uid, hold in row.holds.items() if hold.kind is not HoldKind.BINDING}
    return row.free_without(held, resource)


def _held(pod_set: PodSet, nodes: Nodes) -> Shortage:
    gain = pod_set.copies(nodes, free_but_for_holds) - pod_set.copies(nodes)
    row = nodes.snapshot.row(int(nodes.rows[gain.argmax()]))
    hold = next(each for each in row.holds.values() if each.kind is not HoldKind.BINDING)
    moved = "the replacement of a pod that was moved"
    whom = moved if hold.kind is HoldKind.MOVE else _name(hold.pod, pod_set.evaluator.pod)
    return Shortage("held", f"Room that it could use is held for {whom}.")


def _name(holder: Pod, reader: Pod) -> str:
    """Another namespace's names are not the reader's to know."""
    if not holder.namespace:
        return f"members that a running gang of the queue {holder.queue} has announced"
    if holder.namespace == reader.namespace:
        return f"gang {holder.gang_key}, which is ahead of it"
    return f"a gang of the queue {holder.queue} that is ahead of it"


def _split_over_domains(
    problem: PlacementProblem, layout: Layout, blocked: int, short: Shortfall | None, missing: int
) -> Shortage | None:
    pod_set = problem.pod_sets[blocked]
    subset = problem.subsets.get(pod_set.demand.gang)
    if subset is None or not subset.rule or not subset.name or pod_set.demand.bound_to:
        return None
    elsewhere = pod_set.room(layout.draft, pod_set.evaluator.feasible(layout.draft))
    if elsewhere < missing:
        return None
    alike = short.pod_sets if short and problem.tree else [blocked]
    placed = sum(
        layout.counts[at] for at in alike if problem.pod_sets[at].template == pod_set.template
    )
    message = (
        f"The room is fragmented: {placed + elsewhere} such pods would fit in all, but "
        f"at most {placed} in one {subset.rule}."
    )
    return Shortage("fragmented domains", message)


def _fragmented(pod_set: PodSet, nodes: Nodes, missing: int) -> Shortage | None:
    if gb := memory_of(requested_profiles(pod_set.requests)):
        total, most = (nodes.measure(_on_cards, how) for how in (sum, max))
        if most.max() < gb and total.sum() >= gb * missing:
            return _fragments(f"{total.sum()}gb", f"{most.max()}gb", "card")
    for name, amount in sorted(pod_set.requests.items(), key=lambda each: not is_gpu(each[0])):
        free: Counts = np.maximum(nodes.free(name), 0)
        in_all = int(free.sum(dtype=np.float64))
        if name != PODS and free.max() < amount and in_all >= amount * missing:
            largest = format_amount(name, int(free.max()))
            return _fragments(f"{format_amount(name, in_all)} {name}", largest, "node")
    return None


def _on_cards(row: NodeRow, combine: Callable[[list[int]], int]) -> int:
    cards = row.cards.gpus if row.cards else ()
    return combine([0, *(gpu.available_gb for gpu in cards if gpu.healthy)])


def _fragments(total: str, most: str, unit: str) -> Shortage:
    message = f"The room is fragmented: {total} are free, but at most {most} on any {unit}."
    return Shortage(f"fragmented {unit}s", message)
