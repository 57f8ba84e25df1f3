"""The demo's story, told on a real control plane if there can be one, or else in the simulator."""

import shlex
import signal
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import aiohttp
import anyio
import msgspec
from rich.console import Console

from muster.cli.options import load_framework
from muster.cli.simulate import print_fates
from muster.cli.terminal import plain, print_table
from muster.cli.trace import fetch_cycles
from muster.cli.waterfall import waterfall
from muster.kube.client import Client, KubeError
from muster.kube.credentials import load_credentials
from muster.kube.wire.pods import read_pod
from muster.model.errors import InputError
from muster.model.pods import Pod
from muster.sandbox.binaries import BinariesUnavailableError, find_binary
from muster.sandbox.control_plane import ControlPlane, ControlPlaneError, control_plane
from muster.sandbox.kubelet import run_kubelet
from muster.sandbox.nodes import node_manifest
from muster.sandbox.workspace import LOOPBACK, Program, free_ports
from muster.simulator.admission import admit
from muster.simulator.manifests import Manifest
from muster.simulator.simulation import Simulation

_MUSTER = (sys.executable, "-m", "muster")
_PODS = "/api/v1/namespaces/default/pods"
_PATIENCE_SECONDS = 60
_PREMISE = (
    "Two nodes have 4 GPUs each. The gangs alpha and beta each need 4 pods of 2 GPUs, and their "
    "pods arrive in turn. Placed one by one, each gang would get half the GPUs and wait for ever."
)

_console = Console(highlight=False)


def tell(*, keep: bool) -> None:
    # SIGTERM gets the same clean-up as Ctrl-C, which a shell disables in its background jobs.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        _say("Starting etcd and kube-apiserver on loopback.")
        with control_plane() as plane:
            anyio.run(partial(_tell_live, plane, keep=keep))
    except BinariesUnavailableError as error:
        _say(f"There is no real control plane here: {error}")
        _tell_simulated()
    except (ControlPlaneError, KubeError) as error:
        raise InputError(str(error)) from error
    except KeyboardInterrupt:
        _say("Stopped. Nothing is left running.")


def _nodes() -> list[dict[str, Any]]:
    return [node_manifest(f"gpu-{number}", gpus=4) for number in (1, 2)]


def _pods() -> list[dict[str, Any]]:
    return [_member(gang, index) for index in range(4) for gang in ("alpha", "beta")]


def _member(gang: str, index: int) -> dict[str, Any]:
    annotations = {
        "muster.dev/pod-group": gang,
        "muster.dev/min-member": "4",
        "muster.dev/simulated-runtime": "4s",
    }
    container = {
        "name": "train",
        "image": "train",
        "resources": {"limits": {"nvidia.com/gpu": "2"}},
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": f"{gang}-{index}", "annotations": annotations},
        "spec": {"schedulerName": "muster", "containers": [container]},
    }


def _tell_simulated() -> None:
    _say(f"Here is the same story in the simulator. {_PREMISE}")
    manifests = [Manifest("demo", body) for body in (*_nodes(), *_pods())]
    fates = Simulation(load_framework(None), ["muster"]).run(admit(manifests).events)
    print_fates(sorted(fates, key=lambda fate: fate.name))


async def _tell_live(plane: ControlPlane, *, keep: bool) -> None:
    url = f"http://{LOOPBACK}:{free_ports(1)[0]}"
    flags = ["--kubeconfig", str(plane.kubeconfig), "--listen", url.removeprefix("http://")]
    service = plane.workspace.start("muster", [*_MUSTER, "run", *flags])
    credentials = await load_credentials(plane.kubeconfig)
    async with Client(credentials, connections=2) as client:
        for node in _nodes():
            await client.request("POST", "/api/v1/nodes", node)
        await _until(service, partial(_is_ready, url))
        failure = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run_kubelet, credentials)
            try:
                await _compete(client, service, url)
                if keep:
                    await _linger(plane, url)
            except (InputError, KubeError, BinariesUnavailableError) as error:
                failure = InputError(str(error))
            tasks.cancel_scope.cancel()
        if failure:
            raise failure


async def _compete(client: Client, service: Program, url: str) -> None:
    async def show_once(settled: Callable[[Pod], object]) -> None:
        async def show() -> bool:
            listed = msgspec.json.decode(await client.request("GET", _PODS))["items"]
            pods = [read_pod(msgspec.json.encode(each)) for each in listed]
            if done := all(map(settled, pods)):
                _print_pods(pods)
            return done

        await _until(service, show)

    _say(f"Muster is running. {_PREMISE}")
    for pod in _pods():
        await client.request("POST", _PODS, pod)
    await show_once(
        lambda pod: pod.phase != "Pending" or (pod.unscheduled or "")[:1] == ("Unschedulable",)
    )
    _say("One gang has every GPU, and the other holds none. When the first ends:")
    await show_once(lambda pod: pod.phase != "Pending")
    _say("Each cycle left a trace. This is `muster trace beta`:")
    _console.print(waterfall(await anyio.to_thread.run_sync(fetch_cycles, url, "default", "beta")))


async def _linger(plane: ControlPlane, url: str) -> None:
    kubectl = await anyio.to_thread.run_sync(find_binary, "kubectl")
    _say("The cluster stays up until you press Ctrl-C. In another terminal:")
    print(f"  export KUBECONFIG={shlex.quote(str(plane.kubeconfig))}")
    print(f"  {shlex.quote(str(kubectl))} get pods -o wide")
    print(f"  {shlex.join(_MUSTER)} trace beta --server {url}", flush=True)
    await anyio.sleep_forever()


async def _is_ready(url: str) -> bool:
    try:
        async with aiohttp.request("GET", f"{url}/readyz") as response:
            return response.ok
    except aiohttp.ClientError:
        return False


async def _until(service: Program, check: Callable[[], Awaitable[bool]]) -> None:
    with anyio.move_on_after(_PATIENCE_SECONDS):
        while service.process.poll() is None:
            if await check():
                return
            await anyio.sleep(0.1)
    raise InputError(f"the demo stalled; Muster's last words: {service.log.splitlines()[-1:]}")


def _print_pods(pods: list[Pod]) -> None:
    waits = {pod.gang_key: pod.unscheduled for pod in pods if pod.unscheduled}
    rows = [(pod.name, pod.phase, pod.node or "-") for pod in pods]
    print_table(("POD", "PHASE", "NODE"), rows)
    for gang, (reason, message, _) in waits.items():
        _console.print(plain(f"The pods of {gang.name} say why they wait. {reason}: {message}"))


def _say(text: str) -> None:
    _console.print()
    _console.print(plain(text), style="bold")
