"""Prometheus metrics. No label takes a value that users choose."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from muster.state.state import State

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    def __init__(self, state: State) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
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
        # A series that first appears with a count of one has no rate.
        for outcome in ("bound", "held", "waiting", "conflict", "error"):
            self._cycles(outcome)
        for result in ("bound", "failed"):
            self._binds(result)

        leader = Gauge("muster_leader", "1 on the replica that schedules.", registry=registry)
        leader.set_function(lambda: state.leading)
        pending = Gauge("muster_pending_pods", "Our pods that have no node.", registry=registry)
        pending.set_function(lambda: sum(len(gang.members.pending) for gang in state.books.gangs))

    def cycle_ended(self, outcome: str) -> None:
        self._cycles(outcome).inc()

    def bind_ended(self, seconds: float, *, failed: bool) -> None:
        self._bind_seconds.observe(seconds)
        self._binds("failed" if failed else "bound").inc()
