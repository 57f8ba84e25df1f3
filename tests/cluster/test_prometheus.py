"""The dashboard, the alerts and the docs' queries, in a real Prometheus that scrapes two replicas.

Alerts wait for up to an hour. So their timing is tested on a made-up past, in which the series of
a real scrape stay as they were, but for one fault.
"""

import json
import re
import time
from contextlib import AsyncExitStack

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from muster.sandbox.definitions import queue_definition
from tests.support.api import Api
from tests.support.command import ROOT
from tests.support.manifests import gang, node, pod, queue
from tests.support.outcomes import bound
from tests.support.prometheus import exporter, sample, start_prometheus
from tests.support.waiting import eventually, eventually_passes

MONITORING = ROOT / "charts/muster/monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
[ALERTS] = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
MANUAL = "".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))
QUERIES = re.findall(r"```promql\n(.*?)```", MANUAL, re.DOTALL)
GPU = "nvidia.com/gpu"
ATTACHED = {"namespace": "ops", "job": "muster"}
VARIABLES = ATTACHED | {"resource": GPU, "__rate_interval": "1h", "__range": "1h"}


class Between:
    def __init__(self, least, most):
        self.bounds = least, most

    def __eq__(self, value):
        return value is not None and self.bounds[0] < value <= self.bounds[1]

    __hash__ = None

    def __repr__(self):
        return f"between {self.bounds}"


def hourly(count):
    """Prometheus extends what it has seen by up to a scrape's interval."""
    return Between(0.999 * count / 3600, 1.5 * count / 3600)


SOME = Between(0, float("inf"))
MINUTES = Between(0, 0.5)  # In GPU-hours.
LATENCY = {"median": Between(0, 30), "99th percentile": Between(0, 30)}
# By panel and legend. Series that are zero are left out.
PANELS = {
    "Leaders": {"": 1},
    "Refused configs": {"": 1},
    "GPUs allocated": {"": 5 / 16},
    "Waiting gangs": {"": 3},
    "Pending pods": {"": 4},
    "GPUs": {"allocated": 5, "held": 1, "free": 2, "unavailable": 8},
    "Waiting gangs by reason": {"WaitingForQuota": 1, "WaitingForMembers": 1, "Unschedulable": 1},
    "Fragmentation": {"free in a partly used node": 2, "most free on a node": 2},
    "Use of $resource by queue": {"red": 3, "blue": 5},
    "Use as a share of the guarantee": {"red": 1, "blue": 1},
    "Longest wait by queue": dict.fromkeys(("red", "blue", "default"), Between(0, 300)),
    "Running and held $resource by queue": {"red running": 3, "blue running": 2, "blue held": 3},
    "GPU-hours by queue": {"red": MINUTES, "blue": MINUTES},
    "GPU-hours": dict.fromkeys(("used", "borrowed", "lost to eviction", "held idle"), MINUTES),
    "Cycles": {"bound": hourly(3), "waiting": SOME, "held": SOME},
    "Binds": {"bound": hourly(3)},
    "Evictions": {"preempted": hourly(1)},
    "Cycle latency": LATENCY,
    "Bind latency": LATENCY,
    "The leader's event-loop lag": LATENCY,
    "Watch lag": LATENCY,
    "Longest silence of a watch": dict.fromkeys(("leader", "standby"), Between(0, 120)),
    "Memory": dict.fromkeys(("leader", "standby"), Between(2e7, 1e9)),
}
# The `promql` blocks of the manual, in order. `elsewhere` is a namespace.
RECIPES = [
    {"red (unknown)": MINUTES, "blue (unknown)": MINUTES},
    {"blue": Between(0, 64)},
    {"blue": 3},
    {"home": pytest.approx(0.9), "elsewhere": pytest.approx(0.3)},
    {"red": pytest.approx(0.3), "blue": pytest.approx(1.4)},
]


def dcgm(home):
    """What dcgm-exporter says of the cards in the scene."""
    uses = [*[(home, "owner", 90)] * 3, ("elsewhere", "small", 20), ("elsewhere", "small", 40)]
    return "".join(
        sample("DCGM_FI_DEV_GPU_UTIL", {"gpu": at, "namespace": namespace, "pod": name}, percent)
        for at, (namespace, name, percent) in enumerate([*uses, ("", "", 0)])
    )


def becomes(name, value, **labels):
    """A fault. A counter or a bucket grows by the value each minute."""
    return name, labels, value


def lasts(name, seconds):
    """A fault in which each of a histogram's samples takes this long."""
    return becomes(f"{name}_bucket", lambda labels: float(labels["le"]) >= seconds)


