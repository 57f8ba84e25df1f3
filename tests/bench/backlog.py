"""The work that each contender is given: empty 8-GPU nodes and pending one-GPU pods."""

from collections import Counter

import anyio
import msgspec
import yaml

from muster.kube.client import ApiError
from muster.sandbox.nodes import node_manifest
from tests.support.command import ROOT
from tests.support.manifests import APIS, member_of, pod_group

GPUS_PER_NODE = 8
PODS_PATH = "/api/v1/namespaces/default/pods"
CREATORS = 32

_POD_GROUPS_PATH = f"/apis/{APIS['godel']}/namespaces/default/podgroups"
_EVENTS_PATH = "/api/v1/namespaces/default/events"


class Backlog(msgspec.Struct, frozen=True):
    nodes: int
    pods: int
    gang_size: int
    pod_groups: bool = False  # Whether each gang has one of Gödel's, in place of `min-member`.

    @property
    def node_names(self):
        return (f"gpu-{index:05}" for index in range(self.nodes))

    def gang_name(self, pod_index):
        return f"gang-{pod_index // self.gang_size:05}"

    async def create(self, plane, client, scheduler_name):
        await self.create_nodes(plane, client)
        if self.pod_groups:
            await self._create_pod_groups(client)
        await self.create_pods(plane, client, scheduler_name)

    async def create_nodes(self, plane, client):
        nodes = (node_manifest(name, gpus=GPUS_PER_NODE) for name in self.node_names)
        await create_all(client, "/api/v1/nodes", nodes)

    async def create_pods(self, plane, client, scheduler_name):
        await create_all(client, PODS_PATH, self.pod_manifests(scheduler_name))

    async def update_statuses(self, client):
        """Returns how many updates of bound pods it made."""
        return 0

    async def mistake(self, client, nodes):
        """What a contender did wrong in binding each pod to its node, if anything."""
        if max(Counter(nodes.values()).values()) > GPUS_PER_NODE:
            return "overfilled a node"
        return await self._missing_status(client) if self.pod_groups else None

    def pod_manifests(self, scheduler_name):
        return (self._pod(index, scheduler_name) for index in range(self.pods))

    def _members(self, pod_index):
        return min(self.gang_size, self.pods - pod_index // self.gang_size * self.gang_size)

    def _pod(self, index, scheduler_name):
        gang, metadata = self.gang_name(index), {"name": pod_name(index)}
        if self.pod_groups:
            metadata |= member_of("godel", gang)
        elif self.gang_size > 1:
            size = str(self._members(index))
            metadata["annotations"] = {"muster.dev/pod-group": gang, "muster.dev/min-member": size}
        resources = {"requests": {"cpu": "1", "memory": "4Gi"}, "limits": {"nvidia.com/gpu": "1"}}
        return {
            "metadata": metadata,
            "spec": {
                "schedulerName": scheduler_name,
                "containers": [{"name": "main", "image": "trainer", "resources": resources}],
            },
        }

    async def _create_pod_groups(self, client):
        text = (ROOT / "charts/muster/podgroups/godel.yaml").read_text(encoding="utf-8")
        await define(client, yaml.safe_load(text), _POD_GROUPS_PATH)
        firsts = range(0, self.pods, self.gang_size)
        groups = (pod_group("godel", self.gang_name(at), self._members(at)) for at in firsts)
        await create_all(client, _POD_GROUPS_PATH, groups)

    async def _missing_status(self, client):
        groups = await listed(client, _POD_GROUPS_PATH)
        if late := sum(each.get("status", {}).get("phase") != "Scheduled" for each in groups):
            return f"left {late} PodGroups without the phase Scheduled"
        events = await listed(client, _EVENTS_PATH, fieldSelector="reason=Scheduled")
        if lost := self.pods - len({each["involvedObject"]["name"] for each in events}):
            return f"left {lost} pods without the Event Scheduled"
        return None


def pod_name(index):
    return f"pod-{index:06}"


async def post(client, path, manifest):
    return msgspec.json.decode(await client.request("POST", path, manifest))


async def listed(client, path, **params):
    return msgspec.json.decode(await client.request("GET", path, params=params))["items"]


async def define(client, definition, collection):
    """Create a CustomResourceDefinition, and wait until its collection is served."""
    await post(client, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    with anyio.fail_after(60):
        while True:
            try:
                return await client.request("GET", collection)
            except ApiError:
                await anyio.sleep(0.1)


async def create_all(client, path, manifests):
    await for_all(lambda manifest: client.request("POST", path, manifest), manifests)


async def for_all(create, manifests):
    async def create_some():
        for manifest in manifests:
            await create(manifest)

    async with anyio.create_task_group() as tasks:
        for _ in range(CREATORS):
            tasks.start_soon(create_some)
