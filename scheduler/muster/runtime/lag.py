"""Measures how late the event loop runs, and how far the state is behind the API server."""

import time

import anyio
from prometheus_client import CollectorRegistry, Histogram

from muster.model.placements import TRACE_ID
from muster.state.effects import BindPod
from muster.state.state import State

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_LOOP_PERIOD_SECONDS = 0.1
_WATCH_PERIOD_SECONDS = 1.0
_WATCH_POLL_SECONDS = 0.004
_LONGEST_WATCH_LAG_SECONDS = 30


class Lag:
    def __init__(self, state: State, registry: CollectorRegistry) -> None:
        self._state = state
        self._sample: tuple[BindPod, float] | None = None
        self._sampled = anyio.Event()
        self._loop = Histogram(
            "muster_event_loop_lag_seconds",
            "How late a timer fires, sampled ten times a second.",
            buckets=_BUCKETS,
            registry=registry,
        )
        self._watch = Histogram(
            "muster_watch_lag_seconds",
            "Time from the answer to a Binding until the watch has brought it into the state.",
            buckets=_BUCKETS,
            registry=registry,
        )

    def offer(self, bind: BindPod) -> None:
        """Take note of a bind that has just succeeded, unless one is being followed."""
        if self._sample is None:
            self._sample = bind, time.monotonic()
            self._sampled.set()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._time_the_watch)
            while True:
                due = time.monotonic() + _LOOP_PERIOD_SECONDS
                await anyio.sleep(_LOOP_PERIOD_SECONDS)
                self._loop.observe(max(time.monotonic() - due, 0))

    async def _time_the_watch(self) -> None:
        """Our own write is timed on one clock. Objects' times are whole seconds, on another."""
        while True:
            await self._sampled.wait()
            assert self._sample is not None
            bind, since = self._sample
            while (lag := time.monotonic() - since) < _LONGEST_WATCH_LAG_SECONDS:
                if self._watch_has_shown(bind):
                    break
                await anyio.sleep(max(_WATCH_POLL_SECONDS, lag / 10))
            self._watch.observe(lag)
            await anyio.sleep(_WATCH_PERIOD_SECONDS)
            self._sample, self._sampled = None, anyio.Event()

    def _watch_has_shown(self, bind: BindPod) -> bool:
        pod = self._state.views.pods.get(bind.pod.uid)
        if pod is None:
            return True
        return bool(pod.resource_version) and pod.annotations.get(TRACE_ID) == bind.plan_id
