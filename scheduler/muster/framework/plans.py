"""What goes into a cycle, and what comes out."""

from collections.abc import Hashable, Mapping
from typing import Any

from msgspec import Struct

from muster.framework.hints import Change
from muster.framework.snapshot import Snapshot
from muster.model.causes import Cause
from muster.model.constraints import Shape
from muster.model.gangs import GangKey
from muster.model.gpus import Cards
from muster.model.pods import Pod
from muster.model.resources import Resources
from muster.model.steps import Step

DEFAULT_MAX_HOLD_SECONDS = 3600.0


class QueuedGang(Struct, frozen=True):
    """What a gang order function sees."""

    key: GangKey
    priority: int
    created: float
    labels: Mapping[str, str]  # Of its leading member: the oldest with the highest priority.


class Demand(Struct, frozen=True):
    """One gang's part in a cycle."""

    gang: GangKey
    pods: tuple[Pod, ...]  # Its unbound members, oldest first.
    needed: int  # How many of them must be placed for any to be.
    lead: Pod  # Its oldest member with the highest priority, bound or not.
    roles_needed: Mapping[str, int] = {}
    reserve: Resources = {}  # The part of its minResources that no bound member takes yet.
    started: bool = False


class BindContext(Struct):
    """A pod, its node, and what plugins attach for the time between the cycle and the bind."""

    pod: Pod
    node: str
    annotations: dict[str, str] = {}  # These land on the pod with the Binding.
    steps: list[Step] = []
    extensions: dict[str, Any] = {}  # By plugin name; its pre-bind function gets the context.


class Reservation(Struct, frozen=True):
    """Room on one node for members of a gang that do not exist yet."""

    gang: GangKey
    node: str
    resource: str
    amount: int
    cards: Cards = ()

    def placeholder(self, queue: str) -> Pod:
        """Takes the room in a row. It has no namespace, so that selectors pass it by."""
        uid = f"{self.gang.dialect}/{self.gang}/{self.resource}@{self.node}{self.cards}"
        requests = {self.resource: self.amount}
        shape = Shape(tuple(requests.items()))
        return Pod(uid, "", self.gang.name, requests, shape, cards=self.cards, queue=queue)


class Refusal(Struct, frozen=True):
    """Why pods found no place, and when it is worth trying again."""

    cause: Cause
    wake_on: Change = Change.NONE
    back_off: bool = False  # Leave it alone for a moment, whatever changes.
    retry: bool = False  # Once that has passed, try again even if nothing has changed.
    # Gangs refused with equal signatures ask the same of the cluster, so one can try for all.
    signature: Hashable = None


class Plan(Struct, frozen=True):
    placements: tuple[BindContext, ...]
    reservations: tuple[Reservation, ...] = ()
    rest: Refusal | None = None  # For the members that it leaves out.
    complete: bool = True  # If not, the places are only held, as the quorum is not met.
    displaces: bool = False  # It needs room that gangs of a worse rank hold.
    max_hold_seconds: float = DEFAULT_MAX_HOLD_SECONDS


class SchedulingContext(Struct):
    """One attempt at a gang, or at all the gangs of a gang group. Actions set `outcome`."""

    demands: tuple[Demand, ...]
    snapshot: Snapshot  # Without the places that these gangs hold already.
    yielding: tuple[tuple[Pod, str], ...] = ()  # What worse-ranked gangs hold, with node names.
    shunned: frozenset[str] = frozenset()  # Nodes that have just failed these gangs.
    gathers: bool = False  # Whether places short of the quorum would be held.
    preparing: tuple[BindContext, ...] = ()  # Of earlier plans that still wait to be bound.
    outcome: Plan | Refusal | None = None
