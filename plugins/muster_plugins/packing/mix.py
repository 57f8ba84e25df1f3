"""The mix: the types of GPU pod that a cluster sees, learnt from those that arrived lately."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from muster.framework import NodeRow, Pod
from muster.model.constraints import Shape
from muster.model.resources import GPU as WHOLE_CARD
from muster.model.selectors import LabelSelector, NodeTerm
from muster_plugins.packing.capacity import Request, request_of, whole_gpu_resources

# Bounds on memory and work. Rarer types and older pods would barely move a score.
_REMEMBERED_PODS = 10_000
_MOST_TYPES = 64
_MOST_EXPRESSIONS = 64  # Of a type, whose node terms are checked whenever a node's pods change.
# A new mix has every node scored again, so pods are recounted only when the sample has doubled
# or, once that takes too long, after this many more pods.
_MOST_PODS_BETWEEN_COUNTS = 2_000
_ASSUMED_WHOLE_CARD_PODS = 8  # Together they weigh as much as one slice of an eighth of a card.


class NodeFilter(NamedTuple):
    """The nodes that a type of pod may use, however full they are."""

    gpu_resource: str
    selector: LabelSelector = LabelSelector()
    terms: tuple[NodeTerm, ...] | None = None

    def includes(self, row: NodeRow) -> bool:
        return (
            (not self.gpu_resource or self.gpu_resource in whole_gpu_resources(row))
            and self.selector.matches(row.node.labels)
            and (self.terms is None or any(term.matches(row.node) for term in self.terms))
        )


class PodType(NamedTuple):
    request: Request
    nodes: NodeFilter


# The commonest types, each with its share of the pods.
Mix: TypeAlias = Mapping[PodType, float]

_WHOLE_CARD_POD = PodType(Request(0, 0, 0, 1, WHOLE_CARD), NodeFilter(WHOLE_CARD))


class RecentPods:
    """The latest GPU pods. Each counts once, however often it is tried."""

    def __init__(self) -> None:
        self.mix: Mix = {}  # Stays the very same object unless its shares change.
        self._types: OrderedDict[str, PodType] = OrderedDict()  # By the pod's UID, oldest first.
        self._until_recount = 1

    def add(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            if pod.uid not in self._types and (pod_type := _type_of(pod.shape)):
                self._types[pod.uid] = pod_type
                self._until_recount -= 1
                if len(self._types) > _REMEMBERED_PODS:
                    self._types.popitem(last=False)
        if self._until_recount <= 0:
            self._recount()

    def _recount(self) -> None:
        self._until_recount = min(len(self._types), _MOST_PODS_BETWEEN_COUNTS)
        counts = dict(Counter(self._types.values()).most_common(_MOST_TYPES))
        if any(pod_type.request.slice_gb for pod_type in counts):
            # A small sample says little about whole-card pods, so assume some more than were seen.
            counts[_WHOLE_CARD_POD] = counts.get(_WHOLE_CARD_POD, 0) + _ASSUMED_WHOLE_CARD_PODS
        total = sum(counts.values())
        mix = {pod_type: count / total for pod_type, count in counts.items()}
        if mix != self.mix:
            self.mix = mix


@lru_cache(maxsize=1024)
def _type_of(shape: Shape) -> PodType | None:
    request = request_of(shape.requests)
    nodes = NodeFilter(request.gpu_resource, shape.node_selector, shape.required_nodes)
    size = sum(term.complexity for term in nodes.terms or ()) + len(nodes.selector.requirements)
    return PodType(request, nodes) if request.wants_gpu and size <= _MOST_EXPRESSIONS else None
