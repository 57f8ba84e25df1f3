"""All that the state asks its driver to do."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from msgspec import Struct

from muster.framework.guard import PluginError
from muster.model.catalog import Job
from muster.model.causes import Cause
from muster.model.evictions import Eviction, EvictionCause
from muster.model.gangs import GangKey, PodGroup, Progress
from muster.model.pods import Pod
from muster.model.provisioning import PodSet, ProvisioningClass, ProvisioningRequest, Purpose
from muster.model.steps import Step

NO_PLAN = ""  # In a step that frees the devices of waiting pods.


class BindPod(Struct, frozen=True):
    """Answer with `BindSucceeded` or `BindFailed`."""

    plan_id: str
    pod: Pod
    node: str
    annotations: Mapping[str, str]


class RunStep(Struct, frozen=True):
    """Answer with `StepFinished`."""

    plan_id: str
    step: Step


class AbandonPlan(Struct, frozen=True):
    """The plan's binds that have not been sent yet must never be."""

    plan_id: str
    cause: Cause


class DeletePod(Struct, frozen=True):
    """Delete a bound pod: a victim, or a member of a gang that cannot be made whole."""

    pod: Pod
    message: str
    preempted: bool = False
    grace_seconds: int | None = None  # In place of its own, longer grace period.
    moved: bool = False  # A place is held for its replacement.
    cause: EvictionCause | None = None

    @property
    def reason(self) -> str:
        """That of its Event."""
        return "Moved" if self.moved else "Preempted" if self.preempted else "GangReleased"

    @property
    def evicted_gang(self) -> GangKey | None:
        """The driver deletes none of one gang's victims until it knows that it may delete all."""
        return self.pod.gang_key if self.preempted and self.pod.membership else None


class ShortenGracePeriod(Struct, frozen=True):
    """Delete a terminating victim again, so that it has this long from when it began to exit."""

    pod: Pod
    seconds: int


class SuspendJob(Struct, frozen=True):
    """Evict a Job whole: suspend it and mark it, so that its controller deletes these pods.

    If that cannot be done, answer with `SuspensionRefused`. With no pods, the Job has been evicted
    already, and only its mark is renewed.
    """

    job: Job
    pods: tuple[Pod, ...] = ()
    message: str = ""
    moved: bool = False  # Places are held for its next pods.

    @property
    def reason(self) -> str:
        """That of its pods' Events."""
        return "Moved" if self.moved else "Preempted"


class ReportPod(Struct, frozen=True):
    """Show on a pod why it waits. `State.waiting` gives the cause at the time of writing."""

    uid: str


class AnnotatePod(Struct, frozen=True):
    """Store on a gang's member what must outlive a restart."""

    pod: Pod
    annotations: Mapping[str, str | None]  # None removes one.


class CiteRequest(AnnotatePod, frozen=True):
    """Have a pod name its gang's ProvisioningRequest, or stop naming one."""


class RequestNodes(Struct, frozen=True):
    """Create a ProvisioningRequest. If that fails, answer with `RequestFailed`."""

    purpose: Purpose
    provisioning: ProvisioningClass
    pod_sets: tuple[PodSet, ...]
    owners: tuple[Pod, ...]


class CancelRequest(Struct, frozen=True):
    """Delete a ProvisioningRequest and its PodTemplates."""

    request: ProvisioningRequest


class ReportProgress(Struct, frozen=True):
    group: PodGroup
    progress: Progress


class MarkJob(Struct, frozen=True):
    """Resume a Job that waits, or else only mark it, so that it is never resumed later."""

    job: Job
    note: str = ""  # For the Event once it is resumed.


class ReportJob(Struct, frozen=True):
    job: Job
    reason: str
    message: str


class WarnNode(Struct, frozen=True):
    name: str
    message: str
    reason: str = "UnusableGPUs"


class RecordFailure(Struct, frozen=True):
    """A plugin raised outside a cycle."""

    error: PluginError


class RecordRetry(Struct, frozen=True):
    """The periodic retry has tried a gang. If that got it going, a wake hint was missed."""

    gang: GangKey
    succeeded: bool


class RecordWait(Struct, frozen=True):
    """A gang was held back for a new reason before it reached the queue."""

    gang: GangKey
    members: tuple[Pod, ...]
    cause: Cause


class RecordEviction(Struct, frozen=True):
    """A pod that Muster deleted, or whose Job it suspended, has begun to exit."""

    eviction: Eviction
    pods: tuple[Pod, ...] = ()  # With the first to go of a gang: all that are to go with it.


Effect: TypeAlias = (
    BindPod
    | RunStep
    | AbandonPlan
    | DeletePod
    | ShortenGracePeriod
    | SuspendJob
    | ReportPod
    | AnnotatePod
    | RequestNodes
    | CancelRequest
    | ReportProgress
    | MarkJob
    | ReportJob
    | WarnNode
    | RecordFailure
    | RecordRetry
    | RecordWait
    | RecordEviction
)

# How a room hands an effect to the driver.
Emit: TypeAlias = Callable[[Effect], None]
