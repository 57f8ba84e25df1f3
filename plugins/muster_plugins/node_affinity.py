"""Node selectors, and required and preferred node affinity."""

from collections.abc import Iterable

import numpy as np

from muster.framework import (
    Change,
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
from muster.model.selectors import NodeTerm, Requirement

_FULL_SCORE = 200.0


class NodeAffinity(Plugin):
    by_template = True

    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_batch_predicate_fn(_refusals, _required)
        framework.add_batch_node_order_fn(_scores, _preferred)
        framework.wake_on(Change.NODE_LABELS)


def selected_by(pod: Pod, nodes: Nodes) -> Mask:
    """The nodes that pass the pod's selector and its required node affinity."""
    mask = matching_labels(pod.shape.node_selector.requirements, nodes)
    if pod.shape.required_nodes is not None:
        mask &= matching_any(pod.shape.required_nodes, nodes)
    return mask


def matching_any(terms: Iterable[NodeTerm], nodes: Nodes) -> Mask:
    mask = np.zeros(len(nodes), np.bool_)
    for term in terms:
        if term.match_expressions or term.match_fields:
            matches = matching_labels(term.match_expressions, nodes)
            for field in term.match_fields:
                well_formed = field.key == "metadata.name" and len(field.values) == 1
                matches &= well_formed and _accepted(field, nodes.group(_name))
            mask |= matches
    return mask


def matching_labels(requirements: Iterable[Requirement], nodes: Nodes) -> Mask:
    mask = np.ones(len(nodes), np.bool_)
    for requirement in requirements:
        mask &= _accepted(requirement, nodes.label(requirement.key))
    return mask


def _accepted(requirement: Requirement, groups: Groups) -> Mask:
    # Looking values up spares a test of every distinct value, and host names are all distinct.
    if requirement.operator == "In":
        return groups.among(requirement.values)
    if requirement.operator == "NotIn" and requirement.values:
        return ~groups.among(requirement.values)
    return groups.where(requirement.accepts)


def _name(node: Node) -> str:
    return node.name


def _required(pod: Pod) -> Depends | None:
    shape = pod.shape
    if not shape.node_selector.requirements and shape.required_nodes is None:
        return None
    return Depends(Scope.NODE, (shape.node_selector, shape.required_nodes))


def _refusals(pod: Pod, nodes: Nodes) -> dict[str, Mask]:
    return {"node(s) didn't match Pod's node affinity/selector": ~selected_by(pod, nodes)}


def _preferred(pod: Pod) -> Depends | None:
    return Depends(Scope.NODE, pod.shape.preferred_nodes) if pod.shape.preferred_nodes else None


def _scores(pod: Pod, nodes: Nodes) -> Scores:
    scores = np.zeros(len(nodes))
    for weight, term in pod.shape.preferred_nodes:
        scores += weight * matching_any([term], nodes)
    # The lightest term alone earns a full score, so that no stated preference loses to packing.
    return scores * (_FULL_SCORE / max(1, min(weight for weight, _ in pod.shape.preferred_nodes)))
