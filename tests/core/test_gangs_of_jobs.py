"""The size of a gang whose pods come from Jobs: several Jobs, a CronJob's runs, failed indexes."""

import pytest

from muster.model.causes import Reason
from tests.support.jobs import Admitting
from tests.support.manifests import node, nodes, owned_by, pod, pod_group, queue, queued_job
from tests.support.workloads import in_namespace, in_queue, job, member, run_of

REPAIRED = member(settings={"repair-timeout": "1m"})
INDEXED = {"completionMode": "Indexed", "backoffLimitPerIndex": 0}


def started(*manifests):
    """A core in which each Job has made its first pods."""
    core = Admitting(*manifests)
    for kind, name in list(core.objects):
        if kind == "Job" and not core.objects[kind, name]["spec"].get("suspend"):
            core.start(name)
    return core


def ended(condition):
    return {"status": {"conditions": [{"type": condition, "status": "True"}]}}


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("gpus", [2, 3, 4])
def test_jobs_that_name_one_gang_start_together_or_not_at_all(gpus, restarts):
    core = started(*nodes(1, gpus), job("a", 2), job("b", 3))
    if restarts:
        core.restart()
    core.wait(600)
    assert core.bound == {}
    assert core.cause("a-0").reason is core.cause("b-0").reason is Reason.UNSCHEDULABLE
    core.add(node("more", gpus=5 - gpus))
    assert len(core.bound) == 5


@pytest.mark.parametrize("key", ["labels", "annotations"])
def test_a_job_counts_before_it_has_made_any_pod(key):
    template = pod("", 1, **{key: {"muster.dev/pod-group": "g"}})
    core = Admitting(*nodes(1, 8), job("a", 2, template), job("b", 3, template))
    core.start("a")
    assert core.bound == {}
    assert "2 of the 5 members" in core.cause("a-0").message
    core.start("b")
    assert len(core.bound) == 5


@pytest.mark.parametrize(("gpus", "bound"), [(7, 0), (8, 6)])
def test_each_job_adds_the_pods_that_it_runs_at_once(gpus, bound):
    launcher, servers = job("launcher", 1, member(0)), job("servers", 2, completions=10)
    core = started(*nodes(1, gpus), launcher, servers, job("workers", 3, member(2)))
    assert len(core.bound) == bound


@pytest.mark.parametrize(
    "other",
    [
        job("b", 3, suspend=True),
        job("b", 3) | ended("Complete"),
        job("b", 3) | ended("Failed"),
        job("b", 3, member(gang="other")),
        job("b", 3, pod("", 1)),
        job("b", 3, **in_namespace("elsewhere")),
    ],
    ids=["suspended", "complete", "failed", "another gang", "no gang", "another namespace"],
)
def test_other_jobs_add_nothing(other):
    core = Admitting(*nodes(1, 2), other, job("a", 2))
    core.start("a")
    assert sorted(core.bound) == ["a-0", "a-1"]


@pytest.mark.parametrize(
    "change", [None, {"spec": {"suspend": True}}, ended("Failed")], ids=["gone", "paused", "failed"]
)
def test_a_gang_stops_waiting_for_a_job_that_will_make_no_pods(change):
    core = Admitting(*nodes(1, 8), job("a", 2), job("b", 3))
    core.start("a")
    assert core.bound == {}
    core.patch("Job", "b", change) if change else core.delete("Job", "b")
    assert len(core.bound) == 2


@pytest.mark.parametrize("stated_by", ["min-member", "pod group"])
def test_a_stated_size_wins_over_the_sum_of_the_jobs(stated_by):
    template = member(settings={"min-member": "3"} if stated_by == "min-member" else {})
    groups = [pod_group("scheduler-plugins", "g", 3)] * (stated_by == "pod group")
    core = started(*nodes(1, 3), *groups, job("a", 2, template), job("b", 3, template))
    assert len(core.bound) == 3


def test_a_job_that_joins_a_running_gang_starts_whole_and_costs_it_nothing():
    core = started(*nodes(1, 4), job("a", 2))
    core.add(job("b", 3))
    core.start("b")
    core.wait(3600)
    assert (sorted(core.bound), core.released) == (["a-0", "a-1"], [])
    core.add(node("more", gpus=1))
    assert len(core.bound) == 5


def test_the_limit_of_a_queue_does_not_split_the_jobs_of_a_gang():
    template = member(**in_queue("team"))
    team = queue("team", limit=4)
    core = started(*nodes(1, 8), team, job("a", 2, template), job("b", 3, template))
    assert (core.bound, core.cause("a-0").reason) == ({}, Reason.WAITING_FOR_QUOTA)
    core.patch("Queue", "team", queue("team", limit=5))
    assert len(core.bound) == 5


