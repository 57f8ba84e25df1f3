"""Lets a protected Deployment at its guarantee roll, and owns which surge pods are protected.

A surge pod is bound as preemptible, and its record says that it is one. It becomes protected once
its queue's protected work has room for it. A new leader works that out again from the records.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import structs

from muster.framework import HoldKind, QueueUnit
from muster.framework.accounts import Credit
from muster.model.pods import Pod
from muster.model.resources import GPU, Resources, total
from muster.state.cache.holds import HoldCache
from muster.state.cache.pods import PodCache
from muster.state.quota.ledger import QuotaLedger

_Deployment = tuple[str, str]  # Its namespace and its name.


class Surges:
    def __init__(self, pods: PodCache, holds: HoldCache, quota: QuotaLedger) -> None:
        self._pods = pods
        self._holds = holds
        self._quota = quota
        # The running pods that are protected or ask to be, by UID.
        self._running: dict[_Deployment, dict[str, Pod]] = {}
        self._borrowing: dict[str, Pod] = {}
        self._promoted: set[str] = set()
        self._checked_at: object = None

    def put(self, old: Pod | None, pod: Pod | None) -> Pod | None:
        """Take in a new version of a pod. Returns it, as protected if it has become so."""
        if self._running and old and old.node and (key := _deployment_of(old)) in self._running:
            self._borrowing.pop(old.uid, None)
            self._running[key].pop(old.uid, None)
            if not self._running[key]:
                del self._running[key]
        if old and old.uid in self._promoted:
            if pod is None:
                self._promoted.remove(old.uid)
            else:
                pod = structs.replace(pod, protected=True)
        if pod and (pod.protected or _surge_of(pod)) and not (pod.terminating or pod.membership):
            if pod.deployment:
                self._running.setdefault(_deployment_of(pod), {})[pod.uid] = pod
            if pod.deployment and not pod.protected:
                self._borrowing[pod.uid], self._checked_at = pod, None
        return pod

    def is_rolling(self, pod: Pod | None) -> bool:
        """Whether a protected pod of another revision of a waiting pod's Deployment runs."""
        return pod is not None and bool(self._running) and any(self._replaceable_by(pod))

    def surge(self, pod: Pod | None, unit: QueueUnit) -> int:
        """For a pod that may borrow: how many protected pods its Deployment has. Otherwise zero.

        It must fit within the guarantee once each surge pod has replaced one of another revision.
        """
        if pod is None or unit.preemptible or not self.is_rolling(pod):
            return 0
        charges, running = self._quota.charges(unit.tenant), self._running[_deployment_of(pod)]
        binding = self._holds.by_owner(HoldKind.BINDING).values()
        held = (hold.pod for some in binding for hold in some.values())
        others = [*running.values(), *(p for p in held if _deployment_of(p) == _deployment_of(pod))]
        surging = [
            charges[each.uid].cost for each in others if each.uid in charges and not each.protected
        ]
        old = [charges[each.uid].cost for each in self._replaceable_by(pod) if each.uid in charges]
        if len(old) <= len(surging) or self._fits(unit.tenant, unit.resources):
            return 0
        old.sort(key=lambda cost: cost.get(GPU, 0), reverse=True)
        gone = Credit(unit.tenant, total(old[: len(surging) + 1]), 1, protected=True)
        fits = self._fits(unit.tenant, total([unit.resources, *surging]), [gone])
        return sum(each.protected for each in running.values()) if fits else 0

    def take_promoted(self) -> list[Pod]:
        """The surge pods that are protected from now on, and must be read again."""
        version = self._quota.freed.revision, self._quota.epoch
        if not self._borrowing or version == self._checked_at:
            return []
        self._checked_at = version
        waiting = sorted(self._borrowing.values(), key=lambda pod: (pod.created, pod.uid))
        keys = {_deployment_of(pod) for pod in waiting}
        counts = Counter(k for k in keys for pod in self._running[k].values() if pod.protected)
        promoted: dict[str, Pod] = {}
        credits: list[Credit] = []
        # Room that a Deployment's old pod has left goes to that Deployment first.
        for only_replacing in (True, False):
            for pod in (each for each in waiting if each.uid not in promoted):
                key, cost = _deployment_of(pod), self._quota.charges(pod.queue)[pod.uid].cost
                in_turn = counts[key] < _surge_of(pod) or not only_replacing
                stays = not self._pods.any_doomed({pod.uid})
                if in_turn and stays and self._fits(pod.queue, cost, credits):
                    promoted[pod.uid] = pod
                    counts[key] += 1
                    credits.append(Credit(pod.queue, cost, -1, protected=True))
        self._promoted.update(promoted)
        return list(promoted.values())

    def forget_decisions(self) -> list[Pod]:
        """Returns the pods that must be read again."""
        promoted, self._promoted = self._promoted, set()
        return [self._pods.by_uid[uid] for uid in sorted(promoted)]

    def _replaceable_by(self, pod: Pod) -> Iterator[Pod]:
        running = {} if pod.membership else self._running.get(_deployment_of(pod), {})
        return (p for p in running.values() if p.protected and p.owner_uid != pod.owner_uid)

    def _fits(self, queue: str, cost: Resources, credits: Sequence[Credit] = ()) -> bool:
        over = self._quota.exceeded(queue, cost, may_borrow=False, credits=credits)
        return all(each.is_limit for each in over)


def _deployment_of(pod: Pod) -> _Deployment:
    return pod.namespace, pod.deployment


def _surge_of(pod: Pod) -> int:
    return pod.placement.surge if pod.placement else 0
