"""Admission, limits and fair shares."""

import pytest

from muster.model.causes import Reason
from tests.support.core import Core
from tests.support.manifests import gang, nodes, pod, queue, slice_of, sliced_node
from tests.support.workloads import in_queue


def reasons(core, *names):
    return [core.cause(name).reason for name in names]


def test_a_pod_over_the_limit_names_the_queue_and_the_figures():
    core = Core(*nodes(1, 8), queue("team", limit=1), *gang("g", [1, 1], **in_queue("team")))
    assert core.cause("g-0").reason is Reason.WAITING_FOR_QUOTA
    message = "Queue team has no room for 2 nvidia.com/gpu: it uses 0 of its limit of 1."
    assert core.cause("g-0").message == message
    core.patch("Queue", "team", {"spec": {"limit": {"nvidia.com/gpu": "2"}}})
    assert len(core.bound) == 2


def test_usage_falls_when_pods_go_and_survives_a_restart():
    core = Core(*nodes(1, 8), queue("team", limit=2), *gang("a", [1, 1], **in_queue("team")))
    core.restart()
    core.add(*gang("b", [1, 1], **in_queue("team")))
    assert len(core.bound) == 2
    core.delete("Pod", "a-0", "a-1")
    assert sorted(core.bound) == ["b-0", "b-1"]


def test_a_parents_limit_covers_its_children():
    tree = queue("org", limit=2), queue("a", parent="org"), queue("b", parent="org")
    core = Core(*nodes(1, 8), *tree, pod("a", 2, **in_queue("a")), pod("b", 1, **in_queue("b")))
    assert "Queue org has no room" in core.cause("b").message


@pytest.mark.parametrize("limit", [{"muster.dev/gpu-memory": 8}, {"nvidia.com/gpu": 0.5}])
def test_slices_count_by_their_gb_and_by_their_share_of_the_card(limit):
    pods = [pod(f"p{n}", requests=slice_of(4), **in_queue("team")) for n in range(3)]
    core = Core(sliced_node("n"), queue("team", limit=limit), *pods)
    assert (len(core.bound), core.cause("p2").reason) == (2, Reason.WAITING_FOR_QUOTA)


def test_near_its_limit_a_slice_goes_to_a_card_of_which_it_is_a_smaller_share():
    cluster = sliced_node("small", gb=16), sliced_node("large", gb=80)
    core = Core(
        *cluster, queue("team", limit=0.25), pod("p", requests=slice_of(16), **in_queue("team"))
    )
    assert core.bound == {"p": "large"}


@pytest.mark.parametrize("together", [True, False])
def test_autoscalers_see_only_what_fits_the_limit(together):
    names = [f"g-{n}" for n in range(5)]
    lone = [pod(name, 8, **in_queue("team")) for name in names]
    core = Core(
        queue("team", limit=8),
        *(gang("g", [8] * 5, quorum=1, **in_queue("team")) if together else lone),
    )
    assert reasons(core, *names) == [Reason.UNSCHEDULABLE] + [Reason.WAITING_FOR_QUOTA] * 4
    core.delete("Pod", "g-0")
    assert reasons(core, *names[1:]) == [Reason.UNSCHEDULABLE] + [Reason.WAITING_FOR_QUOTA] * 3
    core.add(*nodes(2, 8))
    assert list(core.bound) == ["g-1"]
    core.delete("Pod", "g-1")
    assert list(core.bound) == ["g-2"]


def test_a_gang_that_can_never_fit_does_not_use_up_its_teams_limit():
    core = Core(*nodes(1, 2), queue("team", limit=4), pod("huge", 4, **in_queue("team")))
    core.add(pod("small", 1, **in_queue("team")))
    assert list(core.bound) == ["small"]


