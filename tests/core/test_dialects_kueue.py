"""Muster beneath Kueue, which admits jobs and may pin their pods."""

import json
import re
from pathlib import Path

import pytest
import yaml

from muster.model.causes import Reason
from muster.state.effects import MarkJob, SuspendJob
from tests.support.core import Core
from tests.support.dialects import KUEUE, kueue_pods, pinned_to, racked, racks_of
from tests.support.manifests import gang, nodes, owned_by, pod, queue, queued_job
from tests.support.operators import IN_ORDER, job_set, lws, role
from tests.support.owned import cluster, group_of, jobs_of

LAYERS = f"{KUEUE}/podset-slice-required-topology-constraints"
SLICES = {f"{KUEUE}/podset-slice-required-topology": "rack", f"{KUEUE}/podset-slice-size": "2"}
ONE_RACK = {f"{KUEUE}/podset-required-topology": "rack"}


def layers(*sizes):
    return {LAYERS: json.dumps([{"topology": "rack", "size": size} for size in sizes])}


def test_a_pod_group_is_a_gang():
    core = Core(*nodes(1, 3), *kueue_pods("g", 4))
    assert core.bound == {}
    core.add(nodes(2, 1)[1])
    assert len(core.bound) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"annotations": {f"{KUEUE}/pod-group-fast-admission": "true"}},
        {"metadata": owned_by("StatefulSet", "g")},
    ],
)
def test_a_group_whose_pods_come_in_turn_is_no_gang(options):
    assert [*Core(*nodes(1, 4), kueue_pods("g", 4, **options)[0]).bound] == ["g-0"]


@pytest.mark.parametrize(
    ("annotations", "reason", "words"),
    [
        ({f"{KUEUE}/pod-group-total-count": "four"}, Reason.INVALID, "total-count is invalid"),
        ({f"{KUEUE}/podset-slice-required-topology": "rack"}, Reason.INVALID, "podset-slice-size"),
        (SLICES | {f"{KUEUE}/podset-slice-size": "3"}, Reason.INVALID, "does not divide"),
        ({LAYERS: "[1]"}, Reason.INVALID, "not a JSON array"),
        (layers(4, 2), Reason.UNSUPPORTED, f"2 layers in the annotation {LAYERS}"),
    ],
)
def test_a_group_that_cannot_be_honoured_says_why(annotations, reason, words):
    core = Core(*racked(a1=5), *kueue_pods("g", 4, annotations=annotations), pod("other", 1))
    assert [*core.bound] == ["other"]
    assert core.cause("g-0").reason is reason
    assert words in core.cause("g-0").message


@pytest.mark.parametrize("annotations", [SLICES, ONE_RACK, layers(4, 2)])
def test_a_gang_goes_where_kueue_pins_it_once_the_last_gate_is_lifted(annotations):
    gates = [{"name": f"{KUEUE}/topology"}]
    pods = kueue_pods("g", 4, annotations=annotations, schedulingGates=gates)
    core = Core(*racked(a1=4, a2=1, a3=1, a4=1), *pods)
    pins = {"g-0": "a2-0", "g-1": "a1-3", "g-2": "a4-0", "g-3": "a3-0"}
    for name, node in pins.items():
        assert core.bound == {}
        assert core.cause("g-0") is None or core.cause("g-0").reason is Reason.WAITING_FOR_MEMBERS
        core.patch("Pod", name, pinned_to(node))
    assert core.bound == pins


def test_pod_sets_that_are_pinned_to_racks_need_not_share_one():
    pods = kueue_pods("g", 2, annotations=ONE_RACK)
    for manifest, rack in zip(pods, "12", strict=True):
        manifest["spec"]["nodeSelector"] = {"block": "a", "rack": rack}
    assert racks_of(Core(*racked(a1=2, a2=2), *pods).bound) == {"a1", "a2"}


@pytest.mark.parametrize(
    ("annotations", "racks"), [(SLICES, {"a2", "a4"}), (layers(2), {"a2", "a4"}), (ONE_RACK, set())]
)
def test_the_annotations_hold_for_pods_that_are_not_pinned(annotations, racks):
    pods = kueue_pods("g", 4, annotations=annotations, nodeSelector={"block": "a"})
    core = Core(*racked(a1=1, a2=3, a3=1, a4=2), *pods)
    assert racks_of(core.bound) == racks
    assert len({core.bound.get(f"g-{at}", "")[:2] for at in (0, 1)}) == 1


