"""Owns the places that are held for the replacements of moved pods, and each workload's moves.

A replacement is the next new pod of the same controller that asks for the same. The place is held
under the controller's key until then, and under the replacement's gang from then on. It costs
quota only once the moved pod does not, so a queue pays for the two of them once.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from msgspec import structs

from muster.framework import Catalog, Demand, Hold, HoldKind, Plan, SchedulingContext, Victim
from muster.framework.holds import Rank
from muster.framework.moves import Move
from muster.framework.plans import victims_due
from muster.model.catalog import Job
from muster.model.gangs import GangKey, GangSpec
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.quorum import Group, Quorum, tally
from muster.model.resources import Resources, excess, total
from muster.state.admission.demands import narrowed
from muster.state.cache.holds import HoldCache, key_of_controller
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.queue.order import Urgency
from muster.state.quota.ledger import QuotaLedger

_REPLACING_KINDS = ("ReplicaSet", "ReplicationController", "StatefulSet")


def holds_for(plan: Plan, max_hold_seconds: float, now: float) -> list[Hold]:
    due = victims_due(plan, now) if plan.moves else now
    return [
        Hold(
            key_of_controller(move.pod.namespace, move.pod.owner_uid),
            HoldKind.MOVE,
            structs.replace(move.pod, uid=_held_as(move.pod), queue=""),
            move.node,
            min(due + move.hold_seconds, now + max_hold_seconds),
            Rank(Urgency.MOVED, (), 0),
        )
        for move in plan.moves
    ]


@dataclass(eq=False, slots=True)
class _Destination:
    move: Move
    replacement: str = ""  # Its UID, once it has come.


class Moves:
    """This is also the framework's `Owners`."""

    def __init__(
        self,
        catalog: Catalog,
        pods: PodCache,
        holds: HoldCache,
        quota: QuotaLedger,
        gangs: GangCache,
    ) -> None:
        self.next_deadline = math.inf
        self._catalog = catalog
        self._pods = pods
        self._holds = holds
        self._quota = quota
        self._gangs = gangs
        self._destinations: dict[Hashable, list[_Destination]] = {}  # By `_template`.
        self._moves: dict[Hashable, list[float]] = {}  # By `_workload`.

    def will_replace(self, victim: Victim) -> bool:
        controllers = {charge.pod.owner_uid: charge.pod for charge in victim.charges}
        if not all(self._is_replaced(pod, victim) for pod in controllers.values()):
            return False
        gangs = _by_gang(victim)
        names = set(map(str, gangs))
        for pods in gangs.values():
            spec = self._spec_of(pods[0])
            if not self._keeps_its_terms(pods[0], spec):
                return False
            if pods[0].membership and not (
                self._is_whole(pods, spec) and names.issuperset(spec.gang_group or ())
            ):
                return False
        return True

    def replacements(self, victim: Victim) -> list[Demand]:
        demands = []
        for key, old in _by_gang(victim).items():
            spec = self._spec_of(old[0])
            pods = tuple(
                structs.replace(
                    pod,
                    shape=pod.shape if spec.nodes is None else narrowed(pod.shape, spec.nodes),
                    node="",
                    cards=(),
                    placement=None,
                    phase="Pending",
                    started=False,
                    started_at=None,
                    ends=None,
                    run_seconds=pod.runtime(spec),
                    backfilled=False,
                )
                for pod in old
            )
            demands.append(
                Demand(
                    key,
                    pods,
                    len(pods),
                    pods[0],
                    self._quorum_of(pods),
                    required_topology=spec.required_topology or (),
                    preferred_topology=spec.preferred_topology or (),
                )
            )
        return demands

    def recent_moves(self, pod: Pod) -> Sequence[float]:
        ends = self._moves.get(_workload(pod), ()) if self._moves else ()
        return [end for end in ends if self._quota.now < end]

    def cost(self, pod: Pod, node: Node) -> Resources:
        return self._quota.costs.on(pod, node)

    def describe(self, context: SchedulingContext) -> None:
        """Tell an attempt what it needs in order to move pods, or to take a moved pod's place."""
        context.owners = self
        if self._destinations:
            ours = {pod.uid for demand in context.demands for pod in demand.pods}
            taken = (each.replacement for some in self._destinations.values() for each in some)
            context.has_destinations = not ours.isdisjoint(taken)

    def start(self, moves: Sequence[Move], now: float) -> None:
        """A plan with these moves has been committed, and their places are held."""
        if not moves:
            return
        self._moves = {key: ends for key, ends in self._moves.items() if now < max(ends)}
        for move in {_workload(each.pod): each for each in moves}.values():
            self._moves[_workload(move.pod)] = [*self.recent_moves(move.pod), move.counts_until]
        for move in moves:
            self._destinations.setdefault(_template(move.pod), []).append(_Destination(move))

    def note_new_pod(self, pod: Pod) -> None:
        for each in self._destinations.get(_template(pod), ()) if self._destinations else ():
            if self._replacement(each) is None:
                each.replacement = pod.uid
                return

    def advance(self, now: float) -> None:
        """Bring each hold in line with its moved pod and its replacement."""
        self.next_deadline = math.inf
        if not self._destinations:
            return
        pods = (each.move.pod for some in self._destinations.values() for each in some)
        exiting = {pod.gang_key for pod in pods if pod.uid in self._quota.charges(pod.queue)}
        self._destinations = {
            template: kept
            for template, some in self._destinations.items()
            if (kept := [each for each in some if self._renew(each, exiting, now)])
        }

    def _renew(self, destination: _Destination, exiting: set[GangKey], now: float) -> bool:
        """Returns whether the place is still held."""
        move, old = destination.move, self._holds.get(_held_as(destination.move.pod))
        pod, new = move.pod, self._replacement(destination)
        if old is None or now >= old.expires or self._is_moot(pod, new):
            self._holds.release([old] if old else [])
            if new and not new.node:
                self._gangs.activate(self._gangs[new.gang_key])
            return False
        exits = pod.gang_key in exiting
        # A gang gets its places together, since its plan ends all the holds that it has.
        controller = key_of_controller(pod.namespace, pod.owner_uid)
        owner = new.gang_key if new and not (exits and pod.membership) else controller
        queue = "" if pod.uid in self._quota.charges(pod.queue) else pod.queue
        expires = old.expires if exits else min(old.expires, now + move.hold_seconds)
        if (owner, queue, expires) != (old.owner, old.pod.queue, old.expires):
            stand_in = structs.replace(old.pod, queue=queue)
            hold = structs.replace(old, owner=owner, pod=stand_in, expires=expires)
            self._holds.replace([old], [hold])
            if new:
                self._gangs.activate(self._gangs[new.gang_key])
        self.next_deadline = min(self.next_deadline, expires)
        return True

    def _is_moot(self, moved: Pod, replacement: Pod | None) -> bool:
        """The replacement has found another place, or the plan was given up and the pod stays."""
        if replacement and (replacement.node or self._holds.get(replacement.uid)):
            return True
        pod = self._pods.get(moved.uid)
        return bool(
            pod and not (pod.finished or pod.terminating or self._pods.any_doomed({pod.uid}))
        )

    def _replacement(self, destination: _Destination) -> Pod | None:
        pod = self._pods.get(destination.replacement)
        return pod if pod and not (pod.terminating or pod.finished) else None

    def _spec_of(self, pod: Pod) -> GangSpec:
        gang = self._gangs.get(pod.gang_key) if pod.membership else None
        return self._gangs.status(gang).spec if gang else pod.settings

    def _quorum_of(self, pods: Sequence[Pod]) -> Quorum:
        """All of a gang's pods, in the sub-groups that they are in now."""
        gang = self._gangs.get(pods[0].gang_key) if pods[0].membership else None
        status = self._gangs.status(gang) if gang else None
        if not (status and status.quorum and status.quorum.by_subgroup):
            return Quorum(Group(len(pods)))
        quorum = status.quorum
        quorum = quorum.remaining(Counter(status.counts) - tally(map(quorum.path, pods)))
        return structs.replace(quorum, root=structs.replace(quorum.root, min_pods=len(pods)))

    def _keeps_its_terms(self, pod: Pod, spec: GangSpec) -> bool:
        """A bound pod keeps the queue that it was placed in, but a new one is judged afresh."""
        tree = self._quota.tree
        queue = tree.queue_for(self._gangs.queue_of(pod, spec), pod.namespace)
        usable = not spec.problem and not tree.problem(queue, pod.namespace)
        return usable and queue == pod.queue and spec.preemptible is not False

    def _is_whole(self, members: list[Pod], spec: GangSpec) -> bool:
        """Whether a gang could start again with just these members."""
        gang = self._gangs[members[0].gang_key]
        unmet = excess(dict(spec.min_resources or ()), total(pod.requests for pod in members))
        everyone = len(members) == len(gang.members.bound) and not gang.members.pending
        status = self._gangs.status(gang)
        return everyone and status.quorate and not (unmet or status.expected)

    def _is_replaced(self, pod: Pod, victim: Victim) -> bool:
        """Other kinds of owner may fail for good, and a move must not spend a Job's failures."""
        owner = pod.owners[0] if pod.owners else None
        if owner is None or not owner.controller or owner.kind != "Job":
            return owner is not None and owner.controller and owner.kind in _REPLACING_KINDS
        job = self._catalog.of(Job).get(pod.job_key)
        if job is None or job.uid != owner.uid or not job.active or job.draining:
            return False
        moved = sum(charge.pod.owner_uid == job.uid for charge in victim.charges)
        whole = job.suspendable and moved == len(self._pods.of_job(job.uid))
        return whole or job.spare_failures == math.inf


def _held_as(pod: Pod) -> str:
    return f"{pod.uid}/moved"


def _template(pod: Pod) -> Hashable:
    """What a replacement shares with the moved pod. A StatefulSet's keeps its name and volumes."""
    named = pod.owners and pod.owners[0].kind == "StatefulSet"
    return pod.namespace, pod.owner_uid, pod.shape.requests, pod.name if named else ""


def _workload(pod: Pod) -> Hashable:
    return pod.gang_key if pod.membership else (pod.namespace, pod.deployment or pod.owner_uid)


def _by_gang(victim: Victim) -> dict[GangKey, list[Pod]]:
    gangs = defaultdict(list)
    for charge in victim.charges:
        gangs[charge.pod.gang_key].append(charge.pod)
    return gangs
