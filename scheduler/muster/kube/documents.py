"""Reads YAML and JSON files in any Unicode encoding, within the limits that `bounded` checks."""

import codecs
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import yaml

from muster.kube.bounded import check_depth, check_yaml, read_bytes
from muster.model.errors import InputError, quoted

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Keeps as text what Kubernetes reads as text: a date, 12:30, or a hash that starts with 0x."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Most nodes are text, for which the library's bookkeeping is a sixth of a load."""
        is_text = node.tag == "tag:yaml.org,2002:str" and isinstance(node, yaml.ScalarNode)
        return node.value if is_text else super().construct_object(node, deep)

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
        return parse_documents(read_bytes(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (InputError, ValueError) as error:
        raise InputError(f"{path}: {error}") from error


def parse_documents(data: bytes) -> list[Any]:
    try:
        return [_without_nulls(each, 1) for each in _parse(_decode(data)) if each is not None]
    except (InputError, ValueError, yaml.YAMLError) as error:
        raise InputError(" ".join(str(error).split())) from error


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
        check_yaml(text, unique_keys=True)
        return list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        at = error.problem_mark.line if error.problem_mark else 0
        # Quoting the line shows up a tab or a non-breaking space.
        shown = "".join(f", in {quoted(line)}" for line in text.splitlines()[at : at + 1])
        raise InputError(f"line {at + 1}: {error.problem or error.context}{shown}") from error
    except (LookupError, TypeError) as error:
        raise InputError("a value does not suit its !!tag") from error


def _without_nulls(value: Any, depth: int) -> Any:
    if not isinstance(value, dict | list):
        return value
    check_depth(depth)
    if isinstance(value, list):
        return [_without_nulls(each, depth + 1) for each in value]
    return {str(k): _without_nulls(v, depth + 1) for k, v in value.items() if v is not None}
