"""Staged jobs with `--gangs-from-owners`, on a full cluster that teams share."""

import json

import pytest

from muster.simulator.simulation import Simulation
from muster.state import events
from tests.support.manifests import node, nodes, pod, queue
from tests.support.operators import (
    EXCLUSIVE_GROUPS,
    EXCLUSIVE_JOBS,
    IN_ORDER,
    job_set,
    kubeflow_job,
    lws,
    ray_group,
    ray_job,
    role,
    slow,
    train_job,
)

SLOW = slow(seconds=600)
RESTARTS = {"failurePolicy": {"maxRestarts": 9}}
RACK = nodes(2, 2, labels={"rack": "a"})
TEAMS = [queue("a", guarantee=0), queue("b", guarantee=4)]
FRAGILE = {"backoffLimit": 0}
MPI = {"Launcher": 1, "Worker": 3}

# Each is called x and needs four GPUs. It comes with how many pods start before its second stage.
STAGED = {
    "InOrder": (
        job_set(
            "x", role("a", 1, SLOW, **FRAGILE), role("b", 3, **FRAGILE), **IN_ORDER, **RESTARTS
        ),
        1,
    ),
    "Ready": (
        job_set(
            "x",
            role("a", 3, SLOW, **FRAGILE),
            role("b", after={"a": "Ready"}, **FRAGILE),
            **RESTARTS,
        ),
        3,
    ),
    "LeaderReady": (lws("x", 1, 4, leader=SLOW, startupPolicy="LeaderReady"), 1),
    "WaitForWorkersReady": (
        kubeflow_job("MPIJob", "x", MPI, SLOW, launcherCreationPolicy="WaitForWorkersReady"),
        3,
    ),
}
EXCLUSIVE = {
    "exclusive Job": job_set(
        "x", role("a", 4, **FRAGILE), annotations={EXCLUSIVE_JOBS: "rack"}, **RESTARTS
    ),
    "exclusive group": lws("x", 1, 4, annotations={EXCLUSIVE_GROUPS: "rack"}),
}
ALL = {name: manifest for name, (manifest, _) in STAGED.items()} | EXCLUSIVE
staged = pytest.mark.parametrize(("job", "first"), STAGED.values(), ids=STAGED)
every = pytest.mark.parametrize("job", ALL.values(), ids=ALL)


def at(minutes, manifest, team=None):
    """The manifest, created at this time and in this queue."""
    metadata = manifest["metadata"] | {"creationTimestamp": f"1970-01-01T00:{minutes:02}:00Z"}
    metadata["labels"] = metadata["labels"] | ({"muster.dev/queue": team} if team else {})
    return manifest | {"metadata": metadata}


def lasting(minutes, name, gpus, **options):
    return pod(name, gpus, annotations={"muster.dev/simulated-runtime": f"{minutes}m"}, **options)


