"""Writes the placement record that rides on each Binding, and reads it back from bound pods.

What was true at the bind, such as the queue, stays true for that pod whatever its annotations say
later. A pod's author may be able to write a record too, so one that claims what the pod could not
have had is ignored.
"""

from msgspec import structs

from muster.framework import Accounts, BindContext, Catalog, Plan
from muster.model.catalog import PriorityClass
from muster.model.placements import (
    CARDS,
    PLACEMENT,
    SAFE_TO_EVICT,
    TRACE_ID,
    VERSION,
    Placement,
    fingerprint,
)
from muster.model.pods import Pod
from muster.model.profiles import requested_profiles
from muster.state.admission.attempts import Attempt
from muster.state.gangs.cache import GangCache

_PEERS = 8
_CLOCK_SKEW_SECONDS = 3600
_HIGHEST_USER_PRIORITY = 1_000_000_000


def write(attempt: Attempt, plan: Plan, plan_id: str, epoch: int) -> dict[str, Placement]:
    """The record of each pod of a plan, by UID."""
    members: dict[object, list[Pod]] = {gang.key: [] for gang in attempt.gangs}
    for context in plan.placements:
        members[context.pod.gang_key].append(context.pod)
    ring = [
        pod.uid
        for gang, admitted in attempt.gangs.items()
        if not (gang.is_plain_pod or gang.started)
        for pod in admitted.demand.quorum.split(members[gang.key])[0]
    ]
    prints = [fingerprint(uid) for uid in ring] * 2
    places = {uid: at for at, uid in enumerate(ring)}
    records = {}
    for gang, admitted in attempt.gangs.items():
        status, earlier = admitted.status, gang.record
        for pod in members[gang.key]:
            # A member above the quorum is outside the ring, but names a part of it all the same.
            after = places.get(pod.uid, -1) + 1
            records[pod.uid] = Placement(
                plan=plan_id,
                epoch=epoch,
                at=earlier.at if earlier else int(attempt.context.now),
                version=VERSION,
                run="" if gang.is_plain_pod else status.run or plan_id,
                quorum=status.minimum or 1,
                queue=pod.queue,
                priority=None
                if pod.priority == gang.members.all[pod.uid].priority
                else pod.priority,
                preemptible=status.preemptible,
                backfill=plan.backfills,
                peers=tuple(prints[after : after + min(len(ring), _PEERS)]),
            )
    return records


def annotations_for(context: BindContext, record: Placement) -> dict[str, str]:
    pod = context.pod
    annotations = context.annotations | {TRACE_ID: record.plan, PLACEMENT: record.dump()}
    if pod.cards:
        annotations[CARDS] = ",".join(pod.cards)
    # An autoscaler can move neither a gang nor a slice, since it simulates with the stock rules.
    immovable = pod.membership or requested_profiles(pod.requests)
    if immovable and SAFE_TO_EVICT not in pod.annotations:
        annotations[SAFE_TO_EVICT] = "false"
    return annotations


class RecordReader:
    def __init__(
        self, catalog: Catalog, accounts: Accounts, gangs: GangCache, *, checks: bool
    ) -> None:
        """`checks` is whether admission keeps a namespace out of others' queues."""
        self._catalog = catalog
        self._accounts = accounts
        self._gangs = gangs
        self._checks_namespaces = checks
        # Watches are not ordered, so these pods, as they came, are read again when a Queue changes.
        self.unconfirmed: dict[str, Pod] = {}

    def forget(self, uid: str) -> None:
        self.unconfirmed.pop(uid, None)

    def read(self, pod: Pod, old: Pod | None, written: Placement | None) -> Pod:
        """A bound pod of ours, with its queue and declared end. `written` is the record we sent."""
        record, doubted = pod.placement, self.unconfirmed.pop(pod.uid, None)
        confirmed = old.placement if old and not doubted else None
        if confirmed and old and old.resource_version:
            record = confirmed
        elif record is None or record not in (confirmed, written):
            record = record if record and self._is_possible(pod, record) else None
            if record is None or record.queue not in self._accounts.tree.queues:
                self.unconfirmed[pod.uid] = pod
        if record and record.preemptible is not None:
            return _with_record(pod, record, protected=not record.preemptible)

        gang = self._gangs.get(pod.gang_key._replace(run=0)) if pod.membership else None
        group = self._gangs.pod_group_of(gang) if gang else None
        spec = group.spec.over(pod.settings) if group else pod.settings
        protected = False in (spec.preemptible, pod.settings.preemptible)
        if record:
            return _with_record(pod, record, protected=protected)
        allowed = spec.queue if spec.queue and self._may_use(pod, spec.queue) else None
        runtime = pod.runtime(spec)
        return structs.replace(
            pod,
            placement=None,
            queue=self._accounts.tree.queue_for(allowed, pod.namespace),
            ends=None if runtime is None else (pod.started_at or pod.created) + runtime,
            protected=protected,
        )

    def _is_possible(self, pod: Pod, record: Placement) -> bool:
        latest = max(self._accounts.now, pod.created, pod.started_at or 0) + _CLOCK_SKEW_SECONDS
        if record.at > latest or not self._may_use(pod, record.queue):
            return False
        if record.priority is None or record.priority <= pod.priority:
            return True
        if pod.membership is None:
            return False
        # A member has its gang's priority, which is another member's or that of a PriorityClass.
        gang = self._gangs.get(pod.gang_key)
        values = (each.value for each in self._catalog.of(PriorityClass).values())
        return any(record.priority == value <= _HIGHEST_USER_PRIORITY for value in values) or (
            gang is not None and record.priority <= self._gangs.stated_priority(gang)
        )

    def _may_use(self, pod: Pod, queue: str) -> bool:
        """A queue that is gone may have let the namespace in."""
        return not self._checks_namespaces or self._accounts.tree.admits(queue, pod.namespace)


def _with_record(pod: Pod, record: Placement, *, protected: bool) -> Pod:
    return structs.replace(
        pod,
        placement=record,
        queue=record.queue,
        priority=pod.priority if record.priority is None else record.priority,
        ends=record.until,
        backfilled=record.backfill,
        protected=protected,
    )
