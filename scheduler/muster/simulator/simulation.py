"""Drives the core on a virtual clock, and plays the API server and the kubelets for it."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from msgspec import Struct, structs

from muster.cycle.run import run_to_end
from muster.framework import Framework, Plan, Refusal, SchedulingContext
from muster.kube.dialects.settings import SIMULATED_RUNTIME, invalid, positive_seconds
from muster.kube.wire.job_patches import mark_patch
from muster.model.catalog import BATCH_JOB, Job
from muster.model.errors import InputError
from muster.model.owners import OwnerObject
from muster.model.placements import CARDS, PLACEMENT, Placement
from muster.model.pods import Pod
from muster.model.queues import GPU_PARTS
from muster.model.resources import GPU
from muster.simulator.controllers.base import Apply, Delete, Wake
from muster.simulator.controllers.manager import Controllers, OwnerKey, is_owner_spec
from muster.simulator.controllers.operated import OperatedSpec
from muster.simulator.steps import SimulatedSteps, settled_again, settled_at_start
from muster.state import effects, events
from muster.state.state import PERIODIC_RETRY_SECONDS, State
from muster.state.views import key_of_job

# Once nothing more arrives or ends, wait times may still free room. Retries go on for ever, though.
_QUIET_SECONDS = 3 * 3600
# A Job may ask for two thousand million completions, and a replaced pod may be evicted again.
MOST_LATER_PODS = 100_000

_runtime_seconds = lru_cache(maxsize=1024)(positive_seconds)  # A gang's members state the same.


class Fate(Struct, rename="camel"):
    """What became of one pod."""

    namespace: str
    name: str
    node: str | None = None
    gpu: str | None = None
    bound_at_seconds: float | None = None
    reason: str | None = None
    devices: list[str] = []


class Simulation:
    _lull_step = 0.01  # As a share of the lull so far.

    def __init__(self, framework: Framework, scheduler_names: Iterable[str]) -> None:
        self.state = State(framework, scheduler_names)
        self.cycles = 0
        self.lost_gpu_hours: dict[str, float] = {}  # By the UID of each pod that was stopped.
        self._start = self._now = self._last_event = 0.0
        self._awaited = 0.0  # The latest end of a maintenance window that is on the agenda.
        self._agenda: list[tuple[float, int, events.Event | OwnerKey]] = []
        self._order = itertools.count()
        self._steps = SimulatedSteps(framework, self.state.views.catalog)
        self._controllers = Controllers()
        self._pods: dict[str, Pod] = {}  # As they first were.
        self._later_pods = 0
        self._has_awaited_budgets = False
        self._terminating: dict[str, float] = {}  # Since when, by UID.
        self._gone: set[str] = set()
        self._fates: dict[str, Fate] = {}

    @property
    def seconds(self) -> float:
        return self._last_event - self._start

    @property
    def cut_short(self) -> bool:
        return self._later_pods >= MOST_LATER_PODS

    def run(self, objects: list[events.Event]) -> list[Fate]:
        pods = [event.pod for event in objects if isinstance(event, events.PodUpdated)]
        times = [each.created for each in events.entries_in(objects, OperatedSpec) if each.runs]
        self._start = self._now = min((*times, *(pod.created for pod in pods)), default=0.0)
        self._controllers = Controllers(objects)
        # What a plugin watches comes first, as a claim template must come before its pods.
        watched = {kind.entry for kind in self.state.framework.kinds}
        ordered = sorted(objects, key=lambda event: _entry_type(event) not in watched)
        for event in (*ordered, *settled_at_start(self.state.framework, objects)):
            self._introduce(event)
        self._schedule(self._start, events.LeadershipGained(epoch=0))
        while True:
            self._work()
            if not self._agenda and self._now == self._last_event:
                self._retry_parked()
            if self.cut_short:
                break
            self._await_budgets()
            self._now = self._next_moment()
            if not self._agenda and self._now > self._last_event + _QUIET_SECONDS:
                break
        for uid, fate in self._fates.items():
            if not (fate.node or fate.reason):
                fate.reason = ": ".join(self.why_unbound(self._pods[uid]))
            job = self._controllers.job(self._pods[uid].job_key)
            if job and job.failure and fate.reason and not fate.reason.startswith("JobFailed"):
                fate.reason += f" Its Job failed with {job.failure}."
        return list(self._fates.values())

    def _retry_parked(self) -> None:
        """The periodic retry, once at the end, so that every reason is up to date."""
        while (self.state.next_retry or math.inf) < self._now + PERIODIC_RETRY_SECONDS:
            self.state.apply(events.RetryDue(), self._now)
            self._work()

    def _await_budgets(self) -> None:
        """Work that waits when all else is over gets to see the next period, but only that."""
        if not (self._agenda or self._has_awaited_budgets):
            self._has_awaited_budgets = self._schedule_renewals()

    def _schedule_renewals(self) -> bool:
        """Stop at the end of each period that work waits for. Returns whether there is any."""
        spent = self.state.views.accounts.spent
        queues = {each.queue for each in self.state.views.waiters()} if spent else ()
        ends = {spent[queue][0].until for queue in queues if queue in spent}
        for end in ends:
            self._schedule(end, events.RetryDue())
        return bool(ends)

    def _next_moment(self) -> float:
        end = self.state.views.next_window_end
        if self._awaited < end < math.inf and self.state.next_retry is not None:
            self._awaited = end  # Work waits, so the run must last until then.
            self._schedule(end, events.RetryDue())
        # A cluster's pods can be years apart, so in a long lull the steps between retries grow.
        lull = max(self._now - self._last_event - _QUIET_SECONDS, 0.0)
        deadline = max(self.state.next_deadline or math.inf, self._now + lull * self._lull_step)
        return min(deadline, self._agenda[0][0] if self._agenda else math.inf)

    def _introduce(self, event: events.Event) -> None:
        match event:
            case events.PodUpdated(pod):
                # A pod that has a node is a fact, which older pending pods must not undo.
                self._add_pod(pod, self._start if pod.node else pod.created)
            case _ if is_owner_spec(event):
                pass
            case events.EntryUpdated(Job() as job):
                controller = self._controllers.job(job.key)
                has_run = controller and any(pod.node for pod in controller.pods)
                self._schedule(self._start if has_run else max(job.created, self._start), event)
            case events.EntryUpdated(OwnerObject(suspended=True) as owner):
                self._schedule(max(owner.created, self._start), event)
            case events.PodGroupUpdated(group):
                self._schedule(max(group.created, self._start), event)
            case _:
                self._schedule(self._start, event)

    def _add_pod(self, pod: Pod, when: float) -> None:
        self._pods[pod.uid] = pod
        cards = ",".join(pod.cards) or None
        self._fates[pod.uid] = Fate(pod.namespace, pod.name, pod.node or None, cards)
        if not self._controllers.holds(pod):
            pod = structs.replace(pod, started=bool(pod.node))
            self._schedule(when, events.PodUpdated(_checked(pod)))
            if pod.node and not pod.finished:
                self._plan_end(pod, pod.created)

    def _work(self) -> None:
        """Do all that can be done without time passing."""
        while self._step():
            pass

    def _step(self) -> bool:
        state = self.state
        self._catch_up()
        if pending := state.settle(self._now):
            for effect in pending:
                self._perform(effect)
        elif not state.has_work:
            return False
        elif attempt := state.open_attempt(self._now):
            self.cycles += not attempt.periodic
            outcome = self._run_cycle(attempt.context)
            state.close_attempt(outcome, f"{next(self._order):032x}", self._now)
        return True

    def _run_cycle(self, context: SchedulingContext) -> Plan | Refusal:
        return run_to_end(self.state.framework, context)

    def _catch_up(self) -> None:
        """Apply the events that are due, and all that controllers do about them."""
        agenda = self._agenda
        while True:
            while agenda and (agenda[0][0] <= self._now or self._is_void(agenda[0][2])):
                if not self._is_void(event := heapq.heappop(agenda)[2]):
                    self._last_event = self._now
                    self._apply(event)
            if self.cut_short or not self._sync_controllers():
                return

    def _is_void(self, event: events.Event | OwnerKey) -> bool:
        """Whether it was planned for a pod that has gone since."""
        match event:
            case events.PodUpdated(Pod(uid=uid)) | events.PodDeleted(uid):
                return uid in self._gone
        return False

    def _apply(self, event: events.Event | OwnerKey) -> None:
        if isinstance(event, tuple):
            self._controllers.touch(event)
            return
        match event:
            case events.PodUpdated(pod) if pod.finished and pod.uid in self._terminating:
                event = events.PodDeleted(pod.uid)  # Its run has ended within its grace period.
        if isinstance(event, events.PodDeleted):
            self._gone.add(event.uid)
        self._tell(event)
        self._controllers.observe(event, self._now)

    def _tell(self, event: events.Event) -> None:
        """Applies an event to the state, with all that the claim controller does about it."""
        before: list[events.Event] = []
        after: list[events.Event] = []
        match event:
            case events.PodUpdated(pod) if pod.shape.device_claims and pod.finished:
                after = self._end_claims(pod)
            case events.PodUpdated(pod) if pod.shape.device_claims:
                pod, before = self._steps.follow_claims(pod)
                event = events.PodUpdated(pod)
                if pod.node:
                    self._fates[pod.uid].devices = self._steps.devices_of(pod)
            case events.PodDeleted(uid) if uid in self.state.views.pods:
                after = self._end_claims(self.state.views.pods[uid])
        for each in (*before, event, *after):
            self.state.apply(each, self._now)

    def _end_claims(self, pod: Pod) -> list[events.Event]:
        if not pod.shape.device_claims:
            return []
        return self._steps.follow_claims(structs.replace(pod, phase="Failed"))[1]

    def _sync_controllers(self) -> bool:
        catalog, acted, made = self.state.views.catalog, False, False
        for owner, action in self._controllers.sync(self._now):
            acted = True
            match action:
                case Wake(at):
                    self._schedule(at, owner)
                case Apply(event, not_before) if not_before > self._now:
                    self._schedule(not_before, event)
                case Apply(event):
                    self._apply(event)
                case Delete(uid, reason):
                    self._delete(self.state.views.pods.get(uid, self._pods[uid]), reason)
                case events.PodUpdated(pod):
                    self._later_pods += pod.uid not in self._pods
                    self._add_pod(pod, self._now)
                case events.EntryUpdated(Job()):
                    self.state.apply(action, self._now)
                case events.EntryUpdated(entry) if entry.key in catalog.of(type(entry)):
                    pass  # A StatefulSet's claim outlives its pod.
                case _:
                    made = True
                    self.state.apply(action, self._now)
        for event in settled_again(self.state.framework, self.state.views) if made else ():
            self.state.apply(event, self._now)
        return acted

    def _perform(self, effect: effects.Effect) -> None:
        match effect:
            case effects.BindPod(_, pod, node, annotations):
                fate = self._fates[pod.uid]
                fate.node, fate.bound_at_seconds = node, self._now - self._start
                fate.gpu = annotations.get(CARDS)
                placement = Placement.parse(annotations[PLACEMENT])
                running = structs.replace(
                    pod,
                    node=node,
                    phase="Running",
                    started=True,
                    started_at=self._now,
                    placement=placement,
                )
                self._run(running)
            case effects.MarkJob(job) if job.kind is not BATCH_JOB:
                self._controllers.patch(job.uid, mark_patch(job, self._now))
            case effects.MarkJob(job):
                if (controller := self._controllers.job(job.key)) and controller.waits:
                    controller.resume(self._now)
                    self._schedule(self._now, ("Job", job.key))
            case effects.SuspendJob(job, pods, message) if pods:
                why = f"{effect.reason}: {message}"
                if (controller := self._controllers.job(job.key)) and controller.suspend(why):
                    self._schedule(self._now, ("Job", job.key))
                else:
                    self.state.apply(events.SuspensionRefused(job.uid), self._now)
            case effects.DeletePod(pod, message, grace_seconds=grace_seconds):
                self._delete(pod, f"{effect.reason}: {message}", grace_seconds)
            case effects.ShortenGracePeriod(pod, seconds) if pod.uid in self._terminating:
                self._leave(pod, self._terminating[pod.uid] + seconds)
        for event in self._steps.results(effect):
            self.state.apply(event, self._now)

    def _run(self, pod: Pod) -> None:
        self._schedule(self._now, events.PodUpdated(pod))
        self._plan_end(pod, self._now)

    def _delete(self, pod: Pod, reason: str, grace_seconds: float | None = None) -> None:
        if pod.uid in self._terminating:
            return
        self._terminating[pod.uid] = self._now
        self._fates[pod.uid].reason = reason
        if pod.node and (charge := self.state.views.accounts.charges(pod.queue).get(pod.uid)):
            hours = max(self._now - (pod.started_at or pod.created), 0.0) / 3600
            self.lost_gpu_hours[pod.uid] = hours * charge.cost.get(GPU, 0) / GPU_PARTS
        seconds = min(self._exit_seconds(pod), grace_seconds or math.inf) if pod.node else 0
        self._leave(pod, self._now + seconds)

    def _exit_seconds(self, pod: Pod) -> float:
        """Only a pod that asks for time to exit is taken to need it."""
        return pod.stated_grace_seconds or 0

    def _leave(self, pod: Pod, when: float) -> None:
        if when > self._now:
            terminating = structs.replace(pod, terminating=True, deleted_at=when)
            self._schedule(self._now, events.PodUpdated(terminating))
        self._schedule(max(when, self._now), events.PodDeleted(pod.uid))

    def _plan_end(self, pod: Pod, started: float) -> None:
        if runtime := simulated_runtime(pod):
            ended = structs.replace(pod, phase="Succeeded")
            self._schedule(started + runtime, events.PodUpdated(ended))

    def _schedule(self, when: float, event: events.Event | OwnerKey) -> None:
        heapq.heappush(self._agenda, (when, next(self._order), event))

    def unresumed(self) -> Iterator[str]:
        """Why each simulated owner is still suspended. Unlike a Job, it has no pods to say so."""
        for each in self.state.views.suspended.values():
            if isinstance(job := each.source, Job) and job.kind is not BATCH_JOB and each.cause:
                kind, key = job.kind.name, f"{job.namespace}/{job.name}"
                if (kind, key) in self._controllers.by_owner:
                    yield f"{kind} {key} stays suspended, and so has no pods. {each.cause.message}"

    def why_unbound(self, pod: Pod) -> tuple[str, str]:
        """A reason and a message."""
        if self._controllers.holds(pod):
            suspended = self.state.views.suspended.get(key_of_job(pod.job_key))
            if suspended and suspended.cause:
                return suspended.cause.reason, f"Its Job is suspended. {suspended.cause.message}"
        if waiting := self.state.views.waiting(pod.uid):
            return waiting[1].reason, waiting[1].message
        if pod.scheduler_name not in self.state.views.scheduler_names:
            return "OtherScheduler", f"Its schedulerName is {pod.scheduler_name}."
        if pod.gated:
            return "SchedulingGated", "It has scheduling gates."
        return "Ended", "It was deleted, or ended, before it had a node."


def _entry_type(event: events.Event) -> type | None:
    return type(event.entry) if isinstance(event, events.EntryUpdated) else None


def simulated_runtime(pod: Pod) -> float | None:
    if (text := pod.annotations.get(SIMULATED_RUNTIME)) and not pod.problem:
        with suppress(InputError):
            return _runtime_seconds(text)
    return None


def _checked(pod: Pod) -> Pod:
    try:
        _runtime_seconds(pod.annotations.get(SIMULATED_RUNTIME, "1s"))
    except InputError as error:
        return structs.replace(pod, problem=invalid(SIMULATED_RUNTIME, error))
    return pod
