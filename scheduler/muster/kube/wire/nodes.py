"""Nodes."""

import msgspec

from muster.kube.wire.common import Metadata, Quantities, Wire, read_resources
from muster.model.nodes import Node, Taint


class _Spec(Wire, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class _Status(Wire, frozen=True):
    allocatable: Quantities | None = None
    capacity: Quantities = {}


class _Node(Wire, frozen=True):
    metadata: Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()


_decode = msgspec.json.Decoder(_Node).decode


def read_node(raw: bytes | msgspec.Raw) -> Node:
    wire = _decode(raw)
    # The API server defaults a missing `allocatable` to the capacity, but a file does not.
    offered = wire.status.capacity if wire.status.allocatable is None else wire.status.allocatable
    return Node(
        wire.metadata.name,
        read_resources(offered),
        wire.metadata.labels,
        wire.spec.taints,
        cordoned=wire.spec.unschedulable,
    )
