"""The one quota ledger, which admission, order, commit and eviction all ask.

Its questions are those of `Accounts`, which is how plugins and actions see it. This module adds the
writing side. Usage is always the sum of the charges, so it cannot leak.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from datetime import datetime

from muster.framework import Accounts, Hold, HoldKind, Tenant
from muster.framework.accounts import Charge, Credit
from muster.model.budgets import SpentBudget
from muster.model.costs import capacity_of
from muster.model.guarantees import Level, Levels
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.queues import Queue, QueueTree, is_model
from muster.model.resources import GPU, Resources, add_to
from muster.state.cache.nodes import has_gpus
from muster.state.change_log import ChangeLog
from muster.state.quota.costs import Costs
from muster.state.quota.meter import GpuUser, Meter

# A past use below this much of a unit is forgotten.
_NEGLIGIBLE = 1e-3


class QuotaLedger(Accounts):
    def __init__(self, half_life_seconds: float) -> None:
        super().__init__(half_life_seconds)
        self.costs = Costs()
        self.meter = Meter(self.over_budget_use)
        self.shares_moved = ChangeLog[str]()  # The queues whose own use has changed.
        self.freed = ChangeLog[str]()  # The top-level queues under which quota has come free.
        self.epoch = 0  # Changes when every share may have moved.
        self.postings = 0  # Changes with any queue's use.
        # A level's answers are good until its running use or the tree changes.
        self._within: dict[Level, dict[Hashable, bool]] = defaultdict(dict)
        self._holds: dict[str, HoldKind] = {}  # By UID, for the charges that are only held.
        self.spent_budgets: Mapping[str, SpentBudget] = {}  # By the queue that states each.
        self.grown: dict[str, float] = {}  # When a queue under a budget was first charged more.
        self._forgets_at = 0.0

    @property
    def revision(self) -> int:
        """Changes whenever a waiting workload may have gained quota, or a claim on others' work."""
        moved = self.shares_moved.revision if self.tree.any_takes_fair_share else 0
        return self.freed.revision + moved

    def is_within(
        self, level: Level, queue: str, cost: Resources, credits: Sequence[Credit] = ()
    ) -> bool:
        """Every waiting class asks this, about few costs, whenever room comes free."""
        if credits or not level.guarantee or queue in self.spent:
            return super().is_within(level, queue, cost, credits)
        known, key = self._within[level], (cost.get(GPU), *map(cost.get, self.tree.guaranteed))
        if key not in known:
            known[key] = super().is_within(level, queue, cost)
        return known[key]

    def advance(self, now: float) -> None:
        self.now = now
        self.meter.advance(now)
        if now >= self._forgets_at:  # Nobody asks a standby for its history.
            self._forgets_at = now + self._half_life_seconds
            self._forget_faded()

    def put_queues(self, queues: Mapping[str, Queue]) -> None:
        added = self.tree.additions(queues)
        self.tree = QueueTree(queues) if added is None else self.tree.with_queues(added)
        self.costs.name_models(self.tree.models)
        self.levels = Levels(self.tree)
        self.meter.put_queues(self.tree, self.levels)
        if added is None or any(map(self._changes_a_sum, added.values())):
            self._sum_branches()
        self._within.clear()
        self.epoch += 1

    def put_spent(self, budgets: Mapping[str, SpentBudget]) -> None:
        before, spent = self.spent, dict[str, list[SpentBudget]]()
        for budget in sorted(budgets.values(), key=self._last_renewed_first):
            for queue in self.tree.subtree(budget.queue):
                spent.setdefault(queue, []).append(budget)
        self.spent_budgets, self.spent = budgets, spent
        for queue in {*before, *spent}:
            if _since(before.get(queue, ())) != _since(spent.get(queue, ())):
                for charge in self.charges(queue).values():
                    self._post_over_budget(charge, -1)
                    self._post_over_budget(charge, 1)
        self.meter.put_queues(self.tree, self.levels)  # What they borrow may have changed.

    def take_grown(self) -> Iterable[str]:
        grown, self.grown = self.grown, {}
        return grown

    def count_node(self, node: Node, sign: int) -> None:
        self.costs.count(node, sign)
        add_to(self.capacity, capacity_of(node), sign)
        self.epoch += 1

    def charge(
        self, pod: Pod, node_name: str, node: Node | None, hold: HoldKind | None, namespace: str
    ) -> None:
        """A pod that is stuck terminating keeps its room on its node, but costs no quota."""
        if self.now >= pod.overdue_at or not (pod.queue or has_gpus(pod)):
            return
        cost = self.costs.on(pod, node)
        if cost.get(GPU):
            self.meter.put(
                GpuUser(pod, namespace, node_name, node, cost, bool(hold or not pod.node))
            )
        if pod.queue:
            charge = Charge(pod, node_name, cost)
            self._charges[pod.queue][pod.uid] = charge
            if hold:
                self._holds[pod.uid] = hold
            self._post(charge, 1)

    def update(self, pod: Pod) -> None:
        """Take in a new version of a pod, which costs the same."""
        if charge := self.charges(pod.queue).get(pod.uid):
            self._charges[pod.queue][pod.uid] = Charge(pod, charge.node, charge.cost)
            if pod.node and pod.uid not in self._holds:
                self.meter.note_bound(pod)

    def uncharge(self, pod: Pod) -> None:
        self.meter.remove(pod.uid)
        if pod.uid in self.charges(pod.queue):
            self._post(self._charges[pod.queue].pop(pod.uid), -1)
            self._holds.pop(pod.uid, None)
            self.note_freed(pod.queue)

    def note_freed(self, queue: str) -> None:
        self.freed.add(self.tree.root(queue))

    def note_share_moved(self, queue: str) -> None:
        self.shares_moved.add(queue)

    def credits_for(self, holds: Iterable[Hold]) -> tuple[Credit, ...]:
        """What would come off their queues' usage if these holds ended."""
        charges = (self._charges[hold.pod.queue][hold.pod.uid] for hold in holds if hold.pod.queue)
        return tuple(Credit(pod.queue, cost, 1, held=True) for pod, _, cost in charges)

    def history(self) -> dict[Tenant, Mapping[str, float]]:
        """Each tenant's past use as of now."""
        self._forget_faded()
        return {
            Tenant(queue, namespace): {k: v for k, v in account.past.items() if not is_model(k)}
            for queue, accounts in self._accounts.items()
            for namespace, account in accounts.items()
            if namespace is not None
        }

    def recall(self, history: Mapping[Tenant, Mapping[str, float]], at: float) -> None:
        """Take in a stored history, wherever it knows of more use than we have seen."""
        fading = self._fading(max(self.now - at, 0))
        for tenant, past in history.items():
            whole, own = self._accounts_of(*tenant)
            for resource, amount in past.items():
                more = max(amount * fading - own.past.get(resource, 0), 0)
                for account in (whole, own):
                    account.past[resource] = account.past.get(resource, 0) + more
        self._sum_branches()
        self.epoch += 1

    def _last_renewed_first(self, budget: SpentBudget) -> tuple[float, int]:
        return -budget.until, -len(self.tree.path(budget.queue))

    def _changes_a_sum(self, new: Queue) -> bool:
        return bool(new.parent) and (new.parent not in self._branches or new.key in self._accounts)

    def _forget_faded(self) -> None:
        """Age every account. One with nothing left goes, and with its last a queue's name."""
        for queue, accounts in list(self._accounts.items()):
            for namespace, account in list(accounts.items()):
                self._age(account)
                idle = not account.used and not account.reserved
                if idle and max(account.past.values(), default=0) < _NEGLIGIBLE:
                    del accounts[namespace]
            if not (accounts or self.charges(queue)):
                for table in (self._accounts, self._charges, self._priorities):
                    table.pop(queue, None)
        self._sum_branches()
        for log in (self.freed, self.shares_moved):
            log.keep_only({*self.tree.queues, *self._accounts})

    def _post(self, charge: Charge, sign: int) -> None:
        pod = charge.pod
        hold = self._holds.get(pod.uid)
        reserved = hold is HoldKind.RESERVATION
        self.postings += 1
        if sign > 0 and pod.queue in self.tree.budgeted:
            self.grown.setdefault(pod.queue, self.now)
        if pod.queue in self.spent:
            self._post_over_budget(charge, sign)
        whole, own = self._accounts_of(pod.queue, pod.namespace)
        wholes = whole, *self._branches_of(pod.queue)
        if hold is None and not pod.terminating:
            for account in wholes:
                add_to(account.running, charge.cost, sign)
                if pod.protected:
                    add_to(account.protected, charge.cost, sign)
            for level in self.levels.of(pod.queue) if self._within else ():
                self._within.pop(level, None)
        for account in (*wholes, own):
            add_to(account.reserved if reserved else account.used, charge.cost, sign)
            if not account.past.keys() >= charge.cost.keys():
                account.past = dict.fromkeys(charge.cost, 0.0) | account.past
        add_to(self._priorities[pod.queue], {pod.priority: 1}, sign)
        if not reserved:
            self.note_share_moved(pod.queue)

    def _post_over_budget(self, charge: Charge, sign: int) -> None:
        pod, _, cost = charge
        if sign < 0:
            if self.over_budget.pop(pod.uid, None) is None:
                return
        else:
            exempt = pod.protected or pod.terminating or pod.uid in self._holds
            budgets = self.spent.get(pod.queue)
            if exempt or not budgets or (pod.node and _bound_at(pod) < _since(budgets)):
                return
            self.over_budget[pod.uid] = cost
        add_to(self.over_budget_use.setdefault(pod.queue, {}), cost, sign)
        if not self.over_budget_use[pod.queue]:
            del self.over_budget_use[pod.queue]


def _bound_at(pod: Pod) -> float:
    """By the API server's and the kubelet's clocks. A forged record can only make it later."""
    try:
        return datetime.fromisoformat(pod.bound_at).timestamp()
    except ValueError:
        return max(pod.running_since, pod.created)


def _since(budgets: Iterable[SpentBudget]) -> float:
    return min((each.since for each in budgets), default=math.inf)
