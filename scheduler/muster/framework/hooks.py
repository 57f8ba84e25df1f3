"""The functions that a plugin can add. Per-node forms are turned into array forms here."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct

from muster.framework.columns import Mask, Scores
from muster.framework.config import PluginOption
from muster.framework.hints import Change, Depends
from muster.framework.plans import BindContext, QueuedGang
from muster.framework.rows import NodeRow
from muster.framework.snapshot import Catalog, Nodes
from muster.model.causes import Cause
from muster.model.pods import Pod

GangOrderFn: TypeAlias = Callable[[QueuedGang], tuple[float, ...]]
PrePredicateFn: TypeAlias = Callable[[Pod], Cause | None]
PredicateFn: TypeAlias = Callable[[Pod, NodeRow], str | None]
BatchPredicateFn: TypeAlias = Callable[[Pod, Nodes], Mapping[str, Mask]]
NodeOrderFn: TypeAlias = Callable[[Pod, NodeRow], float]
BatchNodeOrderFn: TypeAlias = Callable[[Pod, Nodes], Scores]
NodeReduceFn: TypeAlias = Callable[[Pod, Scores], Scores]
PreBindFn: TypeAlias = Callable[[BindContext, Catalog], Cause | None]
# Returns None where the hook has nothing to say about the pod, and is then not called.
DependsFn: TypeAlias = Callable[[Pod], Depends | None]


class Hook(Struct, frozen=True, eq=False):
    """An array-form function that judges nodes."""

    plugin: str
    fn: Callable[[Pod, Nodes], Any]
    depends: DependsFn | None
    mapped: bool = False  # Its scores pass through its plugin's reduce function.


class Hooks:
    """What plugins have added. Each function belongs to the plugin being initialised."""

    def __init__(self) -> None:
        self._adding = PluginOption("")
        self._gang_order_fns: list[tuple[str, GangOrderFn]] = []
        self._pre_predicate_fns: list[tuple[str, PrePredicateFn]] = []
        self._predicates: list[Hook] = []
        self._scorers: list[Hook] = []
        self._reduce_fns: dict[str, NodeReduceFn] = {}
        self._pre_bind_fns: dict[str, PreBindFn] = {}
        self._wake_hints: dict[str, Change] = {}

    def wake_on(self, changes: Change) -> None:
        """Name all that can turn this plugin's refusal into a pass, besides an edit of the gang.

        Without this, a gang that it refused is tried after any change, and after a back-off.
        """
        self._wake_hints[self._adding.name] = changes

    def add_gang_order_fn(self, fn: GangOrderFn) -> None:
        """`fn` gives a sort key: lower goes first, and a later plugin only breaks ties."""
        self._gang_order_fns.append((self._adding.name, fn))

    def add_pre_predicate_fn(self, fn: PrePredicateFn) -> None:
        """`fn` gives a cause to keep a pod off every node, or None."""
        if self._adding.enable_predicate:
            self._pre_predicate_fns.append((self._adding.name, fn))

    def add_predicate_fn(self, fn: PredicateFn, depends: DependsFn | None = None) -> None:
        """`fn` gives the reason why a pod may not run on one node, or None."""

        def refusals(pod: Pod, nodes: Nodes) -> Mapping[str, Mask]:
            refused: dict[str, Mask] = defaultdict(lambda: np.zeros(len(nodes), np.bool_))
            for at, row in enumerate(nodes):
                reason = fn(pod, row)
                if isinstance(reason, str):
                    refused[reason][at] = True
                elif reason is not None:
                    raise TypeError(f"a predicate must return a reason or None, not {reason!r}")
            return refused

        self.add_batch_predicate_fn(refusals, depends)

    def add_batch_predicate_fn(
        self, fn: BatchPredicateFn, depends: DependsFn | None = None
    ) -> None:
        """`fn` gives, for each of its reasons, a mask of the nodes that it refuses for it."""
        if self._adding.enable_predicate:
            self._predicates.append(Hook(self._adding.name, fn, depends))

    def add_node_order_fn(self, fn: NodeOrderFn, depends: DependsFn | None = None) -> None:
        """`fn` scores one node. The node with the highest sum of all scores wins."""
        self.add_batch_node_order_fn(_for_each_node(fn), depends)

    def add_batch_node_order_fn(
        self, fn: BatchNodeOrderFn, depends: DependsFn | None = None
    ) -> None:
        """`fn` scores many nodes. With no `depends`, it gets exactly those that the pod fits."""
        if self._adding.enable_node_order:
            self._scorers.append(Hook(self._adding.name, fn, depends))

    def add_node_map_fn(self, fn: NodeOrderFn, depends: DependsFn | None = None) -> None:
        """`fn` gives one node a raw score, for this plugin's reduce function."""
        if self._adding.enable_node_order:
            self._scorers.append(Hook(self._adding.name, _for_each_node(fn), depends, mapped=True))

    def add_node_reduce_fn(self, fn: NodeReduceFn) -> None:
        """`fn` turns the raw scores of the nodes that a pod fits into final ones."""
        self._reduce_fns[self._adding.name] = fn

    def add_pre_bind_fn(self, fn: PreBindFn) -> None:
        """`fn` gets each bind context that this plugin extended, until it returns None.

        While it returns a cause, no pod of the plan is bound; it is asked again when the catalog
        changes. A cause with the reason `SchedulerError` abandons the plan.
        """
        self._pre_bind_fns[self._adding.name] = fn


def _for_each_node(fn: NodeOrderFn) -> BatchNodeOrderFn:
    return lambda pod, nodes: np.array([float(fn(pod, row)) for row in nodes], np.float64)
