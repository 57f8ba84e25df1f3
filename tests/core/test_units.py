"""Admission of suspended Jobs, and of PodGroups that have no pods yet."""

import random

import pytest

from muster.state import effects
from tests.support.gangs import priority_class
from tests.support.jobs import Admitting, group, jobs, with_volcano
from tests.support.manifests import (
    member_of,
    nodes,
    pod,
    pod_group,
    queue,
    queued_job,
    resource_quota,
    slice_of,
    sliced_node,
)

GPUS = "requests.nvidia.com/gpu"
HIGH = pod("", 1, priorityClassName="high")


def running(name, gpus, team="team", **options):
    return pod(name, gpus, labels={"muster.dev/queue": team}, **options)


def waiting(core):
    by_queue = {}
    for key, each in core.state.views.suspended.items():
        by_queue.setdefault(each.workload.unit.tenant, []).append(key)
    return by_queue


def uses(core, gpus):
    core.patch("ResourceQuota", "q", {"status": {"used": {GPUS: str(gpus)}}})


@pytest.mark.parametrize("cluster", [[], nodes(1, 8)])
def test_ten_jobs_under_a_limit_for_two_resume_two_whatever_the_nodes(cluster):
    core = Admitting(*cluster, queue("team", limit=2), *jobs(10))
    core.restart()
    assert core.resumed == ["j0", "j1"]
    core.start("j0")
    core.start("j1")
    core.wait(3600)
    core.restart()
    assert core.resumed == ["j0", "j1"]
    assert len(waiting(core)["team"]) == 8
    core.finish("j0")
    assert core.resumed == ["j0", "j1", "j2"]


def test_a_pod_is_never_charged_beside_its_assumption():
    core = Admitting(*nodes(1, 8), queue("team", limit=3), queued_job("a", "team", pods=2))
    core.start("a", 1)
    core.add(*jobs(2))
    assert core.resumed == ["a", "j0"]


def test_pods_that_never_come_are_assumed_for_a_minute_restart_or_not():
    core = Admitting(queue("team", limit=1), *jobs(3))
    core.wait(40)
    core.restart()
    core.wait(19)
    assert core.resumed == ["j0"]
    core.wait(2)
    assert core.resumed == ["j0", "j1"]


def test_a_job_keeps_its_room_between_two_of_its_pods():
    long = queued_job("long", "team", completions=2)
    core = Admitting(*nodes(1, 8), queue("team", limit=1), long, *jobs(1))
    core.start("long")
    core.wait(3600)
    core.set_phase("Succeeded", "long-0")
    core.patch("Job", "long", {"status": {"succeeded": 1}})
    assert core.resumed == ["long"]


@pytest.mark.parametrize("suspended", [True, False])
def test_a_pause_sticks_and_frees_the_room(suspended):
    core = Admitting(queue("team", limit=1), queued_job("a", "team", suspend=suspended))
    core.patch("Job", "a", {"spec": {"suspend": True}})
    core.restart()
    core.add(*jobs(1))
    core.wait(600)
    assert core.resumed == ["a"] * suspended + ["j0"]


@pytest.mark.parametrize(
    "change",
    [
        {"metadata": {"name": "a"}},
        {"status": {"conditions": [{"type": "Failed", "status": "True"}]}},
        {"status": {"startTime": "2023-01-01T00:00:00Z"}},
    ],
)
def test_unlabelled_finished_and_paused_jobs_are_not_resumed(change):
    core = Admitting(queued_job("a", "default") | change)
    assert (core.resumed, core.events("a")) == ([], [])


def test_a_copy_of_an_admitted_job_is_admitted_for_itself():
    core = Admitting(queued_job("a", "default"))
    mark = {"annotations": core.objects["Job", "a"]["metadata"]["annotations"]}
    core.add(queued_job("b", "default", metadata=mark))
    assert core.resumed == ["a", "b"]


