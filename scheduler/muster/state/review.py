"""The look that a gang gets after anything has happened to it, or when one of its times comes."""

import math
from collections.abc import Hashable

from muster.model.catalog import Job, PriorityClass
from muster.model.causes import Cause, Reason
from muster.model.gangs import Dialect, PodGroup, Progress
from muster.state import (
    admission,
    attempts,
    health,
    launches,
    parking,
    promises,
    submissions,
    yielding,
)
from muster.state.books import Books
from muster.state.effects import RecordWait, ReportPod, ReportProgress
from muster.state.gang import Gang
from muster.state.holds import WAITING, HoldKind
from muster.state.members import Stage
from muster.state.pre_filter import pre_filter, timed_out
from muster.state.quorum import Standing, job_key, standing_of

_OVERDUE = Cause(Reason.ERROR, "The pods could not be bound in time, and will be placed again.")


def review(books: Books, gangs: list[Gang], now: float) -> None:
    if books.epoch is not None:
        # First for all of them, since a gang's readiness depends on its siblings' health.
        for gang in gangs:
            if launch := gang.conduct.launch:
                launches.give_up_stalled(books, launch, now)
            if (launch := gang.conduct.launch) and now >= launch.expires:
                launches.abandon(books, launch, _OVERDUE, now)
            if gang.key.dialect is not Dialect.NONE and not gang.conduct.launch:
                health.diagnose(books, gang, standing_of(books, gang), now)
        for gang in gangs:
            _advance(books, gang, now)
            if books.units.promises:
                promises.note_gang(books, gang, now)
    for gang in gangs:
        if gang.empty:
            books.gangs.forget(gang)


def _advance(books: Books, gang: Gang, now: float) -> None:
    conduct, standing = gang.conduct, standing_of(books, gang)
    if now >= conduct.retry_at:
        conduct.retry_at, conduct.due = math.inf, True
    times: list[float | None] = []
    if conduct.launch:
        times += conduct.launch.expires, launches.stall_time(conduct.launch)
    elif gang.key.dialect is Dialect.NONE and not conduct.aside:
        _queue(books, gang, standing, now)
    else:
        release_time = health.release_time(gang, standing)
        if release_time is not None and now >= release_time:
            health.release(books, gang, standing)
        times += release_time, _expire_holds(books, gang, standing, now)
        _queue(books, gang, standing, now)
    if gang.key.dialect is not Dialect.NONE:
        books.gangs.follow(gang, _subjects(gang, standing))
    if group := standing.pod_group:
        times.append(group.deadline if group.needs_lock else None)
        _report(books, gang, group, standing, now)

    yielding.end_set_aside(books, gang)
    parking.withdraw_signal(books, gang)
    if conduct.cause and conduct.untold:
        books.effects += (ReportPod(uid) for uid in gang.members.pending if uid in conduct.untold)
        conduct.untold = set()
    times += conduct.not_before, conduct.retry_at
    future = [time for time in times if time is not None and now < time < math.inf]
    books.timers.set(gang.key, None if gang.empty else min(future, default=None))


def _queue(books: Books, gang: Gang, standing: Standing, now: float) -> None:
    """Put the gang in the queue if it has changed and may be tried, or say why it may not."""
    conduct = gang.conduct
    if gang.members.pending:
        circle = pre_filter(books, gang, now)
    elif conduct.due and gang.members.bound and admission.to_reserve(gang, standing, now):
        circle = {gang: standing}
    else:
        gang.wait_for(None)
        if conduct.due or not gang.members.bound:
            books.queue.remove(gang.key)
        return

    if isinstance(circle, Cause):
        conduct.due = True
        books.queue.remove(gang.key)
        yielding.give_up(books, gang)
        gang.leave_out((), None)
        if gang.wait_for(circle):
            books.effects.append(RecordWait(gang.key, len(gang.members.pending), circle))
    elif conduct.due and attempts.may_try(books, circle, now):
        attempts.enqueue(books, gang, standing, now)


def _expire_holds(books: Books, gang: Gang, standing: Standing, now: float) -> float | None:
    """Release the holds that are overdue or pointless. Returns when to look at them again."""
    conduct = gang.conduct
    if not gang.members.bound:
        books.holds.release(books.holds.of(gang.key, HoldKind.PLACEHOLDER))
    holds = books.holds.of(gang.key, *WAITING)
    # Places kept after failed binds are for finishing a gang, and none of it is bound.
    if not conduct.stranded_by and holds and holds[0].rank[0] == attempts.Urgency.HALF_BOUND:
        books.holds.release(hold for hold in holds if hold.kind is HoldKind.PARTIAL)
    overdue = [hold for hold in holds if hold.expires <= now]
    books.holds.release(overdue)
    if any(hold.kind is HoldKind.PARTIAL for hold in overdue):
        # Stand aside for as long again, or it would just take the same places back.
        conduct.gather_after = now + standing.wait_seconds
    if 0 < conduct.gather_after <= now:
        conduct.gather_after, conduct.due = 0.0, True
    times = (conduct.gather_after, *(hold.expires for hold in holds))
    return min((time for time in times if time > now), default=None)


def _subjects(gang: Gang, standing: Standing) -> tuple[Hashable, ...]:
    subjects: list[Hashable] = list(standing.spec.gang_group or ())
    if standing.spec.priority_class:
        subjects.append((PriorityClass, standing.spec.priority_class))
    if standing.spec.min_member is None and (job := job_key(gang)):
        subjects.append((Job, job))
    return tuple(subjects)


def _report(books: Books, gang: Gang, group: PodGroup, standing: Standing, now: float) -> None:
    ours = _speaks_for(books, gang, group)
    if gang.key == group.key:
        submissions.put_group(books, group, awaits_pods=ours and not gang.members.all)
    ticket = books.units.tickets.get(group.key) if not gang.members.all else None
    if not ours or (ticket and ticket.cause is None):  # The verdict brings another review.
        return
    cause = (gang.conduct.launch and gang.conduct.launch.waiting) or gang.conduct.cause
    members, lead = gang.members, gang.members.lead
    progress = Progress(
        min_member=standing.minimum or 0,
        unbound=len(members.pending) + members.count(Stage.GATED),
        bound=len(members.bound),
        running=members.running,
        succeeded=members.count(Stage.SUCCEEDED),
        failed=members.count(Stage.FAILED),
        terminating=members.count(Stage.TERMINATING),
        owners=tuple((owner.kind, owner.name) for owner in lead.owners) if lead else (),
        timed_out=timed_out(gang, standing, now),
        admitted=ticket is None,
        problem=standing.spec.problem,
        cause=ticket.cause if ticket else cause,
    )
    if gang.conduct.reported != (group.resource_version, progress):
        gang.conduct.reported = group.resource_version, progress
        books.effects.append(ReportProgress(group, progress))


def _speaks_for(books: Books, gang: Gang, group: PodGroup) -> bool:
    """Whether a PodGroup is ours, and this is the gang whose members its status should count."""
    owner = books.gangs[group.key]
    if gang.members.all and (gang is owner or not owner.members.all):
        owner.claimed = True
        return True
    if gang is not owner:
        return False
    if owner.foreign:
        owner.claimed = False
        return False
    borrower = books.gangs.get(group.key._replace(dialect=Dialect.MUSTER))
    if borrower and (borrower.members.all or borrower.foreign):
        return False
    usual = not books.scheduler_names.isdisjoint(group.usual_schedulers)
    return owner.claimed or usual or group.names_muster
