"""`reclaim: FairShare`."""

import pytest

from tests.support.core import Core
from tests.support.manifests import nodes, queue, sliced_node
from tests.support.sharing import PROTECTED, SHARED_CARDS, arrive, initials, members, several, work

FAIR = {"reclaim": "FairShare"}


def shared(gpus, *tree):
    """Queue a fills the node, and then b asks for all of it. Who runs an hour later."""
    core = Core(*nodes(1, gpus), *tree, *several("a", "a", gpus))
    arrive(core, *several("b", "b", gpus))
    evicted, running = initials(core)
    arrive(core, *several("again", "a", len(evicted)))
    core.wait(3600)
    assert initials(core) == (evicted, running)
    assert evicted == "a" * running.count("b")
    return running


@pytest.mark.parametrize(
    ("gpus", "a", "b", "running"),
    [
        pytest.param(2, {}, FAIR, "ab", id="halves"),
        pytest.param(2, {}, {}, "aa", id="not without the field"),
        pytest.param(2, {}, {"reclaim": "Guarantee"}, "aa", id="not with the default"),
        pytest.param(2, FAIR, {}, "aa", id="not for the giver's field"),
        pytest.param(3, FAIR, FAIR, "aab", id="the odd one stays"),
        pytest.param(4, {}, FAIR | {"weight": 3}, "abbb", id="a heavy taker"),
        pytest.param(4, {"weight": 3}, FAIR, "aaab", id="a heavy giver"),
        pytest.param(3, {"weight": 3}, FAIR, "aaa", id="a share of less than one pod"),
        pytest.param(4, {"guarantee": 3}, FAIR, "aaab", id="the giver keeps its guarantee"),
        pytest.param(4, {}, FAIR | {"guarantee": 3}, "abbb", id="a guarantee above the share"),
        pytest.param(4, {}, FAIR | {"guarantee": 1}, "aabb", id="a guarantee below the share"),
        pytest.param(4, {}, FAIR | {"limit": 1}, "aaab", id="the taker's limit"),
    ],
)
def test_two_queues_share_by_weight(gpus, a, b, running):
    assert shared(gpus, queue("a", **a), queue("b", **b)) == running


def test_an_ancestors_field_is_enough():
    assert shared(2, queue("a"), queue("org", **FAIR), queue("b", parent="org")) == "ab"


def test_the_weights_count_where_the_branches_part():
    tree = queue("org", weight=3), queue("a", parent="org"), queue("lab")
    assert shared(4, *tree, queue("b", parent="lab", weight=9, **FAIR)) == "aaab"


def test_the_giver_keeps_its_parents_guarantee():
    tree = queue("org", guarantee=3), queue("a", parent="org"), queue("b", **FAIR)
    assert shared(4, *tree) == "aaab"


def test_siblings_share_their_parents_limit():
    tree = queue("org", limit=2), queue("a", parent="org"), queue("b", parent="org", **FAIR)
    core = Core(*nodes(1, 8), *tree, *several("a", "a", 2))
    arrive(core, *several("b", "b", 2))
    assert initials(core) == ("a", "ab")


def test_a_sibling_of_the_taker_counts_toward_its_parents_share():
    tree = queue("a"), queue("org"), queue("b", parent="org", **FAIR), queue("c", parent="org")
    core = Core(*nodes(1, 3), *tree, *several("a", "a", 2), work("c", "c"))
    arrive(core, work("b", "b"))
    assert initials(core) == ("", "aac")


@pytest.mark.parametrize(
    ("running", "waiting", "expected"),
    [
        (members("a", "a", 4), [work("b", "b")], ("", "aaaa")),
        (several("a", "a", 4), members("b", "b", 3), ("", "aaaa")),
        (several("a", "a", 4), members("b", "b", 2), ("aa", "aabb")),
        (members("a", "a", 4, quorum=3), several("b", "b", 2), ("a", "aaab")),
        (several("a", "a", 4, settings=PROTECTED), [work("b", "b")], ("", "aaaa")),
    ],
    ids=["a large victim", "a large taker", "a gang", "above the quorum", "protected"],
)
def test_the_taker_never_ends_with_more_than_the_giver(running, waiting, expected):
    core = Core(*nodes(1, 4), queue("a"), queue("b", **FAIR), *running)
    arrive(core, *waiting)
    assert initials(core) == expected


def test_a_victim_that_is_only_partly_borrowed_stays():
    running = work("a-large", "a", 3), work("a-safe", "a", 2, settings=PROTECTED)
    core = Core(*nodes(1, 5), queue("a", guarantee=3), queue("b", **FAIR), *running)
    arrive(core, work("b", "b"))
    assert initials(core) == ("", "aa")


def test_slices_count_as_their_share_of_a_card():
    core = Core(sliced_node("n"), queue("a"), queue("b", **FAIR), config=SHARED_CARDS)
    core.add(*several("a", "a", 4, gb=4))
    arrive(core, *several("b", "b", 2, gb=8))
    assert initials(core) == ("aa", "aab")


@pytest.mark.parametrize(("gpus", "expected"), [(0, ("a", "ab")), (1, ("", "aa"))])
def test_work_with_no_gpus_shares_cpus_with_its_like_only(gpus, expected):
    core = Core(*nodes(1, 2, cpu="2"), queue("a"), queue("b", **FAIR))
    core.add(*several("a", "a", 2, gpus=gpus))
    arrive(core, *several("b", "b", 2, gpus=0))
    assert initials(core) == expected


@pytest.mark.parametrize("restarts", [False, True])
def test_a_taker_that_waits_for_its_victims_takes_no_more_than_its_share(restarts):
    core = Core(*nodes(1, 4), queue("a"), queue("b", **FAIR), *several("a", "a", 4))
    core.lingers = True
    arrive(core, *several("b", "b", 4))
    if restarts:
        core.restart()
    core.delete("Pod", *core.released)
    assert initials(core) == ("aa", "aabb")


def test_setting_the_field_wakes_the_queues_waiting_work():
    core = Core(*nodes(1, 2), queue("a"), queue("b"), *several("a", "a", 2))
    arrive(core, work("b", "b"))
    core.patch("Queue", "b", {"spec": FAIR})
    assert initials(core) == ("a", "ab")
