"""PodGroup definitions that come, go and change while Muster runs."""

from tests.support.gangs import Gangs, definition, kind_of
from tests.support.manifests import member_of, node, pod, pod_group
from tests.support.waiting import eventually

CRD = "CustomResourceDefinition"
DIALECT = "koordinator"


async def run_member(cluster, gangs, name):
    """Start a PodGroup of one, and wait until its status says so."""
    member = pod(f"{name}-0", **member_of(DIALECT, name))
    await cluster.create_all([pod_group(DIALECT, name, 1), member])
    await gangs.status(DIALECT, name, phase="Scheduled", scheduled=1)


async def test_muster_follows_a_definition_through_its_life(pristine_cluster):
    cluster, gangs = pristine_cluster, Gangs(pristine_cluster)
    plain, with_status = definition(DIALECT), definition(DIALECT)
    with_status["spec"]["versions"][0]["subresources"] = {"status": {}}
    name = plain["metadata"]["name"]
    await cluster.create_all([node("n1"), pod("early", **member_of(DIALECT, "a"))])
    await cluster.start_muster("--no-leader-elect")
    await gangs.waiting("early", "WaitingForPodGroup")

    await cluster.create(plain)
    await cluster.create(pod_group(DIALECT, "a", 1))
    await gangs.status(DIALECT, "a", phase="Scheduled")

    # From now on, the API server drops a status that is written with the object.
    await cluster.patch(CRD, name, {"spec": with_status["spec"]})
    await eventually(lambda: cluster.get(kind_of(DIALECT), "a/status"))
    await run_member(cluster, gangs, "b")

    await cluster.delete(CRD, name)
    await eventually(lambda: is_gone(cluster, name))
    await cluster.create_all([pod("late", **member_of(DIALECT, "a")), pod("plain")])
    await gangs.waiting("late", "WaitingForPodGroup")
    await gangs.bound("plain", 1)

    await cluster.create(plain)
    await eventually(lambda: is_served(cluster))
    await cluster.create(pod_group(DIALECT, "a", 2))
    await gangs.status(DIALECT, "a", phase="Scheduled", scheduled=2)


async def is_gone(cluster, name):
    return await cluster.get(CRD, name) is None


async def is_served(cluster):
    return await cluster.get(kind_of(DIALECT), None) is not None
