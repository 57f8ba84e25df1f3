"""What must hold of a plan, whichever action made it. Nothing here changes the state."""

from collections import defaultdict

from muster.framework import Hold, HoldKind, Plan
from muster.framework.accounts import Credit
from muster.model.causes import Cause
from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.model.resources import total
from muster.state.admission.attempts import Attempt
from muster.state.cache.nodes import NodeCache
from muster.state.cache.pods import PodCache
from muster.state.quota.ledger import QuotaLedger


class ConflictError(Exception):
    """The plan does not match the state."""


class OverLimitError(Exception):
    def __init__(self, cause: Cause) -> None:
        self.cause = cause


def check_members(attempt: Attempt, plan: Plan) -> None:
    pending: set[str] = set()
    for gang, admitted in attempt.gangs.items():
        pending.update(gang.members.pending)
        for pod in admitted.status.expected:
            pending.add(pod.uid)
    placed: dict[GangKey, list[Pod]] = defaultdict(list)
    for context in plan.placements:
        pod = context.pod
        if pod.uid not in pending:
            raise ConflictError(f"pod {pod} is not waiting, or is placed twice")
        pending.remove(pod.uid)
        placed[pod.gang_key].append(pod)
    for demand in attempt.context.demands if plan.complete else ():
        if not demand.quorum.is_met_by(placed[demand.gang]):
            raise ConflictError(f"it leaves gang {demand.gang} below its quorum")


def check_victims(pods: PodCache, plan: Plan) -> None:
    if not {move.pod.uid for move in plan.moves} <= {victim.uid for victim in plan.victims}:
        raise ConflictError("it holds a place for the replacement of a pod that stays")
    for victim in plan.victims:
        pod = pods.get(victim.uid)
        if pod is None or not pod.node or not plan.complete:
            raise ConflictError(f"pod {victim} is not running, or would be evicted for nothing")
        if not pod.terminating and (not pod.queue or pod.immune):
            raise ConflictError(f"pod {pod} may not be evicted")


def check_room(
    nodes: NodeCache, attempt: Attempt, plan: Plan, holds: list[Hold], replaced: list[Hold]
) -> list[Hold]:
    """The lower-ranked holds that must go for these to fit."""
    absent = {hold.pod.uid for hold in replaced}
    if plan.victims or plan.backfills:
        lent = attempt.backfillable if plan.backfills else ()
        absent.update(pod.uid for pod in (*(hold.pod for hold in lent), *plan.victims))
    rows = {}
    for hold in holds:
        if (row := nodes.row(hold.node)) is None:
            raise ConflictError(f"node {hold.node} does not exist")
        rows[hold.node] = row
    others = list(attempt.displaceable) if plan.displaces else []
    if plan.reservation:  # These places are not free yet, so only reservations are in their way.
        tenant = attempt.workload.tenant
        return [
            hold
            for hold in others
            if hold.kind is HoldKind.RESERVATION and (hold.node in rows or hold.tenant == tenant)
        ]
    rows = {node: row.without_pods(absent) for node, row in rows.items()} if absent else rows
    displaced = []
    for hold in holds:
        while not rows[hold.node].admits(hold.pod):
            other = next((each for each in others if each.node == hold.node), None)
            if other is None:
                raise ConflictError(f"node {hold.node} has no room for {hold.pod.name}")
            others.remove(other)
            displaced.append(other)
            rows[hold.node] = rows[hold.node].without_pod(other.pod.uid)
        if hold is not holds[-1]:
            rows[hold.node] = rows[hold.node].with_pod(hold.pod)
    return displaced


def check_limits(
    nodes: NodeCache,
    quota: QuotaLedger,
    attempt: Attempt,
    plan: Plan,
    holds: list[Hold],
    ending: list[Hold],
) -> list[Hold]:
    """Only now are the cards known, and so the exact cost. Returns more holds that must go."""
    demands = attempt.context.demands
    if not any(quota.ceilings(each.queue, may_borrow=each.preemptible) for each in demands):
        return []
    victims = (quota.charges(pod.queue).get(pod.uid) for pod in plan.victims)
    credits = [*quota.credits_for(ending), *(Credit(c.pod.queue, c.cost, 1) for c in victims if c)]
    others = [hold for hold in attempt.displaceable if hold not in ending]
    displaced = []
    for demand in demands:
        rows = ((each.pod, nodes.row(each.node)) for each in holds if each.owner == demand.gang)
        cost = total(quota.costs.on(pod, row.node if row else None) for pod, row in rows)
        borrows = demand.preemptible
        while over := quota.exceeded(demand.queue, cost, may_borrow=borrows, credits=credits):
            within = quota.tree.subtree(over[0].queue)
            other = next((each for each in others if each.pod.queue in within), None)
            if other is None:
                raise OverLimitError(over[0].cause(cost))
            others.remove(other)
            displaced.append(other)
            credits += quota.credits_for([other])
        credits.append(Credit(demand.queue, cost, -1, protected=not borrows))
    return displaced
