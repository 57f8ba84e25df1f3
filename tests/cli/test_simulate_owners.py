"""`muster simulate` plays the controllers of Jobs, Deployments and StatefulSets."""

import json

import pytest
import yaml
from msgspec import structs

from muster.simulator.controllers.manager import is_owner_spec
from muster.simulator.rehearsal import Rehearsal
from muster.state.events import EntryUpdated
from tests.support.advice import copy_of
from tests.support.command import complaint
from tests.support.manifests import (
    node,
    nodes,
    owned_by,
    pod,
    queue,
    queued_job,
    slice_of,
    sliced_node,
)
from tests.support.workloads import job, member, run_of

GRACE = {"terminationGracePeriodSeconds": 30}
INDEX = "batch.kubernetes.io/job-completion-index"
DISRUPTED = {"onPodConditions": [{"type": "DisruptionTarget"}]}
KILLED = {"onExitCodes": {"operator": "NotIn", "values": [0]}}


def at(minutes):
    return {"creationTimestamp": f"2030-01-31T{minutes // 60:02}:{minutes % 60:02}:00Z"}


def lasting(runtime, name="", gpus=1, **options):
    timed = {"muster.dev/simulated-runtime": runtime}
    return pod(name, gpus, annotations=timed, **GRACE | options)


def high(minutes=30, gpus=1, name="high", **options):
    return lasting("10m", name, gpus, priority=9, metadata=at(minutes), **options)


def app(kind, name, replicas, template=None, *, metadata=None, **spec):
    template = template or pod("", 1, **GRACE)
    spec |= {"replicas": replicas, "template": {key: template[key] for key in ("metadata", "spec")}}
    metadata = {"name": name, **at(0), **(metadata or {})}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": spec}


def running(name, kind, owner, node_name="n1", **options):
    return pod(
        name, 1, nodeName=node_name, metadata=owned_by(kind, owner) | at(0), **GRACE | options
    )


def policy(action, rule=DISRUPTED):
    return {"podFailurePolicy": {"rules": [{"action": action, **rule}]}}


@pytest.fixture
def result(muster):
    def run(manifests):
        ended = muster("simulate", "-f-", "-ojson", stdin=json.dumps(manifests).encode())
        assert ended.returncode == 0, ended.stderr
        return json.loads(ended.stdout)

    return run


@pytest.fixture
def starts(result):
    """Each pod's name and time of binding. A StatefulSet's names repeat, so this is a list."""
    return lambda manifests: [(p["name"], p["boundAtSeconds"]) for p in result(manifests)["pods"]]


@pytest.mark.parametrize("mode", ["NonIndexed", "Indexed"])
@pytest.mark.parametrize(
    "template", [lasting("10m"), member(settings={"simulated-runtime": "10m"})], ids=["", "gang"]
)
def test_a_job_runs_every_wave(starts, template, mode):
    waves = job("j", 2, template, completions=5, completionMode=mode)
    expected = [("j-0", 0), ("j-1", 0), ("j-2", 600), ("j-3", 600), ("j-4", 1200)]
    assert starts([*nodes(1, 8), waves]) == expected


def test_a_job_without_completions_runs_one_wave(starts):
    work_queue = job("j", 2, lasting("10m"), completions=None)
    assert starts([*nodes(1, 1), work_queue]) == [("j-0", 0), ("j-1", 600)]


def test_an_admitted_job_keeps_its_quota_between_waves(starts):
    jobs = [queued_job(name, "team", lasting("10m"), completions=2) for name in "ab"]
    found = dict(starts([*nodes(1, 8), queue("team", limit=1), *jobs]))
    assert found == {"a-0": 0, "a-1": 600, "b-0": 1200, "b-1": 1800}


