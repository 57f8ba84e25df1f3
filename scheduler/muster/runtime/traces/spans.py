"""Turns a cycle's record into OpenTelemetry spans, of which there are never many.

The spans are already over when they are built, so they are made in their finished form. Replaying
them through the SDK's `Tracer` would give the same result at several times the cost.
"""

from importlib.metadata import version

from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.resources import OTELResourceDetector as EnvironmentDetector
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags

from muster.runtime.traces.record import Bind, CycleRecord, Stage, clipped

MOST_BIND_SPANS = 16

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_UNSET = Status(StatusCode.UNSET)

_Attributes = dict[str, str | int | float]


class _SoleResource(Resource):
    """The encoder hashes the resource of each span, which the SDK does by way of JSON."""

    def __hash__(self) -> int:
        return 0


class SpanBuilder:
    def __init__(self) -> None:
        release = version("muster-scheduler")
        defaults = Resource.create({SERVICE_NAME: "muster", SERVICE_VERSION: release})
        resource = defaults.merge(EnvironmentDetector().detect())
        self._resource = _SoleResource(resource.attributes, resource.schema_url)
        self._scope = InstrumentationScope("muster", release)
        self._ids = RandomIdGenerator()

    def build(self, cycle: CycleRecord) -> list[ReadableSpan]:
        trace_id = int(cycle.trace_id, 16)
        spans: list[ReadableSpan] = []

        def add(
            name: str,
            times: Stage | Bind,
            parent: SpanContext | None,
            attributes: _Attributes | None = None,
            error: str | None = None,
        ) -> SpanContext:
            context = SpanContext(trace_id, self._ids.generate_span_id(), False, _SAMPLED)
            span = ReadableSpan(
                name,
                context,
                parent,
                self._resource,
                attributes,
                links=_links(cycle) if parent is None else (),
                status=_UNSET if error is None else Status(StatusCode.ERROR, clipped(error)),
                start_time=times.start_ns,
                end_time=times.end_ns,
                instrumentation_scope=self._scope,
            )
            spans.append(span)
            return context

        error = cycle.message if cycle.outcome == "error" else None
        root = add("schedule", cycle.whole, None, _cycle_attributes(cycle), error)
        for stage in cycle.stages:
            add(stage.name, stage, root)
        if cycle.binds:
            total, failed = len(cycle.binds), cycle.failed_binds
            counts: _Attributes = {"muster.binds.total": total, "muster.binds.failed": failed}
            error = f"{failed} of {total} binds failed" if failed else None
            binding = add("bind", cycle.binding, root, counts, error)
            for bind in cycle.notable_binds(MOST_BIND_SPANS):
                add("bind pod", bind, binding, _bind_attributes(bind), bind.error)
        return spans


def _links(cycle: CycleRecord) -> list[Link]:
    return [
        Link(SpanContext(int(to.trace_id, 16), int(to.span_id, 16), True, TraceFlags(to.sampled)))
        for to in cycle.links
    ]


def _bind_attributes(bind: Bind) -> _Attributes:
    """On the resource, the `k8s.` attributes would mean Muster's own pod."""
    return {
        "muster.pod": bind.pod,
        "muster.node": bind.node,
        "k8s.namespace.name": bind.namespace,
        "k8s.pod.name": bind.pod,
        "k8s.pod.uid": bind.uid,
        "k8s.node.name": bind.node,
    }


def _cycle_attributes(cycle: CycleRecord) -> _Attributes:
    attributes: _Attributes = {
        "muster.gang": cycle.gang,
        "muster.members": cycle.members,
        "muster.outcome": cycle.outcome,
    }
    if cycle.reason:
        attributes["muster.reason"] = cycle.reason
    if cycle.message:
        attributes["muster.message"] = clipped(cycle.message)
    for plugin, seconds in cycle.plugin_seconds.items():
        attributes[f"muster.plugin.{plugin}.seconds"] = seconds
    return attributes
