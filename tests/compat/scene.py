"""Has a `muster` program fill an empty cluster, and collects what it stores, prints and serves.

Each node is a pool of its own, so that the parts of the scene do not affect each other.
"""

import json
import re
import tempfile
from pathlib import Path

import anyio
import yaml

from muster.sandbox.definitions import queue_definition
from tests.support.gangs import SUMMARIES, Gangs, definition, kind_of, priority_class
from tests.support.kubelet import DeviceManager
from tests.support.manifests import (
    gang,
    member_of,
    node,
    owned_by,
    pod,
    pod_group,
    queue,
    queued_job,
    slice_of,
)
from tests.support.proxy import answer, open_proxy
from tests.support.service import Service
from tests.support.waiting import eventually

RELEASED = Path(__file__).with_name("released")
NAMES = ("muster", "volcano", "legacy")
CONFIG = {"configurations": [{"name": "reclaim", "arguments": {"minRunTime": "1h"}}]}
QUEUE = "muster.dev/v1/Queue"
DIALECTS = ("godel", "volcano")
KINDS = ("PriorityClass", QUEUE, "Node", *map(kind_of, DIALECTS), "Job", "Pod", "ConfigMap")
READERS = (
    "get gangs",
    "get gpus",
    "get queues",
    "explain big",
    "explain job/suspended",
    "doctor",
)
JSON_ROUTES = (f"{SUMMARIES}/gangs", f"{SUMMARIES}/gang/default/pair", "/traces/default/pair")
OTHER_ROUTES = ("/", "/healthz", "/readyz", "/metrics")


def released(name):
    """What the release gave for this scene: `objects`, `outputs` or `interface`."""
    return json.loads((RELEASED / f"{name}.json").read_text())


def on(pool, queue=None, **annotations):
    """The keywords for a pod in one pool. Annotations are muster.dev keys, with _ for -."""
    return {
        "nodeSelector": {"kubernetes.io/hostname": pool},
        "labels": {"muster.dev/queue": queue} if queue else {},
        "annotations": {f"muster.dev/{k.replace('_', '-')}": v for k, v in annotations.items()},
    }


def pair_member(name):
    where = on("pair", "research", repair_timeout="10m")
    for key, table in member_of("godel", "pair").items():
        where[key] |= table
    return pod(name, 1, **where)


async def serve_definitions(cluster, dialects):
    await cluster.create_all([queue_definition(), *map(definition, dialects)])
    for kind in (QUEUE, *map(kind_of, dialects)):
        await cluster.path(kind)


async def printed(program, *args, stdin=None):
    """What a command prints with `-o json`."""
    result = await anyio.run_process([program, *args, "-o", "json"], input=stdin, check=False)
    assert result.stdout, result.stderr.decode()
    return json.loads(result.stdout)


async def play(cluster, program):
    """Returns the stored objects, and the outputs by command or route."""
    cluster.namespace = "default"
    await serve_definitions(cluster, DIALECTS)
    await _add_nodes(cluster, program)
    cluster.start_kubelet()
    config = cluster.plane.workspace.directory / "config.yaml"
    config.write_text(yaml.safe_dump(CONFIG))
    flags = ["--config", config, *(f"--scheduler-name={name}" for name in NAMES)]
    async with open_proxy(cluster.plane, cluster.plane.kubeconfig) as proxy:
        proxy.inject(answer(403), when=lambda call: call.path.endswith("/half-1/binding"))
        service = Service(cluster.plane.workspace, proxy.kubeconfig, *flags, muster=[program])
        cluster.programs.append(service.program)
        await service.ready()
        await _add_pods(cluster)
        await _add_units(cluster)
        await eventually(lambda: _is_at_rest(cluster))
        outputs = await _read(service, program, cluster.plane.kubeconfig)
        assert await service.terminate() == 0  # A clean stop stores the usage history.
    return await _stored(cluster), outputs


async def _add_nodes(cluster, program):
    sizes = {"plain": 1, "pair": 2, "half": 2, "gaps": 2, "ranked": 1, "jobs": 8}
    await cluster.create_all(node(name, gpus=gpus) for name, gpus in sizes.items())
    await cluster.create(node("sliced", gpus=2, labels={"muster.dev/gpu-slicing": "mps"}))

    async def has_inventory():
        metadata = (await cluster.get("Node", "sliced"))["metadata"]
        return "muster.dev/gpu-inventory" in metadata.get("annotations", {})

    with tempfile.TemporaryDirectory() as folder:
        kubelet = DeviceManager(Path(folder))
        await kubelet.start()
        flags = [f"--kubeconfig={cluster.plane.kubeconfig}", f"--kubelet-dir={folder}"]
        command = [program, "agent", "--node-name=sliced", "--pretend-gpus=8,16", *flags]
        agent = cluster.plane.workspace.start("agent", command)
        await eventually(has_inventory)
        agent.kill()
        await kubelet.stop()