LEADER = {"instance": "leader"}
HALF_SERVED = becomes("muster_queue_running", 3, queue="blue", resource=GPU)
LONG_WAIT = becomes("muster_queue_longest_wait_seconds", 1900, queue="blue")
SCATTERED = becomes("muster_gpus_fragmented", 2)
# An alert, its faults, the minutes from their start until it fires, and what it then says.
CASES = [
    ("HasNoLeader", [becomes("muster_leader", 0)], 2, "No replica"),
    ("ConfigIsRefused", [becomes("muster_config_refused", 1, instance="standby")], 2, "refused"),
    (
        "WatchIsSilent",
        [becomes("muster_watch_silence_seconds", 200, resource="pods", instance="standby")],
        2,
        "no news of pods for 3m 20s",
    ),
    ("WatchLags", [lasts("muster_watch_lag_seconds", 10)], 11, "pods 9.5s late"),
    ("WatchLags", [lasts("muster_watch_lag_seconds", 5)], None, ""),
    ("EventLoopLags", [lasts("muster_event_loop_lag_seconds", 1)], 10, "runs 950ms late"),
    ("EventLoopLags", [lasts("muster_event_loop_lag_seconds", 0.5)], None, ""),
    ("BindsFail", [becomes("muster_binds_total", 3, result="failed", **LEADER)], 15, "75% of"),
    ("BindsFail", [becomes("muster_binds_total", 0.1, result="failed", **LEADER)], None, ""),
    ("CyclesFail", [becomes("muster_cycles_total", 1, outcome="error", **LEADER)], 15, "errors"),
    ("MissesWakeups", [becomes("muster_unhinted_wakeups_total", 1, **LEADER)], 5, "retry"),
    ("QueueWaitsBelowGuarantee", [LONG_WAIT], 30, "queue blue"),  # It runs 2 and holds 3, of 5.
    ("QueueWaitsBelowGuarantee", [LONG_WAIT, HALF_SERVED], None, ""),
    ("GpusAreFragmented", [SCATTERED], 60, "25% of the GPUs"),
    ("GpusAreFragmented", [SCATTERED, becomes("muster_waiting_gangs", 0)], None, ""),
]
RULES = {rule["alert"].removeprefix("Muster"): rule for rule in ALERTS["rules"]}
HEALTHY_MINUTES, FAULTY_MINUTES = 65, 65


def group(name, job, rules, **changes):
    selector = f'job="{job}",namespace="ops"'
    rules = [each | {"expr": each["expr"].replace("SELECTOR", selector)} for each in rules]
    return {"name": name, "rules": [each | changes for each in rules]}


def groups():
    """Each case has its rule as shipped, and again with no wait, which shows its text at once."""
    yield group("live", "muster", RULES.values())
    for number, (alert, *_) in enumerate(CASES):
        yield group(f"{number} timed", number, [RULES[alert]])
        yield group(f"{number} at once", number, [RULES[alert]], **{"for": "0s"})


def past(scraped, number, fault_at):
    """Counters that had counted go on at one a minute, and nothing is slow."""
    alert, faults, *_ = CASES[number]
    for name, own, value in scraped:
        if name not in RULES[alert]["expr"]:
            continue
        labels = own | ATTACHED | {"job": number}
        counts = name.endswith(("_total", "_bucket"))
        before = after = (value > 0 or "le" in own) if counts else value
        for faulty, where, new in faults:
            if name == faulty and where.items() <= own.items():
                after = new(own) if callable(new) else new
        value = 0
        for minute in range(-HEALTHY_MINUTES, FAULTY_MINUTES + 1):
            value = value * counts + (before if minute < 0 else after)
            yield sample(name, labels, value, fault_at + 60 * minute)


async def scrape(replicas):
    return [
        (each.name, each.labels | {"instance": instance}, each.value)
        for instance, service in replicas.items()
        for family in text_string_to_metric_families((await service.get("/metrics"))[1])
        for each in family.samples
    ]


def filled(query):
    return re.sub(r"\$(\w+)", lambda name: VARIABLES[name[1]], query)


async def shown(prometheus, panel):
    values = {}
    for target in panel["targets"]:
        for labels, value in await prometheus.query(filled(target["expr"])):
            legend = target.get("legendFormat", "").replace("{{", "{").replace("}}", "}")
            assert legend.format_map(labels) not in values
            values[legend.format_map(labels)] = value
    return {legend: value for legend, value in values.items() if value}


