"""Plays the LeaderWorkerSet operator: a StatefulSet of leaders, each of which owns its workers'."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from muster.model.wire import Wire
from muster.simulator.controllers.base import Count
from muster.simulator.controllers.operators.base import (
    Operator,
    Template,
    Writes,
    digest,
    exclusive,
)
from muster.simulator.controllers.operators.objects import Body, Object, Objects, merged

_PREFIX = "leaderworkerset.sigs.k8s.io/"
_NAME, _SIZE, _REVISION = f"{_PREFIX}name", f"{_PREFIX}size", f"{_PREFIX}template-revision-hash"
_GROUP, _GROUP_KEY = f"{_PREFIX}group-index", f"{_PREFIX}group-key"
_WORKER, _LEADER_NAME = f"{_PREFIX}worker-index", f"{_PREFIX}leader-name"
_SUBGROUP_SIZE, _SUBGROUP_KEY = f"{_PREFIX}subgroup-size", f"{_PREFIX}subgroup-key"
_EXCLUSIVE = f"{_PREFIX}exclusive-topology"
_SUBGROUP_EXCLUSIVE = f"{_PREFIX}subgroup-exclusive-topology"


class _SubGroupPolicy(Wire, frozen=True):
    sub_group_size: Annotated[int, Meta(ge=1)]


class _Group(Wire, frozen=True):
    worker_template: Template
    leader_template: Template | None = None
    size: Annotated[int, Meta(ge=1)] = 1
    restart_policy: str = "RecreateGroupOnPodRestart"
    sub_group_policy: _SubGroupPolicy | None = None

    @property
    def is_recreated(self) -> bool:
        """`Default` is the deprecated name of `None`."""
        return self.restart_policy not in ("None", "Default")


class _Fields(Wire, frozen=True):
    leader_worker_template: _Group
    replicas: Count = 1
    startup_policy: Literal["LeaderCreated", "LeaderReady"] = "LeaderCreated"


class LeaderWorkerSet(Operator[_Fields]):
    fields = _Fields
    webhook_label = _NAME

    @property
    def size(self) -> int:
        return self.spec.replicas * self.spec.leader_worker_template.size

    def sync(self) -> Writes:
        group = self.spec.leader_worker_template
        revision = digest(msgspec.json.encode(group, order="sorted").decode())[:10]
        selector = {_NAME: self.owner.name, _WORKER: "0"}
        template = (group.leader_template or group.worker_template).body(
            selector | {_REVISION: revision}, self._annotations()
        )
        wanted = self._stateful_set(template, selector, self.spec.replicas)
        yield from self._create("StatefulSet", self.owner.name, wanted)
        for existing in self._children("StatefulSet"):
            leaders = self.objects.children(existing, "Pod")
            # An update replaces one group at a time, from the last.
            done = {
                leader.labels.get(_GROUP)
                for leader in leaders
                if leader.labels.get(_REVISION) == revision and self._is_ready(leader)
            }
            partition = max((i for i in range(self.spec.replicas) if str(i) not in done), default=0)
            if all(leader.labels.get(_REVISION) == revision for leader in leaders):
                partition = 0
            strategy = {"rollingUpdate": {"partition": partition}}
            spec = {"replicas": self.spec.replicas, "updateStrategy": strategy}
            if existing.labels.get(_REVISION) != revision:
                metadata = {"labels": {_REVISION: revision}}
                yield from self._patch(existing, metadata=metadata, spec=wanted["spec"] | spec)
            else:
                yield from self._patch(existing, spec=spec)
            for leader in leaders:
                yield from self._sync_group(leader)

    def _is_ready(self, leader: Object) -> bool:
        ready = sum(each.ready for each in (leader, *self.objects.descendants(leader)))
        return ready >= self.spec.leader_worker_template.size

    def _sync_group(self, leader: Object) -> Writes:
        group = self.spec.leader_worker_template
        if leader.terminating or leader.finished:
            return
        if made := self.objects.children(leader, "StatefulSet"):
            leaving = any(pod.terminating for pod in self.objects.children(made[0]))
            if group.is_recreated and (leaving or self.objects.lost(made[0])):
                yield from self._delete([leader], "recreated the group, which had lost a pod")
            return
        size = int(leader.annotations.get(_SIZE, group.size))
        if size == 1 or (self.spec.startup_policy == "LeaderReady" and not leader.ready):
            return
        selector = {key: leader.labels[key] for key in (_NAME, _GROUP, _GROUP_KEY)}
        template = group.worker_template.body(
            selector | {_REVISION: leader.labels[_REVISION]},
            self._annotations() | {_SIZE: size, _LEADER_NAME: leader.name},
        )
        if topology := self.owner.annotations.get(_EXCLUSIVE):
            if (domain := self.objects.domain_of(leader, topology)) is None:
                return
            template = merged(template, {"spec": {"nodeSelector": {topology: domain}}})
        workers = self._stateful_set(template, selector, size - 1, ordinals={"start": 1})
        yield from self._create("StatefulSet", leader.name, workers, leader)

    def _annotations(self) -> dict[str, object]:
        group, stated = self.spec.leader_worker_template, self.owner.annotations
        copied = {key: stated[key] for key in (_EXCLUSIVE, _SUBGROUP_EXCLUSIVE) if key in stated}
        policy = group.sub_group_policy
        blocks = {_SUBGROUP_SIZE: policy.sub_group_size} if policy else {}
        return {_SIZE: group.size, **copied, **blocks}

    def _stateful_set(
        self, template: Body, selector: dict[str, str], replicas: int, **more: Body
    ) -> Body:
        labels = {key: value for key, value in selector.items() if key != _WORKER}
        spec = {
            "serviceName": self.owner.name,
            "replicas": replicas,
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": selector},
            "template": template,
        }
        labels[_REVISION] = template["metadata"]["labels"][_REVISION]
        return {"metadata": {"labels": labels}, "spec": spec | more}

    @staticmethod
    def admit(pod: Object, objects: Objects) -> Body | None:
        ordinal = pod.name.rpartition("-")[2]
        if pod.labels.get(_WORKER) == "0":
            labels = {_GROUP: ordinal, _GROUP_KEY: digest(f"{pod.namespace}/{pod.name}")}
            rank, leader = 0, pod.name
        else:
            labels = {_WORKER: ordinal}
            rank, leader = int(ordinal), pod.annotations[_LEADER_NAME]
        if block_size := int(pod.annotations.get(_SUBGROUP_SIZE, 0)):
            # A leader that is left over joins the first block.
            extra = (int(pod.annotations[_SIZE]) - 1) % block_size == 0
            block = str(max(rank - extra, 0) // block_size)
            labels[f"{_PREFIX}subgroup-index"] = block
            labels[_SUBGROUP_KEY] = digest(f"{leader}/{block}")
        body = merged(pod.body, {"metadata": {"labels": labels}})
        if rank == 0 and (topology := pod.annotations.get(_EXCLUSIVE)):
            body = exclusive(body, topology, _GROUP_KEY)
        if block_size and (topology := pod.annotations.get(_SUBGROUP_EXCLUSIVE)):
            body = exclusive(body, topology, _SUBGROUP_KEY)
        return body
