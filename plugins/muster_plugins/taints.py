"""Taints, cordons and maintenance windows."""

import numpy as np
from msgspec import structs

from muster.framework import Change, Depends, Framework, Mask, Nodes, Plugin, Pod, Scope, Scores
from muster.model.nodes import Node, Taint

_CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")
_SOFT = "PreferNoSchedule"
# kube-scheduler weighs a soft taint above any one preference of the pod, and so do we.
_PENALTY = 300.0
_SOFT_TAINTS_PER_WINDOW = 100


class Taints(Plugin):
    by_template = True

    def on_plugin_init(self, framework: Framework) -> None:
        self._overrun = framework.overrun
        framework.add_batch_predicate_fn(self._refusals, self._refusals_depend)
        framework.add_batch_node_order_fn(self._scores, self._scores_depend)
        framework.wake_on(Change.NODE_TAINTS)

    def _refusals_depend(self, pod: Pod) -> Depends:
        return Depends(Scope.NODE, (pod.shape.tolerations, self._overrun(pod)))

    def _refusals(self, pod: Pod, nodes: Nodes) -> dict[str, Mask]:
        cordoned = nodes.group(_cordoned).among([] if pod.shape.tolerates(_CORDON) else [True])
        tainted, out = has_untolerated_taint(pod, nodes), nodes.out_by(self._overrun(pod))
        return {
            "node(s) were unschedulable": cordoned,
            "node(s) had untolerated taint(s)": tainted & ~cordoned,
            "node(s) had a maintenance window": out & ~(cordoned | tainted),
        }

    def _scores_depend(self, pod: Pod) -> Depends:
        return Depends(Scope.NODE, (pod.shape.tolerations, self._avoided(pod)))

    def _scores(self, pod: Pod, nodes: Nodes) -> Scores:
        soft_taints = nodes.group(_taints).map(
            lambda taints: sum(
                each.effect == _SOFT and not pod.shape.tolerates(each) for each in taints
            )
        )
        penalties = soft_taints + _SOFT_TAINTS_PER_WINDOW * nodes.out_by(self._avoided(pod))
        return -_PENALTY * penalties.astype(np.float64)

    def _avoided(self, pod: Pod) -> float | None:
        """A member that repairs its gang may overrun into a window, but only as a last resort."""
        return self._overrun(structs.replace(pod, repairs=False)) if pod.repairs else None


def has_untolerated_taint(pod: Pod, nodes: Nodes) -> Mask:
    return nodes.group(_taints).where(lambda taints: any(map(pod.shape.is_barred_by, taints)))


def _taints(node: Node) -> tuple[Taint, ...]:
    return node.taints


def _cordoned(node: Node) -> bool:
    return node.cordoned
