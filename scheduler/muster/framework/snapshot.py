"""The cluster as a cycle sees it, and its nodes as arrays.

A snapshot never changes. Placing a pod gives a new one, a draft, that overlays the touched rows
on the same table. Keeping an earlier draft is a checkpoint, and dropping one is a rollback.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import compress, repeat
from typing import Any, Protocol, TypeVar

import numpy as np
from msgspec import Struct, structs

from muster.framework.amender import Amender
from muster.framework.columns import Column, Counts, Mask, Rows, Stamps
from muster.framework.pod_index import KeysFn, PodIndex
from muster.framework.rows import NodeRow, NodeTable
from muster.model.catalog import Entry
from muster.model.nodes import Node
from muster.model.pods import Pod

E = TypeVar("E", bound=Entry)

# Up to this many rows, reading them directly is cheaper than checking a whole column.
FEW_ROWS = 8


class Catalog(Protocol):
    amender: Amender | None  # The one that a plugin has made for this catalog.

    def of(self, kind: type[E]) -> Mapping[str, E]:
        """Every object of a kind, by its key."""

    def epoch(self, kind: type[Entry]) -> int:
        """A number that changes whenever an object of this kind, or of a subclass, does."""

    def node(self, name: str) -> Node | None:
        """The Node as it is now, or None if there is none of that name."""


class Snapshot(Struct, frozen=True, eq=False):
    table: NodeTable
    catalog: Catalog
    stamps: Stamps
    overlay: Mapping[int, NodeRow] = {}
    placed: tuple[tuple[Pod, int], ...] = ()  # What this draft added, in order, with the rows.

    def __len__(self) -> int:
        return len(self.stamps)

    @property
    def nodes(self) -> "Nodes":
        return Nodes(self, _all_rows(len(self.stamps)))

    @property
    def has_pod_terms(self) -> bool:
        """Whether any bound or held pod has inter-pod affinity of any kind. This costs nothing."""
        return self.table.pods_with_terms > 0

    def row(self, at: int) -> NodeRow:
        return self.overlay.get(at) or self.table.rows[at]

    def rows_at(self, rows: Rows) -> list[NodeRow]:
        changed, table = self.overlay.get, self.table.rows
        return [changed(at) or table[at] for at in rows.tolist()]

    def locate(self, node_name: str) -> int | None:
        return self.table.index.get(node_name)

    def pods_by(self, keys_of: KeysFn) -> PodIndex:
        """This snapshot's pods by their keys, valid until the next call."""
        indexes = self.table.pod_indexes
        if keys_of not in indexes:
            indexes[keys_of] = PodIndex(keys_of)
        indexes[keys_of].follow(self.stamps, self.row)
        return indexes[keys_of]

    def with_pod(self, pod: Pod, at: int) -> "Snapshot":
        overlay = {**self.overlay, at: self.row(at).with_pod(pod)}
        stamps = self.table.restamp(self.stamps, at)
        return Snapshot(self.table, self.catalog, stamps, overlay, (*self.placed, (pod, at)))

    def with_rows(self, rows: Mapping[int, NodeRow]) -> "Snapshot":
        if not rows:
            return self
        stamps = self.table.restamp(self.stamps, *rows)
        return structs.replace(self, overlay={**self.overlay, **rows}, stamps=stamps)

    def without(self, pods: Iterable[tuple[Pod, str]]) -> "Snapshot":
        """A draft that lacks these pods, each given with its node's name."""
        leaving: dict[int, set[str]] = {}
        for pod, node_name in pods:
            leaving.setdefault(self.table.index[node_name], set()).add(pod.uid)
        return self.with_rows({at: self.row(at).without_pods(uids) for at, uids in leaving.items()})


class Groups(Struct, frozen=True, eq=False):
    """Nodes grouped by some value of theirs, such as that of a label."""

    codes: Counts  # For each node, a small integer that it shares with the rest of its group.
    code_of: Mapping[Any, int]

    @property
    def known(self) -> Mask:
        """The nodes whose value is not None."""
        mask: Mask = self.codes != self.code_of.get(None, -1)
        return mask

    def values(self) -> list[Any]:
        """The distinct values that these nodes have."""
        present = np.bincount(self.codes, minlength=len(self.code_of))
        return list(compress(self.code_of, present.tolist()))

    def among(self, values: Iterable[Hashable]) -> Mask:
        """The nodes whose value is one of these."""
        wanted = np.zeros(len(self.code_of), np.bool_)
        wanted[[self.code_of[value] for value in values if value in self.code_of]] = True
        return wanted[self.codes]

    def where(self, test: Callable[[Any], bool]) -> Mask:
        """The nodes whose value passes a test, which runs once for each distinct value."""
        return self.map(test).astype(np.bool_)

    def map(self, measure: Callable[[Any], int]) -> Counts:
        return np.fromiter(map(measure, self.code_of), np.int64)[self.codes]

    def total(self, amounts: Counts | Mask) -> Counts:
        """For each node, the sum of `amounts` over the nodes of its group."""
        sums = np.bincount(self.codes, amounts, len(self.code_of))
        return sums.astype(np.int64)[self.codes]


