"""Muster and the real kube-scheduler must agree on whether a pod may run on a given node.

Every world is built twice, once for each scheduler. In each round, every world gets one more pod.
A pod that is bound stays, so the twins remain alike for as long as the verdicts agree.
Cases with device claims are built once. Muster goes first, and its allocations are then cleared.
"""

import asyncio
from collections import Counter
from functools import partial

import anyio
import pytest
import yaml

from muster.sandbox.binaries import find_binary
from muster.sandbox.control_plane import control_plane, go_environment
from tests.support.allocation import allocated_in, results_of
from tests.support.api import ALL_NAMESPACES
from tests.support.cluster import open_cluster
from tests.support.device_cases import FEATURES, Case
from tests.support.manifests import pod
from tests.support.resource_api import API
from tests.support.waiting import eventually, eventually_passes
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

CASES_EACH = 30
CLAIM = f"{API}/ResourceClaim"
GATES = "DRAPartitionableDevices=true,DRAConsumableCapacity=true,DRADeviceTaints=true"


async def start_kube_scheduler(cluster, *flags):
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
    command = [binary, f"--config={path}", "--secure-port=0", *flags]
    cluster.programs.append(workspace.start(REFERENCE, command, env=go_environment()))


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


@pytest.fixture
def gated_plane():
    with control_plane([f"--feature-gates={GATES}", f"--runtime-config={API}alpha3=true"]) as plane:
        yield plane


async def publish(cluster, case):
    """Create all of a case but its pod, and return the pod's claims as they are stored."""
    await cluster.create_all([case.node, case.device_class, *case.slices, *case.taint_rules])
    if case.resident:
        name = (await cluster.create(case.resident))["metadata"]["name"]
        await cluster.patch(CLAIM, name, {"status": case.resident["status"]}, subresource="status")
    return await cluster.create_all(case.claims)


async def verdicts_on(cluster, cases, scheduler, start):
    """Why each case's pod was refused, if it was, and the status of each claim by its name."""

    def probe(case):
        names = [each["metadata"]["name"] for each in case.claims]
        claims = [{"name": each, "resourceClaimName": each} for each in names]
        spec = {"nodeSelector": {"case": case.name}, "resourceClaims": claims}
        return pod(f"{scheduler}-{case.name}", scheduler=scheduler, **spec)

    async def is_decided(name):
        found = await cluster.get("Pod", name)
        return "conditions" in found["status"] and found["status"]["conditions"][0]

    probes = await asyncio.gather(*(cluster.create(probe(case)) for case in cases))
    await start()
    conditions = [
        await eventually(partial(is_decided, each["metadata"]["name"]), within_seconds=120)
        for each in probes
    ]
    cluster.programs[-1].kill()
    statuses = {each["metadata"]["name"]: each["status"] for each in await cluster.list(CLAIM)}
    return [None if each["status"] == "True" else each for each in conditions], statuses


async def test_muster_agrees_with_kube_scheduler_on_device_claims(gated_plane):
    features = FEATURES * CASES_EACH
    cases = [Case(f"n{n}", f"{SEED}/{n}", each, comparable=True) for n, each in enumerate(features)]
    assert len(cases) >= 200

    async with open_cluster(gated_plane) as cluster:
        labels = {"resource.kubernetes.io/admin-access": "true"}
        await cluster.patch("Namespace", cluster.namespace, {"metadata": {"labels": labels}})
        created = await asyncio.gather(*(publish(cluster, case) for case in cases))
        ours, written = await verdicts_on(cluster, cases, "muster", cluster.start_muster)
        cleared = {"status": {"allocation": None, "reservedFor": None}}
        names = [claim["metadata"]["name"] for claims in created for claim in claims]
        await asyncio.gather(
            *(cluster.patch(CLAIM, n, cleared, subresource="status") for n in names if written[n])
        )
        start = partial(start_kube_scheduler, cluster, f"--feature-gates={GATES}")
        theirs, reference = await verdicts_on(cluster, cases, REFERENCE, start)

    for case, claims, our_refusal, their_refusal in zip(cases, created, ours, theirs, strict=True):
        objects = [*case.claims, case.resident, *case.slices, *case.taint_rules]
        story = {REFERENCE: their_refusal, "muster": our_refusal, "objects": objects}
        assert bool(our_refusal) == bool(their_refusal), yaml.safe_dump(story, sort_keys=False)
        names = [each["metadata"]["name"] for each in claims]
        if our_refusal:
            assert not any(written[each] for each in names), case.name
            continue
        # The API server has accepted the statuses, and has dropped no field of them.
        for name, expected in zip(names, allocated_in(case, claims), strict=True):
            assert written[name]["allocation"] == expected["status"]["allocation"]
            (consumer,) = written[name]["reservedFor"]
            assert consumer["name"] == f"muster-{case.name}"
        first = [results_of({"status": each[names[0]]})[0] for each in (written, reference)]
        assert first[0]["request"] == first[1]["request"], f"{case.name} has another alternative"

    outcomes = Counter(zip(features, map(bool, theirs), strict=True))
    print(outcomes)
    assert min(outcomes[each, refused] for each in FEATURES for refused in (True, False)) >= 5
