"""Pods. This is the hot path: each pod is read here at least twice before it runs."""

from datetime import datetime

import msgspec

from muster.kube.dialects.kubernetes import read_scheduling_group
from muster.kube.dialects.kueue import unless_pinned
from muster.kube.dialects.membership import read_membership
from muster.kube.wire.mps_user import read_mps_user
from muster.kube.wire.pod_specs import PodSpec, at_peak, check_slices, shape_of, shared
from muster.kube.wire.requests import (
    ContainerStatus,
    Requirements,
    effective_requests,
    slices_by_stage,
)
from muster.model.causes import Cause, Reason
from muster.model.devices import DeviceClaim
from muster.model.errors import InputError
from muster.model.placements import CARDS, PLACEMENT, Placement
from muster.model.pods import Pod
from muster.model.profiles import Geometry, requested_profiles
from muster.model.ranks import leads
from muster.model.resources import PODS, Resources
from muster.model.wire import Metadata, Quantities, Raw, Wire, seconds_of

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_MIRROR = "kubernetes.io/config.mirror"
_SYSTEM_PRIORITY = 2_000_000_000
_LARGE_BYTES = 32 * 2**10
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
    spec: PodSpec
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
            check_slices(spec, requests)
    except InputError as error:
        problem = Cause(Reason.INVALID, f"Pod {metadata.key} has a bad request: {error}.")
    shape = shape_of(metadata, spec, requests)
    shape, shared_requests, excess, sliced = shared(at_peak(shape, stages) if stages else shape)
    if sliced and not excess:
        shape = shared(msgspec.structs.replace(shape, mps_user=read_mps_user(raw)))[0]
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
        large=len(raw) > _LARGE_BYTES and not spec.node_name,
        unscheduled=(scheduled.reason, scheduled.message, scheduled.last_transition_time or "")
        if scheduled and scheduled.status == "False"
        else None,
        generated_claims={e.name: e.resource_claim_name for e in status.resource_claim_statuses}
        if status.resource_claim_statuses
        else None,
    )


def _requests(spec: PodSpec, status: _Status) -> Resources:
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
