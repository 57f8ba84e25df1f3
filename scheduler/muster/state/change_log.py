"""Which names have changed since a reader last looked, at a cost that only those add to."""


class ChangeLog:
    def __init__(self) -> None:
        self.revision = 0
        self._revisions: dict[str, int] = {}  # Of each name's last change, oldest first.

    def add(self, name: str) -> None:
        self.revision += 1
        self._revisions.pop(name, None)
        self._revisions[name] = self.revision

    def forget(self, name: str) -> None:
        self._revisions.pop(name, None)

    def has_changed(self, name: str, since: int) -> bool:
        return self._revisions.get(name, 0) > since

    def since(self, revision: int) -> list[str]:
        names = []
        for name, changed in reversed(self._revisions.items()):
            if changed <= revision:
                break
            names.append(name)
        return names
