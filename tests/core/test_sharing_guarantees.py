"""What a guarantee gets its queue, and what it keeps from others."""

from itertools import pairwise

import pytest

from muster.state.effects import BindPod
from tests.support.core import Core
from tests.support.jobs import Admitting
from tests.support.manifests import node, nodes, queue, queued_job, sliced_node
from tests.support.sharing import (
    HIGH,
    SHARED_CARDS,
    arrive,
    initials,
    members,
    on,
    outcome,
    several,
    work,
)

GPU = "nvidia.com/gpu"
PRODUCT = "nvidia.com/gpu.product"


def teams(**guarantees):
    """The queues a, b and c."""
    return [
        queue(name, guarantee=guarantees[name]) if name in guarantees else queue(name)
        for name in "abc"
    ]


def declares(time):
    return {"settings": {"max-runtime": time}}


def test_one_plan_preempts_and_reclaims():
    core = Core(*nodes(1, 2), *teams(a=2), work("a", "a"), work("b", "b"))
    arrive(core, *members("g", "a", 2, priority=HIGH))
    assert outcome(core) == ("a b", "g-0 g-1")


def test_one_plan_preempts_and_reclaims_slices_of_a_card():
    halves = work("a", "a", gb=8), work("b", "b", gb=8)
    core = Core(sliced_node("n"), *teams(a=1), *halves, config=SHARED_CARDS)
    arrive(core, work("high", "a", priority=HIGH))
    assert outcome(core) == ("a b", "high")


def test_a_mixed_plan_survives_a_restart_while_its_victims_exit():
    core = Core(*nodes(1, 4), *teams(a=4), *members("a", "a", 2), *members("b", "b", 2))
    core.lingers = True
    arrive(core, *members("g", "a", 2, gpus=2, priority=HIGH))
    core.delete("Pod", "b-0", "b-1")
    core.restart()
    core.add(work("sneak", "b"))
    core.delete("Pod", "a-0", "a-1")
    assert outcome(core) == ("a-0 a-1 b-0 b-1", "g-0 g-1")


def test_a_mixed_plan_needs_the_higher_priority():
    core = Core(*nodes(1, 2), *teams(a=2), work("a", "a"), work("b", "b"))
    arrive(core, *members("g", "a", 2))
    assert outcome(core) == ("", "a b")


@pytest.mark.parametrize("rival", [True, False])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_gangs_own_reservation_does_not_count_against_its_guarantee(rival, restarts):
    core = Core(
        *nodes(2, 2),
        *teams(a=2, c=1),
        work("a", "a", **declares("60s"), **on("n1")),
        work("c", "c", **declares("1h"), **on("n1")),
        work("b", "b", **declares("2h"), **on("n2")),
    )
    arrive(core, work("a-big", "a", 2))
    arrive(core, *[work("b-big", "b", 2)] * rival)
    if restarts:
        core.restart()
    core.wait(40)
    assert core.released == []
    core.delete("Pod", "a")
    assert (outcome(core), core.bound["a-big"]) == (("b", "a-big c"), "n2")


def test_a_gangs_own_holds_do_not_count_against_its_guarantee():
    core = Core(*nodes(1, 4), *teams(a=3), work("a", "a"), *several("b", "b", 2))
    arrive(core, *members("g", "a", 3, settings={"mode": "NonStrict"}))
    assert core.released == []
    core.delete("Pod", "a")
    assert initials(core) == ("b", "bggg")


@pytest.mark.parametrize(
    "large",
    [[work("big", "a", 2)], members("big", "a", 2)],
    ids=["pod", "gang"],
)
def test_a_reservation_for_large_work_leaves_the_guarantee_to_small_work(large):
    running = work("b2", "b", 2, **on("n1")), work("b1", "b", **on("n2"))
    core = Core(node("n1", gpus=2), node("n2", gpus=1), *teams(a=1), *running)
    arrive(core, *large)
    arrive(core, work("small", "a"))
    assert (outcome(core), core.bound["small"]) == (("b1", "b2 small"), "n2")


def test_holds_for_large_work_leave_the_guarantee_to_small_work():
    core = Core(*nodes(2, 1), node("n3", gpus=1), *teams(a=1), work("b", "b", **on("n3")))
    arrive(core, *members("big", "a", 3, settings={"mode": "NonStrict"}))
    arrive(core, work("small", "a", **on("n3")))
    assert outcome(core) == ("b", "small")


@pytest.mark.parametrize("gb", [0, 8], ids=["cards", "slices"])
def test_a_reservation_does_not_make_its_queue_a_borrower(gb):
    cluster, each = (sliced_node("n"), "0.5") if gb else (node("n", gpus=2), 1)
    core = Core(cluster, *teams(a=each, b=each), work("c", "c", gb=gb), config=SHARED_CARDS)
    arrive(core, work("b", "b", gb=gb), after=1)
    arrive(core, *members("g", "b", 1 if gb else 2), after=4)
    arrive(core, work("a", "a", gb=gb), after=5)
    assert outcome(core) == ("c", "a b")


