"""The example plugin, installed as a package of its own and found by entry point."""

import json

import pytest

from tests.support.command import EXAMPLES, install, muster
from tests.support.manifests import gang, node, pod
from tests.support.outcomes import bound, waiting
from tests.support.waiting import eventually

CONFIG = ("--config", EXAMPLES / "plugin" / "config.yaml")


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return {"PYTHONPATH": str(install(EXAMPLES / "plugin", tmp_path_factory.mktemp("site")))}


def site_node(name, **labels):
    return node(name, labels={f"example.com/{key}": value for key, value in labels.items()})


def logged(service, event):
    return [line for line in map(json.loads, service.log.splitlines()) if line["event"] == event]


async def test_its_predicates_annotation_and_action_work_in_the_service(cluster, env):
    racked = [site_node("a1", rack="a"), site_node("a2", rack="a")]
    await cluster.create_all([*racked, site_node("hot", cooling="failed"), *gang("g", [3, 3])])
    service = await cluster.start_muster(*CONFIG, env=env)
    assert set(await bound(cluster, "g-0", "g-1")) <= {"a1", "a2"}
    assert (await cluster.get("Pod", "g-0"))["metadata"]["annotations"][
        "example.com/watts"
    ] == "1500"
    assert [line["watts"] for line in logged(service, "power planned")] == [3000]

    await cluster.create(pod("thirsty", gpus=3))
    message = await waiting(cluster, "thirsty", "Unschedulable", "rack with no power to spare")
    assert "1 node(s) had failed cooling" in message
    await cluster.patch("Node", "hot", {"metadata": {"labels": {"example.com/cooling": "air"}}})
    assert await bound(cluster, "thirsty") == ["hot"]

    await cluster.create_all(gang("big", [5, 4]))
    await waiting(cluster, "big-0", "Refused", "over 8 GPUs needs the annotation")
    approval = {"metadata": {"annotations": {"example.com/approved-by": "ada"}}}
    await cluster.patch("Pod", "big-0", approval)
    await waiting(cluster, "big-0", "Unschedulable")
    await cluster.force_delete("Pod", "g-0")
    await cluster.force_delete("Pod", "g-1")
    assert (await bound(cluster, "big-0", "big-1")).count("hot") == 1


async def test_a_plugin_that_raises_fails_one_cycle_by_name(cluster, env):
    await cluster.create_all([site_node("n1", tariff="cheap"), pod("gpu", gpus=1), pod("cpu")])
    service = await cluster.start_muster(*CONFIG, env=env)
    await waiting(cluster, "gpu", "SchedulerError", "Plugin rackpower failed: ValueError")
    await bound(cluster, "cpu")
    failure, *_ = await eventually(lambda: logged(service, "cycle failed"))
    assert "rack_power.py" in failure["exception"]

    await cluster.patch("Node", "n1", {"metadata": {"labels": {"example.com/tariff": "12"}}})
    assert await bound(cluster, "gpu") == ["n1"]


def test_its_scores_put_the_tariff_before_the_cooling(env):
    manifests = [
        site_node("dear", tariff="30", cooling="liquid"),
        site_node("cheap-air", tariff="10"),
        site_node("cheap-liquid", tariff="10", cooling="liquid"),
        *(pod(f"p{index}", gpus=8) for index in range(3)),
    ]
    result = muster("simulate", "-f-", "-ojson", *CONFIG, stdin=json.dumps(manifests), env=env)
    places = [each["node"] for each in json.loads(result.stdout)["pods"]]
    assert places == ["cheap-liquid", "cheap-air", "dear"]
