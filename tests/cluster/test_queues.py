"""Queues, eviction and backfill after a real `helm install`, with only the chart's own rights.

No kubelet runs unless a test starts one, so an evicted pod stays until the test removes it. Jobs
declare minutes, and the tests end them without waiting that long.
"""

import json

import pytest
import yaml

from muster.sandbox.advertiser import run_advertiser
from muster.sandbox.control_plane import control_plane
from tests.support.cluster import open_cluster
from tests.support.command import EXAMPLES, ROOT
from tests.support.gangs import Gangs, condition_of, kind_of, priority_class
from tests.support.manifests import (
    gang,
    node,
    nodes,
    pod,
    pod_group,
    queue,
    slice_of,
    sliced_node,
)
from tests.support.service import Service
from tests.support.waiting import eventually, eventually_passes
from tests.support.workloads import in_queue

SYSTEM = "kube-system"  # The clean-up after each test spares this namespace's Leases.
QUEUE = "muster.dev/v1/Queue"
GPU = "nvidia.com/gpu"
CONFIG = {"configurations": [{"name": "reserve", "arguments": {"stallTime": "3s"}}]}


class Installation:
    """The chart's release, and a service that outlives a test."""

    def __init__(self, plane):
        self.plane, self.service, self._kubeconfig = plane, None, None

    async def start(self, cluster):
        if self._kubeconfig is None:
            await cluster.helm("install", "muster", ROOT / "charts/muster", "--namespace", SYSTEM)
            for kind in (QUEUE, kind_of("scheduler-plugins")):
                await cluster.path(kind)
            self._kubeconfig = await cluster.service_account_kubeconfig("muster", namespace=SYSTEM)
        if self.service is None or self.service.exit_code is not None:
            config = self.plane.workspace.directory / "config.yaml"
            config.write_text(yaml.safe_dump(CONFIG))
            self.service = Service(self.plane.workspace, self._kubeconfig, "--config", config)
            await self.service.ready()

    async def stop(self):
        assert await self.service.terminate() == 0
        assert "Forbidden" not in self.service.log


@pytest.fixture(scope="module")
def installation():
    with control_plane() as plane:
        yield Installation(plane)


@pytest.fixture
async def cluster(installation):
    async with open_cluster(installation.plane) as cluster:
        await installation.start(cluster)
        earlier = installation.service.log
        yield cluster
    print(log := installation.service.log.removeprefix(earlier))
    assert "Forbidden" not in log, "the chart grants too little"
    assert installation.service.exit_code is None


@pytest.fixture
def gangs(cluster):
    return Gangs(cluster)


def timed(name, minutes, gpus=1, **options):
    return pod(name, gpus, annotations={"muster.dev/max-runtime": f"{minutes}m"}, **options)


async def status(cluster, name, **fields):
    """Wait until a Queue's status has these fields. `used` and `borrowed` are in GPUs."""

    async def check():
        shown = (await cluster.get(QUEUE, name)).get("status")
        assert shown is not None
        shown |= {key: float(shown[key].get(GPU, 0)) for key in ("used", "borrowed")}
        assert {field: shown[field] for field in fields} == fields, shown

    await eventually_passes(check)


async def evicted(cluster, count):
    """Wait until exactly this many pods are being deleted, each marked as preempted."""

    async def check():
        pods = [p for p in await cluster.list("Pod") if "deletionTimestamp" in p["metadata"]]
        assert len(pods) == count
        return pods

    pods = await eventually_passes(check)
    for each in pods:
        condition = condition_of(each, "DisruptionTarget")
        assert (condition["status"], condition["reason"]) == ("True", "PreemptionByScheduler")
    return {each["metadata"]["name"]: each for each in pods}


async def nominated(cluster, name):
    return (await cluster.get("Pod", name))["status"].get("nominatedNodeName")


async def test_usage_falls_to_nothing_when_pods_go_though_their_group_stays(cluster, gangs):
    await gangs.add_nodes(nodes(1, 8))
    group = pod_group("scheduler-plugins", "a", 2)
    await cluster.create_all(
        [queue("leak", limit=2), group, *gang("a", [1, 1], **in_queue("leak"))]
    )
    await status(cluster, "leak", used=2)
    await gangs.remove("a")
    await status(cluster, "leak", used=0)
    await cluster.create_all(gang("b", [1, 1], **in_queue("leak")))
    await gangs.bound("b", 2)


