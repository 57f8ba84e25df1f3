"""The ways in which a gang may evict, from the mildest to the boldest."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from muster.cycle.victims.allowances import Debt, QuotaDebt, Rights
from muster.framework import Mask, SchedulingContext, Snapshot
from muster.framework.accounts import Credit
from muster.framework.victims import Victim
from muster.model.costs import with_models
from muster.model.gpus import takes_cards
from muster.model.guarantees import Claim, Level, contested, counts_gpus, is_within
from muster.model.nodes import Node, product_of
from muster.model.profiles import requested_profiles
from muster.model.queues import GPU_MEMORY, counts_product, is_model, quota_cost
from muster.model.resources import CLAIMED, GPU, Resources, excess, largest, total, whole_gpus


class Way(NamedTuple):
    rights: Rights
    debt: QuotaDebt
    nodes: Mask | None = None  # Where the gang must go, to be within its guarantee.
    most_extra: int = 0  # How many members above the quorum these rights cover too.


class Ways:
    def __init__(self, context: SchedulingContext, *, preempts: bool) -> None:
        demands = context.demands
        self._context = context
        self._accounts = context.accounts
        self._queue = demands[0].queue
        self._in_one_queue = all(demand.queue == self._queue for demand in demands)
        preempts &= self._in_one_queue
        self._outranks = min(demand.priority for demand in demands) if preempts else -math.inf
        self._cost = total(demand.cost for demand in demands)
        self._requests = total(pod.requests for demand in demands for pod in demand.pods)
        self._has_claims = any(pod.shape.device_claims for each in demands for pod in each.pods)
        self._leaving = context.occupancy.leaving
        doomed = defaultdict(list)
        for pod, _, cost in context.occupancy.doomed():
            doomed[pod.queue].append(cost)
        self._doomed = tuple(Credit(queue, total(costs), 1) for queue, costs in doomed.items())

    @cached_property
    def _snapshot(self) -> Snapshot:
        return self._context.snapshot.without(self._context.displaceable)

    @cached_property
    def _debts(self) -> list[Debt]:
        return _limits_and_min_resources(self._context, self._snapshot)

    def within_queue(self) -> Way:
        return self._way({}, most_extra=len(self._context.demands[0].pods))

    def by_guarantee(self) -> Iterator[Way]:
        """For a gang that is within the guarantee of some level as things stand."""
        for cost, nodes, beyond in self._costs():
            if within := [level for level in beyond if is_within(beyond[level])]:
                extra = self._most_extra(cost, within)
                if found := self._accounts.claims_by_guarantee(self._queue, within):
                    yield self._way(found, cost, nodes, most_extra=extra)

    def by_replacing(self) -> Iterator[Way]:
        """For a gang that would be within a guarantee, without the work of its branch that goes."""
        accounts, queue = self._accounts, self._queue
        for cost, nodes, beyond in self._costs():
            within, payable = [each for each in beyond if is_within(beyond[each])], list[Level]()
            can_pay = accounts.has_priority_below(queue, self._outranks)
            for level in beyond:
                if can_pay and level not in within and is_within(level.beyond({}, cost)):
                    payable += [level] * bool(accounts.claims_by_guarantee(queue, [level]))
                can_pay |= level in within  # Its siblings' borrowed work counts for those above.
            for levels in [[each] for each in payable] + [payable] * (len(payable) > 1):
                debts = tuple(Debt(each.queues, beyond[each], self._leaving) for each in levels)
                found = accounts.claims_by_guarantee(queue, [*within, *levels])
                yield self._way(found, cost, nodes, debts=debts)

    def by_fair_share(self) -> Iterator[Way]:
        accounts, queue = self._accounts, self._queue
        asks = self._in_one_queue and accounts.levels.takes_fair_share(queue)
        for cost, nodes in self._costs_by_card() if asks else ():
            if found := dict(accounts.claims_by_fair_share(queue, cost, self._doomed)):
                yield self._way(found, nodes=nodes)

    def _costs(self) -> Iterator[tuple[Resources, Mask | None, dict[Level, Resources]]]:
        """The gang's cost on each kind of node, those nodes, and how far it passes each level."""
        accounts, levels = self._accounts, self._accounts.levels.of(self._queue)
        may_claim = self._in_one_queue and self._queue not in accounts.spent
        for on_card, sized in self._costs_by_card() if may_claim else ():
            costs = accounts.costs_by_model(self._queue, on_card)
            for model, cost in costs.items():
                nodes = sized
                if len(costs) > 1:
                    of_model = self._nodes_of(model) if model else ~self._nodes_of(*costs)
                    nodes = of_model if sized is None else of_model & sized
                yield (
                    cost,
                    nodes,
                    {each: accounts.beyond(each, cost, self._doomed) for each in levels},
                )

    def _costs_by_card(self) -> Iterator[tuple[Resources, Mask | None]]:
        """A slice is more of a small card, and a large card is more memory. The dearest first."""
        pods = [pod for each in self._context.demands for pod in each.pods[: max(each.needed, 1)]]
        requests, nodes = total(pod.requests for pod in pods), self._context.snapshot.nodes
        sliced = bool(requested_profiles(requests))
        if not (sliced or (whole_gpus(requests) and GPU_MEMORY in self._accounts.tree.guaranteed)):
            yield self._cost, None
            return
        sizes = nodes.group(_card_size, min if sliced else max)
        distinct = sorted(filter(None, sizes.values()), reverse=not sliced)
        for at, size in enumerate(distinct):
            dearer = largest([self._cost, quota_cost(requests, size)])
            cost = with_models(dearer, list(filter(is_model, dearer)))
            yield cost, sizes.among([0, *distinct[at:]]) if at else None
        if not distinct:
            yield self._cost, None

    def _nodes_of(self, *models: str) -> Mask:
        products = self._context.snapshot.nodes.group(product_of)
        return products.where(lambda product: any(counts_product(m, product) for m in models))

    def _most_extra(self, cost: Resources, levels: list[Level]) -> int:
        first = self._context.demands[0]
        most, members = len(first.pods), max(first.needed, 1)
        for level in levels:
            for name, beyond in self._accounts.beyond(level, cost, self._doomed).items():
                most = min(most, -beyond * members // cost[name])
        return most

    def _way(
        self,
        found: Mapping[str, Claim],
        cost: Resources | None = None,
        nodes: Mask | None = None,
        *,
        debts: tuple[Debt, ...] = (),
        most_extra: int = 0,
    ) -> Way:
        stated = (name for claim in found.values() for name in claim.taker.guarantee)
        models = (name for name in stated if cost and is_model(name) and name in cost)
        resource = next(models, contested(self._cost))
        # A gang that is not within its guarantee as things stand has no better right than a victim
        # that could get within its own by replacing work. Otherwise the two would take turns.
        replaces = debts or any(claim.floor is not None for claim in found.values())
        below = cache(self._use_below) if replaces else None
        rights = Rights(
            self._queue, self._outranks, found, resource, self._doomed, self._lacks, below
        )
        return Way(rights, QuotaDebt((*self._debts, *debts)), nodes, most_extra)

    def _use_below(self, queue: str, priority: int) -> Resources:
        if not self._accounts.has_priority_below(queue, priority):
            return {}
        return total(
            cost
            for pod, _, cost in self._accounts.charges(queue).values()
            if pod.node and pod.priority < priority
            if not (pod.protected or pod.immune or pod.uid in self._leaving)
        )

    def _lacks(self, victim: Victim, resource: str) -> bool:
        """Whether the gang is short of a resource of quota, or of it on one of a victim's nodes."""
        names = list(filter(takes_cards, self._requests)) if counts_gpus(resource) else [resource]
        owed = (name for debt in self._debts for name in debt.due)
        if any(name == resource or (counts_gpus(name) and counts_gpus(resource)) for name in owed):
            return True
        # Counts cannot say which devices suit a claim. The search takes only victims that help.
        counted = GPU if counts_gpus(resource) else resource
        if self._has_claims and any(counted + CLAIMED in c.pod.requests for c in victim.charges):
            return counted in self._cost
        located = (self._snapshot.locate(charge.node) for charge in victim.charges)
        return any(
            row.free(name) < min(self._requests.get(name, 0), row.capacity(name))
            for row in (self._snapshot.row(at) for at in located if at is not None)
            for name in names
        )


def _limits_and_min_resources(context: SchedulingContext, snapshot: Snapshot) -> list[Debt]:
    subtree = context.accounts.tree.subtree
    debts = [
        Debt(frozenset(subtree(each.queue)), {each.resource: each.excess(demand.cost)})
        for demand in context.demands
        for each in demand.over
    ]
    if announced := total(demand.min_resources for demand in context.demands if not demand.started):
        free = {k: int(np.maximum(snapshot.nodes.free(k), 0).sum(dtype=float)) for k in announced}
        debts.append(Debt(None, quota_cost(excess(announced, free), None)))
    return debts


def _card_size(node: Node, pick: Callable[[Sequence[int]], int]) -> int:
    return pick(node.card_sizes) if node.card_sizes else 0
