"""The namespaces, Jobs, volumes and other objects that are only looked things up in."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

from muster.model.catalog import Entry
from muster.model.nodes import Node

E = TypeVar("E", bound=Entry)


class Entries:
    """The framework's `Catalog`, with its writing side."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._entries: dict[type[Entry], dict[str, Any]] = defaultdict(dict)
        self._epochs: Counter[type] = Counter()

    def of(self, kind: type[E]) -> Mapping[str, E]:
        return self._entries[kind]

    def epoch(self, kind: type[Entry]) -> int:
        return self._epochs[kind]

    def node(self, name: str) -> Node | None:
        return self.nodes.get(name)

    def store(self, kind: type[Entry], key: str, entry: Entry | None) -> bool:
        """Put an entry, or remove it with None. Returns whether that changed anything."""
        entries = self._entries[kind]
        if entries.get(key) == entry:
            return False
        if entry is None:
            del entries[key]
        else:
            entries[key] = entry
        self._epochs.update(kind.__mro__)
        return True
