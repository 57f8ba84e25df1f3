"""The one gang model that every dialect is translated into."""

from collections.abc import Mapping
from enum import StrEnum
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct, structs

from muster.model.causes import Cause
from muster.model.selectors import NodeTerm
from muster.model.subgroups import Path, SubGroup, SubGroupRule

if TYPE_CHECKING:
    from muster.model.pods import Pod

DEFAULT_WAIT_SECONDS = 600.0
NO_GANG = "no gang"  # The topic of the problem of a pod that has gang settings, but names no gang.


class Dialect(StrEnum):
    """How a pod names its gang."""

    NONE = "none"  # A plain pod: a gang of one, under the pod's own name.
    MUSTER = "muster"
    GODEL = "godel"
    KOORDINATOR = "koordinator"
    SCHEDULER_PLUGINS = "scheduler-plugins"
    VOLCANO = "volcano"
    KAI = "kai"
    KUBERNETES = "kubernetes"
    KUEUE = "kueue"
    OWNER = "owner"  # The pod names none, and its gang comes from the job that owns it.


# The PodGroups that Muster goes on without if RBAC forbids them, by the key of their `KindAccess`.
OPTIONAL_POD_GROUPS = {
    Dialect.KAI: "podgroups.scheduling.run.ai",
    Dialect.KUBERNETES: "podgroups.scheduling.k8s.io",
}


class Mode(StrEnum):
    STRICT = "Strict"
    NON_STRICT = "NonStrict"


class MatchPolicy(StrEnum):
    """Koordinator's rules for who counts toward the quorum."""

    ONCE_SATISFIED = "once-satisfied"
    ONLY_WAITING = "only-waiting"
    WAITING_AND_RUNNING = "waiting-and-running"


class GangKey(NamedTuple):
    namespace: str
    name: str
    dialect: Dialect
    run: int = 0  # Tells apart overlapping runs. Negative for the pods of a superseded Job.

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class GangSpec(Struct, frozen=True, cache_hash=True):
    """A gang's settings as one pod or PodGroup states them. None means not stated."""

    min_member: int | None = None
    total_members: int | None = None
    role_minimums: tuple[tuple[str, int], ...] | None = None
    min_resources: tuple[tuple[str, int], ...] | None = None
    mode: Mode | None = None
    match_policy: MatchPolicy | None = None
    wait_seconds: float | None = None
    repair_seconds: float | None = None
    gang_group: tuple[str, ...] | None = None  # Each as "namespace/name".
    priority_class: str | None = None
    priority: int | None = None  # Where `priority_class` names no class that exists.
    never_evicts: bool | None = None
    queue: str | None = None
    optional_queue: str | None = None  # Another system's queue, which counts if Muster has it too.
    max_runtime: float | None = None
    preemptible: bool | None = None
    required_topology: tuple[str, ...] | None = None  # Node labels, the widest first.
    preferred_topology: tuple[str, ...] | None = None
    subgroups: SubGroup | None = None  # The root, which stands for the gang as a whole.
    subgroup_rules: tuple[SubGroupRule, ...] | None = None  # The first that matches a pod decides.
    subgroup_label: str | None = None  # In place of rules: the label that names a pod's sub-group.
    subgroup_size: int | None = None
    subgroup_topology: tuple[str, ...] | None = None
    preferred_subgroup_topology: tuple[str, ...] | None = None
    evicted_whole: bool | None = None  # No member is spare, even above the quorum.
    nodes: tuple[NodeTerm, ...] | None = None  # Any one term will do.
    size_problem: Cause | None = None  # Matters only if nothing else gives the size.
    problem: Cause | None = None

    def over(self, base: "GangSpec") -> "GangSpec":
        """These settings, with `base` supplying the ones that are not stated."""
        return _over(self, base)


@lru_cache(maxsize=1024)
def _over(spec: GangSpec, base: GangSpec) -> GangSpec:
    pairs = zip(structs.astuple(spec), structs.astuple(base), strict=True)
    return GangSpec(*(theirs if ours is None else ours for ours, theirs in pairs))


def lacks_gang(settings: GangSpec) -> bool:
    """Whether all that is wrong with a pod's settings is that they need a gang."""
    return settings.problem is not None and settings.problem.topic == NO_GANG


class Membership(Struct, frozen=True):
    """What a pod says about its gang."""

    dialect: Dialect
    name: str
    spec: GangSpec = GangSpec()
    role: str = ""
    needs_pod_group: bool = False
    run: int = 0  # As in `GangKey`.
    rank: int | None = None  # Where its owner knows better than its labels.
    subgroup: Path = ()
    block: str = ""  # Its block of `subgroup-size` ranks within that sub-group.
    generated: bool = False  # A controller named it for want of another, so any other gang wins.

    @property
    def path(self) -> Path:
        return (*self.subgroup, self.block) if self.block else self.subgroup


class SchedulingGroup(Struct, frozen=True):
    """The two things that `spec.schedulingGroup` may mean, as only the PodGroup can tell which."""

    gang: Membership
    if_basic: Membership | None  # What the pod's labels and annotations say.
    settings_if_basic: GangSpec


class PodGroup(Struct, frozen=True):
    key: GangKey
    uid: str
    resource_version: str
    created: float
    spec: GangSpec
    status: Mapping[str, Any] = {}  # As stored; only the dialect reads it.
    usual_schedulers: tuple[str, ...] = ()
    names_muster: bool = False
    basic: bool = False  # It is Kubernetes' own, and makes no gang of its pods.
    # Volcano's alone can hold its pods back, which it does until it is admitted.
    admitted: bool = True
    admitted_at: float | None = None  # If that was before it had pods, and for `minResources`.
    min_limits: tuple[tuple[str, int], ...] = ()
    # Gödel alone has the rest: a deadline to start by, and a lock that settles its race with binds.
    deadline: float | None = None
    timed_out: bool = False
    needs_lock: bool = False
    # By role: stand-ins for the pods that an owner creates only once others are bound or ready.
    later_stages: Mapping[str, tuple["Pod", ...]] = {}


class Progress(Struct, frozen=True):
    """How far a gang has come: all that any dialect's PodGroup status is made from."""

    min_member: int
    unbound: int = 0
    bound: int = 0  # Alive on a node, whether or not it runs yet.
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    terminating: int = 0  # Still on a node.
    owners: tuple[tuple[str, str], ...] = ()  # One member's, as (kind, name).
    timed_out: bool = False
    planned: bool = False  # It has had a plan under this PodGroup, and so cannot time out.
    admitted: bool = True
    problem: Cause | None = None  # What is wrong with the gang's settings.
    cause: Cause | None = None  # Why its unbound members wait.
