"""Puts each member in its sub-group and block, and builds a gang's quorum tree from them."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from msgspec import structs

from muster.model import limits
from muster.model.causes import Cause, Reason
from muster.model.errors import quoted
from muster.model.gangs import GangSpec
from muster.model.pods import Pod
from muster.model.quorum import Group, Quorum
from muster.model.ranks import rank_of
from muster.model.subgroups import Path, SubGroup

UNNAMED = "#"  # Begins the name of a group that is needed, but has no pod to name it yet.
_BLOCK = "ranks "
_UNRANKED = f"{_BLOCK}unknown"


class Tree(NamedTuple):
    quorum: Quorum
    problem: Cause | None


def has_subgroups(spec: GangSpec) -> bool:
    return bool(spec.subgroups or spec.subgroup_size)


def why_no_blocks(spec: GangSpec) -> Cause | None:
    """A topology for blocks must not be ignored because the gang has none."""
    if not spec.subgroup_topology or spec.subgroup_size:
        return None
    if any(group.each for _, group in stated_tree(spec).walk()):
        return None
    return Cause(Reason.INVALID, "muster.dev/subgroup-topology needs muster.dev/subgroup-size.")


def in_its_subgroup(pod: Pod, group: GangSpec | None) -> Pod:
    """A member with its path, given the settings of its PodGroup or its owner."""
    old = pod.membership
    if old is None or not (old.path or old.spec.subgroup_size or (group and has_subgroups(group))):
        return pod
    spec = group.over(old.spec) if group else old.spec
    of_role: Path = (old.role,) if old.role in dict(spec.role_minimums or ()) else ()
    if spec.subgroup_rules is not None:
        paths = (rule.path_for(pod.labels) for rule in spec.subgroup_rules)
        path = next((each for each in paths if each is not None), of_role)
    elif spec.subgroups and spec.subgroup_label:
        name = pod.labels.get(spec.subgroup_label, "")
        path = _paths_by_name(spec.subgroups).get(name, (name,))
    elif spec.subgroups:
        path = old.subgroup or of_role  # Its owner has said.
    else:
        path = of_role
    size, stated = spec.subgroup_size, _find(stated_tree(spec), path)
    is_alone = path and stated and stated.min_pods == 1  # Such as a driver, which has no ranks.
    new = structs.replace(
        old, subgroup=path, block=_block(pod, size) if size and not is_alone else ""
    )
    return pod if new == old else structs.replace(pod, membership=new)


def build(spec: GangSpec, minimum: int, members: Mapping[Path, int], leaders: list[Path]) -> Tree:
    """`members` has how many pods have each path. Those of `leaders` lead a block of ranks."""
    builder = _Builder(spec, members, leaders)
    stated = stated_tree(spec)
    root = builder.group(structs.replace(stated, min_pods=max(stated.min_pods, minimum)), ())
    root = structs.replace(root, required_topology=(), preferred_topology=())
    return Tree(Quorum(root, by_subgroup=True), builder.problem)


class _Builder:
    def __init__(self, spec: GangSpec, members: Mapping[Path, int], leaders: list[Path]) -> None:
        self.problem: Cause | None = None
        self._size = spec.subgroup_size or 0
        self._block = Group(
            self._size,
            required_topology=spec.subgroup_topology or (),
            preferred_topology=spec.preferred_subgroup_topology or (),
        )
        self._members = members
        self._leaders = set(leaders)
        self._built = 0
        self._named: dict[Path, dict[str, None]] = defaultdict(dict)  # The children that pods name.
        for path in sorted(members, key=_natural):
            for depth, name in enumerate(path):
                self._named[path[:depth]][name] = None

    def group(self, stated: SubGroup, path: Path) -> Group:
        self._built += 1
        if self._built > limits.SUBGROUPS.most + 1:
            self._complain(f"it has {limits.SUBGROUPS.complaint}")
            stated = SubGroup()
        named, least = self._named.get(path, {}), stated.min_groups
        blocks = [name for name in named if name.startswith(_BLOCK)]
        children = {each.name: each for each in stated.groups}
        if stated.each:
            least, child = least or 0, stated.each
            if not (self._size or child.required_topology):  # They are the gang's only blocks.
                child = structs.replace(child, required_topology=self._block.required_topology)
            children = dict.fromkeys(_padded([n for n in named if n not in blocks], least), child)
        groups = {name: self.group(child, (*path, name)) for name, child in children.items()}
        if blocks and not groups:
            groups, least = self._blocks(stated, path, blocks)
        for name in [name for name in named if name not in groups]:
            if name.startswith(_BLOCK):  # Beside stated sub-groups, pods are not cut into blocks.
                groups[name] = Group(essential=True)
            else:
                self._complain(
                    f"its pods name the sub-group {quoted(name)}, which it does not have"
                )
                groups[name] = self.group(SubGroup(), (*path, name))
        topology = stated.required_topology, stated.preferred_topology
        return Group(stated.min_pods, groups, least, False, *topology)

    def _blocks(
        self, stated: SubGroup, path: Path, names: list[str]
    ) -> tuple[dict[str, Group], int]:
        wanted = max(stated.min_pods - self._members.get(path, 0), 0)
        least, odd = divmod(wanted, self._size)
        present = sum(self._members[(*path, name)] for name in names)
        if _UNRANKED in names:
            self._complain("muster.dev/subgroup-size needs ranks, which some of its pods lack")
        elif odd and present >= wanted:  # Until then, the odd ones may be pods with no block.
            where = f"the sub-group {quoted('/'.join(path))}" if path else "its quorum"
            self._complain(
                f"muster.dev/subgroup-size is {self._size}, which does not divide the "
                f"{wanted} members of {where}"
            )
        if len(names) > limits.SUBGROUPS.most or least > limits.SUBGROUPS.most:
            self._complain(f"it has {limits.SUBGROUPS.complaint}")
            least = 0
        groups = dict.fromkeys(_padded(names, least), self._block)
        if least:  # The gang is lost without its first rank, so no other block can replace that.
            for name in [name for name in names if (*path, name) in self._leaders][:1]:
                groups[name], least = structs.replace(self._block, essential=True), least - 1
        return groups, least

    def _complain(self, problem: str) -> None:
        self.problem = self.problem or Cause(Reason.INVALID, f"{problem}.")


def stated_tree(spec: GangSpec) -> SubGroup:
    return spec.subgroups or _of_roles(spec.role_minimums or ())


@lru_cache(maxsize=256)
def _of_roles(minimums: tuple[tuple[str, int], ...]) -> SubGroup:
    return SubGroup(groups=tuple(SubGroup(role, least) for role, least in minimums))


@lru_cache(maxsize=1024)
def _children(group: SubGroup) -> dict[str, SubGroup]:
    return {each.name: each for each in group.groups}


@lru_cache(maxsize=256)
def _paths_by_name(root: SubGroup) -> dict[str, Path]:
    return {group.name: path for path, group in root.walk()}


def _find(group: SubGroup | None, path: Path) -> SubGroup | None:
    for name in path:
        group = group and (group.each or _children(group).get(name))
    return group


def _block(pod: Pod, size: int) -> str:
    if (rank := rank_of(pod)) is None:
        return _UNRANKED
    first = rank.number // size * size
    return f"{_BLOCK}{first}-{first + size - 1}" + (f" of {rank.series}" if rank.series else "")


def _padded(names: list[str], least: int) -> list[str]:
    return [*names, *(f"{UNNAMED}{number + 1}" for number in range(len(names), least))]


def _natural(path: Path) -> list[tuple[str, int, str]]:
    """Blocks go by series, then by rank. Of names that differ in a number, the longer is later."""
    return [(name.partition(" of ")[2], len(name), name) for name in path]
