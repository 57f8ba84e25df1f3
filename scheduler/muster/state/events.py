"""All that can happen to the state. The result of each piece of I/O comes back as one of these."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias, TypeVar

from msgspec import Struct

from muster.framework import Framework, Tenant
from muster.model.catalog import Entry
from muster.model.gangs import GangKey, PodGroup
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.provisioning import Purpose
from muster.model.usage import UsageHistory

E = TypeVar("E", bound=Entry)


class PodUpdated(Struct, frozen=True):
    pod: Pod


class PodDeleted(Struct, frozen=True):
    uid: str


class NodeUpdated(Struct, frozen=True):
    node: Node


class NodeDeleted(Struct, frozen=True):
    name: str


class PodGroupUpdated(Struct, frozen=True):
    group: PodGroup


class PodGroupDeleted(Struct, frozen=True):
    key: GangKey


class EntryUpdated(Struct, frozen=True):
    entry: Entry


class EntryDeleted(Struct, frozen=True):
    kind: type[Entry]
    key: str


class BindSucceeded(Struct, frozen=True):
    plan_id: str
    uid: str
    node: str  # Where the pod really is, which differs from the plan if someone else was first.


class BindFailed(Struct, frozen=True):
    """The pod is certainly not bound."""

    plan_id: str
    uid: str
    error: str


class StepFinished(Struct, frozen=True):
    plan_id: str
    error: str | None = None


class DeletionRefused(Struct, frozen=True):
    """The API server has refused several times to delete a pod."""

    uid: str


class SuspensionRefused(Struct, frozen=True):
    """A Job cannot be suspended, so its victims must be deleted."""

    job_uid: str


class RequestFailed(Struct, frozen=True):
    """A ProvisioningRequest could not be created."""

    purpose: Purpose
    error: str
    forbidden: bool  # The same call would be refused again.


class RetryDue(Struct, frozen=True):
    """The driver has time to try a parked gang that no hint has woken."""


class HistoryLoaded(Struct, frozen=True):
    """Each tenant's past use, as an earlier leader stored it at this time."""

    history: Mapping[Tenant, Mapping[str, float]]
    at: float


class UsageLoaded(Struct, frozen=True):
    """The GPU time that earlier leaders stored. It counts once in a term, or just before one."""

    history: UsageHistory


class ArrivalsLoaded(Struct, frozen=True):
    """For a copy: the order in which its original met what waits, since times are whole seconds."""

    arrivals: Mapping[tuple[str, str], int]  # Below zero, by namespace and name.


class UsageCompacted(Struct, frozen=True):
    """The meter's closed buckets, and their compact form. It is void if more have closed since."""

    old: UsageHistory
    new: UsageHistory


class ReportsLost(Struct, frozen=True):
    """The way to write PodGroup status has changed, so earlier writes may have gone astray."""


class LeadershipGained(Struct, frozen=True):
    """Every list is in, and this replica may decide. Until then the state only follows."""

    epoch: int


class LeadershipLost(Struct, frozen=True):
    reloading: bool = False  # The replica keeps its Lease, and will lead again with a new config.


class ConfigChanged(Struct, frozen=True):
    """The state forgets every object and decision, but for usage and waits. New lists follow."""

    framework: Framework


Event: TypeAlias = (
    PodUpdated
    | PodDeleted
    | NodeUpdated
    | NodeDeleted
    | PodGroupUpdated
    | PodGroupDeleted
    | EntryUpdated
    | EntryDeleted
    | BindSucceeded
    | BindFailed
    | StepFinished
    | DeletionRefused
    | SuspensionRefused
    | RequestFailed
    | RetryDue
    | HistoryLoaded
    | UsageLoaded
    | UsageCompacted
    | ArrivalsLoaded
    | ReportsLost
    | LeadershipGained
    | LeadershipLost
    | ConfigChanged
)


def entries_in(events: Iterable[object], kind: type[E]) -> list[E]:
    """The catalog entries of one type that these events bring."""
    entries = (each.entry for each in events if isinstance(each, EntryUpdated))
    return [each for each in entries if isinstance(each, kind)]
