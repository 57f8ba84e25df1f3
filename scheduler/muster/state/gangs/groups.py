"""Owns the links between gangs that name each other in `gang-group`, and so start together."""

from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache
from typing import NamedTuple

from muster.framework import Catalog
from muster.model import limits
from muster.model.catalog import PriorityClass
from muster.model.causes import Cause, Reason
from muster.model.gangs import GangKey
from muster.model.placements import fingerprint
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.phases import HalfBound
from muster.state.gangs.readiness import size_of, why_unready
from muster.state.gangs.status import GangStatus


class _Link(NamedTuple):
    member: Gang
    gang_id: str  # What the member names.
    sibling: Gang | None
    agreed: bool  # A gang of another namespace must name the member in turn.


class _Known(NamedTuple):
    """What the gangs that name a gang last knew of it."""

    names: tuple[str, ...] = ()
    phase: tuple[str | None, bool] = (None, False)  # Its plan, and whether it has started.
    unready: Hashable = None


_UNKNOWN = _Known()


class GangGroups:
    def __init__(self, gangs: GangCache, catalog: Catalog) -> None:
        self._gangs = gangs
        self._catalog = catalog
        self._named_by: dict[str, set[Gang]] = {}  # By "namespace/name".
        self._known: dict[Gang, _Known] = {}
        self._blocked_by: dict[Gang, str] = {}  # The one gang that each last had to wait for.
        self._causes: dict[Gang, tuple[GangStatus, Cause | None]] = {}
        # The last group that was found, which stands until any gang changes.
        self._last: tuple[int, list[Gang]] = (-1, [])
        self._last_blocker = ""  # The gangs of a group mostly all wait for the same one.

    def pre_filter(self, gang: Gang, now: float) -> list[Gang] | Cause:
        """The gangs that must start together with this one, itself first, or why it must wait."""
        if gang.is_plain_pod:
            return [gang]
        self._blocked_by[gang] = str(gang.key)
        if cause := self._why_unready(gang, now):
            return cause
        revision, last = self._last
        if revision == self._gangs.revision and gang in last and self.joins(gang, last[0]):
            group: list[Gang] | Cause = [gang] + [each for each in last if each is not gang]
        elif isinstance(group := self._walk(gang, now), list):
            self._last = self._gangs.revision, group
        if isinstance(group, list):
            del self._blocked_by[gang]
        return group

    def joins(self, gang: Gang, other: Gang) -> bool:
        """Whether a gang names another, and so leads to all the gangs that the other does."""
        at_home = gang.key.namespace == other.key.namespace
        return not gang.started and self.names(gang, other) and (at_home or self.names(other, gang))

    def _walk(self, gang: Gang, now: float) -> list[Gang] | Cause:
        group = [gang]
        for member, gang_id, sibling, agreed in self._links(gang, lambda each: not each.started):
            self._blocked_by[gang] = self._last_blocker = gang_id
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
                break
        self._blocked_by[gang] = ""
        if len(group) > limits.GANG_GROUP_SIZE.most:
            return _too_large(gang, limits.GANG_GROUP_SIZE)
        if len(group) > 1 and sum(map(size_of, group)) > limits.GANG_SIZE.most:
            return _too_large(gang, limits.GANG_SIZE)
        return group

    def linked(self, gang: Gang) -> list[Gang]:
        """The gang and all that it leads to, whether or not they have started."""
        links = self._links(gang, lambda _: True)
        keys = (link.sibling.key for link in links if link.sibling and link.agreed)
        return [gang, *(each for key in keys for each in self._runs_of(key))]

    def with_dependents(self, gang: Gang) -> set[Gang]:
        """The gang, and every running gang that names it or another of these."""
        found, unvisited = {gang}, [gang]
        for each in unvisited:
            one_run = len(self._runs_of(each.key)) == 1
            for other in self._named_by.get(str(each.key), set()) - found:
                agreed = other.key.namespace == each.key.namespace or self.names(each, other)
                if agreed and other.members.bound and (one_run or other.key.run == each.key.run):
                    found.add(other)
                    unvisited.append(other)
        return found

    def running_dependent(self, gang: Gang) -> Gang | None:
        """Another gang that names this one, and has bound members."""
        others = self._named_by.get(str(gang.key), ())
        running = (each for each in others if each.members.bound and each.key[:2] != gang.key[:2])
        return min(running, key=lambda each: each.arrival, default=None)

    def names(self, gang: Gang, other: Gang) -> bool:
        return str(other.key) in (self._gangs.status(gang).spec.gang_group or ())

    def followers_of(self, dirty: list[Gang], now: float) -> list[Gang]:
        """Activates the gangs that depend on one of these. Returns those that are not among them.

        A gang that waits for one sibling is left alone until that one changes. Otherwise a large
        group would be reviewed whole for each pod that joins it.
        """
        changed, reshaped = [], False
        for gang in [each for each in dirty if not each.is_plain_pod]:
            if not (self._named_by or self._gangs.status(gang).spec.gang_group):
                continue  # There is no gang group at all.
            old, new = self._known.get(gang, _UNKNOWN), self._learn(gang, now)
            if old != new or (new.unready is None and self._gangs.is_activated(gang)):
                changed.append(str(gang.key))
                reshaped |= old.phase != new.phase or not set(new.names).issuperset(old.names)
        if not changed:
            return []
        unvisited, followers = list(changed), set[Gang]()
        while unvisited:
            more = self._named_by.get(unvisited.pop(), set()) - followers
            followers |= more
            unvisited += (str(each.key) for each in more)
        concerned = {"", *changed}
        woken = [g for g in followers if reshaped or self._blocked_by.get(g, "") in concerned]
        for gang in sorted(woken, key=lambda each: each.arrival):
            self._gangs.requeue(gang)
        known = set(dirty)
        return [gang for gang in self._gangs.take_dirty() if gang not in known] if woken else []

    def forget(self, gang: Gang) -> None:
        self._relink(gang, ())
        for table in (self._known, self._blocked_by, self._causes):
            table.pop(gang, None)

    def _relink(self, gang: Gang, new: tuple[str, ...]) -> None:
        old = self._known.get(gang, _UNKNOWN).names
        if old != new:
            for gang_id in set(old):
                self._named_by[gang_id].remove(gang)
                if not self._named_by[gang_id]:
                    del self._named_by[gang_id]
            for gang_id in new:
                self._named_by.setdefault(gang_id, set()).add(gang)

    def _learn(self, gang: Gang, now: float) -> _Known:
        new = self._gangs.status(gang).spec.gang_group or ()
        self._relink(gang, new)
        cause = self._why_unready(gang, now) if str(gang.key) in self._named_by else None
        known = _Known(new, (gang.plan, gang.started), cause and (cause.message, gang.empty))
        self._known[gang] = known
        return known

    def _links(self, gang: Gang, follows: Callable[[Gang], bool]) -> Iterator[_Link]:
        """Walks a gang group. Its gangs mostly all name each other, so each is looked up once.

        The order is scrambled. Gangs tend to arrive by name, and each would otherwise become the
        one that all the others say they wait for.
        """
        gangs, seen, unvisited = self._gangs, {str(gang.key)}, [gang]
        for member in filter(follows, unvisited):
            unseen = {*(gangs.status(member).spec.gang_group or ())} - seen
            first = unseen & {self._last_blocker}
            for gang_id in (*first, *sorted(unseen - first, key=_scrambled)):
                sibling = named = gangs.named(gang_id, member.key)
                if named and not follows(named) and self._is_of_earlier_run(named, member):
                    waiting = (g for g in self._runs_of(named.key) if follows(g) and g.members.lead)
                    sibling = min(waiting, key=lambda each: each.arrival, default=None)
                at_home = gang_id.startswith(f"{member.key.namespace}/")
                agreed = at_home or (sibling is not None and self.names(sibling, member))
                yield _Link(member, gang_id, sibling, agreed)
                if sibling and agreed:
                    seen.add(gang_id)
                    unvisited.append(sibling)

    def _runs_of(self, key: GangKey) -> list[Gang]:
        same_name = self._gangs.with_same_name(key.namespace, key.name)
        return [each for each in same_name if each.key.dialect is key.dialect]

    def _is_of_earlier_run(self, started: Gang, gang: Gang) -> bool:
        """Two CronJobs that name each other start in pairs, so a new run needs a new partner."""
        jobs = self._gangs.jobs
        if not (jobs.is_cron_run(started) and jobs.is_cron_run(gang)):
            return False
        begun = any(map(jobs.has_run, self._gangs.status(gang).jobs))
        if begun or isinstance(gang.health, HalfBound):
            return False
        return started.members.lead is None or self.names(started, gang)

    def _why_unready(self, gang: Gang, now: float) -> Cause | None:
        status, known = self._gangs.status(gang), self._causes.get(gang)
        if known is None or known[0] is not status:
            cause = why_unready(gang, status, self._catalog.of(PriorityClass), now)
            known = self._causes[gang] = status, cause
        return known[1]


_scrambled = lru_cache(maxsize=4096)(fingerprint)


def _too_large(gang: Gang, limit: limits.Limit) -> Cause:
    message = f"The gang group of {gang.key}, with all that it leads to, has {limit.complaint}."
    return Cause(Reason.INVALID, message)


def _waits_for(gang: Gang, sibling_id: str, problem: str, cause: Cause | None = None) -> Cause:
    return Cause(
        Reason.WAITING_FOR_MEMBERS,
        f"Gang {gang.key} starts together with {sibling_id}, which {problem}",
        topic=f"{sibling_id} {cause.key if cause else problem}",
    )
