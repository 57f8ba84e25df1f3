"""What job operators' labels say of a member: its rank, and whether the others depend on it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from muster.model import kueue
from muster.model.pods import Pod

COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
_POD_INDEX = "apps.kubernetes.io/pod-index"
_WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"
_REPLICA_INDEX = "training.kubeflow.org/replica-index"
_REPLICA_TYPE = "training.kubeflow.org/replica-type"
VOLCANO_TASK = "volcano.sh/task-spec"
_OWNER = "owner"

_LEADING = {
    "spark-role": ("driver",),
    "ray.io/node-type": ("head",),
    "training.kubeflow.org/job-role": ("master", "launcher"),
    _REPLICA_TYPE: ("master", "chief", "launcher", "scheduler"),
    VOLCANO_TASK: ("master", "chief", "launcher", "driver", "head"),
    COMPLETION_INDEX: ("0",),
    _POD_INDEX: ("0",),
    _WORKER_INDEX: ("0",),
    _REPLICA_INDEX: ("0",),
}
# The keys that hold a rank, the first that a pod has deciding, and within what each is counted.
_RANKS = {
    kueue.POD_INDEX: "",
    _WORKER_INDEX: "",
    "ray.io/replica-host-index": "ray.io/worker-group-replica-name",
    _REPLICA_INDEX: _REPLICA_TYPE,
    "volcano.sh/task-index": VOLCANO_TASK,
    COMPLETION_INDEX: _OWNER,
    _POD_INDEX: _OWNER,
}
_NUMBER = re.compile(r"[0-9]{1,9}")
_NUMBERED_NAME = re.compile(r"(.*?)[-.]?([0-9]{1,9})")


class Rank(NamedTuple):
    series: str  # Two Jobs or roles of one gang each count from zero.
    number: int


def leads(labels: Mapping[str, str], annotations: Mapping[str, str]) -> bool:
    return any(
        table[key].lower() in _LEADING[key]
        for table in (labels, annotations)
        for key in table.keys() & _LEADING.keys()
    )


def rank_of(pod: Pod) -> Rank | None:
    """From its owner, else from its labels, else from the number that ends a bare pod's name."""
    if pod.membership and pod.membership.rank is not None:
        return Rank("", pod.membership.rank)
    for key, within in _RANKS.items():
        if _NUMBER.fullmatch(text := _value(pod, key)):
            owner = pod.owners[0].name if pod.owners else ""
            return Rank(owner if within is _OWNER else _value(pod, within), int(text))
    generated = pod.owners and pod.owners[0].kind in ("Job", "ReplicaSet", "RayCluster")
    match = None if generated else _NUMBERED_NAME.fullmatch(pod.name)
    return Rank(match[1], int(match[2])) if match else None


def _value(pod: Pod, key: str) -> str:
    return pod.labels.get(key) or pod.annotations.get(key, "")
