"""All the predicates and scores that apply to one pod, run over arrays and cached as declared."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import partial, reduce
from operator import or_
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from muster.framework.columns import Column, Mask, Recent, Rows, Scores
from muster.framework.guard import Stopwatch
from muster.framework.hints import Depends, Scope
from muster.framework.hooks import CardOrderFn, Hook, Judging, cards_with_room
from muster.framework.rows import NodeRow
from muster.framework.snapshot import FEW_ROWS, Nodes, Snapshot
from muster.model.gpus import GPU, Cards
from muster.model.pods import Pod
from muster.model.profiles import requested_profiles

Values: TypeAlias = NDArray[Any]
Evaluate: TypeAlias = Callable[[Hook, Pod, Nodes], Values]

_LEAST_MERIT = -1e300  # A score may be minus infinity too, but refuses no node.


class PodEvaluator:
    """Judges nodes for a pod, and so for every pod with an equal `signature`."""

    def __init__(
        self, pod: Pod, hooks: Judging, results: Recent[Column], stopwatch: Stopwatch
    ) -> None:
        self.pod = pod
        self._hooks = hooks
        self._results = results
        self._call = stopwatch.call
        self._predicates = self._applicable(hooks.predicates)
        self._scorers = self._applicable(hooks.scorers)
        declared = [depends for _, depends in self._predicates if depends]
        opaque = len(declared) < len(self._predicates)
        # How far its predicates look. One that declares nothing might look anywhere.
        self.scope = Scope.CLUSTER if opaque else max(each.scope for each in declared)
        self.relaxes = any(each.relaxes for each in declared)
        # Equal for pods that the predicates cannot tell apart.
        self.signature: Hashable = pod.uid if opaque else tuple(self._predicates)
        self._merits = self._merit_column()

    def for_replica(self, pod: Pod) -> "PodEvaluator":
        twin = object.__new__(PodEvaluator)
        twin.__dict__ = self.__dict__ | {"pod": pod}
        return twin

    def feasible(self, snapshot: Snapshot, within: Scope = Scope.CLUSTER) -> Mask:
        """The nodes that pass every predicate, or just those that look no further than `within`."""
        mask = np.ones(len(snapshot), np.bool_)
        for hook, depends in self._predicates:
            if depends is None:
                if within is Scope.CLUSTER and (rows := mask.nonzero()[0]).size:
                    mask[rows] = self._call(
                        hook.plugin, _passes, hook, self.pod, Nodes(snapshot, rows)
                    )
            elif depends.scope <= within:
                mask &= self._cached(hook, depends, snapshot, _passes)
        return mask

    def passes(self, snapshot: Snapshot, at: int, within: Scope = Scope.CLUSTER) -> bool:
        """`feasible` for one node of a passing draft, which is not worth caching."""
        node = Nodes(snapshot, np.array([at]))
        return all(
            self._call(hook.plugin, _passes, hook, self.pod, node)[0]
            for hook, depends in self._predicates
            if (depends.scope if depends else Scope.CLUSTER) <= within
        )

    def allows(self, row: NodeRow, cards: Cards) -> bool:
        return not requested_profiles(self.pod.requests) or cards in self.cards(row)

    def scores(self, snapshot: Snapshot, rows: Rows) -> Scores:
        result = np.zeros(len(rows))
        for hook, depends in self._scorers:
            if depends is None:
                scores = self._call(hook.plugin, _scores, hook, self.pod, Nodes(snapshot, rows))
            else:
                scores = self._cached(hook, depends, snapshot, _scores)[rows]
            if hook.mapped and hook.plugin in self._hooks.reduce_fns:
                scores = self._call(hook.plugin, self._reduce, hook.plugin, scores)
            result += scores
        return result

    def merits(self, snapshot: Snapshot) -> Scores:
        """Every node's score, or minus infinity where the pod may not go. Do not change it.

        Where no hook looks beyond one row, this is cached as a whole, so that placing a pod costs
        one look at the node that it changed.
        """
        if self._merits is None:
            return self._all_merits(snapshot)
        column, epochs = self._merits
        return column.read(snapshot.stamps, partial(self._merits_of, snapshot), epochs)

    def cards(self, row: NodeRow) -> list[Cards]:
        """The cards that the pod could get on a node that it fits, the best choice first."""
        if row.cards is None:
            return [()]
        if not requested_profiles(self.pod.requests):
            return row.cards.options(self.pod.requests)
        gpus = cards_with_room(self.pod, row)
        for each in self._hooks.card_predicates:
            gpus = [gpu for gpu in gpus if not self._call(each.plugin, each.fn, self.pod, row, gpu)]
        scores = np.zeros(len(gpus))
        for plugin, fn in self._hooks.card_order_fns if len(gpus) > 1 else ():
            scores += self._call(plugin, self._card_scores, fn, row, gpus)
        return [(gpus[at].id,) for at in np.argsort(-scores, kind="stable")]

    def refusals(self, snapshot: Snapshot, rows: Rows) -> tuple[Counter[str], set[str]]:
        """How many of these nodes are refused for each reason, and by which plugins.

        A node counts for the first predicate that refuses it, as it does in kube-scheduler.
        """
        reasons: Counter[str] = Counter()
        plugins = set()
        for hook, _ in self._predicates:
            if not rows.size:
                break
            refused = self._call(hook.plugin, _refused, hook, self.pod, Nodes(snapshot, rows))
            passed = _none_of(refused, len(rows))
            if not passed.all():
                plugins.add(hook.plugin)
                reasons += Counter({reason: int(mask.sum()) for reason, mask in refused.items()})
                rows = rows[passed]
        return reasons, plugins

    def load_sensitive_plugins(self) -> set[str]:
        """The plugins whose verdict on a node can change as pods are placed."""
        return {
            hook.plugin
            for hook, depends in self._predicates
            if depends is None or depends.scope > Scope.NODE
        }

    def _merit_column(self) -> tuple[Column, Hashable] | None:
        key: list[Hashable] = []
        epochs: list[Hashable] = []
        for hook, depends in (*self._predicates, *self._scorers):
            if depends is None or depends.scope > Scope.ROW or hook.mapped:
                return None
            key.append((hook, depends.key))
            epochs.append(depends.epoch)
        return self._results[tuple(key)], tuple(epochs)

    def _all_merits(self, snapshot: Snapshot) -> Scores:
        merits, rows = np.full(len(snapshot), -np.inf), self.feasible(snapshot).nonzero()[0]
        if rows.size:
            merits[rows] = np.fmax(self.scores(snapshot, rows), _LEAST_MERIT)
        return merits

    def _merits_of(self, snapshot: Snapshot, rows: Rows) -> Scores:
        if len(rows) > FEW_ROWS:
            return self._all_merits(snapshot)[rows]
        nodes, passed = Nodes(snapshot, rows), None
        for hook, depends in self._predicates:
            if depends and depends.scope is Scope.NODE:
                mask = self._cached(hook, depends, snapshot, _passes)[rows]
            else:
                mask = self._call(hook.plugin, _passes, hook, self.pod, nodes)
            passed = mask if passed is None else passed & mask
        scores = np.zeros(len(rows))
        if passed is None or np.count_nonzero(passed):
            for hook, _ in self._scorers:
                scores += self._call(hook.plugin, _scores, hook, self.pod, nodes)
        return np.where(passed is None or passed, np.fmax(scores, _LEAST_MERIT), -np.inf)

    def _applicable(self, hooks: list[Hook]) -> list[tuple[Hook, Depends | None]]:
        result: list[tuple[Hook, Depends | None]] = []
        for hook in hooks:
            if hook.depends is None:
                result.append((hook, None))
            elif depends := self._call(hook.plugin, _declared, hook.depends, self.pod):
                result.append((hook, depends))
        return result

    def _card_scores(self, fn: CardOrderFn, row: NodeRow, gpus: list[GPU]) -> Scores:
        return _checked_scores(fn(self.pod, row, gpus), len(gpus))

    def _reduce(self, plugin: str, raw: Scores) -> Scores:
        return _checked_scores(self._hooks.reduce_fns[plugin](self.pod, raw), len(raw))

    def _cached(
        self, hook: Hook, depends: Depends, snapshot: Snapshot, evaluate: Evaluate
    ) -> Values:
        def compute(rows: Rows) -> Values:
            return self._call(hook.plugin, evaluate, hook, self.pod, Nodes(snapshot, rows))

        column = self._results[hook, depends.key, depends.scope, depends.domain]
        if depends.scope is Scope.NODE:
            return column.read(snapshot.table.node_stamps, compute, depends.epoch)
        if depends.scope <= Scope.ROW:
            return column.read(snapshot.stamps, compute, depends.epoch)
        # A node that left a domain affects rows that its stamp no longer leads to.
        version = depends.epoch, snapshot.table.node_epoch
        return column.read(snapshot.stamps, compute, version, partial(_widen, snapshot, depends))


def _widen(snapshot: Snapshot, depends: Depends, stale: Rows) -> Rows:
    if depends.scope is Scope.CLUSTER:
        return np.arange(len(snapshot))
    domains = snapshot.nodes.label(depends.domain).codes
    return np.isin(domains, domains[stale]).nonzero()[0]


def _declared(fn: Callable[[Pod], Depends | None], pod: Pod) -> Depends | None:
    depends = fn(pod)
    if depends is not None:
        hash((depends.key, depends.epoch))  # Fail here, where the plugin gets the blame.
    return depends


def _refused(hook: Hook, pod: Pod, nodes: Nodes) -> Mapping[str, Mask]:
    refused: Mapping[str, Mask] = hook.fn(pod, nodes)
    for mask in refused.values():
        if mask.shape != nodes.rows.shape or mask.dtype != np.bool_:
            raise TypeError("a predicate's masks must have one boolean for each node")
    return refused


def _none_of(masks: Mapping[str, Mask], size: int) -> Mask:
    return ~reduce(or_, masks.values()) if masks else np.ones(size, np.bool_)


def _passes(hook: Hook, pod: Pod, nodes: Nodes) -> Mask:
    return _none_of(_refused(hook, pod, nodes), len(nodes))


def _scores(hook: Hook, pod: Pod, nodes: Nodes) -> Scores:
    return _checked_scores(hook.fn(pod, nodes), len(nodes))


def _checked_scores(result: object, size: int) -> Scores:
    scores = np.array(result, np.float64)
    if scores.shape != (size,):
        raise TypeError("scores must have one number for each node or card")
    return scores
