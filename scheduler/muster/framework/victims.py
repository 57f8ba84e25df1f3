"""Running work, in the pieces in which it can be evicted."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, Protocol

from msgspec import Struct

from muster.framework.accounts import Charge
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


class Occupancy(Protocol):
    """Looked up only when an action asks, since it takes a pass over the pods in question."""

    def victims(self, queues: Iterable[str]) -> list[Victim]:
        """What may ever be evicted from these queues, and every pod that is leaving anyway."""

    def overstayers(self) -> list[Victim]:
        """The same, but only work that was let into reserved room and should be gone by now."""

    def disruptions_allowed(self) -> dict[str, int]:
        """For each PodDisruptionBudget, how many more of its pods may go."""
