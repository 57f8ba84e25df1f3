"""The work that each contender is given: empty 8-GPU nodes and pending one-GPU pods."""

from collections import Counter

import anyio
from msgspec import Struct

from muster.sandbox.nodes import node_manifest

GPUS_PER_NODE = 8
PODS_PATH = "/api/v1/namespaces/default/pods"
CREATORS = 32


class Backlog(Struct, frozen=True):
    nodes: int
    pods: int
    gang_size: int

    @property
    def node_names(self):
        return (f"gpu-{index:05}" for index in range(self.nodes))

    async def create(self, client, scheduler_name):
        await self.create_nodes(client)
        await create_all(client, PODS_PATH, self.pod_manifests(scheduler_name))

    async def create_nodes(self, client):
        nodes = (node_manifest(name, gpus=GPUS_PER_NODE) for name in self.node_names)
        await create_all(client, "/api/v1/nodes", nodes)

    async def mistake(self, client, nodes):
        """What a contender did wrong in binding each pod to its node, if anything."""
        overfull = max(Counter(nodes.values()).values()) > GPUS_PER_NODE
        return "overfilled a node" if overfull else None

    def pod_manifests(self, scheduler_name):
        return (self._pod(index, scheduler_name) for index in range(self.pods))

    def _pod(self, index, scheduler_name):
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


async def create_all(client, path, manifests):
    await for_all(lambda manifest: client.request("POST", path, manifest), manifests)


async def for_all(create, manifests):
    async def create_some():
        for manifest in manifests:
            await create(manifest)

    async with anyio.create_task_group() as tasks:
        for _ in range(CREATORS):
            tasks.start_soon(create_some)
