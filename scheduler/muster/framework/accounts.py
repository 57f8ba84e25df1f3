"""The questions that the quota ledger answers, for the state, actions and plugins alike."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from muster.model.budgets import SpentBudget
from muster.model.causes import Cause, Reason
from muster.model.guarantees import Claim, Level, Levels, contested, counts_gpus, is_within
from muster.model.pods import Pod
from muster.model.queues import QueueTree, Subtree, format_quota, is_model
from muster.model.resources import GPU, PODS, Resources, add_to, total

_GRAIN_SECONDS = 0.1  # Of past use.


class Tenant(NamedTuple):
    queue: str
    namespace: str


class Charge(NamedTuple):
    pod: Pod
    node: str
    cost: Resources  # In the units of quota.


class Credit(NamedTuple):
    """A cost to leave out of a queue's usage, or with a sign of -1, to add to it."""

    queue: str
    cost: Resources
    sign: int
    held: bool = False  # It is of a waiting gang, so it is no part of the running use.
    protected: bool = False  # It counts toward the bound on protected work.


class Ceiling(Struct, frozen=True):
    """A bound on one resource of one queue: its limit, or the guarantee that ends borrowing."""

    queue: str
    resource: str
    bound: int
    used: int
    is_limit: bool = True
    spares_gpu_pods: bool = False  # Their queue's GPU guarantee covers this resource.
    besides: tuple[str, ...] = ()  # Models whose GPUs have guarantees of their own.

    def excess(self, cost: Resources) -> int:
        asked = 0 if self.spares_gpu_pods and cost.get(GPU) else cost.get(self.resource, 0)
        for model in self.besides:
            asked -= cost.get(model, 0)
        return max(self.used + asked - self.bound, 0) if asked > 0 else 0

    def cause(self, cost: Resources) -> Cause:
        asked, used, bound = (
            format_quota(self.resource, amount)
            for amount in (cost[self.resource], self.used, self.bound)
        )
        kind = "limit" if self.is_limit else "guarantee"
        message = (
            f"Queue {self.queue} has no room for {asked} {self.resource}: it uses {used} of its "
            f"{kind} of {bound}."
        )
        if not self.is_limit:
            message += " Pods that are not preemptible cannot borrow. Only they are counted."
        return Cause(Reason.WAITING_FOR_QUOTA, message, f"{self.queue} {self.resource} {kind}")


class _Account:
    __slots__ = ("at", "past", "protected", "reserved", "running", "used")

    def __init__(self) -> None:
        self.used: dict[str, int] = {}
        # A reservation counts toward quota, but toward no share: the team has had nothing
        # from it, and two teams would otherwise take it from each other in turn.
        self.reserved: dict[str, int] = {}
        self.running: dict[str, int] = {}  # Bound or being bound, and not terminating.
        self.protected: dict[str, int] = {}  # The part of that which is not preemptible.
        self.past: dict[str, float] = {}  # An average of `used` in which old use fades.
        self.at = 0.0

    def add(self, other: "_Account") -> None:
        add_to(self.used, other.used, 1)
        add_to(self.reserved, other.reserved, 1)
        add_to(self.running, other.running, 1)
        add_to(self.protected, other.protected, 1)
        for resource, past in other.past.items():
            self.past[resource] = self.past.get(resource, 0) + past


