"""The watches that feed the actor. Those of custom kinds come and go with their definitions."""

from collections.abc import Awaitable, Callable, Sequence

import anyio
import msgspec
import structlog

from muster.kube import kinds
from muster.kube.client import Client, KubeError
from muster.kube.discovery import Served, api_path, served
from muster.kube.watch import Change, Removed, Watch
from muster.kube.wire.nesting import at_any_depth
from muster.kube.wire.queues import ShownQueue, read_shown_queue
from muster.model.errors import InputError
from muster.state.events import Event, ReportsLost

log = structlog.get_logger()

# One for each watch, and one for discovery.
CONNECTIONS = len(kinds.BUILT_IN) + 2 * len(kinds.CUSTOM)

_DISCOVERY_SECONDS = 3


class Feeds:
    def __init__(
        self, client: Client, submit: Callable[[Sequence[Event]], Awaitable[None]]
    ) -> None:
        self.served: dict[kinds.Kind, Served] = {}
        self.queues: dict[str, ShownQueue] = {}
        self._client = client
        self._submit = submit
        self._watches = {kind: self._watch(kind) for kind in kinds.BUILT_IN}
        self._custom_watches: dict[kinds.Kind, Watch] = {}  # While their kinds are served.
        self._first_lists = {kind: anyio.Event() for kind in kinds.CUSTOM}

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for watch in self._watches.values():
                tasks.start_soon(watch.run)
            for kind in kinds.CUSTOM:
                tasks.start_soon(self._follow_definition, kind)

    async def synced(self) -> None:
        """Return once everything that is served has been listed."""
        for event in (
            *(each.synced for each in self._watches.values()),
            *self._first_lists.values(),
        ):
            await event.wait()

    def silences(self) -> dict[str, float]:
        """For each watch, by kubectl's name for its kind, the seconds since it last had news."""
        return {
            f"{kind.plural}.{kind.api_version.rpartition('/')[0]}".rstrip("."): watch.silent_seconds
            for kind, watch in (self._watches | self._custom_watches).items()
        }

    async def catch_up(self) -> None:
        """A watch can lag, so make sure of every bind that the last leader made."""
        await self._watches[kinds.POD].resync()

    async def _follow_definition(self, kind: kinds.Kind) -> None:
        watching = anyio.Lock()
        async with anyio.create_task_group() as tasks:

            async def follow() -> None:
                async with watching, anyio.create_task_group() as listing:
                    watch = self._custom_watches[kind] = self._watch(kind)
                    listing.start_soon(watch.run)
                    await watch.synced.wait()
                    self._first_lists[kind].set()
                del self._custom_watches[kind]

            while True:
                await self._discover(kind)
                if kind in self.served and not watching.locked():
                    tasks.start_soon(follow)
                await anyio.sleep(_DISCOVERY_SECONDS)

    async def _discover(self, kind: kinds.Kind) -> None:
        try:
            answer = await served(self._client, kind.api_version, kind.plural)
        except (KubeError, msgspec.DecodeError) as error:
            log.warning("discovery failed", api=kind.api_version, error=str(error))
            return
        before = self.served.pop(kind, None)
        if answer is None:
            self._first_lists[kind].set()
        else:
            self.served[kind] = answer
        if answer != before:
            log.info("discovered", kind=kind.name, api=kind.api_version, served=answer is not None)
            await self._submit([ReportsLost()])

    def _watch(self, kind: kinds.Kind) -> Watch:
        async def deliver(changes: list[Change]) -> None:
            if kind is kinds.QUEUE:
                self._note_queues(changes)
            await self._submit([event for each in changes if (event := _translate(kind, each))])

        return Watch(self._client, f"{api_path(kind.api_version)}/{kind.plural}", deliver)

    def _note_queues(self, changes: list[Change]) -> None:
        for change in changes:
            if isinstance(change, Removed):
                self.queues.pop(change.name, None)
            else:
                shown = at_any_depth(read_shown_queue, change.raw)
                self.queues[shown.queue.key] = shown


def _translate(kind: kinds.Kind, change: Change) -> Event | None:
    if isinstance(change, Removed):
        return kind.removed(change.namespace, change.name, change.uid)
    try:
        return at_any_depth(kind.updated, change.raw)
    except (msgspec.MsgspecError, InputError) as error:
        metadata = at_any_depth(msgspec.json.decode, change.raw)["metadata"]
        where = {"namespace": metadata.get("namespace"), "name": metadata.get("name")}
        log.error("cannot read an object", kind=kind.name, **where, error=str(error))
        return None
