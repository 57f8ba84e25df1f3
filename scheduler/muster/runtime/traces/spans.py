"""Turns a cycle's record into OpenTelemetry spans, of which there are never many.

The spans are already over when they are built, so they are made in their finished form. Replaying
them through the SDK's `Tracer` would give the same result at several times the cost.
"""

from collections.abc import Sequence
from importlib.metadata import version

from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.resources import OTELResourceDetector as EnvironmentDetector
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags

from muster.runtime.traces.events import (
    Attributes,
    decision_attributes,
    decision_events,
    victim_attributes,
)
from muster.runtime.traces.lines import eviction_line
from muster.runtime.traces.record import QUEUE_WAIT, Bind, CycleRecord, EvictedBy, Stage, clipped

MOST_BIND_SPANS = 16

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_UNSET = Status(StatusCode.UNSET)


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
        if cycle.evicted_by:
            return self._eviction(cycle, cycle.evicted_by)
        root, links, events = _root(cycle.trace_id), list(map(Link, _submitters(cycle))), []
        if decision := cycle.decision:
            bound_by = dict.fromkeys(each.trace_id for each in decision.victims if each.trace_id)
            links += [Link(_root(each), {"muster.link": "victim"}) for each in bound_by]
            at = next((s.end_ns for s in cycle.stages if s.name == QUEUE_WAIT), None)
            events = [Event(name, each, at) for name, each in decision_events(decision)]
        error = cycle.message if cycle.outcome == "error" else None
        attributes = _cycle_attributes(cycle)
        spans = [self._span("schedule", cycle.whole, None, attributes, error, links, events, root)]
        spans += [self._span(stage.name, stage, root) for stage in cycle.stages]
        if cycle.binds:
            total, failed = len(cycle.binds), cycle.failed_binds
            counts: Attributes = {"muster.binds.total": total, "muster.binds.failed": failed}
            error = f"{failed} of {total} binds failed" if failed else None
            spans.append(binding := self._span("bind", cycle.binding, root, counts, error))
            spans += [
                self._span("bind pod", bind, binding.context, _bind_attributes(bind), bind.error)
                for bind in cycle.notable_binds(MOST_BIND_SPANS)
            ]
        return spans

    def _eviction(self, cycle: CycleRecord, by: EvictedBy) -> list[ReadableSpan]:
        """A span in each of the victim's traces. A submitter's names only the evictor's queue."""
        links = [Link(_root(by.trace_id), {"muster.link": "evicted by"})] if by.trace_id else []
        full = victim_attributes(by.victim) | cycle.k8s
        full |= {"muster.evictor.queue": by.queue} if by.queue else {}
        brief = {key: value for key, value in full.items() if key != "muster.victim.figures"}
        full |= {"muster.evictor.gang": by.gang} if by.gang else {}
        full["muster.explanation"] = clipped(eviction_line(by))
        parents = [(_root(each), full) for each in (cycle.trace_id, *by.also_bound_by)]
        parents += [(each, brief) for each in _submitters(cycle) if each.trace_flags.sampled]
        return [self._span("evicted", cycle.whole, p, said, links=links) for p, said in parents]

    def _span(
        self,
        name: str,
        times: Stage | Bind,
        parent: SpanContext | None,
        attributes: Attributes | None = None,
        error: str | None = None,
        links: Sequence[Link] = (),
        events: Sequence[Event] = (),
        context: SpanContext | None = None,
    ) -> ReadableSpan:
        if parent:
            context = SpanContext(parent.trace_id, self._ids.generate_span_id(), False, _SAMPLED)
        return ReadableSpan(
            name,
            context,
            parent,
            self._resource,
            attributes,
            events,
            links,
            status=_UNSET if error is None else Status(StatusCode.ERROR, clipped(error)),
            start_time=times.start_ns,
            end_time=times.end_ns,
            instrumentation_scope=self._scope,
        )


def _root(trace_id: str) -> SpanContext:
    """A cycle's root has the end of the trace id as its own, so that any leader can name it."""
    return SpanContext(int(trace_id, 16), int(trace_id[16:], 16) or 1, False, _SAMPLED)


def _submitters(cycle: CycleRecord) -> list[SpanContext]:
    return [
        SpanContext(int(to.trace_id, 16), int(to.span_id, 16), True, TraceFlags(to.sampled))
        for to in cycle.links
    ]


def _bind_attributes(bind: Bind) -> Attributes:
    """On the resource, the `k8s.` attributes would mean Muster's own pod."""
    return {
        "muster.pod": bind.pod,
        "muster.node": bind.node,
        "k8s.namespace.name": bind.namespace,
        "k8s.pod.name": bind.pod,
        "k8s.pod.uid": bind.uid,
        "k8s.node.name": bind.node,
    }


def _cycle_attributes(cycle: CycleRecord) -> Attributes:
    attributes: Attributes = {
        "muster.gang": cycle.gang,
        "muster.members": cycle.members,
        "muster.outcome": cycle.outcome,
        "k8s.namespace.name": cycle.gang.partition("/")[0],
        **cycle.k8s,
    }
    if cycle.peers:
        attributes["muster.gang_group"] = (cycle.gang, *cycle.peers)
    if cycle.decision:
        attributes |= decision_attributes(cycle.decision)
    if cycle.reason:
        attributes["muster.reason"] = cycle.reason
    if cycle.message:
        attributes["muster.message"] = clipped(cycle.message)
    for plugin, seconds in cycle.plugin_seconds.items():
        attributes[f"muster.plugin.{plugin}.seconds"] = seconds
    return attributes
