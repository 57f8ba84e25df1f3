"""Who counts toward a quorum, and what becomes of a gang that lacks one."""

import pytest

from muster.model.causes import Reason
from muster.model.placements import PLACEMENT
from muster.state.effects import BindPod, ReportProgress, RunStep
from tests.support.core import Core
from tests.support.manifests import gang, member_of, nodes, owned_by, pod, pod_group

DAYS = 3 * 24 * 3600


def members(*names, gpus=1):
    return [pod(name, gpus, **member_of("scheduler-plugins", "g")) for name in names]


def job(name, parallelism, completions):
    spec = {"parallelism": parallelism, "completions": completions}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "uid": name},
        "spec": spec,
    }


def job_pods(job_name, *names):
    options = {"metadata": owned_by("Job", job_name), **member_of("muster", "g")}
    return [pod(name, 1, **options) for name in names]


def test_interleaved_gangs_do_not_split_the_cluster():
    a, b = gang("a", [1, 1]), gang("b", [1, 1])
    core = Core(*nodes(2, 1))
    core.add_in_turn(a[0], b[0], a[1], b[1])
    assert list(core.bound) == ["a-0", "a-1"]
    core.set_phase("Succeeded", "a-0")
    assert list(core.bound) == ["a-0", "a-1"]
    core.set_phase("Succeeded", "a-1")
    assert len(core.bound) == 4


def test_a_half_bound_gang_keeps_its_place_and_is_finished():
    core = Core(*nodes(2, 1))
    core.unbindable.add("g-1")
    core.add(*gang("g", [1, 1]))
    assert "1 of 2 members bound" in core.cause("g-1").message
    assert "500 broken" in core.cause("g-1").message
    core.add(pod("important", 1, priority=1000, preemptionPolicy="Never"))
    core.wait(30)
    core.unbindable.clear()
    core.wait(10)
    assert sorted(core.bound) == ["g-0", "g-1"]


def test_a_failed_bind_is_placed_elsewhere():
    core = Core(*nodes(3, 1))
    core.unbindable.add("g-1")
    core.add(*gang("g", [1, 1]))
    core.unbindable.clear()
    core.wait(1)
    assert core.bound == {"g-0": "n1", "g-1": "n3"}


@pytest.mark.parametrize("restarts", [False, True])
def test_a_gang_that_stays_half_bound_is_released(restarts):
    core = Core(*nodes(2, 1))
    core.unbindable.add("g-1")
    core.add(*gang("g", [1, 1], settings={"wait-time": "60s"}))
    if restarts:
        core.restart()
    core.wait(59)
    assert core.released == []
    core.wait(1)
    assert core.released == ["g-0"]
    core.add(*gang("next", [1, 1]))
    assert sorted(core.bound) == ["next-0", "next-1"]


@pytest.mark.parametrize("was_half_bound", [False, True])
@pytest.mark.parametrize("spare_fails", [False, True])
@pytest.mark.parametrize("loss", ["deleted", "terminating", "failed"])
def test_a_gang_that_reaches_its_quorum_and_at_once_loses_a_member_has_started(
    was_half_bound, spare_fails, loss
):
    core = Core(*nodes(4, 1))
    core.answers = False
    core.add(*gang("g", [1] * (3 + spare_fails), quorum=3, settings={"wait-time": "60s"}))
    if was_half_bound:
        core.unbindable = {"g-2", "g-3"}
        while core.unanswered:
            core.answer(core.unanswered.pop())
        core.wait(1)
    core.unbindable = {"g-3"}
    while core.unanswered:
        core.answer(core.unanswered.pop(), run=False)
    assert sorted(core.bound) == ["g-0", "g-1", "g-2"]

    if loss == "deleted":
        core.delete("Pod", "g-0")
    elif loss == "terminating":
        core.terminate("g-0")
    else:
        core.set_phase("Failed", "g-0")
    core.answers = True
    while core.unanswered:
        core.answer(core.unanswered.pop())
    core.wait(120)
    assert core.released == []


def test_a_gang_none_of_whose_binds_work_holds_nothing():
    core = Core(*nodes(2, 1))
    core.unbindable |= {"g-0", "g-1"}
    core.add(*gang("g", [1, 1]))
    core.add(*gang("next", [1, 1]))
    assert sorted(core.bound) == ["next-0", "next-1"]