def test_pods_that_name_no_queue_go_to_their_namespaces_or_the_default():
    tree = queue("default", limit=1), queue("team", limit=2, namespaces=["team"])
    pods = [
        pod(f"p{n}", 1, metadata={"namespace": ns}) for ns in ("team", "other") for n in range(3)
    ]
    assert sorted(Core(*nodes(1, 8), *tree, *pods).bound) == ["other/p0", "team/p0", "team/p1"]


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        ([], "Queue 'team' does not exist"),
        ([queue("team", namespaces=["other"])], "may not be used from the namespace default"),
        ([queue("team", parent="a"), queue("a", parent="team")], "cycle (team > a > team)"),
        ([queue("team", parent="gone")], "ancestor 'gone' does not exist"),
        ([queue("team", limit="lots")], "'lots' is not a quantity"),
    ],
)
def test_an_unusable_queue_is_named_and_stops_nobody_else(tree, words):
    core = Core(*nodes(1, 8), *tree, pod("p", 1, **in_queue("team")), pod("q", 1))
    assert (list(core.bound), core.cause("p").reason) == (["q"], Reason.WAITING_FOR_QUEUE)
    assert words in core.cause("p").message


def test_a_card_is_shared_only_within_one_queue_unless_the_admin_allows_more():
    objects = [sliced_node("n"), queue("a"), queue("b")]
    objects += [pod(name, requests=slice_of(4), **in_queue(name)) for name in "ab"]
    assert "cards that another queue uses" in Core(*objects).cause("b").message
    plugin = {"name": "cards", "arguments": {"shareAcrossQueues": True}}
    assert len(Core(*objects, config={"tiers": [{"plugins": [plugin]}]}).bound) == 2


def test_what_cannot_be_evicted_cannot_borrow():
    fixed = {"annotations": {"muster.dev/preemptible": "false"}, **in_queue("a")}
    core = Core(*nodes(1, 8), queue("a", guarantee=1), pod("p", 1, **fixed), pod("q", 1, **fixed))
    assert list(core.bound) == ["p"]
    assert "cannot borrow" in core.cause("q").message


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("by_queue", [False, True])
def test_a_team_that_has_had_nothing_goes_next_also_after_a_restart(by_queue, size):
    def job(team, name):
        where = in_queue(team) if by_queue else {"metadata": {"namespace": team}}
        return gang(name, [1] * size, **where)

    core = Core(*nodes(size, 1), queue("a"), queue("b"))
    core.add(*(each for n in range(30) for each in job("a", f"a{n}")))
    core.wait(5)
    core.add(*job("b", "b"))
    core.restart()
    core.wait(60)
    core.delete("Pod", *core.bound)
    assert [name.rpartition("/")[2] for name in core.bound] == [f"b-{n}" for n in range(size)]


def test_shares_follow_weights_and_priority_does_not_cross_queues():
    pods = [pod(f"a{n}", 1, **in_queue("a")) for n in range(12)]
    pods += [pod(f"b{n}", 1, priority=100, **in_queue("b")) for n in range(12)]
    core = Core(queue("a", weight=3), queue("b"), *pods, *nodes(1, 12))
    assert sum(name.startswith("a") for name in core.bound) == 9


def test_past_use_fades():
    def first_after(hours):
        core = Core(*nodes(1, 4), queue("a"), queue("b"), pod("long", 4, **in_queue("a")))
        core.wait(6 * 3600)
        core.delete("Pod", "long")
        core.wait(hours * 3600)
        core.add(pod("brief", 4, **in_queue("b")))
        core.wait(1800)
        core.delete("Pod", "brief")
        core.add(pod("a", 4, **in_queue("a")), pod("b", 4, **in_queue("b")))
        return list(core.bound)

    assert (first_after(hours=1), first_after(hours=48)) == (["b"], ["a"])


def test_a_slice_counts_toward_its_limit_while_its_node_is_missing():
    half = {"requests": slice_of(40), "labels": {"muster.dev/queue": "team"}}
    cluster = [sliced_node("n1", gb=80), sliced_node("n2", gb=80)]
    core = Core(*cluster, queue("team", limit="0.5"), pod("first", **half))
    core.delete("Node", core.bound["first"])
    core.set_phase("Running", "first")
    core.patch("Pod", "first", {"metadata": {"labels": {"changed": "yes"}}})
    core.add(pod("second", **half))
    assert list(core.bound) == ["first"]
