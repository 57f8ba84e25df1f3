"""Reads and writes any kind of object as plain dicts.

A kind is a built-in's name, such as "Pod", or comes with its API, as in "example.com/v1/Widget".
"""

from functools import partial

import anyio
import msgspec

from muster.kube.client import MERGE_PATCH, ApiError
from muster.kube.discovery import api_path
from tests.support.waiting import eventually_passes

_BUILT_IN = {
    "apiextensions.k8s.io/v1": ["CustomResourceDefinition"],
    "apps/v1": ["DaemonSet", "Deployment"],
    "batch/v1": ["Job"],
    "coordination.k8s.io/v1": ["Lease"],
    "flowcontrol.apiserver.k8s.io/v1": ["FlowSchema"],
    "policy/v1": ["PodDisruptionBudget"],
    "rbac.authorization.k8s.io/v1": ["ClusterRole", "ClusterRoleBinding", "Role", "RoleBinding"],
    "scheduling.k8s.io/v1": ["PriorityClass"],
    "storage.k8s.io/v1": ["CSINode", "StorageClass"],
}
_API_OF = {kind: api for api, kinds in _BUILT_IN.items() for kind in kinds}

# Every API server serves these alike, so one test's discovery spares the others theirs.
_ALWAYS_SERVED = {"v1", "resource.k8s.io/v1", *_BUILT_IN}
_built_in_resources = {}

ALL_NAMESPACES = "*"


class Api:
    """Calls that name no namespace go to `namespace`."""

    def __init__(self, client, namespace):
        self.client = client
        self.namespace = namespace
        self._resources = dict(_built_in_resources)

    async def call(self, method, path, body=None, **options):
        return msgspec.json.decode(await self.client.request(method, path, body, **options))

    async def path(self, kind, name=None, namespace=None):
        """The URL path of an object, or with no name, of its collection."""
        api, _, kind = kind.rpartition("/")
        api = api or _API_OF.get(kind, "v1")
        if (api, kind) not in self._resources:
            # A definition takes a moment to be served.
            await eventually_passes(lambda: self._discover(api, kind), within_seconds=20)
        resource = self._resources[api, kind]
        parts = [api_path(api)]
        if resource["namespaced"] and namespace != ALL_NAMESPACES:
            parts += ["namespaces", namespace or self.namespace]
        return "/".join([*parts, resource["name"], *([name] if name else [])])

    async def create(self, manifest):
        kind = f"{manifest['apiVersion']}/{manifest['kind']}"
        path = await self.path(kind, namespace=manifest["metadata"].get("namespace"))
        return await self.call("POST", path, manifest)

    async def create_all(self, manifests):
        """One after another, so that their order is the order of arrival."""
        return [await self.create(manifest) for manifest in manifests]

    async def get(self, kind, name, *, namespace=None):
        """The object, or None."""
        return await self._unless_missing("GET", await self.path(kind, name, namespace))

    async def list(self, kind, *, namespace=None, **params):
        """`params` may be `labelSelector` or `fieldSelector`."""
        path = await self.path(kind, namespace=namespace)
        return (await self.call("GET", path, params=params))["items"]

    async def patch(
        self, kind, name, patch, *, namespace=None, subresource=None, content_type=MERGE_PATCH
    ):
        path = await self.path(kind, f"{name}/{subresource}" if subresource else name, namespace)
        return await self.call("PATCH", path, patch, content_type=content_type)

    async def delete(self, kind, name, *, namespace=None):
        """A bound pod stays Terminating until a kubelet, or `force_delete`, finishes the job."""
        path = await self.path(kind, name, namespace)
        await self.call("DELETE", path, {"propagationPolicy": "Background"})

    async def force_delete(self, kind, name, *, namespace=None):
        """Remove an object at once, finalizers and all, if it exists."""
        path = await self.path(kind, name, namespace)
        at_once = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
        left = await self._unless_missing("DELETE", path, at_once)
        if left and left["metadata"].get("finalizers"):
            patch = {"metadata": {"finalizers": None}}
            await self._unless_missing("PATCH", path, patch, content_type=MERGE_PATCH)

    async def force_delete_all(self, kind, **params):
        async with anyio.create_task_group() as tasks:
            for each in await self.list(kind, namespace=ALL_NAMESPACES, **params):
                name, namespace = each["metadata"]["name"], each["metadata"].get("namespace")
                tasks.start_soon(partial(self.force_delete, kind, name, namespace=namespace))

    async def set_phase(self, pod, phase, *, namespace=None):
        patch = {"status": {"phase": phase}}
        return await self.patch("Pod", pod, patch, namespace=namespace, subresource="status")

    async def _discover(self, api, kind):
        answer = await self._unless_missing("GET", api_path(api)) or {"resources": []}
        for resource in answer["resources"]:
            if "/" not in resource["name"]:
                self._resources[api, resource["kind"]] = resource
                if api in _ALWAYS_SERVED:
                    _built_in_resources[api, resource["kind"]] = resource
        assert (api, kind) in self._resources, f"{api} does not serve {kind}"

    async def _unless_missing(self, method, path, body=None, **options):
        try:
            return await self.call(method, path, body, **options)
        except ApiError as error:
            if error.status != 404:
                raise
            return None
