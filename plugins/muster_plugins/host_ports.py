"""Two pods on a node cannot share a host port."""

from muster.framework import Change, Depends, Framework, Mask, NodeRow, Nodes, Plugin, Pod, Scope
from muster.model.constraints import HostPort


class HostPorts(Plugin):
    by_template = True

    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_batch_predicate_fn(_refusals, _depends)
        framework.wake_on(Change.POD_RELEASED)


def _depends(pod: Pod) -> Depends | None:
    return Depends(Scope.ROW, pod.shape.host_ports) if pod.shape.host_ports else None


def _refusals(pod: Pod, nodes: Nodes) -> dict[str, Mask]:
    taken = nodes.measure(_clashes, pod.shape.host_ports) > 0
    return {"node(s) didn't have free ports for the requested pod ports": taken}


def _clashes(row: NodeRow, wanted: tuple[HostPort, ...]) -> bool:
    used = (port for pod in row.pods for port in pod.shape.host_ports)
    return any(port.clashes(other) for port in used for other in wanted)
