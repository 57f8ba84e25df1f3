"""The rules on victims that depend on who else is evicted: budgets, borrowing, and quota owed."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Self

from msgspec import Struct, structs

from muster.framework import Demand
from muster.framework.accounts import Accounts, Charge
from muster.framework.victims import Victim
from muster.model.resources import Resources, total


class Claim(Struct, frozen=True):
    """A gang's right, under a guarantee, to take back from one other queue."""

    resources: frozenset[str]  # Those that it asks for and is promised.
    borrowers: tuple[str, ...]  # That queue, and its ancestors below the one that they share.


class EvictionAllowance(Struct, frozen=True):
    """What may be evicted, as far as that depends on what has been evicted before."""

    accounts: Accounts
    disruptions: Mapping[str, int] | None  # What each budget allows. None once budgets lapse.
    claims: Mapping[str, Claim] = {}  # By queue. Victims in other queues need none.
    taken: Mapping[str, Resources] = {}  # By queue.

    def after(self, victim: Victim, charges: Sequence[Charge]) -> Self | None:
        """What remains once these of the victim's pods go too, or None if they may not."""
        if victim.leaving or not charges:
            return self
        rest = self
        if self.disruptions is not None and victim.budgets:
            hit = Counter(key for each in charges for key in victim.budgets.get(each.pod.uid, ()))
            left = {key: self.disruptions[key] - count for key, count in hit.items()}
            if min(left.values(), default=0) < 0:
                return None
            rest = structs.replace(rest, disruptions={**self.disruptions, **left})
        if claim := self.claims.get(victim.queue):
            cost = total(each.cost for each in charges)
            if claim.resources.isdisjoint(cost) or not self._is_borrowed(victim.queue, cost, claim):
                return None
            taken = total([self.taken.get(victim.queue, {}), cost])
            rest = structs.replace(rest, taken={**self.taken, victim.queue: taken})
        return rest

    def _is_borrowed(self, queue: str, cost: Resources, claim: Claim) -> bool:
        """Work that could itself reclaim its place is safe, so evictions cannot go round."""
        credits = [(queue, cost, 1), *((name, gone, 1) for name, gone in self.taken.items())]
        return not any(self.accounts.entitled(name, cost, credits) for name in claim.borrowers)


def claims_for(accounts: Accounts, demand: Demand, cost: Resources) -> dict[str, Claim]:
    """The queues that a gang may take this cost back from.

    Two queues are compared where their branches part, as only there is a promise at stake.
    """
    tree, claims = accounts.tree, {}
    ours = [queue.key for queue in tree.path(demand.queue)]
    entitled = {name for name in ours if accounts.entitled(name, cost, demand.credits)}
    for other in tree.queues if entitled else ():
        theirs = [queue.key for queue in tree.path(other)]
        own_branch = [name for name in ours if name not in theirs]
        if theirs and own_branch and own_branch[-1] in entitled:
            promised = tree.guarantee(own_branch[-1])
            resources = frozenset(name for name in cost if promised.get(name))
            claims[other] = Claim(resources, tuple(name for name in theirs if name not in ours))
    return claims


class QuotaDebt(Struct, frozen=True):
    """What evictions must free within certain queues, or for None, anywhere."""

    debts: tuple[tuple[frozenset[str] | None, Resources], ...] = ()  # Negative once overpaid.

    @property
    def owed(self) -> bool:
        return any(amount > 0 for _, due in self.debts for amount in due.values())

    def is_reduced_by(self, victim: Victim) -> bool:
        return any(
            amount > 0 and any(name in charge.cost for charge in victim.charges)
            for queues, due in self.debts
            if queues is None or victim.queue in queues
            for name, amount in due.items()
        )

    def after(self, charges: Collection[Charge], sign: int = 1) -> "QuotaDebt":
        """What is owed once these pods are evicted or, with a sign of -1, are reprieved."""
        debts = []
        for queues, due in self.debts:
            paid = total(each.cost for each in charges if not queues or each.pod.queue in queues)
            debts.append((queues, {name: due[name] - sign * paid.get(name, 0) for name in due}))
        return QuotaDebt(tuple(debts))
