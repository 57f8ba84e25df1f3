"""Room that is taken but not bound. Every hold is charged to the ledger, and expires."""

from collections.abc import Iterable, Mapping

from muster.framework.holds import Hold as Hold
from muster.framework.holds import HoldKind as HoldKind
from muster.framework.holds import Rank as Rank
from muster.model.gangs import GangKey
from muster.state.ledger import Ledger

# The holds of a gang that has no plan under way.
WAITING = (HoldKind.PARTIAL, HoldKind.PLACEHOLDER, HoldKind.RESERVATION)


class Holds:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._by_uid: dict[str, Hold] = {}
        self._by_purpose: dict[HoldKind, dict[GangKey, dict[str, Hold]]] = {
            purpose: {} for purpose in HoldKind
        }

    def get(self, uid: str) -> Hold | None:
        return self._by_uid.get(uid)

    def all(self) -> list[Hold]:
        return list(self._by_uid.values())

    def of(self, owner: GangKey, *purposes: HoldKind) -> list[Hold]:
        holds: list[Hold] = []
        for purpose in purposes:
            if (owners := self._by_purpose[purpose]) and owner in owners:
                holds += owners[owner].values()
        return holds

    @property
    def any_waiting(self) -> bool:
        return any(map(self._by_purpose.__getitem__, WAITING))

    def on(self, node_name: str) -> list[Hold]:
        row = self._ledger.row(node_name)
        return [hold for pod in row.pods if (hold := self.get(pod.uid))] if row else []

    def owners(self, purpose: HoldKind) -> Mapping[GangKey, Mapping[str, Hold]]:
        return self._by_purpose[purpose]

    def take(self, hold: Hold) -> None:
        """This replaces any hold that the same pod has."""
        self.forget(hold.pod.uid)
        self._by_uid[hold.pod.uid] = hold
        self._by_purpose[hold.kind].setdefault(hold.owner, {})[hold.pod.uid] = hold
        self._ledger.charge(hold.pod, hold.node, hold)

    def release(self, holds: Iterable[Hold]) -> None:
        for hold in holds:
            self.forget(hold.pod.uid)
            self._ledger.release(hold.pod.uid)

    def forget(self, uid: str) -> None:
        """End a pod's hold, if it has one, and leave its charge to the caller."""
        if hold := self._by_uid.pop(uid, None):
            owners = self._by_purpose[hold.kind]
            del owners[hold.owner][uid]
            if not owners[hold.owner]:
                del owners[hold.owner]
