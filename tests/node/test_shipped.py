"""The built image and the chart, from install to uninstall, under the real controllers."""

import asyncio
import os
from pathlib import Path

import anyio
import pytest
import yaml

from muster.sandbox.binaries import find_binary
from tests.node.image import REPOSITORY, TAG
from tests.node.isolate import BUILT_IMAGE
from tests.node.machine import CARDS_GB, LOG_TAIL
from tests.node.workloads import assert_delivered, mixed_gang, pod, start, started
from tests.support.command import ROOT
from tests.support.manifests import pod_group, queue, slice_of
from tests.support.waiting import eventually, eventually_passes

pytestmark = pytest.mark.skipif(BUILT_IMAGE not in os.environ, reason="no image was built")

NAMESPACE = "muster-system"
CHART = ROOT / "charts" / "muster"
VALUES = {
    "image": {"repository": REPOSITORY, "tag": TAG, "pullPolicy": "Never"},
    "agent": {"pretendGpus": list(CARDS_GB)},
}
CONTROLLERS = "daemonset,deployment,garbagecollector,replicaset,resourcequota"
POD_GROUP = "scheduling.x-k8s.io/v1alpha1/PodGroup"


@pytest.fixture
def helm(plane, machine):
    """Makes the node part of a whole cluster, and shows the logs of what was installed in it."""
    machine.start_pod_network()
    for name, *flags in (
        ("kube-scheduler",),
        (
            "kube-controller-manager",
            f"--controllers={CONTROLLERS},root-ca-cert-publisher",
            f"--root-ca-file={plane.certificate}",
        ),
    ):
        common = (f"--kubeconfig={plane.kubeconfig}", "--leader-elect=false", "--secure-port=0")
        plane.workspace.start(name, [find_binary(name), *common, *flags])
    machine.load_image(os.environ[BUILT_IMAGE])
    binary = find_binary("helm")
    environment = {"HOME": str(plane.workspace.directory), "KUBECONFIG": str(plane.kubeconfig)}

    async def run(command, *arguments, values=None):
        done = await anyio.run_process(
            [binary, command, "muster", *arguments, f"--namespace={NAMESPACE}"],
            input=values and yaml.safe_dump(values).encode(),
            env=environment,
            check=False,
        )
        assert done.returncode == 0, done.stderr.decode()

    yield run
    for name, text in logs().items():
        print(f"--- {name} ---\n{text[-LOG_TAIL:]}")


def logs():
    return {str(log): log.read_text() for log in Path("/var/log/pods").glob(f"{NAMESPACE}_*/*/*")}


async def rolled_out(cluster, replaced=()):
    """The release's pods, once they are ready, have never restarted, and are all new."""

    async def ready():
        pods = await cluster.list("Pod", namespace=NAMESPACE)
        assert sorted(each["spec"]["containers"][0]["name"] for each in pods) == [
            "agent",
            "muster",
            "muster",
        ]
        for each in pods:
            assert name_of(each) not in map(name_of, replaced)
            statuses = each["status"].get("containerStatuses", ())
            if any(status["restartCount"] for status in statuses):
                pytest.fail(f"{name_of(each)} has restarted: {statuses}")
            assert [status["ready"] for status in statuses] == [True], each["status"]
        return pods

    return await eventually_passes(ready, within_seconds=180)


def name_of(manifest):
    return manifest["metadata"]["name"]


def process_of(machine, pod):
    (status,) = pod["status"]["containerStatuses"]
    return Path("/proc", machine.processes_of(status["containerID"].partition("://")[2])[0])


def assert_confined(machine, pods):
    for each in pods:
        process = process_of(machine, each)
        assert os.statvfs(process / "root").f_flag & os.ST_RDONLY
        status = (process / "status").read_text()
        assert "CapEff:\t0000000000000000" in status
        assert ("Uid:\t65532" in status) == (each["spec"]["containers"][0]["name"] == "muster")


async def assert_leads(cluster, pods):
    lease = await cluster.get("Lease", "muster", namespace=NAMESPACE)
    assert lease["spec"]["holderIdentity"].partition("_")[0] in map(name_of, pods)


def assert_nothing_was_refused():
    texts = logs().values()
    assert any('"event":"leading"' in text for text in texts)
    for text in texts:
        for sign in ('"level":"error"', "Traceback", "forbidden", "Read-only file system"):
            assert sign not in text


async def assert_undisturbed(cluster, machine, pods):
    async def all_run():
        for before in pods:
            now = await cluster.get("Pod", name_of(before))
            assert now["metadata"]["uid"] == before["metadata"]["uid"]
            assert "deletionTimestamp" not in now["metadata"]
            assert now["status"]["phase"] == "Running"
            for status in now["status"]["containerStatuses"]:
                assert machine.processes_of(status["containerID"].partition("://")[2])
                assert len(machine.runs_of(now, status["name"])) == 1

    await eventually_passes(all_run)


async def test_the_release_schedules_gangs_and_its_upgrade_and_removal_lose_none(
    cluster, machine, helm
):
    await helm("install", CHART, "--create-namespace", "--values=-", values=VALUES)
    installed = await rolled_out(cluster)
    assert_confined(machine, installed)
    await cluster.create(queue("team", namespaces=["default"]))
    first = await start(cluster, machine, mixed_gang(machine, "first"))
    assert_delivered(machine, first)
    await assert_leads(cluster, installed)

    # This gang lacks a member until the upgrade is over.
    await cluster.create(pod_group("scheduler-plugins", "second", 2))
    early, late = (pod(machine, f"second-{at}", slice_of(2)) for at in range(2))
    for each in (early, late):
        each["metadata"]["labels"] = {"muster.dev/pod-group": "second"}
    early = await cluster.create(early)

    async def is_told_to_wait():
        conditions = (await cluster.get("Pod", "second-0"))["status"].get("conditions", ())
        return [each.get("reason") for each in conditions] == ["WaitingForMembers"]

    await eventually(is_told_to_wait)
    assert_nothing_was_refused()

    changes = {"logLevel": "debug", "config": {"actions": "allocate, preempt"}}
    await helm("upgrade", CHART, "--reset-then-reuse-values", "--values=-", values=changes)
    upgraded = await rolled_out(cluster, replaced=installed)
    assert await is_told_to_wait()
    second = await started(cluster, machine, [early, await cluster.create(late)])
    assert_delivered(machine, first + second)
    await assert_leads(cluster, upgraded)
    await assert_undisturbed(cluster, machine, first + second)
    assert_nothing_was_refused()

    async def is_gone():
        return not await cluster.list("Pod", namespace=NAMESPACE)

    await helm("uninstall")
    await eventually(is_gone)
    await assert_undisturbed(cluster, machine, first + second)
    kept = cluster.get("muster.dev/v1/Queue", "team"), cluster.get(POD_GROUP, "second")
    assert all(await asyncio.gather(*kept))
