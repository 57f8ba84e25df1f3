"""Pods and gangs with device claims: what is chosen, when it is written, and what wakes them."""

import pytest

from muster.model.catalog import KindAccess
from muster.model.causes import Reason
from muster.state import effects, events
from muster_plugins.devices.entries import FINALIZER
from tests.support.claims import (
    A100,
    H100,
    NVIDIA,
    Claiming,
    allocated,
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
from tests.support.manifests import gang, node, nodes, owned_by, pod
from tests.support.resource_api import device_class

ONE, TWO = from_template("one"), from_template("two")


def channels(count, **where):
    devices = [{"name": f"channel-{n}"} for n in range(count)]
    return [
        resource_slice("fabric", devices, "net.example.com", **(where or {"allNodes": True})),
        device_class("channel", "device.driver == 'net.example.com'"),
        claim_template("channel", wanted(of="channel")),
    ]


def test_a_pod_is_bound_after_two_writes_to_its_claim():
    core = Claiming(node("plain", gpus=8), *device_nodes(1, 2), pod("p", **TWO))
    assert core.bound == {"p": "n1"}
    assert core.devices == {"p-two": ["n1/gpu-0", "n1/gpu-1"]}
    assert core.objects["ResourceClaim", "p-two"]["metadata"]["finalizers"] == [FINALIZER]
    assert core.claim_writes == ["p-two"] * 2


def test_no_claim_is_written_while_a_gang_waits():
    core = Claiming(*device_nodes(2, 2), *gang("g", [0] * 3, **TWO))
    assert (core.bound, core.claim_writes) == ({}, [])
    assert "2 node(s) had too few free devices for claim two" in core.cause("g-0").message
    core.add(*device_nodes(1, 2, first=3))
    assert sorted(core.bound.values()) == ["n1", "n2", "n3"]


def test_no_member_is_bound_until_every_claim_is_written():
    core = Claiming(*device_nodes(1, 4))
    core.answers = False
    core.add(*gang("g", [0] * 3, **ONE))
    for step in list(core.unanswered):
        assert not core.emitted(effects.BindPod)
        core.answer(step)
    assert len(core.emitted(effects.BindPod)) == len(core.devices) == 3


@pytest.mark.parametrize(
    ("objects", "claims", "reason", "words"),
    [
        ([], sharing("c"), Reason.WAITING_FOR_DEVICES, "ResourceClaim 'c', which does not exist"),
        ([], from_template("t"), Reason.WAITING_FOR_DEVICES, "Template 't', which does not exist"),
        ([claim("c", wanted(of="x"))], sharing("c"), Reason.WAITING_FOR_DEVICES, "'x' does not"),
        ([claim("c", wanted(1, "1 +"))], sharing("c"), Reason.INVALID, "cannot be used"),
        ([claim("c", wanted(1, having("no", "x")))], sharing("c"), Reason.INVALID, "fails on"),
        ([claim("c", wanted(novel=1))], sharing("c"), Reason.UNSUPPORTED, "novel"),
        (
            [claim("c", deletionTimestamp="2023-01-01T00:00:00Z")],
            sharing("c"),
            Reason.WAITING_FOR_DEVICES,
            "is being deleted",
        ),
    ],
)
def test_a_claim_that_cannot_be_used_stops_only_its_pod(objects, claims, reason, words):
    core = Claiming(*device_nodes(1, 2), *objects, pod("p", **claims), pod("other", **ONE))
    assert list(core.bound) == ["other"]
    assert core.cause("p").reason is reason
    assert words in core.cause("p").message.replace('"', "'")


def test_the_status_of_a_pod_must_name_a_claim_that_it_owns_or_none():
    core = Claiming(*device_nodes(1, 2), claim("theirs", **owned_by("Pod", "other")))
    core.creates_claims = core.clears_claims = False
    core.add(claim("theirs2", **owned_by("Pod", "other")), pod("p", **ONE))
    assert "has not been created from its template yet" in core.cause("p").message
    for entry, bound in (({"resourceClaimName": "theirs2"}, {}), ({}, {"p": "n1"})):
        core.patch("Pod", "p", {"status": {"resourceClaimStatuses": [{"name": "one", **entry}]}})
        assert (core.bound, core.devices) == (bound, {})
        assert bound or "was not created for that pod" in core.cause("p").message


def test_members_that_share_a_claim_get_it_once_and_go_where_it_is():
    core = Claiming(*device_nodes(3, 2), claim("c", wanted(2)), *gang("g", [0] * 3, **sharing("c")))
    core.add(pod("later", **sharing("c")))
    assert len(core.bound) == 4
    assert len(set(core.bound.values())) == 1
    assert (len(core.reserved("c")), len(core.claim_writes), core.used()) == (4, 3, 2)


def test_pods_that_come_together_take_turns_at_a_shared_claim():
    core = Claiming(*device_nodes(2, 1), claim("c"))
    core.answers = False
    core.add(*(pod(f"p{n}", **sharing("c")) for n in range(4)))
    while core.unanswered:
        core.answer(core.unanswered.pop())
    assert (len(core.bound), len(core.reserved("c")), core.used()) == (4, 4, 1)
    assert not core.emitted(effects.AbandonPlan)


def test_a_claim_is_reserved_for_at_most_256_pods():
    full = allocated(claim("c"), "n1", "gpu-0")
    others = [{"resource": "things", "name": f"t{n}", "uid": f"t{n}"} for n in range(255)]
    core = Claiming(*device_nodes(1, 1))
    core.clears_claims = False
    full["status"]["reservedFor"] = others
    core.add(full, *gang("g", [0, 0], **sharing("c")))
    assert not core.bound
    assert "in use by 256 pods" in core.cause("g-0").message
    core.patch("ResourceClaim", "c", {"status": {"reservedFor": others[1:]}})
    assert len(core.bound) == 2


def test_what_others_have_allocated_is_taken_and_pins_its_pods():
    theirs = allocated(claim("theirs", wanted(2)), "n2", "gpu-0", "gpu-1")
    core = Claiming(*device_nodes(2, 2), theirs, pod("a", **TWO), pod("b", **TWO))
    assert core.bound == {"a": "n1"}
    core.add(pod("user", **sharing("theirs")))
    assert core.bound["user"] == "n2"
    core.delete("Pod", "user")
    assert "b" not in core.bound  # With no finalizer, the controller leaves the allocation.
    core.patch("ResourceClaim", "theirs", {"status": {"allocation": None}})
    assert core.bound["b"] == "n2"


def test_devices_that_several_nodes_reach_are_given_once():
    rack = {"matchExpressions": [{"key": "rack", "operator": "In", "values": ["a"]}]}
    core = Claiming(
        *device_nodes(3, 1, labels={"rack": "a"}),
        *device_nodes(1, 1, first=4),
        *channels(2, nodeSelector={"nodeSelectorTerms": [rack]}),
        *gang("g", [0] * 3, quorum=2, **from_template("one", "channel")),
    )
    assert len(core.bound) == 2
    assert "n4" not in core.bound.values()
    core.delete("Pod", next(iter(core.bound)))
    assert len(core.bound) == 2
    assert not core.missed_wake_ups()


def test_a_gang_spreads_over_the_nodes_that_reach_its_shared_device():
    claims = {"resourceClaims": [*ONE["resourceClaims"], *sharing("c")["resourceClaims"]]}
    shared = claim("c", wanted(of="channel"))
    core = Claiming(*device_nodes(3, 1), *channels(1), shared, *gang("g", [0] * 3, **claims))
    assert sorted(core.bound.values()) == ["n1", "n2", "n3"]
    assert core.devices["c"] == ["fabric/channel-0"]


@pytest.mark.parametrize(
    "settings",
    [{"required-topology": "rack"}, {"subgroup-size": "2", "subgroup-topology": "rack"}],
    ids=["topology", "sub-groups"],
)
def test_domains_are_chosen_by_the_devices_that_suit(settings):
    core = Claiming(
        *device_nodes(2, 2, A100, labels={"rack": "a"}),
        *device_nodes(1, 1, first=3, labels={"rack": "b"}),
        *device_nodes(2, 2, first=4, labels={"rack": "c"}),
        claim_template("new", wanted(1, having("productName", H100))),
    )
    members = gang("g", [0] * 4, settings=settings, **from_template("new"))
    for rank, member in enumerate(members):
        member["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"] = str(3 - rank)
    core.add(*members)
    assert sorted(core.bound.values()) == ["n4", "n4", "n5", "n5"]


def test_a_plain_request_never_takes_a_device_and_is_told_of_the_class():
    extended = device_class("any", extendedResourceName="nvidia.com/gpu")
    core = Claiming(*device_nodes(1, 2), extended, claim("c", wanted(of="any")))
    core.add(pod("plain", 1), pod("claiming", **sharing("c")))
    assert list(core.bound) == ["claiming"]
    assert "DeviceClass any are given only to ResourceClaims" in core.cause("plain").message


CHANGES = {
    "slice": lambda core: core.add(resource_slice("n3", cards(1))),
    "pod ends": lambda core: core.set_phase("Succeeded", "running"),
    "unrelated claim": lambda core: core.add(claim("c")),
    "unrelated class": lambda core: core.add(device_class("other")),
    "unrelated template": lambda core: core.add(claim_template("t")),
    "slice published again": lambda core: core.patch(
        "ResourceSlice", f"n1-{NVIDIA}", {"spec": {"pool": {"generation": 2}}}
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_wakes_only_the_pods_that_it_could_help(change):
    core = Claiming(*device_nodes(1, 1), node("n2", gpus=0), node("n3", gpus=0))
    core.add(pod("running", **ONE))
    core.add(*(pod(f"p{n}", **ONE) for n in range(20)))
    core.tried.clear()
    CHANGES[change](core)
    helps = change in ("slice", "pod ends")
    assert len(core.bound) == 1 + helps
    assert len(core.tried) <= 3 * helps  # One pod tries for all that are alike.
    assert not core.missed_wake_ups()


def test_a_new_class_wakes_the_pods_that_name_it():
    core = Claiming(*device_nodes(1, 1), claim("c", wanted(of="late")), pod("p", **sharing("c")))
    core.add(device_class("late"))
    assert core.bound == {"p": "n1"}


def test_only_pods_with_claims_wait_while_a_kind_is_forbidden():
    core, kind = (
        Claiming(*nodes(1, 1), *device_nodes(1, 1, first=2)),
        "resourceslices.resource.k8s.io",
    )
    core.state.apply(events.EntryUpdated(KindAccess(kind, served=True, forbidden=True)), core.now)
    core.add(pod("plain", 1), pod("p", **ONE))
    assert list(core.bound) == ["plain"]
    assert f"RBAC does not let Muster list and watch {kind}" in core.cause("p").message
    core.state.apply(events.EntryUpdated(KindAccess(kind, served=True)), core.now)
    core.run()
    assert core.bound["p"] == "n2"


def test_a_config_with_tiers_of_its_own_still_allocates():
    config = {"actions": "allocate", "tiers": [{"plugins": [{"name": "priority"}]}]}
    core = Claiming(*nodes(1, 1), *device_nodes(1, 1, first=2), pod("p", **ONE), config=config)
    assert core.devices == {"p-one": ["n2/gpu-0"]}


@pytest.mark.parametrize("choosy", [0, 1])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    "easy",
    [
        [wanted(1)],
        [wanted(2)],
        [wanted(1, having("productName", H100)), wanted(1, having("productName", A100))],
    ],
)
def test_a_member_leaves_the_only_h100_to_the_one_that_needs_it(easy, full, choosy):
    mixed = resource_slice("n1", [*cards(1), *cards(2, A100, first=1)])
    h100 = claim_template("h100", wanted(1, having("productName", H100)))
    core = Claiming(node("n1", gpus=0), mixed, h100, claim_template("easy", *easy))
    if full:
        core.add(claim("all", wanted(3)), pod("low", **sharing("all")))
    members = gang("g", [0, 0], priority=9, **from_template("easy"))
    members[choosy]["spec"] |= from_template("h100")
    core.add(*members)
    assert core.bound == {"g-0": "n1", "g-1": "n1"}
    assert core.devices[f"g-{choosy}-h100"] == ["n1/gpu-0"]
