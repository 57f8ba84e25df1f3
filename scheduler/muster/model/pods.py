"""A pod, reduced to what scheduling reads."""

from collections.abc import Mapping

from msgspec import Struct

from muster.model.causes import Cause
from muster.model.constraints import Shape
from muster.model.gangs import Dialect, GangKey, Membership
from muster.model.gpus import Cards
from muster.model.placements import Placement
from muster.model.resources import Resources


class Owner(Struct, frozen=True):
    kind: str
    name: str
    uid: str = ""
    controller: bool = False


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
    queue: str = ""  # Empty for the shared default queue.
    phase: str = "Pending"
    started: bool = False  # Its kubelet has admitted it.
    terminating: bool = False
    rejected: bool = False  # By the kubelet of its node.
    placement: Placement | None = None
    problem: Cause | None = None  # Why this pod cannot be placed as it is written.
    # The reason, message and time of a PodScheduled condition that is False.
    unscheduled: tuple[str, str, str] | None = None

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def owner_uid(self) -> str:
        return self.owners[0].uid if self.owners else ""

    @property
    def gang_key(self) -> GangKey:
        if self.membership is None:
            return GangKey(self.namespace, self.name, Dialect.NONE)
        return GangKey(self.namespace, self.membership.name, self.membership.dialect)
