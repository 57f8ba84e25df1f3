"""Each shortcut for waiting work gives the answer of the long way, in seeded random clusters."""

import random

import pytest

from muster.cycle.actions import allocate
from muster.cycle.placement import apart as domains
from muster.cycle.victims import draining
from muster.framework import Accounts, Scope
from muster.framework.evaluator import PodEvaluator
from muster.model.gangs import MatchPolicy
from muster.model.queues import GPU_PARTS
from muster.model.resources import GPU
from muster.state.effects import BindPod
from muster.state.queue.hints import RoomHints
from tests.core.test_noise import apart
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod, queue, sliced_node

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
def test_no_gang_is_kept_from_starting_by_a_shared_hint_or_by_an_ignored_hold(seed, monkeypatch):
    def all_holds(problem, context, held):
        yield
        return held

    sifted = [core.bound for core in busy_cluster(seed)]
    monkeypatch.setattr(RoomHints, "shared_hint_for", lambda *_: None)
    monkeypatch.setattr(allocate, "_in_the_way", all_holds)
    assert sifted == [core.bound for core in busy_cluster(seed)]


@pytest.mark.parametrize("seed", range(3))
def test_counting_domains_refuses_only_gangs_that_the_search_would(seed, monkeypatch):
    def starts():
        chance = random.Random(seed)
        for _ in range(12):
            racks = ({"rack": chance.choice("abcd")} if n else {} for n in range(seed % 2, 6))
            core = Core(config={"actions": "allocate"})
            for n, labels in enumerate(racks):
                core.add(node(f"n{n}", gpus=chance.choice([2, 4]), labels=labels), run=False)
            sizes = chance.choices([1, 2, 3], k=chance.randint(3, 5))
            core.add(*gang("g", sizes, quorum=chance.randint(3, len(sizes)), **apart("rack", "g")))
            yield bool(core.bound)

    counted = list(starts())
    monkeypatch.setattr(domains, "_repelling", lambda _: [])
    assert list(starts()) == counted
    assert {*counted} == {True, False}


class _Resolving(Core):
    def step(self):
        more, gangs = super().step(), self.state._caches.gangs
        for each in gangs:
            kept = gangs.status(each)
            gangs.refresh(each)
            assert gangs.status(each) == kept
        return more


@pytest.mark.parametrize("seed", range(3))
def test_the_status_that_is_kept_of_a_gang_is_what_it_resolves_to(seed):
    chance, core = random.Random(seed), _Resolving(*nodes(2, 3))
    for number in range(80):
        policy, dice = chance.choice([*MatchPolicy]).value, chance.random()
        core.answers = chance.random() < 0.7
        if dice < 0.45 or not core.bound:
            keys = {"name": policy, "min-available": "2", "match-policy": policy}
            notes = {f"gang.scheduling.koordinator.sh/{key}": text for key, text in keys.items()}
            core.add(pod(f"p{number}", 1, annotations=notes))
        elif dice < 0.6:
            core.set_phase(
                chance.choice(["Running", "Succeeded"]), chance.choice(sorted(core.bound))
            )
        elif dice < 0.85:
            core.delete("Pod", chance.choice(sorted(core.bound)))
        while core.unanswered and chance.random() < 0.5:
            core.answer(core.unanswered.pop())
    assert core.emitted(BindPod)


@pytest.mark.parametrize("seed", range(3))
def test_nodes_are_reserved_as_on_a_draft_without_any_displaceable_hold(seed, monkeypatch):
    def history():
        chance, held = random.Random(seed), []
        core = Core(*nodes(24, 2), config={"actions": "allocate, reserve"})
        for number, gpus in enumerate([1, 2] * 16 + [2] * 8):
            settings = {"max-runtime": f"{chance.randint(5, 200)}m"}
            sizes = [gpus] * (1 if number < 32 else chance.randint(1, 4))
            core.add(*gang(f"g{number}", sizes, settings=settings, priority=number))
            held.append({hold.pod.name: hold.node for hold in core.state.views.holds()})
        return held

    def whole_draft(context, _):
        displaced.extend(context.displaceable)
        return context.snapshot.without(context.displaceable)

    held, displaced = history(), []
    monkeypatch.setattr(draining, "displaced_on", whole_draft)
    monkeypatch.setattr(draining, "_unreserved", lambda context: context.displaceable)
    monkeypatch.setattr(draining, "_reserved", lambda row: [])
    assert held == history()
    assert displaced


@pytest.mark.parametrize("seed", range(3))
def test_the_nodes_that_suit_a_pod_stay_the_same_through_its_cycle(seed, monkeypatch):
    feasible, chance, answers = PodEvaluator.feasible, random.Random(seed), []

    def checked(self, snapshot, within=Scope.CLUSTER, seen=None):
        mask = feasible(self, snapshot, within, seen)
        if within is Scope.NODE:
            answers.append((mask.tolist(), [not row.node.cordoned for row in snapshot.nodes]))
        return mask

    monkeypatch.setattr(PodEvaluator, "feasible", checked)
    for core in busy_cluster(seed):
        cordon = {"spec": {"unschedulable": chance.random() < 0.3}}
        core.patch("Node", f"n{chance.randint(1, 4)}", cordon)
    assert not all(all(suiting) for suiting, _ in answers)
    assert [each for each in answers if each[0] != each[1]] == []
