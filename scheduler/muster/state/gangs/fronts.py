"""Decides which work a Queue's `front` names. It keeps nothing."""

from collections.abc import Iterator

from muster.framework import Accounts, Catalog
from muster.model.catalog import Job
from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.model.queues import Front
from muster.state.gangs.cache import GangCache
from muster.state.gangs.groups import GangGroups
from muster.state.gangs.owner_chains import OwnerChains


class Fronts:
    def __init__(
        self,
        catalog: Catalog,
        accounts: Accounts,
        gangs: GangCache,
        groups: GangGroups,
        chains: OwnerChains,
    ) -> None:
        self._catalog = catalog
        self._accounts = accounts
        self._gangs = gangs
        self._groups = groups
        self._chains = chains

    def has(self, queue: str, key: GangKey, created: float, lead: Pod | None) -> bool:
        """Whether a waiting workload is at the front. One with pods goes by its lead's names."""
        front = self._accounts.tree.fronts.get(queue)
        if front is None:
            return False
        if lead is None:  # The key of a suspended owner has its kind before its name.
            return front.names(key.namespace, key.name.rpartition("/")[2], created)
        gang = self._gangs[key]
        if gang.started:  # Or its tenant could pass any new work off as further members.
            newest = max((pod.created for pod in gang.members.pending.values()), default=0)
            return newest < front.created_before and self._is_named(front, lead)
        # Gangs that name each other start together, so each would lose the place for all.
        return self._is_named(front, lead) or any(
            self._is_named(front, each.members.lead) and gang in self._groups.linked(each)
            for each in self._groups.linked(gang)[1:]
            if each.members.lead and not each.started
        )

    def spared_from(self, queue: str, created: float) -> frozenset[str]:
        """The running pods that passed a workload of this age, which must not preempt them."""
        accounts = self._accounts
        if (front := accounts.tree.fronts.get(queue)) is None:
            return frozenset()
        return frozenset(
            pod.uid
            for pod, _, _ in accounts.charges(queue).values()
            if created <= (pod.placement.at if pod.placement else accounts.now)
            and not (pod.backfilled and (pod.ends or 0) <= accounts.now)
            and self._is_named(front, pod)
        )

    def _is_named(self, front: Front, pod: Pod) -> bool:
        names = self._names(pod) if pod.namespace == front.namespace else ()
        return any(front.names(pod.namespace, *each) for each in names)

    def _names(self, pod: Pod) -> Iterator[tuple[str, float]]:
        """The names of a pod's gang, Job and owners, each with its time of creation."""
        gang = self._gangs.get(pod.gang_key) if pod.membership else None
        oldest = gang and (self._gangs.pod_group_of(gang.key) or gang.members.lead)
        yield pod.gang_key.name, (oldest or pod).created
        job = self._catalog.of(Job).get(pod.job_key)
        if job and job.uid == pod.owner_uid:
            yield job.name, job.created
        if chain := self._chains.of_pod(pod):
            yield from ((each.name, each.created) for each in chain.owners if each.uid)
