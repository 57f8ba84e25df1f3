"""Maintenance windows, and capacity what-ifs that are checked against the real scheduler."""

import json
import time

import yaml

from muster.model.wire import timestamp
from muster.sandbox.definitions import minimal_definition
from tests.support.command import complaint
from tests.support.gangs import Gangs
from tests.support.manifests import gang, node, nodes, pod, queue, queued_job
from tests.support.operators import job_set, kind_of, role
from tests.support.sharing import on, work
from tests.support.waiting import eventually

QUEUE = "muster.dev/v1/Queue"
KEY = "muster.dev/maintenance"
FOUR = {"nvidia.com/gpu": "4"}


def partial_node(name, **fields):
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, **fields}


def what_if(cli, *manifests, flags=("-f-", "-ojson")):
    return cli("simulate", "--from-cluster", *flags, stdin=yaml.dump_all(manifests))


async def answer(command):
    result = await command
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def starts(report):
    """For each workload, in how many minutes it starts with the change, and without it."""
    keys = "startsAtSeconds", "withoutChangeSeconds"
    return {
        each["name"]: tuple(each[key] and round(each[key] / 600) * 10 for key in keys)
        for each in report["workloads"]
    }


def places(report):
    soon = (each for each in report["pods"] if each["node"] and each["boundAtSeconds"] < 300)
    return sorted(each["node"] for each in soon)


async def test_windows_of_nodes_and_of_the_config(cluster, cli, tmp_path):
    def at(hours):
        return timestamp(now + hours * 3600)

    def annotate(name, text):
        return cluster.patch("Node", name, {"metadata": {"annotations": {KEY: text}}})

    now, gangs, path = time.time(), Gangs(cluster), tmp_path / "config.yaml"
    window = {"name": "firmware", "from": at(2), "to": at(3), "nodeSelector": {"pool": "a"}}
    begun = {"name": "cables", "from": at(-1), "to": at(9), "nodeSelector": {"pool": "b"}}
    path.write_text(yaml.dump({"maintenance": {"windows": [window, begun]}}))
    await cluster.create_all([node("n1", labels={"pool": "a"}), node("n2"), node("n3")])
    await annotate("n2", f"{at(-1)}/{at(1)}")
    await annotate("n3", "tonight")
    await cluster.start_muster("--no-leader-elect", "--config", path)
    await cluster.create_all(
        [
            *gang("long", [2, 2], settings={"max-runtime": "5h"}, **on("n1")),
            *gang("short", [2, 2], settings={"max-runtime": "1h"}),
            pod("paused", 1, **on("n2")),
        ]
    )
    assert set((await gangs.bound("short", 2)).values()) == {"n1"}
    await gangs.waiting("long", "WaitingForMaintenance", f"'firmware' from {at(2)} to {at(3)}")
    await gangs.waiting("paused", "Unschedulable", "Node n2 is in the maintenance window")
    selector = {"namespace": "default", "fieldSelector": "reason=InvalidMaintenanceWindow"}
    (event,) = await eventually(lambda: cluster.list("Event", **selector))
    assert "'tonight' is not of the form FROM/TO" in event["message"]

    explained = await answer(cli("explain", "long", "-ojson"))
    assert abs(explained["expectedStart"]["inSeconds"] - 3 * 3600) < 300
    checks = json.loads((await cli("doctor", "-ojson")).stdout)["checks"]
    found = [(e["status"], e["objects"]) for e in checks if e["check"] == "maintenance"]
    assert found == [("warning", ["n3"]), ("ok", ["n2"]), ("warning", []), ("ok", ["n1"])]

    await cluster.create(node("n4", labels={"pool": "b"}))
    shown = (await answer(cli("get", "gpus", "-ojson")))["nodes"]
    assert [(e["freeGpus"], e["outage"]) for e in shown] == [(4, None), *[(0, "maintenance")] * 3]
    await cluster.force_delete("Node", "n4")

    await annotate("n2", f"{at(-1)}/{timestamp(end := int(time.time()) + 2)}")
    await gangs.bound("paused", 1)
    assert end <= time.time()

    (other := tmp_path / "other.yaml").write_text("maintenance: {leadTime: 1h}")
    report = await answer(what_if(cli, flags=("--config", other, "-ojson")))
    assert starts(report) == {"long": (0, 180)}
    other.replace(path)
    assert sorted((await gangs.bound("long", 2)).values()) == places(report)
    await gangs.bound("short", 2)


