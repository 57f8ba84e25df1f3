"""The questions that the quota ledger answers, for the state, actions and plugins alike."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from muster.model.causes import Cause, Reason
from muster.model.pods import Pod
from muster.model.queues import QueueTree, format_quota
from muster.model.resources import PODS, Resources, total

_GRAIN_SECONDS = 0.1  # Of past use.


class Tenant(NamedTuple):
    queue: str
    namespace: str


class Charge(NamedTuple):
    pod: Pod
    node: str
    cost: Resources  # In the units of quota.


# Costs to leave out of a queue's usage, or with a sign of -1, to add to it.
Credit: TypeAlias = tuple[str, Resources, int]


class Ceiling(Struct, frozen=True):
    """A bound on one resource of one queue: its limit, or the guarantee that ends borrowing."""

    queue: str
    resource: str
    bound: int
    used: int
    is_limit: bool = True

    def excess(self, cost: Resources) -> int:
        asked = cost.get(self.resource, 0)
        return max(self.used + asked - self.bound, 0) if asked else 0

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
            message += " Pods that are not preemptible cannot borrow."
        return Cause(Reason.WAITING_FOR_QUOTA, message, f"{self.queue} {self.resource} {kind}")


class _Account:
    __slots__ = ("at", "past", "reserved", "used")

    def __init__(self) -> None:
        self.used: dict[str, int] = {}
        # A reservation counts toward quota, but toward no share: the team has had nothing
        # from it, and two teams would otherwise take it from each other in turn.
        self.reserved: dict[str, int] = {}
        self.past: dict[str, float] = {}  # An average of `used` in which old use fades.
        self.at = 0.0


class Accounts:
    """What each queue uses, may use and is guaranteed. Only the state's ledger writes it."""

    def __init__(self, half_life_seconds: float) -> None:
        self.now = 0.0
        self.tree = QueueTree({})
        self.capacity: dict[str, int] = {}  # Of the whole cluster, in the units of quota.
        self._half_life_seconds = half_life_seconds
        self._accounts: dict[str, dict[str | None, _Account]] = defaultdict(dict)
        self._charges: dict[str, dict[str, Charge]] = defaultdict(dict)
        self._totals: dict[str, Resources] = {}  # Good until a charge or the tree changes.
        self._priorities: dict[str, dict[int, int]] = defaultdict(dict)

    def used(self, queue: str, credits: Iterable[Credit] = ()) -> Resources:
        """What a queue and those below it use now, holds included."""
        names = self.tree.subtree(queue)
        if queue not in self._totals:
            parts = (part for each in self._direct(names) for part in (each.used, each.reserved))
            self._totals[queue] = total(parts)
        used = dict(self._totals[queue])
        for name, cost, sign in credits:
            for resource, amount in cost.items() if name in names else ():
                used[resource] = used.get(resource, 0) - sign * amount
        return used

    def dominant_share(self, queues: Iterable[str], namespace: str | None = None) -> float:
        """The most of any resource that these queues' own pods take, now and lately: 0 to 1."""
        load: dict[str, float] = defaultdict(float)
        for account in self._direct(queues, namespace):
            self._age(account)
            for resource, past in account.past.items():
                load[resource] += (past + account.used.get(resource, 0)) / 2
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
        for resource in () if may_borrow else sorted(self.tree.guaranteed):
            promised = (each.key for each in path if resource in self.tree.guarantee(each.key))
            owner = next(promised, queue)
            bound = self.tree.guarantee(owner).get(resource, 0)
            in_use = self.used(owner, credits).get(resource, 0)
            ceilings.append(Ceiling(owner, resource, bound, in_use, is_limit=False))
        return ceilings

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

    def entitled(self, queue: str, cost: Resources, credits: Iterable[Credit] = ()) -> bool:
        """Whether a cost draws on a queue's guarantee, and on top of its usage stays within it."""
        promised = {k: v for k, v in self.tree.guarantee(queue).items() if v and cost.get(k)}
        used = self.used(queue, credits) if promised else {}
        return bool(promised) and all(used.get(k, 0) + cost[k] <= v for k, v in promised.items())

    def has_priority_below(self, queue: str, priority: int) -> bool:
        return any(each < priority for each in self._priorities.get(queue, ()))

    def charges(self, queue: str) -> Mapping[str, Charge]:
        """The queue's own bound pods and holds, by UID."""
        return self._charges.get(queue, {})

    def _accounts_of(self, queue: str, namespace: str) -> tuple[_Account, _Account]:
        """The account of a whole queue, and that of one namespace in it, both brought up to now."""
        accounts = self._accounts[queue]
        for key in (None, namespace):
            if key not in accounts:
                accounts[key] = _Account()
            self._age(accounts[key])
        return accounts[None], accounts[namespace]

    def _direct(self, queues: Iterable[str], namespace: str | None = None) -> Iterator[_Account]:
        return filter(None, (self._accounts.get(name, {}).get(namespace) for name in queues))

    def _age(self, account: _Account) -> None:
        if self.now >= account.at + _GRAIN_SECONDS:
            fading, account.at = self._fading(self.now - account.at), self.now
            for resource, past in account.past.items():
                used = account.used.get(resource, 0)
                account.past[resource] = used + (past - used) * fading

    def _fading(self, seconds: float) -> float:
        return float(0.5 ** (seconds / self._half_life_seconds))
