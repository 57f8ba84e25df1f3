"""Owns the namespaces, Jobs, volumes and other objects that are only looked up."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

from muster.framework import Amender
from muster.model.catalog import Entry
from muster.model.nodes import Node
from muster.model.quotas import ResourceQuota
from muster.state.cache.nodes import NodeCache

E = TypeVar("E", bound=Entry)


class CatalogCache:
    """The framework's `Catalog`, with its writing side."""

    def __init__(self, nodes: NodeCache) -> None:
        self.resource_quotas: dict[str, dict[str, ResourceQuota]] = {}  # By namespace, then key.
        self.amender: Amender | None = None
        self._nodes = nodes
        self._entries: dict[type[Entry], dict[str, Any]] = defaultdict(dict)
        self._epochs: Counter[type] = Counter()

    def of(self, kind: type[E]) -> Mapping[str, E]:
        return self._entries[kind]

    def entries(self) -> list[Entry]:
        return [entry for table in self._entries.values() for entry in table.values()]

    def epoch(self, kind: type[Entry]) -> int:
        return self._epochs[kind]

    def node(self, name: str) -> Node | None:
        row = self._nodes.row(name)
        return row.node if row else None

    def put(self, kind: type[Entry], key: str, entry: Entry | None) -> None:
        """Store an entry, or with None, remove it."""
        _put(self._entries[kind], key, entry)
        self._epochs.update(kind.__mro__)
        if kind is ResourceQuota:
            namespace = key.partition("/")[0]
            if not _put(self.resource_quotas.setdefault(namespace, {}), key, entry):
                del self.resource_quotas[namespace]


def _put(table: dict[str, Any], key: str, entry: Entry | None) -> dict[str, Any]:
    if entry is None:
        del table[key]
    else:
        table[key] = entry
    return table
