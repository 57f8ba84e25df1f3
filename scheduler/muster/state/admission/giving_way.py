"""Has a long cycle give way to other tenants' small workloads, which then go out of turn.

One plan is open at a time, so the long cycle is abandoned and later starts again. Two rules protect
its gang. The work that it may do before it gives way keeps doubling, so it cannot starve. And a
workload that would take room or quota which the gang needs has to wait for its turn after all.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from muster.framework import Framework, Plan, Refusal, Tenant
from muster.model.pods import Pod
from muster.state.admission.attempts import Attempt
from muster.state.admission.needed_room import NeededRoom
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.queue.order import Urgency, Workload
from muster.state.queue.scheduling_queue import SchedulingQueue

FIRST_ALLOWANCE = 200  # In the units of `Stopwatch.work`: about 20 ms.
DOUBLING_SECONDS = 4.0
_MOST_DOUBLINGS = 30
_SMALL_GANG = 8
_PASSES = 64  # So many workloads may pass before the gang is tried again.
# Past so many steps a cycle has turned into a search. Victims may take a look at each node more.
_STEPS_PER_MEMBER, _STEPS_BESIDES = 2, 100


@dataclass(slots=True)
class _Slow:
    """A gang that has given way, and has not had a whole cycle since."""

    tenant: Tenant
    since: float
    restarts: int = 0  # Of its first try, which mostly ends in a plan and so is hurried along.
    has_failed: bool = False  # That try has, now or in an earlier cycle.
    room: NeededRoom | None = None  # None once it searches: no room is evidently its own.
    insists: bool = False  # A workload has wanted that room.


class GivingWay:
    def __init__(
        self, framework: Framework, pods: PodCache, gangs: GangCache, queue: SchedulingQueue
    ) -> None:
        self._framework = framework
        self._pods = pods
        self._gangs = gangs
        self._queue = queue
        self._slow: dict[Gang, _Slow] = {}
        self._passes = 0
        # The rest is about the open attempt.
        self._passer: Workload | None = None
        self._is_wanted: bool | None = None
        self._searches = False

    @property
    def is_passing(self) -> bool:
        return self._passer is not None

    def take_passer(self) -> Workload | None:
        """The workload to try out of turn, if any. Call this for each attempt."""
        self._passer, self._is_wanted, self._searches = None, None, False
        if self._slow:
            self._slow = {g: slow for g, slow in self._slow.items() if self._queue.is_active(g.key)}
            if self._slow and self._passes and (first := self._queue.first()):
                passer = self._next_to_pass()
                self._passer = None if passer is first else passer
                self._passes -= self._passer is not None
        return self._passer

    def is_due(self, attempt: Attempt, arrivals: Iterable[Pod], now: float) -> bool:
        """`arrivals` are the pods that the watch has shown since the last call."""
        if attempt.probes or attempt.workload.rank.urgency != Urgency.NORMAL:
            return False
        if self._queue.last_was_owed:  # Until it has reserved them again, nothing keeps its nodes.
            return False
        context, stopwatch = attempt.context, self._framework.stopwatch
        if self._is_wanted is None:
            heads = filter(self._may_pass, self._queue.active.heads())
            self._is_wanted = any(each.tenant != attempt.workload.tenant for each in heads)
        lead = context.demands[0].lead
        self._is_wanted = self._is_wanted or any(self._will_pass(pod, lead) for pod in arrivals)
        members = sum(len(demand.pods) for demand in context.demands)
        for_victims = len(context.snapshot) if context.outcome else 0
        first_try = _STEPS_PER_MEMBER * members + _STEPS_BESIDES + for_victims
        self._searches |= stopwatch.steps > first_try
        slow = self._slow.get(next(iter(attempt.gangs))) or _Slow(attempt.workload.tenant, now)
        if not self._is_wanted or (slow.insists and not self._searches):
            return False
        doublings = min(slow.restarts + (now - slow.since) / DOUBLING_SECONDS, _MOST_DOUBLINGS)
        return bool(stopwatch.work >= FIRST_ALLOWANCE * 2**doublings)

    def give_way(self, attempt: Attempt, now: float) -> None:
        gang = next(iter(attempt.gangs))
        searches = self._searches or (gang in self._slow and self._slow[gang].room is None)
        slow = self._slow.setdefault(gang, _Slow(attempt.workload.tenant, now))
        slow.has_failed |= bool(searches or attempt.context.outcome or gang.wait.refused)
        slow.restarts = 0 if slow.has_failed else slow.restarts + 1
        slow.room = None if searches else NeededRoom(self._framework, attempt.context)
        slow.insists, self._passes = False, _PASSES
        self._queue.put_back(attempt.workload, attempt.queued_at)

    def turn_back(self, attempt: Attempt, outcome: Plan | Refusal) -> bool:
        """Put back a workload that went out of turn, if its plan takes what a slow gang needs."""
        if self._passer and self._passer.key == attempt.gang and isinstance(outcome, Plan):
            used = [each.workload.unit.as_used() for each in attempt.gangs.values()]
            nodes = {each.node for each in outcome.placements}
            nodes.update(each.node for each in outcome.placeholders)
            for slow in self._slow.values():
                if slow.room and not slow.room.give_up(nodes, used):
                    slow.insists, self._passes = True, 0
                    self._queue.put_back(attempt.workload, attempt.queued_at)
                    return True
        return False

    def note_closed(self, attempt: Attempt) -> None:
        for gang in attempt.gangs if self._slow else ():
            self._slow.pop(gang, None)

    def _next_to_pass(self) -> Workload | None:
        """The other tenants keep their order, so what is ahead of a small workload goes first."""
        others = (each for each in self._queue.active.in_line() if not self._is_slow(each.tenant))
        first = next(others, None)
        return first if first and any(map(self._may_pass, chain([first], others))) else None

    def _is_slow(self, tenant: Tenant) -> bool:
        return any(slow.tenant == tenant for slow in self._slow.values())

    def _may_pass(self, workload: Workload) -> bool:
        """Small and new workloads only, and none of a tenant that is giving way itself."""
        gang = self._gangs.get(workload.key)
        if gang is None or gang.wait.since or len(gang.members.pending) > _SMALL_GANG:
            return False
        return not self._is_slow(workload.tenant)

    def _will_pass(self, pod: Pod, lead: Pod) -> bool:
        """A guess from the pod alone, since the state cannot take it in while a plan is open."""
        is_new = not (pod.node or pod.gated or self._pods.get(pod.uid)) and self._gangs.is_ours(pod)
        same_tenant = (pod.namespace, pod.settings.queue) == (lead.namespace, lead.settings.queue)
        return is_new and not same_tenant and (pod.settings.min_member or 0) <= _SMALL_GANG