@pytest.mark.parametrize("survivor", [0, 37, 99])
def test_any_one_bound_member_proves_that_a_crash_left_a_big_gang_half_bound(survivor):
    core = Core(*nodes(100, 1))
    core.answers = False
    core.add(*gang("g", [1] * 100))
    assert max(len(bind.annotations[PLACEMENT]) for bind in core.unanswered) < 300
    core.answer(core.unanswered[survivor])
    core.add(pod("important", 1, priority=1000, preemptionPolicy="Never"))
    core.answers = True
    core.restart()
    assert len(core.bound) == 100
    assert "important" not in core.bound


@pytest.mark.parametrize("restarts", [False, True])
def test_a_damaged_gang_is_never_released_unless_it_asks(restarts):
    core = Core(*nodes(2, 1), *gang("g", [1, 1]))
    core.wait(DAYS)
    core.delete("Node", "n2")
    core.delete("Pod", "g-1")
    core.add(*gang("g", [1], quorum=2, first=1))
    if restarts:
        core.restart()
    core.wait(DAYS)
    assert (core.bound, core.released) == ({"g-0": "n1"}, [])


def test_repair_timeout_releases_the_survivors():
    core = Core(*nodes(2, 1), *gang("g", [1, 1], settings={"repair-timeout": "5m"}))
    core.set_phase("Failed", "g-1")
    core.wait(299)
    assert core.released == []
    core.wait(1)
    assert core.released == ["g-0"]


@pytest.mark.parametrize("collected", [False, True])
def test_a_member_that_succeeded_early_is_no_damage(collected):
    core = Core(*nodes(2, 1), *gang("g", [1, 1], settings={"repair-timeout": "5m"}))
    core.set_phase("Succeeded", "g-0")
    if collected:
        core.delete("Pod", "g-0")
    core.add(pod("lone", 1))
    core.wait(DAYS)
    assert (core.bound["lone"], core.released) == ("n1", [])


def test_replacements_have_first_claim_even_on_room_that_comes_bit_by_bit():
    core = Core(*nodes(3, 1), *gang("g", [1, 1, 1]))
    for name, node in [("g-1", "n2"), ("g-2", "n3")]:
        core.patch("Node", node, {"spec": {"unschedulable": True}})
        core.delete("Pod", name)
    core.add(
        pod("lone", 1, priority=10, preemptionPolicy="Never"), *gang("g", [1, 1], quorum=3, first=3)
    )
    core.patch("Node", "n2", {"spec": {"unschedulable": False}})
    assert list(core.bound) == ["g-0"]
    core.patch("Node", "n3", {"spec": {"unschedulable": False}})
    assert sorted(core.bound) == ["g-0", "g-3", "g-4"]


def test_a_node_that_rejected_a_member_is_the_last_choice_for_its_replacement():
    core = Core(*nodes(3, 1), *gang("g", [1, 1]))
    core.patch("Pod", "g-1", {"status": {"phase": "Failed", "reason": "UnexpectedAdmissionError"}})
    core.add(*gang("g", [1], quorum=2, first=2))
    assert core.bound["g-2"] == "n3"


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("sized_by", ["pod group", "job", "min-member", "min-member and owner"])
def test_a_replacement_binds_alone_beside_a_succeeded_member(sized_by, restarts):
    setting, pods = {
        "pod group": ([pod_group("scheduler-plugins", "g", 2)], members("g-0", "g-1", "g-2")),
        "job": ([job("j", 2, 2)], job_pods("j", "g-0", "g-1", "g-2")),
        "min-member": ([], gang("g", [1] * 3, quorum=2)),
        "min-member and owner": ([], gang("g", [1] * 3, quorum=2, metadata=owned_by("Set", "s"))),
    }[sized_by]
    core = Core(*nodes(2, 1), *setting, *pods[:2])
    core.set_phase("Succeeded", "g-0")
    core.set_phase("Failed", "g-1")
    if restarts:
        core.restart()
    core.add(pods[2])
    assert "g-2" in core.bound


