"""Running work, in the pieces in which it can be evicted."""

from collections.abc import Collection, Container, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol, TypeAlias

from msgspec import Struct

from muster.framework.accounts import Charge
from muster.framework.rows import NodeRow
from muster.model.gangs import GangKey


class Victim(Struct, frozen=True, eq=False):
    """A member or sub-group above a gang's quorum, or a gang with all those that depend on it."""

    gang: GangKey
    charges: tuple[Charge, ...]
    queue: str
    priority: int
    started_at: float
    spot: bool = False
    leaving: bool = False  # It is on its way out already, so it only has to be waited for.
    budgets: Mapping[str, tuple[str, ...]] = {}  # By UID, the PodDisruptionBudgets of its pods.
    spare: frozenset[str] = frozenset()  # Of a whole gang: the UIDs of those above its quorum.
    # Of a spot member: for each group of the quorum that it is in, how many members can go.
    surplus: Mapping[Hashable, int] = {}
    spare_groups: Mapping[Hashable, int] = {}  # Of a sub-group: how many of its kind can go.


class Price(NamedTuple):
    """What an eviction costs. A set of victims costs its highest tier, then the sum of amounts."""

    tier: tuple[float, ...]
    amount: float


FREE = Price((), 0.0)


def price_of_all(prices: Iterable[Price]) -> Price:
    """Amounts are added in order, so that equal sets cost the same to the last digit."""
    ordered = sorted(prices)
    return Price(ordered[-1].tier, sum([each.amount for each in ordered])) if ordered else FREE


# By a queue that would lose running work: the least that it can cost to make room on each row,
# with the row, cheapest first. Under `NO_QUEUE` are the rows on which no queue need lose any.
Floors: TypeAlias = Mapping[str, Collection[tuple[Price, int]]]
NO_QUEUE = ""


class Need(NamedTuple):
    """What one pod needs of a node, as far as evictions can give it."""

    requests: tuple[tuple[str, int], ...]
    only_room: bool  # No predicate objects to the node's other pods themselves.


class Occupancy(Protocol):
    """Looked up only when an action asks, since it takes a pass over the pods in question."""

    @property
    def leaving(self) -> Container[str]:
        """The UIDs of the pods that terminate or are about to."""

    def doomed(self) -> list[Charge]:
        """The pods that are about to terminate, and so still count as running."""

    def victims(self, queues: Iterable[str]) -> list[Victim]:
        """What may ever be evicted from these queues, and every pod that is leaving anyway."""

    def victims_on(self, rows: Iterable[NodeRow], queues: Iterable[str] | None) -> list[Victim]:
        """Those of `victims` that have a pod on these nodes. None stands for every queue."""

    def floors(self, need: Need) -> Iterator[Floors | None]:
        """Gives None after each bit of work, and then the floors for a pod, if there are any."""

    def overstayers(self) -> list[Victim]:
        """The same, but only work that was let into reserved room and should be gone by now."""

    def disruptions_allowed(self) -> dict[str, int]:
        """For each PodDisruptionBudget, how many more of its pods may go."""
