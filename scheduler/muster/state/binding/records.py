"""Writes the placement record that rides on each Binding, and reads it back from bound pods.

What was true at the bind, such as the queue, stays true for that pod whatever its annotations say
later. A pod's author may be able to write a record too, and nothing on a pod proves who did. So a
field that claims what the pod could not have now is replaced, and the rest of the record is kept.
"""

from collections.abc import Mapping

from msgspec import structs

from muster.framework import Accounts, BindContext, Catalog, Plan
from muster.model.catalog import PriorityClass
from muster.model.gangs import GangSpec
from muster.model.placements import (
    CARDS,
    NO_SCALE_DOWN,
    PLACEMENT,
    TRACE_ID,
    VERSION,
    Placement,
    fingerprint,
)
from muster.model.pods import Pod
from muster.model.profiles import requested_profiles
from muster.model.queues import DEFAULT_QUEUE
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
    ring: list[Pod] = []
    for gang, admitted in attempt.gangs.items():
        if not (gang.is_plain_pod or gang.started):
            ring += admitted.status.to_place.split(members[gang.key])[0]
    peers = _peers(ring) if ring else {}
    records = {}
    for gang, admitted in attempt.gangs.items():
        status, earlier = admitted.status, gang.record
        for pod in members[gang.key]:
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
                preemptible=admitted.demand.preemptible,
                surge=admitted.surge,
                backfill=plan.backfills,
                # A member above the quorum is outside the ring, but names a part of it too.
                peers=(peers.get(pod.uid) or peers[ring[-1].uid]) if ring else (),
            )
    return records


def _peers(ring: list[Pod]) -> dict[str, tuple[str, ...]]:
    """By UID, the fingerprints of the next few pods."""
    prints, count = [fingerprint(pod.uid) for pod in ring] * 2, min(len(ring), _PEERS)
    return {pod.uid: tuple(prints[at : at + count]) for at, pod in enumerate(ring, start=1)}


def annotations_for(context: BindContext, record: Placement) -> dict[str, str]:
    pod = context.pod
    annotations = context.annotations | {TRACE_ID: record.plan, PLACEMENT: record.dump()}
    if pod.cards:
        annotations[CARDS] = ",".join(pod.cards)
    # An autoscaler can move neither a gang nor a slice, since it simulates with the stock rules.
    if pod.membership or requested_profiles(pod.requests):
        annotations |= {k: text for k, text in NO_SCALE_DOWN.items() if k not in pod.annotations}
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
        self._found_in_default: set[str] = set()  # By a record that this process did not write.

    def forget(self, uid: str) -> None:
        self.unconfirmed.pop(uid, None)
        self._found_in_default.discard(uid)

    def doubt_defaults(self, pods: Mapping[str, Pod]) -> None:
        """A record that names `default` may have been read before its namespace's Queue."""
        for pod in [pods[uid] for uid in self._found_in_default]:
            if self._queue(pod, DEFAULT_QUEUE) != DEFAULT_QUEUE:
                self._found_in_default.remove(pod.uid)
                self.unconfirmed.setdefault(pod.uid, pod)

    def read(self, pod: Pod, old: Pod | None, written: Placement | None) -> Pod:
        """A bound pod of ours, with its queue and declared end. `written` is the record we sent."""
        record, doubted = pod.placement, self.unconfirmed.pop(pod.uid, None)
        confirmed = old.placement if old and not doubted else None
        if confirmed and old and old.resource_version:
            record = confirmed
        elif record is None or record not in (confirmed, written):
            record = record and self._checked(pod, record)
            if record is None or record != pod.placement:
                self.unconfirmed[pod.uid] = pod
            elif record.queue == DEFAULT_QUEUE:
                self._found_in_default.add(pod.uid)
        if record and record.preemptible is not None:
            return _with_record(pod, record, protected=not record.preemptible)

        spec = self._spec_of(pod)
        protected = False in (spec.preemptible, pod.settings.preemptible)
        if record:
            return _with_record(pod, record, protected=protected)
        runtime = pod.runtime(spec)
        return structs.replace(
            pod,
            placement=None,
            queue=self._queue(pod, self._gangs.queue_of(pod, spec)),
            ends=None if runtime is None else (pod.started_at or pod.created) + runtime,
            protected=protected,
        )

    def _spec_of(self, pod: Pod) -> GangSpec:
        group = self._gangs.pod_group_of(pod.gang_key) if pod.membership else None
        return group.spec.over(pod.settings) if group else pod.settings

    def _checked(self, pod: Pod, record: Placement) -> Placement | None:
        priority = self._priority(pod, record.priority)
        if priority != record.priority and (record.priority or 0) > _HIGHEST_USER_PRIORITY:
            return None  # Out of range: system classes cannot be deleted, so this was never true.
        latest = max(self._accounts.now, pod.created, pod.started_at or 0) + _CLOCK_SKEW_SECONDS
        return structs.replace(
            record,
            at=record.at if record.at <= latest else int(pod.created),
            queue=self._queue(pod, record.queue),
            priority=priority,
        )

    def _priority(self, pod: Pod, claimed: int | None) -> int | None:
        if claimed is None or claimed <= pod.priority:
            return claimed
        if pod.membership is None:
            return None
        # A member has its gang's priority, which is another member's or that of a PriorityClass.
        gang, classes = self._gangs.get(pod.gang_key), self._catalog.of(PriorityClass)
        values = [each.value for each in classes.values() if each.value <= _HIGHEST_USER_PRIORITY]
        if claimed in values or (gang and claimed <= self._gangs.stated_priority(gang)):
            return claimed
        if (named := self._spec_of(pod).priority_class) and named not in classes:
            # The class may have been deleted. Any author could have named the highest that is left.
            return min(claimed, max([pod.priority, *values]))
        return None

    def _queue(self, pod: Pod, claimed: str | None) -> str:
        """A queue that does not exist has no limit, so a pod cannot be charged to it."""
        tree = self._accounts.tree
        usable = claimed and claimed in tree.queues and tree.admits(claimed, pod.namespace)
        return tree.queue_for(
            claimed if usable or not self._checks_namespaces else None, pod.namespace
        )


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