def test_a_write_that_loses_is_made_again_and_one_that_is_refused_blocks_nobody():
    core = Admitting(queue("team", limit=1))
    core.refuses_writes = True
    core.add(*jobs(2))
    core.refuses_writes = False
    core.patch("Job", "j0", {"status": {"conditions": [{"type": "Suspended", "status": "True"}]}})
    assert core.resumed == ["j0"]

    core.refuses_writes = True
    core.finish("j0")
    core.add(queued_job("later", "team"))
    core.refuses_writes = False
    core.wait(61)
    assert core.resumed == ["j0", "later"]
    assert any("could not be resumed" in message for _, message in core.events("j1"))
    core.finish("later")
    core.wait(30)
    assert core.resumed[-1] == "j1"


def test_events_come_only_when_the_cause_changes():
    core = Admitting(*nodes(1, 8), queued_job("a", "team", pods=2))
    core.add(queue("team", limit=2), running("p", 1), running("q", 1), run=False)
    core.patch("Queue", "team", {"spec": {"limit": {"nvidia.com/gpu": "1"}}})
    core.patch("Job", "a", {"metadata": {"annotations": {"note": "edited"}}})
    core.delete("Pod", "p")
    core.wait(600)
    assert [reason for reason, _ in core.events("a")] == ["JobEnqueued", "QuotaNotSatisfied"]
    assert core.events("a")[0][1] == "Queue 'team' does not exist."


def test_a_job_that_changes_its_queue_leaves_nothing_in_the_old_one():
    core = Admitting(queue("a", limit=0), queue("b", limit=0), queued_job("j", "a"))
    core.patch("Job", "j", {"metadata": {"labels": {"muster.dev/queue": "b"}}})
    assert list(waiting(core)) == ["b"]
    core.delete("Job", "j")
    assert (waiting(core), core.state.next_deadline) == ({}, None)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (HIGH, "PriorityClass 'high' does not exist"),
        (pod("", requests={"cpu": "much"}), "'much' is not a quantity"),
        (pod("", annotations={"muster.dev/min-membr": "2"}), "muster.dev/min-membr"),
        (running("", 1, "other"), "Queue 'other' does not exist"),
        (pod("", containers=3), "Its pod template is invalid"),
    ],
)
def test_a_bad_job_says_why_and_stops_nobody_else(template, words):
    core = Admitting(queue("team", limit=1), queued_job("bad", "team", template), *jobs(1))
    assert core.resumed == ["j0"]
    assert words in core.events("bad")[-1][1]


def test_only_the_quorum_needs_room():
    keys = {"muster.dev/pod-group": "g", "muster.dev/min-member": "2"}
    elastic = queued_job("a", "team", pod("", 1, annotations=keys), 5)
    core = Admitting(*nodes(1, 8), queue("team", limit=3), elastic)
    assert "above the quorum may have to wait" in core.emitted(effects.MarkJob)[0].note
    core.start("a")
    assert len(core.bound) == 3


def test_slices_count_by_their_share_of_a_card_that_comes_later():
    core = Admitting(queue("team", limit=0.5), resource_quota("q", {"pods": 0}))
    core.add(*jobs(3, template=pod("", requests=slice_of(4))))
    core.add(sliced_node("n"))
    core.delete("ResourceQuota", "q")
    assert core.resumed == ["j0", "j1"]


SIDECAR = {"name": "s", "restartPolicy": "Always", "resources": {"limits": {"cpu": "1"}}}
BURSTING = [{"name": "m", "resources": {"requests": {"cpu": "1"}, "limits": {"cpu": "2"}}}]
IN_HIGH = {
    "matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": ["high"]}]
}
ABROAD = {"topologyKey": "zone", "labelSelector": {}, "namespaceSelector": {}}
CROSSING = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [ABROAD]}}


