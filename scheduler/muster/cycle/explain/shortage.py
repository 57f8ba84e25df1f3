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


class Lack:
    """How many more members of a pod set a layout needs, and the room on the nodes open to them."""

    def __init__(
        self, problem: PlacementProblem, layout: Layout, blocked: int, short: Shortfall | None
    ) -> None:
        self._problem, self._layout, self._blocked, self._short = problem, layout, blocked, short
        self._pod_set = pod_set = problem.pod_sets[blocked]
        draft, placed = layout.draft, layout.counts[blocked]
        nodes = Nodes(draft, problem.feasible(pod_set.evaluator, draft, Scope.NODE).nonzero()[0])
        self._nodes, self._copies = nodes, pod_set.copies(nodes)
        self._missing = min(
            short.minimum - short.placed if short else 1, len(pod_set.members) - placed
        )
        self._places_if_empty = int(pod_set.copies(nodes, NodeRow.capacity).sum())
        self.of_resources = bool(self._copies.sum() < self._missing)
        # The nodes have the resources, but other pods use them.
        self.is_passing = self.of_resources and self._places_if_empty >= placed + self._missing

    def diagnose(self) -> Resumable[Shortage | None]:
        """None if the nodes are simply full, or something other than resources refuses them."""
        problem, layout, blocked, short = self._problem, self._layout, self._blocked, self._short
        pod_set, nodes, missing = self._pod_set, self._nodes, self._missing
        if not len(nodes):
            return None
        never = None
        if short and not self._could_make_up(short):
            never = yield from _never_fits(problem, layout.draft, short)
        if never or not self.of_resources:
            return never
        if (unheld := pod_set.copies(nodes, free_but_for_holds)).sum() >= missing:
            return _held(pod_set, nodes.snapshot.row(nodes.rows[(unheld - self._copies).argmax()]))
        split = _split_over_domains(problem, layout, blocked, short, missing)
        return split or _fragmented(pod_set, nodes, missing)

    def _could_make_up(self, short: Shortfall) -> bool:
        """Whether these members alone would meet the minimum, on empty nodes."""
        most = min(self._places_if_empty, len(self._pod_set.members))
        return self._blocked in short.pod_sets and most >= short.minimum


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


def _held(pod_set: PodSet, row: NodeRow) -> Shortage:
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
