"""What kind of lack of room a gang has met: for ever, for another's sake, or by fragmentation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from muster.cycle.placement.problem import Layout, PlacementProblem, PodSet, Quota
from muster.framework import Counts, HoldKind, NodeRow, Nodes, Pod, Scope, Snapshot
from muster.model.profiles import memory_of, requested_profiles
from muster.model.resources import PODS, format_amount, is_gpu


class Shortage(NamedTuple):
    topic: str
    message: str


def diagnose(
    problem: PlacementProblem, layout: Layout, blocked: int, quota: Quota | None
) -> Shortage | None:
    """None if the nodes are simply full, or something other than resources refuses them."""
    pod_set, draft = problem.pod_sets[blocked], layout.draft
    missing = quota.count - quota.filled(layout.counts) if quota else 1
    missing = min(missing, len(pod_set.members) - layout.counts[blocked])
    nodes = _open_to(pod_set, problem, draft)
    if not len(nodes):
        return None
    if (never := _never_fits(problem, draft, quota)) or _places(
        pod_set, nodes, NodeRow.free
    ) >= missing:
        return never
    if _places(pod_set, nodes, _free_but_for_holds) >= missing:
        return _held(pod_set, nodes)
    return _split_over_domains(pod_set, layout, problem, blocked, missing) or _fragmented(
        pod_set, nodes, missing
    )


def _open_to(pod_set: PodSet, problem: PlacementProblem, draft: Snapshot) -> Nodes:
    return Nodes(draft, problem.feasible(pod_set.evaluator, draft, Scope.NODE).nonzero()[0])


def _places(pod_set: PodSet, nodes: Nodes, room: Callable[[NodeRow, str], int]) -> int:
    return int(np.maximum(pod_set.copies(nodes, room), 0).sum())


def _never_fits(problem: PlacementProblem, draft: Snapshot, quota: Quota | None) -> Shortage | None:
    if quota is None:
        return None
    most, bound = 0, ""
    for pod_set in (problem.pod_sets[at] for at in quota.pod_sets):
        nodes = Nodes(draft, pod_set.evaluator.feasible(draft, Scope.NODE).nonzero()[0])
        places = _places(pod_set, nodes, NodeRow.capacity)
        most += min(places, len(pod_set.members))
        for name, amount in pod_set.requests.items() if len(nodes) and not places else ():
            if (largest := int(nodes.allocatable(name).max())) < amount:
                asked, has = format_amount(name, amount), format_amount(name, largest)
                bound = f"a pod asks for {asked} {name}, and no node open to it has more than {has}"
    if most >= quota.count:
        return None
    bound = bound or f"even empty, those open to it would take {most} of its members"
    return Shortage("never", f"It can never fit on today's nodes: {bound}.")


def _free_but_for_holds(row: NodeRow, resource: str) -> int:
    held = {uid for uid, hold in row.holds.items() if hold.kind is not HoldKind.BINDING}
    return (row.without_pods(held) if held else row).free(resource)


def _held(pod_set: PodSet, nodes: Nodes) -> Shortage:
    gain = pod_set.copies(nodes, _free_but_for_holds) - np.maximum(pod_set.copies(nodes), 0)
    row = nodes.snapshot.row(int(nodes.rows[gain.argmax()]))
    holder = next(each.pod for each in row.holds.values() if each.kind is not HoldKind.BINDING)
    return Shortage(
        "held", f"Room that it could use is held for {_name(holder, pod_set.evaluator.pod)}."
    )


def _name(holder: Pod, reader: Pod) -> str:
    """Another namespace's names are not the reader's to know."""
    if not holder.namespace:
        return f"members that a running gang of the queue {holder.queue} has announced"
    if holder.namespace == reader.namespace:
        return f"gang {holder.gang_key}, which is ahead of it"
    return f"a gang of the queue {holder.queue} that is ahead of it"


def _split_over_domains(
    pod_set: PodSet, layout: Layout, problem: PlacementProblem, blocked: int, missing: int
) -> Shortage | None:
    subset = problem.confinement.get(pod_set.demand.gang)
    if subset is None or not subset.rule or not subset.name or pod_set.demand.bound_to:
        return None
    elsewhere, placed = (
        pod_set.room(layout.draft, pod_set.evaluator.feasible(layout.draft)),
        layout.counts,
    )
    if elsewhere < missing:
        return None
    message = (
        f"The room is fragmented: {placed[blocked] + elsewhere} such pods would fit in all, but "
        f"at most {placed[blocked]} in one {subset.rule}."
    )
    return Shortage("fragmented domains", message)


def _fragmented(pod_set: PodSet, nodes: Nodes, missing: int) -> Shortage | None:
    if gb := memory_of(requested_profiles(pod_set.requests)):
        total, most = (nodes.measure(_on_cards, how) for how in (sum, max))
        if most.max() < gb and total.sum() >= gb * missing:
            return _pieces(f"{total.sum()}gb", f"{most.max()}gb", "card")
    for name, amount in sorted(pod_set.requests.items(), key=lambda each: not is_gpu(each[0])):
        free: Counts = np.maximum(nodes.free(name), 0)
        in_all = int(free.sum(dtype=np.float64))
        if name != PODS and free.max() < amount and in_all >= amount * missing:
            largest = format_amount(name, int(free.max()))
            return _pieces(f"{format_amount(name, in_all)} {name}", largest, "node")
    return None


def _on_cards(row: NodeRow, combine: Callable[[list[int]], int]) -> int:
    cards = row.cards.gpus if row.cards else ()
    return combine([0, *(gpu.available_gb for gpu in cards if gpu.healthy)])


def _pieces(total: str, most: str, unit: str) -> Shortage:
    message = f"The room is fragmented: {total} are free, but at most {most} on any {unit}."
    return Shortage(f"fragmented {unit}s", message)