async def test_a_capacity_what_if_foretells_what_the_scheduler_does(cluster, cli):
    gangs, in_a = Gangs(cluster), {"muster.dev/queue": "a"}
    owner = job_set("set", role("w", 2, pod("", 2)), labels=in_a, suspend=True)
    definition = minimal_definition(owner["apiVersion"], "JobSet", namespaced=True)
    if not await cluster.get(definition["kind"], definition["metadata"]["name"]):
        await cluster.create(definition)
    await cluster.path(kind_of(owner))
    await cluster.create_all([*nodes(2, 4), queue("a", guarantee=4, limit=4), queue("b")])
    await cluster.create(queue("c", limit=1))
    await cluster.create(work("own", "a", 4, **on("n1")))
    await cluster.create(work("old", "b", 4, settings={"max-runtime": "1h"}, **on("n2")))
    cluster.start_kubelet()
    cluster.start_controllers(["job"])
    await cluster.start_muster("--no-leader-elect", "--gangs-from-owners")
    await gangs.bound("old", 1)
    await gangs.bound("own", 1)
    job = queued_job("job", "c", pod("", 2), pods=2)
    await cluster.create_all([work("next", "b", 4), work("huge", "b", 16), job, owner])
    await gangs.waiting("huge", "Unschedulable")
    never = dict.fromkeys(["huge", "job", "set"], (None, None))

    cordon = partial_node("n2", spec={"unschedulable": True})
    report = await answer(what_if(cli, cordon))
    assert (starts(report), report["evicted"]) == (never | {"next": (None, 60)}, [])
    reasons = {each["name"]: each["reason"] for each in report["workloads"]}
    assert "1 node(s) were unschedulable" in reasons["next"]
    assert reasons["set"].startswith("WaitingForQuota")

    # Had the labels or the capacity of this node been wiped, nothing would start on it.
    taint = {"key": "repair", "effect": "NoExecute"}
    relabelled = partial_node("n2") | {"metadata": {"name": "n2", "labels": {"rack": "a"}}}
    report = await answer(what_if(cli, relabelled, partial_node("n1", spec={"taints": [taint]})))
    assert places(report) == ["n2", "n2"]  # The quota that the taint frees goes to the JobSet.
    evicted = {each["name"]: each["reason"].partition(":")[0] for each in report["evicted"]}
    assert evicted == {"own": "TaintManagerEviction", "old": "Preempted"}

    added = node("n3", gpus=4)
    report = await answer(what_if(cli, cordon, added))
    assert starts(report) == never | {"next": (0, 60)}
    await cluster.patch("Node", "n2", cordon)
    await cluster.create(added)
    assert [*(await gangs.bound("next", 1)).values()] == places(report)

    edited = await cluster.get(QUEUE, "c")
    edited["spec"] |= {"guarantee": FOUR, "limit": FOUR}
    report = await answer(what_if(cli, edited))
    assert starts(report) == never | {"job": (0, None)}
    assert [(each["name"], each["changed"]) for each in report["evicted"]] == [("next", True)]
    table = (await what_if(cli, edited, flags=["-f-"])).stdout
    headings = [line.split("  ")[0] for line in table.splitlines() if "REASON" in line]
    assert headings == ["STARTS", "EVICTED", "STILL WAITS"]
    await cluster.patch(QUEUE, "c", {"spec": edited["spec"]})
    assert sorted((await gangs.bound("job", 2)).values()) == places(report)
    await gangs.bound("next", 0)
    await gangs.bound("old", 1)

    # The JobSet gets the node that is uncordoned, once the pod there has ended.
    opened = partial_node("n2", spec={"unschedulable": False})
    report = await answer(what_if(cli, queue("a", guarantee=4, limit=8), opened))
    assert starts(report) == {"huge": (None, None), "set": (60, None)}
    assert {each["node"] for each in report["pods"]} == {"n2", None}

    assert "so loses its spec.guarantee" in (await what_if(cli, queue("a", limit=8))).stderr
    assert "changes nothing" in (await what_if(cli, await cluster.get("Node", "n1"))).stderr
    for manifest, words in [
        (partial_node("n9", spec={"unschedulable": True}), "has no Node of this name"),
        (partial_node("n1", spec={"cordon": True}), "a Node has no field 'spec.cordon'"),
        (partial_node("n1", spec=[]), "its spec is not a mapping"),
        (queue("a", limit="lots"), "Queue 'a': 'lots'"),
        (partial_node("web") | {"kind": "Service"}, "no other object that scheduling reads"),
    ]:
        result = await what_if(cli, manifest)
        result.stderr = result.stderr.removeprefix("muster: ignoring 1 of kind Service (v1)\n")
        assert words in complaint(result)
