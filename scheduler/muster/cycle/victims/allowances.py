"""The rules on victims that depend on who else is evicted: budgets, quorums, borrowing, debts."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self, TypeAlias

from msgspec import Struct, structs

from muster.framework.accounts import Accounts, Charge, Credit
from muster.framework.victims import Victim
from muster.model.evictions import Grounds
from muster.model.gangs import GangKey
from muster.model.guarantees import Claim, Level, counts_gpus
from muster.model.resources import CPU, GPU, Resources, total

# Lowest for the queue that is furthest above its guarantee for its weight, level by level.
Standing: TypeAlias = tuple[float, ...]

_LAST = (float("inf"),)


class Rights(Struct, frozen=True):
    """Whose work one gang may evict."""

    queue: str
    outranks: float  # Work of its own queue must have a priority below this.
    claims: Mapping[str, Claim]  # By the other queue.
    resource: str  # In which the other queues are compared.
    doomed: tuple[Credit, ...]  # Running use that earlier plans are about to evict.
    lacks: Callable[[Victim, str], bool]  # Whether the gang is short of a resource at a victim.
    # The use of a queue's evictable work below a priority, if a victim may count on replacing that.
    below: Callable[[str, int], Resources] | None = None

    @property
    def queues(self) -> list[str]:
        """Those whose work may go at all."""
        return [*self.claims, *([self.queue] if self.outranks > -math.inf else [])]

    def grounds(self, queue: str) -> Grounds:
        """By what right work of a queue goes. Work that was leaving anyway may need none."""
        if claim := self.claims.get(queue):
            return Grounds.GUARANTEE if claim.floor is None else Grounds.FAIR_SHARE
        return Grounds.PRIORITY if queue == self.queue else Grounds.UNSTATED


class _Piece(NamedTuple):
    """What would have to fit back within a guarantee, for a victim to reclaim its place."""

    queue: str
    priority: int
    cost: frozenset[tuple[str, int]]
    lacked: frozenset[str]  # Those of the cost's resources that the waiting gang is short of.
    spot_of: GangKey | None


class EvictionAllowance(Struct, frozen=True):
    """What may be evicted, as far as that depends on what has been evicted before."""

    accounts: Accounts
    disruptions: Mapping[str, int] | None  # What each budget allows. None if none is honoured.
    rights: Rights | None = None  # Without them, the work of any queue may go.
    spot_taken: Mapping[Hashable, int] = {}  # By group of a gang's quorum.
    taken: Mapping[tuple[str, int], Resources] = {}  # By queue and priority.
    pieces: frozenset[_Piece] = frozenset()
    over_budget: tuple[Credit, ...] = ()  # The part of `taken` that no guarantee covers.

    def after(self, victim: Victim, charges: Sequence[Charge]) -> Self | None:
        """What remains once these of the victim's pods go too, or None if they may not."""
        if victim.leaving or not charges:
            return self
        rest: Self | None = self
        if self.disruptions is not None and victim.budgets:
            hit = Counter(key for each in charges for key in victim.budgets.get(each.pod.uid, ()))
            left = {key: self.disruptions[key] - count for key, count in hit.items()}
            if min(left.values(), default=0) < 0:
                return None
            rest = structs.replace(self, disruptions={**self.disruptions, **left})
        if victim.surplus and rest:
            taken = self.spot_taken
            counts = {key: taken.get(key, 0) + len(victim.charges) for key in victim.surplus}
            groups = {("groups", key): most for key, most in victim.spare_groups.items()}
            counts |= {key: taken.get(key, 0) + 1 for key in groups}
            if any(counts[key] > most for key, most in (*victim.surplus.items(), *groups.items())):
                return None
            rest = structs.replace(rest, spot_taken={**self.spot_taken, **counts})
        if rest and self.accounts.over_budget:
            over = (each for each in charges if each.pod.uid in self.accounts.over_budget)
            credits = (Credit(queue, cost, 1) for queue, cost in _by_queue(over).items())
            rest = structs.replace(rest, over_budget=(*self.over_budget, *credits))
        for queue, cost in _by_queue(charges).items() if self.rights else ():
            rest = rest and rest._taking(victim, queue, cost)
        return rest

    def after_all(self, victims: Iterable[Victim]) -> Self | None:
        """A gang's spot members must come before the whole gang."""
        rest: Self | None = self
        gone: set[str] = set()
        for victim in victims:
            rest = rest and rest.after(victim, [c for c in victim.charges if c.pod.uid not in gone])
            gone.update(charge.pod.uid for charge in victim.charges)
        return rest

    def standing(self, queue: str) -> Standing:
        claim = self.rights.claims.get(queue) if self.rights else None
        if claim is None or self.rights is None:
            return _LAST
        name = self.rights.resource
        return tuple(
            (level.guarantee.get(name, 0) - self._left(level).get(name, 0)) / level.weight
            for level in reversed(claim.givers)
        )

    def _taking(self, victim: Victim, queue: str, cost: Resources) -> Self | None:
        rights = self.rights
        assert rights is not None
        if queue == rights.queue:
            own = (c.pod.priority for c in victim.charges if c.pod.queue == queue)
            return self if max(own) < rights.outranks else None
        if (claim := rights.claims.get(queue)) is None:
            return None
        is_bounded = claim.floor is not None or any(level.guarantee for level in claim.givers)
        if not is_bounded and len(rights.claims) == 1:
            return self
        key = queue, victim.priority
        taken = {**self.taken, key: total([self.taken.get(key, {}), cost])}
        if not is_bounded:
            return structs.replace(self, taken=taken)
        if claim.floor is not None and not _is_contested(cost, rights.resource):
            return None
        pieces = (
            self.pieces if victim.spot else [p for p in self.pieces if p.spot_of != victim.gang]
        )
        uids = (each.pod.uid for each in victim.charges if each.pod.queue == queue)
        if not all(uid in self.accounts.over_budget for uid in uids):
            pieces = [*pieces, _piece(victim, queue, claim, rights)]
        rest = structs.replace(self, taken=taken, pieces=frozenset(pieces))
        top = claim.givers[-1]
        if claim.floor is not None and rest._left(top).get(rights.resource, 0) < claim.floor:
            return None
        # With more of a branch gone, an earlier victim may fit back, so each is checked again.
        affected = {each._replace(spot_of=None) for each in rest.pieces if each.queue in top.queues}
        return rest if all(rest._is_borrowed(each, rights) for each in affected) else None

    def _is_borrowed(self, piece: _Piece, rights: Rights) -> bool:
        """Work that could itself reclaim its place is safe, so evictions cannot go round."""
        claim, cost = rights.claims[piece.queue], dict(piece.cost)
        for level in claim.givers:
            beyond = level.beyond(self._left(level, piece), cost)
            over = {name for name, amount in beyond.items() if amount > 0}
            gpus = {name for name in beyond if counts_gpus(name)}
            if len(over) < len(beyond) and piece.lacked.isdisjoint(over & gpus if gpus else over):
                return False
            for name in () if claim.floor is None else gpus or beyond.keys() & {CPU}:
                if beyond[name] < cost[name]:  # A fair share leaves every guarantee full.
                    return False
        return True

    def _left(self, level: Level, piece: _Piece | None = None) -> Resources:
        """A level's running use without the victims, and without what a piece could replace."""
        rights, taken = self.rights, self.taken
        credits = list(rights.doomed if rights else ())
        if piece:  # Work that is over budget takes no guarantee from earlier work.
            credits += self.accounts.without_over_budget(self.over_budget)
        if piece and rights and rights.below:
            own = piece.queue, piece.priority
            taken = {key: cost for key, cost in taken.items() if key[0] != own[0] or key >= own}
            credits.append(Credit(piece.queue, rights.below(*own), 1))
        credits += (Credit(queue, cost, 1) for (queue, _), cost in taken.items())
        return self.accounts.running(level, credits)


