"""The local control plane and its pretend kubelet."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from muster.sandbox.control_plane import ControlPlaneError, control_plane
from muster.sandbox.nodes import node_manifest
from tests.support.waiting import eventually, eventually_passes

OWNER = """
import sys
from muster.sandbox.control_plane import control_plane
with control_plane() as plane:
    print(plane.workspace.directory, flush=True)
    sys.stdin.read()
"""


def pod(name, *, node="gpu-0", runtime=None):
    annotations = {"muster.dev/simulated-runtime": runtime} if runtime else {}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {"nodeName": node, "containers": [{"name": "main", "image": "none"}]},
    }


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def owner():
    """A process that holds a control plane until its stdin closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER], text=True, **pipes) as process:
        yield process


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL], ids=str)
async def test_nothing_outlives_the_owner(owner, ending):
    directory = Path(owner.stdout.readline().strip())
    children = psutil.Process(owner.pid).children(recursive=True)
    assert {"etcd", "kube-apiserver"} <= {child.name() for child in children}

    if ending:
        owner.send_signal(ending)
    else:
        owner.stdin.close()

    await eventually(lambda: not any(map(is_alive, children)) and not directory.exists())


def test_a_program_that_dies_is_named_with_its_last_words(tmp_path, monkeypatch):
    (tmp_path / "etcd").write_text("#!/bin/sh\necho starting\necho disk full\nexit 3\n")
    (tmp_path / "etcd").chmod(0o755)
    monkeypatch.setenv("KUBEBUILDER_ASSETS", os.fspath(tmp_path))

    with pytest.raises(ControlPlaneError) as raised, control_plane():
        pass

    assert str(raised.value) == "etcd exited with code 3: disk full"


async def test_kubectl_sees_a_ready_gpu_node(cluster):
    await cluster.create(node_manifest("gpu-0", gpus=4))

    row = (await cluster.kubectl("get", "nodes", "--no-headers")).stdout.split()

    assert row[:2] == ["gpu-0", "Ready"]
    assert (await cluster.get("Node", "gpu-0"))["status"]["allocatable"]["nvidia.com/gpu"] == "4"


async def test_the_kubelet_runs_bound_pods_for_their_stated_time(cluster):
    cluster.start_kubelet()
    await cluster.create_all(
        [
            pod("unbound", node=""),
            pod("endless"),
            pod("garbled", runtime="soon"),
            pod("long", runtime="1h"),
            pod("short", runtime="200ms"),
        ]
    )

    async def settled():
        statuses = {each["metadata"]["name"]: each["status"] for each in await cluster.list("Pod")}
        assert {name: status["phase"] for name, status in statuses.items()} == {
            "unbound": "Pending",
            "endless": "Running",
            "garbled": "Running",
            "long": "Running",
            "short": "Succeeded",
        }
        assert "startTime" in statuses["endless"]

    await eventually_passes(settled)


async def test_the_kubelet_finishes_a_graceful_deletion(cluster):
    await cluster.create(pod("leaving"))
    await cluster.delete("Pod", "leaving")
    assert "deletionTimestamp" in (await cluster.get("Pod", "leaving"))["metadata"]

    cluster.start_kubelet()

    async def gone():
        assert await cluster.get("Pod", "leaving") is None

    await eventually_passes(gone)


async def test_a_job_runs_to_completion(cluster):
    cluster.start_controllers()
    cluster.start_kubelet()
    member = pod("member", runtime="100ms")
    template = {
        "metadata": {"annotations": member["metadata"]["annotations"]},
        "spec": member["spec"] | {"restartPolicy": "Never"},
    }
    spec = {"parallelism": 2, "completions": 2, "template": template}

    await cluster.create(
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}, "spec": spec}
    )

    async def complete():
        assert (await cluster.get("Job", "train"))["status"].get("succeeded") == 2

    await eventually_passes(complete)