async def play(cluster, prometheus):
    """Red takes its guarantee back from blue, and three gangs wait, one with a reservation."""
    if not await cluster.get("CustomResourceDefinition", "queues.muster.dev"):
        await cluster.create(queue_definition())
    red, blue = ({"muster.dev/queue": name} for name in ("red", "blue"))
    await cluster.create_all([queue("red", guarantee=3, limit=3), queue("blue")])
    await cluster.create_all([node("n1", gpus=4), node("off", unschedulable=True)])
    await cluster.create(pod("guest", 2, annotations=blue))
    cluster.start_kubelet()
    await bound(cluster, "guest")
    await eventually(lambda: prometheus.query("rate(muster_gpu_borrowed_seconds_total[1h]) > 0"))
    await cluster.create(pod("owner", 3, annotations=red))
    await bound(cluster, "owner")
    await cluster.patch("muster.dev/v1/Queue", "blue", queue("blue", guarantee=5))
    await cluster.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "elsewhere"}}
    )
    small = pod("small", 2, annotations=blue, metadata={"namespace": "elsewhere"})
    await cluster.create_all([node("n2", gpus=4), small])
    await bound(Api(cluster.client, "elsewhere"), "small")
    waiting = pod("over", 1, annotations=red), *gang("short", [1, 1], quorum=3)
    await cluster.create_all([*waiting, pod("large", 3, annotations=blue)])


async def test_the_dashboard_is_true_and_each_alert_fires_on_its_fault_alone(cluster, tmp_path):
    (config := tmp_path / "config.yaml").write_text("{}")
    replicas = {"leader": await cluster.start_muster()}
    replicas["standby"] = await cluster.start_muster("--config", config)
    unsent = []
    async with AsyncExitStack() as stack:
        targets = {each.probe_url: ATTACHED | {"instance": k} for k, each in replicas.items()}
        history = await stack.enter_async_context(exporter(lambda: unsent.pop() if unsent else ""))
        cards = await stack.enter_async_context(exporter(lambda: dcgm(cluster.namespace)))
        targets |= {history: {}, cards: {"namespace": "gpu-operator", "pod": "dcgm-exporter-1"}}
        prometheus = await start_prometheus(cluster, targets, list(groups()))

        await eventually(lambda: prometheus.query(f"sum(up) == {len(targets)}"))
        await play(cluster, prometheus)
        await eventually_passes(lambda: check_recipes(prometheus, cluster.namespace))
        scraped = await scrape(replicas)
        assert await pending(prometheus) == []

        config.write_text("actions: alocate")
        await eventually_passes(lambda: check_dashboard(prometheus))

        fault_at = int(time.time()) - 60 * FAULTY_MINUTES
        unsent.append("".join("".join(past(scraped, k, fault_at)) for k in range(len(CASES))))
        await check_alerts(prometheus, fault_at)

        async def is_pending(alert):
            assert await pending(prometheus) == [alert]

        await eventually_passes(lambda: is_pending("MusterConfigIsRefused"))
        for each in replicas.values():
            each.kill()
        await eventually_passes(lambda: is_pending("MusterHasNoLeader"))


async def pending(prometheus):
    """The alerts that the real replicas set off, less those that a busy machine may."""
    rules = (await prometheus.rules())["live"]
    assert {rule["health"] for rule in rules} == {"ok"}
    return [rule["name"] for rule in rules if rule["alerts"] and "Lags" not in rule["name"]]


async def check_dashboard(prometheus):
    assert {each["title"]: await shown(prometheus, each) for each in DASHBOARD["panels"]} == PANELS
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        offered = {labels[label] for labels, _ in await prometheus.query(filled(series))}
        assert VARIABLES[variable["name"]] in offered


async def check_recipes(prometheus, home):
    for query, expected in zip(QUERIES, RECIPES, strict=True):
        found = {
            " ".join(reversed(labels.values())).replace(home, "home"): value
            for labels, value in await prometheus.query(query)
        }
        assert {name: found.get(name) for name in expected} == expected, (query, found)


async def check_alerts(prometheus, fault_at):
    assert {alert for alert, _, minutes, _ in CASES if minutes} == RULES.keys()

    async def each_says_its_cause():
        rules = await prometheus.rules()
        for number, (alert, _, minutes, text) in enumerate(CASES):
            [rule] = rules[f"{number} at once"]
            said = [each["annotations"]["summary"] for each in rule["alerts"]]
            assert bool(said) == bool(minutes), (alert, said)
            assert all(text in each for each in said), said
        return rules

    rules = await eventually_passes(each_says_its_cause, within_seconds=30)
    span = fault_at - 60 * HEALTHY_MINUTES, fault_at + 60 * FAULTY_MINUTES
    fired = [await prometheus.fires_at(*rules[f"{k} timed"], *span, 60) for k in range(len(CASES))]
    minutes = [at and (at - fault_at) / 60 for at in fired]
    assert minutes == [case[2] for case in CASES]