async def _add_pods(cluster):
    gangs = Gangs(cluster)
    await cluster.create_all(
        [
            priority_class("high", 100),
            queue("org", limit=64),
            queue("research", parent="org", guarantee=1, limit=3, weight=2, namespaces=["*"]),
            queue("gaps", parent="org"),
            queue("batch", limit=1),
            queue("groups", limit=1),
            # With its timeout near, its lock is a pre-bind step, which its trace is to show.
            pod_group("godel", "pair", 2, scheduleTimeoutSeconds=59),
            pod_group("volcano", "ranked", 1, priorityClassName="high"),
        ]
    )
    for pods in (
        [pod("plain", 1, **on("plain", "research"))],
        [pair_member("pair-0"), pair_member("pair-1")],
        [pod("ranked", 1, **on("ranked") | member_of("volcano", "ranked"))],
        [pod("slice", requests=slice_of(12), **on("sliced"))],
        [pod("long", 1, **on("gaps", "gaps", max_runtime="2h"))],
    ):
        await cluster.create_all(pods)
        await gangs.bound(pods[0]["metadata"]["name"].removesuffix("-0"), len(pods))
    # From here on, only the placement record says which queue this pod is in.
    await cluster.patch("Pod", "plain", {"metadata": {"labels": None}})
    await cluster.create(pod("big", 2, **on("gaps", "gaps")))
    await gangs.waiting("big", "Unschedulable")
    await cluster.create(pod("short", 1, **on("gaps", "gaps", max_runtime="30m")))
    await gangs.bound("short", 1)
    await cluster.create_all(gang("half", [1, 1], **on("half")))
    await gangs.bound("half", 1)


async def _add_units(cluster):
    template = pod("", 1, **on("jobs"))

    async def admit(name):
        async def resumed():
            return not (await cluster.get("Job", name))["spec"]["suspend"]

        job = await cluster.create(queued_job(name, "batch", template))
        await eventually(resumed)
        return owned_by("Job", name, job["metadata"]["uid"])

    await admit("paused")
    await cluster.patch("Job", "paused", {"spec": {"suspend": True}})
    await cluster.create(
        pod("admitted-0", 1, metadata=await admit("admitted"), **on("jobs", "batch"))
    )
    await cluster.create(queued_job("suspended", "batch", template))
    resources = {"nvidia.com/gpu": 1}
    await cluster.create(pod_group("volcano", "inqueue", 1, queue="groups", minResources=resources))
    await Gangs(cluster).status("volcano", "inqueue", phase="Inqueue")


async def _is_at_rest(cluster):
    pods = [each for each in await cluster.list("Pod") if "nodeName" in each["spec"]]
    status = {
        each["metadata"]["name"]: each.get("status", {}) for each in await cluster.list(QUEUE)
    }
    return (
        [each["status"]["phase"] for each in pods] == ["Running"] * 9
        and all(status.values())
        and status["batch"].get("waiting") == 1
        and status["batch"].get("used", {}).get("nvidia.com/gpu") == "1"
    )


async def _read(service, program, kubeconfig):
    outputs = {}
    for command in READERS:
        outputs[command] = await printed(program, *command.split(), "--kubeconfig", kubeconfig)
    for route in JSON_ROUTES:
        outputs[route] = json.loads((await service.get(route))[1])
    outputs["routes"] = {route: (await service.get(route))[0] for route in OTHER_ROUTES}
    outputs["probes"] = {each: (await service.get(each, probe=True))[0] for each in OTHER_ROUTES}
    outputs["metrics"] = _metrics((await service.get("/metrics"))[1])
    return outputs


def _metrics(text):
    """The type and the label names of each of Muster's metrics."""
    metrics = {}
    for name, kind in re.findall(r"^# TYPE (muster_\w+) (\w+)$", text, re.MULTILINE):
        series = re.findall(rf"^{name}(?:_bucket)?{{(.*)}}", text, re.MULTILINE)
        labels = {label for each in series for label in re.findall(r'(\w+)="', each)}
        metrics[name] = {"type": kind, "labels": sorted(labels)}
    return metrics


async def _stored(cluster):
    objects = []
    for kind in KINDS:
        for each in await cluster.list(kind):
            name = each["metadata"]["name"]
            if not name.startswith(("system-", "kube-")):
                manifest = await cluster.get(kind, name)  # A list's items lack their kind.
                del manifest["metadata"]["managedFields"]
                objects.append(manifest)
    return objects
