"""Gangs from owners, whatever the kind: arrival, restarts, settings, bad input and plugins."""

import copy
import runpy
from itertools import permutations

import msgspec
import pytest

from muster.framework import (
    GangSpec,
    Layout,
    Member,
    OwnedGang,
    OwnerKind,
    Plugin,
    Reason,
    Role,
    register_plugin_builder,
)
from muster.kube import kinds
from muster.model import limits
from muster.model.errors import InputError
from muster.model.owners import OwnerObject
from muster.state.effects import MarkJob
from tests.support.command import EXAMPLES
from tests.support.core import Core
from tests.support.manifests import member_of, node, nodes, pod, pod_group, queue, queued_job
from tests.support.operators import (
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
    jobs_of,
    only,
    pod_of,
    ray_head,
    replicas_of,
    spark_pods,
)

QUEUE = "muster.dev/queue"
SPARK_SCHEDULER = "spark.kubernetes.scheduler.name"


def pytorch(name="k", workers=2, template=None, **options):
    made = kubeflow_job("PyTorchJob", name, {"Worker": workers}, template, **options)
    return [made, *replicas_of(made)]


def train_job(**options):
    top = owner("TrainJob", "t", **options)
    made = job_set("t", role("node", 2), metadata=child_of(top))
    return [top, made, *jobs_of(made)]


def set_access(core, name, allowed):
    kind = next(each for each in kinds.watched(core.framework) if each.name == name)
    core.state.apply(kind.access(allowed), core.now)
    core.run()


def gangs(core):
    return {each.key.name: len(each.members.all) for each in core.state.views.gangs()}


def entry(core, kind, name):
    return core.state.views.catalog.of(OwnerObject)[f"default/{kind}/{name}"]


@pytest.mark.parametrize(
    "order", [*permutations(["TrainJob", "JobSet", "Job", "Pod"])], ids="-".join
)
def test_nothing_binds_until_every_object_above_a_pod_has_come(order):
    objects = train_job(labels={QUEUE: "team"})
    core = cluster(*nodes(2, 1), queue("team"))
    for kind in order:
        assert core.bound == {}
        if core.state.views.pods:
            assert "has not been seen yet" in core.cause("t-node-0-0").message
        core.add_in_turn(*only(kind, objects))
    assert [each.queue for each in core.state.views.pods.values() if each.node] == ["team"] * 2
    assert gangs(core) == {"t": 2}


def test_workers_that_are_listed_before_their_leader_join_it():
    made = lws("s", 1, 3)
    core = cluster(*nodes(3, 1), made, *reversed(group_of(made)))
    assert (len(core.bound), gangs(core)) == (3, {"s-0": 3})


def test_a_missing_right_is_named_and_holds_back_only_those_pods():
    made, *pods = pytorch()
    other = lws("s", 1, 2)
    core = cluster(*nodes(5, 1), *pods)
    set_access(core, "PyTorchJob", False)
    core.add(other, *group_of(other), pod("plain", 1))
    assert sorted(core.bound) == ["plain", "s-0", "s-0-1"]
    assert "list and watch pytorchjobs.kubeflow.org" in core.cause("k-worker-0").message
    core.add(made)
    set_access(core, "PyTorchJob", True)
    assert len(core.bound) == 5


@pytest.mark.parametrize(("allowed", "bound"), [(None, 2), (False, 0)], ids=["absent", "forbidden"])
def test_a_parent_is_waited_for_unless_its_kind_is_not_served(allowed, bound):
    core = cluster(*nodes(2, 1), *train_job()[1:])
    set_access(core, "TrainJob", allowed)
    assert len(core.bound) == bound


def test_the_pods_of_a_deleted_owner_never_join_its_namesake():
    old, *pods = pytorch()
    core = cluster(*nodes(4, 1), old, *pods)
    core.delete("PyTorchJob", "k")
    new, *pods = pytorch(metadata={"uid": "again"})
    for each in pods:
        each["metadata"]["name"] += "-new"
    core.add(new, pods[0])
    assert len(core.bound) == 2
    core.add(pods[1])
    assert len(core.bound) == 4


