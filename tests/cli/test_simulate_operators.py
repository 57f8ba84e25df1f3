"""The stand-ins for operators create pods in the real ones' order. Here the pods start singly."""

import json

import pytest

from tests.support.command import EXAMPLES, complaint
from tests.support.manifests import node, nodes, owned_by, pod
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
    slow,
    spark,
    train_job,
)

SLOW = slow(seconds=60)
BRIEF = pod("", 1, annotations={"muster.dev/simulated-runtime": "5m"})
NO_GPU = {"schedulerName": "muster"}
SPARK_CONF = {"spark.kubernetes.scheduler.name": "muster"}
MPI = {"Launcher": 1, "Worker": 2}


def at(minutes):
    return {"creationTimestamp": f"2030-01-31T00:{minutes:02}:00Z"}


@pytest.fixture
def pods(muster):
    def run(*manifests):
        ended = muster("simulate", "-f-", "-ojson", stdin=json.dumps(manifests).encode())
        assert (ended.returncode, ended.stderr) == (0, "")
        return json.loads(ended.stdout)["pods"]

    return run


def starts(fates):
    """The names of the pods that were bound at each time."""
    times = {each["boundAtSeconds"] for each in fates}
    names = {
        t: sorted(each["name"] for each in fates if each["boundAtSeconds"] == t) for t in times
    }
    return {time: " ".join(each) for time, each in names.items()}


ORDERS = {
    "any order": (
        [job_set("j", role("a", 1, SLOW), role("b", 1, replicas=2))],
        {0: "j-a-0-0 j-b-0-0 j-b-1-0"},
    ),
    "in order": (
        [job_set("j", role("a", 2, SLOW), role("b", 1, SLOW), role("c"), **IN_ORDER)],
        {0: "j-a-0-0 j-a-0-1", 60: "j-b-0-0", 120: "j-c-0-0"},
    ),
    "behind Ready": (
        [job_set("j", role("a", 1, SLOW), role("b", after={"a": "Ready"}), role("c"))],
        {0: "j-a-0-0 j-c-0-0", 60: "j-b-0-0"},
    ),
    "a TrainJob behind Complete": (
        train_job("t", 2, role("data", 1, BRIEF), role("node", after={"data": "Complete"})),
        {0: "t-data-0-0", 300: "t-node-0-0 t-node-0-1"},
    ),
    "groups": ([lws("s", 2, 2, SLOW)], {0: "s-0 s-0-1 s-1 s-1-1"}),
    "LeaderReady": (
        [lws("s", 1, 3, SLOW, startupPolicy="LeaderReady")],
        {0: "s-0", 60: "s-0-1 s-0-2"},
    ),
    "PyTorch": (
        [kubeflow_job("PyTorchJob", "p", {"Master": 1, "Worker": 1}, SLOW)],
        {0: "p-master-0 p-worker-0"},
    ),
    "TensorFlow": ([kubeflow_job("TFJob", "t", {"PS": 1, "Worker": 1})], {0: "t-ps-0 t-worker-0"}),
    "MPI": ([kubeflow_job("MPIJob", "m", MPI, SLOW)], {0: "m-launcher-0 m-worker-0 m-worker-1"}),
    "WaitForWorkersReady": (
        [kubeflow_job("MPIJob", "m", MPI, SLOW, launcherCreationPolicy="WaitForWorkersReady")],
        {0: "m-worker-0 m-worker-1", 60: "m-launcher-0"},
    ),
    "hosts": (
        [ray_cluster("r", ray_group("g", 5, maxReplicas=1, numOfHosts=2))],
        {0: "r-g-worker-0-0 r-g-worker-0-1 r-head"},
    ),
    "a submitter": ([ray_job("r", ray_group("g", 1, SLOW))], {0: "r-g-worker-0 r-head", 60: "r-0"}),
    "executors": ([spark("s", 2)], {0: "s-driver s-exec-1 s-exec-2"}),
    "a scheduler in sparkConf": (
        [spark("s", 1, {"schedulerName": ""}, sparkConf=SPARK_CONF)],
        {0: "s-driver s-exec-1"},
    ),
    "an overhead that no node has": (
        [spark("s", 1, {"memory": "10g"}, memoryOverheadFactor="999")],
        {None: "s-driver"},
    ),
    "suspended": (
        [
            job_set("j", role("a"), suspend=True),
            *train_job("t", 1, suspend=True),
            kubeflow_job("MPIJob", "m", MPI, runPolicy={"suspend": True}),
            ray_cluster("c", suspend=True),
            ray_job("r", suspend=True),
            spark("s", 1, suspend=True),
        ],
        {},
    ),
}


@pytest.mark.parametrize(("owners", "expected"), ORDERS.values(), ids=ORDERS)
def test_pods_come_in_their_operators_order(pods, owners, expected):
    assert starts(pods(*nodes(1, 8), *owners)) == expected