class Nodes:
    """Some of a snapshot's nodes. Every array has one entry for each, in the order of `rows`."""

    __slots__ = ("_few", "rows", "snapshot")

    def __init__(self, snapshot: Snapshot, rows: Rows) -> None:
        self.snapshot = snapshot
        self.rows = rows
        self._few = snapshot.rows_at(rows) if len(rows) <= FEW_ROWS else None

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[NodeRow]:
        return iter(self._few) if self._few else map(self.snapshot.row, self.rows.tolist())

    def allocatable(self, resource: str) -> Counts:
        return self.room(NodeRow.capacity, resource)

    def free(self, resource: str) -> Counts:
        return self.room(NodeRow.free, resource)

    def room(self, fn: Callable[[NodeRow, str], int], resource: str) -> Counts:
        """`measure` for an amount of a resource. One that no node has gets no column."""
        if self._few is None and not self.snapshot.table.offers(resource):
            return np.zeros(len(self), np.int64)
        return self.measure(fn, resource)

    def label(self, key: str) -> Groups:
        """Nodes by the value of a label, which is None where they lack it."""
        table = self.snapshot.table
        if (_label, (key,)) not in table.vocabularies and key not in table.label_keys:
            return Groups(np.zeros(len(self), np.int64), {None: 0})
        return self.group(_label, key)

    def out_by(self, time: float | None) -> Mask:
        """The nodes whose next maintenance window starts by a time, if one is given."""
        if time is None:
            return np.zeros(len(self), np.bool_)
        return self.group(_window_start).where(lambda start: start is not None and start <= time)

    def measure(self, fn: Callable[..., int], *arguments: Hashable) -> Counts:
        """`fn(row, *arguments)` for each node, computed again only for rows that have changed."""

        if self._few is not None:
            return np.array([fn(row, *arguments) for row in self._few], np.int64)

        def compute(rows: Rows) -> Counts:
            self.snapshot.table.rows_read += len(rows)
            values = map(fn, self.snapshot.rows_at(rows), *map(repeat, arguments))
            return np.fromiter(values, np.int64, len(rows))

        column = self.snapshot.table.columns[fn, arguments]
        stamps = self.snapshot.table.node_stamps if fn is NodeRow.capacity else self.snapshot.stamps
        return column.read(stamps, compute)[self.rows]

    def group(self, fn: Callable[..., Hashable], *arguments: Hashable) -> Groups:
        """Nodes by `fn(node, *arguments)`, computed again only for nodes that have changed."""
        stamps = self.snapshot.table.node_stamps
        return self._group((fn, arguments), stamps, lambda row: fn(row.node, *arguments))

    def group_rows(self, fn: Callable[[NodeRow], Hashable]) -> Groups:
        """Nodes by a value that depends on their pods too."""
        return self._group(fn, self.snapshot.stamps, fn)

    def _group(self, key: Hashable, stamps: Stamps, fn: Callable[[NodeRow], Hashable]) -> Groups:
        vocabulary = self.snapshot.table.vocabularies[key]
        if len(vocabulary.codes) > 2 * len(stamps):  # Mostly values that no node has any more.
            vocabulary.codes, vocabulary.column = {}, Column()
        codes = vocabulary.codes

        def compute(rows: Rows) -> Counts:
            self.snapshot.table.rows_read += len(rows)
            values = map(fn, self.snapshot.rows_at(rows))
            return np.array([codes.setdefault(value, len(codes)) for value in values], np.int64)

        return Groups(vocabulary.column.read(stamps, compute)[self.rows], codes)


@lru_cache(maxsize=1)
def _all_rows(count: int) -> Rows:
    rows = np.arange(count)
    rows.flags.writeable = False
    return rows


def _window_start(node: Node) -> float | None:
    return node.windows[0].start if node.windows else None


def _label(node: Node, key: str) -> str | None:
    return node.labels.get(key)
