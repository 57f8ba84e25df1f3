"""A collector and `muster trace` are told why a gang went where it did, and who evicted whom."""

import json

import anyio

from tests.support.command import muster
from tests.support.gangs import Gangs
from tests.support.manifests import gang, node, nodes, queue
from tests.support.otlp import http_sink
from tests.support.sharing import members, work
from tests.support.teams import serve_queues
from tests.support.waiting import eventually

SUBMITTER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


async def test_decisions_and_an_eviction_after_a_restart_reach_a_collector_and_the_command(cluster):
    async def trace_of(name):
        return (await cluster.get("Pod", name))["metadata"]["annotations"]["muster.dev/trace-id"]

    async def command(name, *args):
        args = "trace", name, "-n", cluster.namespace, "--server", service.url, *args
        result = await anyio.to_thread.run_sync(lambda: muster(*args, env={"COLUMNS": "400"}))
        assert result.returncode == 0, result.stderr
        return result.stdout

    gangs, home = Gangs(cluster), cluster.namespace
    await serve_queues(cluster)
    broken = node("broken", gpus=2, taints=[{"key": "repair", "effect": "NoSchedule"}])
    traceparent = {"traceparent": "00-{}-{}-01".format(*SUBMITTER)}
    await cluster.create_all([queue("a", guarantee=8), queue("b"), *nodes(2, 2), broken])
    await cluster.create_all(members("old", "b", 3, annotations=traceparent))
    with http_sink() as sink:
        service = await cluster.start_muster("--no-leader-elect", env=sink.env)
        places, bound_by = await gangs.bound("old", 3), await trace_of("old-0")
        assert await service.terminate() == 0

        service = await cluster.start_muster("--no-leader-elect", env=sink.env)
        await cluster.create(work("new", "a", 2))

        async def all_terminating():
            pods = (await gangs.pods("old")).values()
            return all("deletionTimestamp" in each["metadata"] for each in pods)

        await eventually(all_terminating)
        await gangs.remove("old")
        await gangs.bound("new", 1)
        group = {"gang-group": "left,right"}
        await cluster.create_all(
            [*gang("left", [0], settings=group), *gang("right", [0], settings=group)]
        )
        await gangs.bound("right", 1)
        evicted_by, group_trace = await trace_of("new"), await trace_of("right-0")
        screen, [as_json] = await command("old"), json.loads(await command("new", "-o", "json"))
        for name in ("left", "right"):
            assert group_trace in (await service.get(f"/traces/{home}/{name}"))[1]
        assert await service.terminate() == 0

    root = sink.trace(bound_by)[0]
    assert (root.attributes["k8s.namespace.name"], root.attributes["muster.queue"]) == (home, "b")
    (name, turn), *placements = root.events
    assert (name, turn["muster.turn.guaranteed"]) == ("turn", False)
    assert {each["k8s.pod.name"]: each["k8s.node.name"] for _, each in placements} == places
    _, second, third = (each for _, each in placements)
    assert second["muster.node.score.packing"] > second["muster.node.runner_up_score.packing"]
    assert {second["k8s.node.name"], second["muster.node.runner_up"]} == {"n1", "n2"}
    assert (third["muster.node.removed.taints"], third["muster.node.removed.resources"]) == (1, 1)

    evictor = sink.trace(evicted_by)[0]
    victim = dict(evictor.events)["victim"]
    assert (victim["muster.gang"], victim["muster.victim.grounds"]) == (f"{home}/old", "Guarantee")
    assert "queue b uses 3 nvidia.com/gpu of a guarantee of 0" in victim["muster.victim.figures"]
    assert evictor.links == [(bound_by, root.span_id)]
    assert evictor.attributes["k8s.pod.name"] == "new"

    own, submitters = (span for span in sink.spans if span.name == "evicted")
    assert (own.trace_id, own.parent_id) == (bound_by, root.span_id)
    assert (submitters.trace_id, submitters.parent_id) == SUBMITTER
    assert own.links == submitters.links == [(evicted_by, evictor.span_id)]
    assert own.attributes["muster.evictor.gang"] == f"{home}/new"
    assert submitters.attributes["muster.evictor.queue"] == "a"
    assert "/new" not in str(submitters.attributes)

    assert f"evicted for {home}/new by queue a, 3 pods on n1, n2: Guarantee" in screen
    assert f"See trace {evicted_by}." in screen
    assert as_json["decision"]["victims"][0]["trace_id"] == bound_by
    assert sink.trace(group_trace)[0].attributes["muster.gang_group"] in (
        [f"{home}/left", f"{home}/right"],
        [f"{home}/right", f"{home}/left"],
    )
