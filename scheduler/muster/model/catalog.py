"""The objects, other than pods, nodes and PodGroups, that placement looks things up in."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from muster.model.causes import Cause
from muster.model.gangs import GangSpec
from muster.model.resources import Resources
from muster.model.selectors import LabelSelector

if TYPE_CHECKING:
    from muster.model.pods import Owner, Pod


class Entry(Struct, frozen=True):
    key: str  # "namespace/name", or the name alone for a cluster-scoped kind.


class Namespace(Entry, frozen=True):
    labels: Mapping[str, str]


class PriorityClass(Entry, frozen=True):
    value: int
    is_default: bool = False
    never_evicts: bool = False


class DisruptionBudget(Entry, frozen=True):
    selector: LabelSelector | None  # None matches no pod.
    allowed: int
    disrupted: frozenset[str]  # The names of pods that `allowed` accounts for already.


class KindAccess(Entry, frozen=True):
    """Whether Muster can watch an optional kind. The key is `plural.group`, as kubectl takes it.

    A kind has no entry until the API server has answered, nor in a simulation of files alone.
    """

    served: bool
    forbidden: bool = False  # The kind is served, but RBAC keeps Muster from it.

    @property
    def problem(self) -> str:
        """Why the kind has no objects, as part of a sentence. Empty if it is watched."""
        if self.forbidden:
            return f"RBAC does not let Muster list and watch {self.key}"
        return "" if self.served else f"the API server does not serve {self.key}"


def missing_right(access: Mapping[str, KindAccess], resource: str) -> str:
    """What to tell a pod if RBAC forbids a kind that the chart grants. Otherwise empty."""
    if resource in access and access[resource].forbidden:
        return f"Muster may not list and watch {resource}, which its current chart allows"
    return ""


class Template(Struct, frozen=True):
    pod: "Pod"
    limits: Resources
    priority_class: str
    scopes: tuple[tuple[str, str], ...]  # Those of ResourceQuota.


class JobKind(NamedTuple):
    api_version: str
    name: str
    plural: str
    suspend: tuple[str, ...]  # The path of the field that suspends it.


BATCH_JOB = JobKind("batch/v1", "Job", "jobs", ("spec", "suspend"))


class JobWorkload(Struct, frozen=True):
    """What an unfinished Job asks of its queue, if it is labelled with one or has been evicted."""

    queue: str  # Its template's, or else its label's. Empty if it names none.
    template: Template | Cause  # Or what is wrong with it.
    expected: int  # How many pods it would run now.
    waits: bool  # It has been suspended from the start or by an eviction, so is ours to resume.
    admitted_at: float | None  # From its mark. Zero if it started without us.
    resource_version: str
    # An owner's alone: each template, with how many pods it needs to start and how many it has.
    pod_sets: tuple[tuple[Template, int, int], ...] = ()
    settings: GangSpec = GangSpec()  # An owner's own keys.


class Job(Entry, frozen=True):
    """A batch Job. Admission also takes an owner such as a JobSet as one, under its `owner_key`."""

    uid: str
    concurrency: int  # How many pods it runs at once.
    attainable: int  # The same, less those for indexes that have failed for good.
    succeeded: int
    created: float = 0.0
    finished: bool = False
    suspended: bool = False
    cron_job: str = ""  # The UID of the CronJob that it is a run of.
    gang: str = ""  # The `muster.dev/pod-group` of its template.
    scheduler_name: str = ""
    workload: JobWorkload | None = None
    complete: bool = False  # It has finished by succeeding.
    has_run: bool = False  # Its status counts a pod that has ended.
    queue: str = ""  # Its own label, for those of its pods that name no queue.
    suspendable: bool = False  # No parent and no other queueing system manages it.
    evicted: bool = False  # Muster has suspended it, and nobody has resumed it since.
    mark_outdated: bool = False  # Its spec has been edited since that.
    spare_failures: float = 0  # How many of its pods may be deleted before it fails.
    draining: bool = False  # It has no `completions` and a success, so it starts no more pods.
    parent: "Owner | None" = None  # Its controller.
    labels: Mapping[str, str] = {}  # Only if it has a parent.
    kind: JobKind = BATCH_JOB
    completions: int | None = None

    @property
    def namespace(self) -> str:
        return self.key.partition("/")[0]

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def waits(self) -> bool:
        """Whether it is suspended until Muster admits it."""
        return self.workload is not None and self.workload.waits

    @property
    def active(self) -> bool:
        return not (self.finished or self.suspended)
