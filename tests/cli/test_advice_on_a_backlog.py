"""Suggestions for the last of many gangs: what they cost, and that a short cut loses none."""

import random

import pytest

from muster.simulator.advice import backlog
from muster.simulator.advice.search import suggest
from muster.simulator.rehearsal import Rehearsal
from tests.support.advice import copy_of, suggestions
from tests.support.gangs import priority_class
from tests.support.manifests import gang, nodes, pod, queue

TEAM = {"muster.dev/queue": "team"}


@pytest.mark.parametrize(
    ("cluster", "text"),
    [
        ([*nodes(1, 1), queue("team")], "Add 41 nodes like n1 (1 GPU each)"),
        (
            [*nodes(1, 99), queue("team", limit=1)],
            "Raise the limit of the Queue team from 1 to 42 nvidia.com/gpu",
        ),
    ],
)
def test_the_whole_backlog_is_planned_three_times_for_an_amount(monkeypatch, cluster, text):
    """With the most, with what those ahead took of that, and with one step less."""
    names = [*(f"ahead-{n}" for n in range(40)), "train", *(f"z-{n}" for n in range(9))]
    waiting = [pod(name, 1, annotations=TEAM) for name in names]
    copy, goal = copy_of([*cluster, pod("old", 1, nodeName="n1", annotations=TEAM), *waiting])
    loaded, sizes, load = Rehearsal(copy, timed=True), [], Rehearsal.__init__

    def counted(self, each, *, timed):
        sizes.append(len(each.pods))
        load(self, each, timed=timed)

    monkeypatch.setattr(backlog, "_RIVALS", 16)
    monkeypatch.setattr(Rehearsal, "__init__", counted)
    assert [each.changes[0].text for each in suggest(copy, goal, loaded)] == [text]
    assert sizes.count(len(copy.pods)) == 3


@pytest.mark.parametrize("seed", range(6))
def test_leaving_out_rivals_at_first_loses_no_suggestion(monkeypatch, seed):
    rng = random.Random(seed)
    manifests = [*nodes(2, 4), priority_class("high", 10), queue("other")]
    manifests.append(queue("team", **rng.choice([{}, {"limit": 6}, {"guarantee": 4}])))
    manifests += [pod("a", 4, nodeName="n1", annotations=TEAM), pod("b", 3, nodeName="n2")]
    for number in range(7):
        settings = {"queue": rng.choice(["team", "other"])}
        sizes = [rng.choice([2, 4])] * rng.randint(1, 2)
        manifests += gang(f"rival{number}", sizes, settings=settings)
    manifests += gang("train", [2, 2], settings={"queue": "team"})
    with_all = suggestions(manifests)
    monkeypatch.setattr(backlog, "_RIVALS", 1)
    assert suggestions(manifests) == with_all != []