def orphan(core):
    for name in core.bound:
        core.patch("Pod", name, {"metadata": {"ownerReferences": None}})


LOSSES = {
    "nothing": lambda core: None,
    "deleted": lambda core: core.delete("PyTorchJob", "k"),
    "orphaned": orphan,
    "malformed": lambda core: core.patch("PyTorchJob", "k", {"spec": {"pytorchReplicaSpecs": 3}}),
}


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("restarts", [False, True])
def test_bound_pods_stay_one_gang_whatever_becomes_of_their_owner(lose, restarts):
    made, *pods = pytorch(workers=3, annotations={"muster.dev/repair-timeout": "1s"})
    core = cluster(*nodes(3, 1), *pods, made)
    lose(core)
    if restarts:
        core.restart()
    core.wait(3600)
    assert (gangs(core), core.released) == ({"k": 3}, [])
    core.add(pod("urgent", 1, priority=10))
    assert len(core.released) == 3
    assert gangs(core) == {}


@pytest.mark.parametrize("at_first", [False, True])
def test_the_flag_can_change_while_pods_run(at_first):
    made = job_set("j", role("w", 4))
    core = cluster(made, *jobs_of(made))
    core.gangs_from_owners = at_first
    core.restart()
    core.add(*nodes(4, 1))
    core.set_phase("Succeeded", "j-w-0-0")
    core.delete("Pod", "j-w-0-3")
    core.gangs_from_owners = not at_first
    core.restart()
    core.add(*only("Pod", jobs_of(made, indexes=[3])))
    core.wait(3600)
    assert (len(core.bound), core.released) == (4, [])


def test_without_the_flag_pods_start_singly_and_a_size_still_needs_a_gang():
    alone = pod("alone", annotations={"muster.dev/min-member": "1"})
    core = Core(*nodes(1, 1), *pytorch()[1:], alone)
    assert list(core.bound) == ["k-worker-0"]
    assert "no muster.dev/pod-group" in core.cause("alone").message


@pytest.mark.parametrize("keys", [{"min-member": "2"}, {"min-member": "1", "gang-group": "g"}])
def test_other_gang_settings_still_need_a_gang_or_an_owner(keys):
    annotations = {f"muster.dev/{key}": text for key, text in keys.items()}
    core = cluster(*nodes(1, 1), pod("p", annotations=annotations))
    assert "no muster.dev/pod-group" in core.cause("p").message


def test_a_suspended_job_of_gangs_of_one_is_admitted_only_under_the_flag():
    job = queued_job("j", "q", pod("", 1, annotations={"muster.dev/min-member": "1"}))
    objects = *nodes(1, 1), queue("q"), job
    assert [len(each(*objects).emitted(MarkJob)) for each in (cluster, Core)] == [1, 0]


@pytest.mark.parametrize("dialect", ["muster", "scheduler-plugins"])
def test_a_named_gang_wins_and_takes_its_queue_from_the_owner(dialect):
    objects = pytorch(
        workers=4, template=pod("", 1, **member_of(dialect, "k")), labels={QUEUE: "q"}
    )
    core = cluster(*nodes(2, 1), queue("q"), pod_group("scheduler-plugins", "k", 2), *objects)
    bound = [each for each in core.state.views.pods.values() if each.node]
    assert [(each.gang_key.dialect, each.queue) for each in bound] == [(dialect, "q")] * 2


def test_gangs_of_one_name_stay_apart():
    ray = ray_cluster("k")
    named = pod("named", 1, **member_of("muster", "k"))
    core = cluster(*nodes(2, 1), *pytorch(workers=3), ray, ray_head(ray), named)
    assert list(core.bound) == ["k-head"]
    assert "size of gang default/k is unknown" in core.cause("named").message


