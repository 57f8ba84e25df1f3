"""Builds the parts, and gives each the others that it needs. Only `State` holds the result."""

from collections.abc import Iterable

from muster.framework import Framework, Holdings
from muster.model.gangs import GangKey
from muster.state import events
from muster.state.admission.assumed import AccountsWithAssumed, AssumedUsages
from muster.state.admission.attempts import Attempts
from muster.state.admission.giving_way import GivingWay
from muster.state.admission.parking import Parking
from muster.state.admission.pipeline import Pipeline
from muster.state.admission.queued_owners import QueuedOwners
from muster.state.admission.surges import Surges
from muster.state.admission.suspended import SuspendedWorkloads
from muster.state.admission.waiting_gangs import WaitingGangs
from muster.state.binding.commit import Committer
from muster.state.binding.evicted import EvictedPods
from muster.state.binding.evictions import Evictions
from muster.state.binding.late_binds import LateBinds
from muster.state.binding.moves import Moves
from muster.state.binding.plans import BindingPlans
from muster.state.binding.probes import Probes
from muster.state.binding.records import RecordReader
from muster.state.binding.releases import Releases
from muster.state.binding.repair import Repairs
from muster.state.cache.amendments import Amendments
from muster.state.cache.catalog import CatalogCache
from muster.state.cache.holds import HoldCache
from muster.state.cache.nodes import NodeCache
from muster.state.cache.pods import PodCache
from muster.state.effects import Emit
from muster.state.gangs.cache import GangCache
from muster.state.gangs.floor_tables import FloorTables
from muster.state.gangs.fronts import Fronts
from muster.state.gangs.groups import GangGroups
from muster.state.gangs.health import Health
from muster.state.gangs.owners import OwnerIndex
from muster.state.gangs.reports import Reports
from muster.state.gangs.scheduling_groups import SchedulingGroups
from muster.state.handlers.amendments import AmendmentHandler
from muster.state.handlers.deadlines import Deadlines
from muster.state.handlers.entries import EntryHandler
from muster.state.handlers.nodes import NodeHandler
from muster.state.handlers.pod_groups import PodGroupHandler
from muster.state.handlers.pods import PodHandler
from muster.state.handlers.review import GangReview
from muster.state.handlers.rules import Rules
from muster.state.handlers.wake_ups import WakeUps
from muster.state.leadership import Leadership
from muster.state.provisioning.requests import Provisioning
from muster.state.queue.aging import Aging
from muster.state.queue.displacement import Displacement
from muster.state.queue.hints import RoomHints
from muster.state.queue.order import TenantOrder
from muster.state.queue.reasons import Reasons
from muster.state.queue.scheduling_queue import SchedulingQueue
from muster.state.queue.turns import Turns
from muster.state.quota.budgets import Budgets
from muster.state.quota.ledger import QuotaLedger
from muster.state.timers import Timers
from muster.state.views import Views


class Caches:
    """The parts that follow the cluster, which a standby keeps up to date too."""

    def __init__(self, framework: Framework, scheduler_names: Iterable[str], emit: Emit) -> None:
        config = framework.coordinator.config
        self.quota = QuotaLedger(config.half_life_seconds)
        self.pods = PodCache(emit)
        self.nodes = NodeCache(self.quota)
        self.holds = HoldCache(self.nodes)
        self.catalog = CatalogCache(self.nodes)
        self.amendments = Amendments(framework, self.catalog, emit)
        self.gangs = GangCache(
            self.catalog,
            frozenset(scheduler_names),
            self.amendments.template,
            framework.config.is_built_in,
        )
        self.scheduling_groups = SchedulingGroups()
        self.owners = OwnerIndex(framework, self.catalog, self.gangs)
        checks = "quota" in config.pre_filter_plugins
        self.records = RecordReader(self.catalog, self.quota, self.gangs, checks=checks)
        self.surges = Surges(self.pods, self.holds, self.quota)

    def objects(self) -> list[events.Event]:
        """The events that would fill other caches as these are filled."""
        nodes = (self.amendments.node(row.node.name) or row.node for row in self.nodes.rows)
        stored = (each.pod_group for each in self.gangs if each.pod_group and not each.is_owned)
        groups = (*stored, *self.scheduling_groups.basic_groups())
        pods = map(self.owners.as_stated, self.pods.by_uid.values())
        return [
            *map(events.EntryUpdated, self.catalog.entries()),
            *map(events.NodeUpdated, nodes),
            *map(events.PodGroupUpdated, groups),
            *map(events.PodUpdated, pods),
            events.HistoryLoaded(self.quota.history(), self.quota.now),
            events.UsageLoaded(self.quota.meter.history(self.quota.now)),
        ]


