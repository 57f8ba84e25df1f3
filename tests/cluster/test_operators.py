"""Jobs with no annotations, from stand-ins for their operators and the real workload controllers.

One scheduler serves every case. Each has a namespace and nodes of its own, so all run at once.
"""

import asyncio
import json

import anyio
import pytest
import yaml

from muster.model.placements import PLACEMENT
from muster.sandbox.control_plane import control_plane
from muster.sandbox.definitions import queue_definition
from muster.sandbox.operators import run_operators
from muster.simulator.controllers.operators.manager import Operators
from tests.support.cluster import open_cluster
from tests.support.command import EXAMPLES, ROOT
from tests.support.gangs import priority_class
from tests.support.manifests import node, owned_by, queue
from tests.support.operator_cases import Case
from tests.support.operators import (
    EXCLUSIVE_GROUPS,
    EXCLUSIVE_JOBS,
    IN_ORDER,
    job_set,
    kind_of,
    kubeflow_job,
    lws,
    ray_cluster,
    ray_group,
    ray_job,
    role,
    slow,
    spark,
    template_of,
    train_job,
)
from tests.support.service import MUSTER
from tests.support.waiting import eventually
from tests.support.workloads import job, member

CASES = {}
CONTROLLERS = ("job", "statefulset", "deployment", "replicaset", "garbagecollector")
FORBIDDEN = "tfjobs"  # The scheduler's account has the chart's rights, but for this kind.
RBAC = "rbac.authorization.k8s.io"


def case(function):
    CASES[function.__name__] = function
    return function


@case
async def a_job_that_names_a_gang_starts_whole(c):
    await c.room(3)
    await c.create(job("j", 4, member(**c.pool), completionMode="Indexed"))
    await c.starts_whole("j", 4)


@case
async def a_plain_job_starts_what_fits(c):
    await c.room(3)
    await c.create(job("j", 10, c.gpu, completions=100))
    await c.bound("j", 3)
    await c.unbound("j", 7)


@case
async def the_last_completion_of_a_gang_binds_alone(c):
    await c.room(4)
    await c.create(job("j", 4, member(**c.pool), completions=5))
    for name in await c.bound("j", 4):
        await c.api.set_phase(name, "Succeeded")
    await c.bound("j", 5)


@case
async def a_job_set_starts_whole(c):
    await c.room(4)
    await c.create(job_set("j", role("driver", 1, c.gpu), role("w", 2, c.gpu, replicas=2)))
    await c.starts_whole("j", 5)


@case
async def in_order_holds_the_later_jobs_room(c):
    await c.room(2)
    await c.create(job_set("j", role("a", 1, slow(c.gpu)), role("b", 2, c.gpu), **IN_ORDER))
    await c.starts_whole("j", 1)
    await c.holds_the_rest("j", 1, 3)


@case
async def a_launcher_behind_ready_has_its_room_held(c):
    await c.room(3)
    launcher = role("launcher", 1, c.gpu, after={"w": "Ready"})
    await c.create(job_set("j", role("w", 2, slow(c.gpu)), launcher))
    await c.holds_the_rest("j", 2, 3)


@case
async def a_stage_behind_complete_is_a_later_gang(c):
    await c.room(3)
    roles = role("data", 1, c.gpu), role("node", 1, c.gpu, after={"data": "Complete"})
    await c.create(*train_job("t", 4, *roles))
    (initializer,) = await c.bound("t", 1)
    await c.create(c.pod("other", 2))
    await c.bound("other", 1)
    await c.remove("other")
    await c.api.set_phase(initializer, "Succeeded")
    await c.starts_whole("t-node", 4)


@case
async def old_pods_do_not_count_toward_a_restart(c):
    await c.room(8)
    workers = role("w", 2, c.gpu, replicas=2, backoffLimit=0)
    await c.create(job_set("j", workers, failurePolicy={"maxRestarts": 1}))
    old = await c.bound("j", 4)
    await c.api.patch("Job", "j-w-1", {"metadata": {"finalizers": ["example.com/slow"]}})
    await c.api.set_phase(min(old), "Failed")
    bound = await c.unbound("j", 2, "WaitingForMembers")
    assert {name for name in old if name.startswith("j-w-1")} <= bound.keys() <= old.keys()

    await c.api.patch("Job", "j-w-1", {"metadata": {"finalizers": None}})

    async def restarted():
        return len((await c.places("j")).keys() - old.keys()) == 4

    await eventually(restarted)


