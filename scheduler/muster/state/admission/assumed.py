"""Owns the usage that is assumed of admitted Jobs and PodGroups until their pods are counted.

A ResourceQuota counts a pod once it exists, and a queue once it has a node or a hold. The assumed
part is always worked out afresh from the live pods, so nothing is charged twice or leaks. Pods
that cannot start are assumed only for a while, or they would keep a limit for ever.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from muster.framework import Accounts, HoldKind
from muster.framework.accounts import Credit
from muster.model.catalog import Job
from muster.model.gangs import Dialect, GangKey, PodGroup
from muster.model.guarantees import Level
from muster.model.pods import Pod
from muster.model.quotas import Footprint, Scopes, resource_of
from muster.model.resources import LARGEST_AMOUNT, PODS, Resources, add_to, excess, times, total
from muster.state.admission.queued_owners import QueuedOwners
from muster.state.admission.stalled import patience_seconds
from muster.state.cache.holds import HoldCache, key_of_controller
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.queue.order import Urgency, Workload
from muster.state.quota.ledger import QuotaLedger
from muster.state.timers import Timers

K = TypeVar("K", bound=Hashable)

ASSUMED_SECONDS = 60.0


def key_of_job(job_key: str) -> GangKey:
    """A Job's workload is known by the key that a plain pod of its name would have."""
    namespace, _, name = job_key.partition("/")
    return GangKey(namespace, name, Dialect.NONE)


@dataclass(eq=False, slots=True)
class AssumedUsage:
    source: Job | PodGroup
    workload: Workload
    note: str = ""  # For the Job's Event.
    until: float = 0.0  # Pods that have not come by then are no longer expected.
    pods: set[str] = field(default_factory=set)  # The live ones, by UID.
    uncharged: Resources = field(default_factory=dict)  # What its queue does not count yet.
    stalled: bool = False  # Some of its pods cannot start, and are assumed no longer.
    # In the names of ResourceQuota: the part whose pods are expected, and whose pods exist.
    expected: Resources = field(default_factory=dict)
    created: Resources = field(default_factory=dict)
    waited: tuple[float, float] | None = None  # From when to when, if this leader admitted it.


class _Sums(dict[str, dict[K, dict[str, int]]], Generic[K]):
    """Running totals under two keys, with no empty entries."""

    def post(self, name: str, key: K, amounts: Resources, sign: int) -> None:
        sums = self.setdefault(name, {})
        add_to(sums.setdefault(key, {}), amounts, sign)
        if not sums[key]:
            del sums[key]
        if not sums:
            del self[name]


