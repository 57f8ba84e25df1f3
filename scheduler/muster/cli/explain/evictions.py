"""Reads a namespace's recorded evictions, and puts them into words. All of it may be forged."""

import time
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from muster.cli.terminal import short_duration
from muster.kube.reading import EVERYWHERE, ForbiddenError, Reader
from muster.kube.tenant_status import read_section, read_sections
from muster.kube.wire.evictions import SECTION, EvictionRecord, newest_first, read_records
from muster.kube.wire.tenant_status import CONFIG_MAP
from muster.model.errors import InputError, counted, listed
from muster.model.evictions import in_words
from muster.model.wire import timestamp

_PODS_SHOWN = 8


class PodPlace(Struct, frozen=True):
    name: str
    node: str | None
    cards: tuple[str, ...]

    def __str__(self) -> str:
        cards = f", {'card' if len(self.cards) == 1 else 'cards'} {', '.join(self.cards)}"
        return f"{self.name} on {self.node or 'a node'}{cards if self.cards else ''}"


class PastEviction(Struct, frozen=True, rename="camel"):
    at: str
    seconds_ago: int
    grounds: str
    message: str
    by_queue: str | None
    by_gang: str | None
    trace_id: str | None
    queue: str
    gang: str | None
    partial: bool
    count: int
    lost_gpu_hours: float
    nodes: list[str]
    pods: list[PodPlace]

    @classmethod
    def of(cls, record: EvictionRecord, pod_name: str = "") -> "PastEviction":
        """A pod that is asked for comes first."""
        asked = record.pod(pod_name) if pod_name else None
        pods = dict.fromkeys(filter(None, (asked, *record.pods)))
        return cls(
            timestamp(record.at),
            max(round(time.time() - record.at), 0),
            record.grounds,
            in_words(record.grounds, record.by_queue, record.by_gang),
            record.by_queue or None,
            record.by_gang or None,
            record.trace_id or None,
            record.queue,
            record.gang or None,
            record.partial,
            record.count,
            round(record.lost_gpu_seconds / 3600, 2),
            sorted({*(each.node for each in record.pods), *record.others} - {""}),
            [PodPlace(each.name, each.node or None, each.cards) for each in pods],
        )

    def lines(self) -> Iterator[tuple[str, str, str]]:
        ago = short_duration(self.seconds_ago)
        yield "Evicted:", f"{ago} ago, at {self.at}. {self.message}", "bold red"
        what = counted(self.count, "pod") + (f" of the gang {self.gang}" if self.gang else "")
        what += f", after {self.lost_gpu_hours:g} GPU-hours" if self.lost_gpu_hours else ""
        yield "Lost:", f"{what}.{' Its other members ran on.' if self.partial else ''}", "bold"
        for number, pod in enumerate(shown := self.pods[:_PODS_SHOWN]):
            yield "" if number else "From:", str(pod), "bold"
        if (more := self.count - len(shown)) > 0:
            where = f". In all, they ran on {listed(self.nodes)}." if self.nodes else ""
            yield "", f"and {more} more{where}", "bold"


async def read_evictions(reader: Reader, namespace: str) -> list[EvictionRecord]:
    """Newest first. May raise `ForbiddenError`."""
    records, problems = list[EvictionRecord](), list[InputError]()
    for text in await read_section(reader, namespace, SECTION):
        try:
            records += read_records(text, time.time())
        except InputError as error:
            problems.append(error)
    if problems:
        reader.gaps.append(f"cannot read the evictions in {CONFIG_MAP}: {problems[0]}")
    return newest_first(records)


async def namespaces_that_lost(reader: Reader, name: str) -> set[str]:
    """Those in which something of this name was evicted, if the caller may know."""
    namespaces = set()
    with suppress(ForbiddenError):
        for namespace, texts in (await read_sections(reader, EVERYWHERE, SECTION)).items():
            for text in texts:
                with suppress(InputError):
                    if any(kinds_named(each, name) for each in read_records(text, time.time())):
                        namespaces.add(namespace)
    return namespaces


def kinds_named(record: EvictionRecord, name: str) -> list[str]:
    """The kinds of those of its victims that had this name."""
    kinds = [owner.kind for owner in record.owners if owner.name == name]
    return kinds + ["Gang"] * (record.gang == name) + ["Pod"] * bool(record.pod(name))
