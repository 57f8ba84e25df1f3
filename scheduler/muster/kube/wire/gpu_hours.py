"""The stored GPU time. Every later release must read version 1: see docs/usage.md."""

from collections import defaultdict
from itertools import count
from typing import Annotated, TypeAlias

import msgspec

from muster.model.errors import InputError
from muster.model.usage import MOST_ROWS, Bucket, Usage, UsageHistory, UsageKey, summed
from muster.model.wire import Versioned, read_versioned

KEY = "gpu-hours.json"
# A ConfigMap holds 1 MiB, and may have to keep a damaged document beside this one.
LARGEST_BYTES = 480 * 1024

_VERSION = 1

_Time: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**35)]
_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Bin: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=100)]


class _Row(msgspec.Struct, array_like=True, gc=False):
    # These three are indexes into `names`.
    queue: _Count
    namespace: _Count
    model: _Count
    used: _Count
    borrowed: _Count
    lost: _Count
    held: _Count
    waits: dict[_Bin, _Count]


class _Bucket(msgspec.Struct):
    start: _Time
    end: _Time
    rows: list[_Row]


class _Document(Versioned, frozen=True):
    start: _Time
    end: _Time
    names: list[str]
    buckets: list[_Bucket]
    spans: list[tuple[_Time, _Time]]
    queues: dict[str, list[_Count]]  # One sum for each span.


def config_map_of(lease_name: str) -> str:
    return f"{lease_name}-gpu-hours"


def read_gpu_hours(text: str) -> UsageHistory:
    stored = read_versioned(text, _Document, _VERSION)

    def read_row(row: _Row) -> tuple[UsageKey, Usage]:
        key = UsageKey(*(stored.names[at] for at in (row.queue, row.namespace, row.model)))
        return key, Usage(row.used, row.borrowed, row.lost, row.held, row.waits)

    try:
        buckets = [Bucket(b.start, b.end, summed(map(read_row, b.rows))) for b in stored.buckets]
        queues = [
            Bucket(*span, {key: float(sums[at]) for key, sums in stored.queues.items() if sums[at]})
            for at, span in enumerate(stored.spans)
        ]
    except IndexError as error:
        raise InputError("it is damaged: a name or a sum is missing") from error
    return UsageHistory(stored.start, stored.end, buckets, queues)


def write_gpu_hours(history: UsageHistory) -> str:
    """Long names leave room for fewer rows."""
    most_rows = MOST_ROWS
    while len(encoded := _encode(history)) > LARGEST_BYTES and most_rows:
        most_rows = int(most_rows * min(LARGEST_BYTES / len(encoded), 0.75))
        history = history.compact(most_rows)
    return encoded.decode()


def _encode(history: UsageHistory) -> bytes:
    index = defaultdict[str, int](count().__next__)

    def write_row(key: UsageKey, row: Usage) -> _Row:
        names = index[key.queue], index[key.namespace], index[key.model]
        seconds = round(row.used), round(row.borrowed), round(row.lost), round(row.held)
        return _Row(*names, *seconds, dict(row.waits))

    buckets = [
        _Bucket(each.start, each.end, [write_row(*row) for row in each.rows.items()])
        for each in history.buckets
    ]
    spans = [(each.start, each.end) for each in history.queues]
    keys = dict.fromkeys(key for each in history.queues for key in each.rows)
    queues = {key: [round(each.rows.get(key, 0)) for each in history.queues] for key in keys}
    document = _Document(_VERSION, history.start, history.end, [*index], buckets, spans, queues)
    return msgspec.json.encode(document)
