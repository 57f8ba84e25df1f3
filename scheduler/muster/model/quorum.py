"""A quorum is a tree of groups, each with a minimum of pods or of child groups.

A plain pod, a gang with roles and a gang group are all such trees. Placement, repair, eviction and
status all ask this module what is missing and who is spare, so they cannot disagree.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from msgspec import Struct, structs

from muster.model.pods import Pod
from muster.model.subgroups import Path

__all__ = ["LEADERS", "Group", "Path", "Quorum", "Tally", "tally"]

# For each group, the pods in it and in the groups below it.
Tally: TypeAlias = Mapping[Path, int]

# The group, within a role or a sub-group, of the members without which that is lost.
LEADERS = "its leaders"  # With a space, which no stated name has.


def tally(paths: Iterable[Path]) -> Counter[Path]:
    """Counts each pod in its own group, and in every group above that."""
    return Counter(path[:depth] for path in paths for depth in range(len(path) + 1))


class Group(Struct, frozen=True):
    min_pods: int = 0  # The pods of its child groups count too.
    groups: Mapping[str, "Group"] = {}
    min_groups: int | None = None  # How many child groups must be satisfied. None means all.
    essential: bool = False  # Its parent needs it beside those `min_groups`.
    required_topology: tuple[str, ...] = ()  # Never on a gang's root: see `Demand`.
    preferred_topology: tuple[str, ...] = ()

    def at(self, path: Path) -> "Group":
        return self.groups[path[0]].at(path[1:]) if path else self

    def missing(self, counts: Tally, path: Path = ()) -> int:
        """The fewest further pods that would satisfy this group."""
        if not self.groups:
            return max(self.min_pods - counts.get(path, 0), 0)
        below = sum(group.missing(counts, at) for at, group in self._required(counts, path))
        return max(self.min_pods - counts.get(path, 0), below)

    def minimums(self, counts: Tally, path: Path = ()) -> Iterator[tuple[Path, int]]:
        """The minimums to meet, children before parents. Of optional groups, the nearest count."""
        for at, group in self._required(counts, path):
            yield from group.minimums(counts, at)
        yield path, self.min_pods

    def unmet(self, counts: Tally) -> tuple[Path, int] | None:
        """The first group that is short of pods, and by how many."""
        short = ((at, least - counts.get(at, 0)) for at, least in self.minimums(counts))
        return next((each for each in short if each[1] > 0), None)

    def remaining(self, counts: Tally, path: Path = ()) -> "Group":
        """What further pods must satisfy, once these are counted."""
        groups = {name: each.remaining(counts, (*path, name)) for name, each in self.groups.items()}
        min_pods = max(self.min_pods - counts.get(path, 0), 0)
        return structs.replace(self, min_pods=min_pods, groups=groups)

    def with_leaders(self, paths: Sequence[Path]) -> "Group":
        """Each path is that of a leader's group, below this one. A missing group is added."""
        groups, below = dict(self.groups), defaultdict(list)
        for path in filter(None, paths):
            below[path[0]].append(path[1:])
        for name, rest in below.items():
            groups[name] = groups.get(name, Group()).with_leaders(rest)
        if here := paths.count(()):
            groups[LEADERS] = Group(here, essential=True)
        return structs.replace(self, groups=groups)

    def _required(self, counts: Tally, path: Path) -> list[tuple[Path, "Group"]]:
        groups = [((*path, name), group) for name, group in self.groups.items()]
        if self.min_groups is None:
            return groups
        optional = [each for each in groups if not each[1].essential]
        if len(optional) > self.min_groups:
            optional.sort(key=lambda each: each[1].missing(counts, each[0]))
        return [each for each in groups if each[1].essential] + optional[: self.min_groups]