class AssumedUsages:
    def __init__(
        self,
        pods: PodCache,
        holds: HoldCache,
        quota: QuotaLedger,
        gangs: GangCache,
        owners: QueuedOwners,
    ) -> None:
        self.by_key: dict[GangKey, AssumedUsage] = {}
        self._pods = pods
        self._holds = holds
        self._quota = quota
        self._gangs = gangs
        self._owners = owners
        self._expiries: Timers[GangKey] = Timers()
        self._stalls: Timers[GangKey] = Timers()
        self._expecting: dict[GangKey, AssumedUsage] = {}
        self._outdated: dict[AssumedUsage, None] = {}
        # These two are first by queue. The first is then by priority, and by whether protected.
        self._by_priority: _Sums[tuple[float, bool]] = _Sums()
        self._by_namespace: _Sums[str] = _Sums()
        self._expected: _Sums[Scopes] = _Sums()  # These two are first by namespace.
        self._created: _Sums[Scopes] = _Sums()

    @property
    def next_deadline(self) -> float:
        return min(self._expiries.earliest, self._stalls.earliest)

    def put(self, source: Job | PodGroup, workload: Workload, note: str = "") -> AssumedUsage:
        usage = self.by_key.setdefault(workload.key, AssumedUsage(source, workload, note))
        usage.source = source
        if workload != usage.workload:
            self._post(usage, -1)
            self._note_gone(usage)
            usage.workload = workload
            self._post(usage, 1)
            self._quota.note_share_moved(workload.unit.tenant)
        self._outdated[usage] = None
        return usage

    def remove(self, key: GangKey) -> None:
        if usage := self.by_key.pop(key, None):
            self._post(usage, -1)
            self._outdated.pop(usage, None)
            self._expecting.pop(key, None)
            self._expiries.set(key)
            self._stalls.set(key)
            self._note_gone(usage)

    def expect_until(self, usage: AssumedUsage, until: float) -> None:
        key, now = usage.workload.key, self._quota.now
        usage.until = min(until, now + ASSUMED_SECONDS)
        self._outdated[usage] = None
        if now < usage.until:
            self._expiries.set(key, usage.until)
            self._expecting[key] = usage
        else:
            self._expiries.set(key)
            if self._expecting.pop(key, None):
                self._quota.note_freed(usage.workload.unit.tenant)

    def take_expired(self) -> list[AssumedUsage]:
        for key in self._stalls.take_due(self._quota.now):
            self._outdated[self.by_key[key]] = None
        expired = [self.by_key[key] for key in self._expiries.take_due(self._quota.now)]
        for usage in expired:
            self.expect_until(usage, self._quota.now)
        return expired

    def of_pod(self, pod: Pod) -> AssumedUsage | None:
        if pod.owners and pod.owners[0].kind == "Job":
            usage = self.by_key.get(GangKey(pod.namespace, pod.owners[0].name, Dialect.NONE))
            if usage and usage.source.uid == pod.owner_uid:
                return usage
        if (top := self._owners.key_above(pod)) and (usage := self.by_key.get(key_of_job(top))):
            return usage
        if pod.membership and pod.membership.dialect in (Dialect.VOLCANO, Dialect.MUSTER):
            return self.by_key.get(GangKey(pod.namespace, pod.membership.name, Dialect.VOLCANO))
        return None

    def waiting_since(self, pod: Pod) -> float:
        """The first pods of an admitted workload have waited for as long as it has."""
        usage = self.of_pod(pod) if self.by_key else None
        if usage and usage.waited and pod.created < usage.waited[1] + ASSUMED_SECONDS:
            return min(usage.waited[0], pod.created)
        return pod.created

    def note_pod(self, pod: Pod, *, exists: bool) -> None:
        """Call this too when a pod's holds change, since its queue counts those."""
        if usage := self.of_pod(pod):
            self._outdated[usage] = None
            if exists and not pod.finished and not pod.terminating:
                usage.pods.add(pod.uid)
            elif pod.uid in usage.pods:
                usage.pods.remove(pod.uid)
                # A Job replaces its pods. Whether a PodGroup's owner will, nobody knows.
                replaces = isinstance(usage.source, Job)
                self.expect_until(usage, self._quota.now + ASSUMED_SECONDS * replaces)

    def note_gang(self, gang: Gang) -> None:
        """The cause for which a gang waits may have changed. `note_pod` covers only its lead."""
        for _, owner in gang.members.owners if self.by_key else ():
            key = owner and GangKey(gang.key.namespace, owner.name, Dialect.NONE)
            if key and (usage := self.by_key.get(key)):
                self._outdated[usage] = None

    def recount(self) -> None:
        outdated, self._outdated = self._outdated, {}
        for usage in outdated:
            uncharged, foreseen = usage.uncharged, total([usage.expected, usage.created])
            self._post(usage, -1)
            self._count(usage)
            self._post(usage, 1)
            still_foreseen = total([usage.expected, usage.created])
            if usage.uncharged != uncharged:
                self._quota.note_share_moved(usage.workload.unit.tenant)
            if excess(uncharged, usage.uncharged) or excess(foreseen, still_foreseen):
                self._quota.note_freed(usage.workload.unit.tenant)
            over = self._quota.now >= usage.until and not usage.uncharged
            if over and isinstance(usage.source, PodGroup):
                self.remove(usage.workload.key)

    def held_for(self, source: Job | PodGroup) -> tuple[Credit, ...]:
        """The quota that a moved Job has kept, in the places that are held for its next pods."""
        if not isinstance(source, Job):
            return ()
        key = key_of_controller(source.key.partition("/")[0], source.uid)
        return self._quota.credits_for(self._holds.of(key, HoldKind.MOVE))

    def against_job(self, workload: Workload) -> Iterator[Credit]:
        """Admitting a Job cannot be taken back, so all that is assumed counts against it."""
        unit, tree = workload.unit, self._quota.tree
        for queue in tree.subtree(tree.root(unit.tenant)) if self._by_priority else ():
            for (priority, protected), cost in self._by_priority.get(queue, {}).items():
                # Its pods would be placed before those of a lower priority, or would evict them.
                if not (unit.may_evict and queue == unit.tenant and priority < unit.priority):
                    yield Credit(queue, cost, -1, protected=protected)

    def against_gang(self, workload: Workload) -> Iterator[Credit]:
        """Only while pods are expected. After that they are gangs, and take their own turns."""
        priority = workload.unit.priority
        for usage in self._expecting.values():
            other = usage.workload
            # Between namespaces, fair share and not age has given the other its turn.
            by_share = other.tenant != workload.tenant and other.unit.priority >= priority
            elsewhere = other.tenant.queue != workload.tenant.queue
            if by_share or elsewhere or other.rank < workload.rank:
                yield other.unit.as_used(usage.uncharged)

    def footprints(self, namespace: str) -> tuple[tuple[Footprint, ...], ...]:
        """Those of a namespace's pods that are expected, and of those that have been created."""
        return tuple(
            tuple(Footprint(usage, scopes) for scopes, usage in sums.get(namespace, {}).items())
            for sums in (self._expected, self._created)
        )

    def uncharged(self, queues: Iterable[str], namespace: str | None) -> Resources:
        if namespace is None:
            return total(cost for q in queues for cost in self._by_priority.get(q, {}).values())
        return total(self._by_namespace.get(q, {}).get(namespace, {}) for q in queues)

    def _count(self, usage: AssumedUsage) -> None:
        unit, least = usage.workload.unit, self._quota.costs.least
        # A pod that outlives its Job can no longer be traced to the owner above that.
        known = filter(None, map(self._pods.get, usage.pods))
        pods = [pod for pod in known if not (pod.finished or pod.terminating)]
        usage.pods = {pod.uid for pod in pods}
        placed, unplaced = list[Pod](), list[Pod]()
        for pod in pods:
            (placed if pod.node or self._holds.get(pod.uid) else unplaced).append(pod)
        for key in {pod.gang_key for pod in pods if pod.membership}:
            holds = self._holds.of(key, HoldKind.PLACEHOLDER, HoldKind.REPLACEMENT)
            placed += (hold.pod for hold in holds)
        expecting, hopeful = self._quota.now < usage.until, self._unstalled(usage, unplaced)
        usage.stalled = len(hopeful) < len(unplaced)
        usage.uncharged = excess(unit.resources, least(_requests(placed), placed))
        if not expecting:
            absent = excess(usage.uncharged, least(_requests(hopeful), hopeful))
            usage.uncharged = excess(usage.uncharged, absent)
        whole = total([unit.footprint.usage, unit.spot_usage])
        usage.created = _share(whole, _requests(pods))
        usage.expected = excess(whole, usage.created) if expecting else {}

    def _unstalled(self, usage: AssumedUsage, unplaced: list[Pod]) -> list[Pod]:
        """Also notes when the first of these will count as stalled."""
        by_gang: dict[GangKey, list[Pod]] = defaultdict(list)
        for pod in unplaced:
            by_gang[pod.gang_key].append(pod)
        hopeful, earliest, tenant = list[Pod](), math.inf, usage.workload.unit.tenant
        for key, pods in by_gang.items():
            until = math.inf
            if (gang := self._gangs.get(key)) and self._gangs.is_ours(pods[0]):
                seconds = patience_seconds(gang, self._gangs.status(gang), tenant, self._quota)
                until = max(pod.created for pod in pods) + seconds
            if self._quota.now < until:
                hopeful += pods
                earliest = min(earliest, until)
        self._stalls.set(usage.workload.key, earliest)
        return hopeful

    def _note_gone(self, usage: AssumedUsage) -> None:
        self._quota.note_freed(usage.workload.unit.tenant)
        self._quota.note_share_moved(usage.workload.unit.tenant)

    def _post(self, usage: AssumedUsage, sign: int) -> None:
        unit = usage.workload.unit
        priority = math.inf if usage.workload.rank.urgency == Urgency.FRONT else unit.priority
        self._by_priority.post(unit.tenant, (priority, not unit.preemptible), usage.uncharged, sign)
        self._by_namespace.post(unit.tenant, unit.namespace, usage.uncharged, sign)
        self._expected.post(unit.namespace, unit.footprint.scopes, usage.expected, sign)
        self._created.post(unit.namespace, unit.footprint.scopes, usage.created, sign)


class AccountsWithAssumed(Accounts):
    """Shares as if admitted Jobs ran already, or one tenant would get all freed quota."""

    def __init__(self, quota: QuotaLedger, assumed: AssumedUsages) -> None:
        self._quota = quota
        self._assumed = assumed

    def __getattr__(self, name: str) -> object:
        return getattr(self._quota, name)

    def running(self, level: Level, credits: Iterable[Credit] = ()) -> Resources:
        return total(
            [self._quota.running(level, credits), self._assumed.uncharged(level.queues, None)]
        )

    def dominant_share(self, queues: Iterable[str], namespace: str | None = None) -> float:
        names = queues if isinstance(queues, list) else list(queues)
        # What no node offers yet only breaks ties. Present use is half of a share.
        shares = (
            amount / 2 / ((name != PODS and self.capacity.get(name)) or LARGEST_AMOUNT)
            for name, amount in self._assumed.uncharged(names, namespace).items()
        )
        return self._quota.dominant_share(names, namespace) + max(shares, default=0.0)


def _requests(pods: list[Pod]) -> Resources:
    shapes = Counter(pod.shape for pod in pods)
    return total(times(dict(shape.requests), count) for shape, count in shapes.items())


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
