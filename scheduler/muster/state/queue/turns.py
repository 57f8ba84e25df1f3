"""Lists one queue's waiting workloads in the order in which they would start.

The scheduler's own `ActiveQueue` picks each turn. Each workload then counts as running, so that
the next turn goes to the namespace that fair share would favour by then.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from operator import attrgetter

from muster.framework import Accounts, Framework, Tenant
from muster.framework.accounts import Credit
from muster.framework.framework import SortKey
from muster.framework.guard import PluginError
from muster.framework.holds import Reservation
from muster.model.gangs import GangKey
from muster.model.guarantees import Level
from muster.model.resources import Resources, add_to, total
from muster.state.queue.active import ActiveQueue
from muster.state.queue.aging import Aging
from muster.state.queue.order import Moved, TenantOrder, Workload
from muster.state.quota.ledger import QuotaLedger


class Turns:
    def __init__(
        self, framework: Framework, quota: QuotaLedger, reservations: Mapping[GangKey, Reservation]
    ) -> None:
        self._framework = framework
        self._quota = quota
        self._reservations = reservations

    def of(self, workloads: Iterable[Workload]) -> Iterator[Workload]:
        """The workloads must all be of one queue."""
        accounts = _AccountsWithStarted(self._quota)
        order = _Order(self._framework, self._quota, accounts, lambda _: None)
        aging = Aging(accounts, self._framework.aging_seconds)
        active = ActiveQueue(order, self._reservations, aging)
        by_age = sorted(workloads, key=attrgetter("rank.created"))
        left = OrderedDict((id(each), each) for each in by_age)
        for workload in by_age:
            active.add(workload)
        while active:
            first = active.first()
            if accounts.tree.guaranteed:  # Earlier turns may have used up the guarantee.
                order.ask_again(first.tenant)
                if active.first() is not first:
                    continue
            # `or_older` looks at every namespace, which would be most of the cost of a long list.
            aged = aging.is_far_older(next(iter(left.values())).rank, first.rank)
            active.remove(workload := active.or_older(first) if aged else first)
            del left[id(workload)]
            accounts.start(workload)
            yield workload


class _Order(TenantOrder):
    """Keeps no keys, and leaves a tenant's turn as it is until told otherwise."""

    def key(self, tenant: Tenant, priority: int) -> SortKey:
        try:
            return self._framework.tenant_order(tenant, priority, self._accounts)
        except PluginError:
            return ()

    def ask_again(self, tenant: Tenant) -> None:
        self._moved.tenants.add(tenant)

    def take_moved(self) -> Moved:
        moved, self._moved = self._moved, Moved(set(), set())
        return moved


class _AccountsWithStarted(Accounts):
    """The shares of whole queues stay as they are, since they order no namespace before another."""

    def __init__(self, quota: QuotaLedger) -> None:
        self._quota = quota
        self._queue = ""
        self._started: dict[str, int] = {}
        self._by_namespace: dict[str | None, dict[str, int]] = {}
        self._loads: dict[tuple[frozenset[str], str | None], dict[str, float]] = {}

    def __getattr__(self, name: str) -> object:
        return getattr(self._quota, name)

    def start(self, workload: Workload) -> None:
        self._queue, namespace = workload.tenant
        add_to(self._started, workload.unit.resources, 1)
        add_to(self._by_namespace.setdefault(namespace, {}), workload.unit.resources, 1)

    def running(self, level: Level, credits: Iterable[Credit] = ()) -> Resources:
        started = self._started if self._queue in level.queues else {}
        return total([self._quota.running(level, credits), started])

    def _load(self, queues: Collection[str], namespace: str | None) -> dict[str, float]:
        # Past use fades while the list is made, which must not reorder tenants that are level.
        if (key := (frozenset(queues), namespace)) not in self._loads:
            self._loads[key] = super()._load(queues, namespace)
        load = dict(self._loads[key])
        started = self._by_namespace.get(namespace, {}) if self._queue in key[0] else {}
        for resource, amount in started.items():
            load[resource] = load.get(resource, 0) + amount / 2  # Present use is half of a share.
        return load
