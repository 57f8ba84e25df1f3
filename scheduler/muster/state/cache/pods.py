"""Owns the latest version of each pod, and which bound pods are on their way out."""

from collections import Counter
from collections.abc import Collection, Iterable, Set
from itertools import chain, filterfalse

from msgspec import structs

from muster.model.evictions import EvictionCause
from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.model.resources import add_to
from muster.state.effects import DeletePod, Emit
from muster.state.timers import Timers

# How long a PodDisruptionBudget's status may take to count a pod that has begun to terminate.
_BUDGET_LAG_SECONDS = 30.0
_PASS_OVER_SECONDS = 300.0
_ELSEWHERE = "A gang of its gang group, in another namespace, could not be bound whole."


class PodCache:
    def __init__(self, emit: Emit) -> None:
        self.by_uid: dict[str, Pod] = {}
        self.backfilled: set[str] = set()
        self.deleting: dict[str, DeletePod] = {}  # By us, until the watch shows it.
        self._emit = emit
        self._by_job: dict[str, dict[str, Pod]] = {}  # The pods that have not ended, by UIDs.
        self._terminating: set[str] = set()
        self._victims: Counter[str] = Counter()  # How many committed plans wait for each to go.
        self._overdue: Timers[str] = Timers()
        self._newly_terminating: Timers[str] = Timers()
        self._undeletable: Timers[str] = Timers()
        self._declared_ends: Timers[str] = Timers()  # Of the backfilled pods.

    @property
    def next_deadline(self) -> float:
        leaving = min(self._overdue.earliest, self._newly_terminating.earliest)
        return min(leaving, self._undeletable.earliest, self._declared_ends.earliest)

    def get(self, uid: str) -> Pod | None:
        return self.by_uid.get(uid)

    def of_job(self, job_uid: str) -> Collection[Pod]:
        """A Job's pods that have not ended."""
        return self._by_job.get(job_uid, {}).values()

    def with_known_node(self, pod: Pod) -> Pod:
        """The reply to a Binding can overtake the watch, and a pod never loses its node."""
        old = self.by_uid.get(pod.uid)
        if pod.node or old is None or not old.node:
            return pod
        return structs.replace(
            pod, node=old.node, placement=old.placement, cards=old.cards, resource_version=""
        )

    def put(self, uid: str, pod: Pod | None, now: float) -> None:
        """Store a pod, or with None, remove it."""
        old = self.by_uid.pop(uid, None)
        if pod:
            self.by_uid[uid] = pod
        if old and (siblings := self._by_job.get(old.owner_uid)):
            siblings.pop(uid, None)
            if not siblings:
                del self._by_job[old.owner_uid]
        if pod and pod.job_key and not pod.finished:
            self._by_job.setdefault(pod.owner_uid, {})[uid] = pod
        live = pod if pod and pod.node and not pod.finished else None
        if live and live.backfilled and uid not in self.backfilled:
            self.backfilled.add(uid)
            self._declared_ends.set(uid, live.ends or now)
        elif not live and uid in self.backfilled:
            self.backfilled.remove(uid)
            self._declared_ends.set(uid)
        if live and not live.terminating:
            return
        self.deleting.pop(uid, None)
        if live:
            self._terminating.add(uid)
            self._overdue.set(uid, live.overdue_at)
            if old and not old.terminating:
                self._newly_terminating.set(uid, now + _BUDGET_LAG_SECONDS)
        elif old and old.node:
            self._terminating.discard(uid)
            for timers in (self._overdue, self._newly_terminating, self._undeletable):
                timers.set(uid)

    def delete(
        self,
        pod: Pod,
        message: str,
        cause: EvictionCause,
        *,
        grace_seconds: int | None = None,
        moved: bool = False,
    ) -> bool:
        """Returns whether a delete was sent: none is under way, and none was lately refused."""
        if sent := pod.uid not in self.deleting and self.can_delete(pod.uid):
            preempted = cause.by is not None
            effect = DeletePod(pod, message, preempted, grace_seconds, moved, cause)
            self.deleting[pod.uid] = effect
            self._emit(effect)
        return sent

    def release(self, pods: list[Pod], gang: GangKey, message: str, cause: EvictionCause) -> bool:
        """Delete pods for a gang's fault, which only its own namespace is told of."""
        sent = [
            self.delete(pod, message if pod.namespace == gang.namespace else _ELSEWHERE, cause)
            for pod in pods
        ]
        return any(sent)

    def can_delete(self, uid: str) -> bool:
        return uid not in self._undeletable

    def pass_over(self, uid: str, now: float) -> set[str]:
        """Leave alone for a while a pod that the API server will not delete.

        A gang is evicted whole or not at all, so this returns the pod and the spared members.
        """
        gang = self.deleting.pop(uid).evicted_gang
        spared = {key for key, each in self.deleting.items() if gang and each.evicted_gang == gang}
        for key in spared:
            del self.deleting[key]
        self._undeletable.set(uid, now + _PASS_OVER_SECONDS)
        return {uid, *spared}

    def add_victims(self, uids: Iterable[str]) -> None:
        for uid in uids:
            self._victims[uid] += 1

    def remove_victims(self, uids: Iterable[str]) -> None:
        add_to(self._victims, Counter(uids), -1)

    def is_victim(self, uid: str) -> bool:
        return uid in self._victims

    def any_doomed(self, uids: Set[str]) -> bool:
        """Whether we are deleting any of these pods, or a committed plan is about to."""
        return not (uids.isdisjoint(self.deleting) and uids.isdisjoint(self._victims.keys()))

    def leaving(self) -> dict[str, Pod]:
        """The pods that still take room, but terminate or are about to."""
        pods = map(self.get, sorted({*self._terminating, *self.deleting, *self._victims}))
        return {pod.uid: pod for pod in pods if pod and not pod.finished}

    def is_leaving(self, uid: str) -> bool:
        return uid in self._terminating or uid in self.deleting or uid in self._victims

    def doomed(self) -> dict[str, Pod]:
        """Those of `leaving` that do not terminate yet."""
        uids = chain(self.deleting, filterfalse(self._terminating.__contains__, self._victims))
        pods = filter(None, map(self.by_uid.get, uids))
        return {pod.uid: pod for pod in pods if not (pod.finished or pod.terminating)}

    def budgets_have_counted(self, pod: Pod) -> bool:
        """Whether the status of its PodDisruptionBudgets knows by now that a pod is leaving."""
        return pod.terminating and pod.uid not in self._newly_terminating

    def take_overdue(self, now: float) -> list[Pod]:
        return [self.by_uid[uid] for uid in self._overdue.take_due(now)]

    def take_overstayed(self, now: float) -> list[str]:
        """The backfilled pods that should have ended by now."""
        return self._declared_ends.take_due(now)

    def take_newly_evictable(self, now: float) -> list[Pod]:
        """The pods whose refused delete may be retried, or that their budgets have now counted."""
        uids = (*self._newly_terminating.take_due(now), *self._undeletable.take_due(now))
        return [self.by_uid[uid] for uid in uids]

    def forget_decisions(self) -> None:
        self.deleting.clear()
        self._victims.clear()
        self._undeletable = Timers()
