"""The functions that a plugin can add. Per-node forms are turned into array forms here."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
from msgspec import Struct

from muster.framework.accounts import Accounts, Tenant
from muster.framework.amender import Amender
from muster.framework.columns import Mask, Scores
from muster.framework.config import PluginOption
from muster.framework.guard import Stopwatch
from muster.framework.hints import Change, Depends, Scope
from muster.framework.kinds import OwnerKind, WatchedKind
from muster.framework.plans import BindContext, Demand, QueuedGang
from muster.framework.rows import NodeRow
from muster.framework.snapshot import Catalog, Groups, Nodes
from muster.framework.steps import Patch, StepRegistry, StepType
from muster.framework.subsets import Room, Subset
from muster.framework.victims import Price, Victim
from muster.model.catalog import DisruptionBudget, Entry, Job, Namespace, PriorityClass
from muster.model.causes import Cause
from muster.model.constraints import Shape
from muster.model.gpus import GPU
from muster.model.nodes import Node
from muster.model.owners import Layout
from muster.model.pods import Pod
from muster.model.profiles import requested_profiles
from muster.model.queues import Queue
from muster.model.quotas import ResourceQuota
from muster.model.steps import Step

S = TypeVar("S", bound=Step)

GangOrderFn: TypeAlias = Callable[[QueuedGang], tuple[float, ...]]
TenantOrderFn: TypeAlias = Callable[[Tenant, int, Accounts], tuple[float, ...]]
VictimPriceFn: TypeAlias = Callable[[Victim, Accounts], Price]
PriceEpochFn: TypeAlias = Callable[[Accounts], Hashable]
NodeSubsetFn: TypeAlias = Callable[[Demand, Room], Iterable[Subset] | None]
DomainFn: TypeAlias = Callable[[Nodes, str], Groups | None]
PrePredicateFn: TypeAlias = Callable[[Pod], Cause | None]
PredicateFn: TypeAlias = Callable[[Pod, NodeRow], str | None]
BatchPredicateFn: TypeAlias = Callable[[Pod, Nodes], Mapping[str, Mask]]
NodeOrderFn: TypeAlias = Callable[[Pod, NodeRow], float]
BatchNodeOrderFn: TypeAlias = Callable[[Pod, Nodes], Scores]
NodeReduceFn: TypeAlias = Callable[[Pod, Scores], Scores]
CardPredicateFn: TypeAlias = Callable[[Pod, NodeRow, GPU], str | None]
CardOrderFn: TypeAlias = Callable[[Pod, NodeRow, list[GPU]], Scores]
PreBindFn: TypeAlias = Callable[[BindContext, Catalog], Cause | None]
AmenderFn: TypeAlias = Callable[[Catalog], Amender]
SimulatedCreationFn: TypeAlias = Callable[[dict[str, Any]], Iterable[dict[str, Any]]]
SimulatedStartFn: TypeAlias = Callable[[Sequence[Entry | Node | Pod]], Iterable[Entry | Node]]
# Returns None where the hook has nothing to say about the pod, and is then not called.
DependsFn: TypeAlias = Callable[[Pod], Depends | None]

_OWN_ENTRIES = (Entry, Namespace, PriorityClass, DisruptionBudget, Job, Queue, ResourceQuota)


class Hook(Struct, frozen=True, eq=False):
    """An array-form function that filters or scores nodes."""

    plugin: str
    fn: Callable[[Pod, Nodes], Any]
    depends: DependsFn | None
    mapped: bool = False  # Its scores pass through its plugin's reduce function.


class CardPredicate(Struct, frozen=True):
    plugin: str
    fn: CardPredicateFn
    key: Callable[[Pod], Hashable]


class NodeHooks(Struct, frozen=True):
    """The functions that filter and score nodes and cards, each with its plugin's name."""

    predicates: list[Hook] = []
    scorers: list[Hook] = []
    reduce_fns: dict[str, NodeReduceFn] = {}
    card_predicates: list[CardPredicate] = []
    card_order_fns: list[tuple[str, CardOrderFn]] = []
    amenders: list[tuple[str, AmenderFn]] = []  # At most one.