def test_the_keys_of_the_top_owner_apply_to_the_pods_and_follow_edits():
    keys = {"muster.dev/required-topology": "rack", "muster.dev/max-runtime": "1h"}
    racks = [node(f"n{at}", gpus=1, labels={"rack": rack}) for at, rack in enumerate("abb")]
    objects = train_job(labels={QUEUE: "full"}, annotations=keys)
    core = cluster(*racks, queue("full", limit=1), queue("free"), *objects)
    assert core.cause("t-node-0-0").reason is Reason.WAITING_FOR_QUOTA
    core.patch("TrainJob", "t", {"metadata": {"labels": {QUEUE: "free"}}})
    pods = core.state.views.pods.values()
    assert {(p.node, p.queue, p.ends - core.now) for p in pods} == {
        (name, "free", 3600) for name in ("n1", "n2")
    }


def test_a_team_reclaims_its_guarantee_from_a_whole_staged_job():
    made = job_set("j", role("a", 2), role("b", 2), labels={QUEUE: "guest"}, **IN_ORDER)
    core = cluster(*nodes(4, 1), queue("guest"), queue("host", guarantee=4))
    core.add(made, *jobs_of(made))
    core.add(*pytorch(workers=2, labels={QUEUE: "host"}))
    assert (sorted(core.bound), len(core.released)) == (["k-worker-0", "k-worker-1"], 4)


def test_a_status_update_changes_nothing_and_retries_nothing():
    core = cluster(*nodes(1, 1), *pytorch())
    before, tried = entry(core, "PyTorchJob", "k"), len(core.tried)
    core.patch("PyTorchJob", "k", {"status": {"replicaStatuses": {"Worker": {"active": 2}}}})
    assert entry(core, "PyTorchJob", "k") is before
    core.patch(
        "PyTorchJob", "k", {"status": {"conditions": [{"type": "Running", "status": "True"}]}}
    )
    assert entry(core, "PyTorchJob", "k").has_run
    assert len(core.tried) == tried


SUSPENDED = {"runPolicy": {"suspend": True}}
ELASTIC = {"elasticPolicy": {"minReplicas": 3}}
STAGED = role("a"), role("b", 2, after={"a": "Ready"}), role("c", 3, after={"a": "Complete"})
AUTOSCALED = ray_cluster(
    "k", ray_group("g", 3, minReplicas=1, numOfHosts=2), enableInTreeAutoscaling=True, suspend=True
)
PRICES = [
    (job_set("k", *STAGED, suspend=True), {"a": (1, 1, 1), "b": (1, 2, 2), "c": (1, 0, 3)}),
    (
        kubeflow_job("PyTorchJob", "k", {"Worker": 4, "Master": 1}, **SUSPENDED, **ELASTIC),
        {"master": (1, 1, 1), "worker": (1, 2, 4)},
    ),
    (AUTOSCALED, {"headgroup": (0, 1, 1), "g": (1, 2, 6)}),
    (ray_job("k", ray_group("g", 2), suspend=True), {"headgroup": (0, 1, 1), "g": (1, 2, 2)}),
    (spark("k", 5, suspend=True), {"driver": (1, 1, 1), "executor": (1, 0, 5)}),
]


@pytest.mark.parametrize(("made", "sets"), PRICES, ids=[each["kind"] for each, _ in PRICES])
def test_an_entry_says_what_a_suspended_owner_would_need(made, sets):
    known = entry(cluster(made), made["kind"], "k")
    assert (known.suspended, bool(known.resource_version), known.managed) == (True, True, False)
    assert {
        name: (template.pod.requests.get("nvidia.com/gpu", 0), *counts)
        for name, (template, *counts) in known.pod_sets.items()
    } == sets


def spark_driver(role, **options):
    made = spark("k", 1, role, suspend=True, **options)
    return entry(cluster(made), made["kind"], "k").pod_sets["driver"][0].pod


@pytest.mark.parametrize(
    ("role", "options", "mebibytes"),
    [
        ({"memory": "1g"}, {}, 1024 + 384),
        ({"memory": "10g"}, {"type": "Scala"}, 11 * 1024),
        ({"memory": "10g"}, {"type": "Python"}, 14 * 1024),
        ({"memory": "10g"}, {"type": "R", "memoryOverheadFactor": "0.5"}, 15 * 1024),
        ({"memory": "10g", "memoryOverhead": "2g"}, {"memoryOverheadFactor": "0.5"}, 12 * 1024),
    ],
)
def test_a_spark_pod_is_priced_with_the_overhead_that_spark_adds(role, options, mebibytes):
    assert spark_driver(role, **options).requests["memory"] == mebibytes * 2**20