@case
async def an_exclusive_job_leads_into_the_rack_that_fits_it(c):
    await c.room(2, rack=f"{c.name}-a")
    large = {await c.room(2, rack=f"{c.name}-b") for _ in range(2)}
    await c.create(job_set("j", role("w", 4, c.gpu), annotations={EXCLUSIVE_JOBS: "rack"}))
    assert set((await c.bound("j", 4)).values()) == large
    racks = [each["spec"]["nodeSelector"].get("rack") for each in (await c.pods("j")).values()]
    assert racks == [None, *[f"{c.name}-b"] * 3]


@case
async def an_exclusive_group_leads_into_the_rack_that_fits_it(c):
    await c.room(2, rack=f"{c.name}-a")
    large = {await c.room(2, rack=f"{c.name}-b") for _ in range(2)}
    await c.create(lws("s", 1, 4, c.gpu, annotations={EXCLUSIVE_GROUPS: "rack"}))
    assert set((await c.bound("s", 4)).values()) == large


@case
async def each_leaders_group_is_a_gang(c):
    await c.room(6)
    await c.create(lws("s", 2, 4, c.gpu))
    await c.bound("s", 4)
    groups = await c.labels(await c.unbound("s", 4), "leaderworkerset.sigs.k8s.io/group-index")
    assert list(groups.values()) == [4]


@case
async def a_leader_waits_for_its_workers_room(c):
    await c.room(3)
    await c.create(lws("s", 1, 4, c.gpu, leader=slow(c.gpu), startupPolicy="LeaderReady"))
    await c.starts_whole("s", 1)
    await c.holds_the_rest("s", 1, 4)


@case
async def each_group_keeps_its_own_size_in_an_update(c):
    await c.room(5)
    await c.create(serve := lws("s", 2, 2, c.gpu))
    await c.bound("s", 4)
    larger = lws("s", 2, 4, slow(c.gpu))  # It is never ready, so the update stops at one group.
    await c.api.patch(kind_of(serve), "s", {"spec": larger["spec"]})
    await c.starts_whole("s-1", 4)

    old = (await c.api.get("Pod", "s-0-1"))["metadata"]["uid"]
    await c.api.delete("Pod", "s-0")

    async def replaced():
        worker = await c.api.get("Pod", "s-0-1")
        return worker and worker["metadata"]["uid"] != old

    await eventually(replaced)
    assert (await c.bound("s-0", 2)).keys() == {"s-0", "s-0-1"}


@case
async def an_elastic_job_takes_what_fits_and_can_spare_one(c):
    await c.room(3)
    elastic = {"minReplicas": 2, "maxReplicas": 4}
    await c.create(kubeflow_job("PyTorchJob", "p", {"Worker": 4}, c.gpu, elasticPolicy=elastic))
    await c.bound("p", 3)
    before = {each["metadata"]["uid"] for each in (await c.pods("p")).values()}
    await c.create(c.pod("high", 1, priorityClassName="high"))
    await c.bound("high", 1)
    left = [await c.api.get("Pod", name) for name in await c.bound("p", 2)]
    assert {each["metadata"]["uid"] for each in left} < before


@case
async def a_delayed_launcher_joins_its_workers_gang(c):
    await c.room(2)
    counts, policy = {"Launcher": 1, "Worker": 2}, "WaitForWorkersReady"
    await c.create(kubeflow_job("MPIJob", "m", counts, slow(c.gpu), launcherCreationPolicy=policy))
    await c.starts_whole("m", 2)
    await c.holds_the_rest("m", 2, 3)
    records = [each["metadata"]["annotations"][PLACEMENT] for each in (await c.pods("m")).values()]
    assert len({json.loads(each)["run"] for each in records}) == 1


@case
async def one_ray_groups_spare_pods_do_not_stand_in_for_another(c):
    for _ in range(3):
        await c.room(1)
    groups = ray_group("a", 3, c.gpu, minReplicas=1), ray_group("b", 1, c.pod("", 2), minReplicas=1)
    await c.create(ray_cluster("r", *groups, head=c.no_gpu, enableInTreeAutoscaling=True))
    assert await c.unbound("r", 5) == {}
    await c.room(2)
    await c.bound("r", 5)


