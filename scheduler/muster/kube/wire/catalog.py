"""Decodes Namespaces, PriorityClasses and PodDisruptionBudgets."""

from typing import Any

import msgspec

from muster.model.catalog import DisruptionBudget, Namespace, PriorityClass
from muster.model.wire import Metadata, PartialObject, Raw, Selector, Wire


class _PriorityClass(Wire, frozen=True):
    metadata: Metadata
    value: int = 0
    global_default: bool = False
    preemption_policy: str = ""


class _DisruptionSpec(Wire, frozen=True):
    selector: Selector | None = None


class _DisruptionStatus(Wire, frozen=True):
    disruptions_allowed: int = 0
    disrupted_pods: dict[str, Any] | None = None


class _DisruptionBudget(Wire, frozen=True):
    metadata: Metadata
    spec: _DisruptionSpec = _DisruptionSpec()
    status: _DisruptionStatus = _DisruptionStatus()


def read_namespace(raw: Raw) -> Namespace:
    metadata = msgspec.json.decode(raw, type=PartialObject).metadata
    return Namespace(
        metadata.name, metadata.labels | {"kubernetes.io/metadata.name": metadata.name}
    )


def read_priority_class(raw: Raw) -> PriorityClass:
    wire = msgspec.json.decode(raw, type=_PriorityClass)
    never_evicts = wire.preemption_policy == "Never"
    return PriorityClass(wire.metadata.name, wire.value, wire.global_default, never_evicts)


def read_disruption_budget(raw: Raw) -> DisruptionBudget:
    wire = msgspec.json.decode(raw, type=_DisruptionBudget)
    selector, status = wire.spec.selector, wire.status
    return DisruptionBudget(
        wire.metadata.key,
        selector.read() if selector else None,
        status.disruptions_allowed,
        frozenset(status.disrupted_pods or ()),
    )
