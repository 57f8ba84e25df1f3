"""Placing gangs after a real `helm install`, by a service with only the chart's own rights."""

import itertools
import json
from collections import Counter

import anyio
import pytest
import pytest_asyncio

from muster.sandbox.control_plane import control_plane
from tests.support.cluster import open_cluster
from tests.support.command import EXAMPLES, ROOT, muster
from tests.support.manifests import APIS, gang, member_of, node, nodes, pod, pod_group
from tests.support.outcomes import bound, events, placements, waiting
from tests.support.waiting import eventually_passes

# The clean-up after each test spares this namespace's Leases.
SYSTEM = "kube-system"
GODEL_GROUP = f"{APIS['godel']}/PodGroup"
INSTALL = ("install", "muster", ROOT / "charts" / "muster", "--namespace", SYSTEM)


@pytest.fixture(scope="module")
def own_plane():
    """The service that these tests share must not schedule the pods of others."""
    with control_plane() as plane:
        yield plane


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def service(own_plane):
    async with open_cluster(own_plane) as cluster:
        await cluster.helm(*INSTALL)
        await cluster.path(GODEL_GROUP)
        kubeconfig = await cluster.service_account_kubeconfig("muster", namespace=SYSTEM)
        names = ("--scheduler-name", "muster", "--scheduler-name", "godel-scheduler")
        yield await cluster.start_muster(*names, kubeconfig=kubeconfig)


@pytest.fixture
async def cluster(own_plane, service):
    logged_before = len(service.log)
    async with open_cluster(own_plane) as cluster:
        yield cluster
    print(log := service.log[logged_before:])
    assert "Forbidden" not in log, "the chart grants too little"


async def sees(cluster, node_count):
    """Nodes and pods come by different watches. Wait until the service has caught up on nodes."""
    expected = f"0/{node_count} nodes" if node_count else "no nodes available"
    for attempt in itertools.count():
        name = f"probe-{node_count}-{attempt}"
        await cluster.create(pod(name, gpus=1000))
        message = await waiting(cluster, name, "Unschedulable")
        await cluster.force_delete("Pod", name)
        if expected in message:
            return


async def test_of_two_interleaved_gangs_one_gets_everything_and_the_other_follows(cluster):
    a, b = gang("a", [1, 1]), gang("b", [1, 1])
    await cluster.create_all([*nodes(2, gpus=1), a[0], b[0], a[1], b[1]])
    assert sorted(await bound(cluster, "a-0", "a-1")) == ["n1", "n2"]
    await waiting(cluster, "b-0", "Unschedulable", "Insufficient nvidia.com/gpu")

    await cluster.set_phase("a-0", "Succeeded")
    await cluster.create(pod("witness"))
    await bound(cluster, "witness")
    assert (await placements(cluster)).keys() == {"a-0", "a-1", "witness"}

    await cluster.set_phase("a-1", "Succeeded")
    assert sorted(await bound(cluster, "b-0", "b-1")) == ["n1", "n2"]


@pytest.mark.parametrize(
    "sizes", [(2, 3, 5, 6), (5, 2, 6, 3), (4, 3, 3, 2, 2, 2), (2, 3, 2, 4, 2, 3)]
)
async def test_a_gang_of_mixed_sizes_that_just_fits_is_placed(cluster, sizes):
    await cluster.create_all([*nodes(2, gpus=8), *gang("g", sizes)])
    places = await bound(cluster, *(f"g-{index}" for index in range(len(sizes))))
    used = Counter()
    for place, gpus in zip(places, sizes, strict=True):
        used[place] += gpus
    assert used == {"n1": 8, "n2": 8}


async def test_a_search_that_runs_out_of_budget_says_so(cluster):
    config = {"configurations": [{"name": "allocate", "arguments": {"searchBudget": 1}}]}
    await cluster.create_all([*nodes(2, gpus=8), *gang("g", [4, 3, 3, 2, 2, 2], scheduler="hasty")])
    await cluster.start_muster("--scheduler-name", "hasty", config=config)
    await waiting(cluster, "g-0", "Unschedulable", "ran out of budget")
    assert await placements(cluster) == {}


