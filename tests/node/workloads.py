"""Pods whose containers report what they were given, each time they start."""

import asyncio
from collections import Counter

import pytest

from tests.node.machine import CARDS_GB, IMAGE
from tests.support.manifests import slice_of
from tests.support.waiting import eventually_passes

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
    """A container for each of `limits`. It needs no network of its own."""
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


def first_running(manifest, script):
    """The pod, whose first container runs a script before it reports."""
    command = manifest["spec"]["containers"][0]["command"]
    command[-1] = f"{script}; {command[-1]}"
    return manifest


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
        for program in machine.programs:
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
