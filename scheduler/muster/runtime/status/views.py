"""The JSON that the status page draws. It is the page's own, and no stable interface."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

from muster.framework import NodeRow
from muster.model.devices import ClaimableCard
from muster.model.errors import listed
from muster.model.maintenance import describe
from muster.model.pods import Pod
from muster.model.queues import format_quota
from muster.model.resources import (
    CLAIMED_GPU,
    CPU,
    MEMORY,
    Resources,
    format_amount,
    is_claimed,
    is_gpu,
)
from muster.runtime import clock
from muster.runtime.pace import Pace
from muster.runtime.status.cards import NodeUse, is_card, use_of
from muster.runtime.status.gauges import resources_of
from muster.runtime.status.overview import Overview, QueueUse
from muster.runtime.traces.record import clipped
from muster.state.views import Views

View: TypeAlias = dict[str, Any]


async def overview(overview: Overview) -> View:
    """Each GPU and each waiter is under one top-level queue, or else in one of the two rests."""
    below: dict[str, list[str]] = {each.name: [each.name] for each in overview.queues}
    for each in overview.queues:
        for ancestor in each.ancestors:
            below[ancestor].append(each.name)

    def gpus(names: Collection[str]) -> View:
        return {
            state: round(sum(by_queue.get(name, 0) for name in names), 6)
            for state, by_queue in (("allocated", overview.allocated), ("held", overview.held))
        }

    queues: list[View] = []
    pace, waiting, pods = Pace(), Counter[str](), 0
    async for batch in pace.batches(overview.queues):
        queues += [_queue(each) | {"gpus": gpus(below[each.name])} for each in batch]
    async for waiters in pace.batches(overview.waiters):
        waiting.update([each.queue for each in waiters])
        pods += sum([each.pods for each in waiters])
    missing = {*overview.allocated, *overview.held, *waiting} - {*below, ""}
    return {
        "at": overview.at,
        "nodes": len(overview.nodes),
        "gpus": overview.gpus,
        "pendingPods": overview.pending_pods,
        "waitingPods": pods,  # Less those that are being bound.
        "reasons": {str(reason): count for reason, count in overview.reasons.items()},
        "queues": queues,
        "otherSchedulers": {"gpus": gpus([""]), "waiting": 0},
        "missingQueues": {"gpus": gpus(missing), "waiting": sum(waiting[k] for k in missing)},
    }


def node(views: Views, row: NodeRow) -> View:
    resources = [*filter(is_card, row.node.allocatable), CPU, MEMORY]
    cards = row.cards.gpus if row.cards else ()
    index = {card_id: gpu.index for gpu in cards for card_id in (gpu.id, str(gpu.index))}
    by_weight = sorted(row.pods, key=lambda pod: (not gpus_in(pod.requests), str(pod)))
    claimable, use = views.claimable_cards(row), use_of(row, (), clock.now())
    free = f"{round(sum(card.free for card in claimable), 3):g} of {len(claimable)} {CLAIMED_GPU}"
    return {
        "name": row.node.name,
        "cordoned": row.node.cordoned,
        "outage": use.outage,
        "windows": [clipped(each.problem or describe(each)) for each in row.node.windows[:8]],
        "problem": clipped(row.cards.problem) if row.cards else "",
        "taints": [f"{each.key}:{each.effect}" for each in row.node.taints],
        "free": [free] * bool(claimable)
        + [
            f"{format_amount(name, max(row.free(name), 0))} of "
            f"{format_amount(name, row.capacity(name))} {name}"
            for name in resources
        ],
        "pods": [_pod(pod, [index[k] for k in pod.cards if k in index]) for pod in by_weight],
        "sliced": list(_sliced(row, use)),
        "claimable": [_claimable(card, use) for card in claimable],
    }


def gpus_in(requests: Resources) -> str:
    kinds = (name for name in requests if is_gpu(name) or is_claimed(name))
    return ", ".join(f"{format_amount(name, requests[name])} {name}" for name in kinds)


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
                "bound": figure(name, queue.used.get(name, 0) - queue.held.get(name, 0)),
                "held": figure(name, queue.held.get(name, 0)),
                "guarantee": figure(name, queue.guarantee.get(name)),
                "limit": figure(name, queue.limit.get(name)),
            }
            for name in resources_of(queue)
        },
    }


def _sliced(row: NodeRow, node: NodeUse) -> Iterator[View]:
    for gpu, use in zip(row.cards.gpus if row.cards else (), node.cards, strict=False):
        yield {
            "name": f"card {gpu.index}",
            "uuid": gpu.uuid,
            "model": gpu.model,
            "fault": "Unhealthy" if not gpu.healthy else "" if gpu.shareable else "NoMPS",
            "free": use.free,
            "uses": [listed(sorted(map(str, pods)))] if (pods := row.pods_on(gpu)) else [],
        }


def _claimable(card: ClaimableCard, node: NodeUse) -> View:
    uses = []
    for use in card.uses:
        holder = listed(sorted(map(str, use.pods))) if use.pods else f"claim {use.claim}"
        uses.append(f"{holder} ({use.profile})" if use.profile else holder)
    free = 0 if node.outage else card.free
    return {"name": card.name, "uuid": card.uuid, "model": card.product, "free": free, "uses": uses}


def _pod(pod: Pod, cards: list[int]) -> View:
    return {
        "id": str(pod),
        "gang": str(pod.gang_key),
        "queue": pod.queue,
        "namespace": pod.namespace,
        "gpus": gpus_in(pod.requests),
        "cards": cards,
        "state": "terminating" if pod.terminating else "" if pod.node else "held",
    }
