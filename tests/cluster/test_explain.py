"""`muster explain`, `doctor` and `simulate --from-cluster`, on a real API server."""

import json
import os
import pty
import subprocess
import time
from functools import partial

import anyio
import pytest
import yaml

from muster.kube import kinds
from muster.kube.wire.publication import CONFIG_MAP
from muster.sandbox.definitions import minimal_definition
from tests.support import claims
from tests.support.command import ROOT, complaint, muster
from tests.support.gangs import condition_of, priority_class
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
    sliced_node,
)
from tests.support.operators import IN_ORDER, job_set, lws, role
from tests.support.owned import child_of, group_of, jobs_of
from tests.support.service import MUSTER
from tests.support.waiting import eventually, eventually_passes

QUEUE = "muster.dev/v1/Queue"

RBAC = "rbac.authorization.k8s.io"
HOUR = {"muster.dev/max-runtime": "1h"}


async def asked(cli, *args, **options):
    result = await cli(*args, "-o", "json", **options)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


async def examined(cli, cluster, **options):
    """The status, and each check's findings."""
    result = await cli(
        "doctor", "--scheduler-namespace", cluster.namespace, "-o", "json", **options
    )
    report, findings = json.loads(result.stdout), {}
    assert result.returncode == (0 if report["healthy"] else 1)
    for each in report["checks"]:
        findings.setdefault(each["check"], []).append(f"{each['status']}: {each['message']}")
    return result.returncode, findings


def changes(answer):
    return [[change["text"] for change in each["changes"]] for each in answer["suggestions"]]


async def told(cluster, name):
    async def reason():
        return condition_of(await cluster.get("Pod", name), "PodScheduled").get("reason")

    return await eventually(reason)


async def bound(cluster, name):
    async def node_name():
        return (await cluster.get("Pod", name))["spec"].get("nodeName")

    return await eventually(node_name)


async def account(cluster, name, kind, role, *, scope=None):
    """The kubeconfig of a new account, once it has a role that lets it list pods."""
    await cluster.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})
    await cluster.create(
        {
            "apiVersion": f"{RBAC}/v1",
            "kind": f"{scope or kind}Binding",
            "metadata": {"name": f"{cluster.namespace}-{name}"},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": cluster.namespace}],
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": role},
        }
    )
    user = f"system:serviceaccount:{cluster.namespace}:{name}"

    async def in_force():
        answer = await cluster.kubectl("auth", "can-i", "list", "pods", "--as", user, check=False)
        return answer.returncode == 0

    await eventually(in_force)
    return await cluster.service_account_kubeconfig(name)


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


async def test_what_if_follows_the_published_config_and_only_reads(cluster, cli, proxy):
    ns = cluster.namespace
    await cluster.create_all([*nodes(2, 2), priority_class("high", 10)])
    service = await cluster.start_muster("--no-leader-elect", config={"actions": "allocate"})
    await cluster.create(pod("old", 2, annotations=HOUR, terminationGracePeriodSeconds=5))
    taken = await bound(cluster, "old")
    member = pod("", 2, annotations={"muster.dev/pod-group": "job"}, priorityClassName="high")
    job = queued_job("job", "", member, pods=2, metadata={"labels": {}}, suspend=False)
    what_if = partial(cli, stdin=yaml.dump(job), kubeconfig=proxy.kubeconfig)
    command = ("simulate", "--from-cluster", "-f", "-")

    patient = await asked(what_if, *command)
    assert patient["evicted"] == []
    assert {(each["namespace"], each["node"]) for each in patient["pods"]} == {
        (ns, "n1"),
        (ns, "n2"),
    }
    assert all(3400 < each["boundAtSeconds"] <= 3601 for each in patient["pods"])

    async def publish(**fields):
        record = json.loads((await cluster.get("ConfigMap", CONFIG_MAP))["data"]["muster"]) | fields
        await cluster.patch("ConfigMap", CONFIG_MAP, {"data": {"muster": json.dumps(record)}})

    assert await service.terminate() == 0
    await publish(config={})
    result = await what_if(*command)
    assert result.stderr == f"muster: Muster ({ns}/muster) is not running: it was stopped\n"
    lines = [line.split() for line in result.stdout.splitlines()]
    assert [line[3:5] for line in lines[1:3]] == [["5s", "WaitingForVictims:"]] * 2
    assert lines[4:6] == [["EVICTED", "NODE", "QUEUE"], [f"{ns}/old", taken, "default"]]

    await cluster.create(pod("waits", 4))
    await publish(config={"tiers": [{"plugins": [{"name": "ours"}]}]})
    assert "cannot start plugin ours" in complaint(await what_if(*command))
    answer = await asked(what_if, "explain", "waits")
    assert not answer["planned"]
    assert "cannot start plugin ours" in answer["notes"][0]
    assert {call.method for call in proxy.calls} == {"GET"}