async def test_a_pod_names_its_missing_pod_group_and_binds_once_that_appears(cluster):
    await cluster.create_all([node("n1"), pod("p", **member_of("scheduler-plugins", "late"))])
    await waiting(cluster, "p", "WaitingForPodGroup", f"{cluster.namespace}/late does not exist")
    await cluster.create(pod_group("scheduler-plugins", "late", 1))
    assert await bound(cluster, "p") == ["n1"]


async def test_creating_a_pod_never_depends_on_muster(cluster):
    admission = "admissionregistration.k8s.io/v1"
    for kind in ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"):
        assert await cluster.list(f"{admission}/{kind}") == []
    created = await cluster.create_all(gang("g", [1, 1], scheduler="a-muster-that-is-down"))
    assert [each["status"]["phase"] for each in created] == ["Pending", "Pending"]


async def test_the_godel_example_shows_godels_phases_conditions_and_lock(cluster):
    async def in_phase(phase):
        async def group():
            found = await cluster.get(GODEL_GROUP, "render")
            assert found.get("status", {}).get("phase") == phase
            return found

        return await eventually_passes(group)

    await cluster.create(node("n1"))
    await cluster.kubectl("apply", "-f", EXAMPLES / "godel" / "podgroup.yaml")
    await in_phase("Pending")
    assert "render" in (await cluster.kubectl("get", "podgroups")).stdout

    await cluster.kubectl("apply", "-f", EXAMPLES / "godel" / "worker-1.yaml")
    await waiting(cluster, "worker-1", "WaitingForMembers", "1 of the 2 members")
    await in_phase("Pending")

    await cluster.kubectl("apply", "-f", EXAMPLES / "godel" / "worker-2.yaml")
    assert await bound(cluster, "worker-1", "worker-2") == ["n1", "n1"]
    group = await in_phase("Scheduled")
    lock = group["metadata"]["annotations"]["godel.bytedance.com/podgroup-final-op-lock"]
    assert lock == "binder"
    assert group["status"]["scheduleStartTime"]
    conditions = group["status"]["conditions"]
    assert [(each["phase"], each.get("message")) for each in conditions] == [
        ("Pending", None),
        ("PreScheduling", "More than 2 pods has been created but not fully scheduled"),
        ("Scheduled", "More than 2 pods has been scheduled"),
    ]
    for each in conditions:
        assert (each["reason"], each["status"]) == (each["phase"], "True")
        assert each["lastTransitionTime"]


async def test_a_plain_pod_is_bound_with_an_event_and_a_trace_id(cluster):
    await cluster.create_all([node("n1"), pod("p", gpus=1)])
    [event] = await events(cluster, "p", "Scheduled")
    assert event["message"] == f"Successfully assigned {cluster.namespace}/p to n1"
    annotations = (await cluster.get("Pod", "p"))["metadata"]["annotations"]
    assert annotations.keys() == {"muster.dev/trace-id", "muster.dev/placement"}


async def test_other_schedulers_pods_are_charged_and_otherwise_left_alone(cluster):
    theirs = pod("theirs", gpus=1, scheduler="default-scheduler", nodeName="n1")
    unplaced = await cluster.create(pod("unplaced", scheduler="default-scheduler"))
    await cluster.create_all([node("n1", gpus=1), theirs, pod("ours", gpus=1)])
    await waiting(cluster, "ours", "Unschedulable", "1 Insufficient nvidia.com/gpu")
    await cluster.force_delete("Pod", "theirs")
    assert await bound(cluster, "ours") == ["n1"]
    assert await cluster.get("Pod", "unplaced") == unplaced


