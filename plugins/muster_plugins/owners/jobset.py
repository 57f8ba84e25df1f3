"""JobSet, and the TrainJob above it. Each replicated job is a role.

Roles that wait for the same others to complete form one gang, since they can run only together.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Literal

import msgspec

from muster.framework import GangSpec, Layout, Member, OwnedGang, OwnerKind, Pod, Role, SubGroup
from muster.model import limits
from muster.model.catalog import Job
from muster.model.errors import InputError, quoted
from muster.model.ranks import COMPLETION_INDEX
from muster.model.wire import Wire
from muster_plugins.owners.wire import (
    NO_TEMPLATE,
    Condition,
    Count,
    Object,
    holds,
    labels_of,
    number,
    value,
)

_PREFIX = "jobset.sigs.k8s.io/"
_NAME = f"{_PREFIX}jobset-name"
_ROLE, _JOB_INDEX = f"{_PREFIX}replicatedjob-name", f"{_PREFIX}job-index"
_ATTEMPT, _JOB_KEY = f"{_PREFIX}restart-attempt", f"{_PREFIX}job-key"
_EXCLUSIVE, _BY_SELECTOR = f"alpha.{_PREFIX}exclusive-topology", f"alpha.{_PREFIX}node-selector"


class _JobSpec(Wire, frozen=True):
    parallelism: Count = 1
    completions: Count | None = None
    template: msgspec.Raw = NO_TEMPLATE


class _JobMetadata(Wire, frozen=True):
    annotations: dict[str, str] | None = None


class _JobTemplate(Wire, frozen=True):
    spec: _JobSpec
    metadata: _JobMetadata = _JobMetadata()


class _Dependency(Wire, frozen=True):
    name: str
    status: Literal["Ready", "Complete"]


class _ReplicatedJob(Wire, frozen=True):
    name: str
    template: _JobTemplate
    replicas: Count = 1
    depends_on: tuple[_Dependency, ...] | None = None


class _StartupPolicy(Wire, frozen=True):
    startup_policy_order: Literal["AnyOrder", "InOrder"] = "AnyOrder"


class _Spec(Wire, frozen=True):
    replicated_jobs: tuple[_ReplicatedJob, ...]
    startup_policy: _StartupPolicy | None = None


class _JobCounts(Wire, frozen=True):
    active: int = 0
    succeeded: int = 0
    failed: int = 0


class _Status(Wire, frozen=True):
    conditions: tuple[Condition, ...] | None = None
    restarts: int = 0
    replicated_jobs_status: tuple[_JobCounts, ...] | None = None
    jobs_status: tuple[_JobCounts, ...] | None = None  # A TrainJob's name for the same.

    @property
    def has_run(self) -> bool:
        counts = self.replicated_jobs_status or self.jobs_status or ()
        return bool(self.restarts) or any(each != _JobCounts() for each in counts)

    @property
    def finished(self) -> bool:
        return holds(self.conditions, "Completed", "Complete", "Failed")


class _Jobs(msgspec.Struct, frozen=True):
    """The Jobs of one role."""

    replicas: int
    size: int  # How many pods each runs at once.
    gang: str
    exclusive: str  # The node label whose domain each has to itself.


class _JobSet(Layout, frozen=True):
    jobs: Mapping[str, _Jobs]
    with_subgroups: frozenset[str]  # The gangs that have exclusive Jobs.

    def member(self, pod: Pod) -> Member | None:
        role = value(pod, _ROLE)
        if role not in self.jobs:
            raise InputError(f"it has no replicated job {quoted(role)}, which pod {pod.name} is of")
        job, index = number(pod, _JOB_INDEX) or 0, number(pod, COMPLETION_INDEX)
        return self._member(role, job, index, value(pod, _ATTEMPT))

    def gang(self, pod: Pod, roles: Mapping[str, Role], jobs: Collection[Job]) -> OwnedGang:
        gang = self.jobs[value(pod, _ROLE)].gang
        own = [role for role in roles.values() if self.jobs[role.name].gang == gang]
        limits.GANG_SIZE.check(sum(role.total for role in own))
        sizes = {role.name: self._sizes(role.name, jobs, value(pod, _ATTEMPT)) for role in own}
        minimums = {role: sum(each) for role, each in sizes.items()}
        groups = tuple(self._group(role, each) for role, each in sizes.items())
        spec = GangSpec(
            min_member=sum(minimums.values()),
            role_minimums=tuple(minimums.items()),
            subgroups=SubGroup(groups=groups) if gang in self.with_subgroups else None,
            # The pods of a complete Job may still count, but that makes no other pod spare.
            evicted_whole=any(job.complete for job in jobs) or None,
        )
        return OwnedGang(spec, (each for r in own for each in self._later(pod, r, sizes[r.name])))

    def _member(self, role: str, job: int, index: int | None, attempt: str = "") -> Member:
        jobs = self.jobs[role]
        if jobs.exclusive:  # A webhook refuses a Job's other pods until its first is bound.
            path, stage = (role, str(job)), str(job) if index else ""
            exclusive = None if index else (_JOB_KEY, jobs.exclusive)
            return Member(role, index, path, jobs.gang, attempt, stage=stage, exclusive=exclusive)
        rank = job * jobs.size + (index or 0) if index is not None or jobs.size == 1 else None
        path_of_role = (role,) if jobs.gang in self.with_subgroups else ()
        return Member(role, rank, path_of_role, jobs.gang, attempt)

    def _sizes(self, role: str, jobs: Collection[Job], attempt: str) -> list[int]:
        """How many pods each Job of a role may yet run at once."""
        left = {
            job.labels.get(_JOB_INDEX): 0 if job.complete else job.attainable
            for job in jobs
            if (job.labels.get(_ROLE), job.labels.get(_ATTEMPT, "")) == (role, attempt)
        }
        size, replicas = self.jobs[role].size, self.jobs[role].replicas
        return [min(left.get(str(job), size), size) for job in range(replicas if size else 0)]

    def _group(self, role: str, sizes: list[int]) -> SubGroup:
        if not (label := self.jobs[role].exclusive):
            return SubGroup(role, sum(sizes))
        each = (
            SubGroup(str(job), size, required_topology=(label,)) for job, size in enumerate(sizes)
        )
        return SubGroup(role, groups=tuple(each))

    def _later(self, pod: Pod, role: Role, sizes: list[int]) -> Iterator[Member]:
        if role.later or self.jobs[role.name].exclusive:
            for job, size in enumerate(sizes):
                name = f"{value(pod, _NAME)}-{role.name}-{job}"
                labels = labels_of(pod, _NAME, f"{_PREFIX}jobset-uid", _ATTEMPT)
                labels |= {_ROLE: role.name, _JOB_INDEX: str(job)}
                labels |= {"job-name": name, "batch.kubernetes.io/job-name": name}
                for index in range(0 if role.later else 1, size):
                    yield msgspec.structs.replace(
                        self._member(role.name, job, index), labels=labels
                    )


def _read(raw: bytes) -> Layout:
    wire = msgspec.json.decode(raw, type=Object[_Spec, _Status])
    spec, status = wire.spec, wire.status or _Status()
    limits.ROLES.check(len(spec.replicated_jobs))
    in_order = spec.startup_policy and spec.startup_policy.startup_policy_order == "InOrder"
    roles, jobs = list[Role](), dict[str, _Jobs]()
    behind: dict[str, frozenset[str]] = {}  # The roles that are complete before each begins.
    gangs = {frozenset[str](): ""}
    for each in spec.replicated_jobs:
        waits_for = {*(each.depends_on or ())}
        if in_order and roles:
            waits_for.add(_Dependency(roles[-1].name, "Ready"))
        if unknown := {other.name for other in waits_for} - behind.keys():
            raise InputError(
                f"{quoted(each.name)} depends on {quoted(min(unknown))}, which is not a replicated "
                "job before it"
            )
        complete = frozenset(other.name for other in waits_for if other.status == "Complete")
        behind[each.name] = complete.union(*(behind[other.name] for other in waits_for))
        gang, job = gangs.setdefault(behind[each.name], each.name), each.template.spec
        size = min(job.parallelism, job.parallelism if job.completions is None else job.completions)
        keys = wire.metadata.annotations | (each.template.metadata.annotations or {})
        exclusive = "" if _BY_SELECTOR in keys else keys.get(_EXCLUSIVE, "")
        jobs[each.name], count = _Jobs(each.replicas, size, gang, exclusive), each.replicas * size
        later = any(other.status == "Ready" for other in waits_for)
        roles.append(Role(each.name, bytes(job.template), 0 if gang else count, count, later))
    return _JobSet(
        jobs,
        frozenset(each.gang for each in jobs.values() if each.exclusive),
        roles=tuple(roles),
        has_run=status.has_run,
        finished=status.finished,
    )


def _read_train_job(raw: bytes) -> Layout:
    """Its sizes come from a runtime, so only its JobSet knows them."""
    status = msgspec.json.decode(raw, type=Object[Wire, _Status]).status or _Status()
    return Layout(has_run=status.has_run, finished=status.finished)


KINDS = (
    OwnerKind(
        "jobset.x-k8s.io/v1alpha2",
        "JobSet",
        "jobsets",
        _read,
        through="Job",
        label=_NAME,
        suspend=("spec", "suspend"),
    ),
    OwnerKind(
        "trainer.kubeflow.org/v1alpha1",
        "TrainJob",
        "trainjobs",
        _read_train_job,
        suspend=("spec", "suspend"),
        makes_gangs=False,
    ),
)
