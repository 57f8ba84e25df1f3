"""Edits of Queues and pods do not put borrowed work out of a guarantee's reach."""

import pytest

from tests.support.gangs import condition_of
from tests.support.manifests import nodes, queue
from tests.support.sharing import work
from tests.support.teams import serve_queues
from tests.support.waiting import eventually

QUEUE = "muster.dev/v1/Queue"


@pytest.fixture
async def teams(cluster):
    await serve_queues(cluster)
    await cluster.create_all([queue("a", guarantee=1), queue("b")])


@pytest.fixture
async def borrowing(cluster, teams, gangs):
    await gangs.add_nodes(nodes(1, 1))
    await cluster.create(work("borrower", "b"))
    await gangs.bound("borrower", 1)


async def owner_reclaims(cluster, gangs):
    async def evicted():
        pod = await cluster.get("Pod", "borrower")
        return "deletionTimestamp" in pod["metadata"] and pod

    await cluster.create(work("owner", "a"))
    condition = condition_of(await eventually(evicted), "DisruptionTarget")
    assert condition["reason"] == "PreemptionByScheduler"
    await gangs.remove("borrower")
    assert await gangs.bound("owner", 1) == {"owner": "n1"}


async def test_a_deleted_queues_pod_is_reclaimed(cluster, borrowing, gangs):
    await cluster.delete(QUEUE, "b")
    await cluster.create(work("orphan", "b"))
    await gangs.waiting("orphan", "WaitingForQueue")
    await owner_reclaims(cluster, gangs)


async def test_a_borrower_that_is_annotated_as_protected_is_reclaimed(cluster, borrowing, gangs):
    annotations = {"muster.dev/preemptible": "false"}
    await cluster.patch("Pod", "borrower", {"metadata": {"annotations": annotations}})
    await gangs.caught_up()
    await owner_reclaims(cluster, gangs)
