"""Kueue's labels and annotations, and what they say of the object that has them."""

from collections.abc import Iterable, Mapping

PREFIX = "kueue.x-k8s.io/"
ADMISSION_GATE = f"{PREFIX}admission"
GROUP_NAME = f"{PREFIX}pod-group-name"
TOTAL_COUNT = f"{PREFIX}pod-group-total-count"
FAST_ADMISSION = f"{PREFIX}pod-group-fast-admission"
POD_INDEX = f"{PREFIX}pod-group-pod-index"
PODSET = f"{PREFIX}podset-"  # How the topology annotations begin.

_QUEUE_NAME = f"{PREFIX}queue-name"
_WORKLOAD = f"{PREFIX}workload"
_OWNING_KEYS = frozenset({_QUEUE_NAME, _WORKLOAD, f"{PREFIX}prebuilt-workload-name"})
_POD_LABELS = frozenset({_QUEUE_NAME, f"{PREFIX}managed", f"{PREFIX}podset"})


def has_kueue_key(*tables: Iterable[str]) -> bool:
    """Whether these labels or annotations hand an object to Kueue."""
    return not all(map(_OWNING_KEYS.isdisjoint, tables))


def is_kueue_pod(labels: Mapping[str, str], annotations: Mapping[str, str]) -> bool:
    """Whether Kueue admits this pod, by itself or as part of a job."""
    return _WORKLOAD in annotations or not _POD_LABELS.isdisjoint(labels)
