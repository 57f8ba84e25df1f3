"""Plays the Job controller: a suspended Job's pods come once it is resumed, and Jobs finish."""

from collections import Counter
from collections.abc import Iterable

from msgspec import structs

from muster.model.catalog import Job
from muster.model.pods import Pod
from muster.state.events import EntryUpdated, Event, PodDeleted, PodUpdated


class JobController:
    def __init__(self) -> None:
        # These four are by the Job's UID.
        self._jobs: dict[str, Job] = {}
        self._held: dict[str, list[Pod]] = {}  # Until the Job is resumed.
        self._unfinished: Counter[str] = Counter()
        self._running: set[str] = set()
        self._owners: dict[str, str] = {}  # By the UID of each pod that has not ended.

    def hold(self, objects: Iterable[Event]) -> None:
        pods = []
        for event in objects:
            match event:
                case EntryUpdated(Job() as job):
                    self._jobs[job.uid] = job
                    if job.workload and job.workload.waits:
                        self._held[job.uid] = []
                case PodUpdated(pod):
                    pods.append(pod)
        for pod in (pod for pod in pods if pod.owner_uid in self._jobs):
            if self.holds(pod):
                self._held[pod.owner_uid].append(pod)
            if pod.node:
                self._running.add(pod.owner_uid)
            if not pod.finished:
                self._owners[pod.uid] = pod.owner_uid
                self._unfinished[pod.owner_uid] += 1

    def holds(self, pod: Pod) -> bool:
        return pod.owner_uid in self._held and not pod.node

    def holds_pods_of(self, job: Job) -> bool:
        return job.uid in self._held

    def has_bound_pods(self, job: Job) -> bool:
        return job.uid in self._running

    def job_of(self, pod: Pod) -> Job:
        return self._jobs[pod.owner_uid]

    def resume(self, job: Job, now: float) -> tuple[Event, list[Pod]]:
        assert job.workload is not None
        pods = [structs.replace(pod, created=now) for pod in self._held.pop(job.uid)]
        workload = structs.replace(job.workload, waits=False, admitted_at=now)
        return self._change(job, suspended=False, workload=workload), pods

    def progress(self, event: Event) -> Event | None:
        """Nothing replaces a pod here, so when one ends its Job expects one fewer."""
        match event:
            case PodUpdated(Pod(uid=uid, finished=True)) | PodDeleted(uid) if uid in self._owners:
                job = self._jobs[self._owners.pop(uid)]
                self._unfinished[job.uid] -= 1
                if not self._unfinished[job.uid]:
                    return self._change(job, finished=True, workload=None)
                if job.workload:
                    fewer = max(job.workload.expected - 1, 0)
                    return self._change(job, workload=structs.replace(job.workload, expected=fewer))
        return None

    def _change(self, job: Job, **fields: object) -> Event:
        self._jobs[job.uid] = structs.replace(job, **fields)
        return EntryUpdated(self._jobs[job.uid])
