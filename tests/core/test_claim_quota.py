"""Claimed devices in queues: what they cost, and who is evicted for them."""

import pytest

from muster.model.causes import Reason
from muster.model.errors import InputError
from muster.state import effects
from tests.support import operators, owned
from tests.support.claims import (
    A100,
    H100,
    NVIDIA,
    Claiming,
    allocated,
    card,
    cards,
    claim,
    claim_template,
    device_nodes,
    from_template,
    having,
    resource_slice,
    sharing,
    wanted,
)
from tests.support.manifests import gang, node, nodes, pod, queue, queued_job
from tests.support.replicas import Replacing, consolidating, replica
from tests.support.resource_api import device_class

ONE, TWO, FOUR = map(from_template, ("one", "two", "four"))
MIG = "mig.nvidia.com"


def work(name, team, claims=ONE, settings=None, **spec):
    keys = {f"muster.dev/{k}": v for k, v in {"queue": team, **(settings or {})}.items()}
    return pod(name, annotations=keys, **claims, **spec)


def mig(name, **options):
    return card(name, **{"memory": "10Gi", "type": "mig", **options})


def resumed(core):
    return [each.job.name for each in core.emitted(effects.MarkJob)]


@pytest.mark.parametrize(
    ("devices", "cost", "memory"),
    [
        ([card("a")], 1, 81),
        ([mig("a")], 1 / 8, 10),
        ([mig("a", product="X", parentUUID="u"), card("b", "Y", "40Gi", uuid="u")], 1 / 4, 10),
        ([mig("a", product="X", profile="3g.10gb")], 3 / 7, 10),
    ],
    ids=["card", "part by name", "part by parent", "part by profile"],
)
def test_a_device_costs_its_share_of_a_card(devices, cost, memory):
    objects = resource_slice("n1", devices), device_class("any"), claim("c", wanted(of="any"))
    core = Claiming(node("n1", gpus=0), *objects, pod("p", **sharing("c")))
    assert core.used() == pytest.approx(cost, abs=1e-5)
    assert core.used(resource="muster.dev/gpu-memory") == memory


def test_counted_and_claimed_gpus_share_one_limit():
    core = Claiming(*nodes(1, 2), *device_nodes(1, 4, first=2), queue("a", limit=3))
    core.add_in_turn(work("counted", "a", {}, gpus=2), work("claimed", "a"), work("more", "a"))
    assert (list(core.bound), core.cause("more").reason) == (
        ["counted", "claimed"],
        Reason.WAITING_FOR_QUOTA,
    )
    core.delete("Pod", "counted")
    assert "more" in core.bound


@pytest.mark.parametrize(
    "dodge",
    [
        claim("c", wanted(3, of="any")),
        claim("c", wanted(None)),
        claim("c", wanted(4), wanted(1, of=MIG)),
        claim("c", wanted(4), wanted(1, of="any")),
        allocated(claim("c"), "n1", "gpu-0", "gpu-1", "gpu-2"),
    ],
    ids=["odd class", "All", "firstAvailable", "cheap alternative", "allocated earlier"],
)
@pytest.mark.parametrize("users", [1, 2])
def test_no_claim_gets_round_a_limit(dodge, users):
    core = Claiming(*device_nodes(1, 4), queue("a", limit=2), device_class("any"), dodge)
    core.add(*(work(f"p{n}", "a", sharing("c")) for n in range(users)))
    assert (core.bound, core.claim_writes) == ({}, [])
    assert core.cause("p0").reason is Reason.WAITING_FOR_QUOTA
    core.patch("Queue", "a", {"spec": {"limit": {"nvidia.com/gpu": "4"}}})
    assert (len(core.bound), core.used("a")) == (users, len(core.devices["c"]))


@pytest.mark.parametrize("users", [1, 2])
def test_a_claim_goes_where_its_queue_can_afford_it(users):
    core = Claiming(*device_nodes(1, 4), *device_nodes(1, 2, first=2), queue("a", limit=3))
    prefers = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}
    terms = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 9, "preference": prefers}]
    }
    pods = (
        work(f"p{n}", "a", sharing("c"), affinity={"nodeAffinity": terms}) for n in range(users)
    )
    core.add(claim("c", wanted(None)), *pods)
    assert list(core.bound.values()) == ["n2"] * users


def test_a_shared_claim_costs_once_whichever_of_its_pods_are_left():
    core = Claiming(*device_nodes(1, 4), queue("a", limit=2), claim("c", wanted(2)))
    core.add(*gang("g", [0] * 3, settings={"queue": "a"}, **sharing("c")))
    core.add(work("last", "a", sharing("c")))
    for name in ("g-0", "g-1", "g-2", "last"):
        assert (name in core.bound, core.used("a")) == (True, 2)
        core.delete("Pod", name)
        core.restart()
    assert (core.used("a"), core.devices) == (0, {})


