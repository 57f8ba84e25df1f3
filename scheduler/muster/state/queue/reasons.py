"""Says why the workload that was popped last went before the next ones, for its cycle's trace.

It compares the keys by which the queue was sorted at that moment, and so asks no plugin again.
"""

from collections.abc import Container, Iterator, Sequence

from muster.framework import Framework
from muster.framework.framework import SortKey
from muster.model import decisions
from muster.model.decisions import Rival, finite
from muster.model.gangs import GangKey
from muster.state.queue.order import Urgency, Workload
from muster.state.queue.scheduling_queue import SchedulingQueue
from muster.state.queue.turn_order import Turn

_Term = tuple[str, tuple[float, ...]]
_OWN_TERMS = "urgency", "refusals", "guarantee", "reservation"  # Of a `Turn`, before the plugins'.


class Reasons:
    def __init__(self, framework: Framework, queue: SchedulingQueue) -> None:
        self._queue = queue
        self._by_gang = "coordinator", *framework.gang_order_plugins, "age"
        self._by_tenant = framework.tenant_order_plugins

    def turn(
        self, workload: Workload, group: Container[GangKey], trigger: str, now: float
    ) -> decisions.Turn:
        """Good only until the queue is asked for its first workload again."""
        unit, last = workload.unit, self._queue.last_pop
        assert last is not None
        rivals = []
        for other, (by, figures) in self._rivals(workload, group):
            if by == "age" or figures == (workload.rank.created, other.rank.created):
                by, figures = "age", (now - workload.rank.created, now - other.rank.created)
            elif figures == (-unit.priority, -other.unit.priority):
                by, figures = "priority", (unit.priority, other.unit.priority)
            figures = tuple([finite(float(each)) for each in figures])
            rivals.append(Rival(str(other.key), other.tenant.queue, by, figures))
        return decisions.Turn(
            unit.tenant,
            unit.priority,
            _urgency(workload),
            0 in self._queue.order.borrowing(unit.tenant, unit.resources),
            "hint" if last.was_woken else trigger,
            tuple(rivals),
        )

    def _rivals(
        self, ours: Workload, group: Container[GangKey]
    ) -> Iterator[tuple[Workload, _Term]]:
        active, last = self._queue.active, self._queue.last_pop
        assert last is not None
        if behind := next((w for w in active.of(ours.tenant) if w.key not in group), None):
            yield behind, self._by_rank(ours, behind)
        if last.first.key != ours.key:
            yield last.first, ("aging", ())
            return
        for turn, other in active.in_turn() if last.turn else ():
            if other.tenant == ours.tenant or other.key in group:
                continue
            if other.tenant.queue == ours.tenant.queue and ours.rank.urgency < other.rank.urgency:
                yield other, self._by_rank(ours, other)
                return
            if last.turn and last.turn < turn:  # Otherwise its queue has passed it over.
                yield other, self._by_turn(last.turn, turn) or self._by_order(ours, other)
                return

    def _by_turn(self, ours: Turn, theirs: Turn) -> _Term | None:
        terms = (name for at, name in enumerate(_OWN_TERMS) if ours[at] != theirs[at])
        if name := next(terms, None):
            return name, ()
        return _first_difference(self._by_tenant, ours[4], theirs[4])

    def _by_rank(self, ours: Workload, other: Workload) -> _Term:
        if ours.rank.urgency != other.rank.urgency:
            return "front" if _urgency(ours) == "front" else "urgency", ()
        return self._by_order(ours, other)

    def _by_order(self, ours: Workload, other: Workload) -> _Term:
        return _first_difference(self._by_gang, ours.rank.order, other.rank.order) or (
            "arrival",
            (),
        )


def _urgency(workload: Workload) -> str:
    return Urgency(workload.rank.urgency).name.lower().replace("_", "-")


def _first_difference(names: Sequence[str], ours: SortKey, theirs: SortKey) -> _Term | None:
    """The key of a workload whose plugin has failed is shorter."""
    for name, own, other in zip(names, ours, theirs, strict=False):
        if own != other:
            return name, next((p for p in zip(own, other, strict=False) if p[0] != p[1]), ())
    return None
