"""Plays a cluster forward with a change and without it, and tells the two outcomes apart."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from msgspec import Struct, structs

from muster.model.catalog import Job
from muster.model.nodes import Taint
from muster.model.pods import Pod
from muster.simulator.cluster_copy import ClusterCopy, is_unbound
from muster.simulator.controllers.operated import OperatedController
from muster.simulator.rehearsal import OutOfTimeError, Rehearsal
from muster.simulator.simulation import Fate
from muster.state import effects, events
from muster.state.views import key_of_job

_Name: TypeAlias = tuple[str, str, str]  # A kind, a namespace and a name.

_LONGEST_BACKOFF_SECONDS = 600.0  # By then a Job has replaced an evicted pod.
_NO_PODS = "Admitted: Its pods cannot be foreseen, so they take no room here."


class Outcome(Struct, frozen=True, rename="camel"):
    """Those pods of one waiting workload that fare alike. A time of None stands for never."""

    kind: str
    namespace: str
    name: str
    queue: str
    pods: int
    starts_at_seconds: float | None
    without_change_seconds: float | None
    changed: bool
    reason: str | None


class Loss(Struct, frozen=True, rename="camel"):
    """A running pod that is stopped, with the change or without it."""

    namespace: str
    name: str
    node: str
    queue: str
    at_seconds: float | None
    without_change_seconds: float | None
    changed: bool
    reason: str


@dataclass(slots=True)
class _Workload:
    queue: str = ""
    pods: dict[str, Fate] = field(default_factory=dict)  # By UID.
    admitted_at: float | None = 0.0  # None while it is suspended.
    reason: str = _NO_PODS  # Why it is or was suspended, if so.

    @property
    def starts(self) -> list[tuple[float | None, str | None]]:
        """When each pod is bound, the earliest first, and why not at once."""
        fates = sorted(self.pods.values(), key=lambda e: (not e.node, e.bound_at_seconds or 0))
        suspension = self.reason if self.admitted_at else None
        starts = [(each.bound_at_seconds, each.reason or suspension) for each in fates]
        return starts or [(self.admitted_at, self.reason)]


class Future(Rehearsal):
    """What becomes of all that waits in a copy, and of all that runs there."""

    def __init__(self, copy: ClusterCopy, new_taints: Mapping[str, list[Taint]] = {}) -> None:
        self.workloads: dict[_Name, _Workload] = {}
        self.losses: dict[str, Loss] = {}  # By UID.
        self._new_taints = new_taints
        self._queues: dict[str, str] = {}  # Of each pod that has been bound, by UID.
        self._unbound: dict[str, Pod] = {}
        self._suspended: set[_Name] = set()
        self._quiet_at = 0.0
        super().__init__(copy, timed=True)
        owners = self._controllers.by_owner.items()
        self._operated = [key for key, each in owners if isinstance(each, OperatedController)]
        self._follow([pod for pod in copy.pods if is_unbound(pod)])
        self.timed_out = False
        try:
            self.play_until(self._has_settled)
        except OutOfTimeError:
            self.timed_out = True
        # These came later, as the replacements of evicted pods do.
        self._follow([pod for pod in self._pods.values() if not self.fate(pod).node])

    def _follow(self, pods: list[Pod]) -> None:
        """Lists these pods and all suspended workloads, with why each waits just now."""
        views = self.state.views
        queues = {each.key: each.queue for each in views.waiters()}
        owned = {
            pod.uid: (kind, pod.namespace, key.partition("/")[2])
            for kind, key in reversed(self._operated)
            for pod in self.pods_of((kind, key))
        }
        for pod in (*pods, *(self._pods[uid] for uid in owned)):
            fate, member = self.fate(pod), views.as_member(pod)
            if pod.scheduler_name not in views.scheduler_names or not is_unbound(pod):
                continue
            if not fate.node and pod.uid in self._terminating:
                continue
            workload = self.workloads.setdefault(owned.get(pod.uid) or _name(member), _Workload())
            key = key_of_job(pod.job_key) if self._controllers.holds(pod) else member.gang_key
            workload.queue = self._queues.get(pod.uid) or queues.get(key, workload.queue)
            # A pod's own fate gives no reason while it waits, and keeps that of an eviction.
            shown = workload.pods.setdefault(pod.uid, structs.replace(fate, reason=None))
            if not fate.node:
                shown.reason, self._unbound[pod.uid] = ": ".join(self.why_unbound(pod)), pod
        for workload in self.workloads.values():
            for uid, shown in workload.pods.items():
                workload.pods[uid] = structs.replace(self._fates[uid], reason=shown.reason)
        for name, queue, reason in self._suspended_now():
            workload = self.workloads.setdefault(name, _Workload())
            workload.queue, workload.admitted_at, workload.reason = queue, None, reason
            self._suspended.add(name)

    def _suspended_now(self) -> Iterator[tuple[_Name, str, str]]:
        for each in self.state.views.suspended.values():
            source, cause = each.source, each.cause
            if isinstance(source, Job):
                name = source.kind.name, source.namespace, source.name
            else:
                name = "PodGroup", source.key.namespace, source.key.name
            yield (
                name,
                each.workload.unit.tenant,
                f"{cause.reason}: {cause.message}" if cause else "",
            )

    def _has_settled(self) -> bool:
        views = self.state.views
        if self._suspended:
            still = {name for name, _, _ in self._suspended_now()}
            for name in self._suspended - still:
                self.workloads[name].admitted_at = self.elapsed
            self._suspended &= still
        waits = self._unbound or views.suspended or views.plans or self.state.next_retry
        more = any(map(self.has_more, self._operated))
        return not (waits or more) and self._now >= self._quiet_at

    def _enter(self, event: events.Event) -> None:
        super()._enter(event)
        if not isinstance(event, events.PodUpdated) or event.pod.finished:
            return
        pod = self.state.views.pods.get(event.pod.uid, event.pod)
        for taint in self._new_taints.get(pod.node, ()):
            if taint.effect == "NoExecute" and not pod.shape.tolerates(taint):
                self._delete(pod, f"TaintManagerEviction: It does not tolerate {taint.key}.")

    def _perform(self, effect: effects.Effect) -> None:
        if isinstance(effect, effects.BindPod):
            self._queues[effect.pod.uid] = effect.pod.queue
            self._unbound.pop(effect.pod.uid, None)
        super()._perform(effect)

    def _delete(self, pod: Pod, reason: str, grace_seconds: float | None = None) -> None:
        self._unbound.pop(pod.uid, None)
        cleaned_up = reason.startswith("OperatorDeleted")
        if pod.node and not (pod.uid in self._terminating or cleaned_up):
            where = pod.namespace, pod.name, pod.node, pod.queue
            self.losses[pod.uid] = Loss(*where, self.elapsed, None, changed=True, reason=reason)
            self._quiet_at = self._now + pod.grace_seconds + _LONGEST_BACKOFF_SECONDS
        super()._delete(pod, reason, grace_seconds)


def outcomes(before: Future, after: Future) -> Iterator[Outcome]:
    """A workload that only one of the two lists has no wait in the other."""
    admitted = {name: _Workload(e.queue) for name, e in before.workloads.items() if not e.pods}
    for name, workload in sorted((admitted | after.workloads).items(), key=lambda e: e[0][1:]):
        others = [at for at, _ in before.workloads.get(name, _Workload()).starts]
        alike: Counter[tuple[float | None, float | None]] = Counter()
        reasons: dict[object, str | None] = {}
        for number, (at, reason) in enumerate(workload.starts):
            times = _rounded(at), _rounded(others[min(number, len(others) - 1)])
            alike[times] += bool(workload.pods)
            reasons.setdefault(times, reason)
        for times, pods in alike.items():
            yield Outcome(*name, workload.queue, pods, *times, times[0] != times[1], reasons[times])


def losses(before: Future, after: Future) -> Iterator[Loss]:
    for uid, loss in (before.losses | after.losses).items():
        at, otherwise = (
            _rounded(each.losses[uid].at_seconds) if uid in each.losses else None
            for each in (after, before)
        )
        yield structs.replace(
            loss, at_seconds=at, without_change_seconds=otherwise, changed=at != otherwise
        )


def _name(pod: Pod) -> _Name:
    if pod.job_key:
        return "Job", pod.namespace, pod.owners[0].name
    return "Gang" if pod.membership else "Pod", pod.namespace, pod.gang_key.name


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 3)
