"""Two pods on a node cannot share a host port."""

from functools import lru_cache
from operator import attrgetter

from muster.framework import Change, Depends, Framework, Mask, NodeRow, Nodes, Plugin, Pod, Scope
from muster.model.constraints import ANY_ADDRESS, HostPort, Shape

_SOCKET = attrgetter("number", "protocol")


class HostPorts(Plugin):
    by_template = True

    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_batch_predicate_fn(_refusals, _depends)
        framework.wake_on(Change.POD_RELEASED)


def _depends(pod: Pod) -> Depends | None:
    return Depends(Scope.ROW, pod.shape.host_ports) if pod.shape.host_ports else None


def _refusals(pod: Pod, nodes: Nodes) -> dict[str, Mask]:
    """The address 0.0.0.0 clashes with every other. Held pods' ports are taken too."""
    exact, on_any_address = _clashing(pod.shape)

    def clashes(ports: tuple[HostPort, ...]) -> bool:
        return not (on_any_address.isdisjoint(map(_SOCKET, ports)) and exact.isdisjoint(ports))

    taken = nodes.measure(_has_ports) > 0
    rows = Nodes(nodes.snapshot, nodes.rows[taken])
    taken[taken] = [any(clashes(each.shape.host_ports) for each in row.pods) for row in rows]
    return {"node(s) didn't have free ports for the requested pod ports": taken}


def _has_ports(row: NodeRow) -> bool:
    return any(pod.shape.host_ports for pod in row.pods)


@lru_cache(maxsize=64)
def _clashing(shape: Shape) -> tuple[set[HostPort], set[tuple[int, str]]]:
    """The ports that clash, and the numbers and protocols that do so on every address."""
    named = [each for each in shape.host_ports if each.address != ANY_ADDRESS]
    return (
        {*named, *(HostPort(each.number, each.protocol, ANY_ADDRESS) for each in named)},
        {_SOCKET(each) for each in shape.host_ports if each.address == ANY_ADDRESS},
    )
