"""Topology spread constraints.

A waiting gang's hold adds to its own domain's count, but never raises the minimum. A node must pass
both with and without the pods that are being bound, as with kube-scheduler's nominated pods.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from muster.framework import (
    Change,
    Counts,
    Depends,
    Framework,
    HoldKind,
    Mask,
    Nodes,
    Plugin,
    Pod,
    Scope,
    Scores,
)
from muster.model.constraints import SpreadConstraint
from muster_plugins.node_affinity import selected_by
from muster_plugins.pod_selection import (
    ALL_HOLDS,
    BINDING_HOLDS,
    NO_HOLDS,
    WAITING_HOLDS,
    PodFilter,
    in_domain,
    matching_pods,
)
from muster_plugins.taints import has_untolerated_taint

_REASON = "node(s) didn't match pod topology spread constraints"
_PENALTY_PER_POD = 200.0
_NO_DOMAIN = [2**31] * 2  # Stand in for the two least counts where there are fewer domains.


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
    for constraint, eligible in _eligible(pod, constraints, everywhere, labelled):
        count = partial(_domain_counts, pod, constraint, everywhere, eligible)
        if constraint.max_skew > 0 and not count(ALL_HOLDS).any():
            continue  # The first pod skews no domain by more than one.
        groups = everywhere.label(constraint.topology_key)
        domains = np.full(len(groups.code_of), -1)
        domains[groups.codes[eligible]] = eligible.nonzero()[0]
        domains = domains[domains >= 0]  # A node of each.
        for repelling, certain in ((ALL_HOLDS, BINDING_HOLDS), (WAITING_HOLDS, NO_HOLDS)):
            skew = count(repelling) + _counts_itself(pod, constraint)
            if len(domains) >= constraint.min_domains:
                skew -= _least_elsewhere(count(certain), domains)
            skewed |= skew > constraint.max_skew
    return {
        f"{_REASON} (missing required label)": ~labelled[nodes.rows],
        _REASON: (skewed & labelled)[nodes.rows],
    }


def _scores(pod: Pod, nodes: Nodes) -> Scores:
    everywhere, constraints = nodes.snapshot.nodes, _constraints(pod, required=False)
    labelled = _labelled(everywhere, constraints)
    crowding = np.zeros(len(everywhere))
    for constraint, eligible in _eligible(pod, constraints, everywhere, labelled):
        crowding += _domain_counts(pod, constraint, everywhere, eligible, ALL_HOLDS)
    crowding[~labelled] = crowding.max(initial=0) + 1
    return crowding[nodes.rows] * -_PENALTY_PER_POD


def _least_elsewhere(counts: Counts, domains: Counts) -> Counts:
    """For each node, the lowest count of any other domain. No domain is skewed against itself."""
    least, second = np.partition(np.append(counts[domains], _NO_DOMAIN), 1)[:2].tolist()
    return np.where(counts == least, int(second), int(least))


def _labelled(nodes: Nodes, constraints: list[SpreadConstraint]) -> Mask:
    """The nodes that have every constraint's key."""
    keys, table = frozenset(each.topology_key for each in constraints), nodes.snapshot.table

    def compute(rows: Counts) -> Mask:
        some = Nodes(nodes.snapshot, rows)
        return np.array([row.node.labels.keys() >= keys for row in some], np.bool_)

    return table.selections[keys].read(table.node_stamps, compute)[nodes.rows]


def _eligible(
    pod: Pod, constraints: list[SpreadConstraint], nodes: Nodes, labelled: Mask
) -> Iterator[tuple[SpreadConstraint, Mask]]:
    """Each constraint, with the nodes that it counts."""
    selected = selected_by(pod, nodes)
    honours_taints = any(each.honours_taints for each in constraints)
    tolerated = ~has_untolerated_taint(pod, nodes) if honours_taints else labelled
    for constraint in constraints:
        mask = labelled & selected if constraint.honours_node_affinity else labelled
        yield constraint, mask & tolerated if constraint.honours_taints else mask


def _domain_counts(
    pod: Pod, constraint: SpreadConstraint, nodes: Nodes, eligible: Mask, holds: frozenset[HoldKind]
) -> Counts:
    # Here, unlike anywhere else, an empty selector matches no pod.
    selector = (
        constraint.selector if constraint.selector and constraint.selector.requirements else None
    )
    peers = PodFilter(selector, frozenset([pod.namespace]), counts_terminating=False)
    return in_domain(nodes, constraint.topology_key, matching_pods(nodes, holds, peers) * eligible)


def _counts_itself(pod: Pod, constraint: SpreadConstraint) -> bool:
    return constraint.selector is not None and constraint.selector.matches(pod.labels)
