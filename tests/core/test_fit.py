"""One pod at a time: what it takes, where it may go, and what it is told when it waits."""

import msgspec
import pytest

from muster.kube.wire.pods import read_pod
from muster.model.causes import Reason
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod


def container(cpu, **fields):
    return {"name": f"c{cpu}", "resources": {"requests": {"cpu": cpu}}, **fields}


def sidecar(cpu):
    return container(cpu, restartPolicy="Always")


@pytest.mark.parametrize(
    ("spec", "millicores"),
    [
        ({"containers": [container("1"), container("2")]}, 3000),
        ({"containers": [container("1")], "initContainers": [container("4")]}, 4000),
        ({"containers": [container("1")], "initContainers": [container("2"), sidecar("3")]}, 4000),
        ({"containers": [container("1")], "initContainers": [sidecar("3"), container("2")]}, 5000),
        ({"containers": [container("1")], "overhead": {"cpu": "100m"}}, 1100),
        ({"containers": [container("1")], "resources": {"requests": {"cpu": "6"}}}, 6000),
        ({"containers": [container("1")], "resources": {"limits": {"cpu": "6"}}}, 1000),
        ({"containers": [{"resources": {"limits": {"cpu": 2}}}]}, 2000),
    ],
)
def test_effective_requests(spec, millicores):
    assert read_pod(msgspec.json.encode(pod("p", **spec))).requests == {
        "cpu": millicores,
        "pods": 1,
    }


TAINT = {"key": "team", "value": "a", "effect": "NoSchedule"}
PORT = {"containers": [{"name": "web", "ports": [{"containerPort": 80, "hostPort": 80}]}]}


@pytest.mark.parametrize(
    ("cluster", "newcomer", "complaint"),
    [
        ([node("n", gpus=1)], pod("p", 2), "1 Insufficient nvidia.com/gpu"),
        (
            [node("n")],
            pod("p", requests={"example.com/fpga": 1}),
            "1 Insufficient example.com/fpga",
        ),
        ([node("n", pods=1), pod("q", nodeName="n")], pod("p"), "1 Too many pods"),
        (
            [node("n", gpus=1), pod("q", 1, scheduler="other", nodeName="n")],
            pod("p", 1),
            "1 Insufficient nvidia.com/gpu",
        ),
        ([node("n", taints=[TAINT])], pod("p"), "1 node(s) had untolerated taint(s)"),
        ([node("n", unschedulable=True)], pod("p"), "1 node(s) were unschedulable"),
        (
            [node("n")],
            pod("p", nodeSelector={"zone": "a"}),
            "1 node(s) didn't match Pod's node affinity/selector",
        ),
        (
            [node("n"), pod("q", nodeName="n", **PORT)],
            pod("p", **PORT),
            "1 node(s) didn't have free ports for the requested pod ports",
        ),
    ],
)
def test_a_waiting_pod_is_told_the_cause(cluster, newcomer, complaint):
    core = Core(*cluster, newcomer)
    assert core.cause("p").reason is Reason.UNSCHEDULABLE
    assert core.cause("p").message.startswith(f"0/1 nodes are available: {complaint}.")


def test_a_pod_that_comes_before_its_node_is_charged_to_it():
    core = Core(pod("early", 1, nodeName="n1"), pod("p", 1))
    assert core.cause("p").message == "no nodes available to schedule pods."
    core.add(*nodes(1, 1))
    assert "p" not in core.bound
    core.delete("Node", "n1")
    core.add(*nodes(1, 1))
    assert "p" not in core.bound


def test_a_terminating_pod_keeps_its_room_and_a_finished_one_does_not():
    core = Core(*nodes(1, 1), pod("old", 1, nodeName="n1"), pod("p", 1))
    core.terminate("old")
    assert "p" not in core.bound
    core.set_phase("Failed", "old")
    assert core.bound["p"] == "n1"


def test_requests_too_large_for_an_integer_array_do_not_wrap_around():
    hogs = [pod(f"hog-{n}", requests={"memory": "7Ei"}, nodeName="n1") for n in range(4)]
    core = Core(*nodes(1, 1), *hogs, pod("p", requests={"memory": "1Mi"}))
    assert "Insufficient memory" in core.cause("p").message


def test_gated_pods_and_other_schedulers_pods_are_left_alone():
    core = Core(
        *nodes(1, 2), pod("p", schedulingGates=[{"name": "g"}]), pod("q", scheduler="other")
    )
    assert (core.bound, core.effects) == ({}, [])
    core.patch("Pod", "p", {"spec": {"schedulingGates": None}})
    assert core.bound == {"p": "n1"}


def test_gpus_are_packed():
    core = Core(*nodes(3, 4), *(pod(f"p{n}", 1) for n in range(5)), pod("whole", 4))
    assert sorted(core.bound.values()) == ["n1"] * 4 + ["n2", "n3"]


def test_pods_without_gpus_stay_off_gpu_nodes_while_they_can():
    busy = pod("busy", 8, nodeName="full")
    core = Core(node("idle"), node("full", cpu="2"), node("plain", gpus=0, cpu="2"), busy)
    core.add_in_turn(*(pod(f"p{n}", requests={"cpu": 2}) for n in range(3)))
    assert [core.bound[f"p{n}"] for n in range(3)] == ["plain", "full", "idle"]


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (pod("p", workloadRef={"name": "w", "podGroup": "g"}), "spec.workloadRef"),
        (pod("p", annotations={"muster.dev/min-members": "2"}), "muster.dev/min-members"),
    ],
)
def test_what_cannot_be_honoured_keeps_a_pod_pending(manifest, words):
    core = Core(*nodes(1, 8), manifest)
    assert core.cause("p").reason is Reason.UNSUPPORTED
    assert words in core.cause("p").message


def test_a_malformed_annotation_affects_only_its_gang():
    core = Core(*nodes(1, 8), *gang("bad", [1], settings={"min-member": "two"}), *gang("good", [1]))
    assert list(core.bound) == ["good-0"]
    assert core.cause("bad-0").reason is Reason.INVALID
    assert "muster.dev/min-member is invalid: 'two'" in core.cause("bad-0").message