def test_queued_jobs_that_name_one_gang_start_together_once_resumed():
    both = queued_job("a", "team", member(), 2), queued_job("b", "team", member(), 3)
    core = Admitting(*nodes(1, 8), queue("team", limit=5), *both)
    assert core.resumed == ["a", "b"]
    core.start("a")
    assert core.bound == {}
    core.start("b")
    assert len(core.bound) == 5


def test_no_job_of_a_gang_is_evicted_without_the_others():
    core = started(*nodes(1, 5), job("a", 2), job("b", 3))
    core.add(pod("high", 1, priority=9))
    assert list(core.bound) == ["high"]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("first_job", ["runs", "is complete", "is deleted"])
def test_a_replacement_binds_alone_whatever_became_of_the_other_job(first_job, restarts):
    core = started(*nodes(1, 5), job("a", 2, REPAIRED), job("b", 3, REPAIRED))
    if first_job != "runs":
        core.set_phase("Succeeded", "a-0", "a-1")
        core.patch("Job", "a", {"status": {"succeeded": 2}})
        core.finish("a")
    if first_job == "is deleted":
        core.delete("Job", "a")
    if restarts:
        core.restart()
    core.wait(600)
    core.set_phase("Failed", "b-2")
    core.start("b", 1, first=3)
    core.wait(600)
    assert ("b-3" in core.bound, core.released) == (True, [])


@pytest.fixture(params=["job", "min-member", "pod group"])
def nightly(request):
    """Gives a core on this many GPUs, in which runs of two pods have begun a minute apart."""
    template = member(settings={"min-member": "2"} if request.param == "min-member" else {})
    groups = [pod_group("scheduler-plugins", "g", 2)] * (request.param == "pod group")

    def begin(gpus, *runs):
        core = Admitting(*nodes(1, gpus), *groups)
        for name in runs:
            core.add(job(name, 2, template, metadata=run_of("nightly")))
            core.start(name)
            core.wait(60)
        return core

    return begin


@pytest.mark.parametrize("restarts", [False, True])
def test_each_run_of_a_cron_job_starts_whole(nightly, restarts):
    core = nightly(3, "mon", "tue", "wed")
    if restarts:
        core.restart()
    assert sorted(core.bound) == ["mon-0", "mon-1"]
    core.set_phase("Succeeded", "mon-0", "mon-1")
    core.finish("mon")
    assert sorted(core.bound) == ["tue-0", "tue-1"]


def test_runs_that_fit_side_by_side_do_not_wait_for_each_other(nightly):
    assert sorted(nightly(5, "mon", "tue", "wed").bound) == ["mon-0", "mon-1", "tue-0", "tue-1"]


def test_the_success_of_one_run_does_not_count_for_the_next(nightly):
    core = nightly(2, "mon", "tue")
    core.set_phase("Succeeded", "mon-0")
    assert sorted(core.bound) == ["mon-0", "mon-1"]


def test_the_next_run_does_not_stand_in_for_a_failed_pod(nightly):
    core = nightly(2, "mon", "tue")
    core.set_phase("Failed", "mon-1")
    core.start("mon", 1, first=2)
    assert sorted(core.bound) == ["mon-0", "mon-1", "mon-2"]


def test_one_run_is_evicted_whole_and_the_other_stays(nightly):
    core = nightly(4, "mon", "tue")
    core.add(pod("high", 1, priority=9))
    assert sorted(core.released) == ["tue-0", "tue-1"]


def test_runs_that_wait_together_are_not_added_up():
    core = started(*nodes(1, 3), *(job(name, 2, metadata=run_of("c")) for name in ("mon", "tue")))
    assert sorted(core.bound) in (["mon-0", "mon-1"], ["tue-0", "tue-1"])


@pytest.mark.parametrize(("gpus", "bound"), [(4, 0), (5, 5)])
@pytest.mark.parametrize("second", [run_of("workers"), {}], ids=["another CronJob", "no CronJob"])
def test_a_run_and_a_job_of_another_owner_make_one_gang(second, gpus, bound):
    both = job("a", 2, metadata=run_of("servers")), job("b", 3, metadata=second)
    assert len(started(*nodes(1, gpus), *both).bound) == bound


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("collected", [False, True])
@pytest.mark.parametrize("status_first", [False, True])
def test_the_last_index_starts_when_the_others_have_failed_for_good(
    status_first, collected, restarts
):
    core = started(*nodes(1, 2), job("j", 2, completions=3, **INDEXED))
    core.set_phase("Failed", "j-0", "j-1")
    if collected:
        core.delete("Pod", "j-0", "j-1")
    if not status_first:
        core.start("j", 1, first=2)
    core.patch("Job", "j", {"status": {"failed": 2, "failedIndexes": "0,1"}})
    if restarts:
        core.restart()
    if status_first:
        core.start("j", 1, first=2)
    assert "j-2" in core.bound


