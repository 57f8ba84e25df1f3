"""Finds the sliced nodes whose agent has reported no inventory, or a problem with the cards."""

from collections import defaultdict
from collections.abc import AsyncIterator
from typing import NamedTuple

import msgspec

from muster.cli.doctor.findings import Finding, Status
from muster.kube.wire.inventory import INVENTORY
from muster.kube.wire.nodes import read_node
from muster.model.errors import InputError, counted, listed
from muster.model.nodes import Node
from muster.model.wire import PartialObject, Raw


class NodeReport(NamedTuple):
    node: Node
    has_agent: bool  # The node has an inventory. Otherwise its cards are read from its labels.


def read_node_report(raw: Raw) -> NodeReport:
    annotations = msgspec.json.decode(raw, type=PartialObject).metadata.annotations
    return NodeReport(read_node(raw), INVENTORY in annotations)


async def check_inventories(nodes: list[NodeReport] | InputError) -> AsyncIterator[Finding]:
    if isinstance(nodes, InputError):
        raise nodes
    troubles: dict[tuple[Status, str], list[str]] = defaultdict(list)
    sliced = 0
    for node, has_agent in nodes:
        if cards := node.cards:
            sliced += 1
            if not has_agent:
                trouble = (
                    Status.FAILED if cards.problem else Status.WARNING,
                    "No agent has reported",
                )
            elif cards.problem:
                trouble = Status.FAILED, f"The agent serves no cards ({cards.problem})"
            elif not any(gpu.healthy for gpu in cards.gpus):
                trouble = Status.FAILED, "The agent has stopped, or has no healthy card,"
            elif not all(gpu.healthy and gpu.shareable for gpu in cards.gpus):
                trouble = Status.WARNING, "A card is unhealthy, or has no MPS daemon,"
            else:
                continue
            troubles[trouble].append(node.name)
    for (status, text), names in troubles.items():
        yield Finding(status, f"{text} on {listed(names)}.", names)
    if not sliced:
        yield Finding(Status.OK, "No node slices its GPUs, so no agent is needed.")
    elif not troubles:
        yield Finding(Status.OK, f"Agents serve every card of {counted(sliced, 'sliced node')}.")