@pytest.mark.parametrize(
    ("hard", "spec", "template", "admitted"),
    [
        (2, {}, None, 2),
        (0, {}, None, 0),
        (0, {}, pod(""), 5),
        ({"pods": 3}, {}, None, 3),
        ({"count/pods": 1}, {}, None, 1),
        ({"cpu": 2}, {}, pod("", requests={"cpu": "500m"}), 4),
        ({"requests.cpu": 4}, {}, pod("", requests={"cpu": 1}, initContainers=[SIDECAR]), 2),
        ({"requests.memory": "3Gi"}, {}, pod("", 1, requests={"memory": "1Gi"}), 3),
        ({"limits.cpu": 4, "cpu": 4}, {}, pod("", containers=BURSTING), 2),
        ({"services": 0, "limits.cpu": 0}, {}, None, 5),
        (1, {"scopes": ["Terminating"]}, None, 5),
        (1, {"scopes": ["Terminating"]}, pod("", 1, activeDeadlineSeconds=9), 1),
        ({"pods": 1}, {"scopes": ["BestEffort"]}, None, 1),
        ({"pods": 1}, {"scopes": ["BestEffort"]}, pod("", requests={"cpu": 1}), 5),
        (1, {"scopeSelector": IN_HIGH}, None, 5),
        (1, {"scopeSelector": IN_HIGH}, HIGH, 1),
        (1, {"scopes": ["CrossNamespacePodAffinity"]}, None, 5),
        (1, {"scopes": ["CrossNamespacePodAffinity"]}, pod("", 1, affinity=CROSSING), 1),
    ],
)
def test_every_resource_quota_of_the_namespace_is_heeded(hard, spec, template, admitted):
    quotas = resource_quota("a-loose", 100), resource_quota("q", hard, **spec)
    abroad = queued_job("x", "default", metadata={"namespace": "other"})
    five = jobs(5, team="default", template=template)
    core = Admitting(priority_class("high", 9), *quotas, *five, abroad)
    assert sorted(core.resumed) == [f"j{n}" for n in range(admitted)] + ["other/x"]


def test_a_second_queue_does_not_dodge_the_namespaces_assumptions():
    two = queued_job("a", "a"), queued_job("b", "b")
    core = Admitting(queue("a"), queue("b"), resource_quota("q", 1), *two)
    assert core.resumed == ["a"]
    assert core.events("b")[-1] == (
        "QuotaNotSatisfied",
        f"ResourceQuota q has no room for 1 {GPUS}: the namespace uses 0 of 1, and those ahead of "
        "it need 1 more.",
    )


@pytest.mark.parametrize("status_lags", [False, True])
def test_a_resource_quota_counts_each_pod_once(status_lags):
    core = Admitting(resource_quota("q", 3), queued_job("a", "default", pods=2))
    core.start("a", 1)
    uses(core, 0 if status_lags else 1)
    core.restart()
    core.add(*jobs(2, team="default"))
    assert core.resumed == ["a", "j0"]
    core.patch("ResourceQuota", "q", {"spec": {"hard": {GPUS: "4"}}})
    assert core.resumed == ["a", "j0", "j1"]


def test_a_gang_is_not_held_back_by_the_quota_that_counts_it_already():
    core = Admitting(*nodes(1, 1), resource_quota("q", 1))
    uses(core, 1)
    core.add(pod("p", 1))
    assert core.bound == {"p": "n1"}


@pytest.mark.parametrize("bound", [queue("team", limit=4), resource_quota("q", 4)])
def test_small_jobs_do_not_starve_a_large_one_and_a_hopeless_one_keeps_nothing(bound):
    team = "team" if bound["kind"] == "Queue" else "default"
    core = Admitting(bound, queued_job("never", team, pods=5), *jobs(2, team=team))
    core.add(queued_job("large", team, pods=4))
    core.add(*jobs(3, "late", team), queued_job("no-gpu", team, pod("")))
    core.finish("j0")
    assert core.resumed == ["j0", "j1", "no-gpu"]
    core.finish("j1")
    assert core.resumed[3:] == ["large"]