def test_holds_do_not_make_their_queue_a_borrower():
    core = Core(*nodes(1, 2), node("n2", gpus=1), *teams(a=1, b=1), work("c", "c", **on("n1")))
    arrive(core, work("b", "b", **on("n1")))
    arrive(core, *members("g", "b", 2, settings={"mode": "NonStrict"}))
    arrive(core, work("a", "a", **on("n1")))
    assert outcome(core) == ("c", "a b")


@pytest.mark.parametrize("policy", ["PreemptLowerPriority", "Never"])
@pytest.mark.parametrize(
    "tree",
    [
        teams(a=2),
        [queue("org", guarantee=2), queue("a", parent="org"), queue("b")],
        [queue("org"), queue("a", parent="org", guarantee=2), queue("b", parent="org")],
    ],
    ids=["its own", "its parent's", "among siblings"],
)
def test_work_within_a_guarantee_goes_before_work_that_borrows(tree, policy):
    core = Core(*nodes(1, 2), *tree, work("a0", "a"))
    arrive(core, work("b", "b"), work("a1", "a", preemptionPolicy=policy))
    assert outcome(core) == ("", "a0 a1")
    assert [each.pod.name for each in core.emitted(BindPod)] == ["a0", "a1"]


def test_a_gang_within_its_guarantee_goes_first_when_room_comes_free():
    core = Core(*nodes(1, 4), *teams(a=4), *members("a", "a", 2), work("c", "c", 2))
    arrive(core, *members("b", "b", 2))
    arrive(core, *members("g", "a", 2, preemptionPolicy="Never"))
    core.delete("Pod", "c")
    assert outcome(core) == ("", "a-0 a-1 g-0 g-1")


def test_a_suspended_job_within_its_guarantee_is_resumed_before_one_that_borrows():
    tree = queue("org", limit=2), queue("a", parent="org", guarantee=2), queue("b", parent="org")
    core = Admitting(*nodes(1, 4), *tree, work("running", "a"))
    arrive(core, queued_job("jb", "b"), queued_job("ja", "a"))
    core.start("ja")
    assert (core.resumed, outcome(core)) == (["ja"], ("", "ja-0 running"))


def under_a_limit(gpus, *between):
    """`dept` has the guarantee, and `a` is below it."""
    chain = ["dept", *between, "a"]
    return [
        queue("org", limit=gpus),
        queue("b", parent="org"),
        queue("dept", parent="org", guarantee=gpus),
        *(queue(name, parent=parent) for parent, name in pairwise(chain)),
    ]


@pytest.mark.parametrize(("team", "between"), [("dept", []), ("a", []), ("a", ["lab"])])
def test_an_ancestors_guarantee_reclaims_quota_under_a_shared_limit(team, between):
    core = Core(*nodes(1, 2), *under_a_limit(1, *between), work("b", "b"))
    arrive(core, work("a", team))
    assert outcome(core) == ("b", "a")


@pytest.mark.parametrize("size", [1, 2])
def test_an_ancestors_guarantee_reclaims_quota_for_a_suspended_job(size):
    core = Admitting(*nodes(1, 2 * size), *under_a_limit(size), *several("b", "b", size))
    arrive(core, queued_job("job", "a", pods=size))
    assert core.resumed == ["job"]
    core.start("job")
    assert initials(core) == ("b" * size, "j" * size)


def test_a_borrower_of_only_cpus_gives_way_to_a_guaranteed_gpu():
    core = Core(*nodes(1, 1, cpu="4"), *teams(a=1), work("b", "b", 0, cpu=4))
    arrive(core, work("a", "a"))
    assert outcome(core) == ("b", "a")


def test_only_as_many_borrowers_of_cpus_go_as_a_guaranteed_gang_needs():
    core = Core(*nodes(1, 2, cpu="4"), *teams(a=2), *several("b", "b", 4, gpus=0))
    arrive(core, *members("g", "a", 2))
    assert initials(core) == ("bb", "bbgg")


def test_a_borrower_of_only_cpus_gives_way_to_a_guaranteed_slice():
    core = Core(sliced_node("n", cpu="4"), *teams(a="0.5"), work("b", "b", 0, cpu=4))
    arrive(core, work("a", "a", gb=8))
    assert outcome(core) == ("b", "a")


@pytest.mark.parametrize("gpus", [0, 1])
def test_work_within_a_guarantee_of_cpus_is_not_taken(gpus):
    core = Core(*nodes(1, 1, cpu="4"), *teams(a={GPU: 1, "cpu": 4}, b={"cpu": 4}))
    core.add(work("b", "b", 0, cpu=4))
    arrive(core, work("a", "a", gpus, priority=HIGH))
    core.wait(3600)
    assert outcome(core) == ("", "b")


