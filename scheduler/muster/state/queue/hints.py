"""Decides, without a cycle, whether freed room or quota could help a parked workload.

A hint may say yes in vain, which costs one cycle. It must never say no to a workload that would
start: the periodic retry counts those, and the property tests fail on any.
"""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import compress
from typing import NamedTuple, TypeAlias

from muster.framework import Hold, HoldKind, NodeRow, Tenant
from muster.model.gangs import GangKey
from muster.model.profiles import ProfileName
from muster.model.resources import CLAIMED_GPU, GPU, main_resource
from muster.state.cache.holds import HoldCache
from muster.state.cache.nodes import NodeCache
from muster.state.queue.displacement import Displacement
from muster.state.queue.order import Workload
from muster.state.queue.scheduling_queue import Hint, SharedHint
from muster.state.quota.ledger import QuotaLedger

Requests: TypeAlias = tuple[tuple[str, int], ...]

_MOST_SHARED_HINTS = 1024


def freed_quota(quota: QuotaLedger) -> Hint:
    """For a workload that a queue's limit or guarantee has stopped."""
    since = quota.freed.revision

    def hint(workload: Workload) -> bool:
        queue = workload.unit.tenant
        freed = quota.freed.has_changed(quota.tree.root(queue), since)
        return freed or quota.levels.takes_fair_share(queue)

    return hint


