"""Taints and cordons."""

import numpy as np

from muster.framework import Change, Depends, Framework, Mask, Nodes, Plugin, Pod, Scope, Scores
from muster.model.nodes import Node, Taint

_CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")
_SOFT = "PreferNoSchedule"
# kube-scheduler weighs a soft taint above any one preference of the pod, and so do we.
_PENALTY = 300.0


class Taints(Plugin):
    by_template = True

    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_batch_predicate_fn(_refusals, _depends)
        framework.add_batch_node_order_fn(_scores, _depends)
        framework.wake_on(Change.NODE_TAINTS)


def has_untolerated_taint(pod: Pod, nodes: Nodes) -> Mask:
    return nodes.group(_taints).where(lambda taints: any(map(pod.shape.is_barred_by, taints)))


def _depends(pod: Pod) -> Depends:
    return Depends(Scope.NODE, pod.shape.tolerations)


def _refusals(pod: Pod, nodes: Nodes) -> dict[str, Mask]:
    cordoned = nodes.group(_cordoned).among([] if pod.shape.tolerates(_CORDON) else [True])
    return {
        "node(s) were unschedulable": cordoned,
        "node(s) had untolerated taint(s)": has_untolerated_taint(pod, nodes) & ~cordoned,
    }


def _scores(pod: Pod, nodes: Nodes) -> Scores:
    soft_taints = nodes.group(_taints).map(
        lambda taints: sum(
            each.effect == _SOFT and not pod.shape.tolerates(each) for each in taints
        )
    )
    return -_PENALTY * soft_taints.astype(np.float64)


def _taints(node: Node) -> tuple[Taint, ...]:
    return node.taints


def _cordoned(node: Node) -> bool:
    return node.cordoned
