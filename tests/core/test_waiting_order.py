"""The order in which waiting work is listed is the order in which it then starts."""

import msgspec
import pytest

from muster.kube.wire.pending import Waiting, front_of
from tests.support.jobs import group, with_volcano
from tests.support.manifests import gang, member_of, nodes, pod, queue, queued_job
from tests.support.sharing import foreign

TEAM = {"muster.dev/queue": "team"}
HIGH = {"priority": 5, "preemptionPolicy": "Never"}


def lone(name, namespace, gpus=1, **spec):
    return [pod(name, gpus, labels=TEAM, metadata={"namespace": namespace}, **spec)]


def pair(name, namespace):
    return gang(name, [1, 1], labels=TEAM, metadata={"namespace": namespace})


def job(name, namespace):
    return [queued_job(name, "team", metadata={"namespace": namespace})]


def pod_group(name, namespace):
    return [group(name, 1, queue="team", metadata={"namespace": namespace})]


def listed(core):
    return [(each.key.name, each.position, each.length) for each in core.state.views.in_order()]


def started_as_the_limit_grows(core, most):
    """Nothing ends, so each start counts against its namespace's share."""
    order = []
    for limit in range(1, most + 1):
        core.patch("Queue", "team", queue("team", limit=limit))
        for name in core.resumed:
            if ("Pod", f"{name}-0") not in core.objects:
                core.start(name)
        for (kind, name), each in list(core.objects.items()):
            if kind == "PodGroup" and core.phase(name) == "Inqueue":
                own, place = each["metadata"]["name"], {"namespace": each["metadata"]["namespace"]}
                core.add(pod(f"{own}-0", 1, metadata=place, **member_of("volcano", own)))
        names = (name.partition("/")[2].partition("-")[0] for name in core.bound if "/" in name)
        order += [name for name in dict.fromkeys(names) if name not in order]
    return order


CASES = {
    "kinds are counted together": (
        [job("j1", "a"), lone("p", "a"), pod_group("v", "a"), pair("g", "a"), job("j2", "a")],
        "j1 p v g j2",
    ),
    "namespaces take turns": (
        [lone("a1", "a"), job("a2", "a"), lone("a3", "a"), job("b1", "b"), lone("b2", "b")],
        "a1 b1 a2 b2 a3",
    ),
    "a larger start costs more turns": (
        [pair("a1", "a"), lone("a2", "a"), lone("b1", "b"), job("b2", "b"), lone("b3", "b")],
        "a1 b1 b2 a2 b3",
    ),
    "priority comes before fair share": (
        [
            lone("b1", "b"),
            lone("a1", "a", **HIGH),
            lone("a2", "a", **HIGH),
            lone("a3", "a"),
        ],
        "a1 a2 b1 a3",
    ),
}


@pytest.mark.parametrize(("arrivals", "expected"), CASES.values(), ids=CASES)
def test_work_starts_in_the_order_listed(arrivals, expected):
    core = with_volcano(*nodes(1, 8), queue("team", limit=1), *lone("old", "default"))
    for manifests in arrivals:
        core.wait(1)
        core.add(*manifests)
    names = expected.split()
    assert listed(core) == [(name, at, len(names)) for at, name in enumerate(names, 1)]
    assert started_as_the_limit_grows(core, 8) == names


def test_namespaces_take_turns_as_listed_where_each_pod_waits_for_the_last_to_end():
    core = with_volcano(*nodes(1, 1), queue("team"), foreign("old", "n1"))
    for name in ("a1", "a2", "a3", "b1", "b2", "c1"):
        core.wait(1)
        core.add(*lone(name, name[0]))
    names = [name for name, _, _ in listed(core)]
    assert names == ["a1", "b1", "c1", "a2", "b2", "a3"]
    for name in names:
        core.wait(600)
        core.delete("Pod", *core.bound)
        assert list(core.bound) == [f"{name[0]}/{name}"]


def test_a_namespace_that_runs_more_waits_longer():
    core = with_volcano(*nodes(1, 8), queue("team", limit=2), *lone("old", "a", 2))
    for name in ("a1", "b1", "b2", "b3", "b4"):
        core.wait(1)
        core.add(*lone(name, name[0]))
    names = [name for name, _, _ in listed(core)]
    assert names == ["b1", "b2", "b3", "a1", "b4"]
    assert started_as_the_limit_grows(core, 8) == ["old", *names]


def test_what_cannot_be_tried_has_no_position_and_comes_last():
    short = gang("short", [1], quorum=2, labels=TEAM)
    core = with_volcano(*nodes(1, 1), foreign("old", "n1"), queue("team", limit=4), *short)
    core.add(queued_job("huge", "team", pods=5), *lone("p", "a"), pod("other", 1))
    assert listed(core) == [("other", 1, 1), ("p", 1, 1), ("huge", None, 1), ("short", None, 1)]


@pytest.mark.parametrize(("name", "kept"), [("n", 1000), ("n" * 253, 432)], ids=["many", "long"])
def test_a_list_that_is_too_long_keeps_the_front(name, kept):
    positions = [None, *range(1500, 0, -1)]
    waiting = [Waiting("Pod", name, "uid", name, "InLine", 0, 1, position=at) for at in positions]
    front = front_of(waiting)
    assert [each.position for each in front] == list(range(1, kept + 1))
    assert len(msgspec.json.encode(front)) <= 256 * 1024 + 1


@pytest.mark.parametrize("turns", range(1, 4))
def test_a_listing_that_takes_turns_outlasts_its_queues_and_its_pods(turns):
    queues = queue("top", guarantee=4, limit=0), queue("team", parent="top", guarantee=2)
    work = [each for name in ("a1", "a2", "b1", "b2") for each in pair(name, name[0])]
    core = with_volcano(*nodes(1, 8), *queues, *work)
    listing = core.state.views.in_order()
    first = [next(listing) for _ in range(turns)]
    core.patch("Queue", "top", queue("top", guarantee=4))
    core.delete("Pod", *core.bound)
    core.add(queue("other", guarantee=1))
    core.delete("Queue", "team", "top")
    assert sorted(each.key.name for each in (*first, *listing)) == ["a1", "a2", "b1", "b2"]
