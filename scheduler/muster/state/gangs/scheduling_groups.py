"""Owns which of Kubernetes' own PodGroups are `basic`, and which pods name each.

A `basic` PodGroup is no gang, so its pods go by their labels, annotations and owners alone.
"""

from msgspec import structs

from muster.model.gangs import GangKey, PodGroup
from muster.model.pods import Pod
from muster.model.ranks import leads


class SchedulingGroups:
    def __init__(self) -> None:
        self._basic: set[GangKey] = set()
        self._pods: dict[GangKey, dict[str, None]] = {}

    def put_pod_group(self, key: GangKey, group: PodGroup | None) -> list[str]:
        """Returns the UIDs of the pods that must be read again."""
        basic = group is not None and group.basic
        if basic == (key in self._basic):
            return []
        (self._basic.add if basic else self._basic.remove)(key)
        return list(self._pods.get(key, ()))

    def put_pod(self, old: Pod | None, pod: Pod | None) -> Pod | None:
        """The pod as its PodGroup's policy makes it. A bound pod stays out of a gang for good."""
        if old and old.scheduling_group and old.uid in self._pods.get(_key(old), ()):
            del self._pods[_key(old)][old.uid]
            if not self._pods[_key(old)]:
                del self._pods[_key(old)]
        if pod is None or (stated := pod.scheduling_group) is None:
            return pod
        basic = _key(pod) in self._basic or bool(old and old.node and not _is_member(old))
        if basic == _is_member(pod):
            membership = stated.if_basic if basic else stated.gang
            settings = stated.settings_if_basic if basic else stated.gang.spec
            problem = None if pod.problem is pod.settings.problem else pod.problem
            pod = structs.replace(
                pod,
                membership=membership,
                settings=settings,
                leads=membership is not None and leads(pod.labels, pod.annotations),
                problem=problem or (None if membership else settings.problem),
            )
        if pod.membership or not pod.finished:  # The state keeps no others.
            self._pods.setdefault(_key(pod), {})[pod.uid] = None
        return pod


def _key(pod: Pod) -> GangKey:
    assert pod.scheduling_group is not None
    return GangKey(pod.namespace, pod.scheduling_group.gang.name, pod.scheduling_group.gang.dialect)


def _is_member(pod: Pod) -> bool:
    return pod.gang_key.dialect is _key(pod).dialect
