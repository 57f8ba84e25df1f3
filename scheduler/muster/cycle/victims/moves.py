"""Finds the cheapest running work whose move makes room for a waiting gang.

The search for victims clears room for the gang, and then each victim needs a destination. One that
has none is left out, and the search runs again.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from msgspec import Struct, structs

from muster.cycle.placement.destinations import place_replacements
from muster.cycle.placement.placeholders import place_placeholders
from muster.cycle.placement.problem import PlacementProblem, Subsets
from muster.cycle.victims.allowances import EvictionAllowance, QuotaDebt
from muster.cycle.victims.search import Eviction, VictimSearch
from muster.cycle.work import Resumable
from muster.framework import Cause, Framework, Snapshot
from muster.framework.accounts import Charge, Credit
from muster.framework.holds import Placeholder
from muster.framework.moves import Owners
from muster.framework.victims import Price, Victim
from muster.model.guarantees import is_within
from muster.model.pods import Pod
from muster.model.resources import GPU, total

_MOST_ROUNDS = 16
_STEPS_FOR_ROUNDS = 20_000
# After this many victims of one template have found no destination, none of the rest is tried.
_MOST_FAILURES_OF_A_TEMPLATE = 3


class Solution(Struct, frozen=True):
    eviction: Eviction
    subsets: Subsets
    placeholders: tuple[Placeholder, ...]
    destinations: list[tuple[Pod, str]]


class MoveSearch:
    def __init__(self, framework: Framework, problem: PlacementProblem, owners: Owners) -> None:
        self._framework = framework
        self._problem = problem
        self._owners = owners
        self._context = context = framework.context
        self._snapshot = context.snapshot.without(context.displaceable)
        self._roomy: dict[object, list[str]] = {}  # By requests: up to two nodes with room.

    def may_move(self, victim: Victim) -> bool:
        """Whether a victim could be moved if it were the only one, judged by resources alone."""
        return (
            not victim.spot
            and any(self._has_room_elsewhere(charge.pod) for charge in victim.charges)
            and self._owners.will_replace(victim)
            and not self._is_guaranteed(victim, _credits(victim.charges))
        )

    def cheapest(self, victims: list[Victim]) -> Resumable[Solution | None]:
        """Of the lowest priority, the fewest pods, and then the smallest."""
        prices = {}
        for victim in victims:
            prices[victim] = self._framework.price(victim)
            yield from self._problem.work.spend(load=len(victim.charges) / 10)

        def priced(sign: int) -> dict[Victim, Price]:
            return {
                each: Price(tier, 0.0 if each.leaving else len(each.charges) + sign * size / 1e3)
                for each, (tier, size) in prices.items()
            }

        best = yield from self._solve(exact := priced(1))
        if best and len(best.destinations) > 1:
            # The search takes a node's cheapest victims first, but one large one may do for many.
            other = yield from self._solve(priced(-1))
            if other and _price(other, exact) < _price(best, exact):
                best = other
        self._problem.subsets = best.subsets if best else {}
        return best

    def _solve(self, prices: dict[Victim, Price]) -> Resumable[Solution | None]:
        problem, context = self._problem, self._context
        last_step, failures = problem.work.steps + _STEPS_FOR_ROUNDS, Counter[object]()
        allowance = EvictionAllowance(context.accounts, context.occupancy.disruptions_allowed())
        for _ in range(_MOST_ROUNDS):
            if problem.work.steps > last_step or all(each.leaving for each in prices):
                break
            problem.subsets = {}
            search = VictimSearch(problem, self._snapshot, allowance)
            yield from search.consider(prices.items())
            eviction = yield from search.cheapest(self._framework, QuotaDebt())
            found = (yield from self._with_destinations(eviction)) if eviction else []
            if isinstance(found, Solution):
                return found
            if not found:
                break
            failures.update({_template(each) for each in found})
            stuck = set(found)
            prices = {
                each: price
                for each, price in prices.items()
                if each not in stuck and failures[_template(each)] < _MOST_FAILURES_OF_A_TEMPLATE
            }
        return None

    def _with_destinations(self, eviction: Eviction) -> Resumable[Solution | list[Victim]]:
        """A solution, or else the victims that cannot be moved along with the others."""
        framework, context, draft = self._framework, self._context, eviction.layout.draft
        placeholders = yield from place_placeholders(framework, self._problem, draft)
        if isinstance(placeholders, Cause):
            return []
        leads = {demand.gang: demand.lead for demand in context.demands}
        for each in placeholders:
            draft = draft.with_pod(each.stand_in(leads[each.gang]), draft.table.index[each.node])
        moving = [each for each in eviction.victims if not each.leaving]
        gone = _credits(charge for each in moving for charge in each.charges)
        if guaranteed := [each for each in moving if self._is_guaranteed(each, gone)]:
            return list({each.queue: each for each in guaranteed}.values())
        # Quota as it will stand: with the victims gone, and the waiting gangs started.
        without = (*context.demands[0].credits, *gone)
        credits = [*without, *self._debits(eviction.layout.draft)]
        destinations: dict[str, tuple[Pod, str]] = {}
        stuck = []
        for victim in sorted(moving, key=_size, reverse=True):
            demands = self._owners.replacements(victim)
            # Two victims can share a gang, through their gang groups.
            demands = [
                structs.replace(each, credits=without)
                for each in demands
                if each.lead.uid not in destinations
            ]
            placed = (yield from place_replacements(framework, demands, draft)) if demands else None
            if placed and (more := self._within_limits(placed, credits)):
                draft, credits = placed, more
                for pod, at in draft.placed:
                    destinations[pod.uid] = pod, draft.row(at).node.name
            elif demands:
                stuck.append(victim)
        subsets = self._problem.subsets
        return stuck or Solution(eviction, subsets, placeholders, list(destinations.values()))

    def _debits(self, draft: Snapshot) -> list[Credit]:
        cost = self._owners.cost
        return [Credit(pod.queue, cost(pod, draft.row(at).node), -1) for pod, at in draft.placed]

    def _within_limits(self, draft: Snapshot, credits: list[Credit]) -> list[Credit] | None:
        """The credits with the draft's pods counted, unless those pass a limit on their nodes."""
        accounts, debits = self._context.accounts, self._debits(draft)
        for queue in dict.fromkeys(each.queue for each in debits):
            cost = total(each.cost for each in debits if each.queue == queue)
            if accounts.exceeded(queue, cost, credits=credits):
                return None
            credits = [*credits, Credit(queue, cost, -1)]
        return credits

    def _is_guaranteed(self, victim: Victim, gone: list[Credit]) -> bool:
        """Whether a guarantee covers another queue's victim, and that queue has not opted in."""
        accounts = self._context.accounts
        over_budget = [each for each in victim.charges if each.pod.uid in accounts.over_budget]
        if not accounts.tree.guaranteed or len(over_budget) == len(victim.charges):
            return False
        gone = [*gone, *accounts.without_over_budget(_credits(over_budget))]
        # As for an eviction, a gang is judged by its quorum.
        needed = [each for each in victim.charges if each.pod.uid not in victim.spare]
        return any(
            is_within(accounts.beyond(level, cost, gone))
            for queue, cost, *_ in _credits(needed)
            if not any(each.movable for each in accounts.tree.path(queue))
            for waiting in {demand.queue for demand in self._context.demands} - {queue}
            for level in accounts.levels.parting(waiting, queue).givers
        )

    def _has_room_elsewhere(self, pod: Pod) -> bool:
        if (roomy := self._roomy.get(pod.shape.requests)) is None:
            nodes = self._snapshot.nodes
            fits = np.logical_and.reduce([nodes.free(k) >= v for k, v in pod.requests.items()])
            rows = map(self._snapshot.row, fits.nonzero()[0][:2].tolist())
            roomy = self._roomy[pod.shape.requests] = [row.node.name for row in rows]
        # A pod on a sliced node may go to another card of the same node.
        return any(name != pod.node or pod.cards for name in roomy)


def _credits(leaving: Iterable[Charge]) -> list[Credit]:
    """For each queue, what it would use less without these pods."""
    charges = {each.pod.uid: each for each in leaving}.values()
    queues = dict.fromkeys(each.pod.queue for each in charges)
    return [
        Credit(q, total(each.cost for each in charges if each.pod.queue == q), 1) for q in queues
    ]


def _price(solution: Solution, prices: dict[Victim, Price]) -> Price:
    some = [prices[victim] for victim in solution.eviction.victims]
    return Price(max((each.tier for each in some), default=()), sum(each.amount for each in some))


def _template(victim: Victim) -> object:
    return victim.charges[0].pod.shape, len(victim.charges)


def _size(victim: Victim) -> tuple[int, int]:
    """The victims with the largest pods are the hardest to place."""
    return max(each.cost.get(GPU, 0) for each in victim.charges), len(victim.charges)
