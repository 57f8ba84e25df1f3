"""What goes into a cycle, and what comes out."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

from msgspec import Struct, structs

from muster.framework.accounts import Accounts, Ceiling, Credit
from muster.framework.hints import Change
from muster.framework.snapshot import Snapshot
from muster.framework.victims import Occupancy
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
    cost: Resources = {}  # Of its quorum, in the units of quota.
    credits: tuple[Credit, ...] = ()
    over: tuple[Ceiling, ...] = ()  # Bounds that only evictions can bring that cost within.
    card_gb: tuple[float, float] = (0, math.inf)  # The sizes of card that its quota allows.
    preemptible: bool = True
    required_topology: tuple[str, ...] = ()  # Node labels whose values its members share.
    preferred_topology: tuple[str, ...] = ()
    bound_to: tuple[str, ...] = ()  # The node of each bound member.

    @property
    def queue(self) -> str:
        return self.lead.queue

    @property
    def priority(self) -> int:
        return self.lead.priority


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

    def placeholder(self, lead: Pod) -> Pod:
        """Takes the room in a row. It has no namespace, so that selectors pass it by."""
        uid = f"{self.gang.dialect}/{self.gang}/{self.resource}@{self.node}{self.cards}"
        requests = {self.resource: self.amount}
        shape = Shape(tuple(requests.items()))
        return Pod(
            uid,
            "",
            self.gang.name,
            requests,
            shape,
            cards=self.cards,
            queue=lead.queue,
            priority=lead.priority,
        )


class Refusal(Struct, frozen=True):
    """Why pods found no place, and when it is worth trying again."""

    cause: Cause
    wake_on: Change = Change.NONE
    back_off: bool = False  # Leave it alone for a moment, whatever changes.
    retry: bool = False  # Once that has passed, try again even if nothing has changed.
    # Gangs refused with equal signatures ask the same of the cluster, so one can try for all.
    signature: Hashable = None
    found: int = 0  # For how many members there was room.
    retry_at: float = math.inf  # When time alone may have changed the answer.
    evict_after: float = 0.0  # Until when to look for no victims,
    reserve_after: float = 0.0  # and to set no room aside.
    keeps_aside: bool = False  # The room set aside for it stays so.
    stalled: bool = False  # That room was given up, since it had stopped draining.


class SetAside(Struct, frozen=True):
    """Room that is held for a waiting gang while other pods still run in it."""

    start: float | None  # When they will all have ended, if they all say.
    review_at: float
    idle: int  # How much of the room was free when it was last reviewed.
    found: int  # For how many members there was room anywhere, when it was last chosen.
    since: float  # When it first had a whole place free, or infinity.
    first_start: tuple[float, float] | None  # When `start` was first known, and what it was then.

    def likely_start(self, now: float) -> float | None:
        """Work often ends before it has promised to. Expect `start` to keep coming closer so."""
        if self.start is None or self.first_start is None:
            return None
        known_at, first = self.first_start
        drift = max(first - self.start, 0) / max(now - known_at, 1)
        return now + (self.start - now) / (1 + drift)


class Plan(Struct, frozen=True):
    placements: tuple[BindContext, ...]
    reservations: tuple[Reservation, ...] = ()
    rest: Refusal | None = None  # For the members that it leaves out.
    complete: bool = True  # If not, the places are only held, as the quorum is not met.
    displaces: bool = False  # It needs room that gangs of a worse rank hold.
    backfills: bool = False  # It uses room that is set aside for after its pods' end.
    victims: tuple[Pod, ...] = ()  # It is bound only once these are gone.
    aside: SetAside | None = None  # For an incomplete plan whose places are not free yet.


class SchedulingContext(Struct):
    """One attempt at a gang, or at all the gangs of a gang group. Actions set `outcome`."""

    demands: tuple[Demand, ...]
    snapshot: Snapshot  # Without the places that these gangs hold already.
    now: float
    accounts: Accounts
    occupancy: Occupancy
    max_hold_seconds: float
    backfill: tuple[tuple[Pod, str], ...] = ()  # What is set aside for after these pods' end.
    yielding: tuple[tuple[Pod, str], ...] = ()  # What worse-ranked gangs hold, with node names.
    shunned: frozenset[str] = frozenset()  # Nodes that have just failed these gangs.
    gathers: bool = False  # Whether places short of the quorum would be held.
    preparing: tuple[BindContext, ...] = ()  # Of earlier plans that still wait to be bound.
    waiting_since: float = 0.0
    evict_after: float = 0.0
    reserve_after: float = 0.0
    stalls: int = 0
    set_aside: SetAside | None = None  # What is set aside for these gangs,
    set_aside_nodes: Mapping[str, GangKey] = {}  # and where it is for others that do not yield.
    may_set_aside: bool = True  # No gang ahead of it in its tenant's line has room set aside.
    outcome: Plan | Refusal | None = None

    @property
    def refusal(self) -> Refusal | None:
        """Why the quorum has no places so far."""
        outcome = self.outcome
        return outcome.rest if isinstance(outcome, Plan) else outcome

    def amend(
        self,
        *,
        note: str = "",
        wake_on: Change = Change.NONE,
        retry_at: float = math.inf,
        **fields: Any,
    ) -> None:
        """Add to an earlier action's refusal a sentence, more to wake for, or other fields."""
        if old := self.refusal:
            cause = old.cause
            if note:
                cause = Cause(cause.reason, f"{cause.message} {note}", f"{cause.key[1]} {note}")
            fields |= {"wake_on": old.wake_on | wake_on, "retry_at": min(old.retry_at, retry_at)}
            new = structs.replace(old, cause=cause, **fields)
            outcome = self.outcome
            self.outcome = structs.replace(outcome, rest=new) if isinstance(outcome, Plan) else new
