"""Moves and rolling updates, with the real Deployment and ReplicaSet controllers."""

from tests.support.gangs import Gangs
from tests.support.manifests import node, pod, queue
from tests.support.replicas import consolidating
from tests.support.teams import serve_queues
from tests.support.waiting import eventually, eventually_passes
from tests.support.workloads import disruption_budget

DEPLOYMENT = "apps/v1/Deployment"


def deployment(name, gpus, replicas=1, *, labels=None, **options):
    template = pod("", gpus, labels={"app": name, **(labels or {})}, **options)
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": {"app": name}},
            "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "template": {key: template[key] for key in ("metadata", "spec")},
        },
    }


async def test_a_deployment_moves_unless_its_budget_forbids_and_a_protected_one_rolls(cluster, cli):
    gangs = Gangs(cluster)
    await serve_queues(cluster)
    cluster.start_controllers(["deployment", "replicaset"])
    cluster.start_kubelet()
    await cluster.create_all([node("n1", gpus=8), deployment("a", 4)])
    service = await cluster.start_muster(config=consolidating())
    [old] = await gangs.bound("a", 1)
    budget = disruption_budget(0, app="a")
    await cluster.create_all([node("n2", gpus=8), pod("b", 4, nodeName="n2"), budget])
    await gangs.add_nodes([])
    await cluster.create_all([pod("big", 8)])
    await gangs.waiting("big", "Unschedulable", "No running work can be moved")

    await cluster.delete("policy/v1/PodDisruptionBudget", "budget")
    assert await gangs.bound("big", 1) == {"big": "n1"}
    assert list((await gangs.bound("a", 1)).values()) == ["n2"]
    [event] = await eventually(lambda: cluster.list("Event", fieldSelector="reason=Moved"))
    assert event["involvedObject"]["name"] == old
    assert event["message"] == f"Muster moved it to make room for gang {cluster.namespace}/big."
    _, traces = await service.get(f"/traces/{cluster.namespace}/big")
    assert "Muster moved 1 pod to make room." in traces

    async def is_explained():
        for name in (old, "deployment/a"):
            assert "Muster moved it to make room for" in (await cli("explain", name)).stdout

    await eventually_passes(is_explained)

    protected = {"annotations": {"muster.dev/preemptible": "false"}}
    web = deployment("web", 1, 2, labels={"muster.dev/queue": "serving"}, **protected)
    await cluster.create_all([node("n3", gpus=3), queue("serving", guarantee=2), web])
    before = await gangs.bound("web", 2)
    await cluster.kubectl("rollout", "restart", "deployment/web", "-n", cluster.namespace)

    async def has_rolled():
        pods = await gangs.pods("web")
        assert len(pods) == 2
        assert pods.keys() == (await gangs.places("web")).keys() - before.keys()

    await eventually_passes(has_rolled)
