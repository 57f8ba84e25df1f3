"""All the predicates and scores that apply to one pod, run over arrays and cached as declared."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache, partial, reduce
from itertools import compress
from operator import or_
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from muster.framework.columns import Breakdown, Column, Mask, Recent, Rows, Scores
from muster.framework.guard import PluginError, Stopwatch
from muster.framework.hints import Depends, Scope
from muster.framework.hooks import CardOrderFn, Hook, NodeHooks, cards_with_room
from muster.framework.rows import NodeRow
from muster.framework.snapshot import FEW_ROWS, Nodes, Snapshot
from muster.model.constraints import Shape
from muster.model.gpus import GPU, Cards
from muster.model.pods import Pod
from muster.model.profiles import requested_profiles

T = TypeVar("T")

Values: TypeAlias = NDArray[Any]
Evaluate: TypeAlias = Callable[[Hook, Pod, Nodes], Values]

_LEAST_SCORE = -1e300  # A score may be minus infinity too, but refuses no node.


class CardBreakdown(NamedTuple):
    row: NodeRow
    left: list[tuple[str, list[GPU]]]  # After each filter.
    scores: list[tuple[str, Scores]]  # Of those that were left in the end, by plugin.


class PodEvaluator:
    """Filters and scores nodes for a pod, and so for every pod with an equal `signature`."""

    # While it is watched, it keeps what lay behind its latest answers about nodes and cards.
    watched = False
    seen: Breakdown | None = None
    seen_cards: CardBreakdown | None = None

    def __init__(
        self, pod: Pod, hooks: NodeHooks, results: Recent[Column], stopwatch: Stopwatch
    ) -> None:
        self.pod = pod
        self._hooks = hooks
        self._results = results
        self._stopwatch = stopwatch
        self._call = stopwatch.call
        self._load = _load_of(pod.shape)
        self._columns: dict[Hook, Column] = {}  # A key can be long, so it is looked up only once.
        self._suiting: Mask | None = None  # An evaluator lasts one cycle, in which no Node changes.
        stopwatch.load += self._load
        self._predicates = stopwatch.call_each(hooks.predicates, _if_it_applies, pod)
        self._scorers = stopwatch.call_each(hooks.scorers, _if_it_applies, pod)
        # How far the predicates look: all, and those that do not only keep a sum within a bound.
        self.scope = self.reach = Scope.NODE
        self.relaxes = False
        # Equal for pods that the predicates cannot tell apart.
        self.signature: Hashable = tuple(self._predicates)
        for _, depends in self._predicates:
            if depends is None:  # It might look anywhere, and at anything of the pod's.
                self.scope = self.reach = Scope.CLUSTER
                self.signature = pod.uid
                continue
            if depends.scope > self.scope:
                self.scope = depends.scope
            if depends.scope > self.reach and not depends.summed:
                self.reach = depends.scope
            self.relaxes = self.relaxes or depends.relaxes
        self._combined = self._combined_column()

    @property
    def caches_feasible_scores(self) -> bool:
        return self._combined is not None

    @property
    def predicate_plugins(self) -> list[str]:
        return [hook.plugin for hook, _ in self._predicates]

    @property
    def scorer_plugins(self) -> list[str]:
        return [hook.plugin for hook, _ in self._scorers]

    def for_replica(self, pod: Pod) -> "PodEvaluator":
        replica = object.__new__(PodEvaluator)
        replica.__dict__ = self.__dict__ | {"pod": pod}
        return replica

    def local_signature(self) -> Hashable:
        """Equal for pods that the predicates which read only one row cannot tell apart."""
        return tuple(each for each in self._predicates if each[1] and each[1].scope <= Scope.ROW)

    def feasible(
        self, snapshot: Snapshot, within: Scope = Scope.CLUSTER, seen: Breakdown | None = None
    ) -> Mask:
        """The nodes that pass every predicate, or just those that look no further than `within`."""
        if within is Scope.NODE and self._suiting is not None:
            return self._suiting
        if self.watched and within is Scope.CLUSTER and not seen:
            seen = self.seen = Breakdown(snapshot.stamps, len(self._scorers))
        mask = np.ones(len(snapshot), np.bool_)
        for hook, depends in self._predicates:
            if depends is None:
                if within is Scope.CLUSTER and (rows := mask.nonzero()[0]).size:
                    mask[rows] = self._evaluate(_passes, hook, Nodes(snapshot, rows))
            elif depends.scope <= within:
                mask &= self._cached(hook, depends, snapshot, _passes)
            if seen:
                seen.passed += mask
        if within is Scope.NODE:
            mask.flags.writeable, self._suiting = False, mask
        return mask

    def passes(self, snapshot: Snapshot, at: int, within: Scope = Scope.CLUSTER) -> bool:
        """`feasible` for one node of a short-lived draft, whose rows are not worth caching."""
        node = Nodes(snapshot, np.array([at]))
        return all(
            self._on_few(_passes, hook, depends, node)[0]
            for hook, depends in self._predicates
            if (depends.scope if depends else Scope.CLUSTER) <= within
        )

    def passes_sums(self, snapshot: Snapshot, at: int) -> bool:
        """`passes`, for only the predicates that keep a sum within a bound."""
        node, summed = Nodes(snapshot, np.array([at])), filter(_is_summed, self._predicates)
        return all(self._evaluate(_passes, hook, node)[0] for hook, _ in summed)

    def allows(self, row: NodeRow, cards: Cards) -> bool:
        return not requested_profiles(self.pod.requests) or cards in self.cards(row)

    def scores(self, snapshot: Snapshot, rows: Rows, seen: Breakdown | None = None) -> Scores:
        result, seen = np.zeros(len(rows)), seen or self.seen
        for at, (hook, depends) in enumerate(self._scorers):
            if depends is None:
                scores = self._evaluate(_scores, hook, Nodes(snapshot, rows))
            else:
                scores = self._cached(hook, depends, snapshot, _scores)[rows]
            if hook.mapped and hook.plugin in self._hooks.reduce_fns:
                scores = self._call(hook.plugin, self._reduce, hook.plugin, scores)
            result += scores
            if seen:
                seen.scores[at, rows] = scores
        return result

    def feasible_scores(self, snapshot: Snapshot) -> Scores:
        """Every node's score, or minus infinity where the pod may not go. Do not change it.

        Where no hook looks beyond one row, this is cached as a whole, so that placing a pod costs
        one look at the node that it changed.
        """
        if self._combined is None:
            return self._score_all(snapshot)
        column, epochs = self._combined
        scores = column.read(snapshot.stamps, partial(self._score_rows, column, snapshot), epochs)
        if self.watched:
            self.seen = Breakdown(snapshot.stamps, len(self._scorers), column.breakdown)
        return scores

    def cards(self, row: NodeRow) -> list[Cards]:
        """The cards that the pod could get on a node that it fits, the best choice first."""
        if row.cards is None:
            return [()]
        if not requested_profiles(self.pod.requests):
            return row.cards.options(self.pod.requests)
        gpus = cards_with_room(self.pod, row)
        left, parts = [("room", gpus)], []
        for each in self._hooks.card_predicates:
            gpus = [gpu for gpu in gpus if not self._call(each.plugin, each.fn, self.pod, row, gpu)]
            left.append((each.plugin, gpus))
        scores = np.zeros(len(gpus))
        for plugin, fn in self._hooks.card_order_fns if len(gpus) > 1 else ():
            scores += (part := self._call(plugin, self._card_scores, fn, row, gpus))
            parts.append((plugin, part))
        if self.watched:
            self.seen_cards = CardBreakdown(row, left, parts)
        return [(gpus[at].id,) for at in np.argsort(-scores, kind="stable")]

    def candidate_devices(self, snapshot: Snapshot) -> tuple[int, ...]:
        """For each request of the pod's claims, how many devices would do. The fewest first."""
        if not (amender := snapshot.catalog.amender):
            return ()
        self._stopwatch.load += len(snapshot) / 20
        return self._call(self._hooks.amenders[0][0], lambda: tuple(amender.candidates(self.pod)))

    def with_devices(
        self, pod: Pod, snapshot: Snapshot, row: NodeRow, *, alone: bool
    ) -> Pod | None:
        """This member with the devices that it gets on a row, which is read `alone` or not."""
        if not (pod.shape.device_claims and (amender := snapshot.catalog.amender)):
            return pod
        self._stopwatch.load += 1
        plugin = self._hooks.amenders[0][0]
        return self._call(plugin, amender.choose, pod, row, None if alone else snapshot)

    def placed(self, draft: Snapshot, at: int, cards: Cards) -> Pod:
        """The pod as it is on a node that it passes the predicates of."""
        pod = structs.replace(self.pod, cards=cards) if cards else self.pod
        if not pod.shape.device_claims:
            return pod
        if chosen := self.with_devices(pod, draft, draft.row(at), alone=False):
            return chosen
        error = LookupError(f"it accepted a node for pod {pod}, but found no devices there")
        raise PluginError(f"Plugin {self._hooks.amenders[0][0]}", error)

    def refusals(self, snapshot: Snapshot, rows: Rows) -> tuple[Counter[str], Counter[str]]:
        """How many of these nodes are refused for each reason, and by each plugin.

        A node counts for the first predicate that refuses it, as it does in kube-scheduler. Bounds
        on sums come last, so that they are named only for nodes that would otherwise do.
        """
        reasons, plugins = Counter[str](), Counter[str]()
        for hook, depends in sorted(self._predicates, key=_is_summed):
            if not rows.size:
                break
            if depends and self._cached(hook, depends, snapshot, _passes)[rows].all():
                continue
            refused = self._evaluate(_refused, hook, Nodes(snapshot, rows))
            passed = _none_of(refused, len(rows))
            if not passed.all():
                plugins[hook.plugin] += len(rows) - int(passed.sum())
                reasons += Counter({reason: int(mask.sum()) for reason, mask in refused.items()})
                rows = rows[passed]
        return reasons, plugins

    def node_refusers(self, snapshot: Snapshot) -> set[str]:
        """The plugins that refuse some node whatever runs on it. A node counts for the first."""
        if self.feasible(snapshot, Scope.NODE).all():
            return set()
        plugins, left = set(), np.ones(len(snapshot), np.bool_)
        for hook, depends in self._predicates:
            if depends and depends.scope is Scope.NODE:
                passed = self._cached(hook, depends, snapshot, _passes)
                if (left & ~passed).any():
                    plugins.add(hook.plugin)
                    left &= passed
        return plugins

    def load_sensitive_plugins(self) -> set[str]:
        """The plugins whose verdict on a node can change as pods are placed."""
        return {
            hook.plugin
            for hook, depends in self._predicates
            if depends is None or depends.scope > Scope.NODE
        }

    def _combined_column(self) -> tuple[Column, Hashable] | None:
        key: list[Hashable] = []
        epochs: list[Hashable] = []
        for hook, depends in (*self._predicates, *self._scorers):
            if depends is None or depends.scope > Scope.ROW or hook.mapped:
                return None
            key.append((hook, depends.key))
            epochs.append(depends.epoch)
        return self._results[tuple(key)], tuple(epochs)

    def _score_all(self, snapshot: Snapshot, seen: Breakdown | None = None) -> Scores:
        scores = np.full(len(snapshot), -np.inf)
        if (rows := self.feasible(snapshot, seen=seen).nonzero()[0]).size:
            scores[rows] = np.fmax(self.scores(snapshot, rows, seen), _LEAST_SCORE)
        return scores

    def _score_rows(self, column: Column, snapshot: Snapshot, rows: Rows) -> Scores:
        # A later cycle, which is watched, may use these sums. So their terms are always kept.
        kept = column.breakdown
        if kept is None or len(kept.passed) != len(snapshot.stamps):
            kept = column.breakdown = Breakdown(snapshot.stamps, len(self._scorers), kept)
        if len(rows) > FEW_ROWS:
            seen = Breakdown(snapshot.stamps, len(self._scorers))
            scores = self._score_all(snapshot, seen)[rows]
            kept.copy(seen, rows)
            return scores
        return self._score_few(Nodes(snapshot, rows), kept)

    def _score_few(self, nodes: Nodes, kept: Breakdown) -> Scores:
        """For so few rows, plain numbers are faster than arrays."""
        rows, refusers = nodes.rows.tolist(), dict[int, int]()  # By row, the first to refuse it.
        for number, (hook, depends) in enumerate(self._predicates):
            if depends and depends.scope is Scope.NODE:
                passes = self._cached(hook, depends, nodes.snapshot, _passes)
                for row in rows:
                    if not passes[row]:
                        refusers.setdefault(row, number)
            else:
                for mask in self._evaluate(_refused, hook, nodes).values():
                    for row in compress(rows, mask.tolist()):
                        refusers.setdefault(row, number)
        scorers = self._scorers if len(refusers) < len(rows) else ()
        parts = [self._on_few(_scores, hook, depends, nodes).tolist() for hook, depends in scorers]
        scores = []
        for at, row in enumerate(rows):
            kept.passed[row], total = refusers.get(row, len(self._predicates)), 0.0
            for number, part in enumerate(parts):
                kept.scores[number, row] = part[at]
                total += part[at]
            scores.append(-np.inf if row in refusers else max(_LEAST_SCORE, total))  # Also if NaN.
        return np.array(scores, np.float64)

    def _on_few(
        self, evaluate: Evaluate, hook: Hook, depends: Depends | None, nodes: Nodes
    ) -> Values:
        """For rows that have just changed, only what ignores their pods is still in a cache."""
        if depends and depends.scope is Scope.NODE:
            return self._cached(hook, depends, nodes.snapshot, evaluate)[nodes.rows]
        return self._evaluate(evaluate, hook, nodes)

    def _evaluate(self, evaluate: Callable[[Hook, Pod, Nodes], T], hook: Hook, nodes: Nodes) -> T:
        self._stopwatch.load += self._load + len(nodes.rows) / 200
        return self._call(hook.plugin, evaluate, hook, self.pod, nodes)

    def _card_scores(self, fn: CardOrderFn, row: NodeRow, gpus: list[GPU]) -> Scores:
        return _checked_scores(fn(self.pod, row, gpus), len(gpus))

    def _reduce(self, plugin: str, raw: Scores) -> Scores:
        return _checked_scores(self._hooks.reduce_fns[plugin](self.pod, raw), len(raw))

    def _cached(
        self, hook: Hook, depends: Depends, snapshot: Snapshot, evaluate: Evaluate
    ) -> Values:
        def compute(rows: Rows) -> Values:
            return self._evaluate(evaluate, hook, Nodes(snapshot, rows))

        if (column := self._columns.get(hook)) is None:
            key = hook, depends.key, depends.scope, depends.domain
            column = self._columns[hook] = self._results[key]
        if depends.scope is Scope.NODE:
            return column.read(snapshot.table.node_stamps, compute, depends.epoch)
        if depends.scope <= Scope.ROW:
            return column.read(snapshot.stamps, compute, depends.epoch)
        # A node that left a domain affects rows that its stamp no longer leads to.
        version = depends.epoch, snapshot.table.node_epoch
        return column.read(snapshot.stamps, compute, version, partial(_widen, snapshot, depends))


@lru_cache(maxsize=1024)
def _load_of(shape: Shape) -> float:
    """What one call to a hook may cost for such a pod, apart from the number of nodes."""
    return shape.complexity / 30


def _is_summed(predicate: tuple[Hook, Depends | None]) -> bool:
    return predicate[1] is not None and predicate[1].summed


def _widen(snapshot: Snapshot, depends: Depends, stale: Rows) -> Rows:
    if depends.scope is Scope.CLUSTER:
        return np.arange(len(snapshot))
    domains = snapshot.nodes.label(depends.domain).codes
    return np.isin(domains, domains[stale]).nonzero()[0]


def _if_it_applies(hook: Hook, pod: Pod) -> tuple[Hook, Depends | None] | None:
    """The hook, with what it declares. None if it has nothing to say about the pod."""
    if hook.depends is None:
        return hook, None
    if (depends := hook.depends(pod)) is None:
        return None
    # Fail here, where the plugin gets the blame.
    hash((depends.key, depends.epoch, depends.domain))
    if not isinstance(depends.scope, int):
        raise TypeError(f"expected a Scope, not {depends.scope!r}")
    return hook, depends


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
