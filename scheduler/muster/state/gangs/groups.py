"""Owns the links between gangs that name each other in `gang-group`, and so start together."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from muster.framework import Catalog
from muster.model import limits
from muster.model.catalog import PriorityClass
from muster.model.causes import Cause, Reason
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.readiness import size_of, why_unready
from muster.state.gangs.status import GangStatus


class _Link(NamedTuple):
    member: Gang
    gang_id: str  # What the member names.
    sibling: Gang | None
    agreed: bool  # A gang of another namespace must name the member in turn.


class GangGroups:
    def __init__(self, gangs: GangCache, catalog: Catalog) -> None:
        self._gangs = gangs
        self._catalog = catalog
        self._named_by: dict[str, set[Gang]] = {}  # By "namespace/name".
        self._names: dict[Gang, tuple[str, ...]] = {}
        # For each gang that others name, what those last knew of it.
        self._announced: dict[Gang, Hashable] = {}

    def pre_filter(self, gang: Gang, now: float) -> list[Gang] | Cause:
        """The gangs that must start together with this one, itself first, or why it must wait."""
        group = [gang]
        if gang.is_plain_pod:
            return group
        if cause := self._why_unready(gang, now):
            return cause
        for member, gang_id, sibling, agreed in self._links(gang, lambda each: not each.started):
            if not agreed:  # Nothing is told about another namespace's gang until it has agreed.
                problem = f"is missing, or does not name {member.key} in its own gang group."
                return _waits_for(gang, gang_id, problem)
            if sibling is None:
                return _waits_for(gang, gang_id, "does not exist yet.")
            if sibling.started:
                continue
            if cause := self._why_unready(sibling, now):
                return _waits_for(gang, gang_id, f"is not ready. {cause.message}", cause)
            group.append(sibling)
            if len(group) > limits.GANG_GROUP_SIZE.most:
                return _too_large(gang, limits.GANG_GROUP_SIZE)
        if len(group) > 1 and sum(map(size_of, group)) > limits.GANG_SIZE.most:
            return _too_large(gang, limits.GANG_SIZE)
        return group

    def linked(self, gang: Gang) -> list[Gang]:
        """The gang and all that it leads to, whether or not they have started."""
        links = self._links(gang, lambda _: True)
        return [gang, *(link.sibling for link in links if link.sibling and link.agreed)]

    def names(self, gang: Gang, other: Gang) -> bool:
        return str(other.key) in (self._gangs.status(gang).spec.gang_group or ())

    def followers_of(self, dirty: list[Gang], now: float) -> list[Gang]:
        """Activates the gangs that wait for one of these. Returns those that are not among them."""
        for gang in dirty:
            if not gang.is_plain_pod:
                self._follow(gang, self._gangs.status(gang))
        if not self._named_by:
            self._announced.clear()
            return []
        unvisited, followers = [gang for gang in dirty if self._has_news(gang, now)], set[Gang]()
        while unvisited:
            more = self._named_by.get(str(unvisited.pop().key), set()) - followers
            followers |= more
            unvisited += more
        for gang in sorted(followers, key=lambda each: each.arrival):
            self._gangs.activate(gang)
        known = set(dirty)
        return [gang for gang in self._gangs.take_dirty() if gang not in known]

    def forget(self, gang: Gang) -> None:
        self._announced.pop(gang, None)

    def _has_news(self, gang: Gang, now: float) -> bool:
        """A gang that merely gains one more of its members need not disturb its whole group."""
        if gang.is_plain_pod or str(gang.key) not in self._named_by:
            return False
        cause, names = self._why_unready(gang, now), self._names.get(gang)
        news = cause and cause.key, names, gang.plan, gang.started, gang.empty
        old, self._announced[gang] = self._announced.get(gang), news
        return old != news or (cause is None and self._gangs.is_activated(gang))

    def _follow(self, gang: Gang, status: GangStatus) -> None:
        old, new = self._names.pop(gang, ()), status.spec.gang_group or ()
        if new:
            self._names[gang] = new
        if old != new:
            for gang_id in set(old):
                self._named_by[gang_id].remove(gang)
                if not self._named_by[gang_id]:
                    del self._named_by[gang_id]
            for gang_id in new:
                self._named_by.setdefault(gang_id, set()).add(gang)

    def _links(self, gang: Gang, follows: Callable[[Gang], bool]) -> Iterator[_Link]:
        """Walks a gang group. Its gangs mostly all name each other, so each is looked up once."""
        gangs, seen, unvisited = self._gangs, {str(gang.key)}, [gang]
        for member in filter(follows, unvisited):
            for gang_id in [i for i in gangs.status(member).spec.gang_group or () if i not in seen]:
                sibling = gangs.named(gang_id, member.key)
                at_home = gang_id.startswith(f"{member.key.namespace}/")
                agreed = at_home or (sibling is not None and self.names(sibling, member))
                yield _Link(member, gang_id, sibling, agreed)
                if sibling and agreed:
                    seen.add(gang_id)
                    unvisited.append(sibling)

    def _why_unready(self, gang: Gang, now: float) -> Cause | None:
        return why_unready(gang, self._gangs.status(gang), self._catalog.of(PriorityClass), now)


def _too_large(gang: Gang, limit: limits.Limit) -> Cause:
    message = f"The gang group of {gang.key}, with all that it leads to, has {limit.complaint}."
    return Cause(Reason.INVALID, message)


def _waits_for(gang: Gang, sibling_id: str, problem: str, cause: Cause | None = None) -> Cause:
    return Cause(
        Reason.WAITING_FOR_MEMBERS,
        f"Gang {gang.key} starts together with {sibling_id}, which {problem}",
        topic=f"{sibling_id} {cause.key if cause else problem}",
    )
