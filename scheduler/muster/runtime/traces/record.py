"""The timings and the decision of one cycle, from which spans and waterfalls are both drawn.

The records are also the JSON that the service sends to `muster trace`. Times are epoch nanoseconds.
"""

import heapq

import msgspec

from muster.model.decisions import Decision, Evicted

QUEUE_WAIT = "queue wait"
LONGEST_TEXT = 1024


class Stage(msgspec.Struct, frozen=True, gc=False):
    name: str
    start_ns: int
    end_ns: int


class Bind(msgspec.Struct, frozen=True, gc=False):
    pod: str
    node: str
    start_ns: int
    end_ns: int
    error: str | None = None
    namespace: str = ""  # In a gang group, it may not be the gang's.
    uid: str = ""


class Link(msgspec.Struct, frozen=True, gc=False):
    """The span in which a member was submitted."""

    trace_id: str
    span_id: str
    sampled: bool


class EvictedBy(msgspec.Struct, frozen=True, gc=False):
    """An eviction as its victim sees it. Where no other gang asked for it, the names are empty."""

    victim: Evicted
    gang: str
    queue: str
    trace_id: str  # Of the evicting cycle.
    also_bound_by: tuple[str, ...] = ()  # The traces of further cycles that bound its pods.


class CycleRecord(msgspec.Struct, frozen=True, gc=False):
    """A cycle, or with the outcome `evicted`, a late addition to the one that bound a gang."""

    trace_id: str  # 32 hex digits
    gang: str  # namespace/name
    members: int  # 1 for a lone pod
    stages: tuple[Stage, ...]
    binds: tuple[Bind, ...]
    outcome: str  # bound, held, waiting, conflict, error or evicted
    reason: str
    message: str
    plugin_seconds: dict[str, float]
    links: tuple[Link, ...] = ()
    k8s: dict[str, str] = {}  # The gang's pod or owner, under OpenTelemetry's names.
    peers: tuple[str, ...] = ()  # The other gangs of its gang group.
    decision: Decision | None = None
    evicted_by: EvictedBy | None = None

    @property
    def whole(self) -> Stage:
        """From entering the queue to the end of the last stage or bind."""
        return _covering("schedule", (*self.stages, *self.binds))

    @property
    def binding(self) -> Stage:
        """From the start of the first bind to the end of the last."""
        return _covering("bind", self.binds)

    @property
    def failed_binds(self) -> int:
        return sum(bind.error is not None for bind in self.binds)

    def notable_binds(self, limit: int) -> list[Bind]:
        """The binds worth a look, failed ones before slow ones, in the order they started."""
        notable = heapq.nlargest(
            limit,
            self.binds,
            key=lambda bind: (bind.error is not None, bind.end_ns - bind.start_ns),
        )
        return sorted(notable, key=lambda bind: bind.start_ns)


def clipped(text: str) -> str:
    # One lone surrogate, say from a plugin's exception, would make an encoder refuse everything.
    return text[:LONGEST_TEXT].encode(errors="replace").decode()


def _covering(name: str, parts: tuple[Stage | Bind, ...]) -> Stage:
    start_ns = min((part.start_ns for part in parts), default=0)
    return Stage(name, start_ns, max((part.end_ns for part in parts), default=start_ns))
