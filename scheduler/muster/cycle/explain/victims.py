"""Lists a plan's victims by gang, each with the figures that make its eviction lawful."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial

from muster.framework import Accounts, Plan, SchedulingContext
from muster.model.decisions import Evicted, evicted
from muster.model.evictions import Grounds
from muster.model.gangs import GangKey
from muster.model.guarantees import Level, contested
from muster.model.pods import Pod
from muster.model.queues import format_quota
from muster.model.resources import total

LEAVING = "Leaving"  # In place of grounds, for pods that were terminating already.

_MOST_RESOURCES = 3


def victims_of(plan: Plan, context: SchedulingContext) -> list[Evicted]:
    """The accounts must be as the cycle saw them, which is before the plan is committed."""
    by_gang: dict[tuple[bool, GangKey], list[Pod]] = defaultdict(list)
    for pod in sorted(plan.victims, key=lambda each: each.terminating):
        by_gang[pod.terminating, pod.gang_key].append(pod)
    destinations = {move.pod.uid: move.node for move in plan.moves}
    by_queues, victims = cache(partial(_queue_figures, context)), []
    for (leaving, _), pods in by_gang.items():
        pod, figures = pods[0], ""
        grounds = LEAVING if leaving else plan.grounds.get(pod.uid, Grounds.UNSTATED)
        if grounds == Grounds.PRIORITY:
            priority = min(demand.priority for demand in context.demands)
            figures = f"its priority {pod.priority} is below {priority}"
        elif grounds in (Grounds.GUARANTEE, Grounds.FAIR_SHARE):
            figures = by_queues(pod.queue, by_weight=grounds == Grounds.FAIR_SHARE)
        elif grounds == Grounds.OVERRUN and pod.ends is not None:
            figures = f"it was backfilled, and is {context.now - pod.ends:.0f} s past its end"
        elif grounds == Grounds.MOVE and pod.uid in destinations:
            figures = f"a place on {destinations[pod.uid]} is held for {pod.name}'s replacement"
        victims.append(evicted(pods, str(grounds), figures))
    return victims


def _queue_figures(context: SchedulingContext, theirs: str, *, by_weight: bool) -> str:
    """Of the two queues where their branches part, since that is where they are compared."""
    accounts, ours = context.accounts, context.demands[0].queue
    if theirs == ours:  # Only a plugin's action could give such grounds within one queue.
        return ""
    claim, cost = accounts.levels.parting(ours, theirs), total(d.cost for d in context.demands)
    taker, giver = claim.taker, claim.givers[-1]
    stated = [name for name in {**taker.guarantee, **giver.guarantee} if cost.get(name)]
    resources = stated[:_MOST_RESOURCES] if stated and not by_weight else [contested(cost)]
    asked = ", ".join(f"{format_quota(name, cost.get(name, 0))} {name}" for name in resources)
    uses = (
        _use(accounts, level, queue, resources, by_weight=by_weight)
        for level, queue in ((giver, theirs), (taker, ours))
    )
    return f"{'; '.join(uses)}, and asks for {asked}"


def _use(
    accounts: Accounts, level: Level, queue: str, resources: Sequence[str], *, by_weight: bool
) -> str:
    above = [each.key for each in accounts.tree.path(queue) if each.key in level.queues]
    running = accounts.running(level)
    uses = ", ".join(
        f"{format_quota(name, running.get(name, 0))} {name} of a guarantee of "
        f"{format_quota(name, level.guarantee.get(name, 0))}"
        for name in resources
    )
    weight = f" at weight {level.weight:g}" if by_weight else ""
    return f"queue {above[-1] if above else queue} uses {uses}{weight}"
