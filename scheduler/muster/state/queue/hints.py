"""Decides, without a cycle, whether freed room or quota could help a parked workload.

A hint may say yes in vain, which costs one cycle. It must never say no to a workload that would
start: the periodic retry counts those, and the property tests fail on any.
"""

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field

from muster.framework import Hold, HoldKind, NodeRow
from muster.model.gangs import GangKey
from muster.model.resources import Resources
from muster.state.cache.holds import HoldCache
from muster.state.cache.nodes import NodeCache
from muster.state.queue.displacement import Displacement
from muster.state.queue.order import Workload
from muster.state.queue.scheduling_queue import Hint
from muster.state.quota.ledger import QuotaLedger


def freed_quota(quota: QuotaLedger) -> Hint:
    """For a workload that a queue's limit or guarantee has stopped."""
    since = quota.freed.revision
    return lambda workload: quota.freed.has_changed(quota.tree.root(workload.unit.tenant), since)


def copies(row: NodeRow, requests: Resources) -> int:
    return max(min(row.free(name) // amount for name, amount in requests.items()), 0)


@dataclass(slots=True)
class Shortage:
    """What a gang that was refused for lack of room needs, before another cycle is worth it."""

    requests: Sequence[Resources]  # Of each kind of member.
    members: int  # How many more must fit.
    gang_group: Collection[GangKey]
    runtime: float | None  # The least that a gang of its class promises, if it may backfill.
    awaits_reservation: bool
    own_nodes: Container[str]
    # Where the hint has got to, and the freed nodes that had room for some of the members.
    nodes_revision: int = 0
    quota_revision: int = -1
    entitled: bool = False
    partial: list[str] = field(default_factory=list)


class RoomHints:
    def __init__(
        self, nodes: NodeCache, holds: HoldCache, quota: QuotaLedger, displacement: Displacement
    ) -> None:
        self._nodes = nodes
        self._holds = holds
        self._quota = quota
        self._displacement = displacement
        # By queue and namespace: how many reservations had ended when it last failed to make one.
        self._blocked_at: dict[tuple[str, str], int] = {}
        self._without_holds: dict[str, tuple[NodeRow, NodeRow]] = {}

    def for_shortage(self, workload: Workload, shortage: Shortage) -> Hint:
        shortage.nodes_revision = self._nodes.freed.revision
        if not self._holds.reservations:
            self._blocked_at.clear()
        if shortage.awaits_reservation:
            self._blocked_at[workload.tenant] = self._holds.reservations_ended
        return lambda first: (
            self._has_room(first, shortage)
            or self._may_evict(first, shortage)
            or (shortage.awaits_reservation and self._may_reserve(first))
        )

    def _has_room(self, workload: Workload, shortage: Shortage) -> bool:
        """Only a node that has had room freed can take more members than it took before."""
        freed = self._nodes.freed.since(shortage.nodes_revision)
        if not freed:
            return False
        if any(name in shortage.own_nodes and self._has_drained(name, shortage) for name in freed):
            return True
        names = dict.fromkeys((*shortage.partial, *freed))
        places = {name: self._places(name, workload, shortage) for name in names}
        if sum(places.values()) >= shortage.members:
            return True
        shortage.nodes_revision = self._nodes.freed.revision
        shortage.partial = [name for name, count in places.items() if count]
        return False

    def _has_drained(self, node_name: str, shortage: Shortage) -> bool:
        """A gang reviews its holds when more of their room stands idle, or could by an eviction."""
        row = self._nodes.row(node_name)
        if row is None or any(pod.backfilled for pod in row.pods):
            return True
        free = self._bare(row).free
        return any(all(free(name) > 0 for name in each) for each in shortage.requests)

    def _places(self, node_name: str, workload: Workload, shortage: Shortage) -> int:
        row = self._nodes.row(node_name)
        if row is None:
            return 0
        most = max(copies(self._bare(row), each) for each in shortage.requests)
        if not (most and row.holds):
            return most
        usable = {uid for uid, hold in row.holds.items() if self._may_use(hold, workload, shortage)}
        row = row.without_pods(usable) if usable else row
        return max(copies(row, each) for each in shortage.requests)

    def _bare(self, row: NodeRow) -> NodeRow:
        """The row without any waiting gang's holds. Every class asks about the same few rows."""
        if not row.holds:
            return row
        known = self._without_holds.get(row.node.name)
        if known is None or known[0] is not row:
            if len(self._without_holds) > len(self._nodes.rows):
                self._without_holds.clear()
            held = {uid for uid, hold in row.holds.items() if hold.kind is not HoldKind.BINDING}
            known = self._without_holds[row.node.name] = row, row.without_pods(held)
        return known[1]

    def _may_use(self, hold: Hold, workload: Workload, shortage: Shortage) -> bool:
        if hold.kind is HoldKind.BINDING:
            return False
        if hold.owner in shortage.gang_group or self._displacement.gives_way(hold, workload):
            return True
        end = None if shortage.runtime is None else self._quota.now + shortage.runtime
        return end is not None and self._displacement.starts_after(hold.owner, end)

    def _may_evict(self, workload: Workload, shortage: Shortage) -> bool:
        """With victims, even a little freed room may be enough."""
        quota, unit = self._quota, workload.unit
        if not unit.may_evict:
            return False
        root = quota.tree.root(unit.tenant)
        if shortage.quota_revision < 0 or quota.freed.has_changed(root, shortage.quota_revision):
            shortage.quota_revision = quota.freed.revision
            shortage.entitled = bool(quota.tree.guarantee(root)) and self._is_entitled(
                workload, shortage.gang_group
            )
        return shortage.entitled or quota.has_priority_below(unit.tenant, unit.priority)

    def _is_entitled(self, workload: Workload, gang_group: Collection[GangKey]) -> bool:
        quota, unit = self._quota, workload.unit
        credits = quota.credits_for(self._displacement.usable_by(workload, gang_group))
        path = quota.tree.path(unit.tenant)
        return any(quota.entitled(each.key, unit.resources, credits) for each in path)

    def _may_reserve(self, workload: Workload) -> bool:
        """When a reservation ends, each tenant that has none gets one try at making its own."""
        tenant = workload.tenant
        if self._blocked_at.get(tenant, -1) == self._holds.reservations_ended:
            return False
        for owner, table in self._holds.by_owner(HoldKind.RESERVATION).items():
            if (next(iter(table.values())).pod.queue, owner.namespace) == tenant:
                self._blocked_at[tenant] = self._holds.reservations_ended
                return False
        return True
