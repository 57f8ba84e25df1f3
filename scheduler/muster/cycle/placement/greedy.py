"""The fast path: each member in turn takes its best node."""

from collections.abc import Sequence

from msgspec import structs

from muster.cycle.placement.problem import Layout, PlacementProblem, PodSet
from muster.cycle.work import Resumable
from muster.framework import Nodes, Scope, Snapshot

# Smaller gangs are as quickly just tried.
_FEW_MEMBERS = 12


def fill(problem: PlacementProblem, layout: Layout, limits: Sequence[int]) -> Resumable[Layout]:
    """Add members for as long as they fit, up to a limit for each pod_set."""
    may_open = any(pod_set.evaluator.relaxes for pod_set in problem.pod_sets)
    while True:
        before = layout
        for pod_set, limit in enumerate(limits):
            while layout.counts[pod_set] < limit:
                yield from problem.spend(1)
                evaluator = problem.next_member(layout, pod_set)
                if (best := problem.best_row(evaluator, layout.draft)) is None:
                    break
                layout = problem.place(
                    layout, pod_set, best, evaluator.cards(layout.draft.row(best))[0]
                )
        # A member that fitted nowhere may fit now that those it must be near are placed.
        if layout is before or not may_open:
            return layout


def fill_in_vain(problem: PlacementProblem, start: Layout) -> Layout | None:
    """If alike members clearly lack room for their quorum: as many as fit, to explain with.

    Every node is then filled, so none needs a score. That makes a big gang cheap to refuse.
    """
    if len(problem.pod_sets) != 1 or problem.scope > Scope.ROOM or problem.sizes[0] < _FEW_MEMBERS:
        return None
    [pod_set], draft = problem.pod_sets, start.draft
    nodes = Nodes(draft, problem.feasible(pod_set.evaluator, draft).nonzero()[0])
    room = int(pod_set.copies(nodes).sum())
    if room >= len(pod_set.members) or not problem.unmet((room,)):
        return None
    crammed, count = cram(pod_set, nodes)
    return Layout(crammed, (count,))


def cram(pod_set: PodSet, nodes: Nodes) -> tuple[Snapshot, int]:
    """Fill these nodes in turn, by resources alone. It shows what is left, and is no plan."""
    rows, count = {}, 0
    for at, row, most in zip(
        nodes.rows.tolist(), nodes, pod_set.copies(nodes).tolist(), strict=True
    ):
        for evaluator in pod_set.members[count : count + most]:
            for cards in evaluator.cards(row)[:1]:
                row = rows[at] = row.with_pod(structs.replace(evaluator.pod, cards=cards))
                count += 1
        if count == len(pod_set.members):
            break
    return nodes.snapshot.with_rows(rows), count
