"""`muster explain`, on a real API server."""

import os
import pty
import subprocess
import time
from functools import partial

import anyio

from muster.kube.wire.publication import CONFIG_MAP
from muster.sandbox.definitions import minimal_definition
from tests.support.asking import RBAC, account, asked, bound, config_map, examined, told
from tests.support.command import ROOT, complaint, muster
from tests.support.manifests import (
    gang,
    node,
    nodes,
    owned_by,
    pod,
    pod_group,
    queue,
    queued_job,
    resource_quota,
    slice_of,
    sliced_node,
)
from tests.support.operators import IN_ORDER, job_set, lws, role
from tests.support.owned import child_of, group_of, jobs_of
from tests.support.service import MUSTER

HOUR = {"muster.dev/max-runtime": "1h"}


def changes(answer):
    return [[change["text"] for change in each["changes"]] for each in answer["suggestions"]]


async def test_they_say_whether_muster_is_not_running_or_the_name_is_misspelt(cluster, cli):
    ns = cluster.namespace
    await cluster.create_all([node("n1"), pod("early", 1)])
    answer = await asked(cli, "explain", "early")
    assert (answer["reason"], answer["planned"]) == ("SchedulerNotRunning", False)
    status, findings = await examined(cli, cluster)
    assert status == 1
    assert findings["leader"][0].startswith("failed: Muster is not running")
    assert findings["pods"][0].startswith(f"failed: Pending: {ns}/early. Muster is not running")

    service = await cluster.start_muster()
    await bound(cluster, "early")
    status, findings = await examined(cli, cluster)
    assert (status, {each[0][:3] for each in findings.values()}) == (0, {"ok:"})

    await cluster.create_all([pod("typo", 1, scheduler="mustre"), sliced_node("agentless")])
    assert (await cli("explain", "typo")).stdout.splitlines() == [
        f"Pod:       {ns}/typo",
        "State:     Waiting (SchedulerNameMisspelt)",
        "Why:       The schedulerName 'mustre' looks like a misspelling of 'muster'.",
        "To start:  Create typo again with schedulerName: muster.",
    ]
    status, findings = await examined(cli, cluster)
    assert (status, findings["leader"][0][:3]) == (1, "ok:")
    assert "misspelling of 'muster'" in findings["pods"][0]
    assert findings["agents"] == ["warning: No agent has reported on agentless."]

    await cluster.create_all(
        [*gang("pair", [1], quorum=2), *gang("pair", [1], quorum=2, first=1, scheduler="mustre")]
    )
    await told(cluster, "pair-0")
    answer = await asked(cli, "explain", "pair-0")
    assert changes(answer) == [["Create pair-1 again with schedulerName: muster"]]

    assert await service.terminate() == 0
    await cluster.create(pod("late", 1))
    answer = await asked(cli, "explain", "pod/late")
    assert answer["message"] == f"Muster ({ns}/muster) is not running: no replica holds its Lease."
    assert answer["notes"] == ["Once Muster runs, it starts at once."]


async def test_explain_and_get_show_an_owners_gangs_with_stages_and_sub_groups(cluster, cli):
    ns, blocks = cluster.namespace, {"subgroup-size": "2", "subgroup-topology": "rack"}
    staged = job_set("train", role("driver"), role("workers", 2), **IN_ORDER)
    serving = lws("serve", 2, 2, pod("", 2))
    queued = job_set("queued", role("w", 3), labels={"muster.dev/queue": "team"}, suspend=True)
    await cluster.create(queue("team", limit=1))
    for each in (staged, serving, queued):
        manifest = minimal_definition(each["apiVersion"], each["kind"], namespaced=True)
        if not await cluster.get(manifest["kind"], manifest["metadata"]["name"]):
            await cluster.create(manifest)
        each["metadata"]["uid"] = (await cluster.create(each))["metadata"]["uid"]
    job, driver = jobs_of(staged, "driver")
    job["spec"]["template"]["spec"]["restartPolicy"] = "Never"
    driver["metadata"] |= child_of(await cluster.create(job))
    await cluster.create_all([node("n1", gpus=9, labels={"rack": "r1"}), driver])
    await cluster.create_all([*group_of(serving), *gang("blocks", [1, 1], settings=blocks)])
    await cluster.start_muster("--gangs-from-owners", "--no-leader-elect")
    for name in ("train-driver-0-0", "serve-0", "blocks-1"):
        await bound(cluster, name)
    await cluster.create_all(group_of(serving, 1))
    await told(cluster, "serve-1")

    lines = (await cli("explain", "jobset/train")).stdout.splitlines()
    assert lines[0].split() == ["JobSet:", f"{ns}/train"]
    assert "workers: 2 pods yet to be created. Room is held on n1 until 20" in lines[3]
    answer = await asked(cli, "explain", "lws/serve", "-A")
    assert (answer["gangs"], answer["gang"]) == (["serve-0", "serve-1"], "serve-1")
    assert {each[0][:3] for each in changes(answer)} == {"Fre", "Add"}
    assert (await cli("explain", "blocks")).stdout.splitlines()[-4:] == [
        "Sub-groups:  The gang: needs 2 pods in 1 of 1 sub-group; 2 bound",
        "               ranks 0-1 of blocks: needs 2 pods; 2 bound, in rack r1",
        "Running:     blocks-0 on n1 (1 nvidia.com/gpu)",
        "             blocks-1 on n1 (1 nvidia.com/gpu)",
    ]
    answer = await asked(cli, "explain", "jobset/queued")
    assert (answer["reason"], changes(answer)) == (
        "WaitingForQuota",
        [["Raise the limit of the Queue team from 1 to 3 nvidia.com/gpu"]],
    )

    rows = [each.split()[:8] for each in (await cli("get", "gangs")).stdout.splitlines()]
    assert [" ".join(each) for each in rows] == [
        "NAME DIALECT MEMBERS BOUND QUORUM SUBGROUPS EXPECTED STATE",
        "blocks muster 2 2 2 1/1 - Starting",
        "serve-0 owner 2 2 2 - - Starting",
        "serve-1 owner 2 0 2 - - Waiting",
        "train owner 1 1 1 - workers=2 Starting",
    ]


