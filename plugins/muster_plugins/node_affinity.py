"""Node selectors, required and preferred node affinity, and the features that a node declares.

`muster.model.selectors` owns the rules of matching. This module applies them to arrays of nodes.
"""

from collections.abc import Iterable

import numpy as np

from muster.framework import (
    Change,
    Counts,
    Depends,
    Framework,
    Groups,
    Mask,
    Nodes,
    Plugin,
    Pod,
    Scope,
    Scores,
)
from muster.model.nodes import Node
from muster.model.selectors import NodeTerm, Requirement, integer

_FULL_SCORE = 200.0
_UNLISTED = "\0"  # A label value that no requirement names.


class NodeAffinity(Plugin):
    by_template = True

    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_batch_predicate_fn(_refusals, _required)
        framework.add_batch_node_order_fn(_scores, _preferred)
        framework.wake_on(Change.NODE_LABELS)


def selected_by(pod: Pod, nodes: Nodes) -> Mask:
    """The nodes that pass the pod's selector and its required node affinity."""
    selector, terms = pod.shape.node_selector, pod.shape.required_nodes

    def compute(rows: Counts) -> Mask:
        some = Nodes(nodes.snapshot, rows)
        mask = np.ones(len(rows), np.bool_) & _Matcher(some).all_of(selector.requirements)
        return mask if terms is None else mask & matching_any(terms, some)

    # Topology spread asks again for each member that it places.
    table = nodes.snapshot.table
    return table.selections[selector, terms].read(table.node_stamps, compute)[nodes.rows]


def matching_any(terms: Iterable[NodeTerm], nodes: Nodes) -> Mask:
    mask, matcher = np.zeros(len(nodes), np.bool_), _Matcher(nodes)
    for term in terms:
        if (matching := matcher.term(term)) is not False:
            mask |= matching
    return mask


class _Matcher:
    """Reads each label once, so that an expression costs a few array operations whatever it is.

    An expression on a label that no node has costs none: its verdict is one boolean for them all.
    """

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._keys = nodes.snapshot.table.label_keys
        self._labels: dict[str, Groups] = {}
        self._numbers: dict[str, tuple[Mask, Counts]] = {}

    def term(self, term: NodeTerm) -> Mask | bool:
        mask = self.all_of(term.match_expressions)
        if mask is False or not term.can_match:
            return False
        for field in term.match_fields:
            mask &= _accepted(field, self._nodes.group(_name))
        return mask

    def all_of(self, requirements: Iterable[Requirement]) -> Mask | bool:
        mask: Mask | bool = True
        for each in requirements:
            if each.key not in self._keys:
                if not each.accepts(None):
                    return False
            elif each.bound is None:
                mask &= _accepted(each, self._label(each.key))
            else:
                is_number, numbers = self._number(each.key)
                above = each.operator == "Gt"
                mask &= is_number & (numbers > each.bound if above else numbers < each.bound)
        return mask

    def _label(self, key: str) -> Groups:
        if key not in self._labels:
            self._labels[key] = self._nodes.label(key)
        return self._labels[key]

    def _number(self, key: str) -> tuple[Mask, Counts]:
        if key not in self._numbers:
            groups = self._label(key)
            is_number = groups.where(lambda value: integer(value) is not None)
            self._numbers[key] = is_number, groups.map(lambda value: integer(value) or 0)
        return self._numbers[key]


def _accepted(requirement: Requirement, groups: Groups) -> Mask:
    """Without a bound, a requirement tells apart only its values, any other value and no label."""
    codes = groups.code_of
    verdicts = np.full(len(codes), requirement.accepts(_UNLISTED))
    if listed := [codes[value] for value in filter(codes.__contains__, requirement.values)]:
        verdicts[listed] = requirement.accepts(requirement.values[0])
    if None in codes:
        verdicts[codes[None]] = requirement.accepts(None)
    return verdicts[groups.codes]


def _name(node: Node) -> str:
    return node.name


def _required(pod: Pod) -> Depends | None:
    shape = pod.shape
    selects = shape.node_selector.requirements or shape.required_nodes is not None
    if not (selects or shape.node_features):
        return None
    return Depends(Scope.NODE, (shape.node_selector, shape.required_nodes, shape.node_features))


def _refusals(pod: Pod, nodes: Nodes) -> dict[str, Mask]:
    selected = selected_by(pod, nodes)
    refusals = {"node(s) didn't match Pod's node affinity/selector": ~selected}
    for feature in pod.shape.node_features:
        declared = nodes.group(_features).where({feature}.issubset)
        refusals[f"node(s) didn't declare the feature {feature}"] = selected & ~declared
        selected = selected & declared
    return refusals


def _features(node: Node) -> tuple[str, ...]:
    return node.features


def _preferred(pod: Pod) -> Depends | None:
    return Depends(Scope.NODE, pod.shape.preferred_nodes) if pod.shape.preferred_nodes else None


def _scores(pod: Pod, nodes: Nodes) -> Scores:
    scores, matcher = np.zeros(len(nodes)), _Matcher(nodes)
    for weight, term in pod.shape.preferred_nodes:
        scores += weight * matcher.term(term)
    # The lightest term alone earns a full score, so that no stated preference loses to packing.
    return scores * (_FULL_SCORE / max(1, min(weight for weight, _ in pod.shape.preferred_nodes)))
