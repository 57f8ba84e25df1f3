"""`spec.front` moves one workload to the front of its queue, and no further."""

import pytest

from muster.framework import HoldKind
from muster.model.causes import Reason
from muster.model.wire import timestamp
from tests.support.core import Core
from tests.support.gangs import priority_class
from tests.support.jobs import Admitting
from tests.support.manifests import nodes, pod, queue, queued_job
from tests.support.operators import job_set, role
from tests.support.owned import jobs_of
from tests.support.sharing import HIGH, PROTECTED, arrive, foreign, members, outcome, several, work

ELSEWHERE = {"metadata": {"namespace": "other"}}


def move(core, name, **more):
    front = name and {"namespace": "default", "name": name, **more}
    core.patch("Queue", "a", {"spec": {"front": front}})


def holders(core, kind=HoldKind.RESERVATION):
    return sorted({each.owner.name for each in core.state.views.holds() if each.kind is kind})


def line(core):
    return [each.key.name for each in core.state.views.in_order("a")]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    "rival", [{}, {"priority": HIGH}, ELSEWHERE, {"priority": HIGH, **ELSEWHERE}], ids=str
)
def test_it_passes_age_priority_and_namespaces_and_is_not_preempted_by_them(rival, restarts):
    core = Core(*nodes(2, 2), queue("a"), foreign("f", "n1", 2))
    core.add(work("own", "a", 2, priority=99), *members("old", "a", 2, **rival))
    arrive(core, *members("g", "a", 2), after=7200)
    assert line(core) == ["old", "g"]
    move(core, "g")
    if restarts:
        core.restart()
    assert (line(core), holders(core)) == (["g", "old"], ["g"])
    core.delete("Pod", "f")
    core.wait(60)
    if restarts:
        core.restart()
    assert outcome(core) == ("", "g-0 g-1 own")


def test_newer_work_may_preempt_it_and_so_may_any_once_the_front_is_removed():
    core = Core(*nodes(2, 1), queue("a"), foreign("f1", "n1"), foreign("f2", "n2"))
    core.add(work("passed", "a", priority=HIGH), work("p", "a"))
    move(core, "p")
    core.delete("Pod", "f1")
    assert outcome(core) == ("", "f2 p")
    move(core, None)
    assert outcome(core) == ("p", "f2 passed")
    move(core, "q")
    core.add(work("q", "a"))
    core.delete("Pod", "f2")
    arrive(core, work("newer", "a", priority=HIGH))
    assert outcome(core) == ("p q", "newer passed")


def test_it_displaces_the_places_that_another_gang_holds():
    core = Core(*nodes(1, 2), queue("a"), work("runs", "a"))
    core.add(*members("g", "a", 2, settings={"mode": "NonStrict"}))
    arrive(core, work("p", "a"))
    assert holders(core, HoldKind.PARTIAL) == ["g"]
    move(core, "p")
    assert outcome(core) == ("", "p runs")


def test_the_reservation_follows_the_front_at_once():
    core = Core(*nodes(1, 2), queue("a"), work("runs", "a"))
    core.add_in_turn(*members("g", "a", 2), *members("h", "a", 2))
    for front, holder in ((None, "g"), ("h", "h"), (None, "g"), ("g", "g")):
        core.wait(5)
        move(core, front)
        assert holders(core) == [holder]
    arrive(core, work("high", "a", priority=HIGH, preemptionPolicy="Never"), work("small", "a"))
    assert outcome(core) == ("", "runs")
    move(core, "small")
    assert outcome(core) == ("", "runs small")


@pytest.mark.parametrize(
    ("named", "other", "order"), [("d", "c", "c d old"), ("", "c", "c old d"), ("d", "", "c old d")]
)
def test_it_takes_along_only_the_gangs_that_it_starts_together_with(named, other, order):
    core = Core(*nodes(1, 2), queue("a"), work("runs", "a", priority=99), foreign("f", "n1"))
    core.add(*members("old", "a", 2))
    for name, partner in (("c", named), ("d", other)):
        arrive(core, *members(name, "a", 1, settings={"gang-group": partner} if partner else {}))
    move(core, "c")
    assert line(core) == order.split()


