"""The coordinator's tables of units that have no pods yet: those that wait, and those admitted.

A Job is known by the key that a plain pod of its name would have, and a PodGroup by its own.
"""

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar

from sortedcontainers import SortedList

from muster.framework import QueueUnit, Tenant
from muster.model.catalog import Job
from muster.model.causes import Cause
from muster.model.gangs import GangKey, PodGroup
from muster.model.quotas import Scopes
from muster.model.resources import Resources
from muster.state.timers import Timers

G = TypeVar("G", bound=Hashable)
K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

Place: TypeAlias = tuple[int, float, int]  # Lower is better: score, age, order of arrival.


@dataclass(eq=False, slots=True)
class Ticket:
    """A unit that waits to be admitted."""

    key: GangKey
    source: Job | PodGroup
    unit: QueueUnit
    created: float
    arrival: int
    score: int = 0
    problem: Cause | None = None  # Why no plugin is even asked.
    cause: Cause | None = None  # None until it has been looked at.
    line: "Line | None" = None
    short_of_limit: bool = False
    short_of_quota: bool = False  # It has been, at some time.

    @property
    def place(self) -> Place:
        return -self.score, self.created, self.arrival

    @property
    def tenant(self) -> Tenant:
        return Tenant(self.unit.tenant, self.unit.namespace)


@dataclass(eq=False, slots=True)
class Line:
    """Units that cannot pass while the first of them waits, so an event costs one look for all."""

    signature: Hashable
    root: str  # The top of its queue's tree.
    namespace: str
    tickets: "SortedList[tuple[Place, Ticket]]" = field(default_factory=SortedList)


@dataclass(eq=False, slots=True)
class Promise:
    """An admitted unit, and the part of its use that is assumed since nothing counts it yet."""

    key: GangKey
    source: Job | PodGroup
    unit: QueueUnit
    until: float  # Pods that have not come by then are no longer expected.
    note: str = ""  # For the Job's Event.
    pods: set[str] = field(default_factory=set)  # Those that live, by UID.
    uncharged: Resources = field(default_factory=dict)  # To its queue.
    to_come: Resources = field(default_factory=dict)  # In the names of ResourceQuota,
    come: Resources = field(default_factory=dict)  # as is this.


class Sums(dict[G, dict[K, dict[str, int]]], Generic[G, K]):
    """Running totals under two keys, with no empty entries."""

    def post(self, group: G, key: K, amounts: Resources, sign: int) -> None:
        sums = self.setdefault(group, {}).setdefault(key, {})
        for name, amount in amounts.items():
            sums[name] = sums.get(name, 0) + sign * amount
            if not sums[name]:
                del sums[name]
        if not sums:
            del self[group][key]
        if not self[group]:
            del self[group]


class Units:
    def __init__(self) -> None:
        self.tickets: dict[GangKey, Ticket] = {}
        self.by_queue: dict[str, dict[GangKey, Ticket]] = {}
        self.arrivals = itertools.count()
        # Each ticket is in one of these three.
        self.fresh: dict[Ticket, None] = {}
        self.lines: dict[Hashable, Line] = {}
        self.aside: dict[str, dict[Ticket, None]] = {}  # By namespace. No freed room helps these.
        self.lines_under: dict[str, dict[Line, None]] = {}  # By root.
        self.lines_in: dict[str, dict[Line, None]] = {}  # By namespace.

        self.promises: dict[GangKey, Promise] = {}
        self.outdated: dict[Promise, None] = {}
        self.expiries = Timers()
        self.uncharged_by_priority: Sums[str, int] = Sums()  # Each first by queue,
        self.uncharged_by_namespace: Sums[str, str] = Sums()
        self.to_come: Sums[str, Scopes] = Sums()  # and these by namespace.
        self.come: Sums[str, Scopes] = Sums()

        # Where there may be room now.
        self.roots: set[str] = set()
        self.namespaces: set[str] = set()
        self.redescribe = False  # Queues, PriorityClasses or these have changed.
        self.card_prices: tuple[Resources, ...] = ()
        self.recount_at = math.inf
        self.tick_at = math.inf

    @property
    def next_deadline(self) -> float | None:
        earliest = min(self.recount_at, self.tick_at, self.expiries.earliest or math.inf)
        return earliest if earliest < math.inf else None

    def add(self, ticket: Ticket) -> None:
        self.remove(ticket.key)
        self.tickets[ticket.key] = ticket
        self.by_queue.setdefault(ticket.unit.tenant, {})[ticket.key] = ticket
        self.fresh[ticket] = None

    def remove(self, key: GangKey) -> None:
        if ticket := self.tickets.pop(key, None):
            _discard(self.by_queue, ticket.unit.tenant, key)
            if line := ticket.line:  # The room that was kept for it is free again.
                self.roots.add(line.root)
                self.namespaces.add(line.namespace)
            self._unfile(ticket)

    def refresh(self, ticket: Ticket) -> None:
        self._unfile(ticket)
        self.fresh[ticket] = None

    def set_aside(self, ticket: Ticket) -> None:
        self._unfile(ticket)
        self.aside.setdefault(ticket.unit.namespace, {})[ticket] = None

    def line_up(self, ticket: Ticket, signature: Hashable, root: str) -> None:
        if ticket.line and ticket.line.signature == signature:
            return
        self._unfile(ticket)
        if signature not in self.lines:
            line = self.lines[signature] = Line(signature, root, ticket.unit.namespace)
            self.lines_under.setdefault(root, {})[line] = None
            self.lines_in.setdefault(line.namespace, {})[line] = None
        ticket.line = self.lines[signature]
        ticket.line.tickets.add((ticket.place, ticket))

    def _unfile(self, ticket: Ticket) -> None:
        self.fresh.pop(ticket, None)
        _discard(self.aside, ticket.unit.namespace, ticket)
        if line := ticket.line:
            ticket.line = None
            line.tickets.remove((ticket.place, ticket))
            if not line.tickets:
                del self.lines[line.signature]
                _discard(self.lines_under, line.root, line)
                _discard(self.lines_in, line.namespace, line)


def _discard(tables: dict[str, dict[K, V]], name: str, key: K) -> None:
    if key in tables.get(name, ()):
        del tables[name][key]
        if not tables[name]:
            del tables[name]
