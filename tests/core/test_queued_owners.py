"""A suspended owner that names a queue is admitted as a Job is, and resumed at the top."""

import pytest

from muster.state import effects
from tests.support.jobs import Admitting
from tests.support.manifests import nodes, pod, queue, queued_job, resource_quota
from tests.support.operators import job_set, kubeflow_job, owner, ray_group, ray_job, role
from tests.support.owned import child_of, jobs_of, only

TEAM = {"labels": {"muster.dev/queue": "team"}}
DONE = {"status": {"conditions": [{"type": "Completed", "status": "True"}]}}


def cluster(limit, *manifests):
    return Admitting(*nodes(2, 8), queue("team", limit=limit), *manifests, gangs_from_owners=True)


def raise_limit(core, gpus):
    core.patch("Queue", "team", {"spec": {"limit": {"nvidia.com/gpu": str(gpus)}}})


def of_four(name="j", **options):
    roles = role("ps", 1), role("w", 3, after={"ps": "Ready"})
    return job_set(name, *roles, **{"suspend": True, **TEAM, **options})


def train_job():
    top = owner("TrainJob", "j", suspend=True, **TEAM)
    return [top, of_four(metadata=child_of(top))]


@pytest.mark.parametrize(
    ("manifests", "path"),
    [
        ([of_four()], ()),
        (train_job(), ()),
        (train_job()[::-1], ()),
        ([ray_job("j", ray_group("g", 2, numOfHosts=2), suspend=True, **TEAM)], ()),
        (
            [kubeflow_job("PyTorchJob", "j", {"Worker": 4}, runPolicy={"suspend": True}, **TEAM)],
            ("runPolicy",),
        ),
    ],
)
def test_it_waits_until_its_queue_covers_all_of_its_roles(manifests, path):
    core = cluster(3)
    core.add_in_turn(*manifests)
    core.restart()
    assert core.resumed == []
    assert core.emitted(effects.ReportJob)[-1].reason == "QuotaNotSatisfied"
    raise_limit(core, 4)
    assert core.resumed == ["j"]
    for each in manifests:
        spec = core.objects[each["kind"], "j"]["spec"]
        is_child = "ownerReferences" in each["metadata"]
        assert (spec[path[0]] if path else spec)["suspend"] is is_child


def test_owners_and_jobs_share_one_limit_in_the_order_of_their_age():
    core = cluster(4, of_four("a"))
    for later in (of_four("b"), queued_job("c", "team", pods=4)):
        core.wait(1)
        core.add(later)
    core.restart()
    assert core.resumed == ["a"]
    core.add(*jobs_of(core.objects["JobSet", "a"], "ps"))
    core.wait(300)  # Its later stage has no pods, but its held room counts.
    assert (core.resumed, len(core.bound)) == (["a"], 1)
    core.delete("Pod", "a-ps-0-0")
    core.patch("JobSet", "a", DONE)
    assert core.resumed == ["a", "b"]


def test_its_pods_are_not_charged_beside_its_admission():
    core = cluster(8, of_four("a"))
    core.add(*jobs_of(core.objects["JobSet", "a"]))
    core.add(of_four("b"), of_four("c"))
    assert (core.resumed, len(core.bound)) == (["a", "b"], 4)


def test_a_resource_quota_holds_it_back():
    assert cluster(8, resource_quota("q", 3), of_four()).resumed == []


def test_a_pause_sticks():
    core = cluster(4, of_four(), of_four("running", suspend=False))
    core.patch("JobSet", "running", {"spec": {"suspend": True}})
    core.wait(120)
    core.patch("JobSet", "j", {"spec": {"suspend": True}})
    core.restart()
    assert core.resumed == ["j"]


@pytest.mark.parametrize(
    "options",
    [
        {"labels": {}},
        {"labels": {**TEAM["labels"], "kueue.x-k8s.io/queue-name": "q"}},
        {"managedBy": "kueue.x-k8s.io/multikueue"},
    ],
)
def test_neither_it_nor_its_jobs_are_resumed_unless_it_is_ours(options):
    made = of_four(**options)
    children = only("Job", jobs_of(made))
    for job in children:
        job["spec"] = job["spec"] | {"suspend": True}
        job["metadata"]["labels"] |= TEAM["labels"]
    assert cluster(8, made, *children).emitted(effects.MarkJob) == []


def test_a_bad_template_is_reported_and_holds_up_no_other():
    bad = job_set("bad", role("w", 1, pod("", requests={"cpu": "lots"})), suspend=True, **TEAM)
    core = cluster(4, bad, of_four())
    assert core.resumed == ["j"]
    assert "lots" in core.events("default/JobSet/bad")[0][1]
