"""The fact that Muster has ended a bound pod, and why."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from muster.model.gangs import GangKey
from muster.model.pods import Owner


class Grounds(StrEnum):
    """What gave Muster the right to end a pod. These values are stored, so none may change."""

    # To make room for another gang.
    PRIORITY = "Priority"
    GUARANTEE = "Guarantee"
    FAIR_SHARE = "FairShare"
    OVERRUN = "Overrun"
    MOVE = "Move"
    UNSTATED = "Unstated"  # The plan gave none, as that of a plugin's action may not.
    # To release a gang, with no other gang to gain from it.
    HALF_BOUND = "HalfBound"
    REPAIR_TIMEOUT = "RepairTimeout"
    LATE_BIND = "LateBind"
    NOT_ADMITTED = "NotAdmitted"


class EvictionCause(Struct, frozen=True):
    grounds: Grounds
    at: float  # When Muster decided on it.
    by: GangKey | None = None  # The gang that gets the room. Not for other namespaces to see.
    by_queue: str = ""
    trace_id: str = ""  # Of that gang's cycle.


class Eviction(Struct, frozen=True):
    """One pod that has begun to exit. Pods with the same `gang` and `cause` went together."""

    cause: EvictionCause
    gang: GangKey
    queue: str
    pod: str
    uid: str
    node: str
    cards: tuple[str, ...]  # Its cards or claimed devices. None is known on an unsliced node.
    gpus: Mapping[str, float]  # By product, which is "" where it is unknown. A slice is a part.
    ran_seconds: float
    owners: tuple[Owner, ...]  # Its controller, all that is above that, and its PodGroup.
    run: str  # From its placement record.
    first: bool  # No pod has gone together with it yet.
    partial: bool  # Other members of its gang run on.

    @property
    def lost_gpu_seconds(self) -> dict[str, float]:
        """By product."""
        return {product: gpus * self.ran_seconds for product, gpus in self.gpus.items()}
