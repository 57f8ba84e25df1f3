"""GPU time, and the history of it. Old use gets coarser and small rows fold, but no sum changes."""

import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache, partial
from heapq import nlargest
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from msgspec import Struct, structs

from muster.model.placements import fingerprint

MINUTE, HOUR, DAY = 60, 3600, 86400
OTHER = "(other)"  # The name of folded rows, which no Queue, namespace or label value can have.
UNKNOWN_MODEL = "(unknown)"

MOST_ROWS = 8000
MOST_QUEUES = 6000
_MOST_QUEUE_SUMS = 3 * MOST_QUEUES
_BINS_PER_DOUBLING = 2


class UsageKey(NamedTuple):
    queue: str
    namespace: str
    model: str


class Usage(Struct, frozen=True, gc=False):
    """In GPU-seconds. `borrowed` is a part of `used`, and `lost` was a part of it earlier."""

    used: float = 0
    borrowed: float = 0
    lost: float = 0
    held: float = 0
    waits: Mapping[int, int] = {}  # How many starts there were in each `wait_bin`.

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.used + other.used,
            self.borrowed + other.borrowed,
            self.lost + other.lost,
            self.held + other.held,
            summed((*self.waits.items(), *other.waits.items())) if other.waits else self.waits,
        )

    def wait_seconds(self, quantile: float) -> float | None:
        """The middle of the quantile's bin, which is within 19% or one second of the truth."""
        left = quantile * sum(self.waits.values())
        for index in sorted(self.waits):
            if (left := left - self.waits[index]) <= 0:
                return 2 ** ((index - 0.5) / _BINS_PER_DOUBLING) if index else 0
        return None

    def starts_within(self, seconds: float) -> int:
        """Exact for a power of two."""
        return sum(count for index, count in self.waits.items() if index <= wait_bin(seconds))


def wait_bin(seconds: float) -> int:
    return math.ceil(math.log2(seconds) * _BINS_PER_DOUBLING) if seconds > 1 else 0


K = TypeVar("K", bound=Hashable)
V = TypeVar("V", Usage, float, int)


class Bucket(Struct, Generic[K, V], frozen=True):
    start: int
    end: int
    rows: Mapping[K, V]

    def share_since(self, moment: float) -> float:
        if moment <= self.start:
            return 1
        return (self.end - moment) / (self.end - self.start) if moment < self.end else 0


Rows: TypeAlias = Mapping[UsageKey, Usage]


class UsageHistory(Struct, frozen=True):
    """All use from `start` to `end`. Buckets are in order of time, and an idle time has none."""

    start: int
    end: int
    buckets: Sequence[Bucket[UsageKey, Usage]] = ()
    # What each queue's own pods have used lately, by `queue_id`. Budgets read this, since the
    # rows of a small queue may be folded.
    queues: Sequence[Bucket[str, float]] = ()

    def then(self, later: "UsageHistory") -> "UsageHistory":
        buckets, queues = [*self.buckets, *later.buckets], [*self.queues, *later.queues]
        return UsageHistory(min(self.start, later.start), later.end, buckets, queues)

    def since(self, moment: float) -> "UsageHistory":
        """Whole buckets only, so the result may start earlier than was asked."""
        buckets = [each for each in self.buckets if each.share_since(moment)]
        start = min([max(int(moment), self.start), *(each.start for each in buckets)])
        return UsageHistory(start, self.end, buckets)

    def compact(self, most_rows: int = MOST_ROWS) -> "UsageHistory":
        """Gives up detail in time before it gives up names."""
        buckets, queues = self.buckets, self.queues
        for haste in (1, 2.5, 12):
            buckets = _merged(buckets, partial(_slot, self.end, haste))
            if _size(buckets) <= most_rows:
                break
        most = max((len(each.rows) for each in buckets), default=0)
        while most > 1 and (size := _size(buckets)) > most_rows:
            most = max(int(most * min(max(most_rows / size, 0.5), 0.95)), 1)
            buckets = [structs.replace(each, rows=folded(each.rows, most)) for each in buckets]
        return UsageHistory(self.start, self.end, buckets, _compact_queues(queues, self.end))


