"""The stored GPU time stays small, whatever is put in it, and loses no sum."""

import json
import random
from datetime import UTC, datetime

import pytest

from muster.kube.wire.gpu_hours import LARGEST_BYTES, read_gpu_hours, write_gpu_hours
from muster.model.errors import InputError
from muster.model.usage import (
    DAY,
    HOUR,
    OTHER,
    Bucket,
    Usage,
    UsageHistory,
    UsageKey,
    queue_id,
    summed,
    wait_bin,
)

MARCH = int(datetime(2030, 3, 1, tzinfo=UTC).timestamp())


def lived(start, steps, seconds, rows_of):
    history = UsageHistory(start, start)
    for step in range(steps):
        span, rows = (history.end, history.end + seconds), rows_of(step)
        queues = summed((queue_id(key.queue), row.used) for key, row in rows.items())
        later = UsageHistory(*span, [Bucket(*span, rows)], [Bucket(*span, queues)])
        history = history.then(later).compact()
    text = write_gpu_hours(history)
    assert len(text.encode()) <= LARGEST_BYTES
    return read_gpu_hours(text)


def sums(history, field):
    return summed((getattr(k, field), v) for each in history.buckets for k, v in each.rows.items())


def test_each_of_five_thousand_queues_keeps_its_sum_for_the_month():
    names = [f"{number:04}{'q' * 249}" for number in range(5000)]
    rows = {UsageKey(name, "ns", "H100"): Usage(1000 + at) for at, name in enumerate(names)}
    history = lived(MARCH - 2 * DAY, 7, DAY, lambda step: rows)
    for at in (0, 4999):
        key = queue_id(names[at])
        used = sum(each.share_since(MARCH) * each.rows[key] for each in history.queues)
        assert used == 5 * (1000 + at)
    assert sums(history, "model")["H100"].used == 7 * sum(each.used for each in rows.values())
    assert sums(history, "queue")[names[-1]].used == 7 * 5999


def test_namespaces_that_are_used_once_are_folded_and_their_queue_is_not():
    def rows_of(step):
        once = Usage(10, 5, 2, 1, {step: 1})
        rows = {UsageKey("ci", f"{step}-{n}-{'n' * 50}", "L4"): once for n in range(1000)}
        return rows | {UsageKey("ml", "steady", "L4"): Usage(500)}

    history = lived(MARCH, 12, DAY, rows_of)
    waits = dict.fromkeys(range(12), 1000)
    assert sums(history, "queue")["ci"] == Usage(120_000, 60_000, 24_000, 12_000, waits)
    namespaces = sums(history, "namespace")
    assert (namespaces["steady"].used, OTHER in namespaces) == (6000, True)


def test_old_use_gets_coarser_and_a_period_says_where_it_really_starts():
    rows = {UsageKey("a", "b", "c"): Usage(1)}
    old = lived(MARCH - 1000 * DAY, 200, 5 * DAY, lambda step: rows)
    history = old.then(lived(MARCH, 120, HOUR, lambda step: rows)).compact()
    assert len(history.buckets) < 150
    assert sums(history, "queue")["a"].used == 320
    assert history.since(0).start == MARCH - 1000 * DAY
    assert history.since(MARCH + 5 * HOUR).start == MARCH
    assert history.since(history.end - 1.5 * HOUR).start == history.end - 2 * HOUR


def test_percentiles_of_merged_waits_are_as_exact_as_the_manual_says():
    chance = random.Random(1)
    waits = sorted(chance.lognormvariate(5, 3) for _ in range(1000))
    merged = sum((Usage(waits={wait_bin(each): 1}) for each in waits), Usage())
    for count in (1, 100, 500, 900, 990, 1000):
        expected = pytest.approx(waits[count - 1], rel=0.19, abs=1)
        assert merged.wait_seconds(count / 1000) == expected
    assert Usage().wait_seconds(0.5) is None


@pytest.mark.parametrize(
    "change",
    [
        {"names": []},
        {"spans": [[1, 2], [2, 3]]},
        {"end": 10**15},
        {"buckets": [{"start": 1, "end": 2, "rows": [[0, 0, 0, -1, 0, 0, 0, {}]]}]},
        {"buckets": [{"start": 1, "end": 2, "rows": [[0, 0, 0, 1, 0, 0, 0, {"9999": 1}]]}]},
    ],
)
def test_a_damaged_document_is_refused(change):
    history = lived(MARCH, 1, HOUR, lambda step: {UsageKey("a", "b", "c"): Usage(1)})
    with pytest.raises(InputError, match="it is damaged"):
        read_gpu_hours(json.dumps(json.loads(write_gpu_hours(history)) | change))
