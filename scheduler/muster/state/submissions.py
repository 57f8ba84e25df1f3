"""How suspended Jobs, and PodGroups that have no pods yet, become the coordinator's units."""

from msgspec import structs

from muster.framework import QueueUnit
from muster.framework.guard import PluginError
from muster.model.catalog import Job, PriorityClass, Submission
from muster.model.causes import Cause, Reason
from muster.model.errors import quoted
from muster.model.gangs import Dialect, GangKey, PodGroup
from muster.model.profiles import ProfileName
from muster.model.quotas import PRIORITY_SCOPE, Footprint, scopes_of, usage_of
from muster.model.resources import GPU, PODS, Resources
from muster.state import promises
from muster.state.books import Books
from muster.state.effects import MarkJob, RecordFailure
from muster.state.promises import ASSUMED_SECONDS
from muster.state.units import Promise, Ticket, Units

_EVICTING = frozenset({"preempt", "reclaim"})


def key_of(job_key: str) -> GangKey:
    namespace, _, name = job_key.partition("/")
    return GangKey(namespace, name, Dialect.NONE)


def put_job(books: Books, job_key: str, job: Job | None, now: float) -> None:
    units, key = books.units, key_of(job_key)
    submission, promise = job.submission if job else None, units.promises.get(key)
    if job is None or submission is None or (promise and promise.source.uid != job.uid):
        forget(books, key)
        promise = None
    if job is None or submission is None:
        return
    if submission.waits:
        if promise and _terms(promise.source) == _terms(job):
            promise.source = job  # Our write has lost against another, and is made again.
            books.effects.append(MarkJob(job, promise.note))
        else:
            promises.drop(books, key)
            enqueue(books, key, job)
        return

    units.remove(key)
    if submission.admitted_at is None:
        books.effects.append(MarkJob(job))  # It started without us. A pause must stick even so.
    if submission.suspended:
        promises.drop(books, key)
    elif submission.admitted_at is not None or promise:
        _assume(books, key, job, submission.admitted_at or 0.0, now)


def put_group(books: Books, group: PodGroup, *, awaits_pods: bool) -> None:
    promise = books.units.promises.get(group.key)
    if awaits_pods and not group.admitted and promise is None:
        enqueue(books, group.key, group)
    else:
        books.units.remove(group.key)


def forget(books: Books, key: GangKey) -> None:
    books.units.remove(key)
    promises.drop(books, key)


def rebuild(books: Books, now: float) -> None:
    """A leader works out from the objects what waits, and what an earlier one has admitted."""
    books.units = Units()
    if books.epoch is None:
        return
    note_cards(books)
    books.units.redescribe = False
    for job in books.catalog.of(Job).values():
        put_job(books, job.key, job, now)
    for gang in books.gangs:
        if (group := gang.pod_group) and group.admitted_at is not None:
            _assume(books, group.key, group, group.admitted_at, now)
    for pod in books.pods.values() if books.units.promises else ():
        promises.note_pod(books, None, pod, now)


def note_cards(books: Books) -> None:
    """What a unit costs in GPUs and in their memory depends on the sizes of card that there are."""
    least = books.ledger.card_sizes.least
    prices = least({GPU: 1}), least({ProfileName(1).resource_name: 1})
    books.units.redescribe |= prices != books.units.card_prices
    books.units.card_prices = prices


def redescribe(books: Books) -> None:
    """Any unit may now have another queue or another priority."""
    for ticket in list(books.units.tickets.values()):
        enqueue(books, ticket.key, ticket.source, anew=True)
    for promise in books.units.promises.values():
        promises.restate(books, promise, _describe(books, promise.source)[0])


def enqueue(books: Books, key: GangKey, source: Job | PodGroup, *, anew: bool = False) -> Ticket:
    old = books.units.tickets.get(key)
    old = old if old and old.source.uid == source.uid else None
    if old and not anew and _terms(old.source) == _terms(source):
        old.source = source
        return old
    unit, problem = _describe(books, source)
    created = source.created if isinstance(source, PodGroup) else _submission(source).created
    arrival = old.arrival if old else next(books.units.arrivals)
    ticket = Ticket(
        key, source, unit, created, arrival, problem=problem, cause=old.cause if old else None
    )
    try:
        ticket.score = 0 if problem else books.framework.coordinator.score(unit, books.holdings)
    except PluginError as error:
        books.effects.append(RecordFailure(error))
        ticket.problem = error.cause
    books.units.add(ticket)
    return ticket


