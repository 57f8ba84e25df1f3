"""A pod's effective requests: what the kubelet will count against the node."""

from collections.abc import Callable, Iterable, Iterator

from msgspec import field, structs

from muster.model.profiles import Geometry, requested_profiles
from muster.model.resources import CPU, MEMORY, PODS, from_milli, largest, total
from muster.model.wire import Quantities, Wire, read_milli


class Requirements(Wire, frozen=True):
    requests: Quantities = {}
    limits: Quantities = {}


class Port(Wire, frozen=True):
    container_port: int = 0
    host_port: int = 0
    protocol: str = ""
    host_ip: str = field(default="", name="hostIP")


class Mount(Wire, frozen=True, omit_defaults=True):
    bind_mount_options: tuple[str, ...] = ()


class RestartRule(Wire, frozen=True):
    action: str = ""


class Container(Wire, frozen=True):
    name: str = ""
    resources: Requirements | None = None
    restart_policy: str = ""
    ports: tuple[Port, ...] = ()
    volume_mounts: tuple[Mount, ...] = ()
    restart_policy_rules: tuple[RestartRule, ...] = ()

    @property
    def is_sidecar(self) -> bool:
        """Meaningful for init containers only."""
        return self.restart_policy == "Always"


class ContainerStatus(Wire, frozen=True):
    name: str = ""
    resources: Requirements | None = None
    allocated_resources: Quantities = {}


def effective_requests(
    containers: Iterable[Container],
    init_containers: Iterable[Container],
    *,
    pod_level: Requirements | None,
    overhead: Quantities,
    statuses: Iterable[ContainerStatus],
    resize_is_infeasible: bool,
    pod_status: ContainerStatus | None = None,
) -> dict[str, int]:
    """`pod_status` has the resources of the pod as a whole, in the form of a container's."""
    resized = {status.name: status for status in statuses}

    def during_resize(asked: dict[str, int], status: ContainerStatus | None) -> dict[str, int]:
        """The larger of what is asked for and what the kubelet has granted."""
        if status is None or status.resources is None:
            return asked
        actual = (status.resources.requests, status.allocated_resources)
        return largest([{} if resize_is_infeasible else asked, *map(read_milli, actual)])

    def running(container: Container) -> dict[str, int]:
        return during_resize(asked_by(container), resized.get(container.name))

    milli = largest(_stages(containers, init_containers, running))
    if pod_level is not None:
        defaults = {name: limit for name, limit in pod_level.limits.items() if name not in milli}
        asked = read_milli(defaults | pod_level.requests)
        amounts = during_resize(asked, pod_status)
        for name in asked:
            if name in (CPU, MEMORY) or name.startswith("hugepages-"):
                milli[name] = amounts.get(name, milli.get(name, 0))
    if overhead:
        milli = total([milli, read_milli(overhead)])
    return from_milli(milli) | {PODS: 1}


def effective_limits(
    containers: Iterable[Container],
    init_containers: Iterable[Container],
    *,
    pod_level: Requirements | None,
    overhead: Quantities,
) -> dict[str, int]:
    """The limits that a pod states, summed by the same rules. Overhead adds only to those."""

    def limited(container: Container) -> Container:
        limits = container.resources.limits if container.resources else {}
        return structs.replace(container, resources=Requirements(limits))

    limits = effective_requests(
        map(limited, containers),
        map(limited, init_containers),
        pod_level=pod_level and Requirements(pod_level.limits),
        overhead={},
        statuses=(),
        resize_is_infeasible=False,
    )
    more = from_milli(read_milli(overhead))
    return {name: amount + more.get(name, 0) for name, amount in limits.items() if name != PODS}


def asked_by(container: Container) -> dict[str, int]:
    # A limit stands in for a missing request. The API server sees to that, but a file does not.
    resources = container.resources
    return read_milli(resources.limits | resources.requests) if resources else {}


def slices_by_stage(
    containers: Iterable[Container], init_containers: Iterable[Container]
) -> list[Geometry]:
    """The slices that are in use together at each stage of a pod's life, the last stage first."""
    stages = list(_stages(containers, init_containers, asked_by))
    return [requested_profiles(from_milli(stage)) for stage in reversed(stages)]


def _stages(
    containers: Iterable[Container],
    init_containers: Iterable[Container],
    running: Callable[[Container], dict[str, int]],
) -> Iterator[dict[str, int]]:
    """What runs together: each init container with the sidecars before it, and then the rest."""
    sidecars: dict[str, int] = {}
    for container in init_containers:
        if container.is_sidecar:
            sidecars = total([sidecars, running(container)])
        else:
            yield total([sidecars, asked_by(container)])
    yield total([sidecars, *map(running, containers)])
