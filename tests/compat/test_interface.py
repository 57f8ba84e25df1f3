"""The release's flags, import paths, JSON, routes and metrics. Each may grow, and none may go."""

import importlib
import json

import anyio
import pytest

from tests.compat import scene
from tests.compat.record import flags_in
from tests.support.command import in_this_process, muster
from tests.support.manifests import node, pod
from tests.support.outcomes import bound
from tests.support.service import MUSTER

INTERFACE = scene.released("interface")
# Their values are wording, or differ from one run to the next.
UNSTABLE = {
    *("message", "text", "at", "inSeconds", "createTime", "scheduleCycle"),
    *("childrenScheduleRoundMap", "trace_id", "start_ns", "end_ns", "plugin_seconds"),
    *("plan", "run", "peers", "until"),
}


def covers(now, then):
    """Whether `now` has all that `then` has. Lists may have grown, and be in another order."""
    if isinstance(then, dict) and isinstance(now, dict):
        return all(key in now and (key in UNSTABLE or covers(now[key], then[key])) for key in then)
    if isinstance(then, list) and isinstance(now, list):
        return all(any(covers(each, old) for each in now) for old in then)
    return now == then


def assert_covers(now, then):
    assert covers(now, then), f"released: {json.dumps(then)}\nnow: {json.dumps(now)}"


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_every_flag_is_still_there(command, monkeypatch, capsys):
    shown = in_this_process(monkeypatch, capsys, [*command.split(), "--help"])
    assert set(INTERFACE["flags"][command]) <= set(flags_in(shown.stdout))


@pytest.mark.parametrize("path", INTERFACE["imports"])
def test_every_name_is_still_under_its_import_path(path):
    module = importlib.import_module(path)
    assert [name for name in INTERFACE["imports"][path] if not hasattr(module, name)] == []


def test_the_stored_cluster_is_simulated_as_the_release_simulates_it():
    def without_wording(result):
        pods = [
            each | {"reason": (each["reason"] or "").partition(":")[0]} for each in result["pods"]
        ]
        return result | {"pods": pods}

    now = json.loads(muster("simulate", "-f", scene.RELEASED / "objects.json", "-ojson").stdout)
    assert_covers(without_wording(now), without_wording(INTERFACE["simulate"]))


def written(objects):
    """By object, what Muster wrote on it, less what differs from one run to the next."""
    found = {}
    for each in objects:
        annotations = each["metadata"].get("annotations", {})
        status = each.get("status", {})
        found[f"{each['kind']}/{each['metadata']['name']}"] = {
            "annotations": sorted(annotations),
            "record": json.loads(annotations.get("muster.dev/placement", "null")),
            "inventory": json.loads(annotations.get("muster.dev/gpu-inventory", "null")),
            "status": status if each["kind"] == "Queue" else status.get("phase"),
            "data": {key: sorted(json.loads(text)) for key, text in each.get("data", {}).items()},
        }
    return found


async def test_the_service_stores_prints_and_serves_all_that_the_release_does(pristine_cluster):
    objects, outputs = await scene.play(pristine_cluster, MUSTER)
    stored = written(objects)
    for name, then in written(scene.released("objects")).items():
        assert_covers({name: stored.get(name)}, {name: then})

    expected = scene.released("outputs")
    # Whether the half-bound gang's bind is in flight or has just failed is a matter of timing.
    expected[f"{scene.SUMMARIES}/gangs"]["default/half"] = {"onceResourceSatisfied": False}
    del expected["get gangs"]["gangs"][0]["reason"]
    # The gang's pods may have reached the scheduler together, so it need not have waited.
    del expected["/traces/default/pair"][0]
    for name, then in expected.items():
        assert_covers({name: outputs[name]}, {name: then})


async def test_the_releases_published_config_and_usage_history_are_read(pristine_cluster):
    cluster = pristine_cluster
    maps = [each for each in scene.released("objects") if each["kind"] == "ConfigMap"]
    *_, before = await cluster.create_all(
        each | {"metadata": {"name": each["metadata"]["name"]}} for each in maps
    )
    await cluster.create(node("n1"))
    arguments = "simulate", "--from-cluster", "--kubeconfig", cluster.kubeconfig, "-f-", "-ojson"
    stdin = json.dumps(pod("p", scheduler="legacy"))
    result = await anyio.to_thread.run_sync(lambda: muster(*arguments, stdin=stdin))
    assert [each["node"] for each in json.loads(result.stdout)["pods"]] == ["n1"]

    # A half-life of a century keeps the recorded use from fading away.
    service = await cluster.start_muster(config={"coordinator": {"usageHalfLife": "876000h"}})
    await cluster.create(pod("p"))
    await bound(cluster, "p")
    assert await service.terminate() == 0
    data = (await cluster.get("ConfigMap", "muster-usage"))["data"]
    usage = json.loads(data["usage.json"])
    assert "unreadable" not in data
    assert data != before["data"]
    assert {"research", "gaps"} <= {each["queue"] for each in usage["tenants"]}
