"""What each kind of owner makes of its pods. Every node has one GPU, and so does every pod."""

import pytest

from tests.support.manifests import node, nodes, owned_by, pod, queue
from tests.support.operators import (
    EXCLUSIVE_GROUPS,
    EXCLUSIVE_JOBS,
    IN_ORDER,
    job_set,
    kubeflow_job,
    lws,
    owner,
    ray_cluster,
    ray_group,
    ray_job,
    role,
    spark,
    template_of,
)
from tests.support.owned import (
    LWS,
    child_of,
    cluster,
    group_of,
    job_of,
    jobs_of,
    only,
    pod_of,
    ray_head,
    ray_workers,
    replicas_of,
    spark_pods,
)

ELSEWHERE = pod("", 1, scheduler="default-scheduler")
URGENT = {"priority": 10}


def racks(*sizes):
    return [
        node(f"r{rack}-{at}", gpus=1, labels={"rack": f"r{rack}"})
        for rack, size in enumerate(sizes)
        for at in range(size)
    ]


def racks_of(core, *names):
    return {core.bound[name].partition("-")[0] for name in names}


def held(core):
    return sorted(hold.node for hold in core.state.views.holds())


def of_job_set(*roles, first=(), indexes=None, **options):
    made = job_set("j", *roles, **options)
    return [made, *jobs_of(made, *first, indexes=indexes)]


def of_lws(replicas, size, indexes=None, **options):
    made = lws("s", replicas, size, **options)
    return [made, *(each for at in range(replicas) for each in group_of(made, at, indexes))]


def of_kubeflow(kind, counts, first=(), **options):
    made = kubeflow_job(kind, "k", counts, **options)
    return [made, *replicas_of(made, *first)]


def of_ray(*groups, named=True, **options):
    made = ray_cluster("r", *groups, **options)
    workers = (ray_workers(made, each["groupName"], named=named) for each in groups)
    return [made, ray_head(made), *(each for some in workers for each in some)]


def at_least(count):
    return {"runPolicy": {"schedulingPolicy": {"minAvailable": count}}}


MPI = {"Launcher": 1, "Worker": 3}
AUTOSCALED = {"enableInTreeAutoscaling": True}

