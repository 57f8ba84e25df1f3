"""The example plugin that watches a kind of its own and has a step with an undo."""

import json
from functools import partial

import anyio
import pytest
import yaml

from muster.kube.wire.publication import CONFIG_MAP
from tests.support.command import EXAMPLES, ROOT, install, muster
from tests.support.manifests import gang, nodes, pod
from tests.support.outcomes import bound, placements, waiting
from tests.support.waiting import eventually

FOLDER = EXAMPLES / "plugin" / "datasets"
CONFIG = ("--config", FOLDER / "config.yaml")
DATASET = "example.com/v1/Dataset"
IMAGES = {"apiVersion": "example.com/v1", "kind": "Dataset", "metadata": {"name": "images"}}
USES_IMAGES = {"example.com/dataset": "images"}


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return {"PYTHONPATH": str(install(EXAMPLES / "plugin", tmp_path_factory.mktemp("site")))}


async def define(cluster):
    definition = yaml.safe_load((FOLDER / "definition.yaml").read_text())
    if not await cluster.get(definition["kind"], definition["metadata"]["name"]):
        await cluster.create(definition)
    await cluster.path(DATASET)


async def command(cluster, env, *args, stdin=""):
    run = partial(muster, *args, "--kubeconfig", cluster.kubeconfig, "-ojson", env=env, stdin=stdin)
    result = await anyio.to_thread.run_sync(run)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


async def requests(cluster):
    return (await cluster.get(DATASET, "images")).get("spec", {}).get("requests", {})


def test_the_simulator_reads_the_kind_and_plays_the_step(env):
    result = muster("simulate", "-f", FOLDER / "objects.yaml", "-ojson", *CONFIG, env=env)
    train, typo = json.loads(result.stdout)["pods"]
    assert (train["node"], result.stderr) == ("n2", "")
    assert typo["reason"] == "Refused: Dataset default/imgaes does not exist."


async def test_a_gang_waits_for_the_kind_the_object_and_the_copies(pristine_cluster, env):
    cluster = pristine_cluster
    await cluster.create_all([*nodes(2, 1), *gang("g", [1, 1], annotations=USES_IMAGES)])
    await cluster.start_muster(*CONFIG, env=env)
    await waiting(cluster, "g-0", "Refused", "images does not exist")

    await define(cluster)
    await cluster.create_all([IMAGES | {"metadata": {"name": "unreadable"}, "status": 7}, IMAGES])
    await waiting(cluster, "g-0", "WaitingForVolumes", "is being copied")
    await cluster.patch(DATASET, "images", {"status": {"copies": {"n1": "Ready"}}})
    assert await placements(cluster) == {}
    await cluster.patch(DATASET, "images", {"status": {"copies": {"n2": "Ready"}}})
    await bound(cluster, "g-0", "g-1")
    assert await requests(cluster) == await placements(cluster)


async def test_the_steps_of_an_abandoned_plan_are_undone(cluster, env):
    await define(cluster)
    await cluster.create_all([*nodes(2, 1), IMAGES, *gang("g", [1, 1], annotations=USES_IMAGES)])
    await cluster.start_muster(*CONFIG, env=env)

    async def count_is(count):
        return len(await requests(cluster)) == count

    await eventually(partial(count_is, 2))
    await cluster.force_delete("Pod", "g-1")
    await eventually(partial(count_is, 0))
    assert await placements(cluster) == {}


async def test_without_the_rights_all_else_goes_on_and_doctor_says_so(cluster, env):
    await define(cluster)
    await cluster.force_delete_all("ConfigMap", fieldSelector=f"metadata.name={CONFIG_MAP}")
    chart = (ROOT / "charts/muster", "-n", cluster.namespace, "--show-only", "templates/rbac.yaml")
    rbac = await cluster.helm("template", "muster", *chart)
    await cluster.kubectl("create", "-f", "-", stdin=rbac.stdout)
    kubeconfig = await cluster.service_account_kubeconfig("muster")
    await cluster.create_all(
        [*nodes(1, 2), IMAGES, pod("plain", 1), pod("p", 1, annotations=USES_IMAGES)]
    )
    await cluster.start_muster(*CONFIG, env=env, kubeconfig=kubeconfig)
    await bound(cluster, "plain")
    await waiting(cluster, "p", "Refused", "cannot be read: RBAC does not let Muster list")

    home = ("--scheduler-namespace", cluster.namespace)
    checks = (await command(cluster, env, "doctor", *home))["checks"]
    rights = {each["status"]: each["objects"] for each in checks if each["check"] == "rbac"}
    missing = [f"{verb} datasets.example.com" for verb in ("list", "watch", "patch")]
    assert rights == {"ok": [], "warning": missing}
    checks = (await command(cluster, {}, "doctor", *home))["checks"]
    assert [each["status"] for each in checks if each["check"] == "rbac"] == ["unknown", "ok"]

    # The caller may list Datasets, so a copy of the cluster has them, beside those in the files.
    other = IMAGES | {"metadata": {"name": "other"}}
    pods = [pod(name, annotations={"example.com/dataset": name}) for name in ("images", "other")]
    what_if = ("simulate", "--from-cluster", "-f-", *home)
    outcome = await command(cluster, env, *what_if, stdin=json.dumps([other, *pods]))
    assert [each["node"] for each in outcome["pods"]] == ["n1", "n1"]
