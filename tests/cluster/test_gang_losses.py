"""Running gangs that lose members, and running pods that resist eviction or forge a record."""

import json

import pytest

from tests.cluster.test_lanes import deletes_forbidden  # noqa: F401
from tests.support.gangs import priority_class
from tests.support.manifests import gang, member_of, nodes, pod, pod_group, queue
from tests.support.outcomes import events
from tests.support.teams import add_namespace, serve_queues
from tests.support.workloads import in_namespace, job

GROUP = "scheduler-plugins"


async def test_a_lost_members_room_waits_for_its_replacement(cluster, gangs):
    await gangs.add_nodes(nodes(2, 1))
    await cluster.create_all(gang("g", [1, 1]))
    places = await gangs.bound("g", 2)
    await cluster.create(pod("plain", 1))
    await gangs.waiting("plain", "Unschedulable")
    await cluster.force_delete("Pod", "g-1")
    await gangs.caught_up()
    assert await gangs.places("plain") == {}
    await cluster.create_all(gang("g", [1], quorum=2, first=2))
    assert await gangs.bound("g-2", 1) == {"g-2": places["g-1"]}


async def test_the_last_index_of_a_job_starts_after_the_others_failed_for_good(cluster, gangs):
    cluster.start_controllers(["job"])
    await gangs.add_nodes(nodes(1, 2))
    indexed = {"completionMode": "Indexed", "backoffLimitPerIndex": 0}
    await cluster.create(job("j", 2, completions=3, **indexed))
    for name in await gangs.bound("j", 2):
        await cluster.set_phase(name, "Failed")
    await gangs.bound("j-2", 1)


async def test_a_collected_success_counts_before_and_after_a_restart(cluster, gangs, scheduler):
    """The gang `damaged` loses a member later, so its release shows that the timeout has passed."""

    async def start(name):
        repair = {"muster.dev/repair-timeout": "2s"}
        await cluster.create(pod_group(GROUP, name, 2, annotations=repair))
        await cluster.create_all(pod(f"{name}-{n}", 1, **member_of(GROUP, name)) for n in range(2))
        await gangs.bound(name, 2)

    async def outlast(damaged):
        await start(damaged)
        await cluster.set_phase(f"{damaged}-0", "Failed")
        await gangs.released(f"{damaged}-1")
        assert list(await gangs.places("g")) == ["g-1"]

    await gangs.add_nodes(nodes(6, 1))
    await start("g")
    await cluster.set_phase("g-0", "Succeeded")
    await cluster.force_delete("Pod", "g-0")
    await outlast("damaged")
    await scheduler.service.terminate()
    scheduler.kill()
    await scheduler.start(cluster)
    await outlast("later")


@pytest.mark.usefixtures("deletes_forbidden")
async def test_a_victim_that_cannot_be_deleted_is_passed_over(cluster, gangs):
    cluster.start_kubelet()
    await cluster.create_all([priority_class("low", 1), priority_class("high", 9)])
    await gangs.add_nodes(nodes(2, 1))
    await cluster.create(pod("cheap", 1, labels={"keep": "yes"}))
    await cluster.create(pod("dear", 1, priorityClassName="low"))
    await gangs.bound("cheap", 1)
    place = (await gangs.bound("dear", 1))["dear"]
    await cluster.create(pod("high", 1, priorityClassName="high"))
    assert await gangs.bound("high", 1) == {"high": place}
    warning, *_ = await events(cluster, "cheap", "FailedDelete")
    assert "this pod is protected" in warning["message"]
    await gangs.bound("cheap", 1)


@pytest.mark.usefixtures("deletes_forbidden")
async def test_a_gang_with_a_member_that_cannot_be_deleted_loses_none(cluster, gangs):
    cluster.start_kubelet()
    await cluster.create_all([priority_class("low", 1), priority_class("high", 9)])
    await gangs.add_nodes(nodes(2, 3))
    members = gang("cheap", [1, 1, 1])
    members[1]["metadata"]["labels"]["keep"] = "yes"
    await cluster.create(pod("dear", 3, priorityClassName="low"))
    place = (await gangs.bound("dear", 1))["dear"]
    await cluster.create_all(members)
    await gangs.bound("cheap", 3)
    await cluster.create(pod("high", 3, priorityClassName="high"))
    assert await gangs.bound("high", 1) == {"high": place}
    for index in range(3):
        member = await cluster.get("Pod", f"cheap-{index}")
        assert "deletionTimestamp" not in member["metadata"]
        assert "DisruptionTarget" not in str(member["status"])


async def test_forged_records_shield_no_pod_and_charge_no_other_queue(cluster, gangs, scheduler):
    def forged(name, node, **fields):
        record = json.dumps({"v": 1, "plan": "p", "epoch": 1, "at": 1, **fields})
        return pod(name, 1, nodeName=node, annotations={"muster.dev/placement": record})

    await serve_queues(cluster)
    scheduler.kill()  # A new one knows at once that Queues are served.
    await scheduler.start(cluster)
    other = await add_namespace(cluster, "other")
    cluster.start_kubelet()
    await cluster.create(queue("theirs", limit=1, namespaces=[other]))
    await cluster.create(priority_class("high", 9))
    await gangs.add_nodes(nodes(4, 1))
    await cluster.create_all(
        [
            forged("time", "n1", at=10**400),
            forged("priority", "n2", priority=10**30),
            forged("queue", "n3", queue="theirs"),
            pod("honest", 1, **in_namespace(other)),
        ]
    )
    assert await gangs.bound("honest", 1, namespace=other) == {"honest": "n4"}
    await cluster.create_all(gang("high", [1] * 3, priorityClassName="high"))
    await gangs.bound("high", 3)