async def test_explain_plans_with_the_charts_roles_and_falls_back_without(cluster, cli):
    ns = cluster.namespace
    chart = ("muster", ROOT / "charts/muster", "-n", ns, "--show-only", "templates/rbac.yaml")
    await cluster.kubectl(
        "create", "-f", "-", stdin=(await cluster.helm("template", *chart)).stdout
    )
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}
    role = {"apiVersion": f"{RBAC}/v1", "kind": "Role", "metadata": {"name": "pods"}}
    await cluster.create(role | {"rules": [rule]})
    viewer = await account(cluster, "viewer", "ClusterRole", f"muster.{ns}.viewer")
    user = await account(cluster, "user", "Role", "pods")
    await cluster.create_all(
        [
            *nodes(1, 8),
            queue("team", limit=2),
            queue("batch"),
            resource_quota("gpus", 20),
            pod("old", 2, annotations=HOUR | {"muster.dev/queue": "team"}),
        ]
    )
    await cluster.patch(
        "ResourceQuota",
        "gpus",
        {
            "status": {
                "hard": {"requests.nvidia.com/gpu": 20},
                "used": {"requests.nvidia.com/gpu": 0},
            }
        },
        subresource="status",
    )
    names = ("--scheduler-name=muster", "--scheduler-name=volcano")
    await cluster.start_muster(
        *names, kubeconfig=await cluster.service_account_kubeconfig("muster")
    )
    await bound(cluster, "old")
    await cluster.create_all(
        [
            *gang("train", [1, 1], settings={"queue": "team"}),
            queued_job("sweep", "batch", pod("", 4), pods=6),
            pod_group("volcano", "later", 1, queue="team", minResources={"nvidia.com/gpu": "3"}),
        ]
    )
    await told(cluster, "train-1")

    answer = await asked(cli, "explain", "train-1", kubeconfig=viewer)
    assert (answer["gang"], answer["reason"], answer["notes"]) == ("train", "WaitingForQuota", [])
    assert answer["message"] == answer["reported"]["message"]
    assert answer["place"] == {"queue": "team", "position": 1, "length": 1, "ahead": []}
    assert 3400 < answer["expectedStart"]["inSeconds"] <= 3601
    assert changes(answer) == [["Raise the limit of the Queue team from 2 to 4 nvidia.com/gpu"]]

    job = await asked(cli, "explain", "sweep", "-A")
    assert (job["kind"], job["reason"]) == ("Job", "WaitingForQuota")
    assert changes(job)[0][0].startswith(f"Raise requests.nvidia.com/gpu in the ResourceQuota {ns}")
    assert job["place"] is None  # It is larger than the whole quota, so holds no one up.
    group = await asked(cli, "explain", "later")
    assert (group["kind"], group["reason"]) == ("PodGroup", "WaitingForQuota")
    assert changes(group)[0][0].startswith("Raise the limit of the Queue team from 2 to ")

    own = await asked(cli, "explain", "train", kubeconfig=user)
    assert (own["message"], own["planned"], own["suggestions"]) == (answer["message"], False, [])
    assert own["notes"] == [
        f"No plan was made: you may not list the ConfigMap {CONFIG_MAP} in all namespaces."
    ]
    status, findings = await examined(cli, cluster, kubeconfig=user)
    assert (status, findings["crds"][0][:3]) == (0, "ok:")
    assert {findings[each][0][:8] for each in ("leader", "rbac", "agents")} == {"unknown:"}

    assert (await examined(cli, cluster))[1]["rbac"] == [
        f"ok: system:serviceaccount:{ns}:muster has every right that Muster needs."
    ]
    await cluster.delete("RoleBinding", "muster")
    assert "may not get configmaps muster-usage" in (await examined(cli, cluster))[1]["rbac"][0]

    await cluster.patch("muster.dev/v1/Queue", "team", {"spec": {"limit": {"nvidia.com/gpu": "4"}}})
    await bound(cluster, "train-1")


