"""What `muster get gpus` prints: its JSON, and its tables."""

from collections import Counter
from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct, field

from muster.cli.terminal import plain, print_table, warn
from muster.model.errors import listed


class Health(StrEnum):
    HEALTHY = "Healthy"
    NO_MPS = "NoMPS"
    UNHEALTHY = "Unhealthy"


class PodEntry(Struct, frozen=True, rename="camel"):
    namespace: str
    name: str
    slices: dict[str, int]
    whole_cards: int


class CardEntry(Struct, frozen=True):
    index: int
    uuid: str | None
    model: str
    health: Health
    memory_gb: int = field(name="memoryGb")
    free_gb: int | None = field(name="freeGb")
    whole: bool
    slices: dict[str, int]
    pods: list[PodEntry]


class DeviceEntry(Struct, frozen=True):
    name: str
    profile: str | None
    share: float
    claim: str | None
    pods: list[PodEntry]


class ClaimableEntry(Struct, frozen=True):
    name: str
    uuid: str | None
    model: str
    memory_gb: int = field(name="memoryGb")
    free: float | None
    devices: list[DeviceEntry]


class NodeEntry(Struct, frozen=True, rename="camel"):
    name: str
    sliced: bool
    problem: str | None
    gpus: int
    free_gpus: int | None
    cards: list[CardEntry]
    unlocated_pods: list[PodEntry]
    claimable_cards: list[ClaimableEntry]
    outage: str | None


class GpuReport(Struct, frozen=True):
    nodes: list[NodeEntry]

    def print_tables(self) -> None:
        tables = {
            ("NODE", "CARD", "MODEL", "HEALTH", "MEMORY", "FREE", "SLICES", "PODS"): [
                _card_row(node, card) for node in self.nodes for card in node.cards
            ],
            ("UNSLICED NODE", "GPUS", "FREE", "PODS"): [
                _unsliced_row(node) for node in self.nodes if _counted_gpus(node)
            ],
            ("DRA NODE", "CARD", "MODEL", "MEMORY", "FREE", "MIG", "HELD BY"): [
                _claimable_row(node, card) for node in self.nodes for card in node.claimable_cards
            ],
        }
        gap = ""
        for headings, rows in tables.items():
            if rows:
                print(end=gap)
                print_table(headings, rows)
                gap = "\n"
        if notes := [*filter(None, map(_note, self.nodes)), *_outage_notes(self.nodes)]:
            print(end=gap)
            print(*(plain(note).plain for note in notes), sep="\n")
        if not self.nodes:
            warn("no node has GPUs")


def _card_row(node: NodeEntry, card: CardEntry) -> tuple[str, ...]:
    slices = ",".join(f"{count}x{size}" for size, count in card.slices.items())
    return (
        node.name,
        str(card.index),
        card.model,
        card.health,
        f"{card.memory_gb}gb",
        "?" if card.free_gb is None else f"{card.free_gb}gb",
        slices or ("whole" if card.whole else "-"),
        _names(card.pods),
    )


def _counted_gpus(node: NodeEntry) -> int:
    return 0 if node.sliced else node.gpus - len(node.claimable_cards)


def _unsliced_row(node: NodeEntry) -> tuple[str, ...]:
    claimable = sum(card.free == 1 for card in node.claimable_cards)
    free = "?" if node.free_gpus is None else str(node.free_gpus - claimable)
    return node.name, str(_counted_gpus(node)), free, _names(node.unlocated_pods)


def _claimable_row(node: NodeEntry, card: ClaimableEntry) -> tuple[str, ...]:
    profiles = Counter(
        profile for _, profile in {(e.name, e.profile) for e in card.devices} if profile
    )
    holders = (
        _names(each.pods) if each.pods else f"claim:{each.claim}"
        for each in card.devices
        if each.pods or each.claim
    )
    return (
        node.name,
        card.name,
        card.model or "-",
        f"{card.memory_gb}gb" if card.memory_gb else "-",
        "?" if card.free is None else f"{card.free:.0%}",
        ",".join(f"{count}x{name}" for name, count in sorted(profiles.items())) or "-",
        ",".join(dict.fromkeys(holders)) or "-",
    )


def _note(node: NodeEntry) -> str | None:
    if node.problem:
        return f"The cards of {node.name} cannot be read: {node.problem}."
    if node.sliced and not node.cards:
        return f"{node.name} has no cards."
    if node.sliced and node.unlocated_pods:
        return f"On {node.name}, these pods do not name their cards: {_names(node.unlocated_pods)}"
    return None


def _outage_notes(nodes: list[NodeEntry]) -> Iterator[str]:
    for outage in sorted({node.outage for node in nodes if node.outage}):
        names = [node.name for node in nodes if node.outage == outage]
        yield f"Nothing is free on {listed(names)}: {outage}."


def _names(pods: list[PodEntry]) -> str:
    return ",".join(f"{pod.namespace}/{pod.name}" for pod in pods) or "-"
