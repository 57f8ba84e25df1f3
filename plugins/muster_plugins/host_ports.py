"""Two pods on a node cannot share a host port."""

from functools import lru_cache

from muster.framework import Change, Depends, Framework, Mask, NodeRow, Nodes, Plugin, Pod, Scope
from muster.model.constraints import ANY_ADDRESS, HostPort


class HostPorts(Plugin):
    by_template = True

    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_batch_predicate_fn(_refusals, _depends)
        framework.wake_on(Change.POD_RELEASED)


def _depends(pod: Pod) -> Depends | None:
    return Depends(Scope.ROW, pod.shape.host_ports) if pod.shape.host_ports else None


def _refusals(pod: Pod, nodes: Nodes) -> dict[str, Mask]:
    taken = nodes.measure(_clashes, frozenset(pod.shape.host_ports)) > 0
    return {"node(s) didn't have free ports for the requested pod ports": taken}


def _clashes(row: NodeRow, wanted: frozenset[HostPort]) -> bool:
    """The address 0.0.0.0 clashes with every other. Held pods' ports are taken too."""
    clashing = _clashing(wanted)
    return any(
        port in clashing or (port.number, port.protocol) in clashing
        for pod in row.pods
        for port in pod.shape.host_ports
    )


@lru_cache(maxsize=64)
def _clashing(wanted: frozenset[HostPort]) -> set[HostPort | tuple[int, str]]:
    """The ports that clash, with a number and a protocol for those that do on every address."""
    return {
        *wanted,
        *(HostPort(each.number, each.protocol, ANY_ADDRESS) for each in wanted),
        *((each.number, each.protocol) for each in wanted if each.address == ANY_ADDRESS),
    }
