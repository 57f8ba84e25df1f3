"""One team borrows another's idle GPUs, and gives them back when their owner needs them."""

from muster.cli.get.queues import survey_queues
from muster.cli.story.chapter import Body, Chapter, Stage, console, pod_manifest, say
from muster.cli.terminal import plain
from muster.kube.wire.queues import QUEUE_API
from muster.model.resources import GPU
from muster.sandbox.nodes import node_manifest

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


async def _narrate(stage: Stage) -> None:
    say("Idle quota is lent, so all four start. This is `muster get queues`:")
    await _show_queues(stage, {"product": None, "research": "4"})
    say("Now the gang arrives. Muster evicts as much as it needs, and no more:")
    await stage.create(_OWNERS)
    await _show_queues(stage, {"product": "2", "research": "2"})
    left = {pod.name for pod in await stage.reader.pods()}
    evicted = [name for pod in _BORROWERS if (name := pod["metadata"]["name"]) not in left]
    console.print(plain(f"Evicted: {', '.join(evicted)}."))


async def _show_queues(stage: Stage, gpus: dict[str, str | None]) -> None:
    """Once nothing waits, and each queue uses this many GPUs."""

    async def shown() -> bool:
        report = await survey_queues(stage.reader, namespace=None)
        uses = {
            each.name: (each.used or {}).get(GPU) for each in report.queues if each.waiting == 0
        }
        if uses == gpus:
            report.print_tables()
        return uses == gpus

    await stage.until(shown)


CHAPTER = Chapter(
    "The teams research and product share a node of 4 GPUs, and each is guaranteed 2. While "
    "product is idle, research submits four pods of 1 GPU. Later, product submits a gang of two.",
    [
        node_manifest("gpu-4", gpus=4, labels=_POOL),
        *map(_queue, ("product", "research")),
        *_BORROWERS,
    ],
    _narrate,
    later=_OWNERS,
)