@pytest.mark.parametrize(
    ("status", "quorum"),
    [
        ({"failedIndexes": "0-8"}, 1),
        ({"failedIndexes": "0-2,4,6-9"}, 2),
        (
            {"failedIndexes": "1,3,5-7", "succeeded": 2, "completedIndexes": "0,2"},
            2,
        ),  # Of 4, less 2.
        ({"failedIndexes": "0-3"}, 4),
        ({"failedIndexes": "", "failed": 9}, 4),
    ],
)
def test_the_quorum_is_at_most_the_indexes_that_can_still_run(status, quorum):
    core = Admitting(*nodes(1, 8), job("j", 4, completions=10, **INDEXED) | {"status": status})
    for index in range(quorum):
        assert core.bound == {}
        core.start("j", 1, first=index)
    assert len(core.bound) == quorum


def test_an_index_that_failed_for_good_is_no_damage():
    core = started(*nodes(1, 2), job("j", 2, REPAIRED, **INDEXED))
    core.set_phase("Failed", "j-0")
    core.patch("Job", "j", {"status": {"failed": 1, "failedIndexes": "0"}})
    core.add(pod("lone", 1))
    assert "lone" in core.bound
    core.wait(3600)
    assert core.released == []


def test_failed_indexes_of_one_job_shrink_the_gang_that_it_shares():
    status = {"status": {"failed": 2, "failedIndexes": "0-1"}}
    core = Admitting(*nodes(1, 3), job("a", 2), job("b", 3, **INDEXED) | status)
    core.start("a")
    assert core.bound == {}
    core.start("b", 1, first=2)
    assert len(core.bound) == 3


def test_a_queue_assumes_no_use_for_indexes_that_failed_for_good():
    first = queued_job("j", "team", member(), 2, completions=3, **INDEXED)
    core = Admitting(*nodes(1, 8), queue("team", limit=2), first)
    core.start("j")
    core.add(queued_job("next", "team"))
    core.set_phase("Failed", "j-0", "j-1")
    core.patch("Job", "j", {"status": {"failed": 2, "failedIndexes": "0,1"}})
    core.start("j", 1, first=2)
    assert ("j-2" in core.bound, core.resumed) == (True, ["j", "next"])


@pytest.fixture(params=["job", "min-member", "pod group"])
def sized(request):
    """A template for a gang of two, and the PodGroups that go with it."""
    template = member(settings={"min-member": "2"} if request.param == "min-member" else {})
    return template, [pod_group("scheduler-plugins", "g", 2)] * (request.param == "pod group")


@pytest.mark.parametrize("restarts", [False, True])
def test_the_last_pod_of_a_job_starts_after_its_successes_are_collected(sized, restarts):
    template, groups = sized
    core = started(*nodes(1, 2), *groups, job("j", 2, template, completions=3))
    core.set_phase("Succeeded", "j-0", "j-1")
    core.patch("Job", "j", {"status": {"succeeded": 2}})
    core.delete("Pod", "j-0", "j-1")
    if restarts:
        core.restart()
    core.start("j", 1, first=2)
    assert list(core.bound) == ["j-2"]


def test_a_success_that_both_a_pod_and_its_job_show_counts_once(sized):
    template, groups = sized
    core = started(*nodes(1, 2), *groups, job("j", 2, template, completions=3))
    core.set_phase("Succeeded", "j-0")
    core.patch("Job", "j", {"status": {"succeeded": 1}})
    (gang,) = (each for each in core.state.views.gangs() if each.members.all)
    assert core.state.views.status(gang).counted == 2


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("owner", [run_of("nightly"), {}], ids=["CronJob", "no CronJob"])
@pytest.mark.parametrize("end", ["deleted", "FailureTarget"])
@pytest.mark.parametrize("left", ["bound", "pending", "one succeeded"])
def test_the_pods_of_an_ended_job_do_not_count_for_the_next(left, end, owner, sized, restarts):
    template, groups = sized
    gpus = 1 if left == "pending" else 3 - (left == "one succeeded")
    core = started(*nodes(1, gpus), *groups, job("old", 2, template, metadata=owner))
    if left == "one succeeded":
        core.set_phase("Succeeded", "old-0")
    core.delete("Job", "old") if end == "deleted" else core.patch("Job", "old", ended(end))
    core.add(job("new", 2, template, metadata=owner))
    if restarts:
        core.restart()
    core.start("new")
    assert not {"new-0", "new-1"} & core.bound.keys()
    core.delete("Pod", "old-0", "old-1")
    core.add(node("more", gpus=1))
    assert sorted(core.bound) == ["new-0", "new-1"]


