"""Inter-pod affinity and anti-affinity, both those of the pod to place and those of its peers."""

from collections.abc import Hashable, Iterable
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec import Struct

from muster.framework import (
    Change,
    Depends,
    Framework,
    HoldKind,
    Mask,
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
)
from muster_plugins.pod_terms import REPELS, OutwardTerms, WeightedTerm, counted_holds, uses_of

K = TypeVar("K")
V = TypeVar("V")

_FULL_SCORE = 200.0
_TERMS = "podaffinity/terms"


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


class _Preferences(NamedTuple):
    own: tuple[tuple[int, _Rule], ...]
    others: frozenset[WeightedTerm]  # Other pods' terms that match the pod.


class PodAffinity(Plugin):
    by_template = True

    def on_plugin_init(self, framework: Framework) -> None:
        self._framework = framework
        framework.add_batch_predicate_fn(self._refusals, self._required)
        framework.add_batch_node_order_fn(self._scores, self._preferred)
        pods = Change.POD_PLACED | Change.POD_RELEASED | Change.POD_CHANGED
        framework.wake_on(pods | Change.NODE_LABELS | Change.NODE_REMOVED | Change.NAMESPACE)

    def on_cycle_start(self, framework: Framework) -> None:
        members = [pod for demand in framework.context.demands for pod in demand.pods]
        shapes = {pod.shape for pod in members if pod.shape.has_pod_terms}
        if shapes or framework.snapshot.has_pod_terms:
            framework.cycle_state[_TERMS] = _Terms(framework.snapshot, members, shapes)

    @property
    def _terms(self) -> "_Terms | None":
        """Kept with the cycle, since one that looks for moves has further cycles inside it."""
        return self._framework.cycle_state.get(_TERMS)

    def _required(self, pod: Pod) -> Depends | None:
        return terms.depends(pod) if (terms := self._terms) else None

    def _preferred(self, pod: Pod) -> Depends | None:
        preferences = terms.preferences(pod) if (terms := self._terms) else None
        return Depends(Scope.CLUSTER, preferences) if preferences and any(preferences) else None

    def _refusals(self, pod: Pod, nodes: Nodes) -> dict[str, Mask]:
        assert self._terms is not None
        required, everywhere = self._terms.requirements(pod), nodes.snapshot.nodes
        # A pod that is being bound satisfies nobody yet, but nobody else may be the first.
        apart = _unsatisfied(required, everywhere, NO_HOLDS)
        apart |= _unsatisfied(required, everywhere, BINDING_HOLDS)
        clash, repelled = np.zeros((2, len(everywhere)), np.bool_)
        for key, filters in _grouped((e.topology_key, e.pods) for e in required.anti_affinity):
            counts = matching_pods(everywhere, ALL_HOLDS, *filters, any_one=True)
            clash |= in_domain(everywhere, key, counts) > 0
        for key, terms in _grouped((term.topology_key, term) for term in required.repelled_by):
            counts = uses_of(everywhere, REPELS, frozenset(terms))
            repelled |= in_domain(everywhere, key, counts) > 0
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
            counts = matching_pods(everywhere, counted_holds(weight), rule.pods)
            scores += weight * in_domain(everywhere, rule.topology_key, counts)
        for (weight, key), terms in _grouped(((w, e.topology_key), e) for w, e in others):
            counts = uses_of(everywhere, weight, frozenset(terms))
            scores += weight * in_domain(everywhere, key, counts)
        # The lightest term alone earns a full score, so that no stated preference loses to packing.
        lightest = min(abs(weight) for weight, _ in (*own, *others))
        return scores[nodes.rows] * (_FULL_SCORE / lightest)


class _Terms:
    """The terms in play during one cycle, and what they mean for each member."""

    def __init__(self, snapshot: Snapshot, members: list[Pod], shapes: set[Shape]) -> None:
        self._snapshot = snapshot
        self._members = members
        self._outward = OutwardTerms(snapshot, shapes)
        self._attracting = {term for shape in shapes for term in shape.affinity}
        self._meanings: dict[Hashable, tuple[_Requirements, _Preferences]] = {}
        self._rule = cache(self._resolve)
        self._is_per_node = cache(self._no_value_shared)
        self._may_be_attracted = cache(self._some_member_attracts)

    def requirements(self, pod: Pod) -> _Requirements:
        return self._meaning(pod)[0]

    def preferences(self, pod: Pod) -> _Preferences:
        return self._meaning(pod)[1]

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

    def _meaning(self, pod: Pod) -> tuple[_Requirements, _Preferences]:
        shape = pod.shape
        if (key := (shape, pod.namespace, *pod.labels.items())) not in self._meanings:
            affinity = tuple(map(self._rule, shape.affinity))
            others = [each for each in self._outward.candidates(pod) if self._picks(each[1], pod)]
            required = _Requirements(
                affinity,
                all(rule.pods.matches(pod) for rule in affinity),
                tuple(map(self._rule, shape.anti_affinity)),
                frozenset(term for weight, term in others if weight == REPELS),
                frozenset(term for term in self._attracting if self._picks(term, pod)),
            )
            own = tuple((weight, self._rule(term)) for weight, term in shape.preferred_pods)
            preferred = frozenset(each for each in others if each[0] != REPELS)
            self._meanings[key] = required, _Preferences(own, preferred)
        return self._meanings[key]

    def _picks(self, term: PodTerm, member: Pod) -> bool:
        """As the term's rule would, but with no look at the other namespaces."""
        if term.selector is None or not term.selector.matches(member.labels):
            return False
        if member.namespace in term.namespaces or (selector := term.namespace_selector) is None:
            return member.namespace in term.namespaces
        known = self._snapshot.catalog.of(Namespace).get(member.namespace)
        return selector.matches(known.labels) if known else not selector.requirements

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


def _grouped(pairs: Iterable[tuple[K, V]]) -> Iterable[tuple[K, list[V]]]:
    groups: dict[K, list[V]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups.items()