# The objects that exist at first, the GPUs that they need, and how many pods then bind.
STARTS = {
    "JobSet": (of_job_set(role("driver"), role("w", 2, replicas=2)), 5, 5),
    "fewer completions": (of_job_set(role("w", 4, completions=2), indexes=range(2)), 2, 2),
    "InOrder": (of_job_set(role("a"), role("b", 2), role("c"), first="a", **IN_ORDER), 4, 1),
    "behind Ready": (of_job_set(role("a", 2), role("b", after={"a": "Ready"}), first="a"), 3, 2),
    "behind Complete": (
        of_job_set(role("a"), role("b", 4, after={"a": "Complete"}), first="a"),
        1,
        1,
    ),
    "Ready behind Complete": (
        of_job_set(
            role("a"),
            role("b", 2, after={"a": "Complete"}),
            role("c", after={"b": "Ready"}),
            first="b",
        ),
        3,
        2,
    ),
    "a role of another scheduler": (
        of_job_set(role("a", 2), role("b", 2, ELSEWHERE), first="a"),
        2,
        2,
    ),
    "a role that names a gang": (
        of_job_set(
            role("a", 2),
            role("b", 2, pod("", annotations={"muster.dev/pod-group": "b"})),
            first="a",
        ),
        2,
        2,
    ),
    "a stated size": (of_job_set(role("w", 4), annotations={"muster.dev/min-member": "3"}), 3, 3),
    "a template's size": (
        of_job_set(role("w", 4, pod("", 1, annotations={"muster.dev/min-member": "2"}))),
        2,
        2,
    ),
    "LeaderWorkerSet": (of_lws(2, 4), 4, 4),
    "LeaderReady": (of_lws(1, 4, [0], startupPolicy="LeaderReady"), 4, 1),
    "a leader elsewhere": (of_lws(1, 4, leader=pod("", scheduler="other")), 3, 3),
    "PyTorchJob": (of_kubeflow("PyTorchJob", {"Master": 1, "Worker": 3}), 4, 4),
    "elastic": (
        of_kubeflow(
            "PyTorchJob", {"Worker": 4}, elasticPolicy={"minReplicas": 2, "maxReplicas": 4}
        ),
        2,
        2,
    ),
    "elastic with a master": (
        of_kubeflow("PyTorchJob", {"Master": 1, "Worker": 4}, elasticPolicy={"minReplicas": 3}),
        3,
        3,
    ),
    "only maxReplicas": (
        of_kubeflow("PyTorchJob", {"Worker": 3}, elasticPolicy={"maxReplicas": 8}),
        3,
        3,
    ),
    "TFJob": (of_kubeflow("TFJob", {"Chief": 1, "PS": 2, "Worker": 2}), 5, 5),
    "minAvailable": (of_kubeflow("TFJob", {"PS": 1, "Worker": 4}, **at_least(3)), 3, 3),
    "MPIJob": (of_kubeflow("MPIJob", MPI), 4, 4),
    "WaitForWorkersReady": (
        of_kubeflow("MPIJob", MPI, ["worker"], launcherCreationPolicy="WaitForWorkersReady"),
        4,
        3,
    ),
    "RayCluster": (of_ray(ray_group("a", 3, minReplicas=1), ray_group("b", 1)), 4, 5),
    "autoscaled": (of_ray(ray_group("a", 3, minReplicas=2), **AUTOSCALED), 2, 3),
    "hosts": (of_ray(ray_group("a", 2, minReplicas=1, numOfHosts=3), **AUTOSCALED), 3, 4),
    "replicas with no name": (of_ray(ray_group("a", 2, numOfHosts=2), named=False), 4, 5),
    "Spark": ([app := spark("s", 8), *spark_pods(app, 0)], 1, 1),
    "spark-submit": (spark_pods(None, 0), 1, 1),
}


@pytest.mark.parametrize(("objects", "gpus", "bound"), STARTS.values(), ids=STARTS)
def test_a_job_starts_only_once_all_that_must_run_together_fits(objects, gpus, bound):
    core = cluster(*nodes(gpus - 1, 1))
    core.add_in_turn(*objects)
    assert (core.bound, held(core)) == ({}, [])
    core.add(node("last", gpus=1))
    assert len(core.bound) == bound
    core.add(pod("other", 1))  # Whatever no member has taken is held for the later ones.
    assert "other" not in core.bound

    gangs = {each.key for each in core.state.views.gangs() if each.members.bound}
    core.restart()
    assert {each.key[:3] for each in core.state.views.gangs() if each.members.bound} == {
        each[:3] for each in gangs
    }
    assert (len(core.bound), core.released) == (bound, [])


def test_later_stages_take_the_places_that_were_held_for_them():
    made = job_set("j", role("a"), role("b", 2), role("c"), **IN_ORDER)
    core = cluster(*nodes(4, 1), made, *jobs_of(made, "a"))
    core.add(pod("other", 1))
    for name, bound in (("b", 3), ("c", 4)):
        core.add_in_turn(*jobs_of(made, name))
        assert len(core.bound) == bound
    assert "other" not in core.bound
    assert held(core) == []


def test_a_stage_behind_complete_is_a_gang_of_its_own():
    made = job_set("j", role("data"), role("node", 3, after={"data": "Complete"}))
    core = cluster(*nodes(2, 1), made, *jobs_of(made, "data"))
    core.set_phase("Succeeded", "j-data-0-0")
    core.add_in_turn(*jobs_of(made, "node"))
    assert list(core.bound) == ["j-data-0-0"]
    assert core.state.views.summary("default/j-node")
    core.add(node("n3", gpus=1))
    assert len(core.bound) == 4


