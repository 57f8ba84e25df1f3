"""Tells each namespace of its own waiting work: its place in the queue, and its expected start."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import anyio
import msgspec

from muster.kube.wire.pending import LATEST_TIME, SECTION, VERSION, PendingList, Waiting, front_of
from muster.model.catalog import Job
from muster.model.limits import NAME_LENGTH
from muster.model.queues import GPU_PARTS
from muster.model.resources import GPU, PODS, total
from muster.runtime import clock
from muster.runtime.actor import Actor
from muster.runtime.forecaster import Forecast, Forecaster
from muster.runtime.lane import Lane
from muster.runtime.pace import Pace
from muster.runtime.tenant_status import Section, Stored, TenantStatusWriter
from muster.state.views import Views, Waiter

_PERIOD_SECONDS = 1.0
_TERM_POLL_SECONDS = 0.25
_REPEAT_SECONDS = 300.0
_SHARE_OF_TIME = 0.01
_BYTES_PER_SECOND = 50_000  # Of all lists together, since the API server stores each version.
_LONGEST_DELAY_SECONDS = 30.0  # While pods are being placed, the lists would be outdated at once.


class PendingLists:
    def __init__(
        self, actor: Actor, writer: TenantStatusWriter, binds: Lane, forecast: Forecast
    ) -> None:
        self._actor = actor
        self._state = actor.state
        self._writer = writer
        self._binds = binds
        self._section = Section(SECTION, self._text)
        self._new_forecaster = partial(Forecaster, actor.state, forecast, self._is_busy)
        self._forecaster = self._new_forecaster()
        self._lists: dict[str, PendingList] = {}
        self._inherited: set[str] = set()  # The namespaces in which an earlier term left a list.
        self._listed: object = None  # All that the lists were made from.

    async def run(self) -> None:
        """A term's end cancels its work. Its last writes may be lost, so the next repeats all."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._writer.recall, self._section, self._inherit)
            while True:
                term = self._state.terms
                async with anyio.create_task_group() as in_term:
                    if self._state.leading:
                        for work in (self._list, self._forecast, self._repeat):
                            in_term.start_soon(work)
                    while self._state.terms == term:  # noqa: ASYNC110
                        await anyio.sleep(_TERM_POLL_SECONDS)
                    in_term.cancel_scope.cancel()
                self._inherited.update(self._lists)
                self._lists, self._listed = {}, None
                self._forecaster = self._new_forecaster()  # It need not rest from the last one.

    async def _list(self) -> None:
        while True:
            await self._pause()
            if self._listed != (self._state.revision, self._forecaster.starts):
                await anyio.sleep(await self._update())

    async def _forecast(self) -> None:
        while True:
            await self._pause()
            if not self._lists:
                self._forecaster.clear()
            elif self._forecaster.is_due():
                await self._forecaster.update()

    async def _repeat(self) -> None:
        """A write may have been refused, and a tenant may have changed or deleted its list."""
        while True:
            await anyio.sleep(_REPEAT_SECONDS)
            for namespace in filter(lambda each: each in self._lists, list(self._lists)):
                self._writer.put(self._section, namespace)
                await anyio.sleep(_PERIOD_SECONDS)

    async def _inherit(self, stored: Stored) -> None:
        self._inherited = {namespace async for namespace, _ in stored}
        self._listed = None

    def _is_busy(self) -> bool:
        return self._binds.busy or self._state.has_work

    async def _pause(self) -> None:
        until = time.monotonic() + _LONGEST_DELAY_SECONDS
        await anyio.sleep(_PERIOD_SECONDS)
        while self._is_busy() and time.monotonic() < until:  # noqa: ASYNC110
            await anyio.sleep(_PERIOD_SECONDS)

    async def _update(self) -> float:
        """Returns how long a pause makes up for the CPU time and the writes."""
        await self._actor.wait_until_free()  # A gang that is being tried is out of its queue.
        views, starts, pace = self._state.views, self._forecaster.starts, Pace()
        self._listed = self._state.revision, starts
        at = self._forecaster.at if starts else clock.now()
        found: dict[str, list[Waiting]] = defaultdict(list)
        for waiter in views.in_order():
            if entry := describe(views, waiter, starts):
                found[waiter.key.namespace].append(entry)
            await pace.give_way()
        names, old, written = tuple(sorted(views.scheduler_names)), self._lists, 0
        self._lists = {namespace: old[namespace] for namespace in old.keys() & found}
        for namespace in (old.keys() | self._inherited) - found.keys():
            self._writer.put(self._section, namespace)
        self._inherited = set()
        for namespace, waiting in found.items():
            new = PendingList(VERSION, int(at), names, len(waiting), front_of(waiting))
            was = old.get(namespace)
            if not (was and (was.total, was.waiting) == (new.total, new.waiting)):
                self._lists[namespace] = new
                self._writer.put(self._section, namespace)
                written += len(msgspec.json.encode(new))
            await pace.give_way()
        return max(pace.spent_seconds / _SHARE_OF_TIME, written / _BYTES_PER_SECOND)

    def _text(self, namespace: str, _: str | None) -> str | None:
        own = self._lists.get(namespace)
        return msgspec.json.encode(own).decode() if own else None


def describe(views: Views, waiter: Waiter, starts: Mapping[str, float]) -> Waiting | None:
    """None if it has stopped waiting since it was listed."""
    kind, name = waiter.kind, waiter.key.name
    if waiter.pods:
        gang = views.gang(waiter.key)
        if not (gang and (pods := list(gang.members.pending.values()))):
            return None
        uids, cost = [pod.uid for pod in pods], views.least_cost(pods)
    elif suspended := views.suspended.get(waiter.key):
        source, unit = suspended.source, suspended.workload.unit
        uids, cost = [source.uid], total([unit.resources, unit.spot_resources])
        if isinstance(source, Job):
            kind, name = source.kind.name, source.name
    else:
        return None
    start = min((starts[uid] for uid in uids if uid in starts), default=None)
    return Waiting(
        kind,
        name[: NAME_LENGTH.most],
        uids[0],
        waiter.queue[: NAME_LENGTH.most],
        str(waiter.reason),
        max(int(waiter.since), 0),
        waiter.pods or cost.get(PODS, 0),
        round(cost.get(GPU, 0) / GPU_PARTS, 3),
        waiter.position,
        waiter.length,
        math.ceil(start) if start and start < LATEST_TIME else None,
    )