async def test_a_limit_on_gpu_memory_counts_slices(cluster, gangs):
    cluster.start_kubelet()
    await gangs.add_nodes([sliced_node("n")])
    pods = [pod(f"p-{n}", requests=slice_of(4), **in_queue("memory")) for n in range(3)]
    await cluster.create_all([queue("memory", limit={"muster.dev/gpu-memory": 8}), *pods])
    await gangs.bound("p", 2)
    await gangs.waiting("p-2", "WaitingForQuota", "it uses 8 of its limit of 8")
    await status(cluster, "memory", used=0.5, waiting=1)


async def test_an_autoscaler_sees_only_what_fits_the_limit(cluster, gangs):
    await gangs.add_nodes([])
    await cluster.create_all(
        [queue("one", limit=8), *gang("g", [8] * 5, quorum=1, **in_queue("one"))]
    )

    async def check():
        pods = (await gangs.pods("g")).values()
        reasons = sorted(condition_of(each, "PodScheduled").get("reason", "") for each in pods)
        assert reasons == ["Unschedulable"] + ["WaitingForQuota"] * 4

    await eventually_passes(check)


async def test_only_a_job_that_ends_in_time_uses_the_gap_before_a_big_gang(cluster, gangs):
    await gangs.add_nodes(nodes(2, 1))
    await cluster.create_all([timed("run-10", 10), timed("run-20", 20)])
    await gangs.bound("run", 2)
    await cluster.create_all(gang("big", [1, 1]))
    await gangs.waiting("big", "Unschedulable")
    await cluster.set_phase("run-10", "Succeeded")
    # Ten minutes have not really passed, so they are added to what each newcomer declares.
    await cluster.create_all([timed("long-0", 30), timed("long-1", 30), timed("short", 15)])
    assert (await gangs.record("short"))["backfill"]
    await cluster.set_phase("short", "Succeeded")
    await cluster.create(timed("long-2", 30))
    await gangs.waiting("long", "Unschedulable")
    await cluster.set_phase("run-20", "Succeeded")
    await gangs.bound("big", 2)
    assert await gangs.places("long") == {}


async def test_a_reservation_leaves_other_hardware_alone(cluster, gangs):
    h100, t4 = ({"nodeSelector": {"model": model}} for model in ("h100", "t4"))
    await gangs.add_nodes([node(model, labels={"model": model}) for model in ("h100", "t4")])
    await cluster.create(timed("busy", 60, gpus=4, **h100))
    await gangs.bound("busy", 1)
    await cluster.create_all(gang("big", [8], **h100))
    await gangs.waiting("big", "Unschedulable")
    await cluster.create_all([pod("t4", 1, **t4), pod("small", 1, **h100)])
    await gangs.bound("t4", 1)
    await gangs.waiting("small", "Unschedulable")
    await cluster.set_phase("busy", "Succeeded")
    await gangs.bound("big", 1)


async def test_nobody_is_evicted_if_no_node_can_be_cleared(cluster, gangs):
    await gangs.add_nodes(nodes(2, 2))
    await cluster.create(priority_class("high", 9))
    for name in ("n1", "n2"):
        here = {"nodeSelector": {"kubernetes.io/hostname": name}}
        await cluster.create(pod(f"run-low-{name}", 1, **here))
        await cluster.create(pod(f"run-high-{name}", 1, priorityClassName="high", **here))
    await gangs.bound("run", 4)
    await cluster.create(pod("big", 2, priorityClassName="high"))
    await gangs.waiting("big", "Unschedulable", "No node can be cleared")
    assert (await evicted(cluster, 0), await nominated(cluster, "big")) == ({}, None)