def test_the_pods_of_an_earlier_attempt_never_count():
    made = job_set("j", role("w", 2, replicas=2))
    core = cluster(*nodes(8, 1), made, *jobs_of(made))
    core.delete("Pod", "j-w-1-0", "j-w-1-1")
    again = jobs_of(made, attempt=1)
    core.add_in_turn(*again[:3])
    assert len(core.bound) == 2
    assert "has 2 of the 4 members" in core.cause("j-w-0r-0").message
    core.add_in_turn(*again[3:])
    assert len(core.bound) == 6


def test_the_pods_of_a_job_that_is_made_again_never_count():
    made = job_set("j", role("a", 2), role("b"))
    core = cluster(*nodes(6, 1), made, *jobs_of(made))
    core.delete("Job", "j-a-0")
    job, *pods = jobs_of(made, "a")
    job["metadata"]["uid"] = "again"
    for each in pods:
        each["metadata"] |= {"name": f"new-{each['metadata']['name']}", **child_of(job)}
    core.add(job, pods[0])
    assert len(core.bound) == 3
    core.add(pods[1])
    assert len(core.bound) == 5


def test_a_job_with_more_completions_than_parallelism_finishes():
    made = job_set("j", role("w", 4, completions=5))
    core = cluster(*nodes(4, 1), made, *jobs_of(made))
    core.set_phase("Succeeded", *core.bound)
    core.add(*only("Pod", jobs_of(made, indexes=[4])))
    assert "j-w-0-4" in core.bound


@pytest.mark.parametrize(
    "status",
    [{"conditions": [{"type": "Complete", "status": "True"}]}, {"failedIndexes": "0,1"}],
    ids=["complete", "failed for good"],
)
def test_no_gang_waits_for_the_pods_of_a_job_that_will_run_no_more(status):
    made = job_set("j", role("a", 2), role("b", 2))
    ended = only("Job", jobs_of(made, "a"))
    core = cluster(*nodes(4, 1), made, *ended, *jobs_of(made, "b"))
    assert core.bound == {}
    core.patch("Job", "j-a-0", {"status": status})
    assert len(core.bound) == 2


def test_the_first_pod_of_an_exclusive_job_goes_where_the_whole_job_fits():
    made = job_set("j", role("w", 4), annotations={EXCLUSIVE_JOBS: "rack"})
    core = cluster(*racks(2, 4), made, *jobs_of(made, indexes=[0]))
    assert (racks_of(core, "j-w-0-0"), len(held(core))) == ({"r1"}, 3)
    core.add_in_turn(*only("Pod", jobs_of(made, indexes=[1, 2, 3])))
    assert (racks_of(core, *core.bound), len(core.bound)) == ({"r1"}, 4)


def test_later_exclusive_jobs_each_need_a_domain_of_their_own():
    roles = role("a"), role("b", 2, replicas=2)
    made = job_set("j", *roles, annotations={EXCLUSIVE_JOBS: "rack"}, **IN_ORDER)
    job, first = jobs_of(made, "a")
    first["metadata"]["labels"]["jobset.sigs.k8s.io/job-key"] = "a"
    core = cluster(*racks(4, 4), made, job, first)
    assert core.bound == {}
    core.add(node("r2-0", gpus=1, labels={"rack": "r2"}))
    assert (core.bound, len(held(core))) == ({"j-a-0-0": "r2-0"}, 4)


def test_room_is_held_on_gpu_nodes_that_only_an_added_toleration_opens():
    tainted = node("gpu", gpus=1)
    tainted["spec"] = {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]}
    objects = of_job_set(role("a", 1, pod("")), role("b"), first="a", **IN_ORDER)
    core = cluster(node("cpu"), tainted, *objects)
    assert (core.bound, held(core)) == ({"j-a-0-0": "cpu"}, ["gpu"])


def test_a_node_selector_takes_the_place_of_exclusive_stages():
    keys = {EXCLUSIVE_JOBS: "rack", "alpha.jobset.sigs.k8s.io/node-selector": "true"}
    made = job_set("j", role("w", 2), annotations=keys)
    core = cluster(*racks(2), made, *jobs_of(made, indexes=[0]))
    assert "has 1 of the 2 members" in core.cause("j-w-0-0").message


