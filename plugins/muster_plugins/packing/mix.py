"""The kinds of GPU pods that a cluster sees, learnt from those that have arrived lately."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from muster.framework import NodeRow, Pod
from muster.model.constraints import Shape
from muster.model.selectors import LabelSelector, NodeTerm
from muster_plugins.packing.room import Need, need_of, whole_gpu_resources

# These bound memory and work. Rarer kinds and older pods would barely move a score.
_REMEMBERED_PODS = 10_000
_MOST_KINDS = 64
_MOST_EXPRESSIONS = 64  # Of a kind, whose node terms are checked whenever a node's pods change.
# A new mix has every node scored again, so it is drawn up only when the sample has doubled or,
# once that takes too long, after this many more pods.
_MOST_PODS_BETWEEN_REVIEWS = 2_000


class Reach(NamedTuple):
    """The nodes that a kind of pod may use, however full they are."""

    gpu_resource: str
    selector: LabelSelector
    terms: tuple[NodeTerm, ...] | None

    def includes(self, row: NodeRow) -> bool:
        return (
            (not self.gpu_resource or self.gpu_resource in whole_gpu_resources(row))
            and self.selector.matches(row.node.labels)
            and (self.terms is None or any(term.matches(row.node) for term in self.terms))
        )


class Kind(NamedTuple):
    need: Need
    reach: Reach


# The commonest kinds, each with its share of the pods.
Mix: TypeAlias = Mapping[Kind, float]


class Arrivals:
    """The latest GPU pods. Each counts once, however often it is tried."""

    def __init__(self) -> None:
        self.mix: Mix = {}
        self._kinds: OrderedDict[str, Kind] = OrderedDict()  # By the pod's UID, oldest first.
        self._until_review = 1

    def add(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            if pod.uid not in self._kinds and (kind := _kind_of(pod.shape)):
                self._kinds[pod.uid] = kind
                self._until_review -= 1
                if len(self._kinds) > _REMEMBERED_PODS:
                    self._kinds.popitem(last=False)
        if self._until_review <= 0:
            self._review()

    def _review(self) -> None:
        """`mix` stays the very same object unless it has changed."""
        self._until_review = min(len(self._kinds), _MOST_PODS_BETWEEN_REVIEWS)
        commonest = Counter(self._kinds.values()).most_common(_MOST_KINDS)
        total = sum(count for _, count in commonest)
        mix = {kind: count / total for kind, count in commonest}
        if mix != self.mix:
            self.mix = mix


@lru_cache(maxsize=1024)
def _kind_of(shape: Shape) -> Kind | None:
    need = need_of(shape.requests)
    reach = Reach(need.gpu_resource, shape.node_selector, shape.required_nodes)
    complexity = sum(term.complexity for term in reach.terms or ()) + len(
        reach.selector.requirements
    )
    return Kind(need, reach) if need.wants_gpu and complexity <= _MOST_EXPRESSIONS else None