class Term:
    """The parts that hold a leader's decisions, and the handlers. Each term starts them empty."""

    def __init__(
        self, framework: Framework, caches: Caches, leadership: Leadership, emit: Emit
    ) -> None:
        catalog, quota, gangs = caches.catalog, caches.quota, caches.gangs
        pods, nodes, holds = caches.pods, caches.nodes, caches.holds
        amendments = caches.amendments
        self.groups = groups = GangGroups(gangs, catalog)
        self.floors = FloorTables(framework, pods, quota, gangs)
        health = Health(gangs, groups)
        self.reports = Reports(gangs, emit)

        aging = Aging(quota, framework.aging_seconds)
        self.queue = queue = SchedulingQueue(
            TenantOrder(framework, quota, quota, emit), holds.reservations, aging
        )
        displacement = Displacement(holds, quota, queue.order, aging)

        owners = QueuedOwners(catalog, caches.owners.chains)
        self.assumed = assumed = AssumedUsages(pods, holds, quota, gangs, owners)
        order = TenantOrder(framework, quota, AccountsWithAssumed(quota, assumed), emit)
        holdings = Holdings(quota, catalog, catalog.resource_quotas)
        self.fronts = Fronts(catalog, quota, gangs, groups, caches.owners.chains)
        pipeline = Pipeline(framework, holdings, quota, assumed, order, self.fronts)
        evicts = not {"preempt", "reclaim"}.isdisjoint(framework.actions)
        self.suspended = SuspendedWorkloads(
            catalog,
            pods,
            quota,
            gangs,
            SchedulingQueue(order, {}),
            pipeline,
            assumed,
            owners,
            emit,
            evicts=evicts,
        )
        self.waiting = WaitingGangs(
            pods,
            holds,
            quota,
            gangs,
            groups,
            queue,
            displacement,
            pipeline,
            assumed,
            caches.surges,
            emit,
            framework.max_hold_seconds,
        )
        self.attempts = Attempts(holds, quota, gangs, displacement, framework.max_hold_seconds)
        self.giving_way = GivingWay(framework, pods, gangs, queue)
        hints = RoomHints(nodes, holds, quota, displacement)
        self.parking = Parking(holds, quota, gangs, groups, queue, displacement, hints)
        self.provisioning = Provisioning(catalog, quota, gangs, emit)

        self.committer = Committer(framework, pods, nodes, holds, quota, gangs)
        evicted = EvictedPods(catalog, pods, nodes, quota, gangs, caches.owners.chains, emit)
        self.evictions = Evictions(catalog, pods, holds, evicted, emit)
        self.plans = plans = BindingPlans(
            framework, catalog, pods, nodes, holds, gangs, queue, self.evictions, amendments, emit
        )
        self.probes = Probes(nodes, holds, quota, displacement, plans)
        self.moves = Moves(catalog, pods, holds, quota, gangs)
        self.repairs = Repairs(pods, nodes, holds, gangs, groups, health, quota, framework)
        self.late = LateBinds(pods, nodes, holds, quota, gangs, health, plans)
        window_ends: Timers[str] = Timers()  # By node.
        self.views = Views(
            catalog,
            pods,
            nodes,
            holds,
            quota,
            gangs,
            caches.owners,
            self.reports,
            queue,
            self.suspended,
            plans,
            self.provisioning,
            self.fronts,
            Turns(framework, quota, holds.reservations),
            window_ends,
            Reasons(framework, self.queue),
        )

        timers: Timers[GangKey] = Timers()
        self.pod_handler = PodHandler(
            leadership,
            pods,
            nodes,
            holds,
            gangs,
            caches.scheduling_groups,
            caches.owners,
            caches.records,
            caches.surges,
            assumed,
            self.suspended,
            self.evictions,
            plans,
            self.moves,
            self.repairs,
            self.late,
            amendments,
            quota.meter,
        )
        self.budgets = Budgets(quota)
        self.rules = Rules(
            self.budgets,
            catalog,
            pods,
            nodes,
            quota,
            gangs,
            caches.records,
            self.suspended,
            self.committer,
            plans,
            self.pod_handler,
        )
        self.wake_ups = WakeUps(nodes, quota, queue, assumed, pipeline, self.suspended, self.probes)
        self.node_handler = NodeHandler(
            leadership,
            catalog,
            nodes,
            holds,
            quota,
            plans,
            self.rules,
            amendments,
            framework.maintenance,
            window_ends,
            emit,
        )
        self.pod_group_handler = PodGroupHandler(
            pods,
            gangs,
            caches.scheduling_groups,
            caches.owners,
            self.suspended,
            plans,
            self.pod_handler,
        )
        self.entry_handler = EntryHandler(
            framework,
            leadership,
            catalog,
            pods,
            gangs,
            caches.owners,
            caches.records,
            self.suspended,
            self.provisioning,
            self.evictions,
            plans,
            self.pod_handler,
            self.rules,
            self.wake_ups,
            amendments,
        )
        self.amendment_handler = AmendmentHandler(
            amendments,
            pods,
            nodes,
            holds,
            plans,
            self.pod_handler,
            self.node_handler,
            self.rules,
            self.wake_ups,
        )
        self.gang_review = GangReview(
            leadership,
            holds,
            gangs,
            timers,
            groups,
            health,
            self.reports,
            assumed,
            self.suspended,
            self.waiting,
            self.parking,
            self.provisioning,
            plans,
            self.repairs,
            Releases(amendments, emit),
        )
        self.deadlines = Deadlines(
            self.budgets,
            pods,
            holds,
            quota,
            gangs,
            timers,
            queue,
            assumed,
            pipeline,
            self.suspended,
            self.evictions,
            plans,
            self.probes,
            self.moves,
            self.wake_ups,
            window_ends,
            self.node_handler,
        )
