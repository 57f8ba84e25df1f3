"""The CDI spec that NVIDIA's toolkit would write on a node of the GPU Operator."""

import yaml

SHARED_NODES = ["/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidiactl"]


def write_management_spec(folder, cards, **edits):
    """Each of its device nodes is the host's /dev/null."""
    paths = [
        *(f"/dev/nvidia{n}" for n in range(cards)),
        *SHARED_NODES,
        "/dev/nvidia-caps/nvidia-cap1",
    ]
    nodes = [{"path": path, "hostPath": "/dev/null"} for path in paths]
    spec = {
        "cdiVersion": "0.5.0",
        "kind": "management.nvidia.com/gpu",
        "devices": [{"name": "all", "containerEdits": {"deviceNodes": nodes}}],
        "containerEdits": edits,
    }
    path = folder / "management.nvidia.com-gpu.yaml"
    path.write_text(yaml.safe_dump(spec))
    return path
