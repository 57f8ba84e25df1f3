"""Keeps every node's floors from one search for victims to the next.

A node's floors are worked out again when its row changes, when a gang with a member on it changes,
when one of its pods is doomed or spared, and each second while a pod is leaving it. All are dropped
when the prices' epoch, the Queues or the number of nodes change.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

import numpy as np
from sortedcontainers import SortedList

from muster.framework import Accounts, Framework, NodeRow, Price, Victim
from muster.framework.columns import Recent, Stamps
from muster.framework.rows import NodeTable
from muster.framework.victims import FREE, NO_QUEUE, Floors, Need
from muster.model.pods import Pod
from muster.model.resources import add_to
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.gangs.floors import floors_of

_KINDS_OF_POD = 32


class _Table:
    """The floors for one kind of pod."""

    def __init__(self) -> None:
        self.start_over(None, 0)

    def start_over(self, epoch: Hashable, rows: int) -> None:
        self.epoch = epoch
        self.by_queue: dict[str, SortedList[tuple[Price, int]]] = defaultdict(SortedList)
        self.by_row: dict[int, Mapping[str, Price]] = {}
        self.stale: set[int] = set()
        # What the rows that are not stale were worked out for.
        self.stamps: Stamps = np.full(rows, -1)
        self.gang_revision = self.second = 0
        self.doomed: dict[str, Pod] = {}
        self.being_left: set[int] = set()

    def put(self, at: int, floors: Mapping[str, Price]) -> None:
        for queue, price in self.by_row.get(at, {}).items():
            self.by_queue[queue].remove((price, at))
        for queue, price in floors.items():
            self.by_queue[queue].add((price, at))
        self.by_row[at] = floors
        self.stale.remove(at)
        self.being_left.discard(at)


class FloorTables:
    def __init__(
        self, framework: Framework, pods: PodCache, accounts: Accounts, gangs: GangCache
    ) -> None:
        self._framework = framework
        self._pods = pods
        self._accounts = accounts
        self._gangs = gangs
        self._tables = Recent(_Table, _KINDS_OF_POD)

    def refreshed(
        self, need: Need, victims_on: Callable[[list[NodeRow]], list[Victim]]
    ) -> Iterator[Floors | None]:
        """As `Occupancy.floors`."""
        nodes, prices = self._framework.context.snapshot.table, self._framework.price_epoch()
        table, epoch = self._tables[need], (prices, self._accounts.tree, len(nodes.rows))
        if prices is None or epoch != table.epoch:
            table.start_over(epoch, len(nodes.rows))  # They pay only from the second search on.
            return
        self._find_stale(table, nodes)
        on_row: dict[int, dict[Victim, tuple[Price, dict[str, int]]]] = {a: {} for a in table.stale}
        for victim in victims_on([nodes.rows[at] for at in on_row]):
            price = self._framework.price(victim)
            for pod, node, _ in victim.charges:
                if (here := on_row.get(nodes.index.get(node, -1))) is not None:
                    add_to(here.setdefault(victim, (price, {}))[1], pod.requests, 1)
            yield None
        for at, here in on_row.items():
            row = nodes.rows[at]
            unknown = dict.fromkeys(self._unforeseeable(row, here), FREE)
            table.put(at, floors_of(row, need, here) | unknown)
            if any(victim.leaving for victim in here):
                table.being_left.add(at)
            yield None
        yield table.by_queue

    def _find_stale(self, table: _Table, nodes: NodeTable) -> None:
        table.stale.update((table.stamps != nodes.stamps).nonzero()[0].tolist())
        if table.second != (second := math.floor(self._accounts.now)):
            table.stale |= table.being_left
        doomed, changed = self._pods.doomed(), self._gangs.changed_while_running
        pods = [doomed.get(uid) or table.doomed[uid] for uid in doomed.keys() ^ table.doomed.keys()]
        keys = {*changed.since(table.gang_revision), *(pod.gang_key for pod in pods)}
        for gang in filter(None, map(self._gangs.get, keys)):
            pods += gang.members.bound.values()
        table.stale.update(nodes.index[pod.node] for pod in pods if pod.node in nodes.index)
        table.stamps, table.second = nodes.stamps, second
        table.doomed, table.gang_revision = doomed, changed.revision

    def _unforeseeable(self, row: NodeRow, victims: Iterable[Victim]) -> Iterator[str]:
        """The queues whose victims on a node may get cheaper in ways that nothing here follows."""
        covered = set[str]()
        for victim in victims:
            covered.update(charge.pod.uid for charge in victim.charges)
            owners = {(charge.pod.gang_key, charge.pod.queue) for charge in victim.charges}
            if len(owners) > 1:
                yield NO_QUEUE
        for pod in row.assigned:
            gang = self._gangs.get(pod.gang_key) if pod.membership else None
            if gang and self._gangs.status(gang).spec.gang_group:
                yield NO_QUEUE
            exempt = pod.protected or pod.immune or pod.terminating
            if pod.queue and not (exempt or pod.uid in covered):
                yield pod.queue  # It is spared for now, or from this attempt.
