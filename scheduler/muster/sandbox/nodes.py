"""Manifests for pretend nodes. The API server accepts a Node's status on create."""

from collections.abc import Mapping, Sequence
from typing import Any

from muster.model.nodes import HOSTNAME, PRODUCT_LABEL
from muster.model.profiles import MIB_PER_GB
from muster.model.resources import GPU

MODEL = {PRODUCT_LABEL: "Pretend"}


def node_manifest(
    name: str,
    *,
    gpus: int = 8,
    sliced_gb: int | None = None,
    cpu: str = "64",
    memory: str = "512Gi",
    pods: int = 110,
    resources: Mapping[str, str] | None = None,
    labels: Mapping[str, str] | None = None,
    taints: Sequence[Mapping[str, str]] = (),
    unschedulable: bool = False,
) -> dict[str, Any]:
    """A Ready node. `resources` adds extended resources beside its GPUs.

    With `sliced_gb`, the memory of each card, the node gets the labels of a sliced node.
    """
    capacity = {"cpu": cpu, "memory": memory, "pods": str(pods), **(resources or {})}
    if gpus:
        capacity[GPU] = str(gpus)
    standard_labels = {HOSTNAME: name, "kubernetes.io/os": "linux"}
    if sliced_gb is not None:
        standard_labels |= {
            "muster.dev/gpu-slicing": "mps",
            "nvidia.com/gpu.count": str(gpus),
            "nvidia.com/gpu.memory": str(sliced_gb * MIB_PER_GB),
            **MODEL,
        }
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