async def test_what_if_replaces_a_live_deployment_and_waits_for_a_live_jobs_waves(cluster, cli):
    minute = {"muster.dev/simulated-runtime": "1m"}
    waves = queued_job("waves", "default", pod("", 1, annotations=minute), completions=3)
    web = pod("web-5d8f-x", 1, nodeName="n1", labels={"pod-template-hash": "5d8f"})
    web["metadata"] |= owned_by("ReplicaSet", "web-5d8f")
    await cluster.create_all([*nodes(1, 2), queue("default", limit=2), waves, web])

    def ask(manifest):
        what_if = partial(cli, stdin=yaml.dump(manifest))
        return asked(what_if, "simulate", "--from-cluster", "-f", "-")

    later = await ask(queued_job("later", "default"))
    assert [(each["name"], each["boundAtSeconds"]) for each in later["pods"]] == [("later-0", 180)]
    spec = {"replicas": 1, "template": {"spec": web["spec"] | {"nodeName": ""}}}
    header = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}}
    again = await ask(header | {"spec": spec})
    assert [(each["name"], each["boundAtSeconds"]) for each in again["pods"]] == [("web-0", 0)]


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


async def test_every_command_knows_claimed_gpus(cluster, cli, monkeypatch):
    ns, one = cluster.namespace, claims.from_template("one")
    part = claims.card("gpu-1-mig-0", memory="20Gi", type="mig", profile="2g.20gb", parentUUID="U")
    wanted = {
        "one": claims.wanted(),
        "part": claims.wanted(of="mig.nvidia.com"),
        "picky": claims.wanted(1, claims.having("productName", "B200")),
    }
    await cluster.create_all(
        [
            node("n1", gpus=0),
            claims.resource_slice("n1", [claims.card("gpu-0", uuid="GPU-0"), part]),
            *claims.nvidia_classes(),
            *(claims.claim_template(*each) for each in wanted.items()),
            pod("old", annotations=HOUR, **one),
            *(pod(name, **claims.from_template(name)) for name in ("part", "picky")),
            pod("plain", 1),
        ]
    )
    cluster.start_controllers(["resourceclaim-controller"])
    await cluster.start_muster("--no-leader-elect")
    await bound(cluster, "old")
    await bound(cluster, "part")

    lines = [" ".join(line.split()) for line in (await cli("get", "gpus")).stdout.splitlines()]
    assert lines == [
        "DRA NODE CARD MODEL MEMORY FREE MIG HELD BY",
        f"n1 gpu-0 {claims.H100} 81gb 0% - {ns}/old",
        f"n1 gpu-1 {claims.H100} 81gb 0% 1x2g.20gb {ns}/part",
    ]
    [shown] = (await asked(cli, "get", "gpus", "-n", "default"))["nodes"]
    assert (shown["gpus"], shown["freeGpus"], shown["cards"]) == (2, 0, [])
    device = {"name": "gpu-1-mig-0", "profile": "2g.20gb", "share": 0.25, "claim": None, "pods": []}
    card = {"name": "gpu-1", "uuid": "U", "model": claims.H100, "memoryGb": 81, "free": 0}
    assert shown["claimableCards"][1] == card | {"devices": [device]}
    assert (await asked(cli, "get", "queues"))["queues"][0]["used"]["nvidia.com/gpu"] == "1.25"

    answer = await asked(cli, "explain", "picky")
    assert (answer["planned"], answer["suggestions"]) == (True, [])
    assert "productName == 'B200'" in answer["message"]

    async def what_if(manifest):
        command = "simulate", "--from-cluster", "-f", "-"
        [fate] = (await asked(partial(cli, stdin=yaml.dump(manifest)), *command))["pods"]
        assert fate["devices"] == ["gpu.nvidia.com/n1/gpu-0"]
        return fate["boundAtSeconds"]

    assert 3400 < await what_if(queued_job("job", "default", pod("", **one))) <= 3601
    assert await what_if(pod("old", **one)) == 0

    assert (await examined(cli, cluster))[1]["devices"] == ["ok: Claims can get devices on 1 node."]
    await cluster.create(claims.resource_slice("n1", [part]) | {"metadata": {"name": "again"}})
    await cluster.create(pod("lost", **claims.from_template("absent")))
    monkeypatch.setattr("muster.cli.doctor.devices._PATIENCE_SECONDS", -1)
    pool, lost = (await examined(cli, cluster))[1]["devices"]
    assert "of n1, given a pool that lists device gpu-1-mig-0 twice" in pool
    assert lost.endswith(f"ResourceClaimTemplate 'absent', which does not exist: {ns}/lost.")

    # As under the viewer's role of a chart that knew no claims.
    groups = ["", "batch", "policy", *(kind.group for kind in kinds.CUSTOM)]
    rules = [{"apiGroups": groups, "resources": ["*"], "verbs": ["get", "list"]}]
    role = {"apiVersion": f"{RBAC}/v1", "kind": "ClusterRole", "metadata": {"name": ns}}
    await cluster.create(role | {"rules": rules})
    viewer = partial(cli, kubeconfig=await account(cluster, "viewer", "ClusterRole", ns))
    answer = await asked(viewer, "explain", "picky")
    assert answer["notes"] == ["No plan was made: you may not list deviceclasses.resource.k8s.io."]
    assert answer["message"] == answer["reported"]["message"]
    assert (await asked(viewer, "explain", "plain"))["planned"]
    assert "you may not list deviceclasses" in (await viewer("get", "gpus")).stderr
    assert (await examined(viewer, cluster))[1]["devices"][0].startswith("unknown: Not checked")


