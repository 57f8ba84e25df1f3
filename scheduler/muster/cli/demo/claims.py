"""A gang gets its GPUs through ResourceClaims, and a pod is told which selector rules all out."""

from muster.cli.demo.scenario import (
    Body,
    DemoCluster,
    Scenario,
    has_started,
    is_unschedulable,
    pod_manifest,
    print_pods,
    say,
)
from muster.cli.get.gpu_report import GpuReport
from muster.cli.get.gpus import list_gpus
from muster.sandbox.devices import DRIVER, claiming, gpu_class, gpu_slice, gpu_template
from muster.sandbox.nodes import node_manifest

_NODE = "dra-1"
_LARGE = f"device.capacity['{DRIVER}'].memory.isGreaterThan(quantity('100Gi'))"


def _pod(name: str, template: str, settings: dict[str, str]) -> Body:
    return claiming(pod_manifest(name, {}, settings), template)


_PODS = [
    *(_pod(f"fit-{at}", "any-gpu", {"pod-group": "fit", "min-member": "2"}) for at in range(2)),
    _pod("picky", "large-gpu", {}),
]


async def _show(cluster: DemoCluster) -> None:
    pods = await cluster.wait_for_pods(
        lambda pod: is_unschedulable(pod) if pod.name == "picky" else has_started(pod)
    )
    print_pods([pod for pod in pods if pod.shape.device_claims])
    say("Muster wrote both of the gang's claims before it bound a pod. This is `muster get gpus`:")
    report = await list_gpus(cluster.reader, namespace=None)
    GpuReport([node for node in report.nodes if node.name == _NODE]).print_tables()


SCENARIO = Scenario(
    "A DRA driver publishes a node's three 80 gb cards in a ResourceSlice. Each member of a gang "
    "claims one from a template. A third pod claims a card of over 100 gb.",
    [
        node_manifest(_NODE, gpus=0),
        gpu_class(),
        gpu_slice(_NODE, 3),
        gpu_template("any-gpu"),
        gpu_template("large-gpu", selector=_LARGE),
        *_PODS,
    ],
    _show,
)
