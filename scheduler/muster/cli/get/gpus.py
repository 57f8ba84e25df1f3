"""`muster get gpus`: each GPU node, with its cards and the pods that are bound to them."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct, structs

from muster.cli.devices import is_device_object, read_devices
from muster.cli.get.gpu_report import (
    CardEntry,
    ClaimableEntry,
    DeviceEntry,
    GpuReport,
    Health,
    NodeEntry,
    PodEntry,
)
from muster.framework import NodeRow
from muster.kube.reading import ForbiddenError, Reader
from muster.kube.schedulers import find_schedulers
from muster.model.devices import ClaimableCard, DeviceUse
from muster.model.gpus import GPU, takes_cards
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.profiles import requested_profiles
from muster.model.resources import GPU as WHOLE_CARD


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
