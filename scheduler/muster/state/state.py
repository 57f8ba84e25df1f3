"""The one door to the state: events go in, effects come out, and attempts are opened and closed.

A driver applies events, calls `settle` for their effects, and runs a cycle between `open_attempt`
and `close_attempt`. It applies nothing while an attempt is open. Time is always an argument.

This module owns no table. It tells each room what concerns it, and in which order.
"""

import math
from collections.abc import Iterable
from typing import assert_never

from muster.framework import Change, Framework, Holdings, HoldKind, Plan, Refusal
from muster.model.catalog import (
    DisruptionBudget,
    Entry,
    Job,
    KindAccess,
    Namespace,
    PriorityClass,
)
from muster.model.gangs import Dialect, GangKey, PodGroup
from muster.model.gpus import takes_cards
from muster.model.nodes import Node
from muster.model.owners import OwnerObject
from muster.model.placements import PLACEMENT
from muster.model.pods import Pod
from muster.model.provisioning import ProvisioningRequest, Purpose
from muster.model.queues import Queue
from muster.model.quotas import ResourceQuota
from muster.model.topologies import HyperNode, Topology
from muster.state import events
from muster.state.admission.assumed import AccountsWithAssumed, AssumedUsages
from muster.state.admission.attempts import Attempt, Attempts
from muster.state.admission.parking import Parking
from muster.state.admission.pipeline import Pipeline
from muster.state.admission.queued_owners import QueuedOwners
from muster.state.admission.surges import Surges
from muster.state.admission.suspended import SuspendedWorkloads
from muster.state.admission.waiting_gangs import WaitingGangs
from muster.state.binding.commit import Committer
from muster.state.binding.evictions import Evictions
from muster.state.binding.late_binds import LateBinds
from muster.state.binding.moves import Moves
from muster.state.binding.plans import BindingPlans
from muster.state.binding.probes import Probes
from muster.state.binding.records import RecordReader
from muster.state.binding.repair import Repairs
from muster.state.cache.catalog import CatalogCache
from muster.state.cache.holds import HoldCache
from muster.state.cache.nodes import NodeCache
from muster.state.cache.pods import PodCache
from muster.state.effects import Effect, RecordRetry, WarnNode
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.groups import GangGroups
from muster.state.gangs.health import Health
from muster.state.gangs.members import Stage, stage_of
from muster.state.gangs.owners import OwnerIndex
from muster.state.gangs.reports import Reports
from muster.state.gangs.scheduling_groups import SchedulingGroups
from muster.state.gangs.subgroups import has_subgroups
from muster.state.gangs.victims import Occupants
from muster.state.provisioning.requests import Provisioning
from muster.state.queue.aging import Aging
from muster.state.queue.displacement import Displacement
from muster.state.queue.hints import RoomHints
from muster.state.queue.order import TenantOrder
from muster.state.queue.scheduling_queue import PERIODIC_RETRY_SECONDS, SchedulingQueue
from muster.state.quota.ledger import QuotaLedger
from muster.state.timers import Timers
from muster.state.views import Views

__all__ = ["PERIODIC_RETRY_SECONDS", "Attempt", "State"]

_CHANGES: dict[type[Entry], Change] = {
    Namespace: Change.NAMESPACE,
    Queue: Change.QUOTA,
    DisruptionBudget: Change.QUOTA,
    ResourceQuota: Change.QUOTA,
}


