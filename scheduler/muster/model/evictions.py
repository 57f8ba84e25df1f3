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


_IN_WORDS: Mapping[str, str] = {
    Grounds.PRIORITY: "Muster made room for {}, which had a higher priority.",
    Grounds.GUARANTEE: "It ran on borrowed quota, which {} took back within its guarantee.",
    Grounds.FAIR_SHARE: "Its queue was above its fair share, so Muster made room for {}.",
    Grounds.OVERRUN: "It overran its declared run time, in room that was reserved for {}.",
    Grounds.MOVE: "Muster moved it to make room for {}, and held a place for its replacement.",
    Grounds.HALF_BOUND: "Muster released it, as the rest of its gang could not be bound in time.",
    Grounds.REPAIR_TIMEOUT: "Muster released it, as its gang was not repaired within its timeout.",
    Grounds.LATE_BIND: "Muster released it, as a bind landed after its room had gone to others.",
    Grounds.NOT_ADMITTED: "Muster released it, as the kubelet did not admit it in time.",
}


def in_words(grounds: str, by_queue: str, by_gang: str) -> str:
    """By whom and why, as a sentence. `grounds` may be those of a later release."""
    whom = f"{f'the gang {by_gang}' if by_gang else 'a gang'} of the queue {by_queue}"
    other = "Muster made room for {}." if by_queue else "Muster released it."
    return _IN_WORDS.get(grounds, other).format(whom)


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
