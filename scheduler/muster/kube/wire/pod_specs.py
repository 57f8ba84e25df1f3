"""A pod's spec, and the `Shape` that it makes: all that decides where the pod may go."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec

from muster.kube.dialects.kai import read_gpu_share
from muster.kube.wire.affinity import Affinity, Spread
from muster.kube.wire.requests import Container, Requirements, asked_by
from muster.model.constraints import ANY_ADDRESS, ClaimReference, HostPort, Shape, Toleration
from muster.model.devices import DeviceClaim
from muster.model.errors import InputError
from muster.model.gpus import takes_cards
from muster.model.limits import LimitError, check_shape
from muster.model.profiles import (
    Geometry,
    as_resources,
    check_slice_name,
    memory_of,
    requested_profiles,
)
from muster.model.resources import GPU, Resources
from muster.model.scheduler_names import KUBE_SCHEDULER
from muster.model.selectors import LabelSelector
from muster.model.wire import Metadata, Quantities, Wire, equalities

# Attached disks that kube-scheduler has rules for. Through a claim, they are like any other.
_INLINE_DISKS = frozenset(
    {
        "awsElasticBlockStore",
        "azureDisk",
        "cinder",
        "gcePersistentDisk",
        "iscsi",
        "portworxVolume",
        "rbd",
        "vsphereVolume",
    }
)


class _ClaimSource(Wire, frozen=True):
    claim_name: str


class _Gate(Wire, frozen=True):
    name: str = ""


class _SchedulingGroup(Wire, frozen=True):
    pod_group_name: str | None = None


class PodSpec(Wire, frozen=True):
    containers: tuple[Container, ...]
    init_containers: tuple[Container, ...] = ()
    resources: Requirements | None = None
    overhead: Quantities = {}
    scheduler_name: str = KUBE_SCHEDULER
    node_name: str = ""
    priority: int = 0
    preemption_policy: str = ""
    active_deadline_seconds: int | None = None
    termination_grace_period_seconds: int | None = None
    host_network: bool = False
    host_users: bool | None = None
    node_selector: dict[str, str] = {}
    affinity: Affinity | None = None
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[Spread, ...] = ()
    volumes: tuple[dict[str, msgspec.Raw], ...] = ()
    scheduling_gates: tuple[_Gate, ...] = ()
    resource_claims: tuple[DeviceClaim, ...] = ()
    workload_ref: Any = None
    scheduling_group: _SchedulingGroup | None = None


@lru_cache(maxsize=4096)
def shared(shape: Shape) -> tuple[Shape, Resources, str, bool]:
    """One copy for all the pods of a template, which saves memory and makes comparing quick.

    It comes with the limit that it is over, if any, and with whether it has slices, so that both
    are checked once for them all.
    """
    requests = dict(shape.requests)
    sliced = bool(requested_profiles(requests))
    try:
        check_shape(shape)
    except LimitError as error:
        return shape, requests, str(error), sliced
    return shape, requests, "", sliced


def check_slices(spec: PodSpec, requests: Resources) -> None:
    for name in requests:
        check_slice_name(name)
    if not requested_profiles(requests):
        return
    if GPU in requests:
        raise InputError(f"it asks for both {GPU} and slices")
    for container in (*spec.init_containers, *spec.containers):
        # The kubelet asks for each size by itself, and a container has only one cap.
        if len(requested_profiles(asked_by(container))) > 1:
            raise InputError(f"the container {container.name} asks for several sizes of slice")


def shape_of(metadata: Metadata, spec: PodSpec, requests: Resources) -> Shape:
    affinity = spec.affinity
    share = read_gpu_share(metadata.annotations) if metadata.annotations else None
    return Shape(
        tuple(sorted(requests.items())),
        LabelSelector(equalities(spec.node_selector)),
        required_nodes=affinity.required_nodes() if affinity else None,
        preferred_nodes=affinity.preferred_nodes() if affinity else (),
        tolerations=spec.tolerations,
        host_ports=tuple(_host_ports(spec)),
        affinity=affinity.attracting(metadata) if affinity else (),
        anti_affinity=affinity.repelling(metadata) if affinity else (),
        preferred_pods=affinity.preferred_pods(metadata) if affinity else (),
        spread=tuple(each.read(metadata) for each in spec.topology_spread_constraints),
        claims=tuple(dict.fromkeys(_claims(metadata, spec))),
        unsupported=tuple(_unsupported(spec)),
        node_features=tuple(dict.fromkeys(_node_features(spec))),
        device_claims=spec.resource_claims,
        gpu_share=None if share is None or any(map(takes_cards, requests)) else share,
    )


def at_peak(shape: Shape, stages: list[Geometry]) -> Shape:
    """Kubernetes takes each size's own maximum, but all sizes are the memory of one card."""
    slices = as_resources(requested_profiles(dict(shape.requests)))
    others = {name: amount for name, amount in shape.requests if name not in slices}
    return msgspec.structs.replace(
        shape,
        requests=tuple(sorted((others | as_resources(max(stages, key=memory_of))).items())),
        all_slices=tuple(slices.items()),
        mps_clients=max(sum(stage.values()) for stage in stages),
    )


def _host_ports(spec: PodSpec) -> Iterator[HostPort]:
    sidecars = (each for each in spec.init_containers if each.is_sidecar)
    for container in (*spec.containers, *sidecars):
        for port in container.ports:
            if number := port.host_port or (port.container_port if spec.host_network else 0):
                yield HostPort(number, port.protocol or "TCP", port.host_ip or ANY_ADDRESS)


def _node_features(spec: PodSpec) -> Iterator[str]:
    if spec.host_network and spec.host_users is False:
        yield "UserNamespacesHostNetworkSupport"
    for container in spec.containers + spec.init_containers:
        for rule in container.restart_policy_rules:
            if rule.action == "RestartAllContainers":
                yield "RestartAllContainersOnContainerExits"
        for mount in container.volume_mounts:
            if mount.bind_mount_options:
                yield "VolumeBindMountOptions"


def _claims(metadata: Metadata, spec: PodSpec) -> Iterator[ClaimReference]:
    for volume in spec.volumes:
        if source := volume.get("persistentVolumeClaim"):
            yield ClaimReference(msgspec.json.decode(source, type=_ClaimSource).claim_name)
        elif "ephemeral" in volume:
            name = msgspec.json.decode(volume.get("name", b'""'), type=str)
            yield ClaimReference(f"{metadata.name}-{name}", ephemeral=True)


def _unsupported(spec: PodSpec) -> Iterator[str]:
    if spec.workload_ref:
        yield "the pod groups of Kubernetes 1.35 (spec.workloadRef)"
    if spec.scheduling_group and not spec.scheduling_group.pod_group_name:
        yield "spec.schedulingGroup without a podGroupName"
    for disk in sorted(_INLINE_DISKS.intersection(key for each in spec.volumes for key in each)):
        yield f"inline {disk} volumes"
