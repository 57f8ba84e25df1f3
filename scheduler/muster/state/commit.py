"""Workers propose, the state decides: a plan is checked again, then taken whole or not at all."""

from muster.framework import Plan, Refusal
from muster.framework.guard import PluginError
from muster.model.causes import Cause, Reason
from muster.model.pods import Pod
from muster.state import yielding
from muster.state.admission import ROOM_IN_QUEUE
from muster.state.attempts import Attempt, reservation_rank
from muster.state.books import Books
from muster.state.checks import (
    ConflictError,
    OverLimitError,
    check_limits,
    check_members,
    check_room,
    check_victims,
)
from muster.state.holds import Hold, HoldKind
from muster.state.launches import launch, launch_expiry
from muster.state.parking import park


def close_attempt(
    books: Books, attempt: Attempt, outcome: Plan | Refusal, plan_id: str, now: float
) -> Plan | Refusal:
    """Act on the outcome of a cycle. Returns it, or the refusal that overruled it."""
    if isinstance(outcome, Plan):
        try:
            _commit(books, attempt, outcome, plan_id, now)
        except ConflictError as conflict:
            cause = Cause(Reason.ERROR, f"The plan was refused at commit: {conflict}.", "conflict")
            outcome = Refusal(cause, retry=True)
        except OverLimitError as error:
            outcome = Refusal(error.cause, ROOM_IN_QUEUE)
        except PluginError as error:
            outcome = Refusal(error.cause, retry=True)
    refusal = outcome.rest if isinstance(outcome, Plan) else outcome
    for gang in attempt.circle:
        quorate = isinstance(outcome, Plan) and outcome.complete
        gang.conduct.schedule_cycle_valid = quorate or attempt.context.holds_partial
        if isinstance(outcome, Refusal):
            if not attempt.context.holds_partial:
                books.holds.release(books.holds.of(gang.key, HoldKind.PARTIAL))
            if not outcome.keeps_reservation:
                books.holds.release(books.holds.of(gang.key, HoldKind.RESERVATION))
        yielding.end_set_aside(books, gang)
    # Others wake first, so that the gang is not woken by what it has just done itself.
    wake_parked(books)
    park(books, attempt, refusal, now)
    return outcome


def wake_parked(books: Books) -> None:
    if changes := books.ledger.changes:
        books.ledger.changes ^= changes
        books.queue.wake(changes)


def _commit(books: Books, attempt: Attempt, plan: Plan, plan_id: str, now: float) -> None:
    check_members(attempt, plan)
    old, longest = attempt.own_holds, now + books.framework.max_hold_seconds
    if not plan.complete:
        old = [hold for hold in old if hold.kind is not HoldKind.PLACEHOLDER]
    if plan.complete:
        holds = _member_holds(attempt, plan, HoldKind.BINDING, launch_expiry(books, plan, now))
        holds += _reservations(books, attempt, plan, now)
    elif plan.reservation:
        holds = _member_holds(attempt, plan, HoldKind.RESERVATION, longest)
    else:
        gathered = [hold for hold in old if hold.kind is HoldKind.PARTIAL]
        if len(plan.placements) <= len(gathered):
            return  # Holds that only moved about could wake rival gangs for ever.
        wait = min(standing.wait_seconds for standing in attempt.circle.values())
        expires = gathered[0].expires if gathered else min(now + wait, longest)
        holds = _member_holds(attempt, plan, HoldKind.PARTIAL, expires)
    check_victims(books, plan)
    displaced = check_room(books, attempt, plan, holds, old)
    displaced += check_limits(books, attempt, plan, holds, [*old, *displaced])

    kept = {hold.pod.uid for hold in holds}
    books.holds.release([*displaced, *(hold for hold in old if hold.pod.uid not in kept)])
    for hold in holds:
        books.holds.take(hold)
    for owner in dict.fromkeys(hold.owner for hold in displaced):
        yielding.end_set_aside(books, books.gangs[owner])
        books.gangs.activate(books.gangs[owner])
    for gang in attempt.circle:
        books.gangs.touch(gang)
        if plan.reservation:
            conduct, count = gang.conduct, sum(hold.owner == gang.key for hold in holds)
            conduct.drained = plan.reservation.idle > 0 or (
                conduct.aside is not None and conduct.drained
            )
            conduct.aside, conduct.aside_count = plan.reservation, count
    if plan.complete and plan.placements:
        launch(books, attempt.circle, plan, plan_id, now)


def _member_holds(attempt: Attempt, plan: Plan, purpose: HoldKind, expires: float) -> list[Hold]:
    def hold(pod: Pod, node: str) -> Hold:
        return Hold(pod.gang_key, purpose, pod, node, expires, attempt.rank)

    return [hold(context.pod, context.node) for context in plan.placements]


def _reservations(books: Books, attempt: Attempt, plan: Plan, now: float) -> list[Hold]:
    holds = []
    for gang, standing in attempt.circle.items() if plan.placeholders else ():
        since = gang.record.at if gang.record else now
        expires = since + min(standing.wait_seconds, books.framework.max_hold_seconds)
        rank = reservation_rank(books, gang, standing, attempt.rank)
        lead = attempt.admitted[gang].demand.lead
        holds += [
            Hold(gang.key, HoldKind.PLACEHOLDER, each.stand_in(lead), each.node, expires, rank)
            for each in plan.placeholders
            if each.gang == gang.key and expires > now
        ]
    return holds
