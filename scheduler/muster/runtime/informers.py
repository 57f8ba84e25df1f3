"""The informers: one watch for each kind, whose changes go to the actor as events.

Only discovery may say that a kind is gone, and only a custom one.
"""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import anyio
import msgspec
import structlog
from anyio.abc import TaskGroup

from muster.kube import kinds
from muster.kube.client import Client, KubeError
from muster.kube.discovery import Served, api_path, first_served
from muster.kube.watch import Change, Removed, Watch
from muster.kube.wire.nesting import at_any_depth
from muster.kube.wire.queues import ShownQueue, read_shown_queue
from muster.model.errors import InputError
from muster.state.events import Event, ReportsLost

log = structlog.get_logger()

_DISCOVERY_SECONDS = 3
_STALE_DISCOVERY_SECONDS = 8
_STALE_WATCH_SECONDS = 60  # A healthy watch has news within this, even if nothing changes.


class Informers:
    def __init__(
        self, client: Client, submit: Callable[[Sequence[Event]], Awaitable[None]]
    ) -> None:
        self.served: dict[kinds.Kind, Served] = {}
        self.queues: dict[str, ShownQueue] = {}
        self._client = client
        self._submit = submit
        self._watches: dict[kinds.Kind, Watch] = {}
        self._discovered: dict[kinds.Kind, anyio.Event] = {}
        self._synced = anyio.Event()
        self._answered_at = time.monotonic()  # When discovery last had an answer.
        self._least_pod_version = ""

    @property
    def pod_version(self) -> str:
        """No change of a pod that has been submitted is newer. It is empty during a list."""
        return self._watches[kinds.POD].changed_version

    def start_from(self, pod_version: str) -> None:
        """Let the next run's list of pods be as old as this, so that it need not come from etcd."""
        self._least_pod_version = pod_version

    async def run(self, watched: Sequence[kinds.Kind]) -> None:
        """Each run begins with new lists, and leaves nothing behind when it is cancelled."""
        # A custom kind has a watch only while it is served.
        self._watches = {kind: self._watch(kind) for kind in watched if not kind.custom}
        self._least_pod_version = ""
        self._discovered = {kind: anyio.Event() for kind in watched if kind.custom}
        try:
            async with anyio.create_task_group() as tasks:
                for kind, watch in self._watches.items():
                    tasks.start_soon(self._follow_pods if kind is kinds.POD else watch.run)
                for kind in self._discovered:
                    tasks.start_soon(self._follow_definition, kind, tasks)
                for discovered in self._discovered.values():
                    await discovered.wait()
                for watch in list(self._watches.values()):
                    await watch.synced.wait()
                self._synced.set()
        finally:
            self.served.clear()
            self.queues.clear()
            if self._synced.is_set():
                self._synced = anyio.Event()

    async def _follow_pods(self) -> None:
        """A pod that is listed before its owners must be read again for each of them."""
        if owners := [kind for kind in self._discovered if kind.owns_pods]:
            for kind in owners:
                await self._discovered[kind].wait()
            for kind, watch in list(self._watches.items()):
                if kind.owns_pods or kind.name == "Job":
                    await watch.synced.wait()
        await self._watches[kinds.POD].run()

    async def synced(self) -> None:
        """Return once everything that is served has been listed."""
        await self._synced.wait()

    def silences(self) -> dict[str, float]:
        """For each watch, by kubectl's name for its kind, the seconds since it last had news."""
        return {str(kind): watch.silent_seconds for kind, watch in self._watches.items()}

    def stale_seconds(self) -> float:
        """How long the API server has been silent, or 0 if that is no longer than usual."""
        if (unanswered := time.monotonic() - self._answered_at) > _STALE_DISCOVERY_SECONDS:
            return unanswered
        watches = filter(None, map(self._watches.get, (kinds.POD, kinds.NODE)))
        silent = max((each.silent_seconds for each in watches), default=0)
        return silent if silent > _STALE_WATCH_SECONDS else 0

    async def catch_up(self, pod_version: str) -> None:
        """A watch can lag, so make sure of every bind up to this version, or with "", up to now.

        What pre-bind steps wrote is listed again: only its claim says which devices a pod has.
        """
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watches[kinds.POD].catch_up, pod_version)
            for kind, watch in self._watches.items():
                if kind.written_by_steps:
                    tasks.start_soon(watch.resync)

    async def _follow_definition(self, kind: kinds.Kind, tasks: TaskGroup) -> None:
        discovered = self._discovered[kind]
        while True:
            known = self.served[kind].api_version if kind in self.served else ""
            before = known if discovered.is_set() else None
            try:
                answer = await first_served(
                    self._client, kind.api_versions, kind.plural, before=before
                )
            except (KubeError, msgspec.DecodeError) as error:
                log.warning("discovery failed", api=kind.api_version, error=str(error))
            else:
                self._answered_at = time.monotonic()
                await self._note_definition(kind, answer, tasks)
                if not (answer or discovered.is_set()):
                    await self._note_access(kind, None)
                discovered.set()
            await anyio.sleep(_DISCOVERY_SECONDS)

    async def _note_definition(
        self, kind: kinds.Kind, answer: Served | None, tasks: TaskGroup
    ) -> None:
        if answer == (old := self.served.get(kind)):
            return
        if old and (answer is None or answer.api_version != old.api_version):
            del self.served[kind]
            await self._watches.pop(kind).withdraw()
            await self._note_access(kind, None)
        if answer:
            self.served[kind] = answer
            if kind not in self._watches:
                self._watches[kind] = self._watch(kind)
                tasks.start_soon(self._watches[kind].run)
        log.info("discovered", kind=kind.name, api=kind.api_version, served=answer is not None)
        await self._submit([ReportsLost()])

    def _watch(self, kind: kinds.Kind) -> Watch:
        async def deliver(changes: list[Change]) -> None:
            if kind is kinds.QUEUE:
                self._note_queues(changes)
            await self._submit([event for each in changes if (event := _translate(kind, each))])

        version = self.served[kind].api_version if kind.custom else kind.api_version
        path = f"{api_path(version)}/{kind.plural}"
        access = partial(self._note_access, kind)
        return Watch(
            self._client,
            path,
            deliver,
            optional=kind.optional,
            note_access=access,
            dispensable=kind.owns_pods,
            not_older_than=self._least_pod_version if kind is kinds.POD else "",
        )

    async def _note_access(self, kind: kinds.Kind, allowed: bool | None) -> None:
        if kind.optional:
            await self._submit([kind.access(allowed)])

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
