"""What one cycle decided, and on which figures. These are a part of `muster trace -o json`."""

import math
import re
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct

from muster.model.pods import Pod

MOST_CHOICES = 8  # Of members that got a place, and again of shapes that got none.
MOST_VICTIMS = 16
MOST_PLUGINS = 16  # In one list of filters or scores.

_MOST_NODES = 8
_LARGEST = 1e300
_TRACE_ID = re.compile("(?!0{32})[0-9a-f]{32}")


def finite(figure: float) -> float:
    """A plugin may give any float, but JSON has no infinity. A score of NaN is the lowest."""
    return -_LARGEST if math.isnan(figure) else max(min(figure, _LARGEST), -_LARGEST) or 0.0


class Rival(Struct, frozen=True, gc=False):
    """A gang that was ready too, and the first term of the order in which it lost."""

    gang: str
    queue: str
    by: str  # A term of Muster's own, such as "priority" or "age", or the name of a plugin.
    figures: tuple[float, ...] = ()  # The winner's and the rival's, if the term has any.


class Turn(Struct, frozen=True, gc=False):
    """Why a gang was tried when it was."""

    queue: str
    priority: int
    urgency: str  # half-bound, repair, front or normal
    guaranteed: bool  # It is within the guarantee of its queue, or of one above.
    trigger: str  # new, hint, retry or periodic
    rivals: tuple[Rival, ...] = ()  # The next of its own tenant, and the first of the next tenant.


class Contest(Struct, frozen=True, gc=False):
    """A choice among the nodes, or among the cards of one."""

    total: int
    removed: dict[str, int]  # By the first filter that refused each.
    runner_up: str = ""
    scores: dict[str, tuple[float, ...]] = {}  # By plugin: the winner's, and any runner-up's.
    tied: int = 0  # How many others scored as much as the winner.

    @property
    def left(self) -> int:
        return self.total - sum(self.removed.values())


class Basis(StrEnum):
    """What settled a member's node."""

    NONE = "none"  # No node was found.
    SCORE = "score"
    ONLY = "only"
    TIE = "tie"
    TOPOLOGY = "topology"  # The best score, but nodes that fit were outside the gang's subset.
    SEARCH = "search"
    LAST_RESORT = "last-resort"
    VICTIMS = "victims"
    RESERVATION = "reservation"
    ACTION = "action"  # The action made the plan without comparing scores.


class Choice(Struct, frozen=True, gc=False):
    """One member's place, or lack of one, with the members before it already placed."""

    namespace: str
    pod: str
    uid: str
    alike: int  # How many members have its shape, or 0 if that was not counted.
    basis: Basis
    node: str = ""
    cards: tuple[str, ...] = ()
    among_nodes: Contest | None = None
    among_cards: Contest | None = None
    domain: str = ""  # Such as "rack r1".
    scored_for: str = ""  # The like member whose place it took, to put ranks in order.


class Evicted(Struct, frozen=True, gc=False):
    """The pods that one gang loses, and why that is lawful."""

    gang: str
    queue: str
    pods: int
    nodes: tuple[str, ...]  # The first few.
    grounds: str
    figures: str = ""  # Priorities, or each queue's use against its guarantee.
    trace_id: str = ""  # Of the cycle that bound it.


def evicted(pods: Sequence[Pod], grounds: str, figures: str) -> Evicted:
    """For pods of one gang."""
    nodes, first = tuple(sorted({pod.node for pod in pods})[:_MOST_NODES]), pods[0]
    trace_id = next(iter(binding_traces(pods)), "")
    return Evicted(str(first.gang_key), first.queue, len(pods), nodes, grounds, figures, trace_id)


def binding_traces(pods: Sequence[Pod]) -> list[str]:
    """The ids of the cycles that bound these pods. A pod's author may have written anything."""
    plans = dict.fromkeys(pod.placement.plan for pod in pods if pod.placement)
    return list(filter(_TRACE_ID.fullmatch, plans))


class Decision(Struct, frozen=True, gc=False):
    turn: Turn | None = None
    action: str = ""  # The one that made the plan.
    room: str = ""  # own, backfill or displaced, if the plan takes room that was held.
    placed: int = 0
    choices: tuple[Choice, ...] = ()
    victims: tuple[Evicted, ...] = ()
    victim_gangs: int = 0  # Listed or not.
