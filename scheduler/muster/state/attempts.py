"""Ranking a gang, and handing it to a cycle with all that the cycle may use."""

import math
from enum import IntEnum

from msgspec import Struct, structs

from muster.framework import QueuedGang, Refusal, SchedulingContext
from muster.framework.accounts import Tenant
from muster.framework.coordinator import QueueUnit
from muster.framework.guard import PluginError
from muster.model.causes import Cause
from muster.model.gangs import Dialect, GangKey, Mode
from muster.model.pods import Pod
from muster.state import admission, evictions, yielding
from muster.state.admission import Admitted
from muster.state.books import Books
from muster.state.effects import RecordFailure, RecordWait
from muster.state.gang import Gang
from muster.state.holds import WAITING, Hold, Rank
from muster.state.occupancy import Occupants
from muster.state.pre_filter import pre_filter
from muster.state.quorum import Standing, standing_of


class Urgency(IntEnum):
    HALF_BOUND = 0
    REPAIR = 1  # It lacks members or room that it had, or has evicted others for its place.
    NORMAL = 2


class Attempt(Struct, frozen=True):
    """The one plan that is open. The state does not change until it is closed."""

    gang: GangKey
    rank: Rank
    queued_at: float
    circle: dict[Gang, Standing]
    admitted: dict[Gang, Admitted]
    own_holds: list[Hold]
    yielding: list[Hold]
    borrowable: list[Hold]  # Room set aside for gangs whose turn comes after this one will end.
    context: SchedulingContext
    periodic: bool = False


def enqueue(books: Books, gang: Gang, standing: Standing, now: float) -> None:
    """Put a gang in the priority queue, if the coordinator admits it."""
    try:
        unit = admission.apply(books, gang, standing, now).unit
        rank = rank_of(books, gang, standing, unit)
        gang.conduct.tenant = Tenant(unit.tenant, unit.namespace)
        gang.conduct.priority = unit.priority
        holds = [*books.holds.of(gang.key, *WAITING), *yielding.to(books, [gang], rank, unit)]
        unit = structs.replace(unit, credits=admission.credits_for(books, holds))
        cause = books.framework.coordinator.filter(unit, books.holdings).as_cause()
    except PluginError as error:
        _fail(books, gang, error, now)
        return
    gang.conduct.due = False
    if cause:
        _turn_away(books, gang, rank, admission.refusal_of(books, unit, cause, now), now)
    else:
        books.queue.activate(gang.key, gang.conduct.tenant, rank, now)


def rank_of(books: Books, gang: Gang, standing: Standing, unit: QueueUnit) -> Rank:
    score = books.framework.coordinator.score(unit, books.holdings)
    order = books.framework.gang_order(_queued(gang, standing, unit.priority))
    return _urgency(gang), ((-score,), *order), gang.arrival


def reservation_rank(books: Books, gang: Gang, standing: Standing, rank: Rank) -> Rank:
    """A gang that runs counts as older than any that does not."""
    oldest = structs.replace(_queued(gang, standing, gang.conduct.priority), created=-math.inf)
    return Urgency.NORMAL, (rank[1][0], *books.framework.gang_order(oldest)), gang.arrival


def open_attempt(books: Books, now: float) -> Attempt | None:
    while books.queue:
        key, rank, queued_at = books.queue.pop()
        gang = books.gangs[key]
        if gang.members.pending:
            circle = pre_filter(books, gang, now)
        else:  # It only wants its reservation back.
            circle = {gang: structs.replace(standing_of(books, gang), needed=0, roles_needed={})}
        if isinstance(circle, Cause) or not may_try(books, circle, now):
            books.gangs.activate(gang)
            continue
        circle = {each: standing for each, standing in circle.items() if each.members.lead}
        try:
            if attempt := _attempt(books, circle, rank, queued_at, now):
                return attempt
        except PluginError as error:
            _fail(books, gang, error, now)
    return None


def may_try(books: Books, circle: dict[Gang, Standing], now: float) -> bool:
    leader = next(iter(circle))
    busy = any(gang.conduct.launch or evictions.is_losing_members(books, gang) for gang in circle)
    return not busy and now >= leader.conduct.not_before


