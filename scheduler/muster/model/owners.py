"""The objects that own a job's pods, such as JobSets, and the gangs that they make."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct

from muster.model.catalog import Entry, Job, Template
from muster.model.causes import Cause
from muster.model.gangs import GangSpec
from muster.model.placements import Placement
from muster.model.pods import Owner, Pod
from muster.model.subgroups import Path

OWNED_RUN = "owner/"  # How the name of the run of a gang from an owner begins.


class Role(Struct, frozen=True):
    """The pods of one template."""

    name: str
    template: bytes  # The JSON of a pod template.
    needed: int  # How many the job needs to start.
    total: int  # How many it asks for.
    later: bool = False  # They are created only once other members are bound or ready.


class Member(Struct, frozen=True):
    """A pod's place in its job."""

    role: str
    rank: int | None = None
    subgroup: Path = ()
    gang: str = ""  # Where a job has several gangs, this is added to the owner's name.
    run: str = ""  # Tells apart the attempts of one object.
    leader: str = ""  # The name of a member whose replacement begins a new run.
    # A role's pods are created together, unless some have a stage of their own.
    stage: str = ""
    # For a later member: a pod label and a node label. A webhook will give the pod that label, and
    # an anti-affinity to the pods that have another value of it, in its domain of the node label.
    exclusive: tuple[str, str] | None = None
    # For a later member: the labels that the operator will add, which affinity terms may select.
    labels: Mapping[str, str] = {}


class OwnedGang(NamedTuple):
    spec: GangSpec  # Its minimums include the `later` members.
    later: Iterable[Member] = ()  # Those that are created only once others are bound or ready.


class Layout(Struct, frozen=True, kw_only=True):
    """What a kind reads from one object. A subclass says which pod is which member."""

    roles: tuple[Role, ...] = ()
    min_member: int | None = None  # Where that is not the sum of what the roles need.
    has_run: bool = False
    finished: bool = False

    def member(self, pod: Pod) -> Member | None:
        """None for a pod that stands alone."""
        return None

    def gang(self, pod: Pod, roles: Mapping[str, Role], jobs: Collection[Job]) -> OwnedGang:
        """The gang that `pod` is in. It is a bound member, if there is any.

        `roles` lacks those whose pods go to another scheduler or name a gang. `jobs` are the batch
        Jobs that the object controls.
        """
        minimums = tuple((role.name, role.needed) for role in roles.values() if role.needed)
        spec = GangSpec(min_member=sum(least for _, least in minimums), role_minimums=minimums)
        later = (role for role in roles.values() if role.later)
        return OwnedGang(spec, (Member(r.name, rank) for r in later for rank in range(r.needed)))


class PodSet(NamedTuple):
    """A role, with its template read."""

    template: Template | Cause  # Or what is wrong with it.
    needed: int
    total: int


class OwnerObject(Entry, frozen=True):
    """One object of an owner kind, under its `owner_key`."""

    namespace: str
    name: str
    uid: str
    kind: str
    api_version: str
    plural: str
    layout: Layout  # With `has_run` and `finished` unset, so that it changes only with the spec.
    created: float = 0.0
    pod_sets: Mapping[str, PodSet] = {}  # By role. A TrainJob has none: its JobSet has them.
    parent: Owner | None = None  # Its controller, of any kind.
    settings: GangSpec = GangSpec()  # Muster's keys on its metadata, the queue label included.
    problem: Cause | None = None  # Why its spec cannot be read.
    suspend_path: tuple[str, ...] = ()  # Of the field that suspends it, if its kind has one.
    suspended: bool = False
    resource_version: str = ""  # Only while it is suspended.
    admitted_at: float | None = None  # As in `JobWorkload`.
    has_run: bool = False
    finished: bool = False
    managed: bool = False  # By Kueue.

    @property
    def is_queued(self) -> bool:
        """Whether Muster admits it, unless it has an owner itself."""
        is_ours = bool(self.suspend_path and self.settings.queue) and not self.managed
        return is_ours and not self.finished

    @property
    def waits(self) -> bool:
        """Whether it is suspended until Muster admits it."""
        return self.is_queued and self.suspended and not self.has_run and self.admitted_at is None

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"


def owner_key(namespace: str, kind: str, name: str) -> str:
    return f"{namespace}/{kind}/{name}"


def record_of(pod: Pod) -> Placement | None:
    """A pod's placement record, if it was bound as a member of a gang from an owner."""
    record = pod.placement
    return record if record and record.run.startswith(OWNED_RUN) else None
