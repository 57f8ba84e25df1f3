"""Where claims that need no choice let a pod run, and when they make it wait."""

import pytest

from muster.model.causes import Reason
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, owned_by, pod
from tests.support.storage import (
    ZONE,
    attachment,
    bound_claim,
    bound_to,
    claim,
    csi_node,
    scratch,
    storage_class,
    using,
    volume,
    with_own_claims,
)

REGION = "topology.kubernetes.io/region"
OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"


def labelled(labels):
    return {"metadata": {"labels": labels}}


@pytest.mark.parametrize(
    ("placed", "node_labels", "fits"),
    [
        ({}, {ZONE: "a"}, True),
        ({"on": "n1"}, {}, True),
        ({"on": "n2"}, {}, False),
        ({"zone": "a"}, {ZONE: "a"}, True),
        ({"zone": "a"}, {ZONE: "b"}, False),
        ({"zone": "a"}, {}, False),
        (labelled({ZONE: "a"}), {ZONE: "a"}, True),
        (labelled({ZONE: "a"}), {ZONE: "b"}, False),
        (labelled({ZONE: "a__b"}), {ZONE: "b"}, True),
        (labelled({ZONE: "a"}), {}, True),
        (labelled({ZONE: "a"}), {REGION: "r"}, False),
        (labelled({ZONE: "a", REGION: "r"}), {ZONE: "a", REGION: "s"}, False),
        (labelled({OLD_ZONE: "a"}), {ZONE: "a"}, True),
        (labelled({OLD_ZONE: "a"}), {ZONE: "a", OLD_ZONE: "b"}, False),
    ],
)
def test_a_bound_volume_limits_the_nodes(placed, node_labels, fits):
    core = Core(node("n1", labels=node_labels), *bound_claim("c", **placed))
    core.add(pod("p", volumes=using("c")))
    assert core.bound == ({"p": "n1"} if fits else {})
    assert fits or core.cause("p").reason is Reason.UNSCHEDULABLE


def test_a_new_label_brings_a_node_within_reach():
    core = Core(node("n1"), *bound_claim("c", zone="a"), pod("p", volumes=using("c")))
    assert "didn't match PersistentVolume's node affinity" in core.cause("p").message
    core.patch("Node", "n1", labelled({ZONE: "a"}))
    assert core.bound == {"p": "n1"}


@pytest.mark.parametrize(
    ("objects", "saying"),
    [
        ([], "does not exist"),
        ([claim("c", metadata={"deletionTimestamp": "2030-01-01T00:00:00Z"})], "being deleted"),
        ([claim("c") | {"status": {"phase": "Lost"}}], "lost its volume"),
        (bound_claim("c")[1:], "volume c, which does not exist"),
        ([claim("c")], "storage class disks does not exist"),
        ([claim("c", storageClassName="")], "not been bound"),
        ([claim("c"), storage_class(mode="Immediate")], "not been bound"),
        ([claim("c", volumeName="v"), volume("v"), storage_class()], "not been bound"),
        ([claim("c"), storage_class(provisioner=None)], "no free volume"),
    ],
)
def test_a_claim_that_no_node_can_help_is_not_unschedulable(objects, saying):
    core = Core(node("n1"), *objects, pod("p", volumes=using("c")))
    assert core.cause("p").reason is Reason.WAITING_FOR_VOLUMES
    assert saying in core.cause("p").message
    assert not core.bound


def test_a_gang_waits_for_the_claim_of_one_member_and_holds_nothing():
    core = Core(node("n1", gpus=2), storage_class(mode="Immediate"), *bound_claim("g-0"))
    core.add(claim("g-1"), *with_own_claims(gang("g", [1, 1])))
    assert core.cause("g-0").reason is Reason.WAITING_FOR_VOLUMES
    assert (core.bound, core.state.views.holds()) == ({}, [])
    core.add(volume("v"))
    core.patch("PersistentVolumeClaim", "g-1", bound_to("v"))
    assert core.bound == {"g-0": "n1", "g-1": "n1"}


def test_an_ephemeral_claim_must_be_the_pods_own():
    core = Core(node("n1"), pod("p", metadata={"uid": "new"}, volumes=scratch()))
    assert "has not been created yet" in core.cause("p").message
    core.add(*bound_claim("p-scratch"))
    core.patch("PersistentVolumeClaim", "p-scratch", {"metadata": owned_by("Pod", "p", "old")})
    assert "was not created for that pod" in core.cause("p").message
    core.patch("PersistentVolumeClaim", "p-scratch", {"metadata": owned_by("Pod", "p", "new")})
    assert core.bound == {"p": "n1"}


