"""Placement and PodGroup status under Gödel's, scheduler-plugins' and Volcano's keys.

A test whose name begins with a letter and a number restates a behaviour that upstream's own tests
pin down: G for Gödel, S for scheduler-plugins, V for Volcano.
"""

import pytest

from tests.support.gangs import SUMMARIES, kind_of, priority_class
from tests.support.manifests import APIS, member_of, node, nodes, owned_by, pod, pod_group
from tests.support.waiting import eventually

PLUGINS = "scheduler-plugins"
LOCK = "godel.bytedance.com/podgroup-final-op-lock"
# Makes a PodGroup Muster's before it has any pods.
OURS = {"muster.dev/mode": "Strict"}


def members(dialect, name, count, gpus=0, *, first=0, **options):
    keys = member_of(dialect, name)
    return [pod(f"{name}-{at}", gpus, **keys, **options) for at in range(first, first + count)]


def group_and_members(dialect, name, count, gpus=0, **options):
    return [pod_group(dialect, name, count), *members(dialect, name, count, gpus, **options)]


def memory(amount):
    return {"requests": {"memory": amount}}


def phases_of(status):
    return [each["phase"] for each in status["conditions"]]


# In every dialect


async def test_a_gang_waits_for_its_pod_group_then_its_members_then_room(cluster, gangs):
    await gangs.add_nodes(nodes(1, 1))
    for dialect in APIS:
        await cluster.create_all(members(dialect, f"g-{dialect}", 1, 1))
    await gangs.waiting("g", "WaitingForPodGroup", "does not exist")

    await cluster.create_all(pod_group(dialect, f"g-{dialect}", 2) for dialect in APIS)
    await gangs.waiting("g", "WaitingForMembers", "1 of the 2")

    for dialect in APIS:
        await cluster.create_all(members(dialect, f"g-{dialect}", 1, 1, first=1))
    await gangs.waiting("g", "Unschedulable")

    await cluster.create(node("n2", gpus=7))
    await gangs.bound("g", 8)


async def test_musters_key_takes_its_size_from_any_pod_group(cluster, gangs):
    await gangs.add_nodes(nodes(1, 8))
    for dialect in APIS:
        name = f"g-{dialect}"
        await cluster.create_all([pod_group(dialect, name, 2), *members("muster", name, 1)])
    await gangs.waiting("g", "WaitingForMembers", "1 of the 2")

    for dialect, phase in zip(
        APIS, ["Scheduled", "Scheduled", "Scheduling", "Running"], strict=True
    ):
        await cluster.create_all(members("muster", f"g-{dialect}", 1, first=1))
        await gangs.status(dialect, f"g-{dialect}", phase=phase)
    await gangs.bound("g", 8)


async def test_another_schedulers_pod_group_is_never_touched(cluster, gangs, scheduler):
    await gangs.add_nodes(nodes(1, 8))
    for dialect in APIS:
        await cluster.create_all(members(dialect, f"theirs-{dialect}", 1, scheduler="other"))
    await gangs.caught_up()
    untouched = await cluster.create_all(
        [
            *(pod_group(each, f"theirs-{each}", 1, annotations=OURS) for each in APIS),
            # Only Volcano's usual name is one of this scheduler's.
            *(pod_group(each, "empty", 1) for each in APIS if each != "volcano"),
        ]
    )

    await cluster.create_all(pod_group(each, "ours", 1, annotations=OURS) for each in APIS)
    for dialect in APIS:
        await gangs.status(dialect, "ours", phase="Inqueue" if dialect == "volcano" else "Pending")

    for each in untouched:
        assert await cluster.get(f"{each['apiVersion']}/PodGroup", each["metadata"]["name"]) == each
    assert await gangs.places("theirs") == {}
    assert "theirs" not in (await scheduler.service.get(f"{SUMMARIES}/gangs"))[1]


@pytest.mark.parametrize("dialect", ["godel", "volcano"])
async def test_a_pod_groups_priority_class_orders_its_gang(cluster, gangs, dialect):
    await gangs.add_nodes([])
    await cluster.create_all(
        [
            priority_class("high", 1000),
            *group_and_members(dialect, "old", 2, 1),
            pod_group(dialect, "urgent", 2, priorityClassName="high"),
            *members(dialect, "urgent", 2, 1),
        ]
    )
    await gangs.waiting("urgent", "Unschedulable")

    await cluster.create(node("n1", gpus=2))
    await gangs.bound("urgent", 2)
    assert await gangs.places("old") == {}


