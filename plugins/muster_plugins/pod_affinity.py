"""Inter-pod affinity and anti-affinity, both those of the pod to place and those of its peers."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from msgspec import Struct

from muster.framework import (
    Change,
    Depends,
    Framework,
    HoldKind,
    Mask,
    NodeRow,
    Nodes,
    Plugin,
    Pod,
    Scope,
    Scores,
    Snapshot,
)
from muster.model.catalog import Namespace
from muster.model.constraints import PodTerm, Shape
from muster_plugins.pod_selection import (
    ALL_HOLDS,
    BINDING_HOLDS,
    NO_HOLDS,
    PodFilter,
    has_label,
    in_domain,
    matching_pods,
    pods_on,
)

_FULL_SCORE = 200.0
_REPELS = 0  # In place of a weight, marks a required anti-affinity term.

WeightedTerm = tuple[int, PodTerm]


class _Rule(Struct, frozen=True, cache_hash=True):
    """A term with its namespaces looked up."""

    topology_key: str
    pods: PodFilter


class _Requirements(Struct, frozen=True, cache_hash=True):
    affinity: tuple[_Rule, ...]
    may_be_first: bool  # The pod matches its own terms, so needs no other match to exist.
    anti_affinity: tuple[_Rule, ...]
    repelled_by: frozenset[PodTerm]  # Other pods' terms that match the pod.
    attracts: frozenset[PodTerm]  # Fellow members' terms that match the pod, and set it apart.


class PodAffinity(Plugin):
    by_template = True
    _terms: "_Terms | None" = None

    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_batch_predicate_fn(self._refusals, self._required)
        framework.add_batch_node_order_fn(self._scores, self._preferred)
        pods = Change.POD_PLACED | Change.POD_RELEASED | Change.POD_CHANGED
        framework.wake_on(pods | Change.NODE_LABELS | Change.NODE_REMOVED | Change.NAMESPACE)

    def on_cycle_start(self, framework: Framework) -> None:
        members = [pod for demand in framework.context.demands for pod in demand.pods]
        shapes = {pod.shape for pod in members if pod.shape.has_pod_terms}
        if not shapes and not framework.snapshot.has_pod_terms:
            self._terms = None
            return
        terms = set().union(*framework.snapshot.nodes.group_rows(_terms_on).values())
        terms.update(term for shape in shapes for term in _outward_terms(shape))
        attracting = {term for shape in shapes for term in shape.affinity}
        in_use = terms or attracting
        self._terms = _Terms(framework.snapshot, members, terms, attracting) if in_use else None

    def _required(self, pod: Pod) -> Depends | None:
        return self._terms.depends(pod) if self._terms else None

    def _preferred(self, pod: Pod) -> Depends | None:
        preferences = self._terms.preferences(pod) if self._terms else None
        return Depends(Scope.CLUSTER, preferences) if preferences and any(preferences) else None

    def _refusals(self, pod: Pod, nodes: Nodes) -> dict[str, Mask]:
        assert self._terms is not None
        required, everywhere = self._terms.requirements(pod), nodes.snapshot.nodes
        # A pod that is being bound satisfies nobody yet, but nobody else may be the first.
        apart = _unsatisfied(required, everywhere, NO_HOLDS)
        apart |= _unsatisfied(required, everywhere, BINDING_HOLDS)
        clash, repelled = np.zeros((2, len(everywhere)), np.bool_)
        for rule in required.anti_affinity:
            counts = matching_pods(everywhere, ALL_HOLDS, rule.pods)
            clash |= in_domain(everywhere, rule.topology_key, counts) > 0
        for term in required.repelled_by:
            counts = everywhere.measure(_pods_with_term, (_REPELS, term))
            repelled |= in_domain(everywhere, term.topology_key, counts) > 0
        refused = {
            "node(s) didn't match pod affinity rules": apart,
            "node(s) didn't match pod anti-affinity rules": clash & ~apart,
            "node(s) didn't satisfy existing pods anti-affinity rules": repelled & ~clash & ~apart,
        }
        return {reason: mask[nodes.rows] for reason, mask in refused.items()}

    def _scores(self, pod: Pod, nodes: Nodes) -> Scores:
        assert self._terms is not None
        (own, others), everywhere = self._terms.preferences(pod), nodes.snapshot.nodes
        scores = np.zeros(len(everywhere))
        for weight, rule in own:
            counts = matching_pods(everywhere, _counted(weight), rule.pods)
            scores += weight * in_domain(everywhere, rule.topology_key, counts)
        for weight, term in others:
            counts = everywhere.measure(_pods_with_term, (weight, term))
            scores += weight * in_domain(everywhere, term.topology_key, counts)
        # The lightest term alone earns a full score, so that no stated preference loses to packing.
        lightest = min(abs(weight) for weight, _ in (*own, *others))
        return scores[nodes.rows] * (_FULL_SCORE / lightest)


class _Terms:
    """The terms in play during one cycle, and what they mean for each member."""

    def __init__(
        self,
        snapshot: Snapshot,
        members: list[Pod],
        terms: set[WeightedTerm],
        attracting: set[PodTerm],
    ) -> None:
        self._snapshot = snapshot
        self._members = members
        self._terms = terms
        self._attracting = attracting
        self._rule = cache(self._resolve)
        self._is_per_node = cache(self._no_value_shared)
        self._may_be_attracted = cache(self._some_member_attracts)

    def requirements(self, pod: Pod) -> _Requirements:
        affinity = tuple(map(self._rule, pod.shape.affinity))
        repelling = (term for weight, term in self._terms if weight == _REPELS)
        return _Requirements(
            affinity,
            all(rule.pods.matches(pod) for rule in affinity),
            tuple(map(self._rule, pod.shape.anti_affinity)),
            frozenset(term for term in repelling if self._rule(term).pods.matches(pod)),
            frozenset(term for term in self._attracting if self._rule(term).pods.matches(pod)),
        )

    def depends(self, pod: Pod) -> Depends | None:
        required = self.requirements(pod)
        keys = {rule.topology_key for rule in required.anti_affinity}
        keys |= {term.topology_key for term in required.repelled_by}
        if required.affinity:
            relaxes = self._may_be_attracted(pod.shape.affinity, required.may_be_first)
            return Depends(Scope.CLUSTER, required, relaxes=relaxes)
        if all(map(self._is_per_node, keys)):
            return Depends(Scope.ROW, required) if keys or required.attracts else None
        if len(keys) == 1:
            return Depends(Scope.DOMAIN, required, domain=keys.pop())
        return Depends(Scope.CLUSTER, required)

    def preferences(
        self, pod: Pod
    ) -> tuple[tuple[tuple[int, _Rule], ...], frozenset[WeightedTerm]]:
        """The pod's own preferred terms, and those of other pods that match it."""
        own = tuple((weight, self._rule(term)) for weight, term in pod.shape.preferred_pods)
        preferred = (each for each in self._terms if each[0] != _REPELS)
        return own, frozenset(each for each in preferred if self._rule(each[1]).pods.matches(pod))

    def _resolve(self, term: PodTerm) -> _Rule:
        namespaces = term.namespaces
        if (selector := term.namespace_selector) is not None:
            known = self._snapshot.catalog.of(Namespace).values()
            namespaces |= {each.key for each in known if selector.matches(each.labels)}
            # Watches are not ordered, so a pod can be seen before its namespace.
            namespaces |= {pod.namespace for pod in self._members if not selector.requirements}
        return _Rule(term.topology_key, PodFilter(term.selector, namespaces))

    def _no_value_shared(self, key: str) -> bool:
        nodes = self._snapshot.nodes
        return bool((in_domain(nodes, key, np.ones(len(nodes), np.int64)) <= 1).all())

    def _some_member_attracts(self, terms: tuple[PodTerm, ...], may_be_first: bool) -> bool:
        """Members with the same terms only join domains that are open already."""
        return any(
            all(self._rule(term).pods.matches(member) for term in terms)
            for member in self._members
            if member.shape.affinity != terms or not may_be_first
        )


