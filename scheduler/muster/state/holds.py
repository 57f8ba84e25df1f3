"""Room that is taken but not bound. Every hold is charged to the ledger, and expires."""

from collections.abc import Iterable, Mapping
from enum import IntEnum, auto
from typing import Any, TypeAlias

from msgspec import Struct, structs

from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.state.ledger import Ledger

# Lower is better: urgency, then the plugins' order, then the order of arrival.
Rank: TypeAlias = tuple[int, tuple[Any, ...], int]


class Purpose(IntEnum):
    BINDING = auto()  # A pod of a committed plan. This kind alone never yields.
    GATHERING = auto()  # A member that waits for room for the rest of its quorum.
    RESERVED = auto()  # A placeholder for members that `minResources` announces.
    SET_ASIDE = auto()  # A member that waits for the pods in its place to end.


# The holds of a gang that has no plan under way.
WAITING = (Purpose.GATHERING, Purpose.RESERVED, Purpose.SET_ASIDE)


class Hold(Struct, frozen=True):
    owner: GangKey
    purpose: Purpose
    pod: Pod
    node: str
    expires: float
    rank: Rank


class Holds:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._by_uid: dict[str, Hold] = {}
        self._by_purpose: dict[Purpose, dict[GangKey, dict[str, Hold]]] = {
            purpose: {} for purpose in Purpose
        }

    def get(self, uid: str) -> Hold | None:
        return self._by_uid.get(uid)

    def all(self) -> list[Hold]:
        return list(self._by_uid.values())

    def of(self, owner: GangKey, *purposes: Purpose) -> list[Hold]:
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

    def owners(self, purpose: Purpose) -> Mapping[GangKey, Mapping[str, Hold]]:
        return self._by_purpose[purpose]

    def take(self, hold: Hold) -> None:
        """This replaces any hold that the same pod has."""
        self.forget(hold.pod.uid)
        self._by_uid[hold.pod.uid] = hold
        self._by_purpose[hold.purpose].setdefault(hold.owner, {})[hold.pod.uid] = hold
        waits = hold.purpose is not Purpose.BINDING
        self._ledger.charge(structs.replace(hold.pod, waits=True) if waits else hold.pod, hold.node)

    def release(self, holds: Iterable[Hold]) -> None:
        for hold in holds:
            self.forget(hold.pod.uid)
            self._ledger.release(hold.pod.uid)

    def forget(self, uid: str) -> None:
        """End a pod's hold, if it has one, and leave its charge to the caller."""
        if hold := self._by_uid.pop(uid, None):
            owners = self._by_purpose[hold.purpose]
            del owners[hold.owner][uid]
            if not owners[hold.owner]:
                del owners[hold.owner]
