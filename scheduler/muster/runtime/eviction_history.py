"""Keeps recent evictions for the status page, and stores each one where its tenant can read it."""

import heapq
from contextlib import suppress

from muster.kube.wire import evictions as wire
from muster.kube.wire.evictions import EvictionRecord
from muster.model.errors import InputError
from muster.model.evictions import Eviction
from muster.runtime import clock
from muster.runtime.tenant_status import Section, Stored, TenantStatusWriter

_MOST_RECENT = 1000
_MOST_UNWRITTEN_NAMESPACES = 5000  # Evictions can come faster than writes go out.
_MOST_RECALLED_PER_NAMESPACE = 50  # So that one tenant's forged records cannot fill the page.


class EvictionHistory:
    def __init__(self, writer: TenantStatusWriter) -> None:
        self._writer = writer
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
        unwritten = self._unwritten.get(namespace, {})
        record = self._recent.pop((namespace, new.id), None) or unwritten.get(new.id, new)
        record.add(eviction)
        self._recent[namespace, new.id] = unwritten[new.id] = record
        if len(self._recent) > _MOST_RECENT:
            del self._recent[next(iter(self._recent))]
        if len(unwritten) > wire.MOST_RECORDS:
            del unwritten[next(iter(unwritten))]
        if namespace in self._unwritten or len(self._unwritten) < _MOST_UNWRITTEN_NAMESPACES:
            self._unwritten[namespace] = unwritten
            self._writer.put(self._section, namespace)

    async def run(self) -> None:
        await self._writer.recall(self._section, self._recall)

    async def _recall(self, stored: Stored) -> None:
        found: list[tuple[str, EvictionRecord]] = []
        async for namespace, text in stored:
            with suppress(InputError):
                # Muster writes no more than that.
                records = wire.read_records(text[: wire.MOST_BYTES], clock.now())
                del records[_MOST_RECALLED_PER_NAMESPACE:]
                found += ((namespace, record.as_told_to(namespace)) for record in records)
            found = heapq.nlargest(_MOST_RECENT, found, key=lambda each: each[1].at)
        self._recalled = {(namespace, each.id): each for namespace, each in reversed(found)}

    def _text(self, namespace: str, stored: str | None) -> str:
        new = (each.as_told_to(namespace) for each in self._unwritten[namespace].values())
        return wire.write_records(new, stored, clock.now())

    def _forget(self, namespace: str) -> None:
        self._unwritten.pop(namespace, None)
