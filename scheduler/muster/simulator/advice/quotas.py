"""Levers on what a gang is allowed: its queue, and its namespace's ResourceQuotas."""

import math
from collections.abc import Iterator

from msgspec import structs

from muster.framework import Ceiling
from muster.kube.dialects.settings import VOLCANO_PREEMPTABLE
from muster.model.budgets import Budget
from muster.model.gangs import Dialect, GangSpec
from muster.model.pods import Pod
from muster.model.queues import GPU_PARTS, Queue, format_quota, is_in_gpu_parts
from muster.model.quotas import ResourceQuota, resource_of
from muster.model.resources import CPU, GPU, MEMORY, Resources, format_amount, total
from muster.model.usage import HOUR
from muster.simulator.advice.levers import (
    Case,
    Change,
    Lever,
    Move,
    edit_entry,
    is_object_name,
    only,
    switch,
)
from muster.state.events import EntryUpdated
from muster.state.views import Views

# Bounds are raised in the steps in which people write them.
_STEPS = {CPU: 1000, MEMORY: 2**30, "ephemeral-storage": 2**30}


def opening_queue(case: Case) -> Iterator[Lever]:
    name, namespace, tree = case.queue, case.namespace, case.views.accounts.tree
    if name not in tree.queues and is_object_name(name):
        change = Change("CreateQueue", f"Create the Queue {name}", (name,))
        yield switch(change, lambda objects: [*objects, EntryUpdated(Queue(name))])
    elif namespace and tree.problem(name, namespace) and not tree.problem(name):
        allowed = (*tree.queues[name].namespaces, namespace)
        text = f"Add {namespace} to the namespaces of the Queue {name}"
        yield switch(
            Change("AllowNamespace", text, (name,), {"namespace": namespace}),
            edit_entry(Queue, name, lambda queue: structs.replace(queue, namespaces=allowed)),
        )


def raising_bounds(case: Case, waiting: Resources) -> Iterator[Lever]:
    """`waiting` is the most that all that waits could cost, and so the most that can be short."""
    views, accounts = case.views, case.views.accounts
    suspended = views.suspended.get(case.goal.unit) if case.goal.unit else None
    costs = [views.most_cost(pod) for pod in (*case.pods, *case.expected)]
    asks = total([*costs, suspended.workload.unit.resources if suspended else {}])
    may_borrow = case.spec.preemptible is not False
    for ceiling in accounts.ceilings(case.queue, may_borrow=may_borrow):
        if ceiling.resource in asks and (short := ceiling.excess(waiting)):
            yield from _raising_ceiling(case.views, ceiling, short)
    for spent in accounts.spent.get(case.queue, ()):
        yield _raising_budget(case, spent.queue, asks)
    if not may_borrow:
        keys = {key for pod in case.pods for key in (*pod.annotations, *pod.labels)}
        key = VOLCANO_PREEMPTABLE if VOLCANO_PREEMPTABLE in keys else "muster.dev/preemptible"
        text = f'Let it borrow, by removing {key}: "false"'
        if case.group and case.group.key.dialect is Dialect.KAI and key not in keys:
            text = "Let it borrow, by making its PodGroup preemptible"
        edit = case.state(GangSpec(preemptible=True))
        yield only(case.offer(Change("AllowBorrowing", text), edit), combines=False)
    if suspended:
        wanted = total(
            u.footprint.usage
            for u in views.units()
            if u.namespace == suspended.workload.unit.namespace
        )
        for quota in views.resource_quotas.get(suspended.workload.unit.namespace, {}).values():
            for name in sorted(quota.hard.keys() & suspended.workload.unit.footprint.usage.keys()):
                if (short := quota.used.get(name, 0) + wanted[name] - quota.hard[name]) > 0:
                    yield _raising_quota(quota, name, short)


def _raising_ceiling(views: Views, ceiling: Ceiling, short: int) -> Iterator[Lever]:
    tree = views.accounts.tree
    stated = tree.queues[ceiling.queue]
    resource, field = ceiling.resource, "limit" if ceiling.is_limit else "guarantee"
    step = GPU_PARTS if is_in_gpu_parts(resource) else _STEPS.get(resource, 1)

    def at(steps: int) -> Move:
        bound = ceiling.bound + steps * step
        old, new = (format_quota(resource, each) for each in (ceiling.bound, bound))
        text = f"Raise the {field} of the Queue {ceiling.queue} from {old} to {new} {resource}"

        def raised(queue: Queue) -> Queue:
            return structs.replace(queue, **{field: {**getattr(queue, field), resource: bound}})

        change = Change(f"Raise{field.title()}", text, (ceiling.queue,), {resource: new})
        return Move((change,), edit_entry(Queue, ceiling.queue, raised))

    def taken_by(pods: list[Pod]) -> int:
        under = (pod for pod in pods if stated in tree.path(pod.queue))
        return -(-ceiling.excess(total(map(views.most_cost, under))) // step)

    most = -(-short // step)
    if not ceiling.is_limit and resource in stated.limit:  # The CRD refuses a guarantee above it.
        most = min(most, (stated.limit[resource] - ceiling.bound) // step)
    if most > 0:
        yield Lever(at, most, taken_by=taken_by)


def _raising_budget(case: Case, name: str, asks: Resources) -> Lever:
    """With an hour to spare, since spending goes on while the change is made."""
    views, budget = case.views, case.views.accounts.tree.budgets[name]
    spent = views.meter.used_since(name, budget.span(case.copy.now)[0]) / HOUR
    gpus = views.meter.gpus(name) + asks.get(GPU, 0) / GPU_PARTS
    raised = Budget(math.ceil(max(spent, budget.gpu_hours) + max(gpus, 1)), budget.period)
    text = f"Raise the budget of the Queue {name} from {budget.gpu_hours:.10g} to {raised}"
    change = Change("RaiseBudget", text, (name,), {"gpuHours": str(raised.gpu_hours)})
    return switch(change, edit_entry(Queue, name, lambda q: structs.replace(q, budget=raised)))


def _raising_quota(quota: ResourceQuota, name: str, short: int) -> Lever:
    resource = resource_of(name)
    step = _STEPS.get(resource, 1)

    def at(steps: int) -> Move:
        hard = quota.hard[name] + steps * step
        old, new = (format_amount(resource, each) for each in (quota.hard[name], hard))
        text = f"Raise {name} in the ResourceQuota {quota.key} from {old} to {new}"

        def raised(each: ResourceQuota) -> ResourceQuota:
            return structs.replace(each, hard={**each.hard, name: hard})

        change = Change("RaiseResourceQuota", text, (quota.key,), {name: new})
        return Move((change,), edit_entry(ResourceQuota, quota.key, raised))

    return Lever(at, -(-short // step))
