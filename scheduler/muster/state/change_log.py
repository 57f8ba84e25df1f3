"""Which names have changed since a reader last looked, at a cost that only those add to."""

from collections.abc import Container
from typing import Generic, TypeVar

from muster.model.gangs import GangKey

K = TypeVar("K", str, GangKey)


class ChangeLog(Generic[K]):
    def __init__(self) -> None:
        self.revision = 0
        self._revisions: dict[K, int] = {}  # Of each name's last change, oldest first.

    def add(self, name: K) -> None:
        self.revision += 1
        self._revisions.pop(name, None)
        self._revisions[name] = self.revision

    def forget(self, name: K) -> None:
        self._revisions.pop(name, None)

    def keep_only(self, names: Container[K]) -> None:
        self._revisions = {name: at for name, at in self._revisions.items() if name in names}

    def has_changed(self, name: K, since: int) -> bool:
        return self._revisions.get(name, 0) > since

    def since(self, revision: int) -> list[K]:
        names = []
        for name, changed in reversed(self._revisions.items()):
            if changed <= revision:
                break
            names.append(name)
        return names
