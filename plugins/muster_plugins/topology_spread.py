"""Topology spread constraints."""

import numpy as np

from muster.framework import (
    Change,
    Counts,
    Depends,
    Framework,
    Mask,
    Nodes,
    Plugin,
    Pod,
    Scope,
    Scores,
)
from muster.model.constraints import SpreadConstraint
from muster_plugins.node_affinity import selected_by
from muster_plugins.pod_selection import PodFilter, has_label, in_domain, matching_pods
from muster_plugins.taints import has_untolerated_taint

_REASON = "node(s) didn't match pod topology spread constraints"
_PENALTY_PER_POD = 200.0


class TopologySpread(Plugin):
    by_template = True

    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_batch_predicate_fn(_refusals, lambda pod: _depends(pod, required=True))
        framework.add_batch_node_order_fn(_scores, lambda pod: _depends(pod, required=False))
        pods = Change.POD_PLACED | Change.POD_RELEASED | Change.POD_CHANGED
        framework.wake_on(pods | Change.NODE_LABELS | Change.NODE_TAINTS | Change.NODE_REMOVED)


def _constraints(pod: Pod, *, required: bool) -> list[SpreadConstraint]:
    return [each for each in pod.shape.spread if each.required == required]


def _depends(pod: Pod, *, required: bool) -> Depends | None:
    if not pod.shape.spread or not (constraints := _constraints(pod, required=required)):
        return None
    counts_itself = tuple(_counts_itself(pod, each) for each in constraints)
    # Not the whole shape: the names of its claims would set each member apart.
    shape = pod.shape
    eligibility = shape.node_selector, shape.required_nodes, shape.tolerations
    key = pod.namespace, tuple(constraints), counts_itself, eligibility
    return Depends(Scope.CLUSTER, key, relaxes=True)


def _refusals(pod: Pod, nodes: Nodes) -> dict[str, Mask]:
    everywhere, constraints = nodes.snapshot.nodes, _constraints(pod, required=True)
    labelled = _labelled(everywhere, constraints)
    skewed = np.zeros(len(everywhere), np.bool_)
    for constraint in constraints:
        eligible = labelled & _eligible(pod, constraint, everywhere)
        counts = _domain_counts(pod, constraint, everywhere, eligible)
        domains = np.unique(everywhere.label(constraint.topology_key).codes[eligible])
        least = counts[eligible].min() if len(domains) >= constraint.min_domains else 0
        skewed |= counts + _counts_itself(pod, constraint) - least > constraint.max_skew
    return {
        f"{_REASON} (missing required label)": ~labelled[nodes.rows],
        _REASON: (skewed & labelled)[nodes.rows],
    }


def _scores(pod: Pod, nodes: Nodes) -> Scores:
    everywhere, constraints = nodes.snapshot.nodes, _constraints(pod, required=False)
    labelled = _labelled(everywhere, constraints)
    crowding = np.zeros(len(everywhere))
    for constraint in constraints:
        eligible = labelled & _eligible(pod, constraint, everywhere)
        crowding += _domain_counts(pod, constraint, everywhere, eligible)
    crowding[~labelled] = crowding.max(initial=0) + 1
    return crowding[nodes.rows] * -_PENALTY_PER_POD


def _labelled(nodes: Nodes, constraints: list[SpreadConstraint]) -> Mask:
    mask = np.ones(len(nodes), np.bool_)
    for constraint in constraints:
        mask &= has_label(nodes, constraint.topology_key)
    return mask


def _eligible(pod: Pod, constraint: SpreadConstraint, nodes: Nodes) -> Mask:
    mask = np.ones(len(nodes), np.bool_)
    if constraint.honours_node_affinity:
        mask &= selected_by(pod, nodes)
    if constraint.honours_taints:
        mask &= ~has_untolerated_taint(pod, nodes)
    return mask


def _domain_counts(pod: Pod, constraint: SpreadConstraint, nodes: Nodes, eligible: Mask) -> Counts:
    # Here, unlike anywhere else, an empty selector matches no pod.
    selector = (
        constraint.selector if constraint.selector and constraint.selector.requirements else None
    )
    peers = PodFilter(selector, frozenset([pod.namespace]), counts_terminating=False)
    return in_domain(nodes, constraint.topology_key, matching_pods(nodes, peers) * eligible)


def _counts_itself(pod: Pod, constraint: SpreadConstraint) -> bool:
    return constraint.selector is not None and constraint.selector.matches(pod.labels)
