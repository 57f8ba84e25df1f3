"""Quota by GPU model: what a pod costs, and where a bound on a model lets it go."""

import random
from collections import Counter

import pytest

from muster.kube.wire.queues import write_quota
from tests.support.core import Core
from tests.support.manifests import (
    gang,
    member_of,
    node,
    pod,
    pod_group,
    queue,
    queued_job,
    slice_of,
    sliced_node,
)

GPU = "nvidia.com/gpu"
H100 = f"{GPU}@H100"
PRODUCT = "nvidia.com/gpu.product"
A = {"labels": {"muster.dev/queue": "a"}}


def of_model(product, name, gpus, gb=None):
    manifest = sliced_node(name, gpus, gb=gb) if gb else node(name, gpus=gpus)
    manifest["metadata"]["labels"][PRODUCT] = product
    return manifest


def used(core, name="a"):
    amounts = write_quota(core.state.views.accounts.used(name))
    return {key.partition("@")[2]: amount for key, amount in amounts.items() if "@" in key}


@pytest.mark.parametrize(
    ("product", "expected"),
    [
        ("NVIDIA-H100-80GB-HBM3", {"H100": "1", "h100-80gb": "1"}),
        ("NVIDIA-A100-SXM4-40GB", {}),
        ("NVIDIA-A10", {"A10": "1"}),
    ],
)
def test_a_pod_counts_toward_each_model_that_is_whole_words_of_its_product(product, expected):
    limit = {f"{GPU}@{model}": 4 for model in ("H100", "h100-80gb", "A10")}
    core = Core(of_model(product, "n1", 1), queue("a", limit=limit), pod("p", 1, **A))
    assert used(core) == expected


def test_charges_follow_the_named_models_and_the_label():
    core = Core(of_model("H100", "n1", 1, gb=80), queue("a"), pod("p", requests=slice_of(20), **A))
    assert used(core) == {}
    core.add(queue("b", guarantee={H100: "0.5"}, reclaim="FairShare"))
    assert core.state.views.accounts.tree.queues["b"].takes_fair_share
    assert used(core) == {"H100": "0.25"}
    assert all(H100 not in past for past in core.state.views.usage_history().values())
    core.patch("Node", "n1", {"metadata": {"labels": {PRODUCT: "T4"}}})
    assert used(core) == {}


def mixed(*more, h100=2, t4=1, **spec):
    spec = spec or {"limit": {H100: 1}}
    return Core(of_model("H100", "n1", h100), of_model("T4", "n2", t4), queue("a", **spec), *more)


def per_node(core):
    return dict(Counter(core.bound.values()))


def test_a_pod_that_only_a_models_limit_keeps_out_waits_for_that_quota():
    core = mixed(*(pod(f"p{n}", 1, **A) for n in range(3)))
    assert per_node(core) == {"n1": 1, "n2": 1}
    assert core.cause("p2").reason == "WaitingForQuota"
    assert f"past its limit of 1 {H100}" in core.cause("p2").message
    core.delete("Pod", next(name for name, at in core.bound.items() if at == "n1"))
    assert core.bound["p2"] == "n1"


def test_a_pod_that_finds_every_node_full_waits_for_nodes():
    core = mixed(*(pod(f"p{n}", 1, **A) for n in range(3)), h100=1)
    assert core.cause("p2").reason == "Unschedulable"


def test_quota_that_is_freed_on_a_node_with_no_room_wakes_a_pod_for_another():
    busy = pod("busy", requests={"cpu": 60}, nodeName="n1", scheduler="other")
    core = mixed(pod("first", 1, **A), busy, h100=1, t4=0)
    core.add(of_model("H100", "n3", 1), of_model("T4", "n4", 1))
    core.add_in_turn(pod("t4", 1, **A), pod("next", 1, requests={"cpu": 8}, **A))
    assert core.cause("next").reason == "WaitingForQuota"
    core.delete("Pod", "first")
    assert core.bound["next"] == "n3"


@pytest.mark.parametrize(
    ("kind", "name", "patch"),
    [
        ("Queue", "a", {"spec": {"limit": {H100: "2"}}}),
        ("Node", "n1", {"metadata": {"labels": {PRODUCT: "T4"}}}),
    ],
)
def test_a_higher_limit_or_a_new_label_wakes_it(kind, name, patch):
    core = mixed(*(pod(f"p{n}", 1, **A) for n in range(3)))
    core.patch(kind, name, patch)
    assert len(core.bound) == 3


def test_a_backlog_behind_the_limit_is_not_tried_pod_by_pod():
    core = mixed(*(pod(f"p{n}", 1, **A) for n in range(40)))
    core.tried.clear()
    core.delete("Pod", "p0")
    assert len(core.bound) == 2
    assert len(core.tried) < 5


def test_slices_count_as_their_share_of_the_card():
    cards = of_model("H100", "n1", 1, gb=80), of_model("T4", "n2", 1, gb=20)
    pods = (pod(f"p{n}", requests=slice_of(20), **A) for n in range(4))
    core = Core(*cards, queue("a", limit={H100: "0.5"}), *pods)
    assert per_node(core) == {"n1": 2, "n2": 1}
    assert core.cause("p3").reason == "WaitingForQuota"


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        (gang("g", [1] * 4, **A), {"n1": 2, "n2": 2}),
        (gang("g", [1] * 5, **A), {}),
        (gang("g", [1] * 6, quorum=1, **A), {"n1": 2, "n2": 2}),
        (gang("g", [1] * 6, quorum=1, nodeSelector={PRODUCT: "H100"}, **A), {"n1": 2}),
        (gang("g", [1, 2, 1], **A), {"n1": 2, "n2": 1}),
    ],
)
def test_a_gang_spreads_over_models_within_its_parents_limit(members, expected):
    core = mixed(queue("org", limit={H100: 2}), *members, h100=8, t4=2, parent="org")
    assert sum(per_node(core).values()) == sum(expected.values())
    assert used(core) == ({"H100": "2"} if expected else {})
    waiting = {each["metadata"]["name"] for each in members} - core.bound.keys()
    assert all(core.cause(name).reason == "WaitingForQuota" for name in waiting)