def _attempt(
    books: Books, circle: dict[Gang, Standing], rank: Rank, queued_at: float, now: float
) -> Attempt | None:
    leader, coordinator = next(iter(circle)), books.framework.coordinator
    applications = {gang: admission.apply(books, gang, each, now) for gang, each in circle.items()}
    if applications[leader].unit.tenant != leader.conduct.tenant.queue:
        books.gangs.activate(leader)  # It belongs in another line now.
        return None
    own = [hold for gang in circle for hold in books.holds.of(gang.key, *WAITING)]
    others = yielding.to(books, list(circle), rank, applications[leader].unit)
    credits, admitted = admission.credits_for(books, [*own, *others]), {}
    for gang, application in applications.items():
        # Usage may have grown while it was in the queue.
        unit: QueueUnit = structs.replace(application.unit, credits=credits)
        status = coordinator.filter(unit, books.holdings)
        status = coordinator.pre_dequeue(unit, books.holdings) if status.is_success else status
        if cause := status.as_cause():
            _turn_away(books, leader, rank, admission.refusal_of(books, unit, cause, now), now)
            return None
        application = structs.replace(application, unit=unit)
        admitted[gang] = admission.admit(books, gang, circle[gang], application, now)
        credits += ((unit.tenant, unit.resources, -1),)

    demands = tuple(each.demand for each in admitted.values())
    borrowable = yielding.for_backfill(books, list(circle), demands, others)
    conduct, snapshot = leader.conduct, books.ledger.snapshot(books.catalog)
    conduct.waiting_since = conduct.waiting_since or now
    context = SchedulingContext(
        demands,
        evictions.with_nominees(books, circle, snapshot.without(_places(own))),
        now,
        books.ledger.accounts,
        Occupants(books, (gang.key for gang in circle), now),
        books.framework.max_hold_seconds,
        displaceable=_places(others),
        backfill=_places(borrowable),
        excluded_nodes=frozenset(
            node for gang in circle for node, until in gang.conduct.shunned.items() if now < until
        ),
        holds_partial=all(_gathers(gang, standing, now) for gang, standing in circle.items()),
        preparing=tuple(
            context
            for launch in books.launches.values()
            if not launch.permitted
            for context in launch.unbound.values()
        ),
        waiting_since=conduct.waiting_since,
        evict_after=conduct.evict_after,
        reserve_after=conduct.reserve_after,
        stalls=conduct.stalls,
    )
    yielding.describe_set_asides(books, context, list(circle), others)
    for gang in circle:
        if gang.key.dialect is not Dialect.NONE:
            gang.conduct.rounds |= dict.fromkeys(gang.members.pending, gang.conduct.schedule_cycle)
            gang.conduct.schedule_cycle += 1
    return Attempt(leader.key, rank, queued_at, circle, admitted, own, others, borrowable, context)


def _turn_away(books: Books, gang: Gang, rank: Rank, refusal: Refusal, now: float) -> None:
    """A gang that is not admitted holds no room for members that it cannot place."""
    yielding.give_up(books, gang)
    gang.leave_out((), None)
    if gang.wait_for(refusal.cause):
        books.effects.append(RecordWait(gang.key, len(gang.members.pending), refusal.cause))
    books.park(gang, rank, refusal, now)


def _fail(books: Books, gang: Gang, error: PluginError, now: float) -> None:
    books.effects.append(RecordFailure(error))
    if gang.wait_for(error.cause):
        books.effects.append(RecordWait(gang.key, len(gang.members.pending), error.cause))
    gang.back_off(now)
    gang.conduct.due = True
    books.queue.remove(gang.key)
    books.gangs.touch(gang)


def _urgency(gang: Gang) -> Urgency:
    if gang.conduct.stranded_by:
        return Urgency.HALF_BOUND
    damaged = gang.conduct.below_quorum_since is not None
    if (
        damaged
        or not gang.members.pending
        or any(p.nominated for p in gang.members.pending.values())
    ):
        return Urgency.REPAIR
    return Urgency.NORMAL


def _queued(gang: Gang, standing: Standing, priority: int) -> QueuedGang:
    lead, group = gang.members.lead, standing.pod_group
    assert lead is not None
    return QueuedGang(gang.key, priority, group.created if group else lead.created, lead.labels)


def _places(holds: list[Hold]) -> tuple[tuple[Pod, str], ...]:
    return tuple((hold.pod, hold.node) for hold in holds)


def _gathers(gang: Gang, standing: Standing, now: float) -> bool:
    """Whether it keeps the places it finds while it waits for the rest."""
    if now < gang.conduct.gather_after:
        return False
    # Replacements have first claim. Members that a raised quorum asks for are not replacements.
    lost_members = gang.record is not None and standing.counted < gang.record.quorum
    return lost_members or bool(gang.conduct.stranded_by) or standing.spec.mode is Mode.NON_STRICT
