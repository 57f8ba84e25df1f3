"""The members' places among victims, while one victim after another is put back."""

from collections import defaultdict
from collections.abc import Container, Iterable

from msgspec import structs

from muster.cycle.placement.problem import Layout, PlacementProblem
from muster.framework import NodeRow, Scope, Snapshot
from muster.framework.evaluator import PodEvaluator
from muster.model.pods import Pod


def fits(evaluator: PodEvaluator, draft: Snapshot, at: int, row: NodeRow) -> bool:
    """Whether a member could go on a node, were its row this one. No other row is read."""
    if not row.has_room(evaluator.pod.requests) or not evaluator.cards(row):
        return False
    return evaluator.scope < Scope.ROW or evaluator.passes(
        draft.with_rows({at: row}), at, Scope.ROW
    )


class Reprieve:
    def __init__(
        self,
        problem: PlacementProblem,
        snapshot: Snapshot,
        layout: Layout,
        gone: Container[str],
        cleared: Iterable[int],
    ) -> None:
        """`gone` has the UIDs of the victims, and may change. They were on the `cleared` rows."""
        self._problem = problem
        self._snapshot = snapshot
        self._gone = gone
        self._counts = layout.counts
        self._evaluators = {
            each.pod.uid: each for pod_set in problem.pod_sets for each in pod_set.members
        }
        self._members: dict[int, list[Pod]] = defaultdict(list)
        for pod, at in layout.draft.placed:
            self._members[at].append(pod)
        # Where predicates look beyond one node, moving one member could unseat another.
        movable = problem.scope <= Scope.ROW
        self._roomy = [at for at in sorted(cleared) if movable and self._has_room(at)]

    def makes_room(self, rows: Iterable[int]) -> bool:
        """Pods are back on these rows. Members may move to room that other victims leave."""
        trial: dict[int, list[Pod]] = {}
        for at in rows:
            staying = trial[at] = list(trial.get(at, self._members[at]))
            while not self._hosts(at, staying):
                if not self._move(staying.pop(), at, trial):
                    return False
        self._members |= trial
        self._roomy = [at for at in self._roomy if at not in trial or self._has_room(at)]
        return True

    def checked(self, draft: Snapshot) -> Layout | None:
        """Place the members again, on a draft without the victims, under every predicate."""
        waiting = [(pod, at) for at, pods in self._members.items() for pod in pods]
        while waiting:  # A member may need another to be there first.
            refused = []
            for pod, at in waiting:
                if self._evaluators[pod.uid].passes(draft, at):
                    draft = draft.with_pod(pod, at)
                else:
                    refused.append((pod, at))
            if len(refused) == len(waiting):
                return None
            waiting = refused
        return Layout(draft, self._counts)

    def _move(self, pod: Pod, source: int, trial: dict[int, list[Pod]]) -> bool:
        evaluator = self._evaluators[pod.uid]
        for at in self._roomy:
            members = trial.get(at, self._members[at])
            row = self._row(at, members)
            if (
                at != source
                and fits(evaluator, self._snapshot, at, row)
                and self._problem.feasible(evaluator, self._snapshot, Scope.NODE)[at]
            ):
                trial[at] = [*members, structs.replace(pod, cards=evaluator.cards(row)[0])]
                return True
        return False

    def _hosts(self, at: int, members: list[Pod]) -> bool:
        row = self._row(at, []) if members else self._snapshot.row(at)
        for pod in members:
            evaluator = self._evaluators[pod.uid]
            if not row.admits(pod) or not fits(evaluator, self._snapshot, at, row):
                return False
            if pod.cards and not evaluator.allows(row, pod.cards):
                return False
            row = row.with_pod(pod)
        return True

    def _has_room(self, at: int) -> bool:
        row = self._row(at, self._members[at])
        return any(row.has_room(pod_set.requests) for pod_set in self._problem.pod_sets)

    def _row(self, at: int, members: list[Pod]) -> NodeRow:
        row = self._snapshot.row(at)
        return NodeRow.of(row.node, (*(p for p in row.pods if p.uid not in self._gone), *members))
