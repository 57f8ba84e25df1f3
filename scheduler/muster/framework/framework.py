"""The framework: the configured actions and plugins, and the state of the cycle in progress."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from muster.framework import calls
from muster.framework.accounts import Accounts, Tenant
from muster.framework.columns import Column, Recent
from muster.framework.config import Config
from muster.framework.coordinator import Coordinator
from muster.framework.domains import Domains, Numbering, subsets_for_gang
from muster.framework.evaluator import PodEvaluator
from muster.framework.guard import PluginError, Stopwatch
from muster.framework.hints import Change
from muster.framework.hooks import DomainFn, Hooks, PreBindFn
from muster.framework.plans import (
    DEFAULT_MAX_HOLD_SECONDS,
    BindContext,
    Demand,
    QueuedGang,
    Refusal,
    SchedulingContext,
)
from muster.framework.plugin import (
    Action,
    BindContextHandler,
    CycleState,
    Plugin,
    get_action,
    get_plugin_builder,
)
from muster.framework.policies import ALLOCATE, EVICTING_ACTIONS, FAIR_SHARE, VICTIMS
from muster.framework.results import check_bind_context, check_outcome
from muster.framework.snapshot import Catalog, Groups, Nodes, Snapshot
from muster.framework.subsets import Room, Subset
from muster.framework.victims import Price, Victim
from muster.model.catalog import Entry
from muster.model.causes import Cause, Reason
from muster.model.errors import InputError, quoted
from muster.model.nodes import Node
from muster.model.pods import Pod

SortKey: TypeAlias = tuple[tuple[float, ...], ...]

_CACHED_RESULTS = 512
_CACHED_NUMBERINGS = 64
_OF_ONE_CYCLE = (
    "_context",
    "_draft",
    "cycle_state",
    "action_state",
    "pre_predicate_failed_fns",
    "predicate_failed_fns",
    "subset_fns",
)


class Framework(Hooks):
    def __init__(self, config: Config, clock: Callable[[], int] = int) -> None:
        """`clock` gives nanoseconds, or by default 0. It only times stages and plugins."""
        super().__init__(Stopwatch(clock))
        self.config = config
        self.max_hold_seconds = DEFAULT_MAX_HOLD_SECONDS
        self.aging_seconds = float("inf")
        self.repair_seconds = config.repair_seconds
        self.maintenance = config.read_maintenance()
        self.cycle_state: CycleState = {}
        self.action_state: CycleState = {}  # The built-in actions' own, for one cycle.
        self.pre_predicate_failed_fns: set[str] = set()
        self.predicate_failed_fns: set[str] = set()
        self.subset_fns: set[str] = set()  # The plugins that have confined this cycle's gangs.
        self.plugins: dict[str, Plugin] = {}
        self.actions: dict[str, Action] = {}
        self._context: SchedulingContext | None = None
        self._draft: Snapshot | None = None
        self._checked: Refusal | None = None
        self._results = Recent(Column, _CACHED_RESULTS)
        self._numberings = Recent(Numbering, _CACHED_NUMBERINGS)
        self._domain_fns: list[tuple[str, DomainFn]] = []

        for option in config.plugins:
            with _starting(f"plugin {option.name}"):
                self._adding = option
                self.plugins[option.name] = get_plugin_builder(option.name)(option.arguments)
                self.plugins[option.name].on_plugin_init(self)
        self.gangs_from_owners = config.gangs_from_owners
        if not self.gangs_from_owners:
            self.owner_kinds.clear()
        self.coordinator = Coordinator(config.coordinator, self.plugins, self.stopwatch)
        arguments = {each.name: each.arguments for each in config.configurations}
        for name in config.action_names:
            with _starting(f"action {name}"):
                self.actions[name] = get_action(name)()
                self.actions[name].on_action_init(arguments.get(name, {}))
                if limit := self.actions[name].max_hold_seconds:
                    self.max_hold_seconds = limit
                self.aging_seconds = self.actions[name].aging_seconds or self.aging_seconds

        hooks = (*self._node_hooks.predicates, *self._node_hooks.scorers)
        names = (*(hook.plugin for hook in hooks), *(name for name, _ in self._node_subset_fns))
        declared = all(hook.depends for hook in hooks)
        self.by_template = declared and all(self.plugins[name].by_template for name in names)
        self._cycle_start_fns = self._overridden(Plugin.on_cycle_start)
        self._cycle_end_fns = self._overridden(Plugin.on_cycle_end)
        self._bind_handlers = {
            name: plugin
            for name, plugin in self.plugins.items()
            if isinstance(plugin, BindContextHandler)
        }

    @property
    def missing_policies(self) -> tuple[str, ...]:
        """The policies that the actions would use, and that no plugin supplies."""
        evicts = not self.actions.keys().isdisjoint(EVICTING_ACTIONS)
        first = next(iter(self.actions), None)
        missing = {
            VICTIMS: evicts and not self._victim_price_fns,
            FAIR_SHARE: not self._tenant_order_fns,
            ALLOCATE: first in (*EVICTING_ACTIONS, "reserve"),
        }
        return tuple(policy for policy in missing if missing[policy])

    @property
    def context(self) -> SchedulingContext:
        """The attempt that the current cycle works on."""
        if self._context is None:
            raise RuntimeError("no cycle is in progress")
        return self._context

    @property
    def snapshot(self) -> Snapshot:
        """The cluster at the start of the cycle or, once there is a plan, with its pods placed."""
        return self.context.snapshot if self._draft is None else self._draft

    @contextmanager
    def cycle(self, context: SchedulingContext) -> Iterator[None]:
        """Tell plugins that a cycle starts and ends, and clear its state afterwards."""
        self._context = context
        self.stopwatch.reset()
        try:
            for name, on_start in self._cycle_start_fns:
                self.stopwatch.call(name, self._notify, on_start)
            yield
        except PluginError:
            context.outcome = None  # Whatever the culprit left there must not be blamed on others.
            raise
        finally:
            self._end_cycle(self._cycle_end_fns)

    @contextmanager
    def inner_cycle(self, context: SchedulingContext) -> Iterator[None]:
        """A cycle for other pods within the current one, whose state is put back afterwards."""
        outer = {name: getattr(self, name) for name in _OF_ONE_CYCLE}
        self._clear_cycle()
        self._context = context
        try:
            for name, on_start in self._cycle_start_fns:
                self.stopwatch.call(name, self._notify, on_start)
            yield
        finally:
            try:
                self._end_cycle(self._cycle_end_fns)
            finally:
                vars(self).update(outer)

    def change_for(self, entry_type: type[Entry]) -> Change:
        """What a change to an object of a plugin's kind wakes. `NONE` for Muster's own kinds."""
        changes = (kind.change for kind in self.kinds if issubclass(entry_type, kind.entry))
        return next(changes, Change.NONE)

    def gang_order(self, gang: QueuedGang) -> SortKey:
        call = self.stopwatch.call
        return tuple(call(name, calls.sort_key, fn, gang) for name, fn in self._gang_order_fns)

    def tenant_order(self, tenant: Tenant, priority: int, accounts: Accounts) -> SortKey:
        call, fns = self.stopwatch.call, self._tenant_order_fns
        return tuple(call(name, calls.sort_key, fn, tenant, priority, accounts) for name, fn in fns)

    def price(self, victim: Victim) -> Price:
        """Pods that are leaving anyway are the cheapest, and spot members come next."""
        if victim.leaving:
            ends = (each.pod.deleted_at or 0.0 for each in victim.charges)
            return Price((0,), max(max(ends) - math.floor(self.context.now), 0.0))
        tier: tuple[float, ...] = (1 if victim.spot else 2,)
        amount = 0.0
        for name, fn, _ in self._victim_price_fns:
            price = self.stopwatch.call(name, calls.price, fn, victim, self.context.accounts)
            tier, amount = tier + price.tier, amount + price.amount
        return Price(tier, amount)

    def price_epoch(self) -> tuple[object, ...] | None:
        """While this stays the same, so do the prices of running work. None if nothing is known."""
        fns, accounts = self._victim_price_fns, self.context.accounts
        epochs = [self.stopwatch.call(name, epoch, accounts) for name, _, epoch in fns if epoch]
        return tuple(epochs) if len(epochs) == len(fns) else None

    def add_domain_fn(self, fn: DomainFn) -> None:
        """`fn` groups nodes by their domain for a topology key, or gives None to pass the key on.

        Nodes in no domain have the value None. A later plugin is asked before an earlier one.
        """
        if self._adding.enable_predicate:
            if not self._domain_fns:
                self.add_node_subset_fn(self._subsets_by_topology)
            self._domain_fns.insert(0, (self._adding.name, fn))

    def domains(self) -> Domains:
        """All the nodes as one domain, for this cycle to divide by topology keys."""
        if "domains" not in self.action_state:
            nodes = self.context.snapshot.nodes
            source = partial(self._group_by, nodes)
            self.action_state["domains"] = Domains(len(nodes), source, self._numberings)
        domains: Domains = self.action_state["domains"]
        return domains

    def subsets(
        self, demand: Demand, room: Room, outer: Subset | None = None, first: int = 0
    ) -> Iterator[Subset | None]:
        """Where to try a gang, best first. None, alone, stands for anywhere."""
        call = self.stopwatch.call
        for at, (name, fn) in enumerate(self._node_subset_fns[first:], first):
            if (offers := call(name, calls.offered_subsets, fn, demand, room)) is not None:
                self.subset_fns.add(name)
                while subset := call(name, calls.next_subset, offers, outer, len(room.nodes)):
                    yield from self.subsets(demand, room.within(subset.nodes), subset, at + 1)
                return
        yield outer

    def pre_predicate(self, pod: Pod) -> Cause | None:
        for name, fn in self._pre_predicate_fns:
            if cause := self.stopwatch.call(name, calls.ask, fn, pod):
                self.pre_predicate_failed_fns.add(name)
                return cause
        return None

    def judge(self, pod: Pod) -> PodEvaluator:
        """The predicates and scores for a pod, valid for the current cycle."""
        return PodEvaluator(pod, self._node_hooks, self._results, self.stopwatch)

    def overrun(self, pod: Pod) -> float | None:
        """The latest start of any node's next window that a planned pod would run into.

        The pod is kept off the nodes whose window starts by then, so this can key a cached mask.
        """
        context = self._context
        if not (context and (starts := context.snapshot.table.window_starts)):
            return None
        seconds = self.maintenance.seconds_needed(pod)
        count = bisect_left(starts, max(context.now, context.starts_at) + seconds)
        return starts[count - 1] if count else None

    def refusal(self, cause: Cause) -> Refusal:
        """A refusal that ends with the changes that the plugins behind it care about."""
        failed = self.pre_predicate_failed_fns | self.predicate_failed_fns | self.subset_fns
        wake_on = Change.NODE_ADDED if self.predicate_failed_fns or not failed else Change.NONE
        for name in failed:
            wake_on |= self._wake_hints.get(name, ~Change.NONE)
        unhinted = not failed <= self._wake_hints.keys()
        return Refusal(cause, wake_on, back_off=unhinted, retry=unhinted)

    def bind_contexts(self, draft: Snapshot) -> tuple[BindContext, ...]:
        """One for each pod placed on the draft that a plan is made of."""
        self._draft = draft
        contexts = tuple(BindContext(pod, draft.row(at).node.name) for pod, at in draft.placed)
        to_bind = tuple([each for each in contexts if not each.pod.expected])
        for name, handler in self._bind_handlers.items():
            self.stopwatch.call(name, self._extend, handler, to_bind)
        return contexts

    def pre_bind(self, context: BindContext, catalog: Catalog) -> Cause | None:
        """What the pod still waits for. Every function is asked, so no wait hides a failure."""
        waiting = None
        for name, fn in self._pre_bind_fns.items() if context.extensions else ():
            if name in context.extensions:
                cause = self.stopwatch.call(name, self._ask_pre_bind, fn, context, catalog)
                if cause and cause.reason is Reason.ERROR:
                    return cause
                waiting = waiting or cause
        return waiting

    def check_outcome(self) -> None:
        """Raises if the cycle's outcome holds anything that the state could not act on."""
        outcome = self.context.outcome
        if outcome is not self._checked:
            check_outcome(outcome, self.steps)
            # A refusal is frozen, but a plan's bind contexts are not.
            self._checked = outcome if isinstance(outcome, Refusal) else None

    def simulate_creation(self, pod: dict[str, Any]) -> list[dict[str, Any]]:
        """The manifests that controllers would create for a pod."""
        call, fns = self.stopwatch.call, self._simulated_creation_fns
        return [each for name, fn in fns for each in call(name, calls.created_manifests, fn, pod)]

    def simulate_start(self, objects: Sequence[Entry | Node | Pod]) -> list[Entry | Node]:
        """The objects that controllers would change before any cycle."""
        call, fns = self.stopwatch.call, self._simulated_start_fns
        return [each for name, fn in fns for each in call(name, calls.started_objects, fn, objects)]

    def _subsets_by_topology(self, demand: Demand, room: Room) -> Iterator[Subset] | None:
        wanted = (demand.required_topology or demand.preferred_topology) and len(room.nodes)
        return subsets_for_gang(self.domains(), demand, room) if wanted else None

    def _group_by(self, nodes: Nodes, key: str) -> Groups:
        for name, fn in self._domain_fns:
            if groups := self.stopwatch.call(name, calls.domains, fn, nodes, key):
                self.subset_fns.add(name)
                return groups
        raise LookupError(f"no plugin knows the topology key {quoted(key)}")

    def _notify(self, fn: Callable[["Framework"], None]) -> None:
        fn(self)
        if self.context.outcome is not None:
            self.check_outcome()

    def _extend(self, handler: BindContextHandler, contexts: tuple[BindContext, ...]) -> None:
        for context in contexts:
            handler.setup_bind_context_extension(self.cycle_state, context)
            check_bind_context(context, self.steps)

    def _ask_pre_bind(self, fn: PreBindFn, context: BindContext, catalog: Catalog) -> Cause | None:
        cause = calls.ask(fn, context, catalog)
        check_bind_context(context, self.steps)
        return cause

    def _overridden(
        self, method: Callable[[Plugin, "Framework"], None]
    ) -> list[tuple[str, Callable[["Framework"], None]]]:
        return [
            (name, getattr(plugin, method.__name__))
            for name, plugin in self.plugins.items()
            if getattr(type(plugin), method.__name__, method) is not method
        ]

    def _end_cycle(self, fns: list[tuple[str, Callable[["Framework"], None]]]) -> None:
        """Every plugin is told, even if an earlier one raises."""
        if fns:
            try:
                self.stopwatch.call(fns[0][0], self._notify, fns[0][1])
            except PluginError:
                self.context.outcome = None
                raise
            finally:
                self._end_cycle(fns[1:])
            return
        self._clear_cycle()

    def _clear_cycle(self) -> None:
        self._context = self._draft = self._checked = None
        self.cycle_state, self.action_state = {}, {}
        self.pre_predicate_failed_fns = set()
        self.predicate_failed_fns = set()
        self.subset_fns = set()


@contextmanager
def _starting(what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot start {what}: {error}") from error
