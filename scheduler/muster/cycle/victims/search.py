"""Finds the cheapest victims whose eviction lets a gang's quorum fit.

Each member in turn takes the node that is cheapest to clear for it. Then every victim that the
gang can do without is reprieved. The work grows with the pods on the nodes in question, not faster.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby

import numpy as np
from msgspec import Struct

from muster.cycle.placement.greedy import fill
from muster.cycle.placement.problem import Layout, PlacementProblem, Subsets
from muster.cycle.placement.search import Failure, search
from muster.cycle.placement.subsets import choices, has_subsets
from muster.cycle.victims.allowances import EvictionAllowance, QuotaDebt
from muster.cycle.victims.reprieve import Reprieve, fits
from muster.cycle.work import Resumable
from muster.framework import Framework, Scope, Snapshot
from muster.framework.accounts import Charge
from muster.framework.evaluator import PodEvaluator
from muster.framework.victims import Price, Victim

_FREE = Price((), 0.0)
_SEARCH_BUDGET = 2_000
# Gangs of one group multiply each other's choices, so the search for a cheaper one must end.
_STEPS_FOR_A_CHEAPER_CHOICE = 15_000
# The kinds of member share these steps equally. A kind takes more only to find enough nodes.
_STEPS_FOR_CANDIDATES = 20_000


class Eviction(Struct, frozen=True):
    layout: Layout  # With the victims gone, and the members placed.
    victims: list[Victim]
    price: Price


class VictimSearch:
    def __init__(
        self, problem: PlacementProblem, snapshot: Snapshot, allowance: EvictionAllowance
    ) -> None:
        self._problem = problem
        self._snapshot = snapshot
        self._initial_allowance = allowance
        self._prices: dict[Victim, Price] = {}
        self._cheapest_first: list[Victim] = []
        self._on_row: dict[int, dict[Victim, list[str]]] = defaultdict(dict)
        self._reset()

    def consider(self, priced: Iterable[tuple[Victim, Price]]) -> Resumable[None]:
        """Call this once, with all that may be evicted."""
        for victim, price in priced:
            self._prices[victim] = price
            yield from self._problem.work.spend(load=len(victim.charges) / 10)
        self._cheapest_first = sorted(self._prices, key=self._prices.__getitem__)
        for victim in self._cheapest_first:
            for pod, node, _ in victim.charges:
                if (at := self._snapshot.locate(node)) is not None:
                    self._on_row[at].setdefault(victim, []).append(pod.uid)
            yield from self._problem.work.spend(load=len(victim.charges) / 50)

    def cheapest(
        self, framework: Framework, debt: QuotaDebt, extra: int = 0
    ) -> Resumable[Eviction | None]:
        """The cheapest eviction in the best-ranked subsets of nodes, which the problem then keeps.

        Up to `extra` members of each pod set above the quorum get places too.
        """
        problem = self._problem
        if not (yield from has_subsets(framework, problem)):
            return (yield from self._run(debt, extra))
        best: tuple[int, Eviction, Subsets] | None = None
        emptied = yield from self._cleared(self._cheapest_first)
        last_step = problem.work.steps + _STEPS_FOR_A_CHEAPER_CHOICE
        for choice in choices(framework, problem, emptied):
            if choice is None:
                yield
                continue
            rank = sum(subset.rank for subset in choice.values())
            if best and (rank != best[0] or problem.work.steps > last_step):
                break
            problem.subsets = choice
            eviction = yield from self._run(debt, extra)
            if eviction and not (best and best[1].price <= eviction.price):
                best = rank, eviction, choice
        problem.subsets = best[2] if best else {}
        return best[1] if best else None

    def _run(self, debt: QuotaDebt, extra: int) -> Resumable[Eviction | None]:
        """Clear room in the problem's present subsets."""
        self._reset()
        placed = yield from self._member_by_member(extra)
        if not placed and len(self._problem.pod_sets) > 1:
            self._reset()
            placed = yield from self._all_at_once()
        if not placed:
            return None
        debt = debt.after(self._gone.values())
        for victim in self._cheapest_first:
            if not debt.owed:
                break
            new = self._remaining([victim])
            if debt.is_reduced_by(victim) and self._take([victim]):
                debt = debt.after(new)
            yield from self._problem.work.spend(load=len(victim.charges) / 10)
        if debt.owed:
            return None
        reprieve = Reprieve(self._problem, self._snapshot, self._layout, self._gone)
        yield from reprieve.offer(self._rows(self._gone.values()))
        yield from self._reprieve(reprieve, debt)
        layout = yield from reprieve.checked((yield from self._cleared(self._taken)))
        return Eviction(layout, self._taken, self._price(self._taken)) if layout else None

    def _reset(self) -> None:
        self._layout = self._problem.start(self._snapshot)
        self._allowance = self._initial_allowance
        self._next_row = 0
        self._taken: list[Victim] = []
        self._gone: dict[str, Charge] = {}

    def _member_by_member(self, extra: int) -> Resumable[bool]:
        problem = self._problem
        wanted = zip(problem.easiest_quorum(at_least=1), problem.sizes, strict=True)
        counts = {at: min(n + extra, size) for at, (n, size) in enumerate(wanted) if n + extra}
        # The gangs of a group often have identical members, which can share their candidates.
        kinds = [list(same) for _, same in groupby(counts, problem.kind)]
        for pod_sets in kinds:
            limits = {at: counts[at] for at in pod_sets}
            yield from self._clear_for(limits, _STEPS_FOR_CANDIDATES // len(kinds))
        return any(self._layout.counts) and problem.meets_quorum(self._layout.counts)

    def _clear_for(self, limits: dict[int, int], steps: int) -> Resumable[None]:
        """Place the members of pod sets of one kind, up to a limit for each pod set."""
        problem = self._problem
        evaluator = problem.pod_sets[next(iter(limits))].evaluator
        usable = problem.feasible(evaluator, self._snapshot, Scope.NODE)
        offers: list[tuple[Price, int]] = []
        members, last_step = sum(limits.values()), problem.work.steps + steps
        # Each kind looks on from where the last stopped, and not at the nodes that are used up.
        rows = usable.nonzero()[0]
        for at in np.roll(rows, -np.searchsorted(rows, self._next_row)).tolist():
            yield from problem.work.spend(1)
            if (victims := self._victims_on(at, evaluator)) is not None:
                heapq.heappush(offers, (self._price(victims), at))
            if problem.work.steps >= last_step and len(offers) >= members:
                self._next_row = at
                break
        for pod_set, limit in limits.items():
            refused = []
            while offers and self._layout.counts[pod_set] < limit:
                yield from problem.work.spend(1)
                quoted, at = heapq.heappop(offers)
                if (victims := self._victims_on(at, evaluator)) is None:
                    continue
                if (price := self._price(victims)) > quoted:
                    heapq.heappush(offers, (price, at))  # Other members have had the node first.
                elif self._place(pod_set, at, victims):
                    for row in {at, *self._rows(c for each in victims for c in each.charges)}:
                        if usable[row]:
                            heapq.heappush(offers, (_FREE, row))
                else:
                    refused.append((price, at))
            for offer in refused:  # A predicate that looks further may accept the next pod set.
                heapq.heappush(offers, offer)

    def _all_at_once(self) -> Resumable[bool]:
        """Members of mixed sizes may fit only in some other way. Reprieves undo the excess."""
        problem = self._problem
        usable = np.zeros(len(self._snapshot), np.bool_)
        for pod_set in problem.pod_sets:
            usable |= problem.feasible(pod_set.evaluator, self._snapshot, Scope.NODE)
            yield from problem.work.spend(1)
        rows = usable.nonzero()[0].tolist()
        here = dict.fromkeys(victim for at in rows for victim in self._on_row.get(at, ()))
        for victim in sorted(here, key=self._prices.__getitem__):
            self._take([victim])
            yield from problem.work.spend(load=len(victim.charges) / 10)
        start = problem.start((yield from self._cleared(self._taken)))
        layout = yield from fill(problem, start, problem.easiest_quorum(at_least=1))
        met = problem.meets_quorum(layout.counts)
        found = layout if met else (yield from search(problem, start, _SEARCH_BUDGET))
        if isinstance(found, Failure):
            return False
        self._layout = found
        return any(found.counts)

    def _victims_on(self, at: int, evaluator: PodEvaluator) -> list[Victim] | None:
        """The cheapest that make room for one member on one node, or None if none do."""
        row, here = self._layout.draft.row(at), self._on_row.get(at, {})

        def suffice(victims: list[Victim]) -> bool:
            self._problem.work.charge(len(row.pods) / 30)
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
                new = self._remaining([victim])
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
        draft = self._layout.draft
        leaving = (c for c in self._remaining(victims) if draft.locate(c.node) is not None)
        draft = draft.without((pod, node) for pod, node, _ in leaving)
        if not evaluator.passes(draft, at) or not self._take(victims):
            return False
        cards = evaluator.cards(draft.row(at))[0]
        self._layout = self._problem.place(Layout(draft, self._layout.counts), pod_set, at, cards)
        return True

    def _take(self, victims: list[Victim]) -> bool:
        """Take all of these victims, or none if the allowance does not cover them."""
        allowance: EvictionAllowance | None = self._allowance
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

    def _reprieve(self, reprieve: Reprieve, debt: QuotaDebt) -> Resumable[None]:
        """Put back each victim, the costliest first, whose return leaves room for the members."""
        # A spot member is in its whole gang too.
        claims = Counter(charge.pod.uid for victim in self._taken for charge in victim.charges)
        kept = []
        for victim in sorted(self._taken, key=self._prices.__getitem__, reverse=True):
            yield from self._problem.work.spend(load=1)
            back = [self._gone.pop(c.pod.uid) for c in victim.charges if claims[c.pod.uid] == 1]
            larger_debt = debt.after(back, -1)
            if not larger_debt.owed and (yield from reprieve.makes_room(self._rows(back))):
                claims.subtract(charge.pod.uid for charge in victim.charges)
                debt = larger_debt
            else:
                self._gone |= {charge.pod.uid: charge for charge in back}
                kept.append(victim)
        self._taken = kept

    def _remaining(self, victims: list[Victim]) -> list[Charge]:
        """The victims' pods that have not been taken yet."""
        self._problem.work.charge(sum(len(each.charges) for each in victims) / 200)
        return [c for each in victims for c in each.charges if c.pod.uid not in self._gone]

    def _cleared(self, victims: list[Victim]) -> Resumable[Snapshot]:
        """The cluster without these victims."""
        charges = [charge for victim in victims for charge in victim.charges]
        uids, rows = {charge.pod.uid for charge in charges}, {}
        for at in self._rows(charges):
            row = self._snapshot.row(at)
            rows[at] = row.without_pods(uids)
            yield from self._problem.work.spend(load=len(row.pods) / 30)
        return self._snapshot.with_rows(rows)

    def _rows(self, charges: Iterable[Charge]) -> set[int]:
        located = (self._snapshot.locate(charge.node) for charge in charges)
        return {at for at in located if at is not None}

    def _price(self, victims: list[Victim]) -> Price:
        prices = [self._prices[victim] for victim in victims]
        tier = max((price.tier for price in prices), default=())
        return Price(tier, sum(price.amount for price in prices))