def test_a_job_goes_on_from_its_status(starts):
    last = 2_000_000_000
    status = {"succeeded": last - 3, "completedIndexes": f"0,2-{last - 3}"}
    dumped = job("j", 2, lasting("10m"), completions=last, completionMode="Indexed")
    old = lasting("5m", "j-1-x", nodeName="n1", labels={INDEX: "1"}, metadata=owned_by("Job", "j"))
    expected = [("j-1-x", None), (f"j-{last - 2}", 0), (f"j-{last - 1}", 300)]
    assert starts([*nodes(1, 8), dumped | {"status": status}, old]) == expected


def test_a_finished_job_runs_nothing(starts):
    status = {"conditions": [{"type": "Failed", "status": "True"}]}
    assert starts([*nodes(1, 1), job("j", 1) | {"status": status}]) == []


@pytest.mark.parametrize(
    ("grace", "runtime", "bound_at"), [(0, "9h", 1800), (90, "9h", 1890), (3600, "40m", 2400)]
)
def test_a_bare_victim_takes_its_grace_period_and_is_not_replaced(result, grace, runtime, bound_at):
    low = lasting(runtime, "low", metadata=at(0), terminationGracePeriodSeconds=grace)
    found = result([*nodes(1, 1), low, high()])
    assert [each["boundAtSeconds"] for each in found["pods"]] == [0, bound_at]
    assert found["summary"]["seconds"] == bound_at + 600


def evicted_job(**spec):
    """At 1800 s the first pod is evicted from n1. It has gone by 1860 s, and n2 is free."""
    only_n1 = {"nodeSelector": {"kubernetes.io/hostname": "n1"}}
    blocker = lasting("1m", "blocker", nodeName="n2", metadata=at(0))
    template = lasting("1h", terminationGracePeriodSeconds=60)
    spec.setdefault("metadata", run_of("nightly"))  # Muster does not suspend a CronJob's.
    return [*nodes(2, 1), blocker, high(**only_n1), job("j", 1, template, **spec)]


@pytest.mark.parametrize(
    ("spec", "replacement"),
    [
        ({}, ("j-1", 1810)),
        ({"backoffLimit": 1, "completionMode": "Indexed"}, ("j-0-2", 1810)),
        ({"backoffLimitPerIndex": 1, "completionMode": "Indexed"}, ("j-0-2", 1810)),
        ({"podReplacementPolicy": "Failed"}, ("j-1", 1870)),
        ({"backoffLimit": 0, **policy("Ignore")}, ("j-1", 1870)),
        ({"backoffLimit": 0, **policy("Ignore", KILLED)}, ("j-1", 1870)),
    ],
)
def test_a_job_replaces_an_evicted_pod_after_its_back_off(starts, spec, replacement):
    assert starts(evicted_job(**spec))[1:] == [("high", 1860), ("j-0", 0), replacement]


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"backoffLimit": 0}, "BackoffLimitExceeded"),
        ({"backoffLimit": 0, **policy("Count")}, "BackoffLimitExceeded"),
        (policy("FailJob"), "PodFailurePolicy"),
        ({"backoffLimitPerIndex": 0, "completionMode": "Indexed"}, "FailedIndexes"),
    ],
)
def test_an_eviction_can_fail_a_job(result, spec, reason):
    last = result(evicted_job(**spec))["pods"][-1]
    assert last["name"] == "j-0"
    assert last["reason"].startswith("Preempted: ")
    assert last["reason"].endswith(f"Its Job failed with {reason}.")


@pytest.mark.parametrize("mode", ["NonIndexed", "Indexed"])
@pytest.mark.parametrize("queued", [False, True])
def test_a_job_that_is_evicted_whole_starts_again_and_spends_no_failure(result, mode, queued):
    template = member(settings={"simulated-runtime": "1h"}, **GRACE)
    options = {"backoffLimit": 0, "completionMode": mode, "metadata": at(0)}
    train = queued_job("j", "default", template, 2, **options)
    train = train if queued else job("j", 2, template, **options)
    found = result([*nodes(1, 2), train, high(30), high(60, name="again")])
    own = [each for each in found["pods"] if each["name"].startswith("j")]
    assert [each["boundAtSeconds"] for each in own] == [0, 0, 2430, 2430, 4230, 4230]
    assert all(each["reason"].endswith("Its Job went back into its queue.") for each in own[:4])
    assert (found["summary"]["seconds"], found["summary"]["lostGpuHours"]) == (7830, 1.65)


