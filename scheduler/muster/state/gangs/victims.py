"""Cuts running work into victims: members above the quorum one by one, and whole gangs."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator

from muster.framework import Accounts, Catalog, Victim
from muster.framework.accounts import Charge
from muster.model.catalog import DisruptionBudget
from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.gangs.status import spare_members


class Occupants:
    """The framework's `Occupancy`, for the gangs of one attempt. It changes nothing."""

    def __init__(
        self,
        pods: PodCache,
        catalog: Catalog,
        accounts: Accounts,
        gangs: GangCache,
        claimants: Container[GangKey],
    ) -> None:
        self._pods = pods
        self._catalog = catalog
        self._accounts = accounts
        self._gangs = gangs
        self._claimants = claimants

    def victims(self, queues: Iterable[str]) -> list[Victim]:
        leaving = self._pods.leaving()
        victims = [
            Victim(pod.gang_key, (self._charge(pod),), pod.queue, pod.priority, 0, leaving=True)
            for pod in leaving.values()
            if self._accounts.now < pod.overdue_at
        ]
        budgets = self._budgets_by_namespace()
        gangs: dict[GangKey, list[Charge]] = defaultdict(list)
        for queue in sorted(set(queues)):
            for uid, charge in self._accounts.charges(queue).items():
                if charge.pod.node and uid not in leaving:
                    gangs[charge.pod.gang_key].append(charge)
        for key, charges in gangs.items():
            if key not in self._claimants:
                victims += self._pieces(key, charges, budgets.get(key.namespace, []), leaving)
        return victims

    def overstayers(self) -> list[Victim]:
        pods, now = (self._pods.by_uid[uid] for uid in self._pods.backfilled), self._accounts.now
        late = {
            pod.uid: pod.queue for pod in pods if (pod.ends or 0) <= now and not pod.terminating
        }
        return [
            victim
            for victim in (self.victims(late.values()) if late else ())
            if victim.leaving or any(charge.pod.uid in late for charge in victim.charges)
        ]

    def disruptions_allowed(self) -> dict[str, int]:
        """A budget's status lags, so the pods that it cannot have counted yet are taken off."""
        budgets = self._budgets_by_namespace()
        allowed = Counter({each.key: each.allowed for some in budgets.values() for each in some})
        for pod in self._pods.leaving().values():
            if not self._pods.budgets_have_counted(pod):
                allowed.subtract(_covering(pod, budgets.get(pod.namespace, [])))
        return dict(allowed)

    def _pieces(
        self,
        key: GangKey,
        charges: list[Charge],
        budgets: list[DisruptionBudget],
        leaving: Container[str],
    ) -> Iterator[Victim]:
        def piece(some: list[Charge], *, spot: bool) -> Iterator[Victim]:
            pods = [charge.pod for charge in some]
            if all(self._pods.can_delete(pod.uid) for pod in pods):
                covered = {pod.uid: keys for pod in pods if (keys := _covering(pod, budgets))}
                started = (max if spot else min)(map(_start_of, pods))
                priority = max(charge.pod.priority for charge in charges)
                queue = pods[0].queue
                yield Victim(key, tuple(some), queue, priority, started, spot, budgets=covered)

        if any(pod.immune or pod.protected for pod, _, _ in charges):
            return
        gang = self._gangs.get(key) if charges[0].pod.membership else None
        if gang is None:
            yield from piece(charges, spot=False)
        elif not gang.plan:
            staying = [pod for uid, pod in gang.members.bound.items() if uid not in leaving]
            own = {charge.pod.uid: charge for charge in charges}
            able = [pod for pod in staying if self._pods.can_delete(pod.uid)]
            able.sort(key=_age_order, reverse=True)
            for pod in spare_members(gang, self._gangs.status(gang), able, leaving):
                if pod.uid in own:
                    yield from piece([own[pod.uid]], spot=True)
            # Members that were bound under another queue are not this one's to give.
            if len(staying) == len(charges) and len({pod.queue for pod, _, _ in charges}) == 1:
                yield from piece(charges, spot=False)

    def _charge(self, pod: Pod) -> Charge:
        return self._accounts.charges(pod.queue).get(pod.uid) or Charge(pod, pod.node, {})

    def _budgets_by_namespace(self) -> dict[str, list[DisruptionBudget]]:
        budgets: dict[str, list[DisruptionBudget]] = defaultdict(list)
        for budget in self._catalog.of(DisruptionBudget).values():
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


def _age_order(pod: Pod) -> tuple[float, int, str]:
    # Times are in whole seconds, and among names that differ in a number the longer is the later.
    return pod.created, len(pod.name), pod.name