def test_the_leader_of_an_exclusive_group_goes_where_the_whole_group_fits():
    made = lws("s", 1, 3, annotations={EXCLUSIVE_GROUPS: "rack"})
    core = cluster(*racks(2, 3), made, *group_of(made, 0, [0]))
    assert (racks_of(core, "s-0"), len(held(core))) == ({"r1"}, 2)


def test_each_group_has_the_size_of_its_own_pods():
    made = lws("s", 2, 4)
    core = cluster(*nodes(5, 1), made)
    core.add_in_turn(*group_of(made, 1), *group_of(made, 0, size=2))
    assert len(core.bound) == 4
    core.add(node("n6", gpus=1))
    assert len(core.bound) == 6


@pytest.mark.parametrize("restarts", [False, True])
def test_a_new_leader_does_not_count_on_the_workers_of_the_old_one(restarts):
    made = lws("s", 1, 3)
    core = cluster(*nodes(6, 1), made, *group_of(made))
    core.delete("Pod", "s-0")
    core.add(*group_of(made, 0, [0]))
    if restarts:
        core.restart()
    assert "has 1 of the 3 members" in core.cause("s-0").message
    core.delete("Pod", "s-0-1", "s-0-2")
    core.add_in_turn(*group_of(made, 0, [1, 2]))
    assert len(core.bound) == 3


def test_a_lost_worker_is_replaced_alone():
    made = lws("s", 1, 3, group={"restartPolicy": "None"})
    core = cluster(*nodes(3, 1), made, *group_of(made))
    core.delete("Pod", "s-0-2")
    core.add(*group_of(made, 0, [2]))
    assert len(core.bound) == 3


@pytest.mark.parametrize(
    ("size", "sizes", "together"),
    [(4, (3, 2), [("", "-1"), ("-2", "-3")]), (5, (2, 3), [("", "-1", "-2"), ("-3", "-4")])],
)
def test_the_sub_groups_of_a_group_each_share_a_domain(size, sizes, together):
    keys = {f"{LWS}subgroup-size": "2", f"{LWS}subgroup-exclusive-topology": "rack"}
    made = lws("s", 1, size)
    core = cluster(*racks(*sizes), made, *group_of(made, annotations=keys))
    assert [len(racks_of(core, *(f"s-0{end}" for end in ends))) for ends in together] == [1, 1]


@pytest.mark.parametrize(
    ("workers", "first"), [(3, ["master-0", "worker-0"]), (4, ["worker-0", "worker-1"])]
)
def test_a_master_is_in_the_first_block_only_if_the_workers_leave_room(workers, first):
    keys = {"muster.dev/subgroup-size": "2", "muster.dev/subgroup-topology": "rack"}
    objects = of_kubeflow("PyTorchJob", {"Master": 1, "Worker": workers}, annotations=keys)
    core = cluster(*racks(2, 2, 1), *objects)
    assert len(core.bound) == workers + 1
    assert len(racks_of(core, *(f"k-{name}" for name in first))) == 1


def test_an_elastic_job_gives_up_only_its_spare_members_singly():
    policy = {"minReplicas": 2, "maxReplicas": 4}
    core = cluster(*nodes(3, 1), *of_kubeflow("PyTorchJob", {"Worker": 4}, elasticPolicy=policy))
    assert len(core.bound) == 3
    core.add(pod("first", 1, **URGENT))
    assert len(core.released) == 1
    core.add(pod("second", 1, **URGENT))
    assert len(core.released) == 3


def test_a_launcher_joins_its_workers():
    made = kubeflow_job("MPIJob", "k", MPI, launcherCreationPolicy="WaitForWorkersReady")
    core = cluster(*nodes(4, 1), made, *replicas_of(made, "worker"))
    core.add_in_turn(*reversed(replicas_of(made, "launcher")))
    (gang,) = core.state.views.gangs()
    assert (gang.key.name, len(gang.members.bound), held(core)) == ("k", 4, [])