def test_an_evicted_job_that_is_never_resumed_says_why(result):
    team = {"labels": {"muster.dev/queue": "team"}}
    endless = pod("high", 1, priority=9, metadata=at(30), **team)
    train = queued_job("j", "team", metadata=at(0))
    last = result([*nodes(1, 1), queue("team", limit=1), train, endless])["pods"][-1]
    assert (last["name"], last["node"]) == ("j-1", None)
    assert last["reason"].startswith("WaitingForQuota: Its Job is suspended.")


@pytest.mark.parametrize("owned", [False, True], ids=["deleted", "suspended"])
def test_a_victims_grace_period_is_capped(simulate, tmp_path, owned):
    config = "configurations: [{name: preempt, arguments: {maxGracePeriod: 2m}}]"
    (tmp_path / "config.yaml").write_text(config)
    low = pod("low", 1, metadata=at(0), terminationGracePeriodSeconds=86400)
    low = job("low", 1, low, metadata=at(0)) if owned else low
    fates = simulate([*nodes(1, 1), low, high()], "--config", "config.yaml")
    assert fates["high"]["boundAtSeconds"] == 1920


def test_a_failed_job_loses_its_other_pods(result):
    fragile = job("j", 2, pod("", 1), backoffLimit=0, metadata=at(0))
    found = result([*nodes(1, 2), fragile, high()])
    reasons = sorted(each["reason"].partition(":")[0] for each in found["pods"] if each["reason"])
    assert (reasons, found["summary"]["lostGpuHours"]) == (["JobFailed", "Preempted"], 1)


@pytest.mark.parametrize("kind", ["Deployment", "ReplicaSet"])
def test_replicas_are_replaced_at_once(starts, kind):
    manifests = evicted_job()
    manifests[-1] = app(kind, "web", 1)
    assert starts(manifests)[1:] == [("high", 1830), ("web-0", 0), ("web-1", 1800)]


def test_a_stateful_set_replaces_a_pod_once_it_has_gone(starts):
    manifests = evicted_job()
    manifests[-1] = app("StatefulSet", "db", 1, ordinals={"start": 5})
    assert starts(manifests)[1:] == [("high", 1830), ("db-5", 0), ("db-5", 1830)]


@pytest.mark.parametrize(("order", "count"), [("OrderedReady", 3), ("Parallel", 4)])
def test_an_ordered_stateful_set_stops_at_a_pod_that_waits(starts, order, count):
    found = starts([*nodes(1, 2), app("StatefulSet", "db", 4, podManagementPolicy=order)])
    assert found == [("db-0", 0), ("db-1", 0), ("db-2", None), ("db-3", None)][:count]


@pytest.mark.parametrize("mode", ["WaitForFirstConsumer", "Immediate"])
def test_each_pod_of_a_stateful_set_gets_a_claim(result, mode):
    storage = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "provisioner": "disks"}
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    storage |= {"metadata": {"name": "ssd", "annotations": default}, "volumeBindingMode": mode}
    request = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claims = [{"metadata": {"name": "data"}, "spec": request}]
    manifests = [*nodes(1, 2), app("StatefulSet", "db", 2, volumeClaimTemplates=claims)]
    assert "data-db-0" in result(manifests)["pods"][0]["reason"]
    assert [each["node"] for each in result([*manifests, storage])["pods"]] == ["n1", "n1"]


def test_a_stateful_sets_pod_goes_back_to_the_zone_of_its_volume(result):
    storage = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "provisioner": "disks"}
    storage |= {"metadata": {"name": "ssd"}, "volumeBindingMode": "WaitForFirstConsumer"}
    request = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claims = [{"metadata": {"name": "data"}, "spec": request | {"storageClassName": "ssd"}}]
    zones = [node(n, gpus=1, labels={"topology.kubernetes.io/zone": n}) for n in ("n1", "n2")]
    stateful = app("StatefulSet", "db", 1, volumeClaimTemplates=claims)
    last = result([*zones, *evicted_job()[2:-1], storage, stateful])["pods"][-1]
    assert (last["name"], last["node"], last["boundAtSeconds"]) == ("db-0", "n1", 2430)


