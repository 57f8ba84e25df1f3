"""Who evicted my work: the record, its writer and `muster explain`, on a real API server."""

# ruff: noqa: F811

import json
import time
from contextlib import asynccontextmanager
from functools import partial
from unittest.mock import Mock

import anyio
import pytest
from structlog.testing import capture_logs

from muster.kube.client import Client
from muster.kube.credentials import load_credentials
from muster.kube.wire.evictions import read_records
from muster.model.evictions import Eviction, EvictionCause, Grounds
from muster.model.gangs import Dialect, GangKey
from muster.model.pods import Owner
from muster.runtime.eviction_history import EvictionHistory
from muster.runtime.lane import Lane
from muster.runtime.tenant_status import TenantStatusWriter
from tests.cluster.test_lanes import deletes_forbidden  # noqa: F401
from tests.support import claims
from tests.support.asking import account, asked, examined
from tests.support.command import complaint, muster
from tests.support.gangs import priority_class
from tests.support.manifests import (
    gang,
    member_of,
    nodes,
    owned_by,
    pod,
    pod_group,
    queue,
    queued_job,
    resource_quota,
    slice_of,
)
from tests.support.proxy import answer
from tests.support.sharing import work
from tests.support.teams import add_namespace, serve_queues
from tests.support.waiting import eventually

STATUS = "muster-status"
KEY = "evictions.muster"
START = time.time()


async def stored(cluster, namespace=None):
    found = await cluster.get("ConfigMap", STATUS, namespace=namespace)
    text = (found or {}).get("data", {}).get(KEY)
    return read_records(text, time.time()) if text else []


def config_map(namespace, data, **fields):
    metadata = {"name": STATUS, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data, **fields}


def eviction(namespace, gang_name, name=None, *, owners=()):
    cause = EvictionCause(
        Grounds.GUARANTEE, START, GangKey("other", "secret", Dialect.NONE), "b", "t"
    )
    key = GangKey(namespace, gang_name, Dialect.MUSTER)
    return Eviction(
        cause, key, "a", name or f"{gang_name}-0", "", "n1", (), {}, 0, owners, "", True, False
    )


@asynccontextmanager
async def leading(kubeconfig):
    """A leader's history of evictions, which stops cleanly at the end of the block."""
    async with Client(await load_credentials(kubeconfig), connections=4) as client:
        writer = TenantStatusWriter(client, "muster", Lane(1), lambda: True)
        history = EvictionHistory(writer)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(writer.run)
            tasks.start_soon(history.run)
            await anyio.lowlevel.checkpoint()
            yield history
            with anyio.fail_after(60):
                await writer.flush()
            tasks.cancel_scope.cancel()


@pytest.fixture
async def teams(cluster):
    await serve_queues(cluster)
    await cluster.create_all([queue("a"), queue("b", guarantee=2)])


async def test_a_tenant_learns_who_evicted_its_job(cluster, teams, gangs, scheduler, cli):
    cluster.start_controllers(["job", "garbagecollector", "clusterrole-aggregation"])
    cluster.start_kubelet()
    await gangs.add_nodes(nodes(1, 2))
    job = queued_job("train", "a", pod("", 1, **member_of("muster", "workers")), 2)
    await cluster.create(job)
    gone = min(await gangs.bound("train", 2))
    other = await add_namespace(cluster, "other")
    await cluster.create(work("secret", "b", 2, metadata={"namespace": other}))
    await gangs.bound("secret", 1, namespace=other)
    assert await scheduler.service.terminate() == 0
    scheduler.kill()
    await scheduler.start(cluster)
    tenant = await account(cluster, "tenant", "ClusterRole", "view", scope="Role")
    explain = partial(asked, cli, "explain", kubeconfig=tenant)

    await gangs.waiting("train", "Unschedulable")
    for name, state in [("train", "Waiting"), ("workers", "Waiting"), (gone, "Evicted")]:
        found = await explain(name)
        [last] = found["evictions"]
        assert (found["state"], last["grounds"], last["count"]) == (state, "Guarantee", 2)
        assert (last["byQueue"], last["byGang"], last["nodes"]) == ("b", None, ["n1"])
    text = (await cli("explain", gone, kubeconfig=tenant)).stdout
    assert "a gang of the queue b took back" in text
    assert f"{gone} on n1" in text
    visible = json.dumps([await cluster.list(kind) for kind in ("ConfigMap", "Event", "Job")])
    assert ("secret" in visible, other in visible) == (False, False)

    await cluster.force_delete("Pod", "secret", namespace=other)
    again = await gangs.bound("train", 2)
    for name in ("job/train", "workers", min(again)):
        found = await explain(name)
        assert (found["state"], len(found["evictions"])) == ("Placed", 1)
    assert {each["name"]: each["node"] for each in (await explain("workers"))["members"]} == again

    await cluster.create(priority_class("high", 10))
    await cluster.create(work("urgent", "a", 2, priorityClassName="high"))
    await gangs.bound("urgent", 1)

    async def both_are_stored():
        return [each.count for each in await stored(cluster)] == [2, 2]

    await eventually(both_are_stored)
    await cluster.delete("Job", "train")

    async def has_gone():
        return not await gangs.pods("train")

    await eventually(has_gone)
    found = await explain("job/train")
    assert found["state"] == "Evicted"
    assert [(each["grounds"], each["byGang"]) for each in found["evictions"]] == [
        ("Priority", f"{cluster.namespace}/urgent"),
        ("Guarantee", None),
    ]
    await cluster.create(job)
    assert (await explain("train"))["evictions"] == []


