"""Owns every hold. A gang's reservation is kept whole: if one of its holds ends, they all do."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import structs

from muster.framework import Hold, HoldKind
from muster.framework.holds import Rank, Reservation
from muster.model.gangs import Dialect, GangKey
from muster.model.resources import main_resource
from muster.state.cache.nodes import NodeCache

# The holds of a gang that has no plan under way.
WAITING = tuple(kind for kind in HoldKind if kind is not HoldKind.BINDING)


def key_of_controller(namespace: str, uid: str) -> GangKey:
    """Who holds the place of a moved pod's replacement, until that has come."""
    return GangKey(namespace, f"controller/{uid}", Dialect.NONE)


class HoldCache:
    def __init__(self, nodes: NodeCache) -> None:
        self.reservations: dict[GangKey, Reservation] = {}
        self.reservations_ended = 0
        self._draining: set[GangKey] = set()
        self._nodes = nodes
        self._by_uid: dict[str, Hold] = {}
        self._by_kind: dict[HoldKind, dict[GangKey, dict[str, Hold]]] = {k: {} for k in HoldKind}
        self._by_owner: dict[GangKey, dict[HoldKind, dict[str, Hold]]] = {}  # The same tables.

    def get(self, uid: str) -> Hold | None:
        return self._by_uid.get(uid)

    def all(self) -> list[Hold]:
        return list(self._by_uid.values())

    def of(self, owner: GangKey, *kinds: HoldKind) -> list[Hold]:
        own = self._by_owner.get(owner)
        return [hold for kind in kinds if kind in own for hold in own[kind].values()] if own else []

    @property
    def any_waiting(self) -> bool:
        return any(map(self._by_kind.get, WAITING))

    def by_owner(self, kind: HoldKind) -> Mapping[GangKey, Mapping[str, Hold]]:
        return self._by_kind[kind]

    def on(self, node_name: str) -> list[Hold]:
        row = self._nodes.row(node_name)
        return list(row.holds.values()) if row else []

    def is_draining(self, owner: GangKey) -> bool:
        """Whether some of a gang's reserved room has been idle, so it has something to lose."""
        return owner in self._draining

    def has_idle_room(self, owner: GangKey, resources: Collection[str] = ()) -> bool:
        """Whether a gang's reserved nodes have any of these free just now, or else of its own."""
        for hold in self.of(owner, HoldKind.RESERVATION):
            row = self._nodes.row(hold.node)
            names = resources or [main_resource(hold.pod.requests)]
            if row and any(row.free_without(row.holds, name) > 0 for name in names):
                return True
        return False

    def note_pod_left(self, node_name: str) -> None:
        for hold in self.on(node_name) if self.reservations else ():
            if hold.kind is HoldKind.RESERVATION:
                self._draining.add(hold.owner)

    def release(self, holds: Collection[Hold]) -> None:
        if holds:
            self.replace(holds, ())

    def replace(
        self, old: Collection[Hold], new: Sequence[Hold], reservation: Reservation | None = None
    ) -> None:
        """Room that is held both before and after is never free, and so wakes no other gang."""
        kept = {hold.pod.uid for hold in new}
        for hold in old:
            self._unlist(hold)
            if hold.pod.uid not in kept:
                self._nodes.remove_pod(hold.pod.uid)
        for hold in new:
            self._by_uid[hold.pod.uid] = hold
            table = self._by_kind[hold.kind].setdefault(hold.owner, {})
            self._by_owner.setdefault(hold.owner, {})[hold.kind] = table
            table[hold.pod.uid] = hold
            self._nodes.add_pod(hold.pod, hold.node, hold)
        if not (reservation or self.reservations):
            return
        renewed = {hold.owner: reservation for hold in new} if reservation else {}
        for hold in new:
            before = self.reservations.get(hold.owner)
            if reservation and before and (before.start or 0) < (reservation.start or 0):
                self._nodes.note_freed(hold.node)  # Longer pods may backfill it now.
        self.reservations |= renewed
        self._draining.update(owner for owner, each in renewed.items() if each.idle)
        for hold in old:
            if hold.owner not in renewed:
                self._end_reservation(hold)

    def rerank(self, owner: GangKey, kind: HoldKind, rank: Rank) -> None:
        old = self.of(owner, kind)
        new = [structs.replace(hold, rank=rank) for hold in old]
        self.replace(old, new, self.reservations.get(owner))

    def hand_over(self, hold: Hold) -> None:
        """End the hold of a pod that is now bound, without freeing the room in between."""
        self._unlist(hold)
        self._end_reservation(hold)

    def _end_reservation(self, hold: Hold) -> None:
        if hold.kind is HoldKind.RESERVATION and hold.owner in self.reservations:
            del self.reservations[hold.owner]
            self.reservations_ended += 1
            self._draining.discard(hold.owner)
            self.release(self.of(hold.owner, HoldKind.RESERVATION))

    def _unlist(self, hold: Hold) -> None:
        owners = self._by_kind[hold.kind]
        del self._by_uid[hold.pod.uid], owners[hold.owner][hold.pod.uid]
        if not owners[hold.owner]:
            del owners[hold.owner], self._by_owner[hold.owner][hold.kind]
            if not self._by_owner[hold.owner]:
                del self._by_owner[hold.owner]