async def test_a_scheduling_gate_on_one_member_holds_back_its_gang(cluster):
    members = gang("g", [1, 1])
    members[1]["spec"]["schedulingGates"] = [{"name": "example.com/quota"}]
    await cluster.create_all([node("n1"), *reversed(members)])
    await waiting(cluster, "g-0", "WaitingForMembers", "scheduling gates hold back 1 more")
    await waiting(cluster, "g-1", "SchedulingGated")
    await cluster.patch("Pod", "g-1", {"spec": {"schedulingGates": None}})
    assert await bound(cluster, "g-0", "g-1") == ["n1", "n1"]


async def test_a_waiting_pod_is_told_the_real_cause_and_only_when_that_changes(cluster):
    taints = [{"key": "team", "effect": "NoSchedule"}]
    await cluster.create_all([node("small", gpus=1), node("tainted", taints=taints)])
    await sees(cluster, 2)
    await cluster.create(pod("p", gpus=2))
    message = await waiting(cluster, "p", "Unschedulable")
    assert message == (
        "0/2 nodes are available: 1 Insufficient nvidia.com/gpu, "
        "1 node(s) had untolerated taint(s). It can never fit on today's nodes: "
        "a pod asks for 2 nvidia.com/gpu, and no node open to it has more than 1."
    )
    [event] = await events(cluster, "p", "FailedScheduling")
    assert (event["type"], event["message"]) == ("Warning", message)
    before = await cluster.get("Pod", "p")

    await cluster.create(node("small-too", gpus=1))
    await sees(cluster, 3)
    assert await cluster.get("Pod", "p") == before
    assert await events(cluster, "p", "FailedScheduling") == [event]

    await cluster.create(node("cordoned", unschedulable=True))
    await waiting(cluster, "p", "Unschedulable", "1 node(s) were unschedulable")


async def test_a_constraint_that_muster_cannot_honour_keeps_the_pod_pending(cluster):
    disk = {"name": "disk", "gcePersistentDisk": {"pdName": "disk"}}
    await cluster.create_all([node("n1"), pod("p", volumes=[disk])])
    await waiting(cluster, "p", "Unsupported", "inline gcePersistentDisk volumes")


async def test_a_malformed_annotation_stops_only_its_own_gang_until_it_is_mended(cluster):
    broken = gang("broken", [1], settings={"min-member": "two"})
    await cluster.create_all([node("n1"), *broken, *gang("sound", [1, 1])])
    await bound(cluster, "sound-0", "sound-1")
    await waiting(cluster, "broken-0", "InvalidSpec", "muster.dev/min-member is invalid: 'two'")
    mended = {"metadata": {"annotations": {"muster.dev/min-member": "1"}}}
    await cluster.patch("Pod", "broken-0", mended)
    assert await bound(cluster, "broken-0") == ["n1"]


async def test_the_simulator_reads_what_kubectl_prints_and_agrees_with_the_service(cluster):
    awkward = ("0x" + "f" * 40, "<<", "=", "no", "12:30", "2030-01-31", "1e3", "~", "a\n\x1b\x85 é")
    notes = {f"example.com/note-{index}": text for index, text in enumerate(awkward)}
    await cluster.create_all([*nodes(2, gpus=1), pod_group("godel", "g", 2)])
    await cluster.create_all([pod(f"g-{index}", 1, **member_of("godel", "g")) for index in (0, 1)])
    await bound(cluster, "g-0", "g-1")
    await cluster.create(pod("late", gpus=1, annotations=notes))
    message = await waiting(cluster, "late", "Unschedulable")

    for form in ("yaml", "json"):
        dump = await cluster.kubectl("get", "nodes,pods,podgroups", "-A", "-o", form)
        result = await anyio.to_thread.run_sync(simulate, dump.stdout)
        assert result.stderr == ""
        fates = {each["name"]: each for each in json.loads(result.stdout)["pods"]}
        assert fates.pop("late")["reason"] == f"Unschedulable: {message}"
        assert {name: each["node"] for name, each in fates.items()} == await placements(cluster)


def simulate(manifests):
    return muster("simulate", "-f", "-", "-o", "json", stdin=manifests)
