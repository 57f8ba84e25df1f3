"""Which queue a Job is in, Jobs that name one gang, and admitted Jobs that cannot start."""

import pytest

from tests.support.jobs import Admitting, jobs
from tests.support.manifests import member_of, node, nodes, pod, pod_group, queue, queued_job


def member(gang, minimum=None, gpus=1):
    keys = {"muster.dev/pod-group": gang} | ({"muster.dev/min-member": minimum} if minimum else {})
    return pod("", gpus, annotations=keys)


def queues_of(core):
    return {pod.queue for pod in core.state.views.pods.values() if pod.node}


@pytest.mark.parametrize("suspend", [False, True])
@pytest.mark.parametrize("keys", [{}, {"muster.dev/pod-group": "g"}])
@pytest.mark.parametrize("named", [None, "other"])
def test_a_jobs_label_names_the_queue_unless_its_template_does(named, keys, suspend):
    template = pod("", 1, annotations=keys, labels={"muster.dev/queue": named} if named else {})
    job = queued_job("j", "team", template, 2, suspend=suspend)
    core = Admitting(*nodes(1, 2), queue("team"), queue("other"), job)
    core.start("j")
    assert queues_of(core) == {named or "team"}


def test_a_running_jobs_label_holds_it_to_the_limit_until_it_is_changed():
    job = queued_job("j", "team", pods=2, suspend=False)
    core = Admitting(*nodes(1, 2), queue("team", limit=1), queue("other"), job)
    core.start("j")
    assert len(core.bound) == 1
    core.patch("Job", "j", {"metadata": {"labels": {"muster.dev/queue": "other"}}})
    assert queues_of(core) == {"team", "other"}


def test_a_job_never_starts_without_a_sibling_that_waits_for_admission():
    core = Admitting(*nodes(1, 8), queue("team", limit=4), queued_job("a", "team", member("g"), 2))
    core.add(queued_job("b", "team", member("g"), 3))
    core.start("a")
    core.wait(600)
    assert core.bound == {}


@pytest.mark.parametrize("at_once", [False, True])
def test_two_gangs_of_two_jobs_take_turns_under_a_limit_for_one(at_once):
    core = Admitting(*nodes(1, 8), queue("team", limit=4))
    four = [queued_job(f"{g}{n}", "team", member(g, "4"), 2) for n in (1, 2) for g in "gh"]
    (core.add if at_once else core.add_in_turn)(*four)
    started = []

    def play():
        for _ in range(3):
            for name in core.resumed[len(started) :]:
                started.append(name)
                core.start(name)
            core.wait(60)

    play()
    assert sorted(core.bound) == ["g1-0", "g1-1", "g2-0", "g2-1"]
    assert not at_once or core.resumed == ["g1", "g2"]
    core.finish("g1")
    core.finish("g2")
    play()
    assert sorted(core.bound) == ["h1-0", "h1-1", "h2-0", "h2-1"]


def test_only_the_jobs_that_a_quorum_needs_are_admitted_together():
    core = Admitting(queue("team", limit=3), *jobs(5, template=member("g", "2")))
    assert core.resumed == ["j0", "j1", "j2"]


def test_a_job_is_admitted_when_the_sibling_that_did_not_fit_is_deleted():
    pair = queued_job("a", "team", member("g"), 2), queued_job("b", "team", member("g"), 3)
    core = Admitting(queue("team", limit=4), *pair)
    assert core.resumed == []
    core.delete("Job", "b")
    assert core.resumed == ["a"]


def test_a_jobs_quorum_follows_its_pod_group():
    template = pod("", 1, **member_of("scheduler-plugins", "g"))
    core = Admitting(queue("team", limit=2), queued_job("a", "team", template, 4))
    assert core.resumed == []
    core.add(pod_group("scheduler-plugins", "g", 2))
    assert core.resumed == ["a"]


def test_a_job_that_can_never_fit_gives_way_and_the_limit_still_holds():
    core = Admitting(*nodes(2, 1), queue("team", limit=2), queued_job("big", "team", pod("", 2)))
    core.start("big")
    core.wait(10)
    core.add(*jobs(2))
    core.wait(589)
    assert core.resumed == ["big"]
    core.wait(1)
    assert core.resumed == ["big", "j0", "j1"]
    core.start("j0")
    core.start("j1")
    core.add(node("large", gpus=8))
    core.wait(60)
    assert sorted(core.bound) == ["j0-0", "j1-0"]
    core.finish("j0")
    core.finish("j1")
    assert core.bound == {"big-0": "large"}


@pytest.mark.parametrize(
    ("template", "seconds"),
    [
        (pod("", 1, nodeSelector={"no": "where"}), 600),
        (member("g", "3"), 60),
        (pod("", 1, **member_of("scheduler-plugins", "missing")), 60),
        (pod("", 1, schedulingGates=[{"name": "example.com/gate"}]), 60),
    ],
)
def test_pods_that_cannot_start_keep_a_limit_only_for_a_while(template, seconds):
    core = Admitting(*nodes(1, 8), queue("team", limit=2), queued_job("a", "team", template, 2))
    core.start("a")
    core.add(*jobs(1))
    core.wait(seconds - 1)
    core.restart()
    assert core.resumed == ["a"]
    core.wait(1)
    assert core.resumed == ["a", "j0"]


def test_pods_that_wait_for_busy_nodes_keep_their_quota():
    other = pod("other", 2, scheduler="default-scheduler", nodeName="n1")
    core = Admitting(*nodes(1, 2), other, queue("team", limit=1), *jobs(2))
    core.start("j0")
    core.wait(3600)
    assert core.resumed == ["j0"]
