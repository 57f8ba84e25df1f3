"""What the service sees of tracing: it hands in finished cycles, and asks for recent ones."""

import random
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext

import structlog

from muster.runtime.traces.export import Export
from muster.runtime.traces.history import History
from muster.runtime.traces.packed import pack
from muster.runtime.traces.record import CycleRecord
from muster.runtime.traces.settings import read_settings

log = structlog.get_logger()


class Tracer:
    """For use on the main loop only. No method blocks."""

    def __init__(self, export: Export | None = None) -> None:
        self._export = export
        self._history = History()
        self._random = random.Random()  # Its own, in case a plugin seeds the global one.

    def new_trace_id(self) -> str:
        return self._random.randbytes(16).hex()

    def record(self, cycle: CycleRecord) -> None:
        packed = pack(cycle)
        self._history.add(cycle, packed)
        if self._export is not None:
            self._export.offer(cycle, packed)

    def recent(self, gang: str) -> list[CycleRecord]:
        """The last few cycles of the gang `namespace/name`, oldest first."""
        return self._history.recent(gang)


@contextmanager
def open_tracer() -> Iterator[Tracer]:
    """A tracer that exports as the OTEL_* variables say. No value of theirs stops Muster.

    Leaving the block sends what is left, and can take `export.FLUSH_SECONDS`.
    """
    export = None
    try:
        if settings := read_settings():
            export = Export(settings)
    except Exception as error:  # The SDK reads more variables than `read_settings` knows.
        log.warning("exporting no traces with these OTEL_* values", error=repr(error))
    with closing(export) if export else nullcontext():
        yield Tracer(export)