def test_a_dump_gets_no_pod_twice(starts):
    hashed = {"labels": {"pod-template-hash": "5d8f"}}
    dump = [
        app("Deployment", "web", 2),
        app("ReplicaSet", "web-5d8f", 2, metadata=owned_by("Deployment", "web")),
        *(running(f"web-5d8f-{x}", "ReplicaSet", "web-5d8f", **hashed) for x in "ab"),
        app("StatefulSet", "db", 1),
        running("db-0", "StatefulSet", "db"),
        job("j", 1, pod("", 1)) | {"status": {"active": 1}},
        running("j-x", "Job", "j"),
    ]
    given = [(name, None) for name in ("web-5d8f-a", "web-5d8f-b", "db-0", "j-x")]
    assert starts([*nodes(1, 8), *dump]) == given
    dump[0]["spec"]["replicas"] = 3
    assert starts([*nodes(1, 8), *dump]) == [*given, ("web-0", 0)]


@pytest.mark.parametrize(
    ("kind", "later"),
    [("ReplicaSet", [("a-0", 2430)]), ("StatefulSet", [("a-7", 2430)]), ("RayCluster", [])],
)
def test_a_pod_is_replaced_though_its_owner_is_not_given(starts, kind, later):
    assert starts([*nodes(1, 1), running("a-7", kind, "a"), high()])[2:] == later


def test_owners_of_one_name_give_their_pods_different_names(starts):
    owners = [job("a", 1), app("Deployment", "a", 1), app("StatefulSet", "a", 1)]
    assert sorted(starts([*nodes(1, 3), *owners])) == [("a-0", 0), ("a-1", 0), ("a-2", 0)]


def test_the_summary_counts_a_slice_as_its_share_of_a_card(muster, result):
    manifests = [sliced_node("n1", gb=16), pod("low", requests=slice_of(4), metadata=at(0))]
    assert result(manifests)["summary"]["lostGpuHours"] == 0
    manifests.append(high(minutes=120))
    assert result(manifests)["summary"]["lostGpuHours"] == 0.5
    table = muster("simulate", "-f-", stdin=json.dumps(manifests).encode()).stdout
    assert table.endswith("; GPU-hours lost to eviction: 0.50\n")


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet", "Job"])
def test_a_move_restarts_the_work_elsewhere_and_counts_as_lost(muster, tmp_path, kind):
    (tmp_path / "config.yaml").write_text("actions: allocate, consolidate")
    template = pod("", 4)
    owner = job("a", 1, template, metadata=at(0)) if kind == "Job" else app(kind, "a", 1, template)
    short = lasting("1m", "short", 8, nodeName="n2", metadata=at(0))
    fixed = pod("fixed", 4, nodeSelector={"kubernetes.io/hostname": "n2"}, metadata=at(5))
    manifests = json.dumps([*nodes(2, 8), short, fixed, owner, pod("big", 8, metadata=at(60))])
    ended = muster("simulate", "-f-", "-ojson", "--config=config.yaml", stdin=manifests.encode())
    found = json.loads(ended.stdout)
    *_, big, old, new = found["pods"]
    assert [each["node"] for each in (big, old, new)] == ["n1", "n1", "n2"]
    assert old["reason"].startswith("Moved: ")
    assert found["summary"]["lostGpuHours"] == 4


