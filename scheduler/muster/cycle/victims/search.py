"""Finds the cheapest victims whose eviction lets a gang's quorum fit.

Each member in turn takes the node that is cheapest to clear for it. Then every victim that the
gang can do without is reprieved. The work grows with the pods on the nodes in question, not faster.
Where that may miss a way, or leave a victim too many, whole sets of victims are tried as well.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import groupby

import numpy as np
from msgspec import Struct, structs

from muster.cycle.placement.problem import Layout, PlacementProblem, Subsets
from muster.cycle.placement.ranks import final_draft
from muster.cycle.placement.subsets import choices, has_subsets
from muster.cycle.victims.allowances import EvictionAllowance, QuotaDebt, Standing
from muster.cycle.victims.exhaustive import VictimSets, charges_of, cleared
from muster.cycle.victims.order import Candidates, Offer, Offers, givers_of, standing_of
from muster.cycle.victims.reprieve import Reprieve, fits
from muster.cycle.victims.subgroups import Clearing, DomainClearing
from muster.cycle.work import Resumable
from muster.framework import Framework, Mask, Scope, Snapshot
from muster.framework.accounts import Charge
from muster.framework.evaluator import PodEvaluator
from muster.framework.victims import FREE, Price, Victim, price_of_all
from muster.model.resources import total

# Up to this many victims and members, each victim is checked by placing the gang anew without it.
_FEW = 16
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
        self._emptied = snapshot  # Without any victim, if the gang has domains to choose.
        self._was_refused = False  # Whether the allowance has ruled out any victim.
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
        in_subsets = yield from has_subsets(framework, problem)
        if in_subsets or problem.tree:
            self._emptied = yield from cleared(problem, self._snapshot, self._cheapest_first)
        search = self._in_subsets(framework, debt, extra) if in_subsets else self._run(debt, extra)
        if (eviction := (yield from search)) is None:
            return None
        draft = yield from final_draft(framework, problem, eviction.layout)
        return structs.replace(eviction, layout=Layout(draft, eviction.layout.counts))

    def offer_on(self, at: int) -> Offer | None:
        """For a gang of one pod, as is `only_on`."""
        victims = self._victims_on(at, self._problem.pod_sets[0].evaluator)
        return None if victims is None else self._offer(victims, at)

    def only_on(self, at: int, debt: QuotaDebt) -> Resumable[Eviction | None]:
        """Take a node's offer. None if its victims alone will not do."""
        problem = self._problem
        sets = VictimSets(problem, self._snapshot, self._initial_allowance, debt)
        victims = self._victims_on(at, problem.pod_sets[0].evaluator)
        if not (victims and self._place(0, at, victims) and problem.meets_quorum((1,))):
            return None
        if debt.after(self._gone.values()).owed:
            return None
        layout = yield from self._reprieve_node_by_node(debt)
        return (yield from self._smallest(sets, layout, is_minimal=True)) if layout else None

    def _in_subsets(
        self, framework: Framework, debt: QuotaDebt, extra: int
    ) -> Resumable[Eviction | None]:
        problem = self._problem
        best: tuple[int, Eviction, Subsets] | None = None
        last_step = problem.work.steps + _STEPS_FOR_A_CHEAPER_CHOICE
        for choice in choices(framework, problem, self._emptied):
            if choice is None:
                yield
                continue
            rank = sum(subset.rank for subset in choice.values())
            if best and (rank != best[0] or problem.work.steps > last_step):
                break
            problem.subsets = choice
            eviction = yield from self._run(debt, extra)
            if eviction and not (
                best and self._cost(best[1].victims) <= self._cost(eviction.victims)
            ):
                best = rank, eviction, choice
        problem.subsets = best[2] if best else {}
        return best[1] if best else None

    def _reset(self, *, fewest: bool = False) -> None:
        self._fewest = fewest  # Whether to take the fewest victims, and not the cheapest.
        self._layout = self._problem.start(self._snapshot)
        self._allowance = self._initial_allowance
        self._next_row = 0
        self._taken: list[Victim] = []
        self._standings: dict[Victim, Standing] = {}  # Of its queue, when each was taken.
        self._gone: dict[str, Charge] = {}

    def _run(self, debt: QuotaDebt, extra: int) -> Resumable[Eviction | None]:
        """Clear room in the problem's present subsets."""
        problem, layout = self._problem, None
        sets = VictimSets(problem, self._snapshot, self._initial_allowance, debt)
        for fewest in (False, True):
            # The cheapest victims may use up a budget, or what a queue borrows, to no avail.
            if layout is None and (self._was_refused or not fewest):
                self._reset(fewest=fewest)
                if (yield from self._member_by_member(extra)) and (yield from self._pay(debt)):
                    layout = yield from self._reprieve_node_by_node(debt)
        is_minimal = layout is not None
        node_by_node_suffices = problem.greedy_is_optimal and problem.scope <= Scope.ROW
        if layout is None and (self._was_refused or not node_by_node_suffices):
            self._reset()
            found = yield from sets.any_lawful((yield from self._of_any_use(debt)))
            if found is None:
                return None
            self._taken, layout = found
            if problem.scope <= Scope.ROW and len(self._taken) > _FEW:
                self._layout, self._gone = layout, charges_of(self._taken)
                layout, is_minimal = (yield from self._reprieve_node_by_node(debt)), True
        return (yield from self._smallest(sets, layout, is_minimal=is_minimal)) if layout else None

    def _smallest(
        self, sets: VictimSets, layout: Layout, *, is_minimal: bool
    ) -> Resumable[Eviction]:
        # Members may fit in other ways than a reprieve tries, which matters only if someone pays.
        few = max(len(self._taken), sum(layout.counts)) <= _FEW
        if not is_minimal or (few and self._initial_allowance.disruptions is not None):
            self._taken, layout = yield from sets.smallest(self._taken, layout)
        return Eviction(layout, self._taken, self._price(self._taken))

    def _pay(self, debt: QuotaDebt) -> Resumable[bool]:
        """Take more victims, until what the gang owes in quota is free as well."""
        debt = debt.after(self._gone.values())
        useful = (
            [each for each in self._cheapest_first if debt.is_reduced_by(each)] if debt.owed else []
        )
        candidates = self._candidates(useful)
        while debt.owed and (victim := candidates.pop(self._allowance)):
            new = self._remaining([victim])
            if debt.is_reduced_by(victim) and self._take([victim]):
                debt = debt.after(new)
            yield from self._problem.work.spend(load=len(victim.charges) / 10)
        return not debt.owed

    def _reprieve_node_by_node(self, debt: QuotaDebt) -> Resumable[Layout | None]:
        reprieve = Reprieve(self._problem, self._snapshot, self._layout, self._gone)
        yield from reprieve.offer(self._rows(self._gone.values()))
        yield from self._reprieve(reprieve, debt.after(self._gone.values()))
        spots_first = sorted(self._taken, key=lambda each: not each.spot)
        if any(each.spot for each in spots_first) and not self._initial_allowance.after_all(
            spots_first
        ):
            self._was_refused = True  # They were lawful only together with their whole gang.
            return None
        draft = yield from cleared(self._problem, self._snapshot, self._taken)
        return (yield from reprieve.checked(draft))

    def _of_any_use(self, debt: QuotaDebt) -> Resumable[list[Victim]]:
        """The victims whose eviction could change anything for the gang, the cheapest first."""
        problem = self._problem
        usable = np.full(len(self._snapshot), problem.scope > Scope.ROW)
        for pod_set in problem.templates.values():
            usable |= problem.feasible(pod_set.evaluator, self._snapshot, Scope.NODE)
            yield from problem.work.spend(1)
        here = {each for at in usable.nonzero()[0].tolist() for each in self._on_row.get(at, ())}
        useful = [each for each in self._cheapest_first if each in here or debt.is_reduced_by(each)]
        standing = cache(self._initial_allowance.standing)
        return sorted(useful, key=lambda each: () if each.leaving else standing(each.queue))

    def _member_by_member(self, extra: int) -> Resumable[bool]:
        problem = self._problem
        if problem.tree:
            return (yield from self._group_by_group())
        wanted = zip(problem.easiest_quorum(at_least=1), problem.sizes, strict=True)
        counts = {at: min(n + extra, size) for at, (n, size) in enumerate(wanted) if n + extra}
        # The gangs of a group often have identical members, which can share their candidates.
        kinds = [list(same) for _, same in groupby(counts, problem.kind)]
        for pod_sets in kinds:
            limits = {at: counts[at] for at in pod_sets}
            yield from self._clear_for(limits, _STEPS_FOR_CANDIDATES // len(kinds))
        return any(self._layout.counts) and problem.meets_quorum(self._layout.counts)

    def _group_by_group(self) -> Resumable[bool]:
        draft, counts = self._layout.draft, self._layout.counts
        start = Clearing(draft, counts, allowance=self._allowance, emptied=self._emptied)
        search = DomainClearing(self._problem, self._emptied, self._clear_within, self._price)
        if found := (yield from search.run(start)):
            self._resume(found)
        return found is not None

    def _clear_within(
        self, start: Clearing, pod_set: int, limit: int, nodes: Mask
    ) -> Resumable[Clearing]:
        self._resume(start)
        steps = _STEPS_FOR_CANDIDATES // len(self._problem.pod_sets)
        yield from self._clear_for({pod_set: limit}, steps, nodes)
        return structs.replace(
            start,
            draft=self._layout.draft,
            counts=self._layout.counts,
            allowance=self._allowance,
            taken=tuple(self._taken),
            standings=self._standings,
            gone=self._gone,
        )

    def _resume(self, clearing: Clearing) -> None:
        self._layout, self._allowance = Layout(clearing.draft, clearing.counts), clearing.allowance
        self._taken, self._gone = list(clearing.taken), dict(clearing.gone)
        self._standings = dict(clearing.standings)

    def _clear_for(
        self, limits: dict[int, int], steps: int, nodes: Mask | bool = True
    ) -> Resumable[None]:
        """Place the members of pod sets of one kind, up to a limit for each pod set."""
        problem = self._problem
        evaluator = problem.pod_sets[next(iter(limits))].evaluator
        usable = problem.feasible(evaluator, self._snapshot, Scope.NODE) & nodes
        offers, compares = Offers(), self._initial_allowance.rights
        members, last_step = sum(limits.values()), problem.work.steps + steps
        # Each kind looks on from where the last stopped, and not at the nodes that are used up.
        rows, found = usable.nonzero()[0], 0
        for at in np.roll(rows, -np.searchsorted(rows, self._next_row)).tolist():
            yield from problem.work.spend(1)
            if (victims := self._victims_on(at, evaluator)) is not None:
                found += 1
                offers.push(offer := self._offer(victims, at))
                # Another queue on the node may become the one to take from.
                for queue in givers_of(self._on_row.get(at, ()) if compares else ()) - offer.givers:
                    offers.push(Offer(FREE, at, frozenset([queue])))
            if problem.work.steps >= last_step and found >= members:
                self._next_row = at
                break
        for pod_set, limit in limits.items():
            refused = []
            while offers and self._layout.counts[pod_set] < limit:
                yield from problem.work.spend(1)
                quoted = offers.pop(self._allowance)
                if (victims := self._victims_on(at := quoted.row, evaluator)) is None:
                    continue
                offer = self._offer(victims, at)
                if offer.cost(self._allowance) > quoted.cost(self._allowance):
                    offers.push(offer)  # Other members have had the node first.
                elif self._place(pod_set, at, victims):
                    for row in {at, *self._rows(charges_of(victims).values())}:
                        if usable[row]:
                            offers.push(Offer(FREE, row))
                else:
                    refused.append(offer)
            for offer in refused:  # A predicate that looks further may accept the next pod set.
                offers.push(offer)

    def _victims_on(self, at: int, evaluator: PodEvaluator) -> list[Victim] | None:
        """The cheapest that make room for one member on one node, or None if none do."""
        row, here = self._layout.draft.row(at), self._on_row.get(at, {})

        def suffice(victims: list[Victim]) -> bool:
            self._problem.work.charge(len(row.pods) / 30)
            leaving = {uid for victim in victims for uid in here[victim]}
            return fits(
                evaluator, self._layout.draft, at, row.without_pods(leaving) if leaving else row
            )

        def room_from(victim: Victim) -> list[int]:
            pods = [charge.pod for charge in victim.charges if charge.node == row.node.name]
            freed = total(pod.requests for pod in pods)
            return [freed.get(name, 0) for name in lacking]

        chosen: list[Victim] = []
        allowance, candidates = self._allowance, self._candidates(here)
        if self._fewest:
            lacking = [
                name for name, amount in evaluator.pod.requests.items() if row.free(name) < amount
            ]
            largest_first = sorted(here, key=room_from, reverse=True)
            candidates = Candidates(largest_first, self._prices, by_queue=False)
        seen: set[str] = set()
        while not suffice(chosen):
            while victim := candidates.pop(allowance):
                if all(uid in self._gone for uid in here[victim]):
                    continue
                new = self._remaining([victim])
                if rest := allowance.after(victim, [c for c in new if c.pod.uid not in seen]):
                    allowance = rest
                    seen.update(here[victim])
                    chosen.append(victim)
                    break
                self._was_refused = True
            else:
                return None
        for victim in reversed(chosen[:-1]):
            if suffice(fewer := [each for each in chosen if each is not victim]):
                chosen = fewer
        return chosen

    def _candidates(self, victims: Iterable[Victim]) -> Candidates:
        return Candidates(victims, self._prices, by_queue=bool(self._initial_allowance.rights))

    def _offer(self, victims: list[Victim], at: int) -> Offer:
        price = self._price(victims)
        if self._fewest and victims:
            price = Price((sum(len(each.charges) for each in victims), *price.tier), price.amount)
        return Offer(price, at, givers_of(victims))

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
            self._was_refused = True
            return False
        if new:
            self._standings |= {each: self._allowance.standing(each.queue) for each in victims}
            self._allowance = allowance
            self._taken += victims
            self._gone |= new
        return True

    def _reprieve(self, reprieve: Reprieve, debt: QuotaDebt) -> Resumable[None]:
        """Put back each victim, the costliest first, whose return leaves room for the members."""
        # A spot member is in its whole gang too.
        claims = Counter(charge.pod.uid for victim in self._taken for charge in victim.charges)
        kept = []
        for victim in reversed(self._in_order(self._taken)):
            yield from self._problem.work.spend(load=1)
            back = [self._gone.pop(c.pod.uid) for c in victim.charges if claims[c.pod.uid] == 1]
            larger_debt = debt.after(back, -1)
            if not larger_debt.owed and (yield from reprieve.makes_room(self._rows(back))):
                claims.subtract(charge.pod.uid for charge in victim.charges)
                debt = larger_debt
            else:
                self._gone |= {charge.pod.uid: charge for charge in back}
                kept.append(victim)
        self._taken = kept[::-1]

    def _remaining(self, victims: list[Victim]) -> list[Charge]:
        """The victims' pods that have not been taken yet."""
        self._problem.work.charge(sum(len(each.charges) for each in victims) / 200)
        return [c for each in victims for c in each.charges if c.pod.uid not in self._gone]

    def _in_order(self, victims: list[Victim]) -> list[Victim]:
        def order(victim: Victim) -> tuple[Standing, Price]:
            return () if victim.leaving else self._standings.get(victim, ()), self._prices[victim]

        return sorted(victims, key=order)

    def _cost(self, victims: list[Victim]) -> tuple[Standing, Price]:
        return standing_of(givers_of(victims), self._initial_allowance), self._price(victims)

    def _rows(self, charges: Iterable[Charge]) -> set[int]:
        located = (self._snapshot.locate(charge.node) for charge in charges)
        return {at for at in located if at is not None}

    def _price(self, victims: list[Victim]) -> Price:
        return price_of_all([self._prices[victim] for victim in victims])
