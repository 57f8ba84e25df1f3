"""One test's use of a control plane: its objects, its tools and the processes it starts."""

import asyncio
import os
import secrets
from contextlib import asynccontextmanager

import anyio
import yaml

from muster.kube.client import Client
from muster.kube.credentials import load_credentials
from muster.sandbox.binaries import find_binary
from muster.sandbox.control_plane import go_environment
from muster.sandbox.kubelet import run_kubelet
from tests.support.api import Api
from tests.support.service import Service

# What a scheduler may read, with a selector that spares the API server's own objects.
_SWEPT = {
    "Job": "",
    "ResourceQuota": "",
    "Pod": "",
    "Node": "",
    "Event": "",
    "ConfigMap": "metadata.name=muster-status",
    "Lease": "metadata.namespace!=kube-system",
    "PersistentVolumeClaim": "",
    "PersistentVolume": "",
    "StorageClass": "",
    "CSINode": "",
    "resource.k8s.io/v1/DeviceClass": "",
    "resource.k8s.io/v1/ResourceClaim": "",
    "resource.k8s.io/v1/ResourceClaimTemplate": "",
    "resource.k8s.io/v1/ResourceSlice": "",
    "PodDisruptionBudget": "",
    "PriorityClass": "metadata.name!=system-cluster-critical,metadata.name!=system-node-critical",
}


class Cluster(Api):
    def __init__(self, plane, kubeconfig, credentials, client):
        super().__init__(client, credentials.namespace)
        self.plane = plane
        self.kubeconfig = kubeconfig
        self.credentials = credentials
        self.programs = []
        self._tasks = []

    def background(self, coroutine):
        """Run until the test ends or the returned task is cancelled. A crash fails the test."""
        # An anyio task group cannot span a fixture's set-up and tear-down, which are two tasks.
        self._tasks.append(asyncio.create_task(coroutine))
        return self._tasks[-1]

    async def stop_background(self):
        """Returns how each task has ended."""
        for task in self._tasks:
            task.cancel()
        return await asyncio.gather(*self._tasks, return_exceptions=True)

    def start_kubelet(self):
        return self.background(run_kubelet(self.credentials))

    def start_controllers(self, names=("job", "garbagecollector")):
        """Run these controllers of the real kube-controller-manager until the test ends."""
        self.programs.append(self.plane.start_controllers(names))

    async def start_muster(self, *args, kubeconfig=None, config=None, env=None, wait=True):
        """`config` is a dict for --config. Unless `wait` is false, return once it is ready."""
        if config is not None:
            path = self.plane.workspace.directory / f"{secrets.token_hex(4)}.yaml"
            path.write_text(yaml.safe_dump(config))
            args = ("--config", path, *args)
        service = Service(self.plane.workspace, kubeconfig or self.kubeconfig, *args, env=env)
        self.programs.append(service.program)
        if wait:
            await service.ready()
        return service

    async def service_account_token(self, name, *, namespace=None):
        path = await self.path("ServiceAccount", f"{name}/token", namespace)
        return (await self.call("POST", path, {"spec": {}}))["status"]["token"]

    async def service_account_kubeconfig(self, name, *, namespace=None):
        """A kubeconfig with the rights, and the namespace, of an existing service account."""
        namespace = namespace or self.namespace
        token = await self.service_account_token(name, namespace=namespace)
        return self.plane.write_kubeconfig(f"{namespace}.{name}", token=token, namespace=namespace)

    async def kubectl(self, *args, stdin=None, check=True):
        return await self._run("kubectl", args, stdin, check)

    async def helm(self, *args, stdin=None, check=True):
        return await self._run("helm", args, stdin, check)

    async def _run(self, name, args, stdin, check):
        """A `CompletedProcess` with text output. The tool's caches stay out of the real home."""
        binary = await anyio.to_thread.run_sync(find_binary, name)
        home = self.plane.workspace.directory / self.namespace
        env = {"PATH": os.environ["PATH"], "HOME": str(home), "KUBECONFIG": str(self.kubeconfig)}
        with anyio.fail_after(120):
            result = await anyio.run_process(
                [binary, *args],
                input=stdin and stdin.encode(),
                env=env | go_environment(),
                check=False,
            )
        result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
        assert not check or result.returncode == 0, f"{name} failed: {result.stderr}"
        return result

    async def close(self):
        """Stop what the test started and delete what it made. Definitions and RBAC stay."""
        for program in self.programs:
            program.kill()
            print(f"--- log of {program.name} (pid {program.process.pid}) ---\n{program.log}")
        outcomes = await self.stop_background()
        await self._sweep()
        if crashes := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
            raise ExceptionGroup("a background task crashed", crashes)

    async def _sweep(self):
        for kind, selector in _SWEPT.items():
            await self.force_delete_all(kind, fieldSelector=selector)
        for definition in await self.list("CustomResourceDefinition"):
            if "deletionTimestamp" not in definition["metadata"]:
                spec = definition["spec"]
                version = next(each["name"] for each in spec["versions"] if each["served"])
                await self.force_delete_all(f"{spec['group']}/{version}/{spec['names']['kind']}")


@asynccontextmanager
async def open_cluster(plane):
    namespace = f"test-{secrets.token_hex(4)}"
    kubeconfig = plane.write_kubeconfig(namespace, namespace=namespace)
    credentials = await load_credentials(kubeconfig)
    async with Client(credentials, connections=16) as client:
        cluster = Cluster(plane, kubeconfig, credentials, client)
        await cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
        try:
            yield cluster
        finally:
            await cluster.close()
