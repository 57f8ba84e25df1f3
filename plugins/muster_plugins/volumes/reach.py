"""The nodes that a volume can be used on, as arrays."""

import numpy as np

from muster.framework import Counts, Mask, Nodes, Snapshot
from muster.model.storage import Reach
from muster_plugins.node_affinity import matching_any


def within(reach: Reach, nodes: Nodes) -> Mask:
    mask = np.ones(len(nodes), np.bool_)
    for clause in reach.clauses:
        mask &= matching_any(clause, nodes)
    return mask


class ReachCache:
    """The rows of each reach, kept until a node changes, since each local disk has its own."""

    def __init__(self) -> None:
        self._node_epoch = -1
        self._rows: dict[Reach, Counts] = {}

    def rows(self, reach: Reach, snapshot: Snapshot) -> Counts:
        if self._node_epoch != snapshot.table.node_epoch:
            self._node_epoch, self._rows = snapshot.table.node_epoch, {}
        if reach not in self._rows:
            self._rows[reach] = within(reach, snapshot.nodes).nonzero()[0]
        return self._rows[reach]
