"""Who takes room on which node. Each pod is charged at most once, whoever scheduled it."""

from collections import defaultdict

from muster.framework import Catalog, Change, NodeRow, Snapshot
from muster.framework.rows import NodeTable
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.resources import excess


class Ledger:
    def __init__(self) -> None:
        self.changes = Change.NONE  # Since parked gangs were last woken.
        self._table = NodeTable()
        self._charges: dict[str, tuple[Pod, str]] = {}
        # Watches are not ordered, so pods can come before their node, and outlive it.
        self._without_node: dict[str, dict[str, Pod]] = defaultdict(dict)

    @property
    def rows(self) -> list[NodeRow]:
        return self._table.rows

    def row(self, node_name: str) -> NodeRow | None:
        at = self._table.index.get(node_name)
        return None if at is None else self._table.rows[at]

    def snapshot(self, catalog: Catalog) -> Snapshot:
        """Valid until the ledger next changes."""
        return Snapshot(self._table, catalog, self._table.stamps)

    def put_node(self, node: Node) -> Change:
        row = self.row(node.name)
        if row is None:
            pods = tuple(self._without_node.pop(node.name, {}).values())
            self._table.put(NodeRow.of(node, pods))
            change = Change.NODE_ADDED
        elif change := _difference(row.node, node):
            self._table.put(NodeRow.of(node, row.pods))
        self.changes |= change
        return change

    def remove_node(self, name: str) -> None:
        if name in self._table.index:
            if pods := self._table.pop(name).pods:
                self._without_node[name] = {pod.uid: pod for pod in pods}
            self.changes |= Change.NODE_REMOVED

    def charge(self, pod: Pod, node_name: str) -> None:
        """Charge a pod to a node, in place of any charge that it has."""
        old, old_node = self._charges.get(pod.uid, (pod, None))
        if old_node != node_name:
            self.release(pod.uid)
            self.changes |= Change.POD_PLACED
        else:
            relabelled = (old.labels, old.terminating) != (pod.labels, pod.terminating)
            moved = (old.cards, old.queue) != (pod.cards, pod.queue)
            same = (old.shape, old.annotations) == (pod.shape, pod.annotations)
            if same and not relabelled and not moved:
                return
            self._uncharge(pod.uid)
            if relabelled:
                self.changes |= Change.POD_CHANGED
            if moved or excess(old.requests, pod.requests):
                self.changes |= Change.POD_RELEASED
        self._charges[pod.uid] = pod, node_name
        if row := self.row(node_name):
            self._table.put(row.with_pod(pod))
        else:
            self._without_node[node_name][pod.uid] = pod

    def release(self, uid: str) -> None:
        if uid in self._charges:
            self._uncharge(uid)
            self.changes |= Change.POD_RELEASED

    def _uncharge(self, uid: str) -> None:
        _, node_name = self._charges.pop(uid)
        if row := self.row(node_name):
            self._table.put(row.without_pod(uid))
        else:
            del self._without_node[node_name][uid]
            if not self._without_node[node_name]:
                del self._without_node[node_name]


def _difference(old: Node, new: Node) -> Change:
    change = Change.NONE
    if old.labels != new.labels:
        change |= Change.NODE_LABELS
    if (old.taints, old.cordoned) != (new.taints, new.cordoned):
        change |= Change.NODE_TAINTS
    if (old.allocatable, old.cards) != (new.allocatable, new.cards):
        change |= Change.NODE_CAPACITY
    return change
