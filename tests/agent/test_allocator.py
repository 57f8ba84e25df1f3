"""Which pod the kubelet is asking about, and what it may have."""

import pytest
from msgspec import structs

from muster.agent import protocol
from muster.agent.allocator import Allocator, RefusalError
from muster.agent.devices import cards_of, devices_of
from muster.agent.pods import Allocation, NodePod
from muster.agent.protocol import Choice
from muster.kube.wire.inventory import Card

WHOLE, SLICE = "nvidia.com/gpu", "nvidia.com/gpu-8gb"
CARDS = [Card(name, index, "T4", 16000) for index, name in enumerate("abc")]


def pod(key, resource, cards="", *, containers=("main",), started=False, ended=False):
    needs = frozenset((name, resource) for name in containers)
    return NodePod(key, tuple(cards), frozenset([resource]), needs, started, ended)


def holds(resource, cards):
    return tuple(Allocation("main", resource, card) for card in cards)


def allocated(resource, pods, held, *, count=1, cards=CARDS):
    """The cards that the requester gets, which Allocate must then accept."""
    allocator = Allocator(cards, pods, held)
    available = tuple(device.id for device in devices_of(resource, cards))
    ids = allocator.prefer(resource, Choice(available, (), count))
    allocator.check(resource, ids)
    assert len(set(ids)) == count
    return "".join(cards_of(ids))


def test_the_requester_is_the_pod_that_the_kubelet_has_taken_up_and_not_yet_served():
    pods = [pod("x", SLICE, "a"), pod("y", SLICE, "b"), pod("z", SLICE, "c")]
    assert allocated(SLICE, pods, {"x": holds(SLICE, "a"), "y": ()}) == "b"


def test_pods_that_cannot_be_told_apart_must_agree():
    assert allocated(SLICE, [pod("x", SLICE, "b"), pod("y", SLICE, "1")], {}) == "b"
    with pytest.raises(RefusalError, match=r"different cards.*: x, y"):
        allocated(SLICE, [pod("x", SLICE, "a"), pod("y", SLICE, "b")], {})


def test_a_pod_whose_init_container_alone_asks_is_served_until_it_starts():
    done = pod("done", SLICE, "a", containers=(), started=True)
    fresh = pod("fresh", SLICE, "b", containers=())
    assert allocated(SLICE, [done, fresh], {"done": (), "fresh": ()}) == "b"


def test_a_started_pod_is_served_again_if_the_kubelet_lost_its_record():
    pods = [pod("old", SLICE, "c", started=True), pod("new", SLICE, "a")]
    assert allocated(SLICE, pods, {"old": ()}) == "c"


def test_the_ids_of_an_init_container_are_kept_and_topped_up():
    allocator = Allocator(CARDS, [pod("x", WHOLE, "ab")], {"x": ()})
    assert allocator.prefer(WHOLE, Choice(("a", "b", "c"), ("b",), 2)) == ("b", "a")


def test_a_foreign_pod_gets_the_largest_and_last_idle_cards():
    cards = [Card("a", 0, "A100", 80000), *CARDS[1:]]
    assert allocated(WHOLE, [pod("f", WHOLE)], {"f": ()}, count=2, cards=cards) == "ac"


def test_a_foreign_pod_gets_no_card_that_is_in_use_or_assigned():
    pods = [pod("f", WHOLE), pod("sliced", SLICE, "c"), pod("coming", WHOLE, "b")]
    held = {"f": (), "sliced": holds(SLICE, "c")}
    assert allocated(WHOLE, pods, held) == "a"
    with pytest.raises(RefusalError, match="too few cards are idle for pod f"):
        allocated(WHOLE, pods, held, count=2)


@pytest.mark.parametrize("resource", [WHOLE, SLICE])
def test_a_pod_whose_card_a_foreign_pod_took_first_gets_an_idle_one(resource):
    pods = [pod("f", WHOLE), pod("ours", resource, "c")]
    assert allocated(resource, pods, {"f": holds(WHOLE, "c"), "ours": ()}) == "b"


def test_a_pod_also_avoids_a_card_that_a_foreign_init_container_holds_unseen():
    pods = [pod("f", WHOLE, containers=(), started=True), pod("ours", WHOLE, "c")]
    allocator = Allocator(CARDS, pods, {"f": (), "ours": ()})
    assert allocator.prefer(WHOLE, Choice(("a", "b"), (), 1)) == ("b",)


def test_the_slices_of_a_pod_that_was_moved_stay_together():
    pods = [pod("ours", SLICE, "a", containers=("main", "second"))]
    assert allocated(SLICE, pods, {"ours": holds(SLICE, "b")}) == "b"


@pytest.mark.parametrize(("taken_gb", "card"), [(0, "a"), (6, "c")])
def test_an_init_container_and_a_main_one_of_another_size_get_one_card(taken_gb, card):
    large = "nvidia.com/gpu-12gb"
    staged = structs.replace(pod("x", SLICE, "a"), resources=frozenset([large, SLICE]))
    held = {"x": ()} | ({"stray": holds(f"nvidia.com/gpu-{taken_gb}gb", "a")} if taken_gb else {})
    assert [allocated(size, [staged], held) for size in (large, SLICE)] == [card, card]


def test_a_card_is_never_overfilled_whatever_an_annotation_says():
    held = {"gone": holds("nvidia.com/gpu-9gb", "a"), "ours": ()}
    with pytest.raises(RefusalError, match="finds no free"):
        allocated(SLICE, [pod("ours", SLICE, "a")], held, cards=CARDS[:1])


def test_slices_on_several_cards_are_refused():
    allocator = Allocator(CARDS, [pod("x", SLICE, "a")], {})
    with pytest.raises(RefusalError, match="several cards"):
        allocator.check(SLICE, ["a::8gb::0", "b::8gb::0"])


def test_drift_is_stray_but_an_ended_pod_is_not():
    pods = [pod("x", SLICE, "0"), pod("y", SLICE, "a"), pod("z", WHOLE, ended=True)]
    held = {"x": holds(SLICE, "a"), "y": holds(SLICE, "b"), "z": holds(WHOLE, "c")}
    assert Allocator(CARDS, pods, held).strays() == {("b", "y")}


def test_a_card_lists_no_more_slices_than_mps_has_clients():
    assert len(devices_of("nvidia.com/gpu-1gb", [Card("a", 0, "H100", 81559)])) == 48


def test_a_grant_has_the_field_numbers_that_the_kubelet_reads():
    grant = protocol.Grant((protocol.Variable("k", "v"),), (protocol.Mount("c", "h"),))
    assert protocol.encode(grant) == b"\x0a\x06\x0a\x01k\x12\x01v" + b"\x12\x06\x0a\x01c\x12\x01h"
