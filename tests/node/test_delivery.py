"""What containers really get, from the real scheduler, agent, kubelet and containerd."""

import signal

import msgspec
import pytest

from muster.agent.mps import HOST_FOLDER
from muster.kube.wire.pods import read_pod
from tests.node.machine import CARDS_GB, NODE
from tests.node.status import inventory, stop_agent
from tests.node.workloads import WHOLE, assert_delivered, container, mixed_gang, pod, start, started
from tests.support.manifests import slice_of
from tests.support.waiting import eventually, eventually_passes

pytestmark = pytest.mark.usefixtures("service")


async def test_a_gang_of_mixed_sizes_gets_its_cards_and_caps(cluster, machine):
    pods = await start(cluster, machine, mixed_gang(machine, "first"))
    assert_delivered(machine, pods)
    assert len({each["metadata"]["annotations"]["muster.dev/gpu"] for each in pods}) >= 3


async def test_slices_that_never_run_together_share_one_cards_memory(cluster, machine):
    """Each pod's sizes add up to more than a card, and are new to the node."""
    with_sidecar = pod(machine, "sidecar", slice_of(17), init=slice_of(33))
    sidecar = container("sidecar", slice_of(7)) | {"restartPolicy": "Always"}
    with_sidecar["spec"]["initContainers"].insert(0, sidecar)
    manifests = [
        pod(machine, "shrinks", slice_of(17), init=slice_of(33)),
        pod(machine, "grows", slice_of(34), init=slice_of(17)),
        with_sidecar,
    ]
    pods = await start(cluster, machine, manifests)
    assert_delivered(machine, pods)
    assert len({each["metadata"]["annotations"]["muster.dev/gpu"] for each in pods}) == 3


async def test_a_kubelets_rejection_is_known_whatever_its_reason(cluster, machine):
    unsafe = {"sysctls": [{"name": "kernel.msgmax", "value": "65536"}]}
    await cluster.create(pod(machine, "unsafe", {}, securityContext=unsafe))

    async def is_rejected():
        stored = await cluster.get("Pod", "unsafe")
        assert stored["status"].get("reason") == "SysctlForbidden"
        assert read_pod(msgspec.json.encode(stored)).rejected

    await eventually_passes(is_rejected)


async def restart_agent(cluster, machine):
    await stop_agent(cluster, machine)
    machine.start_agent()


async def restart_kubelet(cluster, machine):
    """Until the agent is back, the node's stale `allocatable` would lure pods to their end."""
    before = machine.registrations()
    machine.kubelet.kill()
    machine.start_kubelet()
    await eventually(lambda: (machine.registrations() - before).keys() == before.keys())
    # A report of no GPUs may still be on its way, and the kubelet would admit pods by it.
    stale = await cluster.get("Node", NODE)

    async def offers_all_again():
        status = (await cluster.get("Node", NODE))["status"]
        is_new = status["conditions"] != stale["status"]["conditions"]
        return is_new and all(status["allocatable"][name] != "0" for name in before)

    await eventually(offers_all_again)


@pytest.mark.parametrize("restart", [restart_agent, restart_kubelet])
async def test_a_restart_spares_running_pods_and_serves_the_next_gang(cluster, machine, restart):
    async def survivor_runs():
        return (await cluster.get("Pod", "survivor"))["status"]["phase"] == "Running"

    (survivor,) = await start(cluster, machine, [pod(machine, "survivor", slice_of(5))])
    await eventually(survivor_runs)
    await restart(cluster, machine)

    pods = await start(cluster, machine, mixed_gang(machine, restart.__name__.replace("_", "-")))
    assert_delivered(machine, [survivor, *pods])
    assert len(machine.runs_of(survivor, "c0")) == 1
    assert await survivor_runs()


async def test_a_30gb_pod_restarts_while_a_1gb_pod_starts(cluster, machine):
    (large,) = await start(cluster, machine, [pod(machine, "large", slice_of(30))])
    (machine.reports / f"{large['metadata']['uid']}.c0.stop").touch()
    (small,) = await start(cluster, machine, [pod(machine, "small", slice_of(1))])
    await eventually(lambda: len(machine.runs_of(large, "c0")) == 2)
    assert_delivered(machine, [large, small])


