"""Backtracking, for the gangs that greedy placement fails although they might fit.

Three things keep it short. Bounds drop a branch as soon as the members left cannot fit even in
theory. Of nodes that are alike, only the best is tried. And an arrangement that has failed is
not tried again in another order.
"""

from collections.abc import Hashable, Iterator
from enum import Enum, auto

import numpy as np
from msgspec import Struct

from muster.cycle.placement.problem import Layout, PlacementProblem
from muster.cycle.work import Resumable
from muster.framework import Counts, Mask, NodeRow, Scope
from muster.model.resources import total

# Sums of resources are taken in floating point, which must never prune a fit that is exact.
_ROUNDING = 1 + 1e-9


class Failure(Enum):
    NO_ROOM = auto()
    OUT_OF_BUDGET = auto()


class _Branch(Struct, frozen=True):
    layout: Layout
    left: tuple[int, ...]  # Of each pod_set, the members that are neither placed nor given up.
    loads: dict[int, tuple[int, ...]]  # For each row in use, the pod_sets of the members on it,
    states: dict[int, int]  # and a negative number that it shares with the rows that are like it.


def search(problem: PlacementProblem, start: Layout, budget: int) -> Resumable[Layout | Failure]:
    """Find places that fill every quota, spending at most about `budget` units of work."""
    last_unit = problem.units + budget
    root = _Branch(start, problem.sizes, {}, {})
    masks = _masks(problem, root)
    if not _promising(problem, root, masks):
        return Failure.NO_ROOM
    result = yield from _Search(problem, _kinds(problem, start, masks), exact=False).run(
        root, last_unit
    )
    if result is Failure.NO_ROOM and problem.scope > Scope.ROOM:
        # Some predicate may tell apart nodes that looked alike, so that was no proof.
        rows = np.arange(len(start.draft))
        result = yield from _Search(problem, rows, exact=True).run(root, last_unit)
    return result


class _Search:
    def __init__(self, problem: PlacementProblem, kinds: Counts, *, exact: bool) -> None:
        self._problem = problem
        self._kinds = kinds
        self._exact = exact
        self._states: dict[Hashable, int] = {}

    def run(self, root: _Branch, last_unit: int) -> Resumable[Layout | Failure]:
        problem = self._problem
        seen: set[Hashable] = set()
        stack: list[Iterator[_Branch]] = [iter([root])]
        while stack:
            branch = next(stack[-1], None)
            if branch is None:
                stack.pop()
                continue
            if problem.unmet(branch.layout.counts) is None:
                return branch.layout
            if problem.units >= last_unit:
                return Failure.OUT_OF_BUDGET
            key = branch.layout.counts, branch.left, tuple(sorted(branch.states.values()))
            masks = {} if key in seen else _masks(problem, branch)
            seen.add(key)
            if masks and _promising(problem, branch, masks):
                stack.append(self._children(branch, masks))
            yield from problem.spend(1 + len(masks))
        return Failure.NO_ROOM

    def _children(self, branch: _Branch, masks: dict[int, Mask]) -> Iterator[_Branch]:
        """The next member on each distinct node, best first; then no more of its pod_set at all."""
        pod_set = next((pod_set for pod_set, mask in masks.items() if mask.any()), None)
        if pod_set is None:
            return
        layout, left = branch.layout, branch.left
        evaluator, rows = self._problem.next_member(layout, pod_set), masks[pod_set].nonzero()[0]
        rows = rows[np.argsort(-self._problem.merit(evaluator, layout.draft, rows), kind="stable")]
        states = self._kinds.copy()
        states[list(branch.states)] = list(branch.states.values())
        _, firsts = np.unique(states[rows], return_index=True)
        for row in rows[np.sort(firsts)].tolist():
            pod_sets = (*branch.loads.get(row, ()), pod_set)
            for cards in evaluator.cards(layout.draft.row(row)):
                placed = self._problem.place(layout, pod_set, row, cards)
                yield _Branch(
                    placed,
                    (*left[:pod_set], left[pod_set] - 1, *left[pod_set + 1 :]),
                    branch.loads | {row: pod_sets},
                    branch.states | {row: self._state(row, pod_sets, placed.draft.row(row))},
                )
        yield _Branch(
            layout, (*left[:pod_set], 0, *left[pod_set + 1 :]), branch.loads, branch.states
        )

    def _state(self, at: int, pod_sets: tuple[int, ...], row: NodeRow) -> int:
        used = total(self._problem.pod_sets[pod_set].requests for pod_set in pod_sets)
        load = tuple(sorted(pod_sets)) if self._exact else frozenset(used.items())
        state = int(self._kinds[at]), load, _room_on_cards(row)
        return self._states.setdefault(state, -1 - len(self._states))


def _room_on_cards(row: NodeRow) -> Hashable:
    """Cards with the same room and the same tenants are alike, whichever they are."""
    return tuple(
        sorted(
            (
                gpu.available_gb,
                gpu.available_clients,
                gpu.idle,
                *{p.queue for p in row.pods_on(gpu)},
            )
            for gpu in (row.cards.gpus if row.cards else ())
        )
    )


def _masks(problem: PlacementProblem, branch: _Branch) -> dict[int, Mask]:
    draft = branch.layout.draft
    return {
        pod_set: problem.feasible(problem.next_member(branch.layout, pod_set), draft)
        for pod_set, left in enumerate(branch.left)
        if left
    }


def _kinds(problem: PlacementProblem, start: Layout, masks: dict[int, Mask]) -> Counts:
    """Number nodes so that two are equal if they have the same room and admit the same pod_sets."""
    nodes = start.draft.nodes
    resources = total(pod_set.requests for pod_set in problem.pod_sets)
    # Room beyond what the whole gang asks for makes no difference.
    columns = [np.minimum(nodes.free(name), min(most, 2**62)) for name, most in resources.items()]
    columns.append(nodes.group_rows(_room_on_cards).codes)
    _, kinds = np.unique(np.column_stack([*columns, *masks.values()]), axis=0, return_inverse=True)
    return kinds.reshape(-1).astype(np.int64)


def _promising(problem: PlacementProblem, branch: _Branch, masks: dict[int, Mask]) -> bool:
    """False only if the quotas cannot be filled from here."""
    draft, counts = branch.layout.draft, branch.layout.counts
    reach = list(counts)
    hopes = {}
    for at, mask in masks.items():
        pod_set = problem.pod_sets[at]
        hopes[at] = (
            problem.feasible(pod_set.evaluator, draft, Scope.ROOM)
            if pod_set.evaluator.relaxes
            else mask
        )
        reach[at] += min(branch.left[at], pod_set.room(draft, hopes[at]))
    if problem.unmet(reach):
        return False

    # The members that cannot be spared must fit, in sum, on the nodes that any of them can use.
    spare = list(reach)
    for quota in problem.quotas:
        slack = quota.filled(reach) - quota.count
        for at in quota.pod_sets:
            spare[at] = min(spare[at], slack)
    nodes = draft.nodes
    usable = np.zeros(len(draft), np.bool_)
    wanted: dict[str, int] = {}
    for at, mask in hopes.items():
        essential = reach[at] - counts[at] - spare[at]
        if essential > 0:
            usable |= mask
            for name, amount in problem.pod_sets[at].requests.items():
                wanted[name] = wanted.get(name, 0) + essential * amount
                free = np.maximum(nodes.free(name)[usable], 0).sum(dtype=np.float64)
                if wanted[name] > free * _ROUNDING:
                    return False
    return True
