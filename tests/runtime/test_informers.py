"""What the informers tell the page before the API server has answered."""

from muster.runtime import informers
from muster.runtime.informers import Informers


async def test_a_replica_that_has_had_no_answer_yet_counts_from_its_start(monkeypatch):
    starting = Informers(None, None)
    assert starting.stale_seconds() == 0

    monkeypatch.setattr(informers, "_STALE_DISCOVERY_SECONDS", 0)
    assert starting.stale_seconds() > 0
