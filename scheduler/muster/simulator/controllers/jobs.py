"""Plays the Job controller for one Job: its waves, its failures, its suspension and its status."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterator

from msgspec import structs

from muster.kube.dialects.settings import QUEUE
from muster.kube.wire.jobs import read_evicted_workload
from muster.model.catalog import Job
from muster.model.pods import Pod
from muster.model.ranks import COMPLETION_INDEX
from muster.simulator.controllers.base import Controller, Delete, Names, Wake
from muster.simulator.controllers.job_specs import JobSpec
from muster.state.events import EntryUpdated, Event, PodUpdated

# After a failure the controller waits this long, and twice as long after each further one.
_FIRST_DELAY_SECONDS = 10
_LONGEST_DELAY_SECONDS = 600


class JobController(Controller[JobSpec]):
    def __init__(self, spec: JobSpec, names: Names, job: Job) -> None:
        super().__init__(spec, names)
        self.job = job
        self.held: dict[str, Pod] = {}  # The pods that it will get once it is resumed.
        self.failure = ""  # The reason of its condition Failed.
        self._fields = spec.fields
        self._published = job
        self._active: dict[str, Pod] = {}
        self._leaving: set[str] = set()  # Terminating pods that are not replaced yet.
        self._excused: set[str] = set()  # Pods whose end is no failure.
        self._given = self._succeeded_pods = 0  # Of the pods that exist at the start.
        self._failed = spec.failed
        self._failures_by_index: Counter[int] = Counter()
        self._failed_indexes = sum(map(len, spec.failed_indexes))
        self._failures_in_a_row = 0
        self._not_before = -math.inf
        self._used: set[int] = set()  # Indexes that have had a pod.
        self._unused = self._indexes()
        self._again: list[int] = []  # A heap of the indexes whose pod was lost.
        self._by_index: dict[int, Pod] = {}
        self._labels = {"job-name": self.name, "batch.kubernetes.io/job-name": self.name}
        if job.workload and self.waits and not job.evicted:  # Muster labels it as it resumes it.
            self._labels[QUEUE] = job.workload.queue
        self._why_suspended = "JobSuspended: Its Job is suspended."

    @property
    def waits(self) -> bool:
        return bool(self.job.workload and self.job.workload.waits)

    @property
    def has_more(self) -> bool:
        return self.job.active and self._owed > len(self._active)

    @property
    def _completions(self) -> int | None:
        completions = self._fields.completions
        return 1 if completions is None and self._fields.indexed else completions

    @property
    def _owed(self) -> int:
        """The successes that it still needs. A work queue starts no pod once one has succeeded."""
        if self._completions is None:
            return 0 if self.job.succeeded else max(self._fields.parallelism, 1)
        return max(self._completions - self.job.succeeded - self._failed_indexes, 0)

    def adopt(self, pod: Pod) -> None:
        index = self._index_of(pod)
        self._given += not pod.finished
        if pod.phase == "Succeeded":
            self._succeeded_pods += 1  # Its status may not count them all yet.
            self._set(succeeded=max(self.job.succeeded, self._succeeded_pods))
        elif pod.finished or (pod.terminating and not self._fields.awaits_exit):
            return
        elif pod.terminating:
            self._leaving.add(pod.uid)
            self._excused.add(pod.uid)
        else:
            self._add(pod)
        if index is not None:
            self._used.add(index)

    def observe(self, pod: Pod, now: float) -> None:
        if not (pod.finished or pod.terminating):
            return
        if self._active.pop(pod.uid, None) is None and pod.uid not in self._leaving:
            return
        if not pod.finished and (self._fields.awaits_exit or pod.uid in self._excused):
            self._leaving.add(pod.uid)
            return
        self._leaving.discard(pod.uid)
        index = self._index_of(pod)
        if pod.phase == "Succeeded":
            self._set(succeeded=self.job.succeeded + 1)
            self._failures_in_a_row, self._not_before = 0, -math.inf
        elif (pod.uid in self._excused or self._count_failure(index, now)) and index is not None:
            heapq.heappush(self._again, index)

    def suspend(self, why: str) -> bool:
        """Muster evicts it whole. False if its template, which admission needs, is not known."""
        if not (self.job.workload or self.spec.raw):
            return False
        workload = self.job.workload or read_evicted_workload(self.spec.raw)
        self._set(suspended=True, evicted=True, workload=structs.replace(workload, waits=True))
        self._why_suspended = f"{why} Its Job went back into its queue."
        return True

    def set_suspended(self, *, suspended: bool) -> None:
        """As the operator that owns it does."""
        self._set(suspended=suspended)

    def resume(self, now: float) -> None:
        assert self.job.workload is not None
        workload = structs.replace(self.job.workload, waits=False, admitted_at=now)
        self._set(suspended=False, evicted=False, mark_outdated=False, workload=workload)

    def sync(self, now: float) -> Iterator[Event | Delete | Wake]:
        self._update_status()
        if self.job != self._published:
            self._published = self.job
            yield EntryUpdated(self.job)
        if self.failure:
            yield from self._delete_all(f"JobFailed: Its Job failed with {self.failure}.")
        elif self.job.suspended:
            yield from self._delete_all(self._why_suspended)
        elif self.job.active:
            held, self.held = self.held, {}
            yield from (PodUpdated(structs.replace(pod, created=now)) for pod in held.values())
        if now >= self._not_before:
            yield from self.create(now)
        elif self.has_more:
            yield Wake(self._not_before)

    def create(self, now: float) -> Iterator[Event]:
        if not (self.job.active or self.waits):
            return
        wanted = min(self._fields.parallelism, self._owed)
        if self.spec.template is None:
            # A live Job that is short of pods is held back by something, such as a ResourceQuota.
            wanted = min(wanted, self._given)
        for _ in range(wanted - len(self._active) - len(self._leaving)):
            index = None
            if not self._fields.indexed:
                yield from self._make(self._free_name(), self._labels, now)
            elif (index := self._next_index()) is not None:
                tries = (f"-{number}" if number > 1 else "" for number in itertools.count(1))
                name = self._free_name(f"{self.name}-{index}{each}" for each in tries)
                like = self._by_index.get(index)
                yield from self._make(
                    name, self._labels | {COMPLETION_INDEX: str(index)}, now, like
                )
            else:
                return
            if self._refused:
                if index is not None:
                    heapq.heappush(self._again, index)
                return
            self._add(self.pods[-1])

    def _add(self, pod: Pod) -> None:
        self._active[pod.uid] = pod
        if self.waits and not pod.node:
            self.held[pod.uid] = pod
        if (index := self._index_of(pod)) is not None:
            self._by_index[index] = pod

    def _delete_all(self, reason: str) -> Iterator[Delete]:
        for uid in [uid for uid in self._active if not (uid in self._excused or uid in self.held)]:
            self._excused.add(uid)
            yield Delete(uid, reason)

    def _count_failure(self, index: int | None, now: float) -> bool:
        """Returns whether the pod's work is tried again."""
        action, per_index = self._fields.on_eviction, self._fields.backoff_limit_per_index
        self._failures_in_a_row += 1
        if action != "Ignore":
            self._failed += 1
            self._set(spare_failures=max(self.job.spare_failures - 1, 0))
        in_a_row, given_up = self._failures_in_a_row, False
        if per_index is not None and index is not None:
            self._failures_by_index[index] += action != "Ignore"
            in_a_row = max(self._failures_by_index[index], 1)
            given_up = action == "FailIndex" or self._failures_by_index[index] > per_index
            self._failed_indexes += given_up
        if not given_up:
            delay = min(_FIRST_DELAY_SECONDS << min(in_a_row - 1, 16), _LONGEST_DELAY_SECONDS)
            self._not_before = max(self._not_before, now + delay)
        if action == "FailJob":
            self.failure = "PodFailurePolicy"
        elif self._failed > self._fields.most_failures:
            self.failure = "BackoffLimitExceeded"
        elif (most := self._fields.max_failed_indexes) is not None and self._failed_indexes > most:
            self.failure = "MaxFailedIndexesExceeded"
        return not given_up

    def _update_status(self) -> None:
        done = not (self._owed or self._active)
        if done and self._failed_indexes and not self.failure:
            self.failure = "FailedIndexes"
        if (done or self.failure) and not self.job.finished:
            self._set(finished=True, complete=not self.failure, workload=None)
        elif self.job.workload:
            expected = min(self._fields.parallelism, self._owed)
            self._set(workload=structs.replace(self.job.workload, expected=expected))
        self._set(has_run=bool(self.job.succeeded or self._failed))
        if self._completions is not None:
            possible = max(self._completions - self._failed_indexes, 0)
            self._set(attainable=min(self.job.concurrency, possible))

    def _set(self, **fields: object) -> None:
        self.job = structs.replace(self.job, **fields)

    def _index_of(self, pod: Pod) -> int | None:
        text = pod.labels.get(COMPLETION_INDEX) or pod.annotations.get(COMPLETION_INDEX, "")
        return int(text) if self._fields.indexed and text.isdecimal() and len(text) < 11 else None

    def _next_index(self) -> int | None:
        return heapq.heappop(self._again) if self._again else next(self._unused, None)

    def _indexes(self) -> Iterator[int]:
        """Those that have had no pod. A status can cover millions, so its ranges are jumped."""
        end, start = self._completions or 0, 0
        over = (*self.spec.completed_indexes, *self.spec.failed_indexes, range(end, end))
        for done in sorted(over, key=lambda each: each.start):
            yield from (i for i in range(start, min(done.start, end)) if i not in self._used)
            start = max(start, done.stop)
