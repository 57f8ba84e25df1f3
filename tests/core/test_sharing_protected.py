"""Work that may not be evicted, and so may not borrow."""

import pytest

from tests.support.core import Core
from tests.support.jobs import Admitting
from tests.support.manifests import nodes, queue, queued_job, sliced_node
from tests.support.sharing import HIGH, PROTECTED, arrive, initials, members, outcome, several, work

ANNOTATE = {"metadata": {"annotations": {"muster.dev/preemptible": "false"}}}


@pytest.mark.parametrize(
    "protected",
    [
        [work("p", "a", settings=PROTECTED, priority=HIGH)],
        members("p", "a", 8, settings=PROTECTED, priority=HIGH),
    ],
    ids=["pod", "gang"],
)
def test_protected_work_takes_an_idle_node_and_evicts_nobody(protected):
    core = Core(*nodes(2, 8), queue("a", guarantee=8), *members("g", "a", 8))
    assert {*core.bound.values()} == {"n1"}
    arrive(core, *protected)
    assert core.released == []
    assert {core.bound.get(each["metadata"]["name"]) for each in protected} == {"n2"}


def test_protected_work_makes_its_queues_other_work_the_borrower():
    core = Core(*nodes(1, 2), queue("a", guarantee=1), queue("b", guarantee=1), work("a", "a"))
    arrive(core, work("p", "a", settings=PROTECTED))
    arrive(core, work("b", "b"))
    assert outcome(core) == ("a", "b p")


@pytest.mark.parametrize(
    "tree",
    [[queue("a", guarantee=1)], [queue("org", guarantee=1), queue("a", parent="org")]],
    ids=["its own", "its parent's"],
)
@pytest.mark.parametrize("gpus", [2, 3])
def test_only_protected_work_counts_toward_the_bound_on_protected_work(tree, gpus):
    core = Core(*nodes(1, gpus), *tree, work("a", "a"))
    arrive(core, work("p0", "a", settings=PROTECTED))
    core.restart()
    arrive(core, work("p1", "a", settings=PROTECTED, priority=HIGH))
    assert outcome(core) == ("", "a p0")
    core.delete("Pod", "p0")
    assert outcome(core) == ("", "a p1")


def test_protected_slices_fill_the_guarantee_and_no_more():
    core = Core(sliced_node("n", 3), queue("a", guarantee=1), work("a", "a"))
    arrive(core, *several("p", "a", 3, gb=8, settings=PROTECTED))
    assert initials(core) == ("", "app")


def test_a_protected_suspended_job_starts_beside_its_queues_other_work():
    core = Admitting(*nodes(1, 2), queue("a", guarantee=1), work("a", "a"))
    arrive(core, queued_job("job", "a", work("", "a", settings=PROTECTED)))
    assert core.resumed == ["job"]
    core.start("job")
    assert outcome(core) == ("", "a job-0")


@pytest.mark.parametrize("others", [{"cpu": 1}, {"memory": "1Gi"}], ids=["cpu", "memory"])
@pytest.mark.parametrize("size", [1, 2])
def test_a_gpu_guarantee_covers_what_else_protected_pods_need(others, size):
    core = Core(*nodes(1, size, cpu="4"), queue("a", guarantee=size), queue("b", guarantee=others))
    pods = members("p", "a", size, settings=PROTECTED) if size > 1 else []
    pods = pods or [work("p", "a", settings=PROTECTED)]
    for each in pods:
        each["spec"]["containers"][0]["resources"]["limits"]["memory"] = "2Gi"
    core.add(*pods)
    assert initials(core) == ("", "p" * size)


def test_a_queue_that_states_its_cpus_keeps_protected_work_within_them():
    core = Core(*nodes(1, 1, cpu="4"), queue("a", guarantee={"nvidia.com/gpu": 1, "cpu": 1}))
    core.add(work("hungry", "a", cpu=2, settings=PROTECTED))
    arrive(core, work("modest", "a", settings=PROTECTED))
    assert outcome(core) == ("", "modest")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    "borrowed", [[work("b-0", "b")], members("b", "b", 2)], ids=["pod", "gang"]
)
def test_work_that_started_by_borrowing_cannot_become_protected(borrowed, restarts):
    core = Core(*nodes(1, len(borrowed)), queue("a", guarantee=1), queue("b"), *borrowed)
    for name in core.bound:
        core.patch("Pod", name, ANNOTATE)
    if restarts:
        core.restart()
    arrive(core, work("a", "a"))
    assert initials(core) == ("b" * len(borrowed), "a")


def of_two_minds(*answers):
    return [
        members("g", "b", 1, quorum=2, first=at, settings={"preemptible": answer})[0]
        for at, answer in enumerate(answers)
    ]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("answers", [("true", "false"), ("false", "true")])
def test_a_gang_whose_members_disagree_does_not_both_borrow_and_stay(answers, restarts):
    core = Core(*nodes(1, 2), queue("a", guarantee=2), queue("b"), *of_two_minds(*answers))
    if restarts:
        core.restart()
    arrive(core, work("a", "a"))
    assert outcome(core)[1] == "a"


def test_a_protected_member_that_joins_later_does_not_protect_a_borrowing_gang():
    core = Core(*nodes(1, 3), queue("a", guarantee=3), queue("b"), *members("g", "b", 2))
    arrive(core, *members("g", "b", 1, quorum=2, first=2, settings=PROTECTED))
    arrive(core, work("a", "a", 3))
    assert outcome(core)[1] == "a"
