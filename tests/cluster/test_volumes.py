"""Volumes on a real API server, with the real volume controllers. The test is the provisioner."""

import pytest

from muster.framework import Framework
from muster.framework.config import Config
from muster.kube.client import ApiError
from muster.kube.patches import send_patches
from muster.model.steps import ReserveVolume, SelectNode
from tests.support.manifests import gang, nodes
from tests.support.outcomes import bound, placements, waiting
from tests.support.storage import (
    SELECTED_NODE,
    attachment,
    capacity,
    claim,
    csi_driver,
    csi_node,
    scratch,
    storage_class,
    volume,
    with_own_claims,
)
from tests.support.waiting import eventually

CLAIM = "PersistentVolumeClaim"
CONTROLLERS = ("persistentvolume-binder", "ephemeral-volume")


async def selected_node(cluster, name):
    async def annotation():
        stored = await cluster.get(CLAIM, name)
        return stored and stored["metadata"].get("annotations", {}).get(SELECTED_NODE)

    return await eventually(annotation)


async def provision(cluster, name):
    """Make the volume that a claim asks for, and return its node."""
    node = await selected_node(cluster, name)
    uid = (await cluster.get(CLAIM, name))["metadata"]["uid"]
    reference = {"namespace": cluster.namespace, "name": name, "uid": uid}
    await cluster.create(volume(f"for-{name}", on=node, claimRef=reference))
    return node


async def test_each_member_gets_a_local_disk_on_its_node(cluster):
    disks = [volume(f"on-{name}", on=name) for name in ("n1", "n3")]
    await cluster.create_all([*nodes(3, 8), storage_class(provisioner=None), disks[0]])
    cluster.start_controllers(CONTROLLERS)
    await cluster.start_muster()
    await cluster.create_all(gang("g", [1, 1], volumes=scratch()))
    await waiting(cluster, "g-0", "WaitingForVolumes", "no free volume")

    await cluster.create(disks[1])
    places = await bound(cluster, "g-0", "g-1")
    assert sorted(places) == ["n1", "n3"]
    for name, node in zip(("g-0", "g-1"), places, strict=True):
        assert (await cluster.get(CLAIM, f"{name}-scratch"))["spec"]["volumeName"] == f"on-{node}"


async def test_a_gang_outlasts_a_failure_of_the_provisioner_and_binds_whole(cluster):
    await cluster.create_all([*nodes(3, 8), storage_class(), claim("g-0"), claim("g-1")])
    cluster.start_controllers(CONTROLLERS)
    await cluster.start_muster()
    await cluster.create_all(with_own_claims(gang("g", [8, 8])))
    first, failing = await provision(cluster, "g-0"), await selected_node(cluster, "g-1")

    async def first_is_ready():
        return (await cluster.get(CLAIM, "g-0"))["status"]["phase"] == "Bound"

    await eventually(first_is_ready)
    await waiting(cluster, "g-0", "WaitingForVolumes", "Places are held")
    assert await placements(cluster) == {}
    assert (await cluster.get("Pod", "g-0"))["status"]["nominatedNodeName"] == first

    await cluster.patch(CLAIM, "g-1", {"metadata": {"annotations": {SELECTED_NODE: None}}})
    second = await provision(cluster, "g-1")
    assert second != failing
    assert await bound(cluster, "g-0", "g-1") == [first, second]


async def test_what_a_driver_publishes_rules_out_nodes(cluster):
    published = [csi_driver(), capacity("n1", 9), capacity("n2", 1), attachment("old", "n1")]
    await cluster.create_all([*nodes(2, 8), csi_node("n1", 1), storage_class(), claim("g-0", 5)])
    try:
        await cluster.create_all(published)
        await cluster.start_muster()
        await cluster.create_all(with_own_claims(gang("g", [1])))
        message = await waiting(cluster, "g-0", "Unschedulable")
        assert "1 node(s) exceed max volume count" in message
        assert "1 node(s) didn't find available persistent volumes" in message

        await cluster.delete("storage.k8s.io/v1/VolumeAttachment", "old-n1")
        assert await selected_node(cluster, "g-0") == "n1"
    finally:
        for kind in {each["kind"] for each in published}:
            await cluster.force_delete_all(f"storage.k8s.io/v1/{kind}")


@pytest.mark.parametrize(
    ("manifest", "step_for"),
    [
        (volume("x"), lambda key, uid, version: ReserveVolume("x", uid, version, key, "claim-uid")),
        (claim("x"), lambda key, uid, version: SelectNode(key, uid, version, "n1")),
    ],
)
async def test_a_step_does_not_touch_an_object_that_has_changed(cluster, manifest, step_for):
    seen = (await cluster.create(manifest))["metadata"]
    changed = await cluster.patch(manifest["kind"], "x", {"metadata": {"labels": {"a": "b"}}})
    step = step_for(f"{cluster.namespace}/x", seen["uid"], seen["resourceVersion"])
    with pytest.raises(ApiError, match="409"):
        await send_patches(cluster.client, Framework(Config()).steps.patches(step), {})
    assert await cluster.get(manifest["kind"], "x") == changed


async def test_an_abandoned_plan_gives_back_its_volume_and_its_selected_node(cluster):
    classes = [storage_class(), storage_class("local", provisioner=None)]
    local = claim("g-0", storageClassName="local"), volume("disk", storageClassName="local")
    await cluster.create_all([*nodes(1, 8), *classes, *local, claim("g-1")])
    await cluster.patch(
        "PersistentVolume", "disk", {"status": {"phase": "Available"}}, subresource="status"
    )
    await cluster.start_muster()
    await cluster.create_all(with_own_claims(gang("g", [1, 1])))

    async def written_is(expected):
        reserved = "claimRef" in (await cluster.get("PersistentVolume", "disk"))["spec"]
        annotations = (await cluster.get(CLAIM, "g-1"))["metadata"].get("annotations", {})
        return reserved is expected and (SELECTED_NODE in annotations) is expected

    await eventually(lambda: written_is(True))
    await cluster.force_delete("Pod", "g-1")
    await eventually(lambda: written_is(False))
