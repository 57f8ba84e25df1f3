"""Pods. This is the hot path: each pod is read here at least twice before it runs."""

from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec

from muster.kube.dialects.kai import read_gpu_share
from muster.kube.dialects.kubernetes import read_scheduling_group
from muster.kube.dialects.kueue import unless_pinned
from muster.kube.dialects.membership import read_membership
from muster.kube.wire.affinity import Affinity, Spread
from muster.kube.wire.mps_user import read_mps_user
from muster.kube.wire.requests import (
    Container,
    ContainerStatus,
    Requirements,
    asked_by,
    effective_requests,
    slices_by_stage,
)
from muster.model.causes import Cause, Reason
from muster.model.constraints import ANY_ADDRESS, ClaimReference, HostPort, Shape, Toleration
from muster.model.devices import DeviceClaim
from muster.model.errors import InputError
from muster.model.gpus import takes_cards
from muster.model.limits import LimitError, check_shape
from muster.model.placements import CARDS, PLACEMENT, Placement
from muster.model.pods import Pod
from muster.model.profiles import (
    Geometry,
    as_resources,
    check_slice_name,
    memory_of,
    requested_profiles,
)
from muster.model.ranks import leads
from muster.model.resources import GPU, PODS, Resources
from muster.model.scheduler_names import KUBE_SCHEDULER
from muster.model.selectors import LabelSelector
from muster.model.wire import Metadata, Quantities, Raw, Wire, equalities, seconds_of

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_MIRROR = "kubernetes.io/config.mirror"
_SYSTEM_PRIORITY = 2_000_000_000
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
# Only the message tells a kubelet's rejection, whatever its reason, from a later eviction.
_REJECTED = "Pod was rejected: "
# The reasons that mean a rejection under any message.
_KUBELET_REFUSALS = (
    "OutOf",
    "NodeAffinity",
    "NodePorts",
    "PodOS",
    "SupplementalGroupsPolicy",
    "TaintToleration",
    "TopologyAffinityError",
    "UnexpectedAdmissionError",
)

# Replicas and new versions of a pod ask for the same. The key has all that the result depends on.
_known_requests: dict[bytes, Resources] = {}
_MOST_KNOWN_REQUESTS, _LONGEST_KEY = 256, 2048


class _ClaimSource(Wire, frozen=True):
    claim_name: str


class _Gate(Wire, frozen=True):
    name: str = ""


class _SchedulingGroup(Wire, frozen=True):
    pod_group_name: str | None = None


class _Spec(Wire, frozen=True):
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


