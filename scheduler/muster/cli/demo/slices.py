"""Pods of several sizes share the cards of one node."""

from muster.cli.demo.scenario import DemoCluster, Scenario, has_started, pod_manifest, say
from muster.cli.get.gpu_report import GpuReport
from muster.cli.get.gpus import list_gpus
from muster.sandbox.nodes import node_manifest

_SIZES_GB = {"chat": 60, "tune": 40, "embed": 20, "lab": 7}


async def _show(cluster: DemoCluster) -> None:
    await cluster.wait_for_pods(has_started)
    say("Each size was cut on demand. This is the node in `muster get gpus`:")
    report = await list_gpus(cluster.reader, namespace=None)
    GpuReport([node for node in report.nodes if node.sliced]).print_tables()


SCENARIO = Scenario(
    "A node with two 80 gb cards opts in to slicing. Four pods ask for 60, 40, 20 and 7 gb of GPU "
    "memory, as in `nvidia.com/gpu-7gb: 1`. With a whole card each, two of them would wait.",
    [
        node_manifest("gpu-3", gpus=2, sliced_gb=80),
        *(
            pod_manifest(name, {f"nvidia.com/gpu-{gb}gb": "1"}, {})
            for name, gb in _SIZES_GB.items()
        ),
    ],
    _show,
)
