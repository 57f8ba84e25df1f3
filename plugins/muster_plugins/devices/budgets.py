"""Keeps a pod's claims within quota where admission could not know what they come to."""

from collections.abc import Iterable

from msgspec import structs

from muster.framework import Cause, Credit, Demand, Pod, Reason, Refusal, SchedulingContext
from muster.model.constraints import Shape
from muster.model.costs import cost_on
from muster.model.nodes import Node
from muster.model.resources import CLAIMED, Resources, total
from muster_plugins.devices.amender import DeviceAmender
from muster_plugins.devices.entries import Amounts
from muster_plugins.devices.estimates import together
from muster_plugins.devices.grants import Held, granted, wants_of
from muster_plugins.devices.placement import OVER_QUOTA


def budget_of(pod: Pod, context: SchedulingContext) -> Amounts:
    """The most that a member may take, were the others to take their least. The commit adds up."""
    needs, demand = pod.shape.devices, _demand_of(pod, context)
    if needs is None or demand is None:
        return ()
    shared = dict(together(amounts for _, amounts in needs.shared))
    most, budget = dict(needs.most), dict[str, int]()
    borrows, credits = demand.preemptible, demand.credits
    for each in context.accounts.ceilings(demand.queue, may_borrow=borrows, credits=credits):
        name = each.resource + CLAIMED
        spare = max(each.bound - each.used - demand.cost.get(each.resource, 0), 0)
        amount = pod.requests.get(name, 0) + shared.get(name, 0) + spare
        if (name in shared or most.get(name, 0) > amount) and not (
            each.spares_gpu_pods or each.besides
        ):
            budget[name] = min(amount, budget.get(name, amount))
    return tuple(sorted(budget.items()))


def name_the_cause(context: SchedulingContext, refusal: Refusal) -> None:
    """A gang that its budget keeps off a free node waits for quota, and not for more nodes."""
    old, outcome = refusal.cause, context.outcome
    if outcome and old.reason is Reason.UNSCHEDULABLE and OVER_QUOTA in old.message:
        new = structs.replace(refusal, cause=structs.replace(old, reason=Reason.WAITING_FOR_QUOTA))
        context.outcome = new if outcome is refusal else structs.replace(outcome, rest=new)


def why_not_join(pod: Pod, context: SchedulingContext, amender: DeviceAmender) -> Cause | None:
    """A gang may come to pay for, or to protect, all of each claim that it joins, and its own."""
    accounts, borrows, demand = context.accounts, not pod.protected, _demand_of(pod, context)
    if not (_joined([pod]) and accounts.ceilings(pod.queue, may_borrow=borrows)):
        return None
    queues = accounts.tree.subtree(accounts.tree.root(pod.queue))
    costs, credits = list[Resources](), list(demand.credits if demand else ())
    for key, whole in _joined([pod, *(demand.pods[: demand.needed] if demand else ())]).items():
        payers = amender.index.payers(key)
        paying = [c.pod for queue in queues for c in map(accounts.charges(queue).get, payers) if c]
        if not any(each.queue == pod.queue and each.protected >= pod.protected for each in paying):
            prices = amender.supply.bill(whole.allocation)
            alone = granted(Pod("", "", "", {}, Shape(())), None, [(whole, prices)])
            costs.append(cost_on(alone, Node("", {}), sorted(accounts.tree.models)))
            credits += [Credit(each.queue, costs[-1], 1) for each in paying[:1]]
    if not any(costs):
        return None
    cost = total([*costs, demand.cost if demand else {}])
    over = accounts.exceeded(pod.queue, cost, may_borrow=borrows, credits=credits)
    return over[0].cause(cost) if over else None


def _joined(pods: Iterable[Pod]) -> dict[str, Held]:
    """The claims of these pods that bound pods pay for."""
    return {
        want.shared: Held(want.shared, want.spec, want.allocation, (), named=True, wide=False)
        for wants in dict.fromkeys(map(wants_of, pods))
        for want in (wants.claims if wants else ())
        if want.paid and want.allocation
    }


def _demand_of(pod: Pod, context: SchedulingContext) -> Demand | None:
    key = pod.gang_key
    return next((each for each in context.demands if each.gang == key), None)
