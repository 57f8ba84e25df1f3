"""Takes a node's change to the node cache, and to the plans that hold room on the node."""

from muster.framework import Change
from muster.model.nodes import Node
from muster.state.binding.plans import BindingPlans
from muster.state.cache.amendments import Amendments
from muster.state.cache.catalog import CatalogCache
from muster.state.cache.holds import HoldCache
from muster.state.cache.nodes import NodeCache
from muster.state.effects import Emit, WarnNode
from muster.state.handlers.rules import Rules
from muster.state.leadership import Leadership
from muster.state.quota.ledger import QuotaLedger


class NodeHandler:
    def __init__(
        self,
        leadership: Leadership,
        catalog: CatalogCache,
        nodes: NodeCache,
        holds: HoldCache,
        quota: QuotaLedger,
        plans: BindingPlans,
        rules: Rules,
        amendments: Amendments,
        emit: Emit,
    ) -> None:
        self._leadership = leadership
        self._amendments = amendments
        self._catalog = catalog
        self._nodes = nodes
        self._holds = holds
        self._quota = quota
        self._plans = plans
        self._rules = rules
        self._emit = emit

    def put(self, name: str, node: Node | None, now: float) -> None:
        old, kinds_of_card = self._catalog.node(name), self._quota.costs.kinds_of_card
        if (node := self._amendments.put_node(name, node)) is None:
            holds = self._holds.on(name)
            self._nodes.remove_node(name)
            self._plans.invalidate_holds_on(name, now, holds)
        elif change := self._nodes.put_node(node):
            shrunk = old and any(node.allocatable.get(k, 0) < v for k, v in old.allocatable.items())
            cards_changed = node.cards != (old.cards if old else None)
            shrunk = shrunk or (old and old.devices != node.devices)
            if shrunk or cards_changed or change & (Change.NODE_LABELS | Change.NODE_TAINTS):
                self._plans.invalidate_holds_on(name, now)
            if cards_changed:
                self.warn_about(node)
            self._plans.note_change(name)
        if self._quota.costs.kinds_of_card != kinds_of_card:
            self._rules.note_change()

    def warn_about(self, node: Node) -> None:
        if node.cards and node.cards.problem and self._leadership.leading:
            message = f"Muster places no GPU pods here: {node.cards.problem}."
            self._emit(WarnNode(node.name, message))
