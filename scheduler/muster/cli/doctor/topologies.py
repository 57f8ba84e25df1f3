"""Finds the mistakes in KAI's Topologies and Volcano's HyperNodes."""

from collections.abc import AsyncIterator

from muster.cli.doctor.findings import Finding, Status
from muster.kube import kinds
from muster.kube.reading import Reader
from muster.kube.wire.topologies import read_hyper_node, read_topology
from muster.model.topologies import HyperNode, Topology


async def check_topologies(reader: Reader) -> AsyncIterator[Finding]:
    """Says nothing where all is well, since most clusters have neither kind."""
    hyper_nodes = {e.key: e for e in await reader.objects(kinds.HYPER_NODE, read_hyper_node)}
    objects: list[Topology | HyperNode] = [*hyper_nodes.values()]
    for each in objects + await reader.objects(kinds.TOPOLOGY, read_topology):
        if each.problem:
            message = f"{type(each).__name__} {each.key} is invalid: {each.problem}."
            yield Finding(Status.WARNING, message, [each.key])
    for parent in hyper_nodes.values():
        for child in filter(None, map(hyper_nodes.get, parent.hyper_nodes.names)):
            if child.tier >= parent.tier and not child.problem:
                message = (
                    f"HyperNode {parent.key} does not hold its member {child.key}, "
                    f"whose tier is not below {parent.tier}."
                )
                yield Finding(Status.WARNING, message, [parent.key])
