"""A Job that loses all of its pods is suspended, and goes back into its queue."""

import pytest

from muster.state import effects, events
from tests.support.jobs import Admitting
from tests.support.manifests import member_of, nodes, owned_by, pod, queue, queued_job

TEAMS = queue("owner", guarantee=2), queue("guest", limit=2)
GANG = pod("", 1, **member_of("muster", "train"))
LABEL = {"muster.dev/queue": "guest"}


def claimant(gpus=2):
    return pod("serve", gpus, labels={"muster.dev/queue": "owner"})


def borrowing(template=GANG, *, labels=LABEL, metadata=None, config=None, **spec):
    metadata = {"labels": labels, **(metadata or {})}
    job = queued_job("train", "", template, 2, metadata=metadata, suspend=False, **spec)
    core = Admitting(*nodes(1, 2), *TEAMS, job, config=config)
    core.start("train")
    assert len(core.bound) == 2
    core.lingers = True
    return core


def is_suspended(core):
    return core.objects["Job", "train"]["spec"]["suspend"]


def set_suspended(core, value, *, run=True):
    core.patch("Job", "train", {"spec": {"suspend": value}}, run=run)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("labels", [LABEL, {}])
@pytest.mark.parametrize("template", [GANG, pod("", 1)])
def test_a_job_is_suspended_and_resumed_once_its_pods_have_gone(template, labels, restarts):
    core = borrowing(template, labels=labels)
    restart = core.restart if restarts else core.run
    core.job_controller_runs = False
    core.add(claimant())
    restart()
    for name in ("train-0", "train-1"):
        core.terminate(name)
        restart()
        assert (is_suspended(core), core.resumed) == (True, [])
        core.delete("Pod", name)
        restart()
    assert (core.bound, core.resumed) == ({"serve": "n1"}, ["train"])
    assert "muster.dev/evicted" not in core.objects["Job", "train"]["metadata"]["annotations"]
    assert (len(core.emitted(effects.SuspendJob)), core.emitted(effects.DeletePod)) == (1, [])


@pytest.mark.parametrize("labels", [LABEL, {}])
def test_an_evicted_job_keeps_its_age(labels):
    core = borrowing(labels=labels)
    core.wait(10)
    core.add(pod("younger", 2, labels=labels))
    core.wait(10)
    core.add(claimant())
    core.delete("Pod", "train-0", "train-1")
    assert core.resumed == ["train"]
    core.start("train", first=2)
    core.delete("Pod", "serve")
    assert sorted(core.bound) == ["train-2", "train-3"]


@pytest.mark.parametrize(
    "options",
    [
        {"labels": LABEL | {"kueue.x-k8s.io/queue-name": "main"}},
        {"managedBy": "kueue.x-k8s.io/multikueue"},
        {"metadata": owned_by("JobSet", "set")},
        {"metadata": owned_by("CronJob", "nightly")},
    ],
)
def test_a_job_that_another_controller_manages_is_not_suspended(options):
    core = borrowing(**options)
    core.add(claimant())
    assert (is_suspended(core), sorted(core.released)) == (False, ["train-0", "train-1"])


def test_a_job_that_keeps_a_pod_is_not_suspended():
    core = borrowing(pod("", 1))
    core.add(claimant(1))
    assert (is_suspended(core), len(core.released)) == (False, 1)


@pytest.mark.parametrize("mishap", ["refused", "resumed", "no controller"])
def test_pods_are_deleted_if_the_suspension_comes_to_nothing(mishap):
    core = borrowing()
    core.job_controller_runs = False
    core.add(claimant())
    assert core.emitted(effects.DeletePod) == []
    if mishap == "refused":
        uid = core.objects["Job", "train"]["metadata"]["uid"]
        core.state.apply(events.SuspensionRefused(uid), core.now)
    elif mishap == "resumed":
        set_suspended(core, False)
    core.wait(60 if mishap == "no controller" else 0)
    assert (len(core.emitted(effects.SuspendJob)), len(core.emitted(effects.DeletePod))) == (1, 2)
    core.delete("Pod", "train-0", "train-1")
    assert core.bound == {"serve": "n1"}


@pytest.mark.parametrize("seen", [False, True])
def test_a_job_that_its_user_resumes_and_suspends_stays_suspended(seen):
    core = borrowing()
    core.add(claimant())
    set_suspended(core, False, run=seen)
    set_suspended(core, True, run=False)
    core.restart()
    core.delete("Pod", "train-0", "train-1")
    core.wait(600)
    assert (is_suspended(core), core.resumed) == (True, [])


def test_the_pods_of_a_job_that_its_user_has_suspended_are_left_to_its_controller():
    core = borrowing()
    set_suspended(core, True)
    core.add(claimant())
    core.delete("Pod", "train-0", "train-1")
    assert (core.bound, core.released, core.resumed) == ({"serve": "n1"}, [], [])


def test_an_evicted_job_may_be_edited():
    core = borrowing()
    core.add(claimant())
    for limit in (1, 2, 3):
        core.patch("Job", "train", {"spec": {"backoffLimit": limit}})
    core.delete("Pod", "train-0", "train-1")
    assert core.resumed == ["train"]


CAPPED = {"configurations": [{"name": "reclaim", "arguments": {"maxGracePeriod": "1m"}}]}


def shortened(core):
    return [(each.pod.name, each.seconds) for each in core.emitted(effects.ShortenGracePeriod)]


def test_a_suspended_jobs_grace_period_is_capped_only_once_its_pods_terminate():
    core = borrowing(pod("", 1, terminationGracePeriodSeconds=86400), config=CAPPED)
    core.job_controller_runs = False
    core.add(claimant())
    assert shortened(core) == []
    core.terminate("train-0", 86400)
    core.terminate("train-1", 86400)
    core.wait(89)
    assert shortened(core) == [("train-0", 60), ("train-1", 60)]
    assert core.emitted(effects.AbandonPlan) == []
    core.wait(1)
    assert "did not exit in time" in core.emitted(effects.AbandonPlan)[0].cause.message


@pytest.mark.parametrize(
    ("own", "terminating", "deleted_with", "again"),
    [(600, False, [60], []), (20, False, [None], []), (600, True, [], [60]), (20, True, [], [])],
)
def test_a_victim_gets_the_shorter_grace_period(own, terminating, deleted_with, again):
    victim = pod("v", 2, labels=LABEL, terminationGracePeriodSeconds=own)
    core = Admitting(*nodes(1, 2), *TEAMS, victim, config=CAPPED)
    core.lingers = True
    if terminating:
        core.terminate("v", own)
    core.add(claimant())
    assert [each.grace_seconds for each in core.emitted(effects.DeletePod)] == deleted_with
    assert [seconds for _, seconds in shortened(core)] == again