def test_a_gang_group_keeps_its_reservation_over_a_restart():
    core = Core(*nodes(1, 4), queue("a"), work("runs", "a"))
    for name, partner in ("cd", "dc"):
        arrive(core, *members(name, "a", 2, settings={"gang-group": partner}))
    move(core, "c")
    arrive(core, work("high", "a", priority=HIGH, preemptionPolicy="Never"))
    core.restart()
    core.delete("Pod", "runs")
    assert outcome(core) == ("", "c-0 c-1 d-0 d-1")


def test_members_that_join_after_the_start_do_not_inherit_it():
    core = Core(*nodes(2, 1), queue("a"), foreign("f", "n1"), *members("g", "a", 1))
    move(core, "g", createdBefore=timestamp(core.now + 1))
    arrive(core, work("high", "a", priority=HIGH, preemptionPolicy="Never"))
    arrive(core, *members("g", "a", 1, first=1))
    core.delete("Pod", "f")
    assert outcome(core) == ("", "g-0 high")


def test_it_passes_no_limit_and_evicts_nobody_but_keeps_the_quota_that_comes_free():
    core = Core(*nodes(1, 8), queue("a", limit=2), *several("r", "a", 2))
    core.add(work("old", "a", **ELSEWHERE))
    arrive(core, *members("g", "a", 2))
    move(core, "g")
    core.delete("Pod", "r0")
    assert (outcome(core), core.cause("g-0").reason) == (("", "r1"), Reason.WAITING_FOR_QUOTA)
    core.delete("Pod", "r1")
    assert outcome(core) == ("", "g-0 g-1")


@pytest.mark.parametrize("theirs", [{}, {"guarantee": 2}])
@pytest.mark.parametrize("size", [1, 2])
def test_it_does_not_lift_its_queue_above_another(theirs, size):
    core = Core(*nodes(1, size), queue("a"), queue("b", **theirs), foreign("f", "n1", size))
    core.add(work("b", "b", size))
    arrive(core, work("a", "a", size))
    move(core, "a")
    core.delete("Pod", "f")
    assert outcome(core) == ("", "b")


def test_it_takes_no_other_queues_reservation_and_can_be_reclaimed():
    core = Core(*nodes(1, 2), queue("a"), queue("b"), queue("c", guarantee=2), work("runs", "b"))
    core.add(*members("g", "b", 2))
    arrive(core, work("p", "a"))
    move(core, "p")
    assert (outcome(core), holders(core)) == (("", "runs"), ["g"])
    core.delete("Pod", "g-0", "g-1", "runs")
    arrive(core, work("owner", "c", 2, settings=PROTECTED))
    assert outcome(core) == ("p", "owner")


@pytest.mark.parametrize(("later", "first"), [(1, "p"), (0, "old")])
def test_work_that_reuses_the_name_does_not_inherit_it(later, first):
    core = Core(*nodes(1, 1), queue("a"), foreign("f", "n1"), work("old", "a"))
    arrive(core, work("p", "a"))
    move(core, "p", createdBefore=timestamp(core.now + later))
    core.delete("Pod", "f")
    assert outcome(core) == ("", first)


@pytest.mark.parametrize("is_owner", [False, True])
def test_suspended_work_is_admitted_first_and_its_pods_keep_the_place(is_owner):
    core = Admitting(
        *nodes(1, 8), queue("a", limit=1), priority_class("high", HIGH), gangs_from_owners=True
    )
    core.add(work("runs", "a", priority=99))
    core.add(queued_job("high", "a", pod("", 1, priorityClassName="high")))
    made = job_set("j", role("w", 1), suspend=True, labels={"muster.dev/queue": "a"})
    arrive(core, made if is_owner else queued_job("j", "a"), work("p", "a", priority=5))
    move(core, "j", createdBefore=timestamp(core.now + 1))
    assert line(core)[1:] == ["high", "p"]
    core.wait(5)
    core.delete("Pod", "runs")
    core.add(*jobs_of(core.objects["JobSet", "j"])) if is_owner else core.start("j")
    core.wait(120)
    assert (core.resumed, outcome(core)) == (["j"], ("", "j-w-0-0" if is_owner else "j-0"))
