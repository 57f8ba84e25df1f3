"""What the state knows about one gang."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from msgspec import structs

from muster.framework import BindContext
from muster.model.causes import Cause
from muster.model.gangs import GangKey, PodGroup, Progress
from muster.model.placements import Placement
from muster.model.pods import Pod
from muster.state.members import Members


@dataclass(eq=False, slots=True)
class Launch:
    """A committed plan, until each of its pods is bound or has failed to be."""

    id: str
    gangs: list["Gang"]
    unbound: dict[str, BindContext]  # By the pod's UID.
    records: dict[str, Placement]
    expires: float
    steps_left: int
    permitted: bool = False  # From here on it is carried out, whatever changes.
    # The pods whose binds wait for their turn on a sliced node, and since when.
    unsent: dict[str, float] = field(default_factory=dict)
    failures: dict["Gang", str] = field(default_factory=dict)

    def as_bound(self, pod: Pod, node: str) -> Pod:
        """The pod as the watch will show it, unless someone else has bound it elsewhere."""
        planned = self.unbound[pod.uid]
        if node != planned.node:
            return structs.replace(pod, node=node)
        return structs.replace(
            pod,
            node=node,
            placement=self.records[pod.uid],
            cards=planned.pod.cards,
            queue=planned.pod.queue,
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
    gather_after: float = 0.0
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
