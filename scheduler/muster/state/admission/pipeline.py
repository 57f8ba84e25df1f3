"""The steps of admission, which are the same for a gang, a suspended Job and a PodGroup.

A workload is put in a queue and ranked. When its turn comes, the coordinator's plugins are asked,
with the quota of the workloads ahead of it counted as used. If they refuse, it is parked. Nodes are
never looked at, since an autoscaler may add more for whatever has been admitted.
"""

import math
from collections.abc import Container

from msgspec import structs

from muster.framework import Change, Framework, Holdings, QueuedGang, QueueUnit, Refusal, Tenant
from muster.framework.accounts import Credit
from muster.framework.config import CoordinatorConfiguration
from muster.framework.coordinator import Status
from muster.framework.holds import Rank
from muster.model.causes import Reason
from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.model.quotas import QUOTA_TOPIC
from muster.state.admission.assumed import AssumedUsages
from muster.state.admission.waiters import QuotaWaiters, names_asked
from muster.state.gangs.fronts import Fronts
from muster.state.queue.hints import freed_quota
from muster.state.queue.order import TenantOrder, Urgency, Workload
from muster.state.queue.scheduling_queue import Hint
from muster.state.quota.ledger import QuotaLedger

ROOM_IN_QUEUE = Change.POD_RELEASED | Change.QUOTA | Change.NODE_ADDED | Change.NODE_CAPACITY