@pytest.fixture
def minutes(muster):
    """When each pod was bound, in order, by the first letter of its name. None is never."""

    def run(*manifests, args=()):
        data = json.dumps(manifests).encode()
        ended = muster("simulate", "--gangs-from-owners", "-f-", "-ojson", *args, stdin=data)
        assert ended.returncode == 0, ended.stderr
        found = {}
        for each in json.loads(ended.stdout)["pods"]:
            if each["node"] or not each["reason"].startswith(("OperatorDeleted", "JobFailed")):
                seconds = each["boundAtSeconds"]
                found.setdefault(each["name"][0], []).append(seconds and seconds // 60)
        return found

    return run


@staged
def test_a_job_starts_once_all_its_stages_fit(minutes, job, first):
    found = minutes(*RACK, at(0, lasting(5, "old", 1)), at(1, job))
    assert found["x"] == [5] * first + [15] * (4 - first)


@staged
def test_held_room_is_kept_from_a_peer(minutes, job, first):
    found = minutes(*RACK, at(0, job), at(1, pod("peer", 1)))
    assert found == {"x": [0] * first + [10] * (4 - first), "p": [None]}


@staged
def test_held_room_is_kept_through_a_change_of_leader(minutes, monkeypatch, job, first):
    def run(self, objects, run=Simulation.run):
        self._schedule(120, events.LeadershipLost())
        self._schedule(130, events.LeadershipGained(epoch=1))
        return run(self, objects)

    monkeypatch.setattr(Simulation, "run", run)
    found = minutes(*RACK, at(0, job), at(1, pod("peer", 1)))
    assert found == {"x": [0] * first + [10] * (4 - first), "p": [None]}


@staged
def test_room_is_held_no_longer_than_max_hold_time(minutes, tmp_path, job, first):
    config = "configurations: [{name: allocate, arguments: {maxHoldTime: 3m}}]"
    (tmp_path / "config.yaml").write_text(config)
    peer = at(1, lasting(9, "peer", 1))
    found = minutes(*RACK, at(0, job), peer, args=["--config=config.yaml"])
    assert found == {"x": [0] * first + [12] * (4 - first), "p": [3]}


@every
def test_all_stages_count_against_the_queues_limit(minutes, job):
    assert set(minutes(*RACK, queue("a", limit=3), at(0, job, "a"))["x"]) == {None}


@staged
def test_held_room_counts_against_the_queues_limit(minutes, job, first):
    found = minutes(*nodes(1, 8), queue("a", limit=4), at(0, job, "a"), at(1, pod("peer", 1), "a"))
    assert found == {"x": [0] * first + [10] * (4 - first), "p": [None]}


@every
def test_a_team_reclaims_room_for_every_stage_at_once(minutes, job):
    borrowers = (at(0, pod(f"old-{n}", 1), "a") for n in range(4))
    late = at(6, pod("late", 1), "a")
    found = minutes(*RACK, *TEAMS, *borrowers, at(5, job, "b"), late)
    assert (len(found["x"]), found["x"][0], found["l"]) == (4, 5, [None])
    assert set(found["x"]) <= {5, 15}


@every
@pytest.mark.parametrize("when", [5, 20], ids=["between stages", "whole"])
def test_a_job_that_is_reclaimed_starts_again_whole(minutes, job, when):
    owner = (at(when, lasting(15, f"owner-{n}", 2), "b") for n in range(2))
    found = minutes(*RACK, *TEAMS, at(0, job, "a"), *owner)
    assert found["o"] == [when] * 2
    again = [each for each in found["x"] if each is None or each >= when]
    assert (len(again), again[0]) == (4, when + 15)
    assert None not in again


@every
def test_two_staged_jobs_never_split_the_room(minutes, job):
    rival = job | {"metadata": job["metadata"] | {"name": "y"}}
    found = minutes(*RACK, at(0, job), at(0, rival))
    assert sorted(sum(each is not None for each in found[name]) for name in "xy") == [0, 4]


def test_a_stage_behind_complete_holds_nothing(minutes):
    roles = role("data", 1, lasting(10, "", 1)), role("node", after={"data": "Complete"})
    jobs = (at(0, each) for each in train_job("x", 4, *roles))
    assert minutes(*RACK, *jobs, at(1, lasting(14, "peer", 2))) == {"x": [0, *[15] * 4], "p": [1]}


def exclusive_stages(name):
    later = role("b", 2, after={"a": "Ready"})
    return job_set(name, role("a", 2, SLOW), later, annotations={EXCLUSIVE_JOBS: "rack"})


def exclusive_blocks(name):
    keys = {"leaderworkerset.sigs.k8s.io/subgroup-exclusive-topology": "rack"}
    blocks = {"subGroupPolicy": {"subGroupSize": 2}}
    return lws(name, 1, 4, leader=SLOW, group=blocks, startupPolicy="LeaderReady", annotations=keys)


@pytest.mark.parametrize("build", [exclusive_stages, exclusive_blocks])
def test_a_later_stage_that_needs_a_rack_to_itself_has_one_held(minutes, build):
    assert minutes(*RACK, at(0, build("x"))) == {"x": [None]}
    racks = [node(name, labels={"rack": name}) for name in "abc"]
    found = minutes(*racks, at(0, build("x")), at(1, build("y")))
    assert (len(found["x"]), max(found["x"]), found["y"]) == (4, 10, [None])


BRIEF = lasting(10, "", 1)
SUSPENDED = {
    "JobSet": lambda name: [job_set(name, role("a", 1, BRIEF), role("b", 1, BRIEF), suspend=True)],
    "TrainJob": lambda name: train_job(name, 2, role("node", 1, BRIEF), suspend=True),
    "PyTorchJob": lambda name: [
        kubeflow_job("PyTorchJob", name, {"Worker": 2}, BRIEF, runPolicy={"suspend": True})
    ],
    "RayJob": lambda name: [
        ray_job(
            name,
            ray_group("g", 2),
            submitter=lasting(10, "", 0),
            shutdownAfterJobFinishes=True,
            suspend=True,
        )
    ],
}


@pytest.mark.parametrize("build", SUSPENDED.values(), ids=SUSPENDED)
def test_suspended_owners_are_resumed_in_turn(minutes, build):
    jobs = [at(when, each, "a") for when, name in ((1, "x"), (2, "y")) for each in build(name)]
    found = minutes(*RACK, queue("a", limit=2), at(0, pod("clock")), *jobs)
    assert (set(found["x"]), set(found["y"])) == ({1}, {11})


def test_an_owner_that_is_never_resumed_is_named_with_the_cause(muster):
    manifests = [*RACK, queue("a", limit=1), at(0, *SUSPENDED["JobSet"]("x"), "a")]
    ended = muster("simulate", "--gangs-from-owners", "-f-", stdin=json.dumps(manifests).encode())
    assert ended.stderr.startswith("muster: JobSet default/x stays suspended, and so has no pods. ")
    assert "limit" in ended.stderr