class Accounts:
    """What each queue uses, may use and is guaranteed. Only the state's ledger writes it."""

    def __init__(self, half_life_seconds: float) -> None:
        self.now = 0.0
        self.tree = QueueTree({})
        self.levels = Levels(self.tree)
        self.capacity: dict[str, int] = {}  # Of the whole cluster, in the units of quota.
        # By queue: the spent budgets of it and its ancestors, the last to be renewed first.
        self.spent: Mapping[str, Sequence[SpentBudget]] = {}
        # Running work that was bound with a budget spent. No guarantee covers it.
        self.over_budget: dict[str, Resources] = {}  # By UID.
        self.over_budget_use: dict[str, dict[str, int]] = {}  # By queue.
        self._half_life_seconds = half_life_seconds
        self._accounts: dict[str, dict[str | None, _Account]] = defaultdict(dict)
        self._charges: dict[str, dict[str, Charge]] = defaultdict(dict)
        # For each queue that has children, the sum of its own account and all those below it.
        self._branches: dict[str, _Account] = {}
        self._priorities: dict[str, dict[int, int]] = defaultdict(dict)

    def used(self, queue: str, credits: Iterable[Credit] = ()) -> Resources:
        """What a queue and those below it use now, holds included."""
        names = self.tree.subtree(queue)
        used = total(part for each in self._direct(names) for part in (each.used, each.reserved))
        return _credited(used, [each for each in credits if each[0] in names])

    def running(self, level: Level, credits: Iterable[Credit] = ()) -> Resources:
        """The use that counts toward a guarantee: no terminating pods, no waiting gang's holds."""
        account = next(self._direct(level.subtree), None)
        own = [each for each in credits if each.queue in level.queues and not each.held]
        return _credited(account.running if account else {}, own)

    def dominant_share(self, queues: Iterable[str], namespace: str | None = None) -> float:
        """The most of any resource that these queues' own pods take, now and lately: 0 to 1."""
        load = self._load(queues if isinstance(queues, list) else list(queues), namespace)
        shares = (
            v / self.capacity[k] for k, v in load.items() if self.capacity.get(k) and k != PODS
        )
        return max(shares, default=0.0)

    def ceilings(
        self, queue: str, *, may_borrow: bool = True, credits: Iterable[Credit] = ()
    ) -> list[Ceiling]:
        if may_borrow and not self.tree.has_limits:
            return []
        path, credits, ceilings = self.tree.path(queue), list(credits), []
        for each in path:
            used = self.used(each.key, credits) if each.limit else {}
            ceilings += [Ceiling(each.key, k, v, used.get(k, 0)) for k, v in each.limit.items()]
        return ceilings if may_borrow else [*ceilings, *self._bounds_on_protected(queue, credits)]

    def exceeded(
        self,
        queue: str,
        cost: Resources,
        *,
        may_borrow: bool = True,
        credits: Iterable[Credit] = (),
    ) -> list[Ceiling]:
        """The bounds that keep a cost from starting in a queue."""
        ceilings = self.ceilings(queue, may_borrow=may_borrow, credits=credits)
        return [each for each in ceilings if each.excess(cost)]

    def beyond(self, level: Level, cost: Resources, credits: Iterable[Credit] = ()) -> Resources:
        """By how much a cost would pass each of a level's guarantees that it draws on."""
        return level.beyond(self.running(level, credits), cost) if level.guarantee else {}

    def costs_by_model(self, queue: str, cost: Resources) -> dict[str, Resources]:
        """A cost as it is on each model that a queue is guaranteed, and under "" elsewhere."""
        stated = self.levels.of(queue)[-1].guarantee
        models = list(filter(is_model, stated)) if cost.get(GPU) else []
        if not cost.keys().isdisjoint(models):
            return {"": cost}  # Its pods select the model themselves.
        return {"": cost} | {model: {**cost, model: cost[GPU]} for model in models}

    def is_within(
        self, level: Level, queue: str, cost: Resources, credits: Sequence[Credit] = ()
    ) -> bool:
        """Whether a cost in a queue is within the guarantee of one of its levels, on some node."""
        if not level.guarantee or queue in self.spent:
            return False
        costs = self.costs_by_model(queue, cost).values()
        return any(is_within(self.beyond(level, each, credits)) for each in costs)

    def entitled(self, queue: str, cost: Resources, credits: Sequence[Credit] = ()) -> bool:
        """Whether a cost draws on a queue's guarantee, and on top of its use stays within it."""
        return self.is_within(self.levels.whole(queue), queue, cost, credits)

    def could_guarantee(self, queue: str, cost: Resources) -> bool:
        """Whether a cost would be within some guarantee above it, if nothing else ran there."""
        costs = () if queue in self.spent else self.costs_by_model(queue, cost).values()
        return any(is_within(each.beyond({}, c)) for each in self.levels.of(queue) for c in costs)

    def claims_by_guarantee(self, queue: str, levels: Container[Level]) -> dict[str, Claim]:
        """By queue, for a gang that is within the guarantee of these levels of its own queue."""
        return {other: claim for other, claim in self._partings(queue) if claim.taker in levels}

    def claims_by_fair_share(
        self, queue: str, cost: Resources, credits: Sequence[Credit] = ()
    ) -> Iterator[tuple[str, Claim]]:
        """The queues that would still have more for their weight, once a gang had started."""
        resource = contested(cost)
        asks = (
            cost.get(resource) and self.levels.takes_fair_share(queue) and queue not in self.spent
        )
        for other, claim in self._partings(queue) if asks else ():
            taker, giver = claim.taker, claim.givers[-1]
            share = self.running(taker, credits).get(resource, 0) + cost[resource]
            floor = share * giver.weight / taker.weight
            if self.running(giver, credits).get(resource, 0) > floor:
                yield other, Claim(taker, claim.givers, floor)

    def may_reclaim(
        self, queue: str, cost: Resources, credits: Sequence[Credit] = (), *, below: str = ""
    ) -> bool:
        """Whether a gang has a right to others' borrowed work, anywhere or `below` one ancestor."""
        levels = self.levels.of(queue)
        if below:
            levels = levels[: levels.index(self.levels.whole(below))]
        for level in levels:
            if self.is_within(level, queue, cost, credits):
                return True
        if not self.tree.any_takes_fair_share:
            return False
        return any(c.taker in levels for _, c in self.claims_by_fair_share(queue, cost, credits))

    def without_over_budget(self, gone: Iterable[Credit] = ()) -> list[Credit]:
        """Credits for the work that is over budget, but for the part of it that is `gone`."""
        credits = [Credit(queue, cost, 1) for queue, cost in self.over_budget_use.items()]
        return credits + [each._replace(sign=-1) for each in gone]

    def has_priority_below(self, queue: str, priority: float) -> bool:
        return min(self._priorities.get(queue, ()), default=priority) < priority

    def charges(self, queue: str) -> Mapping[str, Charge]:
        """The queue's own bound pods and holds, by UID."""
        return self._charges.get(queue, {})

    def _load(self, queues: Collection[str], namespace: str | None) -> dict[str, float]:
        load: dict[str, float] = defaultdict(float)
        for account in self._direct(queues, namespace):
            self._age(account)
            for resource, past in account.past.items():
                load[resource] += (past + account.used.get(resource, 0)) / 2
        return load

    def _partings(self, queue: str) -> Iterator[tuple[str, Claim]]:
        others = (other for other, charges in self._charges.items() if charges and other != queue)
        return ((other, self.levels.parting(queue, other)) for other in others)

    def _bounds_on_protected(self, queue: str, credits: Sequence[Credit]) -> Iterator[Ceiling]:
        tree = self.tree
        path = [each.key for each in tree.path(queue)]
        with_gpus = [name for name in path if any(map(counts_gpus, tree.guarantee(name)))]
        for resource in sorted({*tree.guaranteed, *[GPU] * any(map(counts_gpus, tree.guaranteed))}):
            stated = [name for name in path if resource in tree.guarantee(name)]
            owner = stated[0] if stated else queue
            names = tree.subtree(owner)
            protected = total(each.protected for each in self._direct(names))
            used = _credited(protected, [c for c in credits if c.protected and c.queue in names])
            bound = tree.guarantee(owner).get(resource, 0)
            covered = len(with_gpus) > len(stated)  # The nearest GPU guarantee does not state it.
            own = tree.queues[owner].guarantee if stated and resource == GPU else {}
            models = tuple(filter(is_model, own))
            in_use = used.get(resource, 0) - sum(used.get(model, 0) for model in models)
            yield Ceiling(owner, resource, bound, in_use, False, covered, models)

    def _accounts_of(self, queue: str, namespace: str) -> tuple[_Account, _Account]:
        """The account of a whole queue, and that of one namespace in it, both brought up to now."""
        accounts = self._accounts[queue]
        for key in (None, namespace):
            if key not in accounts:
                accounts[key] = _Account()
            self._age(accounts[key])
        return accounts[None], accounts[namespace]

    def _branches_of(self, queue: str) -> list[_Account]:
        """The sums that a queue's use is part of, brought up to now."""
        path = self.tree.path(queue) if self._branches else ()
        accounts = [self._branches[each.key] for each in path if each.key in self._branches]
        for account in accounts:
            self._age(account)
        return accounts

    def _sum_branches(self) -> None:
        parents = (name for name in self.tree.queues if len(self.tree.subtree(name)) > 1)
        self._branches = {name: _Account() for name in parents}
        for queue, accounts in self._accounts.items() if self._branches else ():
            if own := accounts.get(None):
                self._age(own)
                for branch in self._branches_of(queue):
                    branch.add(own)

    def _direct(self, queues: Iterable[str], namespace: str | None = None) -> Iterator[_Account]:
        if namespace is None and isinstance(queues, Subtree) and queues.top in self._branches:
            return iter([self._branches[queues.top]])
        return filter(None, (self._accounts.get(name, {}).get(namespace) for name in queues))

    def _age(self, account: _Account) -> None:
        if self.now >= account.at + _GRAIN_SECONDS:
            fading, account.at = self._fading(self.now - account.at), self.now
            for resource, past in account.past.items():
                used = account.used.get(resource, 0)
                account.past[resource] = used + (past - used) * fading

    def _fading(self, seconds: float) -> float:
        return float(0.5 ** (seconds / self._half_life_seconds))


def _credited(amounts: Resources, credits: Sequence[Credit]) -> Resources:
    result = dict(amounts)
    for _, cost, sign, *_ in credits:
        for resource, amount in cost.items():
            result[resource] = result.get(resource, 0) - sign * amount
    return result
