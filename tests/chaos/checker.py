"""Holds the API server's history to Muster's guarantees. It shares no code with Muster.

`violations` are what went wrong for good. `unsettled` is what may be so for a while, but must
pass once the faults have stopped. Each is a line that begins with the name of its rule.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime

from tests.chaos.devices import Claim, Claims
from tests.chaos.room import Pod, Room

CARD_GB = 80
# Muster deletes a pod with the pod's own grace period, and nobody else here does.
MUSTERS_GRACE = 30
_NAMED_ONCE = {"Pod": "pod", "ResourceClaim": "claim", "Namespace": "namespace"}


@dataclass
class Job:
    """A gang, or a plain pod. A run lasts while any of its pods is bound."""

    pods: dict = field(default_factory=dict)
    started: bool = False  # This run has had its quorum.
    passed_over: set = field(default_factory=set)  # Waiting when it did, and never bound since.
    late: bool = False  # One of its binds landed in a later epoch.
    lost_bound: bool = False  # To someone other than Muster.
    first_loss: int | None = None  # The epoch in which it first lost a pod to anyone.
    doomed: set = field(default_factory=set)  # Bound when it was seen below its quorum.
    served: set = field(default_factory=set)  # Those that a claim has ever been reserved for.

    @property
    def bound(self):
        return [pod for pod in self.pods.values() if pod.counts]

    @property
    def pending(self):
        return [pod for pod in self.pods.values() if pod.pending]


class Checker:
    def __init__(self):
        self.violations = []
        self.seen = Counter()
        self.jobs = defaultdict(Job)
        self.claims = Claims()
        self._pods = {}
        self._room = Room(CARD_GB)
        self._epoch = 0
        self._terms = []  # (when it began, holder)
        self._placed = {}  # The pods that take room.
        self._late = set()
        self._nominees = set()  # The (queue, priority) of each pod that has been nominated.
        self._nominated = set()  # Their gangs and queues, as `Pod.moved_for` has them.
        self._bearers = {}  # By kind and name, who has or had it.

    def read(self, events):
        for change, manifest in events:
            name, kind = manifest["metadata"]["name"], manifest["kind"]
            if kind in _NAMED_ONCE:
                self._name(_NAMED_ONCE[kind], name, manifest["metadata"].get("uid"))
            match kind:
                case "Node":
                    self._room.nodes[name] = manifest
                case "Queue":
                    self._room.queues[name] = manifest
                case "ResourceSlice":
                    spec = manifest["spec"]
                    self._room.devices[spec["nodeName"]] = len(spec["devices"])
                case "ResourceClaim":
                    self._claim(Claim.of(manifest), gone=change == "DELETED")
                case "Lease":
                    self._lease(manifest["spec"])
                case "Pod" if manifest["spec"]["schedulerName"] == "muster":
                    self._pod(Pod.of(manifest), gone=change == "DELETED")

    def read_requests(self, requests):
        """Each bind, eviction or write to a claim as (when it began, whose it was, what it was)."""
        for at, identity, what in requests:
            begun = bisect_right(self._terms, at, key=lambda term: term[0])
            if not begun or self._terms[begun - 1][1] != identity:
                self.violations.append(f"lease: {identity} began {what} without the Lease")

    def unsettled(self):
        over = self._room.overfull(self._placed.values())
        unserved = (p.name for p in self._placed.values() if p.counts and not self.claims.serve(p))
        return [
            *(f"devices: {name} is left bound without its devices" for name in unserved),
            *(f"devices: {name} is left stranded" for name in self.claims.stranded(self._placed)),
            *(f"room: {place} is left over by {float(by):g}" for place, by in over.items()),
            *(f"gang: {name} is left partly bound" for name in self._half_bound()),
            *(f"placed: {name} fits, but waits" for name in self._waiting() if self._fits(name)),
        ]

    def hopeless(self):
        """The waiting pods that have no room, unless Muster has yet to release pods or devices."""
        waiting = (pod for pod in self._pods.values() if pod.pending)
        names = self._waiting() - self._half_bound()
        names -= {pod.job for pod in waiting if self.claims.keep_devices(pod)}
        return [pod for name in names if not self._fits(name) for pod in self.jobs[name].pending]

    def orphans(self):
        """The claims with no devices whose pods have gone."""
        claims = self.claims.by_name.values()
        return [e for e in claims if e.owner and e.owner not in self._pods and not e.devices]

    def namespaces_in_use(self):
        return {each.namespace for each in (*self._pods.values(), *self.claims.by_name.values())}

    def at_rest(self):
        pods = (pod for job in self.jobs.values() for pod in job.pods.values())
        return all(pod.node and pod.grace is None for pod in pods)

    def _name(self, kind, name, bearer):
        """A name that came round again would hide a table that never forgets one."""
        if (kind, name) not in self._bearers:
            self.seen[f"names of {kind}s"] += 1
        elif self._bearers[kind, name] != bearer:
            self.violations.append(f"names: a second {kind} is called {name}")
        self._bearers[kind, name] = bearer

    def _lease(self, spec):
        self._epoch, holder = spec.get("leaseTransitions", 0), spec.get("holderIdentity")
        term = datetime.fromisoformat(spec["acquireTime"]).timestamp(), holder
        if holder and term not in self._terms[-1:]:
            self._terms.append(term)
            self.seen["terms"] += 1

    def _claim(self, claim, *, gone):
        pod, old = self._pods.get(claim.owner), self.claims.by_name.get(claim.name)
        was_served = pod and pod.counts and self.claims.serve(pod)
        self.violations += self.claims.put(claim, gone=gone)
        if was_served and not self.claims.serve(pod) and pod.uid not in self._late:
            self.violations.append(f"devices: {pod.name} lost its devices while it ran")
        if pod and pod.uid in claim.reserved_for:
            self.jobs[pod.job].served.add(pod.uid)
        if pod and pod.pending and old and old.devices and not claim.devices:
            self.seen["claims of waiting pods cleared"] += 1

    def _pod(self, pod, *, gone):
        self._name("gang", pod.gang, (pod.namespace, pod.job))
        job = self.jobs[pod.job]
        old = job.pods.get(pod.uid)
        if old and old.grace is None and not old.finished and (gone or pod.grace is not None):
            self._deletion(job, pod)
        if pod.nominated:
            self._nominees.add((pod.queue, pod.priority))
            self._nominated |= {pod.gang, f"queue {pod.queue}"}
        job.pods[pod.uid] = self._placed[pod.uid] = self._pods[pod.uid] = pod
        if gone or not pod.takes_room:
            del self._placed[pod.uid]
        if gone:
            del job.pods[pod.uid], self._pods[pod.uid]
        elif pod.node and not (old and old.node):
            self._bind(job, pod)
        if not job.bound:
            job.started = False
        if not job.pods:
            del self.jobs[pod.job]

    def _bind(self, job, pod):
        self.seen["binds"] += 1
        if not job.started and len(job.bound) >= pod.quorum:
            job.started, job.passed_over = True, {each.uid for each in job.pending}
        job.passed_over.discard(pod.uid)
        if pod.epoch < self._epoch:
            self.seen["late binds"] += 1
            self._late.add(pod.uid)
            job.late = True
        elif not self.claims.serve(pod):
            self.violations.append(f"devices: {pod.name} was bound before its claim was reserved")
        elif pod.claimed and len(job.served) < pod.quorum:
            self.violations.append(f"devices: {pod.name} was bound before its gang had its claims")
        self.seen["binds with claims"] += bool(pod.claimed)
        if self._room.overfull(self._placed.values()):
            timely = [each for each in self._placed.values() if each.uid not in self._late]
            others = self._room.overfull(each for each in timely if each is not pod)
            for place, by in self._room.overfull(timely).items():
                if by > others.get(place, 0):
                    self.violations.append(f"room: {pod.name} put {place} over by {float(by):g}")
            self.seen["late binds that overcommitted"] += pod.uid in self._late

    def _deletion(self, job, pod):
        if job.first_loss is None:
            job.first_loss = self._epoch
        if pod.grace != MUSTERS_GRACE:
            job.lost_bound |= bool(pod.node)
        elif pod.moved_for:
            self._move(pod)
        elif pod.disruption == "PreemptionByScheduler" and self._has_claimant(pod):
            self.seen["evictions"] += 1
        elif job.late:
            self.seen["pods of late gangs taken back"] += 1
        elif not job.started or (job.passed_over and job.lost_bound and self._is_short(job, pod)):
            self.seen["half-bound pods released"] += 1
        elif pod.repairs and self._is_short(job, pod):
            self.seen["damaged pods released"] += 1
        else:
            self.violations.append(f"gang: {pod.job} had started, and lost {pod.name} to Muster")
        # A release that is under way may be crossed by a replacement's bind.
        left = {each.uid for each in job.bound} - {pod.uid}
        if len(left) < pod.quorum:
            job.doomed |= left

    def _move(self, pod):
        self.seen["moves"] += 1
        if not pod.owned:
            self.violations.append(f"move: {pod.name} has no owner to replace it")
        if pod.moved_for not in self._nominated:
            self.violations.append(f"move: {pod.moved_for} was never given the room of {pod.name}")

    def _is_short(self, job, pod):
        return len(job.bound) < pod.quorum or pod.uid in job.doomed

    def _has_claimant(self, victim):
        return any(
            priority > victim.priority if queue == victim.queue else self._may_reclaim(queue)
            for queue, priority in self._nominees
        )

    def _may_reclaim(self, queue):
        spec = self._room.queues[queue]["spec"]
        return "guarantee" in spec or spec.get("reclaim") == "FairShare"

    def _half_bound(self):
        """Where the pods left cannot prove that a gang never started, Muster must spare it."""
        return {
            name
            for name, job in self.jobs.items()
            if job.bound and not job.started
            if not job.lost_bound and job.first_loss in (None, self._epoch)
        }

    def _waiting(self):
        return {name for name, job in self.jobs.items() if job.pending}

    def _fits(self, name):
        job = self.jobs[name]
        pod = job.pending[0]
        needed = max(pod.quorum - len(job.bound), 1)
        others = list(self._placed.values())
        return needed <= len(job.pending) and self._room.fits(pod, needed, others)
