"""Prints tables, JSON and warnings, with untrusted text escaped.

Names and messages come from whoever can create a pod, and are read by whoever runs the cluster.
"""

import os
import sys
import textwrap
from collections.abc import Container, Iterable, Mapping, Sequence

import msgspec
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

_NARROWEST_TEXT = 30


def plain(text: str) -> Text:
    """The text on one line, with no markup applied and every control character spelled out."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text))


def warn(text: str) -> None:
    print(plain(f"muster: {text}").plain, file=sys.stderr)


def print_json(document: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns with one line for each row, as kubectl prints them, so that grep works."""
    lines = [[plain(cell).plain for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("   ".join(map(set_cell_size, line, widths)).rstrip())


def print_columns(
    rows: Sequence[Mapping[str, str]], *, hidden: Container[str] = (), if_set: Container[str] = ()
) -> None:
    """A table of rows that name their cells. A column `if_set` is left out if it has only "-"."""
    unset = {each for each in rows[0] if each in if_set and all(row[each] == "-" for row in rows)}
    headings = [each for each in rows[0] if not (each in hidden or each in unset)]
    print_table(headings, ([row[each] for each in headings] for row in rows))


def open_console() -> Console:
    """NO_COLOR takes away bold too, which rich alone would leave."""
    return Console(highlight=False, color_system=None if os.environ.get("NO_COLOR") else "auto")


def print_labelled(lines: Iterable[tuple[str, str, str]]) -> None:
    """Each line is (label, text, label style). The text is wrapped only in a terminal."""
    console, rows = open_console(), list(lines)
    indent = max(len(label) for label, _, _ in rows) + 2
    width = max(console.width - indent, _NARROWEST_TEXT) if console.is_terminal else sys.maxsize
    for label, text, style in rows:
        parts = textwrap.wrap(
            plain(text).plain, width, break_long_words=False, break_on_hyphens=False
        )
        body = f"\n{'':{indent}}".join(parts)
        line = Text.assemble((label, style), " " * (indent - len(label)), body)
        console.print(line, soft_wrap=True)


def short_duration(seconds: float) -> str:
    """A duration in its two largest units, such as 1h30m."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    parts = [*zip((*divmod(hours, 24), minute, second), "dhms", strict=True)]
    first = next((at for at, (count, _) in enumerate(parts) if count), 0)
    return "".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count) or "0s"