def test_a_job_that_waits_for_its_own_limit_does_not_block_a_sibling_queue():
    tree = queue("org", limit=6), queue("a", parent="org", limit=4), queue("b", parent="org")
    core = Admitting(*tree, *jobs(2, "a", "a", pods=3))
    core.add(*jobs(1, "b", "b", pods=2))
    assert core.resumed == ["a0", "b0"]


@pytest.mark.parametrize("cluster", [[], nodes(1, 8)])
def test_tenants_share_freed_room_by_weight(cluster):
    tree = queue("org", limit=8), queue("a", parent="org", weight=3), queue("b", parent="org")
    core = Admitting(*cluster, *tree, *jobs(8, "b", "b"), *jobs(8, "a", "a"))
    assert sorted(name[0] for name in core.resumed) == list("aaaaaabb")


def test_within_a_tenant_priority_goes_first_then_age():
    core = Admitting(priority_class("high", 9), queue("team", limit=0))
    for each in (queued_job("old", "team"), queued_job("new", "team")):
        core.add(each)
        core.wait(1)
    core.add(queued_job("high", "team", HIGH))
    core.patch("Queue", "team", {"spec": {"limit": {"nvidia.com/gpu": "3"}}})
    assert core.resumed == ["high", "old", "new"]


@pytest.mark.parametrize(
    ("policy", "config", "resumed"),
    [("", {}, ["j0"]), ("Never", {}, []), ("", {"actions": "allocate"}, [])],
)
def test_as_many_jobs_are_admitted_as_could_evict_their_way_in(policy, config, resumed):
    high = priority_class("high", 9) | {"preemptionPolicy": policy}
    held = running("low", 1), running("peer", 1, priority=9)
    core = Admitting(*nodes(1, 8), high, queue("team", limit=2), *held, config=config)
    core.add(*jobs(3, template=pod("", 1, priorityClassName="high", priority=9)))
    assert core.resumed == resumed
    for name in resumed:
        core.start(name)
        assert (core.released, core.resumed) == (["low"], resumed)


def test_a_guaranteed_job_is_admitted_though_a_sibling_has_filled_the_parent():
    tree = queue("org", limit=2), queue("team", parent="org", guarantee=1), queue("b", parent="org")
    core = Admitting(*nodes(1, 8), *tree, running("p", 1, "b"), running("q", 1, "b"))
    core.add(*jobs(2))
    core.start("j0")
    assert (core.resumed, "j0-0" in core.bound) == (["j0"], True)


def test_a_volcano_group_is_pending_until_there_is_room_and_never_goes_back():
    core = with_volcano(*nodes(1, 8), queue("team", limit=2), running("p", 1))
    core.add(group("a", 2, queue="team"), group("b", 2, queue="team"))
    [condition] = core.objects["PodGroup", "a"]["status"]["conditions"]
    assert "Queue team has no room for 2" in condition["message"]
    core.delete("Pod", "p")
    core.restart()
    assert (core.phase("a"), core.phase("b")) == ("Inqueue", "Pending")
    assert core.objects["PodGroup", "a"]["status"]["conditions"] == []

    core.add(*(pod(f"a-{n}", 1, **member_of("volcano", "a")) for n in range(2)))
    core.wait(5)
    assert (core.phase("a"), core.phase("b")) == ("Running", "Pending")
    core.delete("Pod", "a-0", "a-1")
    core.delete("Queue", "team")
    assert (core.phase("a"), core.phase("b")) == ("Inqueue", "Inqueue")


@pytest.mark.parametrize("dialect", ["volcano", "muster"])
def test_a_waiting_group_that_gets_pods_is_a_gang(dialect):
    core = with_volcano(resource_quota("q", 1), group("g", 2))
    assert core.phase("g") == "Pending"
    core.add(pod("p", 1, **member_of(dialect, "g")))
    assert (core.phase("g"), waiting(core)) == ("Inqueue", {})


