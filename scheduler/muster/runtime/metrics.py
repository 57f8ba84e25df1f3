"""Prometheus metrics. No label takes a value that a pod's author chooses."""

from collections.abc import Iterable, Mapping
from functools import cache

from msgspec import Struct
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily

from muster.runtime.lag import Lag
from muster.runtime.status.gauges import gauges
from muster.runtime.status.overview import Overview
from muster.state.state import State

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    def __init__(self, state: State) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.lag = Lag(state, registry)
        self.cycle_seconds = Histogram(
            "muster_cycle_duration_seconds",
            "Time from taking a gang off the queue to the decision on its plan.",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self._bind_seconds = Histogram(
            "muster_bind_duration_seconds",
            "Time from sending a Binding to knowing its result.",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        cycles = Counter("muster_cycles", "Finished cycles.", ["outcome"], registry=registry)
        binds = Counter("muster_binds", "Finished binds.", ["result"], registry=registry)
        self._cycles, self._binds = cache(cycles.labels), cache(binds.labels)
        self._evictions = Counter(
            "muster_evictions",
            "Bound pods that Muster chose to delete.",
            ["reason"],
            registry=registry,
        )
        self.periodic_retries = Counter(
            "muster_periodic_retries",
            "Parked gangs that were tried again although no hint had woken them.",
            registry=registry,
        )
        self.unhinted_wakeups = Counter(
            "muster_unhinted_wakeups",
            "Periodic retries that succeeded, each of which shows a missed hint.",
            registry=registry,
        )
        # A series that first appears with a count of one has no rate.
        for outcome in ("bound", "held", "waiting", "conflict", "error"):
            self._cycles(outcome)
        for result in ("bound", "failed"):
            self._binds(result)
        for reason in ("preempted", "released"):
            self._evictions.labels(reason)

        self.config_reloads = Counter(
            "muster_config_reloads", "Changed configs that have taken effect.", registry=registry
        )
        self.config_refused = Gauge(
            "muster_config_refused",
            "1 while the config file is bad, and the last good config is in use.",
            registry=registry,
        )
        leader = Gauge("muster_leader", "1 on the replica that schedules.", registry=registry)
        leader.set_function(lambda: state.leading)

    def cycle_ended(self, outcome: str) -> None:
        self._cycles(outcome).inc()

    def bind_ended(self, seconds: float, *, failed: bool) -> None:
        self._bind_seconds.observe(seconds)
        self._binds("failed" if failed else "bound").inc()

    def pod_evicted(self, *, preempted: bool) -> None:
        self._evictions.labels("preempted" if preempted else "released").inc()

    def exposition(self, overview: Overview | None, silences: Mapping[str, float]) -> bytes:
        """`silences` has the seconds since each watch last heard from the API server."""
        silence = GaugeMetricFamily(
            "muster_watch_silence_seconds",
            "Time since a watch was last known to be up to date.",
            labels=["resource"],
        )
        for resource, seconds in silences.items():
            silence.add_metric([resource], seconds)
        counted = gauges(overview) if overview else ()
        return generate_latest(_Families([*self._registry.collect(), silence, *counted]))


class _Families(Struct):
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families
