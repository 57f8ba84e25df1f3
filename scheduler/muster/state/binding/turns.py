"""When a pod may be bound to a sliced node, so that its containers get the card that was chosen.

The kubelet does not tell a device plugin which pod it is asking for. The agent therefore looks at
the node's pods that are bound but not started, and needs those that ask for one resource to agree
on their cards. So a bind for other cards waits until the kubelet has started the earlier pods.
"""

from collections.abc import Iterator, Mapping

from muster.framework import BindContext
from muster.model.gpus import takes_cards
from muster.model.pods import Pod
from muster.state.binding.plan import BindingPlan
from muster.state.cache.nodes import NodeCache
from muster.state.cache.pods import PodCache
from muster.state.effects import Emit, ReportPod
from muster.state.gangs.cache import GangCache


class BindTurns:
    def __init__(
        self,
        pods: PodCache,
        nodes: NodeCache,
        gangs: GangCache,
        plans: Mapping[str, BindingPlan],
        emit: Emit,
    ) -> None:
        self.changed_nodes: set[str] = set()  # Where a bind that waits may go out by now.
        self._pods = pods
        self._nodes = nodes
        self._gangs = gangs
        self._plans = plans
        self._emit = emit
        self._unsent: dict[str, dict[str, BindingPlan]] = {}  # By node, then by pod.

    def note_change(self, node_name: str) -> None:
        if node_name in self._unsent:
            self.changed_nodes.add(node_name)

    def waiting_on(self, node_name: str) -> list[tuple[str, BindingPlan]]:
        """Each pod's UID and its plan, which may have given the pod up since."""
        return list(self._unsent.get(node_name, {}).items())

    def take_changed(self) -> Iterator[tuple[str, BindingPlan]]:
        """The binds to try again. One that `must_wait` still is listed anew."""
        nodes = sorted(self.changed_nodes)
        self.changed_nodes.clear()
        for node in nodes:
            for uid, plan in self._unsent.pop(node, {}).items():
                if uid in plan.unsent:
                    yield uid, plan

    def must_wait(self, plan: BindingPlan, context: BindContext, now: float) -> bool:
        uid, ahead = context.pod.uid, frozenset(pod.uid for pod in self.in_the_way(context))
        if not ahead and self.is_advertised(context):
            return False
        if uid not in plan.unsent:
            self._emit(ReportPod(uid))
        if uid not in plan.unsent or plan.unsent[uid][1] != ahead:  # The kubelet has progressed.
            plan.unsent[uid] = now, ahead
        self._unsent.setdefault(context.node, {})[uid] = plan
        return True

    def is_advertised(self, context: BindContext) -> bool:
        """The kubelet ignores a resource that it does not know, and starts the pod with no card."""
        row = self._nodes.row(context.node)
        if row is None or not context.pod.cards:
            return True
        return all(row.node.allocatable.get(name) for name in _card_resources(context.pod))

    def in_the_way(self, context: BindContext) -> list[Pod]:
        """The pods on its node, for other cards, that the kubelet has yet to start."""
        row, pod = self._nodes.row(context.node), context.pod
        if row is None or not pod.cards:
            return []
        resources = _card_resources(pod)
        rivals = (
            self._pods.get(other.uid)
            for other in row.pods
            if other.cards != pod.cards and not resources.isdisjoint(_card_resources(other))
        )
        return [each for each in rivals if each and self._is_starting(each)]

    def _is_starting(self, pod: Pod) -> bool:
        if pod.node:
            return not pod.started
        gang = self._gangs.get(pod.gang_key)
        plan = self._plans.get(gang.plan or "") if gang else None
        return plan is not None and pod.uid in plan.sent


def _card_resources(pod: Pod) -> set[str]:
    return set(filter(takes_cards, pod.shape.kubernetes_requests))
