"""A node with the pods charged to it, and the table of all such rows."""

import itertools
from collections.abc import Hashable

import numpy as np
from msgspec import Struct

from muster.framework.columns import Column, Recent, Stamps
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.resources import LARGEST_AMOUNT, Resources, excess, total

_CACHED_COLUMNS = 256


class NodeRow(Struct, frozen=True):
    """A node and every pod that takes room on it: bound, held, or placed on the draft."""

    node: Node
    pods: tuple[Pod, ...] = ()
    requested: Resources = {}

    def free(self, resource: str) -> int:
        """Below zero on a node that others have overfilled."""
        requested = min(self.requested.get(resource, 0), LARGEST_AMOUNT)
        return self.node.allocatable.get(resource, 0) - requested

    def has_room(self, requests: Resources) -> bool:
        return all(amount <= self.free(name) for name, amount in requests.items())

    def with_pod(self, pod: Pod) -> "NodeRow":
        return NodeRow(self.node, (*self.pods, pod), total((self.requested, pod.requests)))

    def without_pod(self, uid: str) -> "NodeRow":
        at = [pod.uid for pod in self.pods].index(uid)
        requested = excess(self.requested, self.pods[at].requests)
        return NodeRow(self.node, self.pods[:at] + self.pods[at + 1 :], requested)


class Vocabulary:
    """The values that some attribute of nodes has taken, and each node's index among them."""

    def __init__(self) -> None:
        self.codes: dict[Hashable, int] = {}
        self.column = Column()


class NodeTable:
    """Rows with no gaps, their stamps, and the columns derived from them."""

    def __init__(self) -> None:
        self.rows: list[NodeRow] = []
        self.index: dict[str, int] = {}
        self.stamps: Stamps = np.empty(0, np.int64)  # These change with a node or its pods,
        self.node_stamps: Stamps = np.empty(0, np.int64)  # and these with the node alone.
        self.node_epoch = 0
        self.columns = Recent(Column, _CACHED_COLUMNS)
        self.vocabularies = Recent(Vocabulary, _CACHED_COLUMNS)
        self._next_stamp = itertools.count()

    def restamp(self, stamps: Stamps, at: int) -> Stamps:
        stamps = stamps.copy() if at < len(stamps) else np.append(stamps, 0)
        stamps[at] = next(self._next_stamp)
        return stamps

    def put(self, row: NodeRow) -> None:
        at = self.index.setdefault(row.node.name, len(self.rows))
        if at == len(self.rows) or self.rows[at].node is not row.node:
            self.node_stamps = self.restamp(self.node_stamps, at)
            self.node_epoch += 1
        self.rows[at : at + 1] = [row]
        self.stamps = self.restamp(self.stamps, at)

    def pop(self, name: str) -> NodeRow:
        at = self.index.pop(name)
        removed, last = self.rows[at], self.rows.pop()
        self.stamps, self.node_stamps = self.stamps[:-1], self.node_stamps[:-1]
        self.node_epoch += 1
        if last is not removed:
            self.index[last.node.name] = at
            self.put(last)
        return removed
