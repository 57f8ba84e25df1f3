"""Binds that land after a new leader has given their room to others."""

import pytest

from muster.model.placements import CARDS
from muster.model.wire import timestamp
from muster.state import events
from muster.state.effects import BindPod
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod, queue, slice_of, sliced_node

TEAM = {"muster.dev/queue": "team"}


def depose(core, *late, rivals):
    """The leader sends these pods' binds and is deposed. Its successor places the rivals."""
    core.answers = False
    core.add(*late)
    while steps := [each for each in core.unanswered if not isinstance(each, BindPod)]:
        core.unanswered.remove(steps[0])
        core.answer(steps[0])
    in_flight, core.answers = {each.pod.name: each for each in core.unanswered}, True
    for rival in rivals:
        rival["spec"] |= {"priority": 10, "preemptionPolicy": "Never"}
    core.add(*rivals, run=False)
    core.restart()
    assert {each["metadata"]["name"] for each in rivals} <= core.bound.keys()
    return in_flight


def land(core, *binds, run=True):
    for bind in binds:
        patch = {"metadata": {"annotations": bind.annotations}, "spec": {"nodeName": bind.node}}
        core.patch("Pod", bind.pod.name, patch, run=run)


def stamp(core, name, seconds_ago):
    at = timestamp(core.now - seconds_ago)
    condition = {"type": "PodScheduled", "status": "True", "lastTransitionTime": at}
    core.patch("Pod", name, {"status": {"conditions": [condition]}}, run=False)


@pytest.mark.parametrize(
    ("cluster", "late", "rival"),
    [
        ([node("n1", gpus=4)], gang("g", [2, 2]), pod("rival", 1)),
        (
            [sliced_node("n1", gb=80)],
            gang("g", [0, 0], requests=slice_of(40)),
            pod("rival", requests=slice_of(40)),
        ),
        (
            [node("n1"), queue("all", limit=4), queue("team", parent="all")],
            gang("g", [2, 2], labels=TEAM),
            pod("rival", 1, labels=TEAM),
        ),
    ],
    ids=["node", "card", "limit"],
)
@pytest.mark.parametrize("together", [True, False])
def test_a_late_gang_that_overcommits_goes_whole(cluster, late, rival, together):
    core = Core(*cluster)
    binds = depose(core, *late, rivals=[rival])

    land(core, *binds.values(), run=not together)
    core.run()

    assert sorted(core.released) == ["g-0", "g-1"]
    assert list(core.bound) == ["rival"]


def test_a_late_pod_that_fits_stays():
    core = Core(node("n1", gpus=2))
    core.unbindable = {"late"}
    land(core, *depose(core, pod("late", 1), rivals=[pod("rival", 1)]).values())
    assert (core.released, sorted(core.bound)) == ([], ["late", "rival"])


def test_only_as_many_late_pods_go_as_must():
    core = Core(node("n1", gpus=2))
    core.unbindable = {"a", "b"}
    binds = depose(core, pod("a", 1), pod("b", 1), rivals=[pod("rival", 1)])
    land(core, *binds.values(), run=False)
    core.run()
    assert (core.released, sorted(core.bound)) == (["a"], ["b", "rival"])


def test_a_member_above_the_quorum_goes_alone():
    core = Core(node("n1", gpus=3))
    binds = depose(core, *gang("g", [1, 1, 1], quorum=2), rivals=[pod("rival", 1)])
    [left_out] = binds.keys() - core.bound.keys()
    land(core, binds[left_out])
    assert core.released == [left_out]


def test_a_late_replacement_goes_without_its_running_gang():
    core = Core(node("n1", gpus=2), *gang("g", [1, 1]))
    core.delete("Pod", "g-1")
    core.answers = False
    core.add(*gang("g", [1], quorum=2, first=2))
    [bind], core.answers = core.unanswered, True
    core.add(pod("other", 1, scheduler="another", nodeName="n1"), run=False)
    core.restart()
    land(core, bind)
    assert (core.released, sorted(core.bound)) == (["g-2"], ["g-0", "other"])


@pytest.mark.parametrize("lingers", [True, False])
def test_a_member_that_lands_after_the_others_were_taken_back_goes_too(lingers):
    core = Core(*nodes(2, gpus=1))
    core.lingers = lingers
    binds = depose(core, *gang("g", [1, 1]), rivals=[pod("rival", 1)])
    clashing, fitting = sorted(binds.values(), key=lambda each: each.node != core.bound["rival"])
    land(core, clashing)
    core.add(*gang("g", [1], quorum=2, first=2))
    land(core, fitting)
    assert sorted(core.released) == ["g-0", "g-1"]


def test_a_late_bind_that_overtakes_ours_is_judged_on_its_own_card():
    core = Core(sliced_node("n1", cards=2, gb=80))
    core.unbindable = {"late"}
    rival = pod("rival", requests=slice_of(60))
    [bind] = depose(core, pod("late", requests=slice_of(50)), rivals=[rival]).values()
    assert core.cards("rival") == bind.annotations[CARDS]
    core.answers = False
    core.wait(10)
    assert [each.pod.name for each in core.unanswered] == ["late"]
    land(core, bind)
    assert core.released == ["late"]


def test_a_bind_of_our_own_that_lands_after_it_was_reported_failed():
    core = Core(node("n1", gpus=1))
    core.unbindable = {"late"}
    core.add(pod("late", 1))
    [bind] = core.emitted(BindPod)
    core.add(pod("rival", 1))
    land(core, bind)
    assert (core.released, list(core.bound)) == (["late"], ["rival"])


@pytest.mark.parametrize(
    ("late_ago", "rival_ago", "released"),
    [(5, 8, ["late"]), (8, 5, []), (5, 5, []), (3600, 3605, [])],
    ids=["bound after", "bound before", "in doubt", "long ago"],
)
def test_the_next_leader_goes_by_the_times_of_the_binds(late_ago, rival_ago, released):
    core = Core(node("n1", gpus=1))
    land(core, *depose(core, pod("late", 1), rivals=[pod("rival", 1)]).values(), run=False)
    stamp(core, "late", late_ago)
    stamp(core, "rival", rival_ago)
    core.restart()
    assert core.released == released


def test_a_lowered_limit_or_a_shrunk_node_costs_an_earlier_leaders_pods_nothing():
    core = Core(node("n1", gpus=4), queue("team", limit=4), *gang("g", [2, 2], labels=TEAM))
    core.restart()
    core.patch("Queue", "team", {"spec": {"limit": {"nvidia.com/gpu": "1"}}})
    core.patch("Node", "n1", {"status": {"allocatable": {"nvidia.com/gpu": "1"}}})
    core.set_phase("Running", "g-0", "g-1")
    core.restart()
    assert core.released == []


@pytest.mark.parametrize("where", ["n1", "another-node"])
def test_a_leader_vouches_for_its_binds_only_once_the_watch_has_shown_them(where):
    core = Core(node("n1", gpus=1), node("another-node", gpus=0))
    core.answers = False
    core.add(pod("p", gpus=1))
    (bind,) = core.unanswered
    assert not core.state.has_seen_own_writes

    core.state.apply(events.BindSucceeded(bind.plan_id, bind.pod.uid, where), core.now)
    core.run()
    assert not core.state.has_seen_own_writes

    core.patch("Pod", "p", {"spec": {"nodeName": where}})
    assert core.state.has_seen_own_writes

    core.state.apply(events.LeadershipLost(), core.now)
    assert not core.state.has_seen_own_writes
