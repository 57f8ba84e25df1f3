"""The metrics of a running service, what the chart makes of them, and links between traces."""

import json
import re
from collections import defaultdict
from pathlib import Path

import anyio
import yaml
from prometheus_client.parser import text_string_to_metric_families

from muster.sandbox.definitions import queue_definition
from tests.support.manifests import gang, node, pod, queue
from tests.support.otlp import http_sink
from tests.support.outcomes import bound, waiting
from tests.support.waiting import eventually_passes

ROOT = Path(__file__).parents[2]
EVERYTHING = {"serviceMonitor": True, "alerts": True, "dashboard": True}
ADDED_BY_PROMETHEUS = {"job", "namespace", "instance"}
GPU = "nvidia.com/gpu"

_SELECTOR = re.compile(r"\b((?:muster|process)_\w+)(?:\{([^}]*)\})?")
_MATCHER = re.compile(r'(\w+)[=!~]+"([^"]*)"')
_GROUPING = re.compile(r"\b(?:by|without|on|ignoring) \(([^)]*)\)|, (\w+)\)$")
_SHOWN = re.compile(r"\$labels\.(\w+)|\{\{(\w+)\}\}")


async def rendered(cluster, release="muster", **monitoring):
    """What the `monitoring` values add to the chart, and its Deployment, by kind."""
    arguments = ("template", release, ROOT / "charts/muster", "-n", "ops", "--values", "-")
    result = await cluster.helm(*arguments, stdin=yaml.safe_dump({"monitoring": monitoring}))
    objects = filter(None, yaml.safe_load_all(result.stdout))
    return {each["kind"]: each for each in objects if "config.yaml" not in each.get("data", ())}


async def scrape(service):
    _, text = await service.get("/metrics", probe=True)
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


async def shows(service, expected):
    async def check():
        samples = await scrape(service)
        found = {" ".join([each.name, *each.labels.values()]): each.value for each in samples}
        assert {name: found.get(name) for name in expected} == expected

    await eventually_passes(check)


def queries(objects):
    """Each query of the alerts and the dashboard, with the text that shows its labels."""
    [group] = objects["PrometheusRule"]["spec"]["groups"]
    yield from ((rule["expr"], rule["annotations"]["summary"]) for rule in group["rules"])
    dashboard = json.loads(objects["ConfigMap"]["data"]["muster.json"])
    for panel in dashboard["panels"]:
        yield from ((each["expr"], each.get("legendFormat", "")) for each in panel["targets"])
    variables = dashboard["templating"]["list"]
    yield from ((each["query"], "") for each in variables if each["type"] == "query")


def assert_exported(query, text, samples):
    exported = defaultdict(lambda: defaultdict(set))
    for sample in samples:
        labels = exported[sample.name]
        for label, value in sample.labels.items():
            labels[label].add(value)
    known = set(ADDED_BY_PROMETHEUS)
    selectors = _SELECTOR.findall(query)
    assert selectors, query
    for name, matchers in selectors:
        assert name in exported, query
        known.update(exported[name])
        for label, value in _MATCHER.findall(matchers):
            if label not in ADDED_BY_PROMETHEUS:
                assert label in exported[name], query
                assert value.startswith("$") or value in exported[name][label], query
    named = (*_GROUPING.findall(query), *_SHOWN.findall(text))
    assert set(re.findall(r"\w+", " ".join(map(" ".join, named)))) <= known, query


