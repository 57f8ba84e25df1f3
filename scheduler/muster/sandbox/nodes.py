"""Manifests for pretend nodes. The API server accepts a Node's status on create."""

from collections.abc import Mapping, Sequence
from typing import Any


def node_manifest(
    name: str,
    *,
    gpus: int = 8,
    cpu: str = "64",
    memory: str = "512Gi",
    pods: int = 110,
    resources: Mapping[str, str] | None = None,
    labels: Mapping[str, str] | None = None,
    taints: Sequence[Mapping[str, str]] = (),
    unschedulable: bool = False,
) -> dict[str, Any]:
    """A Ready node. `resources` adds extended resources beside its GPUs."""
    capacity = {"cpu": cpu, "memory": memory, "pods": str(pods), **(resources or {})}
    if gpus:
        capacity["nvidia.com/gpu"] = str(gpus)
    standard_labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {**standard_labels, **(labels or {})}},
        "spec": {"taints": list(taints), "unschedulable": unschedulable},
        "status": {
            "capacity": capacity,
            "allocatable": dict(capacity),
            "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
        },
    }
