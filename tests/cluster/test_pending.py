"""The place and the expected start that a leader publishes, as a tenant and an admin see them."""

import json
from functools import partial

from muster.kube.wire.tenant_status import CONFIG_MAP
from tests.support.asking import account, asked, bound
from tests.support.broken_plugins import entry_points
from tests.support.manifests import gang, node, pod, pod_group, queue, queued_job
from tests.support.teams import add_namespace
from tests.support.waiting import eventually_passes

KEY = "pending.muster"
TEAM = {"muster.dev/queue": "team"}
HOUR = {"muster.dev/max-runtime": "1h"}
VIEW = "system:aggregate-to-view"  # All the rules of the stock role `view`.
TIER = {"plugins": [{"name": each} for each in ("site", "priority", "fairshare")]}
NAMES = "--no-leader-elect", "--scheduler-name=muster", "--scheduler-name=volcano"


def hour_long(name, labels=None, **options):
    return pod(name, 2, labels=TEAM | (labels or {}), annotations=HOUR, **options)


def places(report):
    """Each as its kind, its name, its position and the hours until it starts."""
    return [
        (e["kind"], e["name"], e["position"], (s := e["startsInSeconds"]) and round(s / 3600))
        for e in report["pending"]
    ]


async def test_a_tenant_sees_what_the_leader_has_published(cluster, cli, tmp_path):
    ns, other = cluster.namespace, await add_namespace(cluster, "other")
    kubeconfig = await account(cluster, "tenant", "ClusterRole", VIEW, scope="Role")
    tenant = partial(cli, kubeconfig=kubeconfig)
    closed = node("n0", gpus=2, labels={"closed": ""})
    await cluster.create_all([closed, node("n1", gpus=2), queue("team", limit=2), hour_long("old")])
    start = partial(
        cluster.start_muster,
        *NAMES,
        config={"tiers": [TIER]},
        env=entry_points(tmp_path, "site", "tests.support.site_plugin:Site"),
    )
    service = await start()
    await bound(cluster, "old")
    await cluster.create_all(
        [
            queued_job("sweep", "team", hour_long("")),
            *gang("train", [1, 1], labels=TEAM, annotations=HOUR),
            hour_long("rush", {"urgent": ""}),
            hour_long("secret", metadata={"namespace": other}),
            *gang("short", [1], quorum=2, labels=TEAM),
            pod("picky", 1, nodeSelector={"closed": ""}),
            pod_group("volcano", "later", 1, queue="team", minResources={"nvidia.com/gpu": "2"}),
        ]
    )
    expected = [
        ("Pod", "picky", 1, None),  # The site's filter keeps it off the only node that it selects.
        ("Pod", "secret", 1, 1),
        ("Pod", "rush", 2, 2),
        ("Job", "sweep", 3, 3),
        ("Gang", "train", 4, 4),
        ("PodGroup", "later", 5, 5),
        ("Gang", "short", None, None),
    ]

    async def all_are_listed():
        report = await asked(cli, "get", "pending", "-A")
        assert (places(report), report["notes"]) == (expected, [])
        assert "InLine" not in [each["reason"] for each in report["pending"]]

    await eventually_passes(all_are_listed)
    stored = (await cluster.get("ConfigMap", CONFIG_MAP))["data"][KEY]
    assert other not in stored
    assert "secret" not in stored
    await cluster.create(pod("bystander"))
    await bound(cluster, "bystander")

    own = await asked(tenant, "get", "pending")
    assert places(own) == [each for each in expected if each[1] != "secret"]
    table = await tenant("get", "pending")
    row = table.stdout.splitlines()[4].split()
    assert (row[:6], row[-1]) == (["team", "4/5", "Gang", "train", "2", "2"], "WaitingForQuota")
    [note] = table.stderr.splitlines()
    assert note.startswith("muster: Muster published these figures ")

    for name, position in (("train-1", 4), ("job/sweep", 3)):
        result = await tenant("explain", name)
        assert f"{position} of 5 in the queue team\nStarts:" in result.stdout
        assert "Muster published this " in result.stdout
        assert (result.stderr, "may not" in result.stdout) == ("", False)
    answer = await asked(cli, "explain", "rush")  # An admin, who lacks the site's plugin.
    assert (answer["planned"], answer["place"]["position"]) == (False, 2)
    assert 7000 < answer["expectedStart"]["inSeconds"] <= 7201
    assert answer["publishedAt"]
    assert (await cluster.get("ConfigMap", CONFIG_MAP))["data"][KEY] == stored  # It has its time.

    front = {"front": {"namespace": ns, "name": "train"}}
    await cluster.patch("muster.dev/v1/Queue", "team", {"spec": front})

    async def train_is_first():
        assert places(await asked(tenant, "get", "pending"))[1] == ("Gang", "train", 1, 1)

    await eventually_passes(train_is_first)
    await cluster.force_delete("Pod", "old")
    await bound(cluster, "train-1")

    service.kill()
    await cluster.force_delete("Pod", "secret", namespace=other)
    await cluster.create(hour_long("late"))
    own = await asked(tenant, "get", "pending")
    assert places(own)[-1] == ("Pod", "late", None, None)
    assert "train" not in [each["name"] for each in own["pending"]]
    assert "no position is published for 1 workload" in own["notes"][-1]

    await start()

    async def the_old_list_is_gone():
        assert not (await cluster.get("ConfigMap", CONFIG_MAP, namespace=other)).get("data")

    await eventually_passes(the_old_list_is_gone)


async def test_a_forged_or_cut_list_is_only_text_and_hides_nothing(cluster, cli):
    first, _ = await cluster.create_all([pod("first", 1), pod("second", 1)])
    entry = {"kind": "Pod", "name": "first", "uid": first["metadata"]["uid"], "queue": "\x1b[2J"}
    entry |= {"reason": "[b]", "since": 0, "pods": 1, "position": 1, "length": 2}
    cut = {"version": 1, "at": 0, "schedulerNames": ["muster"], "total": 2, "waiting": [entry]}
    header = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": CONFIG_MAP}}
    await cluster.create(header)
    for text, note in {
        "{": "cannot be read: it is damaged",
        json.dumps(cut | {"version": 2}): "it has version 2, and this release reads 1",
        json.dumps(cut | {"at": 10**30}): "cannot be read: it is damaged",
        json.dumps(cut): "only the first 1 of the 2 workloads",
    }.items():
        await cluster.patch("ConfigMap", CONFIG_MAP, {"data": {KEY: text}})
        result = await cli("get", "pending")
        assert [line.split()[3] for line in result.stdout.splitlines()[1:]] == ["first", "second"]
        assert note in result.stderr
    assert result.stdout.splitlines()[1].split()[:2] == [r"\x1b[2J", "1/2"]
