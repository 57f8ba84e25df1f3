"""Cuts running work into victims: members above the quorum one by one, and whole gangs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from muster.framework.accounts import Charge
from muster.framework.victims import Victim
from muster.model.catalog import DisruptionBudget
from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.state.books import Books
from muster.state.gang import Gang
from muster.state.quorum import standing_of

# How long past its grace period a terminating pod is still expected to go.
OVERSTAY_SECONDS = 30.0


class Occupants:
    """The framework's `Occupancy`, for the gangs of one attempt."""

    def __init__(self, books: Books, claimants: Iterable[GangKey], now: float) -> None:
        self._books = books
        self._claimants = set(claimants)
        self._now = now

    def victims(self, queues: Iterable[str]) -> list[Victim]:
        books, leaving = self._books, self._leaving()
        victims = [
            Victim(pod.gang_key, (self._charge(pod),), pod.queue, pod.priority, 0, leaving=True)
            for pod in leaving.values()
            if pod.deleted_at is None or self._now < pod.deleted_at + OVERSTAY_SECONDS
        ]
        budgets, names = self._budgets_by_namespace(), set(queues)
        gangs: dict[GangKey, list[Charge]] = defaultdict(list)
        for queue in sorted(names):
            for uid, charge in books.ledger.accounts.charges(queue).items():
                if charge.pod.node and uid not in leaving:
                    gangs[charge.pod.gang_key].append(charge)
        for key, charges in gangs.items():
            if key not in self._claimants:
                covering = budgets.get(key.namespace, [])
                victims += self._pieces(key, charges, covering, leaving)
        return victims

    def overstayers(self) -> list[Victim]:
        books, now = self._books, self._now
        late = {
            uid: pod.queue
            for uid in books.ledger.backfilled
            if ((pod := books.pods[uid]).ends or 0) <= now and not pod.terminating
        }
        return [
            victim
            for victim in (self.victims(late.values()) if late else ())
            if victim.leaving or any(charge.pod.uid in late for charge in victim.charges)
        ]

    def disruptions_allowed(self) -> dict[str, int]:
        """A budget's status lags behind our own evictions, so those under way are taken off."""
        budgets = self._budgets_by_namespace()
        allowed = Counter({each.key: each.allowed for some in budgets.values() for each in some})
        for pod in self._leaving().values():
            allowed.subtract(_covering(pod, budgets.get(pod.namespace, [])))
        return dict(allowed)

    def _pieces(
        self,
        key: GangKey,
        charges: list[Charge],
        budgets: list[DisruptionBudget],
        leaving: dict[str, Pod],
    ) -> Iterator[Victim]:
        def piece(some: list[Charge], *, spot: bool) -> Victim:
            pods = [charge.pod for charge in some]
            covered = {pod.uid: keys for pod in pods if (keys := _covering(pod, budgets))}
            started = (max if spot else min)(map(_start_of, pods))
            priority = max(charge.pod.priority for charge in charges)
            return Victim(key, tuple(some), pods[0].queue, priority, started, spot, budgets=covered)

        gang = self._books.gangs.get(key) if charges[0].pod.membership else None
        if any(pod.immune or pod.settings.preemptible is False for pod, _, _ in charges):
            return
        if gang is None:
            yield piece(charges, spot=False)
            return
        group = self._books.gangs.pod_group_of(gang)
        if gang.conduct.launch or (group and group.spec.preemptible is False):
            return
        staying = [pod for uid, pod in gang.members.bound.items() if uid not in leaving]
        mine = {charge.pod.uid: charge for charge in charges}
        for pod in self._spot(gang, staying):
            if pod.uid in mine:
                yield piece([mine[pod.uid]], spot=True)
        # Members that were bound under another queue are not this one's to give.
        if len(staying) == len(charges) and len({pod.queue for pod, _, _ in charges}) == 1:
            yield piece(charges, spot=False)

    def _spot(self, gang: Gang, staying: list[Pod]) -> Iterator[Pod]:
        """The newest members that the gang can lose and still have its quorum and its roles."""
        standing = standing_of(self._books, gang)
        if standing.minimum is None:
            return
        counted = standing.counted - len(gang.members.bound) + len(staying)
        surplus = counted - max(standing.minimum, 1)
        owners = {owner.uid for pod in gang.members.all.values() for owner in pod.owners}
        spare = Counter(pod.role for pod in staying)
        spare.subtract(dict(standing.spec.role_minimums or ()))
        for pod in sorted(staying, key=_newest_first, reverse=True):
            if surplus > 0 and spare[pod.role] > 0 and not pod.leads and pod.uid not in owners:
                surplus -= 1
                spare[pod.role] -= 1
                yield pod

    def _leaving(self) -> dict[str, Pod]:
        books = self._books
        doomed = (uid for launch in books.launches.values() for uid in launch.victims)
        pods = filter(
            None, map(books.pods.get, sorted({*books.terminating, *books.released, *doomed}))
        )
        return {pod.uid: pod for pod in pods if not pod.finished}

    def _charge(self, pod: Pod) -> Charge:
        return self._books.ledger.accounts.charges(pod.queue).get(pod.uid) or Charge(
            pod, pod.node, {}
        )

    def _budgets_by_namespace(self) -> dict[str, list[DisruptionBudget]]:
        budgets: dict[str, list[DisruptionBudget]] = defaultdict(list)
        for budget in self._books.catalog.of(DisruptionBudget).values():
            budgets[budget.key.partition("/")[0]].append(budget)
        return budgets


def _covering(pod: Pod, budgets: list[DisruptionBudget]) -> tuple[str, ...]:
    return tuple(
        each.key
        for each in budgets
        if each.selector and each.selector.matches(pod.labels) and pod.name not in each.disrupted
    )


def _start_of(pod: Pod) -> float:
    return pod.started_at or (pod.placement.at if pod.placement else pod.created)


def _newest_first(pod: Pod) -> tuple[float, int, str]:
    # Times are in whole seconds, and among names that differ in a number the longer is the later.
    return pod.created, len(pod.name), pod.name
