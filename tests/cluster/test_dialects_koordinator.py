"""Koordinator's gang core: modes, match policies, gang groups, order and the summary routes.

Names that begin with K restate a behaviour that Koordinator's own tests pin down.
"""

import json

import pytest

from tests.support.gangs import SUMMARIES, priority_class
from tests.support.manifests import gang, member_of, node, nodes, pod, pod_group
from tests.support.waiting import eventually

SECOND = 10**9
NON_STRICT = {"mode": "NonStrict"}


def annotated(name, gpus, *, quorum=None, first=0, settings=None, **options):
    """Like `gang`, in Koordinator's annotations."""
    keys = {"name": name, "min-available": str(quorum or len(gpus)), **(settings or {})}
    annotations = {f"gang.scheduling.koordinator.sh/{key}": value for key, value in keys.items()}
    return [
        pod(f"{name}-{index}", count, annotations=annotations, **options)
        for index, count in enumerate(gpus, start=first)
    ]


def grouped(*gang_ids):
    return {"groups": json.dumps(gang_ids)}


@pytest.fixture
def summary(gangs, scheduler):
    return lambda name, **fields: gangs.summary(scheduler.service, name, **fields)


async def holding(summary, name, count):
    async def check():
        return len((await summary(name))["waitingForBindChildren"]) == count

    await eventually(check)


async def test_k1_a_gang_with_no_pod_group_is_recorded_but_not_initialised(cluster, gangs, summary):
    await cluster.create(pod("g-0", **member_of("koordinator", "g")))
    await gangs.waiting("g", "WaitingForPodGroup")
    await summary("g", hasGangInit=False, waitTime=0, gangFrom="GangFromPodAnnotation")

    group = pod_group("koordinator", "g", 2, scheduleTimeoutSeconds=10)
    created = (await cluster.create(group))["metadata"]["creationTimestamp"]
    fields = {"gangFrom": "GangFromPodGroupCrd", "waitTime": 10 * SECOND, "createTime": created}
    await summary("g", hasGangInit=True, **fields)


async def test_k2_k4_too_few_members_are_not_tried_until_the_last_comes(cluster, gangs, summary):
    await gangs.add_nodes(nodes(1, 4))
    *most, last = annotated("g", [1, 1, 1], settings=NON_STRICT)
    await cluster.create_all(most)
    await gangs.waiting("g", "WaitingForMembers", "2 of the 3")
    await summary("g", scheduleCycle=1, childrenScheduleRoundMap={}, waitingForBindChildren={})

    await cluster.create(last)
    await gangs.bound("g", 3)


async def test_k3_k7_a_strict_gang_fails_as_a_whole_and_holds_nothing(cluster, gangs, summary):
    await gangs.add_nodes(nodes(1, 3))
    await cluster.create_all(annotated("g", [1] * 4, settings={"total-number": "5"}))
    await gangs.waiting("g", "Unschedulable")
    failed = await summary("g", scheduleCycleValid=False, waitingForBindChildren={})
    rounds = dict.fromkeys(failed["children"], failed["scheduleCycle"] - 1)
    assert (failed["childrenScheduleRoundMap"], failed["totalChildrenNum"]) == (rounds, 5)

    await cluster.create(node("n2", gpus=1))
    await gangs.bound("g", 4)
    await summary("g", scheduleCycleValid=True, scheduleCycle=failed["scheduleCycle"] + 1)


async def test_k7_a_non_strict_gang_keeps_what_it_finds(cluster, gangs, summary):
    await gangs.add_nodes(nodes(1, 2))
    await cluster.create_all(annotated("g", [1, 1, 1], settings=NON_STRICT))
    await holding(summary, "g", 2)
    await cluster.create(pod("lone", 1))
    await gangs.waiting("lone", "Unschedulable")
    await gangs.waiting("g", "Unschedulable")

    await cluster.create(node("n2", gpus=1))
    await gangs.bound("g", 3)


