"""`preempt` and `reclaim`."""

import pytest

from muster.model.causes import Reason
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, owned_by, pod, queue, slice_of, sliced_node
from tests.support.workloads import in_queue

TEAMS = queue("owner", guarantee=2), queue("guest")


def budget(allowed):
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "budget"},
        "spec": {"selector": {}},
        "status": {"disruptionsAllowed": allowed},
    }


def arguments(action, **values):
    return {"configurations": [{"name": action, "arguments": values}]}


def test_the_lowest_priority_goes_and_nobody_else():
    core = Core(*nodes(3, 1), *(pod(f"p{n}", 1, priority=n) for n in (2, 1, 3)))
    core.add(pod("high", 1, priority=9))
    assert (core.released, "high" in core.bound) == (["p1"], True)


def test_nobody_is_evicted_if_no_node_can_be_cleared():
    running = [pod(f"p{p}-{n}", 1, priority=p, nodeName=f"n{n}") for p in (0, 9) for n in (1, 2)]
    core = Core(*nodes(2, 2), *running, pod("big", 2, priority=9))
    assert core.released == []
    assert "No node can be cleared" in core.cause("big").message


@pytest.mark.parametrize(
    "victim",
    [
        pod("v", 1, scheduler="other", nodeName="n1"),
        pod("v", 1, metadata=owned_by("DaemonSet", "d")),
        pod("v", 1, annotations={"kubernetes.io/config.mirror": "x"}),
        pod("v", 1, annotations={"muster.dev/preemptible": "false"}),
        pod("v", 1, priority=9),
        pod("v", 1, **in_queue("guest")),
    ],
    ids=["foreign", "daemon", "mirror", "not preemptible", "equal", "another queue"],
)
def test_some_pods_are_never_preempted(victim):
    core = Core(*nodes(1, 1), queue("guest"), victim)
    core.add(pod("high", 1, priority=9))
    core.wait(3600)
    assert (core.released, list(core.bound)) == ([], ["v"])


def test_a_pod_that_never_preempts_does_not():
    core = Core(*nodes(1, 1), pod("v", 1))
    core.add(pod("polite", 1, priority=9, preemptionPolicy="Never"))
    assert core.released == []


def test_a_victim_gang_goes_whole_and_the_smallest_that_will_do():
    core = Core(*nodes(5, 1), *gang("large", [1] * 3), *gang("small", [1] * 2))
    core.add(pod("high", 1, priority=9))
    assert sorted(core.released) == ["small-0", "small-1"]


def test_a_victim_that_a_later_one_makes_needless_is_spared():
    core = Core(*nodes(3, 1), pod("lone", 1), *gang("pair", [1, 1]))
    core.add(*gang("high", [1, 1], priority=9))
    assert sorted(core.released) == ["pair-0", "pair-1"]


def test_mixed_sizes_are_searched_for_among_the_victims_too():
    core = Core(*nodes(2, 8), *(pod(f"v{n}", 1) for n in range(16)))
    core.add(*gang("high", [4, 3, 3, 2, 2, 2], priority=9))
    assert (len(core.released), len(core.bound)) == (16, 6)


def test_a_host_port_is_cleared_too():
    web = {"containers": [{"name": "web", "ports": [{"hostPort": 80}]}]}
    core = Core(*nodes(1, 1), pod("bystander"), pod("v", **web))
    core.add(pod("high", priority=9, **web))
    assert core.released == ["v"]


def test_priority_frees_quota_within_a_queue():
    core = Core(
        *nodes(1, 8), queue("team", limit=2), *(pod(f"v{n}", 1, **in_queue("team")) for n in (1, 2))
    )
    core.add(pod("high", 1, priority=9, **in_queue("team")))
    assert (len(core.released), "high" in core.bound) == (1, True)


def test_spot_members_go_newest_first_and_the_driver_stays():
    driver = gang("spark", [1], quorum=1, **in_queue("guest", **{"spark-role": "driver"}))
    core = Core(*nodes(1, 4), *TEAMS)
    for member in (*gang("spark", [1] * 3, quorum=1, first=1, **in_queue("guest")), *driver):
        core.add(member)
        core.wait(10)
    core.add(pod("mine", 2, **in_queue("owner")))
    assert sorted(core.released) == ["spark-2", "spark-3"]


def test_a_queue_reclaims_up_to_its_guarantee_and_no_further():
    core = Core(
        *nodes(1, 4),
        *TEAMS,
        *(pod(f"g{n}", 1, priority=100, **in_queue("guest")) for n in range(4)),
    )
    core.add(*(pod(f"o{n}", 1, **in_queue("owner")) for n in range(4)))
    assert sorted(name[0] for name in core.bound) == ["g", "g", "o", "o"]


def test_what_is_within_a_guarantee_is_not_taken_even_if_guarantees_exceed_the_cluster():
    tree = queue("a", guarantee=2), queue("b", guarantee=2)
    core = Core(*nodes(1, 3), *tree, *(pod(f"a{n}", 1, **in_queue("a")) for n in range(3)))
    core.add(pod("big", 2, **in_queue("b")))
    assert core.released == []
    core.delete("Pod", "big")
    core.add(pod("small", 1, **in_queue("b")))
    assert len(core.released) == 1


