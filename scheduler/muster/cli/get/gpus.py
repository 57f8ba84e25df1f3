"""`muster get gpus`: each GPU node, with its cards and the pods that are bound to them."""

from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct, field

from muster.cli.terminal import plain, print_table, warn
from muster.framework import NodeRow
from muster.kube.reading import ForbiddenError, Reader
from muster.model.gpus import GPU, takes_cards
from muster.model.pods import Pod
from muster.model.profiles import requested_profiles
from muster.model.resources import GPU as WHOLE_CARD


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


class NodeEntry(Struct, frozen=True, rename="camel"):
    name: str
    sliced: bool
    problem: str | None
    gpus: int
    free_gpus: int | None
    cards: list[CardEntry]
    unlocated_pods: list[PodEntry]


class GpuReport(Struct, frozen=True):
    nodes: list[NodeEntry]

    def print_tables(self) -> None:
        cards = [_card_row(node, card) for node in self.nodes for card in node.cards]
        unsliced = [_unsliced_row(node) for node in self.nodes if not node.sliced]
        notes = [note for node in self.nodes if (note := _note(node))]
        if cards:
            headings = ("NODE", "CARD", "MODEL", "HEALTH", "MEMORY", "FREE", "SLICES", "PODS")
            print_table(headings, cards)
        if unsliced:
            print(end="\n" if cards else "")
            print_table(("UNSLICED NODE", "GPUS", "FREE", "PODS"), unsliced)
        if notes:
            print(end="\n" if cards or unsliced else "")
            print(*(plain(note).plain for note in notes), sep="\n")
        if not self.nodes:
            warn("no node has GPUs")


class _PodVisibility(Struct, frozen=True):
    """Which pods the caller could list, and which of them the report names."""

    complete: bool  # Without every namespace's pods, nothing is known to be free.
    namespace: str | None  # Only this namespace's pods are named. All pods are counted.

    def entries(self, pods: Iterable[Pod]) -> list[PodEntry]:
        named = (pod for pod in pods if not self.namespace or pod.namespace == self.namespace)
        return [_pod_entry(pod) for pod in sorted(named, key=str)]


async def list_gpus(reader: Reader, namespace: str | None) -> GpuReport:
    nodes = await reader.nodes()
    pods, complete = await _visible_pods(reader, namespace or reader.namespace)
    by_node = defaultdict(list)
    for pod in pods:
        if not pod.finished and any(map(takes_cards, pod.requests)):
            by_node[pod.node].append(pod)
    rows = (
        NodeRow.of(node, tuple(by_node[node.name]))
        for node in sorted(nodes, key=lambda node: node.name)
        if node.cards or node.allocatable.get(WHOLE_CARD)
    )
    return GpuReport([_node_entry(row, _PodVisibility(complete, namespace)) for row in rows])


async def _visible_pods(reader: Reader, fallback: str) -> tuple[list[Pod], bool]:
    """The pods that the caller may list, and whether they are all of the cluster's pods."""
    try:
        return await reader.pods(), True
    except ForbiddenError as error:
        gap = f"{error}, so what is free is unknown"
    try:
        pods = await reader.pods(fallback)
        gap += f"; only the pods of {fallback} are counted"
    except ForbiddenError:
        pods = []
    reader.gaps.append(gap)
    return pods, False


def _node_entry(row: NodeRow, visibility: _PodVisibility) -> NodeEntry:
    gpus = row.cards.gpus if row.cards else ()
    located = {pod.uid for gpu in gpus for pod in row.pods_on(gpu)}
    return NodeEntry(
        row.node.name,
        sliced=row.cards is not None,
        problem=row.cards.problem or None if row.cards else None,
        gpus=len(gpus) if row.cards else row.capacity(WHOLE_CARD),
        free_gpus=max(row.free(WHOLE_CARD), 0) if visibility.complete else None,
        cards=[_card_entry(row, gpu, visibility) for gpu in gpus],
        unlocated_pods=visibility.entries(pod for pod in row.pods if pod.uid not in located),
    )


def _card_entry(row: NodeRow, gpu: GPU, visibility: _PodVisibility) -> CardEntry:
    free_gb = gpu.available_gb if row.cards and row.cards.has_free_capacity else 0
    return CardEntry(
        gpu.index,
        gpu.uuid or None,
        gpu.model,
        _health(gpu),
        gpu.memory_gb,
        free_gb if visibility.complete else None,
        whole=gpu.closed,
        slices={str(profile): count for profile, count in sorted(gpu.used.items())},
        pods=visibility.entries(row.pods_on(gpu)),
    )


def _health(gpu: GPU) -> Health:
    if not gpu.healthy:
        return Health.UNHEALTHY
    return Health.HEALTHY if gpu.shareable else Health.NO_MPS


def _pod_entry(pod: Pod) -> PodEntry:
    profiles = sorted(requested_profiles(pod.requests).items())
    slices = {str(profile): count for profile, count in profiles}
    return PodEntry(pod.namespace, pod.name, slices, pod.requests.get(WHOLE_CARD, 0))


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


def _unsliced_row(node: NodeEntry) -> tuple[str, ...]:
    free = "?" if node.free_gpus is None else str(node.free_gpus)
    return node.name, str(node.gpus), free, _names(node.unlocated_pods)


def _note(node: NodeEntry) -> str | None:
    if node.problem:
        return f"The cards of {node.name} cannot be read: {node.problem}."
    if node.sliced and not node.cards:
        return f"{node.name} has no cards."
    if node.sliced and node.unlocated_pods:
        return f"On {node.name}, these pods do not name their cards: {_names(node.unlocated_pods)}"
    return None


def _names(pods: list[PodEntry]) -> str:
    return ",".join(f"{pod.namespace}/{pod.name}" for pod in pods) or "-"
