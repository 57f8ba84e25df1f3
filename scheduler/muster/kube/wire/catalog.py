"""Decodes Namespaces and PriorityClasses."""

import msgspec

from muster.model.catalog import Namespace, PriorityClass
from muster.model.wire import Metadata, PartialObject, Raw, Wire


class _PriorityClass(Wire, frozen=True):
    metadata: Metadata
    value: int = 0
    global_default: bool = False
    preemption_policy: str = ""


def read_namespace(raw: Raw) -> Namespace:
    metadata = msgspec.json.decode(raw, type=PartialObject).metadata
    return Namespace(
        metadata.name, metadata.labels | {"kubernetes.io/metadata.name": metadata.name}
    )


def read_priority_class(raw: Raw) -> PriorityClass:
    wire = msgspec.json.decode(raw, type=_PriorityClass)
    never_evicts = wire.preemption_policy == "Never"
    return PriorityClass(wire.metadata.name, wire.value, wire.global_default, never_evicts)
