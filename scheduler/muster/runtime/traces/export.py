"""Sends cycles to an OTLP collector from a thread of its own, at a bounded cost.

The event loop only appends to a bounded backlog, so a slow or dead collector loses traces and
nothing else. The SDK's batch processor is not used: it takes spans that are already built, and
drops single spans, where this drops whole traces, the dullest first, before paying for them.
"""

import threading
from collections import deque

import structlog
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.sdk.trace.sampling import Decision, TraceIdRatioBased

from muster.runtime.traces.packed import PackedCycle
from muster.runtime.traces.record import CycleRecord
from muster.runtime.traces.settings import ExportSettings
from muster.runtime.traces.spans import SpanBuilder

# One batch goes out each second, which makes its size the rate limit: about 5% of a core.
SPANS_PER_BATCH = 1000
CYCLES_PER_BACKLOG = 1000
FLUSH_SECONDS = 2.0

log = structlog.get_logger()


class Export:
    """Runs from its creation until `close`."""

    def __init__(self, settings: ExportSettings) -> None:
        self._exporter = _otlp_exporter(settings)
        self._spans = SpanBuilder()
        ratio = settings.sample_ratio
        self._sampler = None if ratio is None else TraceIdRatioBased(ratio)
        # One for each rank. A deque needs no lock between the thread that appends and the one
        # that pops, and a full one drops its oldest entry.
        self._backlogs = [deque[PackedCycle](maxlen=CYCLES_PER_BACKLOG) for _ in range(3)]
        self._closing = threading.Event()
        # A daemon, so that a request to a silent collector cannot keep the process alive.
        self._thread = threading.Thread(target=self._run, name="trace-export", daemon=True)
        self._thread.start()

    def offer(self, cycle: CycleRecord, packed: PackedCycle) -> None:
        if self._is_sampled(cycle):
            self._backlogs[_rank(cycle)].append(packed)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(FLUSH_SECONDS)
        if self._thread.is_alive():
            log.warning("gave up sending the last traces", after_seconds=FLUSH_SECONDS)
            for backlog in self._backlogs:
                backlog.clear()
        self._exporter.shutdown()

    def _is_sampled(self, cycle: CycleRecord) -> bool:
        if self._sampler is None:
            return True
        verdict = self._sampler.should_sample(None, int(cycle.trace_id, 16), "schedule")
        return verdict.decision is Decision.RECORD_AND_SAMPLE

    def _run(self) -> None:
        while not self._closing.wait(1):
            if self._sampler is None:
                self._send_batch()
            else:
                self._send_all()
        self._send_all()

    def _send_all(self) -> None:
        while self._send_batch() >= SPANS_PER_BATCH:
            pass

    def _send_batch(self) -> int:
        """Send the best-ranked cycles that wait, and return how many spans and events they made."""
        batch, size = list[ReadableSpan](), 0
        try:
            for backlog in self._backlogs:
                while backlog and size < SPANS_PER_BATCH:
                    batch += (spans := self._spans.build(backlog.popleft().unpacked()))
                    size += len(spans) + len(spans[0].events)
            if batch:
                self._exporter.export(batch)  # It retries, and logs what it could not send.
        except Exception:
            log.exception("could not export traces")
        batch.clear()  # A failed request leaves a reference cycle that holds this list.
        return size


def _rank(cycle: CycleRecord) -> int:
    """Failures and evictions, then gangs and all with a decision, then lone pods simply bound."""
    decision = cycle.decision
    if cycle.outcome in ("error", "conflict", "evicted") or (decision and decision.victims):
        return 0
    return 1 if cycle.members > 1 or cycle.outcome != "bound" or decision else 2


def _otlp_exporter(settings: ExportSettings) -> SpanExporter:
    # Each of the two brings a large library with it, so only the one in use is imported.
    if settings.grpc:
        from grpc import Compression
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        # Left to read the variable itself, this exporter refuses the standard value "none".
        compression = Compression.Gzip if settings.gzip else Compression.NoCompression
        return over_grpc.OTLPSpanExporter(compression=compression)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()
