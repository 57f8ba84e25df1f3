"""Binds that land after their room was given to others, and the repair of what they overcommit.

A Lease does not fence, so a deposed leader's binds can still land. So can one of ours that a
gateway reported as failed. A late pod that fits stays. One that does not is deleted, and so is the
rest of its gang unless that can do without it: work that was placed in good order never pays.
"""

from datetime import UTC, datetime

from muster.framework import Accounts
from muster.framework.accounts import Credit
from muster.model.causes import Cause, Reason
from muster.model.evictions import EvictionCause, Grounds
from muster.model.placements import Placement
from muster.model.pods import Pod
from muster.model.quorum import Quorum
from muster.state.binding.plans import BindingPlans
from muster.state.cache.holds import HoldCache
from muster.state.cache.nodes import NodeCache
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.health import Health
from muster.state.gangs.status import spare_members

_OVERTAKEN = Cause(Reason.WAITING_FOR_QUOTA, "An earlier bind landed late and took its room.")
# A pod that has run for longer is left alone: a lowered limit is then the likelier cause.
_RECALL_SECONDS = 600


class LateBinds:
    def __init__(
        self,
        pods: PodCache,
        nodes: NodeCache,
        holds: HoldCache,
        accounts: Accounts,
        gangs: GangCache,
        health: Health,
        plans: BindingPlans,
    ) -> None:
        self._pods = pods
        self._nodes = nodes
        self._holds = holds
        self._accounts = accounts
        self._gangs = gangs
        self._health = health
        self._plans = plans
        self._unchecked: set[str] = set()

    def add(self, uid: str) -> None:
        self._unchecked.add(uid)

    def recall(self, epoch: int, now: float) -> None:
        """Find the late binds that the last leader may not have lived to check.

        The API server's own times show them: each was bound after a pod of a later epoch.
        """
        since = datetime.fromtimestamp(max(now - _RECALL_SECONDS, 0), UTC).isoformat()
        recent: dict[int, list[Pod]] = {}
        for pod in self._pods.by_uid.values():
            if pod.placement and pod.bound_at > since and pod.placement.epoch <= epoch:
                recent.setdefault(pod.placement.epoch, []).append(pod)
        first_of_later = ""
        for _, pods in sorted(recent.items(), reverse=True):
            self._unchecked.update(pod.uid for pod in pods if "" < first_of_later < pod.bound_at)
            first_of_later = min(filter(None, (first_of_later, *(pod.bound_at for pod in pods))))

    def check(self, now: float) -> None:
        for uid in sorted(self._unchecked):
            pod = self._pods.get(uid)
            if pod and pod.queue and self._stays(pod):
                gang = self._gangs.get(pod.gang_key) if pod.membership else None
                if (plan := self._plans.of(gang)) and plan.permitted:
                    continue  # Binds in flight cannot be called back, so first see how they end.
                self._make_way(pod, gang, now)
                if why := self._overcommit(pod) or (gang and self._why_orphaned(gang, pod)):
                    self._take_back(gang, pod, why, EvictionCause(Grounds.LATE_BIND, now))
            self._unchecked.discard(uid)

    def _make_way(self, pod: Pod, gang: Gang | None, now: float) -> None:
        """Give up the plans that did not reckon with this pod, if none of their binds has gone."""
        over = [each.queue for each in self._accounts.ceilings(pod.queue) if each.used > each.bound]
        queues = {name for queue in over for name in self._accounts.tree.subtree(queue)}
        for plan in list(self._plans.preparing):
            contexts = plan.unbound.values()
            if gang in plan.gangs or any(
                c.node == pod.node or c.pod.queue in queues for c in contexts
            ):
                self._plans.abandon(plan, _OVERTAKEN, now)

    def _overcommit(self, pod: Pod) -> str | None:
        if pod.shape.devices and (cause := pod.shape.devices.obstacle):
            return cause.message if cause.reason is Reason.WAITING_FOR_DEVICES else None
        if row := self._nodes.row(pod.node):
            absent = {pod.uid, *(each.uid for each in row.pods if not self._stays(each))}
            if not row.without_pods(absent).admits(pod):
                return f"node {pod.node} no longer had room for it"
        accounts, tree = self._accounts, self._accounts.tree
        if not any(each.used > each.bound for each in accounts.ceilings(pod.queue)):
            return None
        credits = [
            Credit(queue, charge.cost, 1)
            for queue in tree.subtree(tree.root(pod.queue))
            for uid, charge in accounts.charges(queue).items()
            if uid == pod.uid or not self._stays(charge.pod)
        ]
        cost = accounts.charges(pod.queue)[pod.uid].cost
        over = accounts.exceeded(pod.queue, cost, credits=credits)
        return f"the limit of queue {over[0].queue} no longer had room for it" if over else None

    def _why_orphaned(self, gang: Gang, pod: Pod) -> str | None:
        """A pod of a first plan can land when the others have been taken back already."""
        record, leaving = pod.placement, self._pods.deleting.keys() & gang.members.bound.keys()
        if not (record and record.peers) or gang.started or self._would_meet(gang, record):
            return None
        if not leaving and self._health.failed_first_plan(gang, {}):
            return None  # The gang is half-bound, and will be finished or deleted as such.
        return "the rest of its plan had gone"

    def _take_back(self, gang: Gang | None, pod: Pod, why: str, cause: EvictionCause) -> None:
        message, record = f"Pod {pod} was bound late, when {why}.", pod.placement
        # A replacement's gang ran without it before, and is merely damaged again.
        if gang and record and record.peers and not self._is_spare(gang, pod, record):
            others = [m for m in self._health.survivors(gang, record.plan) if m.uid != pod.uid]
            self._pods.release(others, gang.key, message, cause)
        # The late pod goes last, so that a leader who takes over midway still finds the overcommit.
        self._pods.delete(pod, message, cause)

    def _is_spare(self, gang: Gang, pod: Pod, record: Placement) -> bool:
        status = self._gangs.status(gang)
        if status.quorum is None:  # Its PodGroup has gone.
            return self._would_meet(gang, record, without=pod.uid)
        return bool(spare_members(gang, status, [pod], self._pods.deleting))

    def _would_meet(self, gang: Gang, record: Placement, without: str = "") -> bool:
        """Whether the members that we are not deleting meet the quorum that a pod was bound for."""
        bound, gone = gang.members.bound, {without, *self._pods.deleting}
        succeeded = max(self._gangs.status(gang).counted - len(bound), 0)
        quorum = Quorum.of(record.quorum, {}).remaining({(): succeeded})
        return quorum.is_met_by([pod for uid, pod in bound.items() if uid not in gone])

    def _stays(self, pod: Pod) -> bool:
        """Whether a pod is, or is about to be, on its node for good."""
        if hold := self._holds.get(pod.uid):
            return self._plans.is_being_bound(hold)
        return not (pod.terminating or pod.finished or pod.uid in self._pods.deleting)
