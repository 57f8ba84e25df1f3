"""What the service makes of a 404, which a load balancer may send during an upgrade."""

import pytest

from muster.sandbox.definitions import queue_definition
from tests.support.manifests import node, nodes, pod, queue
from tests.support.outcomes import bound, waiting
from tests.support.proxy import answer
from tests.support.waiting import eventually

IN_TEAM = {"muster.dev/queue": "team"}


@pytest.fixture
async def team(cluster):
    definition = queue_definition()
    if not await cluster.get(definition["kind"], definition["metadata"]["name"]):
        await cluster.create(definition)
    await cluster.create(queue("team", limit=1))


@pytest.mark.parametrize("watching", [False, True], ids=["list", "watch"])
async def test_a_404_on_a_built_in_kind_is_retried(cluster, proxy, watching):
    def spoil():
        return [
            proxy.inject(answer(404), when=lambda call, path=path: call.path == path, times=2)
            for path in ("/api/v1/pods", "/api/v1/nodes", "/api/v1/persistentvolumes")
        ]

    await cluster.create_all([*nodes(1, 1), pod("first", 1)])
    rules = [] if watching else spoil()
    await cluster.start_muster(kubeconfig=proxy.kubeconfig)
    await bound(cluster, "first")
    if watching:
        rules = spoil()
        proxy.hang_up(lambda call: call.is_watch)
    await eventually(lambda: all(rule.hits == 2 for rule in rules))

    await cluster.create(pod("second", 1))
    await waiting(cluster, "second", "Unschedulable", "0/1 nodes")
    await cluster.create(node("n2", gpus=1))
    assert await bound(cluster, "second") == ["n2"]


@pytest.mark.parametrize("spoilt", ["/apis/muster.dev/v1", "/apis"])
async def test_queues_outlast_404s_from_their_watch_and_from_discovery(
    cluster, proxy, team, spoilt
):
    await cluster.create_all(nodes(1, 8))
    at_start = proxy.inject(
        answer(404), when=lambda call: call.path == "/apis/muster.dev/v1", times=1
    )
    service = await cluster.start_muster(kubeconfig=proxy.kubeconfig)
    assert at_start.hits
    assert "queues.muster.dev" in (await service.get("/metrics"))[1]

    def asked():
        return sum(call.path == "/apis/muster.dev/v1" for call in proxy.calls)

    paths = {"/apis/muster.dev/v1", "/apis/muster.dev/v1/queues", spoilt}
    proxy.inject(answer(404), when=lambda call: call.path in paths)
    proxy.hang_up(lambda call: call.is_watch)
    before = asked()
    await eventually(lambda: asked() >= before + 2)
    await cluster.create_all(pod(name, 1, annotations=IN_TEAM) for name in ("a", "b"))
    await bound(cluster, "a")
    await waiting(cluster, "b", "WaitingForQuota")


async def test_a_kind_is_dropped_and_taken_up_again_with_its_definition(pristine_cluster):
    cluster, definition = pristine_cluster, queue_definition()
    service = await cluster.start_muster()

    async def watched():
        return "queues.muster.dev" in (await service.get("/metrics"))[1]

    async def dropped():
        return not await watched()

    await cluster.create(definition)
    await eventually(watched)
    await cluster.delete(definition["kind"], definition["metadata"]["name"])
    await eventually(dropped)
    await cluster.create(definition)
    await eventually(watched)
    await cluster.create_all([*nodes(1, 1), queue("team"), pod("p", 1, annotations=IN_TEAM)])
    await bound(cluster, "p")
