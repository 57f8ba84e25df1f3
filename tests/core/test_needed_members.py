"""A member that may only be evicted with its whole gang is also needed to start it."""

import pytest

from muster.model.causes import Reason
from tests.support.core import Core
from tests.support.manifests import gang, member_of, node, nodes, owned_by, pod, pod_group, queue
from tests.support.workloads import in_queue

MASTER = {"training.kubeflow.org/job-role": "master"}
MARKS = [
    MASTER,
    {"training.kubeflow.org/replica-type": "Chief"},
    {"spark-role": "driver"},
    {"ray.io/node-type": "head"},
    {"volcano.sh/task-spec": "launcher"},
    {"batch.kubernetes.io/job-completion-index": "0"},
    {"apps.kubernetes.io/pod-index": "0"},
    {"leaderworkerset.sigs.k8s.io/worker-index": "0"},
]


def workers(gpus=(2, 2, 2), quorum=2, **options):
    return gang("g", gpus, quorum=quorum, **options)


def master(gpus=1, quorum=2, *, name="master", labels=MASTER, **options):
    [manifest] = gang("g", [gpus], quorum=quorum, labels=labels, **options)
    manifest["metadata"]["name"] = name
    return manifest


def running(core):
    """Whether the master is bound, and how many workers are."""
    return "master" in core.bound, sum(name.startswith("g-") for name in core.bound)


@pytest.mark.parametrize("mark", MARKS, ids=lambda mark: next(iter(mark)))
@pytest.mark.parametrize("key", ["labels", "annotations"])
def test_the_master_starts_with_one_worker(key, mark):
    assert running(Core(*nodes(1, 4), *workers(), master(**{"labels": {}, key: mark}))) == (True, 1)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("master_gpus", "worker_gpus", "fit"), [(1, 2, 1), (2, 2, 1), (3, 1, 1), (2, 1, 2), (0, 2, 2)]
)
def test_the_master_starts_whatever_its_size_and_age(master_gpus, worker_gpus, fit, first):
    batches = [[master(master_gpus)], workers([worker_gpus] * 4)]
    core = Core()
    for batch in batches if first else reversed(batches):
        core.add(*batch)
        core.wait(10)
    core.add(*nodes(1, 4))
    assert running(core) == (True, fit)


@pytest.mark.parametrize("mode", ["Strict", "NonStrict"])
def test_workers_do_not_start_while_the_master_fits_nowhere(mode):
    settings = {"settings": {"mode": mode}}
    picky = master(nodeSelector={"pool": "masters"}, **settings)
    core = Core(*nodes(1, 8), *workers(**settings), picky)
    assert (core.bound, core.cause("g-0").reason) == ({}, Reason.UNSCHEDULABLE)
    core.add(node("special", gpus=1, labels={"pool": "masters"}))
    assert running(core) == (True, 3)


def test_a_member_that_owns_the_others_is_needed():
    owner = master(labels={}, metadata={"uid": "owner"})
    core = Core(*nodes(1, 4), *workers(metadata=owned_by("Pod", "master", "owner")), owner)
    assert running(core) == (True, 1)


@pytest.mark.parametrize(("gpus", "bound"), [(1, []), (2, ["head", "master"])])
def test_every_such_member_is_needed_even_above_the_stated_quorum(gpus, bound):
    head = master(quorum=1, name="head", labels={"ray.io/node-type": "head"})
    core = Core(*nodes(1, gpus), *workers([1, 1], quorum=1), master(quorum=1), head)
    assert sorted(core.bound) == bound


@pytest.mark.parametrize("dialect", ["godel", "koordinator", "scheduler-plugins", "volcano"])
def test_the_master_of_a_pod_group_is_needed(dialect):
    members = [pod(f"g-{n}", 2, **member_of(dialect, "g")) for n in range(3)]
    leader = pod("master", 1, **member_of(dialect, "g"))
    leader["metadata"]["labels"] |= MASTER
    assert running(Core(*nodes(1, 4), pod_group(dialect, "g", 2), *members, leader)) == (True, 1)


def test_the_master_is_within_what_a_limit_lets_start():
    team = {"settings": {"queue": "team"}}
    core = Core(*nodes(1, 8), queue("team", limit=4), *workers(**team), master(**team))
    assert running(core) == (True, 1)


def test_a_limit_with_room_for_workers_only_starts_nobody():
    team = {"settings": {"queue": "team"}}
    core = Core(*nodes(1, 8), queue("team", limit=2), *workers([1, 1], **team), master(2, **team))
    assert (core.bound, core.cause("g-0").reason) == ({}, Reason.WAITING_FOR_QUOTA)


@pytest.mark.parametrize(
    "claim", [{"priority": 9}, {"settings": {"queue": "owner"}}], ids=["preempt", "reclaim"]
)
def test_victims_make_room_for_the_master(claim):
    victims = [pod(f"v{n}", 1) for n in range(4)]
    core = Core(*nodes(1, 4), queue("owner", guarantee=4), *victims)
    core.add(*workers(**claim), master(**claim))
    assert running(core) == (True, 1)


def test_nobody_is_evicted_for_workers_whose_master_fits_nowhere():
    core = Core(*nodes(1, 4), pod("victim", 4))
    core.add(*workers(priority=9), master(priority=9, nodeSelector={"pool": "none"}))
    assert core.released == []


def test_the_master_is_needed_in_a_gang_group():
    group = {"settings": {"gang-group": "g,servers"}}
    core = Core(*nodes(1, 5), *gang("servers", [1], **group), *workers(**group), master(**group))
    assert (running(core), "servers-0" in core.bound) == ((True, 1), True)


def test_each_teams_gang_starts_with_its_own_master():
    pods = []
    for team in ("a", "b"):
        options = {"metadata": {"namespace": team}, "settings": {"queue": team}}
        pods += [*workers(**options), master(**options)]
    core = Core(*nodes(2, 4), queue("a", limit=4), queue("b", limit=4), *pods)
    assert {"a/master", "b/master"} <= core.bound.keys()


@pytest.mark.parametrize("collected", [False, True])
def test_a_master_that_has_succeeded_is_not_waited_for(collected):
    core = Core(*nodes(1, 5), *workers([2, 2], quorum=3), master(quorum=3))
    core.set_phase("Succeeded", "master")
    if collected:
        core.delete("Pod", "master")
    core.delete("Pod", "g-1")
    core.add(*workers([2], quorum=3, first=2))
    assert "g-2" in core.bound


def test_a_plain_pod_with_such_a_label_holds_nobody_up():
    core = Core(*nodes(1, 4), queue("a"), pod("master", 8, **in_queue("a", **MASTER)), *workers())
    assert running(core) == (False, 2)