@case
async def a_ray_cluster_grows_by_whole_replicas(c):
    await c.room(6)

    def cluster(replicas):
        group = ray_group("g", replicas, c.gpu, numOfHosts=4)
        return ray_cluster("r", group, head=c.no_gpu, enableInTreeAutoscaling=True)

    await c.create(cluster(0))
    await c.bound("r", 1)
    await c.api.patch(kind_of(cluster(2)), "r", {"spec": cluster(2)["spec"]})
    await c.bound("r-g", 4)
    replicas = await c.labels(await c.unbound("r-g", 4), "ray.io/worker-group-replica-name")
    assert list(replicas.values()) == [4]


@case
async def a_spark_driver_binds_alone(c):
    await c.room(2)
    await c.create(spark("s", 2, c.pool))
    await c.bound("s", 2)
    assert "s-driver" in await c.unbound("s", 1)


@case
async def a_ray_jobs_submitter_binds_alone(c):
    await c.room(1)
    await c.create(ray_job("r", ray_group("g", 1, c.gpu), head=c.no_gpu, submitter=c.gpu))
    await c.bound("r", 2)
    assert (await c.unbound("r", 1)).keys() == {"r-head", "r-g-worker-0"}
    await c.room(1)
    await c.bound("r", 3)


async def binds_singly(c, kind, waiting):
    await c.room(2)
    template = template_of(c.pod("", 1, labels={"app": "a"}))
    spec = {"replicas": 4, "selector": {"matchLabels": {"app": "a"}}, "template": template}
    await c.create({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "a"}, "spec": spec})
    await c.bound("a", 2)
    await c.unbound("a", waiting)


@case
async def an_ordered_stateful_sets_pods_bind_alone(c):
    await binds_singly(c, "StatefulSet", 1)


@case
async def a_deployments_pods_bind_alone(c):
    await binds_singly(c, "Deployment", 2)


@case
async def a_workflows_steps_bind_alone(c):
    await c.room(1)
    step = {
        "labels": {"workflows.argoproj.io/workflow": "w"},
        "metadata": owned_by("Workflow", "w"),
    }
    step["metadata"]["ownerReferences"][0]["apiVersion"] = "argoproj.io/v1alpha1"
    await c.create(c.pod("w-0", 1, **step), c.pod("w-1", 1, **step))
    await c.bound("w", 1)
    await c.unbound("w", 1)


@case
async def pods_name_the_right_that_their_owner_needs(c):
    await c.room(3)
    await c.create(kubeflow_job("TFJob", "t", {"Chief": 1, "Worker": 1}, c.gpu), c.pod("plain", 1))
    assert await c.unbound("t", 2, "WaitingForPodGroup", f"{FORBIDDEN}.kubeflow.org") == {}
    await c.bound("plain", 1)
    rule = {"apiGroups": ["kubeflow.org"], "resources": [FORBIDDEN], "verbs": ["list", "watch"]}
    await grant(c.cluster, "more", [rule])
    await c.bound("t", 2)


@case
async def each_block_of_ranks_shares_a_rack(c):
    racks = {await c.room(2, rack=rack): rack for rack in "aaabbc"}
    blocks = {"muster.dev/subgroup-size": "4", "muster.dev/subgroup-topology": "rack"}
    await c.create(job_set("j", role("w", 8, c.gpu), annotations=blocks))
    places = await c.bound("j", 8)
    assert "".join(racks[places[name]] for name in sorted(places)) in ("aaaabbbb", "bbbbaaaa")


@case
async def racks_of_one_name_in_two_blocks_are_two_domains(c):
    first, _ = [await c.room(2, block=block, rack="rack-1") for block in "ab"]
    one_rack = {"muster.dev/required-topology": "block,rack"}
    await c.create(job_set("j", role("w", 4, c.gpu), annotations=one_rack))
    assert await c.unbound("j", 4) == {}
    second = await c.room(2, block="a", rack="rack-1")
    assert set((await c.bound("j", 4)).values()) == {first, second}


async def is_resumed_in_its_turn(c, build):
    """`build` gives the manifests of a job of two GPUs, with the owner last."""
    await c.room(4)
    queued = {"labels": {"muster.dev/queue": c.name}, "suspend": True}
    first, second = build("a", **queued), build("b", **queued)
    await c.create(queue(c.name, limit=2), *first)
    await eventually(lambda: c.places("a"))
    await c.create(*second)

    async def events():
        return await c.api.list(
            "Event", fieldSelector="involvedObject.name=b,reason=QuotaNotSatisfied"
        )

    await eventually(events)
    kind = kind_of(first[-1])
    assert [(await c.api.get(kind, name))["spec"]["suspend"] for name in "ab"] == [False, True]
    assert await c.pods("b") == {}
    await c.api.delete(kind, "a")
    await eventually(lambda: c.places("b"))
    assert (await c.api.get(kind, "b"))["spec"]["suspend"] is False


