"""Each shortcut for waiting work gives the answer of the long way, in seeded random clusters."""

import random

import pytest

from muster.cycle.victims import draining
from muster.framework import Accounts
from muster.model.queues import GPU_PARTS
from muster.model.resources import GPU
from muster.state.queue.hints import RoomHints
from tests.support.core import Core
from tests.support.manifests import gang, nodes, queue, sliced_node

QUEUES = ["a", "a1", "a2", "b"]


def busy_cluster(seed):
    """Yields the core after each arrival or end."""
    chance = random.Random(seed)
    machines = [*nodes(4, 8), sliced_node("sliced", 8, gb=80)]
    children = [queue(name, parent="a", guarantee=6) for name in ("a1", "a2")]
    core = Core(*machines, queue("a", guarantee=20), *children, queue("b", guarantee=12))
    for number in range(40):
        if len(core.bound) > 8 and chance.random() < 0.3:
            core.delete("Pod", chance.choice(sorted(core.bound)))
        settings = {"queue": chance.choice(QUEUES)}
        if chance.random() < 0.7:
            settings["max-runtime"] = f"{chance.randint(5, 200)}m"
        sizes = [chance.choice([1, 1, 2, 4, 8])] * chance.choice([1, 1, 2, 3])
        core.add(
            *gang(f"g{number}", sizes, settings=settings, priority=chance.choice([0] * 9 + [5]))
        )
        core.wait(chance.choice([1, 100]))
        yield core


@pytest.mark.parametrize("seed", range(3))
def test_nodes_are_reserved_as_the_search_would_choose_them(seed, monkeypatch):
    shortcut, answers = draining._node_by_node, []

    def both(problem, snapshot, rows, now):
        found = yield from shortcut(problem, snapshot, rows, now)
        if found:
            searched = yield from draining._searched(problem._framework, problem, snapshot, rows)
            answers.append([(sorted(at for _, at in e.placed), e.start) for e in (found, searched)])
        return found

    monkeypatch.setattr(draining, "_node_by_node", both)
    list(busy_cluster(seed))
    assert answers
    assert [each for each in answers if each[0] != each[1]] == []


@pytest.mark.parametrize("seed", range(3))
def test_what_the_ledger_remembers_of_guarantees_is_true(seed):
    for core in busy_cluster(seed):
        ledger = core.state.views.accounts
        for name in QUEUES:
            for level in ledger.levels.of(name):
                for cost in ({GPU: gpus * GPU_PARTS} for gpus in (1, 4, 8)):
                    asked = level, name, cost
                    assert ledger.is_within(*asked) == Accounts.is_within(ledger, *asked)


@pytest.mark.parametrize("seed", range(3))
def test_sieves_keep_no_gang_from_starting(seed, monkeypatch):
    sifted = [core.bound for core in busy_cluster(seed)]
    monkeypatch.setattr(RoomHints, "sieve_for", lambda *_: None)
    assert sifted == [core.bound for core in busy_cluster(seed)]