class _Condition(Wire, frozen=True):
    type: str
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class _Status(Wire, frozen=True):
    phase: str = "Pending"
    start_time: datetime | None = None
    nominated_node_name: str = ""
    reason: str = ""
    message: str = ""
    conditions: tuple[_Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resources: Requirements | None = None
    allocated_resources: Quantities = {}
    resource_claim_statuses: tuple[DeviceClaim, ...] = ()


class _Pod(Wire, frozen=True):
    metadata: Metadata
    spec: _Spec
    status: _Status = _Status()


_decode = msgspec.json.Decoder(_Pod).decode


def read_pod(raw: Raw) -> Pod:
    wire = _decode(raw)
    metadata, spec, status = wire.metadata, wire.spec, wire.status
    annotations = metadata.annotations
    annotations.pop(_LAST_APPLIED, None)  # Often larger than all the rest of the pod.
    keys, group = metadata, None
    if spec.node_selector or spec.scheduling_gates:
        keys = unless_pinned(keys, spec.node_selector, (e.name for e in spec.scheduling_gates))
    membership, settings = read_membership(keys, spec.scheduler_name)
    if name := spec.scheduling_group and spec.scheduling_group.pod_group_name:
        group = read_scheduling_group(keys, name, membership, settings)
        membership, settings = group.gang, group.gang.spec
    problem = None if membership else settings.problem
    requests: Resources = {PODS: 1}
    stages: list[Geometry] = []
    try:
        requests = _requests(spec, status)
        if spec.init_containers and len(requested_profiles(requests)) > 1:
            stages = slices_by_stage(spec.containers, spec.init_containers)
        if not spec.node_name:
            _check_slices(spec, requests)
    except InputError as error:
        problem = Cause(Reason.INVALID, f"Pod {metadata.key} has a bad request: {error}.")
    shape = _shape(metadata, spec, requests)
    shape, shared_requests, excess, sliced = _shared(_at_peak(shape, stages) if stages else shape)
    if sliced and not excess:
        shape = _shared(msgspec.structs.replace(shape, mps_user=read_mps_user(raw)))[0]
    if excess:
        problem = Cause(Reason.INVALID, f"Pod {metadata.key} is too large: {excess}.")
    scheduled = next((each for each in status.conditions if each.type == "PodScheduled"), None)
    record = annotations.get(PLACEMENT) if spec.node_name else None
    return Pod(
        metadata.uid,
        metadata.namespace,
        metadata.name,
        shared_requests,
        shape,
        created=metadata.created,
        resource_version=metadata.resource_version,
        labels=metadata.labels,
        annotations=annotations,
        owners=tuple(sorted(metadata.owner_references, key=lambda owner: not owner.controller)),
        scheduler_name=spec.scheduler_name,
        priority=spec.priority,
        gated=bool(spec.scheduling_gates),
        membership=membership,
        settings=settings,
        scheduling_group=group,
        leads=membership is not None and leads(metadata.labels, annotations),
        immune=spec.priority >= _SYSTEM_PRIORITY
        or _MIRROR in annotations
        or any(owner.kind == "DaemonSet" for owner in metadata.owner_references),
        never_evicts=spec.preemption_policy == "Never",
        nominated=status.nominated_node_name,
        deadline_seconds=spec.active_deadline_seconds,
        stated_grace_seconds=spec.termination_grace_period_seconds,
        started_at=seconds_of(status.start_time),
        deleted_at=seconds_of(metadata.deletion_timestamp),
        node=spec.node_name,
        cards=tuple(annotations[CARDS].split(","))
        if spec.node_name and CARDS in annotations
        else (),
        phase=status.phase,
        started=status.start_time is not None or status.phase != "Pending",
        terminating=metadata.deletion_timestamp is not None,
        rejected=status.phase == "Failed"
        and (status.message.startswith(_REJECTED) or status.reason.startswith(_KUBELET_REFUSALS)),
        placement=Placement.parse(record) if record else None,
        bound_at=(record and scheduled and scheduled.last_transition_time) or "",
        problem=problem,
        unscheduled=(scheduled.reason, scheduled.message, scheduled.last_transition_time or "")
        if scheduled and scheduled.status == "False"
        else None,
        generated_claims={e.name: e.resource_claim_name for e in status.resource_claim_statuses}
        if status.resource_claim_statuses
        else None,
    )


@lru_cache(maxsize=4096)
def _shared(shape: Shape) -> tuple[Shape, Resources, str, bool]:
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


def _requests(spec: _Spec, status: _Status) -> Resources:
    statuses = status.container_statuses + status.init_container_statuses
    infeasible = any(
        each.type == "PodResizePending" and each.reason == "Infeasible"
        for each in status.conditions
    )
    inputs = spec.containers, spec.init_containers, spec.resources, spec.overhead, statuses
    whole = (
        ContainerStatus("", status.resources, status.allocated_resources)
        if spec.resources
        else None
    )
    key = msgspec.json.encode((inputs, whole, infeasible))
    if (requests := _known_requests.get(key)) is None:
        requests = effective_requests(
            spec.containers,
            spec.init_containers,
            pod_level=spec.resources,
            overhead=spec.overhead,
            statuses=statuses,
            resize_is_infeasible=infeasible,
            pod_status=whole,
        )
        if len(_known_requests) >= _MOST_KNOWN_REQUESTS:
            _known_requests.clear()
        if len(key) <= _LONGEST_KEY:
            _known_requests[key] = requests
    return requests


def _check_slices(spec: _Spec, requests: Resources) -> None:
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


def _shape(metadata: Metadata, spec: _Spec, requests: Resources) -> Shape:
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


def _at_peak(shape: Shape, stages: list[Geometry]) -> Shape:
    """Kubernetes takes each size's own maximum, but all sizes are the memory of one card."""
    slices = as_resources(requested_profiles(dict(shape.requests)))
    others = {name: amount for name, amount in shape.requests if name not in slices}
    return msgspec.structs.replace(
        shape,
        requests=tuple(sorted((others | as_resources(max(stages, key=memory_of))).items())),
        all_slices=tuple(slices.items()),
        mps_clients=max(sum(stage.values()) for stage in stages),
    )


def _host_ports(spec: _Spec) -> Iterator[HostPort]:
    sidecars = (each for each in spec.init_containers if each.is_sidecar)
    for container in (*spec.containers, *sidecars):
        for port in container.ports:
            if number := port.host_port or (port.container_port if spec.host_network else 0):
                yield HostPort(number, port.protocol or "TCP", port.host_ip or ANY_ADDRESS)


def _node_features(spec: _Spec) -> Iterator[str]:
    if spec.host_network and spec.host_users is False:
        yield "UserNamespacesHostNetworkSupport"
    for container in spec.containers + spec.init_containers:
        for rule in container.restart_policy_rules:
            if rule.action == "RestartAllContainers":
                yield "RestartAllContainersOnContainerExits"
        for mount in container.volume_mounts:
            if mount.bind_mount_options:
                yield "VolumeBindMountOptions"


def _claims(metadata: Metadata, spec: _Spec) -> Iterator[ClaimReference]:
    for volume in spec.volumes:
        if source := volume.get("persistentVolumeClaim"):
            yield ClaimReference(msgspec.json.decode(source, type=_ClaimSource).claim_name)
        elif "ephemeral" in volume:
            name = msgspec.json.decode(volume.get("name", b'""'), type=str)
            yield ClaimReference(f"{metadata.name}-{name}", ephemeral=True)


def _unsupported(spec: _Spec) -> Iterator[str]:
    if spec.workload_ref:
        yield "the pod groups of Kubernetes 1.35 (spec.workloadRef)"
    if spec.scheduling_group and not spec.scheduling_group.pod_group_name:
        yield "spec.schedulingGroup without a podGroupName"
    for disk in sorted(_INLINE_DISKS.intersection(key for each in spec.volumes for key in each)):
        yield f"inline {disk} volumes"
