"""Recent evictions for the page: who lost room to whom, and on what grounds."""

from collections.abc import Sequence
from typing import TypeAlias

from muster.kube.wire.evictions import EvictionRecord
from muster.model.evictions import in_words
from muster.runtime.pace import Pace
from muster.runtime.status.lists import MOST_ROWS, Wanted
from muster.runtime.status.views import View
from muster.state.views import Views

Recent: TypeAlias = Sequence[tuple[str, EvictionRecord, bool]]  # As `EvictionHistory.recent`.

_MOST_OF_A_GANG = 10


async def evictions(recent: Recent, views: Views, wanted: Wanted, now: float) -> View:
    queues, text = set(views.accounts.tree.subtree(wanted.queue)), wanted.text.lower()
    matches = [
        (namespace, record, seen)
        async for batch in Pace().batches(recent)
        for namespace, record, seen in batch
        if (not wanted.queue or record.queue in queues) and wanted.namespace in ("", namespace)
        if not text or _is_named(namespace, record, text)
    ]
    rows = [_row(*each, now) for each in matches[: wanted.limit]]
    return {"matches": len(matches), "rows": rows, "more": len(rows) < min(len(matches), MOST_ROWS)}


def of_gang(recent: Recent, gang_id: str, now: float) -> list[View]:
    """Those that a gang has suffered, and those that made room for it."""
    own, _, name = gang_id.partition("/")
    found = [
        (namespace, record, seen)
        for namespace, record, seen in recent
        if record.by_gang == gang_id
        or (namespace == own and (record.name == name or (not record.gang and record.pod(name))))
    ]
    return [_row(*each, now) for each in found[:_MOST_OF_A_GANG]]


def _is_named(namespace: str, record: EvictionRecord, text: str) -> bool:
    names = (record.gang, *(each.name for each in record.pods), *(e.name for e in record.owners))
    if text in "\n".join(f"{namespace}/{name}" for name in names).lower():
        return True
    # Of a large gang's further pods only fingerprints are kept, so a name must be given whole.
    return bool(record.others and record.pod(text.removeprefix(f"{namespace}/")))


def _row(namespace: str, record: EvictionRecord, seen: bool, now: float) -> View:
    return {
        "id": f"{namespace}/{record.name}",
        "key": f"{namespace}/{record.id}",
        "queue": record.queue,
        "seconds": now - record.at,
        "grounds": record.grounds,
        "message": in_words(record.grounds, record.by_queue, record.by_gang),
        "pods": record.count,
        "partial": record.partial,
        "nodes": list(dict.fromkeys([*(each.node for each in record.pods), *record.others]))[:64],
        "lostGpuSeconds": record.lost_gpu_seconds,
        "byGang": record.by_gang,
        "recalled": not seen,
    }