def test_a_job_that_is_made_again_starts_whole_beside_its_old_pods(sized):
    template, groups = sized
    core = started(*nodes(1, 3), *groups, job("a", 2, template))
    core.delete("Job", "a")
    core.add(job("a", 2, template))
    core.start("a", first=2)
    assert sorted(core.bound) == ["a-0", "a-1"]
    core.add(node("more", gpus=1))
    assert len(core.bound) == 4


def test_a_complete_run_whose_pods_still_live_does_not_count_for_the_next(nightly):
    core = nightly(3, "mon")
    core.patch("Job", "mon", ended("SuccessCriteriaMet"))
    template = core.objects["Job", "mon"]["spec"]["template"]
    core.add(job("tue", 2, template, metadata=run_of("nightly")))
    core.start("tue")
    assert sorted(core.bound) == ["mon-0", "mon-1"]


def early_pods(template, name, count):
    keys = {key: template["metadata"][key] for key in ("labels", "annotations")}
    owner = owned_by("Job", name, name)
    return [pod(f"{name}-{n}", 1, metadata=owner, **keys) for n in range(count)]


@pytest.mark.parametrize("first_run", ["runs", "is deleted"])
def test_pods_that_come_before_their_job_do_not_join_another_run(nightly, first_run):
    core = nightly(3, "mon")
    template = core.objects["Job", "mon"]["spec"]["template"]
    if first_run == "is deleted":
        core.delete("Job", "mon")
    core.add_in_turn(*early_pods(template, "tue", 2))
    core.add(job("tue", 2, template, metadata=run_of("nightly") | {"uid": "tue"}))
    assert sorted(core.bound) == ["mon-0", "mon-1"]
    core.add(node("more", gpus=1))
    assert len(core.bound) == 4


@pytest.mark.parametrize("jobs_listed", [False, True])
def test_the_jobs_of_a_gang_with_a_stated_size_may_be_seen_late_or_never(jobs_listed):
    template = member(settings={"min-member": "4"})
    core = Admitting(*nodes(1, 4), *early_pods(template, "a", 2))
    if jobs_listed:
        core.add(job("a", 2, template, metadata={"uid": "a"}))
    core.add(*early_pods(template, "b", 2))
    if jobs_listed:
        core.add(job("b", 2, template, metadata={"uid": "b"}))
    assert len(core.bound) == 4


def begin_paired(core, name, size):
    """Start a run of the CronJob ps or w. The two make a gang group."""
    own, other = ("ps", "w") if name.startswith("ps") else ("w", "ps")
    template = member(gang=own, settings={"gang-group": other})
    core.add(job(name, size, template, metadata=run_of(own)))
    core.start(name)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("workers", ["run", "have succeeded"])
def test_a_sibling_of_an_earlier_run_does_not_stand_in_for_this_runs(workers, restarts):
    core = Admitting(*nodes(1, 4))
    begin_paired(core, "ps1", 1)
    begin_paired(core, "w1", 3)
    core.finish("ps1")
    if workers == "have succeeded":
        core.set_phase("Succeeded", "w1-0", "w1-1", "w1-2")
        core.patch("Job", "w1", ended("Complete"))
    begin_paired(core, "ps2", 1)
    if restarts:
        core.restart()
    assert "ps2-0" not in core.bound
    begin_paired(core, "w2", 3)
    assert ("ps2-0" in core.bound) == (workers == "have succeeded")
    core.finish("w1")
    assert sorted(core.bound) == ["ps2-0", "w2-0", "w2-1", "w2-2"]


@pytest.mark.parametrize("restarts", [False, True])
def test_the_replacement_of_a_runs_only_pod_joins_its_running_sibling(restarts):
    core = Admitting(*nodes(1, 4))
    begin_paired(core, "ps1", 1)
    begin_paired(core, "w1", 3)
    core.delete("Pod", "ps1-0")
    if restarts:
        core.patch("Job", "ps1", {"status": {"failed": 1}})
        core.restart()
    core.start("ps1", 1, first=1)
    assert "ps1-1" in core.bound
