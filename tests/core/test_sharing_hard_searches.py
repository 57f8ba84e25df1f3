"""Evictions that a search for the cheapest victims, node by node, would miss or would repeat."""

import pytest

from muster.framework import Framework
from muster.framework.config import Config
from muster.framework.policies import policy_warnings
from muster.state.effects import DeletePod
from tests.support.core import Core
from tests.support.jobs import Admitting
from tests.support.manifests import node, nodes, queue, sliced_node
from tests.support.sharing import HIGH, arrive, foreign, initials, members, on, outcome, work
from tests.support.workloads import disruption_budget, job

X = {"app": "x"}


def rule(kind, key="zone"):
    term = {"labelSelector": {"matchLabels": X}, "topologyKey": key}
    return {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}


def test_two_queues_that_could_each_replace_their_own_work_do_not_take_turns():
    core = Core(node("n1", gpus=4), node("n2", gpus=1), node("n3", gpus=1))
    core.add(queue("a", guarantee=4), queue("b", guarantee=4))
    core.add(work("a-low", "a", **on("n2")), work("b-low", "b", **on("n3")))
    for team in "ab":
        arrive(core, work(f"{team}-high", team, 4, priority=HIGH))
    assert outcome(core) == ("", "a-high a-low b-low")


@pytest.mark.parametrize(("guarantee", "evicted"), [("0.5", ""), ("1", "b")])
def test_a_slice_reclaims_only_cards_on_which_it_is_within_its_guarantee(guarantee, evicted):
    core = Core(sliced_node("small", 1, gb=40), sliced_node("large", 1, gb=80))
    core.add(queue("a", guarantee=guarantee), queue("b"), queue("c", guarantee=1))
    core.add(work("c", "c", **on("large")), work("b", "b", gb=40))
    arrive(core, work("a", "a", gb=40))
    assert outcome(core)[0] == evicted


def test_a_large_victim_goes_where_a_small_one_would_use_up_what_is_borrowed():
    core = Core(*nodes(30, 8), queue("a", guarantee=6), queue("b", guarantee=30 * 8 - 6))
    sizes = {"large": 6, "small": 2}
    core.add(
        *(
            work(f"{name}{n}", "b", gpus, nodeName=f"n{n}")
            for name, gpus in sizes.items()
            for n in range(1, 31)
        )
    )
    arrive(core, work("a", "a", 6))
    assert (initials(core)[0], "a" in core.bound) == ("l", True)


def test_a_large_victim_goes_where_small_ones_would_use_up_a_budget():
    core = Core(*nodes(10, 8), queue("b"), disruption_budget(1, **X))
    sizes = {"large": 4, "s0-": 1, "s1-": 1, "s2-": 1, "s3-": 1}
    for name, gpus in sizes.items():
        core.add(*(work(f"{name}{n}", "b", gpus, labels=X, nodeName=f"n{n}") for n in range(1, 11)))
    arrive(core, work("high", "b", 4, priority=HIGH))
    assert (initials(core)[0], "high" in core.bound) == ("l", True)


def test_among_many_victims_the_one_that_a_rule_objects_to_goes():
    core = Core(*nodes(10, 8, labels={"zone": "z"}), queue("a", guarantee=1))
    core.add(queue("b", guarantee=70), work("x", "b", labels=X, priority=1))
    core.add(*(work(f"w{n}", "b") for n in range(70)))
    arrive(core, work("a", "a", **rule("podAntiAffinity")))
    assert (core.released, "a" in core.bound) == (["x"], True)


@pytest.mark.parametrize("key", ["zone", "kubernetes.io/hostname"])
@pytest.mark.parametrize("team", ["a", "b"], ids=["reclaim", "preempt"])
def test_the_pod_that_a_gang_must_be_near_is_spared(team, key):
    core = Core(*nodes(1, 2, labels={"zone": "z"}), queue("a", guarantee=1), queue("b"))
    core.add(work("w", "b"))
    arrive(core, work("x", "b", labels=X))
    arrive(core, work("new", team, priority=HIGH, **rule("podAffinity", key)))
    assert outcome(core) == ("w", "new x")


@pytest.mark.parametrize(("seconds", "evicted"), [(60, []), (86_400, ["fast"])])
def test_a_guarantee_waits_for_a_terminating_pod_only_if_that_goes_soon(seconds, evicted):
    core = Core(*nodes(2, 1), queue("a", guarantee=1), queue("b"), foreign("slow", "n1"))
    core.add(work("fast", "b"))
    core.terminate("slow", seconds)
    core.add(work("a", "a"))
    assert core.released == evicted


@pytest.mark.parametrize(("limit", "starts"), [(1, False), (2, True), (None, False)])
def test_a_plan_that_waits_for_victims_obeys_its_queue_as_it_is_now(limit, starts):
    core = Core(*nodes(1, 2), queue("a", guarantee=2), queue("b"), work("b", "b", 2))
    core.lingers = True
    core.add(work("a", "a", 2))
    core.patch("Queue", "a", queue("a", limit=limit)) if limit else core.delete("Queue", "a")
    core.delete("Pod", "b")
    assert ("a" in core.bound) == starts


def test_a_fair_share_queue_and_an_admitted_job_that_waits_come_to_rest():
    core = Admitting(*nodes(1, 4), queue("a"), queue("d", limit=4, reclaim="FairShare"))
    core.add(work("running", "a", 2))
    for name, team, count, gpus in [("wide", "a", 3, 2), ("over", "d", 2, 4)]:
        labels = {"labels": {"muster.dev/queue": team}}
        template = members(name, team, count, gpus)[0]
        core.add(job(name, count, template, suspend=True, metadata=labels))
    core.start("wide")
    core.wait(120)
    assert (core.resumed, len(core.tried) < 30) == (["wide"], True)


def test_a_pod_without_gpus_that_ends_wakes_no_gang_that_lacks_only_gpus():
    teams = [queue(f"q{n}", reclaim="FairShare") for n in range(3)]
    core = Core(*nodes(4, 8), *teams, queue("big"), work("cpu", "big", 0))
    core.add(*members("big", "big", 32))
    core.add(*(work(f"w{n}", f"q{n % 3}", 1 + n // 3) for n in range(12)))
    core.wait(30)
    core.tried.clear()
    core.delete("Pod", "cpu")
    assert (core.tried, core.emitted(DeletePod)) == ([], [])


@pytest.mark.parametrize(("actions", "count"), [("reclaim, allocate", 1), ("allocate, reclaim", 0)])
def test_an_action_that_comes_too_early_to_act_is_warned_of(actions, count):
    missing = Framework(Config.parse({"actions": actions})).missing_policies
    assert len(policy_warnings(missing, has_queues=True)) == count


def test_a_half_bound_gang_is_finished_before_it_can_be_evicted():
    core = Core(*nodes(2, 1), queue("a"))
    core.unbindable = {"g-1"}
    core.add(*members("g", "a", 2))
    core.add(work("high", "a", priority=HIGH))
    assert core.released == []
    core.unbindable.clear()
    core.wait(10)
    assert outcome(core) == ("g-0 g-1", "high")
