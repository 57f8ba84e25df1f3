"""A committed plan, until each of its pods is bound or has failed to be."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct, structs

from muster.framework import BindContext
from muster.model.causes import Cause, Reason
from muster.model.evictions import EvictionCause
from muster.model.placements import Placement
from muster.model.pods import Pod
from muster.state.gangs.gang import Gang

_TURN_SECONDS = 120.0
_ADVERTISING_SECONDS = 45.0  # A kubelet reports its resources every ten seconds.
_ASK_AGAIN_SECONDS = 5.0  # A pre-bind function may depend on something that is not watched.


class BindingPlan(Struct, eq=False):
    id: str
    gangs: list[Gang]
    unbound: dict[str, BindContext]  # By the pod's UID, as are the records.
    records: dict[str, Placement]
    committed_at: float
    expires: float
    steps_left: int = 0
    claims_left: bool = False  # Its pods' device claims are yet to be written.
    victims: list[str] = []  # The UIDs of those that have not left yet.
    victims_due: float = 0.0
    evicts: bool = False  # Its room has not been found free yet.
    grace_caps: dict[str, int] = {}  # By UID, for the victims whose exit is capped.
    causes: dict[str, EvictionCause] = {}  # By the victim's UID.
    moves: bool = False  # The replacements of the pods that it evicts have places held.
    waiting: Cause | None = None
    waiting_since: float = 0.0
    asked_at: float = 0.0  # When the pre-bind functions were last asked.
    permitted: bool = False  # From here on it is carried out, whatever changes.
    # The pods whose binds wait for their turn on a sliced node: since when, and for which pods.
    unsent: dict[str, tuple[float, frozenset[str]]] = {}
    sent: set[str] = set()
    failures: dict[Gang, str] = {}
    metered: bool = False  # Its wait has been counted.

    @property
    def wait_deadline(self) -> float:
        """Until when a plan that is not permitted may go on waiting for what it waits for now."""
        if self.victims:
            return self.victims_due
        for_node = self.waiting and self.waiting.reason is Reason.WAITING_FOR_NODE
        return self.waiting_since + _ADVERTISING_SECONDS if for_node else math.inf

    @property
    def next_deadline(self) -> float:
        times = [self.expires, *(since + _TURN_SECONDS for since, _ in self.unsent.values())]
        if self.waiting:
            times += (
                self.wait_deadline,
                math.inf if self.victims else self.asked_at + _ASK_AGAIN_SECONDS,
            )
        return min(times)

    def overdue_turns(self, now: float) -> list[str]:
        return [uid for uid, (since, _) in self.unsent.items() if now >= since + _TURN_SECONDS]

    def as_bound(self, pod: Pod, node: str) -> Pod:
        """The pod as the watch will show it, with no version. Another may have bound it first."""
        planned = self.unbound[pod.uid]
        if node != planned.node:
            return structs.replace(pod, node=node, resource_version="")
        return structs.replace(
            pod,
            node=node,
            placement=self.records[pod.uid],
            cards=planned.pod.cards,
            annotations={**pod.annotations, **planned.annotations},
            resource_version="",
        )


class Unbound(Sequence[BindContext]):
    """The pods that some plans have yet to bind. Few cycles ask, so they are not listed ahead."""

    def __init__(self, plans: Iterable[BindingPlan], besides: str = "") -> None:
        """`besides` is the ID of a plan to leave out."""
        self._plans = plans
        self._besides = besides

    @cached_property
    def _contexts(self) -> tuple[BindContext, ...]:
        plans = (plan for plan in self._plans if plan.id != self._besides)
        return tuple(context for plan in plans for context in plan.unbound.values())

    def __len__(self) -> int:
        return len(self._contexts)

    def __getitem__(self, index: Any) -> Any:
        return self._contexts[index]
