"""`muster simulate --from-cluster`, on a real API server."""

import json
from functools import partial

import yaml

from muster.kube.wire.publication import CONFIG_MAP
from tests.support.asking import asked, bound
from tests.support.command import complaint
from tests.support.gangs import priority_class
from tests.support.manifests import (
    nodes,
    owned_by,
    pod,
    queue,
    queued_job,
)

HOUR = {"muster.dev/max-runtime": "1h"}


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
