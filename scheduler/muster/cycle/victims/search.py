"""Finding the cheapest running work whose going would let a gang's quorum fit.

Each member in turn takes the node that is cheapest to clear for it. Then every victim that the
gang can do without is spared. The work grows with the pods on the nodes in question, not faster.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, Self

import numpy as np
from msgspec import Struct

from muster.cycle.placement.greedy import fill
from muster.cycle.placement.problem import Confinement, Layout, PlacementProblem
from muster.cycle.placement.search import Failure, search
from muster.cycle.placement.subsets import confinements, is_confined
from muster.cycle.victims.reprieve import Reprieve, fits
from muster.cycle.work import Resumable
from muster.framework import Framework, Scope, Snapshot
from muster.framework.accounts import Charge
from muster.framework.evaluator import PodEvaluator
from muster.framework.victims import Price, Victim

_FREE = Price((), 0.0)
_SEARCH_BUDGET = 2_000
# Gangs of one group multiply each other's choices, so there must be an end to trying them.
_MOST_CLEARINGS = 5_000


class Allowance(Protocol):
    """What may be taken, as far as that depends on what has been taken before."""

    def after(self, victim: Victim, charges: Sequence[Charge]) -> Self | None:
        """What remains once these of the victim's pods go too, or None if they may not."""


class Debt(Protocol):
    """What must be freed besides room for the members, such as quota."""

    def owed(self, gone: Iterable[Charge]) -> bool: ...

    def paid_by(self, victim: Victim, gone: Iterable[Charge]) -> bool:
        """Whether the victim has some of what is still owed."""


class Eviction(Struct, frozen=True):
    layout: Layout  # With the victims gone, and the members placed.
    victims: list[Victim]
    price: Price


def cheapest(
    framework: Framework,
    problem: PlacementProblem,
    emptied: Callable[[], Snapshot],
    clear: Callable[[], Resumable[Eviction | None]],
) -> Resumable[Eviction | None]:
    """The cheapest to clear of the best-ranked choices. `emptied` lacks all that could go."""
    if not is_confined(framework, problem):
        return (yield from clear())
    best: tuple[int, Eviction, Confinement] | None = None
    for count, choice in enumerate(confinements(framework, problem, emptied())):
        rank = sum(subset.rank for subset in choice.values())
        if (best and rank != best[0]) or count == _MOST_CLEARINGS:
            break
        problem.confinement = choice
        if (eviction := (yield from clear())) and not (best and best[1].price <= eviction.price):
            best = rank, eviction, choice
    problem.confinement = best[2] if best else {}
    return best[1] if best else None


