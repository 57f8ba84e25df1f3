"""Workers propose, the state decides: a plan is checked again, then taken whole or not at all."""

from collections import Counter

from muster.framework import Plan, Refusal
from muster.framework.guard import PluginError
from muster.model.causes import Cause, Reason
from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.state.attempts import Attempt, park, reservation_rank
from muster.state.books import Books
from muster.state.holds import Hold, Purpose
from muster.state.launches import launch, launch_expiry


class _ConflictError(Exception):
    """The plan does not match the state."""


def close_attempt(
    books: Books, attempt: Attempt, outcome: Plan | Refusal, plan_id: str, now: float
) -> Plan | Refusal:
    """Act on the outcome of a cycle. Returns it, or the refusal that overruled it."""
    if isinstance(outcome, Plan):
        try:
            _commit(books, attempt, outcome, plan_id, now)
        except _ConflictError as conflict:
            cause = Cause(Reason.ERROR, f"The plan was refused at commit: {conflict}.", "conflict")
            outcome = Refusal(cause, retry=True)
        except PluginError as error:
            outcome = Refusal(error.cause, retry=True)
    quorate = isinstance(outcome, Plan) and outcome.complete
    for gang in attempt.circle:
        gang.conduct.schedule_cycle_valid = quorate or attempt.context.gathers
        if not quorate and not attempt.context.gathers:
            books.holds.release(books.holds.of(gang.key, Purpose.GATHERING))
    # Others wake first, so that the gang is not woken by what it has just done itself.
    wake_parked(books)
    if refusal := outcome.rest if isinstance(outcome, Plan) else outcome:
        park(books, attempt, refusal, now)
    return outcome


def wake_parked(books: Books) -> None:
    if changes := books.ledger.changes:
        books.ledger.changes ^= changes
        books.queue.wake(changes)


def _commit(books: Books, attempt: Attempt, plan: Plan, plan_id: str, now: float) -> None:
    _check_members(attempt, plan)
    old = attempt.own_holds
    if plan.complete:
        expires = launch_expiry(plan, now)
        holds = _member_holds(attempt, plan, Purpose.BINDING, expires)
        holds += _reservations(books, attempt, plan, now)
    else:
        old = [hold for hold in old if hold.purpose is Purpose.GATHERING]
        if len(plan.placements) <= len(old):
            return  # Holds that only moved about could wake rival gangs for ever.
        wait = min(standing.wait_seconds for standing in attempt.circle.values())
        fresh = now + min(wait, plan.max_hold_seconds)
        holds = _member_holds(attempt, plan, Purpose.GATHERING, old[0].expires if old else fresh)
    displaced = _check_room(books, attempt, holds, old, plan.displaces)

    kept = {hold.pod.uid for hold in holds}
    books.holds.release([*displaced, *(hold for hold in old if hold.pod.uid not in kept)])
    for hold in holds:
        books.holds.take(hold)
    for hold in displaced:
        books.gangs.activate(books.gangs[hold.owner])
    for gang in attempt.circle:
        books.gangs.touch(gang)
    if plan.complete and plan.placements:
        launch(books, attempt.circle, plan, plan_id, now)


def _check_members(attempt: Attempt, plan: Plan) -> None:
    pending = {uid for gang in attempt.circle for uid in gang.members.pending}
    placed: Counter[GangKey | tuple[GangKey, str]] = Counter()
    for context in plan.placements:
        pod = context.pod
        if pod.uid not in pending:
            raise _ConflictError(f"pod {pod} is not waiting, or is placed twice")
        pending.remove(pod.uid)
        key = pod.gang_key
        placed[key] += 1
        placed[key, pod.membership.role if pod.membership else ""] += 1
    for demand in attempt.context.demands if plan.complete else ():
        roles = demand.roles_needed.items()
        if placed[demand.gang] < demand.needed or any(placed[demand.gang, r] < n for r, n in roles):
            raise _ConflictError(f"it leaves gang {demand.gang} below its quorum")


def _check_room(
    books: Books, attempt: Attempt, holds: list[Hold], replaced: list[Hold], displaces: bool
) -> list[Hold]:
    """The worse-ranked holds that must go for these to fit."""
    rows = {}
    for node in {hold.node for hold in holds}:
        row = books.ledger.row(node)
        if row is None:
            raise _ConflictError(f"node {node} does not exist")
        rows[node] = row
    for hold in replaced:
        if hold.node in rows:
            rows[hold.node] = rows[hold.node].without_pod(hold.pod.uid)

    yielding = list(attempt.yielding) if displaces else []
    displaced = []
    for hold in holds:
        while not rows[hold.node].admits(hold.pod):
            victim = next((each for each in yielding if each.node == hold.node), None)
            if victim is None:
                raise _ConflictError(f"node {hold.node} has no room for {hold.pod.name}")
            yielding.remove(victim)
            displaced.append(victim)
            rows[hold.node] = rows[hold.node].without_pod(victim.pod.uid)
        rows[hold.node] = rows[hold.node].with_pod(hold.pod)
    return displaced


def _member_holds(attempt: Attempt, plan: Plan, purpose: Purpose, expires: float) -> list[Hold]:
    def hold(pod: Pod, node: str) -> Hold:
        return Hold(pod.gang_key, purpose, pod, node, expires, attempt.rank)

    return [hold(context.pod, context.node) for context in plan.placements]


def _reservations(books: Books, attempt: Attempt, plan: Plan, now: float) -> list[Hold]:
    holds = []
    for gang, standing in attempt.circle.items() if plan.reservations else ():
        since = gang.record.at if gang.record else now
        expires = since + min(standing.wait_seconds, plan.max_hold_seconds)
        rank = reservation_rank(books, gang, standing)
        queue = next(each.lead.queue for each in attempt.context.demands if each.gang == gang.key)
        holds += [
            Hold(gang.key, Purpose.RESERVED, each.placeholder(queue), each.node, expires, rank)
            for each in plan.reservations
            if each.gang == gang.key and expires > now
        ]
    return holds
