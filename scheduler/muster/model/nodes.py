"""A node, reduced to what placement reads."""

from collections.abc import Mapping

from msgspec import Struct

from muster.model.gpus import SlicedNode
from muster.model.resources import Resources


class Taint(Struct, frozen=True):
    key: str
    effect: str
    value: str = ""


class Node(Struct, frozen=True):
    """Heartbeats and conditions are left out, so that a node changes only when it matters."""

    name: str
    allocatable: Resources
    labels: Mapping[str, str] = {}
    taints: tuple[Taint, ...] = ()
    cordoned: bool = False
    card_sizes: tuple[int, ...] = ()  # In gb: one for each sliced card, else one from a label.
    cards: SlicedNode | None = None  # The cards with no pods on them. None on an unsliced node.

    @property
    def product(self) -> str:
        return self.labels.get("nvidia.com/gpu.product", "")
