"""Keeps recent evictions for the status page, and stores each one where its tenant can read it."""

import heapq
from collections.abc import Callable
from contextlib import suppress

import anyio
import msgspec
import structlog

from muster.kube.client import ApiError, Client, KubeError
from muster.kube.wire import evictions as wire
from muster.kube.wire.evictions import EvictionRecord
from muster.kube.wire.tenant_status import CONFIG_MAP, TenantStatus, key_of
from muster.model.errors import InputError
from muster.model.evictions import Eviction
from muster.model.wire import Wire
from muster.runtime import clock
from muster.runtime.tenant_status import Section, TenantStatusWriter

log = structlog.get_logger()

_MOST_RECENT = 1000
_MOST_RECALLED_PER_NAMESPACE = 50  # So that one tenant's forged records cannot fill the page.
_PAGE_SIZE = 16  # A tenant can fill its ConfigMap with a megabyte.
_POLL_SECONDS = 0.5
_RETRY_SECONDS = 10


class _ListMetadata(Wire, frozen=True):
    token: str = msgspec.field(default="", name="continue")


class _Page(Wire, frozen=True):
    metadata: _ListMetadata
    items: list[TenantStatus] | None = None


class EvictionHistory:
    def __init__(
        self, writer: TenantStatusWriter, client: Client, lease: str, leads: Callable[[], bool]
    ) -> None:
        self._writer = writer
        self._client = client
        self._key = key_of(wire.SECTION, lease)
        self._leads = leads
        self._recent: dict[tuple[str, str], EvictionRecord] = {}  # By namespace and id.
        self._recalled: dict[tuple[str, str], EvictionRecord] = {}
        self._unwritten: dict[str, dict[str, EvictionRecord]] = {}
        self._section = Section(wire.SECTION, self._text, merges=True, done=self._forget)

    def recent(self) -> list[tuple[str, EvictionRecord, bool]]:
        """The newest evictions first, each with its namespace and whether this process saw it.

        One that it did not see is its tenant's copy. That names no gang of another namespace, and
        may be forged, so must be shown as no more than text.
        """
        records = reversed((self._recalled | self._recent).items())
        newest = heapq.nlargest(_MOST_RECENT, records, key=lambda each: each[1].at)
        return [(key[0], record, key in self._recent) for key, record in newest]

    def add(self, eviction: Eviction) -> None:
        namespace, new = eviction.gang.namespace, EvictionRecord.of(eviction)
        unwritten = self._unwritten.setdefault(namespace, {})
        record = self._recent.pop((namespace, new.id), None) or unwritten.get(new.id, new)
        record.add(eviction)
        self._recent[namespace, new.id] = unwritten[new.id] = record
        if len(self._recent) > _MOST_RECENT:
            del self._recent[next(iter(self._recent))]
        if len(unwritten) > wire.MOST_RECORDS:
            del unwritten[next(iter(unwritten))]
        self._writer.put(self._section, namespace)

    async def run(self) -> None:
        """At the start of each term, read what earlier leaders have stored."""
        recalled = False
        while True:
            await anyio.sleep(_POLL_SECONDS)
            try:
                if self._leads() and not recalled:
                    await self._recall()
            except (KubeError, msgspec.DecodeError) as error:
                log.debug(f"cannot list {CONFIG_MAP}", error=str(error))
                if not (isinstance(error, ApiError) and error.lasting):
                    await anyio.sleep(_RETRY_SECONDS)
                    continue
            recalled = self._leads()

    async def _recall(self) -> None:
        params = {"fieldSelector": f"metadata.name={CONFIG_MAP}", "limit": str(_PAGE_SIZE)}
        found: list[tuple[str, EvictionRecord]] = []
        while params.get("continue") != "":
            body = await self._client.request("GET", "/api/v1/configmaps", params=params)
            page = msgspec.json.decode(body, type=_Page)
            for each in page.items or ():
                namespace = each.metadata.namespace
                text = each.data.get(self._key, "")[: wire.MOST_BYTES]  # Muster writes no more.
                with suppress(InputError):
                    records = wire.read_records(text, clock.now())[:_MOST_RECALLED_PER_NAMESPACE]
                    found += ((namespace, record.as_told_to(namespace)) for record in records)
                await anyio.lowlevel.checkpoint()
            found = heapq.nlargest(_MOST_RECENT, found, key=lambda each: each[1].at)
            params["continue"] = page.metadata.token
        self._recalled = {(namespace, each.id): each for namespace, each in reversed(found)}

    def _text(self, namespace: str, stored: str | None) -> str:
        new = (each.as_told_to(namespace) for each in self._unwritten[namespace].values())
        return wire.write_records(new, stored, clock.now())

    def _forget(self, namespace: str) -> None:
        self._unwritten.pop(namespace, None)
