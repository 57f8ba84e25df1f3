"""The manual's commands for cleaning up after an uninstall, on a real API server."""

import os
import re
import shutil

import anyio
import pytest

from muster.kube.dialects.settings import admission_mark
from muster.kube.wire.inventory import INVENTORY
from muster.kube.wire.jobs import eviction_mark
from muster.model.steps import SIZE_PREFIX
from muster.sandbox.binaries import find_binary
from tests.support.command import ROOT
from tests.support.manifests import node, queued_job


@pytest.mark.skipif(not shutil.which("jq"), reason="the commands need jq")
async def test_the_commands_resume_what_waited_for_muster_and_clear_the_nodes(cluster, tmp_path):
    sliced = node("n1")
    sliced["metadata"]["annotations"] = {INVENTORY: "{}", f"{SIZE_PREFIX}4gb": "wanted", "a": "b"}
    await cluster.create_all([sliced, node("n2"), queued_job("waits", "team")])
    await cluster.create(queued_job("foreign", "", metadata={"labels": {}}))
    marks = {
        "evicted": lambda uid: eviction_mark(uid, 1),
        "paused": lambda uid: admission_mark(uid, 1),
    }
    for name, mark in marks.items():
        uid = (await cluster.create(queued_job(name, "team")))["metadata"]["uid"]
        annotations = admission_mark(uid, 1) | mark(uid)
        await cluster.patch("Job", name, {"metadata": {"annotations": annotations}})
    for name in ("muster-status", "own"):
        await cluster.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}})

    section = (ROOT / "docs/install.md").read_text().split("## Uninstall")[1].split("\n## ")[0]
    _, *commands = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    path = f"{find_binary('kubectl').parent}{os.pathsep}{os.environ['PATH']}"
    env = {"PATH": path, "HOME": str(tmp_path), "KUBECONFIG": str(cluster.kubeconfig)}
    await anyio.run_process(["sh", "-ec", "".join(commands)], env=env, stderr=None)

    jobs = await cluster.list("Job")
    assert {job["metadata"]["name"] for job in jobs if job["spec"]["suspend"]} == {
        "foreign",
        "paused",
    }
    assert [each["metadata"]["name"] for each in await cluster.list("ConfigMap")] == ["own"]
    left = (await cluster.get("Node", "n1"))["metadata"]["annotations"]
    assert "a" in left
    assert not any("muster" in key for key in left)
