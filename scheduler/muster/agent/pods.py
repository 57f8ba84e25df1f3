"""The node's pods: what the API server says they should have, and what the kubelet gave them."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import msgspec

from muster.agent.protocol import NodeResources
from muster.kube.wire.requests import Container
from muster.model.gpus import takes_cards
from muster.model.placements import CARDS
from muster.model.profiles import extract_gpu_id
from muster.model.wire import Metadata, Raw, Wire, object_key


class NodePod(msgspec.Struct, frozen=True):
    """A pod that is bound to this node."""

    key: str
    cards: tuple[str, ...]  # The scheduler's choice. Another scheduler's pod has none.
    resources: frozenset[str]  # The whole cards and sizes that any of its containers asks for.
    # Each (container, resource) of the app containers, which the kubelet serves last.
    app_needs: frozenset[tuple[str, str]]
    started: bool
    ended: bool
    container_ids: tuple[str, ...] = ()  # As the runtime knows them.


class Allocation(NamedTuple):
    """One device that a container has."""

    container: str
    resource: str
    card: str


# An entry for each pod that the kubelet has begun to admit, even if it holds nothing.
Allocations: TypeAlias = Mapping[str, tuple[Allocation, ...]]


class _Spec(Wire, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()


class _ContainerStatus(Wire, frozen=True):
    container_id: str = msgspec.field(default="", name="containerID")


class _Status(Wire, frozen=True):
    phase: str = "Pending"
    start_time: str | None = None
    container_statuses: tuple[_ContainerStatus, ...] = ()
    init_container_statuses: tuple[_ContainerStatus, ...] = ()


class _Pod(Wire, frozen=True):
    metadata: Metadata
    spec: _Spec
    status: _Status = _Status()


def read_node_pod(raw: Raw) -> NodePod:
    pod = msgspec.json.decode(raw, type=_Pod)
    app_needs = _needs(pod.spec.containers)
    statuses = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    return NodePod(
        pod.metadata.key,
        cards=tuple(filter(None, pod.metadata.annotations.get(CARDS, "").split(","))),
        resources=frozenset(name for _, name in app_needs | _needs(pod.spec.init_containers)),
        app_needs=app_needs,
        started=pod.status.start_time is not None or pod.status.phase != "Pending",
        ended=pod.status.phase in ("Succeeded", "Failed"),
        container_ids=tuple(filter(None, (s.container_id.partition("://")[2] for s in statuses))),
    )


def read_allocations(listing: NodeResources) -> Allocations:
    return {
        object_key(pod.namespace, pod.name): tuple(
            Allocation(container.name, devices.resource, extract_gpu_id(device_id))
            for container in pod.containers
            for devices in container.devices
            if takes_cards(devices.resource)
            for device_id in devices.ids
        )
        for pod in listing.pods
    }


def _needs(containers: tuple[Container, ...]) -> frozenset[tuple[str, str]]:
    """No amount is parsed, so that one pod's absurd figure cannot stop the agent for all."""
    return frozenset(
        (container.name, resource)
        for container in containers
        if container.resources
        for resource, amount in container.resources.limits.items()
        if amount != "0" and takes_cards(resource)
    )