def test_one_ray_group_does_not_stand_in_for_another():
    nowhere = pod("", 1, nodeSelector={"pool": "none"})
    groups = ray_group("a", 3, minReplicas=1), ray_group("b", 1, nowhere, minReplicas=1)
    assert cluster(*nodes(3, 1), *of_ray(*groups, **AUTOSCALED)).bound == {}


@pytest.mark.parametrize("options", [AUTOSCALED, {}], ids=["autoscaled", "by hand"])
@pytest.mark.parametrize("restarts", [False, True])
def test_ray_grows_and_shrinks_by_whole_replicas(options, restarts):
    group = ray_group("a", 1, minReplicas=1, numOfHosts=4)
    made, *pods = of_ray(group, **options)
    core = cluster(*nodes(10, 1), made, *pods)
    core.patch("RayCluster", "r", {"spec": {"workerGroupSpecs": [group | {"replicas": 3}]}})
    if restarts:
        core.restart()
    core.add(*ray_workers(made, "a", [1, 2]))
    assert len(core.bound) == 9
    core.add(*(pod(f"urgent-{at}", 1, **URGENT) for at in range(3)))
    assert len({name[:3] for name in core.released}) == 1
    assert len(core.released) == 4


def test_a_suspended_ray_group_and_replicas_above_the_maximum_are_not_waited_for():
    made = ray_cluster("r", ray_group("a", 5, maxReplicas=1), ray_group("b", 2, suspend=True))
    core = cluster(*nodes(1, 1), made, ray_head(made), *ray_workers(made, "a", [0]))
    assert len(core.bound) == 2


def test_the_submitter_of_a_ray_job_stands_alone_in_its_queue():
    top = ray_job("r", ray_group("a", 8), labels={"muster.dev/queue": "team"})
    job = job_of(top, "r", {"template": template_of()})
    core = cluster(*nodes(1, 1), queue("team"), top, job, pod_of(job, "submitter", template_of()))
    (submitter,) = core.state.views.pods.values()
    assert (submitter.node, submitter.membership, submitter.queue) == ("n1", None, "team")


@pytest.mark.parametrize("application", [spark("s", 2), None], ids=["operator", "spark-submit"])
def test_spark_loses_executors_before_its_driver(application):
    core = cluster(*nodes(3, 1), *filter(None, [application]))
    core.add_in_turn(*spark_pods(application, 3))
    assert len(core.bound) == 3
    core.add(pod("first", 1, **URGENT), pod("second", 1, **URGENT))
    assert sorted(core.released) == ["spark-1-exec-0", "spark-1-exec-1"]


def _job_pod(labels):
    parent = {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "cron"}}
    job = job_of(parent, "job", {"parallelism": 4, "completions": 4})
    return [job, pod_of(job, "p", template_of(), labels)]


def _of_old_version():
    old = owner("MPIJob", "old") | {"apiVersion": "kubeflow.org/v1"}
    return [pod_of(old, "p", template_of(), {"training.kubeflow.org/job-name": "old"})]


ALONE = {
    "a Job": _job_pod({}),
    "a Job that is not seen": _job_pod({})[1:],
    "an orphaned Job": _job_pod({"jobset.sigs.k8s.io/jobset-name": "gone"}),
    "a Deployment": [pod("p", 1, metadata=owned_by("ReplicaSet", "web"))],
    "a StatefulSet": [pod("p", 1, metadata=owned_by("StatefulSet", "db"))],
    "an Argo step": [pod("p", 1, metadata=owned_by("Workflow", "dag"))],
    "a version that is not read": _of_old_version(),
    "min-member 1": [pod("p", 1, annotations={"muster.dev/min-member": "1"})],
    "min-member 1 in a template": of_job_set(
        role("w", 4, pod("", 1, annotations={"muster.dev/min-member": "1"}))
    ),
    "min-member 1 on the owner": of_lws(1, 4, annotations={"muster.dev/min-member": "1"}),
}


@pytest.mark.parametrize("objects", ALONE.values(), ids=ALONE)
def test_other_pods_start_singly(objects):
    core = cluster(*nodes(1, 1), *objects)
    assert len(core.bound) == 1
    assert not any(each.membership for each in core.state.views.pods.values())
