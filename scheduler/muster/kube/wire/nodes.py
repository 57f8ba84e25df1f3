"""Decodes Nodes."""

import msgspec
from msgspec.structs import replace

from muster.kube.wire.inventory import INVENTORY, labelled_size, read_cards
from muster.model.maintenance import annotated_windows
from muster.model.nodes import Node, Taint
from muster.model.resources import GPU
from muster.model.wire import Metadata, Quantities, Raw, Wire, read_resources


class _Spec(Wire, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class _Condition(Wire, frozen=True):
    type: str = ""
    status: str = ""


class _Status(Wire, frozen=True):
    allocatable: Quantities | None = None
    capacity: Quantities = {}
    declared_features: tuple[str, ...] = ()
    conditions: tuple[_Condition, ...] | None = None


class _Node(Wire, frozen=True):
    metadata: Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()


_decode = msgspec.json.Decoder(_Node).decode


def read_node(raw: Raw) -> Node:
    wire = _decode(raw)
    # The API server defaults a missing `allocatable` to the capacity, but a file does not.
    offered = wire.status.capacity if wire.status.allocatable is None else wire.status.allocatable
    allocatable, cards = read_resources(offered), read_cards(wire.metadata)
    if cards and INVENTORY in wire.metadata.annotations and not allocatable.get(GPU):
        # A running agent advertises its healthy cards whole. With none advertised, none is usable.
        cards = replace(cards, gpus=tuple(replace(gpu, healthy=False) for gpu in cards.gpus))
    return Node(
        wire.metadata.name,
        allocatable,
        wire.metadata.labels,
        wire.spec.taints,
        cordoned=wire.spec.unschedulable,
        card_sizes=tuple(gpu.memory_gb for gpu in cards.gpus)
        if cards
        else labelled_size(wire.metadata),
        cards=cards,
        features=wire.status.declared_features,
        windows=annotated_windows(wire.metadata.annotations),
        ready=all(e.status == "True" for e in wire.status.conditions or () if e.type == "Ready"),
    )
