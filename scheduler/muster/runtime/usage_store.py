"""Keeps past use over a restart: each tenant's average for fair shares, and the GPU time.

Each has a ConfigMap of its own, so that a release that knows only the first can be rolled back to.
"""

import anyio
from anyio.to_thread import run_sync

from muster.kube.client import Client
from muster.kube.wire import gpu_hours, usage
from muster.model.durations import doubled
from muster.model.usage import HOUR, NO_HISTORY
from muster.runtime import clock
from muster.runtime.actor import Actor
from muster.runtime.stored import StoredDocument
from muster.state.events import HistoryLoaded, UsageCompacted, UsageLoaded

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5, 60
_BYTES_PER_SECOND = 1000  # Between those two, this bounds what etcd is sent.


class UsageStore:
    def __init__(self, actor: Actor, client: Client, namespace: str, lease_name: str) -> None:
        self._documents = (
            _FairShares(actor, client, namespace, usage.config_map_of(lease_name)),
            _GpuHours(actor, client, namespace, gpu_hours.config_map_of(lease_name)),
        )

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for each in self._documents:
                tasks.start_soon(each.run)

    async def load(self) -> None:
        """Call this just before a term begins. What cannot be read then is taken in by a save."""
        async with anyio.create_task_group() as tasks:
            for each in self._documents:
                tasks.start_soon(each.load)

    async def save(self) -> None:
        async with anyio.create_task_group() as tasks:
            for each in self._documents:
                tasks.start_soon(each.save)


class _FairShares(StoredDocument):
    key, title, leaves_newer_alone = usage.KEY, "the usage history", False
    _was_full = False

    async def run(self) -> None:
        while True:
            half_life = self._actor.state.framework.coordinator.config.half_life_seconds
            await anyio.sleep(min(max(half_life / 10, 1), _LONGEST_PAUSE_SECONDS))
            await self.save()

    async def _take_in(self, text: str | None) -> None:
        if text is not None:
            await self._actor.apply(HistoryLoaded(*usage.read_history(text)))

    async def _dump(self) -> str | None:
        views = self._actor.state.views
        if not ((history := views.usage_history()) or self._unreadable):
            return None
        text, dropped = usage.write_history(history, views.accounts.now, views.accounts.capacity)
        if dropped and not self._was_full:
            self._log.warning("the usage history is full", tenants_left_out=dropped)
        self._was_full = bool(dropped)
        return text


class _GpuHours(StoredDocument):
    """Thousands of rows take long to fold, encode or decode, so a thread does that."""

    key, title, leaves_newer_alone = gpu_hours.KEY, "the GPU-hours", True

    async def run(self) -> None:
        failures, saved_at = 0, 0.0
        while True:
            least = max(len(self._known or "") / _BYTES_PER_SECOND, _SHORTEST_PAUSE_SECONDS)
            await anyio.sleep(doubled(least, failures, _LONGEST_PAUSE_SECONDS))
            await self._compact()
            state, now = self._actor.state, clock.now()
            meter = state.views.meter
            if not state.leading:
                failures = 0
            elif not meter.recalled or now > saved_at + HOUR or meter.is_active_since(saved_at):
                failures, saved_at = (0, now) if await self.save() else (failures + 1, 0)

    async def _compact(self) -> None:
        if self._actor.state.leading:
            await self._actor.apply()  # A bucket may be due to close.
        if old := self._actor.state.views.meter.uncompacted:
            await self._actor.apply(UsageCompacted(old, await run_sync(old.compact)))

    def _is_news(self, text: str | None) -> bool:
        return super()._is_news(text) or not self._actor.state.views.meter.recalled

    async def _take_in(self, text: str | None) -> None:
        history = None if text is None else await run_sync(gpu_hours.read_gpu_hours, text)
        await self._actor.apply(UsageLoaded(history or NO_HISTORY))

    async def _dump(self) -> str | None:
        meter = self._actor.state.views.meter
        history = meter.history(clock.now())
        is_wanted = meter.recalled and (history.buckets or self._unreadable)
        return await run_sync(gpu_hours.write_gpu_hours, history) if is_wanted else None
