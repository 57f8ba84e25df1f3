"""What is kept for each branch of the queue tree, and for each card, is as if worked out anew."""

import random

import pytest

from muster.framework import NodeRow
from muster.model.queues import Queue, QueueTree
from muster.state.queue.active import ActiveQueue
from tests.core.test_cost_of_waiting import calls_of, work_off
from tests.support.core import Core
from tests.support.manifests import nodes, pod, queue, slice_of, sliced_node
from tests.support.workloads import in_queue


@pytest.mark.parametrize("parents", [0, 1, 3])
def test_the_cost_of_a_pod_hardly_depends_on_the_number_of_queues(parents):
    def calls_per_pod(count):
        core = Core(*nodes(16, 8), queue("top"))
        core.add(*(queue(f"p{n}", parent="top", limit=count) for n in range(parents)), run=False)
        for n in range(count):
            above = {"parent": f"p{n % parents}"} if parents else {}
            core.add(queue(f"q{n}", guarantee=1, **above), run=False)
            core.add(pod(f"pod{n}", 1, **in_queue(f"q{n}")), run=False)
        calls = calls_of(lambda: work_off(core))
        assert len(core.bound) == count
        return calls / count

    assert calls_per_pod(120) <= 1.1 * calls_per_pod(20)


@pytest.mark.parametrize("above", [{}, {"parent": "top"}])
def test_the_cost_of_a_new_queue_hardly_depends_on_how_many_there_are(above):
    def cost(count):
        core = Core(*nodes(16, 8), queue("top"))

        def arrive(numbers):
            for n in numbers:
                core.add(queue(f"q{n}", guarantee=1, namespaces=[f"ns{n}"], **above), run=False)
                core.add(pod("p", 1, metadata={"namespace": f"ns{n}"}), run=False)
                work_off(core)

        arrive(range(count))
        return calls_of(lambda: arrive(range(count, count + 8)))

    assert cost(96) <= 1.1 * cost(16)


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_that_is_built_on_is_the_tree_of_its_queues(seed):
    pick, queues, tree = random.Random(seed).choice, {}, QueueTree({})
    names = ["default", *"abcdefghijkl"]
    for _ in range(20):
        queues[name] = Queue(
            name := pick(names),
            parent=pick(["", "", pick(names), pick([*queues, ""]), pick([*queues, ""])]),
            guarantee=pick([{}, {"cpu": pick([0, 4])}, {"nvidia.com/gpu@a": 2, "cpu": 1}]),
            limit=pick([{}, {}, {"cpu": 9}]),
            namespaces=pick([(), ("x",), ("x", "y")]),
            budget=pick([None, None, "a budget"]),
        )
        old, before, added = tree, repr(vars(tree)), tree.additions(queues)
        tree = QueueTree(queues) if added is None else tree.with_queues(added)
        assert vars(tree) == vars(QueueTree(queues))
        assert repr(vars(old)) == before


@pytest.mark.parametrize("seed", range(6))
def test_tenants_are_in_the_order_of_their_present_turns(seed, monkeypatch):
    chance, first, lengths = random.Random(seed), ActiveQueue.first, []

    def checked(active):
        workload = first(active)
        if len(turns := sorted(map(active.turn, active.heads()))) > 1:
            assert [turn for turn, _ in active.in_turn()] == turns
            assert active.last_turn(workload.tenant) == turns[0]
            lengths.append(len(turns))
        return workload

    monkeypatch.setattr(ActiveQueue, "first", checked)
    core, names = Core(*nodes(6, 8)), [f"q{n}" for n in range(9)]

    def spec(at):
        parent = chance.choice(names[: at // 2] or [None])
        return {"parent": parent} if parent and at != 4 else {}

    for at, name in enumerate(names):
        guarantee = {"guarantee": chance.choice([1, 3, 8])} if chance.random() < 0.6 else {}
        core.add(queue(name, weight=chance.choice([1, 2]), **spec(at), **guarantee))
    for wave in range(3):
        for n in range(16):
            where = in_queue(chance.choice(names)) | {"metadata": {"namespace": f"ns{n % 2}"}}
            core.add(pod(f"w{wave}-{n}", chance.choice([1, 1, 2, 3]), **where), run=False)
        work_off(core)
        core.delete("Pod", *chance.sample(sorted(core.bound), 4), run=False)
        core.patch("Queue", "q8", {"spec": spec(8)}, run=False)
        core.now += 600
        work_off(core)
        accounts = core.state.views.accounts
        for name in names:
            below = accounts.tree.subtree(name)
            assert accounts.dominant_share(below) == pytest.approx(
                accounts.dominant_share([*below])
            )
            costs = (each.cost for child in below for each in accounts.charges(child).values())
            assert accounts.used(name).get("pods", 0) == sum(cost["pods"] for cost in costs)
    assert max(lengths) > 6


def test_a_sliced_row_without_some_pods_is_as_if_they_had_never_come():
    chance = random.Random(0)
    core = Core(sliced_node("n", 4), pod("whole", 1))
    core.add(*(pod(f"s{n}", requests=slice_of(chance.randint(1, 6))) for n in range(12)))
    for stranger in ([], [pod("unlocated", requests=slice_of(2), nodeName="n")]):
        core.add(*stranger)
        [row] = core.state.views.rows
        for _ in range(20):
            gone = {each.uid for each in chance.sample(row.pods, chance.randint(0, 4))}
            staying = tuple(each for each in row.pods if each.uid not in gone)
            anew = NodeRow.of(row.node, staying, row.holds)
            assert row.without_pods(gone) == anew
            for name in ("pods", "nvidia.com/gpu", *slice_of(3)):
                assert row.free_without(gone, name) == anew.free(name)
