"""What a change of the config keeps, and what it makes the leader do."""

import pytest

from muster.state.events import LeadershipGained, LeadershipLost
from tests.support.core import Core
from tests.support.jobs import Admitting
from tests.support.manifests import gang, nodes, pod, queue, queued_job, slice_of, sliced_node

RED, BLUE = ({"muster.dev/queue": name} for name in ("red", "blue"))
OTHER = {"coordinator": {"usageHalfLife": "12h"}}


@pytest.mark.parametrize(("earlier", "next_up"), [(RED, "blue"), (BLUE, "red")])
def test_past_use_still_decides_whose_turn_it_is(earlier, next_up):
    core = Core(queue("red"), queue("blue"), *nodes(1, 8), pod("old", 8, annotations=earlier))
    core.wait(3600)
    core.delete("Pod", "old")
    core.reload(OTHER)
    core.add(pod("red", 8, annotations=RED), pod("blue", 8, annotations=BLUE))
    assert list(core.bound) == [next_up]


@pytest.mark.parametrize("fault", ["damaged", "half-bound"])
def test_frequent_reloads_do_not_put_off_the_release_of_survivors(fault):
    core = Core(*nodes(2, 1))
    core.unbindable = {"g-1"} if fault == "half-bound" else set()
    core.add(*gang("g", [1, 1]))
    if fault == "damaged":
        core.delete("Pod", "g-1")
    for _ in range(10):
        assert core.released == []
        core.reload({"repairTimeout": "10m"})
        core.wait(60)
    assert core.released == ["g-0"]


def test_a_wait_from_before_another_leaders_term_is_not_counted():
    core = Core(*nodes(2, 1), *gang("g", [1, 1]), config={"repairTimeout": "10m"})
    core.delete("Pod", "g-1")
    core.state.apply(LeadershipLost(reloading=True), core.now)
    core.wait(600)
    core.state.apply(LeadershipGained(1000), core.now)
    core.wait(599)
    assert core.released == []


@pytest.mark.parametrize("sizes", [[4], [1, 1, 1, 1]], ids=str)
def test_frequent_reloads_take_no_drained_room_from_a_reservation(sizes):
    core = Core(queue("red"), queue("blue"), *nodes(1, 4))
    core.add(*(pod(f"old-{number}", 1, annotations=RED) for number in range(4)))
    core.add(*gang("big", sizes, annotations=RED))
    for number in range(4):
        core.wait(60)
        core.delete("Pod", f"old-{number}")
        core.add(pod(f"small-{number}", 1, annotations=BLUE))
        core.reload(OTHER)
    assert sorted(core.bound) == [f"big-{number}" for number in range(len(sizes))]


def test_the_coordinator_admits_by_its_new_plugins():
    core = Admitting(queue("red", limit=1), *nodes(1, 8), queued_job("j", "red", pods=2))
    assert core.objects["Job", "j"]["spec"]["suspend"]
    core.reload({"coordinator": {"preFilterPlugins": [], "filterPlugins": []}})
    assert not core.objects["Job", "j"]["spec"]["suspend"]


def test_victims_that_are_leaving_are_waited_for_and_no_others_are_evicted():
    guests = [pod(f"guest-{number}", 2, annotations=BLUE) for number in range(4)]
    core = Core(queue("red", guarantee=4), queue("blue"), *nodes(2, 4), *guests)
    core.lingers = True
    core.add(*gang("owner", [2, 2], annotations=RED), pod("late", 2, annotations=BLUE))
    victims = core.released
    assert len(victims) == 2
    assert not core.state.is_midway
    core.reload(OTHER)
    core.delete("Pod", *victims)
    assert core.released == victims
    assert core.bound.keys() & {"owner-0", "owner-1", "late"} == {"owner-0", "owner-1"}


def test_a_gang_whose_members_take_turns_on_a_node_is_midway_and_is_finished_anyway():
    core = Core(sliced_node("n1", 2))
    core.kubelets_run = False
    core.add(*gang("g", [0, 0], requests=slice_of(10)))
    assert (len(core.bound), core.state.is_midway) == (1, True)
    core.reload(OTHER)
    core.set_phase("Running", *core.bound)
    assert (len(core.bound), core.state.is_midway, core.released) == (2, False, [])