@case
async def a_suspended_job_set_is_admitted(c):
    await is_resumed_in_its_turn(
        c, lambda name, **keys: [job_set(name, role("w", 2, c.gpu), **keys)]
    )


@case
async def a_suspended_train_job_is_admitted(c):
    await is_resumed_in_its_turn(
        c, lambda name, **keys: train_job(name, 2, role("node", 1, c.gpu), **keys)
    )


@case
async def a_suspended_ray_job_is_admitted(c):
    parts = {"head": c.no_gpu, "submitter": c.no_gpu}
    await is_resumed_in_its_turn(
        c, lambda name, **keys: [ray_job(name, ray_group("g", 2, c.gpu), **parts, **keys)]
    )


@case
async def a_what_if_plays_a_suspended_owners_stages(c):
    await c.room(3)
    roles = role("a", 1, slow(c.gpu, 60)), role("b", 2, c.gpu)
    manifest = job_set(
        "j", *roles, labels={"muster.dev/queue": "default"}, suspend=True, **IN_ORDER
    )
    flags = [
        "--from-cluster",
        "--gangs-from-owners",
        "--kubeconfig",
        c.cluster.kubeconfig,
        "-ojson",
    ]
    ended = await anyio.run_process(
        [MUSTER, "simulate", "-f-", *flags], input=json.dumps(manifest).encode(), check=False
    )
    assert ended.returncode == 0, ended.stderr
    assert [each["boundAtSeconds"] for each in json.loads(ended.stdout)["pods"]] == [0, 60, 60]


@case
async def the_examples_run(c):
    await c.add_nodes([node("examples", gpus=12)])
    await c.cluster.kubectl("apply", f"--namespace={c.name}", "-f", EXAMPLES / "operators")
    for prefix, count in (("train", 3), ("serve", 4), ("tune", 4)):
        await c.bound(prefix, count)


async def grant(cluster, name, rules):
    header = {"apiVersion": f"{RBAC}/v1", "metadata": {"name": name}}
    binding = {
        "kind": "ClusterRoleBinding",
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": "muster", "namespace": cluster.namespace}],
    }
    await cluster.create_all([header | {"kind": "ClusterRole", "rules": rules}, header | binding])


async def start_muster(cluster):
    chart = ROOT / "charts/muster"
    rendered = await cluster.helm("template", "muster", chart, "--set=gangsFromOwners=true")
    roles = (each for each in yaml.safe_load_all(rendered.stdout) if each)
    rules = [
        rule | {"resources": resources}
        for each in roles
        if each["kind"] in ("Role", "ClusterRole")
        for rule in each["rules"]
        if (resources := [name for name in rule["resources"] if name != FORBIDDEN])
    ]
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "muster"}}
    await cluster.create_all([account, queue_definition(), priority_class("high", 9)])
    await grant(cluster, "muster", rules)
    kubeconfig = await cluster.service_account_kubeconfig("muster")
    await cluster.start_muster("--no-leader-elect", "--gangs-from-owners", kubeconfig=kubeconfig)


async def run_case(cluster, name):
    namespace = name.replace("_", "-")
    await cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})
    await CASES[name](Case(cluster, namespace))


async def run_cases(plane, names):
    complaints = []
    async with open_cluster(plane) as cluster, anyio.create_task_group() as tasks:
        cluster.start_kubelet()
        await start_muster(cluster)
        # So every operator is installed after Muster.
        await tasks.start(run_operators, plane, Operators(lambda *each: complaints.append(each)))
        cluster.start_controllers(CONTROLLERS)
        runs = (run_case(cluster, name) for name in names)
        outcomes = await asyncio.gather(*runs, return_exceptions=True)
        tasks.cancel_scope.cancel()
    assert complaints == []
    return dict(zip(names, outcomes, strict=True))


@pytest.fixture(scope="module")
def failures(request):
    """What each selected case has raised, if anything."""
    tests = (each for each in request.session.items if each.module is request.module)
    with control_plane() as plane:
        return asyncio.run(run_cases(plane, [each.callspec.params["name"] for each in tests]))


@pytest.mark.parametrize("name", CASES)
def test_case(failures, name):
    if failures[name]:
        raise failures[name]