@pytest.mark.parametrize(
    "manifest",
    [
        job_set("x", role("a", 2, replicas=2), annotations={EXCLUSIVE_JOBS: "rack"}),
        lws("x", 2, 2, annotations={EXCLUSIVE_GROUPS: "rack"}),
    ],
    ids=lambda manifest: manifest["kind"],
)
def test_followers_come_once_their_leader_is_bound_and_join_its_domain(pods, manifest):
    assert len(pods(manifest)) == 2
    racks = [node(f"{rack}{n}", gpus=1, labels={"rack": rack}) for n in "12" for rack in "ab"]
    fates = sorted(pods(*racks, manifest), key=lambda each: each["name"])
    assert "".join(each["node"][0] for each in fates) in ("aabb", "bbaa")


def test_executors_wait_for_their_driver(pods):
    assert starts(pods(spark("s", 2))) == {None: "s-driver"}


LOSSES = {
    "JobSet": (
        job_set("x", role("a", backoffLimit=0, replicas=2), failurePolicy={"maxRestarts": 1}),
        "x-a-0-0-2 x-a-1-0-2",
    ),
    "JobSet that may not restart": (job_set("x", role("a", backoffLimit=0, replicas=2)), ""),
    "LeaderWorkerSet": (lws("x", 1, 3, leader=pod("")), "x-0 x-0-1 x-0-2"),
    "LeaderWorkerSet that keeps its group": (
        lws("x", 1, 3, leader=pod(""), group={"restartPolicy": "Default"}),
        "x-0-1",
    ),
    "TFJob": (kubeflow_job("TFJob", "x", {"Worker": 1}, pod("", 2)), "x-worker-0"),
    "RayCluster": (
        ray_cluster("x", ray_group("g", 1, numOfHosts=2)),
        "x-g-worker-1-0 x-g-worker-1-1",
    ),
    "Spark": (
        spark("x", 1, {"gpu": {"name": "nvidia.com/gpu", "quantity": 2}}, NO_GPU),
        "x-exec-2",
    ),
}


@pytest.mark.parametrize(("manifest", "replacements"), LOSSES.values(), ids=LOSSES)
def test_an_operator_answers_an_eviction(pods, manifest, replacements):
    high = BRIEF | {"metadata": BRIEF["metadata"] | at(10) | {"name": "high"}}
    high["spec"] = high["spec"] | {"priority": 9}
    fates = pods(*nodes(1, 2), manifest | {"metadata": manifest["metadata"] | at(0)}, high)
    later = [each["name"] for each in fates if each["boundAtSeconds"] and each["name"] != "high"]
    assert " ".join(sorted(later)) == replacements


@pytest.mark.parametrize(
    "manifest",
    [
        job_set("x", role("a", 1, BRIEF), role("b"), successPolicy={"operator": "Any"}),
        ray_job("x", ray_group("g", 1), submitter=BRIEF, shutdownAfterJobFinishes=True),
    ],
    ids=lambda manifest: manifest["kind"],
)
def test_an_owner_that_ends_deletes_its_other_pods(pods, manifest):
    manifest = manifest | {"metadata": manifest["metadata"] | at(0)}
    fates = {
        each["name"]: each for each in pods(*nodes(1, 2), manifest, pod("next", 2, metadata=at(1)))
    }
    assert fates["next"]["boundAtSeconds"] == 300
    reasons = {each["reason"] for each in fates.values()} - {None}
    assert reasons == {f"OperatorDeleted: Its {manifest['kind']} has ended."}


def test_an_owner_adopts_its_pods_in_the_input(pods):
    def given(name, labels):
        return pod(name, nodeName="n1", labels=labels, metadata=owned_by("RayCluster", "r"))

    own = given("head-x", {"ray.io/node-type": "head"}), given("g-x", {"ray.io/group": "g"})
    fates = pods(*nodes(1, 8), ray_cluster("r", ray_group("g", 2)), *own)
    assert starts(fates) == {None: "g-x head-x", 0: "r-g-worker-0"}


@pytest.mark.parametrize(("folder", "count"), [("kubeflow", 4), ("kuberay", 3), ("spark", 3)])
def test_the_examples_for_operators_own_gang_settings_give_their_pods(simulate, folder, count):
    names = ("--scheduler-name=default-scheduler", "--scheduler-name=volcano")
    fates = simulate(nodes(1, 8), "-f", EXAMPLES / folder, *names)
    assert [each["node"] for each in fates.values()] == ["n1"] * count


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        (owner("JobSet", "a"), "replicatedJobs"),
        (owner("JobSet", "a") | {"spec": []}, "$.spec"),
        (job_set("a", role("x", after={"x": "Ready"})), "dependsOn 'x' is no earlier"),
        (job_set("a", role("x", 2**20)), "more than 100,000 pods"),
        (job_set("a", role("x", 1, pod("", containers=1))), "spec.containers"),
        (train_job("a", 1)[1], "no manifest defines its TrainingRuntime 'a'"),
        (lws("a", 1, 0), "$.spec.leaderWorkerTemplate.size"),
        (kubeflow_job("MPIJob", "a", {"Worker": 1}), "needs a Launcher"),
        (ray_job("a", ray_group("g", -1)), "replicas"),
        (spark("a", 1, {"memory": "lots"}), "'lots' is not an amount of memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_owner_is_named_with_the_cause(muster, manifest, cause):
    line = complaint(muster("simulate", "-f-", stdin=json.dumps(manifest).encode()))
    assert "'a" in line
    assert cause in line
