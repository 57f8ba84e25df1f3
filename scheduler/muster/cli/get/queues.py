"""`muster get queues`: the queue tree, with the status that the scheduler last wrote."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping

from msgspec import Struct

from muster.cli.devices import read_devices
from muster.cli.standby import read_owners, settle_with
from muster.cli.terminal import print_columns, warn
from muster.framework import Framework
from muster.framework.config import Config
from muster.kube import kinds
from muster.kube.reading import EVERYWHERE, ForbiddenError, Reader, kind_named
from muster.kube.schedulers import find_schedulers
from muster.kube.wire.queues import (
    BudgetStatus,
    QueueStatus,
    ShownQueue,
    read_shown_queue,
    write_quota,
)
from muster.model.queues import DEFAULT_QUEUE, GPU_MEMORY, QueueTree
from muster.model.resources import GPU
from muster.model.scheduler_names import MUSTER
from muster.runtime.queue_status import status_of
from muster.state.events import LeadershipGained, PodUpdated
from muster.state.state import State

_SHORT_NAMES = {GPU: "gpu", GPU_MEMORY: "gpu-memory"}


class BudgetEntry(Struct, frozen=True, rename="camel"):
    gpu_hours: float
    period: str
    status: BudgetStatus | None

    def __str__(self) -> str:
        left = f"{self.status.left:.10g}" if self.status else "?"
        return f"{left} of {self.gpu_hours:.10g}h/{self.period.lower()}"


class QueueEntry(Struct, frozen=True, rename="camel", omit_defaults=True):
    name: str
    parent: str | None
    depth: int
    weight: float
    namespaces: list[str]
    guarantee: dict[str, str]
    limit: dict[str, str]
    # `used`, `borrowed` and `waiting` are None until a scheduler has written the status.
    used: dict[str, str] | None
    borrowed: dict[str, str] | None
    waiting: int | None
    problem: str | None
    warnings: list[str] = []
    front: str | None = None
    repair_timeout: str | None = None
    budget: BudgetEntry | None = None


class QueueReport(Struct, frozen=True):
    queues: list[QueueEntry]  # Depth first: each queue is followed by its children.

    def print_tables(self) -> None:
        if not self.queues:
            warn("no queues")
            return
        bounded = {GPU, *(k for each in self.queues for k in (*each.guarantee, *each.limit))}
        rows = [_row(each, bounded) for each in self.queues]
        print_columns(rows, if_set=("BUDGET LEFT", "FRONT", "REPAIR TIMEOUT"))
        for queue in self.queues:
            for text in queue.warnings:
                warn(f"Queue {queue.name}: {text}")


async def list_queues(reader: Reader, namespace: str | None) -> QueueReport:
    """With a namespace, lists only the queues that the namespace may use, and their ancestors."""
    listed = await reader.objects(kinds.QUEUE, read_shown_queue)
    shown = {each.queue.key: each for each in listed}
    tree = QueueTree({name: each.queue for name, each in shown.items()})
    wanted = set(tree.queues)
    if namespace:
        usable = [name for name in wanted if _is_usable(tree, name, namespace)]
        wanted = {*usable, *(above.key for name in usable for above in tree.path(name))}
        shown = {name: each for name, each in shown.items() if name in wanted}
    if DEFAULT_QUEUE in wanted and DEFAULT_QUEUE not in shown:
        status = await _status_of_default(reader)
        shown[DEFAULT_QUEUE] = ShownQueue("", tree.queues[DEFAULT_QUEUE], status)
    children: dict[str, list[str]] = defaultdict(list)
    for name in sorted(shown, reverse=True):
        # A broken queue is listed at the top level, since its parents may form a cycle.
        parent = shown[name].queue.parent
        children[parent if tree.path(name) and parent in shown else ""].append(name)
    entries, stack = [], [(name, 0) for name in children[""]]
    while stack:
        name, depth = stack.pop()
        entries.append(_entry(shown[name], depth, tree))
        stack += ((child, depth + 1) for child in children[name])
    if unwritten := sum(each.status is None for each in listed):
        reader.gaps.append(
            f"{unwritten} of {len(listed)} queues have no status: is Muster running?"
        )
    return QueueReport(entries)


def _is_usable(tree: QueueTree, name: str, namespace: str) -> bool:
    return tree.admits(name, namespace) and tree.queue_for(name, namespace) == name


async def _status_of_default(reader: Reader) -> QueueStatus | None:
    """With no object to keep it on, the status is worked out on a copy of the cluster."""
    needed = kinds.POD, kinds.NODE, kinds.QUEUE, kind_named("Job"), *kinds.POD_GROUPS.values()
    try:
        objects = [event for kind in needed for event in await reader.events(kind)]
    except ForbiddenError:
        return None
    names = (await find_schedulers(reader, None)).names or {MUSTER}
    pods = [event.pod for event in objects if isinstance(event, PodUpdated)]
    owners = await read_owners(reader, pods, EVERYWHERE)
    framework = owners.framework if owners.pods else Framework(Config())
    if any(pod.shape.device_claims for pod in pods):
        devices = await read_devices(reader)
        if devices.refused:
            return None
        framework, objects = (
            framework if owners.pods else devices.framework,
            devices.objects + objects,
        )
    events = *owners.objects, *objects, LeadershipGained(epoch=0)
    views = settle_with(State(framework, names), events, time.time())
    waiting = Counter(each.queue for each in views.waiters())
    return status_of(views.accounts, DEFAULT_QUEUE, waiting)


def _entry(shown: ShownQueue, depth: int, tree: QueueTree) -> QueueEntry:
    queue, status = shown.queue, shown.status
    budget, repair = queue.budget, queue.repair_seconds
    return QueueEntry(
        queue.key,
        queue.parent or None,
        depth,
        queue.weight,
        list(queue.namespaces),
        write_quota(tree.guarantee(queue.key) or queue.guarantee),
        write_quota(queue.limit),
        used=status.used if status else None,
        borrowed=status.borrowed if status else None,
        waiting=status.waiting if status else None,
        problem=tree.problem(queue.key),
        warnings=(status and status.warnings) or [],
        front=str(queue.front) if queue.front else None,
        repair_timeout=None if not repair else f"{repair:.10g}s" if repair < math.inf else "never",
        budget=BudgetEntry(budget.gpu_hours, budget.period, (status and status.budget) or None)
        if budget
        else None,
    )


def _short_name(resource: str) -> str:
    name, at, model = resource.partition("@")
    return _SHORT_NAMES.get(name, name) + at + model


def _row(queue: QueueEntry, resources: set[str]) -> dict[str, str]:
    def cell(amounts: Mapping[str, str] | None) -> str:
        if amounts is None:
            return "?"
        pairs = (f"{_short_name(k)}={v}" for k, v in amounts.items() if k in resources)
        return ",".join(pairs) or "-"

    return {
        "NAME": "  " * queue.depth + queue.name,
        "WEIGHT": f"{queue.weight:g}",
        "GUARANTEE": cell(queue.guarantee),
        "LIMIT": cell(queue.limit),
        "USED": cell(queue.used),
        "BORROWED": cell(queue.borrowed),
        "WAITING": "?" if queue.waiting is None else str(queue.waiting),
        "BUDGET LEFT": str(queue.budget or "-"),
        "FRONT": queue.front or "-",
        "REPAIR TIMEOUT": queue.repair_timeout or "-",
        "PROBLEM": queue.problem or "",
    }
