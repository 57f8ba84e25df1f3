"""A member's success counts for its gang's whole run, whether or not its pod object remains."""

import pytest

from muster.model.causes import Reason
from tests.support.core import Core
from tests.support.manifests import gang, member_of, nodes, owned_by, pod, pod_group
from tests.support.workloads import in_namespace

REPAIR = {"muster.dev/repair-timeout": "1m"}
DIALECTS = ["godel", "koordinator", "scheduler-plugins", "volcano"]
HOUR = 3600


class Run:
    """The gang g, whose members all run. Its size comes from a PodGroup, or from `min-member`."""

    def __init__(self, sized_by, size):
        self.sized_by, self.size = sized_by, size
        groups = [self.group()] if sized_by in DIALECTS else []
        self.core = Core(*nodes(size, 1), *groups, *map(self.member, range(size)))

    def group(self):
        return pod_group(self.sized_by, "g", self.size, annotations=REPAIR)

    def member(self, index, owner="first"):
        if self.sized_by in DIALECTS:
            return pod(f"g-{index}", 1, **member_of(self.sized_by, "g"))
        keys = {"muster.dev/pod-group": "g", "muster.dev/min-member": str(self.size)}
        metadata = owned_by("Set", owner) if self.sized_by == "owned min-member" else {}
        return pod(f"g-{index}", 1, annotations=keys | REPAIR, metadata=metadata)

    def collect(self, *names):
        self.core.set_phase("Succeeded", *names)
        self.core.delete("Pod", *names)

    def restart(self, times):
        for _ in range(times):
            self.core.restart()


@pytest.fixture(params=["scheduler-plugins", "volcano", "min-member", "owned min-member"])
def sized_by(request):
    return request.param


@pytest.fixture(params=[0, 1, 2], ids="{} restarts".format)
def restarts(request):
    return request.param


@pytest.mark.parametrize("sized_by", [*DIALECTS, "min-member", "owned min-member"])
@pytest.mark.parametrize("done", ["g-0", "g-1"])
def test_the_survivor_stays_when_a_succeeded_member_is_collected(done, sized_by, restarts):
    run = Run(sized_by, 2)
    run.collect(done)
    run.restart(restarts)
    run.core.wait(HOUR)
    assert (len(run.core.bound), run.core.released) == (1, [])


@pytest.mark.parametrize("order", [(0, 1, 2), (3, 2, 1), (1, 0, 3)])
def test_members_succeed_one_by_one_until_one_is_left(order, sized_by, restarts):
    run = Run(sized_by, 4)
    for index in order:
        run.collect(f"g-{index}")
        run.restart(restarts)
        run.core.wait(HOUR)
    assert (len(run.core.bound), run.core.released) == (1, [])


def test_a_success_that_only_the_next_leader_sees_is_remembered(sized_by):
    run = Run(sized_by, 2)
    run.core.objects["Pod", "g-0"]["status"] = {"phase": "Succeeded"}
    run.restart(1)
    run.core.delete("Pod", "g-0")
    run.restart(1)
    run.core.wait(HOUR)
    assert run.core.released == []


def test_a_replacement_binds_alone_beside_a_collected_success(sized_by, restarts):
    run = Run(sized_by, 3)
    run.collect("g-0")
    run.core.delete("Pod", "g-1")
    run.restart(restarts)
    run.core.add(run.member(3))
    assert sorted(run.core.bound) == ["g-2", "g-3"]


@pytest.mark.parametrize("first", [1, 2])
def test_a_success_outlives_every_member_that_ran_beside_it(first, sized_by, restarts):
    run = Run(sized_by, 3)
    run.collect("g-0")
    for lost, new in ((first, 3), (3 - first, 4)):
        run.core.delete("Pod", f"g-{lost}")
        run.core.add(run.member(new))
        run.restart(restarts)
    run.core.wait(HOUR)
    assert (sorted(run.core.bound), run.core.released) == (["g-3", "g-4"], [])


@pytest.mark.parametrize("collected", [False, True])
def test_a_success_counts_once_and_hides_no_failure(collected, sized_by, restarts):
    run = Run(sized_by, 3)
    run.core.set_phase("Succeeded", "g-0")
    run.restart(restarts)
    if collected:
        run.core.delete("Pod", "g-0")
    run.core.set_phase("Failed", "g-1")
    run.restart(restarts)
    run.core.wait(HOUR)
    assert run.core.released == ["g-2"]


def test_a_member_that_was_deleted_unfinished_is_no_success(sized_by, restarts):
    run = Run(sized_by, 2)
    run.core.delete("Pod", "g-0")
    run.restart(restarts)
    run.core.wait(HOUR)
    assert run.core.released == ["g-1"]


def test_the_next_run_inherits_no_success(sized_by, restarts):
    run = Run(sized_by, 2)
    run.collect("g-0", "g-1")
    if sized_by in DIALECTS:
        run.core.delete("PodGroup", "g")
        run.core.add(run.group())
    run.restart(restarts)
    run.core.add(run.member(2, owner="second"))
    assert run.core.cause("g-2").reason is Reason.WAITING_FOR_MEMBERS


def test_a_copy_of_a_survivor_brings_no_success_to_another_gang():
    run = Run("scheduler-plugins", 2)
    run.collect("g-0")
    copied = run.core.objects["Pod", "g-1"]["metadata"]["annotations"]
    elsewhere = in_namespace("other")
    copy = pod("copy", 1, annotations=copied, **member_of("scheduler-plugins", "g"), **elsewhere)
    run.core.add(pod_group("scheduler-plugins", "g", 2, **elsewhere), copy)
    assert "other/copy" not in run.core.bound


def test_the_room_of_a_collected_success_is_free_after_a_restart(sized_by):
    run = Run(sized_by, 2)
    run.collect("g-0")
    run.restart(1)
    run.core.add(pod("lone", 1))
    assert "lone" in run.core.bound


def test_a_replacement_does_not_wait_for_a_sibling_that_is_done_and_collected(restarts):
    keys = {"quorum": 2, "settings": {"gang-group": "a"}}
    first = gang("a", [1], settings={"gang-group": "b"})
    core = Core(*nodes(1, 4), *first, *gang("b", [1, 1], **keys))
    core.set_phase("Succeeded", "a-0")
    core.delete("Pod", "a-0", "b-1")
    for _ in range(restarts):
        core.restart()
    core.add(*gang("b", [1], first=2, **keys))
    assert sorted(core.bound) == ["b-0", "b-2"]
