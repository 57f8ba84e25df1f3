"""The fast path: each member in turn takes its best node."""

from collections.abc import Sequence

from msgspec import structs

from muster.cycle.puzzle import Layout, Lot, Puzzle, Sliced
from muster.framework import Nodes, Scope, Snapshot

# Smaller gangs are as quickly just tried.
_FEW_MEMBERS = 12


def fill(puzzle: Puzzle, layout: Layout, limits: Sequence[int]) -> Sliced[Layout]:
    """Add members for as long as they fit, up to a limit for each lot."""
    may_open = any(lot.judge.relaxes for lot in puzzle.lots)
    while True:
        before = layout
        for lot, limit in enumerate(limits):
            while layout.counts[lot] < limit:
                yield from puzzle.spend(1)
                judge = puzzle.next_member(layout, lot)
                if (best := puzzle.best_row(judge, layout.draft)) is None:
                    break
                layout = puzzle.place(layout, lot, best, judge.cards(layout.draft.row(best))[0])
        # A member that fitted nowhere may fit now that those it must be near are placed.
        if layout is before or not may_open:
            return layout


def fill_in_vain(puzzle: Puzzle, start: Layout) -> Layout | None:
    """If alike members clearly lack room for their quorum: as many as fit, to explain with.

    Every node is then filled, so none needs a score. That makes a big gang cheap to refuse.
    """
    if len(puzzle.lots) != 1 or puzzle.scope > Scope.ROOM or puzzle.sizes[0] < _FEW_MEMBERS:
        return None
    [lot], draft = puzzle.lots, start.draft
    nodes = Nodes(draft, puzzle.feasible(lot.judge, draft).nonzero()[0])
    room = int(lot.copies(nodes).sum())
    if room >= len(lot.judges) or not puzzle.unmet((room,)):
        return None
    crammed, count = cram(lot, nodes)
    return Layout(crammed, (count,))


def cram(lot: Lot, nodes: Nodes) -> tuple[Snapshot, int]:
    """Fill these nodes in turn, by resources alone. It shows what is left, and is no plan."""
    rows, count = {}, 0
    for at, row, most in zip(nodes.rows.tolist(), nodes, lot.copies(nodes).tolist(), strict=True):
        for judge in lot.judges[count : count + most]:
            for cards in judge.cards(row)[:1]:
                row = rows[at] = row.with_pod(structs.replace(judge.pod, cards=cards))
                count += 1
        if count == len(lot.judges):
            break
    return nodes.snapshot.with_rows(rows), count
