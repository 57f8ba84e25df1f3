"""Namespaces, PriorityClasses and Jobs."""

import msgspec

from muster.kube.wire.common import Metadata, Wire
from muster.model.catalog import Job, Namespace, PriorityClass


class _Namespace(Wire, frozen=True):
    metadata: Metadata


class _PriorityClass(Wire, frozen=True):
    metadata: Metadata
    value: int = 0


class _JobSpec(Wire, frozen=True):
    parallelism: int = 1
    completions: int | None = None


class _JobStatus(Wire, frozen=True):
    succeeded: int = 0


class _Job(Wire, frozen=True):
    metadata: Metadata
    spec: _JobSpec = _JobSpec()
    status: _JobStatus = _JobStatus()


def read_namespace(raw: bytes | msgspec.Raw) -> Namespace:
    metadata = msgspec.json.decode(raw, type=_Namespace).metadata
    return Namespace(
        metadata.name, metadata.labels | {"kubernetes.io/metadata.name": metadata.name}
    )


def read_priority_class(raw: bytes | msgspec.Raw) -> PriorityClass:
    wire = msgspec.json.decode(raw, type=_PriorityClass)
    return PriorityClass(wire.metadata.name, wire.value)


def read_job(raw: bytes | msgspec.Raw) -> Job:
    wire = msgspec.json.decode(raw, type=_Job)
    spec = wire.spec
    at_once = (
        spec.parallelism if spec.completions is None else min(spec.parallelism, spec.completions)
    )
    return Job(wire.metadata.key, wire.metadata.uid, at_once, wire.status.succeeded)
