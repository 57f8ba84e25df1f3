"""Keeps a pod's claims within quota where admission could not know what they come to."""

from msgspec import structs

from muster.framework import Cause, Credit, Pod, Reason, Refusal, SchedulingContext
from muster.model.constraints import Shape
from muster.model.costs import cost_on
from muster.model.nodes import Node
from muster.model.resources import CLAIMED
from muster_plugins.devices.amender import DeviceAmender
from muster_plugins.devices.entries import Amounts
from muster_plugins.devices.estimates import together
from muster_plugins.devices.grants import Held, Want, granted
from muster_plugins.devices.placement import TOO_DEAR


def budget_of(pod: Pod, context: SchedulingContext) -> Amounts:
    """The most that a member may take, were the others to take their least. The commit adds up."""
    needs, key = pod.shape.devices, pod.gang_key
    demand = next((each for each in context.demands if each.gang == key), None)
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
    if outcome and old.reason is Reason.UNSCHEDULABLE and TOO_DEAR in old.message:
        new = structs.replace(refusal, cause=structs.replace(old, reason=Reason.WAITING_FOR_QUOTA))
        context.outcome = new if outcome is refusal else structs.replace(outcome, rest=new)


def why_not_join(
    pod: Pod, want: Want, context: SchedulingContext, amender: DeviceAmender
) -> Cause | None:
    """A pod that joins a claim may come to pay for all of it, or to protect all of it."""
    accounts, borrows = context.accounts, not pod.protected
    if not (want.paid and want.allocation and accounts.ceilings(pod.queue, may_borrow=borrows)):
        return None
    payers = amender.index.payers(want.shared)
    charges = [
        charge
        for queue in accounts.tree.subtree(accounts.tree.root(pod.queue))
        for charge in map(accounts.charges(queue).get, payers)
        if charge
    ]
    if any(c.pod.queue == pod.queue and c.pod.protected >= pod.protected for c in charges):
        return None
    prices = amender.supply.bill(want.allocation)
    whole = Held(want.shared, want.spec, want.allocation, prices, named=True, wide=False)
    alone = granted(Pod("", "", "", {}, Shape(())), None, [(whole, prices)])
    cost = cost_on(alone, Node("", {}), sorted(accounts.tree.models))
    credits = [Credit(each.pod.queue, cost, 1) for each in charges[:1]]
    over = accounts.exceeded(pod.queue, cost, may_borrow=borrows, credits=credits)
    return over[0].cause(cost) if over else None