async def test_k8_all_holds_end_together_after_the_wait_time(cluster, gangs):
    await gangs.add_nodes(nodes(1, 2))
    await cluster.create(pod("before"))
    began = (await gangs.record("before"))["at"]
    settings = NON_STRICT | {"waiting-time": "1s"}
    await cluster.create_all([*annotated("g", [1, 1, 1], settings=settings), pod("lone", 2)])

    assert (await gangs.record("lone"))["at"] > began
    assert await gangs.places("g") == {}


async def test_two_non_strict_gangs_never_block_each_other(cluster, gangs, summary):
    await gangs.add_nodes(nodes(1, 1))
    *first, last = annotated("a", [1, 1], settings=NON_STRICT)
    await cluster.create_all([*first, *annotated("b", [1, 1], settings=NON_STRICT)])
    await holding(summary, "b", 1)
    await cluster.create(last)
    await gangs.waiting("a", "Unschedulable")

    await cluster.create(node("n2", gpus=1))
    await gangs.bound("a", 2)
    await gangs.set_phases("a", "Succeeded")
    await gangs.bound("b", 2)


async def test_k5_a_gang_group_binds_together_or_not_at_all(cluster, gangs):
    await gangs.add_nodes(nodes(1, 4))
    settings = grouped(f"{cluster.namespace}/g-c", f"{cluster.namespace}/g-d")
    *most, last = annotated("g-d", [1, 1, 1], settings=settings)
    await cluster.create_all([*annotated("g-c", [1, 1], settings=settings), *most])
    await gangs.waiting("g", "WaitingForMembers", "g-d has 2 of the 3")

    await cluster.create(last)
    await gangs.waiting("g", "Unschedulable")

    await cluster.create(node("n2", gpus=1))
    await gangs.bound("g", 5)


async def test_gangs_in_two_namespaces_are_a_group_only_if_both_say_so(cluster, gangs):
    here, there = cluster.namespace, f"{cluster.namespace}-other"
    await cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": there}})
    await gangs.add_nodes(nodes(1, 2))
    await cluster.create_all(annotated("ps", [1], settings=grouped(f"{here}/ps", f"{there}/w")))
    await cluster.create_all(gang("w", [1], metadata={"namespace": there}))
    await gangs.bound("w", 1, namespace=there)
    await gangs.waiting("ps", "WaitingForMembers", f"does not name {here}/ps")

    await cluster.force_delete("Pod", "w-0", namespace=there)
    agreed = {"gang-group": f"{here}/ps"}
    await cluster.create_all(gang("w", [1, 1], settings=agreed, metadata={"namespace": there}))
    await gangs.waiting("ps", "Unschedulable")
    await gangs.waiting("w", "Unschedulable", namespace=there)

    await cluster.create(node("n2", gpus=1))
    await gangs.bound("ps", 1)
    await gangs.bound("w", 2, namespace=there)


async def test_k6_the_match_policy_decides_who_counts(cluster, gangs):
    async def add(first, count):
        for policy in ("once-satisfied", "only-waiting", "waiting-and-running"):
            options = {"quorum": 3, "first": first, "settings": {"match-policy": policy}}
            await cluster.create_all(annotated(f"g-{policy}", [0] * count, **options))

    await gangs.add_nodes(nodes(1, 8))
    await add(0, 3)
    for name in await gangs.bound("g", 9):
        if not name.endswith("-0"):
            await cluster.force_delete("Pod", name)

    await add(3, 1)
    await gangs.bound("g-once-satisfied", 2)
    await gangs.waiting("g-waiting-and-running-3", "WaitingForMembers")

    await add(4, 1)
    await gangs.bound("g-once-satisfied", 3)
    await gangs.bound("g-waiting-and-running", 3)
    await gangs.waiting("g-only-waiting-4", "WaitingForMembers")


async def test_k7_in_a_satisfied_gang_only_the_pod_that_fits_nowhere_waits(cluster, gangs):
    await gangs.add_nodes(nodes(1, 2))
    await cluster.create_all(annotated("g", [1, 1]))
    await gangs.bound("g", 2)
    await gangs.set_phases("g", "Failed")

    await cluster.create_all(annotated("g", [3, 1], first=2))
    await gangs.bound("g-3", 1)
    await gangs.waiting("g-2", "Unschedulable")


