"""Two gangs compete for the same GPUs, and start one after the other."""

import anyio

from muster.cli.demo.scenario import (
    Body,
    DemoCluster,
    Scenario,
    console,
    has_started,
    is_unschedulable,
    pod_manifest,
    print_pods,
    say,
)
from muster.cli.trace import fetch_cycles
from muster.cli.waterfall import waterfall
from muster.sandbox.nodes import MODEL, node_manifest


def _member(gang: str, index: int) -> Body:
    settings = {"pod-group": gang, "min-member": "4", "simulated-runtime": "4s"}
    return pod_manifest(f"{gang}-{index}", {"nvidia.com/gpu": "2"}, settings)


async def _show(cluster: DemoCluster) -> None:
    print_pods(await cluster.wait_for_pods(lambda pod: has_started(pod) or is_unschedulable(pod)))
    say("One gang has every GPU, and the other holds none. When the first ends:")
    print_pods(await cluster.wait_for_pods(has_started))
    say("Each cycle left a trace. This is `muster trace beta`:")
    cycles = await anyio.to_thread.run_sync(fetch_cycles, cluster.url, "default", "beta")
    console.print(waterfall(cycles))


SCENARIO = Scenario(
    "Two nodes have 4 GPUs each. The gangs alpha and beta each need 4 pods of 2 GPUs, and their "
    "pods arrive in turn. Placed one by one, each gang would get half the GPUs and wait for ever.",
    [
        *(node_manifest(f"gpu-{number}", gpus=4, labels=MODEL) for number in (1, 2)),
        *(_member(gang, index) for index in range(4) for gang in ("alpha", "beta")),
    ],
    _show,
)
