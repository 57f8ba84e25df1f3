"""The agent between a real API server and a stand-in for the kubelet, over real gRPC."""

import ctypes.util
import json
import socket
import tempfile
from pathlib import Path

import pytest
from grpc.aio import AioRpcError
from msgspec.structs import replace

from muster.agent import cdi, daemon, deleted_pods, plugin, view
from muster.agent.hardware import HardwareError
from muster.agent.kubelet import Kubelet
from muster.agent.mps import PretendMps
from muster.agent.strategy import DeviceListStrategy
from muster.kube.wire.inventory import INVENTORY, Card
from tests.support.kubelet import DeviceManager
from tests.support.manifests import node, pod, slice_of
from tests.support.proxy import answer
from tests.support.service import MUSTER
from tests.support.toolkit import write_management_spec
from tests.support.waiting import eventually, eventually_passes

WHOLE, SLICE = "nvidia.com/gpu", "nvidia.com/gpu-4gb"
CARD, CAP = "NVIDIA_VISIBLE_DEVICES", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"


class Rig(PretendMps):
    """A node with three 16 gb cards, whose hardware and MPS a test can break."""

    def __init__(self, cluster, kubelet):
        self.cluster, self.kubelet = cluster, kubelet
        self.present = [Card(f"GPU-{name}", at, "T4", 16384, 300) for at, name in enumerate("abc")]
        self.failure = None
        self.mps_down = set()
        self.stopped_servers = []

    async def cards(self):
        if self.failure:
            raise HardwareError(self.failure)
        return tuple(self.present)

    def minors(self):
        return {card.uuid: card.index for card in self.present}

    async def answers(self, uuid):
        return uuid not in self.mps_down

    async def stop_idle_server(self, uuid):
        self.stopped_servers.append(uuid)

    def start(self, kubeconfig=None, **options):
        kubeconfig, kubelet = kubeconfig or self.cluster.kubeconfig, Kubelet(self.kubelet.folder)
        serving = daemon.serve("n1", kubeconfig, kubelet, self, self, **options)
        return self.cluster.background(serving)

    async def serving(self):
        await eventually(lambda: self.kubelet.healthy(WHOLE) and self.kubelet.healthy(SLICE))

    async def bind(self, name, cards=None, gpus=0, **options):
        annotations = {"muster.dev/gpu": cards} if cards else {}
        manifest = pod(name, gpus, annotations=annotations, nodeName="n1", **options)
        return await self.cluster.create(manifest)

    async def publishes(self, check):
        async def holds():
            annotations = (await self.cluster.get("Node", "n1"))["metadata"]["annotations"]
            inventory = json.loads(annotations.get(INVENTORY, "null"))
            assert inventory
            assert check(inventory)
            return inventory

        return await eventually_passes(holds)


def strays(inventory):
    return {card["uuid"]: card["strays"] for card in inventory["cards"] if "strays" in card}


