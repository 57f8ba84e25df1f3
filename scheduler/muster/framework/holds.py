"""Room that is taken on a node, but by no bound pod.

A hold takes resources and repels other pods, as a nominated pod does in kube-scheduler. It never
satisfies another pod's affinity. Every hold counts against its owner's quota, and expires.
"""

import math
from enum import IntEnum, auto
from typing import Any, NamedTuple

from msgspec import Struct

from muster.framework.accounts import Tenant
from muster.model.constraints import Shape
from muster.model.gangs import GangKey
from muster.model.gpus import Cards
from muster.model.pods import Pod


class Rank(NamedTuple):
    """A gang's place in its tenant's order. Lower is better."""

    urgency: int
    order: tuple[Any, ...]  # From the plugins, and last the time of creation.
    arrival: int

    @property
    def created(self) -> float:
        return float(self.order[-1][0]) if self.order else math.inf


class HoldKind(IntEnum):
    BINDING = auto()  # For a pod of a committed plan. No other gang can displace this kind.
    PARTIAL = auto()  # For a member that waits for room for the rest of its quorum.
    REPLACEMENT = auto()  # For the pod that is expected in place of a lost member.
    PLACEHOLDER = auto()  # For members that `minResources` announces, or of a later stage.
    RESERVATION = auto()  # For a member that waits for the pods in its place to end.
    MOVE = auto()  # For the pod that is expected in place of one that `consolidate` has moved.


class Hold(Struct, frozen=True):
    owner: GangKey
    kind: HoldKind
    pod: Pod  # The pod that the room is for, or a stand-in if that does not exist yet.
    node: str
    expires: float
    rank: Rank

    @property
    def tenant(self) -> Tenant:
        return Tenant(self.pod.queue, self.owner.namespace)


class Placeholder(Struct, frozen=True):
    """Room on one node for members of a gang that do not exist yet."""

    gang: GangKey
    node: str
    resource: str
    amount: int
    cards: Cards = ()

    def stand_in(self, lead: Pod) -> Pod:
        """Takes the room in a row. It has no namespace, so that no selector matches it."""
        uid = f"{tuple(self.gang)}/{self.resource}@{self.node}{self.cards}"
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
            protected=lead.protected,
        )


class Reservation(Struct, frozen=True):
    """How far the nodes that are reserved for a waiting gang have drained."""

    start: float | None  # When the pods in its places will all have ended, if they all say.
    review_at: float
    idle: int  # How much of the reserved room was free at the last review.
    found: int  # For how many members there was room anywhere, when the nodes were last chosen.
    since: float  # When the gang first had a whole place free, or infinity.
    first_start: tuple[float, float] | None  # When `start` was first known, and what it was then.

    def likely_start(self, now: float) -> float | None:
        """Pods often end before they have promised to, so `start` is expected to keep moving up."""
        if self.start is None or self.first_start is None:
            return None
        known_at, first = self.first_start
        drift = max(first - self.start, 0) / max(now - known_at, 1)
        # The pods that backfill end early too, so at least half of the gap is lent.
        return now + (self.start - now) / (1 + min(drift, 1))
