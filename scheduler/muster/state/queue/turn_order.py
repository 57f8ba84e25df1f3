"""Keeps the tenants sorted by their turns, in one list for each queue that has children.

A bind moves the share of a whole branch of the queue tree, and so the turn of every tenant in it.
Their order among each other stays, though. So a branch keeps its share once, and its list has the
turns without it. Of these, only the first is in the list above.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TypeAlias

from sortedcontainers import SortedList

from muster.framework import Tenant
from muster.framework.framework import SortKey
from muster.framework.holds import Rank
from muster.state.queue.order import Borrowing

# Urgency, turns of wasted work, guarantees, how long nodes have drained, the plugins' keys.
Turn: TypeAlias = tuple[int, int, Borrowing, float, SortKey, Rank, Tenant]


class _Branch:
    def __init__(self, name: str, parent: "_Branch | None") -> None:
        self.name = name
        self.parent = parent
        self.children: dict[str, _Branch] = {}
        self.shares: SortKey = ()  # This level's part of each plugin's key.
        self.turns: SortedList[Turn] = SortedList()
        self.listed: Turn | None = None  # In the parent's turns.
        self.first_of: dict[Tenant, _Branch] = {}  # For the turns that children have listed.

    def without_share(self, turn: Turn) -> Turn:
        """Keeps the share. The key of a tenant whose plugin has failed has none."""
        self.shares = tuple([each[:1] for each in turn[4]]) or self.shares
        return *turn[:4], tuple([each[1:] for each in turn[4]]), *turn[5:]

    def with_share(self, turn: Turn) -> Turn:
        key = tuple([share + rest for share, rest in zip(self.shares, turn[4], strict=False)])
        return *turn[:4], key, *turn[5:]

    def merged(self) -> Iterator[Turn]:
        """A child's further turns are looked at only once its first has been given."""
        later: list[tuple[Turn, Iterator[Turn]]] = []

        def follow(rest: Iterator[Turn]) -> None:
            if turn := next(rest, None):
                heapq.heappush(later, (turn, rest))

        follow(own := iter(self.turns))
        while later:
            turn, rest = heapq.heappop(later)
            yield turn
            follow(rest)
            if rest is own and (child := self.first_of.get(turn[-1])):
                follow(map(child.with_share, islice(child.merged(), 1, None)))


class TurnOrder:
    def __init__(self) -> None:
        self._top = _Branch("", None)
        self._places: dict[Tenant, tuple[_Branch, Turn]] = {}

    def __iter__(self) -> Iterator[Turn]:
        return self._top.merged() if self._top.children else iter(self._top.turns)

    @property
    def first(self) -> Turn:
        return self._top.turns[0]

    def get(self, tenant: Tenant) -> Turn | None:
        branch, turn = self._places.get(tenant, (self._top, None))
        while turn and branch.parent:
            branch, turn = branch.parent, branch.with_share(turn)
        return turn

    def any_below(self, path: Sequence[str]) -> Tenant | None:
        """A tenant of the deepest branch on a path from the top, if there is such a branch."""
        branch = self._top
        for name in path:
            if name not in branch.children:
                break
            branch = branch.children[name]
        return branch.turns[0][-1] if branch.parent else None

    def put(self, turn: Turn, path: Sequence[str]) -> None:
        """`path` has the queues above the tenant, from the top. They get the turn's shares."""
        self.discard(turn[-1])
        branch = self._top
        for name in path:
            if name not in branch.children:
                branch.children[name] = _Branch(name, branch)
            branch = branch.children[name]
            turn = branch.without_share(turn)
        branch.turns.add(turn)
        self._places[turn[-1]] = branch, turn
        _list_firsts(branch)

    def discard(self, tenant: Tenant) -> None:
        if place := self._places.pop(tenant, None):
            branch, turn = place
            branch.turns.remove(turn)
            _list_firsts(branch)


def _list_firsts(branch: _Branch) -> None:
    while parent := branch.parent:
        if branch.listed:
            parent.turns.remove(branch.listed)
            del parent.first_of[branch.listed[-1]]
        if branch.turns:
            branch.listed = branch.with_share(branch.turns[0])
            parent.turns.add(branch.listed)
            parent.first_of[branch.listed[-1]] = branch
        else:
            del parent.children[branch.name]
        branch = parent
