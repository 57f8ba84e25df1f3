"""The actions `preempt` and `reclaim`, which evict only what lets the whole quorum start.

Each allows its own kind of victim, on its own terms. They share one search, so the later of the
two in a cycle may take victims of both kinds.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from msgspec import structs

from muster.cycle.explain.refusal import wake_hints
from muster.cycle.placement.placeholders import place_placeholders
from muster.cycle.placement.problem import PlacementProblem
from muster.cycle.victims.allowances import EvictionAllowance, Rights
from muster.cycle.victims.cheapest_node import on_cheapest_node
from muster.cycle.victims.exhaustive import charges_of
from muster.cycle.victims.rights import Way, Ways
from muster.cycle.victims.search import Eviction, VictimSearch
from muster.cycle.work import Resumable
from muster.framework import (
    Action,
    Arguments,
    Cause,
    Change,
    Demand,
    Framework,
    NodeRow,
    Options,
    Plan,
    Reason,
    Refusal,
    SchedulingContext,
    parse_arguments,
)
from muster.framework.accounts import Credit
from muster.framework.holds import Placeholder
from muster.framework.victims import Victim
from muster.model.costs import cost_on
from muster.model.durations import parse_duration
from muster.model.evictions import Grounds
from muster.model.resources import excess, is_claimed, total

# A failed search is not repeated for this long for each victim that it had to look at, which keeps
# such searches to about a tenth of the scheduler's time.
_PAUSE_SECONDS_PER_VICTIM = 0.0005
_NEW_VICTIMS = Change.POD_RELEASED | Change.POD_CHANGED | Change.QUOTA
_QUORUM_FIRST = Cause(Reason.WAITING_FOR_VICTIMS, "The quorum of its gang is placed first.")


class _PreemptOptions(Options, frozen=True):
    min_run_time: str = "0s"
    max_grace_period: str | None = None


class _ReclaimOptions(_PreemptOptions, frozen=True):
    notice: str = "5m"


class _Terms(NamedTuple):
    """One action's arguments, in seconds."""

    min_run: float = 0.0
    max_grace: float = math.inf
    notice: float = math.inf  # Once a gang has waited this long, no victim is spared for now.

    @classmethod
    def of(cls, options: _PreemptOptions) -> "_Terms":
        cap = options.max_grace_period
        return cls(
            parse_duration(options.min_run_time), math.inf if cap is None else parse_duration(cap)
        )


class Preempt(Action):
    """Within a queue, a higher priority takes the place of a lower one."""

    def on_action_init(self, arguments: Arguments) -> None:
        self._terms = _Terms.of(parse_arguments(arguments, _PreemptOptions))

    def execute(self, framework: Framework, context: SchedulingContext) -> Iterator[None]:
        demands, terms = context.demands, framework.action_state
        priority = min(demand.priority for demand in demands)
        outranks = any(context.accounts.has_priority_below(d.queue, priority) for d in demands)
        # After a restart, a nominated gang takes up its wait for the victims that it had.
        resumes = any(pod.nominated for demand in demands for pod in demand.pods)
        if (outranks or resumes) and may_evict(context):
            terms[Preempt.__name__] = self._terms
            ways = _ways(framework)
            tried: Iterable[Way] = [ways.within_queue()]
            if Reclaim.__name__ in terms:
                tried = chain(ways.by_guarantee(), tried, ways.by_replacing(), ways.by_fair_share())
            with framework.stopwatch.stage("preempt"):
                yield from _evict(framework, tried, "work of a lower priority")


class Reclaim(Action):
    """A queue takes back, up to its guarantee or its fair share, what others have borrowed."""

    def on_action_init(self, arguments: Arguments) -> None:
        options = parse_arguments(arguments, _ReclaimOptions)
        self._terms = _Terms.of(options)._replace(notice=parse_duration(options.notice))
        self.max_grace_seconds = self._terms.max_grace

    def execute(self, framework: Framework, context: SchedulingContext) -> Iterator[None]:
        levels, queue = context.accounts.levels, context.demands[0].queue
        if not (levels.takes_fair_share(queue) or levels.of(queue)[-1].guarantee):
            return
        if spent := context.accounts.spent.get(queue):
            context.amend(note=str(spent[0]))
            return
        framework.action_state[Reclaim.__name__] = self._terms
        ways = _ways(framework)
        tried = [*ways.by_guarantee(), *ways.by_replacing(), *ways.by_fair_share()]
        if tried and may_evict(context):
            with framework.stopwatch.stage("reclaim"):
                yield from _evict(framework, tried, "work on borrowed quota")
        # Quota that comes free in the gang's own queue may bring it within its guarantee.
        context.amend(wake_on=Change.POD_RELEASED)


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