async def test_a_release_is_recorded_but_not_a_refused_delete(
    cluster, gangs, deletes_forbidden, cli
):
    await gangs.add_nodes(nodes(1, 3))
    members = gang("g", [1, 1, 1], settings={"repair-timeout": "1s"})
    members[0]["metadata"]["labels"]["keep"] = "yes"
    await cluster.create_all(members)
    await gangs.bound("g", 3)
    await cluster.set_phase("g-2", "Failed")

    async def refused():
        return await cluster.list("Event", fieldSelector="reason=FailedDelete")

    await eventually(refused)
    await eventually(partial(stored, cluster))
    found = await asked(cli, "explain", "g-1")
    [last] = found["evictions"]
    assert (found["state"], last["grounds"], last["byQueue"]) == ("Evicted", "RepairTimeout", None)
    assert [each["name"] for each in last["pods"]] == ["g-1"]


async def test_an_overrun_and_a_fair_share_are_recorded(cluster, teams, gangs, cli):
    async def explained(name):
        async def recorded():
            return [each for each in await stored(cluster) if each.pod(name)]

        await eventually(recorded)
        [last] = (await asked(cli, "explain", name))["evictions"]
        return last["grounds"], last["byQueue"], last["nodes"]

    cluster.start_kubelet()
    await gangs.add_nodes(nodes(1, 2))
    await cluster.create(work("long", "a", settings={"max-runtime": "1h"}))
    await gangs.bound("long", 1)
    await cluster.create(work("big", "a", 2))
    await gangs.waiting("big", "Unschedulable")
    await cluster.create(work("short", "a", settings={"max-runtime": "1s"}))
    assert (await gangs.record("short"))["backfill"]
    await cluster.set_phase("long", "Succeeded")
    await gangs.bound("big", 1)
    assert await explained("short") == ("Overrun", "a", ["n1"])

    await cluster.force_delete("Pod", "big")
    await cluster.create_all([queue("c", reclaim="FairShare"), work("p-0", "a"), work("p-1", "a")])
    both = await gangs.bound("p", 2)
    await cluster.create(work("new", "c"))
    await gangs.bound("new", 1)
    [gone] = both.keys() - await gangs.bound("p", 1)
    assert await explained(gone) == ("FairShare", "c", ["n1"])


async def test_an_owner_a_pod_group_and_a_large_gangs_pod_are_found(cluster, cli):
    group = await cluster.create(pod_group("volcano", "group", 2))
    parent = owned_by("JobSet", "set", "set-1")
    child = await cluster.create(queued_job("set-w-0", "", metadata={"labels": {}, **parent}))
    suspended = await cluster.create(queued_job("held", "a"))
    owners = (
        Owner("Job", "set-w-0", "before-its-restart"),
        Owner("JobSet", "set", "set-1"),
        Owner("PodGroup", "group", group["metadata"]["uid"]),
    )
    async with leading(cluster.kubeconfig) as history:
        for index in range(300):
            history.add(eviction(cluster.namespace, "wide", f"wide-{index}", owners=owners))
        own = Owner("Job", "held", suspended["metadata"]["uid"])
        history.add(eviction(cluster.namespace, "its-gang", owners=(own,)))
    found = await asked(cli, "explain", "its-gang")
    assert (found["state"], len(found["evictions"])) == ("Waiting", 1)
    for name in ("jobset/set", "set", "podgroup/group", child["metadata"]["name"], "wide-299"):
        assert [each["count"] for each in (await asked(cli, "explain", name))["evictions"]] == [300]
    found = await asked(cli, "explain", "wide-299", "-A")
    assert found["evictions"][0]["pods"][0] == {"name": "wide-299", "node": "n1", "cards": []}
    assert "there is no" in complaint(await cli("explain", "wide-300"))
    words = f"muster explain --kubeconfig {cluster.kubeconfig} set"
    env = {"_MUSTER_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": "4"}
    assert (await anyio.to_thread.run_sync(partial(muster, env=env))).stdout == "set-w-0\n"

    await cluster.force_delete("Job", "set-w-0")
    await cluster.force_delete(f"{group['apiVersion']}/PodGroup", "group")
    successor = pod("wide-299", metadata=owned_by("JobSet", "set", "set-2"), scheduler="nobody")
    await cluster.create_all([pod_group("volcano", "group", 2), successor])
    for name in ("jobset/set", "podgroup/group", "wide-299"):
        assert (await asked(cli, "explain", name))["evictions"] == []


