"""Checks a file against the limits on size, nesting and YAML aliases, before it is loaded."""

import sys
from pathlib import Path
from typing import BinaryIO

import msgspec
import yaml

from muster.model import limits
from muster.model.errors import InputError, quoted

_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CHUNK_BYTES = 2**20


def read_bytes(path: Path) -> bytes:
    """The path `-` means stdin."""
    if path == Path("-"):
        return _read_stream(sys.stdin.buffer)
    limits.FILE_BYTES.check(path.stat().st_size)
    with path.open("rb") as file:
        return _read_stream(file)


def _read_stream(stream: BinaryIO) -> bytes:
    """A pipe does not say how long it is, and may never end."""
    chunks, size = [], 0
    while chunk := stream.read(_CHUNK_BYTES):
        chunks.append(chunk)
        size += len(chunk)
        limits.FILE_BYTES.check(size)
    return b"".join(chunks)


def check_depth(depth: int) -> None:
    if depth > limits.NESTING.most:
        raise limits.LimitError(f"nested {limits.NESTING.complaint}")


def check_yaml(text: str | bytes, *, unique_keys: bool) -> None:
    """Works on the parser's events, in which aliases are not expanded yet."""
    anchors: dict[str | None, tuple[int, int]] = {}  # Values and characters, by anchor.
    open_nodes: list[_Collection] = []
    values = characters = aliased_values = aliased_characters = 0
    for event in yaml.parse(text, _PARSER):
        if isinstance(event, yaml.CollectionEndEvent):
            closed = open_nodes.pop()
            anchors[closed.anchor] = values - closed.values, characters - closed.characters
        if not isinstance(event, yaml.NodeEvent):
            continue
        if open_nodes and unique_keys:
            open_nodes[-1].add(event)
        values += 1
        if isinstance(event, yaml.ScalarEvent):
            characters += len(event.value)
            anchors[event.anchor] = 0, len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            keys: set[str] | None = set() if isinstance(event, yaml.MappingStartEvent) else None
            open_nodes.append(_Collection(event.anchor, values, characters, keys))
            anchors.pop(event.anchor, None)
            check_depth(len(open_nodes))
        elif event.anchor in anchors:
            more_values, more_characters = anchors[event.anchor]
            values, characters = values + more_values, characters + more_characters
            aliased_values += more_values
            aliased_characters += more_characters
            _check_aliases(event, limits.ALIASED_VALUES, aliased_values)
            _check_aliases(event, limits.ALIASED_TEXT, aliased_characters)
        elif any(each.anchor == event.anchor for each in open_nodes):
            check_depth(sys.maxsize)  # An alias inside its own anchor nests without end.


def _check_aliases(event: yaml.NodeEvent, limit: limits.Limit, count: int) -> None:
    if count > limit.most:
        raise limits.LimitError(f"line {_line(event)}: aliases expand to {limit.complaint}")


def _line(event: yaml.NodeEvent) -> int:
    return event.start_mark.line + 1 if event.start_mark else 0


class _Collection(msgspec.Struct):
    anchor: str | None
    values: int  # The number of values before this collection.
    characters: int  # The total length of those values.
    keys: set[str] | None  # None for a sequence.
    children: int = 0

    def add(self, event: yaml.NodeEvent) -> None:
        self.children += 1
        if self.keys is not None and self.children % 2 and isinstance(event, yaml.ScalarEvent):
            # The later value would win in silence. A missing `---` is the usual cause.
            if event.value in self.keys and event.value != "<<":
                key = quoted(event.value)
                raise InputError(f"line {_line(event)}: the key {key} appears twice")
            self.keys.add(event.value)