def evict_overstayers(framework: Framework, victims: list[Victim]) -> Resumable[None]:
    """Backfilled pods that have overrun may go whatever their queue or their priority."""
    context = framework.context
    way = _ways(framework).within_queue()._replace(most_extra=0)
    allowance = EvictionAllowance(context.accounts, context.occupancy.disruptions_allowed())
    if plan := (yield from _search(framework, victims, allowance, way)):
        grounds = {pod.uid: Grounds.OVERRUN for pod in plan.victims}
        context.outcome = structs.replace(plan, grounds=grounds)
    else:
        yield from _give_up(framework, len(victims))


def _ways(framework: Framework) -> Ways:
    context = framework.context
    return Ways(context, preempts=Preempt.__name__ in framework.action_state)


class _Eligible:
    """Picks the victims that one way's rights cover, on their actions' terms."""

    def __init__(self, framework: Framework, rights: Rights) -> None:
        self._context, self._rights = framework.context, rights
        terms = (framework.action_state.get(each.__name__, _Terms()) for each in (Preempt, Reclaim))
        self._own, self._others = terms
        self.caps: dict[str, float] = {}  # Of grace periods, by UID.
        self.any_running = False
        self.spared_until: list[float] = []

    def everywhere(self) -> list[Victim]:
        return self._among(self._context.occupancy.victims(self._rights.queues))

    def on(self, row: NodeRow) -> list[Victim] | None:
        """None if whether they are searched among depends on the victims of other nodes."""
        victims = self._among(self._context.occupancy.victims_on([row], self._rights.queues))
        return None if any(map(self.is_slow, victims)) else victims

    def is_slow(self, victim: Victim) -> bool:
        now, patience = self._context.now, self._others.notice if self._rights.claims else math.inf
        pods = (charge.pod for charge in victim.charges)
        left = ((p, p.deleted_at - now if p.deleted_at else p.grace_seconds) for p in pods)
        return any(min(seconds, self.caps.get(p.uid, math.inf)) > patience for p, seconds in left)

    def _among(self, found: list[Victim]) -> list[Victim]:
        rights, victims = self._rights, list[Victim]()
        for victim in found:
            is_own = victim.queue == rights.queue
            may_go = victim.priority < rights.outranks if is_own else victim.queue in rights.claims
            terms = self._own if is_own else self._others
            if may_go and terms.max_grace < math.inf:
                self.caps |= {charge.pod.uid: terms.max_grace for charge in victim.charges}
            if victim.leaving:
                victims.append(victim)
            elif may_go:
                self.any_running = True
                victims += _on_terms(victim, terms, self._context, self.spared_until.append)
        return victims


def _evict(framework: Framework, ways: Iterable[Way], whom: str) -> Resumable[None]:
    """Plan the gang in the place of victims, in the first of these ways that works."""
    context, now = framework.context, framework.context.now
    looked_at, any_running, later = 0, False, list[float]()
    for way in ways:
        rights, eligible = way.rights, _Eligible(framework, way.rights)
        allowance = EvictionAllowance(
            context.accounts, context.occupancy.disruptions_allowed(), rights
        )
        plan = yield from _search_few_nodes(framework, eligible, allowance, way)
        if plan is None:
            victims = eligible.everywhere()
            looked_at += len(victims)
            for some in _selections(context, victims, eligible.is_slow):
                if plan := (yield from _search(framework, some, allowance, way)):
                    break
        if plan:
            caps = eligible.caps
            capped = {pod.uid: caps[pod.uid] for pod in plan.victims if pod.uid in caps}
            grounds = {pod.uid: rights.grounds(pod.queue) for pod in plan.victims}
            context.outcome = structs.replace(plan, max_grace_seconds=capped, grounds=grounds)
            return
        any_running |= eligible.any_running
        later += eligible.spared_until
    yield from _give_up(framework, looked_at)
    note = f"No node can be cleared for it by evicting {whom}"
    if later:
        note += ", some of which a PodDisruptionBudget or the minimum run time protects"
    retry_at = min((time for time in later if time > now), default=math.inf)
    context.amend(retry_at=retry_at, note=f"{note}." if any_running else "")


def _selections(
    context: SchedulingContext, victims: list[Victim], is_slow: Callable[[Victim], bool]
) -> Iterator[list[Victim]]:
    """The victims to search among, in turn."""
    members = [pod for demand in context.demands for pod in demand.pods]
    # A terminating pod costs nothing, but a guarantee must not wait a day for it. A nominated gang
    # has had its victims already.
    waits = any(each.leaving and is_slow(each) for each in victims)
    if waits and not any(pod.nominated for pod in members):
        yield [each for each in victims if not is_slow(each)]
    if victims:
        yield victims
    # To evict the pods that the members must be near would shut their nodes.
    shapes = {pod.shape for pod in members}
    if near := {term.selector for shape in shapes for term in shape.affinity if term.selector}:
        yield [
            victim
            for victim in victims
            if not any(each.matches(c.pod.labels) for each in near for c in victim.charges)
        ]