@pytest.mark.parametrize(
    ("role", "options"),
    [
        ({"schedulerName": "other"}, {"batchScheduler": "muster"}),
        ({"schedulerName": "muster"}, {"sparkConf": {SPARK_SCHEDULER: "other"}}),
        (
            {"schedulerName": "", "template": {"spec": {"schedulerName": "other"}}},
            {"sparkConf": {SPARK_SCHEDULER: "muster"}},
        ),
    ],
)
def test_a_spark_pod_has_the_scheduler_that_its_operator_would_give_it(role, options):
    assert spark_driver(role, **options).scheduler_name == "muster"


def edited(objects, path, value):
    """The objects, with one field of the first one's spec replaced."""
    objects = copy.deepcopy(objects)
    *above, last = ("spec", *path)
    target = objects[0]
    for key in above:
        target = target[key]
    target[last] = value
    return objects


def _job_set(*path, value, **options):
    made = job_set("j", role("a"), role("b"), **options)
    return edited([made, *jobs_of(made, "a")], ("replicatedJobs", *path), value)


def _group(annotations, **options):
    made = lws("s", 1, 4, **options)
    keys = {f"{LWS}{key}": text for key, text in annotations.items()}
    return [made, *group_of(made, 0, [0], annotations=keys)]


def _ray(**fields):
    made = ray_cluster("r", ray_group("g", 1, **fields))
    return [made, ray_head(made)]


BILLION = 10**9
MALFORMED = {
    "no spec": ([pytorch()[0] | {"spec": None}, *pytorch()[1:]], "Expected `object`, got `null`"),
    "text for a number": (_job_set(1, "replicas", value="two"), "replicatedJobs[1].replicas"),
    "negative": (_job_set(1, "replicas", value=-1), "Expected `int` >= 0"),
    "a billion Jobs": (_job_set(1, "replicas", value=BILLION, **IN_ORDER), "20,000 members"),
    "a cycle": (_job_set(0, "dependsOn", value=[{"name": "b", "status": "Ready"}]), "before it"),
    "a status": (_job_set(1, "dependsOn", value=[{"name": "a", "status": "Done"}]), "'Done'"),
    "one name twice": (_job_set(1, "name", value="a"), "two roles with the name 'a'"),
    "another role": (_job_set(0, "name", value="c"), "no replicated job 'a'"),
    "a later template": (
        _job_set(1, "template", "spec", "template", value={"spec": 1}, **IN_ORDER),
        "in its role 'b': Its pod template is invalid",
    ),
    "a setting": (pytorch(annotations={"muster.dev/max-runtime": "soon"}), "max-runtime is inv"),
    "an unknown key": (pytorch(annotations={"muster.dev/quue": "a"}), "muster.dev/quue"),
    "an elastic range": (
        pytorch(elasticPolicy={"minReplicas": 3, "maxReplicas": 2}),
        "above its maxReplicas",
    ),
    "a billion workers": (
        edited(pytorch(), ("pytorchReplicaSpecs", "Worker", "replicas"), BILLION),
        "20,000 members",
    ),
    "a size": (_group({"size": "many"}), "'many'"),
    "a billion in a group": (
        _group({"size": str(BILLION)}, startupPolicy="LeaderReady"),
        "20,000 members",
    ),
    "a sub-group size": (_group({"size": "8", "subgroup-size": "3"}), "divides neither"),
    "a billion hosts": (_ray(numOfHosts=BILLION), "20,000 members"),
    "a range of replicas": (_ray(minReplicas=3, maxReplicas=2), "above maxReplicas"),
    "memory": ([app := spark("s", 1, {"memory": "lots"}), *spark_pods(app, 0)], "'lots'"),
    "a factor": ([app := spark("s", 1, memoryOverheadFactor="nan"), *spark_pods(app, 0)], "'nan'"),
}


