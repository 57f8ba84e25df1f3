"""`muster run` as an operator meets it: routes, logs, stopping, faults and traces."""

import json
import socket

import anyio
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.command import complaint, muster
from tests.support.manifests import gang, node, nodes, pod
from tests.support.otlp import grpc_sink, http_sink
from tests.support.outcomes import bound, events, placements, waiting
from tests.support.proxy import answer, lose_answer, relay
from tests.support.waiting import eventually, eventually_passes

GANGS = "/apis/v1/plugins/Coscheduling/gangs"


async def command(*args):
    return await anyio.to_thread.run_sync(muster, *args)


async def metrics(service):
    """Each sample's value, by its name followed by the values of its labels."""
    _, text = await service.get("/metrics", probe=True)
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {" ".join([each.name, *each.labels.values()]): each.value for each in samples}


async def shows(service, expected):
    async def check():
        found = await metrics(service)
        assert {name: found[name] for name in expected} == expected

    await eventually_passes(check)


async def holder(cluster):
    return (await cluster.get("Lease", "muster"))["spec"].get("holderIdentity")


def is_bind(call):
    return call.path.endswith("/binding")


async def test_routes_metrics_logs_and_muster_trace_all_show_one_gang(cluster):
    await cluster.create_all([*nodes(2, gpus=1), *gang("train", [1, 1]), pod("big", gpus=9)])
    service = await cluster.start_muster()
    gang_id = f"{cluster.namespace}/train"
    await shows(
        service,
        {
            "muster_leader": 1,
            "muster_pending_pods": 1,
            "muster_cycles_total bound": 1,
            "muster_binds_total bound": 2,
            "muster_binds_total failed": 0,
            "muster_bind_duration_seconds_count": 2,
        },
    )

    for path in ("/healthz", "/readyz", "/metrics"):
        assert (await service.get(path))[0] == (await service.get(path, probe=True))[0] == 200
    for path in (f"/traces/{gang_id}", GANGS, f"{GANGS.removesuffix('s')}/{gang_id}"):
        status, text = await service.get(path)
        assert (status, gang_id in text) == (200, True)
        assert (await service.get(path, probe=True))[0] == 404

    trace_id = (await cluster.get("Pod", "train-0"))["metadata"]["annotations"][
        "muster.dev/trace-id"
    ]
    drawn = (await command("trace", gang_id, "--server", service.url)).stdout
    assert f"{gang_id}  bound  2 pods" in drawn
    assert trace_id in drawn

    lines = [json.loads(line) for line in service.log.splitlines()]
    assert all({"time", "level", "event"} <= line.keys() for line in lines)
    [cycle] = [line for line in lines if line["event"] == "cycle"]
    assert (cycle["gang"], cycle["outcome"], cycle["trace_id"]) == (gang_id, "bound", trace_id)


async def test_it_is_alive_but_not_ready_until_it_has_listed_the_pods(cluster, proxy):
    refusal = proxy.inject(answer(403), when=lambda call: call.path == "/api/v1/pods")
    # Nor may a gateway's error page in place of discovery bring it down.
    proxy.inject(answer(200, "<html>"), when=lambda call: call.path.endswith("/v1beta1"), times=1)
    service = await cluster.start_muster(kubeconfig=proxy.kubeconfig, wait=False)
    await eventually(lambda: "RBAC" in service.log)
    assert (await service.get("/healthz"))[0] == 200
    assert (await service.get("/readyz"))[0] == 503
    assert await cluster.get("Lease", "muster") is None
    refusal.lift()
    await service.ready()


async def test_a_standby_names_the_leader_and_takes_over_when_that_stops(cluster):
    await cluster.create_all([node("n1", gpus=2), pod("first", gpus=1)])
    leader = await cluster.start_muster()
    standby = await cluster.start_muster()
    await bound(cluster, "first")
    identity = await holder(cluster)
    status, text = await standby.get(GANGS)
    assert (status, identity in text) == (503, True)
    assert identity in complaint(await command("trace", "first", "--server", standby.url))
    await shows(standby, {"muster_leader": 0})

    assert await leader.terminate() == 0
    assert json.loads(leader.log.splitlines()[-1])["event"] == "stopped"
    assert await holder(cluster) != identity

    await cluster.create_all([pod("second", gpus=1), pod("third", gpus=1)])
    await waiting(cluster, "third", "Unschedulable", "Insufficient nvidia.com/gpu")
    assert await bound(cluster, "second") == ["n1"]