@pytest.mark.parametrize("lacks", [{"gpus": 1}, {"gpus": 0, "cpu": 4}], ids=["gpus", "cpus"])
def test_work_within_a_guarantee_of_gpus_is_not_taken(lacks):
    core = Core(*nodes(1, 1, cpu="4"), *teams(a={GPU: 1, "cpu": 4}, b=1), work("b", "b", cpu=4))
    arrive(core, work("a", "a", priority=HIGH, **lacks))
    core.wait(3600)
    assert outcome(core) == ("", "b")


@pytest.mark.parametrize("size", [1, 2])
def test_being_over_in_plentiful_cpus_costs_no_guaranteed_gpu(size):
    core = Core(*nodes(1, 2 * size), *teams(a=size, b={GPU: size, "cpu": 1}))
    core.add(*several("c", "c", size, cpu=2))
    arrive(core, *several("b", "b", size, cpu=2), after=5)
    arrive(core, *members("a", "a", size), after=5)
    assert initials(core) == ("c" * size, "a" * size + "b" * size)


def test_a_borrower_of_plentiful_cpus_does_not_go_with_a_borrower_of_gpus():
    core = Core(*nodes(1, 1), *teams(a=1, b={"cpu": 1}), work("c", "c"))
    arrive(core, work("b", "b", 0, cpu=8))
    arrive(core, work("a", "a"))
    assert outcome(core) == ("c", "a b")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("waits_first", [False, True])
def test_all_that_a_deleted_queue_runs_is_borrowed(waits_first, restarts):
    core = Core(*nodes(1, 2), *teams(a=1, b=2), *members("b", "b", 2))
    arrive(core, *[work("a", "a")] * waits_first)
    assert core.released == []
    core.delete("Queue", "b", run=False)
    if restarts:
        core.restart()
    arrive(core, *[work("a", "a")] * (not waits_first))
    assert outcome(core) == ("b-0 b-1", "a")


def test_a_deleted_queues_pod_runs_on_until_a_guarantee_needs_it():
    core = Core(*nodes(1, 1), *teams(a=1), work("b", "b"))
    core.delete("Queue", "b")
    arrive(core, work("c", "c", priority=HIGH))
    assert outcome(core) == ("", "b")
    arrive(core, work("a", "a"))
    assert outcome(core) == ("b", "a")


def selects(model):
    return {"nodeSelector": {PRODUCT: model}}


@pytest.mark.parametrize("product", ["H100", "NVIDIA-H100-80GB-HBM3"])
@pytest.mark.parametrize("gb", [0, 12], ids=["cards", "slices"])
def test_use_of_another_model_does_not_count_against_a_models_guarantee(product, gb):
    cluster = [
        node(name, gpus=1, sliced_gb=16 if gb else None, labels={PRODUCT: model})
        for name, model in (("n1", product), ("n2", "T4"))
    ]
    running = work("b", "b", gb=gb, **on("n1")), work("t4", "a", gb=gb, **on("n2"))
    core = Core(*cluster, *teams(a={f"{GPU}@H100": 1}), *running)
    arrive(core, work("h100", "a", gb=gb, **selects(product)))
    assert outcome(core) == ("b", "h100 t4")


def test_a_models_guarantee_reclaims_no_other_model():
    cluster = (
        node("n1", gpus=1, labels={PRODUCT: "A10"}),
        node("n2", gpus=1, labels={PRODUCT: "A100"}),
    )
    running = work("b10", "b", **on("n1")), work("b100", "b", **on("n2"))
    core = Core(*cluster, *teams(a={f"{GPU}@A10": 1}), *running)
    arrive(core, work("picky", "a", **selects("A100")))
    assert core.released == []
    arrive(core, work("any", "a"))
    assert outcome(core) == ("b10", "any b100")


@pytest.mark.parametrize("sibling", [{"cpu": "1"}, {f"{GPU}@H100": "1"}], ids=["cpu", "model"])
def test_a_siblings_guarantee_does_not_narrow_a_guarantee_of_gpus(sibling):
    tree = [
        queue("org"),
        queue("a", parent="org", guarantee=1),
        queue("b", parent="org"),
        queue("c"),
    ]
    tree[2]["spec"]["guarantee"] = sibling
    h100 = node("n1", gpus=2, labels={PRODUCT: "H100"})
    core = Core(h100, *tree, work("b", "b", gpus=int("cpu" not in sibling)))
    core.add(*several("c", "c", 2 if "cpu" in sibling else 1))
    arrive(core, work("a", "a", cpu=2))
    assert (initials(core)[0], "a" in core.bound, "b" in core.bound) == ("c", True, True)


@pytest.mark.parametrize(("large", "starts_after"), [(3, 0), (2, 3600)])
def test_quota_kept_for_a_large_gang_does_not_block_a_guarantee_for_ever(large, starts_after):
    core = Core(*nodes(1, 8), queue("a", guarantee=2, limit=large), work("old", "a"))
    arrive(core, *members("g", "a", large))
    arrive(core, work("small", "a"))
    assert ("small" in core.bound) == (starts_after == 0)
    core.wait(starts_after)
    assert outcome(core) == ("", "old small")
