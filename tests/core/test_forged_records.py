"""A placement record that a tenant wrote gains it nothing, and harms nobody else."""

import json

import pytest
from msgspec import structs

from muster.model.causes import Reason
from tests.support.core import Core
from tests.support.gangs import priority_class
from tests.support.manifests import gang, member_of, nodes, pod, pod_group, queue
from tests.support.workloads import in_namespace, in_queue

NOW = 1_700_000_000
OUT_OF_RANGE = {
    "a huge time": {"at": 10**400},
    "a huge negative time": {"at": -(10**400)},
    "a time past 64 bits": {"at": 2**64},
    "a huge end": {"until": 10**400, "backfill": True},
    "a huge negative end": {"until": -(10**400)},
    "a huge priority": {"priority": 10**30},
    "a priority past a float": {"priority": 10**400},
    "a huge negative priority": {"priority": -(10**400)},
    "a system priority": {"priority": 2_000_000_000},
    "a huge quorum": {"quorum": 10**400, "run": "r"},
    "a negative quorum": {"quorum": -1, "run": "r"},
    "a huge epoch": {"epoch": 10**400},
}
TEAMS = queue("a", limit=1, namespaces=["a"]), queue("b", limit=1, namespaces=["b"])


def forged(*, in_gang=False, labels=None, **fields):
    """A pod that the namespace b created on n1."""
    record = {"v": 1, "plan": "p", "epoch": 1, "at": NOW - 60, **fields}
    annotations = {"muster.dev/placement": json.dumps(record)}
    if in_gang:
        annotations |= {"muster.dev/pod-group": "g", "muster.dev/min-member": "1"}
    options = {"labels": labels, "annotations": annotations, **in_namespace("b")}
    return pod("forged", 1, nodeName="n1", **options)


@pytest.fixture(params=[False, True], ids=["running leader", "new leader"])
def core_with(request):
    def build(*manifests, **options):
        core = Core(*manifests, **options)
        if request.param:
            core.restart()
        return core

    return build


@pytest.mark.parametrize("in_gang", [False, True])
@pytest.mark.parametrize("claim", [{"priority": 9}, in_queue("owner")], ids=["preempt", "reclaim"])
@pytest.mark.parametrize("fields", OUT_OF_RANGE.values(), ids=OUT_OF_RANGE)
def test_a_pod_whose_record_is_out_of_range_is_evicted_like_any_other(fields, claim, in_gang):
    core = Core(*nodes(1, 1), queue("owner", guarantee=1), forged(in_gang=in_gang, **fields))
    core.add(pod("claimant", 1, **claim))
    assert list(core.bound) == ["claimant"]


@pytest.mark.parametrize("fields", OUT_OF_RANGE.values(), ids=OUT_OF_RANGE)
def test_other_tenants_preempt_reserve_and_start_beside_such_a_pod(fields, core_with):
    core = core_with(*nodes(2, 1), forged(**fields), pod("cheap", 1, priority=-1))
    core.add(pod("high", 1, priority=9), *gang("big", [1, 1]))
    core.wait(60)
    assert (core.released, core.cause("big-0").reason) == (["cheap"], Reason.UNSCHEDULABLE)
    core.delete("Pod", "b/forged", "high")
    assert sorted(core.bound) == ["big-0", "big-1"]


@pytest.mark.parametrize("priority", [10, 1_000_000_000])
def test_a_plain_pod_cannot_claim_a_priority_that_is_not_its_own(priority, core_with):
    core = core_with(*nodes(1, 1), forged(priority=priority))
    core.add(pod("high", 1, priority=9))
    assert list(core.bound) == ["high"]


@pytest.mark.parametrize("years", [1, 1000])
def test_a_start_in_the_future_does_not_extend_the_minimum_run_time(years, core_with):
    config = {"configurations": [{"name": "preempt", "arguments": {"minRunTime": "10m"}}]}
    core = core_with(*nodes(1, 1), forged(at=NOW + years * 365 * 86400), config=config)
    core.add(pod("high", 1, priority=9))
    core.wait(601)
    assert list(core.bound) == ["high"]


CLAIMS_A = {
    "record": forged(queue="a"),
    "record of a gang": forged(queue="a", in_gang=True, run="r"),
    "record and label": forged(queue="a", **in_queue("a")),
    "label": pod("forged", 1, nodeName="n1", **in_queue("a"), **in_namespace("b")),
}


