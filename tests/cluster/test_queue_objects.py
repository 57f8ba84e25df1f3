"""What is stored about queues: the definition's rules, `muster get queues`, the usage history."""

import json

import anyio
import pytest

from muster.kube.client import ApiError
from muster.sandbox.definitions import queue_definition
from tests.support.command import complaint, muster
from tests.support.manifests import node, pod, queue
from tests.support.outcomes import bound
from tests.support.waiting import eventually, eventually_passes

QUEUE = "muster.dev/v1/Queue"
RBAC = "rbac.authorization.k8s.io"
GPU = "nvidia.com/gpu"
OFTEN = {"coordinator": {"usageHalfLife": "10s"}}  # The history is then stored every second.


@pytest.fixture
async def defined(cluster):
    definition = queue_definition()
    if not await cluster.get(definition["kind"], definition["metadata"]["name"]):
        await cluster.create(definition)


async def account(cluster, groups, resources, verbs):
    """The kubeconfig of a new service account with one cluster-wide rule."""
    name = cluster.namespace
    header = {"apiVersion": f"{RBAC}/v1", "metadata": {"name": name}}
    rule = {"apiGroups": groups, "resources": resources, "verbs": verbs}
    subject = {"kind": "ServiceAccount", "name": name, "namespace": name}
    binding = {"subjects": [subject], "roleRef": {"kind": "ClusterRole", "name": name}}
    await cluster.create(header | {"apiVersion": "v1", "kind": "ServiceAccount"})
    await cluster.create(header | {"kind": "ClusterRole", "rules": [rule]})
    await cluster.create(header | {"kind": "ClusterRoleBinding"} | binding)
    return await cluster.service_account_kubeconfig(name)


async def get_queues(kubeconfig, *args):
    command = ("get", "queues", "--kubeconfig", kubeconfig, *args)
    return await anyio.to_thread.run_sync(muster, *command)


@pytest.mark.usefixtures("defined")
async def test_a_bad_queue_is_refused_with_the_field_and_the_cause(cluster):
    for spec, words in [
        ({"parent": "team"}, "spec.parent.*its own parent"),
        ({"parent": "Not A Name"}, "spec.parent.*name of a queue"),
        ({"limit": {GPU: "lots"}}, "spec.limit.*must be a quantity"),
        ({"limit": {GPU: -1}}, "spec.limit.*zero or more"),
        ({"guarantee": {"cpu": "-1"}}, "spec.guarantee.*zero or more"),
        ({"limit": {"gpu": 1}}, "spec.limit.*as a pod names it"),
        ({"limit": {f"requests.{GPU}": 1}}, "spec.limit.*as a pod names it"),
        ({"guarantee": {"cpu": 2}, "limit": {"cpu": "1500m"}}, "spec.guarantee.*above the limit"),
        ({"weight": 0}, "spec.weight.*greater than 0"),
        ({"namespaces": ["a b"]}, "spec.namespaces.*name of a namespace"),
    ]:
        with pytest.raises(ApiError, match=words):
            await cluster.create(queue("team") | {"spec": spec})
    spec = {"guarantee": {GPU: "0.5"}, "limit": {GPU: 1, "memory": "1Ti"}, "namespaces": ["*"]}
    assert (await cluster.create(queue("team") | {"spec": spec}))["spec"] == spec


@pytest.mark.usefixtures("defined")
async def test_get_shows_the_tree_to_someone_who_may_list_only_queues(cluster):
    viewer = await account(cluster, ["muster.dev"], ["queues"], ["list"])
    await cluster.create_all(
        [
            queue("org", limit=8),
            queue("a", parent="org", guarantee=2, weight=1.5, namespaces=["a"]),
            queue("b", parent="org", namespaces=["b"]),
            queue("x", parent="y", namespaces=["b"]),
            queue("y", parent="x", namespaces=["b"]),
        ]
    )
    status = {"used": {GPU: "2.5", "pods": "3"}, "borrowed": {GPU: "0.5"}, "waiting": 4}
    await cluster.patch(QUEUE, "a", {"status": status}, subresource="status")

    table = await get_queues(viewer)
    assert table.stderr == "muster: 4 of 5 queues have no status: is Muster running?\n"
    assert table.stdout.splitlines()[3].startswith("  a ")
    assert [" ".join(line.split()) for line in table.stdout.splitlines()] == [
        "NAME WEIGHT GUARANTEE LIMIT USED BORROWED WAITING PROBLEM",
        "default 1 - - ? ? ?",
        "org 1 gpu=2 gpu=8 ? ? ?",
        "a 1.5 gpu=2 - gpu=2.5 gpu=0.5 4",
        "b 1 - - ? ? ?",
        "x 1 - - ? ? ? Queue x cannot be used: its parents form a cycle (x > y > x).",
        "y 1 - - ? ? ? Queue y cannot be used: its parents form a cycle (y > x > y).",
    ]
    org, a = json.loads((await get_queues(viewer, "-n", "a", "-o", "json")).stdout)["queues"]
    assert (org["name"], org["parent"], org["used"]) == ("org", None, None)
    place = {"name": "a", "parent": "org", "depth": 1, "weight": 1.5, "namespaces": ["a"]}
    assert a == place | {"guarantee": {GPU: "2"}, "limit": {}, "problem": None} | status

    await cluster.delete("ClusterRoleBinding", cluster.namespace)
    assert "you may not list queues.muster.dev" in complaint(await get_queues(viewer))


async def test_a_history_that_cannot_be_read_is_kept_and_stops_nothing(cluster):
    newer = '{"version": 2, "teams": {}}'
    header = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "muster-usage"}}
    await cluster.create(header | {"data": {"usage.json": newer, "other": "kept"}})
    service = await cluster.start_muster(config=OFTEN)
    await cluster.create_all([node("n"), pod("p", 1)])
    await bound(cluster, "p")

    async def is_moved(text):
        data = (await cluster.get("ConfigMap", "muster-usage"))["data"]
        assert (data.get("unreadable"), data["other"]) == (text, "kept")
        tenants = json.loads(data["usage.json"])["tenants"]
        assert [each["namespace"] for each in tenants] == [cluster.namespace]

    await eventually_passes(lambda: is_moved(newer))
    assert "it has version 2" in service.log
    await cluster.patch("ConfigMap", "muster-usage", {"data": {"usage.json": "{"}})
    await eventually_passes(lambda: is_moved("{"))
    assert "it is damaged" in service.log


async def test_a_history_that_cannot_be_stored_only_warns(cluster):
    homeless = cluster.plane.write_kubeconfig("homeless", namespace="missing")
    service = await cluster.start_muster("--no-leader-elect", kubeconfig=homeless, config=OFTEN)
    await cluster.create_all([node("n"), pod("p", 1)])
    await eventually(lambda: "cannot store the usage history" in service.log)
    await cluster.create(pod("q", 1))
    await bound(cluster, "q")
    assert await service.terminate() == 0
    assert service.log.count("cannot store the usage history") == 1
