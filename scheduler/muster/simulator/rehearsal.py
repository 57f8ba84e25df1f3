"""Plays a copy of a live cluster forward from now, as a leader that has just taken over would."""

import math
from collections.abc import Callable

from msgspec import Struct, structs

from muster.framework import Framework, Plan, Refusal, SchedulingContext
from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.simulator.cluster_copy import ClusterCopy, Goal
from muster.simulator.controllers.manager import Controllers, OwnerKey, is_owner_spec
from muster.simulator.simulation import Fate, Simulation, simulated_runtime
from muster.state import events

# Longer than a gang's longest pause between two attempts.
_RETRY_SECONDS = 15.0


class OutOfTimeError(Exception):
    """The caller will wait no longer."""


class Eviction(Struct, frozen=True, order=True):
    namespace: str
    name: str
    node: str
    queue: str


class Rehearsal(Simulation):
    _lull_step = 0.125  # Someone waits for the answer, and a window or a period may be weeks away.

    def __init__(self, copy: ClusterCopy, *, timed: bool) -> None:
        """If `timed`, pods end as declared and take their grace periods to leave.

        If not, none ends, and those that are told to leave do so at once.
        """
        super().__init__(Framework(copy.config), copy.scheduler_names)
        self._copy, self._timed = copy, timed
        self._awaited = 0.0 if timed else math.inf
        self._start = self._now = self._last_event = copy.now
        self._pods = {pod.uid: pod for pod in copy.pods}
        self._evictions: dict[str, tuple[Eviction, set[GangKey]]] = {}  # By the victim's UID.
        self._bound: list[Pod] = []  # Here, and in this order.
        self._controllers = Controllers(copy.objects)
        for event in sorted(copy.objects, key=_created):
            self._enter(event)
        for pod in copy.deleted:
            for event in self._end_claims(pod):
                self.state.apply(event, copy.now)
        self.state.apply(events.LeadershipGained(epoch=0), copy.now)
        self._work()
        if timed:  # Or a long step towards a later end would pass over the renewal.
            self._schedule_renewals()

    @property
    def elapsed(self) -> float:
        return self._now - self._start

    @property
    def cut_short(self) -> bool:
        return False  # The caller's timeout ends it.

    @property
    def depends_on_time(self) -> bool:
        """Whether pods leave or a retry is near. If not, it is as an untimed one would end."""
        is_due = (self.state.next_deadline or math.inf) <= self._now + _RETRY_SECONDS
        return is_due or bool(self._terminating)

    def pods_of(self, owner: OwnerKey) -> list[Pod]:
        return self._controllers.by_owner[owner].pods

    def has_more(self, owner: OwnerKey) -> bool:
        return self._controllers.by_owner[owner].has_more

    def fate(self, pod: Pod) -> Fate:
        return self._fates[pod.uid]

    def has_met(self, goal: Goal) -> bool:
        if not goal.uids:
            return goal.unit not in self.state.views.suspended
        return any(self._fates[uid].node and not self._fates[uid].reason for uid in goal.uids)

    def bound_up_to(self, goal: Goal) -> list[Pod]:
        """The pods that have been bound here, up to the last of the goal's."""
        own = (at for at, pod in enumerate(self._bound, 1) if pod.uid in goal.uids)
        return self._bound[: max(own, default=0)]

    def evicted_for(self, uids: frozenset[str]) -> list[Eviction]:
        return sorted(self._evictions[uid][0] for uid in self.victims_of(uids))

    def victims_of(self, uids: frozenset[str]) -> list[str]:
        gangs = {self.state.views.pods.get(uid, self._pods[uid]).gang_key for uid in uids}
        return [uid for uid, (_, whom) in self._evictions.items() if whom & gangs]

    def play_until(self, done: Callable[[], bool]) -> bool:
        """False if all that is known to come has come, and it is still not so."""
        while not done():
            if self._timed:
                self._await_budgets()
            moment = self._next_moment()
            if not self._agenda and moment > self._last_event + _RETRY_SECONDS:
                return False
            self._now = moment
            self._work()
        return True

    def _enter(self, event: events.Event) -> None:
        if not isinstance(event, events.PodUpdated):
            if not is_owner_spec(event):
                self.state.apply(event, self._now)
            return
        pod = event.pod
        self._fates[pod.uid] = Fate(pod.namespace, pod.name, pod.node or None)
        if self._controllers.holds(pod):
            return
        # Kubelets are taken to admit what is bound, as they do whatever is bound later.
        pod = structs.replace(pod, started=bool(pod.node))
        self._tell(events.PodUpdated(pod))
        if pod.node and pod.deleted_at is not None and not pod.finished:
            self._terminating[pod.uid] = pod.deleted_at - pod.grace_seconds
            self._leave(pod, pod.deleted_at)
        elif pod.node and not pod.finished:
            self._plan_end(pod, pod.started_at or pod.created)

    def _run_cycle(self, context: SchedulingContext) -> Plan | Refusal:
        """Reviews of reservations would be most of the cycles, so they thin out as time passes."""
        outcome = super()._run_cycle(context)
        if not (isinstance(outcome, Plan) and outcome.reservation and outcome.rest):
            return outcome
        reservation, rest = outcome.reservation, outcome.rest
        may_stall = reservation.start is None and reservation.idle
        has_windows = context.snapshot.table.window_starts
        if may_stall or has_windows or rest.retry_at != reservation.review_at:
            return outcome
        pause = min(self.elapsed * self._lull_step, context.max_hold_seconds * 0.9)
        at = max(reservation.review_at, min(self._now + pause, reservation.start or math.inf))
        return structs.replace(
            outcome,
            reservation=structs.replace(reservation, review_at=at),
            rest=structs.replace(rest, retry_at=at),
        )

    def _run(self, pod: Pod) -> None:
        self._bound.append(pod)
        super()._run(pod)

    def _plan_end(self, pod: Pod, started: float) -> None:
        if not self._timed:
            return
        known = self.state.views.pods.get(pod.uid, pod)
        ends = (
            (pod.placement.until if pod.placement else known.ends) or math.inf,
            started + (pod.settings.max_runtime or math.inf),
            started + (pod.deadline_seconds or math.inf),
            started + (simulated_runtime(pod) or math.inf),
        )
        # The end of a pod that has overrun its declared run time is unknown.
        if (end := min(each for each in (*ends, math.inf) if each > self._now)) < math.inf:
            self._schedule(end, events.PodUpdated(structs.replace(pod, phase="Succeeded")))

    def _delete(self, pod: Pod, reason: str, grace_seconds: float | None = None) -> None:
        for plan in self.state.views.plans.values():
            if pod.uid in plan.victims:
                eviction = Eviction(pod.namespace, pod.name, pod.node, pod.queue)
                self._evictions[pod.uid] = eviction, {gang.key for gang in plan.gangs}
        super()._delete(pod, reason, grace_seconds)

    def _exit_seconds(self, pod: Pod) -> float:
        return pod.grace_seconds

    def _leave(self, pod: Pod, when: float) -> None:
        super()._leave(pod, when if self._timed else self._now)

    def _step(self) -> bool:
        if self._copy.seconds_left() <= 0:
            raise OutOfTimeError
        return super()._step()


def _created(event: events.Event) -> float:
    """Pods come last, and in the order in which the scheduler met them."""
    return event.pod.created if isinstance(event, events.PodUpdated) else -math.inf
