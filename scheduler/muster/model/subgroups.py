"""A gang's sub-groups as a PodGroup or an owner states them. `quorum.py` evaluates them."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

from msgspec import Struct

from muster.model.selectors import LabelSelector

# The names of the groups from the root down to one group. The root's own path is empty.
Path: TypeAlias = tuple[str, ...]


class SubGroup(Struct, frozen=True, cache_hash=True):
    """One level of a gang. It is placed whole or not at all, even if the gang can do without it."""

    name: str = ""
    min_pods: int = 0  # The pods of its child groups count too.
    groups: tuple["SubGroup", ...] = ()
    # In place of `groups`: what each child is like, where only the pods know the children's names.
    each: "SubGroup | None" = None
    min_groups: int | None = None  # None means all of `groups`, or none like `each`.
    required_topology: tuple[str, ...] = ()  # As in `GangSpec`.
    preferred_topology: tuple[str, ...] = ()

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, "SubGroup"]]:
        yield path, self
        for child in (self.each,) if self.each else self.groups:
            yield from child.walk((*path, child.name))


class SubGroupRule(Struct, frozen=True):
    """Which pods of a PodGroup are in a sub-group."""

    selector: LabelSelector
    path: Path
    keys: tuple[str, ...] | None = None  # Pods with equal values of these labels form one child.

    def path_for(self, labels: Mapping[str, str]) -> Path | None:
        if not (self.selector.matches(labels) and labels.keys() >= {*(self.keys or ())}):
            return None
        if self.keys is None:
            return self.path
        return *self.path, ",".join(labels[key] for key in self.keys)
