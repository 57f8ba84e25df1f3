"""Reads again the nodes, pods and templates whose claims or devices have changed."""

from muster.state.binding.plans import BindingPlans
from muster.state.cache.amendments import Amendments
from muster.state.cache.holds import HoldCache
from muster.state.cache.nodes import NodeCache
from muster.state.cache.pods import PodCache
from muster.state.handlers.nodes import NodeHandler
from muster.state.handlers.pods import PodHandler
from muster.state.handlers.rules import Rules
from muster.state.handlers.wake_ups import WakeUps


class AmendmentHandler:
    def __init__(
        self,
        amendments: Amendments,
        pods: PodCache,
        nodes: NodeCache,
        holds: HoldCache,
        plans: BindingPlans,
        pod_handler: PodHandler,
        node_handler: NodeHandler,
        rules: Rules,
        wake_ups: WakeUps,
    ) -> None:
        self._amendments = amendments
        self._pods = pods
        self._nodes = nodes
        self._holds = holds
        self._plans = plans
        self._pod_handler = pod_handler
        self._node_handler = node_handler
        self._rules = rules
        self._wake_ups = wake_ups

    def follow(self, now: float) -> None:
        while outdated := self._amendments.take_outdated():
            for name in outdated.nodes:
                if node := self._amendments.node(name):
                    self._node_handler.put(name, node, now)
            for pod in filter(None, map(self._pods.get, outdated.pods)):
                if not self._amendments.defer(pod, self._holds.get(pod.uid)):
                    self._pod_handler.read_again([pod], now)
            for name, freed in outdated.rows.items():
                self._nodes.touch(name, freed=freed)
            if outdated.templates:
                self._rules.note_change()
            self._wake_ups.note(outdated.change)
            self._plans.note_change()
        if self._rules.changed:
            self._rules.apply(now)