def test_guarantees_of_different_resources_do_not_chase_each_other():
    tree = queue("a", guarantee=1), queue("b", guarantee={"cpu": 4})
    core = Core(
        node("n", gpus=1, cpu="4"), *tree, pod("a", 1, requests={"cpu": 4}, **in_queue("a"))
    )
    core.add(pod("b", 1, requests={"cpu": 4}, **in_queue("b")))
    assert core.released == []


def test_a_sibling_gives_back_what_it_borrowed_under_a_shared_limit():
    tree = queue("org", limit=2), queue("a", parent="org", guarantee=1), queue("b", parent="org")
    core = Core(*nodes(1, 8), *tree, pod("b1", 1, **in_queue("b")), pod("b2", 1, **in_queue("b")))
    core.add(pod("a", 1, **in_queue("a")))
    assert (len(core.released), "a" in core.bound) == (1, True)


def test_a_deleted_queue_loses_a_pod_only_to_a_guarantee():
    core = Core(*nodes(1, 2), *TEAMS, pod("g", 2, **in_queue("guest")))
    core.delete("Queue", "guest")
    assert core.released == []
    core.add(pod("o", 2, **in_queue("owner")))
    assert core.released == ["g"]


@pytest.mark.parametrize("restarts", [False, True])
def test_one_card_is_cleared_and_held_while_its_pods_exit(restarts):
    borrowed = [pod(f"g{n}", requests=slice_of(8), **in_queue("guest")) for n in range(4)]
    core = Core(sliced_node("n", 2), *TEAMS, *borrowed)
    core.lingers = True
    core.add(pod("mine", requests=slice_of(12), **in_queue("owner")))
    first, second = core.released
    assert core.cards(first) == core.cards(second)
    assert core.objects["Pod", "mine"]["status"]["nominatedNodeName"] == "n"
    core.delete("Pod", first)
    core.add(pod("sneak", requests=slice_of(8), **in_queue("guest")))
    if restarts:
        core.restart()
    assert core.cause("mine").reason is Reason.WAITING_FOR_VICTIMS
    core.delete("Pod", second)
    assert ("mine" in core.bound, "sneak" in core.bound, len(core.released)) == (True, False, 2)


def test_a_gang_that_is_about_to_be_evicted_does_not_grow():
    core = Core(node("big", gpus=4), *gang("low", [2, 2]), node("small", gpus=1))
    core.answers = False
    core.add_in_turn(pod("high", 4, priority=9), *gang("low", [1], quorum=2, first=2))
    while core.unanswered:
        core.answer(core.unanswered.pop(0))
    assert list(core.bound) == ["high"]


@pytest.mark.parametrize(
    ("claimant", "victims"), [({"priority": 9, **in_queue("guest")}, 4), (in_queue("owner"), 2)]
)
def test_members_above_the_quorum_do_not_wait_for_their_victims_one_by_one(claimant, victims):
    core = Core(*nodes(1, 4), *TEAMS, *(pod(f"v{n}", 1, **in_queue("guest")) for n in range(4)))
    core.lingers = True
    core.add(*gang("elastic", [1] * 6, quorum=1, **claimant))
    assert len(core.released) == victims


def test_a_victim_that_overstays_is_planned_around():
    core = Core(*nodes(2, 1), pod("stuck", 1), pod("other", 1, priority=0))
    core.lingers = True
    core.add(pod("high", 1, priority=9))
    core.wait(59)
    assert len(core.released) == 1
    core.wait(1)
    core.delete("Pod", core.released[1])
    assert "high" in core.bound


def test_evictions_do_not_loop_when_another_scheduler_takes_the_room():
    core = Core(*nodes(40, 1), *(pod(f"v{n}", 1) for n in range(40)))
    core.lingers = True
    core.add(pod("high", 1, priority=9))
    for _ in range(60):
        for name in set(core.released) & core.bound.keys():
            core.add(pod(f"thief-{name}", 1, scheduler="other", nodeName=core.bound[name]))
            core.delete("Pod", name)
        core.wait(10)
    assert ("high" in core.bound, len(core.released)) == (False, 4)


def test_a_disruption_budget_is_respected():
    core = Core(*nodes(2, 1), budget(1), pod("v1", 1), pod("v2", 1))
    core.add(*gang("high", [1, 1], priority=9))
    core.wait(3600)
    assert core.released == []
    assert "PodDisruptionBudget" in core.cause("high-0").message
    core.patch("PodDisruptionBudget", "budget", {"status": {"disruptionsAllowed": 2}})
    assert len(core.released) == 2


def test_the_minimum_run_time_is_respected():
    core = Core(*nodes(1, 1), pod("v", 1), config=arguments("preempt", minRunTime="10m"))
    core.add(pod("high", 1, priority=9))
    core.wait(599)
    assert core.released == []
    core.wait(1)
    assert core.released == ["v"]


def test_on_borrowed_quota_protection_lapses_after_the_notice():
    config = arguments("reclaim", minRunTime="1h", notice="2m")
    core = Core(*nodes(1, 2), *TEAMS, budget(0), pod("g", 2, **in_queue("guest")), config=config)
    core.add(pod("o", 2, **in_queue("owner")))
    core.wait(119)
    assert core.released == []
    core.wait(1)
    assert core.released == ["g"]
