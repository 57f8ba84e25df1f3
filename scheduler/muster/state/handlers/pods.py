"""Takes a pod's new version, or its deletion, to each room that it concerns.

Every pod event passes through `put`, so work that a plain pod does not need stays behind a test.
"""

from collections.abc import Iterable

from muster.framework import HoldKind
from muster.model.gpus import takes_cards
from muster.model.placements import PLACEMENT
from muster.model.pods import Pod
from muster.state.admission.assumed import AssumedUsages
from muster.state.admission.surges import Surges
from muster.state.admission.suspended import SuspendedWorkloads
from muster.state.binding.evictions import Evictions
from muster.state.binding.late_binds import LateBinds
from muster.state.binding.moves import Moves
from muster.state.binding.plans import BindingPlans
from muster.state.binding.records import RecordReader
from muster.state.binding.repair import Repairs
from muster.state.cache.amendments import Amendments
from muster.state.cache.holds import HoldCache
from muster.state.cache.nodes import NodeCache
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.members import LOST, Stage, stage_of
from muster.state.gangs.owners import OwnerIndex
from muster.state.gangs.scheduling_groups import SchedulingGroups
from muster.state.leadership import Leadership
from muster.state.quota.meter import Meter


class PodHandler:
    def __init__(
        self,
        leadership: Leadership,
        pods: PodCache,
        nodes: NodeCache,
        holds: HoldCache,
        gangs: GangCache,
        scheduling_groups: SchedulingGroups,
        owners: OwnerIndex,
        records: RecordReader,
        surges: Surges,
        assumed: AssumedUsages,
        suspended: SuspendedWorkloads,
        evictions: Evictions,
        plans: BindingPlans,
        moves: Moves,
        repairs: Repairs,
        late: LateBinds,
        amendments: Amendments,
        meter: Meter,
    ) -> None:
        self._leadership = leadership
        self._amendments = amendments
        self._pods = pods
        self._nodes = nodes
        self._holds = holds
        self._gangs = gangs
        self._scheduling_groups = scheduling_groups
        self._owners = owners
        self._records = records
        self._surges = surges
        self._assumed = assumed
        self._suspended = suspended
        self._evictions = evictions
        self._plans = plans
        self._moves = moves
        self._repairs = repairs
        self._late = late
        self._meter = meter

    def put(self, uid: str, pod: Pod | None, now: float) -> None:
        old, hold = self._pods.get(uid), self._holds.get(uid)
        plan = self._plans.of(self._gangs.get(hold.owner)) if hold else None
        written = plan.records.get(uid) if plan else None
        if old and (pod is None or pod.terminating) and old.node and not old.terminating:
            self._evictions.note_exit(old, now)
        if (pod and pod.scheduling_group) or (old and old.scheduling_group):
            pod = self._scheduling_groups.put_pod(old, pod)
        pod = pod and self._pods.with_known_node(pod)
        if self._owners.enabled and (pod is None or self._gangs.is_ours(pod)):
            pod = self._owners.put(uid, pod)
        if pod and (pod.membership or not pod.finished):
            if self._gangs.is_ours(pod):
                pod = self._gangs.as_member(pod, old) if pod.membership else pod
                pod = self._records.read(pod, old, written) if pod.node else pod
        else:
            pod = None
            self._records.forget(uid)
        if (known := pod or old) and known.shape.device_claims:
            pod = self._amendments.put_pod(old, pod, hold, ours=self._gangs.is_ours(known))
        pod = self._surges.put(old, pod)
        self._pods.put(uid, pod, now)
        if pod and not old and not pod.node:
            self._moves.note_new_pod(pod)
        if self._assumed.by_key and (known := pod or old):
            self._assumed.note_pod(known, exists=pod is not None)
        if old and (pod is None or pod.terminating or pod.finished):
            self._note_pod_ending(old, now)

        running = pod if pod and pod.node and not pod.finished else None
        as_planned = bool(hold and hold.kind is HoldKind.BINDING and pod and pod.node)
        before, after = self._gangs.of_pod(old), self._gangs.of_pod(pod)
        if before and before is not after:
            self._put_member(before, old, None, now, as_planned=as_planned)
        if after:
            was = old if before is after else None
            self._put_member(after, was, pod, now, as_planned=as_planned)
        if after and pod and pod.rejected and not (old and old.rejected):
            after.exclude(pod.node, now)
        if hold and not (pod and before is after and stage_of(pod) is Stage.PENDING):
            self._plans.end_hold(hold, bound=bool(pod and pod.node), now=now)

        if running:
            self._nodes.add_pod(running, running.node)
            if not (as_planned or (old and old.node)):
                self._note_bound_by_others(running, now)
            if as_planned and plan and not plan.metered:
                since = self._assumed.waiting_since(running)
                plan.metered = self._meter.note_start(uid, now - since)
            ours = written and hold and (running.placement, running.node) == (written, hold.node)
            if old and self._leadership.leading and not ours and _has_new_record(old, running):
                self._late.add(uid)
        elif not self._holds.get(uid):
            self._nodes.remove_pod(uid)
        if old and old.node:
            self._plans.turns.note_change(old.node)
            if not (running or old.finished):
                self._note_room_freed(before, old, pod, now)

    def read_again(self, pods: Iterable[Pod], now: float) -> None:
        """These pods have not changed, but what they mean has."""
        for pod in pods:
            self.put(pod.uid, self._records.unconfirmed.get(pod.uid, pod), now)

    def _put_member(
        self, gang: Gang, old: Pod | None, new: Pod | None, now: float, *, as_planned: bool
    ) -> None:
        was_bound = gang.plan and old and old.uid in gang.members.bound
        if old and was_bound and (new is None or stage_of(new) in LOST):
            gang.note_member_lost(old)
        if self._gangs.put_member(gang, old, new) and not as_planned:
            self._plans.note_gang_changed(gang, now)

    def _note_pod_ending(self, old: Pod, now: float) -> None:
        self._evictions.note_pod(old, now)
        self._suspended.note_pod_ending(old)

    def _note_bound_by_others(self, pod: Pod, now: float) -> None:
        """A GPU pod may have been bound to a card that we hold."""
        row = self._nodes.row(pod.node)
        if row and row.cards and any(map(takes_cards, pod.requests)):
            self._plans.invalidate_holds_on(pod.node, now)

    def _note_room_freed(self, gang: Gang | None, old: Pod, new: Pod | None, now: float) -> None:
        self._holds.note_pod_left(old.node)
        if self._pods.is_victim(old.uid):
            self._plans.note_victim_gone(old.uid)
        if gang and self._leadership.leading:
            self._repairs.note_room_freed(gang, old, new, now)


def _has_new_record(old: Pod, new: Pod) -> bool:
    rewritten = old.annotations.get(PLACEMENT) != new.annotations.get(PLACEMENT) or not old.node
    return rewritten and new.placement not in (None, old.placement)
