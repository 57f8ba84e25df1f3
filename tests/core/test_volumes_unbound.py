"""Claims that wait for their first consumer: what is chosen, and what happens until the bind."""

import json

import pytest

from muster.cycle.placement.problem import PlacementProblem
from muster.model.causes import Reason
from muster.model.steps import ReserveVolume, SelectNode
from muster.state.effects import AbandonPlan, RunStep
from tests.support.command import muster
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod
from tests.support.storage import (
    HOST,
    SELECTED_NODE,
    ZONE,
    bound_to,
    capacity,
    claim,
    csi_driver,
    csi_node,
    scratch,
    storage_class,
    using,
    volume,
    with_own_claims,
)

CLAIM, VOLUME = "PersistentVolumeClaim", "PersistentVolume"
BY_HAND = storage_class(provisioner=None)


def chosen(core):
    """For each claim, the volume or the node that the latest step names."""
    steps = [effect.step for effect in core.emitted(RunStep)]
    return {
        step.claim.removeprefix("default/"): step.node
        if isinstance(step, SelectNode)
        else step.volume
        for step in steps
    }


def held(core):
    return {hold.pod.name: hold.node for hold in core.state.views.holds()}


def selecting(node_name):
    return {"annotations": {SELECTED_NODE: node_name}}


def provision(core, name, **options):
    core.add(volume(f"for-{name}", claimRef={"namespace": "default", "name": name}, **options))
    core.patch(CLAIM, name, bound_to(f"for-{name}"))


def own_claims(size, gib=1):
    return [claim(f"g-{index}", gib) for index in range(size)]


@pytest.mark.parametrize(
    "unsuitable",
    [
        volume("bad", 1),
        volume("bad", 2, storageClassName="other"),
        volume("bad", 2, access="ReadOnlyMany"),
        volume("bad", 2, volumeMode="Block"),
        volume("bad", 2, volumeAttributesClassName="gold"),
        volume("bad", 2, on="n2"),
        volume("bad", 2, metadata={"labels": {"worn": "yes"}}),
        volume("bad", 2, metadata={"deletionTimestamp": "2030-01-01T00:00:00Z"}),
        volume("bad", 2, claimRef={"namespace": "default", "name": "other"}),
        volume("bad", 2, claimRef={"namespace": "default", "name": "c", "uid": "a-namesake"}),
        volume("bad", 2) | {"status": {"phase": "Failed"}},
    ],
)
def test_the_smallest_volume_that_suits_is_reserved(unsuitable):
    selector = {"matchExpressions": [{"key": "worn", "operator": "DoesNotExist"}]}
    core = Core(node("n1"), storage_class(), unsuitable, volume("big", 9), volume("snug", 3))
    core.add(claim("c", 2, selector=selector), pod("p", volumes=using("c")))
    assert chosen(core) == {"c": "snug"}


def test_the_claims_of_one_pod_get_different_volumes_on_one_node():
    disks = [volume("lone", 5, on="n1"), volume("small", 2, on="n2"), volume("big", 5, on="n2")]
    core = Core(*nodes(2, 8), BY_HAND, *disks, claim("a", 5), claim("b", 1))
    core.add(pod("p", volumes=using("a", "b")))
    assert (chosen(core), held(core)) == ({"a": "big", "b": "small"}, {"p": "n2"})


def test_members_never_get_the_same_volume():
    disks = [volume(f"on-n{number}", on=f"n{number}") for number in (1, 2, 3)]
    core = Core(*nodes(3, 8), BY_HAND, *disks, *own_claims(3))
    core.add(*with_own_claims(gang("g", [1, 1, 1])))
    assert sorted(held(core).values()) == ["n1", "n2", "n3"]
    assert chosen(core) == {name: f"on-{place}" for name, place in held(core).items()}


def test_a_gang_with_too_few_volumes_reserves_none_until_there_are_enough():
    core = Core(node("n1"), BY_HAND, volume("v0"), volume("v1"), *own_claims(3))
    core.add(*with_own_claims(gang("g", [1, 1, 1])))
    assert (chosen(core), core.cause("g-0").reason) == ({}, Reason.WAITING_FOR_VOLUMES)
    core.add(volume("v2"))
    assert sorted(chosen(core).values()) == ["v0", "v1", "v2"]


def test_the_search_gives_back_the_volumes_of_a_branch_that_failed():
    # Packing sends g-0 to n1, where it takes the only volume that is big enough for g-1.
    disks = [volume("big", 9), volume("small", 1, on="n2")]
    core = Core(node("n1", gpus=4), node("n2", gpus=8), BY_HAND, *disks)
    core.add(claim("g-0", 1), claim("g-1", 9), *with_own_claims(gang("g", [4, 1])))
    assert chosen(core) == {"g-0": "small", "g-1": "big"}
    assert held(core)["g-0"] == "n2"


def test_a_volume_assumed_for_another_plan_is_free_again_when_that_plan_ends():
    core = Core(node("n1"), BY_HAND, volume("v"), claim("a"), claim("b"))
    core.add_in_turn(*with_own_claims([pod("a"), pod("b")]))
    assert chosen(core) == {"a": "v"}
    core.delete("Pod", "a")
    assert chosen(core)["b"] == "v"


