"""Runs the demo's scenarios on a real control plane, or in the simulator if none is available."""

import shlex
import signal
import sys
from functools import partial

import aiohttp
import anyio

from muster.cli.demo import claims, ending, gangs, queues, slices, stages
from muster.cli.demo.scenario import Body, DemoCluster, say
from muster.cli.options import load_framework
from muster.cli.simulate import print_fates
from muster.kube import kinds
from muster.kube.client import Client, KubeError
from muster.kube.credentials import load_credentials
from muster.kube.discovery import CRDS_PATH, served
from muster.kube.reading import Reader, collection_path
from muster.model.errors import InputError
from muster.model.scheduler_names import MUSTER
from muster.model.wire import timestamp
from muster.sandbox.binaries import BinariesUnavailableError, find_binary
from muster.sandbox.control_plane import ControlPlane, ControlPlaneError, control_plane
from muster.sandbox.definitions import queue_definition
from muster.sandbox.kubelet import run_kubelet
from muster.sandbox.operators import define_kinds, object_path, report_malformed, run_operators
from muster.sandbox.workspace import LOOPBACK, free_ports
from muster.simulator.admission import admit
from muster.simulator.controllers.operators.manager import Operators
from muster.simulator.manifests import Manifest
from muster.simulator.simulation import Simulation

_SCENARIOS = (gangs.SCENARIO, slices.SCENARIO, queues.SCENARIO, claims.SCENARIO, stages.SCENARIO)
_CONTROLLERS = ("job", "statefulset", "garbagecollector", "resourceclaim-controller")
_COMMAND = (sys.executable, "-m", "muster")
_NAMESPACE = "default"


def run_demo(*, keep: bool) -> None:
    # SIGTERM gets the same clean-up as Ctrl-C, which a shell disables in its background jobs.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        say("Starting etcd and kube-apiserver on loopback.")
        with control_plane() as plane:
            anyio.run(partial(_run_live, plane, keep=keep))
    except BinariesUnavailableError as error:
        say(f"There is no real control plane here: {error}")
        _run_simulated()
    except (ControlPlaneError, KubeError) as error:
        raise InputError(str(error)) from error
    except KeyboardInterrupt:
        say("Stopped. Nothing is left running.")


def _run_simulated() -> None:
    say("Here is the same story in the simulator.")
    for scenario in _SCENARIOS:
        say(scenario.description)
        manifests = [*_created_at(scenario.objects, 0), *_created_at(scenario.later, 60)]
        framework = load_framework(None, gangs_from_owners=True)
        fates = Simulation(framework, [MUSTER]).run(admit(manifests, (), framework).events)
        print_fates(sorted(fates, key=lambda fate: fate.name))


def _created_at(objects: list[Body], second: int) -> list[Manifest]:
    created = {"creationTimestamp": timestamp(second)}
    return [Manifest("demo", body | {"metadata": body["metadata"] | created}) for body in objects]


async def _run_live(plane: ControlPlane, *, keep: bool) -> None:
    url = f"http://{LOOPBACK}:{free_ports(1)[0]}"
    flags = ["--kubeconfig", str(plane.kubeconfig), "--listen", url.removeprefix("http://")]
    flags.append("--gangs-from-owners")
    operators = Operators(report_malformed)
    credentials = await load_credentials(plane.kubeconfig)
    async with Client(credentials, connections=2) as client:
        await client.request("POST", CRDS_PATH, queue_definition())
        service = plane.workspace.start("muster", [*_COMMAND, "run", *flags])
        await define_kinds(client, operators)
        create = partial(_create, client, operators)
        cluster = DemoCluster(Reader(client, _NAMESPACE), service, url, create)
        await cluster.wait_until(partial(_serves_queues, client))
        await cluster.wait_until(partial(_is_ready, url))
        say("Muster is running.")
        failure = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run_kubelet, credentials)
            try:
                await tasks.start(run_operators, plane, operators)
                plane.start_controllers(_CONTROLLERS)
                for scenario in _SCENARIOS:
                    say(scenario.description)
                    await cluster.create(scenario.objects)
                    await scenario.show(cluster)
                await ending.show(cluster)
                if keep:
                    await _keep_running(plane, url)
            except (InputError, KubeError, BinariesUnavailableError) as error:
                failure = InputError(str(error))
            tasks.cancel_scope.cancel()
        if failure:
            raise failure


async def _create(client: Client, operators: Operators, objects: list[Body]) -> None:
    watched = kinds.by_type(kinds.watched(load_framework(None)))
    for body in objects:
        kind = watched.get((body["apiVersion"], body["kind"]))
        path = collection_path(kind, _NAMESPACE) if kind else object_path(operators, body)
        await client.request("POST", path, body)


async def _keep_running(plane: ControlPlane, url: str) -> None:
    kubectl = await anyio.to_thread.run_sync(find_binary, "kubectl")
    say(f"The status page is at {url}/")
    say("The cluster stays up until you press Ctrl-C. In another terminal:")
    print(f"  export KUBECONFIG={shlex.quote(str(plane.kubeconfig))}")
    print(f"  {shlex.quote(str(kubectl))} get pods -o wide")
    print(f"  {shlex.join(_COMMAND)} get gpus")
    print(f"  {shlex.join(_COMMAND)} get queues")
    print(f"  {shlex.join(_COMMAND)} trace beta --server {url}", flush=True)
    await anyio.sleep_forever()


async def _serves_queues(client: Client) -> bool:
    return await served(client, kinds.QUEUE.api_version, kinds.QUEUE.plural) is not None


async def _is_ready(url: str) -> bool:
    try:
        async with aiohttp.request("GET", f"{url}/readyz") as response:
            return response.ok
    except aiohttp.ClientError:
        return False
