"""The fast path: each member in turn takes its best node."""

from collections.abc import Sequence

from muster.cycle.puzzle import Layout, Puzzle, Sliced


def fill(puzzle: Puzzle, layout: Layout, limits: Sequence[int]) -> Sliced[Layout]:
    """Add members for as long as they fit, up to a limit for each lot."""
    may_open = any(lot.judge.relaxes for lot in puzzle.lots)
    while True:
        before = layout
        for lot, limit in enumerate(limits):
            while layout.counts[lot] < limit:
                yield from puzzle.spend(1)
                judge = puzzle.next_member(layout, lot)
                rows = puzzle.feasible(judge, layout.draft).nonzero()[0]
                if not rows.size:
                    break
                best = int(rows[puzzle.merit(judge, layout.draft, rows).argmax()])
                layout = puzzle.place(layout, lot, best, judge.cards(layout.draft.row(best))[0])
        # A member that fitted nowhere may fit now that those it must be near are placed.
        if layout is before or not may_open:
            return layout