async def test_explain_finds_a_controller_by_its_pods_and_a_namespace_of_that_name(cluster, cli):
    hashed = {"pod-template-hash": "5d8f"}
    chat = {"labels": hashed, "metadata": owned_by("ReplicaSet", "chat-5d8f")}
    if not await cluster.get("Namespace", "deploy"):
        await cluster.create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "deploy"}}
        )
    await cluster.create_all(
        [
            pod("chat-5d8f-a", nodeName="n1", **chat),
            pod("chat-5d8f-b", **chat),
            pod("chat-0", nodeName="n1", metadata=owned_by("StatefulSet", "chat")),
            pod("sync-29000000-a", nodeName="n1", metadata=owned_by("Job", "sync-29000000")),
            queued_job("nightly-29000000", "default"),
            pod("lone", nodeName="n1", metadata={"namespace": "deploy"}),
        ]
    )
    for arguments, expected in {
        "deployment/chat": ("Deployment", "Waiting"),
        "deployment.apps/chat -A": ("Deployment", "Waiting"),
        "rs/chat-5d8f": ("ReplicaSet", "Waiting"),
        "sts/chat": ("StatefulSet", "Placed"),
        "cronjob/sync": ("CronJob", "Placed"),
        "cj/nightly": ("CronJob", "Waiting"),
        "deploy/lone": ("Pod", "Placed"),
    }.items():
        answer = await asked(cli, "explain", *arguments.split())
        assert (answer["kind"], answer["state"]) == expected, arguments
    assert "no pod of the Deployment" in complaint(await cli("explain", "deploy/sync"))
    await cluster.kubectl("delete", "pod", "lone", "--namespace=deploy", "--force")


def on_a_terminal(*args, **env):
    ours, theirs = pty.openpty()
    env = {"PATH": os.environ["PATH"], "TERM": "xterm", "COLUMNS": "60"} | env
    subprocess.run([MUSTER, *args], stdout=theirs, env=env, check=True, timeout=120)
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as screen:
        return screen.read(65536).decode()


async def test_in_a_terminal_text_stays_text_and_names_complete(cluster, cli):
    await cluster.create_all(gang("train", [1], scheduler="theirs"))
    said = {"type": "PodScheduled", "status": "False", "reason": "No", "message": "\x1b[2J[b]\n"}
    await cluster.patch("Pod", "train-0", {"status": {"conditions": [said]}}, subresource="status")
    show = partial(on_a_terminal, "explain", "train", "--kubeconfig", cluster.kubeconfig)
    coloured = await anyio.to_thread.run_sync(show)
    assert "\x1b[1m" in coloured
    assert "\x1b[2J" not in coloured
    plain = await anyio.to_thread.run_sync(partial(show, NO_COLOR="1"))
    assert "\x1b" not in plain
    assert r"\x1b[2J[b]\n" in plain
    assert max(map(len, plain.splitlines())) <= 60

    words = f"muster explain --kubeconfig {cluster.kubeconfig} tr"
    env = {"_MUSTER_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": "4"}
    offered = await anyio.to_thread.run_sync(partial(muster, env=env))
    assert offered.stdout.split() == ["train", "train-0"]
    assert "there is no gang, pod, Job or PodGroup 'nil'" in complaint(await cli("explain", "nil"))


async def test_the_advice_spares_a_survivor_and_shares_a_locked_card(cluster, cli):
    record = {"version": 1, "schedulerNames": ["muster"], "config": {}, "identity": "a"}
    running = record | {"leaderElect": False, "renewedAt": time.time()}
    survivor, replacement = gang("train", [2, 2])
    survivor["spec"]["nodeName"] = "n1"
    small = pod("small", requests=slice_of(2), nodeName="s1")
    small["metadata"]["annotations"] = {"muster.dev/queue": "other", "muster.dev/gpu": "0"}
    await cluster.create_all(
        [
            config_map(CONFIG_MAP, muster=running),
            *nodes(2, 2),
            sliced_node("s1"),
            queue("other", guarantee=1),
            pod("theirs", 2, nodeName="n2", scheduler="other"),
            *(survivor, replacement, small),
            pod("chat", requests=slice_of(4)),
        ]
    )
    for name, action, objects in (("train", "AddRoom", ["n2"]), ("chat", "ShareAcrossQueues", [])):
        answer = await asked(cli, "explain", name)
        found = [change for each in answer["suggestions"] for change in each["changes"]]
        assert [each["objects"] for each in found if each["action"] == action] == [objects]
