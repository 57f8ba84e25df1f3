"""Every gang, found by key or by name, and which of them need another look."""

import itertools
from collections.abc import Hashable, Iterator

from muster.model.gangs import Dialect, GangKey, PodGroup
from muster.state.gang import Gang

_NAMED_DIALECTS = tuple(dialect for dialect in Dialect if dialect is not Dialect.NONE)


class GangCache:
    def __init__(self) -> None:
        self._gangs: dict[GangKey, Gang] = {}
        self._followers: dict[Hashable, set[Gang]] = {}
        self._touched: dict[Gang, None] = {}
        self._arrivals = itertools.count()

    def __iter__(self) -> Iterator[Gang]:
        return iter(self._gangs.values())

    def get(self, key: GangKey) -> Gang | None:
        return self._gangs.get(key)

    def __getitem__(self, key: GangKey) -> Gang:
        """The gang with this key, which is made if it is new."""
        if key not in self._gangs:
            self._gangs[key] = Gang(key, next(self._arrivals))
        return self._gangs[key]

    def namesakes(self, namespace: str, name: str) -> list[Gang]:
        """The gangs of this name, one for each dialect that uses it."""
        keys = (GangKey(namespace, name, dialect) for dialect in _NAMED_DIALECTS)
        return [self._gangs[key] for key in keys if key in self._gangs]

    def named(self, gang_id: str, dialect: Dialect | None = None) -> Gang | None:
        """The gang that "namespace/name" means: best is one with members, then one in `dialect`."""
        namespace, _, name = gang_id.partition("/")
        return max(
            self.namesakes(namespace, name),
            key=lambda gang: (bool(gang.members.all), gang.key.dialect is dialect),
            default=None,
        )

    def pod_group_of(self, gang: Gang) -> PodGroup | None:
        """Pods that use Muster's own key take a PodGroup of that name in any dialect."""
        if gang.key.dialect is not Dialect.MUSTER:
            return gang.pod_group
        namesakes = self.namesakes(gang.key.namespace, gang.key.name)
        return next(
            (each.pod_group for each in namesakes if each.pod_group and not each.foreign), None
        )

    def touch(self, gang: Gang) -> None:
        """Have a gang reviewed."""
        self._touched[gang] = None

    def activate(self, gang: Gang) -> None:
        """A gang has changed: have it tried again, with all the gangs that wait for it."""
        stack, seen = [gang], {gang}
        while stack:
            gang = stack.pop()
            gang.conduct.due = True
            self.touch(gang)
            if self._followers and gang.key.dialect is not Dialect.NONE:
                siblings = self._followers.get(str(gang.key), set()) - seen
                seen |= siblings
                stack += sorted(siblings, key=lambda sibling: sibling.arrival)

    def activate_followers(self, subject: Hashable) -> None:
        for gang in sorted(self._followers.get(subject, ()), key=lambda gang: gang.arrival):
            self.activate(gang)

    def follow(self, gang: Gang, subjects: tuple[Hashable, ...]) -> None:
        """Replace what a gang depends on: gang ids, and catalog entries as (kind, key)."""
        if subjects == gang.follows:
            return
        for subject in set(gang.follows):
            self._followers[subject].remove(gang)
            if not self._followers[subject]:
                del self._followers[subject]
        for subject in subjects:
            self._followers.setdefault(subject, set()).add(gang)
        gang.follows = subjects

    def take_touched(self) -> list[Gang]:
        touched, self._touched = self._touched, {}
        return list(touched)

    def forget(self, gang: Gang) -> None:
        self.follow(gang, ())
        self._touched.pop(gang, None)
        del self._gangs[gang.key]
