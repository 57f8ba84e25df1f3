"""Drives the core on a virtual clock, and plays the API server and the kubelets for it."""

import heapq
import itertools
import math
from collections.abc import Iterable

from msgspec import Struct, structs

from muster.cycle.run import run_to_end
from muster.framework import Framework
from muster.kube.dialects.settings import SIMULATED_RUNTIME, invalid, positive_seconds
from muster.model.catalog import Job
from muster.model.errors import InputError
from muster.model.placements import CARDS, PLACEMENT, Placement
from muster.model.pods import Pod
from muster.model.steps import LockPodGroup
from muster.simulator.jobs import JobController
from muster.simulator.steps import SimulatedSteps, settled_at_start
from muster.state import effects, events
from muster.state.state import PERIODIC_RETRY_SECONDS, State
from muster.state.views import key_of_job

# Once nothing more arrives or ends, wait times may still free room. Retries go on for ever, though.
_QUIET_SECONDS = 3 * 3600


class Fate(Struct, rename="camel"):
    """What became of one pod."""

    namespace: str
    name: str
    node: str | None = None
    gpu: str | None = None
    bound_at_seconds: float | None = None
    reason: str | None = None


class Simulation:
    def __init__(self, framework: Framework, scheduler_names: Iterable[str]) -> None:
        self.state = State(framework, scheduler_names)
        self.cycles = 0
        self._start = self._now = self._last_event = 0.0
        self._agenda: list[tuple[float, int, events.Event]] = []
        self._order = itertools.count()
        self._steps = SimulatedSteps(framework, self.state.views.catalog)
        self._jobs = JobController()
        self._fates: dict[str, Fate] = {}

    @property
    def seconds(self) -> float:
        return self._last_event - self._start

    def run(self, objects: list[events.Event]) -> list[Fate]:
        pods = [event.pod for event in objects if isinstance(event, events.PodUpdated)]
        self._start = self._now = min((pod.created for pod in pods), default=0.0)
        self._jobs.hold(objects)
        for event in (*objects, *settled_at_start(self.state.framework, objects)):
            self._introduce(event)
        self._schedule(self._start, events.LeadershipGained(epoch=0))
        while True:
            self._work()
            if not self._agenda and self._now == self._last_event:
                self._retry_parked()
            self._now = self._next_moment()
            if not self._agenda and self._now > self._last_event + _QUIET_SECONDS:
                break
        for pod in pods:
            if not (fate := self._fates[pod.uid]).node:
                fate.reason = ": ".join(self.why_unbound(pod))
        return list(self._fates.values())

    def _retry_parked(self) -> None:
        """The periodic retry, once at the end, so that every reason is up to date."""
        while (self.state.next_retry or math.inf) < self._now + PERIODIC_RETRY_SECONDS:
            self.state.apply(events.RetryDue(), self._now)
            self._work()

    def _next_moment(self) -> float:
        # A cluster's pods can be years apart, so in a long lull the steps between retries grow.
        lull = max(self._now - self._last_event - _QUIET_SECONDS, 0.0)
        deadline = max(self.state.next_deadline or math.inf, self._now + lull / 100)
        return min(deadline, self._agenda[0][0] if self._agenda else math.inf)

    def _introduce(self, event: events.Event) -> None:
        match event:
            case events.PodUpdated(pod):
                cards = ",".join(pod.cards) or None
                self._fates[pod.uid] = Fate(pod.namespace, pod.name, pod.node or None, cards)
                pod = structs.replace(pod, started=bool(pod.node))
                if self._jobs.holds(pod):
                    return
                # A pod that has a node is a fact, which older pending pods must not undo.
                self._schedule(
                    self._start if pod.node else pod.created, events.PodUpdated(_checked(pod))
                )
                if pod.node and not pod.finished:
                    self._plan_end(pod, pod.created)
            case events.EntryUpdated(Job() as job) if not self._jobs.has_bound_pods(job):
                self._schedule(max(job.created, self._start), event)
            case events.PodGroupUpdated(group):
                self._schedule(max(group.created, self._start), event)
            case _:
                self._schedule(self._start, event)

    def _work(self) -> None:
        """Do all that can be done without time passing."""
        while self._step():
            pass

    def _step(self) -> bool:
        state = self.state
        while self._agenda and self._agenda[0][0] <= self._now:
            self._last_event = self._now
            self._apply(heapq.heappop(self._agenda)[2])
        if pending := state.settle(self._now):
            for effect in pending:
                self._perform(effect)
        elif not state.has_work:
            return False
        elif attempt := state.open_attempt(self._now):
            self.cycles += not attempt.periodic
            outcome = run_to_end(state.framework, attempt.context)
            state.close_attempt(outcome, f"{next(self._order):032x}", self._now)
        return True

    def _apply(self, event: events.Event) -> None:
        released = isinstance(event, events.PodUpdated) and self._fates[event.pod.uid].reason
        if not released:
            self.state.apply(event, self._now)
            if progress := self._jobs.progress(event):
                self.state.apply(progress, self._now)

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
                self._schedule(self._now, events.PodUpdated(running))
                self._plan_end(running, self._now)
            case effects.RunStep(_, LockPodGroup(key)):
                if (gang := self.state.views.gang(key)) and gang.pod_group:
                    locked = structs.replace(gang.pod_group, needs_lock=False)
                    self.state.apply(events.PodGroupUpdated(locked), self._now)
            case effects.MarkJob(job) if self._jobs.holds_pods_of(job):
                resumed, pods = self._jobs.resume(job, self._now)
                for event in (resumed, *(events.PodUpdated(_checked(pod)) for pod in pods)):
                    self._schedule(self._now, event)
            case effects.SuspendJob(job):
                self.state.apply(events.SuspensionRefused(job.uid), self._now)
            case effects.DeletePod(pod, message, preempted):
                reason = "Preempted" if preempted else "GangReleased"
                self._fates[pod.uid].reason = f"{reason}: {message}"
                self._release(pod)
        for event in self._steps.results(effect):
            self.state.apply(event, self._now)

    def _release(self, pod: Pod) -> None:
        self._schedule(self._now, events.PodDeleted(pod.uid))

    def _plan_end(self, pod: Pod, started: float) -> None:
        if runtime := simulated_runtime(pod):
            ended = structs.replace(pod, phase="Succeeded")
            self._schedule(started + runtime, events.PodUpdated(ended))

    def _schedule(self, when: float, event: events.Event) -> None:
        heapq.heappush(self._agenda, (when, next(self._order), event))

    def why_unbound(self, pod: Pod) -> tuple[str, str]:
        """A reason and a message."""
        if self._jobs.holds(pod):
            cause = self.state.views.suspended[key_of_job(self._jobs.job_of(pod).key)].cause
            assert cause is not None
            return cause.reason, f"Its Job is suspended. {cause.message}"
        if waiting := self.state.views.waiting(pod.uid):
            return waiting[1].reason, waiting[1].message
        if pod.scheduler_name not in self.state.views.scheduler_names:
            return "OtherScheduler", f"Its schedulerName is {pod.scheduler_name}."
        if pod.gated:
            return "SchedulingGated", "It has scheduling gates."
        return "Ended", "It was deleted, or ended, before it had a node."


def simulated_runtime(pod: Pod) -> float | None:
    text = pod.annotations.get(SIMULATED_RUNTIME)
    return positive_seconds(text) if text and not _checked(pod).problem else None


def _checked(pod: Pod) -> Pod:
    try:
        positive_seconds(pod.annotations.get(SIMULATED_RUNTIME, "1s"))
    except InputError as error:
        return structs.replace(pod, problem=invalid(SIMULATED_RUNTIME, error))
    return pod
