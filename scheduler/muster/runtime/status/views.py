"""The JSON that the status page draws. It is the page's own, and no stable interface."""

import heapq
from operator import attrgetter
from typing import Annotated, Any, TypeAlias

from msgspec import Meta, Struct

from muster.framework import NodeRow
from muster.model.devices import ClaimableCard
from muster.model.errors import listed
from muster.model.pods import Pod
from muster.model.queues import format_quota
from muster.model.resources import CLAIMED_GPU, CPU, MEMORY, format_amount, is_claimed, is_gpu
from muster.runtime.pace import Pace
from muster.runtime.status.cards import is_card
from muster.runtime.status.gauges import resources_of
from muster.runtime.status.overview import Overview, QueueUse
from muster.runtime.traces.record import CycleRecord, clipped
from muster.state.views import Outline, Views, Waiter

View: TypeAlias = dict[str, Any]

MOST_WAITERS = 500

_MOST_BINDS = 8


class Wanted(Struct, frozen=True):
    """Which of the waiters to list. An empty filter lets all through."""

    text: str = ""
    queue: str = ""
    reason: str = ""
    limit: Annotated[int, Meta(ge=1, le=MOST_WAITERS)] = 25


async def overview(overview: Overview) -> View:
    queues: list[View] = []
    async for batch in Pace().batches(overview.queues):
        queues += map(_queue, batch)
    return {
        "at": overview.at,
        "nodes": len(overview.nodes),
        "gpus": overview.gpus,
        "pendingPods": overview.pending_pods,
        "reasons": {str(reason): count for reason, count in overview.reasons.items()},
        "queues": queues,
    }


async def waiting(overview: Overview, views: Views, wanted: Wanted) -> View:
    """Those that have waited longest, of all that match."""
    queues = {wanted.queue, *views.accounts.tree.subtree(wanted.queue)}
    text, matches, pace = wanted.text.lower(), 0, Pace()
    oldest: list[Waiter] = []
    async for batch in pace.batches(overview.waiters):
        if wanted.reason:
            batch = [each for each in batch if each.reason == wanted.reason]
        if wanted.queue:
            batch = [each for each in batch if each.queue in queues]
        if text:
            batch = [each for each in batch if text in str(each.key).lower()]
        matches += len(batch)
        oldest += batch
        if len(oldest) > 4 * MOST_WAITERS:
            oldest = sorted(oldest, key=attrgetter("since"))[: wanted.limit]
    rows = []
    async for batch in pace.batches(heapq.nsmallest(wanted.limit, oldest, attrgetter("since"))):
        rows += [_waiter(each, views, overview.at) for each in batch]
    return {"matches": matches, "rows": rows, "more": len(rows) < min(matches, MOST_WAITERS)}


def node(views: Views, row: NodeRow) -> View:
    resources = [*filter(is_card, row.node.allocatable), CPU, MEMORY]
    cards = row.cards.gpus if row.cards else ()
    index = {card_id: gpu.index for gpu in cards for card_id in (gpu.id, str(gpu.index))}
    by_weight = sorted(row.pods, key=lambda pod: (not _gpus_of(pod), str(pod)))
    claimable = views.claimable_cards(row)
    free = f"{round(sum(card.free for card in claimable), 3):g} of {len(claimable)} {CLAIMED_GPU}"
    return {
        "cordoned": row.node.cordoned,
        "problem": clipped(row.cards.problem) if row.cards else "",
        "taints": [f"{each.key}:{each.effect}" for each in row.node.taints],
        "free": [free] * bool(claimable)
        + [
            f"{format_amount(name, max(row.free(name), 0))} of "
            f"{format_amount(name, row.capacity(name))} {name}"
            for name in resources
        ],
        "pods": [_pod(pod, [index[k] for k in pod.cards if k in index]) for pod in by_weight],
        "claimable": list(map(_claimable, claimable)),
    }


def gang(views: Views, gang_id: str) -> View:
    found = views.gang_named(gang_id)
    outline = views.outline(found, with_holds=True) if found else Outline()
    return {
        "stages": [clipped(each) for each in outline.stage_lines()],
        "subgroups": [(depth, clipped(text)) for depth, text in outline.tree_lines()],
    }


def cycle(record: CycleRecord) -> View:
    return {
        "traceId": record.trace_id,
        "outcome": record.outcome,
        "members": record.members,
        "reason": record.reason,
        "message": clipped(record.message),
        "whole": record.whole,
        "stages": [*record.stages, record.binding] if record.binds else record.stages,
        "binds": record.notable_binds(_MOST_BINDS),
        "bindsInAll": len(record.binds),
        "plugins": record.plugin_seconds,
        "links": list(dict.fromkeys(link.trace_id for link in record.links)),
    }


def _queue(queue: QueueUse) -> View:
    def figure(resource: str, amount: int | None) -> tuple[int, str] | None:
        return None if amount is None else (amount, format_quota(resource, amount))

    return {
        "name": queue.name,
        "depth": len(queue.ancestors),
        "waiting": queue.waiting,
        "problem": clipped(queue.problem),
        "resources": {
            name: {
                "used": figure(name, queue.used.get(name, 0)),
                "guarantee": figure(name, queue.guarantee.get(name)),
                "limit": figure(name, queue.limit.get(name)),
            }
            for name in resources_of(queue)
        },
    }


def _waiter(waiter: Waiter, views: Views, now: float) -> View:
    gang = views.gang(waiter.key) if waiter.kind == "Gang" else None
    return {
        "id": str(waiter.key),
        "kind": waiter.kind,
        "queue": clipped(waiter.queue),
        "pods": waiter.pods,
        "quorum": views.status(gang).minimum if gang else None,
        "seconds": max(now - waiter.since, 0),
        "reason": waiter.reason,
        "message": clipped(waiter.cause.message) if waiter.cause else "It waits for its turn.",
    }


def _claimable(card: ClaimableCard) -> View:
    uses = []
    for use in card.uses:
        holder = listed(list(map(str, use.pods))) if use.pods else f"claim {use.claim}"
        uses.append(f"{holder} ({use.profile})" if use.profile else holder)
    return {"name": card.name, "model": card.product, "free": card.free, "uses": uses}


def _gpus_of(pod: Pod) -> list[str]:
    amounts = pod.requests.items()
    return [f"{format_amount(k, v)} {k}" for k, v in amounts if is_gpu(k) or is_claimed(k)]


def _pod(pod: Pod, cards: list[int]) -> View:
    return {
        "id": str(pod),
        "gang": str(pod.gang_key),
        "queue": pod.queue,
        "namespace": pod.namespace,
        "gpus": ", ".join(_gpus_of(pod)),
        "cards": cards,
        "state": "terminating" if pod.terminating else "" if pod.node else "held",
    }
