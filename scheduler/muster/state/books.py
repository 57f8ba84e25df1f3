"""The tables that make up the state. The modules beside this one are the rules that change them."""

import math
from collections.abc import Mapping

from muster.framework import Accounts, Framework, Holdings, Refusal, Tenant
from muster.framework.framework import SortKey
from muster.framework.guard import PluginError
from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.model.quotas import ResourceQuota
from muster.model.resources import Resources
from muster.state.catalog import Entries
from muster.state.effects import DeletePod, Effect, RecordFailure
from muster.state.gang import Gang, Launch
from muster.state.gang_cache import GangCache
from muster.state.holds import Holds, Rank
from muster.state.ledger import Ledger
from muster.state.queue import Heap, PriorityQueue
from muster.state.timers import Timers
from muster.state.units import Units


class Books:
    def __init__(self, framework: Framework, scheduler_names: frozenset[str]) -> None:
        self.framework = framework
        self.scheduler_names = scheduler_names
        self.epoch: int | None = None  # None on a standby.
        self.pods: dict[str, Pod] = {}
        self.catalog = Entries()
        self.ledger = Ledger(Accounts(framework.coordinator.config.half_life_seconds))
        self.quotas: dict[str, dict[str, ResourceQuota]] = {}  # By namespace.
        self.holdings = Holdings(self.ledger.accounts, self.catalog, self.quotas)
        self.units = Units()
        self.holds = Holds(self.ledger)
        self.gangs = GangCache()
        self.queue = PriorityQueue(self._pick)
        self.next_tick: float | None = None  # The coordinator's fallback.
        # What each gang in a limited queue that is shown as Unschedulable would cost.
        self.signalled: dict[GangKey, tuple[str, Resources]] = {}
        self.timers = Timers()
        self.launches: dict[str, Launch] = {}
        self.turns: dict[str, dict[str, Launch]] = {}  # By node, the unsent binds, by pod.
        self.stirred: set[str] = set()  # Nodes on which those may have their turn now.
        self.turns_to_recheck: set[str] = set()  # Nodes on which they may have lost their cards.
        self.released: set[str] = set()  # Pods that we are deleting, until the watch shows it.
        self.late: set[str] = set()  # Pods whose binds landed late, until they have been judged.
        self.terminating: set[str] = set()
        self.recheck_launches = False
        self.requeue_pods = False
        self.effects: list[Effect] = []

    def release(self, pod: Pod, message: str, *, preempted: bool = False) -> None:
        if pod.uid not in self.released:
            self.released.add(pod.uid)
            self.effects.append(DeletePod(pod, message, preempted))

    def park(self, gang: Gang, rank: Rank, refusal: Refusal, now: float) -> None:
        gang.conduct.due, gang.conduct.retry_at = refusal.retry, refusal.retry_at
        if refusal.back_off or refusal.retry:
            gang.back_off(now)
        self.queue.park(gang.key, gang.conduct.tenant, rank, refusal, now)
        self.gangs.touch(gang)

    def tenant_order(self, gang: Gang) -> SortKey:
        conduct = gang.conduct
        return self.framework.tenant_order(conduct.tenant, conduct.priority, self.ledger.accounts)

    def turn_of(self, gang: Gang, rank: Rank) -> tuple[int, float, SortKey, Rank]:
        """Urgent gangs go first, then those that room is draining for. Then the plugins choose."""
        aside = gang.conduct.aside
        return rank[0], aside.since if aside else math.inf, self.tenant_order(gang), rank

    def _pick(self, heaps: Mapping[Tenant, Heap]) -> Tenant:
        if len(heaps) == 1:
            return next(iter(heaps))
        try:
            heads = {tenant: heap[0] for tenant, heap in heaps.items()}
            return min(heads, key=lambda t: self.turn_of(self.gangs[heads[t][1]], heads[t][0]))
        except PluginError as error:
            self.effects.append(RecordFailure(error))
            return min(heaps, key=lambda tenant: heaps[tenant][0])
