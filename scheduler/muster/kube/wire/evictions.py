"""The section `evictions` of `muster-status`. Later releases must read version 1.

A tenant may have written any of it, so every number is bounded, and every string is only text.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta, Struct, structs

from muster.model.errors import InputError
from muster.model.evictions import Eviction
from muster.model.gangs import Dialect
from muster.model.placements import fingerprint
from muster.model.pods import Owner
from muster.model.wire import Versioned, read_versioned

SECTION = "evictions"
VERSION = 1

MOST_RECORDS = 500
KEPT_SECONDS = 30 * 24 * 3600
MOST_BYTES = 256 * 2**10
_MOST_PER_WORKLOAD = 50
_PREFERRED_PER_WORKLOAD = 3  # So that one gang that goes again and again displaces no other.
_MOST_NAMED_PODS = 32
_MOST_OWNERS = 64
_MOST_CARDS = 16
_PRINT_LENGTH = 8

_Name: TypeAlias = Annotated[str, Meta(max_length=1024)]
_Amount: TypeAlias = Annotated[int, Meta(ge=0, le=2**37)]


class EvictedPod(Struct, frozen=True, omit_defaults=True, gc=False):
    name: _Name
    node: _Name
    cards: Annotated[tuple[_Name, ...], Meta(max_length=_MOST_CARDS)] = ()


class EvictionRecord(Struct, rename="camel", omit_defaults=True):
    """The pods that one gang, or one controller of plain pods, lost to one decision."""

    id: _Name
    at: _Amount  # In Unix seconds.
    grounds: _Name  # A `Grounds`. Later releases may add some.
    queue: _Name
    gang: _Name = ""  # Empty for plain pods.
    run: _Name = ""
    owners: Annotated[tuple[Owner, ...], Meta(max_length=_MOST_OWNERS)] = ()
    partial: bool = False  # Other members of the gang ran on.
    by_queue: _Name = ""
    by_gang: _Name = ""  # As "namespace/name". With `trace_id`, only for its own namespace to see.
    trace_id: _Name = ""
    count: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    lost_gpu_seconds: _Amount = 0
    pods: Annotated[list[EvictedPod], Meta(max_length=_MOST_NAMED_PODS)] = []
    others: dict[_Name, str] = {}  # By node, the fingerprints of the further pods' names, joined.

    @classmethod
    def of(cls, eviction: Eviction) -> "EvictionRecord":
        """With no pod yet."""
        cause, gang, owners = eviction.cause, eviction.gang, eviction.owners
        plain = gang.dialect is Dialect.NONE
        workload = (owners[0].uid if owners else "") or eviction.uid if plain else gang
        return cls(
            fingerprint(f"{workload} {cause.at} {cause.trace_id} {cause.grounds}"),
            int(cause.at),
            cause.grounds.value,
            eviction.queue,
            "" if plain else gang.name,
            eviction.run[:1024],
            partial=eviction.partial,
            by_queue=cause.by_queue,
            by_gang=str(cause.by or ""),
            trace_id=cause.trace_id,
        )

    def add(self, eviction: Eviction) -> None:
        self.count += 1
        self.lost_gpu_seconds += round(sum(eviction.lost_gpu_seconds.values()))
        if len(self.owners) < _MOST_OWNERS:
            sound = (
                each for each in eviction.owners if len(each.kind + each.name + each.uid) < 512
            )
            self.owners = tuple(dict.fromkeys((*self.owners, *sound)))[:_MOST_OWNERS]
        if len(self.pods) < _MOST_NAMED_PODS:
            self.pods.append(EvictedPod(eviction.pod, eviction.node, eviction.cards[:_MOST_CARDS]))
        else:
            self.others[eviction.node] = self.others.get(eviction.node, "") + _print(eviction.pod)

    def pod(self, name: str) -> EvictedPod | None:
        if named := next((each for each in self.pods if each.name == name), None):
            return named
        wanted = _print(name)
        for node, prints in self.others.items():
            starts = range(0, len(prints), _PRINT_LENGTH) if wanted in prints else ()
            if any(prints.startswith(wanted, at) for at in starts):
                return EvictedPod(name, node)
        return None

    @property
    def name(self) -> str:
        """That of the gang, or else of the pods' controller or the one pod."""
        names = [each.name for each in self.owners] + [each.name for each in self.pods[:1]]
        return self.gang or next(iter(names), "")

    def as_told_to(self, namespace: str) -> "EvictionRecord":
        """A tenant learns no more of another than its queue's name."""
        own = self.by_gang.startswith(f"{namespace}/")
        return self if own else structs.replace(self, by_gang="", trace_id="")


class _Document(Versioned, frozen=True):
    evictions: Annotated[list[msgspec.Raw], Meta(max_length=MOST_RECORDS)]


_DECODER = msgspec.json.Decoder(EvictionRecord)


def read_records(text: str, now: float) -> list[EvictionRecord]:
    """Those that are whole and have not expired, newest first."""
    records = []
    for raw in read_versioned(text, _Document, VERSION).evictions:
        try:
            records.append(_DECODER.decode(raw))
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            continue
    # A time in the future would keep a record for ever, and ahead of the true ones.
    return newest_first(each for each in records if -3600 < now - each.at < KEPT_SECONDS)


def write_records(new: Iterable[EvictionRecord], stored: str | None, now: float) -> str:
    """The stored text with these records, less the oldest ones that pass a bound."""
    try:
        old = read_records(stored, now) if stored else []
    except InputError:
        if stored and _is_of_later_release(stored):
            return stored
        old = []
    by_id = {each.id: each for each in (*reversed(old), *new)}
    counts, ranked = Counter[str](), list[tuple[bool, int, EvictionRecord]]()
    for age, record in enumerate(newest_first(reversed(by_id.values()))):
        counts[record.name] += 1
        if counts[record.name] <= _MOST_PER_WORKLOAD:
            ranked.append((counts[record.name] > _PREFERRED_PER_WORKLOAD, age, record))
    kept, room = dict[int, msgspec.Raw](), MOST_BYTES - 64
    for _, age, record in sorted(ranked)[:MOST_RECORDS]:
        if len(raw := _encode(record)) < room:
            kept[age] = msgspec.Raw(raw)
            room -= len(raw) + 1
    return msgspec.json.encode(_Document(VERSION, [kept[age] for age in sorted(kept)])).decode()


def newest_first(records: Iterable[EvictionRecord]) -> list[EvictionRecord]:
    return sorted(records, key=lambda each: -each.at)


def _encode(record: EvictionRecord) -> bytes:
    """A gang on thousands of nodes keeps its pods' names, if not their nodes."""
    if len(raw := msgspec.json.encode(record)) < MOST_BYTES // 2:
        return raw
    others = {"": "".join(record.others.values())}
    return msgspec.json.encode(structs.replace(record, others=others))


def _is_of_later_release(text: str) -> bool:
    try:
        return msgspec.json.decode(text, type=Versioned).version > VERSION
    except (msgspec.DecodeError, RecursionError):
        return False


def _print(name: str) -> str:
    return fingerprint(name)[:_PRINT_LENGTH]
