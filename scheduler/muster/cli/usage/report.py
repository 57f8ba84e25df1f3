"""Sums the stored GPU time over a period."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from msgspec import Struct

from muster.cli.terminal import print_table, short_duration
from muster.kube.reading import ForbiddenError, Reader, checked_namespace
from muster.kube.schedulers import find_schedulers
from muster.kube.stored_usage import stored_gpu_hours
from muster.model.durations import parse_duration
from muster.model.errors import InputError, listed, quoted
from muster.model.usage import DAY, HOUR, OTHER, Usage, UsageHistory, summed
from muster.model.wire import seconds_of, timestamp

_HEADINGS = "MODEL", "USED", "BORROWED", "LOST", "HELD IDLE", "STARTS", "WAIT P50", "P90", "P99"
_DAYS_AND_REST = re.compile(r"(?:([0-9]{1,6}(?:\.[0-9]+)?)d)?([0-9.].*)?")


class Row(Struct, frozen=True):
    name: str
    model: str
    used_gpu_hours: float
    borrowed_gpu_hours: float
    lost_gpu_hours: float
    held_idle_gpu_hours: float
    starts: int
    wait_p50_seconds: int | None
    wait_p90_seconds: int | None
    wait_p99_seconds: int | None


class UsageReport(Struct, frozen=True):
    start: str  # Of what the figures cover, which is not always what was asked for.
    end: str
    by: str
    rows: list[Row]
    total: Row

    def print_tables(self) -> None:
        print(f"GPU-hours from {self.start} to {self.end}")
        print_table((self.by.upper(), *_HEADINGS), map(_cells, [*self.rows, self.total]))


def parse_since(text: str, now: float) -> float:
    """The moment that `--since` means."""
    start = None
    with suppress(ValueError):
        start = seconds_of(datetime.fromisoformat(text)) if "-" in text else None
    if start is None and text and (match := _DAYS_AND_REST.fullmatch(text)):
        with suppress(InputError):
            start = now - float(match[1] or 0) * DAY - parse_duration(match[2] or "0")
    if start is None:
        examples = "a duration such as 30d or 12h, nor a date such as 2030-01-31"
        raise InputError(f"--since {quoted(text)} is neither {examples}")
    if start >= now:
        raise InputError(f"--since {quoted(text)} is not in the past")
    return start


async def read_report(
    reader: Reader, home: str | None, start: float, by: str, namespace: str | None
) -> UsageReport:
    namespace = namespace and checked_namespace(namespace)
    histories = [each.since(start) for each in await _read_stores(reader, home)]
    if all(each.end < start for each in histories):
        last = timestamp(max(each.end for each in histories))
        raise InputError(f"the stored usage ends at {last}, before --since: is Muster running?")
    keys = (key for each in histories for bucket in each.buckets for key in bucket.rows)
    if any(key.namespace == OTHER if namespace else getattr(key, by) == OTHER for key in keys):
        reader.gaps.append(f"small rows were stored as {OTHER}, so a named row may be too low")
    return report_of([each for each in histories if each.end >= start], by, namespace)


def report_of(histories: Sequence[UsageHistory], by: str, namespace: str | None) -> UsageReport:
    sums = summed(
        ((getattr(key, by), key.model), usage)
        for history in histories
        for bucket in history.buckets
        for key, usage in bucket.rows.items()
        if not namespace or key.namespace == namespace
    )
    return UsageReport(
        timestamp(min(each.start for each in histories)),
        timestamp(max(each.end for each in histories)),
        by,
        [_row(*key, sums[key]) for key in sorted(sums, key=lambda key: (key[0] == OTHER, key))],
        _row("TOTAL", "", sum(sums.values(), Usage())),
    )


async def _read_stores(reader: Reader, home: str | None) -> list[UsageHistory]:
    """One for each installation. One that cannot be read is an error only if none can be."""
    schedulers = await find_schedulers(reader, home, asks_leases=False)
    places = [(each.namespace, each.name) for each in schedulers.found]
    if not (places or home):
        why = schedulers.blind_spot or "none has run in this cluster"
        raise InputError(f"cannot find Muster: {why}. Name its namespace in --scheduler-namespace")
    histories, problems = {}, []
    for namespace, name in places or [(home or "", "muster")]:
        try:
            if history := await stored_gpu_hours(reader, namespace, name):
                histories[f"{namespace}/{name}"] = history
        except ForbiddenError as error:
            problems.append(f"{error}. The chart's viewer role has that right")
        except InputError as error:
            problems.append(str(error))
    if not histories:
        where = ", ".join(sorted({each for each, _ in places})) or home
        nothing = f"no usage is stored in {where} yet: Muster stores it once a pod has had a GPU"
        raise InputError("; ".join(problems) or nothing)
    reader.gaps += [f"this leaves out one installation: {each}" for each in problems]
    if len(histories) > 1:  # Whoever may write ConfigMaps in a namespace can pose as one.
        names = listed(sorted(histories))
        reader.gaps.append(f"this sums {names}: choose a namespace with --scheduler-namespace")
    return [*histories.values()]


def _row(name: str, model: str, usage: Usage) -> Row:
    used, borrowed, lost, held = (
        round(seconds / HOUR, 4) for seconds in (usage.used, usage.borrowed, usage.lost, usage.held)
    )
    waits = map(usage.wait_seconds, (0.5, 0.9, 0.99))
    p50, p90, p99 = (None if each is None else round(each) for each in waits)
    return Row(name, model, used, borrowed, lost, held, sum(usage.waits.values()), p50, p90, p99)


def _cells(row: Row) -> list[str]:
    hours = row.used_gpu_hours, row.borrowed_gpu_hours, row.lost_gpu_hours, row.held_idle_gpu_hours
    waits = row.wait_p50_seconds, row.wait_p90_seconds, row.wait_p99_seconds
    return [
        row.name,
        row.model,
        *(f"{each:.1f}" if each >= 1 else f"{each:.2g}" for each in hours),
        str(row.starts),
        *("-" if each is None else short_duration(each) for each in waits),
    ]
