"""The coordinator's tenant and filter plugin: which queue a unit is in, and whether it has room."""

import math
from itertools import accumulate

from muster.framework import (
    Accounts,
    Cause,
    Ceiling,
    Change,
    Depends,
    Framework,
    Holdings,
    Mask,
    NodeRow,
    Nodes,
    Plugin,
    Pod,
    QueueUnit,
    Reason,
    Scope,
    Status,
)
from muster.model.gpus import GPU
from muster.model.nodes import Node
from muster.model.resources import whole_gpus
from muster_plugins.model_quota import ModelQuota

_AHEAD = "That counts what is kept for those ahead of it."
_OVER_LIMIT = "node(s) had only cards on which the pod would exceed its queue's limit"


class Quota(Plugin):
    by_template = True

    def on_plugin_init(self, framework: Framework) -> None:
        self._framework = framework
        framework.add_card_predicate_fn(self._card_costs_too_much, key=self._card_gb)
        framework.add_batch_predicate_fn(self._cards_cost_too_much, self._whole_card_depends)
        self._models = ModelQuota(framework)
        framework.wake_on(Change.POD_RELEASED | Change.QUOTA | Change.NODE_CAPACITY)

    def on_cycle_end(self, framework: Framework) -> None:
        self._models.name_the_cause()

    def tenant_name(self, unit: QueueUnit, holdings: Holdings) -> str:
        return holdings.accounts.tree.queue_for(unit.queue, unit.namespace)

    def pre_filter(self, unit: QueueUnit, holdings: Holdings) -> Status | None:
        problem = holdings.accounts.tree.problem(unit.tenant, unit.namespace)
        return Status.wait(Cause(Reason.WAITING_FOR_QUEUE, problem)) if problem else None

    def filter(self, unit: QueueUnit, holdings: Holdings) -> Status | None:
        accounts, cost = holdings.accounts, unit.resources
        if not (unit.preemptible or unit.continues) and (spent := accounts.spent.get(unit.tenant)):
            message = f"{spent[0]} Pods that are not preemptible cannot borrow."
            return Status.unschedulable(Cause(Reason.WAITING_FOR_QUOTA, message))
        over = accounts.exceeded(
            unit.tenant, cost, may_borrow=unit.preemptible, credits=unit.credits
        )
        for ceiling in over:
            if cost[ceiling.resource] > ceiling.bound:
                return Status.unschedulable(ceiling.cause(cost))
        for ceiling in over:
            if not (unit.may_evict and _could_free(unit, ceiling, accounts)):
                cause = ceiling.cause(cost)
                if ceiling.used > _in_use(ceiling, accounts):
                    cause = Cause(cause.reason, f"{cause.message} {_AHEAD}", cause.topic)
                return Status.wait(cause)
        return None

    # What a GPU pod costs depends on its card, so near a limit only some cards will do.

    def _card_gb(self, pod: Pod) -> tuple[float, float]:
        demands = self._framework.context.demands
        if len(demands) == 1:
            return demands[0].card_gb
        key = pod.gang_key  # A placeholder has no gang.
        return next((demand.card_gb for demand in demands if demand.gang == key), (0, math.inf))

    def _card_costs_too_much(self, pod: Pod, row: NodeRow, gpu: GPU) -> str | None:
        return _OVER_LIMIT if gpu.memory_gb < self._card_gb(pod)[0] else None

    def _whole_card_depends(self, pod: Pod) -> Depends | None:
        largest = self._card_gb(pod)[1]
        return (
            Depends(Scope.NODE, largest)
            if largest < math.inf and whole_gpus(pod.requests)
            else None
        )

    def _cards_cost_too_much(self, pod: Pod, nodes: Nodes) -> dict[str, Mask]:
        return {_OVER_LIMIT: nodes.group(_smallest_card).map(int) > self._card_gb(pod)[1]}


def _could_free(unit: QueueUnit, ceiling: Ceiling, accounts: Accounts) -> bool:
    if not ceiling.is_limit:
        return False  # It counts only protected work, which is never evicted.
    if accounts.may_reclaim(unit.tenant, unit.resources, unit.credits, below=ceiling.queue):
        return True
    if not accounts.has_priority_below(unit.tenant, unit.priority):
        return False
    if unit.kind == "Gang":  # Its cycle will find out. A Job's admission cannot be taken back.
        return True
    lower = (
        cost.get(ceiling.resource, 0)
        for pod, _, cost in accounts.charges(unit.tenant).values()
        if pod.priority < unit.priority
        and not (pod.immune or pod.protected or pod.uid in unit.spared)
    )
    return any(freed >= ceiling.excess(unit.resources) for freed in accumulate(lower))


def _in_use(ceiling: Ceiling, accounts: Accounts) -> int:
    return accounts.used(ceiling.queue).get(ceiling.resource, 0)


def _smallest_card(node: Node) -> int:
    return min(node.card_sizes, default=0)
