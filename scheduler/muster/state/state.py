"""The state's entry point: events go in, effects come out, and attempts are opened and closed.

A driver applies events, calls `settle` for their effects, and runs a cycle between `open_attempt`
and `close_attempt`. It applies nothing while an attempt is open, but may have a long cycle give
way to what has come meanwhile. Time is always an argument.

This module owns no table. `wiring` builds the parts, and `handlers` tell them what concerns them.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, assert_never

from msgspec import structs

from muster.framework import Framework, Plan, Refusal
from muster.model.catalog import Job
from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.model.provisioning import Purpose
from muster.state import events
from muster.state.admission.attempts import Attempt
from muster.state.binding.plan import Unbound
from muster.state.effects import NO_PLAN, Effect, RecordRetry
from muster.state.gangs.phases import Phase
from muster.state.gangs.victims import Occupants
from muster.state.leadership import Leadership
from muster.state.queue.scheduling_queue import PERIODIC_RETRY_SECONDS
from muster.state.views import Views
from muster.state.wiring import Caches, Term

__all__ = ["PERIODIC_RETRY_SECONDS", "Attempt", "State"]


class _Interrupted(NamedTuple):
    """What a term had waited for when a new config came. It is void in any other term."""

    epoch: int | None
    phases: dict[GangKey, Phase]
    reserved_since: dict[GangKey, float]


class State:
    def __init__(self, framework: Framework, scheduler_names: Iterable[str]) -> None:
        self._scheduler_names = frozenset(scheduler_names)
        self.revision = 0  # Counts the events that may have changed anything.
        self.terms = 0  # Counts the changes of leadership. A new config makes one too.
        self._effects: list[Effect] = []
        self._emit = self._effects.append
        self._leadership = Leadership()
        self._attempt: Attempt | None = None
        self._interrupted: _Interrupted | None = None
        self._build(framework)

    @property
    def views(self) -> Views:
        return self._term.views

    @property
    def leading(self) -> bool:
        return self._leadership.leading

    @property
    def has_work(self) -> bool:
        """Whether `open_attempt` is worth calling."""
        return self._attempt is None and (bool(self._term.queue) or bool(self._term.probes.due))

    @property
    def went_out_of_turn(self) -> bool:
        """Whether the last attempt passed a gang that gave way, whose long cycle may be next."""
        return self._term.giving_way.is_passing

    @property
    def is_midway(self) -> bool:
        """Whether a bind waits for its turn on a node, or an evicted pod has yet to terminate."""
        evicts = self._caches.pods.deleting or self._term.evictions.suspends_any
        return bool(evicts) or any(plan.unsent for plan in self._term.plans.by_id.values())

    @property
    def has_seen_own_writes(self) -> bool:
        """Whether this replica leads, and the watch has shown it every bind and delete it sent."""
        if not self.leading or self._term.plans.by_id or self.is_midway:
            return False
        # A pod that only the reply to its Binding has shown bound has no version.
        return all(pod.resource_version for pod in self._caches.pods.by_uid.values())

    @property
    def next_deadline(self) -> float | None:
        """When `settle` must be called even if no event has come."""
        earliest = self._term.deadlines.earliest
        return earliest if earliest < math.inf else None

    @property
    def next_retry(self) -> float | None:
        """From when `RetryDue` is worth sending: the gang parked longest has waited a while."""
        return self._term.queue.next_retry if self._term.queue.next_retry < math.inf else None

    def objects(self) -> list[events.Event]:
        """What a copy of the cluster is made from. It stays good after later events."""
        return [events.ArrivalsLoaded(self.views.arrivals()), *self._caches.objects()]

    def apply(self, event: events.Event, now: float) -> None:
        self._enter(now)
        self.revision += type(event) is not events.RetryDue
        caches, term = self._caches, self._term
        match event:
            case events.PodUpdated(pod) if pod.unscheduled:
                old = caches.pods.get(pod.uid)
                term.pod_handler.put(pod.uid, pod, now)
                self.revision -= _is_reworded(old, caches.pods.get(pod.uid))
            case events.PodUpdated(pod):
                term.pod_handler.put(pod.uid, pod, now)
            case events.BindSucceeded(plan_id, uid, node):
                if plan := term.plans.binding(plan_id, uid):
                    term.pod_handler.put(uid, plan.as_bound(caches.pods.by_uid[uid], node), now)
            case events.PodDeleted(uid):
                term.pod_handler.put(uid, None, now)
            case events.BindFailed(plan_id, uid, error):
                if plan := term.plans.binding(plan_id, uid):
                    term.plans.unreserve(plan, uid, error, now)
            case events.StepFinished(plan_id, error):
                term.plans.finish_step(plan_id, error, now)
            case events.DeletionRefused(uid):
                if uid in caches.pods.deleting:
                    term.plans.note_undeletable(caches.pods.pass_over(uid, now), now)
            case events.SuspensionRefused(uid):
                term.evictions.give_up(uid, now)
                term.plans.note_change()
            case events.RequestFailed(purpose, error, forbidden):
                term.provisioning.note_failure(purpose, error, forbidden=forbidden)
            case events.NodeUpdated(node):
                term.node_handler.put(node.name, node, now)
            case events.NodeDeleted(name):
                term.node_handler.put(name, None, now)
            case events.PodGroupUpdated(group):
                term.pod_group_handler.put(group.key, group, now)
            case events.PodGroupDeleted(key):
                term.pod_group_handler.put(key, None, now)
            case events.EntryUpdated(entry):
                term.entry_handler.put(type(entry), entry.key, entry, now)
            case events.EntryDeleted(kind, key):
                term.entry_handler.put(kind, key, None, now)
            case events.RetryDue():
                term.queue.retry_longest_parked(now)
            case events.HistoryLoaded(history, at):
                caches.quota.recall(history, at)
            case events.UsageLoaded(usage):
                caches.quota.meter.recall(usage)
                term.rules.note_meter_changed()
            case events.ArrivalsLoaded(arrivals):
                caches.gangs.earlier_arrivals = arrivals
            case events.UsageCompacted(old, new):
                caches.quota.meter.replace_closed(old, new)
            case events.ReportsLost():
                term.reports.repeat()
            case events.LeadershipGained(epoch):
                self._change_leadership(epoch, now)
            case events.LeadershipLost(reloading):
                self._interrupted = self._waits(now) if reloading else None
                self._change_leadership(None, now)
            case events.ConfigChanged(framework):
                self._start_over(framework, now)
                return
            case _:
                assert_never(event)
        if caches.owners.enabled:
            term.entry_handler.follow_owners(now)

    def settle(self, now: float) -> list[Effect]:
        """Draw the consequences of all that has happened, and hand over the effects."""
        self._enter(now)
        caches, term = self._caches, self._term
        if caches.amendments.active:
            term.amendment_handler.follow(now)
        if term.rules.changed or (
            term.budgets.next_deadline <= now and term.budgets.has_changed(now)
        ):
            term.rules.apply(now)
        term.late.check(now)
        if (term.deadlines.earliest or math.inf) <= now:
            term.deadlines.meet(now)
        while True:
            if caches.amendments.active:
                term.amendment_handler.follow(now)
            if superseded := caches.gangs.take_superseded():
                term.pod_handler.read_again(superseded, now)
            term.plans.advance(now)
            term.moves.advance(now)
            # A standby may not have seen all the protected pods yet.
            if self._leadership.leading and (promoted := caches.surges.take_promoted()):
                term.pod_handler.read_again(promoted, now)
            if dirty := caches.gangs.take_dirty():
                term.gang_review.review(dirty, now)
                continue
            term.wake_ups.wake()
            if not term.suspended.has_turn(term.queue):
                break
            term.suspended.admit_next()
        effects = self._effects.copy()
        self._effects.clear()
        return effects

    def open_attempt(self, now: float) -> Attempt | None:
        """Take the next gang from a settled state. Settle again if there turns out to be none."""
        self._enter(now)
        caches, term = self._caches, self._term
        if due := term.probes.take_due():
            snapshot = caches.nodes.snapshot(caches.catalog)
            self._attempt = term.probes.open(due, snapshot)
        elif group := term.waiting.admit_next(now, term.giving_way.take_passer()):
            keys = {gang.key for gang in group.gangs}
            first = group.popped.workload
            spared = partial(term.fronts.spared_from, first.tenant.queue, first.rank.created)
            occupancy = Occupants(
                caches.pods,
                caches.catalog,
                caches.quota,
                caches.gangs,
                term.groups,
                term.floors,
                keys,
                spared,
            )
            snapshot = caches.nodes.snapshot(caches.catalog)
            preparing = Unbound(term.plans.preparing)
            self._attempt = term.attempts.open(group, snapshot, occupancy, preparing)
            term.moves.describe(self._attempt.context)
        return self._attempt

    def should_give_way(self, waiting: Iterable[events.Event], now: float) -> bool:
        """Ask when a cycle yields, with the events that have come since the last time."""
        assert self._attempt is not None
        arrivals = (each.pod for each in waiting if isinstance(each, events.PodUpdated))
        return self._term.giving_way.is_due(self._attempt, arrivals, now)

    def withdraw_attempt(self, outcome: Plan | Refusal | None, now: float) -> bool:
        """End an attempt that gave way, and so has no outcome, or whose plan is out of turn.

        Returns False for any other, which is then closed. Only a driver that gives way needs this.
        """
        assert self._attempt is not None
        if outcome is None:
            self._term.giving_way.give_way(self._attempt, now)
        elif not self._term.giving_way.turn_back(self._attempt, outcome):
            return False
        self._attempt = None
        return True

    def close_attempt(self, outcome: Plan | Refusal, plan_id: str, now: float) -> Plan | Refusal:
        """Commit all of a plan or none of it. Returns the outcome that stands."""
        attempt, self._attempt = self._attempt, None
        assert attempt is not None
        assert self._leadership.epoch is not None
        self._enter(now)
        term = self._term
        if attempt.probes:
            term.probes.close(attempt, outcome, now)
            return outcome
        outcome = term.committer.commit(attempt, outcome, now)
        binds = isinstance(outcome, Plan) and outcome.complete and bool(outcome.placements)
        if binds and isinstance(outcome, Plan):
            term.plans.start(attempt, outcome, plan_id, self._leadership.epoch, now)
            if outcome.victims:
                term.probes.watch(plan_id, attempt, now)
                term.moves.start(outcome.moves, now)
        if attempt.periodic:
            # A gang that only waits for terminating pods would have been woken when they left.
            victims = outcome.victims if isinstance(outcome, Plan) else ()
            early = bool(victims) and all(pod.terminating for pod in victims)
            self._emit(RecordRetry(attempt.gang, succeeded=binds and not early))
        term.wake_ups.wake()  # Before the gangs are parked, or what they did would wake them.
        term.parking.park(attempt, outcome, now, self.framework.stopwatch.work)
        term.giving_way.note_closed(attempt)
        if not binds:
            for gang, admitted in attempt.gangs.items():
                term.provisioning.note_refusal(gang, admitted.demand)
        return outcome

    # A driver asks these just before a write, since the effect may be outdated by then.

    def wants_step(self, plan_id: str) -> bool:
        return plan_id in self._term.plans.by_id or (plan_id == NO_PLAN and self.leading)

    def wants_bind(self, plan_id: str, uid: str) -> bool:
        return self._term.plans.binding(plan_id, uid) is not None

    def wants_deletion(self, pod: Pod) -> bool:
        return pod.uid in self._caches.pods.deleting

    def wants_suspension(self, job: Job) -> bool:
        return job.mark_outdated or self._term.evictions.is_suspending(job.uid)

    def wants_request(self, purpose: Purpose) -> bool:
        return self._term.provisioning.wants(purpose)

    def wants_mark(self, job: Job) -> bool:
        return self._term.suspended.is_admitted(job)

    def _enter(self, now: float) -> None:
        assert self._attempt is None, "the state must not change under an open plan"
        self._caches.quota.advance(now)

    def _build(self, framework: Framework) -> None:
        self.framework = framework
        self._caches = Caches(framework, self._scheduler_names, self._emit)
        self._term = Term(framework, self._caches, self._leadership, self._emit)

    def _waits(self, now: float) -> _Interrupted:
        gangs, reservations = self._caches.gangs, self._caches.holds.reservations
        return _Interrupted(
            self._leadership.epoch,
            {gang.key: gang.phase for gang in gangs},
            {key: min(each.since, now) for key, each in reservations.items()},
        )

    def _start_over(self, framework: Framework, now: float) -> None:
        """Any part may hold what a plugin made of an object, so none is kept."""
        history, counted = self._caches.quota.history(), self._caches.quota.meter.counted
        self.terms += 1
        self._leadership.change(None)
        self._effects.clear()
        self._build(framework)
        self._caches.quota.advance(now)
        self._caches.quota.recall(history, now)
        self._caches.quota.meter.counted.update(counted)

    def _change_leadership(self, epoch: int | None, now: float) -> None:
        """Drop every decision. What a leader needs, it works out again from the objects."""
        caches = self._caches
        self.terms += 1
        self._leadership.change(None)
        caches.holds.release(caches.holds.all())
        caches.pods.forget_decisions()
        self._effects.clear()
        term = self._term = Term(self.framework, caches, self._leadership, self._emit)
        term.pod_handler.read_again(caches.surges.forget_decisions(), now)
        phases = {}
        if epoch is not None and (earlier := self._interrupted):
            self._interrupted = None
            if earlier.epoch == epoch:
                phases = earlier.phases
                term.queue.owe_turns(earlier.reserved_since)
        for gang in caches.gangs:
            gang.forget_decisions()
            if gang.key in phases:
                gang.resume(phases[gang.key])
            caches.gangs.activate(gang)
        term.rules.apply(now)
        self._leadership.change(epoch)
        caches.quota.meter.change_leadership(leading=epoch is not None)
        term.rules.note_meter_changed()
        if epoch is None:
            return
        term.late.recall(epoch, now)
        term.repairs.recall()
        term.provisioning.recall()
        term.node_handler.recall()
        for job in caches.catalog.of(Job).values():
            term.evictions.note_job(None, job, now)
        term.suspended.recall()
        for pod in caches.pods.by_uid.values() if term.assumed.by_key else ():
            term.assumed.note_pod(pod, exists=True)


def _is_reworded(old: Pod | None, new: Pod | None) -> bool:
    """Whether only the message of a waiting pod's condition has changed, as by our own write."""
    if not (old and new and old.unscheduled and new.unscheduled):
        return False
    same = structs.replace(old, resource_version=new.resource_version, unscheduled=new.unscheduled)
    return old.unscheduled[0] == new.unscheduled[0] and same == new