def test_read_write_once_pod_admits_the_next_pod_when_the_last_has_ended():
    core = Core(*nodes(2, 8), *bound_claim("c", access="ReadWriteOncePod"))
    core.add_in_turn(pod("first", volumes=using("c")), pod("second", volumes=using("c")))
    core.terminate("first")
    assert core.cause("second").reason is Reason.WAITING_FOR_VOLUMES
    assert list(core.bound) == ["first"]
    core.set_phase("Succeeded", "first")
    assert "second" in core.bound


@pytest.mark.parametrize(("quorum", "bound"), [(2, []), (1, ["g-0"])])
def test_members_cannot_share_a_read_write_once_pod_claim(quorum, bound):
    core = Core(*nodes(2, 8), *bound_claim("c", access="ReadWriteOncePod"))
    core.add(*gang("g", [1, 1], quorum=quorum, volumes=using("c")))
    assert list(core.bound) == bound
    assert "ReadWriteOncePod" in core.cause("g-1").message


def resident(*claims):
    return pod("resident", nodeName="n1", scheduler="other", volumes=using(*claims))


@pytest.mark.parametrize(
    ("present", "wanted", "fits"),
    [
        ([], "ab", True),
        ([], "abc", False),
        ([resident("a")], "b", True),
        ([resident("a", "b")], "c", False),
        ([resident("a", "b")], "b", True),
        ([resident("a", "b", "c")], "c", True),
        ([resident("a", "b")], "x", True),
        ([resident("a", "x")], "b", True),
        ([resident("a", "u")], "b", False),
        ([resident("a", "b")], "u", False),
        ([resident("a", "missing")], "b", True),
        ([resident("a"), attachment("a", "n1")], "b", True),
        ([resident("a"), attachment("b", "n1")], "c", False),
        ([resident("a"), attachment("b", "n1")], "b", True),
        ([resident("a"), attachment("b", "n2")], "c", True),
    ],
)
def test_a_node_takes_two_distinct_volumes_of_a_driver(present, wanted, fits):
    """a, b and c are bound, u is unbound, and x is another driver's."""
    core = Core(node("n1"), csi_node("n1", 2), storage_class(), claim("u"), *present)
    core.add(*bound_claim("a"), *bound_claim("b"), *bound_claim("c"))
    core.add(*bound_claim("x", csi={"driver": "other.example.com", "volumeHandle": "x"}))
    core.add(pod("p", volumes=using(*wanted)))
    assert ("p" in core.bound) == fits
    assert fits or "exceed max volume count" in core.cause("p").message


def test_an_in_tree_disk_counts_for_the_driver_that_took_it_over():
    limit = csi_node("n1", 0)
    limit["spec"]["drivers"][0]["name"] = "ebs.csi.aws.com"
    disk = bound_claim("c", csi=None, awsElasticBlockStore={"volumeID": "vol-1"})
    core = Core(node("n1"), limit, *disk, pod("p", volumes=using("c")))
    assert "exceed max volume count" in core.cause("p").message


@pytest.mark.parametrize(
    "make_room",
    [
        lambda core: core.delete("VolumeAttachment", "old-n1"),
        lambda core: core.delete("CSINode", "n1"),
        lambda core: core.patch("CSINode", "n1", {"spec": csi_node("n1", 2)["spec"]}),
    ],
)
def test_a_free_slot_wakes_the_pod(make_room):
    core = Core(node("n1"), csi_node("n1", 1), attachment("old", "n1"), *bound_claim("c"))
    core.add(pod("p", volumes=using("c")))
    assert not core.bound
    make_room(core)
    assert core.bound == {"p": "n1"}


@pytest.mark.parametrize(("size", "loads"), [(4, [2, 2]), (5, [0, 0])])
def test_limits_count_earlier_members_and_their_shared_volume_once(size, loads):
    core = Core(*nodes(2, 8), csi_node("n1", 3), csi_node("n2", 3), *bound_claim("data"))
    core.add(*(each for index in range(size) for each in bound_claim(f"g-{index}")))
    core.add(*with_own_claims(gang("g", [1] * size, volumes=using("data"))))
    assert [list(core.bound.values()).count(name) for name in ("n1", "n2")] == loads


def test_members_with_volumes_in_different_zones_are_not_confused():
    core = Core(node("n1", labels={ZONE: "a"}), node("n2", labels={ZONE: "b"}))
    core.add(*bound_claim("g-0", zone="b"), *bound_claim("g-1", zone="a"))
    core.add(*with_own_claims(gang("g", [1, 1])))
    assert core.bound == {"g-0": "n2", "g-1": "n1"}


def test_pods_parked_as_alike_are_told_apart_when_one_claim_changes():
    core = Core(node("n1", labels={ZONE: "a"}), *bound_claim("x", zone="b"))
    core.add(*bound_claim("y", zone="b"), *with_own_claims([pod("x"), pod("y")]))
    core.patch("PersistentVolume", "y", {"spec": {"nodeAffinity": None}})
    assert core.bound == {"y": "n1"}
