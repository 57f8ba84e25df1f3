"""What goes into a cycle, and what comes out."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from msgspec import Struct, structs

from muster.framework.accounts import Accounts, Ceiling, Credit
from muster.framework.hints import Change
from muster.framework.holds import Placeholder, Reservation
from muster.framework.moves import Move, Owners
from muster.framework.snapshot import Snapshot
from muster.framework.victims import Occupancy
from muster.model.causes import Cause
from muster.model.evictions import Grounds
from muster.model.gangs import GangKey
from muster.model.pods import OVERSTAY_SECONDS, Pod
from muster.model.quorum import Quorum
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
    pods: tuple[Pod, ...]  # Its unbound members: those of the quorum first, then by age.
    needed: int  # How many of them must be placed for any to be.
    lead: Pod  # Its oldest member with the highest priority, bound or not.
    quorum: Quorum  # What the placed members must satisfy, beside those that count already.
    min_resources: Resources = {}  # The part of its `minResources` that no bound member takes.
    started: bool = False
    cost: Resources = {}  # Of its quorum, in the units of quota.
    credits: tuple[Credit, ...] = ()
    over: tuple[Ceiling, ...] = ()  # Bounds that only evictions can bring that cost within.
    card_gb: tuple[float, float] = (0, math.inf)  # The sizes of card that its quota allows.
    preemptible: bool = True
    required_topology: tuple[str, ...] = ()  # Node labels whose values its members share.
    preferred_topology: tuple[str, ...] = ()
    bound_to: tuple[str, ...] = ()  # The node of each bound member.
    kept: tuple[Credit, ...] = ()  # Quota that is free, but meant for workloads ahead of it.
    bound: tuple[Pod, ...] = ()  # Its bound members, whose sub-groups stay where they are.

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


class Refusal(Struct, frozen=True):
    """Why pods found no place, and when it is worth trying again."""

    cause: Cause
    wake_on: Change = Change.NONE
    back_off: bool = False  # Leave it alone for a moment, whatever changes.
    retry: bool = False  # Once that has passed, try again even if nothing has changed.
    # Gangs refused with equal signatures ask the same of the cluster, so one can try for all.
    signature: Hashable = None
    found: int = 0  # For how many members there was room.
    lacks: int = 0  # For at least how many of the quorum the nodes lack the mere resources.
    retry_at: float = math.inf  # When time alone may have changed the answer.
    evict_after: float = 0.0  # The gang looks for no victims before this time.
    reserve_after: float = 0.0  # The gang reserves no nodes before this time.
    keeps_reservation: bool = False  # The gang's reservation stands as it is.
    awaits_reservation: bool = False  # Only other gangs' reservations kept it from making one.
    crowded_pool: Hashable = None  # The nodes that suit it, if too many are reserved already.
    unfit: bool = False  # Even with their resources free, today's nodes would not take the gang.
    stalled: bool = False  # The gang gave its reservation up, since that had stopped draining.
    move_after: float = 0.0  # The gang looks for no pods to move before this time.
    # A resource, and how much more of it must be free, on whichever nodes, before moves can help.
    scattered: tuple[str, int] | None = None


class Plan(Struct, frozen=True):
    placements: tuple[BindContext, ...]
    placeholders: tuple[Placeholder, ...] = ()
    rest: Refusal | None = None  # For the members that it leaves out.
    complete: bool = True  # If not, the places are only held, as the quorum is not met.
    displaces: bool = False  # It needs room that lower-ranked gangs hold.
    backfills: bool = False  # It uses room that is reserved for after its pods' end.
    victims: tuple[Pod, ...] = ()  # It is bound only once these are gone.
    max_grace_seconds: Mapping[str, float] = {}  # By UID, for the victims whose exit is capped.
    reservation: Reservation | None = None  # For an incomplete plan whose places are not free yet.
    moves: tuple[Move, ...] = ()  # For those of the victims whose replacements get a place.
    grounds: Mapping[str, Grounds] = {}  # By UID: by what right each victim goes.


def grace_caps(plan: Plan) -> dict[str, int]:
    """The capped grace periods, by UID. Zero would free a pod's room while it still runs."""
    return {
        pod.uid: max(math.ceil(plan.max_grace_seconds[pod.uid]), 1)
        for pod in plan.victims
        if pod.uid in plan.max_grace_seconds and pod.queue and not (pod.immune or pod.protected)
    }


def victims_due(plan: Plan, now: float) -> float:
    if not plan.victims:
        return now
    caps = grace_caps(plan)
    ends = (
        min(pod.deleted_at or now + pod.grace_seconds, now + caps.get(pod.uid, math.inf))
        for pod in plan.victims
    )
    return max(ends) + OVERSTAY_SECONDS


class SchedulingContext(Struct):
    """One attempt at a gang, or at all the gangs of a gang group. Actions set `outcome`."""

    demands: tuple[Demand, ...]
    snapshot: Snapshot  # Without the holds that these gangs have already.
    now: float
    accounts: Accounts
    occupancy: Occupancy
    max_hold_seconds: float
    # Other gangs' holds that these gangs may use, each as a pod and the name of its node.
    backfill: tuple[tuple[Pod, str], ...] = ()  # Reserved for after these gangs will have ended.
    displaceable: tuple[tuple[Pod, str], ...] = ()  # Held by lower-ranked gangs.
    excluded_nodes: frozenset[str] = frozenset()  # They failed these gangs, so are the last choice.
    holds_partial: bool = False  # Whether places short of the quorum would be held.
    preparing: Sequence[BindContext] = ()  # Of earlier plans that still wait to be bound.
    waiting_since: float = 0.0
    evict_after: float = 0.0
    reserve_after: float = 0.0
    stalls: int = 0
    reservation: Reservation | None = None  # These gangs' own.
    reserved_nodes: Mapping[str, GangKey] = {}  # By gangs that these cannot displace.
    may_reserve: bool = True  # No gang of the same tenant that is ahead of them has a reservation.
    outcome: Plan | Refusal | None = None
    reserving: bool = False  # The pods that drafts lack are only waited for, and keep their quota.
    owners: Owners | None = None
    move_after: float = 0.0
    has_destinations: bool = False  # These gangs replace moved pods, and hold places for that.
    starts_at: float = 0.0  # If later than now, maintenance windows are judged from then.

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
