"""Owns which queued Jobs name which gang, so that Jobs that need each other are admitted together.

Admitted one by one, parts of two gangs could fill a limit, and then neither would start.
"""

import math
from collections.abc import Callable

from msgspec import structs

from muster.framework import QueueUnit
from muster.model.catalog import Job, Template
from muster.model.gangs import GangKey, GangSpec
from muster.model.resources import total
from muster.state.gangs.cache import GangCache


class SiblingJobs:
    def __init__(self, gangs: GangCache) -> None:
        self._gangs = gangs
        self._by_name: dict[tuple[str, str], dict[str, Job]] = {}  # Then by the Job's key.
        self._names: dict[str, tuple[str, str]] = {}

    def put(self, job_key: str, job: Job | None) -> list[Job]:
        """Returns the Jobs that name the gang that this one named until now."""
        name = self._names.pop(job_key, None)
        others = self._by_name[name] if name else {}
        others.pop(job_key, None)
        if name and not others:
            del self._by_name[name]
        earlier = list(others.values())
        if job and (job.active or job.waits) and (gang := self._gang_of(job)):
            self._names[job_key] = gang.namespace, gang.name
            self._by_name.setdefault(self._names[job_key], {})[job_key] = job
        return earlier

    def naming(self, gang: GangKey) -> list[Job]:
        """The Jobs that name a gang of this name, in any dialect."""
        return list(self._by_name.get((gang.namespace, gang.name), {}).values())

    def spec_of(self, job: Job) -> GangSpec:
        """The settings that a Job's pods will have: their PodGroup's, over their own."""
        if not (job.workload and isinstance(template := job.workload.template, Template)):
            return GangSpec()
        member, gang = template.pod.membership, self._gang_of(job)
        spec = (member.spec if member else template.pod.settings).over(job.workload.settings)
        group = self._gangs.pod_group_of(gang) if gang else None
        spec = group.spec.over(spec) if group else spec
        return spec if job.queue else structs.replace(spec, queue=self._gangs.queue_of(None, spec))

    def needed_by(self, job: Job, may_join: Callable[[Job], bool]) -> list[Job]:
        """The oldest other waiting Jobs that would complete the quorum of a Job's gang."""
        if (key := self._gang_of(job)) is None:
            return []
        others = [
            each for each in self.naming(key) if each.key != job.key and self._gang_of(each) == key
        ]
        waiting = sorted(filter(may_join, others), key=lambda each: (each.created, each.key))
        gang, admitted = self._gangs.get(key), (e.concurrency for e in others if not may_join(e))
        live = len(gang.members.pending) + len(gang.members.bound) if gang else 0
        missing = (self.spec_of(job).min_member or math.inf) - max(live, sum(admitted))
        needed = [job]
        for each in waiting:
            if (missing := missing - needed[-1].concurrency) <= 0:
                break
            needed.append(each)
        return needed[1:]

    def _gang_of(self, job: Job) -> GangKey | None:
        template = job.workload.template if job.workload else None
        if not (isinstance(template, Template) and template.pod.membership):
            return None
        return template.pod.gang_key._replace(run=self._gangs.jobs.run_of(job.uid))


def with_siblings(unit: QueueUnit, siblings: list[QueueUnit]) -> QueueUnit:
    """One unit that asks for all of their quorums."""
    alike = (each.footprint for each in siblings if each.footprint.scopes == unit.footprint.scopes)
    usage = total(each.usage for each in (unit.footprint, *alike))
    return structs.replace(
        unit,
        resources=total(each.resources for each in (unit, *siblings)),
        footprint=structs.replace(unit.footprint, usage=usage),
    )
