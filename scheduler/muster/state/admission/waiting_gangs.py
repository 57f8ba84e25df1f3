"""Takes gangs through admission: into the scheduling queue, and out of it with their demands."""

from collections.abc import Container

from msgspec import Struct, structs

from muster.framework import Hold, HoldKind, QueuedGang, QueueUnit, Refusal, Status, Tenant
from muster.framework.guard import PluginError
from muster.framework.holds import Rank
from muster.model.causes import Cause
from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.state.admission import demands, stages, units
from muster.state.admission.assumed import AssumedUsages
from muster.state.admission.demands import Admitted
from muster.state.admission.pipeline import Pipeline
from muster.state.admission.surges import Surges
from muster.state.cache.holds import WAITING, HoldCache
from muster.state.cache.pods import PodCache
from muster.state.effects import Emit, RecordFailure, RecordRetry, RecordWait
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.groups import GangGroups
from muster.state.gangs.phases import HalfBound
from muster.state.gangs.status import GangStatus
from muster.state.queue.displacement import Displacement
from muster.state.queue.order import Urgency, Workload
from muster.state.queue.scheduling_queue import Popped, SchedulingQueue
from muster.state.quota.ledger import QuotaLedger


class AdmittedGroup(Struct, frozen=True):
    """The gangs that one cycle is to place together. The one whose turn it is comes first."""

    popped: Popped
    gangs: dict[Gang, Admitted]
    own_holds: list[Hold]
    displaceable: list[Hold]