async def test_k9_the_first_member_fixes_the_settings(cluster, gangs, summary):
    await cluster.create_all(
        annotated("g", [1], quorum=2, settings=NON_STRICT | {"waiting-time": "30s"})
        + annotated("g", [1], quorum=7, first=1, settings={"waiting-time": "3000s"})
    )
    fields = {"minRequiredNumber": 2, "totalChildrenNum": 2, "waitTime": 30 * SECOND}
    await summary("g", children=gangs.pod_set("g-0", "g-1"), mode="NonStrict", **fields)


@pytest.mark.parametrize("wait", ["junk", "0", "-20s"])
async def test_k10_malformed_settings_give_the_defaults(cluster, gangs, summary, wait):
    await cluster.create_all(annotated("g", [1], quorum="xxx", settings=NON_STRICT))
    await summary("g", hasGangInit=False)

    junk = {"total-number": "1", "mode": "junk", "waiting-time": wait, "groups": "ganga,gangx"}
    await cluster.create_all(annotated("g", [1], quorum=2, first=1, settings=junk))
    fields = {"minRequiredNumber": 2, "totalChildrenNum": 2, "waitTime": 600 * SECOND}
    await summary("g", mode="Strict", gangGroup=[f"{cluster.namespace}/g"], **fields)


@pytest.mark.parametrize(("quorum", "phase"), [(1, "Scheduled"), (2, "Scheduling")])
async def test_k11_the_status_after_the_first_bind(cluster, gangs, quorum, phase):
    member = pod("g-0", nodeName="n1", **member_of("koordinator", "g"))
    await cluster.create_all([pod_group("koordinator", "g", quorum), member])

    status = await gangs.status("koordinator", "g", phase=phase, scheduled=1)
    assert status["scheduleStartTime"]


async def test_k12_order_is_priority_then_sub_priority_then_age(cluster, gangs):
    def ranked(name, label, **spec):
        return annotated(name, [1], labels={"koordinator.sh/priority": label}, **spec)[0]

    await gangs.add_nodes([])
    await cluster.create(priority_class("high", 1000))
    arrivals = [ranked("d", "junk"), ranked("e", "0"), ranked("c", "7"), ranked("b", "0x10")]
    await cluster.create_all([*arrivals, ranked("a", "0", priorityClassName="high")])
    await gangs.waiting("a", "Unschedulable")

    await cluster.create(node("n1", gpus=1))
    for name in "abcde":
        await gangs.bound(name, 1)
        await gangs.remove(name)


async def test_k13_the_summary_routes_show_live_values(cluster, gangs, scheduler, summary):
    await gangs.add_nodes(nodes(1, 8))
    gang_id, service = f"{cluster.namespace}/g", scheduler.service
    first, second = annotated("g", [1, 1])
    created = (await cluster.create(first))["metadata"]["creationTimestamp"]
    waiting = await summary("g")
    assert waiting == {
        "name": gang_id,
        "waitTime": 600 * SECOND,
        "createTime": created,
        "mode": "Strict",
        "gangMatchPolicy": "once-satisfied",
        "minRequiredNumber": 2,
        "totalChildrenNum": 2,
        "gangGroup": [gang_id],
        "children": {f"{gang_id}-0": {}},
        "pendingChildren": {f"{gang_id}-0": {}},
        "waitingForBindChildren": {},
        "boundChildren": {},
        "onceResourceSatisfied": False,
        "scheduleCycleValid": True,
        "scheduleCycle": 1,
        "childrenScheduleRoundMap": {},
        "gangFrom": "GangFromPodAnnotation",
        "hasGangInit": True,
    }
    assert json.loads((await service.get(f"{SUMMARIES}/gangs"))[1])[gang_id] == waiting

    await cluster.create(second)
    both = gangs.pod_set("g-0", "g-1")
    await summary("g", boundChildren=both, pendingChildren={}, onceResourceSatisfied=True)

    await gangs.remove("g")
    await gangs.caught_up()
    code, text = await service.get(f"{SUMMARIES}/gang/{gang_id}")
    assert (code, json.loads(text)) == (404, {"message": f"cannot find gang {gang_id}"})
    assert await service.get(f"{SUMMARIES}/gangs") == (200, "{}")
