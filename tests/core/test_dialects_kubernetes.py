"""Kubernetes' own PodGroup, in each of its versions."""

import pytest

from muster.kube.dialects.membership import ADAPTERS
from muster.model.causes import Reason
from muster.state.effects import ReportProgress
from tests.support.core import Core
from tests.support.dialects import custom, racked, racks_of
from tests.support.gangs import priority_class
from tests.support.manifests import gang, nodes, pod
from tests.support.operators import job_set, role
from tests.support.owned import cluster, jobs_of, only

IN_G = {"schedulingGroup": {"podGroupName": "g"}}


def group(min_count=None, version="v1beta1", **spec):
    policy = {"basic": {}} if min_count is None else {"gang": {"minCount": min_count}}
    spec = {"schedulingPolicy": policy, **spec}
    return custom(f"scheduling.k8s.io/{version}", "PodGroup", "g", spec)


def members(count, **options):
    return [pod(f"g-{at}", 1, **IN_G, **options) for at in range(count)]


@pytest.mark.parametrize("version", ["v1alpha2", "v1alpha3", "v1beta1"])
def test_pods_wait_for_their_pod_group_and_start_once_its_minimum_fits(version):
    core = Core(*nodes(1, 3), *members(4))
    assert core.cause("g-0").reason is Reason.WAITING_FOR_POD_GROUP
    core.add(group(4, version))
    assert (core.bound, core.cause("g-0").reason) == ({}, Reason.UNSCHEDULABLE)
    core.patch("PodGroup", "g", {"spec": {"schedulingPolicy": {"gang": {"minCount": 3}}}})
    assert len(core.bound) == 3


@pytest.mark.parametrize("group_first", [True, False])
@pytest.mark.parametrize(
    ("pods", "bound", "reason"),
    [
        (members(4), 3, Reason.UNSCHEDULABLE),
        (gang("g", [1] * 4, **IN_G), 0, Reason.UNSCHEDULABLE),
        (gang("g", [1] * 4, quorum=2, **IN_G), 3, Reason.UNSCHEDULABLE),
        (members(4, annotations={"muster.dev/mode": "Strict"}), 0, Reason.INVALID),
    ],
    ids=["plain", "a gang", "an elastic gang", "a mistake"],
)
def test_pods_of_a_basic_pod_group_are_as_if_they_named_none(pods, bound, reason, group_first):
    core = Core(*nodes(1, 3))
    core.add_in_turn(*([group(), *pods] if group_first else [*pods, group()]))
    for _ in range(2):
        assert (len(core.bound), core.cause("g-3").reason) == (bound, reason)
        assert all(each.key.dialect != "kubernetes" for each in core.state.views.gangs())
        core.restart()


def test_unbound_pods_follow_a_basic_pod_group_that_is_replaced():
    core = Core(*nodes(1, 1), group(), *members(3))
    core.delete("PodGroup", "g")
    assert core.cause("g-1").reason is Reason.WAITING_FOR_POD_GROUP
    core.add(group(2), nodes(2, 1)[1])
    assert [*core.bound] == ["g-0"]
    core.add(nodes(3, 1)[2])
    assert len(core.bound) == 3


@pytest.mark.parametrize("in_template", [True, False])
def test_an_owner_makes_the_gang_of_pods_with_a_basic_pod_group(in_template):
    owner = job_set("j", role("w", 4, pod("", 1, **(IN_G if in_template else {}))))
    made = jobs_of(owner)
    for each in only("Pod", made):  # As the Job controller does it.
        each["spec"] |= IN_G
    core = cluster(*nodes(1, 3), owner, *made)
    core.add(group())
    assert (core.bound, core.cause("j-w-0-0").reason) == ({}, Reason.UNSCHEDULABLE)
    core.add(nodes(2, 1)[1])
    assert len(core.bound) == 4


def test_an_owners_gang_does_not_wait_for_a_role_that_is_a_gang_of_its_own():
    owner = job_set("j", role("a", 2), role("b", 2, pod("", 1, **IN_G)))
    core = cluster(*nodes(1, 3), owner, *jobs_of(owner))
    assert core.bound == {}
    core.add(group(4))
    assert sorted(core.bound) == ["j-a-0-0", "j-a-0-1"]