def config_map(name, **documents):
    data = {key: json.dumps(each) for key, each in documents.items()}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


async def test_stored_records_of_version_1_are_read(cluster, cli):
    """No service runs. The test writes what one of this release would have."""
    ns, now = cluster.namespace, time.time()
    record = {"version": 1, "schedulerNames": ["muster"], "config": {}, "identity": "a"}
    alive = record | {"leaderElect": False, "renewedAt": now, "laterField": 1}
    killed = record | {"leaderElect": True, "schedulerNames": ["old"]}
    stale = {"holderIdentity": "a", "renewTime": "2020-01-01T00:00:00.000000Z"}
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "spec": stale}
    broken = sliced_node("broken")
    inventory = {"v": 1, "cards": [], "problem": "no driver"}
    broken["metadata"]["annotations"] = {"muster.dev/gpu-inventory": json.dumps(inventory)}
    await cluster.create_all(
        [
            config_map(CONFIG_MAP, one=alive, two=alive, old=killed, future={"version": 2}),
            lease | {"metadata": {"name": "old"}},
            *nodes(1, 1),
            broken,
            pod("a", 2),
            pod("b", 2, metadata={"namespace": "default"}),
            pod("theirs", 0, scheduler="yunikorn"),
        ]
    )
    status, findings = await examined(cli, cluster)
    assert status == 1
    assert "has version 2, and this release reads 1" in findings["leader"][0]
    assert findings["leader"][3:] == [
        f"warning: Muster ({ns}/old) is not running: a has stopped renewing its Lease.",
        f"failed: {ns}/one, {ns}/two all answer to muster, and would overfill nodes.",
    ]
    assert findings["agents"] == ["failed: The agent serves no cards (no driver) on broken."]
    await cluster.patch("ConfigMap", CONFIG_MAP, {"data": {"future": None}})
    assert "No scheduler of that name shows any" in (await examined(cli, cluster))[1]["pods"][0]

    for heavy, position in ((ns, 2), ("default", 1)):
        tenants = [{"queue": "default", "namespace": heavy, "use": {"nvidia.com/gpu": 1}}]
        history = {"usage.json": {"version": 1, "at": now, "tenants": tenants}}
        await cluster.force_delete("ConfigMap", "one-usage")
        await cluster.create(config_map("one-usage", **history))
        answer = await asked(cli, "explain", "a")
        assert answer["place"]["position"] == position
    assert answer["notes"][0].startswith("Several Musters answer to muster")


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


async def test_they_warn_of_borrowing_work_that_one_eviction_would_fail(cluster, cli):
    async def running(name, team="guest", owner=None):
        record = {"plan": "p", "epoch": 1, "at": 1, "v": 1, "queue": team, "preemptible": True}
        keys = {"muster.dev/placement": json.dumps(record)}
        await cluster.create(pod(name, 1, nodeName="n1", annotations=keys, metadata=owner))

    ignore = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
    kueue = {"labels": {"kueue.x-k8s.io/queue-name": "main"}}
    await cluster.create_all([queue("owner", guarantee=2), queue("guest"), *nodes(1, 16)])
    for name, pods, options in [
        ("whole", 1, {"backoffLimit": 0}),
        ("part", 2, {"backoffLimit": 0}),
        ("retries", 2, {}),
        ("kueue", 1, {"backoffLimit": 0, "metadata": kueue}),
        ("policy", 1, {"backoffLimit": 0, "metadata": kueue, "podFailurePolicy": ignore}),
    ]:
        job = await cluster.create(queued_job(name, "guest", pods=pods, suspend=False, **options))
        for index in range(pods):
            await running(f"{name}-{index}", owner=owned_by("Job", name, job["metadata"]["uid"]))
    await running("bare")
    await running("guaranteed", "owner")
    await running("served", owner=owned_by("ReplicaSet", "web"))
    await running("torch", owner=owned_by("PyTorchJob", "net"))

    report = json.loads((await cli("doctor", "-n", cluster.namespace, "-o", "json")).stdout)
    warned = [each["objects"] for each in report["checks"] if each["check"] == "eviction"]
    names = sorted([name.partition("/")[2] for name in objects] for objects in warned)
    assert names == [["bare"], ["kueue-0"], ["part-0", "part-1"], ["torch"]]
    assert "podFailurePolicy" in (await cli("explain", f"{cluster.namespace}/kueue")).stdout
    assert "If evicted" not in (await cli("explain", f"{cluster.namespace}/policy")).stdout