def test_a_volume_reserved_for_the_claim_is_followed_without_a_write():
    reserved = volume("v", 5, on="n2", claimRef={"namespace": "default", "name": "c"})
    core = Core(*nodes(2, 8), storage_class(), reserved, volume("other"), claim("c"))
    core.add(pod("p", volumes=using("c")))
    assert (chosen(core), held(core), core.bound) == ({}, {"p": "n2"}, {})
    core.patch(CLAIM, "c", bound_to("v"))
    assert core.bound == {"p": "n2"}


@pytest.mark.parametrize(
    ("objects", "place"),
    [
        ([storage_class(zones="b")], "n2"),
        ([storage_class(zones="c")], None),
        ([storage_class(), csi_driver()], None),
        ([storage_class(), csi_driver(), capacity("n1", 4), capacity("n2", 5)], "n2"),
        ([storage_class(), csi_driver(), capacity("n1", 9, maximumVolumeSize="4Gi")], None),
        ([storage_class(), csi_driver(), capacity("n1", 9) | {"nodeTopology": None}], None),
        ([storage_class(zones="b"), csi_driver(), capacity("n1", 9) | {"nodeTopology": {}}], "n2"),
        ([storage_class(), csi_driver(), capacity("n1", 9) | {"storageClassName": "x"}], None),
        ([storage_class(zones="b"), csi_driver(), capacity("n1", 9)], None),
        ([storage_class(zones="a"), csi_driver(publishes_capacity=False), capacity("n1", 1)], "n1"),
    ],
)
def test_provisioning_needs_an_allowed_node_with_capacity(objects, place):
    core = Core(node("n1", labels={ZONE: "a"}), node("n2", labels={ZONE: "b"}), *objects)
    core.add(claim("c", 5), pod("p", volumes=using("c")))
    assert chosen(core).get("c") == held(core).get("p") == place
    assert core.cause("p").reason is (Reason.WAITING_FOR_VOLUMES if place else Reason.UNSCHEDULABLE)


@pytest.mark.parametrize("pods", [gang("g", [1, 1, 1]), [pod(f"g-{n}", 1) for n in range(3)]])
def test_capacity_is_used_up_by_earlier_members_and_earlier_plans(pods):
    core = Core(*nodes(2, 8), storage_class(), csi_driver(), capacity("n1", 10), capacity("n2", 9))
    core.add(*own_claims(3, gib=5), *with_own_claims(pods))
    assert sorted(chosen(core).values()) == ["n1", "n1", "n2"]


@pytest.mark.parametrize(
    ("access", "places"),
    [("ReadWriteOnce", ["n2", "n2"]), ("ReadWriteMany", ["n1", "n2"])],
)
def test_members_that_share_a_claim_ask_for_one_volume(access, places):
    core = Core(node("n1", gpus=4), node("n2", gpus=8), storage_class(), claim("c", access=access))
    core.add(*gang("g", [4, 4], volumes=using("c")))
    assert sorted(held(core).values()) == places
    assert [effect.step.node for effect in core.emitted(RunStep)] == places[:1]


def test_members_that_share_a_claim_stay_within_reach_of_its_volume():
    zoned = [node(f"n{n}", gpus=1, labels={ZONE: zone}) for n, zone in enumerate("abb", start=1)]
    core = Core(*zoned, BY_HAND, volume("in-a", zone="a"), volume("in-b", zone="b"), claim("c"))
    core.add(*gang("g", [1, 1], volumes=using("c")))
    assert (chosen(core), sorted(held(core).values())) == ({"c": "in-b"}, ["n2", "n3"])


def test_a_pod_follows_another_plans_choice_once_it_is_written():
    core = Core(*nodes(2, 8), storage_class(), claim("c"))
    core.add(pod("first", volumes=using("c"), nodeSelector={HOST: "n2"}))
    core.add(pod("second", volumes=using("c")))
    assert held(core) == {"first": "n2"}
    core.patch(CLAIM, "c", {"metadata": selecting("n2")})
    provision(core, "c")
    assert core.bound == {"first": "n2", "second": "n2"}
    assert len(core.emitted(RunStep)) == 1


def test_a_selected_node_is_waited_for_and_then_followed():
    core = Core(node("n1"), storage_class(), claim("c", metadata=selecting("n2")))
    core.add(pod("p", volumes=using("c")))
    assert core.cause("p").reason is Reason.WAITING_FOR_VOLUMES
    assert not held(core)
    core.add(node("n2"))
    assert (held(core), chosen(core)) == ({"p": "n2"}, {})


@pytest.fixture
def provisioning():
    """A gang of two with a node each, whose writes are done and seen."""
    core = Core(*nodes(3, 8), storage_class(), *own_claims(2), *with_own_claims(gang("g", [8, 8])))
    for name, place in chosen(core).items():
        core.patch(CLAIM, name, {"metadata": selecting(place)})
    assert held(core) == {"g-0": "n1", "g-1": "n2"}
    return core


