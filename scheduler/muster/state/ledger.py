"""Who takes room on which node. Each pod is charged at most once, whoever scheduled it."""

from collections import defaultdict

from muster.framework import Catalog, Change, Hold, HoldKind, NodeRow, Snapshot
from muster.framework.accounts import Accounts, Charge
from muster.framework.rows import NodeTable
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.resources import excess
from muster.state.usage import CardSizes, capacity_of, cost_on


class Ledger:
    def __init__(self, accounts: Accounts) -> None:
        self.accounts = accounts
        self.card_sizes = CardSizes()
        self.changes = Change.NONE  # Since parked gangs were last woken.
        self.backfilled: set[str] = set()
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
            self._table.put(NodeRow.of(node, row.pods, row.holds))
        if change & (Change.NODE_ADDED | Change.NODE_CAPACITY):
            self._recount(row.node if row else None, node)
        self.changes |= change
        return change

    def remove_node(self, name: str) -> None:
        if name in self._table.index:
            row = self._table.pop(name)
            if row.pods:
                self._without_node[name] = {pod.uid: pod for pod in row.pods}
            self._recount(row.node, None)
            self.changes |= Change.NODE_REMOVED

    def charge(self, pod: Pod, node_name: str, hold: Hold | None = None) -> None:
        """Charge a pod to a node, in place of any charge that it has."""
        old, old_node = self._charges.get(pod.uid, (pod, None))
        row = self.row(node_name)
        if old_node != node_name:
            self.release(pod.uid)
            self.changes |= Change.POD_PLACED
        else:
            was = row.holds.get(pod.uid) if row else None
            same_room = _room(old) == _room(pod) and _reserves(was) == _reserves(hold)
            if same_room and _details(old) == _details(pod) and was == hold:
                return
            if (old.node, old.labels, old.terminating) != (pod.node, pod.labels, pod.terminating):
                self.changes |= Change.POD_CHANGED
            if same_room and row:
                self._charges[pod.uid] = pod, node_name
                self._table.put(row.with_version(pod, hold))
                self.accounts.update(pod)
                return
            self._uncharge(pod.uid)
            row = self.row(node_name)
            if (old.cards, old.queue) != (pod.cards, pod.queue) or excess(
                old.requests, pod.requests
            ):
                self.changes |= Change.POD_RELEASED
        self._charges[pod.uid] = pod, node_name
        self._table.pods_with_terms += pod.shape.has_pod_terms
        if pod.backfilled:
            self.backfilled.add(pod.uid)
        if row:
            self._table.put(row.with_pod(pod, hold))
        else:
            self._without_node[node_name][pod.uid] = pod
        if pod.queue:
            # A node that is missing may come back, so its pods must not count for nothing.
            cost = cost_on(pod, row.node) if row else self.card_sizes.most(pod.requests)
            self.accounts.add(Charge(pod, node_name, cost), _reserves(hold))

    def release(self, uid: str) -> None:
        if uid in self._charges:
            self._uncharge(uid)
            self.changes |= Change.POD_RELEASED

    def _recount(self, old: Node | None, new: Node | None) -> None:
        """The cluster's capacity, and what the pods on a node cost now that its cards are known."""
        capacity = self.accounts.capacity
        for node, sign in ((old, -1), (new, 1)):
            if node is not None:
                self.card_sizes.count(node, sign)
                for resource, amount in capacity_of(node).items():
                    capacity[resource] = capacity.get(resource, 0) + sign * amount
        row = self.row(new.name) if new else None
        for pod in row.pods if row else ():
            if pod.queue and new:
                self.accounts.remove(pod)
                self.accounts.add(
                    Charge(pod, new.name, cost_on(pod, new)),
                    _reserves(row.holds.get(pod.uid) if row else None),
                )

    def _uncharge(self, uid: str) -> None:
        pod, node_name = self._charges.pop(uid)
        self.backfilled.discard(uid)
        self._table.pods_with_terms -= pod.shape.has_pod_terms
        if pod.queue:
            self.accounts.remove(pod)
        if row := self.row(node_name):
            self._table.put(row.without_pod(uid))
        else:
            del self._without_node[node_name][uid]
            if not self._without_node[node_name]:
                del self._without_node[node_name]


def _reserves(hold: Hold | None) -> bool:
    return hold is not None and hold.kind is HoldKind.RESERVATION


def _room(pod: Pod) -> tuple[object, ...]:
    """What the sums and tallies over placed pods depend on."""
    return pod.shape, pod.cards, pod.queue, pod.priority, pod.backfilled


def _details(pod: Pod) -> tuple[object, ...]:
    """What else plugins and actions read from a placed pod. Its status alone changes no row."""
    times = pod.ends, pod.started_at
    return pod.node, pod.labels, pod.annotations, pod.terminating, times


def _difference(old: Node, new: Node) -> Change:
    change = Change.NONE
    if old.labels != new.labels:
        change |= Change.NODE_LABELS
    if (old.taints, old.cordoned) != (new.taints, new.cordoned):
        change |= Change.NODE_TAINTS
    if (old.allocatable, old.cards, old.card_sizes) != (new.allocatable, new.cards, new.card_sizes):
        change |= Change.NODE_CAPACITY
    return change
