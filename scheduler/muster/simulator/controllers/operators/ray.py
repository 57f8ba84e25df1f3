"""Plays KubeRay: a RayCluster's head and worker groups, and a RayJob's cluster and submitter."""

import itertools
from collections import defaultdict
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from muster.model.wire import Wire
from muster.simulator.controllers.base import Count
from muster.simulator.controllers.operators.base import Operator, Template, Writes
from muster.simulator.controllers.operators.objects import Body, Object

_GROUP, _NODE_TYPE = "ray.io/group", "ray.io/node-type"
_REPLICA, _REPLICA_INDEX = "ray.io/worker-group-replica-name", "ray.io/worker-group-replica-index"
_SUBMITTER = {
    "name": "ray-job-submitter",
    "image": "rayproject/ray",
    "resources": {"requests": {"cpu": "500m", "memory": "200Mi"}},
}


class _Head(Wire, frozen=True):
    template: Template


class _Workers(Wire, frozen=True):
    group_name: str
    template: Template
    replicas: Count = 0
    min_replicas: Count = 0
    max_replicas: Count = 2**31 - 1
    num_of_hosts: Annotated[int, Meta(ge=1)] = 1
    suspend: bool = False

    @property
    def wanted(self) -> int:
        return 0 if self.suspend else min(max(self.replicas, self.min_replicas), self.max_replicas)


class _ClusterFields(Wire, frozen=True):
    head_group_spec: _Head
    worker_group_specs: tuple[_Workers, ...] = ()
    suspend: bool = False

    @property
    def size(self) -> int:
        return 1 + sum(each.wanted * each.num_of_hosts for each in self.worker_group_specs)


class RayCluster(Operator[_ClusterFields]):
    fields = _ClusterFields

    @property
    def size(self) -> int:
        return self.spec.size

    def sync(self) -> Writes:
        pods = self._children("Pod")
        if self.spec.suspend:
            yield from self._delete(pods, "is suspended")
            yield from self._patch(self.owner, status={"state": "suspended"})
            return
        if not any(pod.labels.get(_NODE_TYPE) == "head" for pod in pods):
            head = self._pod(self.spec.head_group_spec.template, "head", "headgroup", {})
            yield from self._create("Pod", f"{self.owner.name}-head", head)
        for group in self.spec.worker_group_specs:
            yield from self._sync_group(group, pods)
        if sum(pod.ready for pod in pods) >= self.size:
            yield from self._patch(self.owner, status={"state": "ready"})

    def _sync_group(self, group: _Workers, pods: list[Object]) -> Writes:
        replicas: defaultdict[str, list[Object]] = defaultdict(list)
        for pod in pods:
            if pod.labels.get(_GROUP) == group.group_name:
                replicas[_replica_of(pod)].append(pod)
        lost = {_replica_of(pod) for pod in self.objects.lost(self.owner)}
        whole = []
        for name, hosts in replicas.items():
            if name in lost or any(pod.terminating or pod.failed for pod in hosts):
                yield from self._delete(hosts, "replaced the replica, which had lost a pod")
            else:
                whole.append(hosts)
        for hosts in whole[group.wanted :]:
            yield from self._delete(hosts, "shrank")
        used = {hosts[0].labels.get(_REPLICA_INDEX) for hosts in whole}
        indexes = (index for index in itertools.count() if str(index) not in used)
        # KubeRay's names end in random letters, so that no name comes back.
        stem = f"{self.owner.name}-{group.group_name}-worker"
        names = (f"{stem}-{number}" for number in itertools.count())
        free = (name for name in names if name not in replicas and name not in lost)
        for _, name, index in zip(range(group.wanted - len(whole)), free, indexes, strict=False):
            for host in range(group.num_of_hosts):
                labels: Body = {_REPLICA_INDEX: index}
                if many := group.num_of_hosts > 1:
                    labels |= {_REPLICA: name, "ray.io/replica-host-index": host}
                body = self._pod(group.template, "worker", group.group_name, labels)
                yield from self._create("Pod", f"{name}-{host}" if many else name, body)

    def _pod(self, template: Template, node_type: str, group: str, labels: Body) -> Body:
        own = {
            "ray.io/cluster": self.owner.name,
            "ray.io/is-ray-node": "yes",
            "ray.io/identifier": f"{self.owner.name}-{node_type}",
        }
        return template.body(own | {_NODE_TYPE: node_type, _GROUP: group} | labels)


def _replica_of(pod: Object) -> str:
    return pod.labels.get(_REPLICA, pod.name)


class _JobFields(Wire, frozen=True):
    ray_cluster_spec: dict[str, Any] | None = None  # None if it runs on a cluster that exists.
    submitter_pod_template: Template | None = None
    submission_mode: str = "K8sJobMode"
    shutdown_after_job_finishes: bool = False
    suspend: bool = False


class RayJob(Operator[_JobFields]):
    fields = _JobFields

    @property
    def size(self) -> int:
        if self.spec.ray_cluster_spec is None:
            return 0
        submits = self.spec.submission_mode == "K8sJobMode"
        return msgspec.convert(self.spec.ray_cluster_spec, _ClusterFields).size + submits

    def sync(self) -> Writes:
        clusters, submitters = self._children("RayCluster"), self._children("Job")
        origin = {
            "ray.io/originated-from-cr-name": self.owner.name,
            "ray.io/originated-from-crd": "RayJob",
        }
        if self.owner.status.get("jobDeploymentStatus") in ("Complete", "Failed"):
            if self.spec.shutdown_after_job_finishes:
                yield from self._delete(clusters, "has ended")
        elif submitters and submitters[0].finished:
            yield from self._report("Complete" if submitters[0].succeeded else "Failed")
        elif self.spec.suspend:
            yield from self._delete([*clusters, *submitters], "is suspended")
            yield from self._report("Suspended")
        elif self.spec.ray_cluster_spec and not clusters:
            # All of the RayJob's own keys are copied, Muster's among them.
            metadata = {"labels": self.owner.labels | origin, "annotations": self.owner.annotations}
            body = {"metadata": metadata, "spec": self.spec.ray_cluster_spec}
            yield from self._create("RayCluster", self.owner.name, body)
            yield from self._report("Initializing")
        elif any(each.status.get("state") == "ready" and not each.terminating for each in clusters):
            if self.spec.submission_mode == "K8sJobMode":
                template = self.spec.submitter_pod_template or Template(
                    {"containers": [_SUBMITTER]}
                )
                pod = template.body() | {"spec": {"restartPolicy": "Never"} | template.spec}
                body = {
                    "metadata": {"labels": origin},
                    "spec": {"template": pod, "backoffLimit": 2},
                }
                yield from self._create("Job", self.owner.name, body)
            yield from self._report("Running")

    def _report(self, status: str) -> Writes:
        return self._patch(self.owner, status={"jobDeploymentStatus": status})
