"""Affinity and spread, with each pod's own namespace and labels filled into its terms."""

from collections.abc import Iterator
from typing import Annotated, Generic, TypeAlias, TypeVar

from msgspec import Meta, field

from muster.model.constraints import PodTerm, SpreadConstraint
from muster.model.selectors import NodeTerm, Requirement
from muster.model.wire import Metadata, NodeSelector, Selector, Wire

R = TypeVar("R")
P = TypeVar("P")
# The API server validates this range, but manifests in files bypass it.
_Weight: TypeAlias = Annotated[int, Meta(ge=0, le=100)]


class _Rules(Wire, Generic[R, P], frozen=True):
    required: R | None = field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: tuple[P, ...] = field(
        default=(), name="preferredDuringSchedulingIgnoredDuringExecution"
    )


class _WeightedNodeTerm(Wire, frozen=True):
    weight: _Weight
    preference: NodeTerm = NodeTerm()


class _Term(Wire, frozen=True):
    topology_key: str
    label_selector: Selector | None = None
    namespaces: frozenset[str] = frozenset()
    namespace_selector: Selector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()

    def read(self, pod: Metadata) -> PodTerm:
        selector, namespaces = self.label_selector, self.namespace_selector
        # The API server merges these keys at creation, and later edits of the labels don't count.
        merged = {each.key for each in selector.match_expressions} if selector else set()
        own = [
            *_own_values(pod, self.match_label_keys, "In"),
            *_own_values(pod, self.mismatch_label_keys, "NotIn"),
        ]
        return PodTerm(
            self.topology_key,
            selector.read(*(each for each in own if each.key not in merged)) if selector else None,
            self.namespaces or frozenset([] if namespaces else [pod.namespace]),
            namespaces.read() if namespaces else None,
        )


class _WeightedTerm(Wire, frozen=True):
    weight: _Weight
    pod_affinity_term: _Term


class Affinity(Wire, frozen=True):
    node_affinity: _Rules[NodeSelector, _WeightedNodeTerm] = _Rules()
    pod_affinity: _Rules[tuple[_Term, ...], _WeightedTerm] = _Rules()
    pod_anti_affinity: _Rules[tuple[_Term, ...], _WeightedTerm] = _Rules()

    def required_nodes(self) -> tuple[NodeTerm, ...] | None:
        required = self.node_affinity.required
        return None if required is None else required.node_selector_terms or ()

    def preferred_nodes(self) -> tuple[tuple[int, NodeTerm], ...]:
        return tuple((each.weight, each.preference) for each in self.node_affinity.preferred)

    def attracting(self, pod: Metadata) -> tuple[PodTerm, ...]:
        return tuple(term.read(pod) for term in self.pod_affinity.required or ())

    def repelling(self, pod: Metadata) -> tuple[PodTerm, ...]:
        return tuple(term.read(pod) for term in self.pod_anti_affinity.required or ())

    def preferred_pods(self, pod: Metadata) -> tuple[tuple[int, PodTerm], ...]:
        return tuple(
            (sign * each.weight, each.pod_affinity_term.read(pod))
            for sign, rules in ((1, self.pod_affinity), (-1, self.pod_anti_affinity))
            for each in rules.preferred
            if each.weight
        )


class Spread(Wire, frozen=True):
    topology_key: str
    max_skew: int
    when_unsatisfiable: str = "DoNotSchedule"
    label_selector: Selector | None = None
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"
    match_label_keys: tuple[str, ...] = ()

    def read(self, pod: Metadata) -> SpreadConstraint:
        selector = self.label_selector
        return SpreadConstraint(
            self.topology_key,
            selector.read(*_own_values(pod, self.match_label_keys, "In")) if selector else None,
            self.max_skew,
            required=self.when_unsatisfiable == "DoNotSchedule",
            min_domains=max(self.min_domains, 1),
            honours_node_affinity=self.node_affinity_policy == "Honor",
            honours_taints=self.node_taints_policy == "Honor",
        )


def _own_values(pod: Metadata, keys: tuple[str, ...], operator: str) -> Iterator[Requirement]:
    return (Requirement(key, operator, (pod.labels[key],)) for key in keys if key in pod.labels)