class Pipeline:
    def __init__(
        self,
        framework: Framework,
        holdings: Holdings,
        quota: QuotaLedger,
        assumed: AssumedUsages,
        order: TenantOrder,
        fronts: Fronts,
    ) -> None:
        self._fronts = fronts
        self._framework = framework
        self._coordinator = framework.coordinator
        self._holdings = holdings
        self._quota = quota
        self._assumed = assumed
        self._waiters = QuotaWaiters(quota, order, framework.max_hold_seconds)
        self._refused: set[tuple[str, GangKey]] = set()
        self._tick_at = math.inf
        # Other plugins may read anything, and tell apart units that the built-in ones cannot.
        self.is_built_in = self._coordinator.config.stages == CoordinatorConfiguration().stages

    @property
    def next_tick(self) -> float:
        """The coordinator's fallback, at which every refusal is looked at again."""
        return self._tick_at if self._refused else math.inf

    @property
    def has_refused(self) -> bool:
        return bool(self._refused)

    def take_tick(self) -> bool:
        due = self._quota.now >= self.next_tick
        if due:
            self._tick_at = self._quota.now + self._coordinator.config.period_seconds
        return due

    def assign(self, unit: QueueUnit) -> QueueUnit:
        return self._coordinator.place_in_tenant(unit, self._holdings)

    def rank(
        self,
        unit: QueueUnit,
        queued: QueuedGang,
        urgency: Urgency,
        arrival: int,
        lead: Pod | None = None,
    ) -> Workload:
        if self._fronts.has(unit.tenant, queued.key, queued.created, lead):
            urgency = min(urgency, Urgency.FRONT)
        score = self._coordinator.score(unit, self._holdings)
        order = (-score,), *self._framework.gang_order(queued), (queued.created,)
        tenant = Tenant(unit.tenant, unit.namespace)
        return Workload(queued.key, unit, Rank(urgency, order, arrival), tenant)

    def is_bounded(self, unit: QueueUnit) -> bool:
        return bool(self._quota.ceilings(unit.tenant, may_borrow=unit.preemptible))

    def behind_others(self, workload: Workload, gang_group: Container[GangKey] = ()) -> QueueUnit:
        """A workload's unit, with what is assumed or kept for those ahead of it counted as used."""
        unit, assumed = workload.unit, self._assumed
        if unit.kind != "Gang":
            assumed.recount()
            credits = tuple(assumed.against_job(workload))
            expected, created = assumed.footprints(unit.namespace)
            # Finding whom to spare takes a pass over the queue's pods.
            if unit.may_evict and self._quota.has_priority_below(unit.tenant, unit.priority):
                spared = self._fronts.spared_from(unit.tenant, workload.rank.created)
                unit = structs.replace(unit, spared=spared)
            return structs.replace(
                unit,
                credits=(*credits, *self._waiters.kept_in_queues(workload, credits, ())),
                assumed=(*expected, *self._waiters.kept_in_namespace(workload)),
                created=created,
            )
        if not self.is_bounded(unit) or self._is_over(unit):
            return unit  # Evictions may yet make room, and must not pay for other workloads.
        assumed.recount()
        credits = (*unit.credits, *assumed.against_gang(workload))
        credits += tuple(self._waiters.kept_in_queues(workload, credits, gang_group))
        if len(credits) == len(unit.credits):
            return unit
        # Only a guarantee lets a gang take quota that is free but meant for another workload.
        entitled = self._quota.entitled(unit.tenant, unit.resources, credits)
        return structs.replace(unit, credits=credits, may_evict=unit.may_evict and entitled)

    def filter(self, unit: QueueUnit) -> Status:
        return self._coordinator.filter(unit, self._holdings)

    def admit(self, unit: QueueUnit) -> Status:
        status = self.filter(unit)
        return self._coordinator.pre_dequeue(unit, self._holdings) if status.is_success else status

    def refuse(
        self, workload: Workload, unit: QueueUnit, status: Status, *, keeps: bool = True
    ) -> tuple[Refusal, Hint | None]:
        """How to park a workload. With `keeps`, one that lacks only quota blocks lower ranks."""
        cause = status.as_cause()
        assert cause is not None
        if not self._refused:
            self._tick_at = self._quota.now + self._coordinator.config.period_seconds
        self._refused.add((unit.kind, workload.key))
        for_quota = cause.reason is Reason.WAITING_FOR_QUOTA and not status.is_unschedulable
        for_resource_quota = for_quota and cause.topic.startswith(QUOTA_TOPIC)
        for_queue = for_quota and not for_resource_quota and self._is_over(unit)
        if keeps and (for_queue or for_resource_quota):
            self._waiters.add(workload, for_resource_quota=for_resource_quota)
        else:
            self._waiters.remove(unit.kind, workload.key)
        hint = freed_quota(self._quota) if for_queue and self.is_built_in else None
        if unit.kind == "Gang":
            asks = frozenset(unit.resources.items()), unit.preemptible, unit.may_evict, keeps
            alike = self.is_built_in and not _has_holds(unit.credits)
            failed = cause.reason is Reason.ERROR
            retry_at = self._waiters.passes_at(workload) if for_queue else math.inf
            retry_at = retry_at if retry_at > self._quota.now else math.inf
            signature, wake_on = asks if alike else None, ROOM_IN_QUEUE
            outranks = self._quota.has_priority_below(unit.tenant, unit.priority)
            if outranks and workload.unit.may_evict and not unit.may_evict:
                wake_on |= Change.POD_PLACED  # Once the kept quota is taken, it may preempt.
            return Refusal(
                cause, wake_on, retry=failed, signature=signature, retry_at=retry_at
            ), hint
        if status.is_unschedulable or cause.reason is Reason.ERROR:
            return Refusal(cause), None  # No freed quota helps, so it waits for the tick.
        if for_queue or for_resource_quota:
            # Only the first of such Jobs is told of a new cause, however many there are.
            cause = structs.replace(cause, topic="quota")
            return Refusal(cause, ROOM_IN_QUEUE, signature=names_asked(workload)), hint
        return Refusal(cause, ROOM_IN_QUEUE, signature=cause.key), None

    def withdraw(self, kind: str, key: GangKey) -> None:
        """A workload has been admitted, has changed, or has gone."""
        if self._refused:
            self._refused.discard((kind, key))
            self._waiters.remove(kind, key)

    def _is_over(self, unit: QueueUnit) -> bool:
        cost, borrows = unit.resources, unit.preemptible
        return bool(
            self._quota.exceeded(unit.tenant, cost, may_borrow=borrows, credits=unit.credits)
        )


def _has_holds(credits: tuple[Credit, ...]) -> bool:
    return any(each.sign > 0 for each in credits)
