"""Builds cycle records with valid defaults."""

import secrets

from muster.runtime.traces.record import Bind, CycleRecord, Stage

MS = 1_000_000
START = 1_700_000_000_000 * MS  # when the queue wait ends


def cycle(gang="ml/train", members=2, outcome="bound", waited_ms=5, **fields):
    stages = (
        Stage("queue wait", START - waited_ms * MS, START),
        Stage("place", START, START + 2 * MS),
        Stage("commit", START + 2 * MS, START + 3 * MS),
    )
    defaults = {
        "trace_id": secrets.token_hex(16),
        "stages": stages,
        "binds": tuple(bind(index) for index in range(members)) if outcome == "bound" else (),
        "reason": "",
        "message": "",
        "plugin_seconds": {"packing": 0.001},
    }
    return CycleRecord(gang=gang, members=members, outcome=outcome, **defaults | fields)


def bind(index, took_ms=7, error=None):
    start_ns = START + 3 * MS
    end_ns = start_ns + took_ms * MS
    return Bind(f"train-{index}", f"gpu-{index}", start_ns, end_ns, error, "ml", f"uid-{index}")
