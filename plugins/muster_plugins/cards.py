"""Whether a sliced node has a card for a pod, and whom a card may be shared with.

Before a bind, the plugin also has the node's agent advertise the resources that the pod asks for.
"""

from enum import IntEnum
from functools import lru_cache

import numpy as np
from msgspec import structs

from muster.framework import (
    Arguments,
    BindContext,
    Catalog,
    Cause,
    Change,
    CycleState,
    Depends,
    Framework,
    Mask,
    NodeRow,
    Nodes,
    Options,
    Patch,
    Plugin,
    Pod,
    Reason,
    Scope,
    parse_arguments,
)
from muster.model.constraints import Shape
from muster.model.gpus import GPU, Users, takes_cards
from muster.model.nodes import Node
from muster.model.profiles import extract_profile_name, memory_of, requested_profiles
from muster.model.steps import SIZE_PREFIX, AdvertiseSlices

_EXTENSION = "cards"


class _Options(Options, frozen=True):
    # A fault in one MPS client can reach the others on its card.
    share_across_queues: bool = False


class _Verdict(IntEnum):
    FITS = 0
    NOT_SLICED = 1
    UNREADABLE = 2
    TOO_SMALL = 3
    UNLOCATED = 4
    UNHEALTHY = 5
    FULL = 6


class Cards(Plugin):
    by_template = True

    def __init__(self, arguments: Arguments) -> None:
        self._options = parse_arguments(arguments, _Options)

    def on_plugin_init(self, framework: Framework) -> None:
        self._framework = framework
        framework.add_batch_predicate_fn(_refusals, _depends)
        if self._options.share_across_queues:
            framework.add_card_predicate_fn(_other_user, key=lambda pod: pod.shape.mps_user)
        else:
            framework.add_card_predicate_fn(
                _other_queue_or_user, key=lambda pod: (pod.queue, pod.shape.mps_user)
            )
        framework.wake_on(Change.POD_RELEASED | Change.NODE_CAPACITY)
        # An advertised size takes no memory, and another plan may be waiting for the same one.
        framework.add_step(AdvertiseSlices, _ask_agent, undo=None, simulate=_advertised)
        framework.add_pre_bind_fn(_await_agent)

    def setup_bind_context_extension(self, state: CycleState, context: BindContext) -> None:
        if context.pod.cards:
            missing = _unadvertised(context, self._framework.snapshot.catalog)
            context.steps += (AdvertiseSlices(context.node, name) for name in missing)
            context.extensions[_EXTENSION] = True


@lru_cache(maxsize=1024)
def _card_shape(shape: Shape) -> Shape:
    """The part of a shape that is about cards, so that pods share cached results."""
    requests = tuple(each for each in shape.requests if takes_cards(each[0]))
    return Shape(requests, all_slices=shape.all_slices, mps_clients=shape.mps_clients)


def _depends(pod: Pod) -> Depends | None:
    shape = _card_shape(pod.shape)
    return Depends(Scope.ROOM, shape) if shape.requests else None


def _refusals(pod: Pod, nodes: Nodes) -> dict[str, Mask]:
    shape = _card_shape(pod.shape)
    if len(nodes) == 1 and not _verdict(next(iter(nodes)), shape):
        return {}  # The usual call, about the node that took the last pod, needs no arrays.
    slices = requested_profiles(pod.requests)
    if not (slices or True in nodes.group(_is_sliced).code_of):
        return {}
    verdicts = nodes.measure(_verdict, shape)
    if not np.count_nonzero(verdicts):
        return {}
    wanted = f"{memory_of(slices)}gb"
    reasons = {
        _Verdict.NOT_SLICED: "node(s) do not slice their GPUs",
        _Verdict.TOO_SMALL: f"node(s) had no card as large as {wanted}",
        _Verdict.UNLOCATED: "node(s) had another scheduler's pod on an unknown card",
        _Verdict.UNHEALTHY: "node(s) had room only on unhealthy cards",
        _Verdict.FULL: f"Insufficient {'+'.join(name for name, _ in shape.requests)}",
    }
    refused = {reason: verdicts == verdict for verdict, reason in reasons.items()}
    if (unreadable := verdicts == _Verdict.UNREADABLE).any():
        problems = nodes.group(_problem)
        for problem in filter(None, problems.values()):
            refused[f"node(s) had unusable GPUs ({problem})"] = unreadable & problems.among(
                [problem]
            )
    return refused


def _verdict(row: NodeRow, shape: Shape) -> _Verdict:
    requests, cards = dict(shape.requests), row.cards
    slices = requested_profiles(requests)
    if cards is None:
        return _Verdict.NOT_SLICED if slices else _Verdict.FITS
    if cards.problem:
        return _Verdict.UNREADABLE
    if cards.options(requests, shape.mps_clients) and row.has_room(shape.kubernetes_requests):
        return _Verdict.FITS
    if slices and all(gpu.memory_gb < memory_of(slices) for gpu in cards.gpus):
        return _Verdict.TOO_SMALL
    if cards.unlocated_slices or (slices and cards.unlocated_cards):
        return _Verdict.UNLOCATED
    sick = (gpu for gpu in cards.gpus if not (gpu.healthy and (gpu.shareable or not slices)))
    roomy = (gpu.memory_gb - memory_of(gpu.used) >= memory_of(slices) for gpu in sick)
    return _Verdict.UNHEALTHY if any(roomy) else _Verdict.FULL


def _is_sliced(node: Node) -> bool:
    return node.cards is not None


def _problem(node: Node) -> str:
    return node.cards.problem if node.cards else ""


def _other_queue_or_user(pod: Pod, row: NodeRow, gpu: GPU) -> str | None:
    if gpu.used and any(other.queue != pod.queue for other in row.pods_on(gpu)):
        return "node(s) had room only on cards that another queue uses"
    return _other_user(pod, row, gpu)


def _other_user(pod: Pod, row: NodeRow, gpu: GPU) -> str | None:
    if row.serves_user_of(pod, gpu):
        return None
    if pod.shape.mps_user is Users.SEVERAL:
        return "node(s) had single-user MPS, and the pod's slice containers differ in runAsUser"
    return "node(s) had room only on cards whose single-user MPS serves another runAsUser"


def _unadvertised(context: BindContext, catalog: Catalog) -> list[str]:
    """The kubelet ignores a resource that it does not know, and starts the pod with no card."""
    node = catalog.node(context.node)
    names = (name for name in context.pod.shape.kubernetes_requests if takes_cards(name))
    return [name for name in names if node and not node.allocatable.get(name)]


def _await_agent(context: BindContext, catalog: Catalog) -> Cause | None:
    if missing := _unadvertised(context, catalog):
        message = f"Waiting for the GPU agent on node {context.node} to advertise {missing[0]}."
        return Cause(Reason.WAITING_FOR_NODE, message, topic="advertise")
    return None


def _ask_agent(step: AdvertiseSlices) -> list[Patch]:
    profile = extract_profile_name(step.resource)
    if profile is None:
        return []  # Whole cards need no asking: an agent that runs offers them.
    body = {"metadata": {"annotations": {f"{SIZE_PREFIX}{profile}": "wanted"}}}
    return [Patch("v1", "nodes", step.node, body)]


def _advertised(step: AdvertiseSlices, catalog: Catalog) -> list[Node]:
    node = catalog.node(step.node)
    if node is None or node.cards is None:
        return []
    allocatable = {**node.allocatable, step.resource: node.cards.offered(step.resource)}
    return [structs.replace(node, allocatable=allocatable)]
