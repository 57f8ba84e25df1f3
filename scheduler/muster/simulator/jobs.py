"""The Job controller's part for suspended Jobs: their pods come only once they are resumed."""

from collections.abc import Iterable

from msgspec import structs

from muster.model.catalog import Job
from muster.model.pods import Pod
from muster.state.events import EntryUpdated, Event, PodDeleted, PodUpdated


class QueuedJobs:
    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}  # By UID,
        self._held: dict[str, list[Pod]] = {}  # as are their pods until they are resumed.
        self._owners: dict[str, str] = {}  # Of the pods that have come and not ended.

    def hold(self, objects: Iterable[Event]) -> None:
        pods = []
        for event in objects:
            match event:
                case EntryUpdated(Job() as job) if job.submission and job.submission.waits:
                    self._jobs[job.uid], self._held[job.uid] = job, []
                case PodUpdated(pod):
                    pods.append(pod)
        for pod in filter(self.holds, pods):
            self._held[pod.owner_uid].append(pod)

    def holds(self, pod: Pod) -> bool:
        return pod.owner_uid in self._held and not pod.node

    def holds_pods_of(self, job: Job) -> bool:
        return job.uid in self._held

    def job_of(self, pod: Pod) -> Job:
        return self._jobs[pod.owner_uid]

    def resume(self, job: Job, now: float) -> tuple[Event, list[Pod]]:
        pods = [structs.replace(pod, created=now) for pod in self._held.pop(job.uid)]
        self._owners |= {pod.uid: job.uid for pod in pods}
        return self._change(job.uid, suspended=False, waits=False, admitted_at=now), pods

    def progress(self, event: Event) -> Event | None:
        """Nothing replaces a pod here, so when one ends its Job expects one fewer."""
        match event:
            case PodUpdated(Pod(uid=uid, finished=True)) | PodDeleted(uid) if uid in self._owners:
                job = self._jobs[self._owners.pop(uid)]
                assert job.submission is not None
                return self._change(job.uid, expected=job.submission.expected - 1)
        return None

    def _change(self, uid: str, **fields: object) -> Event:
        job = self._jobs[uid]
        assert job.submission is not None
        submission = structs.replace(job.submission, **fields)
        self._jobs[uid] = structs.replace(job, submission=submission)
        return EntryUpdated(self._jobs[uid])
