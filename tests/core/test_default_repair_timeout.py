"""A Queue's or the cluster's `repairTimeout` stands in for a gang's own `repair-timeout`."""

import pytest

from muster.framework.config import Config
from muster.model.errors import InputError
from muster.state import effects
from tests.support.core import Core
from tests.support.manifests import nodes, pod, queue
from tests.support.operators import IN_ORDER, job_set, role
from tests.support.owned import cluster, jobs_of
from tests.support.sharing import members, work

DAY = 86400


def stated(value, key="repairTimeout"):
    return {key: value} if value else {}


@pytest.mark.parametrize(
    ("own", "team", "parent", "everyone", "seconds", "words"),
    [
        (None, None, None, None, None, ""),
        (None, None, None, "4m", 240, "the cluster's default"),
        (None, None, "3m", "4m", 180, "of the Queue org"),
        (None, "2m", "1m", "4m", 120, "of the Queue a"),
        (None, "never", "1m", "4m", None, ""),
        ("9m", "2m", None, None, 540, "its muster.dev/repair-timeout"),
        ("1m", "never", None, None, 60, "its muster.dev/repair-timeout"),
    ],
)
def test_the_nearest_value_wins(own, team, parent, everyone, seconds, words):
    queues = queue("org", **stated(parent)), queue("a", parent="org", **stated(team))
    pair = members("g", "a", 2, settings=stated(own, "repair-timeout"))
    core = Core(*nodes(2, 1), *queues, *pair, config=stated(everyone))
    core.delete("Pod", "g-1")
    core.wait((seconds or DAY) - 1)
    assert core.released == []
    core.wait(1)
    messages = [each.message for each in core.emitted(effects.DeletePod)]
    assert [words in each for each in messages] == [True] * bool(seconds)


def test_a_change_to_the_queue_reaches_a_gang_that_is_damaged_already():
    core = Core(*nodes(2, 1), queue("a", repairTimeout="1m"), *members("g", "a", 2))
    core.delete("Pod", "g-1")
    core.patch("Queue", "a", {"spec": {"repairTimeout": None}})
    core.wait(600)
    assert core.released == []
    core.patch("Queue", "a", {"spec": {"repairTimeout": "5m"}})
    assert core.released == ["g-0"]


def test_work_that_has_lost_nothing_is_never_released():
    grown, ending = members("grown", "a", 2), members("ending", "a", 2)
    core = Core(*nodes(1, 5), queue("a", repairTimeout="1s"), *grown, *ending, work("alone", "a"))
    core.set_phase("Succeeded", "ending-0")
    core.delete("Pod", "ending-0")
    core.add(*members("grown", "a", 2, quorum=4, first=2))
    for _ in range(2):
        core.wait(DAY)
        core.restart()
    assert (core.released, len(core.bound)) == ([], 4)


def test_a_first_stage_gives_up_its_nodes_once_a_later_stage_has_lost_its_room():
    made = job_set("j", role("a", 1), role("b", 2), **IN_ORDER)
    core = cluster(*nodes(3, 1), queue("default", repairTimeout="1m"), made)
    core.add(*jobs_of(core.objects["JobSet", "j"], "a"))
    core.add(pod("urgent", 1, priority=10))
    core.wait(600)
    core.add(*jobs_of(core.objects["JobSet", "j"], "b"))
    core.wait(59)
    assert core.released == []
    core.wait(1)
    assert core.released == ["j-a-0-0"]


@pytest.mark.parametrize("text", ["0s", "soon", "5"])
def test_a_bad_value_is_named(text):
    with pytest.raises(InputError, match=text):
        Config.parse({"repairTimeout": text})
    core = Core(*nodes(1, 1), queue("a", repairTimeout=text), work("p", "a"))
    assert "repairTimeout" in core.cause("p").message