async def test_a_running_gang_shows_every_members_node_and_cards(cluster, cli):
    def member(name, card=None, **options):
        keys = {"muster.dev/pod-group": "g"} | ({"muster.dev/gpu": card} if card else {})
        return pod(name, annotations=keys, nodeName="n1", scheduler="nobody", **options)

    claim = claims.allocated(claims.claim("c", claims.wanted()), "n1", "gpu-3")
    await cluster.create(claim)
    status = {"status": claim["status"]}
    await cluster.patch("resource.k8s.io/v1/ResourceClaim", "c", status, subresource="status")
    whole, claiming = member("g-0", gpus=2), member("g-2", **claims.sharing("c"))
    await cluster.create_all([whole, member("g-1", "GPU-1", requests=slice_of(4)), claiming])
    text = (await cli("explain", "g")).stdout
    assert "g-0 on n1 (2 nvidia.com/gpu)\n" in text
    assert "g-1 on n1, card GPU-1 (1 nvidia.com/gpu-4gb)\n" in text
    assert f"g-2 on n1, card {claims.NVIDIA}/n1/gpu-3\n" in text


async def test_a_forged_record_stays_text(cluster, cli):
    forged = {"id": "", "at": int(START), "grounds": "{0.x}", "queue": "", "gang": "g"}
    text = json.dumps({"version": 1, "evictions": [forged | {"byQueue": "\x1b[2J[b]{}\n"}]})
    await cluster.create(config_map(cluster.namespace, {KEY: text, "evictions.x": "{"}))
    result = await cli("explain", "g")
    assert r"the queue \x1b[2J[b]{}\n." in result.stdout
    assert "cannot read the evictions in muster-status: it is damaged" in result.stderr


async def test_a_tenant_that_refuses_the_record_loses_only_its_own(cluster):
    suffixes = ("damaged", "bloated", "immutable", "quota", "deleted")
    damaged, bloated, immutable, quota, deleted = [
        await add_namespace(cluster, s) for s in suffixes
    ]
    none = resource_quota("none", {"configmaps": 0})
    none["metadata"]["namespace"] = quota
    await cluster.create_all(
        [
            config_map(damaged, {KEY: "{", "own": "kept"}),
            config_map(bloated, {"own": "x" * (2**20 - 50)}),
            config_map(immutable, {}, immutable=True),
            none,
        ]
    )
    status = {"status": {"hard": {"configmaps": "0"}, "used": {"configmaps": "0"}}}
    await cluster.patch("ResourceQuota", "none", status, namespace=quota, subresource="status")
    await cluster.delete("Namespace", deleted)
    namespaces = (bloated, immutable, quota, deleted, "never-was", damaged, cluster.namespace)
    async with leading(cluster.kubeconfig) as history:
        for namespace in namespaces:
            history.add(eviction(namespace, "g"))
        assert {record.by_gang for _, record, _ in history.recent()} == {"other/secret"}
    assert [len(await stored(cluster, each)) for each in namespaces] == [0, 0, 0, 0, 0, 1, 1]
    assert (await cluster.get("ConfigMap", STATUS, namespace=damaged))["data"]["own"] == "kept"
    await cluster.delete("ConfigMap", STATUS, namespace=bloated)

    async with leading(cluster.kubeconfig) as history:
        recalled = await eventually(lambda: [e for e in history.recent() if e[0] == damaged])
    assert [(each.by_queue, each.by_gang, seen) for _, each, seen in recalled] == [("b", "", False)]


async def test_a_flood_costs_few_writes_and_a_failed_one_is_repeated(cluster, proxy):
    proxy.inject(answer(500), when=lambda call: call.method == "PATCH", times=1)
    began = time.monotonic()
    async with leading(proxy.kubeconfig) as history:
        for number in range(4000):
            history.add(eviction(cluster.namespace, f"g{number}"))
            await anyio.lowlevel.checkpoint()
        await eventually(partial(stored, cluster))
        history.add(eviction(cluster.namespace, "last"))
    assert sum(call.method == "PATCH" for call in proxy.calls) <= 2 + (time.monotonic() - began) / 2
    kept = [each.gang for each in await stored(cluster)]
    assert (kept[:2], len(kept), len(history.recent())) == (["last", "g3999"], 500, 1000)


def test_namespaces_that_outrun_the_writes_take_bounded_memory():
    writer = Mock()
    history = EvictionHistory(writer)
    for number in (*range(5100), 0):
        history.add(eviction(f"n{number}", "g"))
    assert writer.put.call_count == 5001


async def test_an_older_chart_costs_one_warning_and_doctor_names_the_right(cluster, cli):
    labels = {"app.kubernetes.io/name": "muster", "app.kubernetes.io/component": "scheduler"}
    metadata = {"name": "muster", "labels": labels}
    await cluster.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})
    with capture_logs() as logs:
        async with leading(await cluster.service_account_kubeconfig("muster")) as history:
            for namespace in (cluster.namespace, "default"):
                history.add(eviction(namespace, "g"))
    [warning] = [each for each in logs if each["log_level"] == "warning"]
    assert 'cannot get resource "configmaps"' in warning["error"]
    _, findings = await examined(cli, cluster)
    assert "patch configmaps muster-status in all namespaces" in json.dumps(findings["rbac"])
