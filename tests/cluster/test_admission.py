"""Admission of units that have no pods yet, with the real Job and ResourceQuota controllers."""

from pathlib import Path

import pytest
import yaml

from tests.support.gangs import condition_of, kind_of
from tests.support.manifests import (
    member_of,
    nodes,
    owned_by,
    pod,
    pod_group,
    queue,
    queued_job,
    resource_quota,
)
from tests.support.proxy import answer
from tests.support.waiting import eventually

QUEUES = Path(__file__).parents[2] / "charts/muster/queues.yaml"


@pytest.fixture(autouse=True)
async def queues_served(cluster):
    """Before the scheduler starts, so that it need not discover them."""
    definition = yaml.safe_load(QUEUES.read_text())
    if not await cluster.get(definition["kind"], definition["metadata"]["name"]):
        await cluster.create(definition)
    await cluster.path("muster.dev/v1/Queue")


async def told(cluster, name, reason, words=""):
    async def found():
        selector = f"involvedObject.name={name},reason={reason}"
        return [
            e for e in await cluster.list("Event", fieldSelector=selector) if words in e["message"]
        ]

    return await eventually(found)


async def suspended(cluster):
    return [job["metadata"]["name"] for job in await cluster.list("Job") if job["spec"]["suspend"]]


async def test_jobs_are_resumed_in_turn_run_to_the_end_and_stay_paused(cluster, gangs, scheduler):
    async def complete():
        return condition_of(await cluster.get("Job", "first"), "Complete")

    cluster.start_controllers(["job"])
    cluster.start_kubelet()
    await cluster.create(queue("team", limit=2))
    await gangs.add_nodes(nodes(1, 8))
    await cluster.create_all(
        queued_job(name, "team", pod("", 1, **member_of("muster", name)), 2)
        for name in ("first", "second", "third")
    )
    pods = await gangs.bound("first", 2)
    assert (await gangs.record(next(iter(pods))))["queue"] == "team"
    await told(cluster, "first", "JobDequeued")
    await told(cluster, "third", "JobEnqueued")
    await told(cluster, "third", "QuotaNotSatisfied", "Queue team has no room for 2")
    assert await suspended(cluster) == ["second", "third"]

    async def running():
        return (await cluster.get("Job", "first"))["status"].get("ready") == 2

    await eventually(running)
    await gangs.set_phases("first", "Succeeded")
    await eventually(complete)
    await gangs.bound("second", 2)
    assert await suspended(cluster) == ["third"]

    scheduler.kill()
    await cluster.patch("Job", "second", {"spec": {"suspend": True}})
    await scheduler.start(cluster)
    await gangs.bound("third", 2)
    assert await suspended(cluster) == ["second"]


async def test_a_reclaimed_job_with_no_retries_is_suspended_and_finishes(cluster, gangs):
    async def ready():
        return (await cluster.get("Job", "train"))["status"].get("ready") == 2

    async def complete():
        return condition_of(await cluster.get("Job", "train"), "Complete")

    cluster.start_controllers(["job"])
    cluster.start_kubelet()
    await cluster.create(queue("owner", guarantee=2))
    await gangs.add_nodes(nodes(1, 2))
    template = pod("", 1, **member_of("muster", "train"))
    options = {"metadata": {"labels": {}}, "suspend": False, "backoffLimit": 0}
    await cluster.create(queued_job("train", "", template, 2, **options))
    first = await gangs.bound("train", 2)
    await eventually(ready)

    await cluster.create(pod("serve", 2, labels={"muster.dev/queue": "owner"}))
    await gangs.bound("serve", 1)
    await told(cluster, "train", "JobEvicted", "/serve")
    await told(cluster, next(iter(first)), "Preempted")
    await told(cluster, "train", "JobDequeued")
    await cluster.delete("Pod", "serve")
    assert not {*await gangs.bound("train", 2)} & {*first}
    await eventually(ready)
    await gangs.set_phases("train", "Succeeded")
    await eventually(complete)
    job = await cluster.get("Job", "train")
    assert "failed" not in job["status"]
    assert "muster.dev/evicted" not in job["metadata"]["annotations"]


async def test_a_refused_suspension_falls_back_to_deletes_with_the_capped_grace(cluster, proxy):
    async def grace_periods():
        pods = await cluster.list("Pod")
        periods = [each["metadata"].get("deletionGracePeriodSeconds") for each in pods]
        return periods.count(40) == 2

    await cluster.create(queue("owner", guarantee=2))
    await cluster.create_all(nodes(1, 2))
    job = await cluster.create(queued_job("train", "", metadata={"labels": {}}, suspend=False))
    running = {"nodeName": "n1", "terminationGracePeriodSeconds": 600, "scheduler": "capped"}
    owners = owned_by("Job", "train", job["metadata"]["uid"])
    await cluster.create_all(
        [pod("train-0", 1, metadata=owners, **running), pod("old", 1, **running)]
    )
    await cluster.delete("Pod", "old")
    proxy.inject(answer(403), when=lambda call: call.method == "PATCH" and "/jobs/" in call.path)
    config = {"configurations": [{"name": "reclaim", "arguments": {"maxGracePeriod": "40s"}}]}
    await cluster.start_muster(
        "--scheduler-name=capped", kubeconfig=proxy.kubeconfig, config=config
    )
    await cluster.create(pod("serve", 2, labels={"muster.dev/queue": "owner"}, scheduler="capped"))
    await told(cluster, "train", "FailedSuspend", "403")
    await eventually(grace_periods)
    assert await suspended(cluster) == []


async def test_a_resource_quota_holds_a_job_back_until_its_pods_would_be_accepted(cluster, gangs):
    async def counted():
        return (await cluster.get("ResourceQuota", "gpus"))["status"].get("used")

    cluster.start_controllers(["job", "resourcequota"])
    await gangs.add_nodes(nodes(1, 8))
    await cluster.create(resource_quota("gpus", 3))
    await eventually(counted)
    await cluster.create_all(queued_job(name, "default", pods=2) for name in "ab")
    await gangs.bound("a", 2)
    await told(cluster, "b", "QuotaNotSatisfied", "ResourceQuota gpus has no room for 2")
    assert await suspended(cluster) == ["b"]

    await cluster.create(queued_job("no-gpu", "default", pod("")))
    await gangs.bound("no-gpu", 1)
    await cluster.patch("ResourceQuota", "gpus", resource_quota("gpus", 4))
    await gangs.bound("b", 2)


async def test_a_volcano_group_is_pending_until_its_queue_has_room(cluster, gangs):
    await cluster.create(queue("team", limit=2))
    await gangs.add_nodes([])
    wanted = {"queue": "team", "minResources": {"nvidia.com/gpu": 2}}
    await cluster.create(pod_group("volcano", "a", 2, **wanted))
    await gangs.status("volcano", "a", phase="Inqueue")
    await cluster.create(pod_group("volcano", "b", 2, **wanted))
    status = await gangs.status("volcano", "b", phase="Pending")
    assert "Queue team has no room for 2" in status["conditions"][0]["message"]

    await cluster.delete(kind_of("volcano"), "a")
    await gangs.status("volcano", "b", phase="Inqueue", conditions=None)
