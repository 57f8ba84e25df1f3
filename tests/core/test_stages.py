"""The room of a gang's later stages, on a cluster where others want it. Each node has one GPU."""

import pytest

from muster.framework import HoldKind
from muster.model.causes import Reason
from tests.support.manifests import gang, node, nodes, pod, queue
from tests.support.operators import IN_ORDER, job_set, role
from tests.support.owned import cluster, jobs_of
from tests.support.workloads import in_queue

HOUR = 3600


def staged(template=None, **options):
    roles = (role(name, pods, template) for name, pods in (("a", 1), ("b", 2), ("c", 1)))
    return job_set("j", *roles, **IN_ORDER, **options)


def begin(core, stage):
    core.add(*jobs_of(core.objects["JobSet", "j"], stage))


def held(core):
    holds = core.state.views.holds()
    return sorted(each.pod.role for each in holds if each.kind is HoldKind.PLACEHOLDER)


@pytest.mark.parametrize("restarts", [False, True])
def test_each_stage_finds_its_room_although_older_work_waits(restarts):
    core = cluster(*nodes(4, 1), *gang("older", [1, 1, 1])[:2], staged())
    core.wait(5)
    begin(core, "a")
    core.add(gang("older", [1, 1, 1])[2], pod("small", 1))
    for stage, before in (("b", ["b", "b", "c"]), ("c", ["c"])):
        assert held(core) == before
        core.add(*jobs_of(core.objects["JobSet", "j"], stage), run=False)
        core.restart() if restarts else core.run()
    assert sorted(core.bound) == ["j-a-0-0", "j-b-0-0", "j-b-0-1", "j-c-0-0"]
    assert (held(core), core.missed_wake_ups()) == ([], [])


def test_the_room_is_held_while_a_stage_is_only_partly_created():
    core = cluster(*nodes(4, 1), staged())
    begin(core, "a")
    *first, last = jobs_of(core.objects["JobSet", "j"], "b")
    core.add(*first, pod("other", 1))
    assert list(core.bound) == ["j-a-0-0"]
    core.add(last)
    assert (len(core.bound), held(core)) == (3, ["c"])


def test_a_restart_holds_the_room_again_but_for_no_longer():
    core = cluster(*nodes(4, 1), staged())
    begin(core, "a")
    core.add(pod("other", 1))
    core.wait(HOUR - 10)
    core.restart()
    assert (held(core), "other" in core.bound) == (["b", "b", "c"], False)
    core.wait(11)
    core.restart()
    assert (held(core), "other" in core.bound) == ([], True)


def test_a_lost_node_s_place_is_found_elsewhere_and_evicts_nobody():
    core = cluster(*nodes(4, 1), staged(pod("", 1, priority=10)))
    begin(core, "a")
    core.add(node("n5", gpus=1), pod("low", 1))
    core.delete("Node", core.state.views.holds()[0].node)
    assert (len(held(core)), core.released) == (2, [])
    core.delete("Pod", "low")
    assert held(core) == ["b", "b", "c"]


def test_the_room_ends_with_the_first_stage():
    core = cluster(*nodes(4, 1), staged())
    begin(core, "a")
    core.add(*gang("next", [1] * 4))
    core.delete("Pod", "j-a-0-0")
    assert (held(core), len(core.bound)) == ([], 4)


def test_later_stages_count_against_the_limit_from_the_start():
    core = cluster(*nodes(8, 1), queue("t", limit=3), staged(**in_queue("t")))
    begin(core, "a")
    assert core.cause("j-a-0-0").reason is Reason.WAITING_FOR_QUOTA
    core.patch("Queue", "t", {"spec": {"limit": {"nvidia.com/gpu": "4"}}})
    core.add(pod("more", 1, **in_queue("t")))
    assert list(core.bound) == ["j-a-0-0"]


def test_a_guarantee_is_reclaimed_for_every_stage_at_once():
    borrowers = [pod(f"p{n}", 1, **in_queue("other")) for n in range(5)]
    core = cluster(*nodes(5, 1), queue("t", guarantee=4), queue("other"), *borrowers)
    core.add(staged(**in_queue("t")))
    begin(core, "a")
    core.add(pod("again", 1, **in_queue("other")))
    assert (len(core.released), held(core), len(core.bound)) == (4, ["b", "b", "c"], 2)


def test_borrowed_room_that_is_only_held_gives_way_to_a_guarantee():
    core = cluster(*nodes(4, 1), queue("t"), queue("owner", guarantee=4), staged(**in_queue("t")))
    begin(core, "a")
    core.add(pod("p", 1, **in_queue("owner")))
    assert ("p" in core.bound, core.released, len(held(core))) == (True, [], 2)


def test_a_staged_gang_reserves_nodes_for_all_of_its_stages():
    core = cluster(*nodes(4, 1), *(pod(f"p{n}", 1) for n in range(4)), staged())
    begin(core, "a")
    for n in range(4):
        core.wait(HOUR / 8)
        core.add(pod(f"q{n}", 1))
        core.delete("Pod", f"p{n}")
    assert (list(core.bound), held(core)) == (["j-a-0-0"], ["b", "b", "c"])


def test_the_room_outlasts_a_stage_that_succeeds_before_the_next_is_created():
    core = cluster(*nodes(4, 1), staged())
    begin(core, "a")
    core.add(*gang("rival", [1] * 4))
    core.set_phase("Succeeded", "j-a-0-0")
    begin(core, "b")
    assert (sorted(core.bound), held(core)) == (["j-a-0-0", "j-b-0-0", "j-b-0-1"], ["c"])
