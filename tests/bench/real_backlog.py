"""A backlog of objects of real size, on nodes that each run two DaemonSet pods."""

import msgspec

from muster.kube.client import STRATEGIC_PATCH
from muster.sandbox.nodes import node_manifest
from tests.bench.backlog import PODS_PATH, Backlog, for_all, pod_name, post
from tests.bench.copies import replace_with_copies
from tests.bench.real_size import real_node, real_pod, running_status
from tests.support.manifests import owned_by, pod

_DAEMONS = "device-plugin", "log-shipper"
_UPDATED_PODS = 1_000
FIRST_NODE = "gpu-00000"


class RealBacklog(Backlog, frozen=True):
    async def create_nodes(self, plane, client):
        node = await post(client, "/api/v1/nodes", real_node(node_manifest(FIRST_NODE)))
        await replace_with_copies(
            plane, client, node, ({FIRST_NODE: name} for name in self.node_names)
        )
        for name in _DAEMONS:
            daemon = pod(
                f"{name}-{FIRST_NODE}",
                requests={"cpu": "100m", "memory": "128Mi"},
                metadata=owned_by("DaemonSet", name),
                scheduler="default-scheduler",
                nodeName=FIRST_NODE,
                affinity=_pinned_to(FIRST_NODE),
                tolerations=[{"operator": "Exists"}],
            )
            stored = await create_running(client, "kube-system", real_pod(daemon))
            renames = (
                {f"{name}-{FIRST_NODE}": f"{name}-{each}", FIRST_NODE: each}
                for each in self.node_names
            )
            await replace_with_copies(plane, client, stored, renames)

    async def create_pods(self, plane, client, scheduler_name):
        first = await post(client, PODS_PATH, real_pod(self._pod(0, scheduler_name)))
        await replace_with_copies(plane, client, first, map(self.renames, range(self.pods)))

    def renames(self, index):
        return {pod_name(0): pod_name(index), self.gang_name(0): self.gang_name(index)}

    async def update_statuses(self, client):
        """As kubelets do: every pod starts, and later turns ready."""
        stored = msgspec.json.decode(await client.request("GET", f"{PODS_PATH}/{pod_name(0)}"))

        async def update(name, ready):
            status = running_status(stored | {"metadata": {"name": name}}, ready=ready)
            path = f"{PODS_PATH}/{name}/status"
            await client.request("PATCH", path, {"status": status}, content_type=STRATEGIC_PATCH)

        names = [pod_name(index) for index in range(min(self.pods, _UPDATED_PODS))]
        for ready in (False, True):
            await for_all(lambda name, ready=ready: update(name, ready), iter(names))
        return 2 * len(names)


async def create_running(client, namespace, manifest):
    path = f"/api/v1/namespaces/{namespace}/pods"
    stored = await post(client, path, manifest)
    status = running_status(stored)
    status["conditions"].append({"type": "PodScheduled", "status": "True"})
    path += f"/{stored['metadata']['name']}/status"
    await client.request("PATCH", path, {"status": status}, content_type=STRATEGIC_PATCH)
    return stored


def _pinned_to(name):
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}
    required = {"nodeSelectorTerms": [term]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
