"""`muster get gpus`: each GPU node, with its cards and the pods that are bound to them."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum

from msgspec import Struct, field, structs

from muster.cli.devices import is_device_object, read_devices
from muster.cli.terminal import plain, print_table, warn
from muster.framework import NodeRow
from muster.kube.reading import ForbiddenError, Reader
from muster.kube.schedulers import find_schedulers
from muster.model.devices import ClaimableCard, DeviceUse
from muster.model.errors import listed
from muster.model.gpus import GPU, takes_cards
from muster.model.nodes import Node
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


class _PodVisibility(Struct, frozen=True):
    """Which pods the caller could list, and which of them the report names."""

    complete: bool  # Without every namespace's pods, nothing is known to be free.
    namespace: str | None  # Only this namespace's pods are named. All pods are counted.
    has_claims: bool  # Every namespace's, without which no claimable card is known to be free.

    def names(self, namespace: str) -> bool:
        return not self.namespace or namespace == self.namespace

    def entries(self, pods: Iterable[Pod]) -> list[PodEntry]:
        named = (pod for pod in pods if self.names(pod.namespace))
        return [_pod_entry(pod) for pod in sorted(named, key=str)]


async def list_gpus(reader: Reader, namespace: str | None) -> GpuReport:
    nodes = await _with_all_windows(reader, await reader.nodes())
    pods, complete = await _visible_pods(reader, namespace or reader.namespace)
    by_node = defaultdict(list)
    for pod in pods:
        if not pod.finished and any(map(takes_cards, pod.requests)):
            by_node[pod.node].append(pod)
    devices = await read_devices(reader, namespace or reader.namespace)
    claimable: dict[str, Sequence[ClaimableCard]] = {}
    if any(map(is_device_object, devices.objects)):
        views = devices.on(nodes, (pod for pod in pods if pod.node))
        claimable = {row.node.name: views.claimable_cards(row) for row in views.rows}
    visibility = _PodVisibility(complete, namespace, not devices.refused)
    entries = [
        _node_entry(NodeRow.of(node, tuple(by_node[node.name])), cards, visibility)
        for node in sorted(nodes, key=lambda node: node.name)
        if (cards := claimable.get(node.name, ())) or node.cards or node.allocatable.get(WHOLE_CARD)
    ]
    uses_claims = any(claimable.values()) or any(pod.shape.device_claims for pod in pods)
    if devices.refused and (uses_claims or not entries):
        reader.gaps.append(
            f"you may not list {', '.join(devices.refused)}, so this may be incomplete"
        )
    return GpuReport(entries)


async def _with_all_windows(reader: Reader, nodes: list[Node]) -> list[Node]:
    """A Node states only its own maintenance windows, and the published config has the others."""
    schedulers, now = await find_schedulers(reader, None, asks_leases=False), time.time()
    for stated in (each.maintenance for each in schedulers.current):
        nodes = [structs.replace(each, windows=stated.windows_of(each, now)) for each in nodes]
    return nodes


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


def _node_entry(
    row: NodeRow, claimable: Sequence[ClaimableCard], visibility: _PodVisibility
) -> NodeEntry:
    gpus = row.cards.gpus if row.cards else ()
    located = {pod.uid for gpu in gpus for pod in row.pods_on(gpu)}
    known = visibility.complete and (visibility.has_claims or not claimable)
    if outage := row.node.outage(time.time()):
        claimable = [structs.replace(card, free=0) for card in claimable]
    whole = 0 if outage else max(row.free(WHOLE_CARD), 0)
    free = whole + sum(card.free == 1 for card in claimable)
    return NodeEntry(
        row.node.name,
        sliced=row.cards is not None,
        problem=row.cards.problem or None if row.cards else None,
        gpus=(len(gpus) if row.cards else row.capacity(WHOLE_CARD)) + len(claimable),
        free_gpus=free if known else None,
        cards=[_card_entry(row, gpu, visibility, in_service=not outage) for gpu in gpus],
        unlocated_pods=visibility.entries(pod for pod in row.pods if pod.uid not in located),
        claimable_cards=[_claimable_entry(card, visibility, known=known) for card in claimable],
        outage=outage or None,
    )


def _claimable_entry(
    card: ClaimableCard, visibility: _PodVisibility, *, known: bool
) -> ClaimableEntry:
    def device(use: DeviceUse) -> DeviceEntry:
        claim = use.claim if visibility.names(use.claim.partition("/")[0]) else ""
        pods = visibility.entries(use.pods)
        return DeviceEntry(
            use.device, use.profile or None, round(use.share, 6), claim or None, pods
        )

    free = round(card.free, 6) if known else None
    devices = list(map(device, card.uses))
    return ClaimableEntry(
        card.name, card.uuid or None, card.product, round(card.memory_gb), free, devices
    )


def _card_entry(
    row: NodeRow, gpu: GPU, visibility: _PodVisibility, *, in_service: bool
) -> CardEntry:
    free_gb = gpu.available_gb if in_service and row.cards and row.cards.has_free_capacity else 0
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
