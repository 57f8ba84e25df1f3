"""A pod, reduced to what scheduling reads."""

import math
from collections.abc import Mapping

from msgspec import Struct, field

from muster.model.causes import Cause
from muster.model.constraints import Shape
from muster.model.devices import Grant
from muster.model.gangs import Dialect, GangKey, GangSpec, Membership, SchedulingGroup
from muster.model.gpus import Cards
from muster.model.placements import Placement
from muster.model.resources import Resources

# How long past its grace period a terminating pod is still expected to go.
OVERSTAY_SECONDS = 30.0


class Owner(Struct, frozen=True):
    kind: str
    name: str
    uid: str = ""
    controller: bool = False
    api_version: str = field(default="", name="apiVersion")


class Pod(Struct, frozen=True):
    uid: str
    namespace: str
    name: str
    requests: Resources  # Effective requests, with the pod's own slot as `pods: 1`.
    shape: Shape
    created: float = 0.0
    resource_version: str = ""
    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}
    owners: tuple[Owner, ...] = ()  # The controller, if there is one, comes first.
    scheduler_name: str = ""
    priority: int = 0
    gated: bool = False
    membership: Membership | None = None
    node: str = ""
    cards: Cards = ()  # On a sliced node.
    settings: GangSpec = GangSpec()  # What its own keys state, in a gang or not.
    scheduling_group: SchedulingGroup | None = None
    leads: bool = False  # A driver, head, master or rank 0, without which its gang is lost.
    expected: bool = False  # It only stands in for a member of a later stage, and is never bound.
    immune: bool = False  # A DaemonSet, mirror or system pod, which is never evicted.
    never_evicts: bool = False
    nominated: str = ""
    deadline_seconds: float | None = None
    stated_grace_seconds: float | None = None  # Only a manifest can leave it out.
    queue: str = ""  # What it is charged to. Empty for another scheduler's pod.
    ends: float | None = None  # When its declared run time ends.
    backfilled: bool = False
    protected: bool = False  # It was bound as not preemptible.
    phase: str = "Pending"
    started: bool = False  # Its kubelet has admitted it.
    started_at: float | None = None
    deleted_at: float | None = None  # When its grace period ends.
    terminating: bool = False
    rejected: bool = False  # By the kubelet of its node.
    placement: Placement | None = None
    bound_at: str = ""  # As the API server wrote it, in which form times sort as text.
    problem: Cause | None = None  # Why this pod cannot be placed as it is written.
    large: bool = False  # It waits, and is so large that each write to it taxes the API server.
    # The reason, message and time of a PodScheduled condition that is False.
    unscheduled: tuple[str, str, str] | None = None
    # The ResourceClaim that was made from each of its templates, or None where none is needed.
    generated_claims: Mapping[str, str | None] | None = None
    devices: tuple[Grant, ...] = ()  # Those of its claims, once it has a place.
    run_seconds: float | None = None  # Its declared run time, set only while it is planned.
    repairs: bool = False  # Likewise: its gang has bound members, and lacks its quorum.

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def grace_seconds(self) -> float:
        return 30.0 if self.stated_grace_seconds is None else self.stated_grace_seconds

    @property
    def running_since(self) -> float:
        return self.started_at or (self.placement.at if self.placement else self.created)

    @property
    def overdue_at(self) -> float:
        """From when a terminating pod counts as stuck, as on a node that cannot be reached."""
        return math.inf if self.deleted_at is None else self.deleted_at + OVERSTAY_SECONDS

    def runtime(self, group: GangSpec | None) -> float | None:
        """The pod's declared run time, given its PodGroup's settings."""
        declared = (group.max_runtime if group else None) or self.settings.max_runtime
        if declared and self.deadline_seconds:
            return min(declared, self.deadline_seconds)
        return declared or self.deadline_seconds or None

    @property
    def role(self) -> str:
        return self.membership.role if self.membership else ""

    @property
    def names_gang(self) -> bool:
        return self.membership is not None and not self.membership.generated

    @property
    def owner_uid(self) -> str:
        return self.owners[0].uid if self.owners else ""

    @property
    def job_key(self) -> str:
        """The key of the Job that owns the pod, or else empty."""
        by_job = self.owners and self.owners[0].kind == "Job"
        return f"{self.namespace}/{self.owners[0].name}" if by_job else ""

    @property
    def deployment(self) -> str:
        """The name of its Deployment, if any, whose ReplicaSets add their template's hash to it."""
        if not (self.owners and self.owners[0].kind == "ReplicaSet"):
            return ""
        name, _, suffix = self.owners[0].name.rpartition("-")
        return name if suffix == self.labels.get("pod-template-hash") else ""

    @property
    def gang_key(self) -> GangKey:
        if self.membership is None:
            return GangKey(self.namespace, self.name, Dialect.NONE)
        membership = self.membership
        return GangKey(self.namespace, membership.name, membership.dialect, membership.run)

    @property
    def scheduling_key(self) -> GangKey:
        """The key of the PodGroup in its `spec.schedulingGroup`, which it must have."""
        assert self.scheduling_group is not None
        return GangKey(self.namespace, self.scheduling_group.gang.name, Dialect.KUBERNETES)
