"""Muster and the real kube-scheduler must agree on whether a pod may run on a given node.

Every world is built twice, once for each scheduler. In each round, every world gets one more pod.
A pod that is bound stays, so the twins remain alike for as long as the verdicts agree.
"""

import asyncio
from collections import Counter

import anyio
import yaml

from muster.sandbox.binaries import find_binary
from tests.support.api import ALL_NAMESPACES
from tests.support.waiting import eventually_passes
from tests.support.worlds import World, surroundings

SEED = 1
ROUNDS = 14
REFERENCE = "kube-scheduler"
EVERYTHING = "requests taints cordons node_selector node_affinity affinity anti_affinity host_ports"

# The features of a family's worlds, of which the first is in every probe; how many worlds it has;
# and the words by which kube-scheduler shows that a refusal was for that family's reason.
FAMILIES = {
    "requests": ("requests", 7, ("Insufficient cpu", "Insufficient memory")),
    "extended resources": ("extended", 2, ("Insufficient example.com/widget",)),
    "pod count": ("pod_count", 1, ("Too many pods",)),
    "taints": ("taints", 3, ("untolerated taint",)),
    "cordons": ("cordons", 2, ("were unschedulable",)),
    "node selector": ("node_selector", 2, ("node affinity/selector",)),
    "node affinity": ("node_affinity", 4, ("node affinity/selector",)),
    "affinity": ("affinity", 6, ("pod affinity rules",)),
    "anti-affinity": ("anti_affinity", 3, ("match pod anti-affinity rules",)),
    "symmetry": ("anti_affinity", 3, ("existing pods anti-affinity rules",)),
    "spread": ("spread", 5, ("topology spread",)),
    "spread policies": ("spread taints node_selector", 10, ("topology spread",)),
    "host ports": ("host_ports", 3, ("free ports",)),
    "all at once": (f"spread {EVERYTHING}", 3, ("",)),
}


async def start_kube_scheduler(cluster):
    profile = {"schedulerName": REFERENCE, "plugins": {"postFilter": {"disabled": [{"name": "*"}]}}}
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(cluster.kubeconfig), "qps": 10_000, "burst": 10_000},
        "leaderElection": {"leaderElect": False},
        "profiles": [profile],
    }
    workspace = cluster.plane.workspace
    path = workspace.directory / f"{cluster.namespace}.{REFERENCE}.yaml"
    path.write_text(yaml.safe_dump(config))
    binary = await anyio.to_thread.run_sync(find_binary, REFERENCE)
    command = [binary, f"--config={path}", "--secure-port=0"]
    cluster.programs.append(workspace.start(REFERENCE, command, env={}))


async def build(cluster, world):
    await cluster.create_all([*world.nodes, *world.residents])
    leaving, done = world.terminating["metadata"], world.finished["metadata"]
    await cluster.delete("Pod", leaving["name"], namespace=leaving["namespace"])
    await cluster.set_phase(done["name"], "Succeeded", namespace=done["namespace"])


async def refusals(cluster, probes):
    """Why each probe was refused, or None where it was bound. Refused ones are then removed."""
    await asyncio.gather(*map(cluster.create, probes))

    async def unbound_once_all_are_decided():
        pods = await cluster.list("Pod", namespace=ALL_NAMESPACES, fieldSelector="spec.nodeName=")
        assert not [each["metadata"]["name"] for each in pods if "conditions" not in each["status"]]
        return pods

    refused = await eventually_passes(unbound_once_all_are_decided, within_seconds=120)
    messages = {}
    for each in refused:
        (condition,) = each["status"]["conditions"]
        assert condition["reason"] == "Unschedulable", condition
        messages[each["metadata"]["name"]] = condition["message"]
    await asyncio.gather(
        *(
            cluster.delete("Pod", each["metadata"]["name"], namespace=each["metadata"]["namespace"])
            for each in refused
        )
    )
    return [messages.get(each["metadata"]["name"]) for each in probes]


async def test_muster_agrees_with_kube_scheduler(cluster):
    families = [family for family, (_, count, _) in FAMILIES.items() for _ in range(count)]
    worlds = [
        World(
            f"{scheduler}-{index}",
            f"{SEED}/{index}",
            FAMILIES[family][0].split(),
            scheduler=scheduler,
            home=cluster.namespace,
        )
        for index, family in enumerate(families)
        for scheduler in (REFERENCE, "muster")
    ]
    await cluster.create_all(surroundings(cluster.namespace))
    await asyncio.gather(*(build(cluster, world) for world in worlds))
    # Started only now, neither scheduler can judge a pod before it has seen the pod's world.
    await start_kube_scheduler(cluster)
    await cluster.start_muster()

    admitted, refused = Counter(), Counter()
    for number in range(ROUNDS):
        probes = [world.probe(number) for world in worlds]
        verdicts = await refusals(cluster, probes)
        for family, probe, theirs, ours in zip(
            families, probes[1::2], verdicts[::2], verdicts[1::2], strict=True
        ):
            story = {"family": family, REFERENCE: theirs, "muster": ours, "pod": probe}
            assert (ours is None) == (theirs is None), yaml.safe_dump(story, sort_keys=False)
            admitted[family] += theirs is None
            refused[family] += theirs is not None and any(w in theirs for w in FAMILIES[family][2])

    assert len(families) * ROUNDS >= 500
    for family, (_, count, _) in FAMILIES.items():
        print(f"{family}: {admitted[family]} admitted, {refused[family]} refused for its reason")
        assert min(admitted[family], refused[family]) >= count * ROUNDS / 7, family
