"""Manifests like those of NVIDIA's DRA driver, for pretend nodes, and claims on them."""

from typing import Any
from uuid import NAMESPACE_DNS, uuid5

from muster.model.profiles import MIB_PER_GB

API_VERSION = "resource.k8s.io/v1"
DRIVER = "gpu.nvidia.com"


def gpu_class() -> dict[str, Any]:
    expression = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == 'gpu'"
    return _manifest("DeviceClass", DRIVER, {"selectors": [{"cel": {"expression": expression}}]})


def gpu_slice(node: str, gpus: int = 8, *, gb: int = 80, model: str = "Pretend") -> dict[str, Any]:
    devices = [
        {
            "name": f"gpu-{index}",
            "attributes": {
                "type": {"string": "gpu"},
                "uuid": {"string": f"GPU-{uuid5(NAMESPACE_DNS, f'{index}.{node}')}"},
                "productName": {"string": model},
                "brand": {"string": "Nvidia"},
                "architecture": {"string": "Hopper"},
                "cudaComputeCapability": {"version": "9.0.0"},
                "driverVersion": {"version": "580.82.7"},
                "cudaDriverVersion": {"version": "13.0.0"},
                "resource.kubernetes.io/pcieRoot": {"string": f"pci0000:{index // 2:02x}"},
            },
            "capacity": {"memory": {"value": f"{gb * MIB_PER_GB}Mi"}},
        }
        for index in range(gpus)
    ]
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": devices}
    return _manifest("ResourceSlice", f"{node}-{DRIVER}", spec)


def gpu_template(name: str, count: int = 1, selector: str = "") -> dict[str, Any]:
    """`selector` is a CEL expression."""
    selectors = {"selectors": [{"cel": {"expression": selector}}]} if selector else {}
    request = {"name": "gpu", "exactly": {"deviceClassName": DRIVER, "count": count, **selectors}}
    return _manifest("ResourceClaimTemplate", name, {"spec": {"devices": {"requests": [request]}}})


def claiming(pod: dict[str, Any], template: str) -> dict[str, Any]:
    """The pod, with a claim from this template in its first container."""
    first, *others = pod["spec"]["containers"]
    resources = first.get("resources", {}) | {"claims": [{"name": "gpu"}]}
    added = {
        "containers": [first | {"resources": resources}, *others],
        "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": template}],
    }
    return pod | {"spec": pod["spec"] | added}


def _manifest(kind: str, name: str, spec: dict[str, Any]) -> dict[str, Any]:
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}
