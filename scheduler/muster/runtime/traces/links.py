"""Reads the W3C `traceparent` annotation, by which a pod names the span that submitted it."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import islice

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from muster.model.pods import Pod
from muster.runtime.traces.record import Link

MOST_LINKS = 16

_KEY = "traceparent"
_MOST_VALUES = 4 * MOST_LINKS  # So that a huge gang with malformed values costs little too.
_LONGEST_VALUE = 256  # Version 00 has 55 characters, and later ones may add fields.


def links_of(pods: Iterable[Pod]) -> tuple[Link, ...]:
    """The first few distinct spans that these pods name. A malformed value names none."""
    values = {pod.annotations[_KEY]: None for pod in pods if _KEY in pod.annotations}
    if not values:
        return ()
    parsed = (_parse(each) for each in islice(values, _MOST_VALUES) if len(each) <= _LONGEST_VALUE)
    return tuple(dict.fromkeys(filter(None, parsed)))[:MOST_LINKS]


@lru_cache(maxsize=1024)
def _parse(value: str) -> Link | None:
    context = TraceContextTextMapPropagator().extract({_KEY: value})
    span = trace.get_current_span(context).get_span_context()
    if not span.is_valid:
        return None
    return Link(f"{span.trace_id:032x}", f"{span.span_id:016x}", span.trace_flags.sampled)
