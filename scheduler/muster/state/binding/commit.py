"""Workers propose, the state decides: a plan is checked again, then held whole or not at all."""

import math
from collections import defaultdict
from collections.abc import Iterator

from msgspec import structs

from muster.framework import BindContext, Framework, Hold, HoldKind, Plan, QueuedGang, Refusal
from muster.framework.accounts import Credit
from muster.framework.guard import PluginError
from muster.framework.holds import Rank
from muster.model.causes import Cause, Reason
from muster.model.resources import Resources, total
from muster.state.admission.attempts import Attempt
from muster.state.admission.pipeline import ROOM_IN_QUEUE
from muster.state.binding import checks
from muster.state.binding.moves import holds_for
from muster.state.binding.plan import BindingPlan
from muster.state.binding.plans import expiry_of
from muster.state.cache.holds import HoldCache
from muster.state.cache.nodes import NodeCache
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.queue.order import Urgency
from muster.state.queue.scheduling_queue import SHORTEST_PAUSE_SECONDS
from muster.state.quota.ledger import QuotaLedger


class Committer:
    def __init__(
        self,
        framework: Framework,
        pods: PodCache,
        nodes: NodeCache,
        holds: HoldCache,
        quota: QuotaLedger,
        gangs: GangCache,
    ) -> None:
        self._framework = framework
        self._checks_queues = "quota" in framework.coordinator.config.pre_filter_plugins
        self._pods = pods
        self._nodes = nodes
        self._holds = holds
        self._quota = quota
        self._gangs = gangs

    def commit(self, attempt: Attempt, outcome: Plan | Refusal, now: float) -> Plan | Refusal:
        """Turn a cycle's outcome into holds. Returns it, or the refusal that overruled it."""
        try:
            if isinstance(outcome, Plan):
                return self._hold(attempt, outcome, now)
        except checks.ConflictError as conflict:
            cause = Cause(Reason.ERROR, f"The plan was refused at commit: {conflict}.", "conflict")
            outcome = Refusal(cause, retry=True)
        except checks.OverLimitError as error:
            outcome = Refusal(error.cause, ROOM_IN_QUEUE)
        except PluginError as error:
            outcome = Refusal(error.cause, retry=True)
        assert isinstance(outcome, Refusal)
        ends = {
            HoldKind.PARTIAL: not attempt.context.holds_partial,
            HoldKind.RESERVATION: not outcome.keeps_reservation,
        }
        self._holds.release([hold for hold in attempt.own_holds if ends.get(hold.kind)])
        return outcome

    def outdated(self, plans: list[BindingPlan]) -> Iterator[tuple[BindingPlan, Cause]]:
        """Of plans that have bound nothing yet, those that the changed Queues stop, and why.

        The caller must abandon each before it asks for the next.
        """
        leaving = None
        for plan in plans:
            leaving = self._leaving() if leaving is None else leaving
            if cause := self._why_not_now(plan, leaving):
                yield plan, cause
                leaving = None  # Its victims may be spared.

    def _leaving(self) -> list[Credit]:
        costs: dict[str, list[Resources]] = defaultdict(list)
        for pod in self._pods.leaving().values():
            if charge := self._quota.charges(pod.queue).get(pod.uid):
                costs[pod.queue].append(charge.cost)
        return [Credit(queue, total(some), 1) for queue, some in costs.items()]

    def _why_not_now(self, plan: BindingPlan, leaving: list[Credit]) -> Cause | None:
        quota, pods = self._quota, [context.pod for context in plan.unbound.values()]
        for queue, namespace in {(pod.queue, pod.namespace) for pod in pods}:
            if self._checks_queues and (problem := quota.tree.problem(queue, namespace)):
                return Cause(Reason.WAITING_FOR_QUEUE, problem)
            own = [quota.charges(queue).get(pod.uid) for pod in pods]
            credits = [Credit(each.pod.queue, each.cost, 1) for each in own if each] + leaving
            cost = total(each.cost for each in own if each)
            for ceiling in quota.exceeded(queue, cost, credits=credits):
                return ceiling.cause(cost)
        return None

    def _hold(self, attempt: Attempt, plan: Plan, now: float) -> Plan:
        """Returns the plan without the places of later stages, which are held but never bound."""
        checks.check_members(attempt, plan)
        if later := [each for each in plan.placements if each.pod.expected and plan.complete]:
            members = tuple(each for each in plan.placements if not each.pod.expected)
            plan = structs.replace(plan, placements=members)
        old, longest = attempt.own_holds, self._framework.max_hold_seconds
        if not plan.complete:
            old = [hold for hold in old if hold.kind is not HoldKind.PLACEHOLDER]
        if plan.complete:
            kind, expires = HoldKind.BINDING, expiry_of(plan, longest, now)
        elif plan.reservation:
            kind, expires = HoldKind.RESERVATION, now + longest
        else:
            partial = [hold for hold in old if hold.kind is HoldKind.PARTIAL]
            if len(plan.placements) <= len(partial):
                return plan  # Holds that only moved about could wake rival gangs for ever.
            wait = min(each.status.wait_seconds for each in attempt.gangs.values())
            seconds = min(max(wait, SHORTEST_PAUSE_SECONDS), longest)
            kind, expires = HoldKind.PARTIAL, partial[0].expires if partial else now + seconds
        rank = attempt.workload.rank
        holds = [Hold(c.pod.gang_key, kind, c.pod, c.node, expires, rank) for c in plan.placements]
        if later or (plan.complete and plan.placeholders):
            holds += self._placeholders(attempt, plan, later, now)
        if plan.victims or plan.moves:
            checks.check_victims(self._pods, plan)
            holds += holds_for(plan, longest, now)
        displaced = checks.check_room(self._nodes, attempt, plan, holds, old)
        ending = [*old, *displaced]
        displaced += checks.check_limits(self._nodes, self._quota, attempt, plan, holds, ending)
        self._holds.replace([*old, *displaced], holds, None if plan.complete else plan.reservation)
        for owner in dict.fromkeys(hold.owner for hold in displaced):
            gang = self._gangs[owner]
            if plan.reservation:
                gang.lose_reservation(now, SHORTEST_PAUSE_SECONDS)
            self._gangs.activate(gang)
        return plan

    def _placeholders(
        self, attempt: Attempt, plan: Plan, later: list[BindContext], now: float
    ) -> list[Hold]:
        holds, longest = list[Hold](), self._framework.max_hold_seconds
        for gang, admitted in attempt.gangs.items():
            lead, seconds = admitted.demand.lead, min(admitted.status.wait_seconds, longest)
            since = min(gang.record.at, now) if gang.record else now
            # A gang that runs counts as older than any that does not.
            oldest = QueuedGang(gang.key, lead.priority, -math.inf, lead.labels)
            order = (
                attempt.workload.rank.order[0],
                *self._framework.gang_order(oldest),
                (-math.inf,),
            )
            at_front = attempt.workload.rank.urgency == Urgency.FRONT
            rank = Rank(Urgency.FRONT if at_front else Urgency.NORMAL, order, gang.arrival)
            places = [
                (each.stand_in(lead), each.node, since + seconds)
                for each in plan.placeholders
                if each.gang == gang.key
            ]
            places += [
                (e.pod, e.node, since + longest) for e in later if e.pod.gang_key == gang.key
            ]
            holds += [
                Hold(gang.key, HoldKind.PLACEHOLDER, pod, node, expires, rank)
                for pod, node, expires in places
                if expires > now
            ]
        return holds
