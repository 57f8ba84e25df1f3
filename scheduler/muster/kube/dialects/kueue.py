"""Kueue admits jobs, and leaves binding to a scheduler. It has groups of pods, but no PodGroup."""

from collections.abc import Iterable, Mapping

from msgspec import structs

from muster.kube.dialects.settings import invalid, podset_levels, whole_number
from muster.model.causes import Cause, Reason
from muster.model.errors import InputError
from muster.model.gangs import Dialect, GangSpec, Membership
from muster.model.kueue import (
    ADMISSION_GATE,
    FAST_ADMISSION,
    GROUP_NAME,
    PODSET,
    PREFIX,
    TOTAL_COUNT,
)
from muster.model.nodes import HOSTNAME
from muster.model.wire import Metadata

GATED = {"schedulingGates": [{"name": ADMISSION_GATE}]}  # Part of a pod's spec.

_NO_SIZE = Cause(Reason.WAITING_FOR_POD_GROUP, f"No member has {TOTAL_COUNT}.")


def membership(pod: Metadata) -> Membership | None:
    name = pod.labels.get(GROUP_NAME) or pod.annotations.get(GROUP_NAME)
    if not name or _may_come_in_turn(pod):
        return None
    try:
        count = pod.annotations.get(TOTAL_COUNT)
        size = None if count is None else whole_number(count)
        spec = GangSpec(min_member=size, size_problem=None if size else _NO_SIZE)
    except InputError as error:
        spec = GangSpec(size_problem=invalid(TOTAL_COUNT, error))
    return Membership(Dialect.KUEUE, name, spec)


def _may_come_in_turn(pod: Metadata) -> bool:
    """Kueue admits these groups before all their pods exist, and the rest may wait for the first.

    A LeaderWorkerSet's pods belong to StatefulSets, and get their gang from their owner instead.
    """
    owners = (owner.kind for owner in pod.owner_references if owner.controller)
    return pod.annotations.get(FAST_ADMISSION) == "true" or "StatefulSet" in owners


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