# scheduler-plugins


@pytest.mark.parametrize("interleaved", [False, True])
async def test_s1_only_the_gang_that_fits_binds(cluster, gangs, interleaved):
    await gangs.add_nodes([node("n1", memory="300")])
    pods = members(PLUGINS, "b", 4, **memory(100)) + members(PLUGINS, "a", 3, **memory(50))
    if interleaved:
        pods.sort(key=lambda each: each["metadata"]["name"][-1])
    await cluster.create_all([pod_group(PLUGINS, "b", 4), pod_group(PLUGINS, "a", 3), *pods])

    await gangs.bound("a", 3)
    await gangs.waiting("b", "Unschedulable")


async def test_s2_a_gang_with_too_few_members_holds_nothing(cluster, gangs):
    await gangs.add_nodes([node("n1", memory="300")])
    await cluster.create_all([pod_group(PLUGINS, "g", 4), *members(PLUGINS, "g", 3, **memory(100))])
    await gangs.waiting("g", "WaitingForMembers")

    await cluster.create_all(pod(f"plain-{at}", **memory(100)) for at in range(2))
    await gangs.bound("plain", 2)
    assert await gangs.places("g") == {}


async def test_s3_the_gang_of_higher_priority_goes_first(cluster, gangs):
    await gangs.add_nodes([])
    await cluster.create_all(
        [
            priority_class("mid", 100),
            priority_class("high", 1000),
            *group_and_members(PLUGINS, "mid", 3, priorityClassName="mid", **memory(100)),
            *group_and_members(PLUGINS, "high", 3, priorityClassName="high", **memory(50)),
        ]
    )
    await gangs.waiting("high", "Unschedulable")

    await cluster.create(node("n1", memory="300"))
    await gangs.bound("high", 3)
    assert await gangs.places("mid") == {}


async def test_s4_unlike_upstream_a_success_of_the_same_pod_group_counts(cluster, gangs):
    await gangs.add_nodes(nodes(1, 6))
    await cluster.create_all(group_and_members(PLUGINS, "g", 6, 1))
    first, *others = await gangs.bound("g", 6)
    await cluster.set_phase(first, "Succeeded")
    for name in others:
        await cluster.force_delete("Pod", name)

    await cluster.create_all(members(PLUGINS, "g", 5, 1, first=6))
    await gangs.bound("g", 6)


async def test_s5_a_gang_that_cannot_fit_starves_nobody(cluster, gangs):
    await gangs.add_nodes(node(f"n{at}", cpu=cpu) for at, cpu in enumerate("6222"))
    await cluster.create_all(group_and_members(PLUGINS, "large", 6, requests={"cpu": 4}))
    await cluster.create_all(group_and_members(PLUGINS, "small", 1, requests={"cpu": 2}))

    await gangs.bound("small", 1)
    await gangs.waiting("large", "Unschedulable")


@pytest.mark.parametrize(
    ("pod_phase", "phase"),
    [("Running", "Running"), ("Succeeded", "Finished"), ("Failed", "Failed")],
)
async def test_s6_the_phase_follows_the_pods(cluster, gangs, pod_phase, phase):
    await gangs.add_nodes(nodes(1, 8))
    await cluster.create_all(group_and_members(PLUGINS, "g", 2, metadata=owned_by("Job", "j")))
    await gangs.bound("g", 2)
    await gangs.status(PLUGINS, "g", phase="Scheduling", occupiedBy=f"{cluster.namespace}/j")

    await gangs.set_phases("g", pod_phase)
    await gangs.status(PLUGINS, "g", phase=phase, **{pod_phase.lower(): 2})


async def test_s7_a_running_group_that_loses_pods_is_pending(cluster, gangs):
    await gangs.add_nodes(nodes(1, 8))
    await cluster.create_all(group_and_members(PLUGINS, "g", 4))
    await gangs.bound("g", 4)
    await gangs.set_phases("g", "Running")
    await gangs.status(PLUGINS, "g", phase="Running")

    for name in ("g-0", "g-1"):
        await cluster.force_delete("Pod", name)
    await gangs.status(PLUGINS, "g", phase="Pending", running=2)


