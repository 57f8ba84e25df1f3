"""OTLP collectors on loopback, which decode what they receive with the official protobufs."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.trace.v1.trace_pb2 import Status


@dataclass(frozen=True)
class Span:
    trace_id: str
    span_id: str
    parent_id: str  # empty for a root
    name: str
    start_ns: int
    end_ns: int
    error: str | None
    attributes: dict
    resource: dict
    links: list  # of (trace id, span id)
    events: list  # of (name, attributes)


class Sink:
    """What a collector has received. `env` points an exporter at it."""

    def __init__(self):
        self.env = {}
        self.headers = []  # one dict for each request
        self.answering = threading.Event()  # clear it, and requests hang
        self.answering.set()
        self._requests = []
        self._arrival = threading.Condition()

    @property
    def spans(self):
        with self._arrival:
            return [span for request in self._requests for span in _spans(request)]

    def trace(self, trace_id, timeout=30):
        """The spans of one trace, once they have arrived."""

        def arrived():
            return [span for span in self.spans if span.trace_id == trace_id]

        with self._arrival:
            spans = self._arrival.wait_for(arrived, timeout)
        assert spans, f"trace {trace_id} did not arrive"
        return spans

    def receive(self, request, headers):
        with self._arrival:
            self._requests.append(request)
            self.headers.append({key.lower(): value for key, value in headers})
            self._arrival.notify_all()
        self.answering.wait()
        return ExportTraceServiceResponse()


@contextmanager
def http_sink():
    sink = Sink()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            if self.path != "/v1/traces":
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.headers["Content-Encoding"] == "gzip":
                body = gzip.decompress(body)
            sink.receive(ExportTraceServiceRequest.FromString(body), self.headers.items())
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        sink.env = _exporter_env("http/protobuf", server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield sink
        finally:
            sink.answering.set()
            server.shutdown()


@contextmanager
def grpc_sink():
    sink = Sink()

    class Collector(service.TraceServiceServicer):
        def Export(self, request, context):  # noqa: N802
            return sink.receive(request, context.invocation_metadata())

    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads)
        service.add_TraceServiceServicer_to_server(Collector(), server)
        sink.env = _exporter_env("grpc", server.add_insecure_port("127.0.0.1:0"))
        server.start()
        try:
            yield sink
        finally:
            sink.answering.set()
            server.stop(grace=None).wait()


def _exporter_env(protocol, port):
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "no_proxy": "127.0.0.1",
    }


def _spans(request):
    for batch in request.resource_spans:
        resource = _values(batch.resource.attributes)
        for span in (span for scope in batch.scope_spans for span in scope.spans):
            yield Span(
                trace_id=span.trace_id.hex(),
                span_id=span.span_id.hex(),
                parent_id=span.parent_span_id.hex(),
                name=span.name,
                start_ns=span.start_time_unix_nano,
                end_ns=span.end_time_unix_nano,
                error=span.status.message if span.status.code == Status.STATUS_CODE_ERROR else None,
                attributes=_values(span.attributes),
                resource=resource,
                links=[(link.trace_id.hex(), link.span_id.hex()) for link in span.links],
                events=[(event.name, _values(event.attributes)) for event in span.events],
            )


def _values(attributes):
    return {pair.key: _value(pair.value) for pair in attributes}


def _value(any_value):
    value = getattr(any_value, kind := any_value.WhichOneof("value"))
    return list(map(_value, value.values)) if kind == "array_value" else value
