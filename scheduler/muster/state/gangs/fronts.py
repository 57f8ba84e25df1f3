"""Decides which work a Queue's `front` names. It keeps nothing."""

from collections.abc import Iterator

from muster.framework import Accounts, Catalog
from muster.model.catalog import Job
from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.state.gangs.cache import GangCache
from muster.state.gangs.owner_chains import OwnerChains


class Fronts:
    def __init__(
        self, catalog: Catalog, accounts: Accounts, gangs: GangCache, chains: OwnerChains
    ) -> None:
        self._catalog = catalog
        self._accounts = accounts
        self._gangs = gangs
        self._chains = chains

    def has(self, queue: str, key: GangKey, created: float, member: Pod | None) -> bool:
        """Whether a workload is at the front. One that has pods goes by a member's names."""
        front = self._accounts.tree.fronts.get(queue)
        if front is None or front.namespace != key.namespace:
            return False
        # The key of a suspended owner has its kind before its name.
        names = self._names(member) if member else [(key.name.rpartition("/")[2], created)]
        return any(front.names(key.namespace, *each) for each in names)

    def spared_from(self, queue: str, created: float) -> frozenset[str]:
        """The running pods that passed a workload of this age, which must not preempt them."""
        accounts = self._accounts
        if queue not in accounts.tree.fronts:
            return frozenset()
        return frozenset(
            pod.uid
            for pod, _, _ in accounts.charges(queue).values()
            if created <= (pod.placement.at if pod.placement else accounts.now)
            and not (pod.backfilled and (pod.ends or 0) <= accounts.now)
            and self.has(queue, pod.gang_key, pod.created, pod)
        )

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