# Gödel


async def test_g1_g2_the_phases_on_the_way_to_scheduled(cluster, gangs):
    await gangs.add_nodes([])
    first, second, third = members("godel", "g", 3, 1, metadata=owned_by("Job", "j"))
    await cluster.create_all([pod_group("godel", "g", 3), first, second])
    await gangs.status("godel", "g", phase="Pending")

    await cluster.create(third)
    owner = f"Job/{cluster.namespace}/j"
    before = await gangs.status("godel", "g", phase="PreScheduling", occupiedBy=owner)
    binding = {"metadata": {"name": "g-0"}, "target": {"name": "elsewhere"}}
    await cluster.call("POST", await cluster.path("Pod", "g-0/binding"), binding)
    await gangs.caught_up()
    assert await gangs.status("godel", "g") == before

    await cluster.create(node("n1", gpus=2))
    status = await gangs.status("godel", "g", phase="Scheduled")
    assert phases_of(status) == ["Pending", "PreScheduling", "Scheduled"]
    assert status["conditions"][-1]["message"] == "More than 3 pods has been scheduled"
    group = await cluster.get(kind_of("godel"), "g")
    assert group["metadata"]["annotations"] == {LOCK: "binder"}
    await eventually(lambda: cluster.list("Event", fieldSelector="reason=PGController"))


async def test_g3_g5_a_timeout_is_final_but_applies_only_if_set(cluster, gangs):
    await gangs.add_nodes([])
    for name, count, timeout in [("patient", 2, 0), ("late-few", 1, 1), ("late-full", 2, 1)]:
        group = pod_group("godel", name, 2, scheduleTimeoutSeconds=timeout)
        await cluster.create_all([group, *members("godel", name, count, 1)])
    await gangs.status("godel", "late-few", phase="Timeout")
    before = await gangs.status("godel", "late-full", phase="Timeout")
    await gangs.waiting("late", "TimedOut", "was timed out")

    longer = {"spec": {"scheduleTimeoutSeconds": 3600}}
    group = await cluster.patch(kind_of("godel"), "late-full", longer)
    assert group["metadata"]["annotations"] == {LOCK: "pg-controller"}
    await cluster.create(node("n1"))
    await gangs.status("godel", "patient", phase="Scheduled")
    assert await gangs.places("late") == {}

    await gangs.remove("late-full")
    await cluster.create_all(members("godel", "late-full", 2, nodeName="n1"))
    await gangs.caught_up()
    assert await gangs.status("godel", "late-full") == before

    await cluster.force_delete(kind_of("godel"), "late-few")
    await cluster.create(pod_group("godel", "late-few", 1))
    await gangs.bound("late-few", 1)


async def test_g4_g5_a_group_with_a_running_member_never_times_out(cluster, gangs):
    await gangs.add_nodes(nodes(1, 8))
    await cluster.create_all(members("godel", "g", 1, nodeName="n1"))
    await cluster.set_phase("g-0", "Running")
    await cluster.create(pod_group("godel", "g", 2, scheduleTimeoutSeconds=2))
    before = await gangs.status("godel", "g", phase="Scheduled")

    await gangs.remove("g")
    await cluster.create(pod_group("godel", "clock", 1, scheduleTimeoutSeconds=2, annotations=OURS))
    await gangs.status("godel", "clock", phase="Timeout")

    await cluster.create_all(members("godel", "g", 2))
    await gangs.bound("g", 2)
    assert await gangs.status("godel", "g") == before


async def test_a_godel_gang_waits_for_its_priority_class(cluster, gangs):
    await gangs.add_nodes(nodes(1, 8))
    group = pod_group("godel", "g", 1, priorityClassName="later")
    await cluster.create_all([group, *members("godel", "g", 1)])
    await gangs.waiting("g", "InvalidSpec", "later")

    await cluster.create(priority_class("later", 5))
    await gangs.bound("g", 1)


# Volcano


async def newest_condition(gangs, name, kind):
    """Wait until a Volcano PodGroup's newest condition is of this type, and return it."""

    async def check():
        conditions = (await gangs.status("volcano", name)).get("conditions", [])
        newest = max(conditions, key=lambda each: each["lastTransitionTime"], default={})
        return newest.get("type") == kind and newest

    return await eventually(check)