def test_a_gang_policy_beats_the_gang_that_annotations_name():
    assert Core(*nodes(1, 3), group(4), *gang("h", [1] * 4, quorum=1, **IN_G)).bound == {}


@pytest.mark.parametrize(("min_count", "bound"), [(3, 3), (None, 3), (4, 0)])
def test_members_share_the_topology_key(min_count, bound):
    constraints = {"topology": [{"key": "block"}]}
    pods = group(min_count, schedulingConstraints=constraints), *members(4)
    core = Core(*racked(a1=2, b1=3), *pods)
    assert len(core.bound) == bound
    assert racks_of(core.bound) <= {"b1"}


@pytest.mark.parametrize(
    ("version", "mode", "evicted"),
    [
        ("v1beta1", {"all": {}}, 4),
        ("v1alpha2", "PodGroup", 4),
        ("v1beta1", {"single": {}}, 1),
        ("v1alpha2", "Pod", 1),
    ],
)
def test_the_disruption_mode_says_whether_members_are_spare(version, mode, evicted):
    core = Core(*nodes(1, 4), group(2, version, disruptionMode=mode), *members(4))
    core.add(pod("urgent", 1, priority=10))
    assert "urgent" in core.bound
    assert len(core.released) == evicted


@pytest.mark.parametrize(
    ("spec", "evicts"),
    [
        ({}, False),
        ({"priorityClassName": "high"}, True),
        ({"priorityClassName": "deleted", "priority": 10}, True),
        ({"priorityClassName": "high", "preemptionPolicy": "Never"}, False),
    ],
)
def test_the_pod_group_gives_the_priority(spec, evicts):
    core = Core(*nodes(1, 2), priority_class("high", 10), pod("old", 2, priority=5))
    core.add(group(2, **spec), *members(2))
    assert core.released == ["old"] * evicts
    core.restart()
    core.add(pod("later", 2, priority=5))
    assert sorted(core.bound) == (["g-0", "g-1"] if evicts else ["old"])


@pytest.mark.parametrize(
    ("manifest", "reason", "words"),
    [
        (group(0), Reason.INVALID, "minCount is 0"),
        (group(10**6), Reason.INVALID, "20,000 members"),
        (group(schedulingPolicy={}), Reason.INVALID, "either basic or gang"),
        (group(1, disruptionMode={"some": {}}), Reason.INVALID, "disruptionMode"),
        (group(1, parentCompositePodGroupName="p"), Reason.UNSUPPORTED, "CompositePodGroup"),
        (group(parentCompositePodGroupName="p"), Reason.UNSUPPORTED, "CompositePodGroup"),
        (group(1, resourceClaims=[{"name": "c"}]), Reason.UNSUPPORTED, "resourceClaims"),
    ],
)
def test_a_pod_group_that_cannot_be_honoured_holds_back_only_its_pods(manifest, reason, words):
    core = Core(*nodes(1, 2), manifest, *members(1), pod("other", 1))
    assert [*core.bound] == ["other"]
    assert core.cause("g-0").reason is reason
    assert words in core.cause("g-0").message


@pytest.mark.parametrize(
    ("version", "name"),
    [("v1alpha2", "PodGroupScheduled"), ("v1beta1", "PodGroupInitiallyScheduled")],
)
def test_the_condition_turns_true_and_stays_so(version, name):
    adapter = ADAPTERS["kubernetes"].at(f"scheduling.k8s.io/{version}")

    def written():
        last = core.emitted(ReportProgress)[-1]
        core.patch("PodGroup", "g", {"status": adapter.report(last.group, last.progress, 0).status})
        (condition,) = core.objects["PodGroup", "g"]["status"]["conditions"]
        return condition["type"], condition["status"], condition["reason"]

    core = Core(*nodes(1, 1), group(2, version), *members(2))
    assert written() == (name, "False", "Unschedulable")
    core.add(nodes(2, 1)[1])
    assert written() == (name, "True", "Scheduled")
    core.delete("Pod", "g-0")
    assert written() == (name, "True", "Scheduled")