async def test_another_schedulers_pod_gets_a_card_of_its_own_and_fails_none_of_ours(
    cluster, machine
):
    before = await start(cluster, machine, [pod(machine, "before", slice_of(20))])
    foreign = pod(machine, "foreign", WHOLE, schedulerName="default-scheduler", nodeName=NODE)
    ours = [pod(machine, "whole", WHOLE), pod(machine, "slice", slice_of(20))]
    *ours, foreign = await start(cluster, machine, [*ours, foreign])

    assert_delivered(machine, [*before, *ours])
    ((card, cap),) = machine.runs_of(foreign, "c0")
    assert cap == ""
    assert card not in {each["metadata"]["annotations"]["muster.dev/gpu"] for each in before + ours}

    async def is_reported():
        strays = {
            each["uuid"]: each["strays"] for each in await inventory(cluster) if "strays" in each
        }
        assert strays == {card: ["default/foreign"]}

    await eventually_passes(is_reported)


async def test_our_pod_is_told_apart_from_a_foreign_one_that_waits_beside_it(cluster, machine):
    async def is_bound():
        return "nodeName" in (await cluster.get("Pod", "ours"))["spec"]

    await start(cluster, machine, [pod(machine, "before", WHOLE)])
    foreign = pod(machine, "foreign", WHOLE, schedulerName="default-scheduler", nodeName=NODE)
    machine.kubelet.process.send_signal(signal.SIGSTOP)
    try:
        ours = await cluster.create(pod(machine, "ours", WHOLE))
        await eventually(is_bound)
        foreign = await cluster.create(foreign)
    finally:
        machine.kubelet.process.send_signal(signal.SIGCONT)
    ours, foreign = await started(cluster, machine, [ours, foreign])
    assert_delivered(machine, [ours])
    assert machine.runs_of(foreign, "c0") != machine.runs_of(ours, "c0")


async def test_any_user_reaches_the_cards_daemon_and_none_starts_without_it(cluster, machine):
    await stop_agent(cluster, machine)
    machine.start_agent_with_mps()
    manifest = pod(machine, "client", slice_of(5), securityContext={"runAsUser": 1000})
    command = manifest["spec"]["containers"][0]["command"]
    command[-1] = f'echo > "$CUDA_MPS_PIPE_DIRECTORY/hi" && echo > /dev/shm/hi && {command[-1]}'
    (client,) = await start(cluster, machine, [manifest])
    pipes = HOST_FOLDER / client["metadata"]["annotations"]["muster.dev/gpu"] / "pipes"
    assert (pipes / "hi").exists()
    assert (HOST_FOLDER / "shm" / "hi").exists()

    async def is_held_back():
        events = await cluster.list("Event", fieldSelector="involvedObject.name=client")
        return any("no cap would hold" in event["message"] for event in events)

    (pipes / "deaf").touch()
    (machine.reports / f"{client['metadata']['uid']}.c0.stop").touch()
    await eventually(is_held_back)
    assert len(machine.runs_of(client, "c0")) == 1
    (pipes / "deaf").unlink()
    await eventually(lambda: len(machine.runs_of(client, "c0")) == 2, within_seconds=120)
    assert_delivered(machine, [client])


async def test_no_container_starts_in_the_memory_of_a_force_deleted_pod(cluster, machine):
    stubborn = pod(machine, "stubborn", slice_of(30))
    command = stubborn["spec"]["containers"][0]["command"]
    command[-1] = command[-1].replace("trap exit TERM", "trap '' TERM")
    others = pod(machine, "others", {"nvidia.com/gpu": len(CARDS_GB) - 1})
    stubborn, _ = await start(cluster, machine, [stubborn, others])
    successor = await cluster.create(pod(machine, "successor", slice_of(30)))

    async def container_id():
        status = (await cluster.get("Pod", "stubborn"))["status"]
        return status.get("containerStatuses", [{}])[0].get("containerID")

    name = (await eventually(container_id)).partition("://")[2]
    assert machine.processes_of(name)
    await cluster.force_delete("Pod", "stubborn")
    await eventually(lambda: machine.runs_of(successor, "c0"))
    assert not machine.processes_of(name)
