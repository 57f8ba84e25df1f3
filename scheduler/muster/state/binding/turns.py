"""When a pod may be bound to a sliced node, so that its containers get the card that was chosen.

The kubelet does not tell a device plugin which pod it is asking for. The agent therefore looks at
the node's pods that are bound but not started, and needs those that ask for one resource to agree
on their cards. So a bind for other cards waits until the kubelet has started the earlier pods.
"""

from collections.abc import Callable

from muster.framework import BindContext, NodeRow
from muster.model.gpus import takes_cards
from muster.model.pods import Pod
from muster.state.cache.pods import PodCache


def is_advertised(row: NodeRow | None, context: BindContext) -> bool:
    """The kubelet ignores a resource that it does not know, and starts the pod with no card."""
    if row is None or not context.pod.cards:
        return True
    return all(row.node.allocatable.get(name) for name in _card_resources(context.pod))


def pods_in_the_way(
    row: NodeRow | None, pod: Pod, pods: PodCache, is_sent: Callable[[Pod], bool]
) -> list[Pod]:
    """The pods on a node, for other cards than this pod's, that the kubelet has yet to start."""
    if row is None or not pod.cards:
        return []
    resources = _card_resources(pod)
    rivals = (
        pods.get(other.uid)
        for other in row.pods
        if other.cards != pod.cards and not resources.isdisjoint(_card_resources(other))
    )
    return [each for each in rivals if each and (not each.started if each.node else is_sent(each))]


def _card_resources(pod: Pod) -> set[str]:
    return set(filter(takes_cards, pod.shape.kubernetes_requests))
