"""Drops the parts of an API object that are nested deeper than Python can decode, or even skip.

Anyone who may write a PodGroup can store such an object. No field that Muster reads is that deep,
so the rest of the object is read like any other.
"""

import re
from collections.abc import Callable
from typing import TypeVar

from muster.model import limits
from muster.model.wire import Raw

T = TypeVar("T")

# The closing quote is optional, or a line that is cut inside a string would take quadratic time.
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(?P<opens>[\[{])|(?P<closes>[\]}])', re.DOTALL)


def at_any_depth(read: Callable[[Raw], T], raw: Raw) -> T:
    """Calls `read`, and again without the deep parts if it overflows the stack."""
    try:
        return read(raw)
    except RecursionError:
        return read(shallow(raw))


def shallow(raw: Raw) -> bytes:
    """The JSON with null in place of each array or object that lies past the nesting limit."""
    data, most = bytes(raw), limits.NESTING.most
    if data.count(b"{") + data.count(b"[") <= most:
        return data
    kept, start, depth = [], 0, 0
    for token in _TOKEN.finditer(data):
        if token.lastgroup == "opens":
            depth += 1
            if depth == most + 1:
                kept += [data[start : token.start()], b"null"]
                start = len(data)
        elif token.lastgroup == "closes":
            if depth == most + 1:
                start = token.end()
            depth -= 1
    return b"".join([*kept, data[start:]])
