"""Work with pods and work without them wait in one order for their queue's limit."""

import pytest

from muster.model.causes import Reason
from tests.support.gangs import priority_class
from tests.support.jobs import group, with_volcano
from tests.support.manifests import gang, nodes, pod, queue, queued_job
from tests.support.workloads import in_queue

TEAM = in_queue("team")
# Each takes a name and a number of GPUs.
WITH_PODS = {
    "pod": lambda name, gpus: [pod(f"{name}-0", gpus, **TEAM)],
    "gang": lambda name, gpus: gang(name, [gpus, 0], **TEAM),
}
WITHOUT_PODS = {
    "job": lambda name, gpus: [queued_job(name, "team", pods=gpus)],
    "pod group": lambda name, gpus: [group(name, gpus, queue="team")],
}
KINDS = WITH_PODS | WITHOUT_PODS
MIXED = [(a, b) for a in WITH_PODS for b in WITHOUT_PODS]
MIXED += [(b, a) for a, b in MIXED]


def limited(*arrivals, used=1, tree=None):
    """A team that uses a part of its limit of 2 GPUs. Its work then arrives a second apart."""
    tree = tree or [queue("team", limit=2)]
    core = with_volcano(*nodes(1, 8), priority_class("high", 9), *tree)
    core.add(pod("running", used, priority=100, **TEAM))
    for manifests in arrivals:
        core.wait(1)
        core.add(*manifests)
    return core


def admitted(core, *names):
    groups = {name for kind, name in core.objects if kind == "PodGroup"}
    return [
        name
        for name in names
        if name in core.resumed
        or f"{name}-0" in core.bound
        or (name in groups and core.phase(name) == "Inqueue")
    ]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("older", "newer"), MIXED)
def test_small_work_does_not_overtake_older_work_that_lacks_only_quota(older, newer, restarts):
    core = limited(KINDS[older]("older", 2), KINDS[newer]("newer", 1))
    if restarts:
        core.restart()
    core.wait(120)
    assert admitted(core, "older", "newer") == []
    core.delete("Pod", "running")
    assert admitted(core, "older", "newer") == ["older"]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("older", "newer"), MIXED)
def test_freed_quota_goes_to_the_older_of_two_equals(older, newer, restarts):
    core = limited(KINDS[older]("older", 2), KINDS[newer]("newer", 2), used=2)
    if restarts:
        core.restart()
    core.delete("Pod", "running")
    assert admitted(core, "older", "newer") == ["older"]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_resumed_job_keeps_its_quota_until_its_pods_come(restarts):
    core = limited([queued_job("job", "team", pods=2)], [pod("plain", 1, **TEAM)], used=2)
    core.delete("Pod", "running")
    if restarts:
        core.restart()
    core.wait(10)
    assert core.cause("plain").reason is Reason.WAITING_FOR_QUOTA
    core.start("job", 1)
    core.start("job", 1, first=1)
    assert sorted(core.bound) == ["job-0", "job-1"]
    core.finish("job")
    assert list(core.bound) == ["plain"]


def test_a_resumed_job_whose_pods_never_come_holds_a_pod_up_for_a_minute():
    core = limited([queued_job("job", "team", pods=2)], [pod("plain", 1, **TEAM)], used=2)
    core.delete("Pod", "running")
    core.wait(59)
    assert core.bound == {}
    core.wait(2)
    assert list(core.bound) == ["plain"]


def test_a_stream_of_pods_does_not_starve_a_job():
    core = limited([pod("p0", 1, **TEAM)], [queued_job("job", "team", pods=2)])
    for number, ending in enumerate(["running", "p0"], start=1):
        core.wait(1)
        core.add(pod(f"p{number}", 1, **TEAM))
        core.delete("Pod", ending)
    assert (core.resumed, core.bound) == (["job"], {})


def test_pods_and_jobs_take_turns_by_age():
    names = ["a", "b", "c", "d"]
    arrivals = [KINDS[kind](name, 2) for name, kind in zip(names, ["job", "pod"] * 2, strict=True)]
    core = limited(*arrivals, used=2)
    core.delete("Pod", "running")
    for index, name in enumerate(names):
        assert admitted(core, *names[index:]) == [name]
        if name in core.resumed:
            core.start(name)
            core.finish(name)
        else:
            core.delete("Pod", f"{name}-0")


def test_the_order_holds_under_a_parents_limit():
    tree = [queue("org", limit=2), queue("team", parent="org")]
    core = limited(KINDS["job"]("older", 2), KINDS["pod"]("newer", 1), tree=tree)
    assert admitted(core, "older", "newer") == []
    core.delete("Pod", "running")
    assert admitted(core, "older", "newer") == ["older"]


@pytest.mark.parametrize(
    "passer",
    [
        pod("passer-0", 1, priority=9, **TEAM),
        pod("passer-0", requests={"cpu": 1}, **TEAM),
        pod("passer-0", 1, **in_queue("other")),
        queued_job("passer", "team", pod("", 1, priorityClassName="high")),
        queued_job("passer", "team", pod("", requests={"cpu": 1})),
        queued_job("passer", "other"),
    ],
    ids=[f"{kind} {why}" for kind in ("pod", "job") for why in ("high", "no GPU", "elsewhere")],
)
@pytest.mark.parametrize("older", ["pod", "job"])
def test_higher_priorities_other_resources_and_other_queues_pass(older, passer):
    core = limited([queue("other")], KINDS[older]("older", 2), [passer])
    assert admitted(core, "older", "passer") == ["passer"]


@pytest.mark.parametrize(("older", "newer"), MIXED)
def test_work_that_is_larger_than_the_limit_holds_nobody_up(older, newer):
    core = limited(KINDS[older]("older", 3), KINDS[newer]("newer", 1))
    assert admitted(core, "older", "newer") == ["newer"]


def test_a_gang_that_lacks_members_holds_no_job_up():
    core = limited(gang("older", [1], quorum=2, **TEAM), KINDS["job"]("newer", 1))
    assert core.resumed == ["newer"]


@pytest.mark.parametrize("change", ["is deleted", "the limit rises"])
def test_a_pod_starts_once_the_job_ahead_of_it_no_longer_waits(change):
    core = limited(KINDS["job"]("older", 2), [pod("plain", 1, **TEAM)])
    assert core.cause("plain").reason is Reason.WAITING_FOR_QUOTA
    if change == "is deleted":
        core.delete("Job", "older")
    else:
        core.patch("Queue", "team", queue("team", limit=4))
    assert "plain" in core.bound


def test_a_job_is_resumed_once_the_pod_ahead_of_it_is_deleted():
    core = limited(KINDS["pod"]("older", 2), KINDS["job"]("newer", 1))
    assert core.resumed == []
    core.delete("Pod", "older-0")
    assert core.resumed == ["newer"]


def test_a_running_gangs_replacement_does_not_wait_behind_a_job():
    core = limited(gang("g", [1, 1], **TEAM), KINDS["job"]("job", 2), used=0)
    core.delete("Pod", "g-1")
    core.wait(120)
    core.add(*gang("g", [1], quorum=2, first=2, **TEAM))
    assert ("g-2" in core.bound, core.resumed) == (True, [])
