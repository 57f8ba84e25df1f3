"""Owns the order of tenants, which is kept up to date and not worked out anew for each attempt."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from muster.framework import Accounts, Framework, QueueUnit, Tenant
from muster.framework.framework import SortKey
from muster.framework.guard import PluginError
from muster.framework.holds import Rank
from muster.model.gangs import GangKey
from muster.model.guarantees import Level
from muster.model.resources import GPU, Resources
from muster.state.effects import Emit, RecordFailure
from muster.state.quota.ledger import QuotaLedger

# Past use fades, so even the share of a tenant that does nothing moves.
_REFRESH_SECONDS = 1.0

# For each level of a queue, from the top: 0 for work within its guarantee, and 2 for any other.
Borrowing: TypeAlias = tuple[int, ...]


class Urgency(IntEnum):
    """The first part of a `Rank`, which comes before any plugin's order."""

    MOVED = -1  # Only holds have this, and so they give way to no gang.
    HALF_BOUND = 0
    REPAIR = 1  # The gang lacks members or room that it had, or has evicted others for its place.
    FRONT = 2  # Its Queue's `front` names it. That counts only within the queue.
    NORMAL = 3


def between_queues(rank: Rank) -> Rank:
    return rank._replace(urgency=Urgency.NORMAL) if rank.urgency == Urgency.FRONT else rank


class Workload(Struct, frozen=True):
    """Anything that waits: a gang, a suspended Job, or a PodGroup that has no pods yet."""

    key: GangKey
    unit: QueueUnit
    rank: Rank
    tenant: Tenant


class Moved(NamedTuple):
    tenants: set[Tenant]
    # Each as a path from the top. Their other tenants keep their order among each other.
    branches: set[tuple[str, ...]]


class _Verdict(NamedTuple):
    queue: str
    cost: Resources
    within: bool


class TenantOrder:
    def __init__(
        self, framework: Framework, quota: QuotaLedger, accounts: Accounts, emit: Emit
    ) -> None:
        """The plugins are shown `accounts`, whose figures change only when `quota` says so."""
        self._framework = framework
        self._quota = quota
        self._accounts = accounts
        self._emit = emit
        # Good until a share under their top-level queue or the epoch moves, and for a second.
        self._keys: dict[str, dict[tuple[Tenant, int], SortKey]] = defaultdict(dict)  # By root.
        # What the turns that were worked out, and have not moved since, rest on.
        self._keyed: dict[str, set[Tenant]] = defaultdict(set)  # By queue.
        self._verdicts: dict[Level, dict[Hashable, _Verdict]] = defaultdict(dict)
        self._moved = Moved(set(), set())
        self._revision = self._epoch = 0
        self._refreshed_at = -math.inf

    def key(self, tenant: Tenant, priority: int) -> SortKey:
        """Lower goes first."""
        self._expire()
        keys = self._keys[self._quota.tree.root(tenant.queue)]
        if (tenant, priority) not in keys:
            try:
                key = self._framework.tenant_order(tenant, priority, self._accounts)
            except PluginError as error:
                self._emit(RecordFailure(error))
                key = ()
            keys[tenant, priority] = key
            self._keyed[tenant.queue].add(tenant)
        return keys[tenant, priority]

    def branches_above(self, queue: str) -> list[str]:
        """The queues, from the top, for each of which a tenant's key begins with a share."""
        above = self._quota.tree.path(queue)[1:] if self._framework.tenant_order_by_level else ()
        return [each.key for each in reversed(above)]

    def is_ahead(self, one: Workload, other: Workload) -> bool:
        by_urgency = (
            one.tenant.queue == other.tenant.queue and one.rank.urgency != other.rank.urgency
        )
        if by_urgency or one.tenant == other.tenant:
            return one.rank < other.rank
        return self.position(one) < self.position(other)

    def position(self, workload: Workload) -> tuple[int, Borrowing, SortKey, Rank]:
        rank, unit = between_queues(workload.rank), workload.unit
        key = self.key(workload.tenant, unit.priority)
        return rank.urgency, self.borrowing(unit.tenant, unit.resources), key, rank

    def borrowing(self, queue: str, cost: Resources) -> Borrowing:
        accounts = self._accounts
        if not accounts.tree.guaranteed:
            return ()
        levels = reversed(accounts.levels.of(queue))
        borrows = [0 if self._is_within(level, queue, cost) else 2 for level in levels]
        return *borrows, *borrows[-1:] * (accounts.tree.depth - len(borrows))

    def has_unused_guarantee(self, unit: QueueUnit) -> bool:
        """Whether a smaller workload of the same kind could be within a guarantee."""
        accounts, least = self._accounts, dict.fromkeys(unit.resources, 1)
        for level in accounts.levels.of(unit.tenant) if accounts.tree.guaranteed else ():
            if self._is_within(level, unit.tenant, least):
                return True
        return False

    def take_moved(self) -> Moved:
        """The turns that may have changed since the last call."""
        self._expire()
        moved, self._moved = self._moved, Moved(set(), set())
        return moved

    def _is_within(self, level: Level, queue: str, cost: Resources) -> bool:
        accounts = self._accounts
        within = accounts.is_within(level, queue, cost)
        if len(level.queues) > 1:  # Use in another queue can overturn this.
            asked = (
                within,
                queue in accounts.spent,
                *map(cost.get, (GPU, *accounts.tree.guaranteed)),
            )
            self._verdicts[level][asked] = _Verdict(queue, cost, within)
        return within

    def _expire(self) -> None:
        quota, now = self._quota, self._quota.now
        everything = quota.epoch != self._epoch or now >= self._refreshed_at + _REFRESH_SECONDS
        if everything or not self._framework.tenant_order_is_local:
            self._epoch, self._refreshed_at = quota.epoch, now
            self._moved.tenants.update(*self._keyed.values())
            for table in (self._keys, self._keyed, self._verdicts):
                table.clear()
        elif quota.shares_moved.revision != self._revision:
            for queue in quota.shares_moved.since(self._revision):
                self._note_moved(queue)
        self._revision = quota.shares_moved.revision

    def _note_moved(self, queue: str) -> None:
        tree = self._quota.tree
        self._keys.pop(root := tree.root(queue), None)
        moved: Sequence[str] = tree.subtree(root)
        if len(moved) > 1 and self._framework.tenant_order_by_level:
            path = tuple([each.key for each in reversed(tree.path(queue))])
            self._moved.branches.add(path)
            moved = [*path, *self._overturned(queue)]
        for name in moved:
            self._moved.tenants.update(self._keyed.pop(name, ()))

    def _overturned(self, queue: str) -> Iterator[str]:
        """The queues that share a guarantee with this one, within which other costs are now."""
        is_within = self._accounts.is_within
        for level in self._accounts.levels.of(queue):
            verdicts = self._verdicts.get(level, {}).values()
            if any(is_within(level, each.queue, each.cost) != each.within for each in verdicts):
                del self._verdicts[level]
                yield from level.queues
