"""What is likely a mistake in Queues that still work. Their status and `muster doctor` show it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches

from muster.model.catalog import KindAccess
from muster.model.costs import capacity_of, with_models
from muster.model.errors import quoted
from muster.model.gpus import takes_cards
from muster.model.nodes import Node
from muster.model.provisioning import why_unusable
from muster.model.queues import (
    GPU_MEMORY,
    Front,
    Queue,
    QueueTree,
    counts_product,
    format_quota,
    is_model,
)
from muster.model.resources import CPU, GPU, MEMORY, PODS, Resources, total

# These are no misspelling even while no node offers them.
_KNOWN = (CPU, MEMORY, PODS, "ephemeral-storage", GPU, GPU_MEMORY)


def queue_warnings(
    tree: QueueTree, nodes: Iterable[Node], access: Mapping[str, KindAccess]
) -> dict[str, list[str]]:
    """By queue. Guarantees that add up to too much are reported on each queue that has a part."""
    capacity = total(
        with_models(capacity_of(node), [m for m in tree.models if counts_product(m, node.product)])
        for node in nodes
    )
    warnings: dict[str, list[str]] = defaultdict(list)
    children: dict[str, list[str]] = defaultdict(list)
    for name, queue in sorted(tree.queues.items()):
        for resource in sorted({*queue.guarantee, *queue.limit}):
            if not (resource in _KNOWN or takes_cards(resource) or capacity.get(resource)):
                warnings[name].append(_unknown(resource, capacity))
        if queue.provisioning and (problem := why_unusable(access)):
            warnings[name].append(problem)
        if tree.path(name):
            children[queue.parent].append(name)
    for parent, names in children.items():
        promised = total(map(tree.guarantee, names))
        for resource, bound, what in _bounds(tree.queues.get(parent), capacity):
            if promised.get(resource, 0) > bound:
                asked, most = (format_quota(resource, n) for n in (promised[resource], bound))
                whose = f"The children of {parent}" if parent else "The queues"
                text = f"{whose} are guaranteed {asked} {resource} in all, but {what} {most}."
                parts = [each for each in names if tree.guarantee(each).get(resource)]
                for name in filter(None, (parent, *parts)):
                    warnings[name].append(text)
    return dict(warnings)


def idle_front(front: Front) -> str:
    in_time = "" if front.created_before == math.inf else " and was created before createdBefore"
    return f"spec.front names {front}, but nothing of that name waits in this queue{in_time}."


def _unknown(resource: str, capacity: Resources) -> str:
    if is_model(resource):
        return f"The model in {quoted(resource)} matches no node's GPUs."
    close = get_close_matches(resource, {*_KNOWN, *capacity}, n=1, cutoff=0.8)
    hint = f" Did you mean {close[0]}?" if close else ""
    return f"No node offers {quoted(resource)}.{hint}"


def _bounds(parent: Queue | None, capacity: Resources) -> Iterator[tuple[str, int, str]]:
    """What the guarantees below a parent, or at the top of the tree, should stay within."""
    if parent is None:
        offered = dict.fromkeys(_KNOWN, 0) | dict(capacity)
        yield from ((name, offered[name], "the cluster has") for name in sorted(offered))
        return
    for name in sorted({*parent.guarantee, *parent.limit}):
        if name in parent.guarantee:
            yield name, parent.guarantee[name], "its own guarantee is"
        else:
            yield name, parent.limit[name], "its limit is"
