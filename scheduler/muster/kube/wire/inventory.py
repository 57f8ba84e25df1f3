"""What the scheduler and a node's agent tell each other, through the Node object."""

import re

import msgspec

from muster.model import limits
from muster.model.errors import InputError, quoted
from muster.model.gpus import DEFAULT_MOST_CLIENTS, GPU, SlicedNode
from muster.model.nodes import PRODUCT_LABEL
from muster.model.profiles import MIB_PER_GB, ProfileName, extract_profile_name
from muster.model.steps import SIZE_PREFIX
from muster.model.wire import Metadata

OPT_IN_LABELS = ("muster.dev/gpu-slicing", "nos.nebuly.com/gpu-partitioning")
# Written by the agent.
INVENTORY = "muster.dev/gpu-inventory"


class Card(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    uuid: str
    index: int
    model: str
    memory_mib: int = msgspec.field(name="memoryMiB")
    reserved_mib: int = msgspec.field(default=0, name="reservedMiB")
    most_clients: int = DEFAULT_MOST_CLIENTS
    healthy: bool = True
    mps: bool = True  # Whether its MPS daemon answers.
    multi_user: bool = True  # Whether MPS serves several user ids on it at once.
    # Pods, as "namespace/name", that hold the card although no annotation of a live pod says so.
    strays: tuple[str, ...] = ()

    @property
    def memory_gb(self) -> int:
        return max(self.memory_mib - self.reserved_mib, 0) // MIB_PER_GB


class Inventory(msgspec.Struct, frozen=True, omit_defaults=True):
    """The record in `muster.dev/gpu-inventory`. Later versions may add fields, but change none."""

    cards: tuple[Card, ...]
    version: int = msgspec.field(name="v")
    problem: str = ""  # Why the agent serves no cards.


def wanted_sizes(node: Metadata) -> set[ProfileName]:
    sizes = (
        key.removeprefix(SIZE_PREFIX) for key in node.annotations if key.startswith(SIZE_PREFIX)
    )
    return {
        profile for size in sizes if (profile := extract_profile_name(f"nvidia.com/gpu-{size}"))
    }


def read_cards(node: Metadata) -> SlicedNode | None:
    """None if the node has not opted in. Cards that cannot be read leave the node's CPUs in use."""
    if not any(node.labels.get(label) == "mps" for label in OPT_IN_LABELS):
        return None
    try:
        if text := node.annotations.get(INVENTORY):
            return _from_inventory(text)
        return _from_labels(node.labels)
    except InputError as error:
        return SlicedNode(problem=str(error))


def labelled_size(node: Metadata) -> tuple[int, ...]:
    """The gb of the cards of a node that does not slice them, if a label says."""
    text = node.labels.get("nvidia.com/gpu.memory", "")
    return (int(text) // MIB_PER_GB,) if re.fullmatch("[0-9]{1,12}", text) else ()


def _from_inventory(text: str) -> SlicedNode:
    try:
        inventory = msgspec.json.decode(text, type=Inventory)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise InputError(f"the annotation {INVENTORY} cannot be read: {error}") from error
    cards = inventory.cards
    limits.CARDS.check(len(cards))
    if inventory.problem:
        raise InputError(inventory.problem)
    if not len({card.uuid for card in cards}) == len({card.index for card in cards}) == len(cards):
        raise InputError(f"the annotation {INVENTORY} lists a card twice")
    gpus = tuple(
        GPU(
            card.model,
            card.index,
            min(card.memory_gb, 2**31),
            uuid=card.uuid,
            most_clients=min(card.most_clients, 2**31),
            healthy=card.healthy,
            shareable=card.mps,
            closed=bool(card.strays),
            multi_user=card.multi_user,
        )
        for card in sorted(cards, key=lambda card: card.index)
    )
    return SlicedNode(gpus, strays=frozenset(pod for card in cards for pod in card.strays))


def _from_labels(labels: dict[str, str]) -> SlicedNode:
    """The labels of NVIDIA's GPU Feature Discovery, which take all cards to be alike."""

    def label(key: str, pattern: str) -> str:
        if key not in labels:
            raise InputError(f"no agent has published its cards, and the label {key} is missing")
        if not re.fullmatch(pattern, labels[key]):
            raise InputError(f"the label {key} has the unusable value {quoted(labels[key])}")
        return labels[key]

    count = int(label("nvidia.com/gpu.count", "[0-9]{1,9}"))
    memory_mib = int(label("nvidia.com/gpu.memory", "[1-9][0-9]{0,11}"))
    model = label(PRODUCT_LABEL, ".+")
    if count > (most := limits.CARDS.most):
        raise InputError(f"the label nvidia.com/gpu.count is {count}, which is over {most}")
    return SlicedNode(tuple(GPU(model, index, memory_mib // MIB_PER_GB) for index in range(count)))
