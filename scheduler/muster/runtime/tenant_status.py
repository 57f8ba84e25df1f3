"""Writes each namespace's ConfigMap `muster-status`, at a bounded rate and behind the binds.

A section says only that a namespace is out of date, and is asked for its text when the write is
due, so changes coalesce. A namespace that refuses the write loses that write, and no more.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import TypeAlias

import anyio
import msgspec
import structlog

from muster.kube import config_maps
from muster.kube.client import ApiError, Client, KubeError
from muster.kube.wire.tenant_status import CONFIG_MAP, LIST_PARAMS, LIST_PATH, Page, key_of
from muster.runtime.lane import Lane
from muster.runtime.wakeup import Wakeup

log = structlog.get_logger()

CONNECTIONS = 4

_REST_SECONDS = 2.0  # Between two writes of one section in one namespace.
_GAP_SECONDS = 0.1  # Between any two writes.
_GAP_SECONDS_WHILE_BINDING = 1.0
_TIMEOUT_SECONDS = 5
_POLL_SECONDS = 0.5
_RETRY_SECONDS = 10

Stored: TypeAlias = AsyncIterator[tuple[str, str]]  # Each namespace, with its text of one section.


@dataclass(frozen=True, eq=False)
class Section:
    name: str
    # From the namespace and the stored text, the text to store. None removes the key.
    text: Callable[[str, str | None], str | None]
    # Whether it adds to what is stored. Only then is that read first, and a stop flushes it.
    merges: bool = False
    # Told of a namespace once nothing is left to write there, or the write is given up.
    done: Callable[[str], object] = lambda _: None


class TenantStatusWriter:
    def __init__(self, client: Client, lease: str, binds: Lane, leads: Callable[[], bool]) -> None:
        self._client = client
        self._lease = lease
        self._binds = binds
        self._leads = leads
        self._due: dict[Section, dict[str, None]] = {}  # Sections take turns, as do namespaces.
        self._resting: dict[tuple[Section, str], bool] = {}  # Whether it is out of date again.
        self._wakeup = Wakeup()
        self._stopping: anyio.Event | None = None  # It must be made on the loop that waits for it.
        self._warned: set[int | None] = set()

    def put(self, section: Section, namespace: str) -> None:
        """The section's text for this namespace has changed."""
        if (section, namespace) in self._resting:
            self._resting[section, namespace] = True
        else:
            self._due.setdefault(section, {})[namespace] = None
            self._wakeup.set()

    async def run(self) -> None:
        self._stopping = stopping = anyio.Event()
        async with anyio.create_task_group() as tasks:
            while True:
                while not self._due:
                    await self._wakeup.wait()
                section = next(iter(self._due))
                namespaces = self._due.pop(section)
                del namespaces[namespace := next(iter(namespaces))]
                if namespaces:
                    self._due[section] = namespaces
                # While it reloads its config, a replica has the Lease but no state to report from.
                knows = section.merges or (self._leads() and not stopping.is_set())
                if not (knows and self._client.may_write()):
                    section.done(namespace)
                    continue
                self._resting[section, namespace] = False
                tasks.start_soon(self._update, section, namespace, stopping)
                gap = _GAP_SECONDS_WHILE_BINDING if self._binds.busy else _GAP_SECONDS
                with anyio.move_on_after(gap):
                    await stopping.wait()

    async def recall(self, section: Section, take: Callable[[Stored], Awaitable[None]]) -> None:
        """At the start of each term, hand over what earlier leaders have stored."""
        recalled = False
        while True:
            await anyio.sleep(_POLL_SECONDS)
            try:
                if self._leads() and not recalled:
                    await take(self._stored(key_of(section.name, self._lease)))
            except (KubeError, msgspec.DecodeError) as error:
                log.debug(f"cannot list {CONFIG_MAP}", error=str(error))
                if not (isinstance(error, ApiError) and error.lasting):
                    await anyio.sleep(_RETRY_SECONDS)
                    continue
            recalled = self._leads()

    async def _stored(self, key: str) -> Stored:
        params = dict(LIST_PARAMS)
        while params.get("continue") != "":
            body = await self._client.request("GET", LIST_PATH, params=params)
            page = msgspec.json.decode(body, type=Page)
            for each in page.items or ():
                if key in each.data:
                    yield each.metadata.namespace, each.data[key]
                    await anyio.lowlevel.checkpoint()
            params["continue"] = page.metadata.token

    async def flush(self) -> None:
        """Write at once what a next leader could not work out again."""
        if self._stopping:
            self._stopping.set()
        while self._due or self._resting:  # noqa: ASYNC110
            await anyio.sleep(0.02)

    async def _update(self, section: Section, namespace: str, stopping: anyio.Event) -> None:
        key = section, namespace
        try:
            await self._write(section, namespace)
        except KubeError as error:
            self._resting[key] |= not (stopping.is_set() or error.lasting)
            # Any tenant can cause this as often as it likes, and an old chart does everywhere.
            write = log.debug if error.status in self._warned else log.warning
            write(f"cannot write {CONFIG_MAP}", namespace=namespace, error=str(error))
            self._warned.add(error.status)
        except Exception:
            log.exception(f"cannot write {CONFIG_MAP}", namespace=namespace)
        if not self._resting[key]:
            section.done(namespace)
        with anyio.move_on_after(_REST_SECONDS):
            await stopping.wait()
        if self._resting.pop(key):
            self.put(section, namespace)

    async def _write(self, section: Section, namespace: str) -> None:
        key = key_of(section.name, self._lease)
        found = (
            await config_maps.read(self._client, namespace, CONFIG_MAP) if section.merges else None
        )
        stored = found.data.get(key) if found else None
        text = section.text(namespace, stored)
        if not (section.merges and text == stored):
            await config_maps.write_key(
                self._client, namespace, CONFIG_MAP, key, text, timeout_seconds=_TIMEOUT_SECONDS
            )
