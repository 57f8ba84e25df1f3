"""Ranking a gang, handing it to a cycle, and parking it when the cycle refuses it."""

import math
from enum import IntEnum

from msgspec import Struct, structs

from muster.framework import Demand, QueuedGang, Refusal, SchedulingContext
from muster.model.catalog import PriorityClass
from muster.model.causes import Cause
from muster.model.gangs import Dialect, GangKey, Mode
from muster.model.pods import Pod
from muster.model.resources import Resources, excess, total
from muster.state.books import Books
from muster.state.gang import Gang
from muster.state.holds import Hold, Purpose, Rank
from muster.state.members import Stage, stage_of
from muster.state.pre_filter import pre_filter
from muster.state.quorum import Standing, standing_of

_FIRST_BACKOFF_SECONDS = 1.0
_LONGEST_BACKOFF_SECONDS = 10.0


class Urgency(IntEnum):
    HALF_BOUND = 0
    REPAIR = 1  # It was running, and lacks members or the room that it had reserved.
    NORMAL = 2


class Attempt(Struct, frozen=True):
    """The one plan that is open. The state does not change until it is closed."""

    gang: GangKey
    rank: Rank
    queued_at: float
    circle: dict[Gang, Standing]
    own_holds: list[Hold]
    yielding: list[Hold]
    context: SchedulingContext


def enqueue(books: Books, gang: Gang, standing: Standing, now: float) -> None:
    if gang.conduct.stranded_by:
        urgency = Urgency.HALF_BOUND
    elif gang.conduct.below_quorum_since is not None or not gang.members.pending:
        urgency = Urgency.REPAIR
    else:
        urgency = Urgency.NORMAL
    order = books.framework.gang_order(queued(books, gang, standing))
    books.queue.activate(gang.key, gang.key.namespace, (urgency, order, gang.arrival), now)


def queued(books: Books, gang: Gang, standing: Standing) -> QueuedGang:
    lead, group = _lead(gang), standing.pod_group
    named = books.catalog.of(PriorityClass).get(standing.spec.priority_class or "")
    priority = named.value if named else lead.priority
    return QueuedGang(gang.key, priority, group.created if group else lead.created, lead.labels)


def reservation_rank(books: Books, gang: Gang, standing: Standing) -> Rank:
    """A gang that runs counts as older than any that does not."""
    oldest = structs.replace(queued(books, gang, standing), created=-math.inf)
    return Urgency.NORMAL, books.framework.gang_order(oldest), gang.arrival


def to_reserve(gang: Gang, standing: Standing, now: float) -> Resources:
    """The part of `minResources` that no bound member takes, for as long as it may be held."""
    if not standing.spec.min_resources:
        return {}
    if gang.conduct.started and not (gang.record and now < gang.record.at + standing.wait_seconds):
        return {}
    stages = (Stage.BOUND, Stage.SUCCEEDED) if gang.conduct.started else (Stage.BOUND,)
    taken = total(pod.requests for pod in gang.members.all.values() if stage_of(pod) in stages)
    return excess(dict(standing.spec.min_resources), taken)


def open_attempt(books: Books, now: float) -> Attempt | None:
    while books.queue:
        key, rank, queued_at = books.queue.pop()
        gang = books.gangs[key]
        if gang.members.pending:
            circle = pre_filter(books, gang, now)
        else:  # It only wants its reservation back.
            circle = {gang: structs.replace(standing_of(books, gang), needed=0, roles_needed={})}
        if isinstance(circle, Cause) or not may_try(books, circle, now):
            gang.conduct.due = True
            books.gangs.touch(gang)
            continue
        circle = {each: standing for each, standing in circle.items() if each.members.lead}
        return _attempt(books, circle, rank, queued_at, now)
    return None


def may_try(books: Books, circle: dict[Gang, Standing], now: float) -> bool:
    leader = next(iter(circle))
    busy = any(gang.conduct.launch or books.is_losing_members(gang) for gang in circle)
    return not busy and now >= leader.conduct.not_before


def park(books: Books, attempt: Attempt, refusal: Refusal, now: float) -> None:
    """Let the gangs of an attempt wait, except those that could start without the others."""
    context = attempt.context
    if context.gathers or context.shunned or attempt.own_holds or len(attempt.circle) > 1:
        refusal = structs.replace(refusal, signature=None)  # It is like no other gang.
    leader = next(iter(attempt.circle))
    for gang in attempt.circle:
        if gang is not leader:
            its_circle = pre_filter(books, gang, now)
            if isinstance(its_circle, Cause) or leader not in its_circle:
                continue
        gang.wait_for(refusal.cause)
        gang.conduct.due = refusal.retry
        if refusal.back_off or refusal.retry:
            back_off(gang, now)
        books.queue.park(gang.key, gang.key.namespace, attempt.rank, refusal, now)
        books.gangs.touch(gang)


def back_off(gang: Gang, now: float) -> None:
    pause = _FIRST_BACKOFF_SECONDS * 2 ** min(gang.conduct.failures, 16)
    gang.conduct.failures += 1
    gang.conduct.not_before = now + min(pause, _LONGEST_BACKOFF_SECONDS)


def _attempt(
    books: Books, circle: dict[Gang, Standing], rank: Rank, queued_at: float, now: float
) -> Attempt:
    keys = [gang.key for gang in circle]
    own = [
        hold for key in keys for hold in books.holds.of(key, Purpose.GATHERING, Purpose.RESERVED)
    ]
    yielding = [hold for hold in books.holds.yielding_to(rank) if hold.owner not in keys]
    snapshot = books.ledger.snapshot(books.catalog)
    context = SchedulingContext(
        demands=tuple(_demand(gang, standing, now) for gang, standing in circle.items()),
        snapshot=snapshot.without((hold.pod, hold.node) for hold in own) if own else snapshot,
        yielding=tuple((hold.pod, hold.node) for hold in yielding),
        shunned=frozenset(
            node for gang in circle for node, until in gang.conduct.shunned.items() if now < until
        ),
        gathers=all(_gathers(gang, standing, now) for gang, standing in circle.items()),
        preparing=tuple(
            context
            for launch in books.launches.values()
            if not launch.permitted
            for context in launch.unbound.values()
        ),
    )
    for gang in circle:
        if gang.key.dialect is not Dialect.NONE:
            gang.conduct.rounds |= dict.fromkeys(gang.members.pending, gang.conduct.schedule_cycle)
            gang.conduct.schedule_cycle += 1
    return Attempt(keys[0], rank, queued_at, circle, own, yielding, context)


def _demand(gang: Gang, standing: Standing, now: float) -> Demand:
    return Demand(
        gang.key,
        tuple(sorted(gang.members.pending.values(), key=lambda pod: (pod.created, pod.name))),
        standing.needed,
        _lead(gang),
        standing.roles_needed,
        to_reserve(gang, standing, now),
        started=gang.conduct.started or bool(gang.members.bound),
    )


def _gathers(gang: Gang, standing: Standing, now: float) -> bool:
    """Whether it keeps the places it finds while it waits for the rest."""
    if now < gang.conduct.gather_after:
        return False
    # Replacements have first claim. Members that a raised quorum asks for are not replacements.
    lost_members = gang.record is not None and standing.counted < gang.record.quorum
    return lost_members or bool(gang.conduct.stranded_by) or standing.spec.mode is Mode.NON_STRICT


def _lead(gang: Gang) -> Pod:
    lead = gang.members.lead
    assert lead is not None, f"gang {gang.key} is queued with no live member"
    return lead