def _on_terms(
    victim: Victim, terms: _Terms, context: SchedulingContext, spared_until: Callable[[float], None]
) -> list[Victim]:
    """The victim as it may be evicted now, if it may."""
    lapse, old_enough = context.waiting_since + terms.notice, victim.started_at + terms.min_run
    if context.now >= lapse:
        return [structs.replace(victim, budgets={}) if victim.budgets else victim]
    if terms.min_run and context.now < old_enough:
        spared_until(min(old_enough, lapse))
        return []
    if victim.budgets:
        spared_until(lapse)
    return [victim]


def _search_few_nodes(
    framework: Framework, eligible: _Eligible, allowance: EvictionAllowance, way: Way
) -> Resumable[Plan | None]:
    if sum(len(demand.pods) for demand in framework.context.demands) != 1:
        return None
    problem = yield from PlacementProblem.of(framework, framework.context)
    problem.among = way.nodes
    eviction = yield from on_cheapest_node(framework, problem, allowance, way.debt, eligible.on)
    return (yield from _plan(framework, problem, eviction, way)) if eviction else None


def _search(
    framework: Framework, victims: list[Victim], allowance: EvictionAllowance, way: Way
) -> Resumable[Plan | None]:
    context = framework.context
    problem = yield from PlacementProblem.of(framework, context)
    problem.among = way.nodes
    search = VictimSearch(problem, context.snapshot.without(context.displaceable), allowance)
    yield from search.consider((victim, framework.price(victim)) for victim in victims)
    alike = len(problem.pod_sets) == 1 and not problem.tree
    extra = way.most_extra if alike and not way.debt.debts else 0
    eviction = yield from search.cheapest(framework, way.debt, extra)
    return (yield from _plan(framework, problem, eviction, way)) if eviction else None


def _takes_more(context: SchedulingContext, eviction: Eviction) -> bool:
    """Rights against other queues were judged by the first sub-groups, and not by larger ones."""
    for demand in (each for each in context.demands if each.quorum.by_subgroup):
        judged, rest = demand.quorum.split(demand.pods)
        judged = judged or next(iter(demand.quorum.increments(judged, rest)), [])
        placed = (pod for pod, _ in eviction.layout.draft.placed if pod.gang_key == demand.gang)
        more = excess(total(pod.requests for pod in placed), total(pod.requests for pod in judged))
        if not all(map(is_claimed, more)):
            return True
    return any(_has_dearer_devices(context, each, eviction) for each in context.demands)


def _has_dearer_devices(context: SchedulingContext, demand: Demand, eviction: Eviction) -> bool:
    """Rights were judged by the least that claims can come to, so must hold for what they got."""
    draft, asked = eviction.layout.draft, {pod.uid: pod for pod in demand.pods}
    placed = [(pod, at) for pod, at in draft.placed if pod.uid in asked]
    if not any(pod.devices and pod.requests != asked[pod.uid].requests for pod, _ in placed):
        return False
    models = sorted(context.accounts.tree.models)
    cost = total(cost_on(pod, draft.row(at).node, models) for pod, at in placed)
    own = (c for c in charges_of(eviction.victims).values() if c.pod.queue == demand.queue)
    credits = [Credit(demand.queue, c.cost, 1) for c in own if not c.pod.terminating]
    return not context.accounts.may_reclaim(demand.queue, cost, credits)


def _give_up(framework: Framework, looked_at: int) -> Resumable[None]:
    context = framework.context
    wake_on = _NEW_VICTIMS
    if looked_at:  # With the victims gone, other predicates may refuse than `allocate` met.
        problem = yield from PlacementProblem.of(framework, context)
        wake_on |= yield from wake_hints(framework, problem)
    pause = _PAUSE_SECONDS_PER_VICTIM * looked_at
    context.amend(wake_on=wake_on, evict_after=context.now + pause if looked_at > 100 else 0.0)


def _plan(
    framework: Framework, problem: PlacementProblem, eviction: Eviction, way: Way
) -> Resumable[Plan | None]:
    if way.rights.claims and _takes_more(framework.context, eviction):
        return None
    placeholders = yield from place_placeholders(framework, problem, eviction.layout.draft)
    return (
        None
        if isinstance(placeholders, Cause)
        else plan_of(framework, problem, eviction, placeholders)
    )


def plan_of(
    framework: Framework,
    problem: PlacementProblem,
    eviction: Eviction,
    placeholders: tuple[Placeholder, ...],
) -> Plan:
    whole = not problem.rejected and eviction.layout.counts == problem.sizes
    return Plan(
        framework.bind_contexts(eviction.layout.draft),
        placeholders,
        None if whole else Refusal(_QUORUM_FIRST, retry_at=framework.context.now),
        displaces=True,
        victims=tuple(charge.pod for charge in charges_of(eviction.victims).values()),
    )
