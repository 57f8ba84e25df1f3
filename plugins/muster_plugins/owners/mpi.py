"""MPIJob. It owns its workers, and a Job that owns its launcher."""

from typing import Literal

import msgspec
from msgspec import structs

from muster.framework import Layout, OwnerKind
from muster_plugins.owners import replicas
from muster_plugins.owners.wire import Object


class _Spec(replicas.Spec, frozen=True):
    mpi_replica_specs: dict[str, replicas.ReplicaSpec]
    launcher_creation_policy: Literal["AtStartup", "WaitForWorkersReady"] = "AtStartup"
    run_launcher_as_worker: bool | None = None


def _read(raw: bytes) -> Layout:
    wire = msgspec.json.decode(raw, type=Object[_Spec, replicas.Status])
    spec = wire.spec
    waits = spec.launcher_creation_policy == "WaitForWorkersReady"
    roles = (
        structs.replace(role, later=waits and role.name == "launcher")
        for role in replicas.roles_of(spec.mpi_replica_specs)
    )
    first_worker = 1 if spec.run_launcher_as_worker else 0
    return replicas.layout(wire.metadata, wire.status, roles, spec.min_available, first_worker)


KINDS = (
    OwnerKind(
        "kubeflow.org/v2beta1",
        "MPIJob",
        "mpijobs",
        _read,
        through="Job",
        label=f"{replicas.PREFIX}job-name",
        suspend=replicas.SUSPEND,
    ),
)