def test_endless_work_is_cut_short_and_says_so(muster, monkeypatch):
    monkeypatch.setattr("muster.simulator.simulation.MOST_LATER_PODS", 50)
    manifests = [*nodes(1, 1), job("j", 1, lasting("1s"), completions=2**31 - 1)]
    ended = muster("simulate", "-f-", "-ojson", stdin=json.dumps(manifests).encode())
    summary = json.loads(ended.stdout)["summary"]
    assert (summary["cutShort"], summary["pods"], summary["bound"]) == (True, 51, 51)
    assert "cut short" in ended.stderr


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        (app("Deployment", "a", -1), "spec.replicas"),
        (app("Deployment", "a", "two"), "spec.replicas"),
        (app("Deployment", "a", 2**31 - 1), "more than 100,000 pods"),
        (app("StatefulSet", "a", 2**31 - 1), "more than 100,000 pods"),
        (app("Deployment", "a", 1) | {"spec": []}, "no spec.template"),
        (app("Deployment", "a", 1) | {"spec": {"template": {}}}, "spec.template"),
        (app("Deployment", "a", 1, pod("", containers=1)), "spec.containers"),
        (app("Deployment", "a", 1, pod("", labels={"v": 1})), "put it in quotes"),
        (app("StatefulSet", "a", 1, podManagementPolicy="Fast"), "podManagementPolicy"),
        (app("StatefulSet", "a", 1, volumeClaimTemplates=[{}]), "volumeClaimTemplates[0]"),
        (job("a", 1, backoffLimit=-1), "backoffLimit"),
        (job("a", 1, **policy("Skip")), "podFailurePolicy.rules[0].action"),
        (job("a", 2, completions=None, completionMode="Indexed"), "needs completions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_owner_is_named_with_the_cause(muster, manifest, cause):
    line = complaint(muster("simulate", "-f-", stdin=yaml.dump(manifest).encode()))
    assert f"{manifest['kind']} 'a': " in line
    assert cause in line


def as_live(manifests, without=()):
    """A live cluster's copy has no templates, and of all owners only the Jobs."""
    cluster, goal = copy_of(manifests)
    objects = [
        EntryUpdated(structs.replace(each.entry, template=None)) if is_owner_spec(each) else each
        for each in cluster.objects
        if not (hasattr(each, "pod") and each.pod.name in without)
    ]
    return cluster.holding(objects), goal


def test_a_forecast_counts_the_later_waves_of_live_jobs():
    first = queued_job("first", "team", lasting("10m"), completions=3)
    manifests = [*nodes(1, 8), queue("team", limit=1), first, queued_job("train", "team")]
    cluster, goal = as_live(manifests)
    rehearsal = Rehearsal(cluster, timed=True)
    assert rehearsal.play_until(lambda: rehearsal.has_met(goal))
    assert rehearsal.elapsed == 1800


def test_a_forecast_requeues_a_live_job_that_is_evicted_whole():
    old = lasting("1h", "j-x", nodeName="n1", metadata=owned_by("Job", "j"))
    owner = job("j", 1, lasting("1h"), backoffLimit=0, metadata={"uid": "j"})
    cluster, goal = as_live([*nodes(1, 1), owner, old, lasting("10m", "train", priority=9)])
    rehearsal = Rehearsal(cluster, timed=True)
    rehearsal.play_until(lambda: False)
    assert [each.name for each in rehearsal.evicted_for(goal.uids)] == ["j-x"]
    pods = rehearsal.pods_of(("Job", "default/j"))
    assert [rehearsal.fate(each).bound_at_seconds for each in pods] == [None, 630]


def test_a_forecast_does_not_create_the_pods_that_a_live_job_cannot():
    short = job("a", 3, lasting("10m"))
    cluster, _ = as_live([*nodes(1, 8), short], without=("a-1", "a-2"))
    rehearsal = Rehearsal(cluster, timed=True)
    rehearsal.play_until(lambda: False)
    pods = rehearsal.pods_of(("Job", "default/a"))
    assert [rehearsal.fate(each).bound_at_seconds for each in pods] == [0, 600, 1200]


def test_a_victim_that_states_no_grace_period_exits_at_once(starts):
    assert starts([*nodes(1, 1), pod("low", 1, metadata=at(0)), high()]) == [
        ("low", 0),
        ("high", 1800),
    ]
