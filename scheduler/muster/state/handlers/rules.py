"""Applies the cluster-wide rules: Queues, PriorityClasses, kinds of card and access to kinds.

A change to one of them concerns every workload, so a batch of changes is applied only once.
"""

from muster.model.queues import Queue
from muster.state.admission.suspended import SuspendedWorkloads
from muster.state.binding.commit import Committer
from muster.state.binding.plans import BindingPlans
from muster.state.binding.records import RecordReader
from muster.state.cache.catalog import CatalogCache
from muster.state.cache.nodes import NodeCache
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.handlers.pods import PodHandler
from muster.state.quota.budgets import Budgets
from muster.state.quota.ledger import QuotaLedger


class Rules:
    def __init__(
        self,
        budgets: Budgets,
        catalog: CatalogCache,
        pods: PodCache,
        nodes: NodeCache,
        quota: QuotaLedger,
        gangs: GangCache,
        records: RecordReader,
        suspended: SuspendedWorkloads,
        committer: Committer,
        plans: BindingPlans,
        pod_handler: PodHandler,
    ) -> None:
        self._catalog = catalog
        self._budgets = budgets
        self._pods = pods
        self._nodes = nodes
        self._quota = quota
        self._gangs = gangs
        self._records = records
        self._suspended = suspended
        self._committer = committer
        self._plans = plans
        self._pod_handler = pod_handler
        self.changed = False

    def note_change(self) -> None:
        self.changed = True

    def note_meter_changed(self) -> None:
        self.changed |= bool(self._quota.tree.budgets)

    def apply(self, now: float) -> None:
        """Any workload may now have another queue, priority or cost."""
        self.changed = False
        models = self._quota.tree.models
        self._quota.put_queues(self._catalog.of(Queue))
        if self._quota.tree.models != models:
            self._nodes.charge_all_again()
        self._budgets.assess(now)
        for plan, cause in self._committer.outdated(list(self._plans.preparing)):
            self._plans.abandon(plan, cause, now)
        self._records.doubt_defaults(self._pods.by_uid)
        self._pod_handler.read_again(list(self._records.unconfirmed.values()), now)
        self._suspended.describe_again()
        for gang in self._gangs:
            waits = gang.members.pending or gang.pod_group
            (self._gangs.activate if waits else self._gangs.touch)(gang)
