"""`muster doctor`, on a real API server."""

import json
import time

import pytest

from muster.kube.wire.publication import CONFIG_MAP
from tests.support.asking import asked, config_map, examined
from tests.support.manifests import (
    node,
    nodes,
    owned_by,
    pod,
    queue,
    queued_job,
    sliced_node,
)
from tests.support.waiting import eventually, eventually_passes

QUEUE = "muster.dev/v1/Queue"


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