@pytest.mark.parametrize(
    ("team", "preemptible", "joins"),
    [("a", "true", True), ("a", "false", False), ("small", "true", False), ("b", "true", True)],
)
def test_a_pod_joins_a_claim_only_if_it_could_have_all_of_it(team, preemptible, joins):
    limits = {"a": 4, "b": 4, "small": 2}
    queues = [queue(name, parent="all", guarantee=1, limit=n) for name, n in limits.items()]
    core = Claiming(*device_nodes(1, 4), queue("all", limit=4), *queues, claim("c", wanted(4)))
    core.add(work("first", "a", sharing("c")))
    core.add(work("p", team, sharing("c"), {"preemptible": preemptible}))
    assert (("p" in core.bound), core.used("all")) == (joins, 4)
    assert joins or core.cause("p").reason is Reason.WAITING_FOR_QUOTA


@pytest.mark.parametrize("members", [["cd"], ["c", "d"], ["ce"]], ids=["pod", "gang", "with own"])
def test_the_claims_that_a_gang_joins_are_added_up(members):
    def naming(names):
        return {"resourceClaims": [{"name": each, "resourceClaimName": each} for each in names]}

    claims = (claim(name, wanted(2)) for name in "cde")
    core = Claiming(*device_nodes(1, 6), queue("a", limit=3), queue("b"), *claims)
    core.add(work("first", "b", naming("cd")))
    manifests = gang("g", [0] * len(members), settings={"queue": "a"})
    for each, names in zip(manifests[-len(members) :], members, strict=True):
        each["spec"] |= naming(names)
    core.add(*manifests)
    assert (list(core.bound), core.cause("g-0").reason) == (["first"], Reason.WAITING_FOR_QUOTA)
    core.patch("Queue", "a", {"spec": {"limit": {"nvidia.com/gpu": "4"}}})
    assert len(core.bound) == 1 + len(members)


def test_a_limit_by_model_sends_claims_to_other_models():
    limit = queue("a", limit={"nvidia.com/gpu@H100": 1})
    core = Claiming(*device_nodes(1, 4), *device_nodes(1, 1, A100, first=2), limit)
    core.add_in_turn(*(work(f"p{n}", "a") for n in range(3)))
    assert sorted(core.bound.values()) == ["n1", "n2"]
    assert core.cause("p2").reason is Reason.WAITING_FOR_QUOTA


def test_each_device_of_a_mixed_node_counts_toward_its_own_model():
    mixed = resource_slice("n1", cards(2) + cards(2, A100, first=2))
    limit = queue("a", limit={"nvidia.com/gpu@A100-SXM4": 1})
    old = claim_template("old", wanted(1, having("productName", A100)))
    core = Claiming(node("n1", gpus=0), mixed, limit, old)
    core.add_in_turn(*(work(f"p{n}", "a", from_template("old")) for n in range(2)), work("q", "a"))
    assert list(core.bound) == ["p0", "q"]
    assert core.used("a", "nvidia.com/gpu@A100-SXM4") == 1


def test_an_admin_says_what_other_devices_count_as():
    rules = [
        {"driver": "fpga.example.com", "resource": "example.com/fpga"},
        {"driver": "gpu.nvidia.com", "attributes": {"productName": H100}, "resource": ""},
    ]
    core = Claiming(
        *device_nodes(1, 2),
        resource_slice("n1", [{"name": "a"}, {"name": "b"}], "fpga.example.com"),
        device_class("fpga", "device.driver == 'fpga.example.com'"),
        claim_template("fpga", wanted(of="fpga")),
        queue("a", limit={"example.com/fpga": 1}),
        config={"plugins": {"devices": {"arguments": {"quota": rules}}}},
    )
    core.add_in_turn(*(work(f"p{n}", "a", from_template("fpga", "one")) for n in range(2)))
    assert (list(core.bound), core.used("a", "example.com/fpga"), core.used("a")) == (["p0"], 1, 0)
    with pytest.raises(InputError, match="not an extended resource"):
        Claiming(
            config={
                "plugins": {"devices": {"arguments": {"quota": [rules[0] | {"resource": "cpu"}]}}}
            }
        )


