"""A gang that waits for its victims takes room that comes free elsewhere."""

import pytest

from muster.state import effects
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod

SLOW = {"terminationGracePeriodSeconds": 600}


def foreign(name, node_name):
    return pod(name, 1, scheduler="default-scheduler", nodeName=node_name)


def waiting(*others):
    """The pod `high` waits on n1 for `slow` to exit."""
    core = Core(*nodes(2, 1), foreign("foreign", "n2"), pod("slow", 1, **SLOW), *others)
    core.lingers = True
    core.add(pod("high", 1, priority=10))
    core.wait(10)
    assert (core.released, "high" in core.bound) == (["slow"], False)
    return core


@pytest.mark.parametrize("change", ["freed", "added", "uncordoned"])
def test_the_gang_is_bound_there_and_its_hold_ends(change):
    cordoned = node("n3", gpus=1) | {"spec": {"unschedulable": True}}
    core = waiting(cordoned, pod("low", 1))
    if change == "freed":
        core.delete("Pod", "foreign")
    elif change == "added":
        core.add(node("n4", gpus=1))
    else:
        core.patch("Node", "n3", {"spec": {"unschedulable": False}})
    assert core.bound["high"] == {"freed": "n2", "added": "n4", "uncordoned": "n3"}[change]
    assert "high" not in [hold.pod.name for hold in core.state.views.holds()]
    core.delete("Pod", "slow")
    assert (core.bound["low"], core.released) == ("n1", ["slow"])


def test_room_for_a_part_of_the_gang_changes_nothing_and_is_looked_at_seldom():
    core = Core(node("n1", gpus=2), pod("slow", 2, **SLOW))
    core.lingers = True
    core.add(node("n2", gpus=1), foreign("foreign", "n2"), *gang("g", [1, 1], priority=10))
    cycles = len(core.tried)
    for _ in range(100):
        core.delete("Pod", "foreign")
        core.add(foreign("foreign", "n2"))
        core.wait(0.1)
    assert 1 <= len(core.tried) - cycles <= 5
    assert (core.emitted(effects.AbandonPlan), core.released) == ([], ["slow"])


def test_if_the_room_is_gone_again_the_gang_waits_for_the_same_victim():
    core = waiting(pod("low", 1))
    core.delete("Pod", "foreign", run=False)
    while not core.emitted(effects.AbandonPlan):
        assert core.step()
    core.add(pod("other", 1, nodeName="n2"))
    core.wait(60)
    core.delete("Pod", "slow")
    assert (core.bound, core.released) == ({"high": "n1", "other": "n2"}, ["slow"])