def _assume(books: Books, key: GangKey, source: Job | PodGroup, at: float, now: float) -> None:
    unit, until = _describe(books, source)[0], at + ASSUMED_SECONDS
    if promise := books.units.promises.get(key):
        promise.source = source
        promises.restate(books, promise, unit)
        promises.expect_until(books, promise, max(promise.until, until), now)
    else:
        promises.make(books, Promise(key, source, unit, until), now)


def _terms(source: Job | PodGroup) -> object:
    """What admission depends on."""
    if isinstance(source, PodGroup):
        return source.spec, source.min_limits
    return structs.replace(_submission(source), resource_version="")


def _submission(job: Job) -> Submission:
    assert job.submission is not None, f"Job {job.key} names no queue"
    return job.submission


def _describe(books: Books, source: Job | PodGroup) -> tuple[QueueUnit, Cause | None]:
    unit, problem = _of_job(books, source) if isinstance(source, Job) else _of_group(books, source)
    if _EVICTING.isdisjoint(books.framework.actions):
        unit = structs.replace(unit, may_evict=False)
    try:
        return books.framework.coordinator.place_in_tenant(unit, books.holdings), problem
    except PluginError as error:
        books.effects.append(RecordFailure(error))
        return structs.replace(unit, tenant=unit.queue or ""), error.cause


def _of_job(books: Books, job: Job) -> tuple[QueueUnit, Cause | None]:
    submission, (namespace, name) = _submission(job), job.key.split("/", 1)
    unit = QueueUnit("Job", namespace, name, 0, {}, queue=submission.queue)
    if isinstance(template := submission.template, Cause):
        return unit, template
    pod, classes = template.pod, books.catalog.of(PriorityClass)
    if template.priority_class:
        chosen = classes.get(template.priority_class)
        if chosen is None:  # The API server would refuse its pods.
            message = f"PriorityClass {quoted(template.priority_class)} does not exist."
            return unit, Cause(Reason.INVALID, message)
    else:
        chosen = _default_class(books)
    count = submission.expected
    quorum = min(pod.settings.min_member or count, count)
    cost, usage = (
        books.ledger.card_sizes.least(pod.requests),
        usage_of(pod.requests, template.limits),
    )
    scopes = dict(template.scopes) | ({PRIORITY_SCOPE: chosen.key} if chosen else {})
    return structs.replace(
        unit,
        priority=chosen.value if chosen else 0,
        resources=_times(cost, quorum),
        spot_resources=_times(cost, count - quorum),
        preemptible=pod.settings.preemptible is not False,
        may_evict=not (pod.never_evicts or (chosen and chosen.never_evicts)),
        footprint=Footprint(_times(usage, quorum), tuple(scopes.items())),
        spot_usage=_times(usage, count - quorum),
    ), None


def _of_group(books: Books, group: PodGroup) -> tuple[QueueUnit, Cause | None]:
    spec = group.spec
    chosen = books.catalog.of(PriorityClass).get(spec.priority_class or "") or _default_class(books)
    requests = {PODS: max(spec.min_member or 0, 1), **dict(spec.min_resources or ())}
    scopes = scopes_of(
        requests, chosen.key if chosen else "", terminating=False, cross_namespace=False
    )
    return QueueUnit(
        "PodGroup",
        group.key.namespace,
        group.key.name,
        chosen.value if chosen else 0,
        books.ledger.card_sizes.least(requests),
        queue=spec.queue,
        preemptible=spec.preemptible is not False,
        may_evict=not (chosen and chosen.never_evicts),
        footprint=Footprint(usage_of(requests, dict(group.min_limits)), scopes),
    ), spec.problem


def _default_class(books: Books) -> PriorityClass | None:
    defaults = (each for each in books.catalog.of(PriorityClass).values() if each.is_default)
    return min(defaults, key=lambda each: each.value, default=None)


def _times(amounts: Resources, count: int) -> Resources:
    return {name: amount * count for name, amount in amounts.items() if count}