@pytest.mark.parametrize("guarantee", [0, 1])
async def test_equal_jobs_of_two_queues_run_in_turn(cluster, gangs, guarantee):
    first, second = f"first{guarantee}", f"second{guarantee}"
    await cluster.create_all(queue(name, guarantee=guarantee) for name in (first, second))
    await gangs.add_nodes(nodes(1, 1))
    await cluster.create(pod("a", 1, **in_queue(first)))
    await gangs.bound("a", 1)
    await cluster.create(pod("b", 1, **in_queue(second)))
    await gangs.waiting("b", "Unschedulable")
    await gangs.caught_up()
    await evicted(cluster, 0)
    await cluster.set_phase("a", "Succeeded")
    await gangs.bound("b", 1)


async def test_one_card_is_reclaimed_and_held_across_a_restart(cluster, gangs, installation):
    kubelet = cluster.start_kubelet()
    await gangs.add_nodes([sliced_node("n", 2)])
    borrowed = [pod(f"g-{n}", requests=slice_of(8), **in_queue("guest")) for n in range(4)]
    await cluster.create_all([queue("owner", guarantee=1), queue("guest"), *borrowed])
    await status(cluster, "guest", used=2, borrowed=2, waiting=0)

    async def all_run():
        return all(each["status"]["phase"] == "Running" for each in await cluster.list("Pod"))

    await eventually(all_run)
    kubelet.cancel()
    cluster.background(run_advertiser(cluster.client))

    await cluster.create(pod("mine", requests=slice_of(12), **in_queue("owner")))
    victims = await evicted(cluster, 2)
    (card,) = {each["metadata"]["annotations"]["muster.dev/gpu"] for each in victims.values()}
    assert await nominated(cluster, "mine") == "n"
    await gangs.waiting("mine", "WaitingForVictims")
    first, second = victims
    await cluster.force_delete("Pod", first)
    await cluster.create(pod("sneak", requests=slice_of(8), **in_queue("guest")))
    await gangs.waiting("sneak", "Unschedulable")

    await installation.stop()
    await installation.start(cluster)
    await gangs.caught_up()
    assert (await evicted(cluster, 1)).keys() == {second}
    await cluster.force_delete("Pod", second)
    await gangs.bound("mine", 1)
    assert (await cluster.get("Pod", "mine"))["metadata"]["annotations"]["muster.dev/gpu"] == card
    assert (await gangs.places("sneak"), len(await gangs.places("g"))) == ({}, 2)


async def test_executors_go_newest_first_and_the_driver_stays(cluster, gangs):
    await cluster.create_all([queue("lender", guarantee=2), queue("spark")])
    await gangs.add_nodes(nodes(1, 4))
    driver = gang("spark", [1], quorum=1, **in_queue("spark", **{"spark-role": "driver"}))
    await cluster.create_all(
        [*driver, *gang("spark", [1] * 3, quorum=1, first=1, **in_queue("spark"))]
    )
    await gangs.bound("spark", 4)
    await cluster.create(pod("mine", 2, **in_queue("lender")))
    assert (await evicted(cluster, 2)).keys() == {"spark-2", "spark-3"}
    cluster.start_kubelet()
    await gangs.bound("mine", 1)
    assert (await gangs.places("spark")).keys() == {"spark-0", "spark-1"}


async def test_a_hold_for_min_resources_counts_against_the_limit_and_expires(cluster, gangs):
    await cluster.create(queue("greedy", limit=200))
    await gangs.add_nodes(nodes(1, 256))
    brief = {"muster.dev/wait-time": "4s"}
    group = pod_group("scheduler-plugins", "d", 1, annotations=brief, minResources={GPU: 200})
    await cluster.create(group)
    await cluster.create(
        pod("d", 1, annotations={"muster.dev/pod-group": "d"}, **in_queue("greedy"))
    )
    await gangs.bound("d", 1)
    await cluster.create(pod("next", 1, **in_queue("greedy")))
    await gangs.waiting("next", "WaitingForQuota", "it uses 200 of its limit of 200")
    await gangs.bound("next", 1)


async def test_nodes_do_not_idle_for_a_gang_that_waits_on_an_endless_pod(cluster, gangs):
    await gangs.add_nodes(nodes(3, 1))
    await cluster.create(pod("endless", 1, annotations={"muster.dev/preemptible": "false"}))
    await gangs.bound("endless", 1)
    await cluster.create_all(gang("big", [1] * 3))
    await gangs.waiting("big", "Unschedulable")
    await cluster.create(pod("small", 1))
    await gangs.waiting("small", "Unschedulable")
    await gangs.bound("small", 1)