def copies(row: NodeRow, requests: Requests, without: Collection[str] = ()) -> int:
    """How many such pods a node has resources for, once certain pods or holds are gone."""
    most = math.inf
    for name, amount in reversed(requests):  # GPUs sort late, and are the likeliest to be short.
        free = row.free_without(without, name) if without else row.free(name)
        if free < amount:
            return 0
        most = min(most, free // amount)
    return int(most)


def _least(requests: frozenset[Requests]) -> frozenset[Requests]:
    """For each kind of member, the least amount of its main resource."""
    return frozenset(((main_resource(dict(each)), 1),) for each in requests)


@dataclass(slots=True)
class Shortage:
    """What a gang that was refused for lack of room needs, before another cycle is worth it."""

    requests: frozenset[Requests]  # Of each kind of member.
    members: int  # How many more must fit.
    gang_group: Collection[GangKey]
    runtime: float | None  # The least that a gang of its class promises, if it may backfill.
    awaits_reservation: bool
    crowded_pool: Hashable
    own_nodes: set[str]
    only_gpus: bool  # No pod without GPUs can be in its way, even once victims are gone.
    # Where the hint has got to, and the freed nodes that had room for some of the members.
    nodes_revision: int = 0
    gpu_changes: int = 0
    quota_revision: int = 0
    may_reclaim: bool = False
    partial: list[str] = field(default_factory=list)


class _Outline(NamedTuple):
    """All that a shared hint knows of its classes."""

    tenant: Tenant
    priority: int
    resources: frozenset[str]  # Of their cost.
    least: frozenset[Requests]
    awaits_reservation: bool
    crowded_pool: Hashable


class _Room:
    """How many members fit on one node, once certain holds are left out."""

    def __init__(self, row: NodeRow) -> None:
        self.row = row
        self.soft = frozenset(
            u for u, hold in row.holds.items() if hold.kind is not HoldKind.BINDING
        )
        self._places: dict[Hashable, int] = {}

    def places(self, requests: frozenset[Requests], without: frozenset[str]) -> int:
        if (requests, without) not in self._places:
            self._places[requests, without] = max(copies(self.row, r, without) for r in requests)
        return self._places[requests, without]


class RoomHints:
    def __init__(
        self, nodes: NodeCache, holds: HoldCache, quota: QuotaLedger, displacement: Displacement
    ) -> None:
        self._nodes = nodes
        self._holds = holds
        self._quota = quota
        self._displacement = displacement
        # By tenant, and by pool of nodes: how many reservations had ended when none could be made.
        self._blocked_at: dict[Hashable, int] = {}
        # Every class asks about the same few nodes. An entry is good while its row is current.
        self._room: dict[str, _Room] = {}
        # Tenants share these answers. Until more room is freed, they can only be too hopeful.
        self._roomy: dict[Hashable, list[str]] = {}
        self._roomy_at = 0
        # The queue knows by their identity which classes share a hint.
        self._shared_hint = lru_cache(_MOST_SHARED_HINTS)(
            lambda outline: partial(self._may_help_any, outline)
        )

    def for_shortage(self, workload: Workload, shortage: Shortage) -> Hint:
        shortage.nodes_revision = self._nodes.freed.revision
        shortage.gpu_changes = self._nodes.gpu_changes
        shortage.quota_revision = self._quota.freed.revision
        shortage.may_reclaim = self._quota.may_reclaim(
            workload.unit.tenant, workload.unit.resources
        )
        if not self._holds.reservations:
            self._blocked_at.clear()
        if shortage.awaits_reservation:
            for key in filter(None, (workload.tenant, shortage.crowded_pool)):
                self._blocked_at[key] = self._holds.reservations_ended
        pool = shortage.crowded_pool
        return lambda first: (
            self._has_room(first, shortage)
            or self._may_evict(first, shortage)
            or (shortage.awaits_reservation and self._may_reserve(first.tenant, pool))
        )

    def shared_hint_for(self, workload: Workload, shortage: Shortage) -> SharedHint | None:
        """One object for all the classes of a tenant that differ only in their amounts."""
        if shortage.own_nodes:
            return None
        unit, awaits = workload.unit, (shortage.awaits_reservation, shortage.crowded_pool)
        names, least = frozenset(unit.resources), _least(shortage.requests)
        return self._shared_hint(_Outline(workload.tenant, unit.priority, names, least, *awaits))

    def or_scattered(self, hint: Hint, shortage: Shortage, more: tuple[str, int] | None) -> Hint:
        """Moves can bring together room that comes free in pieces too small for any member."""
        if more is None:
            return hint
        names = (GPU, CLAIMED_GPU, ProfileName(1).resource_name) if more[0] == GPU else more[:1]
        pieces = replace(
            shortage,
            requests=frozenset(((name, 1),) for name in names),
            members=more[1],
            nodes_revision=self._nodes.freed.revision,
        )
        return lambda first: hint(first) or self._has_room(first, pieces)

    def _may_help_any(self, outline: _Outline, since: int) -> bool:
        quota, tenant = self._quota, outline.tenant
        rooms = filter(None, map(self._room_on, self._roomy_nodes(since, outline.least)))
        return (
            any(room.places(outline.least, room.soft) for room in rooms)
            or quota.has_priority_below(tenant.queue, outline.priority)
            or quota.may_reclaim(tenant.queue, dict.fromkeys(outline.resources, 1))
            or (outline.awaits_reservation and self._may_reserve(tenant, outline.crowded_pool))
        )

    def _has_room(self, workload: Workload, shortage: Shortage) -> bool:
        """Only a node that has had room freed can take more members than it took before."""
        freed = self._nodes.freed
        for name in shortage.own_nodes:
            if freed.has_changed(name, shortage.nodes_revision) and self._has_drained(
                name, shortage
            ):
                return True
        if roomy := self._roomy_nodes(shortage.nodes_revision, shortage.requests):
            rooms = list(filter(None, map(self._room_on, {*shortage.partial, *roomy})))
            places = [room.places(shortage.requests, room.soft) for room in rooms]
            if sum(places) >= shortage.members:  # Only then does it matter whose the holds are.
                rooms = list(compress(rooms, places))
                places = self._places(rooms, workload, shortage)
            if sum(places) >= shortage.members:
                return True
            shortage.partial = [room.row.node.name for room in compress(rooms, places)]
        shortage.nodes_revision = freed.revision
        return False

    def _roomy_nodes(self, since: int, requests: frozenset[Requests]) -> list[str]:
        """The freed nodes that would take a member if no waiting gang held anything on them."""
        freed = self._nodes.freed
        if self._roomy_at != freed.revision:
            self._roomy_at, self._roomy = freed.revision, {}
        if (since, requests) not in self._roomy:
            least = _least(requests)  # Most freed nodes are full, which this finds out only once.
            names = freed.since(since) if least == requests else self._roomy_nodes(since, least)
            rooms = filter(None, map(self._room_on, names))
            names = [room.row.node.name for room in rooms if room.places(requests, room.soft)]
            self._roomy[since, requests] = names
        return self._roomy[since, requests]

    def _has_drained(self, node_name: str, shortage: Shortage) -> bool:
        """A gang reviews its holds when more of their room stands idle, or could by an eviction."""
        room = self._room_on(node_name)
        if room is None or any(pod.backfilled for pod in room.row.pods):
            return True
        free = partial(room.row.free_without, room.soft)
        return any(all(free(name) > 0 for name, _ in each) for each in shortage.requests)

    def _room_on(self, node_name: str) -> _Room | None:
        row, room = self._nodes.row(node_name), self._room.get(node_name)
        if row and not (room and room.row is row):
            if len(self._room) > len(self._nodes.rows):
                self._room.clear()
            room = self._room[node_name] = _Room(row)
        return room if row else None

    def _places(self, rooms: list[_Room], workload: Workload, shortage: Shortage) -> list[int]:
        """One gang's holds of one kind may all be used, or none may, so one is asked about."""
        may_use: dict[tuple[GangKey, HoldKind], bool] = {}
        places = []
        for room in rooms:
            usable = []
            for uid in room.soft:
                hold = room.row.holds[uid]
                if (key := (hold.owner, hold.kind)) not in may_use:
                    may_use[key] = self._may_use(hold, workload, shortage)
                if may_use[key]:
                    usable.append(uid)
            places.append(room.places(shortage.requests, frozenset(usable)))
        return places

    def _may_use(self, hold: Hold, workload: Workload, shortage: Shortage) -> bool:
        if hold.owner in shortage.gang_group or self._displacement.lets_start(hold, workload):
            return True
        end = None if shortage.runtime is None else self._quota.now + shortage.runtime
        return end is not None and self._displacement.starts_after(hold.owner, end)

    def _may_evict(self, workload: Workload, shortage: Shortage) -> bool:
        """With victims, or with held room that a guarantee lets it take, any room may do."""
        quota, unit = self._quota, workload.unit
        if shortage.only_gpus and shortage.gpu_changes == self._nodes.gpu_changes:
            return False
        if unit.may_evict and quota.has_priority_below(unit.tenant, unit.priority):
            return True
        stale = quota.freed.has_changed(quota.tree.root(unit.tenant), shortage.quota_revision)
        if stale or quota.tree.any_takes_fair_share:
            shortage.quota_revision = quota.freed.revision
            shortage.may_reclaim = quota.may_reclaim(unit.tenant, unit.resources)
        return shortage.may_reclaim

    def _may_reserve(self, tenant: Tenant, pool: Hashable) -> bool:
        """When a reservation ends, each tenant with none gets a try, until the pool is full."""
        blocked_at = self._blocked_at.get
        if self._holds.reservations_ended in (blocked_at(tenant), blocked_at(pool)):
            return False
        for table in self._holds.by_owner(HoldKind.RESERVATION).values():
            if next(iter(table.values())).tenant == tenant:
                self._blocked_at[tenant] = self._holds.reservations_ended
                return False
        return True