@pytest.mark.parametrize(
    "patch",
    [
        {"metadata": {"labels": {f"{KUEUE}/queue-name": "main"}}},
        {"metadata": {"annotations": {f"{KUEUE}/queue-name": "main"}}},
        {"metadata": {"labels": {f"{KUEUE}/prebuilt-workload-name": "w"}}},
        {"spec": {"managedBy": f"{KUEUE}/multikueue"}},
    ],
)
@pytest.mark.parametrize("evicted", [False, True])
def test_a_job_of_kueues_is_never_resumed_or_marked(patch, evicted):
    marks = {"uid": "u", "annotations": {"muster.dev/evicted": "u 0"} if evicted else {}}
    core = Core(*nodes(1, 1), queue("a", limit=0), queued_job("j", "a", metadata=marks))
    core.effects.clear()
    core.patch("Job", "j", patch)
    core.patch("Queue", "a", {"spec": {"limit": None}})
    core.restart()
    core.patch("Job", "j", {"spec": {"suspend": False}})
    assert core.emitted(MarkJob) + core.emitted(SuspendJob) == []


def test_a_leader_worker_set_is_a_gang_whose_later_stage_is_left_to_kueue():
    owner = lws("s", 1, 3, startupPolicy="LeaderReady")
    owner["metadata"]["labels"] = {f"{KUEUE}/queue-name": "main"}
    template = owner["spec"]["leaderWorkerTemplate"]["workerTemplate"]
    template["metadata"]["annotations"] |= layers(2, 1)
    leader, *workers = group_of(owner, annotations={f"{KUEUE}/pod-group-total-count": "3"})
    for each in (leader, *workers):
        each["metadata"]["labels"][f"{KUEUE}/pod-group-name"] = "s-0-group"
        each["spec"]["schedulingGates"] = [{"name": f"{KUEUE}/topology"}]
    core = cluster(*racked(a1=4), owner, leader)
    core.patch("Pod", "s-0", pinned_to("a1-3"))
    assert (core.bound, [*core.state.views.holds()]) == ({"s-0": "a1-3"}, [])
    core.add(*workers)
    core.patch("Pod", "s-0-1", pinned_to("a1-0"))
    assert len(core.bound) == 1
    core.patch("Pod", "s-0-2", pinned_to("a1-2"))
    assert core.bound == {"s-0": "a1-3", "s-0-1": "a1-0", "s-0-2": "a1-2"}


def test_a_job_set_holds_no_room_that_kueue_may_pin_another_pod_to():
    owner = job_set("j", role("first", 2), role("second", 2), **IN_ORDER)
    owner["metadata"]["labels"] = {f"{KUEUE}/queue-name": "main"}
    core = cluster(*nodes(1, 4), owner, *jobs_of(owner, "first"))
    core.restart()
    assert (len(core.bound), [*core.state.views.holds()]) == (2, [])
    core.add(pod("other", 1))
    core.add(*jobs_of(owner, "second"))
    assert len(core.bound) == 3


def documented_config():
    page = (Path(__file__).parents[2] / "docs/kueue.md").read_text()
    return yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])["config"]


@pytest.mark.parametrize("beneath_kueue", [True, False])
def test_the_documented_setting_leaves_quota_and_eviction_to_kueue(beneath_kueue):
    def core(*manifests):
        return Core(*manifests, config=documented_config() if beneath_kueue else None)

    def of(team, name, gpus):
        return gang(name, gpus, settings={"queue": team})

    shared = core(*nodes(1, 4), *kueue_pods("g", 4, priority=5))
    assert len(shared.bound) == 4
    shared.add(*kueue_pods("urgent", 4, priority=10))
    shared.wait(600)
    assert len(shared.released) == (0 if beneath_kueue else 4)

    full = core(*nodes(1, 4), queue("a"), queue("b", guarantee=4), *of("a", "old", [4]))
    full.add(*of("b", "new", [4]))
    full.wait(600)
    assert full.released == ([] if beneath_kueue else ["old-0"])

    busy = core(*nodes(1, 4), pod("old", 1))
    busy.add(*gang("big", [4]))
    busy.wait(60)
    assert bool([*busy.state.views.holds()]) is not beneath_kueue
