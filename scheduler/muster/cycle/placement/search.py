"""Backtracking, for the gangs that greedy placement fails although they might fit.

Three things keep the search short. Bounds drop a branch as soon as the members left cannot fit
even in theory. Of nodes that are alike, only the best is tried. And an arrangement that has failed
is not tried again in another order.
"""

from collections.abc import Hashable, Iterator
from enum import Enum, auto

import numpy as np
from msgspec import Struct

from muster.cycle.placement.apart import lacks_domains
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
    left: tuple[int, ...]  # Of each pod set, the members that are neither placed nor given up.
    loads: dict[int, tuple[int, ...]]  # For each row in use, the pod sets of the members on it,
    states: dict[int, int]  # and a negative number that it shares with the rows that are like it.


def search(problem: PlacementProblem, start: Layout, budget: int) -> Resumable[Layout | Failure]:
    """Find places that meet the quorum, in at most about `budget` steps."""
    root = _Branch(start, problem.sizes, {}, {})
    masks = yield from _masks(problem, root)
    if not (yield from _promising(problem, root, masks)):
        return Failure.NO_ROOM
    last_step, kinds = problem.work.steps + budget, _kinds(problem, start, masks)
    result = yield from _Search(problem, kinds, exact=False).run(root, last_step)
    if result is Failure.NO_ROOM and problem.scope > Scope.ROOM:
        # Some predicate may tell apart nodes that looked alike, so that was no proof.
        rows = np.arange(len(start.draft))
        result = yield from _Search(problem, rows, exact=True).run(root, last_step)
    return result


class _Search:
    def __init__(self, problem: PlacementProblem, kinds: Counts, *, exact: bool) -> None:
        self._problem = problem
        self._kinds = kinds
        self._exact = exact
        self._states: dict[Hashable, int] = {}

    def run(self, root: _Branch, last_step: int) -> Resumable[Layout | Failure]:
        problem = self._problem
        seen: set[Hashable] = set()
        stack: list[Iterator[_Branch]] = [iter([root])]
        while stack:
            branch = next(stack[-1], None)
            if branch is None:
                stack.pop()
                continue
            if problem.meets_quorum(branch.layout.counts):
                return branch.layout
            if problem.work.steps >= last_step:
                return Failure.OUT_OF_BUDGET
            key = branch.layout.counts, branch.left, tuple(sorted(branch.states.values()))
            masks = {} if key in seen else (yield from _masks(problem, branch))
            seen.add(key)
            if masks and (yield from _promising(problem, branch, masks)):
                stack.append(self._children(branch, masks))
            yield from problem.work.spend(1)
        return Failure.NO_ROOM

    def _children(self, branch: _Branch, masks: dict[int, Mask]) -> Iterator[_Branch]:
        """The next member on each distinct node, best first; then no more of its pod set."""
        pod_set = next((pod_set for pod_set, mask in masks.items() if mask.any()), None)
        if pod_set is None:
            return
        layout, left = branch.layout, branch.left
        evaluator, rows = self._problem.next_member(layout, pod_set), masks[pod_set].nonzero()[0]
        rows = rows[np.argsort(-self._problem.scores(evaluator, layout.draft, rows), kind="stable")]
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
                gpu.multi_user,
                () if gpu.multi_user else tuple(sorted(row.users_on(gpu))),
                *{p.queue for p in row.pods_on(gpu)},
            )
            for gpu in (row.cards.gpus if row.cards else ())
        )
    )


def _masks(problem: PlacementProblem, branch: _Branch) -> Resumable[dict[int, Mask]]:
    """For each pod set that has members left, the nodes that the next of them fits."""
    masks, layout = {}, branch.layout
    for at, left in enumerate(branch.left):
        if left:
            masks[at] = problem.feasible(problem.next_member(layout, at), layout.draft)
            yield from problem.work.spend(1)
    return masks


def _kinds(problem: PlacementProblem, start: Layout, masks: dict[int, Mask]) -> Counts:
    """Number nodes so that two are equal if they have equal room and admit the same pods."""
    nodes = start.draft.nodes
    resources = total(pod_set.requests for pod_set in problem.pod_sets)
    # Room beyond what the whole gang asks for makes no difference.
    columns = [np.minimum(nodes.free(name), min(most, 2**62)) for name, most in resources.items()]
    columns.append(nodes.group_rows(_room_on_cards).codes)
    distinct = {mask.tobytes(): mask for mask in masks.values()}.values()
    _, kinds = np.unique(np.column_stack([*columns, *distinct]), axis=0, return_inverse=True)
    return kinds.reshape(-1).astype(np.int64)


def _promising(
    problem: PlacementProblem, branch: _Branch, masks: dict[int, Mask]
) -> Resumable[bool]:
    """False only if the quorum cannot be met from here."""
    draft, counts = branch.layout.draft, branch.layout.counts
    most, possible = list(counts), dict(masks)
    for at in masks:
        pod_set = problem.pod_sets[at]
        if pod_set.evaluator.relaxes:
            possible[at] = problem.feasible(pod_set.evaluator, draft, Scope.ROOM)
        most[at] += min(branch.left[at], pod_set.room(draft, possible[at]))
        yield from problem.work.spend(load=1)
    if not problem.meets_quorum(most) or lacks_domains(
        problem, draft.nodes, possible, counts, most
    ):
        return False

    # The members that every quorum needs must fit, in sum, on the nodes that any of them can use.
    essential, nodes = problem.essential(most), draft.nodes
    usable = np.zeros(len(draft), np.bool_)
    wanted: dict[str, int] = {}
    for at, mask in possible.items():
        if essential[at] > counts[at]:
            usable |= mask
            for name, amount in problem.pod_sets[at].requests.items():
                wanted[name] = wanted.get(name, 0) + (essential[at] - counts[at]) * amount
                free = np.maximum(nodes.free(name)[usable], 0).sum(dtype=np.float64)
                if wanted[name] > free * _ROUNDING:
                    return False
            yield from problem.work.spend(load=1)
    return True
