"""Takes a node's change to the node cache, and to the plans that hold room on the node."""

import math

from msgspec import structs

from muster.framework import Change
from muster.model.maintenance import Maintenance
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
from muster.state.timers import Timers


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
        maintenance: Maintenance,
        window_ends: Timers[str],
        emit: Emit,
    ) -> None:
        self._maintenance = maintenance
        self._window_ends = window_ends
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
        node = self._amendments.put_node(name, node)
        if node and (node.windows or self._maintenance.windows):
            node = structs.replace(node, windows=self._maintenance.windows_of(node, now))
        ends = (each.end for each in node.windows) if node else ()
        self._window_ends.set(name, min(ends, default=math.inf))
        if node is None:
            holds = self._holds.on(name)
            self._nodes.remove_node(name)
            self._plans.invalidate_holds_on(name, now, holds)
        elif change := self._nodes.put_node(node):
            shrunk = old and any(node.allocatable.get(k, 0) < v for k, v in old.allocatable.items())
            cards_changed = node.cards != (old.cards if old else None)
            shrunk = shrunk or (old and old.devices != node.devices)
            if shrunk or cards_changed or change & Change.NODE_LABELS or _may_bar(old, node):
                self._plans.invalidate_holds_on(name, now)
            if cards_changed:
                self._warn_about_cards(node)
            if node.windows != (old.windows if old else ()):
                self._warn_about_windows(node)
            self._plans.note_node_changed(name)
        if self._quota.costs.kinds_of_card != kinds_of_card:
            self._rules.note_change()

    def end_windows(self, now: float) -> None:
        for name in self._window_ends.take_due(now):
            self.put(name, self._amendments.node(name), now)

    def recall(self) -> None:
        """A new leader repeats the warnings, and sets the timers of the windows."""
        for node in (row.node for row in self._nodes.rows):
            self._warn_about_cards(node)
            if node.windows:
                self._warn_about_windows(node)
                self._window_ends.set(node.name, min(each.end for each in node.windows))

    def _warn_about_windows(self, node: Node) -> None:
        if node.windows and node.windows[0].problem and self._leadership.leading:
            message = f"Muster places no new work here, as {node.windows[0].problem}."
            self._emit(WarnNode(node.name, message, "InvalidMaintenanceWindow"))

    def _warn_about_cards(self, node: Node) -> None:
        if node.cards and node.cards.problem and self._leadership.leading:
            message = f"Muster places no GPU pods here: {node.cards.problem}."
            self._emit(WarnNode(node.name, message))


def _may_bar(old: Node | None, new: Node) -> bool:
    """A window that ends or moves back spoils nothing that is held."""
    if old is None:
        return False
    before, after = (each.windows[0].start if each.windows else math.inf for each in (old, new))
    return after < before or (old.taints, old.cordoned) != (new.taints, new.cordoned)
