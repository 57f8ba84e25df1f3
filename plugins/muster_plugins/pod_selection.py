"""Counts the pods that a selector picks, by node and by topology domain."""

from collections.abc import Iterable

from msgspec import Struct

from muster.framework import Counts, HoldKind, Mask, NodeRow, Nodes, Pod
from muster.model.selectors import LabelSelector

# The kinds of hold whose pods are counted, beside the pods that are bound or on the draft.
# Every hold repels. None may satisfy a rule, since its pod may never be bound.
ALL_HOLDS = frozenset(HoldKind)
BINDING_HOLDS = frozenset([HoldKind.BINDING])
WAITING_HOLDS = ALL_HOLDS - BINDING_HOLDS
NO_HOLDS: frozenset[HoldKind] = frozenset()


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


def matching_pods(nodes: Nodes, holds: frozenset[HoldKind], *filters: PodFilter) -> Counts:
    """For each node, how many of its pods pass all the filters."""
    return nodes.measure(_count, holds, filters)


def has_label(nodes: Nodes, key: str) -> Mask:
    return ~nodes.label(key).among([None])


def in_domain(nodes: Nodes, key: str, counts: Counts) -> Counts:
    """For each node, the sum over the nodes that share its value of a label; 0 if it has none."""
    return nodes.label(key).total(counts) * has_label(nodes, key)


def _count(row: NodeRow, holds: frozenset[HoldKind], filters: tuple[PodFilter, ...]) -> int:
    return sum(all(each.matches(pod) for each in filters) for pod in pods_on(row, holds))
