"""RayCluster, and the RayJob or RayService above it. Each worker group is a role."""

from collections.abc import Collection, Mapping

import msgspec

from muster.framework import GangSpec, Layout, Member, OwnedGang, OwnerKind, Pod, Role, SubGroup
from muster.model.catalog import Job
from muster.model.errors import InputError, quoted
from muster.model.owners import record_of
from muster.model.wire import Wire
from muster_plugins.owners.wire import NO_TEMPLATE, Count, Object, value

_API = "ray.io/v1"
_HEAD = "headgroup"  # KubeRay's own name for the head's group.
_REPLICA = "ray.io/worker-group-replica-name"


class _HeadGroup(Wire, frozen=True):
    template: msgspec.Raw = NO_TEMPLATE


class _WorkerGroup(Wire, frozen=True):
    group_name: str
    template: msgspec.Raw = NO_TEMPLATE
    replicas: Count | None = None
    min_replicas: Count | None = None
    max_replicas: Count | None = None
    num_of_hosts: Count = 1
    suspend: bool | None = None


class _ClusterSpec(Wire, frozen=True):
    head_group_spec: _HeadGroup
    worker_group_specs: tuple[_WorkerGroup, ...] | None = None
    enable_in_tree_autoscaling: bool | None = None


class _JobSpec(Wire, frozen=True):
    ray_cluster_spec: _ClusterSpec | None = None  # Without it, the job uses a cluster that exists.


class _ClusterStatus(Wire, frozen=True):
    state_transition_times: dict[str, str | None] | None = None


class _JobStatus(Wire, frozen=True):
    job_deployment_status: str = ""
    job_status: str = ""


class _Cluster(Layout, frozen=True):
    hosts: Mapping[str, int]  # The pods of one replica, for the groups where that is several.
    least: Mapping[str, int]  # The pods that `minReplicas` comes to.

    def member(self, pod: Pod) -> Member | None:
        if (node_type := value(pod, "ray.io/node-type")) not in ("head", "worker"):
            return None  # Such as the pod that cleans up Redis.
        role = _HEAD if node_type == "head" else value(pod, "ray.io/group")
        replica = value(pod, _REPLICA) if role in self.hosts else ""
        return Member(role, subgroup=(role, replica) if replica else (role,) * bool(self.hosts))

    def gang(self, pod: Pod, roles: Mapping[str, Role], jobs: Collection[Job]) -> OwnedGang:
        minimums = {name: role.needed for name, role in roles.items()}
        size = sum(minimums.values())
        # A cluster that has been scaled up since it started needs no more than it started with.
        if (record := record_of(pod)) and record.quorum < size:
            minimums = {name: self.least[name] for name in roles}
            size = max(record.quorum, sum(minimums.values()))
        groups = tuple(self._group(name, least) for name, least in minimums.items())
        tree = SubGroup(groups=groups) if self.hosts else None
        return OwnedGang(GangSpec(size, role_minimums=tuple(minimums.items()), subgroups=tree))

    def _group(self, role: str, least: int) -> SubGroup:
        """It counts pods and not replicas, since only some releases of KubeRay name those."""
        if role not in self.hosts:
            return SubGroup(role, least)
        return SubGroup(role, least, each=SubGroup(min_pods=self.hosts[role]), min_groups=0)


def _cluster(spec: _ClusterSpec, *, has_run: bool) -> _Cluster:
    roles = [Role(_HEAD, bytes(spec.head_group_spec.template), 1, 1)]
    hosts, least = {}, {_HEAD: 1}
    for group in spec.worker_group_specs or ():
        name, fewest, most = group.group_name, group.min_replicas or 0, group.max_replicas
        if most is not None and fewest > most:
            raise InputError(f"minReplicas is above maxReplicas in its group {quoted(name)}")
        replicas = max(group.replicas or 0, fewest)
        each = 0 if group.suspend else group.num_of_hosts
        count, least[name] = min(replicas, replicas if most is None else most) * each, fewest * each
        needed = least[name] if spec.enable_in_tree_autoscaling else count
        roles.append(Role(name, bytes(group.template), needed, count))
        if group.num_of_hosts > 1:
            hosts[name] = group.num_of_hosts
    return _Cluster(hosts, least, roles=tuple(roles), has_run=has_run)


def _read_cluster(raw: bytes) -> Layout:
    wire = msgspec.json.decode(raw, type=Object[_ClusterSpec, _ClusterStatus])
    states = (wire.status or _ClusterStatus()).state_transition_times
    return _cluster(wire.spec, has_run="ready" in (states or ()))


def _read_job(raw: bytes) -> Layout:
    """A suspended RayJob has no cluster, so its roles say what one would need."""
    wire = msgspec.json.decode(raw, type=Object[_JobSpec, _JobStatus])
    spec, status = wire.spec.ray_cluster_spec, wire.status or _JobStatus()
    return Layout(
        roles=_cluster(spec, has_run=False).roles if spec else (),
        has_run=bool(status.job_status) or status.job_deployment_status in ("Running", "Retrying"),
        finished=status.job_deployment_status in ("Complete", "Failed", "ValidationFailed"),
    )


KINDS = (
    OwnerKind(_API, "RayCluster", "rayclusters", _read_cluster, suspend=("spec", "suspend")),
    OwnerKind(_API, "RayJob", "rayjobs", _read_job, suspend=("spec", "suspend"), makes_gangs=False),
    OwnerKind(_API, "RayService", "rayservices", lambda _: Layout(), makes_gangs=False),
)