async def test_v1_a_gang_starts_whole_when_the_filler_goes(cluster, gangs):
    await gangs.add_nodes(nodes(1, 4))
    await cluster.create_all([pod("filler", 3), *group_and_members("volcano", "g", 3, 1)])
    await gangs.waiting("g", "Unschedulable")
    condition = await newest_condition(gangs, "g", "Unschedulable")
    assert condition["reason"] == "NotEnoughResources"
    assert condition["message"].startswith("3/3 tasks in gang unschedulable: ")

    await gangs.remove("filler")
    await gangs.bound("g", 3)
    await newest_condition(gangs, "g", "Scheduled")


async def test_v2_of_two_gangs_that_need_everything_the_first_runs(cluster, gangs):
    await gangs.add_nodes(nodes(2, 1))
    await cluster.create_all(group_and_members("volcano", "a", 2, 1))
    places = await gangs.bound("a", 2)
    await cluster.create_all(group_and_members("volcano", "b", 2, 1))

    await gangs.waiting("b", "Unschedulable")
    await gangs.status("volcano", "b", phase="Inqueue")
    assert await gangs.places("a") == places


async def test_v3_a_group_in_an_unknown_queue_is_not_admitted(cluster, gangs):
    await gangs.add_nodes(nodes(1, 8))
    await cluster.create(pod_group("volcano", "g", 1, queue="research"))
    status = await gangs.status("volcano", "g", phase="Pending")
    assert "research" in status["conditions"][0]["message"]
    await cluster.create_all(members("volcano", "g", 1))
    await gangs.waiting("g", "WaitingForQueue", "research")

    await cluster.patch(kind_of("volcano"), "g", {"spec": {"queue": "default"}})
    await gangs.status("volcano", "g", phase="Running")


async def test_v4_a_group_is_admitted_with_no_pods_and_never_falls_back(cluster, gangs):
    await gangs.add_nodes(nodes(1, 2))
    await cluster.create(pod_group("volcano", "g", 2, minResources={"nvidia.com/gpu": 2}))
    await gangs.status("volcano", "g", phase="Inqueue")
    await cluster.create_all(members("volcano", "g", 2, 1))
    await gangs.bound("g", 2)
    await gangs.set_phases("g", "Running")

    await cluster.delete("Pod", "g-1")
    await gangs.status("volcano", "g", phase="Running", running=1)

    await cluster.force_delete("Pod", "g-1")
    await gangs.status("volcano", "g", phase="Inqueue", running=1)

    await cluster.create_all(members("volcano", "g", 1, 2, first=1))
    await gangs.status("volcano", "g", phase="Unknown")

    await cluster.force_delete("Pod", "g-1")
    await cluster.delete("Pod", "g-0")
    await gangs.status("volcano", "g", phase="Inqueue", running=None)

    await gangs.remove("g")
    await cluster.create_all(members("volcano", "g", 2, 1))
    await gangs.bound("g", 2)
    await gangs.set_phases("g", "Succeeded")
    await gangs.status("volcano", "g", phase="Completed", succeeded=2)


async def test_min_task_member_puts_each_role_in_the_quorum(cluster, gangs):
    def in_role(role, manifests):
        for each in manifests:
            each["metadata"]["annotations"]["volcano.sh/task-spec"] = role
        return manifests

    await gangs.add_nodes(nodes(1, 3))
    await cluster.create(pod_group("volcano", "g", 2, minTaskMember={"ps": 1, "worker": 1}))
    await cluster.create_all(in_role("worker", members("volcano", "g", 3, 1)))
    await gangs.waiting("g", "WaitingForMembers", "ps")
    assert (await newest_condition(gangs, "g", "Unschedulable"))["reason"] == "NotEnoughPodsOfTask"

    await cluster.create_all(in_role("ps", members("volcano", "g", 1, 2, first=3)))
    assert "g-3" in await gangs.bound("g", 2)


async def test_a_volcano_group_with_an_empty_spec_binds_each_pod(cluster, gangs):
    await gangs.add_nodes(nodes(1, 1))
    group = pod_group("volcano", "g", 0) | {"spec": {}}
    await cluster.create_all([group, *members("volcano", "g", 2, 1)])

    await gangs.waiting("g-1", "Unschedulable")
    await gangs.status("volcano", "g", phase="Running")
    await gangs.bound("g-0", 1)
