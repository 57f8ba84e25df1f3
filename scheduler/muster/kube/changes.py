"""Turns list pages and watch events into a sequence of changes, without I/O.

A change is reported once, however often the object is listed again, and an object that is replaced
under the same name is removed before its successor appears.
"""

import io
import re
from collections.abc import Iterable
from functools import partial

import msgspec

from muster.kube.wire.nesting import at_any_depth


class Updated(msgspec.Struct, frozen=True):
    """An object is new or has changed. `raw` is a view of a larger buffer: decode, don't keep."""

    raw: msgspec.Raw


class Removed(msgspec.Struct, frozen=True):
    """An object is gone. The namespace is empty for cluster-scoped kinds."""

    namespace: str
    name: str
    uid: str


Change = Updated | Removed


class _Metadata(msgspec.Struct, rename="camel", gc=False):
    resource_version: str
    namespace: str = ""
    name: str = ""
    uid: str = ""


class _Object(msgspec.Struct, gc=False):
    metadata: _Metadata


_decode_object = partial(at_any_depth, msgspec.json.Decoder(_Object).decode)

# How the API server begins an object of a built-in kind that has namespaces.
_HEAD = re.compile(
    rb'\{(?:"kind":"\w+","apiVersion":"[-\w./]+",)?"metadata":\{"name":"([-\w.]+)",'
    rb'(?:"generateName":"[-\w.]+",)?"namespace":"([-\w]+)",'
    rb'"uid":"([-\w]+)","resourceVersion":"(\d+)"'
)


def _metadata_of(raw: msgspec.Raw) -> _Metadata:
    """A decoder would scan the whole object, which takes ten times as long for a real pod."""
    if head := _HEAD.match(memoryview(raw)):
        name, namespace, uid, version = map(bytes.decode, head.groups())
        return _Metadata(version, namespace, name, uid)
    return _decode_object(raw).metadata


class Inventory:
    """The UID and version of each object that has been reported."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], tuple[str, str]] = {}
        self._unlisted: set[tuple[str, str]] = set()

    def begin_list(self) -> None:
        self._unlisted = set(self._known)

    def listed(self, items: Iterable[msgspec.Raw]) -> list[Change]:
        """The changes that one page of a list reveals."""
        # Decoded first, so that a bad item leaves nothing half recorded.
        objects = [(_metadata_of(raw), raw) for raw in items]
        changes: list[Change] = []
        for metadata, raw in objects:
            self._unlisted.discard((metadata.namespace, metadata.name))
            changes += self._update(metadata, raw)
        return changes

    def end_list(self) -> list[Change]:
        """Remove whatever no page has mentioned since `begin_list`."""
        unlisted, self._unlisted = self._unlisted, set()
        return [change for key in sorted(unlisted) for change in self._remove(key)]

    def watched(self, event_type: str, raw: msgspec.Raw) -> tuple[list[Change], str]:
        """The changes in one watch event, and the version from which to resume after it."""
        metadata = _metadata_of(raw)
        changes: list[Change] = []
        if event_type in ("ADDED", "MODIFIED"):
            changes = self._update(metadata, raw)
        elif event_type == "DELETED":
            changes = self._remove((metadata.namespace, metadata.name))
        return changes, metadata.resource_version

    def _update(self, metadata: _Metadata, raw: msgspec.Raw) -> list[Change]:
        key = metadata.namespace, metadata.name
        before = self._known.get(key)
        self._known[key] = now = metadata.uid, metadata.resource_version
        if before == now:
            return []
        if before and before[0] != metadata.uid:
            return [Removed(*key, uid=before[0]), Updated(raw)]
        return [Updated(raw)]

    def _remove(self, key: tuple[str, str]) -> list[Change]:
        before = self._known.pop(key, None)
        return [Removed(*key, uid=before[0])] if before else []


class LineBuffer:
    """Joins network chunks into whole lines, of any length, each with its newline."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def feed(self, chunk: bytes) -> list[bytes]:
        lines = io.BytesIO(chunk).readlines()  # Several times as fast as `split`.
        rest = b"" if chunk.endswith(b"\n") or not lines else lines.pop()
        if lines:
            lines[0] = b"".join([*self._pieces, lines[0]])
            self._pieces.clear()
        if rest:
            self._pieces.append(rest)
        return [line for line in lines if line != b"\n"]
