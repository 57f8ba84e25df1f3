"""What the API server stores although Muster, or Python, cannot take it."""

import msgspec

from muster.kube.client import MERGE_PATCH
from muster.model import limits
from tests.support.gangs import kind_of
from tests.support.manifests import member_of, nodes, pod, pod_group


async def test_pod_groups_that_are_too_deep_or_too_large_stop_nobody(cluster, gangs, scheduler):
    await gangs.add_nodes(nodes(1, 8))
    await cluster.create(pod_group("volcano", "huge", limits.GANG_SIZE.most + 1))
    await cluster.create(pod_group("volcano", "deep", 1))
    path = await cluster.path(kind_of("volcano"), "deep")

    async def nest(depth):
        patch = {"spec": {"unknown": msgspec.Raw("[" * depth + "]" * depth)}}
        return await cluster.client.request("PATCH", path, patch, content_type=MERGE_PATCH)

    try:
        assert b"[" * 3000 in await nest(3000)
        for name in ("huge", "deep"):
            await cluster.create(pod(f"{name}-0", 1, **member_of("volcano", name)))
        await gangs.waiting("huge", "InvalidSpec", limits.GANG_SIZE.complaint)
        await gangs.bound("deep", 1)

        # A list holds it too, and not only a watch.
        scheduler.kill()
        await scheduler.start(cluster)
        await cluster.create(pod("deep-1", 1, **member_of("volcano", "deep")))
        await gangs.bound("deep", 2)
    finally:
        await nest(1)
