"""Turns what happens in each cycle into its trace, its metrics and its log line."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import anyio
import structlog
from msgspec import structs

from muster.framework import Plan, Refusal
from muster.framework.guard import PluginError, Stopwatch
from muster.model.causes import Cause, Reason
from muster.model.decisions import MOST_VICTIMS, Decision, binding_traces, evicted
from muster.model.errors import counted
from muster.model.evictions import EvictionCause
from muster.model.pods import Pod
from muster.runtime import clock
from muster.runtime.metrics import Metrics
from muster.runtime.traces.conventions import k8s_attributes
from muster.runtime.traces.links import MOST_LINKS, links_of
from muster.runtime.traces.record import QUEUE_WAIT, Bind, CycleRecord, EvictedBy, Stage
from muster.runtime.traces.tracer import Tracer
from muster.state.effects import BindPod, DeletePod, RecordRetry, RecordWait
from muster.state.state import Attempt

log = structlog.get_logger()

_LEASE_LOST = Cause(Reason.ERROR, "This replica lost the Lease.")
_RELOADED = Cause(Reason.ERROR, "The config changed, so the gang is placed again.", "conflict")
_DROPPED = Cause(Reason.WAITING_FOR_NODE, "A bind that waited for its turn on a node was given up.")
_SWEEP_SECONDS = 1.0


@dataclass(slots=True)
class _Unfinished:
    """A committed cycle whose binds are not all in."""

    record: CycleRecord
    namespace: str
    expected: int
    prepares: bool
    figures: dict[str, str]  # By victim, of which the record lists only the first few.
    binds: list[Bind] = field(default_factory=list)
    queued: int = 0  # Binds that the binder has been given.

    @property
    def failure(self) -> Cause | None:
        error = next(filter(None, (each.error for each in self.binds)), None)
        return Cause(Reason.ERROR, error) if error else None


class Recorder:
    def __init__(self, tracer: Tracer, metrics: Metrics, stopwatch: Stopwatch) -> None:
        self._tracer = tracer
        self._metrics = metrics
        self.stopwatch = stopwatch
        self._unfinished: dict[str, _Unfinished] = {}

    def new_plan_id(self) -> str:
        """A plan is known by the id of its cycle's trace."""
        return self._tracer.new_trace_id()

    def namespace_of(self, plan_id: str) -> str:
        """The namespace of a committed plan's gang, or "" once the plan has ended."""
        unfinished = self._unfinished.get(plan_id)
        return unfinished.namespace if unfinished else ""

    def gang_retried(self, retry: RecordRetry) -> None:
        self._metrics.periodic_retries.inc()
        if retry.succeeded:
            self._metrics.unhinted_wakeups.inc()
            log.warning("a periodic retry found room that no hint announced", gang=str(retry.gang))

    def gang_held_back(self, wait: RecordWait) -> None:
        now_ns = clock.now_ns()
        stages = (Stage("pre-filter", now_ns, now_ns),)
        gang, links = str(wait.gang), links_of(wait.members)
        k8s = k8s_attributes(wait.members[0]) if wait.members else {}
        record = CycleRecord(
            self.new_plan_id(), gang, len(wait.members), stages, (), "", "", "", {}, links, k8s
        )
        self._finish(record, "waiting", wait.cause)

    def gang_evicted(self, cause: EvictionCause, pods: Sequence[Pod]) -> None:
        """Add the eviction to the trace of the cycle that bound these pods, whoever led then."""
        if not pods:
            return
        gang, unfinished = str(pods[0].gang_key), self._unfinished.get(cause.trace_id)
        figures = unfinished.figures.get(gang, "") if unfinished else ""
        victim, now_ns = evicted(pods, str(cause.grounds), figures), clock.now_ns()
        others = tuple(binding_traces(pods)[1:MOST_LINKS])
        by = EvictedBy(victim, str(cause.by or ""), cause.by_queue, cause.trace_id, others)
        self._tracer.record(
            CycleRecord(
                victim.trace_id or self.new_plan_id(),
                gang,
                len(pods),
                (Stage("evicted", now_ns, now_ns),),
                binds=(),
                outcome="evicted",
                reason="",
                message="",
                plugin_seconds={},
                links=links_of(pods),
                k8s=k8s_attributes(pods[0]),
                evicted_by=by,
            )
        )

    def pod_evicted(self, effect: DeletePod) -> None:
        self._metrics.pod_evicted(preempted=effect.preempted)

    def plugin_failed(self, error: PluginError) -> None:
        log.error("cycle failed", error=str(error), exc_info=error.__cause__)

    def cycle_closed(
        self,
        plan_id: str,
        attempt: Attempt,
        outcome: Plan | Refusal,
        opened_ns: int,
        closing_ns: int,
        *,
        overruled: bool,
        decision: Decision | None = None,
        told: Cause | None = None,
        is_news: bool = False,
    ) -> None:
        """`told` is the cause that the pods get, which a queue's limit can make differ from the
        cycle's own. A periodic retry is recorded only if that `is_news` to them.
        """
        refusal = outcome.cause if isinstance(outcome, Refusal) and not overruled else None
        repeats = attempt.periodic and not is_news
        if attempt.probes or (repeats and refusal and refusal.reason is not Reason.ERROR):
            return  # Nothing changed, and such cycles would crowd out the ones that matter.
        closed_ns = clock.now_ns()
        self._metrics.cycle_seconds.observe((closed_ns - opened_ns) / 1e9)
        demands, figures = attempt.context.demands, {}
        if decision and decision.victims:
            figures = {each.gang: each.figures for each in decision.victims if each.figures}
            decision = structs.replace(decision, victims=decision.victims[:MOST_VICTIMS])
        record = CycleRecord(
            plan_id,
            str(attempt.gang),
            sum(len(demand.pods) for demand in demands),
            (
                Stage(QUEUE_WAIT, min(int(attempt.queued_at * 1e9), opened_ns), opened_ns),
                *(Stage(name, *times) for name, times in self.stopwatch.stages.items()),
                Stage("commit", closing_ns, closed_ns),
            ),
            binds=(),
            outcome="",
            reason="",
            message="",
            plugin_seconds={name: ns / 1e9 for name, ns in self.stopwatch.plugin_ns.items()},
            links=links_of(pod for demand in demands for pod in demand.pods),
            k8s=k8s_attributes(demands[0].lead),
            peers=tuple([str(each.gang) for each in demands[1:]]),
            decision=decision,
        )
        if isinstance(outcome, Refusal):
            self._finish(record, "conflict" if overruled else "waiting", told or outcome.cause)
        elif outcome.complete and outcome.placements:
            prepares = any(each.steps or each.extensions for each in outcome.placements) or bool(
                attempt.groups_to_lock
            )
            if count := len(outcome.moves):
                pods = counted(count, "pod")
                record = structs.replace(record, message=f"Muster moved {pods} to make room.")
            self._unfinished[plan_id] = _Unfinished(
                record, attempt.gang.namespace, len(outcome.placements), prepares, figures
            )
        else:
            self._finish(record, "held", told)

    def bind_queued(self, effect: BindPod) -> None:
        if unfinished := self._unfinished.get(effect.plan_id):
            unfinished.queued += 1

    def bind_ended(self, effect: BindPod, start_ns: int, error: str | None) -> None:
        end_ns = clock.now_ns()
        self._metrics.bind_ended((end_ns - start_ns) / 1e9, failed=error is not None)
        if error is None:
            self._metrics.lag.offer(effect)
        else:
            log.warning("bind failed", pod=str(effect.pod), node=effect.node, error=error)
        if unfinished := self._unfinished.get(effect.plan_id):
            pod = effect.pod
            unfinished.binds.append(
                Bind(pod.name, effect.node, start_ns, end_ns, error, pod.namespace, pod.uid)
            )
            if len(unfinished.binds) == unfinished.expected:
                self._end(effect.plan_id, unfinished.failure)

    def plan_abandoned(self, plan_id: str, cause: Cause) -> None:
        if plan_id in self._unfinished:
            self._end(plan_id, cause)

    async def run(self, is_open: Callable[[str], bool]) -> None:
        while True:
            await anyio.sleep(_SWEEP_SECONDS)
            self.end_dropped_plans(is_open)

    def end_dropped_plans(self, is_open: Callable[[str], bool]) -> None:
        """No effect tells of a plan that ends by giving up a bind which waited for its turn."""
        for plan_id, unfinished in list(self._unfinished.items()):
            if len(unfinished.binds) >= unfinished.queued and not is_open(plan_id):
                self._end(plan_id, unfinished.failure or _DROPPED)

    def leadership_lost(self, *, reloading: bool = False) -> None:
        for plan_id in list(self._unfinished):
            self._end(plan_id, _RELOADED if reloading else _LEASE_LOST)

    def _end(self, plan_id: str, cause: Cause | None) -> None:
        unfinished = self._unfinished.pop(plan_id)
        stages, binds = unfinished.record.stages, tuple(unfinished.binds)
        if unfinished.prepares:
            ready_ns = min((bind.start_ns for bind in binds), default=clock.now_ns())
            stages += (Stage("pre-bind", stages[-1].end_ns, ready_ns),)
        record = structs.replace(unfinished.record, stages=stages, binds=binds)
        self._finish(record, "conflict" if cause else "bound", cause)

    def _finish(self, record: CycleRecord, outcome: str, cause: Cause | None) -> None:
        if cause and cause.reason is Reason.ERROR and cause.topic != "conflict":
            outcome = "error"
        reason, message = (cause.reason.value, cause.message) if cause else ("", record.message)
        self._tracer.record(
            structs.replace(record, outcome=outcome, reason=reason, message=message)
        )
        self._metrics.cycle_ended(outcome)
        write = log.debug if outcome == "waiting" else log.info
        why = {"reason": reason, "message": message} if cause else {}
        write("cycle", gang=record.gang, outcome=outcome, trace_id=record.trace_id, **why)
