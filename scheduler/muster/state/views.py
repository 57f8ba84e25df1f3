"""Read-only questions about the state, for the page, the metrics, the CLI and the simulator.

What these return is the state's own, and is good only until the next event.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter

from msgspec import Struct, structs

from muster.framework import Accounts, Catalog, Hold, NodeRow, QueueUnit, Tenant
from muster.model.causes import Cause
from muster.model.devices import ClaimableCard
from muster.model.gangs import GangKey
from muster.model.owners import OwnerObject
from muster.model.pods import Pod
from muster.model.quotas import ResourceQuota
from muster.model.resources import Resources, add_to, largest, total
from muster.state.admission.assumed import key_of_job
from muster.state.admission.suspended import Suspended, SuspendedWorkloads
from muster.state.binding.plan import BindingPlan
from muster.state.binding.plans import BindingPlans
from muster.state.cache.catalog import CatalogCache
from muster.state.cache.holds import HoldCache
from muster.state.cache.nodes import NodeCache
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.gangs.fronts import Fronts
from muster.state.gangs.gang import Gang
from muster.state.gangs.members import Members, Stage
from muster.state.gangs.outline import Branch, LaterStage, Outline, outline
from muster.state.gangs.owners import OwnerIndex
from muster.state.gangs.reports import Reports
from muster.state.gangs.status import GangStatus
from muster.state.gangs.summary import GangSummary, summarise
from muster.state.provisioning.requests import Provisioning
from muster.state.queue.order import Workload
from muster.state.queue.reasons import Reasons
from muster.state.queue.scheduling_queue import SchedulingQueue
from muster.state.queue.turns import Turns
from muster.state.quota.ledger import QuotaLedger
from muster.state.timers import Timers

__all__ = [
    "Branch",
    "Gang",
    "GangStatus",
    "LaterStage",
    "Members",
    "Outline",
    "Stage",
    "Views",
    "Waiter",
    "key_of_job",
]


IN_LINE = "InLine"  # In place of a reason, for what has not had its turn yet.


class Waiter(Struct, frozen=True, gc=False):
    """A workload that has no place yet."""

    kind: str  # Gang, Pod, Job or PodGroup.
    key: GangKey
    queue: str
    pods: int  # Those that have no node.
    since: float
    cause: Cause | None  # None until it has had its turn.
    # Only `in_order` sets these. What cannot be tried yet, as for lack of members, has no position.
    position: int | None = None  # In its queue, from 1.
    length: int = 0  # How many in its queue have a position.

    @property
    def reason(self) -> str:
        return self.cause.reason if self.cause else IN_LINE


class _Line(Struct):
    planned: list[Waiter] = []  # They have had their turn, and wait for victims or for a step.
    queued: dict[tuple[int, GangKey], tuple[Waiter, Workload]] = {}  # By arrival and key.
    others: list[Waiter] = []


class Views:
    def __init__(
        self,
        catalog: CatalogCache,
        pods: PodCache,
        nodes: NodeCache,
        holds: HoldCache,
        quota: QuotaLedger,
        gangs: GangCache,
        owners: OwnerIndex,
        reports: Reports,
        queue: SchedulingQueue,
        suspended: SuspendedWorkloads,
        plans: BindingPlans,
        provisioning: Provisioning,
        fronts: Fronts,
        turns: Turns,
        window_ends: Timers[str],
        reasons: Reasons,
    ) -> None:
        self.catalog: Catalog = catalog
        self.accounts: Accounts = quota
        self.meter = quota.meter  # Only to ask.
        self.pods: Mapping[str, Pod] = pods.by_uid
        self.plans: Mapping[str, BindingPlan] = plans.by_id
        self.suspended: Mapping[GangKey, Suspended] = suspended.by_key
        self.resource_quotas: Mapping[str, Mapping[str, ResourceQuota]] = catalog.resource_quotas
        self.scheduler_names = gangs.scheduler_names
        self.reasons = reasons
        self._nodes = nodes
        self._holds = holds
        self._quota = quota
        self._gangs = gangs
        self._fronts = fronts
        self._owners = owners
        self._reports = reports
        self._queue = queue
        self._suspended = suspended
        self._plans = plans
        self._provisioning = provisioning
        self._window_ends = window_ends
        self._turns = turns

    @property
    def rows(self) -> list[NodeRow]:
        return self._nodes.rows

    @property
    def next_window_end(self) -> float:
        return self._window_ends.earliest

    def row(self, node_name: str) -> NodeRow | None:
        return self._nodes.row(node_name)

    def holds(self) -> list[Hold]:
        return self._holds.all()

    def held(self) -> dict[str, dict[str, int]]:
        """The part of each queue's use that is not bound pods', with those below it."""
        held: dict[str, dict[str, int]] = {}
        for credit in self._quota.credits_for(self.holds()):
            path = [each.key for each in self._quota.tree.path(credit.queue)]
            for name in path or [credit.queue]:
                add_to(held.setdefault(name, {}), credit.cost, 1)
        return held

    def most_cost(self, pod: Pod) -> Resources:
        requests, needs = pod.requests, pod.shape.devices
        if needs:
            shared = (dict(amounts) for _, amounts in needs.shared)
            requests = total([largest([requests, dict(needs.most)]), *shared])
        return self._quota.costs.most(requests)

    def least_cost(self, pods: Sequence[Pod]) -> Resources:
        return self._quota.costs.least_for(pods)

    def has_known_ends(self) -> bool:
        """Whether any room is known to come free. If not, no start can be foreseen."""
        bound = (pod for pod in self.pods.values() if pod.node)
        ends = any(pod.ends or pod.terminating or pod.runtime(None) for pod in bound)
        return ends or self._nodes.has_windows

    def arrivals(self) -> dict[tuple[str, str], int]:
        """As `ArrivalsLoaded` has them."""
        found = [(each.rank.arrival, each.key) for each in self._suspended.workloads()]
        found += ((gang.arrival, gang.key) for gang in self._gangs if gang.members.pending)
        return {key[:2]: at for at, (_, key) in enumerate(sorted(found), -len(found))}

    def amended(self, pod: Pod) -> Pod:
        """The pod with what its device claims ask for, whether or not it exists yet."""
        if not pod.shape.device_claims:
            return pod
        known = self.pods.get(pod.uid) or self._gangs.amend_template(pod)
        return structs.replace(pod, shape=known.shape, requests=known.requests)

    def claimable_cards(self, row: NodeRow) -> Sequence[ClaimableCard]:
        amender = self.catalog.amender
        return amender.views.cards(row) if amender and row.node.devices else ()

    @property
    def usage_revision(self) -> int:
        """Changes with any queue's use, which a cycle or a deadline can move with no event."""
        return self._quota.postings

    def usage_history(self) -> Mapping[Tenant, Mapping[str, float]]:
        return self._quota.history()

    def gangs(self) -> list[Gang]:
        return list(self._gangs)

    def gang_of(self, pod: Pod) -> Gang | None:
        return self._gangs.get(self.pods.get(pod.uid, pod).gang_key)

    def as_member(self, pod: Pod) -> Pod:
        """A pod's PodGroup or owner may put it in a gang or a sub-group that it does not name."""
        known = self.pods.get(pod.uid, pod)
        return structs.replace(pod, membership=known.membership, settings=known.settings)

    def gang(self, key: GangKey) -> Gang | None:
        return self._gangs.get(key)

    def gang_named(self, gang_id: str) -> Gang | None:
        return self._gangs.named(gang_id)

    def owners_of(self, pod: Pod) -> tuple[OwnerObject, ...]:
        """The objects of owner kinds above a pod, the nearest first."""
        chain = self._owners.chains.of_pod(pod)
        return chain.owners if chain else ()

    def status(self, gang: Gang) -> GangStatus:
        return self._gangs.status(gang)

    def outline(self, gang: Gang, *, with_holds: bool) -> Outline:
        """A standby knows of no holds."""
        return outline(gang, self.status(gang), self.catalog, self._holds if with_holds else None)

    def waiting(self, uid: str) -> tuple[Pod, Cause] | None:
        """A pending pod of ours and why it waits, unless it is about to be bound."""
        pod = self.pods.get(uid)
        gang = self._gangs.get(pod.gang_key) if pod else None
        cause = self._cause_of(gang, uid) if gang and uid in gang.members.pending else None
        return (pod, cause) if pod and cause else None

    def planned_node(self, pod: Pod) -> str:
        """Where a committed plan will bind a pod. Empty for a partial hold or a reservation."""
        plan = self._plans.of(self._gangs.get(pod.gang_key))
        return plan.unbound[pod.uid].node if plan and pod.uid in plan.unbound else ""

    def waiters(self) -> Iterator[Waiter]:
        """The state may change between two of these, so that a long count can take turns."""
        for gang in self.gangs():
            pods, plan = gang.members.pending, self._plans.of(gang)
            if pods and not (plan and plan.permitted):
                first, kind = next(iter(pods.values())), "Pod" if gang.is_plain_pod else "Gang"
                cause = self.cause(gang.key)
                yield Waiter(kind, gang.key, self._queue_of(gang), len(pods), first.created, cause)
        for key, each in list(self.suspended.items()):
            unit = each.workload.unit
            yield Waiter(unit.kind, key, unit.tenant, 0, each.source.created, each.cause)

    def cause(self, key: GangKey) -> Cause | None:
        """Why a gang waits, as its pods say. Those above its quorum may have another cause."""
        if (gang := self._gangs.get(key)) is None:
            return None
        needed = (uid for uid in gang.members.pending if uid not in gang.wait.left_out)
        return self._cause_of(gang, next(chain(needed, gang.members.pending), ""))

    def _cause_of(self, gang: Gang, uid: str) -> Cause | None:
        return self._provisioning.shown(gang, self._plans.cause_of(gang, uid))

    def _queue_of(self, gang: Gang) -> str:
        """The tenant plugin is asked only once a gang has its members. Until then, the default."""
        if workload := self._queue.get(gang.key):
            return workload.unit.tenant
        return self.accounts.tree.queue_for(self.status(gang).spec.queue, gang.key.namespace)

    def in_order(self, queue: str | None = None, among: Sequence[Waiter] = ()) -> Iterator[Waiter]:
        """All that waits, queue by queue, in the order in which it would start.

        The state may change between two of these, as with `waiters`. A long count gathers those
        first, and passes one queue's at a time as `among`.
        """
        lines: dict[str, _Line] = defaultdict(_Line)
        for waiter in sorted(among or self.waiters(), key=attrgetter("since", "key")):
            if queue not in (None, waiter.queue):
                continue
            if waiter.pods and (gang := self._gangs.get(waiter.key)) and gang.plan:
                lines[waiter.queue].planned.append(waiter)
            elif workload := self._workload_in_line(waiter):
                lines[waiter.queue].queued[workload.rank.arrival, waiter.key] = waiter, workload
            else:
                lines[waiter.queue].others.append(waiter)
        for name in sorted(lines):
            line = lines[name]
            turns = self._turns.of(workload for _, workload in line.queued.values())
            in_turn = (line.queued[each.rank.arrival, each.key][0] for each in turns)
            length = len(line.planned) + len(line.queued)
            for position, waiter in enumerate(chain(line.planned, in_turn), 1):
                yield structs.replace(waiter, position=position, length=length)
            yield from (structs.replace(waiter, length=length) for waiter in line.others)

    def _workload_in_line(self, waiter: Waiter) -> Workload | None:
        if waiter.pods:
            workload = self._queue.get(waiter.key)
        else:
            suspended = self.suspended.get(waiter.key)
            workload = suspended.workload if suspended and not suspended.inadmissible else None
        return workload if workload and not self.accounts.tree.problem(*workload.tenant) else None

    def is_at_front(self, waiter: Waiter) -> bool:
        lead = self._gangs[waiter.key].members.lead if waiter.pods else None
        return self._fronts.has(waiter.queue, waiter.key, waiter.since, lead)

    def units(self) -> list[QueueUnit]:
        """Every Job and PodGroup that waits to be admitted, or has been."""
        return [each.unit for each in self._suspended.workloads()]

    def summary(self, gang_id: str) -> GangSummary | None:
        gang = self._gangs.named(gang_id)
        if gang is None or not (gang.members.all or self._reports.has_reported(gang)):
            return None  # Unknown, or another scheduler's.
        return summarise(gang, self.status(gang), self._holds)

    def summaries(self) -> dict[str, GangSummary]:
        ids = {str(gang.key) for gang in self._gangs if not gang.is_plain_pod}
        return {each: summary for each in sorted(ids) if (summary := self.summary(each))}
