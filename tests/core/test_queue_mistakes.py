"""The default queue is no way round a limit, and likely mistakes in Queues are named."""

import pytest

from muster.model.queue_warnings import queue_warnings
from tests.support.core import Core
from tests.support.manifests import node, nodes, pod, pod_group, queue, queued_job

GPU = "nvidia.com/gpu"
TEAM = {"metadata": {"namespace": "team"}}
ESCAPING = {"labels": {"muster.dev/queue": "default"}, **TEAM}
LIMITED = queue("team", limit=1, namespaces=["team"])


@pytest.mark.parametrize(("listed", "bound"), [(None, 1), (["*"], 1), (["team"], 3)])
def test_a_pod_that_names_default_is_in_its_namespaces_queue(listed, bound):
    default = [queue("default", namespaces=listed)] if listed else []
    core = Core(*nodes(1, 8), LIMITED, *default, *(pod(f"p{n}", 1, **ESCAPING) for n in range(3)))
    assert len(core.bound) == bound


def test_so_are_a_suspended_job_and_a_pod_group():
    keys = {"muster.dev/queue": "default"}
    group = pod_group("volcano", "g", 1, annotations=keys, minResources={GPU: "2"}, **TEAM)
    core = Core(*nodes(1, 8), LIMITED, queued_job("j", "default", pods=2, **TEAM), group)
    assert [each.queue for each in core.state.views.waiters()] == ["team", "team"]


def test_a_record_that_names_default_is_doubted_whichever_comes_first():
    core = Core(*nodes(1, 8), pod("p", 1, **ESCAPING))

    def queues():
        return [each.queue for each in core.state.views.pods.values()]

    core.add(LIMITED)
    assert queues() == ["default"]  # This process placed it there itself.
    core.restart()
    assert queues() == ["team"]
    core.add(queue("default", namespaces=["team"]))
    assert queues() == ["default"]


def below(parent, *guarantees):
    return [queue(f"c{n}", parent=parent, guarantee=each) for n, each in enumerate(guarantees)]


@pytest.mark.parametrize(
    ("queues", "warned", "words"),
    [
        ([queue("a", limit={"nvidia.com/gpus": 1})], ["a"], f"Did you mean {GPU}?"),
        ([queue("a", guarantee={"amd.com/gpu": 1})], ["a"], "No node offers 'amd.com/gpu'."),
        ([queue("a", limit={f"{GPU}@A10": 1})], ["a"], "matches no node"),
        ([queue("a", guarantee={f"{GPU}@A100": 5})], ["a"], "the cluster has 4."),
        ([*below("", 5, 4), queue("none")], ["c0", "c1"], f"9 {GPU} in all, but the cluster has 8"),
        ([queue("p", guarantee=3), *below("p", 2, 2)], ["c0", "c1", "p"], "own guarantee is 3."),
        ([queue("p", limit=3), *below("p", 2, 2)], ["c0", "c1", "p"], "its limit is 3."),
        ([queue("p"), *below("p", 4, 4)], [], ""),
        ([queue("a", limit={f"{GPU}-10gb": 1, "x.io/nic": 1, f"{GPU}@a100": 0})], [], ""),
    ],
)
def test_warnings(queues, warned, words):
    a100 = node("a100", gpus=4, labels={f"{GPU}.product": "NVIDIA-A100-SXM4"})
    views = Core(a100, node("other", gpus=4, resources={"x.io/nic": "1"}), *queues).state.views
    warnings = queue_warnings(views.accounts.tree, [row.node for row in views.rows], {})
    assert sorted(warnings) == warned
    assert all(words in text for (text,) in warnings.values())
