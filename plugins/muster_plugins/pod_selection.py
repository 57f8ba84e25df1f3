"""Counts the pods that a selector picks, by node and by topology domain."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from functools import reduce
from operator import and_

import numpy as np
from msgspec import Struct

from muster.framework import Counts, HoldKind, Mask, NodeRow, Nodes, Pod, PodIndex
from muster.model.selectors import LabelSelector, Requirement

# The kinds of hold whose pods are counted, beside the pods that are bound or on the draft.
# Every hold repels. None may satisfy a rule, since its pod may never be bound.
ALL_HOLDS = frozenset(HoldKind)
BINDING_HOLDS = frozenset([HoldKind.BINDING])
WAITING_HOLDS = ALL_HOLDS - BINDING_HOLDS
NO_HOLDS: frozenset[HoldKind] = frozenset()

FEW_ROWS = 8  # Up to this many, a look at their pods is cheaper than the index.
# The index's topics. Each label key is one too, and cannot be mistaken for a number.
_NAMESPACE, _LABEL_KEY, _HOLD, _TERMINATING = range(4)


class PodFilter(Struct, frozen=True, cache_hash=True):
    selector: LabelSelector | None  # None matches no pod.
    namespaces: frozenset[str]
    counts_terminating: bool = True

    def matches(self, pod: Pod) -> bool:
        return (
            pod.namespace in self.namespaces
            and self.selector is not None
            and (self.counts_terminating or not pod.terminating)
            and self.selector.matches(pod.labels)
        )


def pods_on(row: NodeRow, holds: frozenset[HoldKind]) -> Iterable[Pod]:
    """The pods that are assigned to a node, and those of some kinds of hold."""
    return (*row.assigned, *(hold.pod for hold in row.holds.values() if hold.kind in holds))


def matching_pods(
    nodes: Nodes, holds: frozenset[HoldKind], *filters: PodFilter, any_one: bool = False
) -> Counts:
    """For each node, how many of its pods pass all the filters, or `any_one` of them."""
    snapshot, combine = nodes.snapshot, any if any_one else all

    def count(row: NodeRow) -> int:
        return sum(combine(each.matches(pod) for each in filters) for pod in pods_on(row, holds))

    def compute(rows: Counts) -> Counts:
        if len(rows) * len(filters) <= FEW_ROWS:
            return np.array([*map(count, Nodes(snapshot, rows))], np.int64)
        index = snapshot.pods_by(_keys)
        passing = [_passing(index, each) for each in filters]
        found = _union(passing) if any_one else reduce(and_, passing)
        for kind in index[_HOLD].keys() - holds:
            found = found - index[_HOLD][kind]
        return index.per_row(found)[rows]

    column = snapshot.table.selections[holds, filters, any_one]
    return column.read(snapshot.stamps, compute)[nodes.rows]


def has_label(nodes: Nodes, key: str) -> Mask:
    return nodes.label(key).known


def in_domain(nodes: Nodes, key: str, counts: Counts) -> Counts:
    """For each node, the sum over the nodes that share its value of a label; 0 if it has none."""
    if not counts.any():
        return np.zeros(len(nodes), np.int64)
    domains = nodes.label(key)
    return domains.total(counts) * domains.known


def _keys(pod: Pod, hold: HoldKind | None) -> Iterator[tuple[Hashable, Hashable]]:
    yield _NAMESPACE, pod.namespace
    yield from pod.labels.items()
    yield from ((_LABEL_KEY, key) for key in pod.labels)
    if hold is not None:
        yield _HOLD, hold
    if pod.terminating:
        yield _TERMINATING, True


def _passing(index: PodIndex, pods: PodFilter) -> Set[int]:
    if pods.selector is None:
        return set()
    wanted: list[Set[int]] = []
    unwanted = [] if pods.counts_terminating else [*index[_TERMINATING].values()]
    for each in pods.selector.requirements:
        (unwanted if each.accepts(None) else wanted).append(_unlike_unlabelled(index, each))
    namespaces = _listed(index[_NAMESPACE], pods.namespaces)
    if wanted:
        labelled = reduce(and_, sorted(wanted, key=len))
        namespaces = [labelled & each for each in namespaces]
    return _union(namespaces).difference(*unwanted)


def _unlike_unlabelled(index: PodIndex, requirement: Requirement) -> Set[int]:
    """The pods on which a requirement's verdict is not the one for a pod that lacks the label."""
    by_value = index[requirement.key]
    match requirement.operator, requirement.values:
        case "In" | "NotIn", values:
            return _union(_listed(by_value, values))
        case "Exists" | "DoesNotExist", ():
            return index[_LABEL_KEY].get(requirement.key, set())
    return _union(pods for value, pods in by_value.items() if requirement.accepts(value))


def _listed(by_value: Mapping[str, Set[int]], values: Iterable[str]) -> list[Set[int]]:
    return [by_value[value] for value in by_value.keys() & values]


def _union(sets: Iterable[Set[int]]) -> set[int]:
    return set[int]().union(*sets)
