"""Kueue admits jobs, and leaves binding to a scheduler. It has groups of pods, but no PodGroup."""

from collections.abc import Iterable, Mapping

from msgspec import structs

from muster.kube.dialects.settings import PODSET, invalid, podset_levels, whole_number
from muster.model.causes import Cause, Reason
from muster.model.errors import InputError
from muster.model.gangs import Dialect, GangSpec, Membership
from muster.model.nodes import HOSTNAME
from muster.model.wire import Metadata

PREFIX = "kueue.x-k8s.io/"
GATED = {"schedulingGates": [{"name": f"{PREFIX}admission"}]}  # Part of a pod's spec.

_OWNING_KEYS = frozenset(
    f"{PREFIX}{name}" for name in ("queue-name", "workload", "prebuilt-workload-name")
)
_GROUP_NAME = f"{PREFIX}pod-group-name"
_TOTAL_COUNT = f"{PREFIX}pod-group-total-count"
_FAST_ADMISSION = f"{PREFIX}pod-group-fast-admission"
_NO_SIZE = Cause(Reason.WAITING_FOR_POD_GROUP, f"No member has {_TOTAL_COUNT}.")


def has_kueue_key(*tables: Iterable[str]) -> bool:
    """Whether these labels or annotations hand an object to Kueue."""
    return not all(map(_OWNING_KEYS.isdisjoint, tables))


def membership(pod: Metadata) -> Membership | None:
    name = pod.labels.get(_GROUP_NAME) or pod.annotations.get(_GROUP_NAME)
    if not name or _may_come_in_turn(pod):
        return None
    try:
        count = pod.annotations.get(_TOTAL_COUNT)
        size = None if count is None else whole_number(count)
        spec = GangSpec(min_member=size, size_problem=None if size else _NO_SIZE)
    except InputError as error:
        spec = GangSpec(size_problem=invalid(_TOTAL_COUNT, error))
    return Membership(Dialect.KUEUE, name, spec)


def _may_come_in_turn(pod: Metadata) -> bool:
    """Kueue admits these groups before all their pods exist, and the rest may wait for the first.

    A LeaderWorkerSet's pods belong to StatefulSets, and get their gang from their owner instead.
    """
    owners = (owner.kind for owner in pod.owner_references if owner.controller)
    return pod.annotations.get(_FAST_ADMISSION) == "true" or "StatefulSet" in owners


def unless_pinned(pod: Metadata, selector: Mapping[str, str], gates: Iterable[str]) -> Metadata:
    """A pod's metadata, less its `podset-` annotations if Kueue has applied them, or is yet to.

    Kueue pins a pod by a node selector with the hostname, or else with every level of its topology.
    """
    stated = {key: text for key, text in pod.annotations.items() if key.startswith(PODSET)}
    if not stated:
        return pod
    levels = podset_levels(stated)
    pinned = HOSTNAME in selector or (levels and selector.keys() >= levels)
    if not (pinned or any(gate.startswith(PREFIX) for gate in gates)):
        return pod
    rest = {key: text for key, text in pod.annotations.items() if key not in stated}
    return structs.replace(pod, annotations=rest)
