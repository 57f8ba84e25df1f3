"""Version 1 of the stored GPU-hours, and of the JSON that `muster usage` makes of them."""

import json

import msgspec

from muster.cli.usage.report import report_of
from muster.kube.wire.gpu_hours import read_gpu_hours, write_gpu_hours
from muster.model.usage import queue_id

VERSION_1 = {
    "version": 1,
    "start": 1900000000,
    "end": 1900003600,
    "names": ["research", "vision", "NVIDIA-L4"],
    "buckets": [
        {
            "start": 1900000000,
            "end": 1900003600,
            "rows": [[0, 1, 2, 14400, 7200, 1800, 360, {"0": 3, "12": 1}]],
        }
    ],
    "spans": [[1900000000, 1900003600]],
    "queues": {"5921d6f51e01": [14400]},
}


def test_version_1_is_read_whole_and_is_what_is_written():
    history = read_gpu_hours(json.dumps(VERSION_1 | {"a later field": 1}))
    assert json.loads(write_gpu_hours(history)) == VERSION_1
    assert history.queues[0].rows[queue_id("research")] == 14400

    report = msgspec.to_builtins(report_of([history], "namespace", None))
    assert (report["start"], report["end"]) == ("2030-03-17T17:46:40Z", "2030-03-17T18:46:40Z")
    row = {
        "name": "vision",
        "model": "NVIDIA-L4",
        "used_gpu_hours": 4,
        "borrowed_gpu_hours": 2,
        "lost_gpu_hours": 0.5,
        "held_idle_gpu_hours": 0.1,
        "starts": 4,
        "wait_p50_seconds": 0,
        "wait_p90_seconds": 54,
        "wait_p99_seconds": 54,
    }
    assert row.items() <= report["rows"][0].items()
    assert report["total"]["used_gpu_hours"] == 4
