"""Cuts running work into victims: members above the quorum one by one, and whole gang groups."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import TypeAlias

from msgspec import structs

from muster.framework import Accounts, Catalog, NodeRow, Victim
from muster.framework.accounts import Charge
from muster.framework.victims import Floors, Need
from muster.model.catalog import DisruptionBudget
from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.model.quorum import Path, tally
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.gangs.floor_tables import FloorTables
from muster.state.gangs.gang import Gang
from muster.state.gangs.groups import GangGroups
from muster.state.gangs.phases import HalfBound
from muster.state.gangs.status import spare_members, with_spares

_Budgets: TypeAlias = dict[str, list[DisruptionBudget]]  # By namespace.


class _Leaving:
    def __init__(self, pods: PodCache) -> None:
        self._pods = pods

    def __contains__(self, uid: object) -> bool:
        return isinstance(uid, str) and self._pods.is_leaving(uid)


class Occupants:
    """The framework's `Occupancy`, for the gangs of one attempt. It changes nothing."""

    def __init__(
        self,
        pods: PodCache,
        catalog: Catalog,
        accounts: Accounts,
        gangs: GangCache,
        groups: GangGroups,
        floors: FloorTables,
        claimants: Container[GangKey],
        spared: Callable[[], Container[str]],
    ) -> None:
        """`spared` gives the pods that these gangs may not evict, whatever their priority."""
        self.leaving = _Leaving(pods)
        self._find_spared = spared
        self._floors = floors
        self._pods = pods
        self._catalog = catalog
        self._accounts = accounts
        self._gangs = gangs
        self._groups = groups
        self._claimants = claimants

    @cached_property
    def _spared(self) -> Container[str]:
        return self._find_spared()

    def doomed(self) -> list[Charge]:
        return list(map(self._charge, self._pods.doomed().values()))

    def victims(self, queues: Iterable[str]) -> list[Victim]:
        leaving = self._pods.leaving()
        by_queue = ((queue, self._accounts.charges(queue)) for queue in sorted(set(queues)))
        return self._as_leaving(leaving.values()) + self._running(by_queue, leaving)

    def victims_on(self, rows: Iterable[NodeRow], queues: Iterable[str] | None) -> list[Victim]:
        here = {pod.uid: pod for row in rows for pod in row.assigned if pod.node}
        related = dict(here)
        keys = {pod.gang_key for pod in here.values() if pod.membership}
        for gang in filter(None, map(self._gangs.get, keys)):
            for each in self._groups.linked(gang):
                related |= each.members.bound

        def in_order(queue: str) -> dict[str, Charge]:
            charges = self._accounts.charges(queue)
            return {uid: charges[uid] for uid in filter(related.__contains__, charges)}

        present = {pod.queue for pod in related.values()}
        names = sorted(present if queues is None else present.intersection(queues))
        running = self._running(((queue, in_order(queue)) for queue in names), self.leaving)
        leaving = (self._pods.by_uid[uid] for uid in sorted(filter(self._pods.is_leaving, here)))
        return self._as_leaving(leaving) + [
            each for each in running if any(charge.pod.uid in here for charge in each.charges)
        ]

    def floors(self, need: Need) -> Iterator[Floors | None]:
        return self._floors.refreshed(need, partial(self.victims_on, queues=None))

    def _as_leaving(self, pods: Iterable[Pod]) -> list[Victim]:
        return [
            Victim(pod.gang_key, (self._charge(pod),), pod.queue, pod.priority, 0, leaving=True)
            for pod in pods
            if self._accounts.now < pod.overdue_at
        ]

    def _running(
        self, by_queue: Iterable[tuple[str, Mapping[str, Charge]]], leaving: Container[str]
    ) -> list[Victim]:
        victims, budgets, seen = list[Victim](), self._budgets, set[Gang]()
        wholes: dict[frozenset[Gang], str] = {}  # With the queue in which each was found.
        for queue, charges in by_queue:
            for uid, charge in charges.items():
                if not charge.pod.node or uid in leaving:
                    continue
                gang = self._gangs.get(charge.pod.gang_key) if charge.pod.membership else None
                if gang is None:
                    victims += self._victim([charge], queue, budgets)
                elif gang not in seen:
                    seen.add(gang)
                    victims += self._spot_members(gang, budgets, leaving)
                    wholes.setdefault(frozenset(self._groups.with_dependents(gang)), queue)
        for gangs, queue in wholes.items():
            victims += self._whole(gangs, queue, budgets, leaving)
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
        budgets = self._budgets
        allowed = Counter({each.key: each.allowed for some in budgets.values() for each in some})
        for pod in self._pods.leaving().values() if budgets else ():
            if not self._pods.budgets_have_counted(pod):
                allowed.subtract(_covering(pod, budgets.get(pod.namespace, [])))
        return dict(allowed)

    def _spot_members(
        self, gang: Gang, budgets: _Budgets, leaving: Container[str]
    ) -> Iterator[Victim]:
        """Each pod or sub-group could go alone. How many can go together, their `surplus` says."""
        quorum, counts = with_spares(gang, self._gangs.status(gang), leaving)
        if not (counts and self._may_lose_members(gang)):
            return
        surplus, spare_groups = quorum.surplus(counts), quorum.spare_groups(counts)
        pieces: dict[Path | str, list[Pod]] = {}
        for pod in _newest_first(gang, leaving):
            pieces[pod.uid] = [pod]
            for group in quorum.optional_groups(pod):
                pieces.setdefault(group, []).append(pod)
        for piece, pods in pieces.items():
            path = quorum.path(pods[0]) if isinstance(piece, str) else piece[:-1]
            most: dict[Hashable, int] = {(gang.key, at): surplus[at] for at in tally([path])}
            is_needed, siblings = min(most.values()) < len(pods), dict[Hashable, int]()
            if isinstance(piece, tuple) and not quorum.root.at(piece).missing(counts, piece):
                siblings = {(gang.key, path): spare_groups[path]}
                is_needed |= spare_groups[path] < 1
            charges = [] if is_needed else [self._charge(pod) for pod in reversed(pods)]
            for victim in self._victim(charges, pods[0].queue, budgets):
                yield structs.replace(victim, spot=True, surplus=most, spare_groups=siblings)

    def _whole(
        self, gangs: Collection[Gang], queue: str, budgets: _Budgets, leaving: Container[str]
    ) -> Iterator[Victim]:
        if all(map(self._may_lose_members, gangs)):
            charges, spare = list[Charge](), set[str]()
            for gang in sorted(gangs, key=lambda each: each.arrival):
                pods = _newest_first(gang, leaving)
                charges += map(self._charge, reversed(pods))
                spare.update(
                    p.uid for p in spare_members(gang, self._gangs.status(gang), pods, leaving)
                )
            yield from self._victim(charges, queue, budgets, frozenset(spare))

    def _may_lose_members(self, gang: Gang) -> bool:
        # Finishing a half-bound gang comes before all other work.
        if gang.plan or gang.key in self._claimants or isinstance(gang.phase, HalfBound):
            return False
        return not any(pod.protected or pod.immune for pod in gang.members.bound.values())

    def _victim(
        self,
        charges: list[Charge],
        queue: str,
        budgets: _Budgets,
        spare: frozenset[str] = frozenset(),
    ) -> list[Victim]:
        """These pods as one victim, unless one of them may not be evicted."""
        pods = [charge.pod for charge in charges]
        own = [pod for pod in pods if pod.queue == queue]
        for pod in pods:
            if pod.immune or pod.protected or not self._pods.can_delete(pod.uid):
                return []
        if not own or any(pod.uid in self._spared for pod in pods):
            return []
        covered = (
            {p.uid: keys for p in pods if (keys := _covering(p, budgets.get(p.namespace, [])))}
            if budgets
            else {}
        )
        priority = max([pod.priority for pod in own])
        started = min([pod.running_since for pod in pods])
        return [
            Victim(
                own[0].gang_key,
                tuple(charges),
                queue,
                priority,
                started,
                budgets=covered,
                spare=spare,
            )
        ]

    def _charge(self, pod: Pod) -> Charge:
        return self._accounts.charges(pod.queue).get(pod.uid) or Charge(pod, pod.node, {})

    @cached_property
    def _budgets(self) -> _Budgets:
        budgets: _Budgets = defaultdict(list)
        for budget in self._catalog.of(DisruptionBudget).values():
            budgets[budget.key.partition("/")[0]].append(budget)
        return budgets


def _covering(pod: Pod, budgets: list[DisruptionBudget]) -> tuple[str, ...]:
    return tuple(
        each.key
        for each in budgets
        if each.selector and each.selector.matches(pod.labels) and pod.name not in each.disrupted
    )


def _newest_first(gang: Gang, leaving: Container[str]) -> list[Pod]:
    staying = [pod for uid, pod in gang.members.bound.items() if uid not in leaving]
    return sorted(staying, key=_age_order, reverse=True)


def _age_order(pod: Pod) -> tuple[float, int, str]:
    # Times are in whole seconds, and among names that differ in a number the longer is the later.
    return pod.created, len(pod.name), pod.name
