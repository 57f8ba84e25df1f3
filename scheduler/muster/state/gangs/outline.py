"""A gang's later stages and sub-groups, for `muster explain`, `muster get gangs` and the page."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct, structs

from muster.framework import Catalog
from muster.model.errors import counted, listed
from muster.model.pods import Pod
from muster.model.quorum import Group, Path, Quorum, tally
from muster.model.wire import timestamp
from muster.state.cache.holds import HoldCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.members import Stage
from muster.state.gangs.status import GangStatus, count_members
from muster.state.gangs.subgroups import UNNAMED

_MOST_SIBLINGS = 8  # More than these are described together, if they are alike.
_MOST_LINES = 40


class LaterStage(Struct, frozen=True, rename="camel"):
    role: str
    pods: int
    held_on: list[str] | None = None  # A node for each pod that has room. None if unknown.
    held_until: str | None = None

    def __str__(self) -> str:
        text = f"{self.role}: {counted(self.pods, 'pod')} yet to be created."
        if not self.held_on:
            return text if self.held_on is None else f"{text} No room is held."
        part = f" for {len(self.held_on)}" if len(self.held_on) < self.pods else ""
        nodes = listed(list(dict.fromkeys(self.held_on)))
        return f"{text} Room is held{part} on {nodes} until {self.held_until}."


class Branch(Struct, frozen=True, rename="camel"):
    """A sub-group, or the gang as a whole. Its figures include those of its own sub-groups."""

    name: str | None  # None for the gang, and for a sub-group that no pod has named yet.
    min_pods: int
    min_subgroups: int
    bound: int
    pending: int
    expected: int
    topology: list[str]  # Node labels, the widest first.
    domains: list[str]  # For each that its bound members are in: those labels' values.
    subgroups: list["Branch"]

    @property
    def figures(self) -> str:
        needs = counted(self.min_pods, "pod")
        if self.subgroups:
            needs += f" in {self.min_subgroups} of {counted(len(self.subgroups), 'sub-group')}"
        counts = {"bound": self.bound, "pending": self.pending, "expected": self.expected}
        has = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
        return f"needs {needs}; {has or 'has none'}"


class Outline(Struct, frozen=True):
    stages: list[LaterStage] = []
    tree: Branch | None = None  # None if the gang has no sub-groups.

    def stage_lines(self) -> list[str]:
        return [text for _, text in _capped((0, str(each)) for each in self.stages)]

    def tree_lines(self) -> list[tuple[int, str]]:
        """Each with its depth in the tree."""
        return _capped(_describe([self.tree], 0)) if self.tree else []


def outline(gang: Gang, status: GangStatus, catalog: Catalog, holds: HoldCache | None) -> Outline:
    """Only a leader has `holds`."""
    by_role: dict[str, list[Pod]] = defaultdict(list)
    for pod in status.expected:
        by_role[pod.role].append(pod)
    stages = [_stage(role, pods, holds) for role, pods in by_role.items()]
    if not (status.whole and status.whole.by_subgroup):
        return Outline(stages)
    root = structs.replace(
        status.whole.root,
        required_topology=status.spec.required_topology or (),
        preferred_topology=status.spec.preferred_topology or (),
    )
    return Outline(stages, _Tree(gang, status.whole, status.expected, catalog).branch(root, ()))


def _stage(role: str, pods: list[Pod], holds: HoldCache | None) -> LaterStage:
    if holds is None:
        return LaterStage(role, len(pods))
    held = [hold for pod in pods if (hold := holds.get(pod.uid))]
    until = timestamp(min(hold.expires for hold in held)) if held else None
    return LaterStage(role, len(pods), [hold.node for hold in held], until)


class _Tree:
    def __init__(self, gang: Gang, quorum: Quorum, expected: Sequence[Pod], nodes: Catalog) -> None:
        self._catalog = nodes
        self._bound = count_members(gang, quorum, Stage.BOUND)
        self._pending = count_members(gang, quorum, Stage.PENDING)
        self._pending += count_members(gang, quorum, Stage.GATED)
        self._expected = tally(map(quorum.path, expected))
        self._nodes: dict[Path, set[str]] = defaultdict(set)
        for pod in gang.members.bound.values():
            for path in tally([quorum.path(pod)]):
                self._nodes[path].add(pod.node)

    def branch(self, group: Group, path: Path) -> Branch:
        levels = list(dict.fromkeys(group.required_topology + group.preferred_topology))
        nodes = list(filter(None, map(self._catalog.node, self._nodes[path] if levels else ())))
        known = [key for key in levels if any(key in node.labels for node in nodes)]
        domains = {"/".join(node.labels.get(key, "?") for key in known) for node in nodes}
        essential = sum(each.essential for each in group.groups.values())
        return Branch(
            path[-1] if path and not path[-1].startswith(UNNAMED) else None,
            group.missing({}),
            len(group.groups) if group.min_groups is None else group.min_groups + essential,
            self._bound[path],
            self._pending[path],
            self._expected[path],
            known or levels,
            sorted(domains) if known else [],
            [self.branch(each, (*path, name)) for name, each in group.groups.items()],
        )


def _describe(siblings: list[Branch], depth: int) -> Iterator[tuple[int, str]]:
    alike: dict[object, list[Branch]] = defaultdict(list)
    for index, each in enumerate(siblings):
        many = len(siblings) > _MOST_SIBLINGS
        alike[(each.figures, *each.topology) if many else index].append(each)
    for branches in alike.values():
        first, where = branches[0], _where(branches)
        names = [each.name or "(no pods yet)" for each in branches]
        if len(branches) > 1:
            which = f"{len(names)} sub-groups ({listed(list(dict.fromkeys(names)))})"
            yield depth, f"{which}: each {first.figures}{where}"
        else:
            yield depth, f"{names[0] if depth else 'The gang'}: {first.figures}{where}"
            yield from _describe(first.subgroups, depth + 1)


def _where(branches: list[Branch]) -> str:
    domains = list(dict.fromkeys(domain for each in branches for domain in each.domains))
    levels = "/".join(branches[0].topology)
    if len(domains) > 1:
        return f", in {len(domains)} of {levels}: {listed(domains)}"
    return f", in {levels} {domains[0]}" if domains else ""


def _capped(lines: Iterator[tuple[int, str]]) -> list[tuple[int, str]]:
    shown = list(islice(lines, _MOST_LINES))
    more = sum(1 for _ in lines)
    return [*shown, (0, f"And {counted(more, 'more line')}.")] if more else shown
