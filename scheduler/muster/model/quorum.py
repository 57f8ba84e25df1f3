"""A quorum is a tree of groups, each with a minimum of pods or of child groups.

A plain pod, a gang with roles and a gang group are all such trees. Placement, repair, eviction and
status all ask this module what is missing and who is spare, so they cannot disagree.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from msgspec import Struct, structs

from muster.model.pods import Pod

# The names of the groups from the root down to one group. The root's own path is empty.
Path: TypeAlias = tuple[str, ...]
# For each group, the pods in it and in the groups below it.
Tally: TypeAlias = Mapping[Path, int]

# The group, within a role, of the members without which the gang is lost.
LEADERS = "leaders"


def tally(paths: Iterable[Path]) -> Counter[Path]:
    """Counts each pod in its own group, and in every group above that."""
    return Counter(path[:depth] for path in paths for depth in range(len(path) + 1))


class Group(Struct, frozen=True):
    min_pods: int = 0  # The pods of its child groups count too.
    groups: Mapping[str, "Group"] = {}
    min_groups: int | None = None  # How many child groups must be satisfied. None means all.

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
        return Group(max(self.min_pods - counts.get(path, 0), 0), groups, self.min_groups)

    def _required(self, counts: Tally, path: Path) -> list[tuple[Path, "Group"]]:
        groups = [((*path, name), group) for name, group in self.groups.items()]
        if self.min_groups is not None:
            groups.sort(key=lambda each: each[1].missing(counts, each[0]))
        return groups[: self.min_groups]


class Quorum(Struct, frozen=True):
    """One gang's tree, and which group each of its pods is in."""

    root: Group
    leaders: frozenset[str] = frozenset()  # By UID.
    by_owner: bool = False  # Whether the groups are named after the pods' owners, or their roles.

    @classmethod
    def of(cls, min_pods: int, roles: Mapping[str, int], leaders: Sequence[Pod] = ()) -> "Quorum":
        groups = {role: Group(least) for role, least in roles.items()}
        return cls(Group(min_pods, groups)).with_leaders(leaders)

    def with_leaders(self, leaders: Sequence[Pod]) -> "Quorum":
        """The same quorum, but needing each of these pods too."""
        if not leaders:
            return self
        groups = dict(self.root.groups)
        for name, count in Counter(map(self._group_name, leaders)).items():
            groups[name] = Group(groups.get(name, Group()).min_pods, {LEADERS: Group(count)})
        uids = frozenset(pod.uid for pod in leaders)
        return Quorum(structs.replace(self.root, groups=groups), uids, self.by_owner)

    def path(self, pod: Pod) -> Path:
        if not self.root.groups:
            return ()
        name = self._group_name(pod)
        if pod.uid in self.leaders:
            return name, LEADERS
        return (name,) if name in self.root.groups else ()

    def remaining(self, counts: Tally) -> "Quorum":
        return Quorum(self.root.remaining(counts), self.leaders, self.by_owner)

    def is_met_by(self, pods: Sequence[Pod]) -> bool:
        if not self.root.groups:
            return len(pods) >= self.root.min_pods
        return not self.root.missing(tally(map(self.path, pods)))

    def split(self, pods: Sequence[Pod]) -> tuple[list[Pod], list[Pod]]:
        """The first of these pods that satisfy the quorum, with leaders in front, and the rest."""
        if not self.root.groups:
            return list(pods[: self.root.min_pods]), list(pods[self.root.min_pods :])
        candidates: dict[Path, list[Pod]] = defaultdict(list)
        for pod in pods:
            path = self.path(pod)
            for depth in range(len(path) + 1):
                candidates[path[:depth]].append(pod)
        chosen: dict[str, Pod] = {}
        for path, least in self.root.minimums({}):
            others = [pod for pod in candidates[path] if pod.uid not in chosen]
            short = max(least - len(candidates[path]) + len(others), 0)
            chosen |= {pod.uid: pod for pod in others[:short]}
        needed = sorted(chosen.values(), key=lambda pod: pod.uid not in self.leaders)
        return needed, [pod for pod in pods if pod.uid not in chosen]

    def surplus(self, counts: Tally) -> Counter[Path]:
        """How many of its counted pods each group can lose."""
        surplus = Counter(counts)
        surplus.subtract(dict(self.root.minimums(counts)))
        surplus[()] = min(surplus[()], counts[()] - 1)  # The last member is the whole gang.
        return surplus

    def spare(self, surplus: Tally, pods: Iterable[Pod]) -> Iterator[Pod]:
        """The first of these counted pods that can all go. The others go only together."""
        surplus = Counter(surplus)
        for pod in pods:
            groups = tally([self.path(pod)])
            if all(surplus[path] > 0 for path in groups):
                surplus.subtract(groups)
                yield pod

    def _group_name(self, pod: Pod) -> str:
        return pod.owners[0].name if self.by_owner and pod.owners else pod.role