@pytest.fixture
async def idle_rig(cluster, monkeypatch):
    monkeypatch.setattr(daemon, "_INSPECTION_SECONDS", 0.05)
    monkeypatch.setattr(daemon, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(view, "_ANSWER_SECONDS", 0.3)
    manifest = node("n1")
    manifest["metadata"]["annotations"] = {"slices.muster.dev/4gb": "wanted"}
    await cluster.create(manifest)
    # A socket's path must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder:
        kubelet = DeviceManager(Path(folder))
        await kubelet.start()
        yield Rig(cluster, kubelet)
        await kubelet.stop()


@pytest.fixture
async def rig(idle_rig):
    idle_rig.start()
    await idle_rig.serving()
    return idle_rig


async def test_the_command_serves_pretend_cards_until_it_is_told_to_stop(idle_rig, cluster):
    kubelet = idle_rig.kubelet
    flags = [f"--kubeconfig={cluster.kubeconfig}", f"--kubelet-dir={kubelet.folder}"]
    command = [MUSTER, "agent", "--node-name=n1", "--pretend-gpus=8,16", *flags]
    agent = cluster.plane.workspace.start("agent", command)
    cluster.programs.append(agent)
    await idle_rig.serving()
    cards = (await idle_rig.publishes(bool))["cards"]
    assert [card["memoryMiB"] for card in cards] == [8000, 16000]
    assert kubelet.healthy(WHOLE) == [card["uuid"] for card in cards]

    agent.process.terminate()
    await eventually(lambda: agent.process.poll() is not None)
    assert agent.process.returncode == 0
    assert [path.name for path in kubelet.plugins.iterdir()] == ["kubelet.sock"]


async def test_sizes_are_served_on_demand_and_the_inventory_is_written_once(rig, cluster):
    inventory = await rig.publishes(bool)
    assert inventory["cards"][0] == {
        "uuid": "GPU-a",
        "index": 0,
        "model": "T4",
        "memoryMiB": 16384,
        "reservedMiB": 300,
    }
    sizes = {f"slices.muster.dev/{size}": "wanted" for size in ("7gb", "17gb", "0gb", "x")}
    asked = await cluster.patch("Node", "n1", {"metadata": {"annotations": sizes}})
    await rig.bind("old", "GPU-a", requests=slice_of(9))
    await eventually(lambda: len(rig.kubelet.devices) == 4)

    assert rig.kubelet.healthy("nvidia.com/gpu-7gb")[:2] == ["GPU-a::7gb::0", "GPU-a::7gb::1"]
    assert len(rig.kubelet.healthy("nvidia.com/gpu-9gb")) == 3
    assert set(rig.kubelet.registrations.values()) == {1}
    assert await cluster.get("Node", "n1") == asked


async def test_each_container_gets_the_chosen_card_and_its_own_cap(rig):
    double = await rig.bind("double", "GPU-b", requests=slice_of(4, 2))
    assert await rig.kubelet.admit(double, SLICE, 2) == {CARD: "GPU-b", CAP: "0=8000M"}
    # The first pod's start has not reached the API server, and this one names its card by index.
    single = await rig.bind("single", "2", requests=slice_of(4))
    assert await rig.kubelet.admit(single, SLICE) == {CARD: "GPU-c", CAP: "0=4000M"}

    whole = await rig.bind("whole", "GPU-a", gpus=1)
    assert await rig.kubelet.admit(whole, WHOLE) == {CARD: "GPU-a"}
    await rig.kubelet.pre_start(whole)
    assert rig.stopped_servers == ["GPU-a"]


async def test_ids_on_another_card_are_refused(rig):
    await rig.bind("ours", "GPU-b", requests=slice_of(4))
    with pytest.raises(AioRpcError, match="may not use the card GPU-a"):
        await rig.kubelet.allocate(SLICE, ["GPU-a::4gb::0"])


async def test_a_slice_pod_that_bypassed_muster_fails_alone(rig):
    ours = await rig.bind("ours", "GPU-b", requests=slice_of(4))
    intruder = await rig.bind("intruder", requests=slice_of(4))
    with pytest.raises(AioRpcError, match="intruder asks for a slice, but Muster did not bind it"):
        await rig.kubelet.admit(intruder, SLICE)
    assert (await rig.kubelet.admit(ours, SLICE))[CARD] == "GPU-b"


async def test_a_foreign_pod_and_a_force_deleted_one_are_strays_while_they_hold_cards(rig, cluster):
    ours = await rig.bind("ours", "GPU-a", gpus=1)
    foreign = await rig.bind("foreign", gpus=1, scheduler="default-scheduler")
    assert await rig.kubelet.admit(foreign, WHOLE) == {CARD: "GPU-c"}
    assert await rig.kubelet.admit(ours, WHOLE) == {CARD: "GPU-a"}
    expected = {"GPU-c": [f"{cluster.namespace}/foreign"]}
    await rig.publishes(lambda inventory: strays(inventory) == expected)

    await cluster.force_delete("Pod", "ours")
    expected["GPU-a"] = [f"{cluster.namespace}/ours"]
    await rig.publishes(lambda inventory: strays(inventory) == expected)
    rig.kubelet.held.clear()
    await rig.publishes(lambda inventory: not strays(inventory))


@pytest.mark.parametrize(("cards", "card"), [("1", "GPU-b"), (None, "GPU-c")])
async def test_a_deleted_pods_card_is_closed_until_its_processes_end(
    rig, cluster, cards, card, monkeypatch, tmp_path
):
    monkeypatch.setattr(deleted_pods, "_PROCESSES", tmp_path)
    monkeypatch.setattr(plugin, "_DELETED_POD_SECONDS", 0)
    (tmp_path / "7").mkdir()
    (tmp_path / "7" / "cgroup").write_text("0::/../cri-containerd-c0ffee.scope\n")
    await rig.kubelet.admit(await rig.bind("gone", cards, gpus=1), WHOLE)
    status = {"containerStatuses": [{"name": "main", "containerID": "containerd://c0ffee"}]}
    await cluster.patch("Pod", "gone", {"status": status}, subresource="status")
    expected = {card: [f"{cluster.namespace}/gone"]}
    await rig.publishes(lambda inventory: strays(inventory) == ({} if cards else expected))

    await cluster.force_delete("Pod", "gone")
    # Its size is served only once the agent's watch has passed the deletion.
    successor = await rig.bind("successor", card, requests=slice_of(9))
    await eventually(lambda: rig.kubelet.healthy("nvidia.com/gpu-9gb"))
    rig.kubelet.held.clear()
    await rig.kubelet.admit(successor, "nvidia.com/gpu-9gb")
    with pytest.raises(AioRpcError, match=r"deleted pod .*/gone still has processes"):
        await rig.kubelet.pre_start(successor)
    await rig.publishes(lambda inventory: strays(inventory) == expected)
    elsewhere = await rig.bind("elsewhere", "GPU-a", requests=slice_of(4))
    await rig.kubelet.admit(elsewhere, SLICE)
    await rig.kubelet.pre_start(elsewhere)

    (tmp_path / "7" / "cgroup").unlink()
    await rig.kubelet.pre_start(successor)
    await rig.publishes(lambda inventory: not strays(inventory))


async def test_a_pod_with_absurd_amounts_harms_no_other(rig):
    await rig.bind("absurd", requests={"cpu": "1e2000", SLICE: 0})
    ours = await rig.bind("ours", "GPU-b", requests=slice_of(4))
    assert (await rig.kubelet.admit(ours, SLICE))[CARD] == "GPU-b"


async def test_without_mps_slices_are_unhealthy_and_do_not_start(rig):
    ours = await rig.bind("ours", "GPU-a", requests=slice_of(4))
    await rig.kubelet.admit(ours, SLICE)
    rig.mps_down.add("GPU-a")
    with pytest.raises(AioRpcError, match="MPS daemon of GPU-a is down"):
        await rig.kubelet.pre_start(ours)
    await rig.publishes(lambda inventory: inventory["cards"][0].get("mps") is False)
    await eventually(lambda: len(rig.kubelet.healthy(SLICE)) == 8)
    assert "GPU-a" in rig.kubelet.healthy(WHOLE)

    rig.mps_down.clear()
    await rig.kubelet.pre_start(ours)
    await eventually(lambda: len(rig.kubelet.healthy(SLICE)) == 12)


async def test_a_sick_card_and_a_failed_driver_are_reported(rig):
    rig.present[1] = replace(rig.present[1], healthy=False)
    await rig.publishes(lambda inventory: inventory["cards"][1].get("healthy") is False)
    await eventually(lambda: rig.kubelet.healthy(WHOLE) == ["GPU-a", "GPU-c"])

    rig.failure = "NVML does not answer"
    await rig.publishes(lambda inventory: inventory.get("problem") == rig.failure)
    await eventually(lambda: not rig.kubelet.devices)
    rig.failure = None
    await rig.serving()


async def test_under_cdi_only_the_cards_in_its_spec_are_offered(idle_rig, tmp_path, monkeypatch):
    monkeypatch.setattr(cdi, "HOST_FOLDER", tmp_path)
    idle_rig.start(strategy=DeviceListStrategy.CDI_CRI)
    await idle_rig.publishes(lambda found: "no readable CDI spec" in found.get("problem", ""))
    assert not idle_rig.kubelet.registrations
    write_management_spec(tmp_path, cards=2)
    await idle_rig.serving()
    assert idle_rig.kubelet.healthy(WHOLE) == ["GPU-a", "GPU-b"]
    assert "GPU-b" in (tmp_path / "muster.dev-gpu.json").read_text()


async def test_without_nvml_both_containers_exit_and_say_to_delete_the_pod(idle_rig, cluster):
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has NVML")
    serving = [f"--kubeconfig={cluster.kubeconfig}", f"--kubelet-dir={idle_rig.kubelet.folder}"]
    programs = [
        cluster.plane.workspace.start("agent", [MUSTER, "agent", "--node-name=n1", *flags])
        for flags in (serving, ["--mps-daemons"])
    ]
    cluster.programs += programs
    await eventually(lambda: all(each.process.poll() is not None for each in programs))
    for each in programs:
        assert each.process.returncode == 1
        assert "delete the agent's pod" in each.log.splitlines()[-1]
        assert "Traceback" not in each.log
    await idle_rig.publishes(lambda found: "NVML does not load" in found.get("problem", ""))


async def test_it_stands_aside_while_nvidias_plugin_runs(idle_rig):
    with socket.socket(socket.AF_UNIX) as rival:
        rival.bind(str(idle_rig.kubelet.plugins / "nvidia-gpu.sock"))
        rival.listen()
        idle_rig.start()
        await idle_rig.publishes(lambda found: "NVIDIA's device plugin" in found.get("problem", ""))
        assert not idle_rig.kubelet.registrations
    await idle_rig.serving()  # Although the socket's file is still there.
    await idle_rig.publishes(lambda inventory: "problem" not in inventory)


async def test_it_registers_again_with_a_restarted_kubelet(rig):
    await rig.kubelet.stop()
    await rig.kubelet.start()
    await rig.serving()
    ours = await rig.bind("ours", "GPU-c", requests=slice_of(4))
    assert (await rig.kubelet.admit(ours, SLICE))[CARD] == "GPU-c"


async def test_pods_are_still_served_when_the_kubelet_does_not_list_them(rig):
    await rig.kubelet.pod_resources.stop(None)
    ours = await rig.bind("ours", "GPU-c", requests=slice_of(4))
    assert (await rig.kubelet.admit(ours, SLICE))[CARD] == "GPU-c"


async def test_a_pod_that_it_has_seen_is_served_while_the_api_server_is_away(idle_rig, proxy):
    ours = await idle_rig.bind("ours", "GPU-c", requests=slice_of(4))
    idle_rig.start(proxy.kubeconfig)
    await idle_rig.serving()
    proxy.inject(answer(503))
    proxy.hang_up()
    assert (await idle_rig.kubelet.admit(ours, SLICE))[CARD] == "GPU-c"

    unseen = await idle_rig.bind("unseen", "GPU-a", requests=slice_of(4))
    with pytest.raises(AioRpcError, match="no pod on this node is waiting"):
        await idle_rig.kubelet.admit(unseen, SLICE)