def test_a_job_and_the_group_that_its_pods_join_are_not_charged_twice():
    job = queued_job("j", "team", pod("", 1, **member_of("volcano", "g")), 2)
    core = with_volcano(queue("team", limit=2), group("g", 2, queue="team"))
    core.add(job, queued_job("next", "team"))
    assert (core.phase("g"), core.resumed) == ("Inqueue", ["j"])


def test_a_groups_limits_count_and_another_schedulers_group_is_no_unit():
    objects = (
        resource_quota("q", {"limits.cpu": 3}),
        *(pod_group("volcano", name, 1, minResources={"cpu": 1, "limits.cpu": 2}) for name in "ab"),
    )
    assert [with_volcano(*objects).phase(name) for name in "ab"] == ["Inqueue", "Pending"]
    assert waiting(Admitting(*objects)) == {}


def test_an_event_costs_the_same_however_many_jobs_wait():
    def verdicts(count):
        sizes = [pod("", 1, requests={"cpu": f"{100 + n}m"}) for n in range(count)]
        many = [queued_job(f"j{n}", "team", each) for n, each in enumerate(sizes)]
        core = Admitting(*nodes(1, 8), queue("team", limit=2), resource_quota("q", 2), *many)
        calls, coordinator = [], core.framework.coordinator
        original = coordinator.filter
        coordinator.filter = lambda *arguments: calls.append(1) or original(*arguments)
        core.start("j0")
        uses(core, 1)
        core.finish("j0")
        uses(core, 0)
        core.add(queued_job("new", "team"))
        core.wait(45)
        assert core.resumed == ["j0", "j1", "j2"]
        return len(calls)

    assert verdicts(5) == verdicts(300)


@pytest.mark.parametrize("seed", range(25))
def test_no_bound_is_passed_and_every_job_that_can_run_is_resumed_once(seed):
    rng = random.Random(seed)
    limits = {"a": rng.randint(2, 5), "b": rng.randint(2, 5), "org": rng.randint(4, 7)}
    hard = rng.randint(3, 8)
    tree = [queue(name, limit=limits[name], parent="org") for name in "ab"]
    core = Admitting(
        *nodes(rng.randint(0, 2), 4),
        *tree,
        queue("org", limit=limits["org"]),
        resource_quota("q", hard),
    )
    asked, started, ended = {}, set(), set()

    def live():
        return [name for name in core.resumed if name not in ended]

    def at_home(names):
        return sum(asked[name][1] for name in names if "/" not in name)

    def start(name):
        started.add(name)
        uses(core, at_home(started - ended))  # The API server counts a pod before it stores it.
        core.start(name)

    def finish(name):
        ended.add(name)
        core.finish(name)
        uses(core, at_home(started - ended))

    for step in range(60):
        match rng.choice(["submit", "submit", "submit", "start", "finish", "restart", "wait"]):
            case "submit":
                namespace, team, size = (
                    rng.choice(["default", "x"]),
                    rng.choice("ab"),
                    rng.randint(1, 4),
                )
                asked[f"j{step}" if namespace == "default" else f"x/j{step}"] = team, size
                core.add(queued_job(f"j{step}", team, pods=size, metadata={"namespace": namespace}))
            case "start" if fresh := [name for name in live() if name not in started]:
                start(rng.choice(fresh))
            case "finish" if live():
                finish(rng.choice(live()))
            case "restart":
                core.restart()
            case "wait":
                while fresh := [name for name in live() if name not in started]:
                    start(fresh[0])
                core.wait(rng.choice([2, 45]))
        for name, limit in limits.items():
            assert sum(asked[job][1] for job in live() if name in ("org", asked[job][0])) <= limit
        assert at_home(live()) <= hard

    while live():
        finish(live()[0])
    possible = [
        name
        for name, (team, size) in asked.items()
        if size <= limits[team] and at_home([name]) <= hard
    ]
    assert sorted(core.resumed) == sorted(possible)