@pytest.mark.parametrize("sized_by", ["pod group", "job", "min-member", "min-member and owner"])
def test_a_second_run_needs_its_own_quorum(sized_by):
    core = Core(*nodes(2, 1))
    for run in (0, 2):
        names = f"g-{run}", f"g-{run + 1}"
        if sized_by == "pod group":
            core.delete("PodGroup", *["g"][:run])
            core.add(pod_group("scheduler-plugins", "g", 2))
            pods = members(*names)
        elif sized_by == "job":
            core.add(job(f"j{run}", 2, 2))
            pods = job_pods(f"j{run}", *names)
        else:
            owner = owned_by("Set", f"s{run}") if "owner" in sized_by else {}
            pods = gang("g", [1, 1], first=run, metadata=owner)
        core.add(pods[0])
        assert core.cause(names[0]).reason is Reason.WAITING_FOR_MEMBERS
        core.add(pods[1])
        assert set(names) <= core.bound.keys()
        core.set_phase("Succeeded", *names)


def test_a_deleted_member_that_exits_cleanly_does_not_count():
    core = Core(*nodes(1, 3), *gang("g", [1, 1, 1]))
    for name in ("g-1", "g-2"):
        core.terminate(name)
        core.set_phase("Succeeded", name)
    core.add(*gang("g", [1], quorum=3, first=3))
    assert "2 of the 3 members" in core.cause("g-3").message


def test_a_raised_quorum_admits_no_part_of_the_newcomers_and_holds_nothing():
    core = Core(*nodes(1, 3), pod_group("scheduler-plugins", "g", 2), *members("p0", "p1"))
    core.patch("PodGroup", "g", {"spec": {"minMember": 4}})
    core.add_in_turn(*members("p2", "p3"), pod("lone", 1))
    assert sorted(core.bound) == ["lone", "p0", "p1"]


def test_a_job_is_a_gang_of_the_pods_that_it_runs_at_once():
    core = Core(*nodes(1, 8), *job_pods("j", "p0", "p1"))
    assert core.cause("p0").reason is Reason.WAITING_FOR_POD_GROUP
    core.add(job("j", parallelism=5, completions=3))
    assert "2 of the 3 members" in core.cause("p0").message
    core.add(*job_pods("j", "p2"))
    assert len(core.bound) == 3


def test_a_stale_watch_event_does_not_unbind_a_pod():
    core = Core(*nodes(1, 1), pod("p", 1))
    core.patch("Pod", "p", {"spec": {"nodeName": None}})
    core.add(pod("q", 1))
    assert [bind.pod.name for bind in core.emitted(BindPod)] == ["p"]


@pytest.mark.parametrize("timeout", [0, 300])
def test_godels_lock_trails_the_binds_if_no_timeout_is_near_and_holds_meanwhile(timeout):
    pods = [pod(name, 1, **member_of("godel", "g")) for name in ("p0", "p1")]
    core = Core(*nodes(1, 2), pod_group("godel", "g", 2, scheduleTimeoutSeconds=timeout), *pods)
    assert (len(core.bound), core.emitted(RunStep)) == (2, [])

    core.delete("Pod", "p0", "p1")
    core.wait(400)
    progress = core.emitted(ReportProgress)[-1].progress
    assert (progress.planned, progress.timed_out) == (True, False)
    core.add(*(pod(name, 1, **member_of("godel", "g")) for name in ("p2", "p3")))
    assert core.bound.keys() == {"p2", "p3"}


def test_near_a_timeout_no_pod_is_bound_before_godels_lock_or_after_its_gang_has_changed():
    core = Core(*nodes(1, 2))
    core.answers = False
    pods = [pod(name, 1, **member_of("godel", "g")) for name in ("p0", "p1")]
    core.add(pod_group("godel", "g", 2, scheduleTimeoutSeconds=30), *pods)
    [lock] = core.unanswered
    core.delete("Pod", "p1")
    core.answer(lock)
    assert (core.emitted(BindPod), core.state.views.holds()) == ([], [])


def test_a_gang_group_that_its_pod_groups_state_can_end_and_start_again():
    pairs = ("a", "b"), ("b", "a")
    groups = [
        pod_group("scheduler-plugins", name, 1, annotations={"muster.dev/gang-group": other})
        for name, other in pairs
    ]
    pods = [pod(f"{name}-0", 1, **member_of("muster", name)) for name in "ab"]
    core = Core(*nodes(1, 4), *groups, *pods)
    core.delete("Pod", "a-0")
    core.delete("Pod", "b-0")
    core.add(pods[0])
    assert core.bound == {}
    core.add(pods[1])
    assert len(core.bound) == 2