def _unsatisfied(required: _Requirements, nodes: Nodes, holds: frozenset[HoldKind]) -> Mask:
    """The nodes that fail the required affinity, if these kinds of hold count as pods."""
    if not required.affinity:
        return np.zeros(len(nodes), np.bool_)
    labelled, satisfied = np.ones((2, len(nodes)), np.bool_)
    counts = matching_pods(nodes, holds, *(rule.pods for rule in required.affinity))
    anywhere = False
    for rule in required.affinity:
        present = in_domain(nodes, rule.topology_key, counts) > 0
        labelled &= has_label(nodes, rule.topology_key)
        satisfied &= present
        anywhere = anywhere or bool(present.any())
    return ~labelled if required.may_be_first and not anywhere else ~satisfied


def _counted(weight: int) -> frozenset[HoldKind]:
    """Every hold repels, but only a pod that is being bound attracts."""
    return BINDING_HOLDS if weight > 0 else ALL_HOLDS


def _outward_terms(shape: Shape) -> Iterator[WeightedTerm]:
    """The terms of a pod that bear on where other pods go."""
    yield from ((_REPELS, term) for term in shape.anti_affinity)
    yield from shape.preferred_pods


def _terms_on(row: NodeRow) -> frozenset[WeightedTerm]:
    shapes = [pod.shape for pod in row.pods if pod.shape.anti_affinity or pod.shape.preferred_pods]
    return frozenset(term for shape in shapes for term in _outward_terms(shape))


def _pods_with_term(row: NodeRow, term: WeightedTerm) -> int:
    return sum(term in _outward_terms(pod.shape) for pod in pods_on(row, _counted(term[0])))
