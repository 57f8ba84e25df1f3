"""A full cluster with several teams, for the status page to show.

Of its 52 GPUs, 16 run vision's gang, 8 speech's, a quarter of one serving's slice and 1 a pod of
another scheduler. 8 are held for a gang of research. 17 are NotReady, cordoned or unhealthy.
"""

import json
import uuid

from muster.sandbox.definitions import queue_definition
from tests.support.api import Api
from tests.support.manifests import gang, node, owned_by, pod, queue, queued_job, slice_of
from tests.support.outcomes import bound, waiting

TEAMS = ("vision", "speech", "serving", "lab")


def card_uuid(node_name, index):
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{node_name}.{index}')}"


def with_agent(name, pool, count, unhealthy=()):
    card = {"model": "NVIDIA H100 80GB HBM3", "memoryMiB": 80_000}
    cards = [
        card | {"uuid": card_uuid(name, at), "index": at, "healthy": at not in unhealthy}
        for at in range(count)
    ]
    manifest = node(name, gpus=count, sliced_gb=80, labels={"pool": pool})
    inventory = json.dumps({"v": 1, "cards": cards})
    manifest["metadata"]["annotations"] = {"muster.dev/gpu-inventory": inventory}
    return manifest


def on(pool):
    return {"nodeSelector": {"pool": pool}}


async def prepare(cluster, *, backlog):
    """The Queues and nodes. A third of speech's backlog will be over its limit."""
    definition = queue_definition()
    if not await cluster.get(definition["kind"], definition["metadata"]["name"]):
        await cluster.create(definition)
    for name in TEAMS:
        if not await cluster.get("Namespace", name):
            await cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
    limit = 8 + backlog * 2 // 3
    down = node("h100-3", taints=[{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}])
    down["status"]["conditions"][0]["status"] = "False"
    await cluster.create_all(
        [
            queue("research", guarantee=24),
            queue("vision", parent="research", guarantee=12, limit=20, namespaces=["vision"]),
            queue("speech", parent="research", guarantee=8, limit=limit, namespaces=["speech"]),
            queue("serving", guarantee=2, namespaces=["serving"]),
            *(with_agent(f"dgx-{n}", "dgx", 8) for n in (1, 2)),
            *(node(f"h100-{n}", labels={"pool": "h100"}) for n in (1, 2)),
            down,
            node("h100-4", unschedulable=True),
            with_agent("shared-1", "shared", 4, unhealthy=[3]),
        ]
    )


async def submit(cluster, *, backlog):
    """The work, in the order that has speech evict lab's gang. Muster must be running."""
    vision, speech, serving, lab = (Api(cluster.client, name) for name in TEAMS)
    await vision.create_all(gang("pretrain", [1] * 16, **on("dgx")))
    await lab.create_all(gang("sweep", [8, 8], metadata=owned_by("Job", "grid"), **on("h100")))
    await serving.create(pod("chat", requests=slice_of(20), **on("shared")))
    await bound(vision, *(f"pretrain-{n}" for n in range(16)))
    await bound(lab, "sweep-0", "sweep-1")
    await bound(serving, "chat")
    card = {"muster.dev/gpu": card_uuid("shared-1", 1)}
    await lab.create(pod("notebook", 1, scheduler="other", nodeName="shared-1", annotations=card))
    await speech.create_all(gang("tts", [4, 4], metadata=owned_by("Job", "voices"), **on("h100")))
    await bound(speech, "tts-0", "tts-1")
    settings = {"mode": "NonStrict", "queue": "research", "wait-time": "1h"}
    await lab.create_all(gang("rlhf", [8, 8], settings=settings, **on("h100")))
    await lab.create(pod("lost", 1, annotations={"muster.dev/queue": "nowhere"}))
    await vision.create_all(gang("distil", [1], quorum=4, metadata=owned_by("Job", "teacher")))
    await vision.create(queued_job("ablate", "default", pods=8))
    for n in range(backlog):
        await speech.create_all(gang(f"trial{n:03}", [1], **on("on-order")))
    await waiting(speech, f"trial{backlog - 1:03}-0", "WaitingForQuota")
    await waiting(lab, "rlhf-1", "Unschedulable")