@pytest.mark.parametrize("has_nodes", [True, False], ids=["nodes", "scaled to zero"])
def test_a_suspended_job_is_priced_by_its_templates(has_nodes):
    core = Claiming(*device_nodes(has_nodes, 8), queue("a", limit=6), claim("c", wanted(2)))
    core.add_in_turn(
        queued_job("own", "a", pod("", **TWO), 2),
        queued_job("shared", "a", pod("", **sharing("c")), 5),
        queued_job("more", "a", pod("", **ONE)),
    )
    assert resumed(core) == ["own", "shared"]


def test_a_waiting_job_is_priced_again_when_its_template_is_replaced():
    core = Claiming(*device_nodes(1, 8), queue("a", limit=2), queued_job("j", "a", pod("", **FOUR)))
    assert not resumed(core)
    core.delete("ResourceClaimTemplate", "four", run=False)
    core.add(claim_template("four", wanted(2)))
    assert resumed(core) == ["j"]


def test_a_later_stage_holds_devices_by_its_template():
    roles = [
        operators.role("first", 1, pod("", **ONE)),
        operators.role("second", 1, pod("", **TWO), after={"first": "Ready"}),
    ]
    job_set = operators.job_set("s", *roles, metadata={"uid": "s"})
    core = Claiming(*device_nodes(1, 2), job_set, gangs_from_owners=True)
    core.add(*owned.jobs_of(job_set, "first"))
    assert not core.bound
    core.add(*device_nodes(1, 1, first=2))
    core.add(pod("rival", **ONE))
    assert (list(core.bound.values()), len(core.devices)) == (["n2"], 1)
    core.add(*owned.jobs_of(job_set, "second"))
    assert list(core.bound.values()) == ["n2", "n1"]


def test_a_guarantee_is_reclaimed_and_written_only_once_the_victims_claims_are_cleared():
    core = Claiming(*device_nodes(2, 2), queue("a", guarantee=2), queue("b", guarantee=2))
    core.add(*(work(f"b{n}", "b") for n in range(4)))
    core.clears_claims = False
    core.add(*gang("g", [0, 0], settings={"queue": "a"}, **ONE))
    assert (len(core.released), len(core.bound)) == (2, 2)
    assert core.cause("g-0").reason is Reason.WAITING_FOR_DEVICES
    core.add(work("b4", "b"))
    core.clears_claims = True
    core.run()
    assert (len(core.released), core.used("a"), core.used("b")) == (2, 2, 2)


def test_a_cheap_alternative_gives_no_right_to_reclaim_for_a_dear_one():
    greedy = claim("c", wanted(4), wanted(1, having("productName", A100)))
    core = Claiming(*device_nodes(1, 4), queue("a", guarantee=1), queue("b"), greedy)
    core.add(*device_nodes(1, 1, A100, first=2, taints=[{"key": "k", "effect": "NoSchedule"}]))
    core.add(work("b", "b", FOUR))
    core.add(work("a", "a", sharing("c")))
    assert not core.released


@pytest.mark.parametrize("how", ["preempt", "reclaim"])
def test_only_pods_whose_devices_suit_are_evicted(how):
    mixed = resource_slice("n1", cards(2) + cards(3, A100, first=2))
    products = {"new": H100, "old": A100}
    templates = [
        claim_template(k, wanted(1, having("productName", v))) for k, v in products.items()
    ]
    core = Claiming(node("n1", gpus=0), mixed, *templates, queue("a", guarantee=1), queue("b"))
    for name in ("new", "old"):
        core.add(*(work(f"{name}{n}", "b", from_template(name)) for n in range(2)))
        core.wait(60)
    core.add(work("p", "b" if how == "preempt" else "a", from_template("new"), priority=9))
    assert [name[:3] for name in core.released] == ["new"]
    assert "p" in core.bound


@pytest.mark.parametrize("protected", [False, True])
def test_a_shared_claim_is_freed_by_evicting_all_of_its_pods_or_none(protected):
    core = Claiming(*device_nodes(1, 1), queue("a", guarantee=1), queue("b"), claim("c"))
    last = {"priority": 2_000_000_000} if protected else {}
    core.add_in_turn(work("b0", "b", sharing("c")), work("b1", "b", sharing("c"), **last))
    core.add(work("a", "a"))
    assert sorted(core.released) == ([] if protected else ["b0", "b1"])
    assert ("a" in core.bound) != protected


def test_a_device_that_all_nodes_reach_is_preempted_for_on_another_node():
    fabric = resource_slice("fabric", [{"name": "channel"}], "net.example.com", allNodes=True)
    objects = fabric, device_class("any"), claim_template("t", wanted(of="any"))
    core = Claiming(*nodes(2, 0), *objects)
    for name, where, priority in (("low", "n1", 0), ("high", "n2", 9)):
        selector = {"kubernetes.io/hostname": where}
        core.add(pod(name, priority=priority, nodeSelector=selector, **from_template("t")))
    assert core.bound == {"high": "n2"}


