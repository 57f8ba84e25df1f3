"""`muster get`, on a real API server. No scheduler runs: the tests write what it would."""

import json
from functools import partial

import anyio
import pytest

from muster.kube import kinds, reading
from tests.support.command import complaint, in_this_process
from tests.support.gangs import definition
from tests.support.manifests import (
    APIS,
    gang,
    member_of,
    node,
    owned_by,
    pod,
    pod_group,
    slice_of,
    sliced_node,
)
from tests.support.waiting import eventually

RBAC = "rbac.authorization.k8s.io"


@pytest.fixture
def get(cluster, monkeypatch, capsys):
    async def run(*args, kubeconfig=cluster.kubeconfig):
        command = ("get", *args, "--kubeconfig", kubeconfig)
        return await anyio.to_thread.run_sync(in_this_process, monkeypatch, capsys, command)

    return run


def rows(result):
    assert result.returncode == 0, result.stderr
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def on_card(name, cards, gpus=0, **options):
    return pod(name, gpus, annotations={"muster.dev/gpu": cards}, nodeName="n", **options)


async def serve_every_dialect(cluster):
    for manifest in map(definition, APIS):
        if not await cluster.get(manifest["kind"], manifest["metadata"]["name"]):
            await cluster.create(manifest)


async def allow(cluster, scope, resource):
    """Let the account "viewer" list a resource. The scope is "Role" or "ClusterRole"."""
    name = f"{cluster.namespace}-{resource}"
    header = {"apiVersion": f"{RBAC}/v1", "metadata": {"name": name}}
    rule = {"apiGroups": [""], "resources": [resource], "verbs": ["list"]}
    viewer = {"kind": "ServiceAccount", "name": "viewer", "namespace": cluster.namespace}
    binding = {"subjects": [viewer], "roleRef": {"apiGroup": RBAC, "kind": scope, "name": name}}
    await cluster.create(header | {"kind": scope, "rules": [rule]})
    await cluster.create(header | {"kind": f"{scope}Binding"} | binding)

    user = f"system:serviceaccount:{cluster.namespace}:viewer"

    async def in_force():
        asked = await cluster.kubectl("auth", "can-i", "list", resource, "--as", user, check=False)
        return asked.returncode == 0

    await eventually(in_force)


async def test_gpus_shows_each_card_with_its_slices_and_pods(cluster, get):
    ns = cluster.namespace
    broken = sliced_node("broken", labels={"nvidia.com/gpu.count": "many"})
    await cluster.create_all([sliced_node("n", 3), node("plain"), node("cpu", gpus=0), broken])
    await cluster.create_all(
        [
            on_card("a", "0", requests=slice_of(4, 2)),
            on_card("b", "0", requests=slice_of(1), metadata={"namespace": "default"}),
            on_card("whole", "1", 1),
            on_card("done", "2", 1),
            pod("counted", 3, nodeName="plain"),
            pod("pending", 1),
        ]
    )
    await cluster.set_phase("done", "Succeeded")
    assert rows(await get("gpus")) == [
        "NODE CARD MODEL HEALTH MEMORY FREE SLICES PODS",
        f"n 0 Pretend Healthy 16gb 7gb 1x1gb,2x4gb default/b,{ns}/a",
        f"n 1 Pretend Healthy 16gb 0gb whole {ns}/whole",
        "n 2 Pretend Healthy 16gb 16gb - -",
        "",
        "UNSLICED NODE GPUS FREE PODS",
        f"plain 8 5 {ns}/counted",
        "",
        "The cards of broken cannot be read: the label nvidia.com/gpu.count has the unusable "
        "value 'many'.",
    ]

    _, sliced, _ = json.loads((await get("gpus", "-n", ns, "-o", "json")).stdout)["nodes"]
    assert sliced.pop("cards")[0] == {
        "index": 0,
        "uuid": None,
        "model": "Pretend",
        "health": "Healthy",
        "memoryGb": 16,
        "freeGb": 7,
        "whole": False,
        "slices": {"1gb": 1, "4gb": 2},
        "pods": [{"namespace": ns, "name": "a", "slices": {"4gb": 2}, "wholeCards": 0}],
    }
    rest = {"sliced": True, "problem": None, "gpus": 3, "freeGpus": 1, "unlocatedPods": []}
    assert sliced == {"name": "n", "claimableCards": [], "outage": None} | rest

    always = {"muster.dev/maintenance": "2000-01-01T00:00Z/2999-01-01T00:00Z"}
    await cluster.patch("Node", "n", {"metadata": {"annotations": always}})
    await cluster.patch("Node", "plain", {"spec": {"unschedulable": True}})
    lines = rows(await get("gpus"))
    assert (lines[3], lines[6]) == ("n 2 Pretend Healthy 16gb 0gb - -", f"plain 8 0 {ns}/counted")
    assert lines[-2:] == [
        "Nothing is free on plain: cordoned.",
        "Nothing is free on n: maintenance.",
    ]


async def test_gpus_shows_a_pod_with_an_init_container_at_its_peak(cluster, get):
    init = {"name": "init", "image": "init", "resources": {"limits": slice_of(12, "1")}}
    staged = on_card("p", "0", requests=slice_of(10), initContainers=[init])
    await cluster.create_all([sliced_node("n"), staged])
    assert (
        rows(await get("gpus"))[1] == f"n 0 Pretend Healthy 16gb 4gb 1x12gb {cluster.namespace}/p"
    )


