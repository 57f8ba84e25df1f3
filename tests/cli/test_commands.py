"""The command as a process, where it needs no cluster."""

import json
import os
import re
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.command import EXAMPLES, ROOT, complaint, install, muster
from tests.support.manifests import pod


@pytest.mark.parametrize(
    ("args", "env", "cause"),
    [
        (["--kubeconfig", "/nowhere/config"], {}, "kubeconfig /nowhere/config: No such file"),
        (["--kubeconfig", EXAMPLES / "simulate" / "nodes.yaml"], {}, "nodes.yaml: not YAML"),
        ([], {"MUSTER_LOG_LEVEL": "loud"}, "MUSTER_LOG_LEVEL is 'loud'"),
    ],
)
def test_run_refuses_bad_input_in_one_line(args, env, cause):
    assert cause in complaint(muster("run", *args, env=env))


def test_run_names_a_server_that_does_not_answer(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        kubeconfig = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": server}}],
        }
        (tmp_path / "config").write_text(json.dumps(kubeconfig))
        result = muster("run", "--kubeconfig", tmp_path / "config")
    assert f"no answer from {server}" in complaint(result)


def test_any_text_and_any_librarys_warning_is_logged_as_json():
    script = """
import logging, structlog
from muster.logs import configure_logging
configure_logging()
structlog.get_logger().error("a file name that is not UTF-8: \\udce9")
logging.getLogger("library").warning("two\\nlines")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    events = [json.loads(line)["event"] for line in result.stderr.splitlines()]
    assert events == ["a file name that is not UTF-8: \udce9", "two\nlines"]


def test_a_name_that_the_locale_cannot_show_is_escaped():
    result = muster(
        "simulate", "-f", "-", stdin=json.dumps(pod("é")), env={"PYTHONIOENCODING": "ascii"}
    )
    assert r"\xe9" in result.stdout


def test_with_no_control_plane_the_demo_says_so_and_uses_the_simulator(tmp_path):
    result = muster("demo", env={"KUBEBUILDER_ASSETS": str(tmp_path / "missing")})
    assert result.returncode == 0
    assert "There is no real control plane here" in result.stdout
    starts = re.findall(r"(alpha|beta)-\d +gpu-\d +(\d+s)", result.stdout)
    assert starts == [("alpha", "0s")] * 4 + [("beta", "4s")] * 4
    cards = dict(re.findall(r"(chat|tune|embed|lab) +gpu-3 +(\d) +0s", result.stdout))
    assert (len(cards), {cards["chat"], cards["tune"]}) == (4, {"0", "1"})
    assert len(re.findall(r"serve-\d +gpu-4 +60s", result.stdout)) == 2
    assert len(re.findall(r"sweep-\d +gpu-4 +0s +Preempted", result.stdout)) == 2
    assert re.search(r"llm-launcher-0-0 +gpu-5 +2s", result.stdout)


def test_a_wheel_works_outside_the_checkout(tmp_path):
    site = install(ROOT, tmp_path / "site")
    definition = (site / "muster/sandbox/queues.yaml").read_text()
    assert definition == (ROOT / "charts/muster/queues.yaml").read_text()
    assets = "muster/runtime/status/assets"
    shipped, written = (
        {k.name for k in (at / assets).iterdir()} for at in (site, ROOT / "scheduler")
    )
    assert shipped == written
    # Without `site`, Python skips the editable install. The dependencies alone are linked in.
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if "muster" not in each.name and not (site / each.name).exists():
            (site / each.name).symlink_to(each)
    shown = subprocess.check_output(
        [sys.executable, "-S", site / "bin" / "muster", "simulate", "-f", EXAMPLES / "simulate"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        text=True,
    )
    assert "4 of 4 pods bound" in shown


def test_the_command_line_loads_no_heavy_module_until_a_command_runs():
    script = """
import sys
service = {"opentelemetry", "grpc", "prometheus_client", "muster.runtime.service"}
import muster.cli.main
print(*(service | {"numpy", "aiohttp", "kubernetes_asyncio"}) & sys.modules.keys())
import muster.simulator.simulation
print(*(service | {"aiohttp", "kubernetes_asyncio"}) & sys.modules.keys())
import muster.cli.explain.diagnosis, muster.cli.doctor.checks, muster.cli.what_if
print(*service & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_commands_complete_in_the_shell():
    env = {"_MUSTER_COMPLETE": "complete_bash", "COMP_WORDS": "muster d", "COMP_CWORD": "1"}
    assert sorted(muster(env=env).stdout.split()) == ["demo", "doctor"]


def test_the_flags_of_a_cluster_need_from_cluster():
    assert "need --from-cluster" in complaint(muster("simulate", "-f", "-", "--context", "prod"))


def test_the_client_library_s_generated_code_is_loaded_only_for_a_plugin_that_wants_it():
    script = """
import sys
import muster.kube.client
print(any(name.startswith("kubernetes_asyncio.client.models.") for name in sys.modules))
from kubernetes_asyncio import client, watch
print(client.CoreV1Api.__name__, client.V1Pod().kind, client.models.V1Node.__name__, bool(watch))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert printed == ["False", "CoreV1Api", "None", "V1Node", "True"]
