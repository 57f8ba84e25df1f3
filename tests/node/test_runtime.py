"""How cards, MPS and /dev/shm reach a container under a containerd that has CDI on."""

import os
import subprocess
import sys

import pytest
import yaml

from muster.agent import cdi
from muster.agent.mps import HOST_FOLDER, SHM
from muster.agent.shared_folders import mount_shm
from muster.sandbox.binaries import find_binary
from tests.node.machine import CARDS_GB, IMAGE, NODE
from tests.node.programs import MPS
from tests.node.status import inventory, stop_agent
from tests.node.workloads import first_running, pod, start
from tests.support.command import ROOT
from tests.support.manifests import slice_of
from tests.support.service import MUSTER
from tests.support.toolkit import SHARED_NODES, write_management_spec
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("service")

MIB = 2**20
LISTING = "/var/run/nvidia-container-devices"
LIBRARY = "/usr/lib/libcuda.so.1"
CONTROL = "/run/muster-mps/control"
LOOK = f'/busybox ls -d /dev/nvidia* {LISTING}/* {LIBRARY} {CONTROL} > "$REPORT.seen"'


@pytest.fixture(scope="module", autouse=True)
def _toolkit(machine):
    library = {"hostPath": "/etc/passwd", "containerPath": LIBRARY, "options": ["ro", "bind"]}
    write_management_spec(cdi.HOST_FOLDER, len(CARDS_GB), mounts=[library])


def looking(machine, name, limits, **spec):
    return first_running(pod(machine, name, limits, **spec), LOOK)


def seen_by(machine, pod):
    return set((machine.reports / f"{pod['metadata']['uid']}.c0.seen").read_text().split())


def cards_of(pod):
    return pod["metadata"]["annotations"]["muster.dev/gpu"].split(",")


async def by_cdi(cluster, pod):
    """The driver, and the device nodes of the pod's cards and of no other."""
    own = (each["index"] for each in await inventory(cluster) if each["uuid"] in cards_of(pod))
    return {LIBRARY, *SHARED_NODES, *(f"/dev/nvidia{index}" for index in own)}


async def test_a_container_gets_only_its_own_cards_and_outlives_its_strategy(cluster, machine):
    await stop_agent(cluster, machine)
    machine.start_agent("--device-list-strategy=cdi-annotations")
    manifests = [
        looking(machine, "pair", {"nvidia.com/gpu": 2}),
        looking(machine, "old", slice_of(5)),
    ]
    pair, old = await start(cluster, machine, manifests)
    assert machine.runs_of(pair, "c0") == [("void", "")]
    assert seen_by(machine, pair) == await by_cdi(cluster, pair)

    await stop_agent(cluster, machine)
    machine.start_agent("--device-list-strategy=volume-mounts")
    (new,) = await start(cluster, machine, [looking(machine, "new", slice_of(5))])
    assert machine.runs_of(new, "c0") == [(LISTING, "0=5000M")]
    assert seen_by(machine, new) == {f"{LISTING}/{card}" for card in cards_of(new)}

    (machine.reports / f"{old['metadata']['uid']}.c0.stop").touch()
    await eventually(lambda: len(machine.runs_of(old, "c0")) == 2)
    assert machine.runs_of(old, "c0") == [("void", "0=5000M")] * 2
    assert seen_by(machine, old) == await by_cdi(cluster, old)


@pytest.mark.skipif(not MPS[550].exists(), reason="NVIDIA's MPS programs come from Debian")
async def test_cdi_and_driver_550_give_each_user_a_card_a_cap_and_a_daemon(cluster, machine):
    await stop_agent(cluster, machine)
    machine.start_agent_with_mps("cdi-cri", driver=550)

    async def all_serve_one_user():
        cards = await inventory(cluster)
        states = [(each.get("mps", True), each.get("multiUser")) for each in cards]
        return states == [(True, False)] * len(CARDS_GB)

    await eventually(all_serve_one_user)
    manifests = [
        looking(machine, f"user-{at}", slice_of(5), securityContext={"runAsUser": uid})
        for at, uid in enumerate((1000, 1000, 2000))
    ]
    first, second, other = pods = await start(cluster, machine, manifests)
    assert cards_of(first) == cards_of(second) != cards_of(other)
    for each in pods:
        assert machine.runs_of(each, "c0") == [("void", "0=5000M")]
        assert seen_by(machine, each) == {CONTROL, *await by_cdi(cluster, each)}

    # These slices have the plain /dev/shm of an older agent, which must stay the daemons' too.
    mount_shm(HOST_FOLDER / SHM, "64Mi")
    assert not (HOST_FOLDER / SHM).is_mount()


def charts_init_container(size):
    """As a pod of its own, whose image is the machine's Python and the checkout."""
    command = [
        find_binary("helm"),
        "template",
        ROOT / "charts/muster",
        "-s",
        "templates/agent.yaml",
    ]
    rendered = subprocess.check_output([*command, f"--set=agent.shmSize={size}"])
    agent = yaml.safe_load(rendered)["spec"]["template"]["spec"]
    (container,) = agent["initContainers"]
    container |= {"image": IMAGE, "command": [str(MUSTER)]}
    volumes = [each for each in agent["volumes"] if each["name"] == "mps"]
    for at, path in enumerate({"/usr", "/lib", "/lib64", sys.base_prefix, sys.prefix, str(ROOT)}):
        volumes.append({"name": f"v{at}", "hostPath": {"path": path}})
        container["volumeMounts"].append({"name": f"v{at}", "mountPath": path, "readOnly": True})
    spec = {"containers": [container], "volumes": volumes, "hostPID": agent["hostPID"]}
    spec |= {"nodeName": NODE, "hostNetwork": True, "restartPolicy": "Never"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "shm"}, "spec": spec}


def mib(path, blocks):
    status = os.statvfs(path)
    return getattr(status, blocks) * status.f_frsize // MIB


async def test_a_slice_that_fills_dev_shm_leaves_run_its_room(cluster, machine):
    shm = HOST_FOLDER / SHM
    if "tests.node.agent_with_mps" not in machine.agent.process.args:
        await stop_agent(cluster, machine)
        machine.start_agent_with_mps()
    shm.mkdir(parents=True, exist_ok=True)
    (shm / "left-behind").write_bytes(bytes(64 * MIB))
    room = mib("/run", "f_bavail")

    async def has_ended():
        status = (await cluster.get("Pod", "shm"))["status"]
        assert status["phase"] != "Failed", status
        return status["phase"] == "Succeeded"

    await cluster.create(charts_init_container("64Mi"))
    await eventually(has_ended)

    fill = "/busybox dd if=/dev/zero of=/dev/shm/full bs=1M count=256"
    greedy = pod(machine, "greedy", slice_of(5), securityContext={"runAsUser": 1000})
    await start(cluster, machine, [first_running(greedy, fill)])
    assert mib("/run", "f_bavail") > room + 32  # The files of the plain folder are gone, too.
    # The agent's next pod keeps the mount and its files, even with a size that they exceed.
    for size, expected_mib in (("1Mi", 64), ("1Gi", 1024)):
        mount_shm(shm, size)
        assert mib(shm, "f_blocks") == expected_mib
        assert {each.name: each.stat().st_size for each in shm.iterdir()} == {"full": 64 * MIB}