async def test_gpus_shows_sick_cards_and_pods_on_unknown_ones(cluster, get):
    cards = [
        {"uuid": f"GPU-{index}", "index": index, "model": "[red]\x1b[2J", "memoryMiB": 8000} | state
        for index, state in enumerate([{}, {"healthy": False}, {"mps": False}])
    ]
    manifest = sliced_node("n", 3)
    inventory = json.dumps({"v": 1, "cards": cards})
    manifest["metadata"]["annotations"] = {"muster.dev/gpu-inventory": inventory}
    await cluster.create_all([manifest, pod("theirs", 1, nodeName="n")])
    assert rows(await get("gpus"))[1:] == [
        r"n 0 [red]\x1b[2J Healthy 8gb 0gb - -",
        r"n 1 [red]\x1b[2J Unhealthy 8gb 0gb - -",
        r"n 2 [red]\x1b[2J NoMPS 8gb 0gb - -",
        "",
        f"On n, these pods do not name their cards: {cluster.namespace}/theirs",
    ]


async def test_gangs_covers_every_dialect_and_state(cluster, get):
    await serve_every_dialect(cluster)
    for dialect in APIS:
        member = pod(f"{dialect}-0", **member_of(dialect, dialect))
        await cluster.create_all([pod_group(dialect, dialect, 3), member])
    template = {"spec": pod("any", restartPolicy="Never")["spec"]}
    header = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}}
    job = await cluster.create(header | {"spec": {"parallelism": 5, "template": template}})
    owner = owned_by("Job", "job", job["metadata"]["uid"])
    await cluster.create_all(
        [
            pod("job-0", metadata=owner, **member_of("muster", "job")),
            pod_group("volcano", "empty", 2),
            pod_group("volcano", "lent", 4),
            pod("lent-0", **member_of("muster", "lent")),
            pod("unsized-0", **member_of("muster", "unsized")),
            *gang("running", [0], nodeName="n"),
            *gang("starting", [0], nodeName="n"),
            *gang("damaged", [0, 0], nodeName="n"),
            *gang("done", [0], nodeName="n"),
            *gang("elsewhere", [0], metadata={"namespace": "default"}),
            pod("lone"),
        ]
    )
    for name, phase in {
        "running-0": "Running",
        "damaged-0": "Failed",
        "done-0": "Succeeded",
    }.items():
        await cluster.set_phase(name, phase)
    condition = {"type": "PodScheduled", "status": "False", "reason": "Why", "message": "a\n[b]"}
    await cluster.patch(
        "Pod", "job-0", {"status": {"conditions": [condition]}}, subresource="status"
    )

    assert rows(await get("gangs")) == [
        "NAME DIALECT MEMBERS BOUND QUORUM STATE CAUSE",
        "damaged muster 2 1 2 BelowQuorum",
        "done muster 1 0 ? Finished",
        "empty volcano 0 0 2 Empty",
        "godel godel 1 0 3 Waiting",
        r"job muster 1 0 5 Waiting Why: a\n[b]",
        "koordinator koordinator 1 0 3 Waiting",
        "lent muster 1 0 4 Waiting",
        "running muster 1 1 1 Running",
        "scheduler-plugins scheduler-plugins 1 0 3 Waiting",
        "starting muster 1 1 1 Starting",
        "unsized muster 1 0 ? Waiting",
        "volcano volcano 1 0 3 Waiting",
    ]
    everywhere = json.loads((await get("gangs", "-A", "-o", "json")).stdout)
    assert (everywhere["namespace"], len(everywhere["gangs"])) == (None, 13)
    assert everywhere["gangs"][0] == {
        "namespace": "default",
        "name": "elsewhere",
        "dialect": "muster",
        "schedulers": ["muster"],
        "state": "Waiting",
        "quorum": 1,
        "members": 1,
        "pending": 1,
        "bound": 0,
        "running": 0,
        "succeeded": 0,
        "failed": 0,
        "reason": None,
        "message": None,
        "stages": [],
        "tree": None,
    }


async def test_a_caller_gets_the_part_that_they_may_see(cluster, get):
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "viewer"}}
    mine = on_card("mine", "0", requests=slice_of(4))
    theirs = on_card("theirs", "0", requests=slice_of(2), metadata={"namespace": "default"})
    await cluster.create_all([account, sliced_node("n"), mine, theirs, *gang("g", [0])])
    get = partial(get, kubeconfig=await cluster.service_account_kubeconfig("viewer"))
    await allow(cluster, "Role", "pods")

    assert "you may not list nodes" in complaint(await get("gpus"))
    assert "you may not list pods in all namespaces" in complaint(await get("gangs", "-A"))
    result = await get("gangs")
    assert rows(result)[1:] == ["g muster 1 0 1 Waiting"]
    assert "jobs.batch, so this may be incomplete" in result.stderr

    await allow(cluster, "ClusterRole", "nodes")
    result = await get("gpus")
    assert rows(result)[1:] == [f"n 0 Pretend Healthy 16gb ? 1x4gb {cluster.namespace}/mine"]
    assert "what is free is unknown" in result.stderr


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--context", "other"], "there is no context named 'other'"),
        (["-n", "a/b"], "'a/b' is not the name of a namespace"),
    ],
)
async def test_bad_input_is_refused_in_one_line(get, args, cause):
    assert cause in complaint(await get("gangs", *args))


async def test_a_list_is_read_to_its_last_page(cluster, monkeypatch):
    monkeypatch.setattr(reading, "_PAGE_SIZE", 2)
    await cluster.create_all(gang("g", [0] * 5))
    pods = await reading.Reader(cluster.client, cluster.namespace).pods()
    assert [each.name for each in pods] == [f"g-{index}" for index in range(5)]


async def test_a_kind_that_is_not_served_has_no_objects(cluster):
    absent = kinds.Kind(
        "absent.example/v1", "Pod", "pods", True, kinds.POD.updated, None, custom=True
    )
    reader = reading.Reader(cluster.client, cluster.namespace)
    assert (await reader.events(absent), reader.gaps) == ([], [])
