"""The work that each contender is given: empty 8-GPU nodes and pending one-GPU pods."""

from dataclasses import dataclass

import anyio

from muster.sandbox.nodes import node_manifest

GPUS_PER_NODE = 8
PODS_PATH = "/api/v1/namespaces/default/pods"
CREATORS = 32


@dataclass(frozen=True)
class Backlog:
    nodes: int
    pods: int
    gang_size: int

    async def create(self, client, scheduler_name):
        nodes = (
            node_manifest(f"gpu-{index:05}", gpus=GPUS_PER_NODE) for index in range(self.nodes)
        )
        pods = (self._pod(index, scheduler_name) for index in range(self.pods))
        await _create_all(client, "/api/v1/nodes", nodes)
        await _create_all(client, PODS_PATH, pods)

    def _pod(self, index, scheduler_name):
        """Every contender gets the gang annotations, so that all handle objects of one size."""
        gang = index // self.gang_size
        members = min(self.gang_size, self.pods - gang * self.gang_size)
        annotations = {
            "muster.dev/pod-group": f"gang-{gang:05}",
            "muster.dev/min-member": str(members),
        }
        resources = {"requests": {"cpu": "1", "memory": "4Gi"}, "limits": {"nvidia.com/gpu": "1"}}
        return {
            "metadata": {
                "name": f"pod-{index:06}",
                "annotations": annotations if self.gang_size > 1 else {},
            },
            "spec": {
                "schedulerName": scheduler_name,
                "containers": [{"name": "main", "image": "trainer", "resources": resources}],
            },
        }


async def _create_all(client, path, manifests):
    async def create_some():
        for manifest in manifests:
            await client.request("POST", path, manifest)

    async with anyio.create_task_group() as tasks:
        for _ in range(CREATORS):
            tasks.start_soon(create_some)
