"""What a gang is told, and what wakes it, once a cycle has left some or all of it unplaced."""

import math

from msgspec import structs

from muster.framework import Change, Demand, Refusal
from muster.model.causes import Cause, Reason
from muster.state.admission import ROOM_IN_QUEUE
from muster.state.attempts import Attempt
from muster.state.books import Books
from muster.state.gang import Gang
from muster.state.holds import HoldKind
from muster.state.pre_filter import pre_filter


def park(books: Books, attempt: Attempt, refusal: Refusal | None, now: float) -> None:
    """Let the gangs of an attempt wait, except those that could start without the others."""
    leader = next(iter(attempt.circle))
    for gang, admitted in attempt.admitted.items():
        gang.leave_out(admitted.left_out, admitted.why)
        if gang is not leader and refusal and not gang.conduct.launch:
            its_circle = pre_filter(books, gang, now)
            if isinstance(its_circle, Cause) or leader not in its_circle:
                continue
        if refusal is not None:
            own = structs.replace(refusal, signature=_signature(attempt, refusal))
            own = _within_quota(books, gang, admitted.demand, own)
            if gang.conduct.launch and _might_evict(books, admitted.demand):
                own = structs.replace(own, retry_at=now)  # For the members that are left.
            if admitted.why:
                own = structs.replace(own, wake_on=own.wake_on | ROOM_IN_QUEUE, signature=None)
        elif admitted.why:
            again = gang.conduct.launch and _might_evict(books, admitted.demand)
            own = Refusal(admitted.why, ROOM_IN_QUEUE, retry_at=now if again else math.inf)
        else:
            continue
        conduct = gang.conduct
        conduct.evict_after = max(conduct.evict_after, own.evict_after)
        conduct.reserve_after = max(conduct.reserve_after, own.reserve_after)
        conduct.stalls += own.stalled
        gang.wait_for(own.cause)
        books.park(gang, attempt.rank, own, now)


def withdraw_signal(books: Books, gang: Gang) -> None:
    cause = gang.conduct.cause
    if gang.key in books.signalled and not (cause and cause.reason is Reason.UNSCHEDULABLE):
        del books.signalled[gang.key]
        books.ledger.changes |= Change.QUOTA


def _might_evict(books: Books, demand: Demand) -> bool:
    accounts = books.ledger.accounts
    outranks = accounts.has_priority_below(demand.queue, demand.priority)
    return outranks or bool(accounts.tree.guaranteed)


def _within_quota(books: Books, gang: Gang, demand: Demand, refusal: Refusal) -> Refusal:
    """Autoscalers buy nodes for every Unschedulable pod, so only what fits the limit may say so."""
    accounts = books.ledger.accounts
    if refusal.cause.reason is not Reason.UNSCHEDULABLE or not accounts.ceilings(demand.queue):
        return refusal
    ahead = [
        (queue, cost, -1)
        for key, (queue, cost) in books.signalled.items()
        if key != gang.key and key not in books.holds.owners(HoldKind.RESERVATION)
    ]
    own = books.holds.of(gang.key, HoldKind.PARTIAL, HoldKind.RESERVATION, HoldKind.BINDING)
    for ceiling in () if own else accounts.ceilings(demand.queue, credits=ahead):
        if ceiling.excess(demand.cost):
            cause = ceiling.cause(demand.cost)
            message = f"{cause.message} That counts the gangs ahead of it that wait for nodes."
            cause = Cause(cause.reason, message, f"{cause.topic} ahead")
            return structs.replace(refusal, cause=cause, wake_on=refusal.wake_on | ROOM_IN_QUEUE)
    unplaced = [
        pod for pod in demand.pods if not (gang.conduct.launch and books.holds.get(pod.uid))
    ]
    books.signalled[gang.key] = demand.queue, books.ledger.card_sizes.least_for(unplaced)
    return refusal


def _signature(attempt: Attempt, refusal: Refusal) -> object:
    """Adds what the state knows to what the cycle found that the gang asks for."""
    context, demand = attempt.context, attempt.context.demands[0]
    unique = (
        context.holds_partial
        or context.excluded_nodes
        or attempt.own_holds
        or len(attempt.circle) > 1
    )
    if refusal.signature is None or unique:
        return None
    ends = demand.lead.ends
    # Gangs with run times within a factor of two can mostly fill the same gaps.
    span = None if ends is None else math.ceil(math.log2(max(ends - context.now, 1)))
    gaps = frozenset(hold.owner for hold in attempt.borrowable)
    return refusal.signature, demand.lead.never_evicts, demand.preemptible, span, gaps
