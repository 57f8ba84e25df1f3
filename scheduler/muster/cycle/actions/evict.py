"""The actions `preempt` and `reclaim`, which evict only what lets the whole quorum start."""

import math
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from muster.cycle.explain.refusal import wake_hints
from muster.cycle.placement.placeholders import place_placeholders
from muster.cycle.placement.problem import PlacementProblem
from muster.cycle.victims.allowances import Claim, EvictionAllowance, QuotaDebt, claims_for
from muster.cycle.victims.search import Eviction, VictimSearch
from muster.cycle.work import Resumable
from muster.framework import (
    Action,
    Arguments,
    Cause,
    Change,
    Framework,
    Options,
    Plan,
    Reason,
    Refusal,
    SchedulingContext,
    Snapshot,
    parse_arguments,
)
from muster.framework.victims import Victim
from muster.model.durations import parse_duration
from muster.model.queues import quota_cost
from muster.model.resources import excess, total

# A failed search is not repeated for this long for each victim that it had to look at, which keeps
# such searches to about a tenth of the scheduler's time.
_PAUSE_SECONDS_PER_VICTIM = 0.0005
_NEW_VICTIMS = Change.POD_RELEASED | Change.POD_CHANGED | Change.QUOTA


class _PreemptOptions(Options, frozen=True):
    min_run_time: str = "0s"


class _ReclaimOptions(_PreemptOptions, frozen=True):
    notice: str = "5m"


class Preempt(Action):
    """Within a queue, a higher priority takes the place of a lower one."""

    def on_action_init(self, arguments: Arguments) -> None:
        self._min_run_seconds = parse_duration(
            parse_arguments(arguments, _PreemptOptions).min_run_time
        )

    def execute(self, framework: Framework, context: SchedulingContext) -> Iterator[None]:
        queues = {demand.queue for demand in context.demands}
        priority = min(demand.priority for demand in context.demands)
        outranks = any(context.accounts.has_priority_below(queue, priority) for queue in queues)
        # After a restart, a nominated gang takes up its wait for the victims that it had.
        resumes = any(pod.nominated for demand in context.demands for pod in demand.pods)
        if (outranks or resumes) and may_evict(context):
            running = context.occupancy.victims(queues if len(queues) == 1 else ())
            victims = [each for each in running if each.leaving or each.priority < priority]
            with framework.stopwatch.stage("preempt"):
                yield from evict(
                    framework,
                    context,
                    victims,
                    most_extra=len(context.demands[0].pods),
                    min_run_seconds=self._min_run_seconds,
                )


class Reclaim(Action):
    """A queue takes back, up to its guarantee, what others have borrowed."""

    def on_action_init(self, arguments: Arguments) -> None:
        options = parse_arguments(arguments, _ReclaimOptions)
        self._min_run_seconds = parse_duration(options.min_run_time)
        self._notice_seconds = parse_duration(options.notice)

    def execute(self, framework: Framework, context: SchedulingContext) -> Iterator[None]:
        accounts, first = context.accounts, context.demands[0]
        if not accounts.tree.guaranteed or any(d.queue != first.queue for d in context.demands):
            return
        cost = total(demand.cost for demand in context.demands)
        claims = claims_for(accounts, first, cost)
        if claims and may_evict(context):

            def exceeds_guarantee(extra: int) -> bool:
                growth = 1 + extra / max(first.needed, 1)
                more = {name: math.ceil(amount * growth) for name, amount in cost.items()}
                return claims_for(accounts, first, more) != claims

            with framework.stopwatch.stage("reclaim"):
                yield from evict(
                    framework,
                    context,
                    context.occupancy.victims(claims),
                    claims=claims,
                    most_extra=bisect_left(range(1, len(first.pods)), True, key=exceeds_guarantee),
                    min_run_seconds=self._min_run_seconds,
                    lapse=context.waiting_since + self._notice_seconds,
                )


