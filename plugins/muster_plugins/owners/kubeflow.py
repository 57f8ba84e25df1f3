"""PyTorchJob and TFJob. All of their pods are created at once."""

import msgspec

from muster.framework import Layout, OwnerKind
from muster.model.errors import InputError
from muster.model.wire import Wire
from muster_plugins.owners.replicas import SUSPEND, ReplicaSpec, Spec, Status, layout, roles_of
from muster_plugins.owners.wire import Count, Object


class _ElasticPolicy(Wire, frozen=True):
    """torchrun's range of nodes, in which a master counts too."""

    min_replicas: Count | None = None
    max_replicas: Count | None = None


class _PyTorchSpec(Spec, frozen=True):
    pytorch_replica_specs: dict[str, ReplicaSpec]
    elastic_policy: _ElasticPolicy | None = None


class _TensorFlowSpec(Spec, frozen=True):
    tf_replica_specs: dict[str, ReplicaSpec]


def _read_pytorch(raw: bytes) -> Layout:
    wire = msgspec.json.decode(raw, type=Object[_PyTorchSpec, Status])
    spec, elastic = wire.spec, wire.spec.elastic_policy or _ElasticPolicy()
    least, most = elastic.min_replicas, elastic.max_replicas
    if least and most and least > most:
        raise InputError(f"its minReplicas {least} is above its maxReplicas {most}")
    roles = roles_of(spec.pytorch_replica_specs)
    return layout(wire.metadata, wire.status, roles, spec.min_available or least or most or None)


def _read_tensorflow(raw: bytes) -> Layout:
    wire = msgspec.json.decode(raw, type=Object[_TensorFlowSpec, Status])
    roles = roles_of(wire.spec.tf_replica_specs)
    return layout(wire.metadata, wire.status, roles, wire.spec.min_available)


KINDS = (
    OwnerKind("kubeflow.org/v1", "PyTorchJob", "pytorchjobs", _read_pytorch, suspend=SUSPEND),
    OwnerKind("kubeflow.org/v1", "TFJob", "tfjobs", _read_tensorflow, suspend=SUSPEND),
)