class Quorum(Struct, frozen=True):
    """One gang's tree, and which group each of its pods is in."""

    root: Group
    leaders: frozenset[str] = frozenset()  # By UID.
    by_owner: bool = False  # Whether the groups are named after the pods' owners, or their roles.
    by_subgroup: bool = False  # Or whether each pod's membership has its whole path.

    @classmethod
    def of(cls, min_pods: int, roles: Mapping[str, int], leaders: Sequence[Pod] = ()) -> "Quorum":
        groups = {role: Group(least) for role, least in roles.items()}
        return cls(Group(min_pods, groups)).with_leaders(leaders)

    def with_leaders(self, leaders: Sequence[Pod]) -> "Quorum":
        """The same quorum, but needing each of these pods too."""
        if not leaders:
            return self
        root = self.root.with_leaders([self._group_of(pod) for pod in leaders])
        return structs.replace(self, root=root, leaders=frozenset(pod.uid for pod in leaders))

    def path(self, pod: Pod) -> Path:
        if not self.root.groups:
            return ()
        path = self._group_of(pod)
        if pod.uid in self.leaders:
            return *path, LEADERS
        return path if self.by_subgroup or path[0] in self.root.groups else ()

    def remaining(self, counts: Tally) -> "Quorum":
        return structs.replace(self, root=self.root.remaining(counts))

    def is_met_by(self, pods: Sequence[Pod]) -> bool:
        """Whether these pods satisfy the quorum, and every sub-group that any of them is in."""
        if not self.root.groups:
            return len(pods) >= self.root.min_pods
        counts = tally(map(self.path, pods))
        return not any(self.root.at(path).missing(counts, path) for path in {(), *counts})

    def split(self, pods: Sequence[Pod]) -> tuple[list[Pod], list[Pod]]:
        """The first of these pods that satisfy the quorum, with leaders in front, and the rest."""
        if not self.root.groups:
            return list(pods[: self.root.min_pods]), list(pods[self.root.min_pods :])
        selection = _Selection(self, pods)
        needed = sorted(selection.satisfy(()), key=lambda pod: pod.uid not in self.leaders)
        return needed, [pod for pod in pods if pod.uid not in selection.taken]

    def increments(self, needed: Sequence[Pod], rest: Sequence[Pod]) -> list[list[Pod]]:
        """The steps in which a gang can grow beyond `needed`: a pod, or a whole sub-group.

        Pods of a sub-group that is short of members are in none.
        """
        if not self.by_subgroup:
            return [[pod] for pod in rest]
        selection = _Selection(self, [*needed, *rest])
        selection.take(needed)
        # A step may complete a pod's sub-group with others, and the pod is then a step of its own.
        return [step for pod in rest for _ in range(2) if (step := selection.add(pod))]

    def surplus(self, counts: Tally) -> Counter[Path]:
        """How many of its counted pods each group can lose, and still be satisfied."""
        surplus = Counter(counts)
        for path in counts:
            surplus[path] -= self._least(path)
        surplus[()] = min(surplus[()], counts[()] - 1)  # The last member is the whole gang.
        return surplus

    def spare_groups(self, counts: Tally) -> dict[Path, int]:
        """For each group that needs only some of its children, how many satisfied ones can go."""
        spare = {}
        for path in counts if self.by_subgroup else ():
            if (group := self.root.at(path)).min_groups is not None:
                optional = ((name, e) for name, e in group.groups.items() if not e.essential)
                satisfied = sum(not each.missing(counts, (*path, name)) for name, each in optional)
                spare[path] = satisfied - group.min_groups
        return spare

    def optional_groups(self, pod: Pod) -> list[Path]:
        """The groups that a pod is in and that others could stand in for, the outermost first."""
        group, path, found = self.root, self.path(pod), []
        for depth, name in enumerate(path if self.by_subgroup else (), start=1):
            if group.min_groups is not None and not group.groups[name].essential:
                found.append(path[:depth])
            group = group.groups[name]
        return found

    def spare(self, counts: Tally, pods: Sequence[Pod]) -> list[Pod]:
        """The first of these counted pods that can all go. The others go only together."""
        if self.by_subgroup:
            unlisted = Counter(counts) - tally(map(self.path, pods))
            rest = self.remaining(unlisted).split(pods[::-1])[1][::-1]
            return rest if len(rest) < counts[()] else rest[:-1]
        surplus, spare = self.surplus(counts), []
        for pod in pods:
            groups = tally([self.path(pod)])
            if all(surplus[path] > 0 for path in groups):
                surplus.subtract(groups)
                spare.append(pod)
        return spare

    def _least(self, path: Path) -> int:
        known = self.by_subgroup or not path or path[0] in self.root.groups
        return self.root.at(path).min_pods if known else 0

    def _group_of(self, pod: Pod) -> Path:
        if self.by_subgroup:
            return pod.membership.path if pod.membership else ()
        return (pod.owners[0].name if self.by_owner and pod.owners else pod.role,)


class _Selection:
    """Takes the first pods that satisfy a group, and never a part of a sub-group."""

    def __init__(self, quorum: Quorum, pods: Sequence[Pod]) -> None:
        self.taken: set[str] = set()
        self._root = quorum.root
        self._paths = {pod.uid: quorum.path(pod) for pod in pods}
        self._counts: Counter[Path] = Counter()
        self._in_group: dict[Path, list[Pod]] = defaultdict(list)
        for pod in pods:
            path = self._paths[pod.uid]
            for depth in range(len(path) + 1):
                self._in_group[path[:depth]].append(pod)
        self._present = {path: len(some) for path, some in self._in_group.items()}
        self._whole: set[Path] = set()  # Groups that are known to be satisfied.

    def take(self, pods: Sequence[Pod]) -> list[Pod]:
        self.taken.update(pod.uid for pod in pods)
        self._counts.update(tally(self._paths[pod.uid] for pod in pods))
        return list(pods)

    def satisfy(self, path: Path) -> list[Pod]:
        """As near as the pods allow."""
        group, taken = self._root.at(path), list[Pod]()
        children = [(*path, name) for name in group.groups]
        if group.min_groups is not None:
            optional = [at for at in children if not group.groups[at[-1]].essential]
            optional.sort(key=lambda at: (self._lacks(at, self._present), self._lacks(at)))
            unneeded = set(optional[group.min_groups :])
            children = [at for at in children if at not in unneeded]
        for child in children:
            taken += self.satisfy(child)
        for pod in self._in_group[path]:
            if self._counts[path] >= group.min_pods:
                break
            taken += self.add(pod, below=len(path))
        return taken

    def add(self, pod: Pod, below: int = 0) -> list[Pod]:
        """A pod, after all that the groups which it is in still need. Nothing if they lack that."""
        path, taken = self._paths[pod.uid], list[Pod]()
        short = [
            path[:depth]
            for depth in range(below + 1, len(path) + 1)
            if path[:depth] not in self._whole and self._lacks(path[:depth])
        ]
        if pod.uid in self.taken or any(self._lacks(at, self._present) for at in short):
            return []
        for at in reversed(short):
            taken += self.satisfy(at)
        self._whole.update(path[:depth] for depth in range(below + 1, len(path) + 1))
        return taken if short else self.take([pod])

    def _lacks(self, path: Path, counts: Tally | None = None) -> int:
        return self._root.at(path).missing(self._counts if counts is None else counts, path)
