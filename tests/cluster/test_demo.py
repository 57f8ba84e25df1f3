"""`muster demo` on its real control plane."""

import os
import re
import shlex
import signal
import subprocess
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest

from muster.cli.demo.scenario import DemoCluster
from muster.model.errors import InputError
from muster.sandbox.workspace import Workspace
from tests.support.command import muster
from tests.support.service import MUSTER

JOB = shlex.quote(str(Path(__file__).parents[2] / "docs/examples/job.yaml"))


def working_in(folder):
    """The processes that name a file in the folder, as each one of the demo's does."""
    commands = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
    return [command for command in commands if any(str(folder) in word for word in command)]


def test_every_scenario_runs_and_nothing_is_left(tmp_path):
    result = muster("demo", env={"TMPDIR": str(tmp_path)})
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"beta-3 +Running +gpu-", result.stdout)
    assert "default/beta  bound  4 pods" in result.stdout
    assert re.search(r"gpu-3 +\d +Pretend +Healthy +80gb .*1x60gb.*default/chat", result.stdout)
    assert re.search(r"research +1 +gpu=2 +- +gpu=4 +gpu=2 +0", result.stdout)
    assert re.search(r"product +1 +gpu=2 +- +gpu=2 +- +0", result.stdout)
    assert re.search(r"Evicted: sweep-\d, sweep-\d\.", result.stdout)
    assert re.search(r"dra-1 +gpu-\d +Pretend +80gb +0% +- +default/fit-1", result.stdout)
    assert re.search(r"(?s)pods of picky say why they wait.*100Gi", result.stdout)
    assert re.search(r"notebook +Pending", result.stdout)
    assert re.search(r"llm-launcher-0-0-\w+ +Running +gpu-5", result.stdout)
    explained, usage = result.stdout.rpartition("`muster explain sweep-")[2].split("`muster usage`")
    assert re.search(r"(?s)State: +Evicted.*queue product.*sweep-\d on gpu-4", explained)
    for name in ("product", "research"):
        assert sum(map(float, re.findall(rf"(?m)^{name} +\S+ +(\S+)", usage))) > 0
    assert working_in(tmp_path) == list(tmp_path.iterdir()) == []


@pytest.fixture
def keeper(tmp_path):
    # With SIGINT ignored, as a shell starts its background jobs.
    command = ["sh", "-c", 'trap "" INT; exec "$0" demo --keep', MUSTER]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        yield process
        process.kill()


def read_through(process, marker):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if marker in line:
            return lines
    pytest.fail(f"the demo ended before {marker!r}:\n{''.join(lines)}")


def assert_stops(process, stop, folder):
    assert working_in(folder)
    process.send_signal(stop)
    rest, _ = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in rest) == (0, False), rest
    assert working_in(folder) == list(folder.iterdir()) == []


def test_keep_prints_commands_that_work_until_ctrl_c(keeper, tmp_path):
    lines = read_through(keeper, "--server")
    [address] = re.findall(r"The status page is at (\S+)", "".join(lines))
    with urlopen(address, timeout=60) as page:
        assert "<title>Muster</title>" in page.read().decode()
    advice = "".join(lines[-5:])
    env = os.environ | {"KUBECACHEDIR": str(tmp_path.with_name("kubectl-cache"))}
    shown = subprocess.check_output(["sh", "-ec", advice], env=env, text=True, timeout=60)
    assert "alpha-0" in shown
    assert "default/chat" in shown
    assert "research" in shown
    assert "default/beta  bound" in shown

    export, get_pods = (line.strip() for line in lines[-5:-3])
    kubectl = get_pods.removesuffix(" get pods -o wide")
    active = "--for=jsonpath={.status.active}=4 job/train"
    try_the_job = f"{export}; {kubectl} apply -f {JOB}; {kubectl} wait --timeout=60s {active}"
    subprocess.run(["sh", "-ec", try_the_job], env=env, check=True, timeout=90)
    assert_stops(keeper, signal.SIGINT, tmp_path)


def test_sigterm_in_mid_demo_cleans_up_too(keeper, tmp_path):
    read_through(keeper, "Muster is running")
    assert_stops(keeper, signal.SIGTERM, tmp_path)


async def test_a_service_that_dies_is_quoted():
    with Workspace() as workspace:
        service = workspace.start("muster", ["sh", "-c", "echo first; echo last"])
        service.process.wait()
        with pytest.raises(InputError, match=r"ends with: last$"):
            await DemoCluster(None, service, "", None).wait_until(None)
