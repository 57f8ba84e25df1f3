"""What a gang that fits costs, counted in function calls, and never in time."""

import random
import sys
from collections import Counter

import pytest

from muster.framework.rows import NodeRow, NodeTable
from muster.model.nodes import Node
from muster.state.effects import ReportProgress
from tests.support.core import Core
from tests.support.manifests import member_of, nodes, pod, pod_group


def calls_by_name(action):
    calls = Counter()

    def count(frame, event, argument):
        calls[frame.f_code.co_qualname] += event == "call"

    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
    return +calls


def manifests(name, size):
    if size == 1:
        return [pod(name, 1)]
    members = (pod(f"{name}-{n}", 1, **member_of("godel", name)) for n in range(size))
    return [pod_group("godel", name, size), *members]


def calls_to_plan(node_count, size):
    """From the gang's turn until its binds are handed out, after two like it."""
    core = Core(*nodes(node_count, 8), *manifests("first", size), *manifests("second", size))
    core.answers = False
    core.add(*manifests("g", size), run=False)
    core.state.settle(core.now)
    calls = calls_by_name(lambda: [core.step(), core.step()])
    assert len(core.unanswered) == size
    return calls


@pytest.mark.parametrize(("size", "most"), [(1, 680), (8, 2_000)])
def test_a_gang_that_fits_takes_few_calls_however_many_nodes_there_are(size, most):
    few, many = calls_to_plan(10, size), calls_to_plan(300, size)
    assert many.total() == few.total() <= most
    assert not {"resolve", "Group._required", "check_victims", "grace_caps"} & many.keys()


def test_members_that_begin_to_run_are_reported_without_resolving_their_gang():
    core = Core(*nodes(1, 8), *manifests("g", 8))
    calls = calls_by_name(lambda: core.set_phase("Running", *core.bound))
    assert core.emitted(ReportProgress)[-1].progress.running == 8
    assert (calls["resolve"], calls["NodeTable.restamp"]) == (0, 0)


def test_a_stamp_stands_for_one_version_of_one_row_however_late_it_is_read():
    rng, table, rows, read = random.Random(0), NodeTable(), {}, []
    for _ in range(1_000):
        name = rng.choice("abcdef")
        if name in table.index and rng.random() < 0.3:
            table.pop(name)
        else:
            node = table.rows[table.index[name]].node if name in table.index else Node(name, {})
            table.put(NodeRow.of(node, ()))
        if rng.random() < 0.3:
            read.append((table.stamps, list(table.rows)))
    for stamps, versions in read:
        for stamp, row in zip(stamps.tolist(), versions, strict=True):
            assert rows.setdefault(stamp, row) is row
