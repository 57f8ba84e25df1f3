"""One team borrows another's idle GPUs, and gives them back when their owner needs them."""

from muster.cli.demo.scenario import Body, DemoCluster, Scenario, console, pod_manifest, say
from muster.cli.get.queues import list_queues
from muster.cli.terminal import plain
from muster.kube.wire.queues import QUEUE_API
from muster.model.resources import GPU
from muster.sandbox.nodes import MODEL, node_manifest

TEAMS = "product", "research"

_POOL = {"pool": "shared"}


def _queue(name: str) -> Body:
    spec = {"guarantee": {GPU: 2}}
    return {"apiVersion": QUEUE_API, "kind": "Queue", "metadata": {"name": name}, "spec": spec}


def _pod(name: str, settings: dict[str, str]) -> Body:
    pod = pod_manifest(name, {GPU: "1"}, settings)
    pod["spec"]["nodeSelector"] = _POOL
    return pod


_BORROWERS = [_pod(f"sweep-{index}", {"queue": "research"}) for index in range(4)]
_OWNERS = [
    _pod(f"serve-{index}", {"queue": "product", "pod-group": "serve", "min-member": "2"})
    for index in range(2)
]


async def _show(cluster: DemoCluster) -> None:
    say("Idle quota is lent, so all four start. This is `muster get queues`:")
    await _show_queues(cluster, {"product": None, "research": "4"})
    say("Now the gang arrives. Muster evicts as much as it needs, and no more:")
    await cluster.create(_OWNERS)
    await _show_queues(cluster, {"product": "2", "research": "2"})
    console.print(plain(f"Evicted: {', '.join(await evicted(cluster))}."))


async def evicted(cluster: DemoCluster) -> list[str]:
    left = {pod.name for pod in await cluster.reader.pods()}
    return [name for pod in _BORROWERS if (name := pod["metadata"]["name"]) not in left]


async def _show_queues(cluster: DemoCluster, gpus: dict[str, str | None]) -> None:
    """Prints the queues once nothing waits and each queue uses its number in `gpus`."""

    async def shown() -> bool:
        report = await list_queues(cluster.reader, namespace=None)
        uses = {
            each.name: (each.used or {}).get(GPU)
            for each in report.queues
            if each.name in gpus and each.waiting == 0
        }
        if uses == gpus:
            report.print_tables()
        return uses == gpus

    await cluster.wait_until(shown)


SCENARIO = Scenario(
    "The teams research and product share a node of 4 GPUs, and each is guaranteed 2. While "
    "product is idle, research submits four pods of 1 GPU. Later, product submits a gang of two.",
    [
        node_manifest("gpu-4", gpus=4, labels=_POOL | MODEL),
        *map(_queue, TEAMS),
        *_BORROWERS,
    ],
    _show,
    later=_OWNERS,
)