async def test_a_leader_whose_lease_is_taken_stands_by_and_can_lead_again(cluster):
    service = await cluster.start_muster()
    usurper = {"holderIdentity": "usurper", "leaseDurationSeconds": 3600}
    await cluster.patch("Lease", "muster", {"spec": usurper})
    await shows(service, {"muster_leader": 0})
    await cluster.create_all([node("n1"), pod("p")])
    await shows(service, {"muster_pending_pods": 1})
    assert await placements(cluster) == {}

    await cluster.patch("Lease", "muster", {"spec": {"holderIdentity": ""}})
    assert await bound(cluster, "p") == ["n1"]


async def test_a_stop_finishes_the_binds_of_a_gang(cluster, proxy):
    resume = anyio.Event()

    async def hold_up(call):
        await resume.wait()
        return await relay(call)

    held = proxy.inject(hold_up, when=is_bind, times=1)
    await cluster.create_all([node("n1"), *gang("g", [1, 1])])
    service = await cluster.start_muster(kubeconfig=proxy.kubeconfig)
    await eventually(lambda: held.hits)
    service.program.process.terminate()
    await eventually(lambda: "stopping" in service.log)
    resume.set()
    assert await service.exited() == 0
    assert await placements(cluster) == {"g-0": "n1", "g-1": "n1"}


@pytest.mark.parametrize(
    ("fault", "requests"),
    [(lose_answer, 2), (answer(429, "slow down", {"Retry-After": "1"}), 3)],
    ids=["lost reply", "429"],
)
async def test_an_unconfirmed_bind_keeps_its_room_and_is_no_failure(
    cluster, proxy, fault, requests
):
    proxy.inject(fault, when=is_bind, times=1)
    await cluster.create_all([*nodes(2, gpus=1), *gang("g", [1, 1]), pod("rival", gpus=1)])
    service = await cluster.start_muster(kubeconfig=proxy.kubeconfig)
    assert sorted(await bound(cluster, "g-0", "g-1")) == ["n1", "n2"]
    await waiting(cluster, "rival", "Unschedulable")
    await shows(service, {"muster_binds_total bound": 2, "muster_binds_total failed": 0})
    assert sum(map(is_bind, proxy.calls)) == requests


async def test_a_status_write_that_fails_is_made_again(cluster, proxy):
    for status in (503, 401, 401):  # The client itself repeats a call once after a 401.
        proxy.inject(answer(status), when=lambda call: call.path.endswith("/p/status"), times=1)
    await cluster.create(pod("p"))
    await cluster.start_muster(kubeconfig=proxy.kubeconfig)
    message = await waiting(cluster, "p", "Unschedulable")
    assert [each["message"] for each in await events(cluster, "p", "FailedScheduling")] == [message]


@pytest.mark.parametrize("open_sink", [http_sink, grpc_sink])
async def test_the_trace_id_on_a_pod_names_the_exported_trace(cluster, open_sink):
    await cluster.create_all([node("n1"), *gang("g", [1, 1])])
    with open_sink() as sink:
        service = await cluster.start_muster(env=sink.env)
        await bound(cluster, "g-0", "g-1")
        assert await service.terminate() == 0
        pods = await cluster.list("Pod")
        [trace_id] = {each["metadata"]["annotations"]["muster.dev/trace-id"] for each in pods}
        root, *children = sink.trace(trace_id)
    assert root.attributes["muster.gang"] == f"{cluster.namespace}/g"
    assert root.attributes["muster.outcome"] == "bound"
    assert root.attributes["muster.plugin.packing.seconds"] > 0
    stages = ["queue wait", "pre-predicate", "place", "commit", "bind", "bind pod", "bind pod"]
    assert [span.name for span in children] == stages
    assert all(root.start_ns <= span.start_ns <= span.end_ns <= root.end_ns for span in children)


async def test_an_address_that_cannot_be_used_is_named(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for address in (f"127.0.0.1:{taken.getsockname()[1]}", "127.0.0..1:10251"):
            result = await command("run", "--kubeconfig", cluster.kubeconfig, "--listen", address)
            assert f"cannot listen on {address}" in complaint(result)


async def test_a_token_that_the_server_refuses_is_one_line(cluster):
    kubeconfig = cluster.plane.write_kubeconfig("stranger", token="wrong")
    assert "401" in complaint(await command("run", "--kubeconfig", kubeconfig))


async def test_a_server_that_is_not_kubernetes_is_one_line(proxy):
    proxy.inject(answer(200, "<html>Welcome</html>"))
    result = await command("run", "--kubeconfig", proxy.kubeconfig, "--listen", "127.0.0.1:0")
    assert "not as a Kubernetes API server" in complaint(result)
