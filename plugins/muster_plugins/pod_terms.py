"""Finds the terms of other pods that bear on a pod, without a look at every term.

Each term is filed under something that any pod must have in order to match it.
"""

from collections.abc import Hashable, Iterable, Iterator
from itertools import product
from typing import TypeAlias

import numpy as np

from muster.framework import Counts, HoldKind, NodeRow, Nodes, Pod, Snapshot
from muster.model.constraints import PodTerm, Shape
from muster_plugins.pod_selection import ALL_HOLDS, BINDING_HOLDS, FEW_ROWS, pods_on

REPELS = 0  # In place of a weight, marks a required anti-affinity term.
_MOST_VALUES = 8  # A term that lists more is filed under its label's key alone.

WeightedTerm: TypeAlias = tuple[int, PodTerm]


class OutwardTerms:
    """The terms that bear on where other pods go: those on the nodes, and those of some shapes."""

    def __init__(self, snapshot: Snapshot, shapes: Iterable[Shape]) -> None:
        self._snapshot = snapshot
        self._of_shapes: dict[Hashable, set[WeightedTerm]] = {}
        for term in {term for shape in shapes for term in _outward(shape)}:
            for heading in _headings(term[1]):
                self._of_shapes.setdefault(heading, set()).add(term)

    def candidates(self, pod: Pod) -> set[WeightedTerm]:
        """All that match the pod, and perhaps others."""
        index, found = self._snapshot.pods_by(_keys), set[WeightedTerm]()
        for heading in product((pod.namespace, None), (None, *pod.labels, *pod.labels.items())):
            found.update(index[heading], self._of_shapes.get(heading, ()))
        return found


def counted_holds(weight: int) -> frozenset[HoldKind]:
    """Every hold repels, but only a pod that is being bound attracts."""
    return BINDING_HOLDS if weight > 0 else ALL_HOLDS


def uses_of(nodes: Nodes, weight: int, terms: frozenset[PodTerm]) -> Counts:
    """For each node, how often its pods have one of these terms, with this weight."""
    snapshot = nodes.snapshot

    def count(row: NodeRow) -> int:
        shapes = (pod.shape for pod in pods_on(row, counted_holds(weight)))
        return sum(w == weight and term in terms for each in shapes for w, term in _outward(each))

    def compute(rows: Counts) -> Counts:
        if len(rows) <= FEW_ROWS:
            return np.array([*map(count, Nodes(snapshot, rows))], np.int64)
        index, numbers = snapshot.pods_by(_keys), list[int]()
        for term in terms:
            numbers += index[_headings(term)[0]].get((weight, term), ())
        return index.per_row(numbers)[rows]

    return snapshot.table.selections[weight, terms].read(snapshot.stamps, compute)[nodes.rows]


def _keys(pod: Pod, hold: HoldKind | None) -> Iterator[tuple[Hashable, Hashable]]:
    if pod.shape.anti_affinity or pod.shape.preferred_pods:
        for weight, term in _outward(pod.shape):
            counts = hold is None or hold in counted_holds(weight)
            yield from ((heading, (weight, term)) for heading in _headings(term) if counts)


def _outward(shape: Shape) -> set[WeightedTerm]:
    return {*((REPELS, term) for term in shape.anti_affinity), *shape.preferred_pods}


def _headings(term: PodTerm) -> list[Hashable]:
    """Each is a namespace or None for any, with a label, a label's key, or None for any labels."""
    only_one = len(term.namespaces) == 1 and term.namespace_selector is None
    namespace = min(term.namespaces) if only_one else None
    requirements = term.selector.requirements if term.selector else ()
    for each in requirements:
        if each.operator == "In" and 0 < len(each.values) <= _MOST_VALUES:
            return [(namespace, (each.key, value)) for value in each.values]
    return [(namespace, next((each.key for each in requirements if not each.accepts(None)), None))]