def config_warnings(service):
    lines = map(json.loads, service.log.splitlines())
    return [line["advice"] for line in lines if line["level"] == "warning" and "advice" in line]


async def test_mistakes_in_queues_and_ways_round_a_limit_are_shown(cluster, cli):
    h100, gpu = "nvidia.com/gpu@H100", "nvidia.com/gpu"
    await cluster.start_muster()
    team = queue("team", limit={h100: 1, f"{gpu}s": 1}, reclaim="FairShare", namespaces=["*"])
    await cluster.create_all([team, queue("open", guarantee=9)])
    await cluster.create(node("n", gpus=8, labels={f"{gpu}.product": "NVIDIA-H100-PCIe"}))
    pods = [pod(f"p{n}", 1, labels={"muster.dev/queue": "team"}) for n in range(2)]
    await cluster.create_all([*pods, pod("plain", 2), pod("big", 9)])
    await cluster.create(pod("foreign", 1, scheduler="other", nodeName="n"))
    misspelt = f"No node offers '{gpu}s'. Did you mean {gpu}?"
    too_much = f"The queues are guaranteed 9 {gpu} in all, but the cluster has 8."

    async def is_shown():
        team, other = [await cluster.get(QUEUE, name) for name in ("team", "open")]
        assert team["spec"]["reclaim"] == "FairShare"
        assert team.get("status", {}).get("used", {}).get(h100) == "1"
        assert (team["status"]["waiting"], team["status"]["warnings"]) == (1, [misspelt])
        assert other.get("status", {}).get("warnings") == [too_much]
        assert (await cluster.get("Pod", "plain"))["spec"].get("nodeName")

    await eventually_passes(is_shown)
    opened, foreign, *warnings = (await examined(cli, cluster))[1]["queues"]
    assert opened.startswith("warning: Open to every namespace: open. ")
    assert f"GPUs: {cluster.namespace}/foreign. " in foreign
    assert warnings == [f"warning: open: {too_much}", f"warning: team: {misspelt}"]
    default = (await asked(cli, "get", "queues"))["queues"][0]
    assert (default["name"], default["used"][gpu], default["waiting"]) == ("default", "2", 1)

    await cluster.patch(QUEUE, "open", {"spec": {"guarantee": None}})

    async def is_cleared():
        assert "warnings" not in (await cluster.get(QUEUE, "open"))["status"]

    await eventually_passes(is_cleared)


async def test_doctor_repeats_the_warnings_also_for_a_queue_that_comes_later(cluster, cli):
    def as_findings(warnings):
        return [f"warning: Muster ({cluster.namespace}/muster): {each}" for each in warnings]

    service = await cluster.start_muster(config={"tiers": []})
    [victims] = await eventually(lambda: config_warnings(service))
    await eventually(lambda: cluster.get("ConfigMap", CONFIG_MAP))
    status, findings = await examined(cli, cluster)
    assert "no victim policy" in victims
    assert (status, findings["config"]) == (0, as_findings([victims]))

    await cluster.create_all([queue("a"), queue("b")])
    await eventually(lambda: len(config_warnings(service)) > 1)
    _, fair_share = config_warnings(service)
    assert "no fair share" in fair_share
    assert (await examined(cli, cluster))[1]["config"] == as_findings([victims, fair_share])


@pytest.mark.parametrize(
    ("record", "plugin", "finding"),
    [
        ({}, "packing", "no victim policy"),  # As the first release publishes it.
        ({}, "only-in-the-image", "not checked: cannot start plugin only-in-the-image"),
        ({"missingPolicies": ["victims"]}, "only-in-the-image", "no victim policy"),
    ],
)
async def test_doctor_reads_any_published_record(cluster, cli, record, plugin, finding):
    config = {"tiers": [{"plugins": [{"name": plugin}]}]}
    record = record | {"version": 1, "schedulerNames": ["muster"], "config": config}
    data = {"muster": json.dumps(record | {"identity": "one", "leaderElect": False})}
    header = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": CONFIG_MAP}}
    await cluster.create(header | {"data": data})
    [found] = (await examined(cli, cluster))[1]["config"]
    assert finding in found