@pytest.mark.parametrize(("objects", "text"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_owner_gives_its_own_pods_a_reason(objects, text):
    core = cluster(*nodes(8, 1), *objects, *pytorch("sound"))
    assert sorted(core.bound) == ["sound-worker-0", "sound-worker-1"]
    for each in only("Pod", objects):
        cause = core.cause(each["metadata"]["name"])
        assert cause.reason in (Reason.INVALID, Reason.UNSUPPORTED)
        assert text in cause.message


def test_a_corrected_owner_starts():
    core = cluster(*nodes(2, 1), *pytorch(elasticPolicy={"minReplicas": "two"}))
    core.patch("PyTorchJob", "k", {"spec": {"elasticPolicy": None}})
    assert len(core.bound) == 2


def test_owners_that_own_each_other_do_no_harm():
    top, made, *rest = train_job()
    top["metadata"] |= child_of(made)
    assert len(cluster(*nodes(2, 1), top, made, *rest).bound) == 2


def test_a_namespace_has_only_so_many_stand_ins(monkeypatch):
    monkeypatch.setattr(limits, "STAND_INS", limits.Limit(3, "pods"))
    made = lws("s", 2, 3, startupPolicy="LeaderReady")
    core = cluster(*nodes(6, 1), made, *group_of(made, 0, [0]), *group_of(made, 1, [0]))
    assert "pods in later stages" in core.cause("s-1").message
    core.delete("Pod", "s-0")
    assert list(core.bound) == ["s-1"]


class Sweep(Layout, frozen=True):
    def member(self, pod):
        return Member("trial")


def with_kind(layout, **options):
    def read(raw):
        spec = msgspec.json.decode(raw)["spec"]
        template = msgspec.json.encode(spec["template"])
        return layout(roles=(Role("trial", template, spec["trials"], spec["trials"]),))

    class Sweeps(Plugin):
        def on_plugin_init(self, framework):
            kind = {"api_version": "example.com/v1", "name": "Sweep", "plural": "sweeps"}
            framework.add_owner_kind(OwnerKind(**kind | options, read=read))

    register_plugin_builder("faulty", Sweeps)
    return {"plugins": {"faulty": {}}}


def sweep():
    made = {"apiVersion": "example.com/v1", "kind": "Sweep", "metadata": {"name": "s"}}
    made["spec"] = {"trials": 2, "template": template_of()}
    return [made, *(pod_of(made, f"trial-{at}", template_of()) for at in range(2))]


def test_the_example_plugin_adds_a_kind_that_counts_only_under_the_flag():
    example = runpy.run_path(EXAMPLES / "plugin/muster_site/sweeps.py")
    register_plugin_builder("sweeps", example["Sweeps"])
    config = {"plugins": {"sweeps": {}}}
    core = cluster(*nodes(1, 1), *sweep(), config=config)
    assert core.bound == {}
    core.add(node("n2", gpus=1))
    assert len(core.bound) == 2
    assert len(Core(*nodes(1, 1), *sweep()[1:], config=config).bound) == 1


class Raises(Sweep, frozen=True):
    def member(self, pod):
        raise KeyError("rank")


class WrongMember(Sweep, frozen=True):
    def member(self, pod):
        return Member("trial", subgroup=["a"])


class WrongGang(Sweep, frozen=True):
    def gang(self, pod, roles, jobs):
        return OwnedGang(GangSpec(min_member=1, role_minimums=(("trial", "two"),)))


@pytest.mark.parametrize("layout", [Raises, WrongMember, WrongGang, lambda roles: None])
def test_a_faulty_kind_costs_only_its_own_pods(layout):
    core = cluster(*nodes(4, 1), *sweep(), *pytorch(), config=with_kind(layout))
    assert sorted(core.bound) == ["k-worker-0", "k-worker-1"]
    assert "failed: " in core.cause("trial-0").message


@pytest.mark.parametrize(
    ("options", "text"), [({"name": "JobSet"}, "already"), ({"through": "Job"}, "needs the label")]
)
def test_a_kind_that_cannot_work_is_refused_at_the_start(options, text):
    with pytest.raises(InputError, match=text):
        cluster(config=with_kind(Sweep, **options))