def test_no_member_is_bound_until_every_volume_is_ready(provisioning):
    provision(provisioning, "g-0", on="n1")
    provisioning.patch(CLAIM, "g-1", bound_to("late"))
    assert not provisioning.bound
    assert provisioning.cause("g-0").reason is Reason.WAITING_FOR_VOLUMES
    provisioning.add(volume("late", on="n2"))
    assert provisioning.bound == {"g-0": "n1", "g-1": "n2"}


def test_a_new_leader_takes_up_the_same_places(provisioning):
    provisioning.restart()
    assert held(provisioning) == {"g-0": "n1", "g-1": "n2"}
    assert len(provisioning.emitted(RunStep)) == 2


@pytest.mark.parametrize(
    ("mishap", "saying", "then"),
    [
        (
            lambda core: core.patch(CLAIM, "g-1", {"metadata": selecting(None)}),
            "No volume could be provisioned for claim default/g-1 on node n2",
            {"g-0": "n1", "g-1": "n3"},
        ),
        (
            lambda core: provision(core, "g-1", on="n3"),
            "Node n2 cannot use the volume",
            {"g-0": "n1", "g-1": "n3"},
        ),
        (lambda core: core.delete(CLAIM, "g-1"), "was deleted", {}),
    ],
)
def test_a_failure_releases_the_whole_plan(provisioning, mishap, saying, then):
    mishap(provisioning)
    assert saying in provisioning.cause("g-0").message
    assert (held(provisioning), provisioning.bound) == ({}, {})
    provisioning.wait(1)
    assert held(provisioning) == then


def test_a_write_that_the_watch_has_not_shown_is_no_failure_until_the_time_is_up():
    core = Core(node("n1"), storage_class(), claim("c"), pod("p", volumes=using("c")))
    core.add(claim("unrelated"))
    core.wait(599)
    assert (held(core), core.emitted(AbandonPlan)) == ({"p": "n1"}, [])
    core.wait(1)
    assert not held(core)


def test_a_volume_that_another_claim_took_is_replaced():
    core = Core(node("n1"), BY_HAND, volume("v1"), volume("v2", 2), claim("c"))
    core.add(pod("p", volumes=using("c")))
    version = core.objects[VOLUME, "v1"]["metadata"]["resourceVersion"]
    uids = [core.objects[key]["metadata"]["uid"] for key in ((VOLUME, "v1"), (CLAIM, "c"))]
    (effect,) = core.emitted(RunStep)
    assert effect.step == ReserveVolume("v1", uids[0], version, "default/c", uids[1])
    core.patch(VOLUME, "v1", {"spec": {"claimRef": {"namespace": "default", "name": "rival"}}})
    core.wait(1)
    assert chosen(core) == {"c": "v2"}


@pytest.mark.parametrize(
    "objects",
    [
        [storage_class()],
        [storage_class(), csi_driver(), capacity("n1", 99), csi_node("n1", 99)],
        [BY_HAND, *(volume(f"v{index}", on="n1") for index in range(8))],
    ],
)
def test_members_with_claims_of_their_own_form_one_pod_set(objects):
    spread = [{"topologyKey": HOST, "maxSkew": 1, "labelSelector": {}}]
    core = Core(node("n1"), *objects, *own_claims(8))
    core.add(*with_own_claims(gang("g", [1] * 8, topologySpreadConstraints=spread)), run=False)
    core.state.settle(core.now)
    context = core.state.open_attempt(core.now).context
    with core.framework.cycle(context):
        problem = PlacementProblem(core.framework, context)
        list(problem.sort_members())
    assert problem.sizes == (8,)


def test_the_simulator_plays_the_controllers_and_the_provisioner():
    default = storage_class("default", zones="b")
    default["metadata"]["annotations"] = {"storageclass.kubernetes.io/is-default-class": "true"}
    unclassed = claim("unclassed")
    del unclassed["spec"]["storageClassName"]
    objects = [
        *(node(f"n{n}", labels={ZONE: zone}) for n, zone in enumerate("abc", start=1)),
        *(default, unclassed),
        *(BY_HAND, volume("on-n1", on="n1"), volume("on-n3", on="n3")),
        *gang("g", [1, 1], volumes=scratch()),
        *(
            storage_class("eager", mode="Immediate", zones="c"),
            claim("eager", storageClassName="eager"),
        ),
        *(claim("named", volumeName="v"), volume("v", on="n2")),
        claim("classless", storageClassName=""),
        *with_own_claims([pod(name) for name in ("unclassed", "eager", "named", "classless")]),
    ]
    result = muster("simulate", "-f", "-", "-o", "json", stdin=json.dumps(objects))
    assert result.returncode == 0, result.stderr
    places = {each["name"]: each["node"] for each in json.loads(result.stdout)["pods"]}
    assert {places.pop("g-0"), places.pop("g-1")} == {"n1", "n3"}
    assert places == {"unclassed": "n2", "eager": "n3", "named": "n2", "classless": None}