class State:
    def __init__(self, framework: Framework, scheduler_names: Iterable[str]) -> None:
        """Builds the rooms that follow the cluster, which a standby keeps up to date too."""
        self.framework = framework
        self._effects: list[Effect] = []
        self._emit = self._effects.append
        self._epoch: int | None = None  # None on a standby.
        self._attempt: Attempt | None = None
        self._changes = Change.NONE
        self._quota_revision = 0
        self._rules_changed = False  # The Queues, the PriorityClasses or the kinds of card.

        config = framework.coordinator.config
        self._quota = QuotaLedger(config.half_life_seconds)
        self._pods = PodCache(self._emit)
        self._nodes = NodeCache(self._quota)
        self._holds = HoldCache(self._nodes)
        self._catalog = CatalogCache(self._nodes)
        self._gangs = GangCache(self._catalog, frozenset(scheduler_names))
        self._scheduling_groups = SchedulingGroups()
        self._owners = OwnerIndex(framework, self._catalog, self._gangs)
        checks = "quota" in config.pre_filter_plugins
        self._records = RecordReader(self._catalog, self._quota, self._gangs, checks=checks)
        self._surges = Surges(self._pods, self._holds, self._quota)
        self._begin_term()

    def _begin_term(self) -> None:
        """Builds the rooms that hold a leader's decisions. Each term starts with empty ones."""
        framework, emit, catalog, quota = self.framework, self._emit, self._catalog, self._quota
        pods, nodes, holds, gangs = self._pods, self._nodes, self._holds, self._gangs
        self._timers: Timers[GangKey] = Timers()
        self._groups = groups = GangGroups(gangs, catalog)
        self._health = Health(gangs, groups)
        self._reports = Reports(gangs, emit)

        aging = Aging(quota, framework.aging_seconds)
        self._queue = queue = SchedulingQueue(
            TenantOrder(framework, quota, quota, emit), holds.reservations, aging
        )
        displacement = Displacement(holds, quota, queue.order, aging)

        owners = QueuedOwners(catalog, self._owners.chains)
        self._assumed = assumed = AssumedUsages(pods, holds, quota, gangs, owners)
        order = TenantOrder(framework, quota, AccountsWithAssumed(quota, assumed), emit)
        holdings = Holdings(quota, catalog, catalog.resource_quotas)
        self._pipeline = pipeline = Pipeline(framework, holdings, quota, assumed, order)
        evicts = not {"preempt", "reclaim"}.isdisjoint(framework.actions)
        self._suspended = SuspendedWorkloads(
            catalog,
            pods,
            quota,
            gangs,
            SchedulingQueue(order, {}),
            pipeline,
            assumed,
            owners,
            emit,
            evicts=evicts,
        )
        self._waiting = WaitingGangs(
            pods,
            holds,
            quota,
            gangs,
            groups,
            queue,
            displacement,
            pipeline,
            assumed,
            self._surges,
            emit,
            framework.max_hold_seconds,
        )
        self._attempts = Attempts(holds, quota, gangs, displacement, framework.max_hold_seconds)
        hints = RoomHints(nodes, holds, quota, displacement)
        self._parking = Parking(holds, quota, gangs, groups, queue, displacement, hints)
        self._provisioning = Provisioning(catalog, quota, gangs, emit)

        self._committer = Committer(framework, pods, nodes, holds, quota, gangs)
        self._evictions = Evictions(catalog, pods, holds, emit)
        self._plans = plans = BindingPlans(
            framework, catalog, pods, nodes, holds, gangs, queue, self._evictions, emit
        )
        self._probes = Probes(nodes, holds, quota, displacement, plans)
        self._moves = Moves(catalog, pods, holds, quota, gangs)
        self._repairs = Repairs(
            pods, nodes, holds, gangs, groups, self._health, framework.max_hold_seconds
        )
        self._late = LateBinds(pods, nodes, holds, quota, gangs, self._health, plans)
        self.views = Views(
            catalog,
            pods,
            nodes,
            holds,
            quota,
            gangs,
            self._owners,
            self._reports,
            queue,
            self._suspended,
            plans,
            self._provisioning,
        )

    @property
    def leading(self) -> bool:
        return self._epoch is not None

    @property
    def has_work(self) -> bool:
        """Whether `open_attempt` is worth calling."""
        return bool(self._queue or self._probes.due) and self._attempt is None

    @property
    def next_deadline(self) -> float | None:
        """When `settle` must be called even if no event has come."""
        earliest = min(
            self._timers.earliest,
            self._pods.next_deadline,
            self._queue.next_deadline,
            self._assumed.next_deadline,
            self._pipeline.next_tick,
            self._plans.next_deadline,
            self._probes.next_deadline,
            self._evictions.next_deadline,
            self._moves.next_deadline,
        )
        return earliest if earliest < math.inf else None

    @property
    def next_retry(self) -> float | None:
        """From when `RetryDue` is worth sending: the gang parked longest has waited a while."""
        return self._queue.next_retry if self._queue.next_retry < math.inf else None

    def apply(self, event: events.Event, now: float) -> None:
        self._enter(now)
        match event:
            case events.PodUpdated(pod):
                self._put_pod(pod.uid, pod, now)
            case events.BindSucceeded(plan_id, uid, node):
                if plan := self._plans.binding(plan_id, uid):
                    self._put_pod(uid, plan.as_bound(self._pods.by_uid[uid], node), now)
            case events.PodDeleted(uid):
                self._put_pod(uid, None, now)
            case events.BindFailed(plan_id, uid, error):
                if plan := self._plans.binding(plan_id, uid):
                    self._plans.unreserve(plan, uid, error, now)
            case events.StepFinished(plan_id, error):
                self._plans.finish_step(plan_id, error, now)
            case events.DeletionRefused(uid):
                if uid in self._pods.deleting:
                    self._plans.note_undeletable(self._pods.pass_over(uid, now), now)
            case events.SuspensionRefused(uid):
                self._evictions.give_up(uid, now)
                self._plans.note_change()
            case events.RequestFailed(purpose, error, forbidden):
                self._provisioning.note_failure(purpose, error, forbidden=forbidden)
            case events.NodeUpdated(node):
                self._put_node(node.name, node, now)
            case events.NodeDeleted(name):
                self._put_node(name, None, now)
            case events.PodGroupUpdated(group):
                self._put_pod_group(group.key, group, now)
            case events.PodGroupDeleted(key):
                self._put_pod_group(key, None, now)
            case events.EntryUpdated(entry):
                self._put_entry(type(entry), entry.key, entry, now)
            case events.EntryDeleted(kind, key):
                self._put_entry(kind, key, None, now)
            case events.RetryDue():
                self._queue.retry_longest_parked(now)
            case events.HistoryLoaded(history, at):
                self._quota.recall(history, at)
            case events.ReportsLost():
                self._reports.repeat()
            case events.LeadershipGained(epoch):
                self._change_leadership(epoch, now)
            case events.LeadershipLost():
                self._change_leadership(None, now)
            case _:
                assert_never(event)
        if self._owners.enabled:
            self._follow_owners(now)

    def settle(self, now: float) -> list[Effect]:
        """Draw the consequences of all that has happened, and hand over the effects."""
        self._enter(now)
        if self._rules_changed:
            self._apply_rules(now)
        self._late.check(now)
        if (self.next_deadline or math.inf) <= now:
            self._meet_deadlines(now)
        while True:
            self._read_again(self._gangs.take_superseded(), now)
            self._plans.advance(now)
            self._moves.advance(now)
            if self.leading:  # A standby may not have seen all the protected pods yet.
                self._read_again(self._surges.take_promoted(), now)
            if dirty := self._gangs.take_dirty():
                self._review(dirty, now)
                continue
            self._wake()
            if not self._suspended.queue:
                break
            self._suspended.admit_next()
        effects = self._effects.copy()
        self._effects.clear()
        return effects

    def open_attempt(self, now: float) -> Attempt | None:
        """Take the next gang from a settled state. Settle again if there turns out to be none."""
        self._enter(now)
        if due := self._probes.take_due():
            snapshot = self._nodes.snapshot(self._catalog)
            self._attempt = self._probes.open(due, snapshot)
        elif group := self._waiting.admit_next(now):
            keys = {gang.key for gang in group.gangs}
            occupancy = Occupants(
                self._pods, self._catalog, self._quota, self._gangs, self._groups, keys
            )
            preparing = tuple(c for plan in self._plans.preparing for c in plan.unbound.values())
            snapshot = self._nodes.snapshot(self._catalog)
            self._attempt = self._attempts.open(group, snapshot, occupancy, preparing)
            self._moves.describe(self._attempt.context)
        return self._attempt

    def close_attempt(self, outcome: Plan | Refusal, plan_id: str, now: float) -> Plan | Refusal:
        """Commit all of a plan or none of it. Returns the outcome that stands."""
        attempt, self._attempt = self._attempt, None
        assert attempt is not None
        assert self._epoch is not None
        self._enter(now)
        if attempt.probes:
            self._probes.close(attempt, outcome, now)
            return outcome
        outcome = self._committer.commit(attempt, outcome, now)
        binds = isinstance(outcome, Plan) and outcome.complete and bool(outcome.placements)
        if binds and isinstance(outcome, Plan):
            self._plans.start(attempt, outcome, plan_id, self._epoch, now)
            if outcome.victims:
                self._probes.watch(plan_id, attempt, now)
            self._moves.start(outcome.moves, now)
        if attempt.periodic:
            # A gang that only waits for terminating pods would have been woken when they left.
            victims = outcome.victims if isinstance(outcome, Plan) else ()
            early = bool(victims) and all(pod.terminating for pod in victims)
            self._emit(RecordRetry(attempt.gang, succeeded=binds and not early))
        self._wake()  # Before the gangs are parked, or what they did would wake them.
        self._parking.park(attempt, outcome, now)
        if not binds:
            for gang, admitted in attempt.gangs.items():
                self._provisioning.note_refusal(gang, admitted.demand)
        return outcome

    # A driver asks these just before a write, since the effect may be outdated by then.

    def wants_step(self, plan_id: str) -> bool:
        return plan_id in self._plans.by_id

    def wants_bind(self, plan_id: str, uid: str) -> bool:
        return self._plans.binding(plan_id, uid) is not None

    def wants_deletion(self, pod: Pod) -> bool:
        return pod.uid in self._pods.deleting

    def wants_suspension(self, job: Job) -> bool:
        return job.mark_outdated or self._evictions.is_suspending(job.uid)

    def wants_request(self, purpose: Purpose) -> bool:
        return self._provisioning.wants(purpose)

    def wants_mark(self, job: Job) -> bool:
        return self._suspended.is_admitted(job)

    def _enter(self, now: float) -> None:
        assert self._attempt is None, "the state must not change under an open plan"
        self._quota.advance(now)

    def _put_pod(self, uid: str, pod: Pod | None, now: float) -> None:
        old, hold = self._pods.get(uid), self._holds.get(uid)
        plan = self._plans.of(self._gangs.get(hold.owner)) if hold else None
        written = plan.records.get(uid) if plan else None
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
        versions = {before: (old, None), after: (old if before is after else None, pod)}
        for gang, (was, is_now) in versions.items():
            if gang and self._gangs.put_member(gang, was, is_now) and not as_planned:
                self._plans.note_gang_changed(gang, now)
        if after and pod and pod.rejected and not (old and old.rejected):
            after.exclude(pod.node, now)
        if hold and not (pod and before is after and stage_of(pod) is Stage.PENDING):
            self._plans.end_hold(hold, bound=bool(pod and pod.node), now=now)

        if running:
            self._nodes.add_pod(running, running.node)
            self._note_bound(running, old, as_planned=as_planned, now=now)
            ours = written and hold and (running.placement, running.node) == (written, hold.node)
            if old and self.leading and not ours and _has_new_record(old, running):
                self._late.add(uid)
        elif not self._holds.get(uid):
            self._nodes.remove_pod(uid)
        if old and old.node:
            self._plans.note_turn(old.node)
            if not (running or old.finished):
                self._note_room_freed(before, old, pod, now)

    def _note_pod_ending(self, old: Pod, now: float) -> None:
        self._evictions.note_pod(old, now)
        self._suspended.note_pod_ending(old)

    def _note_bound(self, pod: Pod, old: Pod | None, *, as_planned: bool, now: float) -> None:
        """Someone else may have bound a GPU pod to a card that we hold."""
        if as_planned or (old and old.node) or not any(map(takes_cards, pod.requests)):
            return
        if (row := self._nodes.row(pod.node)) and row.cards:
            self._plans.invalidate_holds_on(pod.node, now)

    def _note_room_freed(self, gang: Gang | None, old: Pod, new: Pod | None, now: float) -> None:
        self._holds.note_pod_left(old.node)
        if self._pods.is_victim(old.uid):
            self._plans.note_change()
        if gang and self.leading:
            self._repairs.note_room_freed(gang, old, new, now)

    def _put_node(self, name: str, node: Node | None, now: float) -> None:
        old, kinds_of_card = self._catalog.node(name), self._quota.costs.kinds_of_card
        if node is None:
            holds = self._holds.on(name)
            self._nodes.remove_node(name)
            self._plans.invalidate_holds_on(name, now, holds)
        elif change := self._nodes.put_node(node):
            shrunk = old and any(node.allocatable.get(k, 0) < v for k, v in old.allocatable.items())
            cards_changed = node.cards != (old.cards if old else None)
            if shrunk or cards_changed or change & (Change.NODE_LABELS | Change.NODE_TAINTS):
                self._plans.invalidate_holds_on(name, now)
            if cards_changed:
                self._warn_about(node)
            self._plans.note_change(name)
        if self._quota.costs.kinds_of_card != kinds_of_card:
            self._rules_changed = True

    def _put_pod_group(self, key: GangKey, group: PodGroup | None, now: float) -> None:
        reread = self._scheduling_groups.put_pod_group(key, group)
        self._read_again(list(filter(None, map(self._pods.get, reread))), now)
        group = None if group and group.basic else group
        old = self._gangs[key].pod_group
        if old and (group is None or group.uid != old.uid):
            self._suspended.forget(key)
        changed = self._gangs.put_pod_group(key, group)
        if key.dialect is Dialect.KUBERNETES and (old is None) != (group is None):
            self._owners.note_scheduling_group(key)
        cut = any(has_subgroups(each.spec) for each in (old, group) if each)
        if changed:
            self._suspended.note_terms_changed(key)
        for gang in changed:
            self._plans.note_gang_changed(gang, now)
            members = gang.members
            self._read_again(list((members.all if cut else members.bound).values()), now)

    def _put_entry(self, kind: type[Entry], key: str, entry: Entry | None, now: float) -> None:
        old = self._catalog.of(kind).get(key)
        if old == entry:
            return
        self._catalog.put(kind, key, entry)
        self._changes |= _CHANGES.get(kind) or self.framework.change_for(kind)
        self._plans.note_change()
        self._rules_changed |= kind in (Queue, PriorityClass, KindAccess)
        if kind is Job:
            job = self._catalog.of(Job).get(key)
            earlier = old if isinstance(old, Job) else None
            self._read_again(self._gangs.put_job(earlier, job), now)
            if (
                self._owners.enabled
                and (pods := self._owners.put_job(key, earlier, job)) is not None
            ):
                own = self._pods.of_job(job.uid) if job else ()
                self._read_again({pod.uid: pod for pod in (*own, *pods)}.values(), now)
            if job and job.queue != (earlier.queue if earlier else ""):
                self._note_job_queue(job, now)
            if self.leading:
                self._evictions.note_job(earlier, job, now)
                self._suspended.put_job(key, job)
        elif kind is ProvisioningRequest and self.leading:
            self._provisioning.note_request(key, old)
        elif kind in (Topology, HyperNode):
            self._gangs.note_topologies_changed()
        elif kind is ResourceQuota and _bounds(old) != _bounds(entry):
            self._suspended.retry_inadmissible(key.partition("/")[0])
        elif kind is OwnerObject:
            if self.leading:
                before = old if isinstance(old, OwnerObject) else None
                self._suspended.put_owner(before, self._catalog.of(OwnerObject).get(key))
            pods = self._owners.put_object(key, old, entry)
            self._follow_owners(now)
            self._read_again(pods, now)
        elif kind is KindAccess:
            self._gangs.note_topologies_changed()
            self._read_again(self._owners.pods_without_owner(), now)

    def _follow_owners(self, now: float) -> None:
        self._read_again(self._owners.take_followers(), now)
        for group in self._owners.take_outdated():
            for gang in self._gangs.put_pod_group(group.key, group):
                self._plans.note_gang_changed(gang, now)

    def _note_job_queue(self, job: Job, now: float) -> None:
        for pod in list(self._pods.of_job(job.uid)):
            if pod.uid in self._records.unconfirmed:
                self._read_again([pod], now)
            elif not pod.node and (gang := self._gangs.of_pod(pod)):
                self._plans.note_gang_changed(gang, now)

    def _read_again(self, pods: Iterable[Pod], now: float) -> None:
        """These pods have not changed, but what they mean has."""
        for pod in pods:
            self._put_pod(pod.uid, self._records.unconfirmed.get(pod.uid, pod), now)

    def _apply_rules(self, now: float) -> None:
        """Any workload may now have another queue, priority or cost."""
        self._rules_changed = False
        models = self._quota.tree.models
        self._quota.put_queues(self._catalog.of(Queue))
        if self._quota.tree.models != models:
            self._nodes.charge_all_again()
        for plan in list(self._plans.preparing):
            if cause := self._committer.why_not_now(plan):
                self._plans.abandon(plan, cause, now)
        self._records.doubt_defaults(self._pods.by_uid)
        self._read_again(list(self._records.unconfirmed.values()), now)
        self._suspended.describe_again()
        for gang in self._gangs:
            waits = gang.members.pending or gang.pod_group
            (self._gangs.activate if waits else self._gangs.touch)(gang)

    def _change_leadership(self, epoch: int | None, now: float) -> None:
        """Drop every decision. What a leader needs, it works out again from the objects."""
        self._epoch = None
        self._holds.release(self._holds.all())
        self._pods.forget_decisions()
        self._effects.clear()
        self._begin_term()
        self._read_again(self._surges.forget_decisions(), now)
        for gang in self._gangs:
            gang.forget_decisions()
            self._gangs.activate(gang)
        self._apply_rules(now)
        self._epoch = epoch
        if epoch is None:
            return
        self._late.recall(epoch, now)
        self._repairs.recall()
        self._provisioning.recall()
        for row in self._nodes.rows:
            self._warn_about(row.node)
        for job in self._catalog.of(Job).values():
            self._evictions.note_job(None, job, now)
        self._suspended.recall()
        for pod in self._pods.by_uid.values() if self._assumed.by_key else ():
            self._assumed.note_pod(pod, exists=True)

    def _meet_deadlines(self, now: float) -> None:
        for key in self._timers.take_due(now):
            self._gangs.touch(self._gangs[key])
        for pod in self._pods.take_overdue(now):
            self._quota.uncharge(pod)
        for pod in self._pods.take_newly_evictable(now):
            self._changes |= Change.POD_CHANGED
            if pod.membership:
                self._gangs.touch(self._gangs[pod.gang_key])
        for key in self._holds.reservations if self._pods.take_overstayed(now) else ():
            self._gangs.activate(self._gangs[key])
        if self._evictions.expire(now):
            self._plans.note_change()
        self._queue.wake_due(now)
        if self._pipeline.take_tick():
            self._changes |= Change.QUOTA
            self._suspended.tick()
        self._suspended.expire()

    def _wake(self) -> None:
        if self._pipeline.has_refused:
            self._assumed.recount()
        changes = self._nodes.take_changes()
        if self._changes is not Change.NONE:
            changes, self._changes = changes | self._changes, Change.NONE
        if self._quota.revision != self._quota_revision:
            self._quota_revision = self._quota.revision
            changes |= Change.POD_RELEASED
        if changes:
            self._queue.wake(changes)
            self._suspended.queue.wake(changes)
        self._probes.wake(changes, self._quota.now)

    def _review(self, gangs: list[Gang], now: float) -> None:
        if self.leading:
            # All are assessed first, since a gang's readiness depends on its siblings' phases.
            self._health.assess((gang for gang in gangs if not self._plans.of(gang)), now)
            followers = self._groups.followers_of(gangs, now)
            self._health.assess((gang for gang in followers if not self._plans.of(gang)), now)
            gangs += followers
            for gang in gangs:
                if not (gang.is_plain_pod and gang.empty):
                    self._review_gang(gang, now)
        for gang in gangs:
            if gang.empty and not self._holds.of(gang.key, HoldKind.REPLACEMENT):
                self._timers.set(gang.key)
                for room in (
                    self._waiting,
                    self._parking,
                    self._reports,
                    self._groups,
                    self._gangs,
                ):
                    room.forget(gang)

    def _review_gang(self, gang: Gang, now: float) -> None:
        review_at = self._repairs.review(gang, now)
        self._waiting.review(gang, now)
        self._parking.review(gang)
        self._assumed.note_gang(gang)
        if not gang.is_plain_pod:
            review_at = min(review_at, self._provisioning.review(gang, now))
        if not (gang.is_plain_pod or gang.is_owned) and (
            group := self._gangs.status(gang).pod_group
        ):
            self._report(gang, group, now)
            if group.needs_lock and group.deadline is not None and now < group.deadline:
                review_at = min(review_at, group.deadline)
        self._reports.on_members(gang)
        self._timers.set(gang.key, review_at)

    def _report(self, gang: Gang, group: PodGroup, now: float) -> None:
        reports, has_pods = self._reports.reports_status_of(gang, group), bool(gang.members.all)
        if gang.key == group.key:
            self._suspended.put_pod_group(group, awaits_pods=reports and not has_pods)
        suspended = None if has_pods else self._suspended.by_key.get(group.key)
        if reports and suspended is None:
            plan = self._plans.of(gang)
            cause = (plan.waiting if plan else None) or gang.wait.cause
            self._reports.on_pod_group(gang, group, cause, now, admitted=True)
        elif reports and suspended and suspended.cause:  # Its first verdict brings another review.
            self._reports.on_pod_group(gang, group, suspended.cause, now, admitted=False)

    def _warn_about(self, node: Node) -> None:
        if node.cards and node.cards.problem and self.leading:
            message = f"Muster places no GPU pods here: {node.cards.problem}."
            self._emit(WarnNode(node.name, message))


def _has_new_record(old: Pod, new: Pod) -> bool:
    rewritten = old.annotations.get(PLACEMENT) != new.annotations.get(PLACEMENT) or not old.node
    return rewritten and new.placement not in (None, old.placement)


def _bounds(quota: Entry | None) -> object:
    return (quota.hard, quota.selector) if isinstance(quota, ResourceQuota) else None
