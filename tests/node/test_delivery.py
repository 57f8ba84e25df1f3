"""What containers really get, from the real scheduler, agent, kubelet and containerd."""

import asyncio
import json
import signal
from collections import Counter

import pytest

from muster.agent.mps import HOST_FOLDER
from tests.node.machine import CARDS_GB, IMAGE, NODE
from tests.support.manifests import slice_of
from tests.support.waiting import eventually, eventually_passes

WHOLE = {"nvidia.com/gpu": 1}
REPORT = 'echo "$NVIDIA_VISIBLE_DEVICES|$CUDA_MPS_PINNED_DEVICE_MEM_LIMIT" >> "$REPORT"'
RUN_UNTIL_TOLD = 'until /busybox rm "$REPORT.stop" 2>/dev/null; do /busybox sleep 0.5; done'


def container(name, limits, *, init=False):
    script = REPORT if init else f"trap exit TERM; {REPORT}; {RUN_UNTIL_TOLD}"
    return {
        "name": name,
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": ["/busybox", "sh", "-c", script],
        "env": [
            {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
            {"name": "REPORT", "value": f"/reports/$(POD).{name}"},
        ],
        "resources": {"limits": {resource: str(count) for resource, count in limits.items()}},
        "volumeMounts": [{"name": "reports", "mountPath": "/reports"}],
    }


def pod(machine, name, *limits, init=None, **spec):
    """A container for each of `limits`. It needs no network of its own, so the node has no CNI."""
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "schedulerName": "muster",
            "hostNetwork": True,
            "terminationGracePeriodSeconds": 1,
            "initContainers": [container("init", init, init=True)] if init else [],
            "containers": [container(f"c{at}", each) for at, each in enumerate(limits)],
            "volumes": [{"name": "reports", "hostPath": {"path": str(machine.reports)}}],
            **spec,
        },
    }


def mixed_gang(machine, name):
    """Its 20gb slices cannot all share one card, which is what a kubelet could mix up."""
    pods = [
        *(pod(machine, f"{name}-{at}", slice_of(20)) for at in range(3)),
        pod(machine, f"{name}-whole", WHOLE),
        pod(machine, f"{name}-double", slice_of(5, 2), securityContext={"runAsUser": 1000}),
        pod(machine, f"{name}-pair", slice_of(20), slice_of(5), init=slice_of(20)),
    ]
    for each in pods:
        settings = {"muster.dev/pod-group": name, "muster.dev/min-member": str(len(pods))}
        each["metadata"]["annotations"] = settings
    return pods


def gb_of(container):
    ((resource, count),) = container["resources"]["limits"].items()
    size = resource.removeprefix("nvidia.com/gpu").strip("-gb")
    return int(size or 0) * int(count)


async def start(cluster, machine, manifests):
    """Submit pods all at once, and return them when every container has run."""
    return await started(cluster, machine, await asyncio.gather(*map(cluster.create, manifests)))


async def started(cluster, machine, created):
    async def running():
        for program in (machine.kubelet, machine.agent):
            if program.process.poll() is not None:
                pytest.fail(f"{program.name} has exited:\n{program.log}")
        pods = [await cluster.get("Pod", each["metadata"]["name"]) for each in created]
        for each in pods:
            if each["status"]["phase"] == "Failed":
                pytest.fail(f"{each['metadata']['name']} failed: {each['status']}")
            for one in each["spec"]["containers"]:
                assert machine.runs_of(each, one["name"]), each["status"]
        return pods

    return await eventually_passes(running, within_seconds=120)


def assert_delivered(machine, pods):
    """Each container saw its pod's card and its own cap, and no card is overfull."""
    used_gb = Counter()
    for each in pods:
        card, spec = each["metadata"]["annotations"]["muster.dev/gpu"], each["spec"]
        for one in (*spec.get("initContainers", ()), *spec["containers"]):
            cap = f"0={gb_of(one) * 1000}M" if gb_of(one) else ""
            assert set(machine.runs_of(each, one["name"])) == {(card, cap)}
        used_gb[card] += sum(gb_of(one) or max(CARDS_GB) for one in spec["containers"])
    assert max(used_gb.values()) <= max(CARDS_GB)


async def inventory(cluster):
    node = await cluster.get("Node", NODE)
    assert node
    assert "muster.dev/gpu-inventory" in node["metadata"]["annotations"]
    return json.loads(node["metadata"]["annotations"]["muster.dev/gpu-inventory"])["cards"]


async def test_a_gang_of_mixed_sizes_gets_its_cards_and_caps(cluster, machine):
    pods = await start(cluster, machine, mixed_gang(machine, "first"))
    assert_delivered(machine, pods)
    assert len({each["metadata"]["annotations"]["muster.dev/gpu"] for each in pods}) >= 3


async def stop_agent(cluster, machine):
    async def offers_nothing():
        allocatable = (await cluster.get("Node", NODE))["status"]["allocatable"]
        return all(count == "0" for name, count in allocatable.items() if "gpu" in name)

    machine.agent.kill()
    await eventually(offers_nothing)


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
