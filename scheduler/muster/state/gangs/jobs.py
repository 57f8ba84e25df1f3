"""Owns which Jobs belong to which gang.

Jobs that name one gang make one gang. Overlapping runs of one CronJob do not: each gets the lowest
number that no unfinished run of that CronJob has, and the number is a part of its gang's key.

The pods of a deleted or failed Job linger for a while. Once they share a gang with another Job's
pods, their Job is superseded: it gets a negative number, and so a gang, of its own.
"""

import itertools
from collections.abc import Container

from msgspec import structs

from muster.model.catalog import Job
from muster.model.gangs import Dialect, GangKey
from muster.model.pods import Pod
from muster.model.resources import add_to
from muster.state.gangs.gang import Gang
from muster.state.gangs.members import Stage


class JobIndex:
    def __init__(self, scheduler_names: Container[str]) -> None:
        self._scheduler_names = scheduler_names
        self._superseded = itertools.count(-1, -1)
        # These four are by the Job's UID.
        self._jobs: dict[str, Job] = {}
        self._runs: dict[str, int] = {}  # A deleted Job keeps its number while it has members.
        self._started: set[str] = set()  # A member has been seen on a node.
        self._members: dict[str, dict[GangKey, int]] = {}  # How many pods it has in each gang.
        self._unfinished_runs: dict[str, set[str]] = {}  # By the CronJob's UID.
        self._active: dict[GangKey, dict[str, Job]] = {}  # By the gang that the template names.

    def run_of(self, job_uid: str) -> int:
        return self._runs.get(job_uid, 0)

    def in_its_run(self, pod: Pod, old: Pod | None) -> Pod:
        """A member, with the number of its Job's run. It keeps that once the Job has gone."""
        if pod.membership is None or pod.membership.dialect is Dialect.OWNER:
            return pod
        was = old.membership if old else None
        kept = was.run if was and was.dialect is not Dialect.OWNER else 0
        run = self._runs.get(pod.owner_uid, kept)
        if run == pod.membership.run:
            return pod
        return structs.replace(pod, membership=structs.replace(pod.membership, run=run))

    def of(self, gang: Gang) -> list[Job]:
        """The Jobs that own live members, or are about to. Empty until those of all are known."""
        jobs = {}
        for stage, owner in gang.members.owners:
            if owner and owner.kind == "Job":
                if job := self._jobs.get(owner.uid):
                    jobs[job.uid] = job
                elif stage is Stage.PENDING:
                    return []
        return list((jobs | self._active.get(gang.key, {})).values()) if jobs else []

    def may_supersede(self, gang: Gang) -> bool:
        return len(self._members) > 1 and len(gang.members.all) > 1 and not gang.is_owned

    def supersede(self, gang: Gang, *, sized: bool) -> list[Pod]:
        """Returns the members that must leave a gang, as their Jobs are not of its present run."""
        members = gang.members
        live = {owner.uid for _, owner in members.owners if owner} & self._members.keys()
        done = {each.owner_uid for each in members.successes.present} if members.successes else ()
        if len(uids := live.union(done) & self._members.keys()) < 2:
            return []
        unseen = live - self._runs.keys()
        current = [job for job in map(self._jobs.get, live) if job and not job.finished]

        def is_superseded(uid: str) -> bool:
            if job := self._jobs.get(uid):
                rerun = unseen or (uid in live and any(j.cron_job == job.cron_job for j in current))
                return bool(job.cron_job and rerun) if job.complete else job.finished
            # A gang that only Jobs can size waits for all of them, since watches are not ordered.
            return uid in self._runs or bool(current and sized)

        old = sorted(filter(is_superseded, uids)) if current or unseen else []
        self._runs |= (runs := dict(zip(old, self._superseded, strict=False)))
        return [pod for pod in members.all.values() if pod.owner_uid in runs] if runs else []

    def queue_of(self, pod: Pod | None) -> str | None:
        """The queue that a pod's Job is labelled with."""
        job = self._jobs.get(pod.owner_uid) if pod else None
        return (job.queue or None) if job else None

    def will_replace(self, pod: Pod) -> bool:
        """False if the pod's Job is known to be suspended, finished or deleted."""
        job = self._jobs.get(pod.owner_uid)
        return job.active if job else pod.owner_uid not in self._runs

    def is_cron_run(self, gang: Gang) -> bool:
        pod = gang.members.lead or next(iter(gang.members.all.values()), None)
        job = self._jobs.get(pod.owner_uid) if pod else None
        return bool(job and job.cron_job)

    def has_run(self, job: Job) -> bool:
        return job.has_run or job.uid in self._started

    def gangs_of(self, job: Job) -> list[GangKey]:
        """The gangs whose size may depend on a Job."""
        return [*self._members.get(job.uid, ()), *filter(None, [self._gang_named_by(job)])]

    def count_member(self, gang: GangKey, old: Pod | None, new: Pod | None) -> None:
        for pod, sign in ((new, 1), (old, -1)):
            if pod and pod.membership and pod.owners and pod.owners[0].kind == "Job":
                add_to(self._members.setdefault(pod.owner_uid, {}), {gang: 1}, sign)
                if pod.node:
                    self._started.add(pod.owner_uid)
                if not self._members[pod.owner_uid]:
                    del self._members[pod.owner_uid]
                    self._forget_if_gone(pod.owner_uid)

    def replace(self, old: Job | None, new: Job | None) -> None:
        if old:
            self._remove(old)
        if new:
            if old is None or old.uid != new.uid:
                self._runs.pop(new.uid, None)  # Its pods may have come first.
            self._add(new)
        if old:
            self._forget_if_gone(old.uid)

    def _forget_if_gone(self, uid: str) -> None:
        if uid not in self._jobs and uid not in self._members:
            self._runs.pop(uid, None)
            self._started.discard(uid)

    def _gang_named_by(self, job: Job) -> GangKey | None:
        if not job.gang or job.scheduler_name not in self._scheduler_names:
            return None
        return GangKey(job.key.partition("/")[0], job.gang, Dialect.MUSTER, self.run_of(job.uid))

    def _add(self, job: Job) -> None:
        self._jobs[job.uid] = job
        if job.cron_job and not job.finished:
            others = self._unfinished_runs.setdefault(job.cron_job, set())
            taken = {self._runs[uid] for uid in others}
            self._runs.setdefault(job.uid, next(n for n in itertools.count() if n not in taken))
            others.add(job.uid)
        self._runs.setdefault(job.uid, 0)
        if (job.active or job.waits) and (key := self._gang_named_by(job)):
            self._active.setdefault(key, {})[job.uid] = job

    def _remove(self, job: Job) -> None:
        del self._jobs[job.uid]
        if job.cron_job and not job.finished:
            self._unfinished_runs[job.cron_job].remove(job.uid)
            if not self._unfinished_runs[job.cron_job]:
                del self._unfinished_runs[job.cron_job]
        if (job.active or job.waits) and (key := self._gang_named_by(job)):
            del self._active[key][job.uid]
            if not self._active[key]:
                del self._active[key]
