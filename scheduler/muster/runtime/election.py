"""Holds the Lease, off the main loop, and tells the actor when this replica leads.

A replica that loses the Lease becomes a standby again. One whose main loop is stuck gives it up.
"""

import anyio
import structlog

from muster.kube.lease import Lease
from muster.runtime.actor import Actor
from muster.runtime.informers import Informers
from muster.runtime.loops import MainLoop
from muster.runtime.publisher import Publisher
from muster.runtime.usage_store import UsageStore
from muster.state.events import LeadershipGained, LeadershipLost

log = structlog.get_logger()

_POLL_SECONDS = 1.0
_ECHO_SECONDS, _ECHO_POLL_SECONDS = 0.25, 0.025


class Election:
    def __init__(
        self,
        lease: Lease | None,
        identity: str,
        main: MainLoop,
        actor: Actor,
        informers: Informers,
        usage: UsageStore,
        publisher: Publisher,
    ) -> None:
        """With no Lease, this replica always leads."""
        self._lease = lease
        self._identity = identity
        self._main = main
        self._actor = actor
        self._informers = informers
        self._usage = usage
        self._publisher = publisher
        self._listed = self._ready = False
        self._changing = anyio.Lock()  # Held while a term, or a new config, is being taken up.
        self._reloaded = anyio.Event()
        self._epoch_after_lists: int | None = None  # No other term lies between them and this one.

    @property
    def leader(self) -> str | None:
        """The other replica that held the Lease at the last look. Never this one."""
        holder = self._lease.holder if self._lease else None
        return None if holder == self._identity else holder

    @property
    def ready(self) -> bool:
        """The lists are in, and this replica leads or knows who does."""
        follows = self._listed and self.leader is not None
        self._ready = self._ready or follows or self._actor.state.leading
        return self._ready

    def may_write(self) -> bool:
        return self._lease is None or self._lease.held

    async def look(self) -> None:
        """Call this before the informers begin to list."""
        epoch = await self._lease.next_epoch_if_vacant() if self._lease else 0
        self._epoch_after_lists = epoch
        if epoch is not None:
            self._informers.start_from(self._handed_over_to(epoch))

    async def hand_over(self) -> None:
        """Call this after the last write. It spares the next leader a list of all pods."""
        if self._lease and self._lease.held:
            epoch = self._lease.epoch
            if await self._main.call(self._has_seen_own_writes) and self._informers.pod_version:
                self._lease.hand_over(epoch, self._informers.pod_version)

    async def _has_seen_own_writes(self) -> bool:
        """Gives the watch a moment to show the last of them."""
        with anyio.move_on_after(_ECHO_SECONDS):
            while True:
                await self._actor.apply()
                if self._actor.state.has_seen_own_writes:
                    return True
                await anyio.sleep(_ECHO_POLL_SECONDS)
        return False

    def _handed_over_to(self, epoch: int) -> str:
        return self._lease.handed_over_to(epoch) if self._lease else ""

    async def pause(self) -> None:
        """Begin no term until `resume`. The Lease is still renewed, or tried for."""
        await self._changing.acquire()

    def resume(self) -> None:
        """Call this before the informers list again. A holder of the Lease then leads again."""
        if self._lease:
            self._epoch_after_lists = self._lease.epoch if self._lease.held else None
        self._reloaded.set()
        self._reloaded = anyio.Event()
        self._changing.release()

    async def run(self) -> None:
        await self._informers.synced()
        self._listed = True
        if self._lease is None:
            await self._take_over(0)
            return
        try:
            while True:
                await self._serve_term(self._lease)
                # No new term starts until the actor has dropped the writes of the last one.
                await self._main.call(self._actor.apply, LeadershipLost())
        finally:
            await self._lease.release()

    async def _serve_term(self, lease: Lease) -> None:
        async with anyio.create_task_group() as term:
            term.start_soon(self._cancel_if_stuck, term.cancel_scope)
            await lease.acquire()
            term.start_soon(self._take_over, lease.epoch)
            await lease.keep()
            log.warning("lost the Lease")
            term.cancel_scope.cancel()
            return
        await lease.release()

    async def _cancel_if_stuck(self, term: anyio.CancelScope) -> None:
        while not self._main.stuck:  # noqa: ASYNC110
            await anyio.sleep(_POLL_SECONDS)
        log.error("the main loop is stuck; leaving the election")
        term.cancel()

    async def _take_over(self, epoch: int) -> None:
        """Lead, and do so again after each change of the config."""
        while True:
            reloaded = self._reloaded
            await self._informers.synced()
            async with self._changing:
                if not reloaded.is_set():
                    if epoch != self._epoch_after_lists:
                        await self._informers.catch_up(self._handed_over_to(epoch))
                    await self._main.call(self._lead, epoch)
                    self._ready = True
            await reloaded.wait()

    async def _lead(self, epoch: int) -> None:
        await self._publisher.begin_term()
        await self._usage.load()
        await self._actor.apply(LeadershipGained(epoch))
        log.info("leading", identity=self._identity, epoch=epoch)
