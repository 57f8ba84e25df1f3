"""Two replicas of `muster run`, each behind a proxy of its own, and the API server behind those."""

import itertools
import json
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
import anyio
import yaml

from muster.sandbox.workspace import LOOPBACK, free_ports
from tests.support.proxy import relay
from tests.support.replicas import consolidating
from tests.support.service import MUSTER, Service
from tests.support.waiting import eventually

PATIENCE_SECONDS = 180  # Longer than any deadline or back-off of Muster's.


def is_bind(call):
    return call.path.endswith("/binding")


def is_eviction(call):
    return call.method == "DELETE" or b"DisruptionTarget" in call.body


def is_claim_write(call):
    return call.method != "GET" and "/resourceclaims/" in call.path


def is_pod_watch(call):
    return call.is_watch and call.path == "/api/v1/pods"


class ApiServer:
    """Muster's own, beside the plane's first, so that a restart leaves no gap in the history."""

    def __init__(self, cluster):
        self._cluster = cluster
        [self._port] = free_ports(1)
        self.url = f"https://{LOOPBACK}:{self._port}"
        self._program = cluster.plane.start_api_server(self._port)

    def restart(self):
        self._program.kill()
        self._program = self._cluster.plane.start_api_server(self._port)

    async def ready(self):
        async def serves():
            options = {"headers": {"Authorization": f"Bearer {self._cluster.plane.token}"}}
            with suppress(aiohttp.ClientError):
                async with aiohttp.request("GET", f"{self.url}/readyz", ssl=False, **options) as r:
                    return r.status == 200

        await eventually(serves, within_seconds=PATIENCE_SECONDS)


class Account:
    """A service account whose token is in a file, as a pod's is."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._serial = itertools.count()
        self._file = cluster.plane.workspace.directory / "token"
        self.kubeconfig = cluster.plane.write_kubeconfig("replica", namespace=cluster.namespace)
        config = yaml.safe_load(self.kubeconfig.read_text())
        config["users"][0]["user"] = {"tokenFile": str(self._file)}
        self.kubeconfig.write_text(yaml.safe_dump(config))

    async def create(self):
        cluster, named = self._cluster, {"metadata": {"name": "muster"}}
        await cluster.call("POST", await cluster.path("ServiceAccount"), named)
        grant = {
            "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [
                {"kind": "ServiceAccount", "name": "muster", "namespace": cluster.namespace}
            ],
        }
        await cluster.call("POST", await cluster.path("ClusterRoleBinding"), named | grant)
        await self.rotate()

    async def rotate(self):
        """Each token is bound to a Secret, so the API server itself soon refuses the old one."""
        cluster, serial = self._cluster, next(self._serial)
        secret = {"apiVersion": "v1", "kind": "Secret", "name": f"token-{serial}"}
        await cluster.call(
            "POST", await cluster.path("Secret"), {"metadata": {"name": secret["name"]}}
        )
        path = await cluster.path("ServiceAccount", "muster/token")
        issued = await cluster.call("POST", path, {"spec": {"boundObjectRef": secret}})
        draft = self._file.with_suffix(".new")
        draft.write_text(issued["status"]["token"])
        draft.replace(self._file)
        await cluster.force_delete("Secret", f"token-{serial - 1}")


class ConfigFile:
    """The one that both replicas follow."""

    def __init__(self, cluster):
        self.path = cluster.plane.workspace.directory / "config.yaml"
        self._periods = itertools.cycle(["10s", "11s"])
        self.change()

    def change(self):
        # Nothing is replaced while a run rests, and the places held for that must lapse by then.
        config = consolidating(holdTime="5s", movePeriod=next(self._periods))
        draft = self.path.with_suffix(".new")
        draft.write_text(yaml.safe_dump(config))
        draft.replace(self.path)


class Replica:
    """A place for one process after another. Its proxy logs their binds, evictions and claims."""

    def __init__(self, cluster, proxy, config, env, planted):
        self.proxy = proxy
        self.identity = None
        self.requests = []
        self._cluster = cluster
        self._env = env
        self._config = config.path
        self.planted = planted  # The bug that its next process has.
        proxy.inject(relay, when=self._note)
        self.start()

    @property
    def resident_mib(self):
        status = Path(f"/proc/{self.service.pid}/status").read_text()
        return int(status.partition("VmRSS:")[2].split()[0]) / 1024

    def start(self):
        workspace, kubeconfig = self._cluster.plane.workspace, self.proxy.kubeconfig
        muster = (
            (sys.executable, "-m", "tests.chaos.bugs", self.planted) if self.planted else (MUSTER,)
        )
        self.service = Service(
            workspace, kubeconfig, "--config", self._config, env=self._env, muster=muster
        )
        self._cluster.programs.append(self.service.program)

    async def leads(self):
        with suppress(aiohttp.ClientError):
            return (await self.service.get("/traces/any/any"))[0] == 200

    async def freeze(self):
        """Between two turns of its event loop: what a turn has begun to send is in flight."""
        while not self._sleeps():  # noqa: ASYNC110
            await anyio.sleep(0.01)
        self.service.program.process.send_signal(signal.SIGSTOP)

    def _sleeps(self):
        """All threads, since one that waits for the interpreter's lock also sleeps."""
        stats = Path(f"/proc/{self.service.pid}/task").glob("*/stat")
        with suppress(OSError):  # A thread has just ended.
            return all(each.read_text().rpartition(") ")[2][0] == "S" for each in stats)
        return False

    def resume(self):
        self.service.program.process.send_signal(signal.SIGCONT)

    def _note(self, call):
        """A rule that matches no call, and so sees them all."""
        self.proxy.calls.clear()
        if "/leases" in call.path and call.body:
            self.identity = json.loads(call.body)["spec"]["holderIdentity"] or self.identity
        elif is_bind(call) or is_eviction(call) or is_claim_write(call):
            self.requests.append((time.time(), self.identity, f"{call.method} {call.path}"))
        return False