@pytest.mark.parametrize("queues_first", [False, True])
@pytest.mark.parametrize("claim", CLAIMS_A.values(), ids=CLAIMS_A)
def test_a_pod_that_claims_a_forbidden_queue_is_charged_to_its_own(claim, queues_first, core_with):
    core = core_with(*nodes(3, 1), *((*TEAMS, claim) if queues_first else (claim, *TEAMS)))
    core.add(pod("honest", 1, **in_namespace("a")), pod("more", 1, **in_namespace("b")))
    assert sorted(core.bound) == ["a/honest", "b/forged"]
    assert core.cause("b/more").reason is Reason.WAITING_FOR_QUOTA


def test_a_pod_cannot_shelter_under_another_teams_guarantee(core_with):
    tree = queue("a", guarantee=1, namespaces=["a"]), queue("c", guarantee=1, namespaces=["c"])
    core = core_with(*nodes(1, 1), *tree, forged(queue="a"))
    core.add(pod("mine", 1, **in_namespace("c")))
    assert list(core.bound) == ["c/mine"]


@pytest.mark.parametrize("fields", OUT_OF_RANGE.values(), ids=OUT_OF_RANGE)
def test_a_record_that_is_out_of_range_is_ignored_whole(fields):
    core = Core(*nodes(2, 1), queue("open", limit=1), forged(queue="open", **fields))
    core.add(pod("honest", 1, **in_queue("open")))
    assert "honest" in core.bound


def test_a_record_keeps_the_queue_that_its_namespace_may_use():
    core = Core(*nodes(2, 1), queue("open", limit=1), pod("first", 1, **in_queue("open")))
    core.patch("Pod", "first", {"metadata": {"labels": {"muster.dev/queue": None}}})
    core.restart()
    core.add(pod("second", 1, **in_queue("open")))
    assert core.cause("second").reason is Reason.WAITING_FOR_QUOTA


def test_a_record_keeps_the_priority_that_a_pod_group_gave():
    group = pod_group("volcano", "g", 1, priorityClassName="high")
    member = pod("member", 1, **member_of("volcano", "g"))
    core = Core(*nodes(1, 1), priority_class("high", 100), group, member)
    core.restart()
    core.add(pod("middling", 1, priority=50))
    assert (list(core.bound), core.released) == (["member"], [])


@pytest.mark.parametrize(
    "claim",
    [
        forged(queue="ghost"),
        pod("forged", 1, nodeName="n1", **in_queue("ghost"), **in_namespace("b")),
    ],
    ids=["record", "label"],
)
def test_a_pod_that_names_a_missing_queue_is_charged_to_its_own(claim, core_with):
    core = core_with(*nodes(2, 1), *TEAMS, claim)
    core.add(pod("more", 1, **in_namespace("b")))
    assert core.cause("b/more").reason is Reason.WAITING_FOR_QUOTA


@pytest.mark.parametrize(("rival", "evicted"), [(50, False), (200, True)])
def test_a_record_keeps_its_rank_when_its_priority_class_is_deleted(rival, evicted):
    group = pod_group("volcano", "g", 1, priorityClassName="high")
    member = pod("member", 1, **member_of("volcano", "g"))
    core = Core(*nodes(1, 1), priority_class("high", 100), group, member)
    core.delete("PriorityClass", "high")
    core.restart()
    core.add(priority_class("rival", rival), pod("rival", 1, priority=rival))
    assert core.released == ["member"] * evicted


def test_a_missing_priority_class_gains_no_more_than_the_highest_that_exists(core_with):
    group = pod_group("volcano", "g", 1, priorityClassName="ghost", **in_namespace("b"))
    claim = forged(in_gang=True, priority=1_000_000_000)
    core = core_with(*nodes(1, 1), priority_class("top", 9), group, claim)
    assert [each.priority for each in core.state.views.pods.values()] == [9]


def test_a_record_loses_only_the_queue_that_has_shut_its_namespace_out():
    keys = {"annotations": {"muster.dev/max-runtime": "1h"}, **in_queue("a")}
    core = Core(*nodes(1, 1), queue("a"), pod("p", 1, **keys))
    (before,) = core.state.views.pods.values()
    core.patch("Queue", "a", {"spec": {"namespaces": ["other"]}})
    core.restart()
    (after,) = core.state.views.pods.values()
    assert after.placement == structs.replace(before.placement, queue="default")