async def test_a_team_that_has_had_nothing_goes_next_after_a_restart(cluster, gangs, installation):
    await cluster.create_all([queue("busy"), queue("idle")])
    await gangs.add_nodes(nodes(1, 1))
    await cluster.create_all([pod(f"a-{n}", 1, **in_queue("busy")) for n in range(30)])
    (running,) = await gangs.bound("a", 1)
    await cluster.create(pod("b", 1, **in_queue("idle")))
    await gangs.waiting("b", "Unschedulable")

    await installation.stop()
    stored = await cluster.get("ConfigMap", "muster-usage", namespace=SYSTEM)
    tenants = json.loads(stored["data"]["usage.json"])["tenants"]
    (past,) = (each["use"][GPU] for each in tenants if each["queue"] == "busy")
    assert 0 < past < 1
    # With the pod gone, nothing but the stored history tells the two teams apart.
    await cluster.force_delete("Pod", running)
    await installation.start(cluster)
    await gangs.bound("b", 1)


async def test_a_real_disruption_budget_delays_a_preemption(cluster, gangs):
    cluster.start_controllers(["disruption"])
    await gangs.add_nodes(nodes(1, 1))
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}}
    header = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
    await cluster.create(header | {"metadata": {"name": "web"}, "spec": spec})
    await cluster.create_all([priority_class("high", 9), pod("web", 1, labels={"app": "web"})])
    await gangs.bound("web", 1)
    ready = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
    await cluster.patch("Pod", "web", ready, subresource="status")

    await cluster.create(pod("urgent", 1, priorityClassName="high"))
    await gangs.waiting("urgent", "Unschedulable", "PodDisruptionBudget")
    await evicted(cluster, 0)
    await cluster.patch("PodDisruptionBudget", "web", {"spec": {"minAvailable": 0}})
    assert (await evicted(cluster, 1)).keys() == {"web"}
    assert await nominated(cluster, "urgent") == "n1"
    await cluster.force_delete("Pod", "web")
    await gangs.bound("urgent", 1)


async def test_status_covers_the_tree_and_is_written_only_on_a_change(cluster, gangs):
    await gangs.add_nodes(nodes(1, 8))
    still, team = queue("still"), queue("team", parent="org", guarantee=1)
    await cluster.create_all(
        [still, team, pod("p-0", 2, **in_queue("team")), pod("p-1", 2, **in_queue("team"))]
    )
    problem = "Queue team cannot be used: its ancestor 'org' does not exist."
    await status(cluster, "team", used=0, waiting=2, problem=problem)
    await gangs.waiting("p", "WaitingForQueue", problem)
    await cluster.patch(QUEUE, "still", {"status": {"waiting": 7}}, subresource="status")

    await cluster.create_all([queue("org", limit=3), *gang("g", [1], quorum=2, **in_queue("team"))])
    for name in ("org", "team"):
        await status(cluster, name, used=2, borrowed=1, waiting=2, problem="")
    await status(cluster, "still", waiting=7)
    listing = (await cluster.kubectl("get", "mq", "team", "--no-headers")).stdout
    assert listing.split()[:6] == ["team", "org", "1", "2", "1", "2"]

    await cluster.delete(QUEUE, "team")
    await cluster.create(team)
    await status(cluster, "team", used=2, waiting=2)
    await evicted(cluster, 0)


async def test_the_documented_example_runs(cluster, gangs):
    await gangs.add_nodes(nodes(1, 8))
    await cluster.create_all(yaml.safe_load_all((EXAMPLES / "queues.yaml").read_text()))
    await gangs.bound("sweep", 1)
    await status(cluster, "research", used=6, borrowed=2)


async def test_the_pod_itself_names_the_queue_and_the_figures(cluster):
    await cluster.create_all([*nodes(1, 8), queue("team", limit=1)])
    await cluster.create_all(gang("g", [1, 1], settings={"queue": "team"}))
    words = "Queue team has no room for 2 nvidia.com/gpu: it uses 0 of its limit of 1."
    await Gangs(cluster).waiting("g", "WaitingForQuota", words)
