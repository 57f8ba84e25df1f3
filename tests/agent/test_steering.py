"""Which pod the kubelet is asking about, and what it may have."""

import pytest

from muster.agent import protocol
from muster.agent.devices import cards_of, devices_of
from muster.agent.protocol import Choice
from muster.agent.steering import Occupancy, RefusalError
from muster.agent.tenants import Holding, Tenant
from muster.kube.wire.inventory import Card

WHOLE, SLICE = "nvidia.com/gpu", "nvidia.com/gpu-8gb"
CARDS = [Card(name, index, "T4", 16000) for index, name in enumerate("abc")]


def tenant(key, resource, cards="", *, containers=("main",), started=False, ended=False):
    needs = frozenset((name, resource) for name in containers)
    return Tenant(key, tuple(cards), frozenset([resource]), needs, started, ended)


def holds(resource, cards):
    return tuple(Holding("main", resource, card) for card in cards)


def steered(resource, tenants, held, *, count=1, cards=CARDS):
    """The cards that the caller gets, which Allocate must then accept."""
    occupancy = Occupancy(cards, tenants, held)
    available = tuple(device.id for device in devices_of(resource, cards))
    ids = occupancy.prefer(resource, Choice(available, (), count))
    occupancy.check(resource, ids)
    assert len(set(ids)) == count
    return "".join(cards_of(ids))


def test_the_caller_is_the_pod_that_the_kubelet_has_taken_up_and_not_yet_served():
    tenants = [tenant("x", SLICE, "a"), tenant("y", SLICE, "b"), tenant("z", SLICE, "c")]
    assert steered(SLICE, tenants, {"x": holds(SLICE, "a"), "y": ()}) == "b"


def test_pods_that_cannot_be_told_apart_must_agree():
    assert steered(SLICE, [tenant("x", SLICE, "b"), tenant("y", SLICE, "1")], {}) == "b"
    with pytest.raises(RefusalError, match=r"different cards.*: x, y"):
        steered(SLICE, [tenant("x", SLICE, "a"), tenant("y", SLICE, "b")], {})


def test_a_pod_whose_init_container_alone_asks_is_served_until_it_starts():
    done = tenant("done", SLICE, "a", containers=(), started=True)
    fresh = tenant("fresh", SLICE, "b", containers=())
    assert steered(SLICE, [done, fresh], {"done": (), "fresh": ()}) == "b"


def test_a_started_pod_is_served_again_if_the_kubelet_lost_its_record():
    tenants = [tenant("old", SLICE, "c", started=True), tenant("new", SLICE, "a")]
    assert steered(SLICE, tenants, {"old": ()}) == "c"


def test_the_ids_of_an_init_container_are_kept_and_topped_up():
    occupancy = Occupancy(CARDS, [tenant("x", WHOLE, "ab")], {"x": ()})
    assert occupancy.prefer(WHOLE, Choice(("a", "b", "c"), ("b",), 2)) == ("b", "a")


def test_a_foreign_pod_gets_the_largest_and_last_idle_cards():
    cards = [Card("a", 0, "A100", 80000), *CARDS[1:]]
    assert steered(WHOLE, [tenant("f", WHOLE)], {"f": ()}, count=2, cards=cards) == "ac"


def test_a_foreign_pod_gets_no_card_that_is_in_use_or_promised():
    tenants = [tenant("f", WHOLE), tenant("sliced", SLICE, "c"), tenant("coming", WHOLE, "b")]
    held = {"f": (), "sliced": holds(SLICE, "c")}
    assert steered(WHOLE, tenants, held) == "a"
    with pytest.raises(RefusalError, match="too few cards are idle for pod f"):
        steered(WHOLE, tenants, held, count=2)


@pytest.mark.parametrize("resource", [WHOLE, SLICE])
def test_a_pod_whose_card_a_foreign_pod_took_first_gets_an_idle_one(resource):
    tenants = [tenant("f", WHOLE), tenant("ours", resource, "c")]
    assert steered(resource, tenants, {"f": holds(WHOLE, "c"), "ours": ()}) == "b"


def test_a_pod_also_avoids_a_card_that_a_foreign_init_container_holds_unseen():
    tenants = [tenant("f", WHOLE, containers=(), started=True), tenant("ours", WHOLE, "c")]
    occupancy = Occupancy(CARDS, tenants, {"f": (), "ours": ()})
    assert occupancy.prefer(WHOLE, Choice(("a", "b"), (), 1)) == ("b",)


def test_the_slices_of_a_pod_that_was_moved_stay_together():
    tenants = [tenant("ours", SLICE, "a", containers=("main", "second"))]
    assert steered(SLICE, tenants, {"ours": holds(SLICE, "b")}) == "b"


def test_a_card_is_never_overfilled_whatever_an_annotation_says():
    held = {"gone": holds("nvidia.com/gpu-9gb", "a"), "ours": ()}
    with pytest.raises(RefusalError, match="finds no free"):
        steered(SLICE, [tenant("ours", SLICE, "a")], held, cards=CARDS[:1])


def test_slices_on_several_cards_are_refused():
    occupancy = Occupancy(CARDS, [tenant("x", SLICE, "a")], {})
    with pytest.raises(RefusalError, match="several cards"):
        occupancy.check(SLICE, ["a::8gb::0", "b::8gb::0"])


def test_drift_is_stray_but_an_ended_pod_is_not():
    tenants = [tenant("x", SLICE, "0"), tenant("y", SLICE, "a"), tenant("z", WHOLE, ended=True)]
    held = {"x": holds(SLICE, "a"), "y": holds(SLICE, "b"), "z": holds(WHOLE, "c")}
    assert Occupancy(CARDS, tenants, held).strays() == {("b", "y")}


def test_a_card_lists_no_more_slices_than_mps_has_clients():
    assert len(devices_of("nvidia.com/gpu-1gb", [Card("a", 0, "H100", 81559)])) == 48


def test_a_grant_has_the_field_numbers_that_the_kubelet_reads():
    grant = protocol.Grant((protocol.Variable("k", "v"),), (protocol.Mount("c", "h"),))
    assert protocol.encode(grant) == b"\x0a\x06\x0a\x01k\x12\x01v" + b"\x12\x06\x0a\x01c\x12\x01h"
