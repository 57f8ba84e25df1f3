"""Makes other people's text safe to print.

Names and messages come from whoever can create a pod, and are read by whoever runs the cluster.
"""

import sys
from collections.abc import Iterable, Sequence

import msgspec
from rich.cells import cell_len, set_cell_size
from rich.text import Text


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
