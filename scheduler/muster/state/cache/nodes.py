"""Owns the nodes, and what takes room on each. A pod or a hold is on at most one node."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import Protocol

from msgspec import Struct, structs

from muster.framework import Catalog, Change, Hold, HoldKind, NodeRow, Snapshot
from muster.framework.rows import NodeTable
from muster.model.costs import capacity_of
from muster.model.gpus import takes_cards
from muster.model.nodes import PRODUCT_LABEL, Node
from muster.model.pods import Pod
from muster.model.resources import CLAIMED_GPU, excess
from muster.state.change_log import ChangeLog


class UsageListener(Protocol):
    """Hears of all room that is taken or freed, so that quota is always the sum of the nodes."""

    def charge(
        self, pod: Pod, node_name: str, node: Node | None, hold: HoldKind | None, namespace: str
    ) -> None: ...

    def update(self, pod: Pod) -> None: ...

    def uncharge(self, pod: Pod) -> None: ...

    def count_node(self, node: Node, sign: int) -> None: ...


# What the sums over nodes and queues depend on, and what else plugins and actions read. A pod's
# status alone changes no row.
_ROOM = attrgetter("shape", "cards", "devices", "queue", "priority", "terminating", "protected")
_DETAILS = attrgetter(
    *("node", "labels", "annotations", "membership", "placement"),
    *("ends", "started_at", "deleted_at"),
)


class _Occupant(Struct, frozen=True):
    pod: Pod
    node: str
    hold: Hold | None
    waiting: HoldKind | None  # The kind of its hold, unless it is bound or being bound.


class NodeCache:
    def __init__(self, usage: UsageListener) -> None:
        self.freed = ChangeLog[str]()  # The nodes on which a pod or a hold has given up room.
        self.gpu_changes = 0  # How often GPUs have been freed, or taken by running work.
        self._usage = usage
        self._changes = Change.NONE
        self._table = NodeTable()
        self._occupants: dict[str, _Occupant] = {}
        # Watches are not ordered, so pods can come before their node, and outlive it.
        self._without_node: dict[str, dict[str, Pod]] = defaultdict(dict)

    @property
    def rows(self) -> list[NodeRow]:
        return self._table.rows

    @property
    def has_windows(self) -> bool:
        return bool(self._table.window_starts)

    def is_in_window(self, name: str, now: float) -> bool:
        row = self.row(name)
        return bool(row and row.node.windows and row.node.windows[0].start <= now)

    def row(self, name: str) -> NodeRow | None:
        at = self._table.index.get(name)
        return None if at is None else self._table.rows[at]

    def snapshot(self, catalog: Catalog) -> Snapshot:
        """Valid until this cache next changes."""
        return Snapshot(self._table, catalog, self._table.stamps)

    def take_changes(self) -> Change:
        changes, self._changes = self._changes, Change.NONE
        return changes

    def put_node(self, node: Node) -> Change:
        old = self.row(node.name)
        change = _difference(old.node, node) if old else Change.NODE_ADDED
        if not change:
            return change
        pods = old.pods if old else tuple(self._without_node.pop(node.name, {}).values())
        occupants = [self._occupants[pod.uid] for pod in pods]
        holds = {each.pod.uid: each.hold for each in occupants if each.hold}
        same_cards = old and old.node.cards == node.cards
        row = (
            structs.replace(old, node=node) if old and same_cards else NodeRow.of(node, pods, holds)
        )
        self._table.put(row)
        self._index_window(old.node if old else None, node)
        if not old or (change & Change.NODE_CAPACITY and _for_quota(old.node) != _for_quota(node)):
            if old:
                self._usage.count_node(old.node, -1)
            self._usage.count_node(node, 1)
            self._charge_again(occupants)  # What a GPU pod costs depends on its node's cards.
        self._changes |= change
        return change

    def charge_all_again(self) -> None:
        self._charge_again(self._occupants.values())

    def remove_node(self, name: str) -> None:
        if name in self._table.index:
            row = self._table.pop(name)
            self._index_window(row.node, None)
            if row.pods:
                self._without_node[name] = {pod.uid: pod for pod in row.pods}
            self._usage.count_node(row.node, -1)
            self.freed.forget(name)
            self._changes |= Change.NODE_REMOVED

    def add_pod(self, pod: Pod, node_name: str, hold: Hold | None = None) -> None:
        """Give a pod room on a node, in place of any that it has. A `hold` only holds it."""
        waiting = hold.kind if hold and hold.kind is not HoldKind.BINDING else None
        old, new = self._occupants.get(pod.uid), _Occupant(pod, node_name, hold, waiting)
        if old is None or old.node != node_name:
            self.remove_pod(pod.uid)
            self._changes |= Change.POD_PLACED
            self._add(new)
            return
        was = old.pod
        same_room = old.waiting is waiting and _ROOM(was) == _ROOM(pod)
        if same_room and old.hold == hold and _DETAILS(was) == _DETAILS(pod):
            return
        if (was.node, was.labels, was.terminating) != (pod.node, pod.labels, pod.terminating):
            self._changes |= Change.POD_CHANGED
        if same_room and (row := self.row(node_name)):
            self._occupants[pod.uid] = new
            self._table.put(row.with_version(pod, hold))
            self._usage.update(pod)
            return
        self._remove(old)
        self._add(new)
        moved = (was.cards, was.queue) != (pod.cards, pod.queue) or {*was.devices} - {*pod.devices}
        if moved or excess(was.requests, pod.requests):
            self.note_freed(node_name)

    def remove_pod(self, uid: str) -> None:
        if occupant := self._occupants.get(uid):
            self._remove(occupant)
            self.note_freed(occupant.node)

    def _index_window(self, old: Node | None, new: Node | None) -> None:
        starts = self._table.window_starts
        if old and old.windows:
            del starts[bisect_left(starts, old.windows[0].start)]
        if new and new.windows:
            insort(starts, new.windows[0].start)

    def _charge_again(self, occupants: Iterable[_Occupant]) -> None:
        for each in occupants:
            self._usage.uncharge(each.pod)
            self._charge(each, self.row(each.node))

    def _charge(self, occupant: _Occupant, row: NodeRow | None) -> None:
        pod, name, hold = occupant.pod, occupant.node, occupant.hold
        namespace = hold.owner.namespace if hold else pod.namespace
        self._usage.charge(pod, name, row.node if row else None, occupant.waiting, namespace)

    def touch(self, node_name: str, *, freed: bool) -> None:
        """Predicates must look at a node again, since claims that none of its pods has changed."""
        if row := self.row(node_name):
            self._table.put(row)
            if freed:
                self.note_freed(node_name)

    def note_freed(self, node_name: str) -> None:
        self._changes |= Change.POD_RELEASED
        if node_name in self._table.index:
            self.freed.add(node_name)

    def _add(self, occupant: _Occupant) -> None:
        pod, name = occupant.pod, occupant.node
        self._occupants[pod.uid] = occupant
        self._table.pods_with_terms += pod.shape.has_pod_terms
        self.gpu_changes += not occupant.waiting and has_gpus(pod)
        if row := self.row(name):
            self._table.put(row.with_pod(pod, occupant.hold))
        else:
            self._without_node[name][pod.uid] = pod
        self._charge(occupant, row)

    def _remove(self, occupant: _Occupant) -> None:
        pod, name = occupant.pod, occupant.node
        del self._occupants[pod.uid]
        self._table.pods_with_terms -= pod.shape.has_pod_terms
        self.gpu_changes += has_gpus(pod)
        self._usage.uncharge(pod)
        if row := self.row(name):
            self._table.put(row.without_pod(pod.uid))
        else:
            del self._without_node[name][pod.uid]
            if not self._without_node[name]:
                del self._without_node[name]


def has_gpus(pod: Pod) -> bool:
    return CLAIMED_GPU in pod.requests or any(map(takes_cards, pod.requests))


def _for_quota(node: Node) -> tuple[object, ...]:
    """What quota reads of a node. The slice sizes that its agent advertises are no part of it."""
    product = node.labels.get(PRODUCT_LABEL)
    return capacity_of(node), node.cards, node.card_sizes, node.devices, product


def _difference(old: Node, new: Node) -> Change:
    change = Change.NONE
    if (old.labels, old.features) != (new.labels, new.features):
        change |= Change.NODE_LABELS
    if (old.taints, old.cordoned, old.ready) != (new.taints, new.cordoned, new.ready):
        change |= Change.NODE_TAINTS
    if old.windows != new.windows:
        change |= Change.NODE_TAINTS
    if (old.allocatable, old.cards, old.card_sizes) != (new.allocatable, new.cards, new.card_sizes):
        change |= Change.NODE_CAPACITY
    if old.devices != new.devices:
        change |= Change.NODE_CAPACITY
    if old.labels.get(PRODUCT_LABEL) != new.labels.get(PRODUCT_LABEL):
        change |= Change.NODE_CAPACITY  # Its GPUs are now another model's.
    return change
