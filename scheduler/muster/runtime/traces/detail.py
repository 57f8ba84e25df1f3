"""Decides which cycles have their decision traced in full, and puts each decision together.

Scores are kept only while a cycle runs, so that is decided before it does, by a token bucket. What
a failure or an eviction has worked out in any case is always kept.
"""

from muster.cycle.explain.victims import victims_of
from muster.cycle.placement.scorecard import Scorecard
from muster.framework import Plan, Refusal
from muster.model.decisions import MOST_CHOICES, Decision
from muster.state.state import Attempt
from muster.state.views import Views

# A token stands for one member whose scores are kept.
MEMBERS_PER_SECOND = 20
MOST_AT_ONCE = 256
_KEPT_FOR_GANGS = 128  # And for pods that have been tried before.
_KEPT_FROM_RETRIES = 224  # A periodic retry's cycle is seldom recorded, and a backlog has many.


class Detail:
    def __init__(self) -> None:
        self._tokens, self._at = float(MOST_AT_ONCE), 0.0

    def scorecard(self, attempt: Attempt) -> Scorecard:
        now, demands = attempt.context.now, attempt.context.demands
        if now > self._at:
            self._tokens = min(self._tokens + (now - self._at) * MEMBERS_PER_SECOND, MOST_AT_ONCE)
        self._at = now
        if demands[0].lead.membership or _has_been_tried(attempt):
            cost, kept = min(sum([len(each.pods) for each in demands]), MOST_CHOICES), 0
        else:
            cost, kept = 1, _KEPT_FOR_GANGS
        kept = _KEPT_FROM_RETRIES if attempt.periodic else kept
        # The same threshold whatever the cost, or small gangs would starve large ones of tokens.
        detailed = self._tokens >= kept + MOST_CHOICES and not attempt.probes
        self._tokens -= cost * detailed
        return Scorecard(detailed=detailed)


def decision_of(
    attempt: Attempt, proposed: Plan | Refusal, scorecard: Scorecard, views: Views
) -> Decision | None:
    """Call this before the attempt is closed. It lists every victim, however many."""
    plan, context = proposed if isinstance(proposed, Plan) else None, attempt.context
    if attempt.probes or (plan and not (scorecard.detailed or plan.rest or plan.victims)):
        return None
    waited = "retry" if _has_been_tried(attempt) else "new"
    trigger = "periodic" if attempt.periodic else waited
    group = {gang.key for gang in attempt.gangs}
    turn = views.reasons.turn(attempt.workload, group, trigger, context.now)
    if plan is None:
        return Decision(turn, choices=scorecard.choices(None))
    victims = victims_of(plan, context) if plan.victims else []
    return Decision(
        turn,
        scorecard.action,
        _room(plan, attempt) if plan.complete else "",
        len(plan.placements),
        scorecard.choices(plan),
        tuple(victims),
        len(victims),
    )


def _room(plan: Plan, attempt: Attempt) -> str:
    """A plan may be allowed to use held room, and yet go elsewhere."""
    nodes = {each.node for each in plan.placements}
    for room, holds in (
        ("displaced", attempt.displaceable if plan.displaces else ()),
        ("backfill", attempt.backfillable if plan.backfills else ()),
        ("own", attempt.own_holds),
    ):
        if any(hold.node in nodes for hold in holds):
            return room
    return ""


def _has_been_tried(attempt: Attempt) -> bool:
    return bool(next(iter(attempt.gangs)).wait.since)
