"""Draws recorded cycles as waterfalls: a row for each stage and bind, on a shared time axis."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import msgspec
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from muster.cli.terminal import plain
from muster.model.errors import counted
from muster.runtime.traces.lines import decision_lines
from muster.runtime.traces.record import QUEUE_WAIT, Bind, CycleRecord, Stage

_MAX_BIND_ROWS = 8
_MAX_PLUGINS = 4
_LABEL_WIDTH = 34
_OUTCOME_STYLES = {"bound": "green", "held": "cyan", "waiting": "yellow"}


def waterfall(cycles: Sequence[CycleRecord]) -> RenderableType:
    """The cycles one below the other, ready for `Console.print`."""
    parts: list[RenderableType] = []
    for cycle in cycles:
        if parts:
            parts.append(Text())
        parts += _heading(cycle)
        if not cycle.evicted_by:
            parts += [_timeline(cycle), *_footnotes(cycle)]
        parts += map(_indented, decision_lines(cycle))
    return Group(*parts)


def _heading(cycle: CycleRecord) -> Iterator[Text]:
    whole = cycle.whole
    yield Text.assemble(
        _styled(cycle.gang, "bold"),
        "  ",
        _styled(cycle.outcome, _OUTCOME_STYLES.get(cycle.outcome, "red")),
        f"  {counted(cycle.members, 'pod')}",
        "" if cycle.evicted_by else f"  {_duration(whole.end_ns - whole.start_ns)}",
    )
    ended = datetime.fromtimestamp(whole.end_ns / 1e9, UTC)
    yield _styled(f"trace {cycle.trace_id}  {ended:%Y-%m-%d %H:%M:%S} UTC", "dim")
    if cause := ": ".join(filter(None, (cycle.reason, cycle.message))):
        yield plain(cause)


def _timeline(cycle: CycleRecord) -> Table:
    # A queue wait can be a million times longer than the work, so it stays off the axis.
    work = [stage for stage in cycle.stages if stage.name != QUEUE_WAIT]
    axis = msgspec.structs.replace(cycle, stages=tuple(work)).whole

    table = Table.grid(padding=(0, 1), expand=True)
    table.add_column(no_wrap=True, max_width=_LABEL_WIDTH)
    table.add_column(no_wrap=True, justify="right")
    table.add_column(no_wrap=True, ratio=1)

    def add_row(label: str, times: Stage | Bind, bar: RenderableType) -> None:
        table.add_row(plain(f"  {label}"), _duration(times.end_ns - times.start_ns), bar)

    for stage in cycle.stages:
        on_axis = stage.name != QUEUE_WAIT
        bar = _Bar(stage, axis, "cyan") if on_axis else Text("(not to scale)", "dim")
        add_row(stage.name, stage, bar)
    if cycle.binds:
        add_row("bind", cycle.binding, _Bar(cycle.binding, axis, "cyan"))
    for bind in cycle.notable_binds(_MAX_BIND_ROWS):
        label = f"  {_tail(bind.pod, 15)} on {_tail(bind.node, 11)}"
        add_row(label, bind, _Bar(bind, axis, "green" if bind.error is None else "red"))
    return table


def _footnotes(cycle: CycleRecord) -> Iterator[Text]:
    shown = cycle.notable_binds(_MAX_BIND_ROWS)
    failures = [bind for bind in shown if bind.error is not None]
    if more := len(cycle.binds) - len(shown):
        more_failed = cycle.failed_binds - len(failures)
        yield Text(f"    and {more} more, of which {more_failed or 'none'} failed", "dim")
    for bind in failures:
        yield _styled(f"  {bind.pod} failed to bind: {bind.error}", "red")
    if slowest := sorted(cycle.plugin_seconds.items(), key=lambda entry: -entry[1]):
        times = (f"{name} {_duration(spent * 1e9)}" for name, spent in slowest[:_MAX_PLUGINS])
        yield _styled(f"  plugins: {', '.join(times)}", "dim")


class _Bar(msgspec.Struct, frozen=True):
    """A span of the time axis, at least one cell wide. rich's own bar can round down to none."""

    times: Stage | Bind
    axis: Stage
    style: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = options.max_width
        cells_per_ns = width / max(self.axis.end_ns - self.axis.start_ns, 1)
        first = min(round((self.times.start_ns - self.axis.start_ns) * cells_per_ns), width - 1)
        last = round((self.times.end_ns - self.axis.start_ns) * cells_per_ns)
        block = "#" if options.ascii_only else "█"
        yield Text.assemble(" " * first, (block * max(last - first, 1), self.style))


def _indented(line: str) -> Padding:
    """A line that wraps stays under its own start."""
    text = line.lstrip(" ")
    return Padding(plain(text), (0, 0, 0, 2 + len(line) - len(text)), expand=False)


def _styled(text: str, style: str) -> Text:
    styled = plain(text)
    styled.stylize(style)
    return styled


def _tail(name: str, width: int) -> str:
    """Pods of a gang, like nodes of a pool, differ at the end of their names."""
    name = name.rpartition("/")[2]
    return name if len(name) <= width else f"..{name[2 - width :]}"


def _duration(nanoseconds: float) -> str:
    for unit, size in (("h", 3600e9), ("min", 60e9), ("s", 1e9)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:.1f} {unit}"
    return f"{nanoseconds / 1e6:.2f} ms"
