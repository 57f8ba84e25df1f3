"""A package that uses all of the released plugin API, installed and found by entry point."""

import json
from pathlib import Path

import pytest

from tests.compat.scene import serve_definitions
from tests.support.command import in_this_process, install, on_the_path
from tests.support.gangs import kind_of
from tests.support.manifests import (
    gang,
    member_of,
    node,
    pod,
    pod_group,
    queue,
    queued_job,
    resource_quota,
    slice_of,
    sliced_node,
)
from tests.support.outcomes import bound, waiting
from tests.support.storage import SELECTED_NODE, claim, volume
from tests.support.waiting import eventually_passes

PACKAGE = Path(__file__).with_name("plugin")
CONFIG = ("--config", PACKAGE / "config.yaml")
LATER = {"creationTimestamp": "2030-01-01T00:01:00Z"}


def marked(*labels):
    return {"labels": dict.fromkeys(labels, "yes")}


def of(queue):
    return {"labels": {"muster.dev/queue": queue}}


def rack(name, rack, gpus=1):
    return node(name, gpus=gpus, labels={"rack": rack})


def quarter(name, *labels):
    return pod(name, requests=slice_of(4), **marked(*labels))


# For each use of the API: manifests, and for each pod its node or the words of its reason.
STORIES = {
    "gang order": (
        [node("a", gpus=1), pod("first", 1), pod("second", 1, **marked("urgent"))],
        {"first": "Unschedulable", "second": "a"},
    ),
    "tenant order": (
        [
            *(node("a", gpus=1), queue("common"), queue("favoured", limit=8)),
            *(pod("first", 1, **of("common")), pod("second", 1, **of("favoured"))),
        ],
        {"first": "Unschedulable", "second": "a"},
    ),
    "victim price, and a wrapped action": (
        [
            *(node("a", gpus=1), node("b", gpus=1)),
            pod("cheap", 1, nodeName="a", **marked("precious")),
            pod("dear", 1, nodeName="b", priority=5),
            pod("high", 1, priority=9, metadata=LATER),
        ],
        {"high": "b"},
    ),
    "subsets": (
        [
            *(rack("a", "r1", 2), rack("b", "r2", 8), rack("c", "r3", 1)),
            *gang("g", [1, 1], **marked("one-rack")),
        ],
        {"g-0": "b", "g-1": "b"},
    ),
    "pre-predicate": (
        [node("a"), pod("p", requests={"cpu": 2}, **marked("banned"))],
        {"p": "Refused: p may not have 2000 millicores in default."},
    ),
    "predicate on the node": (
        [node("a", **marked("fault")), pod("p", **marked("careful"))],
        {"p": "1 node(s) had a GPU fault"},
    ),
    "predicate on room": (
        [node("a", gpus=2), *(pod(name, 1, **marked("headroom")) for name in "pq")],
        {"p": "a", "q": "1 node(s) had no GPU to spare"},
    ),
    "predicate on a row, which has held pods too": (
        [
            node("a", gpus=1),
            *gang("g", [1, 1], settings={"mode": "NonStrict", "wait-time": "1h"}),
            pod("p", metadata=LATER, **marked("alone")),
        ],
        {"p": "a at 3600"},
    ),
    "predicate on the catalog": (
        [
            *(node("a"), node("b"), pod("p", **marked("invited"))),
            {
                "apiVersion": "v1",
                "kind": "Namespace",
                "metadata": {"name": "default", "labels": {"node": "b"}},
            },
        ],
        {"p": "b"},
    ),
    "predicate on a domain": (
        [rack("a", "r4", 2), rack("b", "r4", 2), *gang("g", [1] * 3, **marked("thirsty"))],
        {"g-0": "a rack with no power to spare"},
    ),
    "predicate that another member relaxes": (
        [
            *(rack("a", "r5", 1), rack("b", "r6", 2)),
            *gang("g", [1], quorum=2, **marked("follower")),
            *gang("g", [1], quorum=2, first=1, **marked("leader")),
        ],
        {"g-0": "b", "g-1": "b"},
    ),
    "node order": (
        [node("a"), node("b", **marked("cool")), pod("p", 1, **marked("hot"))],
        {"p": "b"},
    ),
    "batch node order": (
        [node("a", gpus=1), node("b", gpus=8), pod("p", 1, **marked("roomy"))],
        {"p": "b"},
    ),
    "map and reduce": (
        [
            *(node(name, labels={"tariff": tariff}) for name, tariff in ["a9", "b1", "c5"]),
            pod("p", 1, **marked("thrifty")),
        ],
        {"p": "b"},
    ),
    "cards": (
        [sliced_node("a", 2), quarter("p"), quarter("q", "private"), quarter("r", "private")],
        {"p": "a card 1", "q": "a card 0", "r": "1 node(s) had only shared cards"},
    ),
    "pre-bind": (
        [
            *(node("a"), claim("there")),
            *(pod(name, labels={"needs-claim": name}) for name in ("there", "forbidden")),
        ],
        {"there": "a", "forbidden": "That claim is forbidden."},
    ),
    "an action's own plan": (
        [node("a"), node("b", gpus=1), *gang("g", [1, 1], **marked("direct"))],
        {"g-0": "b", "g-1": "a"},
    ),
    "an action's own refusals": (
        [
            *(node("a", gpus=1), pod("big", 2, **marked("direct"))),
            pod("p", requests={"cpu": 1}, **marked("direct", "banned")),
            *gang("g", [0] * 3, **marked("direct")),
        ],
        {"big": "Unschedulable: No direct way.", "p": "may not have", "g-0": "too many pods"},
    ),
    "tenant name": (
        [node("a"), queue("closed", limit=0), pod("moved", 1), queued_job("moved-job", "default")],
        {"moved": "Queue closed has no room", "moved-job-0": "Queue closed has no room"},
    ),
    "score": (
        [node("a"), queue("one", limit=1), queued_job("older", "one"), queued_job("scored", "one")],
        {"older-0": "WaitingForQuota", "scored-0": "a"},
    ),
    "pre-filter": (
        [node("a"), pod("early"), queued_job("early-job", "default"), pod("broken")],
        {
            "early": "Refused: The Gang is refused early.",
            "early-job-0": "The Job is refused early.",
            "broken": "The plugin cannot tell.",
        },
    ),
    "filter": (
        [node("a"), queue("two", limit=2), *(queued_job(f"halved{n}", "two") for n in "12")],
        {
            "halved1-0": "a",
            "halved2-0": "no room for 2 nvidia.com/gpu: it uses 1 of its limit of 2",
        },
    ),
    "a unit's figures": (
        [
            resource_quota("q", {"pods": 1000}),
            queued_job(
                "described",
                "default",
                gang("", [1], quorum=2, settings={"pod-group": "d"}, requests={"cpu": 1})[0],
                3,
            ),
        ],
        {
            "described-0": "cpu 2000, gpus 2+1, pods 2+1, scopes NotBestEffort NotTerminating, "
            "quota 0/1000"
        },
    ),
    "pre-dequeue": (
        [node("a"), pod("late"), queued_job("late-job", "default")],
        {"late": "WaitingForQuota: Not yet, nor soon.", "late-job-0": "Not yet, nor soon."},
    ),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with on_the_path(install(PACKAGE, tmp_path_factory.mktemp("site"))) as site:
        yield site


@pytest.mark.parametrize("story", STORIES)
def test_it_has_its_effect_in_a_simulation(site, story, monkeypatch, capsys):
    manifests, outcomes = STORIES[story]
    arguments = "simulate", "-f-", "-ojson", *CONFIG
    result = in_this_process(monkeypatch, capsys, arguments, json.dumps(manifests))
    assert result.returncode == 0, result.stderr
    pods = {each["name"]: each for each in json.loads(result.stdout)["pods"]}
    for name, expected in outcomes.items():
        fate = pods[name]
        place = fate["node"]
        if place:
            assert expected in (
                place,
                f"{place} card {fate['gpu']}",
                f"{place} at {fate['boundAtSeconds']:g}",
            ), fate
        else:
            assert len(expected) > 1, fate
            assert expected in fate["reason"]


async def test_its_steps_annotations_and_wake_hints_work_in_the_service(pristine_cluster, site):
    cluster = pristine_cluster
    await serve_definitions(cluster, ["godel"])
    other = await cluster.create(pod_group("godel", "other", 1))
    await cluster.create_all([node("n1"), volume("disk"), claim("first"), claim("second")])
    await cluster.create(pod_group("godel", "g", 1))
    await cluster.start_muster(*CONFIG, env={"PYTHONPATH": str(site)})
    member = pod("p", **member_of("godel", "g"))
    member["metadata"]["labels"] |= {"steps": "yes", "needs-claim": "third"}
    member["metadata"]["annotations"] = member["metadata"]["annotations"] | {
        "example.com/uid": other["metadata"]["uid"]
    }
    await cluster.create(member)

    async def annotations(kind, name):
        return (await cluster.get(kind, name))["metadata"].get("annotations", {})

    async def steps_are_done():
        assert "slices.muster.dev/7gb" in await annotations("Node", "n1")
        lock = "godel.bytedance.com/podgroup-final-op-lock"
        assert lock in await annotations(kind_of("godel"), "other")
        assert (await cluster.get("Pod", "p"))["status"].get("nominatedNodeName") == "n1"
        disk = await cluster.get("PersistentVolume", "disk")
        assert disk["spec"].get("claimRef", {}).get("name") == "first"
        assert (await annotations("PersistentVolumeClaim", "second")).get(SELECTED_NODE) == "n1"

    await eventually_passes(steps_are_done)
    await waiting(cluster, "p", "Refused", "The claim third does not exist yet.")
    await cluster.create(claim("third"))
    await bound(cluster, "p")
    assert (await annotations("Pod", "p"))["example.com/planned"] == "1 on n1"

    await cluster.create(pod("guest", **marked("invited")))
    await waiting(cluster, "guest", "Unschedulable", "did not invite the namespace")
    await cluster.patch("Namespace", cluster.namespace, {"metadata": {"labels": {"node": "n1"}}})
    await bound(cluster, "guest")
