"""Running pods that are deleted so that their owners make them again on other nodes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from muster.framework.victims import Victim
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.resources import Resources

if TYPE_CHECKING:
    from muster.framework.plans import Demand


class Move(Struct, frozen=True):
    """A victim of a plan, and the place that is held for its replacement."""

    pod: Pod  # As it would be placed there, with the victim's UID.
    node: str
    hold_seconds: float  # From when the victim has gone.
    counts_until: float  # Toward the cap on its workload's moves.


class Owners(Protocol):
    """What the state knows of the controllers of running pods."""

    def will_replace(self, victim: Victim) -> bool:
        """Whether new pods would come for all of a victim's, and could start as they did."""

    def replacements(self, victim: Victim) -> list["Demand"]:
        """What those new pods would ask for. They have the UIDs of the old ones."""

    def recent_moves(self, pod: Pod) -> Sequence[float]:
        """For each move of the pod's workload that still counts, until when it does."""

    def cost(self, pod: Pod, node: Node) -> Resources:
        """What a replacement would cost in quota on a node."""