NO_HISTORY = UsageHistory(sys.maxsize, sys.maxsize)  # It leaves no time to fill before any other.


@lru_cache(maxsize=2 * MOST_QUEUES)
def queue_id(name: str) -> str:
    """Short, so that the sums of thousands of Queues fit in a ConfigMap whatever their names."""
    return fingerprint(name)


def summed(rows: Iterable[tuple[K, V]]) -> dict[K, V]:
    sums: dict[K, V] = {}
    for key, value in rows:
        sums[key] = sums[key] + value if key in sums else value
    return sums


def folded(rows: Rows, most: int) -> Rows:
    """The smallest rows lose their namespace, if need be their queue, and at last their model."""
    folds: tuple[Callable[[UsageKey], UsageKey], ...] = (
        lambda key: UsageKey(key.queue, OTHER, key.model),
        lambda key: UsageKey(OTHER, OTHER, key.model),
        lambda key: UsageKey(OTHER, OTHER, OTHER),
    )
    if len(rows) <= most:
        return rows
    left = dict(rows)
    for fold in folds:
        sizes = {key: row.used + row.held + row.lost for key, row in left.items()}
        for key in sorted(sizes, key=sizes.__getitem__)[: len(left) - most // 2]:
            row, other = left.pop(key), fold(key)
            left[other] = left[other] + row if other in left else row
            if len(left) <= most:
                return left
    return left


def _size(buckets: Iterable[Bucket[UsageKey, Usage]]) -> float:
    """In rows, of which one takes about as many bytes as five bins of waits."""
    return sum(1 + len(row.waits) / 5 for each in buckets for row in each.rows.values())


def _compact_queues(queues: Sequence[Bucket[str, float]], now: int) -> Sequence[Bucket[str, float]]:
    queues = [each for each in queues if each.end > now - 93 * DAY]
    queues = _merged(queues, partial(_slot, now, 1))
    today = datetime.fromtimestamp(now, UTC)
    midnight = now - now % DAY
    marks = sorted(midnight - days * DAY for days in (0, today.weekday(), today.day - 1))
    for slot in (lambda moment, _: moment // DAY, lambda moment, _: bisect_right(marks, moment)):
        if len(queues) * len({key for each in queues for key in each.rows}) <= _MOST_QUEUE_SUMS:
            return queues
        queues = _merged(queues, slot)
    queues = [each for each in queues if each.end > marks[0]]
    sums = summed(row for each in queues for row in each.rows.items())
    kept = set(nlargest(MOST_QUEUES, sums, key=sums.__getitem__))
    return [
        structs.replace(each, rows={key: v for key, v in each.rows.items() if key in kept})
        for each in queues
    ]


def _slot(now: int, haste: float, moment: int, end: int) -> Hashable:
    """The span of the calendar that holds a moment of a bucket: wider, the older its `end`."""
    if now - end > 2 * 366 * DAY:
        return None
    age = (now - end) * haste
    for below, width in ((HOUR, MINUTE), (2 * DAY, HOUR), (93 * DAY, DAY)):
        if age < below:
            return moment // width
    day = datetime.fromtimestamp(moment, UTC)
    return day.year, day.month, min((day.day - 1) // 7, 3) if age < 400 * DAY else 0


def _merged(
    buckets: Iterable[Bucket[K, V]], slot: Callable[[int, int], Hashable]
) -> list[Bucket[K, V]]:
    """Joins the neighbours that lie wholly in one slot."""
    runs: list[list[Bucket[K, V]]] = []
    for each in buckets:
        last = max(each.end - 1, each.start)
        if runs and slot(runs[-1][0].start, each.end) == slot(last, each.end):
            runs[-1].append(each)
        else:
            runs.append([each])
    return [_joined(run) if len(run) > 1 else run[0] for run in runs]


def _joined(run: Sequence[Bucket[K, V]]) -> Bucket[K, V]:
    """Two leaders' clocks may differ, so the buckets may overlap."""
    rows = summed(row for each in run for row in each.rows.items())
    return Bucket(min(each.start for each in run), max(each.end for each in run), rows)
