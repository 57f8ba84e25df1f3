"""States the fact of each eviction, once the watch shows that its pod has begun to exit.

So a delete that is refused, or a plan that is given up first, is never taken for an eviction.
"""

from muster.framework import Catalog
from muster.model.catalog import Job
from muster.model.costs import gpus_by_model
from muster.model.evictions import Eviction, EvictionCause
from muster.model.gangs import Dialect, GangKey
from muster.model.pods import Owner, Pod
from muster.model.queues import GPU_PARTS
from muster.model.resources import GPU
from muster.model.usage import summed
from muster.state.cache.nodes import NodeCache
from muster.state.cache.pods import PodCache
from muster.state.effects import Emit, RecordEviction
from muster.state.gangs.cache import GangCache
from muster.state.gangs.owner_chains import OwnerChains
from muster.state.quota.ledger import QuotaLedger

_REMEMBERED_GANGS = 4096


class EvictedPods:
    def __init__(
        self,
        catalog: Catalog,
        pods: PodCache,
        nodes: NodeCache,
        quota: QuotaLedger,
        gangs: GangCache,
        chains: OwnerChains,
        emit: Emit,
    ) -> None:
        self._catalog = catalog
        self._pods = pods
        self._nodes = nodes
        self._quota = quota
        self._gangs = gangs
        self._chains = chains
        self._emit = emit
        self._partial: dict[tuple[GangKey, EvictionCause], bool] = {}  # Oldest first.

    def report(self, pod: Pod, cause: EvictionCause, now: float) -> None:
        """The caches must still have the pod as it ran."""
        key = pod.gang_key, cause
        first = not pod.membership or key not in self._partial
        together = {pod.uid: pod} if first else {}
        if first and pod.membership:
            gang = self._gangs.get(pod.gang_key)
            members = gang.members.bound if gang else {}
            doomed = {uid: each for uid, each in members.items() if self._pods.any_doomed({uid})}
            self._partial[key], together = len(doomed) < len(members), together | doomed
            if len(self._partial) > _REMEMBERED_GANGS:
                del self._partial[next(iter(self._partial))]
        amender = self._catalog.amender if pod.shape.device_claims else None
        eviction = Eviction(
            cause,
            pod.gang_key,
            pod.queue,
            pod.name,
            pod.uid,
            pod.node,
            (*pod.cards, *(amender.views.devices_of(pod) if amender else ())),
            self._gpus(pod),
            max(now - pod.running_since, 0.0),
            self._owners(pod),
            pod.placement.run if pod.placement else "",
            first,
            self._partial.get(key, False),
        )
        self._quota.meter.note_evicted(pod.uid, eviction.ran_seconds)
        self._emit(RecordEviction(eviction, tuple(together.values())))

    def _gpus(self, pod: Pod) -> dict[str, float]:
        charge, row = self._quota.charges(pod.queue).get(pod.uid), self._nodes.row(pod.node)
        parts = charge.cost.get(GPU, 0) if charge else 0
        gpus = summed(gpus_by_model(pod, row.node if row else None, parts))
        return {product: each / GPU_PARTS for product, each in gpus.items()}

    def _owners(self, pod: Pod) -> tuple[Owner, ...]:
        job, chain = self._catalog.of(Job).get(pod.job_key), self._chains.of_pod(pod)
        owners = [*pod.owners[:1], job.parent if job and job.uid == pod.owner_uid else None]
        for each in chain.owners if chain else ():
            owners += Owner(each.kind, each.name, each.uid), each.parent
        if pod.deployment:
            owners.append(Owner("Deployment", pod.deployment))
        stored = pod.gang_key.dialect not in (Dialect.NONE, Dialect.OWNER)
        if group := self._gangs.pod_group_of(pod.gang_key) if stored else None:
            owners.append(Owner("PodGroup", group.key.name, group.uid))
        return tuple(dict.fromkeys(Owner(o.kind, o.name, o.uid) for o in owners if o))
