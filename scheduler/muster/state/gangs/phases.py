"""A gang's phases, the events that move it between them, and the data that each phase carries.

A gang is half-bound if a pod of the plan that was to start it provably never got bound. Any other
gang that has started and lacks its quorum is damaged. When in doubt a gang is damaged, since only a
half-bound one is deleted unasked, and a restart must never cost anyone a running job.

Only the leader moves gangs between phases. A new leader starts each as `Pending`, and works the
rest out from the pods. One that has only taken up a new config also keeps the `since` of each.
docs/architecture.md draws `TRANSITIONS`, and a test keeps the two alike.
"""

from collections.abc import Mapping
from enum import StrEnum
from operator import attrgetter
from typing import Any

from msgspec import Struct

from muster.model.causes import Cause
from muster.model.pods import Pod


class Wait(Struct, frozen=True):
    """What a gang's pending members have met since the gang last had a plan bound."""

    cause: Cause | None = None
    since: float = 0.0  # The time of the first cycle.
    refused: bool = False  # The last cycle found no quorum, and the gang holds no part of one.
    unfit: bool = False  # It also found that freed resources would not help.
    # Members above the quorum for which the queue has no room, and their own cause.
    left_out: frozenset[str] = frozenset()
    left_out_cause: Cause | None = None
    abandoned_plans: int = 0
    # When the gang may next hold, evict or reserve, and how often that has come to nothing.
    hold_after: float = 0.0
    expired_holds: int = 0
    evict_after: float = 0.0
    wasted_evictions: int = 0
    reserve_after: float = 0.0
    stalls: int = 0
    displaced_at: float = 0.0  # When another gang last took its reservation.
    move_after: float = 0.0


class Phase(Struct, frozen=True):
    """In any phase a gang may have pending members, and so a `wait` and cycles."""

    wait: Wait = Wait()
    cycles: int = 0
    last_cycles: Mapping[str, int] = {}  # By UID, the last cycle that tried each member.
    excluded_nodes: Mapping[str, float] = {}  # Until when each is the gang's last choice.


class Pending(Phase, frozen=True):
    """The gang has not started."""


class Binding(Phase, frozen=True, kw_only=True):
    """A plan is committed, and some of its pods are not bound yet."""

    plan: str
    before: Phase
    failed: bool = False  # A member that the gang needs in order to start will not be bound.
    # Bound members that were lost meanwhile. If they make up the quorum, the gang has started.
    lost: list[Pod] = []


class HalfBound(Phase, frozen=True, kw_only=True):
    """Finishing the gang comes before all other work. After its wait time, it is deleted."""

    first_plan: str
    since: float


class Running(Phase, frozen=True):
    """The gang has its quorum."""


class Damaged(Phase, frozen=True, kw_only=True):
    """The gang has started, and lacks its quorum. It is deleted only under `repair-timeout`."""

    since: float | None  # None while no member is bound.


class PhaseEvent(StrEnum):
    PLAN_COMMITTED = "plan committed"
    QUORUM_MET = "quorum met"
    FIRST_PLAN_FAILED = "first plan partly bound"
    BELOW_QUORUM = "below quorum"
    NO_MEMBERS = "no member counts"
    RUN_ENDED = "PodGroup deleted"
    LEADER_CHANGED = "leader changed"


_COMMITTED, _MET, _FAILED, _BELOW, _NONE, _ENDED, _LEADER = PhaseEvent
_COMMON = attrgetter(*Phase.__struct_fields__)
_RESET = {_NONE: Pending, _LEADER: Pending}

TRANSITIONS: Mapping[type[Phase], Mapping[PhaseEvent, type[Phase]]] = {
    Pending: {
        _COMMITTED: Binding,
        _MET: Running,
        _FAILED: HalfBound,
        _BELOW: Damaged,
        _LEADER: Pending,
    },
    Binding: {_MET: Running, _FAILED: HalfBound, _BELOW: Damaged, _ENDED: Binding, **_RESET},
    HalfBound: {_COMMITTED: Binding, _MET: Running, _BELOW: Damaged, **_RESET},
    Running: {_COMMITTED: Binding, _BELOW: Damaged, _ENDED: Pending, **_RESET},
    Damaged: {_COMMITTED: Binding, _MET: Running, _BELOW: Damaged, _ENDED: Pending, **_RESET},
}


def after(phase: Phase, event: PhaseEvent, **data: Any) -> Phase:
    """The phase that an event leads to. An event that the table lacks is a bug, and raises."""
    return TRANSITIONS[type(phase)][event](*_COMMON(phase), **data)
