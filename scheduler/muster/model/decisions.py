"""What one cycle decided, and on which figures. These are a part of `muster trace -o json`."""

from enum import StrEnum

from msgspec import Struct

MOST_CHOICES = 8  # Of members that got a place, and again of shapes that got none.
MOST_VICTIMS = 16
MOST_PLUGINS = 16  # In one list of filters or scores.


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
    urgency: str  # half-bound, repair or normal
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
    alike: int  # How many members have its shape.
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


class Decision(Struct, frozen=True, gc=False):
    turn: Turn | None = None
    action: str = ""  # The one that made the plan.
    room: str = ""  # backfill or displaced, if the plan takes room that other gangs hold.
    placed: int = 0
    choices: tuple[Choice, ...] = ()
    victims: tuple[Evicted, ...] = ()
    victim_gangs: int = 0  # Listed or not.
