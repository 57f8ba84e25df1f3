"""Knows when the next deadline of any room falls, and acts on those that have passed."""

from muster.framework import Change
from muster.model.gangs import GangKey
from muster.state.admission.assumed import AssumedUsages
from muster.state.admission.pipeline import Pipeline
from muster.state.admission.suspended import SuspendedWorkloads
from muster.state.binding.evictions import Evictions
from muster.state.binding.moves import Moves
from muster.state.binding.plans import BindingPlans
from muster.state.binding.probes import Probes
from muster.state.cache.holds import HoldCache
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.handlers.nodes import NodeHandler
from muster.state.handlers.wake_ups import WakeUps
from muster.state.queue.scheduling_queue import SchedulingQueue
from muster.state.quota.budgets import Budgets
from muster.state.quota.ledger import QuotaLedger
from muster.state.timers import Timers


class Deadlines:
    def __init__(
        self,
        budgets: Budgets,
        pods: PodCache,
        holds: HoldCache,
        quota: QuotaLedger,
        gangs: GangCache,
        timers: Timers[GangKey],
        queue: SchedulingQueue,
        assumed: AssumedUsages,
        pipeline: Pipeline,
        suspended: SuspendedWorkloads,
        evictions: Evictions,
        plans: BindingPlans,
        probes: Probes,
        moves: Moves,
        wake_ups: WakeUps,
        window_ends: Timers[str],
        node_handler: NodeHandler,
    ) -> None:
        self._budgets = budgets
        self._pods = pods
        self._holds = holds
        self._quota = quota
        self._gangs = gangs
        self._timers = timers
        self._queue = queue
        self._assumed = assumed
        self._pipeline = pipeline
        self._suspended = suspended
        self._evictions = evictions
        self._plans = plans
        self._probes = probes
        self._moves = moves
        self._wake_ups = wake_ups
        self._window_ends = window_ends
        self._node_handler = node_handler

    @property
    def earliest(self) -> float:
        return min(
            self._timers.earliest,
            self._budgets.next_deadline,
            self._pods.next_deadline,
            self._queue.next_deadline,
            self._assumed.next_deadline,
            self._pipeline.next_tick,
            self._plans.next_deadline,
            self._probes.next_deadline,
            self._evictions.next_deadline,
            self._moves.next_deadline,
            self._window_ends.earliest,
        )

    def meet(self, now: float) -> None:
        self._node_handler.end_windows(now)
        for key in self._timers.take_due(now):
            self._gangs.touch(self._gangs[key])
        for pod in self._pods.take_overdue(now):
            self._quota.uncharge(pod)
        for pod in self._pods.take_newly_evictable(now):
            self._wake_ups.note(Change.POD_CHANGED)
            if pod.membership:
                self._gangs.touch(self._gangs[pod.gang_key])
        for key in self._holds.reservations if self._pods.take_overstayed(now) else ():
            self._gangs.activate(self._gangs[key])
        if self._evictions.expire(now):
            self._plans.note_change()
        self._queue.wake_due(now)
        if self._pipeline.take_tick():
            self._wake_ups.note(Change.QUOTA)
            self._suspended.tick()
        self._suspended.expire()
