"""The page's lists of what waits and what runs. One search and one team filter narrow them all."""

import heapq
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Annotated, Any, Generic, TypeVar

from msgspec import Meta, Struct

from muster.model.gangs import GangKey
from muster.model.resources import total
from muster.runtime.pace import Pace
from muster.runtime.status.overview import Overview, Running
from muster.runtime.status.views import View, gpus_in
from muster.runtime.traces.record import clipped
from muster.state.views import Views, Waiter

Work = TypeVar("Work", Waiter, Running)

MOST_ROWS = 500


class Wanted(Struct, frozen=True, rename="camel"):
    """What the page's visitor has chosen. An empty filter lets all through."""

    text: str = ""
    queue: str = ""
    reason: str = ""
    limit: Annotated[int, Meta(ge=1, le=MOST_ROWS)] = 25
    namespace: str = ""
    gang: str = ""
    node: str = ""
    map_at: float = 0.0  # Of the map that the page has already.


async def waiting(overview: Overview, views: Views, wanted: Wanted) -> View:
    """The next in each queue come first, and last those that have no place in one."""
    first = _First[Waiter](wanted, lambda each: (each.position or math.inf, each.since))
    reasons = Counter[str]()
    async for batch in _matching(overview.waiters, overview, views, wanted):
        reasons.update([str(each.reason) for each in batch])
        first.add([each for each in batch if wanted.reason in ("", each.reason)])
    return await first.view(lambda each: waiter(each, views, overview.at)) | {"reasons": reasons}


async def running(overview: Overview, views: Views, wanted: Wanted) -> View:
    """The largest first."""
    first = _First[Running](wanted, lambda each: (-len(each.pods), each.key))
    async for batch in _matching(overview.placed, overview, views, wanted):
        first.add(batch)
    return await first.view(_runner)


def waiter(each: Waiter, views: Views, now: float) -> View:
    gang = views.gang(each.key) if each.kind == "Gang" else None
    return {
        "id": str(each.key),
        "key": repr((each.kind, *each.key)),
        "kind": each.kind,
        "queue": clipped(each.queue),
        "pods": each.pods,
        "quorum": views.status(gang).minimum if gang else None,
        "position": each.position,
        "length": each.length,
        "seconds": max(now - each.since, 0),
        "reason": each.reason,
        "message": clipped(each.cause.message) if each.cause else "It waits for its turn.",
    }


def _runner(each: Running) -> View:
    return {
        "id": str(each.key),
        "key": repr(each.key),
        "queue": clipped(each.queue),
        "pods": len(each.pods),
        "nodes": len({pod.node for pod in each.pods}),
        "gpus": gpus_in(total(pod.requests for pod in each.pods)),
    }


async def _matching(
    work: Iterable[Work], overview: Overview, views: Views, wanted: Wanted
) -> AsyncIterator[list[Work]]:
    queues, text = set(views.accounts.tree.subtree(wanted.queue)), wanted.text.lower()
    names = overview.names
    async for batch in Pace().batches(work):
        if wanted.queue:
            batch = [each for each in batch if each.queue in queues]
        if wanted.namespace:
            batch = [each for each in batch if each.key.namespace == wanted.namespace]
        if text:
            names.update({e.key: _names(views, e.key) for e in batch if e.key not in names})
            batch = [each for each in batch if text in names[each.key]]
        yield batch


def _names(views: Views, key: GangKey) -> str:
    """Those of a gang, its pods, and their owners up to the top, each as namespace/name."""
    gang = views.gang(key)
    pods = gang.members.all.values() if gang else ()
    names = {key.name, *(pod.name for pod in pods)}
    for pod in {pod.owner_uid: pod for pod in pods if pod.owners}.values():
        names.update(each.name for each in pod.owners)
        names.update(each.name for each in views.owners_of(pod))
    return "\n".join(f"{key.namespace}/{name}" for name in names).lower()


class _First(Generic[Work]):
    """The first few of many, and after them the chosen gang, wherever it stands."""

    def __init__(self, wanted: Wanted, order: Callable[[Work], Any]) -> None:
        self._limit = wanted.limit
        self._namespace, _, self._name = wanted.gang.partition("/")
        self._order: Callable[[Work], Any] = order
        self._matches = 0
        self._first: list[Work] = []
        self._chosen: list[Work] = []

    def add(self, batch: list[Work]) -> None:
        self._matches += len(batch)
        self._first += batch
        if self._name:
            self._chosen += [e for e in batch if e.key[:2] == (self._namespace, self._name)]
        if len(self._first) > 4 * MOST_ROWS:
            self._first = heapq.nsmallest(self._limit, self._first, self._order)

    async def view(self, describe: Callable[[Work], View]) -> View:
        shown = heapq.nsmallest(self._limit, self._first, self._order)
        shown += [each for each in self._chosen if each not in shown]
        rows = [describe(each) async for batch in Pace().batches(shown) for each in batch]
        more = len(rows) < min(self._matches, MOST_ROWS)
        return {"matches": self._matches, "rows": rows, "more": more}