def _by_queue(charges: Iterable[Charge]) -> dict[str, Resources]:
    costs = defaultdict(list)
    for charge in charges:
        costs[charge.pod.queue].append(charge.cost)
    return {queue: some[0] if len(some) == 1 else total(some) for queue, some in costs.items()}


def _is_contested(cost: Resources, resource: str) -> bool:
    """Taking GPU pods for their CPUs would upset the share of GPUs, and could go round."""
    return bool(cost.get(resource)) and (resource == GPU or not cost.get(GPU))


def _piece(victim: Victim, queue: str, claim: Claim, rights: Rights) -> _Piece:
    """A whole gang would come back as its quorum. Only guaranteed resources tell pieces apart."""
    needed = (c for c in victim.charges if c.pod.queue == queue and c.pod.uid not in victim.spare)
    stated = {GPU, *(name for level in claim.givers for name in level.guarantee)}
    cost = {k: v for k, v in total(charge.cost for charge in needed).items() if k in stated}
    lacked = frozenset(name for name in cost if rights.lacks(victim, name))
    return _Piece(
        queue,
        victim.priority,
        frozenset(cost.items()),
        lacked,
        victim.gang if victim.spot else None,
    )


class Debt(NamedTuple):
    queues: Collection[str] | None  # Within which evictions must free it. None is anywhere.
    due: Resources  # Negative once overpaid.
    counted: Container[str] = ()  # The UIDs of pods whose leaving `due` allows for already.

    def paid_by(self, charges: Iterable[Charge]) -> Resources:
        return total(
            charge.cost
            for charge in charges
            if charge.pod.uid not in self.counted
            and (self.queues is None or charge.pod.queue in self.queues)
        )


class QuotaDebt(Struct, frozen=True):
    """What evictions must free beside the room, to bring a gang within a limit or a guarantee."""

    debts: tuple[Debt, ...] = ()

    @property
    def owed(self) -> bool:
        return any(amount > 0 for debt in self.debts for amount in debt.due.values())

    def is_reduced_by(self, victim: Victim) -> bool:
        return any(
            debt.due.get(name, 0) > 0
            for debt in self.debts
            for name in debt.paid_by(victim.charges)
        )

    def after(self, charges: Collection[Charge], sign: int = 1) -> "QuotaDebt":
        """What is owed once these pods are evicted or, with a sign of -1, are reprieved."""
        debts = []
        for debt in self.debts:
            paid = debt.paid_by(charges)
            due = {name: amount - sign * paid.get(name, 0) for name, amount in debt.due.items()}
            debts.append(debt._replace(due=due))
        return QuotaDebt(tuple(debts))
