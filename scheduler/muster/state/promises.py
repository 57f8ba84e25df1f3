"""What is assumed of admitted units, until their queue and their ResourceQuotas count it.

A ResourceQuota counts a pod once it exists, and a queue once it has a place. An assumption is
always worked out afresh from the unit's live pods, so nothing is charged twice or leaks.
"""

from collections import Counter

from muster.framework import QueueUnit
from muster.model.catalog import Job, Template
from muster.model.gangs import Dialect, GangKey
from muster.model.pods import Pod
from muster.model.quotas import resource_of
from muster.model.resources import PODS, Resources, excess, total
from muster.state.books import Books
from muster.state.gang import Gang
from muster.state.holds import HoldKind
from muster.state.units import Promise, Units

ASSUMED_SECONDS = 60.0

# A pod can be seen before the ResourceQuota that counts it, so its arrival is not acted on at once.
_RECOUNT_SECONDS = 1.0
_JOINING = (Dialect.VOLCANO, Dialect.MUSTER)


def make(books: Books, promise: Promise, now: float) -> None:
    books.units.promises[promise.key] = promise
    expect_until(books, promise, promise.until, now)


def drop(books: Books, key: GangKey) -> None:
    units = books.units
    if promise := units.promises.pop(key, None):
        _post(units, promise, -1)
        units.outdated.pop(promise, None)
        units.expiries.set(key, None)
        stir(books, promise.unit)


def restate(books: Books, promise: Promise, unit: QueueUnit) -> None:
    if unit != promise.unit:
        _post(books.units, promise, -1)
        stir(books, promise.unit)
        promise.unit = unit
        _post(books.units, promise, 1)
        books.units.outdated[promise] = None


def expect_until(books: Books, promise: Promise, until: float, now: float) -> None:
    promise.until = min(until, now + ASSUMED_SECONDS)
    books.units.expiries.set(promise.key, promise.until if promise.until > now else None)
    books.units.outdated[promise] = None


def note_pod(books: Books, old: Pod | None, new: Pod | None, now: float) -> None:
    pod = new or old
    if pod is None or (promise := _promise_of(books.units, pod)) is None:
        return
    if new and not new.finished and not new.terminating:
        promise.pods.add(pod.uid)
    elif pod.uid in promise.pods:
        promise.pods.remove(pod.uid)
        # A Job replaces its pods. Whether a PodGroup's owner will, nobody knows.
        again = isinstance(promise.source, Job)
        expect_until(books, promise, now + ASSUMED_SECONDS if again else now, now)
    _outdate(books.units, promise, now)


def note_gang(books: Books, gang: Gang, now: float) -> None:
    """A gang's holds are charged to its queue without any pod changing."""
    if (lead := gang.members.lead) and (promise := _promise_of(books.units, lead)):
        _outdate(books.units, promise, now)


def take_over(books: Books, job: Job, now: float) -> None:
    """A Job whose pods will join an admitted PodGroup asks for the same room, not for more."""
    template = job.submission.template if job.submission else None
    if isinstance(template, Template) and (promise := _promise_of(books.units, template.pod)):
        expect_until(books, promise, now, now)
        recount(books, now)


def recount(books: Books, now: float) -> None:
    units = books.units
    outdated, units.outdated = units.outdated, {}
    for promise in outdated:
        before = promise.uncharged, promise.to_come
        _post(units, promise, -1)
        _count(books, promise, now)
        _post(units, promise, 1)
        if excess(before[0], promise.uncharged) or excess(before[1], promise.to_come):
            stir(books, promise.unit)
        if not isinstance(promise.source, Job) and now >= promise.until and not promise.uncharged:
            drop(books, promise.key)


def root_of(books: Books, queue: str) -> str:
    path = books.ledger.accounts.tree.path(queue)
    return path[-1].key if path else queue


def stir(books: Books, unit: QueueUnit) -> None:
    books.units.roots.add(root_of(books, unit.tenant))
    books.units.namespaces.add(unit.namespace)


def _outdate(units: Units, promise: Promise, now: float) -> None:
    units.outdated[promise] = None
    if units.tickets:
        units.recount_at = min(units.recount_at, now + _RECOUNT_SECONDS)


def _promise_of(units: Units, pod: Pod) -> Promise | None:
    if pod.owners and pod.owners[0].kind == "Job":
        promise = units.promises.get(GangKey(pod.namespace, pod.owners[0].name, Dialect.NONE))
        if promise and promise.source.uid == pod.owner_uid:
            return promise
    if pod.membership and pod.membership.dialect in _JOINING:
        return units.promises.get(GangKey(pod.namespace, pod.membership.name, Dialect.VOLCANO))
    return None


def _count(books: Books, promise: Promise, now: float) -> None:
    unit, accounts, least = promise.unit, books.ledger.accounts, books.ledger.card_sizes.least
    pods = [pod for uid in promise.pods if (pod := books.pods.get(uid))]
    placed, unplaced = [], []
    for pod in pods:
        held = books.holds.get(pod.uid)
        charged = pod.uid in accounts.charges(held.pod.queue if held else pod.queue)
        placed.append(pod) if charged else unplaced.append(pod)
    for key in {pod.gang_key for pod in pods if pod.membership}:
        placed += (hold.pod for hold in books.holds.of(key, HoldKind.PLACEHOLDER))

    expected = now < promise.until
    promise.uncharged = excess(unit.resources, least(_requests(placed)))
    if not expected:
        promise.uncharged = excess(
            promise.uncharged, excess(promise.uncharged, least(_requests(unplaced)))
        )
    usage = total([unit.footprint.usage, unit.spot_usage])
    promise.come = _share(usage, _requests(pods))
    promise.to_come = excess(usage, promise.come) if expected else {}


def _requests(pods: list[Pod]) -> Resources:
    shapes = Counter(pod.shape for pod in pods)
    return total({k: v * count for k, v in shape.requests} for shape, count in shapes.items())


def _share(usage: Resources, requests: Resources) -> Resources:
    """The part of a unit's usage that pods with these requests make up. Limits go in proportion."""
    share = {}
    for name, amount in usage.items():
        resource = resource_of(name)
        whole = usage.get(f"requests.{resource}")
        if whole is None:
            resource, whole = PODS, usage[PODS]
        share[name] = amount * min(requests.get(resource, 0), whole) // whole
    return share


def _post(units: Units, promise: Promise, sign: int) -> None:
    unit = promise.unit
    units.uncharged_by_priority.post(unit.tenant, unit.priority, promise.uncharged, sign)
    units.uncharged_by_namespace.post(unit.tenant, unit.namespace, promise.uncharged, sign)
    units.to_come.post(unit.namespace, unit.footprint.scopes, promise.to_come, sign)
    units.come.post(unit.namespace, unit.footprint.scopes, promise.come, sign)
