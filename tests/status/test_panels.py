"""What the page's panels are told, at sizes and times that a browser test cannot afford."""

import pytest

from muster.runtime.status import gangs, lists, usage
from muster.runtime.status.overview import OverviewCache
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod, queue


def in_queue(name):
    return {"annotations": {"muster.dev/queue": name}}


async def for_page(core):
    return await OverviewCache(core.state).recent(for_page=True)


async def test_all_of_1024_members_are_listed_by_rank_after_a_restart():
    core = Core(*nodes(128, 8), *gang("g", [1] * 1024))
    core.restart()
    shown = await gangs.gang(await for_page(core), core.state.views, "default/g")
    members = [(each["name"], each["node"]) for each in shown["members"]]
    assert members == [(f"g-{rank}", core.bound[f"g-{rank}"]) for rank in range(1024)]


async def test_the_next_of_each_queue_comes_first_and_the_chosen_gang_is_never_cut_off():
    core = Core(queue("a"), queue("b"))
    for name, priority in (("a1", 0), ("a2", 0), ("a3", 5), ("b1", 0)):
        core.add(pod(name, 1, priority=priority, **in_queue(name[0])))
        core.wait(1)
    wanted = lists.Wanted(limit=2, gang="default/a2")
    listed = await lists.waiting(await for_page(core), core.state.views, wanted)
    places = [(each["id"], each["position"], each["length"]) for each in listed["rows"]]
    assert places == [("default/a3", 1, 3), ("default/b1", 1, 1), ("default/a2", 3, 3)]


async def test_the_map_is_news_only_once_a_node_or_its_use_has_changed():
    core = Core(node("n"))
    cache, times = OverviewCache(core.state), []
    for arrival in (pod("waits", 9), pod("waits-too", 9), pod("runs", 1)):
        core.add(arrival)
        cache._good_until = 0
        times.append((await cache.recent(for_page=True)).nodes_changed_at)
    assert times[0] == times[1] < times[2]


async def test_the_chart_has_each_teams_mean_gpus_and_folds_the_smallest_teams():
    core = Core(*nodes(3, 8), *(queue(f"q{n}") for n in range(10)))
    core.wait(3600 - core.now % 3600)
    core.add(pod("long", 8, **in_queue("q0")))
    core.wait(3600)
    core.add(*(pod(f"p{n}", 1 + (n < 8), **in_queue(f"q{n}")) for n in range(1, 10)))
    core.wait(3600)
    chart = await usage.usage(core.state.views, usage.Chart(seconds=7200), core.now)
    teams = {each["name"]: each for each in chart["teams"]}
    assert (len(teams), list(teams)[-1]) == (9, "(other)")
    assert teams["q0"]["gpus"] == [8] * 60
    assert teams["q1"]["gpus"] == teams["(other)"]["gpus"] == [0] * 30 + [2] * 30
    assert sum(each["hours"]["used"] for each in teams.values()) == pytest.approx(32)

    one = await usage.usage(core.state.views, usage.Chart(1800, "namespace", "q0"), core.now)
    assert [(each["name"], each["hours"]["used"]) for each in one["teams"]] == [("default", 4)]
