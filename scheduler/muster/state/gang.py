"""What the state knows about one gang."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from msgspec import structs

from muster.framework import BindContext, Tenant
from muster.framework.holds import Reservation
from muster.model.causes import Cause, Reason
from muster.model.gangs import GangKey, PodGroup, Progress
from muster.model.placements import Placement
from muster.model.pods import Pod
from muster.state.members import Members

_TURN = Cause(Reason.WAITING_FOR_NODE, "Its node must first admit the pods bound to other cards.")
_FIRST_BACKOFF_SECONDS = 1.0
_LONGEST_BACKOFF_SECONDS = 10.0


@dataclass(eq=False, slots=True)
class Launch:
    """A committed plan, until each of its pods is bound or has failed to be."""

    id: str
    gangs: list["Gang"]
    unbound: dict[str, BindContext]  # By the pod's UID.
    records: dict[str, Placement]
    expires: float
    steps_left: int
    at: float
    victims: dict[str, None]  # The UIDs of those that have not left yet,
    victims_due: float  # and by when they should have.
    evicts: bool  # Its room has not been found free yet.
    waiting: Cause | None = None
    waiting_since: float = 0.0
    permitted: bool = False  # From here on it is carried out, whatever changes.
    # The pods whose binds wait for their turn on a sliced node, and since when.
    unsent: dict[str, float] = field(default_factory=dict)
    behind: dict[str, frozenset[str]] = field(default_factory=dict)  # Whom each waits for.
    failures: dict["Gang", str] = field(default_factory=dict)

    def as_bound(self, pod: Pod, node: str) -> Pod:
        """The pod as the watch will show it, unless someone else has bound it elsewhere.

        It has no version until then.
        """
        planned = self.unbound[pod.uid]
        if node != planned.node:
            return structs.replace(pod, node=node)
        record = self.records[pod.uid]
        annotations = {**pod.annotations, **planned.annotations}
        return structs.replace(
            pod,
            node=node,
            placement=record,
            cards=planned.pod.cards,
            annotations=annotations,
            resource_version="",
        )

    def has_sent(self, uid: str) -> bool:
        return self.permitted and uid in self.unbound and uid not in self.unsent


@dataclass(eq=False, slots=True)
class Conduct:
    """What the leader has decided about a gang. A new leader starts with a blank one."""

    due: bool = True  # It has changed since its last attempt.
    launch: Launch | None = None
    failures: int = 0
    not_before: float = 0.0
    shunned: dict[str, float] = field(default_factory=dict)  # Node names, until when.
    retry_at: float = math.inf
    tenant: Tenant = Tenant("", "")  # noqa: RUF009
    priority: int = 0
    waiting_since: float = 0.0
    gather_after: float = 0.0
    evict_after: float = 0.0
    wasted_evictions: int = 0
    reserve_after: float = 0.0
    stalls: int = 0
    aside: Reservation | None = None
    aside_count: int = 0
    drained: bool = False  # Some of the room set aside for it has been idle.
    # Members above the quorum for which its queue has no room, and their own cause.
    left_out: frozenset[str] = frozenset()
    left_out_cause: Cause | None = None
    started: bool = False  # Koordinator's OnceResourceSatisfied.
    stranded_by: str = ""  # The first plan that left it half-bound.
    below_quorum_since: float | None = None
    cause: Cause | None = None
    untold: set[str] = field(default_factory=set)  # Pending members that do not show the cause.
    reported: tuple[str, Progress] | None = None
    schedule_cycle: int = 1
    schedule_cycle_valid: bool = True
    rounds: dict[str, int] = field(default_factory=dict)  # The last cycle that tried each member.


@dataclass(eq=False, slots=True)
class Gang:
    key: GangKey
    arrival: int
    members: Members = field(default_factory=Members)
    foreign: set[str] = field(default_factory=set)  # Other schedulers' pods that name it.
    pod_group: PodGroup | None = None
    claimed: bool = False  # Its PodGroup has had our pods, and none but ours since.
    follows: tuple[Hashable, ...] = ()  # The gangs and catalog entries that it depends on.
    conduct: Conduct = field(default_factory=Conduct)

    @property
    def empty(self) -> bool:
        return not (self.members.all or self.foreign or self.pod_group or self.conduct.launch)

    @property
    def record(self) -> Placement | None:
        """The placement record of the member that has been bound the longest."""
        return next((pod.placement for pod in self.members.bound.values()), None)

    def wait_for(self, cause: Cause | None) -> bool:
        """Set why its pending members wait. Returns whether that is news to them."""
        old, self.conduct.cause = self.conduct.cause, cause
        news = cause is not None and (old is None or old.key != cause.key)
        if news:
            self.conduct.untold = set(self.members.pending)
        return news

    def leave_out(self, pods: Iterable[Pod], cause: Cause | None) -> None:
        conduct, uids = self.conduct, frozenset(pod.uid for pod in pods)
        conduct.untold |= uids ^ conduct.left_out
        if cause and conduct.left_out_cause and cause.key != conduct.left_out_cause.key:
            conduct.untold |= uids
        conduct.left_out, conduct.left_out_cause = uids, cause

    def cause_of(self, uid: str) -> Cause | None:
        """Why a pending member waits, or None if it is about to be bound."""
        conduct = self.conduct
        if conduct.launch and uid in conduct.launch.unbound:
            return _TURN if uid in conduct.launch.unsent else conduct.launch.waiting
        return conduct.left_out_cause if uid in conduct.left_out else conduct.cause

    def back_off(self, now: float) -> None:
        pause = _FIRST_BACKOFF_SECONDS * 2 ** min(self.conduct.failures, 16)
        self.conduct.failures += 1
        self.conduct.not_before = now + min(pause, _LONGEST_BACKOFF_SECONDS)
