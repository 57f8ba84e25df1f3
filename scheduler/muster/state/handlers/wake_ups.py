"""Collects what has changed in the cluster, and wakes the workloads that wait for such a change."""

from muster.framework import Change
from muster.state.admission.assumed import AssumedUsages
from muster.state.admission.pipeline import Pipeline
from muster.state.admission.suspended import SuspendedWorkloads
from muster.state.binding.probes import Probes
from muster.state.cache.nodes import NodeCache
from muster.state.queue.scheduling_queue import SchedulingQueue
from muster.state.quota.ledger import QuotaLedger


class WakeUps:
    def __init__(
        self,
        nodes: NodeCache,
        quota: QuotaLedger,
        queue: SchedulingQueue,
        assumed: AssumedUsages,
        pipeline: Pipeline,
        suspended: SuspendedWorkloads,
        probes: Probes,
    ) -> None:
        self._nodes = nodes
        self._quota = quota
        self._queue = queue
        self._assumed = assumed
        self._pipeline = pipeline
        self._suspended = suspended
        self._probes = probes
        self._changes = Change.NONE
        self._quota_revision = quota.revision

    def note(self, change: Change) -> None:
        self._changes |= change

    def wake(self) -> None:
        if self._pipeline.has_refused:
            self._assumed.recount()
        changes = self._nodes.take_changes()
        if self._changes is not Change.NONE:
            changes, self._changes = changes | self._changes, Change.NONE
        if self._quota.revision != self._quota_revision:
            self._quota_revision = self._quota.revision
            changes |= Change.POD_RELEASED
        if changes:
            self._queue.wake(changes, self._nodes.freed.revision)
            self._suspended.queue.wake(changes)
        self._probes.wake(changes, self._quota.now)
