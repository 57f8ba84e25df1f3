"""A pod fits a node only if each of its requests is free there."""

from muster.framework import Change, Depends, Framework, Mask, Nodes, Plugin, Pod, Scope
from muster.model.resources import PODS


class ResourceFit(Plugin):
    by_template = True

    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_batch_predicate_fn(
            _shortages, lambda pod: Depends(Scope.ROOM, pod.shape.requests)
        )
        framework.wake_on(Change.POD_RELEASED | Change.NODE_CAPACITY)


def _shortages(pod: Pod, nodes: Nodes) -> dict[str, Mask]:
    if len(nodes) == 1 and nodes.snapshot.row(nodes.rows.item()).has_room(pod.requests):
        return {}  # The usual call, about the node that took the last pod, needs no arrays.
    return {
        "Too many pods" if name == PODS else f"Insufficient {name}": nodes.free(name) < amount
        for name, amount in pod.requests.items()
    }