def may_evict(context: SchedulingContext) -> bool:
    """Whether the gang lacks only room or quota, and may look for victims just now."""
    refusal = context.refusal
    wants_room = refusal and refusal.cause.reason in (
        Reason.UNSCHEDULABLE,
        Reason.WAITING_FOR_QUOTA,
    )
    if not wants_room or any(demand.lead.never_evicts for demand in context.demands):
        return False
    if context.now < context.evict_after:
        context.amend(retry_at=context.evict_after)
    return context.now >= context.evict_after


def evict(
    framework: Framework,
    context: SchedulingContext,
    victims: list[Victim],
    *,
    claims: dict[str, Claim] | None = None,
    most_extra: int = 0,
    min_run_seconds: float = 0.0,
    lapse: float = math.inf,
) -> Resumable[None]:
    """Plan the gang in the place of some of these victims. Their protections end at `lapse`.

    Up to `most_extra` members above the quorum get places too, if all members are alike.
    """
    protects, now = context.now < lapse, context.now
    evictable_at = {each: each.started_at + min_run_seconds for each in victims if not each.leaving}
    young = {each for each, at in evictable_at.items() if protects and min_run_seconds and now < at}
    disruptions = context.occupancy.disruptions_allowed() if protects else None
    allowance = EvictionAllowance(context.accounts, disruptions, claims or {})

    problem = yield from PlacementProblem.of(framework, context)
    snapshot = context.snapshot.without(context.displaceable)
    search, debt = VictimSearch(problem, snapshot, allowance), _debt(context, snapshot)
    yield from search.consider((v, framework.price(v)) for v in victims if v not in young)
    if len(victims) > len(young):
        extra = most_extra if len(problem.pod_sets) == 1 and not debt.debts else 0
        eviction = yield from search.cheapest(framework, debt, extra)
        if eviction and (plan := (yield from _plan(framework, problem, eviction))):
            context.outcome = plan
            return
        # With the victims gone, other predicates may refuse than those that `allocate` met.
        context.amend(wake_on=(yield from wake_hints(framework, problem)))

    protected = young or (protects and any(each.budgets for each in victims))
    later = [*(evictable_at[each] for each in young), *([lapse] if protected else [])]
    context.amend(
        wake_on=_NEW_VICTIMS,
        retry_at=min(later, default=math.inf),
        evict_after=now + _PAUSE_SECONDS_PER_VICTIM * len(victims) if len(victims) > 100 else 0.0,
        note=_note(bool(protected), reclaims=claims is not None) if evictable_at else "",
    )


def _plan(
    framework: Framework, problem: PlacementProblem, eviction: Eviction
) -> Resumable[Plan | None]:
    draft = eviction.layout.draft
    placeholders = yield from place_placeholders(framework, problem, draft)
    if isinstance(placeholders, Cause):
        return None
    pods = {c.pod.uid: c.pod for victim in eviction.victims for c in victim.charges}
    rest = None
    if problem.rejected or eviction.layout.counts != problem.sizes:
        cause = Cause(Reason.WAITING_FOR_VICTIMS, "The quorum of its gang is placed first.")
        rest = Refusal(cause, retry_at=framework.context.now)
    return Plan(
        framework.bind_contexts(draft),
        placeholders,
        rest,
        displaces=True,
        victims=tuple(pods.values()),
    )


def _debt(context: SchedulingContext, snapshot: Snapshot) -> QuotaDebt:
    subtree = context.accounts.tree.subtree
    debts: list[tuple[frozenset[str] | None, dict[str, int]]] = [
        (frozenset(subtree(each.queue)), {each.resource: each.excess(demand.cost)})
        for demand in context.demands
        for each in demand.over
    ]
    if announced := total(demand.min_resources for demand in context.demands if not demand.started):
        free = {k: int(np.maximum(snapshot.nodes.free(k), 0).sum(dtype=float)) for k in announced}
        debts.append((None, dict(quota_cost(excess(announced, free), None))))
    return QuotaDebt(tuple(debts))


def _note(protected: bool, *, reclaims: bool) -> str:
    whom = "work on borrowed quota" if reclaims else "work of a lower priority"
    note = f"No node can be cleared for it by evicting {whom}"
    if protected:
        return f"{note}, some of which a PodDisruptionBudget or the minimum run time protects."
    return f"{note}."
