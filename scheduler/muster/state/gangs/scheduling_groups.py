"""Owns which of Kubernetes' own PodGroups are `basic`, and which pods name each.

A `basic` PodGroup is no gang, so its pods go by their labels, annotations and owners alone.
"""

from muster.model.gangs import GangKey, GangSpec, PodGroup
from muster.model.pods import Pod
from muster.model.scheduling_groups import under_policy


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

    def basic_groups(self) -> list[PodGroup]:
        return [PodGroup(key, "", "", 0.0, GangSpec(), basic=True) for key in self._basic]

    def put_pod(self, old: Pod | None, pod: Pod | None) -> Pod | None:
        """The pod as its PodGroup's policy makes it. A bound pod stays out of a gang for good."""
        if old and old.scheduling_group and old.uid in self._pods.get(old.scheduling_key, ()):
            del self._pods[old.scheduling_key][old.uid]
            if not self._pods[old.scheduling_key]:
                del self._pods[old.scheduling_key]
        if pod is None or pod.scheduling_group is None:
            return pod
        basic = pod.scheduling_key in self._basic or bool(old and old.node and not _is_member(old))
        if basic == _is_member(pod):
            pod = under_policy(pod, basic=basic)
        if pod.membership or not pod.finished:  # The state keeps no others.
            self._pods.setdefault(pod.scheduling_key, {})[pod.uid] = None
        return pod


def _is_member(pod: Pod) -> bool:
    return pod.gang_key.dialect is pod.scheduling_key.dialect
