"""The fast path: each member in turn takes its best node."""

from collections.abc import Sequence
from itertools import accumulate

from msgspec import structs

from muster.cycle.placement.pod_sets import PodSet
from muster.cycle.placement.problem import Layout, PlacementProblem
from muster.cycle.work import Resumable, Work
from muster.framework import Mask, Nodes, Scope, Snapshot

# Below this size, placing a gang is as cheap as estimating it.
_FEW_MEMBERS = 12


def fill(problem: PlacementProblem, layout: Layout, limits: Sequence[int]) -> Resumable[Layout]:
    """Add members for as long as they fit, up to a limit for each pod set."""
    while True:
        before = layout
        for pod_set, limit in enumerate(limits):
            while layout.counts[pod_set] < limit:
                yield from problem.work.spend(1)
                member = problem.next_member(layout, pod_set)
                if (best := problem.best_row(member, layout.draft)) is None:
                    break
                cards = member.cards(layout.draft.row(best))[0]
                layout = problem.place(layout, pod_set, best, cards)
        # A member that fitted nowhere may fit now that those it must be near are placed.
        done = layout is before or layout.counts == limits
        if done or not any(pod_set.evaluator.relaxes for pod_set in problem.pod_sets):
            return layout


def fill_within(
    problem: PlacementProblem, layout: Layout, pod_set: int, limit: int, nodes: Mask
) -> Resumable[Layout]:
    """`fill` for one pod set, on some of the nodes."""
    rows = problem.narrowed(problem.pod_sets[pod_set].evaluator.pod, nodes).nonzero()[0]
    while layout.counts[pod_set] < limit:
        yield from problem.work.spend(1)
        member = problem.next_member(layout, pod_set)
        if (best := problem.best_row(member, layout.draft, rows)) is None:
            break
        layout = problem.place(layout, pod_set, best, member.cards(layout.draft.row(best))[0])
    return layout


def fill_if_hopeless(problem: PlacementProblem, start: Layout) -> Resumable[Layout | None]:
    """If identical members clearly lack room for their quorum: as many as fit, to explain with.

    Every node is then filled, so none needs a score. That makes a big gang cheap to refuse.
    """
    if problem.scope > Scope.ROOM or sum(problem.sizes) < _FEW_MEMBERS:
        return None
    first, draft = problem.pod_sets[0], start.draft
    if len({problem.kind(at) for at in range(len(problem.sizes))}) > 1:
        return None
    feasible = problem.feasible(first.evaluator, draft)
    room = first.room(draft, feasible)
    if room >= problem.fewest:
        return None
    members = [member for pod_set in problem.pod_sets for member in pod_set.members]
    together = structs.replace(first, members=members)
    filled, count = yield from first_fit(
        problem.work, together, Nodes(draft, feasible.nonzero()[0])
    )
    before = accumulate(problem.sizes, initial=0)
    return Layout(
        filled,
        tuple(min(max(count - n, 0), size) for size, n in zip(problem.sizes, before, strict=False)),
    )


def first_fit(work: Work, pod_set: PodSet, nodes: Nodes) -> Resumable[tuple[Snapshot, int]]:
    """Fill these nodes in turn, by resources alone. The draft is an estimate, not a plan."""
    rows, count = {}, 0
    copies = pod_set.copies(nodes).tolist()
    for at, row, most in zip(nodes.rows.tolist(), nodes, copies, strict=True):
        for member in pod_set.members[count : count + most]:
            for cards in member.cards(row)[:1]:
                row = rows[at] = row.with_pod(structs.replace(member.pod, cards=cards))
                count += 1
        yield from work.spend(load=most / 10)
        if count == len(pod_set.members):
            break
    return nodes.snapshot.with_rows(rows), count
