"""Device claims on a real API server, with the real claim controller. The test is the driver."""

from tests.support.claims import (
    claim,
    claim_template,
    device_nodes,
    from_template,
    nvidia_classes,
    sharing,
)
from tests.support.manifests import gang, queue
from tests.support.outcomes import bound, placements, waiting
from tests.support.teams import serve_queues
from tests.support.waiting import eventually_passes

CLAIM = "resource.k8s.io/v1/ResourceClaim"


async def allocations(cluster):
    """For each allocated claim, the pods that it is reserved for and its devices."""
    found = {}
    for status in (each["status"] for each in await cluster.list(CLAIM)):
        if "allocation" in status:
            pods = " ".join(sorted(each["name"] for each in status.get("reservedFor", ())))
            found[pods] = [
                (r["pool"], r["device"]) for r in status["allocation"]["devices"]["results"]
            ]
    devices = [device for each in found.values() for device in each]
    assert len(devices) == len(set(devices))
    return found


async def test_a_gang_starts_whole_is_reclaimed_from_and_starts_again(cluster):
    await serve_queues(cluster)
    queues = [queue(name, guarantee=2) for name in ("research", "product")]
    objects = [*nvidia_classes(), claim_template("one"), claim("shared"), *queues]
    await cluster.create_all([*device_nodes(1, 2), *objects])
    cluster.start_controllers(["resourceclaim-controller"])
    cluster.start_kubelet()
    await cluster.start_muster()
    members = gang("g", [0] * 4, settings={"queue": "research"}, **from_template("one"))
    names = [each["metadata"]["name"] for each in members]
    await cluster.create_all(members)
    await waiting(cluster, "g-0", "Unschedulable", "room was found for 2")
    assert await placements(cluster) == await allocations(cluster) == {}

    await cluster.create_all(device_nodes(1, 2, first=2))
    places = await bound(cluster, *names)
    held = await allocations(cluster)
    assert [held[name][0][0] for name in names] == places

    await cluster.create_all(gang("p", [0] * 2, settings={"queue": "product"}, **sharing("shared")))
    assert len(set(await bound(cluster, "p-0", "p-1"))) == 1

    async def only(*holders):
        assert sorted(await allocations(cluster)) == list(holders)
        assert sorted(await placements(cluster)) == " ".join(holders).split()

    await eventually_passes(lambda: only("p-0 p-1"))
    await cluster.create_all(members)
    await waiting(cluster, "g-0", "Unschedulable", "room was found for 3")
    await only("p-0 p-1")
    for name in ("p-0", "p-1"):
        await cluster.force_delete("Pod", name)
    await eventually_passes(lambda: only(*names))
