"""What `muster simulate` makes of gangs of several Jobs, of masters, and of lost pods."""

import pytest

from tests.support.manifests import gang, node, nodes, pod, queue
from tests.support.workloads import UNREACHABLE, disruption_budget, in_queue, job, member, run_of

USUAL = {"requests": {"cpu": 1}, "terminationGracePeriodSeconds": 0}
LOST_NODE = node("lost", gpus=1, taints=[UNREACHABLE])


def at(time):
    return {"creationTimestamp": f"2030-01-31T{time}:00Z"}


def lost(**options):
    metadata = at("00:00") | {"deletionTimestamp": "2030-01-31T00:10:00Z"}
    return pod("lost", 1, nodeName="lost", metadata=metadata, **USUAL, **options)


def starts(pods):
    return {name: each["boundAtSeconds"] for name, each in pods.items() if each["node"]}


@pytest.mark.parametrize(("gpus", "bound"), [(2, 0), (4, 0), (5, 5)])
def test_jobs_that_name_one_gang_start_together(simulate, gpus, bound):
    pods = simulate([*nodes(1, gpus), job("a", 2, member(**USUAL)), job("b", 3, member(**USUAL))])
    assert (len(pods), len(starts(pods))) == (5, bound)


def test_a_job_that_comes_later_does_not_hold_up_the_gang_that_it_will_join(simulate):
    both = job("a", 2, metadata=at("00:00")), job("b", 3, metadata=at("01:00"))
    assert starts(simulate([*nodes(1, 4), *both])) == {"a-0": 0, "a-1": 0}


@pytest.mark.parametrize("size", [{}, {"min-member": "2"}], ids=["job", "min-member"])
@pytest.mark.parametrize(("gpus", "second"), [(3, 600), (4, 60)])
def test_each_run_of_a_cron_job_is_a_gang(simulate, gpus, second, size):
    template = member(settings={"simulated-runtime": "10m", **size}, **USUAL)
    runs = [
        job(name, 2, template, metadata=run_of("nightly") | at(time))
        for name, time in [("mon", "00:00"), ("tue", "00:01")]
    ]
    expected = {"mon-0": 0, "mon-1": 0, "tue-0": second, "tue-1": second}
    assert starts(simulate([*nodes(1, gpus), *runs])) == expected


def test_a_job_starts_whole_after_an_earlier_one_of_its_gang_has_ended(simulate):
    template = member(settings={"simulated-runtime": "10m"})
    both = job("a", 2, template, metadata=at("00:00")), job("b", 3, template, metadata=at("01:00"))
    pods = simulate([*nodes(1, 3), *both])
    assert starts(pods) == {"a-0": 0, "a-1": 0, "b-0": 3600, "b-1": 3600, "b-2": 3600}


def test_a_gang_starts_with_its_master(simulate):
    labels = {"training.kubeflow.org/job-role": "master"}
    master = gang("g", [1], quorum=2, first=3, labels=labels, **USUAL)
    started = starts(simulate([*nodes(1, 4), *gang("g", [2, 2, 2], quorum=2, **USUAL), *master]))
    assert (len(started), "g-3" in started) == (2, True)


@pytest.mark.parametrize(("arrives", "bound_at"), [("01:00", 3600), ("00:05", 630)])
def test_a_lost_pod_does_not_count_against_its_queue(simulate, arrives, bound_at):
    new = pod("new", 1, metadata=at(arrives), **in_queue("a"), **USUAL)
    pods = simulate([LOST_NODE, *nodes(1, 1), queue("a", limit=1), lost(**in_queue("a")), new])
    assert (pods["new"]["node"], pods["new"]["boundAtSeconds"]) == ("n1", bound_at)


def test_a_lost_pod_does_not_use_up_a_disruption_budget(simulate):
    web = {"labels": {"app": "web"}}
    healthy = [
        pod(f"web{n}", 1, nodeName=f"n{n}", metadata=at("00:00"), **web, **USUAL) for n in (1, 2)
    ]
    high = pod("high", 1, priority=9, metadata=at("01:00"), **USUAL)
    budget = disruption_budget(1, app="web")
    pods = simulate([LOST_NODE, *nodes(2, 1), budget, lost(**web), *healthy, high])
    evicted = [name for name, each in pods.items() if "Preempted" in (each["reason"] or "")]
    assert (pods["high"]["boundAtSeconds"], [name[:3] for name in evicted]) == (3600, ["web"])
