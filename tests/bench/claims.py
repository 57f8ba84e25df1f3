"""A backlog whose pods each claim one GPU, as it is once the claim controller has done its part."""

import json

from muster.kube.client import MERGE_PATCH
from muster.sandbox.devices import API_VERSION, claiming, gpu_class, gpu_slice, gpu_template
from muster.sandbox.nodes import node_manifest
from tests.bench.backlog import GPUS_PER_NODE, PODS_PATH, Backlog, create_all, for_all

_API = f"/apis/{API_VERSION}"
_CLAIMS_PATH = f"{_API}/namespaces/default/resourceclaims"
_TEMPLATE = gpu_template("one-gpu")


class Claims(Backlog, frozen=True):
    async def create_pods(self, plane, client, scheduler_name):
        await client.request("POST", f"{_API}/deviceclasses", gpu_class())
        await client.request("POST", f"{_API}/namespaces/default/resourceclaimtemplates", _TEMPLATE)
        await for_all(lambda pod: _create(client, pod), self.pod_manifests(scheduler_name))

    async def create_nodes(self, plane, client):
        nodes = (node_manifest(name, gpus=0) for name in self.node_names)
        await create_all(client, "/api/v1/nodes", nodes)
        model = "NVIDIA H100 80GB HBM3"
        slices = (gpu_slice(name, GPUS_PER_NODE, model=model) for name in self.node_names)
        await create_all(client, f"{_API}/resourceslices", slices)

    async def mistake(self, client, nodes):
        owners = {}
        for claim in json.loads(await client.request("GET", _CLAIMS_PATH))["items"]:
            pod, status = claim["metadata"]["ownerReferences"][0], claim["status"]
            results = status.get("allocation", {}).get("devices", {}).get("results", ())
            if [each["pool"] for each in results] != [nodes[pod["name"]]]:
                return f"bound {pod['name']} without one device of its node"
            if [each["uid"] for each in status.get("reservedFor", ())] != [pod["uid"]]:
                return f"did not reserve the claim of {pod['name']} for it"
            device = f"{results[0]['pool']}/{results[0]['device']}"
            if owners.setdefault(device, pod["name"]) != pod["name"]:
                return f"gave {device} to both {owners[device]} and {pod['name']}"
        return None

    def _pod(self, index, scheduler_name):
        pod = super()._pod(index, scheduler_name)
        del pod["spec"]["containers"][0]["resources"]["limits"]
        return claiming(pod, _TEMPLATE["metadata"]["name"])


async def _create(client, manifest):
    pod = json.loads(await client.request("POST", PODS_PATH, manifest))["metadata"]
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod["name"], "uid": pod["uid"]}
    metadata = {
        "generateName": f"{pod['name']}-gpu-",
        "annotations": {"resource.kubernetes.io/pod-claim-name": "gpu"},
        "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
    }
    claim = {"metadata": metadata, "spec": _TEMPLATE["spec"]["spec"]}
    name = json.loads(await client.request("POST", _CLAIMS_PATH, claim))["metadata"]["name"]
    patch = {"status": {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": name}]}}
    path = f"{PODS_PATH}/{pod['name']}/status"
    await client.request("PATCH", path, patch, content_type=MERGE_PATCH)