class Hooks:
    """What plugins have added. Each function belongs to the plugin being initialised."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch
        self.kinds: dict[WatchedKind, str] = {}  # With the name of the plugin behind each.
        self.owner_kinds: dict[OwnerKind, str] = {}  # Likewise.
        self.steps = StepRegistry(stopwatch)
        self.tenant_order_is_local = True  # Every tenant order function promised `own_branch`.
        self.tenant_order_by_level = True  # The same for `by_level`.
        self._adding = PluginOption("")
        self._gang_order_fns: list[tuple[str, GangOrderFn]] = []
        self._tenant_order_fns: list[tuple[str, TenantOrderFn]] = []
        self._victim_price_fns: list[tuple[str, VictimPriceFn, PriceEpochFn | None]] = []
        self._node_subset_fns: list[tuple[str, NodeSubsetFn]] = []
        self._pre_predicate_fns: list[tuple[str, PrePredicateFn]] = []
        self._node_hooks = NodeHooks()
        self._pre_bind_fns: dict[str, PreBindFn] = {}
        self._wake_hints: dict[str, Change] = {}
        self._simulated_creation_fns: list[tuple[str, SimulatedCreationFn]] = []
        self._simulated_start_fns: list[tuple[str, SimulatedStartFn]] = []

    @property
    def amender(self) -> tuple[str, AmenderFn] | None:
        return next(iter(self._node_hooks.amenders), None)

    @property
    def gang_order_plugins(self) -> list[str]:
        return [name for name, _ in self._gang_order_fns]

    @property
    def tenant_order_plugins(self) -> list[str]:
        return [name for name, _ in self._tenant_order_fns]

    def wake_on(self, changes: Change) -> None:
        """Name all that can turn this plugin's refusal into a pass, besides an edit of the gang.

        Without a hint, a gang that the plugin refused is tried after any change or back-off.
        """
        self._wake_hints[self._adding.name] = Change(changes)

    def add_gang_order_fn(self, fn: GangOrderFn) -> None:
        """`fn` gives a sort key: lower goes first, and a later plugin only breaks ties."""
        self._gang_order_fns.append((self._adding.name, fn))

    def add_tenant_order_fn(
        self, fn: TenantOrderFn, *, own_branch: bool = False, by_level: bool = False
    ) -> None:
        """`fn` gives a sort key for a tenant, from the priority of its next gang.

        `own_branch` promises that `fn` reads no usage outside the tenant's top-level queue.
        The key is then cached while other branches change.

        `by_level` promises more: that the key begins with one number for each queue above the
        tenant's, from the top, which is the same for all tenants below that queue, and that the
        rest reads only the usage of the tenant's queue and those below it.
        """
        self.tenant_order_is_local &= own_branch or by_level
        self.tenant_order_by_level &= by_level
        self._tenant_order_fns.append((self._adding.name, fn))

    def add_victim_price_fn(self, fn: VictimPriceFn, *, epoch: PriceEpochFn | None = None) -> None:
        """`fn` says what evicting a victim costs. Plugins' tiers are joined, and amounts added.

        `epoch` promises that no amount is negative, and that the price of the same pods changes
        only with what `epoch` returns. Prices are then kept from one cycle to the next.
        """
        self._victim_price_fns.append((self._adding.name, fn, epoch))

    def add_node_subset_fn(self, fn: NodeSubsetFn) -> None:
        """`fn` gives the sets of nodes in which to try a gang, best first, or None for any.

        A refusal describes the last one. A later plugin chooses within an earlier one's choice.
        """
        if self._adding.enable_predicate:
            self._node_subset_fns.append((self._adding.name, fn))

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
            self._node_hooks.predicates.append(Hook(self._adding.name, fn, depends))

    def add_node_order_fn(self, fn: NodeOrderFn, depends: DependsFn | None = None) -> None:
        """`fn` scores one node. The node with the highest sum of all scores wins."""
        self.add_batch_node_order_fn(_for_each_node(fn), depends)

    def add_batch_node_order_fn(
        self, fn: BatchNodeOrderFn, depends: DependsFn | None = None
    ) -> None:
        """`fn` scores many nodes. With no `depends`, it gets exactly those that the pod fits."""
        if self._adding.enable_node_order:
            self._node_hooks.scorers.append(Hook(self._adding.name, fn, depends))

    def add_node_map_fn(self, fn: NodeOrderFn, depends: DependsFn | None = None) -> None:
        """`fn` gives one node a raw score, for this plugin's reduce function."""
        if self._adding.enable_node_order:
            self._node_hooks.scorers.append(
                Hook(self._adding.name, _for_each_node(fn), depends, mapped=True)
            )

    def add_node_reduce_fn(self, fn: NodeReduceFn) -> None:
        """`fn` turns the raw scores of the nodes that a pod fits into final ones."""
        self._node_hooks.reduce_fns[self._adding.name] = fn

    def add_card_predicate_fn(self, fn: CardPredicateFn, key: Callable[[Pod], Hashable]) -> None:
        """`fn` gives the reason why a pod's slices may not go on a card that has room, or None.

        It may read the row, and from the pod only its slices and what `key` returns.
        """
        if not self._adding.enable_predicate:
            return
        self._node_hooks.card_predicates.append(CardPredicate(self._adding.name, fn, key))
        so_far = list(self._node_hooks.card_predicates)  # One and the same card must pass them all.

        def no_card_passes(pod: Pod, row: NodeRow) -> str | None:
            reason = None
            for gpu in cards_with_room(pod, row):
                reason = next(filter(None, (each.fn(pod, row, gpu) for each in so_far)), None)
                if reason is None:
                    break
            return reason

        def depends(pod: Pod) -> Depends | None:
            if slices := _slices_of(pod.shape):
                return Depends(Scope.ROW, (*slices, *(each.key(pod) for each in so_far)))
            return None

        self.add_predicate_fn(no_card_passes, depends)

    def add_card_order_fn(self, fn: CardOrderFn) -> None:
        """`fn` scores the cards of the chosen node that a pod's slices could go on."""
        if self._adding.enable_node_order:
            self._node_hooks.card_order_fns.append((self._adding.name, fn))

    def add_pre_bind_fn(self, fn: PreBindFn) -> None:
        """`fn` gets each bind context that this plugin extended, until it returns None.

        While it returns a cause, no pod of the plan is bound; `fn` is asked again when the
        catalog or a node of the plan changes, and on a timer. The reason `SchedulerError`
        abandons the plan.
        """
        self._pre_bind_fns[self._adding.name] = fn

    def add_kind(self, kind: WatchedKind) -> None:
        """Have every object of a kind kept in the catalog."""
        if not issubclass(kind.entry, Entry) or kind.entry in _OWN_ENTRIES:
            raise TypeError(f"the entry of {kind.name} must be the plugin's own subclass of Entry")
        if not isinstance(kind.change, Change):
            raise TypeError(f"the change of {kind.name} must be a Change")
        for other, plugin in self.kinds.items():
            if other != kind and other.entry is kind.entry:
                raise ValueError(f"{plugin} keeps {other.name} in {kind.entry.__name__} already")
        self.kinds.setdefault(kind, self._adding.name)

    def add_amender(self, make: AmenderFn) -> None:
        """Take charge of device claims. `make` is called for each state, with its catalog."""
        if self.amender:
            raise ValueError(f"{self.amender[0]} is in charge of device claims already")
        self._node_hooks.amenders.append((self._adding.name, make))

    def add_owner_kind(self, kind: OwnerKind) -> None:
        """Have the objects of a kind make gangs of their pods, under `--gangs-from-owners`."""
        if (kind.through or not kind.plural) and not kind.label:
            raise TypeError(f"{kind.name} needs the label by which its pods name it")
        if not (kind.plural or isinstance(kind.read(b"{}"), Layout)):
            raise TypeError(f"the reader of {kind.name} must return a Layout")
        for other, plugin in self.owner_kinds.items():
            if other.name == kind.name:
                raise ValueError(f"{plugin} has added the owner kind {kind.name} already")
        self.owner_kinds[kind] = self._adding.name

    def add_step(
        self,
        step_class: type[S],
        write: Callable[[S], Iterable[Patch]],
        *,
        undo: Callable[[S], Step] | None,
        simulate: Callable[[S, Catalog], Iterable[Entry | Node]] | None,
    ) -> None:
        """Allow steps of this class in a bind context.

        `write` gives the patches to send, in order. `undo` gives the step that takes one back.
        `simulate` gives the objects as the watches would show them afterwards.
        """
        self.steps.add(step_class, StepType(self._adding.name, write, undo, simulate))

    def add_simulated_creation_fn(self, fn: SimulatedCreationFn) -> None:
        """In the simulator, `fn` gives the manifests that a controller creates for a pod's."""
        self._simulated_creation_fns.append((self._adding.name, fn))

    def add_simulated_start_fn(self, fn: SimulatedStartFn) -> None:
        """In the simulator, `fn` gives the objects that controllers change before any cycle."""
        self._simulated_start_fns.append((self._adding.name, fn))


@lru_cache(maxsize=1024)
def _slices_of(shape: Shape) -> tuple[Hashable, ...]:
    slices = requested_profiles(dict(shape.requests))
    return (*slices.items(), shape.mps_clients) if slices else ()


def cards_with_room(pod: Pod, row: NodeRow) -> list[GPU]:
    """The cards of a node that could each hold all of a pod's slices."""
    if row.cards is None:
        return []
    options = row.cards.options(pod.requests, pod.shape.mps_clients)
    return [gpu for gpu in row.cards.gpus if (gpu.id,) in options]


def _for_each_node(fn: NodeOrderFn) -> BatchNodeOrderFn:
    return lambda pod, nodes: np.array([float(fn(pod, row)) for row in nodes], np.float64)