async def test_the_metrics_are_true_and_are_all_that_the_chart_and_the_docs_name(cluster):
    definition = queue_definition()
    if not await cluster.get(definition["kind"], definition["metadata"]["name"]):
        await cluster.create(definition)
    red, blue = ({"muster.dev/queue": name} for name in ("red", "blue"))
    await cluster.create_all(
        [queue("red", guarantee=3, limit=3), queue("blue"), node("n1", gpus=4)]
    )
    await cluster.create_all([node("off", unschedulable=True), pod("guest", 2, annotations=blue)])
    cluster.start_kubelet()
    service = await cluster.start_muster()
    await bound(cluster, "guest")
    await cluster.create(pod("owner", 3, annotations=red))
    await bound(cluster, "owner")
    await cluster.create_all([pod("over", 1, annotations=red), *gang("short", [1, 1], quorum=3)])
    await shows(
        service,
        {
            "muster_evictions_total preempted": 1,
            "muster_evictions_total released": 0,
            "muster_pending_pods": 3,
            "muster_waiting_gangs WaitingForQuota": 1,
            "muster_waiting_gangs WaitingForMembers": 1,
            "muster_waiting_gangs Unschedulable": 0,
            "muster_gpus allocated": 3,
            "muster_gpus free": 1,
            "muster_gpus unavailable": 8,
            "muster_gpus_fragmented node": 1,
            "muster_gpus_most_free_on_a_node": 1,
            f"muster_queue_used red {GPU}": 3,
            f"muster_queue_used blue {GPU}": 0,
            f"muster_queue_guarantee red {GPU}": 3,
            f"muster_queue_limit red {GPU}": 3,
            f"muster_queue_limit blue {GPU}": None,
            "muster_queue_waiting_gangs red": 1,
        },
    )
    samples = await scrape(service)
    values = {each.name: each.value for each in samples}
    assert values["muster_event_loop_lag_seconds_count"] > 0
    assert values["muster_watch_lag_seconds_count"] > 0
    watched = {each.labels["resource"] for each in samples if "silence" in each.name}
    assert {"pods", "jobs.batch", "queues.muster.dev"} <= watched

    for query, text in queries(await rendered(cluster, **EVERYTHING)):
        assert_exported(query, text, samples)
    manual = await anyio.Path(ROOT / "docs/operations.md").read_text()
    ours = {re.sub("_(bucket|count|sum)$", "", name) for name in values if "_created" not in name}
    assert set(re.findall(r"\bmuster_\w+", manual)) == {k for k in ours if k.startswith("muster_")}


async def test_the_service_monitor_leads_to_the_pods_and_the_alerts_to_its_job(cluster):
    assert not {"Service", "ServiceMonitor", "PrometheusRule"} & (await rendered(cluster)).keys()
    objects = await rendered(cluster, "2.gpu", **EVERYTHING, labels={"release": "prometheus"})
    service, monitor = objects["Service"], objects["ServiceMonitor"]
    template = objects["Deployment"]["spec"]["template"]
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    [endpoint], [port] = monitor["spec"]["endpoints"], service["spec"]["ports"]
    assert endpoint["port"] == port["name"]
    assert [port["targetPort"]] == [k["name"] for k in template["spec"]["containers"][0]["ports"]]
    for kind in ("ServiceMonitor", "PrometheusRule", "ConfigMap"):
        assert objects[kind]["metadata"]["labels"]["release"] == "prometheus"
    assert objects["ConfigMap"]["metadata"]["labels"]["grafana_dashboard"] == "1"

    job = service["metadata"]["name"]
    service["metadata"]["namespace"] = cluster.namespace
    await cluster.call("POST", await cluster.path("Service"), service, params={"dryRun": "All"})
    own = await rendered(cluster, alerts=True, selector='app="muster"')
    for chart, selector in ((objects, f'job="{job}",namespace="ops"'), (own, 'app="muster"')):
        for rule in chart["PrometheusRule"]["spec"]["groups"][0]["rules"]:
            assert all(selector in matchers for _, matchers in _SELECTOR.findall(rule["expr"]))


async def test_a_traceparent_links_each_cycle_of_its_gang_to_the_submitter(cluster):
    submitter = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    good, bad = ({"traceparent": text} for text in ("00-{}-{}-01".format(*submitter), "00-zz"))
    await cluster.create_all([node("n1"), *gang("g", [1, 1], quorum=3, annotations=good)])
    with http_sink() as sink:
        service = await cluster.start_muster(env=sink.env)
        await waiting(cluster, "g-0", "WaitingForMembers")
        await cluster.create_all([*gang("g", [1], quorum=3, first=2), pod("p", annotations=bad)])
        await bound(cluster, "g-0", "g-1", "g-2", "p")
        assert await service.terminate() == 0
    cycles = [
        (
            span.attributes["muster.gang"].split("/")[1],
            span.attributes["muster.outcome"],
            span.links,
        )
        for span in sink.spans
        if not span.parent_id
    ]
    assert sorted(cycles) == [
        ("g", "bound", [submitter]),
        ("g", "waiting", [submitter]),
        ("p", "bound", []),
    ]
    assert not any(span.links for span in sink.spans if span.parent_id)
    assert submitter[0] not in {span.trace_id for span in sink.spans}