def test_the_gangs_of_a_group_share_the_limit():
    settings = {"gang-group": '["default/x", "default/y"]'}
    members = [each for name in "xy" for each in gang(name, [1, 1], settings=settings, **A)]
    assert per_node(mixed(*members, h100=8, t4=2, limit={H100: 2})) == {"n1": 2, "n2": 2}


def test_room_for_announced_members_is_held_within_the_limit():
    group = pod_group("volcano", "g", 1, queue="a", minResources={GPU: "4"})
    member = pod("m", 1, **member_of("volcano", "g"))
    core = mixed(group, member, h100=8, t4=2, limit={H100: 2})
    assert "m" in core.bound
    assert used(core) == {"H100": "2"}


def test_a_gang_reserves_other_models_when_the_limit_is_used_up():
    def running(name, product, runtime):
        ends = {"muster.dev/max-runtime": runtime}
        return pod(name, 1, nodeSelector={PRODUCT: product}, annotations=ends, **A)

    pods = running("h", "H100", "1m"), running("t", "T4", "1h"), running("u", "H100", "1m")
    core = mixed(*pods, h100=4, t4=2, limit={H100: 2})
    core.add(*gang("g", [1, 1], **A))
    assert [hold.node for hold in core.state.views.holds()] == ["n2", "n2"]
    core.delete("Pod", "t")
    assert core.bound["g-0"] == core.bound["g-1"] == "n2"


def test_freed_quota_is_kept_for_an_earlier_gang_that_selects_the_model():
    core = mixed(pod("first", 1, nodeSelector={PRODUCT: "H100"}, **A), h100=4, limit={H100: 2})
    core.add(*gang("g", [1, 1], nodeSelector={PRODUCT: "H100"}, **A))
    core.wait(1)
    core.add(pod("p", 1, **A), pod("q", 1, **A))
    assert per_node(core) == {"n1": 1, "n2": 1}
    core.delete("Pod", "first")
    assert core.bound["g-0"] == core.bound["g-1"] == "n1"


def among(*products, operator="In"):
    rule = {"key": PRODUCT, "operator": operator, "values": list(products)}
    terms = {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}
    return {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}


@pytest.mark.parametrize(
    ("rules", "admitted"),
    [
        ({"nodeSelector": {PRODUCT: "H100"}}, 1),
        (among("H100", "NVIDIA-H100-PCIe"), 1),
        (among("T4", operator="NotIn"), 1),
        (among("H100", "L4"), 3),
        ({}, 3),
    ],
)
def test_a_job_stays_suspended_for_a_model_that_it_cannot_avoid(rules, admitted):
    core = mixed(*(queued_job(f"j{n}", "a", pod("", 1, **rules)) for n in range(3)))
    assert 3 - len(core.state.views.suspended) == admitted


def test_protected_work_stays_on_the_guaranteed_model_and_within_it():
    protected = {"annotations": {"muster.dev/preemptible": "false"}, **A}
    core = mixed(*(pod(f"p{n}", 1, **protected) for n in range(2)), guarantee={H100: 1})
    assert core.bound == {"p0": "n1"}
    assert core.cause("p1").reason == "WaitingForQuota"


def test_a_high_pod_preempts_for_a_models_quota():
    low = pod("low", 1, nodeSelector={PRODUCT: "H100"}, **A)
    foreign = pod("foreign", 1, nodeName="n2", scheduler="other")
    core = mixed(low, foreign)
    core.add(pod("high", 1, priority=10, **A))
    assert (core.released, core.bound["high"]) == (["low"], "n1")


@pytest.mark.parametrize("seed", range(8))
def test_no_limit_is_passed_and_no_wake_up_is_missed(seed):
    rng = random.Random(seed)
    limits = {"org": rng.randint(1, 5), "a": rng.randint(0, 3)}
    cluster = [of_model(m, f"n{n}", rng.choice([2, 4])) for n, m in enumerate(["H100", "T4"] * 2)]
    tree = queue("a", parent="org", limit={H100: limits["a"]}), queue("b", parent="org")
    core = Core(*cluster, queue("org", limit={H100: limits["org"]}), *tree)
    for step in range(20):
        if core.bound and rng.random() < 0.4:
            core.delete("Pod", rng.choice(sorted(core.bound)))
        else:
            sizes = [rng.choice([1, 2])] * rng.randint(1, 3)
            options = rng.choice([{}, {}, {"nodeSelector": {PRODUCT: "H100"}}, {"priority": 9}])
            labels, quorum = {"muster.dev/queue": rng.choice("ab")}, rng.randint(1, len(sizes))
            core.add(*gang(f"g{step}", sizes, quorum=quorum, labels=labels, **options))
        core.wait(5)
        assert all(float(used(core, name).get("H100", 0)) <= limits[name] for name in limits)
        assert core.missed_wake_ups() == []
