"""Clears room for a gang with sub-groups. Each takes the domain that is cheapest to clear."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cache
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple, TypeAlias

from msgspec import structs

from muster.cycle.placement.problem import Layout, PlacementProblem
from muster.cycle.placement.search import Failure
from muster.cycle.placement.subgroups import TreeSearch
from muster.cycle.placement.tree import Subtree
from muster.cycle.victims.allowances import EvictionAllowance, Standing
from muster.cycle.victims.order import givers_of, standing_of
from muster.cycle.work import Resumable
from muster.framework import Mask, Snapshot, Subset
from muster.framework.accounts import Charge
from muster.framework.victims import Price, Victim

_STEPS_FOR_QUOTES = 15_000
_STEPS_FOR_DEAD_ENDS = 2_000


class Clearing(Layout, frozen=True, kw_only=True):
    """A layout in the place of some victims."""

    allowance: EvictionAllowance
    emptied: Snapshot  # With the same members, and without all that might be evicted.
    taken: tuple[Victim, ...] = ()
    standings: Mapping[Victim, Standing] = {}
    gone: Mapping[str, Charge] = {}


# Places members of a pod set on some nodes, up to a limit, and takes the victims in their way.
Clear: TypeAlias = Callable[[Clearing, int, int, Mask], Resumable[Clearing]]


class _Quote(NamedTuple):
    stamps: bytes  # Of the rows that it is good for.
    givers: frozenset[str]
    price: Price | None  # None if the room could not be cleared.


class DomainClearing(TreeSearch):
    def __init__(
        self,
        problem: PlacementProblem,
        emptied: Snapshot,
        clear: Clear,
        price: Callable[[list[Victim]], Price],
    ) -> None:
        super().__init__(problem, emptied, prefers=True)
        self._clear, self._price = clear, price
        self._quotes: dict[Hashable, _Quote] = {}

    def run(self, start: Clearing) -> Resumable[Clearing | None]:
        """The quorum or, for a gang that has it, one step of growth."""
        if not self.may_fit():
            return None
        budget = _STEPS_FOR_DEAD_ENDS + len(start.draft)
        found = yield from self.satisfy(start, self.root, self.anywhere, budget)
        if not (isinstance(found, Failure) or any(found.counts)):
            found = yield from self.grow(found, self.root, 1)
        return found if isinstance(found, Clearing) and any(found.counts) else None

    def _fill(self, layout: Layout, at: int, limit: int, nodes: Mask) -> Resumable[Layout]:
        assert isinstance(layout, Clearing)
        cleared, emptied = (yield from self._clear(layout, at, limit, nodes)), layout.emptied
        for pod, row in cleared.draft.placed[len(layout.draft.placed) :]:
            emptied = emptied.with_pod(pod, row)
        return structs.replace(cleared, emptied=emptied)

    def _room(self, layout: Layout) -> Snapshot:
        assert isinstance(layout, Clearing)
        return layout.emptied

    def _ordered(
        self, layout: Layout, group: Subtree, places: Iterable[Subset]
    ) -> Iterator[Subset | None]:
        """Among places of equal rank, the cheapest first, and last those that have no price."""
        assert isinstance(layout, Clearing)
        allowance = layout.allowance
        standing = cache(lambda givers: standing_of(givers, allowance))
        for _, equals in groupby(places, attrgetter("rank")):
            priced, others = [], []
            for place in equals:
                quote = yield from self._quote(layout, group, place.nodes)
                if quote is None or quote.price is None:
                    others.append((quote is not None, place))
                elif quote.price.tier:
                    priced.append(((standing(quote.givers), quote.price), place))
                else:
                    yield place
            for some in (priced, others):
                yield from map(itemgetter(1), sorted(some, key=itemgetter(0)))

    def _quote(self, layout: Clearing, group: Subtree, nodes: Mask) -> Resumable[_Quote | None]:
        """What a group's members would cost on these nodes, whatever the groups below it ask."""
        work, rows = self.problem.work, nodes.nonzero()[0]
        key = frozenset(group.kinds.items()), group.needed, rows.tobytes()
        known, stamps = self._quotes.get(key), layout.draft.stamps[rows].tobytes()
        yield from work.spend(load=0.2)
        if known and known.stamps == stamps:
            return known
        if not known and self._free_steps >= _STEPS_FOR_QUOTES:
            return None
        first_step, trial, left = work.steps, layout, max(group.needed, 1)
        for at in sorted(group.pod_sets):
            if left:
                limit = min(left, self.problem.sizes[at])
                trial = yield from self._clear(trial, at, limit, nodes)
                left -= trial.counts[at]
        self._free_steps += 0 if known else work.steps - first_step
        victims = list(trial.taken[len(layout.taken) :])
        self._quotes[key] = _Quote(
            stamps, givers_of(victims), None if left else self._price(victims)
        )
        return self._quotes[key]