class VictimSearch:
    def __init__(
        self,
        problem: PlacementProblem,
        snapshot: Snapshot,
        prices: Mapping[Victim, Price],
        allowance: Allowance,
    ) -> None:
        self._problem = problem
        self._snapshot = snapshot
        self._prices = prices
        self._initial_allowance = allowance
        self._cheapest_first = sorted(prices, key=prices.__getitem__)
        self._on_row: dict[int, dict[Victim, list[str]]] = defaultdict(dict)
        for victim in self._cheapest_first:
            for pod, node, _ in victim.charges:
                if (at := snapshot.locate(node)) is not None:
                    self._on_row[at].setdefault(victim, []).append(pod.uid)
        self._reset()

    def run(self, debt: Debt | None = None, extra: int = 0) -> Resumable[Eviction | None]:
        """Clear room on the nodes that the problem is confined to just now."""
        self._reset()
        placed = yield from self._member_by_member(extra)
        if not placed and len(self._problem.pod_sets) > 1:
            self._reset()
            placed = yield from self._all_at_once()
        if not placed:
            return None
        for victim in self._cheapest_first if debt else ():
            if debt and debt.paid_by(victim, self._gone.values()):
                self._take([victim])
        if debt and debt.owed(self._gone.values()):
            return None
        cleared = self._rows(self._gone.values())
        reprieve = Reprieve(self._problem, self._snapshot, self._layout, self._gone, cleared)
        yield from self._reprieve(reprieve, debt)
        if layout := reprieve.checked(self._without(self._snapshot, self._gone.values())):
            return Eviction(layout, self._taken, self._price(self._taken))
        return None

    def emptied(self) -> Snapshot:
        """The cluster without any of the victims."""
        return self._without(self._snapshot, (c for each in self._prices for c in each.charges))

    def _reset(self) -> None:
        self._layout = self._problem.start(self._snapshot)
        self._allowance = self._initial_allowance
        self._taken: list[Victim] = []
        self._gone: dict[str, Charge] = {}

    def _member_by_member(self, extra: int) -> Resumable[bool]:
        problem = self._problem
        for pod_set, least in enumerate(problem.lightest_quorum(at_least=1)):
            count = min(least + extra, problem.sizes[pod_set])
            evaluator, offers = problem.pod_sets[pod_set].evaluator, []
            usable = problem.feasible(evaluator, self._snapshot, Scope.NODE)
            for at in usable.nonzero()[0].tolist() if count else ():
                yield from problem.spend(1)
                if (victims := self._victims_on(at, evaluator)) is not None:
                    offers.append((self._price(victims), at))
            heapq.heapify(offers)
            while offers and self._layout.counts[pod_set] < count:
                yield from problem.spend(1)
                quoted, at = heapq.heappop(offers)
                victims = self._victims_on(at, evaluator)
                if victims is not None and self._price(victims) > quoted:
                    heapq.heappush(offers, (self._price(victims), at))  # Others have had it first.
                elif victims is not None and self._place(pod_set, at, victims):
                    for row in {at, *self._rows(c for each in victims for c in each.charges)}:
                        if usable[row]:
                            heapq.heappush(offers, (_FREE, row))
        return any(self._layout.counts) and problem.unmet(self._layout.counts) is None

    def _all_at_once(self) -> Resumable[bool]:
        """Members of mixed sizes may fit only in some other way. Sparing then undoes the excess."""
        problem = self._problem
        masks = [
            problem.feasible(pod_set.evaluator, self._snapshot, Scope.NODE)
            for pod_set in problem.pod_sets
        ]
        rows = np.logical_or.reduce(masks).nonzero()[0].tolist()
        here = dict.fromkeys(victim for at in rows for victim in self._on_row.get(at, ()))
        for victim in sorted(here, key=self._prices.__getitem__):
            self._take([victim])
        start = problem.start(self._without(self._snapshot, self._gone.values()))
        found: Layout | Failure = yield from fill(
            problem, start, problem.lightest_quorum(at_least=1)
        )
        if isinstance(found, Layout) and problem.unmet(found.counts):
            found = yield from search(problem, start, _SEARCH_BUDGET)
        if isinstance(found, Failure):
            return False
        self._layout = found
        return any(found.counts)

    def _victims_on(self, at: int, evaluator: PodEvaluator) -> list[Victim] | None:
        """The cheapest that make room for one member on one node, or None if none do."""
        row, here = self._layout.draft.row(at), self._on_row.get(at, {})

        def suffice(victims: list[Victim]) -> bool:
            leaving = {uid for victim in victims for uid in here[victim]}
            return fits(
                evaluator, self._layout.draft, at, row.without_pods(leaving) if leaving else row
            )

        chosen: list[Victim] = []
        allowance, candidates = self._allowance, iter(here)
        seen: set[str] = set()
        while not suffice(chosen):
            for victim in candidates:
                if all(uid in self._gone for uid in here[victim]):
                    continue
                new = [c for c in victim.charges if c.pod.uid not in self._gone]
                if rest := allowance.after(victim, [c for c in new if c.pod.uid not in seen]):
                    allowance = rest
                    seen.update(here[victim])
                    chosen.append(victim)
                    break
            else:
                return None
        for victim in reversed(chosen[:-1]):
            if suffice(fewer := [each for each in chosen if each is not victim]):
                chosen = fewer
        return chosen

    def _place(self, pod_set: int, at: int, victims: list[Victim]) -> bool:
        evaluator = self._problem.next_member(self._layout, pod_set)
        new = {c.pod.uid: c for v in victims for c in v.charges if c.pod.uid not in self._gone}
        draft = self._without(self._layout.draft, new.values())
        if not evaluator.passes(draft, at) or not self._take(victims):
            return False
        cards = evaluator.cards(draft.row(at))[0]
        self._layout = self._problem.place(Layout(draft, self._layout.counts), pod_set, at, cards)
        return True

    def _take(self, victims: list[Victim]) -> bool:
        """All of them, if the allowance covers that."""
        allowance: Allowance | None = self._allowance
        new: dict[str, Charge] = {}
        for victim in victims:
            charges = [
                c for c in victim.charges if c.pod.uid not in self._gone and c.pod.uid not in new
            ]
            allowance = allowance and allowance.after(victim, charges)
            new |= {charge.pod.uid: charge for charge in charges}
        if allowance is None:
            return False
        if new:
            self._allowance = allowance
            self._taken += victims
            self._gone |= new
        return True

    def _reprieve(self, reprieve: Reprieve, debt: Debt | None) -> Resumable[None]:
        """Put back each victim, the dearest first, whose return leaves room for the members."""
        # A spot member is in its whole gang too.
        claims = Counter(charge.pod.uid for victim in self._taken for charge in victim.charges)
        kept = []
        for victim in sorted(self._taken, key=self._prices.__getitem__, reverse=True):
            yield from self._problem.spend(1)
            back = [self._gone.pop(c.pod.uid) for c in victim.charges if claims[c.pod.uid] == 1]
            in_debt = debt is not None and debt.owed(self._gone.values())
            if in_debt or not reprieve.makes_room(self._rows(back)):
                self._gone |= {charge.pod.uid: charge for charge in back}
                kept.append(victim)
            else:
                claims.subtract(charge.pod.uid for charge in victim.charges)
        self._taken = kept

    def _rows(self, charges: Iterable[Charge]) -> set[int]:
        located = (self._snapshot.locate(charge.node) for charge in charges)
        return {at for at in located if at is not None}

    def _price(self, victims: list[Victim]) -> Price:
        prices = [self._prices[victim] for victim in victims]
        tier = max((price.tier for price in prices), default=())
        return Price(tier, sum(price.amount for price in prices))

    @staticmethod
    def _without(snapshot: Snapshot, charges: Iterable[Charge]) -> Snapshot:
        located = (charge for charge in charges if snapshot.locate(charge.node) is not None)
        return snapshot.without((pod, node) for pod, node, _ in located)
