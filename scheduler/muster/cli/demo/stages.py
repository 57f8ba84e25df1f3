"""A JobSet with no annotations starts in stages, and the room of its last stage is held."""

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
from muster.model.pods import Pod
from muster.model.resources import GPU
from muster.sandbox.nodes import MODEL, node_manifest
from muster.simulator.controllers.operators.base import API_VERSIONS

_POOL = {"pool": "staged"}


def _pod(name: str) -> Body:
    pod = pod_manifest(name, {GPU: "1"}, {})
    pod["spec"]["nodeSelector"] = _POOL
    return pod


def _role(name: str, pods: int, startup_seconds: int) -> Body:
    spec = _pod(name)["spec"]
    probe = {"exec": {"command": ["true"]}, "initialDelaySeconds": startup_seconds}
    spec["containers"][0]["readinessProbe"] = probe
    job = {"parallelism": pods, "completions": pods, "template": {"spec": spec}}
    return {"name": name, "template": {"spec": job}}


_JOB_SET = {
    "apiVersion": API_VERSIONS["JobSet"],
    "kind": "JobSet",
    "metadata": {"name": "llm"},
    "spec": {
        "startupPolicy": {"startupPolicyOrder": "InOrder"},
        "replicatedJobs": [_role("workers", 2, 2), _role("launcher", 1, 0)],
    },
}
_NOTEBOOK = _pod("notebook")


async def _show(cluster: DemoCluster) -> None:
    await _wait_for(cluster, started=2, waiting=0)
    say("The workers start together. A notebook now asks for the third GPU, which Muster holds:")
    await cluster.create([_NOTEBOOK])
    print_pods(await _wait_for(cluster, started=2, waiting=1))
    say("Once the workers are ready, the launcher is created and takes its place:")
    print_pods([pod for pod in await _wait_for(cluster, started=3, waiting=1) if pod.node])


async def _wait_for(cluster: DemoCluster, *, started: int, waiting: int) -> list[Pod]:
    pods: list[Pod] = []

    async def check() -> bool:
        pods[:] = (p for p in await cluster.reader.pods() if p.name.startswith(("llm", "notebook")))
        return (
            sum(map(has_started, pods)) >= started and sum(map(is_unschedulable, pods)) >= waiting
        )

    await cluster.wait_until(check)
    return pods


SCENARIO = Scenario(
    "A JobSet with no annotations comes to a node of 3 GPUs. It has two workers, and a launcher "
    "that its operator creates only once they are ready. Each needs 1 GPU.",
    [node_manifest("gpu-5", gpus=3, labels=_POOL | MODEL), _JOB_SET],
    _show,
    later=[_NOTEBOOK],
)
