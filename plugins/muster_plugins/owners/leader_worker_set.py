"""LeaderWorkerSet: one gang for each group.

A group keeps its size during an update, so sizes come from its pods and not from the object.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Literal

import msgspec

from muster.framework import GangSpec, Layout, Member, OwnedGang, OwnerKind, Pod, Role, SubGroup
from muster.model import limits
from muster.model.catalog import Job
from muster.model.errors import InputError
from muster.model.wire import Wire
from muster_plugins.owners.wire import (
    NO_TEMPLATE,
    Count,
    Object,
    block_size,
    labels_of,
    number,
    value,
)

_PREFIX = "leaderworkerset.sigs.k8s.io/"
_NAME, _GROUP, _INDEX = f"{_PREFIX}name", f"{_PREFIX}group-index", f"{_PREFIX}worker-index"
_SIZE, _SUBGROUP_SIZE = f"{_PREFIX}size", f"{_PREFIX}subgroup-size"
_REVISION, _SUBGROUP_POLICY = f"{_PREFIX}template-revision-hash", f"{_PREFIX}subgroup-policy-type"
_EXCLUSIVE = f"{_PREFIX}exclusive-topology"
_SUBGROUP_EXCLUSIVE = f"{_PREFIX}subgroup-exclusive-topology"
_LEADER, _WORKER = "leader", "worker"


class _SubGroupPolicy(Wire, frozen=True):
    sub_group_policy_type: str = ""


class _Metadata(Wire, frozen=True):
    annotations: dict[str, str] | None = None


class _PodTemplate(Wire, frozen=True):
    metadata: _Metadata | None = None


class _GroupTemplate(Wire, frozen=True):
    worker_template: msgspec.Raw
    leader_template: msgspec.Raw = NO_TEMPLATE
    size: Count = 1
    restart_policy: str = "RecreateGroupOnPodRestart"
    sub_group_policy: _SubGroupPolicy | None = None


class _Spec(Wire, frozen=True):
    leader_worker_template: _GroupTemplate
    startup_policy: Literal["LeaderCreated", "LeaderReady"] = "LeaderCreated"


class _LeaderWorkerSet(Layout, frozen=True):
    size: int
    recreates_group: bool
    keys: Mapping[str, str]  # What its pods would say of topology and sub-groups.
    block_size: int  # As the workers' template states it, or zero.

    def member(self, pod: Pod) -> Member | None:
        group, index = number(pod, _GROUP), number(pod, _INDEX)
        if group is None or index is None:
            raise InputError(f"its pod {pod.name} lacks {_GROUP} or {_INDEX}")
        return Member(
            _WORKER if index else _LEADER,
            self._rank(pod, index),
            self._subgroup(pod, index),
            gang=str(group),
            run=f"{value(pod, _REVISION)}-{self._size(pod)}",
            leader=value(pod, f"{_PREFIX}leader-name") or f"{value(pod, _NAME)}-{group}"
            if index
            else pod.name,
        )

    def gang(self, pod: Pod, roles: Mapping[str, Role], jobs: Collection[Job]) -> OwnedGang:
        limits.GANG_SIZE.check(size := self._size(pod))
        workers = range(1, size if _WORKER in roles else 1)
        paths = [self._subgroup(pod, at) for at in (*[0] * (_LEADER in roles), *workers)]
        sizes = Counter(path[0] for path in paths if path)
        within, exclusive = self._key(pod, _SUBGROUP_EXCLUSIVE), self._key(pod, _EXCLUSIVE)
        levels = (within,) if within else ()
        groups = tuple(SubGroup(name, n, required_topology=levels) for name, n in sizes.items())
        spec = GangSpec(
            min_member=len(paths),
            required_topology=(exclusive,) if exclusive else None,
            subgroups=SubGroup(groups=groups) if groups else None,
            evicted_whole=self.recreates_group or None,
        )
        later = workers if workers and (roles[_WORKER].later or exclusive) else ()
        return OwnedGang(spec, (self._later(pod, at, within) for at in later))

    def _later(self, pod: Pod, index: int, within: str) -> Member:
        """The leader itself keeps others out of the domain of its own sub-group."""
        path = self._subgroup(pod, index)
        alone = within and path != self._subgroup(pod, 0)
        exclusive = (f"{_PREFIX}subgroup-key", within) if alone else None
        labels = labels_of(pod, _NAME, _GROUP, f"{_PREFIX}group-key", _REVISION)
        return Member(_WORKER, self._rank(pod, index), path, exclusive=exclusive, labels=labels)

    def _rank(self, pod: Pod, index: int) -> int:
        """Workers that fill their blocks without the leader count from zero."""
        alone = self.block_size > 1 and (self._size(pod) - 1) % self.block_size == 0
        return index - 1 if index and alone else index

    def _size(self, pod: Pod) -> int:
        return number(pod, _SIZE) or self.size

    def _key(self, pod: Pod, key: str) -> str:
        return value(pod, key) or self.keys.get(key, "")

    def _subgroup(self, pod: Pod, index: int) -> tuple[str, ...]:
        """Where the workers alone fill the sub-groups, the leader is an extra in the first."""
        if not (each := number(pod, _SUBGROUP_SIZE)):
            return ()
        size = self._size(pod)
        if (size - 1) % each == 0:
            if not index and self._key(pod, _SUBGROUP_POLICY) == "LeaderExcluded":
                return ()
            return (str(max(index - 1, 0) // each),)
        if size % each:
            raise InputError(f"its subGroupSize {each} divides neither {size} nor {size - 1} pods")
        return (str(index // each),)


def _read(raw: bytes) -> Layout:
    wire = msgspec.json.decode(raw, type=Object[_Spec, Wire])
    group, annotations = wire.spec.leader_worker_template, wire.metadata.annotations
    worker, leader = bytes(group.worker_template), bytes(group.leader_template)
    workers, later = max(group.size - 1, 0), wire.spec.startup_policy == "LeaderReady"
    keys = {key: annotations.get(key, "") for key in (_EXCLUSIVE, _SUBGROUP_EXCLUSIVE)}
    keys[_SUBGROUP_POLICY] = (group.sub_group_policy or _SubGroupPolicy()).sub_group_policy_type
    metadata = msgspec.json.decode(worker, type=_PodTemplate).metadata or _Metadata()
    return _LeaderWorkerSet(
        workers + 1,
        group.restart_policy not in ("None", "Default"),
        keys,
        block_size(metadata.annotations or {}),
        roles=(
            Role(_LEADER, worker if leader in (b"{}", b"null") else leader, 1, 1),
            Role(_WORKER, worker, workers, workers, later),
        ),
    )


KINDS = (
    OwnerKind(
        "leaderworkerset.x-k8s.io/v1",
        "LeaderWorkerSet",
        "leaderworkersets",
        _read,
        through="StatefulSet",
        label=_NAME,
    ),
)
