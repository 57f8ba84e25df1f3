"""Reads YAML and JSON files as people really save them, and refuses those built to explode."""

import codecs
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import yaml

from muster.model.errors import InputError, quoted

_DEEPEST_NESTING = 100
_MOST_ALIASED_VALUES = 5_000_000
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """What is text to Kubernetes stays text: a date, 12:30, or a hash that starts with 0x."""

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        with suppress(ValueError):
            if ":" not in node.value and abs(number := self.construct_yaml_int(node)) < 2**64:
                return int(number)
        return str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
for _tag in ("timestamp", "value", "merge"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_yaml_str)


def read_documents(path: Path) -> list[Any]:
    """The file's documents, less the empty ones and any key whose value is null. `-` is stdin."""
    try:
        data = sys.stdin.buffer.read() if path == Path("-") else path.read_bytes()
        documents = _parse(_decode(data))
        return [_without_nulls(each, 0) for each in documents if each is not None]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (InputError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {' '.join(str(error).split())}") from error


def _decode(data: bytes) -> str:
    encoding = next(
        (name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8"
    )
    try:
        # Joining files leaves a byte order mark at the start of each.
        return data.decode(encoding).replace("\ufeff", "")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not {encoding.upper()} text") from error


def _parse(text: str) -> list[Any]:
    if text.lstrip().startswith(("{", "[")):
        # What is not JSON may still be YAML, whose parser also gives the better message.
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.Decoder().decode_lines(text)
    try:
        _check_structure(text)
        return list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        at = error.problem_mark.line if error.problem_mark else 0
        # Quoting the line shows up a tab or a non-breaking space.
        shown = "".join(f", in {quoted(line)}" for line in text.splitlines()[at : at + 1])
        raise InputError(f"line {at + 1}: {error.problem or error.context}{shown}") from error
    except (LookupError, TypeError) as error:
        raise InputError("a value does not suit its !!tag") from error


def _check_structure(text: str) -> None:
    """Look at the events before anything is built: depth, repeated keys, and what aliases add."""
    sizes: dict[str | None, int] = {}
    open_nodes: list[_Collection] = []
    values = aliased = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            closed = open_nodes.pop()
            sizes[closed.anchor] = values - closed.values_before
        elif isinstance(event, yaml.NodeEvent):
            line = event.start_mark.line + 1 if event.start_mark else 0
            if open_nodes:
                open_nodes[-1].add(event, line)
            size = sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            values, aliased = values + size, aliased + size - 1
            if aliased > _MOST_ALIASED_VALUES:
                raise InputError(
                    f"line {line}: aliases expand to over {_MOST_ALIASED_VALUES:,} values"
                )
            if isinstance(event, yaml.CollectionStartEvent):
                keys: set[str] | None = set() if isinstance(event, yaml.MappingStartEvent) else None
                open_nodes.append(_Collection(event.anchor, values, keys))
                _check_depth(len(open_nodes))


class _Collection(msgspec.Struct):
    anchor: str | None
    values_before: int
    keys: set[str] | None  # None for a sequence.
    children: int = 0

    def add(self, event: yaml.NodeEvent, line: int) -> None:
        self.children += 1
        if self.keys is not None and self.children % 2 and isinstance(event, yaml.ScalarEvent):
            # The later value would win in silence. A missing `---` is the usual cause.
            if event.value in self.keys and event.value != "<<":
                raise InputError(f"line {line}: the key {event.value!r} appears twice")
            self.keys.add(event.value)


def _check_depth(depth: int) -> None:
    if depth > _DEEPEST_NESTING:
        raise InputError(f"nested more than {_DEEPEST_NESTING} levels deep")


def _without_nulls(value: Any, depth: int) -> Any:
    if not isinstance(value, dict | list):
        return value
    _check_depth(depth)
    if isinstance(value, list):
        return [_without_nulls(each, depth + 1) for each in value]
    return {str(k): _without_nulls(v, depth + 1) for k, v in value.items() if v is not None}