def test_a_reservation_keeps_devices_from_all_but_pods_that_end_in_time():
    core = Claiming(*device_nodes(2, 4), queue("a"))
    core.add(*(work(f"r{n}", "a", TWO, {"max-runtime": "1h"}) for n in range(4)))
    core.add(work("big", "a", FOUR))
    (reserved,) = {hold.node for hold in core.state.views.holds()}
    first, second = (name for name, where in core.bound.items() if where == reserved)
    core.delete("Pod", first)
    core.add(work("long", "a"), work("short", "a", ONE, {"max-runtime": "5m"}))
    assert ("long" in core.bound, core.bound["short"]) == (False, reserved)
    assert "big-four" not in core.devices
    core.delete("Pod", second, "short")
    assert core.bound["big"] == reserved


def test_a_claim_that_may_cost_less_does_not_take_reserved_devices():
    either = claim("c", wanted(2), wanted(1, of=MIG))
    parts = resource_slice("n2", [mig("a")]), node("n2", gpus=0)
    core = Claiming(*device_nodes(1, 4), *parts, either, claim_template("three", wanted(3)))
    core.add_in_turn(pod("running", **TWO), pod("big", **from_template("three")))
    core.add(pod("p", **sharing("c")))
    assert core.devices["c"] == ["n2/a"]


def test_a_pod_joins_a_claim_whose_devices_a_reservation_waits_for():
    core = Claiming(*device_nodes(1, 2), claim("c"))
    core.add_in_turn(pod("first", **sharing("c")), pod("big", **TWO), pod("p", **sharing("c")))
    assert list(core.bound) == ["first", "p"]


def test_a_pod_is_moved_to_bring_free_devices_together():
    class Moving(Claiming, Replacing):
        pass

    core = Moving(*device_nodes(1, 4), config=consolidating())
    core.add(replica("a-0", 0, None, **TWO), pod("filler", **TWO))
    core.add(*device_nodes(1, 4, first=2), pod("fixed", **TWO))
    core.delete("Pod", "filler")
    core.wait(3600)
    core.add(pod("big", **FOUR))
    assert (core.released, core.bound["big"]) == (["a-0"], "n1")
    core.add(pod("rival", **ONE))
    (replacement,) = core.replace()
    assert (core.bound[replacement], "rival" in core.bound) == ("n2", False)


def test_claimed_gpus_are_packed_and_pods_without_them_keep_away():
    core = Claiming(*device_nodes(3, 4), node("plain", gpus=0))
    core.add_in_turn(*(pod(f"p{n}", **ONE) for n in range(4)), pod("cpu", requests={"cpu": 1}))
    assert list(core.bound.values()) == ["n1"] * 4 + ["plain"]


def test_a_whole_card_is_reserved_from_claims_for_its_parts():
    def drawing(device, amount):
        return device | {"consumesCounters": [{"counterSet": "g", "counters": memory(amount)}]}

    def memory(amount):
        return {"memory": {"value": amount}}

    halves = (drawing(mig(name, memory="40Gi"), "40Gi") for name in "ab")
    listed = resource_slice("n1", [drawing(card("whole"), "80Gi"), *halves])
    listed["spec"]["sharedCounters"] = [{"name": "g", "counters": memory("80Gi")}]
    core = Claiming(node("n1", gpus=0), listed, claim_template("half", wanted(of=MIG)))
    core.add(*(pod(name, **from_template("half")) for name in ("first", "second")))
    core.add_in_turn(pod("big", **ONE), pod("late", **from_template("half")))
    core.delete("Pod", "first")
    core.delete("Pod", "second")
    assert list(core.bound) == ["big"]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_pod_on_a_withdrawn_card_is_charged_and_leaves_the_others_free(restarts):
    core = Claiming(*device_nodes(1, 2), pod("first", **ONE))
    assert core.devices == {"first-one": ["n1/gpu-0"]}
    core.patch("ResourceSlice", f"n1-{NVIDIA}", {"spec": {"devices": cards(1, first=1)}})
    if restarts:
        core.restart()
    core.add_in_turn(pod("second", **ONE), pod("third", **ONE))
    assert (list(core.bound), core.used()) == (["first", "second"], 2)


def test_devices_that_no_slice_lists_do_not_get_round_a_limit():
    earlier = allocated(claim("c", wanted(2)), "n1", "gpu-0", "gpu-1")
    core = Claiming(node("n1", gpus=0), queue("a", limit=1), earlier, work("p", "a", sharing("c")))
    assert core.cause("p").reason is Reason.WAITING_FOR_QUOTA