class WaitingGangs:
    def __init__(
        self,
        pods: PodCache,
        holds: HoldCache,
        quota: QuotaLedger,
        gangs: GangCache,
        groups: GangGroups,
        queue: SchedulingQueue,
        displacement: Displacement,
        pipeline: Pipeline,
        assumed: AssumedUsages,
        surges: Surges,
        emit: Emit,
        max_hold_seconds: float,
    ) -> None:
        self._pods = pods
        self._holds = holds
        self._quota = quota
        self._gangs = gangs
        self._groups = groups
        self._queue = queue
        self._displacement = displacement
        self._pipeline = pipeline
        self._assumed = assumed
        self._surges = surges
        self._emit = emit
        self._max_hold_seconds = max_hold_seconds

    def review(self, gang: Gang, now: float) -> None:
        """Queue a gang that has changed and may be tried, or say why it may not."""
        activated, members = self._gangs.is_activated(gang), gang.members
        if self._assumed.by_key and (lead := members.lead):
            self._assumed.note_pod(lead, exists=True)
        if gang.plan or not (activated or members.pending or not members.bound):
            return
        group = self._gang_group(gang, now)
        if group is None:
            gang.wait_for(None)
            self._gangs.deactivate(gang)
            self._leave(gang)
        elif isinstance(group, Cause):
            self._gangs.deactivate(gang)
            self._leave(gang)
            self._hold_back(gang, group)
        elif (activated or gang.key not in self._queue) and not self._is_busy(group):
            self._gangs.deactivate(gang)
            self._enqueue(gang, group, now)

    def admit_next(self, now: float, out_of_turn: Workload | None) -> AdmittedGroup | None:
        while popped := self._queue.pop(out_of_turn):
            out_of_turn = None
            gang = self._gangs[popped.workload.key]
            group = self._gang_group(gang, now)
            if not isinstance(group, list) or self._is_busy(group):
                self._gangs.activate(gang)
                continue
            try:
                if admitted := self._admit(popped, group, now):
                    return admitted
            except PluginError as error:
                self._fail(gang, popped.workload, error, now)
            self._gangs.touch(gang)
            if popped.periodic:
                self._emit(RecordRetry(gang.key, succeeded=False))
        return None

    def forget(self, gang: Gang) -> None:
        self._queue.forget(gang.key)
        self._pipeline.withdraw("Gang", gang.key)

    def _gang_group(self, gang: Gang, now: float) -> list[Gang] | Cause | None:
        """The gangs to try together, or why they cannot be. None if nothing is left to place."""
        if gang.members.pending:
            group = self._groups.pre_filter(gang, now)
            if isinstance(group, Cause) or len(group) == 1:
                return group
            return [each for each in group if each.members.pending or each.members.lead]
        if not gang.members.bound:
            return None
        status = self._gangs.status(gang)
        unheld = self._unheld(gang, status, now)
        return [gang] if unheld or units.unclaimed_min_resources(gang, status, now) else None

    def _unheld(self, gang: Gang, status: GangStatus, now: float) -> list[Pod]:
        return stages.unheld(gang, status, self._holds, now - self._max_hold_seconds)

    def _is_busy(self, group: list[Gang]) -> bool:
        """A gang cannot be planned beside a plan of its own, or count on members about to go."""
        for gang in group:
            bound = gang.members.bound
            if gang.plan or (bound and self._pods.any_doomed(bound.keys())):
                return True
        return False

    def _enqueue(self, gang: Gang, group: list[Gang], now: float) -> None:
        status, workload = self._gangs.status(gang), None
        unit = units.of_gang(gang, status, self._quota.costs, now).unit
        self._pipeline.withdraw("Gang", gang.key)
        try:
            workload = self._rank(gang, status, self._assign(gang, unit)[0])
            self._queue.add_changed(workload, now)
            self._follow_front(workload)
            # Jobs are admitted without a cycle, so must know at once what this gang keeps.
            if self._pipeline.is_bounded(workload.unit):
                keys = {each.key for each in group}
                credits = self._quota.credits_for(self._displacement.usable_by(workload, keys))
                credited = structs.replace(workload.unit, credits=credits)
                unit = self._behind_others(gang, structs.replace(workload, unit=credited), keys)
                if not (verdict := self._pipeline.filter(unit)).is_success:
                    self._turn_away(gang, workload, unit, verdict, now)
        except PluginError as error:
            self._fail(gang, workload or _unranked(gang, unit), error, now)

    def _follow_front(self, workload: Workload) -> None:
        """What a gang holds already moves to the front with it, and back."""
        urgency = workload.rank.urgency
        for hold in self._holds.of(workload.key, HoldKind.PARTIAL, HoldKind.RESERVATION)[:1]:
            if {hold.rank.urgency, urgency} == {Urgency.FRONT, Urgency.NORMAL}:
                self._holds.rerank(workload.key, hold.kind, workload.rank)

    def _assign(self, gang: Gang, unit: QueueUnit) -> tuple[QueueUnit, int]:
        """The unit in its queue, where a surge pod may borrow, and its `Placement.surge`."""
        unit = self._pipeline.assign(unit)
        if unit.tenant in self._quota.spent:  # A surge pod would become protected.
            urgent = _urgency(gang, self._gangs.status(gang)) < Urgency.NORMAL
            return structs.replace(unit, continues=urgent and bool(gang.members.bound)), 0
        surge = self._surges.surge(gang.members.lead, unit)
        return structs.replace(unit, preemptible=True) if surge else unit, surge

    def _rank(self, gang: Gang, status: GangStatus, unit: QueueUnit) -> Workload:
        lead, group = gang.members.lead, status.pod_group
        assert lead is not None
        created, arrival = group.created if group else lead.created, gang.arrival
        if earlier := self._admitted_as(gang):  # Its pods keep the place that their Job had.
            created, arrival = earlier
        queued = QueuedGang(gang.key, unit.priority, created, lead.labels)
        return self._pipeline.rank(unit, queued, _urgency(gang, status), arrival, lead)

    def _admitted_as(self, gang: Gang) -> tuple[float, int] | None:
        """The age and arrival of the Job or PodGroup as which a gang's quorum has been admitted."""
        lead = gang.members.lead
        usage = self._assumed.of_pod(lead) if lead and self._assumed.by_key else None
        if usage is None:
            return None
        self._assumed.recount()
        held = self._holds.of(gang.key, *WAITING)
        unplaced = usage.uncharged or usage.stalled or held
        return (usage.source.created, usage.workload.rank.arrival) if unplaced else None

    def _behind_others(self, gang: Gang, workload: Workload, keys: Container[GangKey]) -> QueueUnit:
        # A running gang may need its next members in order to end, and so to free any quota.
        moved = self._holds.of(gang.key, HoldKind.MOVE)  # Its quota was never free.
        exempt = gang.members.bound or moved or self._admitted_as(gang)
        return workload.unit if exempt else self._pipeline.behind_others(workload, keys)

    def _admit(self, popped: Popped, group: list[Gang], now: float) -> AdmittedGroup | None:
        first, keys = popped.workload, {gang.key for gang in group}
        own = [hold for gang in group for hold in self._usable_holds(gang)]
        others = self._displacement.displaceable_by(first, keys)
        if not group[0].members.pending:  # Two such gangs would displace each other for ever.
            others = [hold for hold in others if hold.kind is not HoldKind.PLACEHOLDER]
        credits = self._quota.credits_for([*own, *others]) if own or others else ()
        admitted = {}
        for gang in group:
            status = self._gangs.status(gang)
            if not group[0].members.pending:  # It only wants its placeholders back.
                status = status.with_nothing_to_place()
            request = units.of_gang(gang, status, self._quota.costs, now)
            if status.expected and (more := stages.optional(gang, self._unheld(gang, status, now))):
                request = structs.replace(request, spot=[more, *request.spot])
            unit, surge = self._assign(gang, request.unit)
            if gang is not group[0]:
                workload = self._rank(gang, status, unit)
            elif unit.tenant == first.tenant.queue:
                workload = structs.replace(first, unit=unit)
            else:
                self._gangs.activate(gang)  # It belongs in another queue now.
                return None
            credited = workload
            if credits:
                credited = structs.replace(workload, unit=structs.replace(unit, credits=credits))
            asked = self._behind_others(gang, credited, keys)
            if not (verdict := self._pipeline.admit(asked)).is_success:
                self._turn_away(group[0], first, asked, verdict, now, alone=len(group) == 1)
                return None
            admitted[gang] = demands.admit(
                gang, status, request, credited, asked, self._quota, self._pipeline.filter
            )
            if surge:
                admitted[gang] = structs.replace(admitted[gang], surge=surge)
            if gang is not group[-1]:
                credits += (unit.as_used(),)
        for key in keys:
            self._pipeline.withdraw("Gang", key)
        return AdmittedGroup(popped, admitted, own, others)

    def _usable_holds(self, gang: Gang) -> list[Hold]:
        holds = self._holds.of(gang.key, *WAITING)
        return holds and stages.usable_holds(gang, self._gangs.status(gang), holds)

    def _turn_away(
        self,
        gang: Gang,
        workload: Workload,
        unit: QueueUnit,
        verdict: Status,
        now: float,
        *,
        alone: bool = True,
    ) -> None:
        # Quota is not kept for a gang that merely grows, or that has found no nodes to use it on.
        keeps = alone and self._gangs.status(gang).needed > 0 and not gang.wait.refused
        refusal, hint = self._pipeline.refuse(workload, unit, verdict, keeps=keeps)
        self._hold_back(gang, refusal.cause)
        if not alone or self._surges.is_rolling(gang.members.lead):  # No other can try for it.
            refusal, hint = structs.replace(refusal, signature=None), None
        self._queue.park(workload, refusal, now, hint)

    def _fail(self, gang: Gang, workload: Workload, error: PluginError, now: float) -> None:
        self._emit(RecordFailure(error))
        self._leave(gang)
        self._hold_back(gang, error.cause)
        self._queue.back_off(gang.key, now)
        self._queue.park(workload, Refusal(error.cause, retry=True), now)

    def _leave(self, gang: Gang) -> None:
        self._queue.remove(gang.key)
        self._pipeline.withdraw("Gang", gang.key)

    def _hold_back(self, gang: Gang, cause: Cause) -> None:
        """A gang that may not be planned holds no room for its pending members."""
        self._holds.release(self._holds.of(gang.key, HoldKind.PARTIAL, HoldKind.RESERVATION))
        gang.leave_out((), None)
        if gang.wait_for(cause):
            self._emit(RecordWait(gang.key, tuple(gang.members.pending.values()), cause))


def _unranked(gang: Gang, unit: QueueUnit) -> Workload:
    rank = Rank(Urgency.NORMAL, (), gang.arrival)
    return Workload(gang.key, unit, rank, Tenant(unit.queue or "", unit.namespace))


def _urgency(gang: Gang, status: GangStatus) -> Urgency:
    if isinstance(gang.phase, HalfBound):
        return Urgency.HALF_BOUND
    pending = gang.members.pending.values()
    if gang.has_lost_members(status.counted) or not pending or any(p.nominated for p in pending):
        return Urgency.REPAIR
    # The earlier stages of a gang sit idle until the later ones run.
    staged = gang.members.bound and status.pod_group and status.pod_group.later_stages
    return Urgency.REPAIR if staged and status.needed else Urgency.NORMAL
